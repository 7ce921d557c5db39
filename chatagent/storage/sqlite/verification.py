"""Verify a copy of the database before it replaces another file."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import ormsgpack

from chatagent.checkpoint.database import connect_read_only
from chatagent.checkpoint.objects import compute_content_hash
from chatagent.checkpoint.schema import VALUE_COLUMNS
from chatagent.storage.erasure.secure_delete import TOMBSTONE


def find_corruption(path: Path) -> str | None:
    """Describe the first corruption found in the database at `path`, or return None if there is none.

    SQLite's integrity check covers pages and indexes. It does not detect a changed byte inside a value, so
    each object's hash is compared and each checkpoint and write is decoded as well.
    """
    try:
        with closing(connect_read_only(path)) as connection:
            (report,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
            return " ".join(report.split()) if report != "ok" else _find_corrupt_value(connection)
    except sqlite3.Error as error:
        return str(error)


def _find_corrupt_value(connection: sqlite3.Connection) -> str | None:
    live_rows_clause = f"WHERE thread_id != {TOMBSTONE}"
    for thread_id, stored_hash, data in connection.execute(
        f"SELECT thread_id, hash, data FROM chat_objects {live_rows_clause}"
    ):
        if not isinstance(data, bytes) or compute_content_hash(data) != stored_hash:
            return f"a stored message of the thread {thread_id} does not match its hash"
    for table in ("checkpoints", "writes"):
        query = (
            f"SELECT thread_id, {VALUE_COLUMNS[table]} FROM {table} {live_rows_clause} AND type = 'msgpack'"
        )
        for thread_id, data in connection.execute(query):
            try:
                ormsgpack.unpackb(data, ext_hook=lambda code, _: code, option=ormsgpack.OPT_NON_STR_KEYS)
            except ValueError:
                return f"a row of `{table}` in the thread {thread_id} cannot be decoded"
    json_queries = (
        f"SELECT thread_id, metadata FROM checkpoints {live_rows_clause} AND metadata IS NOT NULL",
        "SELECT id, details FROM chat_threads",
    )
    for query in json_queries:
        for thread_id, text in connection.execute(query):
            try:
                json.loads(text)
            except ValueError:
                return f"the metadata of the thread {thread_id} is not JSON"
    return None
