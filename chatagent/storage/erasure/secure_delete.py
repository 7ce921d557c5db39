"""Removal of erased text from the SQLite file, usually without rewriting the file.

`PRAGMA secure_delete` zeroes a row in place. But when SQLite rebalances a table's B-tree, it can leave a
stray copy of a row in the unused part of a page, which only VACUUM clears. It rebalances when a row is
deleted or outgrows its page. The large tables are therefore append-only, and an erased row shrinks to a
tombstone instead of being deleted.
"""

from typing import Any

from chatagent.checkpoint.database import Database
from chatagent.checkpoint.schema import VALUE_COLUMNS

TOMBSTONE = "x''"  # a tombstone's `thread_id`: the empty blob, which equals no text value
_TOMBSTONE_ASSIGNMENTS = {
    "checkpoints": "checkpoint_ns = '', checkpoint_id = rowid, parent_checkpoint_id = NULL, type = NULL,"
    " checkpoint = NULL, metadata = NULL",
    "writes": "checkpoint_ns = '', checkpoint_id = '', task_id = '', task_path = '', idx = rowid,"
    " channel = '', type = NULL, value = NULL",
    "chat_objects": "key = id, message_id = NULL, hash = x'', type = '', data = x''",
}
_FREQUENTLY_UPDATED_TABLES = ("chat_threads", "store")
_MAX_WASTED_FRACTION = 0.1  # of the file's size
_MAX_ROW_HEADER_BYTES = 48  # an upper bound on a row's header and integer columns


def delete_rows(db: Database, table: str, condition: str, *parameters: Any) -> None:
    """Replace the rows of `table` that match the SQL `condition` with tombstones, and count the waste.

    A plain DELETE is used in an in-memory database, and in another program's file, which might never be
    vacuumed.
    """
    if not (db.is_app_database and db.path):
        db.run_query(f"DELETE FROM {table} WHERE {condition}", *parameters)
        return
    erased_bytes = db.fetch_value(
        f"SELECT sum(ifnull(length({VALUE_COLUMNS[table]}), 0)) FROM {table} WHERE {condition}", *parameters
    )
    if erased_bytes is not None:
        db.run_query(
            f"UPDATE {table} SET thread_id = {TOMBSTONE}, {_TOMBSTONE_ASSIGNMENTS[table]} WHERE {condition}",
            *parameters,
        )
        db.run_query("UPDATE chat_waste SET bytes = bytes + ?", erased_bytes)


def update_row(db: Database, table: str, rowid: int, **values: bytes) -> None:
    """Set the columns in `values` on one row, and count any freed bytes as waste.

    If the row may have grown within its page, SQLite may have rebalanced the table, so the file is flagged
    for `vacuum_if_needed`.
    """

    def measure_row() -> int:
        (columns,) = db.run_query(f"SELECT * FROM {table} WHERE rowid = ?", rowid)
        return sum(
            len(column.encode() if isinstance(column, str) else column)
            for column in columns
            if isinstance(column, str | bytes)
        )

    old_size = measure_row()
    db.run_query(f"UPDATE {table} SET {' = ?, '.join(values)} = ? WHERE rowid = ?", *values.values(), rowid)
    new_size, page_size = measure_row(), db.fetch_value("PRAGMA page_size")
    may_have_grown = any(
        _compute_local_payload_size(new_size + header_size, page_size)
        > _compute_local_payload_size(old_size + header_size, page_size)
        for header_size in range(_MAX_ROW_HEADER_BYTES)
    )
    db.run_query(
        "UPDATE chat_waste SET bytes = bytes + ?, has_stray_copies = has_stray_copies OR ?",
        max(0, old_size - new_size),
        may_have_grown,
    )


def rewrite_small_tables(db: Database) -> None:
    """Empty and refill the frequently updated tables of an app database, to clear stray copies of rows.

    Normal use rebalances these tables. Emptying a table zeroes all of its pages and those of its indexes.
    """
    for table in filter(db.has_table, _FREQUENTLY_UPDATED_TABLES if db.is_app_database else ()):
        rows = db.run_query(f"SELECT * FROM {table}")
        db.run_query(f"DELETE FROM {table}")
        if rows:
            db.connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def vacuum_if_needed(db: Database) -> None:
    """Delete the tombstones and run VACUUM if the file may have stray copies or has too much waste.

    A file that the app did not create is always vacuumed, because it may have been modified in any way.
    """
    ((wasted_bytes, has_stray_copies),) = db.run_query("SELECT bytes, has_stray_copies FROM chat_waste")
    file_size = db.fetch_value("PRAGMA page_count") * db.fetch_value("PRAGMA page_size")
    if db.is_app_database and not has_stray_copies and wasted_bytes < file_size * _MAX_WASTED_FRACTION:
        return
    with db.transaction():
        for table in _TOMBSTONE_ASSIGNMENTS:
            db.run_query(f"DELETE FROM {table} WHERE thread_id = {TOMBSTONE}")
        db.run_query("UPDATE chat_waste SET bytes = 0, has_stray_copies = 1")
        generation = db.fetch_value("SELECT generation FROM chat_meta")
    db.run_query("VACUUM")
    # Clear the flag, unless another process has erased in the meantime and may have left new stray copies.
    with db.transaction():
        db.run_query(
            "UPDATE chat_waste SET has_stray_copies = (SELECT generation FROM chat_meta) != ?", generation
        )


def _compute_local_payload_size(payload_size: int, page_size: int) -> int:
    """Return how many of a row's bytes SQLite stores in the B-tree page, as opposed to overflow pages."""
    max_local, min_local = page_size - 35, (page_size - 12) * 32 // 255 - 23
    if payload_size <= max_local:
        return payload_size
    local_size = min_local + (payload_size - min_local) % (page_size - 4)
    return local_size if local_size <= max_local else min_local
