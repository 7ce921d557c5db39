"""The side-by-side view of a diff between two checkpoints."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from textual.strip import Strip

from chatagent.history.diff import ChannelChange, Diff, DiffEntry, DiffSegment
from chatagent.presentation.palette import BLANK_LINE
from chatagent.presentation.spans import Line, Span
from chatagent.records import shorten_message_id
from chatagent.text import escape_controls, pluralize, truncate_to_line
from chatagent.tui.widgets.virtual_list import VirtualList

_SIDE_KINDS = ("removed", "added")


class SideBySideDiff(VirtualList):
    """A two-column diff: a heading with `labels`, then one block per differing message and channel."""

    has_cursor = False

    def __init__(self, diff: Diff, labels: tuple[str, str]) -> None:
        super().__init__()
        self._diff, self._labels = diff, labels
        self.block_count = 1 + len(diff.entries) + len(diff.channels)

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        palette, diff, column_width = self.palette, self._diff, (width - 3) // 2
        if index == 0:
            sides = self._build_headings()
        elif index <= len(diff.entries):
            sides = self._build_message_sides(diff.entries[index - 1])
        else:
            sides = self._build_channel_sides(diff.channels[index - 1 - len(diff.entries)])
        columns = [
            [
                *map(palette.to_strip, side[:1]),
                *(
                    strip
                    for line in side[1:]
                    for strip in palette.wrap_text(palette.to_text(line), column_width)
                ),
            ]
            for side in sides
        ]
        divider = palette.to_strip([Span(" │ ", "faint")])
        rows = [*zip_longest(*columns, fillvalue=BLANK_LINE), (BLANK_LINE, BLANK_LINE)]
        return [
            Strip.join([left.adjust_cell_length(column_width, palette.base_style), divider, right])
            for left, right in rows
        ]

    def _build_headings(self) -> Iterator[list[Line]]:
        suffix = ", no differences" * (self.block_count == 1)
        for label, messages in zip(self._labels, (self._diff.before, self._diff.after), strict=True):
            yield [[Span(label, "strong"), Span(f"  {pluralize(len(messages), 'message')}{suffix}", "dim")]]

    def _build_message_sides(self, entry: DiffEntry) -> Iterator[list[Line]]:
        """Yield the left and right columns of `entry`. A side that lacks the message is empty."""
        segments = self._diff.diff_entry_words(entry)
        for message, kind in zip(self._diff.get_messages(entry), _SIDE_KINDS, strict=True):
            if message is None:
                yield []
                continue
            title = [
                Span(message.role, "accent"),
                Span(f"  {escape_controls(shorten_message_id(message.id))}  {entry.kind}", "dim"),
                Span(f"  {truncate_to_line(message.model)}", "dim"),
            ]
            yield [
                title,
                _build_side_line(segments, kind, f"{kind} word" if entry.kind == "changed" else kind),
            ]

    def _build_channel_sides(self, change: ChannelChange) -> Iterator[list[Line]]:
        """Return the left and right column of a changed channel."""
        title = [Span(escape_controls(change.name), "accent"), Span("  channel", "dim")]
        segments = change.segments
        return ([title, _build_side_line(segments, kind, f"{kind} word")] for kind in _SIDE_KINDS)


def _build_side_line(segments: list[DiffSegment], kind: str, style: str) -> Line:
    """Build one column's text from the unchanged segments and the segments of `kind`, which get `style`."""
    return [
        Span(escape_controls(text), style if segment_kind == kind else "")
        for segment_kind, text in segments
        if segment_kind in ("same", kind)
    ]
