"""Tests for leading and pinned messages, previewed provider adaptations, and the summary setting."""

import json
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from chatagent import Chat, last_n_messages
from tests.support.provider_rules import ApiError, get_messages
from tests.support.provider_server import MODEL_SPECS
from tests.support.scripted_model import build_tool_call_prompt, get_texts
from tests.support.tui_driver import launch_tui

LEADING_MESSAGES = [("system", "Be brief."), ("developer", "Answer in Dutch."), ("assistant", "Which order?")]
GREETING_CONVERSATION = [
    {"role": role, "content": text}
    for role, text in [*LEADING_MESSAGES, ("user", "12"), ("assistant", "Dank.")]
]


@pytest.fixture
def greeting_thread_id(cli):
    Path("greeting.json").write_text(json.dumps(GREETING_CONVERSATION))
    return cli("import", "greeting.json", "--json")["threads"][0]


def get_roles(request):
    return [message["role"] for message in get_messages(request) if message["role"] != "system"]


def test_reducer_trims_only_on_overflow_and_preserves_leading_system_messages():
    messages = [
        SystemMessage("a", id="1"),
        SystemMessage("b", id="2"),
        AIMessage("c", id="3"),
        HumanMessage("d", id="4"),
    ]
    assert last_n_messages(40)([], messages) == last_n_messages(2)([], messages) == messages
    assert get_texts(last_n_messages(1)([], messages)) == ["a", "b", "d"]


@pytest.mark.parametrize("spec", MODEL_SPECS)
def test_every_provider_gets_both_system_messages_and_the_greeting(provider, cli, greeting_thread_id, spec):
    preview = cli("context", "next", "--model", spec, "--json")
    cli("send", "-c", "next", "--model", spec)
    assert provider.validation_errors == []
    assert all(message["content"] in json.dumps(provider.requests[-1]) for message in GREETING_CONVERSATION)
    has_inserted_prompt = "(The conversation begins.)" in provider.get_sent_texts()
    assert has_inserted_prompt == ("(The conversation begins.)" in str(preview["adaptations"]))
    assert has_inserted_prompt == any(name in spec for name in ("claude", "gemini", "mistral", "deepseek"))


def test_rejected_leading_reply_triggers_an_adaptation_that_is_previewed(provider, cli, greeting_thread_id):
    assert cli("context", "next", "--json")["adaptations"] == []
    provider.script = [ApiError(400, "Conversation roles must alternate user/assistant/user/assistant/...")]
    cli("send", "-c", "next")
    assert [get_roles(request)[0] for request in provider.requests] == ["assistant", "user"]
    assert 'adapted: The user message "(The conversation begins.)" is inserted' in cli("context", "next").out


def test_a_pinned_greeting_is_sent_from_outside_the_window(chat, model, greeting_thread_id):
    (thread := chat.thread(greeting_thread_id)).mark(3, "pinned")
    thread.send("next", window=1)
    assert get_texts(model.requests[-1]) == ["Be brief.\n\nAnswer in Dutch.", "Which order?", "next"]


def test_a_pinned_system_message_from_the_middle_is_sent(chat, model):
    messages = [
        ("user", "a"),
        ("assistant", "b"),
        ("system", "Use metric units."),
        ("user", "c"),
        ("assistant", "d"),
    ]
    Path("chat.json").write_text(json.dumps([{"role": role, "content": text} for role, text in messages]))
    (thread := chat.thread(chat.import_from("chat.json").threads[0])).mark(3, "pinned")
    thread.send("next", window=1)
    assert get_texts(model.requests[-1]) == ["Use metric units.", "next"]


@pytest.mark.parametrize(
    ("position", "expected"),
    [(1, ["re: 2", "last"]), (3, ["", "2", "re: 2", "last"]), (4, ["re: 2", "last"])],
)
def test_pinning_a_message_includes_the_final_reply_of_its_turn(provider, cli, position, expected):
    prompt = build_tool_call_prompt(("calculator", {"expression": "1+1"}))
    cli("send", prompt, "--window", 1)
    cli("pin", position)
    cli("send", "-c", "between")
    assert cli("context", "last", "--json")["adaptations"] == []
    cli("send", "-c", "last")
    assert provider.get_sent_texts() == [prompt, *expected]


def test_preview_lists_merged_and_inserted_messages(provider, cli):
    cli("send", build_tool_call_prompt(("calculator", {"expression": "1+1"})))
    cli("remove", 4)
    cli("send", "-c", "b")
    cli("remove", 5)
    preview = cli("context", "c", "--json")
    cli("send", "-c", "c")
    assert provider.get_sent_texts()[3:] == ["(The user went on before I had replied.)", "b\n\nc"]
    assert [(adaptation["message"], adaptation["description"]) for adaptation in preview["adaptations"]] == [
        (
            preview["messages"][3]["id"],
            f'The assistant message "{provider.get_sent_texts()[3]}" is inserted before it.',
        ),
        (preview["messages"][4]["id"], "It is merged with the previous message, so that roles alternate."),
    ]


async def test_f2_shows_the_adaptations(provider, cli, greeting_thread_id):
    async with launch_tui(lambda: Chat(model="anthropic:claude-sonnet-5-6")) as tui:
        await tui.press_keys("f2")
        await tui.wait_until('adapted: The user message "(The conversation begins.)" is inserted before it.')


def test_summary_is_saved_with_the_thread(provider, cli):
    cli("send", "alpha", "--summary", "--window", 2)
    for text in ("beta", "gamma", "delta"):
        cli("send", "-c", text)
    assert cli("settings", "--json")["summary"] is True
    assert all(f"user: {text}" in provider.get_sent_texts()[0] for text in ("alpha", "beta", "gamma"))


def test_no_summary_stops_sending_the_summary(provider, cli):
    cli("send", "alpha", "--summary", "--window", 2)
    cli("send", "-c", "beta")
    assert cli("context", "gamma", "--no-summary", "--json")["system"] == ""
    cli("send", "-c", "gamma", "--no-summary")
    cli("send", "-c", "delta")
    assert provider.get_sent_texts() == ["delta"]
