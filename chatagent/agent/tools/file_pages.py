"""Paginating a file for the `read_file` tool, and detecting a result that has only part of a file."""

import re

from chatagent.errors import ChatError
from chatagent.text import pluralize

MAX_RESULT_CHARACTERS = 20_000
_MAX_FOOTER_CHARACTERS = 200
# Matches a page's footer, or the note that `Toolbox` appends to a truncated result.
_PARTIAL_RESULT_PATTERN = re.compile(r"\n\[(Partial read|Cut): [^\n]*\]\Z")


def read_page(text: str, offset: int, limit: int | None, column: int) -> str:
    """Return up to `limit` lines of `text`, from the 1-based line `offset` and the 1-based `column` in it.

    A partial result ends with a footer that gives its line range and the arguments for the next page.

    Raises:
        ChatError: `offset`, `limit` or `column` is out of range.
    """
    lines = re.findall(r"[^\n]*\n|[^\n]+", text)
    if min(offset, column, 1 if limit is None else limit) < 1:
        raise ChatError("`offset`, `limit` and `column` must each be at least 1.")
    if offset > max(1, len(lines)):
        raise ChatError(f"`offset` {offset} is past the end: the file has {pluralize(len(lines), 'line')}.")
    requested_text = "".join(lines[offset - 1 : limit and offset - 1 + limit])
    if column > 1 and column > len(lines[offset - 1] if lines else ""):
        raise ChatError(f"`column` {column} is past the end of line {offset}.")
    page = requested_text[column - 1 :]
    if len(page) == len(text) <= MAX_RESULT_CHARACTERS:
        return text

    if len(page) > (max_length := MAX_RESULT_CHARACTERS - _MAX_FOOTER_CHARACTERS):
        if not (end := page.rfind("\n", 0, max_length) + 1):  # the first line exceeds `max_length`
            next_page = f"Continue with offset={offset}, column={column + max_length}."
            return f"{page[:max_length]}\n[Partial read: part of line {offset} of {len(lines)}. {next_page}]"
        page = page[:end]
    page = page.removesuffix("\n")
    last_line = offset + page.count("\n")
    next_page = f" Continue with offset={last_line + 1}." if last_line < len(lines) else ""
    return f"{page}\n[Partial read: lines {offset}-{last_line} of {len(lines)}.{next_page}]"


def is_partial_result(result: str) -> bool:
    """Return whether the tool result `result` ends with a page footer or a truncation note."""
    return bool(_PARTIAL_RESULT_PATTERN.search(result[-_MAX_FOOTER_CHARACTERS:]))
