"""Table layout within a fixed width, which avoids breaking words where possible."""

from rich.cells import cell_len
from rich.segment import Segment
from rich.text import Text
from textual.strip import Strip

from chatagent.presentation.palette import BLANK_LINE, Palette

_MAX_UNBROKEN_WIDTH = 30  # a longer word, such as a URL, may be broken across lines
_COLUMN_SEPARATOR = " │ "


def render_table(
    rows: list[list[Text]], right_aligned: list[bool], width: int, palette: Palette, has_heading: bool
) -> list[Strip]:
    """Render a table as columns or, if they cannot fit in `width`, as one record per row.

    Args:
        rows: The cells of each row. The first row is the heading.
        right_aligned: Whether each column is right-aligned.
        width: The available width in terminal cells.
        palette: The styles to use.
        has_heading: False to omit the heading row, for the continuation of a split table.
    """
    separators_width = len(_COLUMN_SEPARATOR) * (len(right_aligned) - 1)
    if (widths := _fit_column_widths(rows, width - separators_width)) is None:
        return _render_as_records(rows, width, palette)[has_heading:]
    border_style, lines = palette.base_style + palette["faint"], []
    for row_index, row in list(enumerate(rows))[not has_heading :]:
        style = None if row_index else palette["strong"]
        cells = [
            palette.wrap_text(cell, column_width, style)
            for cell, column_width in zip(row, widths, strict=True)
        ]
        for line_index in range(max(map(len, cells))):
            segments: list[Segment] = []
            for cell, column_width, is_right_aligned in zip(cells, widths, right_aligned, strict=True):
                cell_line = cell[line_index].crop(0, column_width) if line_index < len(cell) else BLANK_LINE
                padding = Segment(" " * (column_width - cell_line.cell_length), palette.base_style)
                segments += [
                    Segment(_COLUMN_SEPARATOR, border_style),
                    *((padding, *cell_line) if is_right_aligned else (*cell_line, padding)),
                ]
            lines.append(Strip(segments[1:]))
        if not row_index:
            lines.append(
                Strip([Segment("─┼─".join("─" * column_width for column_width in widths), border_style)])
            )
    return lines


def _fit_column_widths(rows: list[list[Text]], available_width: int) -> list[int] | None:
    """Return column widths that fit `available_width`, narrowing the widest columns first.

    Return None if the columns do not fit even at the width of their longest words.
    """
    columns = [[cell.plain for cell in column] for column in zip(*rows, strict=True)]
    max_widths = [
        max(1, *(cell_len(line) for cell in column for line in cell.split("\n"))) for column in columns
    ]
    if sum(max_widths) <= available_width:
        return max_widths
    min_widths = [
        max(1, *(min(_measure_longest_word(cell), _MAX_UNBROKEN_WIDTH) for cell in column))
        for column in columns
    ]
    for width_limit in range(min(max(max_widths), available_width), 0, -1):
        widths = [
            max(min_width, min(max_width, width_limit))
            for min_width, max_width in zip(min_widths, max_widths, strict=True)
        ]
        if sum(widths) <= available_width:
            return widths
    return None


def _measure_longest_word(text: str) -> int:
    """Return the width of the longest word in `text`.

    A word with wide characters counts as at most 8 cells, because Chinese and Japanese can wrap anywhere.
    """
    return max(
        (len(word) if cell_len(word) == len(word) else min(8, cell_len(word)) for word in text.split()),
        default=0,
    )


def _render_as_records(rows: list[list[Text]], width: int, palette: Palette) -> list[Strip]:
    """Render each row as a blank line followed by a "heading: value" line for each cell."""
    heading, lines = rows[0], []
    for row in rows[1:] or [[Text()] * len(heading)]:
        lines.append(BLANK_LINE)
        for name, cell in zip(heading, row, strict=True):
            label = Text.assemble(name, ": ", style=palette["strong"]) if name else ""
            lines += palette.wrap_text(Text.assemble(label, cell), width)
    return lines
