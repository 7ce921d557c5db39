"""A shared event loop on a background thread, so that synchronous callers can run and cancel coroutines.

Graphs run asynchronously because only an asyncio task can be cancelled during a network read.
"""

import asyncio
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any

from chatagent.errors import Cancelled
from chatagent.system.signals import SIGNAL_POLL_SECONDS

_loop_start_lock = threading.Lock()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="chatagent-loop", daemon=True).start()
    return loop


class Job[T]:
    """A coroutine that is scheduled on the shared event loop at construction.

    Unlike a `concurrent.futures.Future`, a cancelled job is done only after the coroutine's cleanup has run.
    """

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        with _loop_start_lock:
            self._loop = _start_loop()
        self._done = threading.Event()
        self._loop.call_soon_threadsafe(self._create_task, coroutine)

    def _create_task(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = self._loop.create_task(coroutine)
        self._task.add_done_callback(lambda _: self._done.set())

    def cancel(self) -> None:
        """Request cancellation, from any thread, without waiting for it."""
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())

    def result(self) -> T:
        """Wait for the coroutine, and return its result or raise its exception.

        Raises:
            Cancelled: The job was cancelled, by `cancel` or by a `KeyboardInterrupt` during the wait.
        """
        try:
            self._wait_until_done()
        except KeyboardInterrupt:
            self.cancel()
            self._wait_until_done()
        if self._task.cancelled():
            raise Cancelled
        return self._task.result()

    def _wait_until_done(self) -> None:
        """Wait in short intervals, so that the main thread can handle signals."""
        while not self._done.wait(SIGNAL_POLL_SECONDS):
            pass
