"""Calling a function after a period of inactivity."""

import threading
import time
from collections.abc import Callable


class Debouncer:
    """A timer that calls `callback` on a background thread `delay_seconds` after the last `restart`.

    `restart` is cheap, and the thread exists only while a call is scheduled.
    """

    def __init__(self, delay_seconds: float, callback: Callable[[], None]) -> None:
        self._delay_seconds, self._callback = delay_seconds, callback
        self._deadline: float | None = None
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def restart(self) -> None:
        """Schedule the callback for `delay_seconds` from now, replacing any earlier deadline."""
        with self._lock:
            is_waiting, self._deadline = self._deadline is not None, time.monotonic() + self._delay_seconds
        if not is_waiting:
            threading.Thread(target=self._call_after_deadline, daemon=True).start()

    def stop(self) -> None:
        """Cancel the scheduled call and disable the debouncer permanently."""
        self._stopped.set()

    def _call_after_deadline(self) -> None:
        remaining_seconds = self._delay_seconds
        while remaining_seconds > 0:
            if self._stopped.wait(remaining_seconds):
                return
            with self._lock:
                if (remaining_seconds := (self._deadline or 0) - time.monotonic()) <= 0:
                    self._deadline = None
        self._callback()
