"""Tests of model parameters, presets, system prompt history, usage and cost, and their TUI controls."""

import pytest
lazy from langchain_openai import ChatOpenAI

from chatagent import Chat
from tests.support.observers import read_stored_bytes
from tests.support.provider_server import ProviderServer
from tests.support.provider_streams import Reply
from tests.support.tui_driver import launch_tui

FLAGS = ["--temperature", "0.2", "--max-tokens", "50", "--reasoning", "low", "--param", "seed=7"]
PRESETS = """
[presets.reviewer]
model = "openai:coder"
system = "You review code."
temperature = 0.2
param = { top_p = 0.5 }

[presets.quick]
max_tokens = 20
"""


@pytest.fixture
def presets(provider, config_file):
    config_file.write_text(config_file.read_text() + PRESETS)


@pytest.mark.parametrize(
    ("spec", "expected_fields", "unsupported_setting"),
    [
        ("openai:mock", {"temperature": 0.2, "max_tokens": 50, "reasoning_effort": "low", "seed": 7}, ""),
        (
            "responses:gpt-5.4-mini",
            {"max_output_tokens": 50, "reasoning": {"effort": "low", "summary": "auto"}},
            "temperature",
        ),
        (
            "anthropic:claude-sonnet-5-6",
            {"max_tokens": 50, "output_config": {"effort": "low"}, "seed": 7},
            "temperature",
        ),
        (
            "anthropic:claude-haiku-4-5",
            {"max_tokens": 2098, "thinking": {"type": "enabled", "budget_tokens": 2048}},
            "temperature",
        ),
        (
            "ollama:thinker",
            {"think": "low", "options": {"num_ctx": 8192, "temperature": 0.2, "num_predict": 50, "seed": 7}},
            "",
        ),
        ("ollama:mock", {}, "reasoning"),
    ],
)
def test_parameters_are_translated_for_each_api_and_saved(
    cli, provider, spec, expected_fields, unsupported_setting
):
    error = cli("send", "a", "--model", spec, *FLAGS).err
    cli("send", "-c", "b")
    assert all(request.items() >= expected_fields.items() for request in provider.requests)
    assert (f"does not support `{unsupported_setting}`" in error) if unsupported_setting else error == ""
    assert provider.validation_errors == []


def test_parameters_accumulate_and_can_be_unset(cli, provider, config_file):
    config_file.write_text("temperature = 1\n[param]\ntop_k = 3\n")
    cli("send", "a", "--param", "seed=7", "--param", 'stop=["x=y"]')
    cli("send", "-c", "b", "--param", "seed=null", "--param", "top_k=null", "--temperature", "default")
    cli("send", "-c", "c", "--param", "n=1")
    names = ("temperature", "top_k", "seed", "stop", "n")
    assert [[request.get(name) for name in names] for request in provider.requests] == [
        [1, 3, 7, ["x=y"], None],
        [None, None, None, ["x=y"], None],
        [None, None, None, ["x=y"], 1],
    ]


@pytest.mark.parametrize(
    "flags",
    [
        ["--temperature", "nan"],
        ["--temperature=-1"],
        ["--max-tokens", "0"],
        ["--reasoning", "lots"],
        ["--param", "seed"],
        ["--param", "stop=END"],
        ["--param", "x=NaN"],
        ["--param", "messages=[]"],
        ["--preset", "nobody"],
    ],
)
def test_invalid_parameter_is_rejected_before_anything_is_saved(cli, flags):
    setting_name = flags[0][2:].partition("=")[0].replace("-", "_")
    assert setting_name in cli("send", "a", "--thread", "new", *flags, code=2).err
    assert cli("threads", "--json") == []


def test_parameters_apply_to_model_instance_without_mutation(provider):
    with Chat(model=(chat_model := ChatOpenAI(model="mock"))) as chat:
        chat.thread().send("a", temperature=0.1, max_tokens=9, param={"user": "me"})
    assert (
        provider.requests[0].items() >= {"temperature": 0.1, "max_completion_tokens": 9, "user": "me"}.items()
    )
    assert chat_model.temperature is None


def test_preset_is_overridden_by_flags_and_replaced_by_next_preset(presets, cli, provider):
    cli("send", "a", "--preset", "reviewer", "--temperature", "0.9", "--param", "seed=1")
    first_request = provider.requests[-1]
    assert (first_request["model"], first_request["temperature"], first_request["top_p"]) == (
        "coder",
        0.9,
        0.5,
    )
    assert provider.get_sent_texts() == ["You review code.", "a"]
    cli("send", "-c", "b", "--preset", "quick")
    second_request = provider.requests[-1]
    assert (second_request["model"], second_request["max_tokens"], second_request["seed"]) == ("coder", 20, 1)
    assert ({"temperature", "top_p"} & second_request.keys(), provider.get_sent_texts()[0]) == (set(), "a")


def test_a_preset_can_be_the_default(presets, provider, config_file):
    config_file.write_text('preset = "reviewer"\n' + config_file.read_text())
    with Chat() as chat:
        chat.thread().send("a")
        chat.thread().send("a", preset="")
    assert [(request["model"], request.get("temperature")) for request in provider.requests] == [
        ("mock", 0.2),
        ("mock", None),
    ]


def test_earlier_system_prompt_can_be_restored_and_erased(cli, home):
    cli("send", "a", "--system", "first: hunter2")
    cli("settings", "--system", "second", "--param", 'user="hunter2"')
    cli("send", "-c", "b", "--system", "")
    assert cli("settings", "--json")["earlier_systems"] == ["second", "first: hunter2"]
    settings = cli("settings", "--earlier-system", "2", "--json")
    assert (settings["system"], settings["earlier_systems"]) == ("first: hunter2", ["second"])
    cli("settings", "--earlier-system", "1")
    cli("forget", "--text", "hunter2", "--yes")
    assert b"hunter2" not in read_stored_bytes(home)
    assert cli("send", "-c", "c").out.endswith("c\n")


def test_reply_records_model_and_cost_and_thread_cost_sums_all_branches(cli, provider):
    reply = cli("send", "a", "--model", "anthropic:claude-haiku-4-5", "--json")["messages"][-1]
    # Anthropic's prices for claude-haiku-4-5 per million tokens: input, cached input and output.
    expected_cost = (60 * 1 + 40 * 0.1 + 5 * 5) / 1e6
    assert reply["usage"] == {"input": 100, "cached": 40, "output": 5, "cost": pytest.approx(expected_cost)}
    provider.script = [Reply(["b"], usage={"cost": 0.25})]
    assert cli("replay", "--model", "openai:paid", "--json")["messages"][-1]["usage"]["cost"] == 0.25
    assert cli("replay", "--model", "openai:gpt-oss-20b", "--json")["messages"][-1]["usage"]["cost"] is None
    assert cli("settings", "--json")["cost"] == pytest.approx(expected_cost + 0.25)
    expected_specs = ["anthropic:claude-haiku-4-5", "openai:paid", "openai:gpt-oss-20b"]
    assert [version["model"] for version in cli("versions", "2", "--json")] == expected_specs
    assert all(spec.partition(":")[2] in cli("log", "--all").out for spec in expected_specs)
    assert "openai:paid → openai:gpt-oss-20b" in cli("diff", cli("branches", "--json")[1]["checkpoint"]).out


async def test_model_picker_lists_filters_and_accepts_unlisted_spec(provider):
    provider.models = ["qwen3-8b", "qwen3-32b", "gemma"]
    async with launch_tui(Chat) as tui:
        await tui.press_keys("ctrl+o")
        await tui.wait_until("anthropic:gemma")
        await tui.press_keys("enter")
        assert tui.app.session.model == "openai:mock"
        for query, expected_spec in [("olla 32", "ollama:qwen3-32b"), ("openai:new", "openai:new")]:
            await tui.press_keys("ctrl+o")
            await tui.send_prompts(query, "hi")
            assert tui.app.session.snapshot.messages[-1].model == expected_spec
        await tui.press_keys("ctrl+o", "down", "enter")
        assert tui.app.session.model == "ollama:qwen3-32b"


async def test_server_can_be_added_in_tui(provider, config_file):
    new_server = ProviderServer()
    with new_server:
        new_server.key, new_server.models = "", ["qwen3"]
        async with launch_tui(Chat) as tui:
            await tui.run_command("Add a server")
            await tui.press_keys("enter", "down", *"nowhere", "enter")
            await tui.wait_until("must be a URL")
            await tui.press_keys("ctrl+u")
            await tui.send_prompts(f"{new_server.url}/v1")
            await tui.wait_until("lmstudio:qwen3")
            await tui.press_keys("enter")
            await tui.send_prompts("hi")
        assert (
            new_server.get_sent_texts(),
            f'[providers.lmstudio]\nurl = "{new_server.url}/v1"' in config_file.read_text(),
        ) == (
            ["hi"],
            True,
        )


async def test_tui_shows_effective_settings_usage_and_cost(presets, provider):
    provider.script = [Reply(["One, tw"], finish_reason="length", usage={"cost": 0.25}), ["One, two."]]
    async with launch_tui(Chat, size=(180, 40)) as tui:
        await tui.run_command("Choose a preset")
        await tui.press_keys("enter")
        assert "openai:coder  reviewer  system" in tui.get_screen_text()
        await tui.press_keys("f6", *"hot", "enter")
        await tui.wait_until("must be a number")
        await tui.press_keys("ctrl+u", *"0.7", "down", "down", "down", *'{"seed": 1}', "enter")
        await tui.send_prompts("count")
        assert (provider.requests[-1]["temperature"], "top_p" in provider.requests[-1]) == (0.7, False)
        assert all(
            text in tui.get_screen_text()
            for text in ("reviewer*", "$0.25", "truncated at max_tokens", "F5 continues")
        )
        assert "cached" not in tui.get_screen_text()
        await tui.press_keys("f5", "up")
        assert (tui.get_message_texts(), "200 in (80 cached) · 10 out" in tui.get_screen_text()) == (
            ["count", "One, two."],
            True,
        )
        await tui.press_keys("s", "x", "enter")
        await tui.run_command("Restore an earlier system prompt")
        await tui.press_keys("enter")
        assert tui.app.session.effective_settings.system == "You review code."
