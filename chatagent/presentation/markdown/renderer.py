"""Parses Markdown and renders its blocks as Textual strips."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip
lazy from markdown_it import MarkdownIt
lazy from markdown_it.token import Token

from chatagent.presentation.markdown.code_blocks import render_code_block
from chatagent.presentation.markdown.tables import render_table
from chatagent.presentation.palette import BLANK_LINE, Palette
from chatagent.text import escape_controls, normalize_newlines
lazy from chatagent.presentation.markdown.latex import convert_latex_to_unicode
lazy from chatagent.presentation.markdown.parser import MarkdownParser

_INLINE_STYLES = {
    "strong": Style(bold=True),
    "em": Style(italic=True),
    "s": Style(strike=True),
    "link": Style(underline=True),
}
# The table rule splits rows at `|` before it parses code spans, so pipes in those spans are masked. A lone
# surrogate is a safe placeholder, because stored text never contains one.
_PIPE_PLACEHOLDER = "\udc7c"
_CODE_OR_MATH_SPAN_PATTERN = re.compile(
    r"(?<!`)(`+)(?!`)[^\n]{1,500}?(?<!`)\1(?!`)|\$[^\s$][^$\n]{0,200}(?<![\s|])\$(?!\d)"
)
_LINE_BREAK_PATTERN = re.compile(r"<br ?/?>", re.IGNORECASE)


@cache
def _get_parser() -> MarkdownIt:
    return MarkdownParser()


def parse_markdown(source: str) -> list[Token]:
    """Return the tokens of `source`. Pipes in code and formula spans become `_PIPE_PLACEHOLDER`."""
    if "|" in source:
        source = _CODE_OR_MATH_SPAN_PATTERN.sub(
            lambda match: re.sub(r"(?<!\\)\|", _PIPE_PLACEHOLDER, match[0]), source
        )
    return _get_parser().parse(source)


def extract_code_blocks(source: str) -> list[str]:
    """Return the content of each fenced or indented code block in `source`."""
    return [
        _restore_pipes(token.content)
        for token in parse_markdown(source)
        if token.type in ("fence", "code_block")
    ]


def render_markdown(source: str, width: int, palette: Palette) -> list[Strip]:
    """Render `source` to `width` cells, with a blank line between blocks."""
    renderer, lines = BlockRenderer(source, palette), list[Strip]()
    for block in split_blocks(parse_markdown(source)):
        lines += [BLANK_LINE] * bool(lines) + renderer.render_lossless(block, width)
    return lines


def render_verbatim_with_fences(source: str, width: int, palette: Palette) -> list[Strip]:
    """Render a user message: top-level fenced code is highlighted, and all other text is shown verbatim."""
    source_lines, lines, next_line_index = normalize_newlines(source).split("\n"), list[Strip](), 0
    for token in parse_markdown(source) if "```" in source or "~~~" in source else ():
        if token.type == "fence" and token.level == 0 and token.map:
            lines += palette.wrap_plain_lines(source_lines[next_line_index : token.map[0]], width)
            lines += render_code_block(
                _restore_pipes(token.content), _restore_pipes(token.info).strip(), width, palette
            )
            next_line_index = token.map[1]
    return lines + palette.wrap_plain_lines(source_lines[next_line_index:], width)


def split_blocks(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Yield the tokens of each top-level block, from its opening token through its closing token."""
    start = depth = 0
    for end, token in enumerate(tokens, 1):
        if not (depth := depth + token.nesting):
            yield tokens[start:end]
            start = end


class BlockRenderer:
    """A renderer for the blocks that were parsed from the Markdown text `source`."""

    def __init__(self, source: str, palette: Palette) -> None:
        self._source_lines, self._palette = normalize_newlines(source).split("\n"), palette
        # Source text that is deliberately absent from the output, such as a converted formula's LaTeX.
        self._replaced_sources: list[str] = []

    def render_lossless(
        self, block: Sequence[Token], width: int, *, is_continuation: bool = False
    ) -> list[Strip]:
        """Render `block`, falling back to its source if a letter or digit is lost or a line is too wide.

        `is_continuation` marks the remainder of a split table or code block, whose heading is not repeated.
        """
        is_plain = block[0].type == "paragraph_open" and all(
            child.type == "text" for child in block[1].children or ()
        )
        if is_plain or block[0].type == "fence":
            return self._render_block(block, width, is_continuation)
        source_lines = self._source_lines[slice(*block[0].map or (0, 0))]
        self._replaced_sources = source_lines[:1] * is_continuation
        lines = self._render_block(block, width, is_continuation)
        missing_characters = Counter("".join(source_lines))
        missing_characters.subtract(
            Counter("".join([*self._replaced_sources, *(line.text for line in lines)]))
        )
        is_lossless = not any(
            count > 0 and character.isalnum() for character, count in missing_characters.items()
        )
        if is_lossless and all(line.cell_length <= width for line in lines):
            return lines
        return self._palette.wrap_plain_lines(source_lines[2 * is_continuation :], width)

    def _render_blocks(self, tokens: Sequence[Token], width: int, is_tight: bool = False) -> list[Strip]:
        """Render nested blocks, separated by blank lines unless `is_tight`."""
        lines: list[Strip] = []
        for block in split_blocks(tokens):
            lines += [BLANK_LINE] * bool(lines and not is_tight) + self._render_block(block, max(width, 8))
        return lines

    def _render_block(self, block: Sequence[Token], width: int, is_continuation: bool = False) -> list[Strip]:
        palette, opening_token, inner_tokens = self._palette, block[0], block[1:-1]
        match opening_token.type.removesuffix("_open"):
            case "paragraph":
                return palette.wrap_text(self._render_inline(inner_tokens[0]), width)
            case "heading":
                style = palette["key" if opening_token.tag < "h3" else "strong"]
                return palette.wrap_text(self._render_inline(inner_tokens[0]), width, style)
            case "fence" | "code_block":
                code, info = _restore_pipes(opening_token.content), _restore_pipes(opening_token.info).strip()
                return render_code_block(code, info, width, palette, has_label=not is_continuation)
            case "formula" | "amsmath":
                return self._indent_lines(
                    palette.wrap_text(self._render_formula(opening_token.content), width - 2), "  ", "  "
                )
            case "bullet_list" | "ordered_list":
                return self._render_list(inner_tokens, width)
            case "blockquote":
                return self._indent_lines(self._render_blocks(inner_tokens, width - 2), "▎ ", "▎ ")
            case "table":
                return self._render_table(inner_tokens, width, is_continuation)
        return [Strip([Segment("─" * width, palette.base_style + palette["faint"])])]

    def _render_inline(self, token: Token, in_table: bool = False) -> Text:
        """Return the styled text of an inline token. With `in_table`, `<br>` becomes a line break."""
        palette, text, style_stack, link_token, link_start = self._palette, Text(), [Style()], token, 0
        for child in token.children or ():
            kind = child.type.rpartition("_")[0]
            if child.nesting > 0:
                style_stack.append(style_stack[-1] + _INLINE_STYLES.get(kind))
                if kind == "link":
                    link_token, link_start = child, len(text)
            elif child.nesting < 0:
                style_stack.pop()
                if kind == "link":
                    text.append(
                        self._format_link_target(link_token, "href", text.plain[link_start:]), palette["dim"]
                    )
            elif child.type in ("softbreak", "hardbreak"):
                text.append("\n")
            elif child.type == "image":
                text.append(
                    _to_display_text(f"[image: {child.content}]")
                    + self._format_link_target(child, "src", ""),
                    palette["dim"],
                )
            elif child.type == "formula":
                text.append(self._render_formula(child.content, style_stack[-1]))
            elif child.type == "code_inline":
                text.append(
                    _to_display_text(child.content), style_stack[-1] + palette["accent"] + palette["code"]
                )
            else:
                self._replaced_sources += _LINE_BREAK_PATTERN.findall(child.content) if in_table else ()
                text.append(
                    _to_display_text(
                        _LINE_BREAK_PATTERN.sub("\n", child.content) if in_table else child.content
                    ),
                    style_stack[-1],
                )
        return text

    def _format_link_target(self, token: Token, attribute: str, label: str) -> str:
        """Return the ` (url "title")` suffix of a link or image, whose URL is the token's `attribute`.

        The URL is omitted if it equals `label`, and the payload of a `data:` URL is always omitted.
        """
        url, title = str(token.attrs[attribute]), str(token.attrs.get("title", ""))
        if url.startswith("data:") or label in (url, url.removeprefix("mailto:")):
            self._replaced_sources.append(url)
            url = url.partition(",")[0] * (not label)
        target = " ".join(filter(None, [url, title and f'"{title}"']))
        return _to_display_text(f" ({target})") if target else ""

    def _render_formula(self, source: str, style: Style | None = None) -> Text:
        """Return the formula as Unicode if it converts exactly, and otherwise as its LaTeX source."""
        if unicode_text := convert_latex_to_unicode(source := _restore_pipes(source)):
            self._replaced_sources.append(source)
        return Text(escape_controls(unicode_text or source), self._palette["secondary"] + style)

    def _render_list(self, tokens: Sequence[Token], width: int) -> list[Strip]:
        lines: list[Strip] = []
        for item in split_blocks(tokens):
            marker = f"{item[0].info}{item[0].markup} " if item[0].info else "• "
            is_tight = len(item) < 3 or item[1].hidden
            body = self._render_blocks(item[1:-1], width - len(marker), is_tight) or [BLANK_LINE]
            lines += [BLANK_LINE] * bool(lines and not is_tight) + self._indent_lines(
                body, marker, " " * len(marker)
            )
        return lines

    def _indent_lines(self, lines: list[Strip], first_prefix: str, later_prefix: str) -> list[Strip]:
        style = self._palette.base_style + self._palette["dim"]
        return [
            Strip([Segment(later_prefix if index else first_prefix, style), *line])
            for index, line in enumerate(lines)
        ]

    def _render_table(self, tokens: Sequence[Token], width: int, is_continuation: bool) -> list[Strip]:
        rows: list[list[Text]] = []
        for token in tokens:
            if token.type == "tr_open":
                rows.append([])
            elif token.type == "inline":
                rows[-1].append(self._render_inline(token, in_table=True))
        right_aligned = [
            "right" in str(token.attrs.get("style")) for token in tokens if token.type == "th_open"
        ]
        return render_table(rows, right_aligned, width, self._palette, has_heading=not is_continuation)


def _restore_pipes(text: str) -> str:
    return text.replace(_PIPE_PLACEHOLDER, "|")


def _to_display_text(text: str) -> str:
    return escape_controls(_restore_pipes(text))
