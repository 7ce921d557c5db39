"""Tests that attachments are stored once, sent and exported in full, and loaded only on demand."""

import base64
import json
import random
import shutil
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState

from chatagent import Chat, CompactSqliteSaver
from chatagent.checkpoint.database import connect_read_only
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support import user_graphs
from tests.support.observers import read_stored_bytes
from tests.support.paths import FIXTURES

NOTES = "a line of the notes\n" * 150 + "quokka\n"


def write_attachment_files(seed, size=3000):
    """Write `photo.png`, with `size` random bytes from `seed`, and `notes.txt`. Return the image's base64."""
    Path("photo.png").write_bytes(data := b"\x89PNG" + random.Random(seed).randbytes(size))
    Path("notes.txt").write_text(NOTES)
    return base64.b64encode(data).decode()


def count_stored_copies(chat, text):
    return chat.store.db.fetch_value("SELECT count(*) FROM chat_objects WHERE instr(data, ?)", text)


@pytest.mark.parametrize("graph", [None, user_graphs.build_approval_agent])
def test_edited_versions_share_one_stored_attachment(model, graph):
    image = write_attachment_files(0)
    with Chat(model=model, graph=graph) as chat:
        thread = chat.thread()
        thread.send("look", attach=["photo.png", "notes.txt"])
        for number in range(3):
            thread.edit(1, f"look {number}")
        assert (
            count_stored_copies(chat, image),
            len(thread.versions(1)),
            len(chat.search("quokka look 2")),
        ) == (1, 4, 1)
        assert count_stored_copies(chat, NOTES) == 1 + (
            NOTES in thread.snapshot().messages[1].content
        )  # the reply may quote the notes
        for version in thread.versions(1):
            assert version.message.fields["content"][1]["base64"] == image
            assert NOTES in version.message.full_text
        assert [kind for kind, _ in thread.diff("@-1").diff_entry_words(thread.diff("@-1").entries[0])].count(
            "added"
        ) == 1


@pytest.mark.parametrize("format", ["json", "openai", "langgraph"])
def test_an_export_contains_the_image_data(chat, thread, model, home, format):
    image = write_attachment_files(0)
    thread.send("look", attach=["photo.png"])
    thread.edit(1, "see")
    chat.export("out", format)
    if format == "langgraph":
        with SqliteSaver.from_conn_string("out") as stock:
            assert image in str(stock.get_tuple(build_checkpoint_config(thread.id)).checkpoint)
    with Chat(home / "other.db", model=model) as other_chat:
        other_chat.import_from("out")
        other_chat.thread(other_chat.threads()[0].id).send("and?")
        assert (image in str(model.requests[-1]), count_stored_copies(other_chat, image)) == (True, 1)


@pytest.mark.parametrize(
    "build_block",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        lambda data: {"type": "file", "base64": data, "mime_type": "application/pdf"},
    ],
)
def test_the_saver_round_trips_each_image_block_format(build_block):
    content = [build_block(write_attachment_files(0)), {"type": "text", "text": "look"}]
    with CompactSqliteSaver.from_conn_string("saver.db") as saver:
        graph = user_graphs.build_single_node_graph(MessagesState, lambda state: {}).compile(saver)
        for _ in range(2):
            graph.invoke({"messages": [HumanMessage(content)]}, build_checkpoint_config("t"))
        assert saver.conn.execute(
            "SELECT count(*) FROM chat_objects WHERE length(data) > 3000"
        ).fetchone() == (1,)
    with CompactSqliteSaver.from_conn_string("saver.db") as saver:
        assert [
            message.content
            for message in saver.get_tuple(build_checkpoint_config("t")).checkpoint["channel_values"][
                "messages"
            ]
        ] == [content] * 2


def test_images_outside_the_window_are_not_retained_in_memory(home):
    with Chat(model="echo", window=2) as chat:
        thread = chat.thread("images")
        thread.send("warm")
        tracemalloc.start()
        for seed in range(20):
            write_attachment_files(seed, 750_000)
            thread.send("look", attach=["photo.png"])
        thread.edit(3, "see")
        assert [message.attachments for message in thread.snapshot().messages].count(["photo.png"]) == 20
        allocated_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert allocated_bytes < 2_000_000  # the base64 images total 20 MB


def test_an_attachment_is_erased_with_its_last_referencing_message(chat, thread, home):
    image = write_attachment_files(0)[:200].encode()
    thread.send("first", attach=["photo.png"])
    thread.send("second", attach=["photo.png", "notes.txt"])
    thread.edit(3, "edited")
    assert chat.search("quokka")
    thread.forget(3)
    assert (image in read_stored_bytes(home), b"quokka" in read_stored_bytes(home)) == (True, False)
    thread.forget(1)
    assert image not in read_stored_bytes(home)


def test_forget_text_redacts_text_attachments_but_not_images(chat, thread, home):
    image = write_attachment_files(0)
    thread.send("look", attach=["photo.png", "notes.txt"])
    thread.edit(1, "see")
    chat.forget_text("quokka")
    chat.forget_text(image[100:120])
    assert (b"quokka" in read_stored_bytes(home), chat.search("quokka")) == (False, [])
    assert count_stored_copies(chat, "notes\n[forgotten]") == 2  # the file, and the reply that quotes it
    message = thread.snapshot().messages[0]
    assert (message.fields["content"][1]["base64"], "notes\n[forgotten]" in message.full_text) == (
        image,
        True,
    )


def test_format_1_attachments_are_intact_and_deduplicated(home, model):
    """Release 0.1.0 wrote the fixture. Never regenerate it."""
    image = write_attachment_files(0)
    shutil.copy(FIXTURES / "format-1-attachments.db", home / "chat.db")
    with Chat(home / "imported.db") as chat:  # importing does not modify chat.db
        chat.import_from(home / "chat.db")
        assert count_stored_copies(chat, image) == 1
    with closing(sqlite3.connect("chat.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
    with closing(connect_read_only(home / "chat.db")) as connection:
        assert image in str(
            CompactSqliteSaver(connection).get_tuple(build_checkpoint_config(get_thread_id(connection)))
        )
    with Chat(model=model) as chat:
        thread = chat.thread("attached")
        assert [version.message.content for version in thread.versions(1)] == [
            "look",
            "look again",
            "look once more",
        ]
        thread.send("and?")
        assert (
            image in str(model.requests[-1]),
            count_stored_copies(chat, image),
            len(thread.versions(1)),
        ) == (
            True,
            1,
            3,
        )
        assert len(chat.search("quokka look more")) == 1
        chat.export("out.json", "json")
    assert json.dumps(NOTES)[1:-1] in (home / "out.json").read_text()


def get_thread_id(connection):
    return connection.execute("SELECT id FROM chat_threads").fetchone()[0]


def test_reimport_does_not_restore_text_forgotten_from_an_attachment(chat, home):
    message = {
        "uuid": "m",
        "sender": "human",
        "text": "look",
        "attachments": [{"file_name": "a", "extracted_content": NOTES}],
    }
    conversation = {"uuid": "c", "name": "notes", "chat_messages": [message]}
    (home / "claude.json").write_text(json.dumps([conversation]))
    chat.import_from("claude.json")
    chat.forget_text("quokka")
    conversation["chat_messages"].append({"uuid": "n", "sender": "assistant", "text": "seen"})
    (home / "claude.json").write_text(json.dumps([conversation]))
    chat.import_from("claude.json")
    assert (len(chat.history().snapshot().messages), b"quokka" in read_stored_bytes(home)) == (2, False)


class PhotoMessage(HumanMessage):
    """A user-defined message class, which export must copy without deserializing it."""


def test_a_message_of_a_user_class_is_exported_with_its_image(model):
    image = write_attachment_files(0)
    with Chat(graph=user_graphs.build_single_node_graph(MessagesState)) as chat:
        (thread := chat.thread()).send(
            PhotoMessage([{"type": "image", "base64": image, "mime_type": "image/png"}])
        )
        chat.export("out.db", "langgraph")
    with SqliteSaver.from_conn_string("out.db") as stock:
        prompt, _ = stock.get_tuple(build_checkpoint_config(thread.id)).checkpoint["channel_values"][
            "messages"
        ]
    assert (type(prompt), prompt.content[0]["base64"]) == (PhotoMessage, image)


def test_a_prompt_with_a_data_url_prefix_is_redacted_as_text(chat, thread):
    thread.send("data:text/plain;base64,AAAA and my pin is 48215")
    chat.forget_text("48215")
    assert thread.snapshot().messages[0].content.endswith("my pin is [forgotten]")
