"""Invalid arguments to the Python API raise an error that names the value, and change nothing."""

import pytest
from langchain_core.messages import HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from chatagent import Chat, ChatError, build_graph


def test_unknown_mark_is_rejected(thread):
    thread.send("a")
    with pytest.raises(ChatError, match="'pin' is not a mark"):
        thread.mark(1, "pin")


@pytest.mark.parametrize("position", [2, 3, -3])
def test_stale_rejects_a_position_without_a_message(thread, position):
    thread.send("a")
    snapshot = thread.edit(1, "b").after
    assert snapshot.stale(1) and snapshot.stale(-1)
    with pytest.raises(IndexError, match=f"Position {position} is out of range"):
        snapshot.stale(position)


@pytest.mark.parametrize(
    ("answers", "expected"), [({}, "is empty"), ({0: "x"}, "index 0 is out"), ({2: "x"}, "index 2 is out")]
)
def test_interrupt_index_must_be_pending(answers, expected):
    builder = StateGraph(MessagesState).add_node("ask", lambda state: {"messages": [interrupt("Name?")]})
    with Chat(graph=builder.add_edge(START, "ask")) as chat:
        thread = chat.thread()
        thread.send("a")
        head = thread.head
        with pytest.raises(ChatError, match=expected):
            thread.answer_interrupts(answers)
        assert (thread.head, len(thread.snapshot().questions)) == (head, 1)


@pytest.mark.parametrize("keyword", ["window", "window_step"])
def test_build_graph_rejects_a_zero_window_limit(keyword):
    with pytest.raises(ValueError, match="at least 1"):
        build_graph("echo", **{keyword: 0})


def test_attach_with_a_message_object_is_rejected(thread, home):
    (path := home / "notes.txt").write_text("text")
    with pytest.raises(ChatError, match="`attach` needs a string"):
        thread.send(HumanMessage("a"), attach=[path])
    assert thread.head is None


def test_zero_context_size_is_rejected(chat):
    with pytest.raises(ChatError, match="context"):
        chat.set_context_size(0)


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_search_returns_at_most_limit_hits(chat, thread, limit):
    thread.send("walrus")
    assert len(chat.search("walrus", limit=limit)) == limit
