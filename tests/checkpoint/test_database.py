"""Truncating the write-ahead log while other connections use the database."""

import sqlite3
import threading
from contextlib import closing

from tests.support.pseudo_terminal import wait_until


def test_truncate_wal_waits_for_a_checkpoint_on_another_connection(chat, thread, home):
    """SQLite does not call the busy handler while another connection holds the checkpoint lock."""
    db = chat.store.db
    reader, checkpointer = (
        sqlite3.connect(home / "chat.db", timeout=30, check_same_thread=False) for _ in range(2)
    )

    def run_blocking_checkpoint():
        while checkpointer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            pass

    with closing(reader), closing(checkpointer):
        thread.send("a")
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM checkpoints").fetchone()
        thread.send("b")
        (worker := threading.Thread(target=run_blocking_checkpoint)).start()
        wait_until(lambda: db.run_query("PRAGMA wal_checkpoint(PASSIVE)")[0][0])
        threading.Timer(0.2, reader.rollback).start()
        is_truncated = db.truncate_wal()
        worker.join()
    assert is_truncated
