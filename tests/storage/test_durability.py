"""Tests durability under crashes, concurrent writers, clock rollback, full disks and incompatible files."""

import json
import re
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest
from langgraph.checkpoint.base import id as checkpoint_ids

from chatagent import Chat, ChatError, CompactSqliteSaver
from chatagent.checkpoint.database import Database
from chatagent.storage.sqlite.sqlite_store import SqliteChatStore
from tests.support.paths import CHATAGENT, ROOT
from tests.support.scripted_model import get_stored_draft, get_texts


def test_sigkill_causes_no_lost_or_duplicate_messages():
    script = [sys.executable, ROOT / "scripts" / "crash_test.py", "8", "1"]
    assert (
        "8 kills, nothing lost" in subprocess.run(script, check=True, capture_output=True, text=True).stdout
    )


def test_concurrent_writers_to_a_new_thread_are_serialized():
    program = (
        "import sys, chatagent\n"
        "thread = chatagent.Chat(model='echo').thread('one')\n"
        "for n in range(8): thread.send(f'{sys.argv[1]}{n}')"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    with Chat() as chat:
        texts = get_texts(chat.history("one").snapshot())
        assert (len(chat.threads()), len(chat.history("one").branches())) == (1, 1)
    assert sorted(texts[::2]) == [f"{name}{n}" for name in "abc" for n in range(8)]
    assert all(reply.endswith(prompt) for prompt, reply in zip(texts[::2], texts[1::2], strict=True))


def test_a_clock_rollback_does_not_affect_order(chat, thread, monkeypatch):
    chat.thread("other").send("x")
    thread.send("a")
    real_time_ns = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real_time_ns() - 86_400 * 10**9)
    monkeypatch.setattr(checkpoint_ids, "_last_v6_timestamp", None)
    thread.send("b")
    thread.edit(1, "A")
    thread.send("c")
    assert thread.head < thread.log()[0].id
    assert get_texts(chat.history().snapshot()) == ["A", "re: a", "b", "re: b", "c", "re: c"]
    assert get_texts(thread.snapshot("@-2")) == ["a", "re: a", "b", "re: b"]
    assert len(thread.branches()) == 1


def test_database_files_are_accessible_only_to_the_owner(thread, home):
    thread.send("a")
    assert {path.stat().st_mode & 0o777 for path in home.glob("chat.db*") if path.is_file()} == {0o600}


def create_foreign_database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE accounts (name)")


def create_newer_format_database(path):
    Chat(path).close()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 3")


@pytest.mark.parametrize(
    ("create_file", "cause"),
    [
        (lambda path: path.write_text("my notes " * 100), "is not a database"),
        (create_foreign_database, "another program's database"),
        (create_newer_format_database, "newer chatagent"),
    ],
)
def test_an_incompatible_file_is_rejected_and_unmodified(cli, home, create_file, cause):
    create_file(path := home / "chat.db")
    before = path.read_bytes()
    assert cause in cli("send", "hi", code=1).err
    if create_file is not create_foreign_database:  # the saver accepts a database that has other tables
        with pytest.raises(ChatError, match=cause), CompactSqliteSaver.from_conn_string(str(path)) as saver:
            saver.setup()
    assert path.read_bytes() == before


def test_a_read_only_database_can_be_read_but_not_written(thread, home, model):
    thread.send("a")
    with Chat(model=model) as chat:
        chat.store = SqliteChatStore(
            Database(sqlite3.connect("file:chat.db?mode=ro", uri=True, check_same_thread=False))
        )
        with pytest.raises(ChatError, match="is read-only"):
            chat.thread("test").send("b")
        assert get_texts(chat.history().snapshot()) == ["a", "re: a"]


def test_a_full_database_keeps_its_data_and_recovers(chat, thread):
    thread.send("a")
    db = chat.store.db
    db.run_query(f"PRAGMA max_page_count = {db.fetch_value('PRAGMA page_count')}")
    with pytest.raises(ChatError, match="is full"):
        thread.send("b" * 100_000)
    db.run_query("PRAGMA max_page_count = 1000000")
    assert get_texts(thread.send("c").after) == ["a", "re: a", "c", "re: c"]


def test_a_full_disk_is_reported_without_a_traceback(cli):
    cli("send", "a")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    result = subprocess.run(
        [*CHATAGENT, "send", "-c", "-"],
        input="b" * 10**6,
        text=True,
        capture_output=True,
        preexec_fn=limit_file_size,
    )
    assert (result.returncode, "full" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert len(cli("show", "--json")["messages"]) == 2


def test_a_format_1_database_opens_without_data_loss(home, workspace, model):
    """`fixtures/format-1.db` represents users' existing databases. Never regenerate the fixture."""
    shutil.copy(ROOT / "tests/fixtures/format-1.db", home / "chat.db")
    expected = json.loads((ROOT / "tests/fixtures/format-1.json").read_text("utf-8"))
    with Chat(model=model, workspace=workspace) as chat:
        for name, checkpoints in expected.items():
            history = chat.history(name)
            assert {
                step.id: get_texts(history.view.load_messages(step.id)) for step in history.log(all=True)
            } == checkpoints
        thread = chat.thread("everything")
        assert (thread.tags, thread.settings.window, get_stored_draft(thread)) == (["fixture"], 6, "unsent")
        assert len(thread.snapshot("original").messages) == 4
        assert chat.search("北京")
        assert thread.approve().reply.startswith("re: Wrote")
        assert [thread.undo(), thread.undo(), thread.undo()] == ["approve", "send", "pin"]
        assert len(chat.thread("long").send("more").after.messages) == 142


def test_no_module_imports_a_posix_only_module():
    pattern = re.compile(r"^\s*(import|from) (fcntl|termios|resource|pwd|grp|pty|tty)\b", re.MULTILINE)
    assert [
        path.name for path in ROOT.glob("chatagent/**/*.py") if pattern.search(path.read_text("utf-8"))
    ] == []


def test_a_full_disk_leaves_the_config_file_intact(config_file, home):
    (home / "dotfile.toml").write_text(original_text := '# user comment\nmodel = "echo"\n')
    config_file.symlink_to(home / "dotfile.toml")
    save_command = [
        sys.executable,
        "-c",
        "from chatagent.config.loader import save_setting; save_setting('theme', 'nord')",
    ]
    failed_result = subprocess.run(
        save_command,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert (b"Cannot save `theme`" in failed_result.stderr, config_file.read_text()) == (True, original_text)
    subprocess.run(save_command, check=True)
    assert (config_file.is_symlink(), config_file.read_text()) == (True, f'{original_text}theme = "nord"\n')
