"""A CommonMark parser adapted to model output.

Standard CommonMark would consume characters in paths, products such as `a*b*c`, footnotes and formulas. The
`_parse_*` functions are markdown-it rules: each returns whether it matched, and emits no token if `silent` is
set.
"""

import re
import unicodedata

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline, emphasis
from mdit_py_plugins.amsmath import amsmath_plugin
from mdit_py_plugins.dollarmath.index import math_inline_dollar

_EMPHASIS_PREFIX_CHARACTERS = "([{\"'“‘«„¿¡—–-:;,|>*_~"
_DUNDER_PATTERN = re.compile(r"__\w{1,80}?__")
_BRACKETED_FORMULA_PATTERN = re.compile(r"\\\(.{1,2000}?\\\)|\\\[.{1,2000}?\\\]", re.DOTALL)
_DISPLAY_DELIMITERS = {"$$": "$$", "\\[": "\\]"}
_LINK_ESCAPES = ("\\[", "\\]", "\\\\")  # a link's text can contain these characters only if escaped
_MAX_FORMULA_LINES = 200
_parse_dollar_formula = math_inline_dollar(allow_space=False, allow_digits=False, allow_double=True)


class MarkdownParser(MarkdownIt):
    """CommonMark with tables, strikethrough and formulas, and without HTML."""

    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "maxNesting": 40})
        # The disabled rules would hide `[1]: source` lines, turn a line above `=` into a heading, and decode
        # `&name;`.
        self.enable(["table", "strikethrough"]).disable(["reference", "lheading", "entity"])
        self.use(amsmath_plugin)
        self.block.ruler.before(
            "fence", "formula", _parse_display_formula, {"alt": ["paragraph", "list", "blockquote"]}
        )
        self.inline.ruler.before("escape", "formula", _parse_inline_formula)
        self.inline.ruler.at("escape", _parse_backslash)
        self.inline.ruler.at("emphasis", _parse_emphasis)

    def normalizeLink(self, url: str) -> str:
        """Return `url` unchanged, because links are only displayed."""
        return url

    def normalizeLinkText(self, link: str) -> str:
        """Return `link` unchanged, because links are only displayed."""
        return link


def _parse_backslash(state: StateInline, silent: bool) -> bool:
    """Parse a backslash, which stops the next character from being markup.

    The backslash stays in the output, because it may belong to a path or a regular expression. It is dropped
    only before a price, and before a bracket or a backslash in a link's text.
    """
    if state.src[state.pos] != "\\":
        return False
    lookahead = state.src[state.pos : min(state.pos + 3, state.posMax)]
    sequence = lookahead[:2] if lookahead[1:2] not in ("\n", "`") else "\\"
    is_escape = re.match(r"\\\$\d", lookahead) or (state.linkLevel and sequence in _LINK_ESCAPES)
    if not silent:
        state.pending += sequence[1] if is_escape else sequence
    state.pos += len(sequence)
    return True


def _parse_emphasis(state: StateInline, silent: bool) -> bool:
    """Parse emphasis delimiters, which cannot open inside a word, a path or a `__dunder__` name.

    An asterisk next to a Chinese, Japanese or Korean character is exempt from that restriction.
    """
    start, delimiter_count = state.pos, len(state.delimiters)
    if not silent and (dunder_match := _DUNDER_PATTERN.match(state.src, start, state.posMax)):
        state.pending, state.pos = state.pending + dunder_match[0], dunder_match.end()
        return True
    if not emphasis.tokenize(state, silent):
        return False
    previous_character, next_character = (
        state.src[start - 1 : start] or " ",
        state.src[state.pos : state.pos + 1] or " ",
    )
    is_adjacent_to_cjk = state.src[start] == "*" and (
        _is_wide(previous_character) or _is_wide(next_character)
    )
    for delimiter in state.delimiters[delimiter_count:]:
        if is_adjacent_to_cjk:
            delimiter.open, delimiter.close = not next_character.isspace(), not previous_character.isspace()
        else:
            may_be_glob = next_character in "/." and delimiter.length == 1
            delimiter.open &= (
                previous_character.isspace() or previous_character in _EMPHASIS_PREFIX_CHARACTERS
            ) and not may_be_glob
            delimiter.close &= previous_character not in "/\\" or delimiter.length > 1
    return True


def _is_wide(character: str) -> bool:
    """Return whether `character` is East Asian wide or fullwidth, and not a symbol such as an emoji."""
    return unicodedata.east_asian_width(character) in "WF" and unicodedata.category(character) != "So"


def _parse_inline_formula(state: StateInline, silent: bool) -> bool:
    """Parse an inline formula into a "formula" token whose content includes the delimiters."""
    start = state.pos
    # markdown-it sets `silent` only while it scans for the end of a link's text.
    if (silent or state.linkLevel) and state.src.startswith(_LINK_ESCAPES, start):
        return False
    if bracket_match := _BRACKETED_FORMULA_PATTERN.match(state.src, start, state.posMax):
        state.pos = bracket_match.end()
    elif not _parse_dollar_formula(state, True):
        return False
    source = state.src[start : state.pos]
    # Reject false matches, such as `$HOME/$USER` or a price followed by inline code.
    if (
        state.pos > state.posMax
        or "`" in source
        or (not bracket_match and re.match("[A-Za-z_{]", state.src[state.pos : state.pos + 1]))
    ):
        state.pos = start
        return False
    if not silent:
        state.push("formula", "", 0).content = source
    return True


def _parse_display_formula(state: StateBlock, start_line: int, end_line: int, silent: bool) -> bool:
    """Parse a display formula, from its opening line to its closing line, into a "formula" token.

    A formula that is not closed yet, as during streaming, ends at the next blank line.
    """

    def get_line(line_index: int) -> str:
        return state.src[
            state.bMarks[line_index] + state.tShift[line_index] : state.eMarks[line_index]
        ].rstrip()

    first_line = get_line(start_line)
    if (
        state.is_code_block(start_line)
        or (closing_delimiter := _DISPLAY_DELIMITERS.get(first_line[:2])) is None
    ):
        return False
    last_line = start_line
    if closing_delimiter in first_line[2:-2] or (
        closing_delimiter not in first_line[2:] and first_line[2:3].isdigit()
    ):
        return False  # text follows the closing delimiter, or the line starts with a price
    while closing_delimiter not in get_line(last_line)[
        2 * (last_line == start_line) :
    ] and last_line + 1 < min(end_line, start_line + _MAX_FORMULA_LINES):
        if not get_line(last_line + 1) or state.sCount[last_line + 1] < state.blkIndent:
            break
        last_line += 1
    if not silent:
        token, state.line = state.push("formula", "", 0), last_line + 1
        token.content, token.map = (
            "\n".join(map(get_line, range(start_line, last_line + 1))),
            [start_line, last_line + 1],
        )
    return True
