"""Cherry-picking a turn from another branch, and detecting stale replies."""

import shutil

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langgraph.graph import MessagesState

from chatagent import Chat, ChatError
from chatagent.presentation.message_details import render_stale_causes
from chatagent.presentation.spans import to_plain_text
from chatagent.records import LEFT_OUT, PINNED
from tests.support.paths import FIXTURES
from tests.support.scripted_model import ScriptedModel, build_tool_call_prompt, build_write_prompt, get_texts
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import answer, build_single_node_graph

CALCULATOR_PROMPT = build_tool_call_prompt(("calculator", {"expression": "1+1"}))


def list_stale_numbers(thread):
    return [
        number
        for number, message in enumerate(thread.snapshot().to_json()["messages"], 1)
        if message.get("stale")
    ]


def list_reducer_effects(thread):
    return [effect["effect"] for effect in thread.inspect().to_json()["channels"][0]["effects"]]


def send_prompts(thread, *prompts, **settings):
    """Send `prompts` in order, and return the last checkpoint's ID."""
    return [thread.send(prompt, **settings).after.checkpoint for prompt in prompts][-1]


def test_pick_appends_a_new_turn_and_records_its_source(thread, model):
    source_tip = send_prompts(thread, "a", "side")
    thread.undo()
    send_prompts(thread, "b")
    request_count, change = len(model.requests), thread.pick(4, source_tip)
    assert get_texts(change.after) == ["a", "re: a", "b", "re: b", "side", "re: side"]
    assert [message.picked_from for message in change.messages] == [source_tip, source_tip]
    assert (list_reducer_effects(thread), list_stale_numbers(thread), len(model.requests)) == (
        ["appended"] * 2,
        [],
        request_count,
    )
    with pytest.raises(ChatError, match="already"):
        thread.pick("last", source_tip)
    assert (thread.undo(), len(thread.snapshot().messages)) == ("pick", 4)


def test_pick_replaces_a_reply_in_place_and_makes_later_replies_stale(thread):
    send_prompts(thread, "a")
    edited_tip = thread.edit(2, "better").after.checkpoint
    thread.undo()
    send_prompts(thread, "b")
    change = thread.pick(2, edited_tip)
    assert (get_texts(change.after), change.after.messages.ids) == (
        ["a", "better", "b", "re: b"],
        change.before.messages.ids,
    )
    assert (list_reducer_effects(thread), list_stale_numbers(thread)) == (["replaced"], [4])


def test_pick_of_a_longer_or_shorter_turn_keeps_tool_calls_paired_with_results(thread):
    tool_turn_tip = send_prompts(thread, CALCULATOR_PROMPT)
    plain_turn_tip = thread.edit(1, "a", regenerate=True).after.checkpoint
    send_prompts(thread, "b")
    assert get_texts(thread.pick(3, tool_turn_tip).after) == [
        CALCULATOR_PROMPT,
        "",
        "2",
        "re: 2",
        "b",
        "re: b",
    ]
    assert list_reducer_effects(thread) == ["replaced", "replaced", "inserted", "inserted"]
    assert len(thread.snapshot().next_request("c").messages) == 7
    assert get_texts(thread.pick(1, plain_turn_tip).after) == ["a", "re: a", "b", "re: b"]


def test_pick_closes_a_pending_tool_call_and_rejects_an_unfinished_source_turn(thread):
    source_tip = send_prompts(thread, "side")
    thread.undo()
    pending_tip = send_prompts(thread, build_write_prompt("a.txt"))
    after = thread.pick(1, source_tip).after
    assert ([m.role for m in after.messages], after.next) == (
        ["user", "assistant", "tool", "user", "assistant"],
        (),
    )
    thread.switch(source_tip)
    with pytest.raises(ChatError, match="not finished"):
        thread.pick(1, pending_tip)


def test_pick_preserves_the_left_out_mark(thread):
    send_prompts(thread, "secret")
    source_tip = thread.mark(1, LEFT_OUT).after.checkpoint
    thread.switch("@-2")
    thread.pick(1, source_tip)
    assert "secret" not in get_texts(thread.snapshot().next_request("b"))


def test_picked_reply_is_stale_if_its_context_differs(thread):
    source_tip = send_prompts(thread, "my cat is black", "what colour?")
    thread.edit(1, "my cat is white", regenerate=True)
    after = thread.pick("last", source_tip).after
    assert (
        to_plain_text(render_stale_causes(after, 3)[0])
        == "message 1 has changed: my cat is [-black-]→{+white+}"
    )
    thread.prune()
    assert get_texts(thread.snapshot())[-1] == "re: what colour?"


def test_edit_or_removal_makes_later_replies_stale_until_reverted(thread):
    send_prompts(thread, "a", "b", "c")
    thread.edit(3, "B")
    send_prompts(thread, "d")
    assert list_stale_numbers(thread) == [4, 6]
    thread.edit(3, "b")
    assert list_stale_numbers(thread) == [8]
    thread.undo()
    thread.remove(2)
    assert list_stale_numbers(thread) == [3, 5, 7]
    assert list(map(to_plain_text, render_stale_causes(thread.snapshot(), 6))) == ["removed: re: a"]
    thread.regenerate(5)  # The new reply has the same text.
    assert list_stale_numbers(thread) == [3]
    thread.edit(3, "edited manually")
    assert list_stale_numbers(thread) == [5]


def test_staleness_depends_only_on_messages_in_the_request(thread):
    send_prompts(thread, "a", "b", "c", "d", window=3)
    thread.configure(window=1)
    thread.mark(3, LEFT_OUT)
    assert list_stale_numbers(thread) == []
    thread.edit(1, "A")
    assert list_stale_numbers(thread) == [2, 4]
    thread.mark(5, PINNED)
    send_prompts(thread, "e", "f", window=50)
    thread.edit(3, "B")
    assert list_stale_numbers(thread) == [2, 4, 6]
    send_prompts(thread, "g", window=1)
    thread.edit(5, "C")
    assert list_stale_numbers(thread) == [2, 4, 6, 8, 10, 12, 14]


@pytest.mark.parametrize(
    ("options", "expected_stale"), [({}, False), ({"memory": True}, True), ({"summary": True}, True)]
)
def test_staleness_includes_recalled_and_summarized_messages(model, options, expected_stale):
    with Chat(model=model, window=1, **options) as chat:
        send_prompts(thread := chat.thread(), "the zebra is called Zed", "b", "what is the zebra called?")
        thread.edit(1, "the zebra is called Max")
        assert (6 in list_stale_numbers(thread)) == expected_stale


def test_staleness_of_old_replies_survives_export_and_import(chat, thread, home):
    send_prompts(thread, "a", "b", window=3)
    thread.edit(1, "A")
    send_prompts(thread, *map(str, range(80)))
    chat.export("out.json", "json")
    with Chat(home / "other.db") as importing_chat:
        importing_chat.import_from("out.json")
        assert (
            list_stale_numbers(importing_chat.history("test"))
            == list_stale_numbers(chat.history("test"))
            == [2, 4]
        )


def test_staleness_is_detected_in_a_format_1_database(home):
    shutil.copy(FIXTURES / "format-1.db", home / "old.db")
    with Chat(home / "old.db", model="echo") as chat:
        thread = chat.thread(max(chat.threads(), key=lambda info: info.message_count).id)
        thread.edit(1, "something else")
        assert 2 in list_stale_numbers(thread)


def test_pick_and_staleness_work_on_a_user_graph():
    with Chat(graph=build_single_node_graph(MessagesState, answer)) as chat:
        source_tip = send_prompts(thread := chat.thread(), "a", "side")
        thread.undo()
        send_prompts(thread, "b")
        assert get_texts(thread.pick("last", source_tip).after)[::2] == ["a", "b", "side"]
        assert list_stale_numbers(thread) == []
        thread.edit(3, "B")
        assert list_stale_numbers(thread) == [4]


def test_summarization_by_a_user_graph_does_not_make_a_picked_reply_stale():
    summarization = SummarizationMiddleware(ScriptedModel(), trigger=("messages", 7), keep=("messages", 3))
    with Chat(graph=create_agent(ScriptedModel(), middleware=[summarization])) as chat:
        source_tip = send_prompts(thread := chat.thread(), "a", "side")
        thread.undo()
        send_prompts(thread, "b")
        thread.pick("last", source_tip)
        send_prompts(thread, "c")
        assert (get_texts(thread.snapshot())[1:3], list_stale_numbers(thread)) == (["side", "re: side"], [])


def test_cli_picks_a_turn_and_reports_stale_replies(cli):
    cli("send", "a")
    source_tip = cli("send", "-c", "side", "--json")["checkpoint"]
    cli("undo")
    assert [
        m["picked_from"] for m in cli("pick", "last", "--from", source_tip[-7:], "--json")["messages"]
    ] == [source_tip] * 2
    assert f"picked from {source_tip[-7:]}" in cli("show").out
    assert "`replay --message 2`" in cli("edit", "1", "A").err
    assert "message 1 has changed: [-a-]→{+A+}" in cli("show").out
    cli("replay", "--message", "2", "--all")
    assert [m.get("stale") for m in cli("show", "--json")["messages"]] == [None, False, None, False]
    assert "no model was called" in cli("edit", "last", "x", "--regenerate").err
    assert "no checkpoint" in cli("pick", "1", "--from", "nowhere", code=1).err


async def test_tui_picks_a_turn_and_labels_stale_replies(model):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("a", "side")
        await tui.press_keys("up", "u", "P")
        await tui.wait_until("re: side")
        await tui.press_keys("enter")
        assert (
            tui.get_message_texts() == ["a", "re: a", "side", "re: side"]
            and "picked from" in tui.get_screen_text()
        )
        await tui.press_keys("P")
        await tui.wait_until("No other branch has a turn")

        await tui.press_keys("end", "e")
        assert "^R replay" not in tui.get_screen_text() and "rebase" not in tui.get_screen_text()
        await tui.press_keys("escape", "home", "e")
        assert "^R replay" in tui.get_screen_text()
        await tui.press_keys("2", "enter", "down")
        assert (
            "message 1 has changed: a→a2" in tui.get_screen_text()
            and tui.get_screen_text().count("stale") == 2
        )
        await tui.press_keys("r")
        assert tui.get_message_texts() == ["a2", "re: a2"] and "stale" not in tui.get_screen_text()
