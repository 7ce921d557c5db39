"""Tests that erasure in a large database rewrites few pages and leaves the erased text in none."""

import json
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
from langchain_core.messages import AIMessage

from chatagent import Chat, CompactSqliteSaver
from chatagent.storage import search
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from chatagent.storage.erasure import secure_delete
from tests.support.observers import read_stored_bytes
from tests.support.paths import FIXTURES
from tests.support.scripted_model import build_write_prompt, get_texts

SECRET = "hunter2xyzzy4eC39HqL"


def record_statements(chat):
    statements = []
    chat.store.db.connection.set_trace_callback(statements.append)
    return statements


@pytest.fixture
def large_chat(chat, home, monkeypatch):
    monkeypatch.setattr(search, "ROWS_PER_SHARD", 64)
    filler_messages = [
        {"role": role, "content": f"{role} filler " * 600} for role in ("user", "assistant")
    ] * 4
    lines = (
        json.dumps({"messages": [{"role": "user", "content": f"number{index}"}, *filler_messages]})
        for index in range(60)
    )
    (home / "old.jsonl").write_text("\n".join(lines))
    chat.import_from("old.jsonl")
    return chat


@pytest.mark.parametrize("secret", [SECRET, "z9q7w"])
@pytest.mark.parametrize("erase", ["delete", "prune", "forget"])
def test_a_small_erasure_changes_few_pages(large_chat, home, erase, secret):
    thread = large_chat.thread()
    thread.send("hello")
    thread.send(secret)
    thread.send(f"{'a long quotation ' * 300}{SECRET}" if secret == SECRET else "more")
    large_chat.thread().send("later")
    assert large_chat.search(secret)
    large_chat.store.db.truncate_wal()
    before, statements = (home / "chat.db").read_bytes(), record_statements(large_chat)
    if erase == "forget":
        thread.forget(3)
    else:
        thread.switch("@-2")
        getattr(thread, erase)()
    after = (home / "chat.db").read_bytes()
    page_offsets = range(0, len(before), 4096)
    assert (
        sum(before[offset : offset + 4096] != after[offset : offset + 4096] for offset in page_offsets)
        < len(page_offsets) / 10
    )
    assert "VACUUM" not in statements
    assert (secret.encode() in read_stored_bytes(home)) == (
        erase == "forget" and secret != SECRET
    )  # the short secret remains in the reply "re: z9q7w"
    assert (len(large_chat.search("filler", limit=1000)), len(large_chat.search("later"))) == (480, 2)


def test_b_tree_rebalancing_leaves_no_copy_of_a_deleted_row(home, monkeypatch):
    """With DELETE instead of tombstones, SQLite's rebalancing leaves some deleted threads in the file."""
    monkeypatch.setattr(secure_delete, "_MAX_WASTED_FRACTION", 10)
    rng, threads = random.Random(1), list(range(300))
    with Chat() as chat:
        db = chat.store.db
        db.run_query("PRAGMA synchronous = OFF")
        with db.transaction():
            for number in range(9000):
                thread = min(number // 30 + rng.randrange(3), threads[-1])
                size = rng.choice([150, 300, 1200, 2000, 5000]) + rng.randrange(99)
                value = (f"<{thread:04}>" * 1000)[:size]
                chat.store.saver.put_writes(
                    build_checkpoint_config(str(thread), "c"), [("a", value.encode())], str(number)
                )
                chat.store.catalog.set_columns(str(thread), title=value[: size // 10])
        for thread in (deleted_threads := rng.sample(threads, 200)):
            chat.store.delete_thread(str(thread))
    stored = read_stored_bytes(home)
    assert [thread for thread in threads if f"<{thread:04}>".encode() not in stored] == sorted(
        deleted_threads
    )


def test_a_turn_with_two_interrupts_deletes_no_row(thread, chat):
    for table in ("checkpoints", "writes", "chat_objects"):
        chat.store.db.run_query(
            f"CREATE TRIGGER no_{table} BEFORE DELETE ON {table} BEGIN SELECT RAISE(ABORT, 'deleted'); END"
        )
    chat.store.db.run_query("PRAGMA recursive_triggers = ON")  # so that REPLACE fires the triggers
    first, second = thread.send(build_write_prompt("a", "b")).after.pending
    thread.approve(first.id)
    assert thread.approve(second.id).reply.startswith("re: Wrote")
    config = build_checkpoint_config(thread.id, thread.head)
    for value in ("one", "two"):
        chat.store.saver.put_writes(config, [("__interrupt__", value)], "task")
    assert [write[2] for write in chat.store.saver.get_tuple(config).pending_writes] == ["two"]


def test_a_row_that_grows_triggers_a_vacuum(large_chat):
    large_chat.thread().send("pin z9")
    statements = record_statements(large_chat)
    large_chat.forget_text("z9")
    assert "VACUUM" in statements


def test_space_is_reclaimed_once_a_tenth_is_wasted(large_chat, home):
    large_chat.store.db.truncate_wal()
    sizes = [(home / "chat.db").stat().st_size]
    for info in large_chat.threads()[:10]:
        large_chat.open_history(info.id).delete()
        sizes.append((home / "chat.db").stat().st_size)
    assert sizes[3] >= sizes[0] * 0.99 > sizes[-1] * 1.05


def test_a_tombstone_is_not_listed_as_a_thread(large_chat, home):
    (thread := large_chat.thread()).send("deleted")
    thread.delete()
    count = large_chat.store.db.fetch_value(
        "SELECT count(*) FROM checkpoints WHERE typeof(thread_id) = 'text'"
    )
    assert count < large_chat.store.db.fetch_value("SELECT count(*) FROM checkpoints")
    assert len(list(large_chat.store.saver.list(None, limit=3))) == 3
    with Chat(home / "other.db") as other:
        other.import_from(home / "chat.db")
        assert len(other.threads()) == 60


def test_a_shared_database_has_no_tombstones(home):
    with CompactSqliteSaver.from_conn_string("shared.db") as saver:
        saver.put_writes(build_checkpoint_config("t", "c"), [("messages", [AIMessage("a")])], "task")
        saver.delete_thread("t")
        assert saver.conn.execute("SELECT count(*) FROM writes").fetchone() == (0,)


def test_format_1_is_rewritten_at_its_first_erasure_only(home, model):
    shutil.copy(FIXTURES / "format-1.db", home / "chat.db")
    with Chat(model=model) as chat:
        statements = record_statements(chat)
        for _ in range(2):
            (thread := chat.thread()).send("a")
            thread.delete()
        assert statements.count("VACUUM") == 1
        assert len(get_texts(chat.history("long").snapshot())) == 140
    with closing(sqlite3.connect("chat.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_a_backup_of_format_1_migrates_neither_file(cli, home):
    shutil.copy(FIXTURES / "format-1.db", home / "chat.db")
    cli("backup", "copy.db")
    for name in ("chat.db", "copy.db"):
        with closing(sqlite3.connect(name)) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (1,)


def test_redacting_a_recalled_passage_does_not_trigger_a_vacuum(large_chat, model, home):
    (thread := large_chat.thread()).send(f"my password is {SECRET} " * 30)
    with Chat(model=model, recall=True) as recall_chat:
        assert SECRET in recall_chat.thread().send("my password?").after.state["results"][0]["text"]
    statements = record_statements(large_chat)
    thread.delete()
    assert ("VACUUM" in statements, SECRET.encode() in read_stored_bytes(home)) == (False, False)
