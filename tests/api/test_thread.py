"""Tests for the `Thread` API: edit, replay, rebase, the window, failures, undo and redo."""

import threading

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver

from chatagent import Cancelled, Chat, ChatError, build_graph
from chatagent.events import Notice, Progress, Token
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support.scripted_model import get_texts


@pytest.fixture
def three_turn_thread(thread):
    for text in "abc":
        thread.send(text)
    return thread


def test_an_edit_in_place_is_an_upsert(three_turn_thread, model):
    change = three_turn_thread.edit(1, "A")
    assert get_texts(change.after) == ["A", "re: a", "b", "re: b", "c", "re: c"]
    first_id = change.before.messages[0].id
    assert change.diff.to_json() == {
        "added": [],
        "removed": [],
        "changed": [{"id": first_id, "before": "a", "after": "A"}],
    }
    assert (get_texts(change), len(model.requests), change.after.next) == (["A"], 3, ())


def test_an_edited_reply_keeps_its_role(three_turn_thread):
    assert [(message.role, message.content) for message in three_turn_thread.edit(2, "better").messages] == [
        ("assistant", "better")
    ]


def test_regenerate_creates_a_branch_and_preserves_earlier_edits(three_turn_thread):
    three_turn_thread.edit(1, "A")
    before = three_turn_thread.snapshot()
    change = three_turn_thread.edit(3, "B", regenerate=True)
    assert get_texts(change.after) == ["A", "re: a", "B", "re: B"]
    assert change.after.messages.ids == before.messages.ids[:4]
    assert [(branch.current, branch.message_count) for branch in three_turn_thread.branches()] == [
        (False, 6),
        (True, 4),
    ]
    assert three_turn_thread.snapshot(before.checkpoint).messages == before.messages


def test_regenerate_from_an_edited_reply_replays_the_next_prompt(three_turn_thread):
    assert get_texts(three_turn_thread.edit(2, "mine", regenerate=True).after) == ["a", "mine", "b", "re: b"]
    assert get_texts(three_turn_thread.edit("last", "end", regenerate=True).after) == [
        "a",
        "mine",
        "b",
        "end",
    ]


def test_rebase_is_one_action_and_reports_its_model_call_count(three_turn_thread):
    events, before = [], three_turn_thread.snapshot()
    three_turn_thread.listener = events.append
    after = three_turn_thread.edit(1, "A", rebase=True).after
    assert (get_texts(after), after.messages.ids) == (
        ["A", "re: A", "b", "re: b", "c", "re: c"],
        before.messages.ids,
    )
    assert "3 model calls" in next(event.text for event in events if isinstance(event, Notice))
    assert sum(isinstance(event, Progress) for event in events) == 2
    assert (
        three_turn_thread.view.resolve_reference("@-1"),
        three_turn_thread.undo(),
        three_turn_thread.head,
    ) == (
        three_turn_thread.log()[1].id,
        "rebase",
        before.checkpoint,
    )


def test_cancelled_rebase_leaves_the_original_branch_unchanged(three_turn_thread, model):
    before = three_turn_thread.snapshot()
    three_turn_thread.listener = lambda event: isinstance(event, Progress) and three_turn_thread.cancel()
    with pytest.raises(Cancelled):
        three_turn_thread.edit(1, "A", rebase=True)
    assert get_texts(three_turn_thread.snapshot()) == ["A", "re: A", "b"]
    three_turn_thread.undo()
    assert three_turn_thread.snapshot().messages == before.messages


@pytest.mark.parametrize(
    ("step_index", "expected_prompts"),
    [(0, "a"), (1, "a"), (2, "a"), (3, "ab"), (4, "ab"), (5, "ab"), (6, "abc"), (9, "abc")],
)
def test_replay_from_each_kind_of_checkpoint(three_turn_thread, model, step_index, expected_prompts):
    before = three_turn_thread.snapshot()
    after = three_turn_thread.replay(three_turn_thread.log()[step_index].id).after
    assert get_texts(after) == [text for prompt in expected_prompts for text in (prompt, f"re: {prompt}")]
    assert after.messages.ids == before.messages.ids[: len(after.messages)]
    assert len(model.requests) == 4
    assert [branch.checkpoint for branch in three_turn_thread.branches()] == [
        before.checkpoint,
        after.checkpoint,
    ]


def test_replay_all_applies_setting_overrides_to_every_turn(three_turn_thread, model):
    after = three_turn_thread.replay(all=True, system="Be brief.", window=1).after
    assert len(after.messages) == 6
    assert [get_texts(request) for request in model.requests[3:]] == [
        ["Be brief.", prompt] for prompt in "abc"
    ]
    assert three_turn_thread.settings.window == 1


def test_replay_all_from_a_checkpoint_replays_only_later_turns(three_turn_thread, model):
    assert len(three_turn_thread.replay("@-2", all=True).after.messages) == 6
    assert [request[-1].text for request in model.requests[3:]] == ["b", "c"]


def test_mid_turn_replay_applies_the_window_override(three_turn_thread, model):
    three_turn_thread.replay(three_turn_thread.log()[-2].id, window=1)
    assert get_texts(model.requests[-1]) == ["c"]


def test_trimmed_message_reenters_the_window_on_resize_but_not_on_edit(three_turn_thread, model, chat):
    three_turn_thread.configure(window=3)
    three_turn_thread.edit(1, "A")
    window = chat.adapter.saver.get(build_checkpoint_config(three_turn_thread.id, three_turn_thread.head))[
        "channel_values"
    ]["window"]
    assert get_texts(window) == ["c", "re: c"]
    three_turn_thread.send("d")
    assert get_texts(model.requests[-1]) == ["c", "re: c", "d"]
    three_turn_thread.send("e", window=99)
    assert get_texts(model.requests[-1])[0] == "A"


def test_pinned_and_left_out_marks_change_the_request_as_previewed(three_turn_thread, model):
    three_turn_thread.configure(window=5)
    three_turn_thread.mark(2, "pinned")
    three_turn_thread.mark(6, "left out")
    preview = three_turn_thread.snapshot().next_request("d")
    three_turn_thread.send("d")
    assert get_texts(model.requests[-1]) == get_texts(preview) == ["a", "re: a", "b", "re: b", "c", "d"]
    three_turn_thread.send("e")
    assert get_texts(model.requests[-1]) == ["a", "re: a", "c", "d", "re: d", "e"]
    three_turn_thread.edit(5, "C", regenerate=True, window=1)
    assert get_texts(model.requests[-1]) == ["a", "re: a", "C"]


def test_earlier_snapshot_has_its_stored_window_but_previews_with_current_settings(three_turn_thread, model):
    three_turn_thread.configure(window=1)
    earlier_snapshot = three_turn_thread.snapshot("@-1")
    three_turn_thread.send("d", at="@-1")
    assert (
        len(earlier_snapshot.window),
        get_texts(earlier_snapshot.next_request("d")),
        get_texts(model.requests[-1]),
    ) == (
        4,
        ["d"],
        ["d"],
    )


def test_request_is_trimmed_to_the_context_limit(model):
    with Chat(model=model, context=400) as chat:
        thread = chat.thread()
        for letter in "abc":
            preview = thread.snapshot().next_request(letter * 300)
            thread.send(letter * 300)
        assert [text[-1] for text in get_texts(model.requests[-1])] == ["b", "b", "c"]
        assert get_texts(preview) == get_texts(model.requests[-1])
        with pytest.raises(ChatError, match="This turn alone is about"):
            thread.send("x" * 3000)


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda thread: thread.edit("nonsense", "x", window=2),
        lambda thread: thread.edit(7, "x"),
        lambda thread: thread.edit(0, "x"),
        lambda thread: thread.edit(1, " \n"),
        lambda thread: thread.send(""),
        lambda thread: thread.send("x", at="1f000000-0000-6000-8000-000000000000"),
        lambda thread: thread.send("x", window=0),
        lambda thread: thread.send("x", model="nonsense"),
        lambda thread: thread.send("x", model="nonsense:model"),
        lambda thread: thread.replay("@-4"),
        lambda thread: thread.switch("zzzz"),
        lambda thread: thread.approve(),
    ],
)
def test_invalid_operation_leaves_the_thread_unchanged(three_turn_thread, invalid_operation):
    before = three_turn_thread.log(all=True), three_turn_thread.head, three_turn_thread.settings
    with pytest.raises(ChatError):
        invalid_operation(three_turn_thread)
    assert (three_turn_thread.log(all=True), three_turn_thread.head, three_turn_thread.settings) == before


def test_a_failed_turn_keeps_its_prompt_and_resumes(thread, model):
    model.next_failure = "fail"
    with pytest.raises(ChatError, match="the model is down"):
        thread.send("a")
    assert (get_texts(thread.snapshot()), thread.snapshot().unfinished) == (["a"], True)
    assert get_texts(thread.replay().after) == ["a", "re: a"]
    assert len(thread.branches()) == 1


def test_cancel_saves_the_partial_reply_and_replay_replaces_it(thread, model):
    model.next_failure = "hang"
    thread.listener = lambda event: (
        isinstance(event, Token) and threading.Thread(target=thread.cancel).start()
    )
    with pytest.raises(Cancelled):
        thread.send("a")
    partial = thread.snapshot().messages[-1]
    assert (partial.content, partial.metadata["cut_short"]) == ("re: ", True)
    thread.listener = lambda event: None
    assert [(message.id, message.content) for message in thread.replay().after.messages][1:] == [
        (partial.id, "re: a")
    ]


def test_undo_and_redo_persist_across_a_restart(three_turn_thread, model):
    three_turn_thread.remove(2)
    three_turn_thread.undo()
    three_turn_thread.undo()
    with Chat(model=model) as reopened_chat:
        history = reopened_chat.history("test")
        assert (history.redo(), history.redo()) == ("send", "remove")
        assert get_texts(history.snapshot()) == ["a", "b", "re: b", "c", "re: c"]
        with pytest.raises(ChatError, match="nothing to redo"):
            history.redo()


def test_send_after_undoing_all_actions_starts_an_empty_transcript(thread):
    thread.send("a")
    thread.undo()
    assert get_texts(thread.send("b").after) == ["b", "re: b"]


def test_lone_surrogate_in_a_prompt_is_replaced(thread):
    assert thread.send("a\ud800b").reply == "re: a\ufffdb"


def test_built_in_graph_works_without_chat(model):
    graph, config = (
        build_graph(model, InMemorySaver(), window=3, system="rules"),
        build_checkpoint_config("1"),
    )
    for text in "ab":
        graph.invoke({"messages": [HumanMessage(text, id=text)]}, config)
    graph.update_state(config, {"messages": [HumanMessage("B", id="b")]}, as_node="model")
    chunks = [
        chunk for chunk, _ in graph.stream({"messages": [("user", "c")]}, config, stream_mode="messages")
    ]
    assert get_texts(model.requests[-1]) == ["rules", "B", "re: b", "c"]
    assert "".join(get_texts(chunks)) == "re: c"
    assert {chunk.id for chunk in chunks} == {graph.get_state(config).values["messages"][-1].id}
