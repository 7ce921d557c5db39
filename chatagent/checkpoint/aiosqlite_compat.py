"""All uses of aiosqlite's private API. `test_aiosqlite_compat.py` verifies each assumption."""

import asyncio
import sqlite3
import threading
from collections.abc import Callable

import aiosqlite


class AiosqliteWorker:
    """Runs functions on the worker thread of an aiosqlite connection.

    The underlying `sqlite3.Connection` may be used only on that thread, and aiosqlite has no public API for
    running code there. Create the worker inside the connection's event loop.
    """

    def __init__(self, connection: aiosqlite.Connection) -> None:
        self._connection, self._loop = connection, asyncio.get_running_loop()
        self._start_lock = asyncio.Lock()

    @property
    def sqlite_connection(self) -> sqlite3.Connection:
        """The underlying `sqlite3.Connection`. Use it only on the worker thread."""
        return self._connection._conn

    @property
    def is_current_thread(self) -> bool:
        """Whether the caller is running on the worker thread."""
        return threading.current_thread() is self._connection._thread

    async def run_async[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the worker thread, starting the thread if necessary, and return the result."""
        async with self._start_lock:
            # Like the stock saver, accept a connection that has not been awaited yet.
            if self._connection._thread.ident is None:
                await self._connection
        result: T = await self._connection._execute(function)  # type: ignore[no-untyped-call]
        return result

    def run_blocking[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the worker thread, block until it finishes, and return the result.

        Raises:
            asyncio.InvalidStateError: The caller is on the event loop's thread, where blocking would
            deadlock.
        """
        try:
            is_on_loop = asyncio.get_running_loop() is self._loop
        except RuntimeError:
            is_on_loop = False
        if is_on_loop:
            raise asyncio.InvalidStateError(
                "Synchronous calls on an aiosqlite connection are only allowed from a different thread."
                " From the event loop, use the async interface, such as `ainvoke`."
            )
        return asyncio.run_coroutine_threadsafe(self.run_async(function), self._loop).result()
