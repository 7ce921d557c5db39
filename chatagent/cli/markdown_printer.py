"""Renders a streaming reply as Markdown on a terminal, using the terminal's ANSI palette."""

import os
import shutil
import threading
from collections.abc import Callable

from chatagent.presentation.markdown.streaming import StreamingMarkdown
from chatagent.presentation.palette import Palette, render_ansi

_FRAME_SECONDS = 0.03
_MAX_TEXT_WIDTH = 120
_MAX_TAIL_LENGTH = 10_000  # high because printed lines are permanent: only a very long block is split
_ANSI_COLOURS = {"background": "default", "foreground": "default", "primary": "blue", "secondary": "magenta"}
_ANSI_COLOURS |= {"accent": "cyan", "warning": "yellow", "success": "green", "error": "red"}


class MarkdownReplyWriter:
    """A reply writer that renders Markdown incrementally, at most once per `_FRAME_SECONDS`.

    Final lines are printed once. The tail, whose rendering can still change, is erased and redrawn in each
    frame, and is limited to the terminal's height because the cursor cannot move above the screen.
    """

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write, self._markdown = write, StreamingMarkdown(_MAX_TAIL_LENGTH)
        self._palette = Palette({name: f"ansi_{colour}" for name, colour in _ANSI_COLOURS.items()})
        self._width = max(10, min(shutil.get_terminal_size().columns - 1, _MAX_TEXT_WIDTH))
        self._final_line_count = self._tail_line_count = 0
        self._draw_lock = threading.Lock()
        self._frame_timer: threading.Timer | None = None

    def write_chunk(self, text: str) -> None:
        """Append the chunk `text`, and schedule a frame if none is pending."""
        with self._draw_lock:
            self._markdown.append(text)
            if self._frame_timer is None:
                self._frame_timer = threading.Timer(_FRAME_SECONDS, self._draw_frame)
                self._frame_timer.start()

    def close(self) -> None:
        """Cancel the pending frame, and print the rest of the reply."""
        with self._draw_lock:
            self._frame_timer = None
            self._print_lines(max_tail_lines=None)

    def _draw_frame(self) -> None:
        with self._draw_lock:
            if self._frame_timer:  # None if `close` was called after this frame was scheduled
                self._frame_timer = None
                self._print_lines(max_tail_lines=max(1, shutil.get_terminal_size().lines - 2))

    def _print_lines(self, max_tail_lines: int | None) -> None:
        """Erase the previous tail, then print the new final lines and up to `max_tail_lines` of the tail."""
        final_lines, tail_lines = self._markdown.render_final_and_tail(self._width, self._palette)
        tail_lines = tail_lines[-max_tail_lines:] if max_tail_lines else tail_lines
        erase_sequence = f"\x1b[{self._tail_line_count}A\r\x1b[J" if self._tail_line_count else ""
        has_colour = not os.environ.get("NO_COLOR")
        new_lines = (*final_lines[self._final_line_count :], *tail_lines)
        self._write(erase_sequence + "".join(render_ansi(line, has_colour) + "\n" for line in new_lines))
        self._final_line_count, self._tail_line_count = len(final_lines), len(tail_lines)
