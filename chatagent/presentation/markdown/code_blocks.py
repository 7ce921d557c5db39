"""Rendering of code blocks, with a language label, syntax highlighting and markers on wrapped lines."""

from functools import cache, lru_cache
from typing import Any

from rich.segment import Segment
from rich.text import Text
from textual.strip import Strip
lazy from pygments.lexers import get_lexer_by_name
lazy from pygments.util import ClassNotFound

from chatagent.presentation.palette import Palette
from chatagent.text import escape_controls

_WRAP_MARKER = "↪"
_TOKEN_STYLES = {
    "Comment": "dim", "Keyword": "secondary", "Operator.Word": "secondary", "Literal.String": "added",
    "Literal": "warning", "Name.Function": "primary", "Name.Class": "primary", "Name.Tag": "primary",
    "Name.Builtin": "accent", "Name.Decorator": "accent", "Name.Attribute": "accent",
    "Generic.Inserted": "added", "Generic.Deleted": "removed", "Generic.Subheading": "dim",
}  # fmt: skip
_MAX_HIGHLIGHTED_LINE_LENGTH = 2000  # some lexers take quadratic time in the line length


def render_code_block(
    code: str, info_string: str, width: int, palette: Palette, has_label: bool = True
) -> list[Strip]:
    """Render `code` on a shaded background, wrapped and padded to `width` cells.

    `info_string` is the text after the opening fence, whose first word selects the lexer. With `has_label`,
    it is shown above the code.
    """
    code = escape_controls(code.removesuffix("\n")).expandtabs(4)
    code_style = palette.base_style + palette["code"]
    can_highlight = info_string and max(map(len, code.split("\n"))) < _MAX_HIGHLIGHTED_LINE_LENGTH
    lexer = _get_lexer(info_string.split()[0].lower()) if can_highlight else None
    tokens = lexer.get_tokens(code) if lexer else [("", code + "\n")]
    segments = [
        Segment(text, code_style + palette[_get_token_style(token_type)]) for token_type, text in tokens
    ]
    dim_style = code_style + palette["dim"]
    first_gutter, wrap_gutter = (Strip([Segment(marker, dim_style)]) for marker in (" ", _WRAP_MARKER))
    lines = (
        [
            first_gutter + part
            for part in palette.wrap_text(Text(escape_controls(info_string)), width - 2, dim_style)
        ]
        if info_string and has_label
        else []
    )
    for line in Segment.split_lines(segments):
        if (strip := Strip(line).simplify()).cell_length <= width - 2:
            lines.append(first_gutter + strip)
        else:
            wrapped_lines = palette.wrap_text(
                Text.assemble(*((text, style or "") for text, style, _ in strip)), width - 2
            )
            lines += [
                (wrap_gutter if index else first_gutter) + part for index, part in enumerate(wrapped_lines)
            ]
    return [line.extend_cell_length(width, code_style) for line in lines]


@lru_cache(maxsize=64)
def _get_lexer(language: str) -> Any:
    """Return the Pygments lexer for `language`, or None if there is none."""
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=True)
    except ClassNotFound:
        return None


@cache
def _get_token_style(token_type: Any) -> str:
    """Return the palette style name for a Pygments token type."""
    name = str(token_type).removeprefix("Token.")
    return next((style for prefix, style in _TOKEN_STYLES.items() if name.startswith(prefix)), "")
