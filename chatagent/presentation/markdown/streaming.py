"""Incremental rendering of a streaming reply.

Only the tail, which is the unfinished last block, is rendered on each frame, so the cost of a frame does not
grow with the reply.
"""

import re
from collections.abc import Sequence

from textual.strip import Strip
lazy from markdown_it.token import Token

from chatagent.presentation.markdown.renderer import BlockRenderer, parse_markdown, split_blocks
from chatagent.presentation.palette import BLANK_LINE, Palette

_LINE_END_PATTERN = re.compile("[\r\n]")


class StreamingMarkdown:
    """Markdown text that grows chunk by chunk, with a cache of the lines of its finished blocks.

    A block longer than `max_tail_length` characters is split, so that the tail stays short. Column widths and
    syntax highlighting may differ across a split until the saved reply is rendered instead.
    """

    def __init__(self, max_tail_length: int = 800) -> None:
        self._max_tail_length = max_tail_length
        self._chunks: list[str] = []
        self._cache_key: tuple[int, Palette] | None = None
        self._tail = ""

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def append(self, text: str) -> None:
        """Add a streamed chunk of text."""
        if text:
            self._chunks.append(text)
            self._tail += text

    def render_lines(self, width: int, palette: Palette) -> list[Strip]:
        """Return all the text received so far, rendered to `width` cells."""
        final_lines, tail_lines = self.render_final_and_tail(width, palette)
        return final_lines + tail_lines

    def render_final_and_tail(self, width: int, palette: Palette) -> tuple[list[Strip], list[Strip]]:
        """Return the final lines, which later chunks cannot change, and the lines of the tail.

        A change of `width` or `palette` renders the entire text again.
        """
        if self._cache_key != (width, palette):
            self._cache_key, self._tail = (width, palette), "".join(self._chunks)
            self._final_lines: list[Strip] = []
            self._is_continuation = False  # whether the tail continues a split table or code block
        self._width, self._tail = max(width, 8), self._tail.replace("\r\n", "\n")
        self._renderer = BlockRenderer(self._tail, palette)
        *finished_blocks, last_block = list(split_blocks(parse_markdown(self._tail))) or [()]
        for block in finished_blocks:
            self._final_lines += [*self._render_block(block), BLANK_LINE]
            self._is_continuation = False
        if finished_blocks and last_block[0].map:
            self._tail = _LINE_END_PATTERN.split(self._tail, last_block[0].map[0])[-1]
        if (
            len(self._tail) > self._max_tail_length
            and last_block
            and (split := self._split_block(last_block))
        ):
            finished_text, self._tail = split
            self._renderer = BlockRenderer(finished_text, palette)
            self._final_lines += [
                line
                for block in split_blocks(parse_markdown(finished_text))
                for line in self._render_block(block)
            ]
            self._is_continuation = last_block[0].type in ("fence", "table_open")
            return self.render_final_and_tail(width, palette)
        return self._final_lines, self._render_block(last_block) if last_block else []

    def _render_block(self, block: Sequence[Token]) -> list[Strip]:
        return self._renderer.render_lossless(block, self._width, is_continuation=self._is_continuation)

    def _split_block(self, block: Sequence[Token]) -> tuple[str, str] | None:
        """Split the tail, whose tokens are `block`, into finished text and a remainder.

        The remainder repeats a fence's opening line or a table's header, so that it parses as the same type
        of block. Return None if no split is possible.
        """
        lines, block_type = self._tail.lstrip("\n").split("\n"), block[0].type
        if block_type in ("fence", "table_open"):
            header_line_count = 1 if block_type == "fence" else 2
            # Keep the last two lines in the tail, because they may close the block.
            tail_start_line = len(lines) - 2
            while tail_start_line > header_line_count and not lines[tail_start_line].strip():
                tail_start_line -= 1
            if tail_start_line > header_line_count:
                return "\n".join(lines[:tail_start_line]) + "\n", "\n".join(
                    [*lines[:header_line_count], *lines[tail_start_line:]]
                )
            return None
        if block_type.endswith("list_open"):
            item_start_lines = [
                token.map[0]
                for token in block
                if token.type == "list_item_open" and token.level == 1 and token.map
            ]
            if split_index := item_start_lines[-1] - item_start_lines[0]:
                return "\n".join(lines[:split_index]), "\n".join(lines[split_index:])
            return None
        if block_type in ("formula", "amsmath"):
            return None
        if len(lines) > 2 and lines[-1].strip():
            return "\n".join(lines[:-1]), lines[-1]
        if block_type != "paragraph_open" or self._tail.endswith("\n"):
            return None
        # The paragraph is one long line: split at the start of its last wrapped row.
        last_row = self._render_block(block)[-1].text.rstrip()
        split_index = len(self._tail.rstrip()) - len(last_row)
        return (
            (self._tail[:split_index], self._tail[split_index:])
            if 0 < split_index < len(self._tail)
            else None
        )
