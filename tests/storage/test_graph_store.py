"""Tests that store items are scoped to their graph, and that erasing a thread erases its store writes."""

from contextlib import ExitStack

import pytest

from chatagent import Chat
from chatagent.presentation.erasure_questions import format_delete_question
from tests.support.observers import read_stored_bytes
from tests.support.store_graphs import build_notes_graph


@pytest.fixture(params=["sqlite", "postgres"])
def open_chat(request):
    database = request.getfixturevalue("postgres") if request.param == "postgres" else None
    with ExitStack() as stack:
        yield lambda name="notes", **options: stack.enter_context(
            Chat(database, graph=name and build_notes_graph(name), **options)
        )


def list_items(chat):
    reply = (thread := chat.thread()).send("list").reply
    thread.delete()
    return reply


def test_threads_of_one_graph_share_items_and_other_graphs_see_none(open_chat):
    open_chat().thread().send("put pet cat")
    assert [list_items(open_chat(name)) for name in ("notes", "other")] == ["pet=cat", "empty"]


def test_delete_erases_the_threads_writes_without_its_graph(open_chat, home):
    chat = open_chat()
    chat.thread("retained").send("put pet cat")
    for prompt in ("put pet zanzibar", "put toy zanzibar"):
        chat.thread("deleted").send(prompt)
    history = open_chat(None).history("deleted")
    assert "keys of the graph's store will be erased: " in format_delete_question(history.view)
    history.delete()
    assert list_items(chat) == "pet=cat"
    assert b"zanzibar" not in read_stored_bytes(home)


def test_delete_keeps_a_newer_value_from_another_thread(open_chat, home):
    chat = open_chat()
    chat.thread("deleted").send("put pet zanzibar")
    chat.thread("retained").send("put pet cat")
    chat.thread("deleted").delete()
    assert (list_items(chat), b"zanzibar" in read_stored_bytes(home)) == ("pet=cat", False)


def test_an_item_that_the_graph_deleted_is_not_restored(open_chat):
    chat = open_chat()
    for prompt in ("put pet cat", "delete pet"):
        chat.thread("retained").send(prompt)
    chat.thread("deleted").send("put pet dog")
    chat.thread("deleted").delete()
    assert list_items(chat) == "empty"


def test_prune_erases_only_the_writes_of_that_branch(open_chat):
    (thread := (chat := open_chat()).thread()).send("put pet cat")
    thread.send("put pet dog")
    thread.edit(3, "put toy ball", regenerate=True)
    thread.prune()
    assert list_items(chat) == "pet=cat toy=ball"


def test_forget_erases_a_store_write_that_contains_part_of_the_message(open_chat, home):
    (thread := (chat := open_chat()).thread()).send("put toy ball")
    thread.send("put code my secret number is 4471")
    thread.send("put pet cat")
    assert [location.kind for location in thread.plan_to_forget(3).places] == [
        "graph's write to the store key 'code'"
    ]
    thread.forget(3)
    assert list_items(chat) == "pet=cat toy=ball"


def test_forgetting_a_text_keeps_the_items_in_their_scope(open_chat):
    (chat := open_chat()).thread("notes").send("put pet value-graph-key")
    for text in ("graph", "value", "key"):
        chat.forget_text(text)
    assert list_items(chat) == "pet=[forgotten]-[forgotten]-[forgotten]"
    assert list_items(open_chat("other")) == "empty"
    chat.thread("notes").delete()
    assert list_items(chat) == "empty"


def test_adopting_a_thread_moves_its_store_writes_to_the_new_graph(open_chat):
    open_chat().thread("moved").send("put pet cat")
    open_chat().thread("other").send("put toy ball")
    assert open_chat("renamed", adopt=True).thread("moved").send("list").reply == "pet=cat"
    open_chat(None).history("moved").delete()
    assert [list_items(open_chat(name)) for name in ("notes", "renamed")] == ["toy=ball", "empty"]


def test_adopting_one_thread_of_a_moved_graph_migrates_all_store_items(cli, home):
    (home / "first.py").write_text("from tests.support.store_graphs import build_notes_graph\n")
    for prompt in ("put pet cat", "put toy ball"):
        cli("send", prompt, "--graph", "first.py:build_notes_graph")
    (home / "first.py").rename("second.py")
    assert (
        cli("send", "-c", "list", "--adopt", "--graph", "second.py:build_notes_graph").out
        == "pet=cat toy=ball\n"
    )
