"""Handling SIGHUP (a closed terminal) and SIGTERM as a request for a graceful exit."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# The maximum duration of a blocking wait. Any thread may receive a signal, but Python runs the handler on the
# main thread, and only between waits.
SIGNAL_POLL_SECONDS = 0.1


@contextmanager
def handle_termination_signals(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` on the first SIGHUP or SIGTERM within the `with` block, and then restore the handlers.

    Later signals are ignored, because a shell sends several and they must not interrupt the shutdown. Outside
    the main thread, no handler is installed.
    """
    received_signals: list[int] = []

    def handle_signal(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:
            callback()

    signal_numbers = [getattr(signal, name) for name in ("SIGHUP", "SIGTERM") if hasattr(signal, name)]
    is_main_thread = threading.current_thread() is threading.main_thread()
    # A signal that is already ignored, as under `nohup`, stays ignored.
    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in signal_numbers
        if is_main_thread and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
