"""Workarounds that depend on Textual's internals. No other module uses its private names.

`tests/tui/test_textual_compat.py` tests each assumption. Textual is imported lazily, because `launch.py`
imports this module before it sets the environment variables that Textual reads at import time.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

lazy from textual._ansi_sequences import ANSI_SEQUENCES_KEYS
lazy from textual.keys import Keys


def map_alt_enter_to_newline() -> None:
    """Make Textual parse Alt+Enter as Ctrl+J.

    Without the kitty keyboard protocol, Textual parses it as Enter, which would submit the message.
    """
    cast(dict[str, object], ANSI_SEQUENCES_KEYS)["\x1b\r"] = (Keys.ControlJ,)


@contextmanager
def suppress_write_errors() -> Iterator[None]:
    """Ignore `OSError` from writes to the terminal, which may be closed while the app runs.

    The error would end Textual's writer thread, and the app would then block on that thread's full queue.
    """
    interpreter: Any = sys  # `sys.__stderr__`, which Textual draws on, is typed as final
    original_stream = interpreter.__stderr__
    interpreter.__stderr__ = _ErrorSuppressingStream(original_stream)
    try:
        yield
    finally:
        interpreter.__stderr__ = original_stream


class _ErrorSuppressingStream:
    """A proxy for a text stream that ignores `OSError` in `write` and `flush`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()
