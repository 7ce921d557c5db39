"""Styled text: lines of spans, which the CLI and the TUI each render in their own way."""

from typing import NamedTuple

_PLAIN_TEXT_TEMPLATES = {"added word": "{{+{}+}}", "removed word": "[-{}-]"}


class Span(NamedTuple):
    """A run of text in one style.

    Attributes:
        text: The unescaped text. The renderer escapes control characters.
        style: A style name such as "strong", "dim", "accent" or "added", or "" for the default style.
    """

    text: str
    style: str = ""


Line = list[Span]


def to_plain_text(line: Line) -> str:
    """Return the text of `line` without styles, marking word diffs as `{+added+}` and `[-removed-]`."""
    return "".join(_PLAIN_TEXT_TEMPLATES.get(style, "{}").format(text) for text, style in line)
