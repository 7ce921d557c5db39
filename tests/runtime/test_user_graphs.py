"""Sending, editing, replaying, interrupts and adoption on the sample user graphs."""

import operator
from typing import Annotated, TypedDict

import pytest

from chatagent import Chat, ChatError, CompactSqliteSaver
from chatagent.events import Token
from tests.support import user_graphs
from tests.support.scripted_model import build_tool_call_prompt, get_texts
from tests.support.user_graphs import USER_GRAPHS_FILE

GRAPH_NAMES = [
    "builder",
    "compiled",
    "custom",
    "build_parallel_graph",
    "build_parallel_leaves_graph",
    "build_approval_agent",
    "subgraph",
    "delta",
    "appending",
    "new_id",
]


@pytest.mark.parametrize("name", GRAPH_NAMES)
def test_history_operations_work_on_a_user_graph(name):
    events = []
    with Chat(graph=getattr(user_graphs, name)) as chat:
        thread = chat.thread(listener=events.append)
        for text in "abc":
            thread.send(text)
        if name in ("build_approval_agent", "subgraph", "new_id"):
            assert "".join(event.text for event in events if isinstance(event, Token)) == "re: are: bre: c"
        original_head = thread.head

        change = thread.edit(2, "edited")
        assert (get_texts(change.after), change.after.next) == (
            ["a", "edited", "b", "re: b", "c", "re: c"],
            (),
        )
        assert get_texts(thread.edit(3, "B", regenerate=True).after) == ["a", "edited", "B", "re: B"]
        assert get_texts(thread.replay().after) == ["a", "edited", "B", "re: B"]
        assert get_texts(thread.send("d").after)[2:] == ["B", "re: B", "d", "re: d"]
        assert get_texts(thread.remove(2).after) == ["a", "B", "re: B", "d", "re: d"]
        assert get_texts(thread.edit(1, "A", rebase=True).after) == ["A", "re: A", "B", "re: B", "d", "re: d"]
        assert chat.threads()[0].message_count == 6
        for step in thread.view.load_tree().get_path(original_head)[1:]:
            thread.switch(original_head)
            texts = get_texts(thread.replay(step.id).after)
            assert texts == ["a", "re: a", "b", "re: b", "c", "re: c"][: len(texts)]
            assert texts[-1].startswith("re: ")
            assert thread.inspect(step.id).to_json()["channels"]
    with Chat() as chat_without_graph:
        history = chat_without_graph.history()
        assert get_texts(history.snapshot(original_head)) == ["a", "re: a", "b", "re: b", "c", "re: c"]
        assert history.log(all=True)[-1].message_count == 6


def test_replay_all_from_any_checkpoint_sends_each_prompt_once():
    with Chat(graph=user_graphs.builder) as chat:
        thread = chat.thread()
        for text in "ab":
            thread.send(text)
        thread.edit(3, "b", regenerate=True)
        original_head = thread.head
        for step in thread.log():
            thread.switch(original_head)
            assert get_texts(thread.replay(step.id, all=True).after) == ["a", "re: a", "b", "re: b"]


def test_custom_state_is_loaded_and_inspected(cli):
    for text in "ab":
        cli("send", text, "--thread", "t", "--graph", f"{USER_GRAPHS_FILE}:custom")
    channels = {channel["channel"]: channel for channel in cli("inspect", "--json")["channels"]}
    assert (channels["profile"]["reducer"], channels["profile"]["after"]) == ("overwrite", {"turns": 2})
    assert (channels["log"]["reducer"], channels["log"]["writes"]) == ("operator.add", [["answered"]])


def test_human_in_the_loop_middleware_supports_approve_reject_and_edit():
    with Chat(graph=user_graphs.build_approval_agent) as chat:
        thread = chat.thread()
        (call,) = thread.send(build_tool_call_prompt(("shout", {"text": "hi"}))).after.pending
        assert (call.name, call.args) == ("shout", {"text": "hi"})
        assert thread.approve().reply == "re: HI"
        thread.undo()
        assert "too loud" in thread.reject(reason="too loud").reply
        thread.undo()
        assert "HO" in thread.approve(args={"text": "ho"}).reply


@pytest.mark.parametrize("name", ["with_interrupt", "with_nested_interrupt"])
def test_plain_interrupt_accepts_any_value_and_a_new_value_after_undo(name):
    with Chat(graph=getattr(user_graphs, name)) as chat:
        thread = chat.thread()
        assert thread.send("a").after.pending[0].args == {"value": {"question": "Sure?"}}
        assert thread.approve(args="blue").reply == "you said blue"
        thread.undo()
        assert get_texts(thread.reject().after) == ["a", "you said False"]


def test_parallel_interrupts_are_answered_individually():
    with Chat(graph=user_graphs.build_two_interrupt_graph) as chat:
        thread = chat.thread()
        first, second = thread.send("a").after.pending
        assert thread.approve(second.id, args=2).after.pending == [first]
        assert get_texts(thread.approve(args=1).after) == ["a", "you said 1", "you said 2"]


@pytest.mark.parametrize(
    ("reference", "expected_error"),
    [
        (f"{USER_GRAPHS_FILE}:missing", "has no `missing`"),
        (f"{USER_GRAPHS_FILE}:Profile", "failed to load"),
        (f"{USER_GRAPHS_FILE}:operator", "is a module"),
        (f"{USER_GRAPHS_FILE}:failing", "The graph failed in answer (user_graphs.py, line "),
        ("nowhere.py:graph", "is not a file"),
        ("no_such_module:graph", "No module named"),
    ],
)
def test_invalid_or_failing_graph_reports_the_cause(cli, reference, expected_error):
    assert expected_error in cli("send", "a", "--graph", reference, code=1).err


def test_sending_with_a_different_graph_requires_adopt(cli):
    cli("send", "a", "--thread", "user-graph", "--graph", f"{USER_GRAPHS_FILE}:builder")
    cli("send", "a", "--thread", "built-in")
    assert "user_graphs.py:builder" in cli("send", "b", "--thread", "user-graph", code=1).err
    assert (
        "built-in graph"
        in cli("send", "b", "--thread", "built-in", "--graph", f"{USER_GRAPHS_FILE}:builder", code=1).err
    )
    assert (
        cli("send", "b", "--thread", "user-graph", "--graph", "tests.support.user_graphs:builder").out
        == "re: b\n"
    )
    assert "saw 5 messages" in cli("send", "c", "--thread", "user-graph", "--adopt").out


def test_pinning_is_rejected_for_a_user_graph():
    with Chat(graph=user_graphs.builder) as chat, pytest.raises(ChatError, match="built-in graph"):
        (thread := chat.thread()).send("a")
        thread.mark(1, "pinned")


def test_paused_thread_with_tuple_messages_can_be_adopted(model):
    class TupleState(TypedDict):
        messages: Annotated[list, operator.add]

    with CompactSqliteSaver.from_conn_string("pairs.db") as saver:
        graph = user_graphs.build_single_node_graph(TupleState).compile(saver, interrupt_before=["answer"])
        graph.invoke({"messages": [("user", "hi")]}, {"configurable": {"thread_id": "t"}})
    with Chat("pairs.db", model=model, adopt=True) as chat:
        assert chat.thread("t").replay().reply == "re: hi"
