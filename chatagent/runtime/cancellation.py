"""Acquiring a thread's lock, and cancelling the action that holds it or waits for it."""

import itertools
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from chatagent.errors import Cancelled
from chatagent.events import Listener, Progress
from chatagent.storage.catalog import SqlDatabase
lazy from chatagent.system.event_loop import Job


class ActionController:
    """Locks the thread `thread_id` for one action at a time, which any Python thread can cancel."""

    def __init__(self, db: SqlDatabase, thread_id: str) -> None:
        self._db, self._thread_id = db, thread_id
        self._cancel_event = threading.Event()
        self._cancelled_run_ids: set[str] = set()
        self._run_id_by_cancel_callback: dict[Callable[[], None], str] = {}

    @property
    def is_cancelled(self) -> bool:
        """Whether the entire action has been cancelled, rather than one of its runs."""
        return self._cancel_event.is_set()

    def cancel(self, run_id: str | None = None) -> None:
        """Cancel the run `run_id`, or the entire action if `run_id` is None."""
        if run_id is None:
            self._cancel_event.set()
        else:
            self._cancelled_run_ids.add(run_id)
        for cancel_callback, callback_run_id in tuple(self._run_id_by_cancel_callback.items()):
            if run_id in (None, callback_run_id):
                cancel_callback()

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T], run_id: str = "") -> T:
        """Run `coroutine` on the graphs' event loop as part of the run `run_id`, and return its result.

        Raises:
            Cancelled: The action or that run was cancelled, before or during the call.
        """
        job = Job(coroutine)
        self._run_id_by_cancel_callback[job.cancel] = run_id
        try:
            if self._cancel_event.is_set() or run_id in self._cancelled_run_ids:
                job.cancel()
            return job.result()
        finally:
            del self._run_id_by_cancel_callback[job.cancel]

    @contextmanager
    def lock_thread(self, listener: Listener) -> Iterator[None]:
        """Hold the thread's lock during the `with` block, first waiting for its holder in any process.

        Raises:
            Cancelled: The action was cancelled during the wait.
        """
        self._cancel_event.clear()
        with ExitStack() as stack:
            for attempt in itertools.count():
                try:
                    stack.enter_context(self._db.hold_lock(self._thread_id, timeout=0.2))
                    break
                except TimeoutError:
                    if self._cancel_event.is_set():
                        raise Cancelled from None
                    if attempt == 2:
                        listener(Progress("Waiting for another writer to this thread"))
            yield
