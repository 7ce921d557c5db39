"""Tests of Markdown and LaTeX rendering, for complete and for streamed text."""

import unicodedata
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chatagent.interchange.markup import CitedSource
from chatagent.presentation.markdown import renderer, streaming
from chatagent.presentation.markdown.latex import convert_latex_to_unicode
from chatagent.presentation.markdown.streaming import StreamingMarkdown
from chatagent.presentation.palette import Palette
from chatagent.tui.themes import THEMES

PALETTE = Palette(THEMES[0].to_color_system().generate())
LONG_SOURCES = {
    "code": "```python\n"
    + "".join(f"x{n} = {n}\n" + "\n" * (n % 7 == 0) for n in range(400))
    + "```\n\nafter",
    "table": "| a | b |\n|---|---|\n" + "".join(f"| r{n:03} | v{n:03} |\n" for n in range(300)) + "\nafter",
    "paragraph": "".join(f"word{n} " for n in range(1500)),
    "chinese": "没有空格的长段落，" * 700,
    "list": "".join(f"{n}. item {n}\n" for n in range(1, 300)),
    "quote": "".join(f"> line {n}\n" for n in range(400)),
    "mixed": "## Title\n\nSome **bold** text.\n\n- a\n- b\n\n```\ncode\n```\n\n" * 40,
}


def get_line_texts(lines):
    return [line.text.rstrip() for line in lines]


def test_blocks_and_inline_styles_are_rendered():
    source = "# T\n\n**b** [x](http://e.org) <b>raw</b>\n\n1. a\n   - b\n\n> q\n\n|l|r|\n|-|-:|\n|wide|1|"
    assert get_line_texts(renderer.render_markdown(source, 40, PALETTE)) == [
        "T", "", "b x (http://e.org) <b>raw</b>", "", "1. a", "   • b", "",
        "▎ q", "", "l    │ r", "─────┼──", "wide │ 1",
    ]  # fmt: skip


def test_code_is_highlighted():
    label, line = renderer.render_markdown("```python\nreturn 'a'\n```", 40, PALETTE)
    assert len({segment.style.color for segment in line if segment.text.strip()}) == 2
    assert label.text.strip() == "python"


def render_to_text(source, width=60):
    return "\n".join(get_line_texts(renderer.render_markdown(source, width, PALETTE)))


@pytest.mark.parametrize("title", ["[PDF] A title", "[1]", "x ] y", "[a", "C:\\dir\\", "\\[a\\]"])
def test_escaped_link_title_is_rendered_unescaped(title):
    assert render_to_text(f"{CitedSource(title, 'http://e.org')} a\\]") == f"{title} (http://e.org) a\\]"


def test_a_wrapped_line_of_code_is_marked():
    assert render_to_text("```\none two three\nfour\n```", 12).split("\n") == [" one two", "↪three", " four"]


@pytest.mark.parametrize(
    "text",
    [
        "6*7*8 and (a+b)*(c+d)*e and 2**3**4",
        "src/__main__.py, __init__ and __name__, a/_b_/c",
        r"D:\a\.git\_x\*.txt, \\host\share and C:\dir\ ",
        "rm *.pyc src/*/a/*/b **/*.py",
        "f(*args, **kwargs)",
        "match .*a.* or [a-z]*b*",
        "$3 or $4, $3-$4, $HOME/$USER and ${A}${B}",
        "&lt; &#65; &nbsp;",
        "x\n=\ny",
        "[1]: https://example.org/a\n[^2]: note",
        "4) four\n9) nine\n2) two",
        "~3 to ~4, <div>",
    ],
)
def test_non_markup_text_is_unchanged(text):
    assert render_to_text(text) == text.rstrip()


@pytest.mark.parametrize(
    "source",
    [
        "**B**",
        "a **B**s",
        "(**B**)",
        "***B***",
        "__B c__",
        "读**「B」**吧",
        "**B：**九",
        "**B(가)**나",
        "**`B`**",
        "**/B**",
        "**.B/**",
    ],
)
def test_strong_emphasis_renders_bold(source):
    (line,) = renderer.render_markdown(source, 40, PALETTE)
    assert not {"*", "_"} & set(line.text) and next(
        segment.style.bold for segment in line if "B" in segment.text
    )


@pytest.mark.parametrize(
    ("latex", "expected"),
    [
        (r"x_{1}*y^2", "x₁*y²"),
        (r"\alpha\beta \le \infty", "αβ ≤ ∞"),
        (r"x = \frac{-b \pm \sqrt{b^2-4ac}}{2a}", "x = (-b ± √(b²-4ac))/(2a)"),
        (r"\frac{1}{2}x + 2\frac12", "(1/2)x + 2(1/2)"),
        (r"\sqrt{2}3", "(√2)3"),
        (r"\sum_{i=1}^{n} e^{i\pi}", "∑ᵢ₌₁ⁿ e^(iπ)"),
        (r"x^23", "x²3"),
        (r"O(n\log n)", "O(n log n)"),
        (r"\mathbb{R}^n \to \{0, 1\}", "ℝⁿ → {0, 1}"),
        (r"\text{if } \hat{x} > 5\%", "if x̂ > 5%"),
        (r"\unknown{x}", None),
        (r"\overline{xy}", None),
        (r"a \not= b", None),
        (r"\left. x \right|", None),
        (r"\begin{matrix} 1 \\ 2 \end{matrix}", None),
        (r"a % b", None),
        (r"\frac{1}{", None),
        (r"x^", None),
    ],
)
def test_formula_is_converted_exactly_or_unchanged(latex, expected):
    assert render_to_text(rf"So \({latex}\).", 80) == "So " + (expected or rf"\({latex}\)") + "."


def test_multiline_display_formula_is_rendered_as_one_block():
    assert render_to_text("So:\n$$\na\n=\n- b\n$$\nand\n\n\\[\n\\odd\n- b\n\\]").split("\n") == [
        "So:", "", "  a = - b", "", "and", "", "  \\[", "  \\odd", "  - b", "  \\]",
    ]  # fmt: skip


def test_table_does_not_split_cells_or_numbers():
    assert render_to_text("|a|b|\n|-|-|\n|`x|y` z|1<br>2|").split("\n")[2:] == ["x|y z │ 1", "      │ 2"]
    assert "extra" in render_to_text("|a|\n|-|\n|1|extra|")
    wide_table = "|When|Count|Note|\n|-|-|-|\n|12:34:56|1234567890|a few short words here|"
    for width in range(17, 50):
        assert {"12:34:56", "1234567890"} <= set(render_to_text(wide_table, width).split())


MARKUP_FRAGMENTS = [
    *'#*_`|<>-=[]()!\\"~:/.\n\n\t   猫я7',
    "```",
    "3. ",
    "&amp;",
    "\n|-|-|\n",
    "](",
    "]: ",
    "http://",
    "__",
    "**",
]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(MARKUP_FRAGMENTS) | st.just(None), max_size=40),
    st.integers(10, 60),
    st.integers(1, 9),
)
def test_no_letter_or_digit_is_lost_or_changed(fragments, width, chunk_size):
    unique_letters = iter("ABCDEFGHIJKLMNOPQRSTUVWXYZαβγδεζηθικλμνξ")
    source = (
        "".join(fragment or next(unique_letters) for fragment in fragments)
        .replace("\\(", "(")
        .replace("\\[", "[")
    )
    stream = StreamingMarkdown()
    for start in range(0, len(source), chunk_size):
        stream.append(source[start : start + chunk_size])
        stream.render_lines(width, PALETTE)
    for render in (
        renderer.render_markdown,
        renderer.render_verbatim_with_fences,
        lambda _, *render_arguments: stream.render_lines(*render_arguments),
    ):
        lines = render(source, width, PALETTE)
        visible_text = "".join(line.crop(0, width).text for line in lines)
        assert not Counter(filter(str.isalnum, source)) - Counter(visible_text)


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([*"abn12+-=^_{}() ", r"\frac", r"\sqrt", r"\text", r"\hat", r"\mathbb", r"\left"])
    )
)
def test_formula_conversion_preserves_letters_and_digits(fragments):
    latex = "".join(fragment + " " * fragment.startswith("\\") for fragment in fragments)
    if converted := convert_latex_to_unicode(f"${latex}$"):
        expected = [fragment for fragment in fragments if fragment.isalnum()]
        assert [
            character for character in unicodedata.normalize("NFKD", converted) if character.isalnum()
        ] == expected


@given(
    st.lists(st.sampled_from([*"#*`|>-[]()\n\n\t \x1b猫a", "```", "1. ", "&#27;", "\n|-|\n"])).map("".join),
    st.integers(20, 60),
)
def test_any_text_renders_without_control_characters(source, width):
    stream = StreamingMarkdown()
    for character in source:
        stream.append(character)
        stream.render_lines(width, PALETTE)
    for line in (*renderer.render_markdown(source, width, PALETTE), *stream.render_lines(width, PALETTE)):
        assert line.text.isprintable()


@pytest.mark.parametrize("name", LONG_SOURCES)
def test_streaming_matches_a_full_render_and_parses_only_the_tail(name, monkeypatch):
    parsed_lengths, source, stream = [], LONG_SOURCES[name], StreamingMarkdown()
    monkeypatch.setattr(
        streaming,
        "parse_markdown",
        lambda text: parsed_lengths.append(len(text)) or renderer.parse_markdown(text),
    )
    for start in range(0, len(source), 37):
        stream.append(source[start : start + 37])
        lines = stream.render_lines(60, PALETTE)
    assert get_line_texts(lines) == get_line_texts(renderer.render_markdown(source, 60, PALETTE))
    assert max(parsed_lengths) < 1000
