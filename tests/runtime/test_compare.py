"""Comparing models and replaying with a trial model, against a loopback HTTP provider."""

import sys
import threading

import pytest

from chatagent import Cancelled, Chat, ChatError
from chatagent.events import Answered, Asked, Token
from chatagent.presentation.spans import to_plain_text
from chatagent.presentation.timeline import render_timeline_row
from tests.support.observers import read_stored_bytes
from tests.support.paths import MCP_SERVER
from tests.support.provider_server import MODEL_SPECS
from tests.support.pseudo_terminal import PseudoTerminal
from tests.support.scripted_model import build_write_prompt, get_texts
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import USER_GRAPHS_FILE

TWO_MODELS = ["openai:first", "anthropic:second"]


@pytest.fixture
def thread(provider, workspace):
    with Chat(workspace=workspace, allow=["write_file"]) as chat:
        yield chat.thread("test")


def render_timeline(thread):
    lines = (
        render_timeline_row(thread.view, row, thread.head, {}) for row in thread.view.list_timeline_rows()
    )
    return [to_plain_text(line[:2] + line[3:]).strip() for line in lines][1:]


def test_compare_creates_sibling_versions_in_one_action(thread, provider):
    before = thread.send("a").after.checkpoint
    provider.script_by_model = {"first": [["The cat is black."]], "second": [["The cat is white."]]}
    answers = thread.compare("b", models=TWO_MODELS)
    assert [(answer.model, answer.content) for answer in answers] == [
        (TWO_MODELS[0], "The cat is black."),
        (TWO_MODELS[1], "The cat is white."),
    ]
    assert len({tuple(thread.snapshot(answer.checkpoint).messages.ids) for answer in answers}) == 1
    assert {version.checkpoint for version in thread.versions("last")} == {
        answer.checkpoint for answer in answers
    }
    assert thread.head == answers[0].checkpoint
    assert {row[-14:] for row in render_timeline(thread)[2:]} == {
        "○ second …white."[-14:],
        "● first …black."[-14:],
    }
    assert (thread.step_version("last", 1) or thread.step_version("last", -1)).checkpoint == answers[
        1
    ].checkpoint
    assert (thread.undo(), thread.undo(), thread.head) == ("switch", "compare", before)
    assert thread.settings.model == "openai:mock"


def test_compare_sends_requests_concurrently(thread, provider):
    provider.request_barrier = threading.Barrier(4, timeout=30)  # Responds only after all 4 requests arrive.
    thread.send("a", model="echo")
    answers = thread.compare(models=MODEL_SPECS[:3] + MODEL_SPECS[-1:])
    assert [(answer.content, answer.error) for answer in answers] == [("re: a", None)] * 4
    assert len(thread.versions("last")) == 5


def test_thread_adopts_the_model_of_the_selected_answer(thread, provider):
    _, second = thread.compare("a", models=TWO_MODELS)
    thread.switch(second.checkpoint, amend=True)
    thread.send("b")
    assert provider.requests[-1]["model"] == "second"
    assert (thread.undo(), thread.undo(), get_texts(thread.snapshot())) == ("send", "compare", [])
    assert thread.settings.model == TWO_MODELS[1]


def test_send_from_a_non_head_answer_uses_that_answers_model(thread, provider):
    _, second = thread.compare("a", models=TWO_MODELS)
    thread.send("b", at=second.checkpoint)
    assert (provider.requests[-1]["model"], thread.settings.model) == ("second", TWO_MODELS[1])


def test_trial_model_becomes_the_thread_model_only_after_a_send(thread, provider):
    thread.send("a", model=TWO_MODELS[0])
    thread.send("b")
    thread.regenerate(2, model=TWO_MODELS[1])
    # Reuses the trial model without adopting it.
    assert thread.regenerate().messages[-1].model == TWO_MODELS[1]
    thread.undo(), thread.undo()
    assert thread.send("c").messages[-1].model == TWO_MODELS[0]
    thread.replay(model=TWO_MODELS[1])
    assert thread.send("d").messages[-1].model == TWO_MODELS[1]
    thread.switch("@-3")
    assert thread.settings.model == TWO_MODELS[1]


def test_switch_does_not_override_a_model_configured_later(thread):
    answers = thread.compare("a", models=TWO_MODELS)
    thread.configure(model="echo")
    thread.switch(answers[1].checkpoint)
    assert thread.send("private").reply.startswith("echo")


def test_send_is_refused_if_the_trial_models_base_url_changed(thread, provider, monkeypatch):
    thread.compare("a", models=TWO_MODELS)
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url.replace("127.0.0.1", "localhost") + "/v1")
    with Chat() as chat, pytest.raises(ChatError, match="Nothing was sent"):
        chat.thread("test").send("b")


def test_compared_presets_apply_their_settings_and_can_be_redacted(provider, config_file, home):
    config_file.write_text(
        '[presets.poet]\nsystem = "Rhyme, zanzibar."\n[presets.cold]\ntemperature = 0\nmodel = "openai:icy"\n'
    )
    with Chat() as chat:
        poet, cold = (thread := chat.thread()).compare("a", presets=["poet", "cold"])
        assert [(answer.model, answer.preset) for answer in (poet, cold)] == [
            ("openai:mock", "poet"),
            ("openai:icy", "cold"),
        ]
        requests_by_model = {request["model"]: request for request in provider.requests}
        assert (
            len(requests_by_model["mock"]["messages"]),
            len(requests_by_model["icy"]["messages"]),
            requests_by_model["icy"]["temperature"],
        ) == (
            2,
            1,
            0,
        )
        assert thread.settings.system == "Rhyme, zanzibar."
        thread.switch(cold.checkpoint)
        assert (thread.settings.system, thread.settings.preset) == ("", "cold")
        chat.forget_text("zanzibar")
    assert b"zanzibar" not in read_stored_bytes(home)


@pytest.mark.parametrize("failure", [400, "break", "hang"])
def test_failed_or_cancelled_run_does_not_affect_other_runs(thread, provider, failure):
    provider.script_by_model, run_ids = {"first": [failure]}, []

    def cancel_first_run(event):
        if isinstance(event, Asked):
            run_ids.append(event.run)
        if isinstance(event, Token) and event.text and event.run == run_ids[0] and failure == "hang":
            thread.cancel(event.run)

    thread.listener = cancel_first_run
    failed, completed = thread.compare("a", models=TWO_MODELS)
    assert (bool(failed.error), failed.content) == (True, "re: " * (failure != 400))
    assert (completed.error, thread.head, get_texts(thread.snapshot())) == (
        None,
        completed.checkpoint,
        ["a", "re: a"],
    )
    assert (thread.undo(), get_texts(thread.snapshot())) == ("compare", [])


def test_failure_of_all_runs_preserves_the_prompt_and_the_model(thread, provider):
    provider.script = [400, 400]
    with pytest.raises(ChatError, match=r"openai:first: .*400.* anthropic:second: "):
        thread.compare("a", models=TWO_MODELS)
    assert (get_texts(thread.snapshot()), thread.replay().messages[-1].model) == (["a"], "openai:mock")


def test_cancelling_all_runs_saves_partial_replies(thread, provider):
    provider.script_by_model, seen_events = {"first": ["hang"]}, set()

    def cancel_after_both_runs_stream(event):
        seen_events.add(
            (type(event), event.run) if isinstance(event, Answered) or getattr(event, "text", "") else None
        )
        if len(seen_events - {None}) == 3:
            thread.cancel()

    thread.listener = cancel_after_both_runs_stream
    with pytest.raises(Cancelled):
        thread.compare("a", models=TWO_MODELS)
    assert get_texts(thread.snapshot()) == ["a", "re: a"]
    assert sorted(version.message.content for version in thread.versions("last")) == ["re: ", "re: a"]


def test_ctrl_c_cancels_all_runs(provider, cli):
    provider.script = ["hang", "hang"]
    with PseudoTerminal("compare", "a", "--model", TWO_MODELS[0], "--model", TWO_MODELS[1]) as terminal:
        terminal.read_until("re:")
        terminal.type_text("\x03")
        assert terminal.wait_for_exit() == 130
    assert [message["content"] for message in cli("show", "--json")["messages"]] == ["a", "re: "]


def test_side_effects_are_deferred_until_the_branch_is_selected(thread, workspace):
    answers = thread.compare(build_write_prompt("a.txt"), models=TWO_MODELS)
    assert [[call.name for call in answer.pending] for answer in answers] == [["write_file"]] * 2
    assert list(workspace.iterdir()) == []
    thread.switch(answers[1].checkpoint)
    assert thread.approve().messages[-1].model == TWO_MODELS[1]
    assert (workspace / "a.txt").exists()


def test_runs_share_retrieval_sources_and_mcp_servers(provider, home):
    (home / "docs").mkdir()
    for number in range(30):
        (home / "docs" / f"{number}.md").write_text(f"The lighthouse {number} is red.")
    server = {"command": sys.executable, "args": [str(MCP_SERVER)]}
    with Chat(docs=home / "docs", mcp={"notes": server}, memory=True, recall=True) as chat:
        (thread := chat.thread()).compare("Which lighthouse?", models=["openai:a", "openai:b", "openai:c"])
        thread.send("b")
    tool_names = [[tool["function"]["name"] for tool in request["tools"]] for request in provider.requests]
    assert tool_names == [tool_names[0]] * 4
    assert all("is red" in request["messages"][-1]["content"] for request in provider.requests[:3])


def test_compare_command_prints_answers_and_validates_arguments(provider, cli):
    model_flags = "--model", TWO_MODELS[0], "--model", TWO_MODELS[1]
    output = cli("compare", "a", *model_flags).out
    assert [line.split()[:2] for line in output.splitlines() if line and "checkpoint" not in line] == [
        ["──", TWO_MODELS[0]], ["re:", "a"], ["──", TWO_MODELS[1]], ["re:", "a"]
    ]  # fmt: skip
    answers = cli("compare", *model_flags, "--json")
    assert [(answer["model"], answer["content"]) for answer in answers] == [
        (spec, "re: a") for spec in TWO_MODELS
    ]
    assert cli("switch", answers[1]["checkpoint"], "--json")["messages"][-1]["model"] == TWO_MODELS[1]
    assert len(cli("compare", "-c", "b", *model_flags, "--json")) == 2

    steps = cli("log", "--all", "--json")
    assert "2 to 4" in cli("compare", "c", "--model", "echo", code=2).err
    assert "2 to 4" in cli("compare", "c", *model_flags * 3, code=2).err
    assert "nobody" in cli("compare", "c", *model_flags, "--preset", "nobody", code=2).err
    assert "nowhere" in cli("compare", "-c", "c", *model_flags, "--model", "nowhere:x", code=2).err
    assert (cli("log", "--all", "--json"), len(cli("threads", "--json"))) == (steps, 1)


def test_cli_compares_presets(cli, config_file):
    config_file.write_text("[presets.cold]\ntemperature = 0.0\n[presets.hot]\ntemperature = 1.0\n")
    answers = cli("compare", "a", "--preset", "cold", "--preset", "hot", "--json")
    assert [answer["preset"] for answer in answers] == ["cold", "hot"]


def test_compare_is_rejected_for_a_user_graph():
    with Chat(graph=f"{USER_GRAPHS_FILE}:builder") as chat, pytest.raises(ChatError, match="its own models"):
        chat.thread().compare("a", models=["echo", "echo"])


async def select_models(tui, *specs):
    await tui.pilot.press("f9")
    await tui.wait_until("Compare 2 to 4")
    for spec in specs:
        await tui.pilot.press(*spec, "tab")
    await tui.pilot.press("enter")


@pytest.mark.parametrize("width", [60, 140])
async def test_tui_shows_diffs_and_selects_compared_answers(provider, width):
    provider.script_by_model = {"mock": [["The cat is black."]], "second": [["The cat is white."]]}
    async with launch_tui(Chat, size=(width, 30)) as tui:
        await tui.type_text("a")
        await select_models(tui, TWO_MODELS[1])
        await tui.wait_until("Your next message")
        lines = tui.get_screen_text().splitlines()
        assert any("black" in line and "white" in line for line in lines) == (width == 140)
        assert "● openai:mock" in tui.get_screen_text() and " s" in next(
            line for line in lines if TWO_MODELS[1] in line
        )
        await tui.press_keys("up", "d")
        assert "blackwhite" in tui.get_screen_text()
        await tui.press_keys("right", "enter")
        assert (
            tui.get_message_texts() == ["a", "The cat is white."]
            and f"makes {TWO_MODELS[1]}" in tui.get_screen_text()
        )
        await tui.press_keys("up", "u")
        assert (tui.get_message_texts(), tui.app.prompt.text) == ([], "")


async def test_comparison_hint_is_hidden_in_other_threads(provider):
    async with launch_tui(Chat) as tui:
        await tui.type_text("a")
        await select_models(tui, TWO_MODELS[1])
        await tui.wait_until("Your next message")
        await tui.press_keys("ctrl+n")
        assert tui.get_message_texts() == [] and "Your next message" not in tui.get_screen_text()


async def test_prompt_stays_editable_and_selecting_an_answer_cancels_other_runs(provider):
    provider.script_by_model = {"mock": ["hang"]}
    async with launch_tui(Chat) as tui:
        await tui.type_text("a")
        await select_models(tui, TWO_MODELS[1])
        await tui.wait_until(
            lambda: tui.get_screen_text().count("re:") == 2 and tui.get_screen_text().count("answering") == 1
        )
        await tui.type_text("next")
        assert tui.app.prompt.text == "next"
        await tui.pilot.press("shift+tab")
        await tui.press_keys("enter")
        assert (tui.get_message_texts(), tui.app.prompt.text) == (["a", "re: a"], "next")


async def test_replay_with_another_model_in_the_tui(provider):
    async with launch_tui(Chat) as tui:
        await tui.send_prompts("a")
        await tui.press_keys("up", "m", *TWO_MODELS[1], "enter")
        assert tui.app.session.snapshot.messages[-1].model == TWO_MODELS[1]
        await tui.press_keys("up", "left")
        assert tui.app.session.model == "openai:mock"


async def test_tui_compares_from_the_viewed_checkpoint(provider):
    async with launch_tui(Chat) as tui:
        await tui.send_prompts("a", "b")
        await tui.press_keys("ctrl+t", "up")
        await select_models(tui, TWO_MODELS[1])
        await tui.wait_until("Your next message")
        await tui.press_keys("escape")
        assert tui.get_message_texts() == ["a", "re: a"] and len(tui.app.session.history.branches()) == 3


def test_prompt_and_partial_replies_survive_sigkill(provider, cli):
    provider.script = ["hang", "hang"]
    with (
        PseudoTerminal("compare", "a", "--model", TWO_MODELS[0], "--model", TWO_MODELS[1]) as terminal,
        Chat() as chat,
    ):
        terminal.read_until(
            lambda: chat.threads() and len(chat.history().view.metadata.to_json().get("partial", ())) == 2
        )
    snapshot = cli("show", "--json")
    assert ([message["content"] for message in snapshot["messages"]], snapshot["unfinished"]) == (["a"], True)
    for branch in cli("branches", "--json"):
        assert cli("switch", branch["checkpoint"], "--json")["messages"][-1]["content"] == "re: "
    assert cli("continue", "--json")["messages"][0]["model"] in TWO_MODELS


def test_a_branch_with_a_comparison_and_a_pick_can_be_recorded_and_checked(provider, cli):
    side = cli("send", "side", "--json")["checkpoint"]
    cli("undo")
    cli("compare", "-c", "a", "--model", TWO_MODELS[0], "--model", TWO_MODELS[1])
    cli("pick", "1", "--from", side)
    cli("send", "-c", "b")
    cli("record", "case.yaml")
    assert cli("check", "case.yaml", "--json")[0]["passed"]
