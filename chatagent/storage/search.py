"""The full-text index of every version of every message. It is updated lazily, before a search.

FTS5 retains the terms of a deleted row until it rewrites the entire index. The index is therefore split into
shards, one FTS5 table per 4,096 rows of `chat_objects`, and an erasure clears only the shards that contained
the text.
"""

from collections.abc import Collection, Iterator
from typing import Any

from chatagent.checkpoint.database import Database
from chatagent.checkpoint.objects import ObjectTable
from chatagent.events import Listener, Progress, ignore_event
from chatagent.storage.decoding import decode_value, to_message_with_attachments
from chatagent.storage.fulltext import to_indexed_text

ROWS_PER_SHARD = 4096
_IS_MESSAGE_CONDITION = "message_id IS NOT NULL AND type = 'msgpack'"
_FTS5_DEFINITION = "fts5(text, content='', columnsize=0, tokenize='unicode61 remove_diacritics 2')"


def get_max_object_rowid(db: Database) -> int:
    """Return the greatest rowid in `chat_objects`, or 0 if the table is empty."""
    return db.fetch_value("SELECT max(id) FROM chat_objects") or 0


def list_unindexed_ranges(db: Database) -> list[range]:
    """Return the range of unindexed `chat_objects` rowids of each shard that is not up to date."""
    if db.is_migration_pending:
        _open_temporary_index(db)
    last_indexed_by_shard = dict(db.run_query("SELECT number, indexed_up_to FROM chat_shards"))
    end_rowid = get_max_object_rowid(db) + 1
    ranges = (
        range(
            last_indexed_by_shard.get(shard_number, max(0, shard_number * ROWS_PER_SHARD - 1)) + 1,
            min(end_rowid, (shard_number + 1) * ROWS_PER_SHARD),
        )
        for shard_number in range(end_rowid // ROWS_PER_SHARD + 1)
    )
    return [rowids for rowids in ranges if rowids]


def update_search_index(db: Database, listener: Listener = ignore_event) -> None:
    """Index all unindexed messages, in one transaction per shard, reporting progress to `listener`."""
    for _ in range(len(pending_ranges := list_unindexed_ranges(db))):
        if (remaining_count := sum(map(len, pending_ranges))) > ROWS_PER_SHARD:
            listener(Progress(f"Indexing messages, {remaining_count:,} remaining"))
        # A temporary index does not write to the file.
        with db.transaction(write=not db.is_migration_pending):
            if pending_ranges := list_unindexed_ranges(db):  # Another process may have indexed some ranges.
                _index_rows(db, pending_ranges.pop(0))


def clear_index_shards(db: Database, condition: str, *parameters: Any) -> None:
    """Clear each shard that has a message matching the SQL `condition` on `chat_objects`.

    Call this before those rows are rewritten or deleted. The next search rebuilds the shards.
    """
    for (shard_number,) in db.run_query(
        "SELECT number FROM chat_shards WHERE number IN"
        f" (SELECT id / {ROWS_PER_SHARD} FROM chat_objects WHERE {_IS_MESSAGE_CONDITION} AND {condition})",
        *parameters,
    ):
        db.run_query(
            f"INSERT INTO chat_search_{shard_number} (chat_search_{shard_number}) VALUES ('delete-all')"
        )
        db.run_query("DELETE FROM chat_shards WHERE number = ?", shard_number)


def search_index(db: Database, fts_query: str, thread_id: str | None = None) -> Iterator[tuple[str, int]]:
    """Yield the thread ID and key of each message that matches `fts_query`, newest first.

    With `thread_id`, search only that thread.
    """
    for table in reversed(list_shard_tables(db) if fts_query else []):
        before_rowid, page_size = 2**62, 100
        while True:
            rows = db.run_query(
                f"SELECT hit, thread_id, key FROM (SELECT rowid AS hit FROM {table} WHERE {table} MATCH ?"
                " AND rowid < ? ORDER BY rowid DESC LIMIT ?) CROSS JOIN chat_objects ON id = hit",
                fts_query, before_rowid, page_size,
            )  # fmt: skip
            yield from (row[1:] for row in rows if thread_id in (None, row[1]))
            if len(rows) < page_size:
                break
            before_rowid, page_size = rows[-1][0], page_size * 4


def list_shard_tables(db: Database, rowids: Collection[int] | None = None) -> list[str]:
    """Return the table names of all shards, or of the shards that cover `rowids`, oldest first."""
    selected_shards = None if rowids is None else {rowid // ROWS_PER_SHARD for rowid in rowids}
    shard_rows = db.run_query("SELECT number FROM chat_shards ORDER BY number")
    return [
        f"chat_search_{shard_number}"
        for (shard_number,) in shard_rows
        if selected_shards is None or shard_number in selected_shards
    ]


def drop_temporary_index(db: Database) -> None:
    """Drop the tables that `_open_temporary_index` created, which would shadow the file's own tables."""
    condition = "name = 'chat_shards' OR sql LIKE '%chat_search_% USING fts5%'"
    for (table,) in db.run_query(f"SELECT name FROM temp.sqlite_master WHERE {condition}"):
        db.run_query(f"DROP TABLE temp.{table}")


def _open_temporary_index(db: Database) -> None:
    """Set up an in-memory index for an unmigrated database, so that searching does not modify its file."""
    if db.has_table("chat_shards"):  # Another process has migrated the file since it was opened.
        drop_temporary_index(db)
        db.pending_migration = None
    elif not db.run_query("SELECT 1 FROM temp.sqlite_master WHERE name = 'chat_shards'"):
        db.run_query("PRAGMA temp_store = MEMORY")
        db.run_query(
            "CREATE TEMP TABLE chat_shards (number INTEGER PRIMARY KEY, indexed_up_to INTEGER NOT NULL)"
        )


def _index_rows(db: Database, rowids: range) -> None:
    """Add the messages in `rowids`, which must be within one shard, to that shard."""
    shard_number = rowids.start // ROWS_PER_SHARD
    schema_name = "temp" if db.is_migration_pending else "main"
    db.run_query(
        f"CREATE VIRTUAL TABLE IF NOT EXISTS {schema_name}.chat_search_{shard_number}"
        f" USING {_FTS5_DEFINITION}"
    )
    query = (
        f"SELECT id, thread_id, data FROM chat_objects WHERE id BETWEEN ? AND ? AND {_IS_MESSAGE_CONDITION}"
    )
    for rowid, thread_id, data in db.run_query(query, rowids[0], rowids[-1]):
        text = to_message_with_attachments(
            ObjectTable(db, thread_id), decode_value("msgpack", data)
        ).full_text
        db.run_query(
            f"INSERT INTO chat_search_{shard_number} (rowid, text) VALUES (?, ?)",
            rowid,
            to_indexed_text(text),
        )
    db.run_query("INSERT OR REPLACE INTO chat_shards VALUES (?, ?)", shard_number, rowids[-1])
