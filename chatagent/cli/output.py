"""Prints the CLI's output: data to standard output, and progress, notes and errors to standard error."""

import json
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TextIO

from chatagent.errors import Cancelled, ChatError, GraphFailure
from chatagent.events import Event, Notice, Progress, Saved, Token
from chatagent.presentation.errors import format_hint
from chatagent.presentation.spans import Line, Span, to_plain_text
from chatagent.text import escape_controls, escape_for_pager, escape_json_controls
lazy from chatagent.cli.markdown_printer import MarkdownReplyWriter

_SGR_CODES = {"strong": "1", "dim": "2", "accent": "36", "secondary": "35", "added": "32", "removed": "31"}
_SGR_CODES |= {"added word": "32;4", "removed word": "31;9", "warning": "33", "match": "1;33"}


def print_lines(lines: Iterable[Line], stream: TextIO | None = None) -> None:
    """Write `lines` to `stream`, by default standard output, with control characters escaped.

    Styles become ANSI colours only on a terminal, and not if `NO_COLOR` is set or `TERM` is "dumb".
    """
    stream = stream or sys.stdout
    has_colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    escape = escape_controls if stream.isatty() else escape_for_pager
    for line in lines:
        if has_colour:
            parts = (
                f"\x1b[{_SGR_CODES[style]}m{escape(text)}\x1b[0m" if style else escape(text)
                for text, style in line
            )
            stream.write("".join(parts) + "\n")
        else:
            stream.write(escape(to_plain_text(line)) + "\n")


def print_json(value: Any) -> None:
    """Print `value` as one line of JSON, escaping non-ASCII characters unless standard output is UTF-8."""
    text = json.dumps(value, ensure_ascii=(sys.stdout.encoding or "").lower() != "utf-8", default=str)
    print(escape_json_controls(text))


def print_note(text: str) -> None:
    """Print `text` to standard error in the dim style."""
    print_lines([[Span(escape_controls(text), "dim")]], sys.stderr)


def print_error(error: ChatError) -> None:
    """Print the cause, graph traceback and hint of `error` to standard error. `Cancelled` prints a note."""
    if isinstance(error, Cancelled):
        return print_note(f"Cancelled. Any partial output is saved. {format_hint(error)}".strip())
    lines = [[Span("error: ", "removed"), Span(escape_controls(error.cause))]]
    if isinstance(error, GraphFailure) and error.traceback:
        lines.append([Span(escape_controls(error.traceback), "dim")])
    return print_lines(
        [*lines, [Span("hint: ", "dim"), Span(escape_controls(format_hint(error)))]] if error.hint else lines,
        sys.stderr,
    )


def write_text(text: str, stream: TextIO | None = None) -> None:
    """Write and flush `text` to `stream`, by default standard output, without escaping. Ignore `OSError`."""
    with suppress(OSError):  # a closed pipe must not prevent the reply from being saved
        print(text, end="", file=stream, flush=True)


class RawReplyWriter:
    """A reply writer that prints text verbatim. Control characters are escaped only for a terminal."""

    def __init__(self) -> None:
        self._pending_carriage_return = ""

    def write_chunk(self, text: str) -> None:
        """Print the chunk `text` to standard output."""
        if not sys.stdout.isatty():
            return write_text(text)
        text = self._pending_carriage_return + text  # a CRLF can be split across two chunks
        text, self._pending_carriage_return = (text[:-1], "\r") if text.endswith("\r") else (text, "")
        return write_text(escape_controls(text))

    def close(self) -> None:
        """Terminate the reply with a newline."""
        write_text("\n")


def create_reply_writer() -> RawReplyWriter | MarkdownReplyWriter:
    """Return a Markdown writer if standard output is a capable terminal, or else a verbatim writer."""
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        return RawReplyWriter()
    return MarkdownReplyWriter(write_text)


class EventPrinter:
    """A listener that prints notices and progress and, unless `quiet`, streams the reply.

    Attributes:
        streamed_chunks: The reply text that has been printed.
    """

    def __init__(self, quiet: bool | None) -> None:
        self._quiet = quiet
        self._has_progress_line = False
        self._reply_writer: RawReplyWriter | MarkdownReplyWriter | None = None
        self.streamed_chunks: list[str] = []
        self._last_progress = "", 0.0

    def __call__(self, event: Event) -> None:
        """Print a `Token`, `Notice` or `Progress` event. A `Notice` or `Saved` event ends the reply."""
        if isinstance(event, Token) and event.text and not self._quiet:
            self._clear_progress()
            self._reply_writer = self._reply_writer or create_reply_writer()
            self._reply_writer.write_chunk(event.text)
            self.streamed_chunks.append(event.text)
        elif isinstance(event, Saved) and self._reply_writer:
            self.finish()
        elif isinstance(event, Notice):
            self.finish()
            print_note(event.text)
        elif isinstance(event, Progress):
            self._print_progress(event)

    def finish(self) -> None:
        """Clear the progress line, and end the reply that is streaming, if any."""
        self._clear_progress()
        writer, self._reply_writer = self._reply_writer, None
        if writer:
            writer.close()

    def _print_progress(self, event: Progress) -> None:
        """Print rate-limited progress: in place on a terminal, and otherwise as separate lines."""
        is_terminal = sys.stderr.isatty()
        last_label, last_time = self._last_progress
        if event.label == last_label and time.monotonic() - last_time < (0.1 if is_terminal else 5):
            return
        self._last_progress = event.label, time.monotonic()
        if is_terminal:
            print(f"\r\x1b[K{escape_controls(str(event))}", end="", file=sys.stderr, flush=True)
            self._has_progress_line = True
        else:
            print_note(str(event))

    def _clear_progress(self) -> None:
        if self._has_progress_line:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._has_progress_line = False
