"""Converts a theme's colour variables to the Rich styles that lines are rendered in."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.color import Color
from textual.strip import Strip

from chatagent.presentation.spans import Line
from chatagent.text import escape_controls

BLANK_LINE = Strip([])
_CONSOLE = Console(width=200, color_system="truecolor")


class Palette:
    """The Rich style for each `Span` style name in one theme, with methods that render and wrap text.

    Palettes are compared by identity, so that they can serve as cache keys.
    """

    def __init__(
        self, variables: Mapping[str, str], text_variable: str = "foreground", is_tinted: bool = False
    ) -> None:
        """Derive the styles from a theme.

        Args:
            variables: The Textual theme's colour variables.
            text_variable: The variable that sets the default text colour, or "muted".
            is_tinted: Whether to blend the primary colour into the background. ANSI themes ignore it.
        """
        self._variables, self._text_variable = variables, text_variable
        background, foreground = Color.parse(variables["background"]), Color.parse(variables["foreground"])
        if is_tinted and background.ansi is None:
            background = background.blend(Color.parse(variables["primary"]), 0.15)

        def resolve_color(name: str) -> Color:
            if name == "muted":
                return background.blend(foreground, 0.6) if background.ansi is None else foreground
            return Color.parse(variables[name])

        def make_text_style(name: str, **attributes: bool) -> Style:
            if name == "muted" and background.ansi is not None:
                attributes["dim"] = True  # not bright black, which is the background in some terminal themes
            return Style(color=resolve_color(name).rich_color, **attributes)  # type: ignore[arg-type]

        def make_tint_style(name: str, amount: float) -> Style:
            return (
                Style(bgcolor=background.blend(resolve_color(name), amount).rich_color)
                if background.ansi is None
                else Style()
            )

        self.base_style = make_text_style(text_variable) + Style(bgcolor=background.rich_color)
        self.styles = {
            "": Style(),
            "strong": Style(bold=True),
            "dim": make_text_style("muted"),
            "faint": Style(color=background.blend(foreground, 0.33).rich_color)
            if background.ansi is None
            else make_text_style("muted"),
            "accent": make_text_style("accent"),
            "primary": make_text_style("primary"),
            "secondary": make_text_style("secondary"),
            "warning": make_text_style("warning"),
            "added": make_text_style("success"),
            "removed": make_text_style("error"),
            "added word": make_text_style("success", underline=True) + make_tint_style("success", 0.15),
            "removed word": make_text_style("error", strike=True) + make_tint_style("error", 0.15),
            "match": make_text_style("warning", bold=True) + make_tint_style("warning", 0.2),
            "key": make_text_style("primary", bold=True),
            "code": make_tint_style("foreground", 0.06),
            "cursor": make_tint_style("primary", 0.18),
        }

    def __getitem__(self, name: str) -> Style:
        return self.styles[name]

    @cached_property
    def muted(self) -> Palette:
        """A palette with dimmed default text, for messages outside the window."""
        return Palette(self._variables, "muted")

    @cached_property
    def tinted(self) -> Palette:
        """A palette with a tinted background, for user messages."""
        return Palette(self._variables, self._text_variable, is_tinted=True)

    def to_text(self, line: Line) -> Text:
        """Convert `line` to Rich text, escaping control characters."""
        return Text.assemble(*((escape_controls(text), self.styles[style]) for text, style in line))

    def to_strip(self, line: Line) -> Strip:
        """Convert `line` to one unwrapped Textual strip in the base style, escaping control characters."""
        return Strip(
            [Segment(escape_controls(text), self.base_style + self[style]) for text, style in line if text]
        )

    def wrap_plain_lines(self, lines: Iterable[str], width: int) -> list[Strip]:
        """Escape each of `lines` and wrap it to `width` cells in the base style."""
        return [strip for line in lines for strip in self.wrap_text(Text(escape_controls(line)), width)]

    def wrap_text(self, text: Text, width: int, style: Style | None = None) -> list[Strip]:
        """Wrap `text` to `width` cells. Its own styles override `style`, which overrides the base style."""
        base_style, plain_text = self.base_style + style, text.plain
        fits_one_line = text.cell_len <= width and "\n" not in plain_text and "\t" not in plain_text
        lines: Iterable[Text] = (
            [text] if fits_one_line else text.wrap(_CONSOLE, max(width, 2), overflow="fold", tab_size=4)
        )
        return [
            Strip(
                [
                    Segment(segment_text, base_style + segment_style)
                    for segment_text, segment_style, _ in line.render(_CONSOLE)
                    if segment_text
                ]
            )
            for line in lines
        ]


def render_ansi(line: Strip, has_colour: bool) -> str:
    """Return `line` as text with ANSI escape codes and no trailing spaces.

    Without `has_colour`, only attributes such as bold are kept.
    """
    segments = line.crop(0, cell_len(line.text.rstrip()))
    styled_texts = (
        (text, style if has_colour or not style else style.without_color) for text, style, _ in segments
    )
    return "".join(style.render(text) if style else text for text, style in styled_texts)
