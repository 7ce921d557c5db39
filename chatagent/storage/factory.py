"""Select and open the storage back end that the `db` setting names."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from chatagent.checkpoint.database import Database, connect_read_only, connect_sqlite
from chatagent.storage.protocols import ReadableStore, WritableStore
from chatagent.storage.sqlite.migration import migrate_on_first_write
from chatagent.storage.sqlite.sqlite_store import SqliteChatStore
lazy from chatagent.storage.external.stock_sqlite_store import StockSqliteStore
lazy from chatagent.storage.postgres.postgres_store import PostgresChatStore
lazy from chatagent.storage.read_only import ReadOnlyStore


def open_store(
    location: Path | str | Any, *, for_user_graph: bool, read_only_if_external: bool
) -> WritableStore:
    """Open the store at `location`. A stock `SqliteSaver`'s file is always opened read-only.

    Args:
        location: The path of a SQLite file, a PostgreSQL URL, or a `PostgresSaver`.
        for_user_graph: Whether a user graph, instead of the built-in graph, will run on the store.
        read_only_if_external: Open a PostgreSQL database read-only if only other programs have written to it.

    Raises:
        ChatError: The database cannot be opened, or is not a supported one.
    """
    if not isinstance(location, Path):
        return PostgresChatStore(
            location, for_user_graph=for_user_graph, read_only_if_external=read_only_if_external
        )
    if _is_stock_database(location):
        return ReadOnlyStore(StockSqliteStore(location))
    db = Database.open(location)
    migrate_on_first_write(db)
    store = SqliteChatStore(db, for_user_graph)
    if not db.is_migration_pending:
        store.finish_pending_scrub()
    return store


def create_memory_store(recall_store: ReadableStore, *, for_user_graph: bool) -> WritableStore:
    """Return an empty in-memory store, whose recall searches the conversations in `recall_store`."""
    store: WritableStore = SqliteChatStore(Database(connect_sqlite(":memory:")), for_user_graph)
    store.recall_store = recall_store
    return store


def _is_stock_database(path: Path) -> bool:
    """Return whether `path` has a stock `SqliteSaver`'s tables but not chatagent's.

    The connection is read-only, because closing the last writable connection checkpoints the WAL into the
    file.
    """
    if not path.is_file():
        return False
    try:
        with closing(connect_read_only(path)) as connection:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    except sqlite3.Error:  # `Database.open` reports the error.
        return False
    return tables >= {"checkpoints", "writes"} and "chat_objects" not in tables
