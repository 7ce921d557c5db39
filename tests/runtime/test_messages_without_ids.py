"""Every action gives the same result on an imported thread, whether or not its messages have IDs."""

from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState

from chatagent import Chat
from tests.support.scripted_model import get_texts
from tests.support.user_graphs import build_single_node_graph


def append_without_ids(old, new):
    return old + [
        message if isinstance(message, tuple | list) else message.model_copy(update={"id": None})
        for message in new
    ]


class AppendingState(TypedDict):
    messages: Annotated[list, append_without_ids]


def write_stock_database(message_form):
    def reply_ok(state):
        return {"messages": [AIMessage("ok") if message_form == "objects" else ("ai", "ok")]}

    with SqliteSaver.from_conn_string("stock.db") as saver:
        graph = build_single_node_graph(AppendingState, reply_ok).compile(saver)
        for text in ("one", "two", "one"):
            config = {"configurable": {"thread_id": "imported"}}
            prompt = HumanMessage(text) if message_form == "objects" else ("user", text)
            graph.update_state(config, {"messages": [prompt]}, "__start__")
            graph.invoke(None, config)


@pytest.fixture(params=["objects", "tuples"])
def imported_thread(request, chat):
    write_stock_database(request.param)
    chat.import_from("stock.db")
    thread = chat.thread("imported")
    assert thread.snapshot().messages.ids == [""] * 6
    return thread


def test_edit_replaces_the_message(imported_thread):
    change = imported_thread.edit(1, "edited")
    assert get_texts(change.after) == ["edited", "ok", "two", "ok", "one", "ok"]
    assert (change.positions, len(change.diff.entries)) == ([0], 1)
    assert change.after.stale(1)
    assert imported_thread.undo() == "edit"
    assert get_texts(imported_thread.snapshot()) == ["one", "ok", "two", "ok", "one", "ok"]


def test_rebase_sends_only_the_new_text(imported_thread, model):
    change = imported_thread.edit(3, "edited", rebase=True)
    assert get_texts(change.after) == ["one", "ok", "edited", "re: edited", "one", "re: one"]
    assert get_texts(model.requests[-1]) == ["one", "ok", "edited", "re: edited", "one"]


def test_remove_deletes_one_of_several_equal_messages(imported_thread):
    assert get_texts(imported_thread.remove(4).after) == ["one", "ok", "two", "one", "ok"]


def test_marks_apply_to_one_message(imported_thread, model):
    imported_thread.mark(3, "left out")
    imported_thread.mark(1, "pinned")
    assert imported_thread.send("next", window=1).positions == [6, 7]
    assert get_texts(model.requests[-1]) == ["one", "ok", "next"]
    imported_thread.send("last", window=20)
    assert "two" not in get_texts(model.requests[-1])


def test_replay_from_an_intermediate_checkpoint_duplicates_no_messages(imported_thread):
    after_first_turn = next(step.id for step in imported_thread.log() if step.message_count == 2)
    change = imported_thread.replay(after_first_turn, all=True)
    assert get_texts(change.after) == ["one", "ok", "two", "re: two", "one", "re: one"]


def test_regenerate_after_an_edit_keeps_the_edit(imported_thread):
    imported_thread.edit(1, "edited")
    assert get_texts(imported_thread.regenerate(3).after) == ["edited", "ok", "two", "re: two"]
    assert get_texts(imported_thread.replay(all=True).after) == ["edited", "re: edited", "two", "re: two"]


def test_edit_is_in_place_on_a_user_graph_with_add_messages(imported_thread):
    with Chat(graph=build_single_node_graph(MessagesState)) as chat:
        assert get_texts(chat.thread("imported").edit(3, "edited").after) == [
            "one",
            "ok",
            "edited",
            "ok",
            "one",
            "ok",
        ]
