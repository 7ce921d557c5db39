"""Converts LaTeX formulas to Unicode text where the conversion is exact.

pylatexenc provides the parser and the symbol table.
"""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any

from pylatexenc import latex2text, latexwalker, macrospec

_MAX_SOURCE_LENGTH = 1000
_DELIMITED_PATTERN = re.compile(r"\$\$(.*)\$\$|\$(.*)\$|\\\((.*)\\\)|\\\[(.*)\\\]", re.DOTALL)
_FUNCTION_MACROS = """arccos arcsin arctan arg cos cosh cot csc deg det dim exp gcd inf ker lg lim ln log
    max min Pr sec sin sinh sup tan tanh""".split()
_SIZE_MACROS = "left right big Big bigg Bigg bigl bigr Bigl Bigr displaystyle textstyle limits".split()
_TEXT_MACROS = "text textrm mathrm operatorname mbox".split()
_ALPHABETS = {"mathbb": "DOUBLE-STRUCK", "mathcal": "SCRIPT", "mathbf": "BOLD", "mathfrak": "FRAKTUR"}
_ACCENTS = {"hat": "\u0302", "bar": "\u0304", "tilde": "\u0303", "dot": "\u0307", "vec": "\u20d7"}
_FRACTION_MACROS = ("frac", "dfrac", "tfrac")
_SYMBOL_OVERRIDES = {",": " ", ";": " ", ":": " ", " ": " ", "!": "", "quad": "  ", "qquad": "    ", "|": "‖"}
_SYMBOL_OVERRIDES |= {
    "mid": "|",
    "ne": "≠",
    "implies": "⇒",
    "iff": "⇔",
    **{character: character for character in "{}%$#&_"},
}
_SINGLE_TERM_PATTERN = re.compile(r"[\d.]+|[^\W\d][⁰-₟²³¹ᵢ-ᵪ\u0300-\u036f]*")


class _InexactConversionError(Exception):
    """The formula contains a construct that has no exact Unicode form."""


@lru_cache(maxsize=512)
def convert_latex_to_unicode(source: str) -> str | None:
    """Return the formula `source` as Unicode text, or None if it cannot be converted exactly.

    `source` includes its delimiters, such as `$...$`.
    """
    match = _DELIMITED_PATTERN.fullmatch(source) if len(source) <= _MAX_SOURCE_LENGTH else None
    latex = next(filter(None, match.groups()), "") if match else ""
    # Words without any macro are probably prose between two prices. `%` and `\left.` would render as nothing.
    if re.search(r"(?<!\\)%|\\(left|right)\.", latex) or (
        "\\" not in latex and re.search(r"[^\W\d_]{4}", latex)
    ):
        return None
    # an escaped citation such as \[1\], not a formula
    if source.startswith("\\[") and latex.strip().isalnum():
        return None
    try:
        nodes, *_ = latexwalker.LatexWalker(
            latex, _get_parser_context(), tolerant_parsing=False
        ).get_latex_nodes()
        return re.sub(r"\s+", " ", _convert_nodes(nodes)).strip() or None
    except Exception:  # an incomplete formula can make the parser raise almost any exception
        return None


@cache
def _get_parser_context() -> Any:
    """Return a parser context that declares the arguments of the supported macros, `^` and `_`."""
    unary_macros = [*_TEXT_MACROS, *_ALPHABETS, *_ACCENTS]
    argument_specs = {
        **dict.fromkeys(unary_macros, "{"),
        **dict.fromkeys(_FRACTION_MACROS, "{{"),
        "sqrt": "[{",
    }
    context = macrospec.LatexContextDb()
    context.add_context_category(
        "exact",
        macros=[macrospec.MacroSpec(name, spec) for name, spec in argument_specs.items()],
        specials=[
            macrospec.SpecialsSpec(operator, macrospec.MacroStandardArgsParser("{")) for operator in "^_"
        ],
    )
    return context


@cache
def _get_symbol_context() -> Any:
    return latex2text.get_default_latex_context_db()


def _convert_nodes(nodes: list[Any]) -> str:
    """Convert sibling nodes, adding the parentheses and spaces that keep the formula unambiguous."""
    text = ""
    parts = list(map(_convert_node, nodes))
    for index, (node, part) in enumerate(zip(nodes, parts, strict=True)):
        following_text = "".join(parts[index + 1 :]).lstrip()
        has_script = index + 1 < len(nodes) and nodes[index + 1].isNodeType(latexwalker.LatexSpecialsNode)
        macro_name = getattr(node, "macroname", "")
        if macro_name in _FRACTION_MACROS:
            # Next to a factor, a bare a/b changes the meaning: ½x is not 1/2x, and 2½ is not 21/2.
            is_standalone = re.search(r"(^|[-+=<>≤≥≈(\[,:])\s*$", text) and re.match(
                r"$|[-+=<>≤≥≈)\],.]", following_text
            )
            part = part if is_standalone and not has_script else f"({part})"
        elif macro_name == "sqrt" and (has_script or following_text[:1].isalnum()):
            part = f"({part})"
        elif node.isNodeType(latexwalker.LatexGroupNode) and has_script:
            part = _parenthesize_term(part)
        elif macro_name in _FUNCTION_MACROS:
            part = " " * text[-1:].isalnum() + part + " " * (not has_script and following_text[:1].isalnum())
        needs_space = getattr(node, "macro_post_space", "") and not (
            part[-1:].isalpha() and following_text[:1].isalnum()
        )
        text += part + " " * bool(needs_space and part)
    return text


def _convert_node(node: Any) -> str:
    if node.isNodeType(latexwalker.LatexCharsNode) and not re.search("[&#]", node.chars):
        return str(node.chars).replace("~", " ")
    if node.isNodeType(latexwalker.LatexGroupNode):
        return _convert_nodes(node.nodelist)
    if node.isNodeType(latexwalker.LatexSpecialsNode):
        return _convert_script(node.specials_chars, *_convert_arguments(node))
    if node.isNodeType(latexwalker.LatexMacroNode):
        return _convert_macro(node.macroname, _convert_arguments(node))
    raise _InexactConversionError


def _convert_arguments(node: Any) -> list[str]:
    """Convert each argument of `node`. An omitted optional argument becomes ""."""
    return (
        ["" if argument is None else _convert_node(argument) for argument in node.nodeargd.argnlist]
        if node.nodeargd
        else []
    )


def _convert_macro(name: str, arguments: list[str]) -> str:
    """Return the Unicode form of the macro `name` applied to its already converted `arguments`."""
    match arguments:
        case [numerator, denominator] if name in _FRACTION_MACROS:
            return f"{_parenthesize_term(numerator)}/{_parenthesize_term(denominator)}"
        case [degree, radicand] if degree in ("", "3", "4"):
            return {"": "√", "3": "∛", "4": "∜"}[degree] + _parenthesize_term(radicand)
        case [text] if name in _TEXT_MACROS:
            return text
        case [text] if name in _ALPHABETS:
            return "".join(_convert_letter(_ALPHABETS[name], letter) for letter in text)
        case [letter] if name in _ACCENTS and len(letter) == 1:
            return letter + _ACCENTS[name]
        case [] if name in _FUNCTION_MACROS or name in _SIZE_MACROS or name in _SYMBOL_OVERRIDES:
            return name if name in _FUNCTION_MACROS else _SYMBOL_OVERRIDES.get(name, "")
    symbol = getattr(_get_symbol_context().get_macro_spec(name), "simplify_repl", None)
    if arguments or not (isinstance(symbol, str) and len(symbol) == 1 and symbol.strip()):
        raise _InexactConversionError
    return symbol


def _parenthesize_term(text: str) -> str:
    """Return `text` in parentheses, unless it is a single number or variable."""
    return text.strip() if _SINGLE_TERM_PATTERN.fullmatch(text.strip()) else f"({text.strip()})"


def _convert_script(operator: str, text: str) -> str:
    """Return `text` as a superscript (`operator` "^") or a subscript ("_").

    Unicode has script forms of only some characters. If any is missing, return `^(text)` or `_(text)`.
    """
    script_characters, unspaced_text = (
        _get_script_characters("<super>" if operator == "^" else "<sub>"),
        text.replace(" ", ""),
    )
    if operator == "^" and unspaced_text in ("∘", "′"):
        return unspaced_text.replace("∘", "°")
    if unspaced_text and all(character in script_characters for character in unspaced_text):
        return "".join(map(script_characters.__getitem__, unspaced_text))
    return f"{operator}({text.strip()})"


@cache
def _get_script_characters(decomposition_tag: str) -> dict[str, str]:
    """Map characters to their superscript or subscript forms. `decomposition_tag` is "<super>" or "<sub>"."""
    script_characters = {}
    for code_point in (
        *range(0x1D2C, 0x1DC0),
        *range(0x2B0, 0x2E4),
        *range(0x2070, 0x20A0),
        0xB2,
        0xB3,
        0xB9,
        0x2C7C,
    ):
        match unicodedata.decomposition(chr(code_point)).split():
            case [tag, base_code_point] if tag == decomposition_tag:
                script_characters[chr(int(base_code_point, 16)).replace("−", "-")] = chr(code_point)
    return script_characters


def _convert_letter(alphabet: str, letter: str) -> str:
    """Return `letter` in a Unicode mathematical `alphabet`, such as "DOUBLE-STRUCK"."""
    case = "CAPITAL" if letter.isupper() else "SMALL"
    for name in (f"MATHEMATICAL {alphabet} {case} {letter}", f"{alphabet} {case} {letter}"):
        try:
            return unicodedata.lookup(name)
        except KeyError:
            continue
    raise _InexactConversionError
