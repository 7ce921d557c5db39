"""The default graph store: LangGraph's `SqliteStore`, in the chat database."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property

from langgraph.store.base import BaseStore, Op, Result
lazy from langgraph.store.sqlite import SqliteStore

from chatagent.checkpoint.database import connect_sqlite


class LazyGraphStore(BaseStore):
    """A thread-safe wrapper that calls `open_store` on first use, and adds async support to that store."""

    supports_ttl = True

    def __init__(self, open_store: Callable[[], BaseStore]) -> None:
        self._open_store = open_store
        self._lock = threading.Lock()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Run `ops` on the underlying store, opening it if necessary."""
        with self._lock:
            return self._store.batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Run `batch` on another thread."""
        return await asyncio.to_thread(self.batch, ops)

    @cached_property
    def _store(self) -> BaseStore:
        return self._open_store()


def open_sqlite_store(path: str, exit_stack: ExitStack) -> BaseStore:
    """Open a `SqliteStore` on the database at `path`. `exit_stack` closes its connection.

    The store needs a separate connection because it begins and commits its own transactions.
    """
    connection = connect_sqlite(path)
    exit_stack.callback(connection.close)
    connection.isolation_level = None
    connection.execute("PRAGMA secure_delete = ON")
    (store := SqliteStore(connection)).setup()
    return store
