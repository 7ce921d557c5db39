"""Tests for invariant 12: typing, editing text and checking a case never cause a side effect."""

import asyncio
from pathlib import Path
from typing import Literal

import pytest
from langgraph.graph import MessagesState
from langgraph.types import interrupt
from textual import events

from chatagent import Chat, ChatError, check
from chatagent.errors import AmbiguousAnswer, EffectNotAllowed
from tests.support.pseudo_terminal import PseudoTerminal
from tests.support.scripted_model import build_write_prompt
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import build_chain, build_reply_update

PAYMENTS = Path("payments.txt")


def pay(state):
    with PAYMENTS.open("a") as file:
        file.write("paid\n")
    return build_reply_update("paid")


def confirm_and_pay(state):
    return pay(state) if interrupt("Transfer $500?") else build_reply_update("cancelled")


def build_payment_graph():
    return build_chain(MessagesState, confirm_and_pay)


def count_payments():
    return PAYMENTS.read_text().count("paid") if PAYMENTS.exists() else 0


@pytest.mark.parametrize(
    "text",
    [
        "no",
        "N",
        "false",
        "No.",
        "0",
        "nooo",
        "no thanks",
        "Please don’t",
        "I changed my mind, no",
        "hold off",
        "n/a",
        "нет",
        "不要",
    ],
)
def test_typed_negative_is_rejected_and_interrupt_stays_pending(text):
    with Chat(graph=build_payment_graph()) as chat:
        interrupted_checkpoint = (thread := chat.thread()).send("go").after.checkpoint
        with pytest.raises(AmbiguousAnswer, match="resume false"):
            thread.send(text)
        assert (thread.head, thread.resume(False).reply, count_payments()) == (
            interrupted_checkpoint,
            "cancelled",
            0,
        )


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        (None, "Nora", "'Nora'"),
        (Literal["yes", "no"], "no", "'no'"),
        (bool, "No.", "False"),
        (bool, "y", "True"),
    ],
)
def test_unambiguous_answer_is_converted_to_the_response_schema_type(schema, text, expected):
    with Chat(
        graph=build_chain(
            MessagesState, lambda _: build_reply_update(repr(interrupt("?", response_schema=schema)))
        )
    ) as chat:
        (thread := chat.thread()).send("go")
        assert thread.send(text).reply == expected


def test_typed_negative_is_rejected_when_response_schema_is_str():
    graph = build_chain(
        MessagesState,
        lambda _: build_reply_update("paid" if interrupt("?", response_schema=str) else "cancelled"),
    )
    with Chat(graph=graph) as chat:
        (thread := chat.thread()).send("go")
        with pytest.raises(AmbiguousAnswer, match="""`resume '""'`"""):
            thread.send("no")
        assert thread.resume("").reply == "cancelled"


def test_cli_error_for_typed_negative_suggests_resume_command(cli):
    graph_arguments = "--graph", f"{__file__}:build_payment_graph"
    cli("send", "go", *graph_arguments, code=3)
    assert """`resume '"no"'`""" in cli("send", "-c", "no", *graph_arguments, code=2).err
    assert (cli("resume", "false", *graph_arguments).out, count_payments()) == ("cancelled\n", 0)


async def test_tui_prompts_for_resume_value_after_typed_negative():
    async with launch_tui(lambda: Chat(graph=build_payment_graph())) as tui:
        await tui.send_prompts("go", "no")
        await tui.wait_until("Resume with which value?")
        await tui.press_keys("enter")
        await tui.wait_until(lambda: tui.get_message_texts() == ["go", "cancelled"])
        assert (tui.app.prompt.text, count_payments()) == ("", 0)


def record_payment(graph, decide):
    with Chat(graph=graph) as chat:
        (thread := chat.thread()).send("go")
        decide(thread)
        thread.record("case.yaml")


@pytest.mark.parametrize(
    "decide", [lambda thread: thread.approve(), lambda thread: thread.send("yes")], ids=["approve", "typed"]
)
def test_check_stops_at_a_recorded_approval(cli, decide):
    record_payment(build_payment_graph(), decide)
    command = "check", "case.yaml", "--graph", f"{__file__}:build_payment_graph"
    for options in ((), ("--update",), ("--live",)):
        error = cli(*command, *options, code=1).err
        assert ("turn 2" in error, "--allow-effects" in error, count_payments()) == (True, True, 1)
    assert (cli(*command, "--allow-effects").out.startswith("ok"), count_payments()) == (True, 2)


def test_check_replays_a_recorded_rejection():
    record_payment(build_payment_graph(), lambda thread: thread.reject())
    check("case.yaml", build_payment_graph())
    assert count_payments() == 0


def test_check_stops_at_a_static_breakpoint():
    graph = build_chain(MessagesState, lambda _: build_reply_update("planned"), pay).compile(
        interrupt_before=["pay"]
    )
    record_payment(graph, lambda thread: thread.resume())
    with pytest.raises(EffectNotAllowed):
        check("case.yaml", graph)
    assert count_payments() == 1
    check("case.yaml", graph, allow_effects=True)
    assert count_payments() == 2


@pytest.mark.parametrize("allow", [(), ("write_file",)])
def test_check_writes_files_only_with_allow_effects(model, workspace, allow):
    with Chat(model=model, workspace=workspace, allow=allow) as chat:
        if (thread := chat.thread()).send(build_write_prompt("a.txt")).after.pending:
            thread.approve()
        thread.record("case.yaml")
    (workspace / "a.txt").unlink()
    with pytest.raises(ChatError, match="allow_effects=True"):
        check("case.yaml", workspace=workspace, allow=allow)
    assert not (workspace / "a.txt").exists()
    check("case.yaml", workspace=workspace, allow=allow, allow_effects=True)
    assert (workspace / "a.txt").exists()


async def test_tui_requires_confirmation_before_check_replays_an_approval():
    record_payment(build_payment_graph(), lambda thread: thread.approve())
    async with launch_tui(lambda: Chat(graph=build_payment_graph())) as tui:
        await tui.run_command("Check a recorded case")
        await tui.press_keys("enter")
        await tui.wait_until("Allow side effects?")
        assert count_payments() == 1
        await tui.press_keys("y")
        await tui.wait_until("ok case.yaml")
        assert count_payments() == 2


@pytest.mark.parametrize(
    ("draft", "keys", "expected"),
    [
        ("two words", ["ctrl+w", "ctrl+y"], "two words"),
        ("word", ["ctrl+w", "ctrl+y"], "word"),
        ("a b c", ["ctrl+w", "ctrl+w", "ctrl+y", "ctrl+y"], "a b c"),
        ("word", ["ctrl+u", "left", "ctrl+y"], "word"),
        ("word", ["ctrl+z", "ctrl+y"], "word"),
        ("word", ["home", "ctrl+e", "s"], "words"),
        ("word", ["ctrl+x", "ctrl+y"], ""),
    ],
)
async def test_editing_keys_edit_the_draft_while_a_tool_call_is_pending(
    model, workspace, draft, keys, expected
):
    with Chat(model=model, workspace=workspace) as chat:
        chat.thread().send(build_write_prompt("a.txt"))
    async with launch_tui(lambda: Chat(model=model, workspace=workspace)) as tui:
        await tui.type_text(draft)
        await tui.wait_until("Tab ^Y approve")
        await tui.press_keys(*keys)
        assert (tui.app.prompt.text, len(tui.app.screen_stack)) == (expected, 1)
        assert not (workspace / "a.txt").exists()
        await tui.press_keys("tab", "ctrl+y")
        assert (workspace / "a.txt").exists()


def test_keys_that_arrive_in_one_read_do_not_approve(provider, cli, workspace):
    cli("send", build_write_prompt("a.txt"), "--workspace", workspace, code=3)
    with PseudoTerminal("--workspace", str(workspace)) as terminal:
        terminal.read_until("waiting for approval")
        terminal.type_text("word\x17\x19s\r")
        terminal.read_until("re: words")
    assert not (workspace / "a.txt").exists()


async def type_at_intervals(tui, text, interval_seconds):
    """Post a key event for each character of `text`, without waiting for the app to handle it."""
    for character in text:
        tui.app.post_message(events.Key({" ": "space", "\r": "enter"}.get(character, character), character))
        await asyncio.sleep(interval_seconds)


@pytest.mark.parametrize("pane_keys", [["up"], ["ctrl+t"], ["ctrl+l"], ["up", "up", "e", "x", "enter"]])
@pytest.mark.parametrize("text", ["so pick up xorp", "oops", "Hi", "r"])
async def test_text_typed_in_a_pane_is_redirected_to_the_input(model, pane_keys, text):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("first")
        await tui.press_keys(*pane_keys)
        assert tui.app.focus_scope != "input"
        await type_at_intervals(tui, f"{text}\r", 0)
        await tui.wait_until(f"re: {text}")
        snapshot = tui.app.session.snapshot
        assert (tui.get_message_texts()[2], snapshot.marks, snapshot.next_conditions.settings.system) == (
            text,
            {},
            "",
        )
        assert len(model.requests) == 2


@pytest.mark.parametrize("text", ["actually no", "aa", "a\r"])
async def test_text_starting_with_the_approval_key_does_not_approve(model, workspace, text):
    async with launch_tui(lambda: Chat(model=model, workspace=workspace)) as tui:
        await tui.send_prompts(build_write_prompt("a.txt"))
        await tui.press_keys("up")
        await type_at_intervals(tui, text, 0)
        await tui.wait_until(lambda: tui.app.focus_scope == "input")
        await tui.wait_until_idle()
        assert not (workspace / "a.txt").exists()


async def test_a_repeated_key_is_still_a_command(model):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("a", "b", "c")
        await tui.press_keys("up")
        await type_at_intervals(tui, "uu", 0)
        await tui.wait_until(lambda: tui.get_message_texts() == ["a", "re: a"])


@pytest.mark.parametrize("keys", [["up", "r"], ["up", "up", "e", "x", "ctrl+r"], ["ctrl+t", "r"]])
async def test_action_that_generates_a_reply_focuses_the_input(model, keys):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("a")
        await tui.press_keys(*keys)
        await tui.wait_until(lambda: len(model.requests) == 2)
        assert tui.app.focus_scope == "input"
