"""A scrolling list that renders only its visible items. It is the base class of the panes."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol, cast

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from chatagent.errors import StorageError
from chatagent.presentation.palette import BLANK_LINE, Palette
from chatagent.presentation.spans import Span

type LineAddress = tuple[int, int]  # (block index, line index within the block)
_MAX_CACHED_BLOCKS = 500


class ThemedApp(Protocol):
    """An app that provides the current theme's palette."""

    palette: Palette


class VirtualList(Widget, can_focus=True):
    """A list of variable-height items, called blocks, with a cursor, a scroll bar and text selection.

    A subclass implements `render_block` and calls `reset_blocks` when its content changes. The scroll
    position is a `LineAddress`, so a block's height is not needed until the block is visible.

    Attributes:
        has_cursor: Whether the arrow keys move a cursor. If False, they scroll.
        highlights_cursor: Whether the cursor's block has a highlighted background.
        always_shows_cursor: Whether the cursor is visible without the focus.
        follows_end: Whether the view scrolls with new content while it is at the end.
        is_following: Whether the view is currently pinned to the end.
        cursor: The index of the block under the cursor.
        selected_text: The text of the last mouse selection, until the cursor moves.
    """

    ALLOW_SELECT = False  # Textual's selection needs absolute line numbers, so this class implements its own.
    BINDINGS = [
        Binding("up,k", "step(-1)"),
        Binding("down,j", "step(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home,g", "jump(0)"),
        Binding("end,G", "jump(-1)"),
    ]
    has_cursor = True
    highlights_cursor = True
    always_shows_cursor = False
    follows_end = False

    class CursorMoved(Message):
        """Posted when the user moves the cursor."""

    class Selected(Message):
        """Posted when the user clicks the block under the cursor."""

    def __init__(self, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.block_count = 0
        self.cursor = 0
        self.is_following = self.follows_end
        self._top_line: LineAddress = (0, 0)
        self._resize_anchor: tuple[LineAddress | None, int] = None, 0
        self._block_cache: dict[int, Sequence[Strip]] = {}
        self._framed_line_cache: dict[object, tuple[Strip, Strip]] = {}
        self._cache_key: object = None
        self._visible_rows_cache: list[LineAddress] | None = None
        self._thumb_rows = range(0)
        # The drag's start and current points, each as (block index, line index, column).
        self._drag_points: list[tuple[int, int, int]] = []
        self._is_dragging_thumb = self._should_reveal_cursor = False
        self.selected_text = ""

    @property
    def palette(self) -> Palette:
        """The app's current palette."""
        return cast(ThemedApp, self.app).palette

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        """Return the lines of block `index` for a content width of `width` cells. The result is cached."""
        raise NotImplementedError

    def reset_blocks(self, block_count: int) -> None:
        """Set the number of blocks, clamp the cursor, discard all cached blocks and redraw."""
        self.block_count, self.cursor = block_count, max(0, min(self.cursor, block_count - 1))
        self._block_cache.clear()
        self.invalidate_view()

    def invalidate_view(self, block_index: int | None = None) -> None:
        """Schedule a redraw. If `block_index` is given, discard that block's cached lines too."""
        if block_index is not None:
            self._block_cache.pop(block_index, None)
        self._visible_rows_cache = None
        self.refresh()

    def move_cursor(self, index: int) -> None:
        """Move the cursor to block `index`, clamped, and reveal it. This does not post `CursorMoved`."""
        self.cursor, self._should_reveal_cursor = max(0, min(index, self.block_count - 1)), True
        self.invalidate_view()

    def scroll_lines(self, line_count: int) -> None:
        """Scroll down by `line_count` lines, or up if it is negative, without moving the cursor."""
        self._get_visible_rows()
        self._top_line, self.is_following = self._offset_address(self._top_line, line_count), False
        self.invalidate_view()

    def action_step(self, direction: int) -> None:
        """Move the cursor one block down (`direction` 1) or up (-1), or scroll if the list has no cursor."""
        rows = self._get_visible_rows()
        if not self.has_cursor:
            return self.scroll_lines(direction)
        if rows and (edge_row := rows[-1 if direction > 0 else 0])[0] == self.cursor:
            next_row = self._offset_address(edge_row, direction)
            # Scroll through a tall block before leaving it.
            if next_row != edge_row and next_row[0] == self.cursor:
                return self.scroll_lines(direction * (self.size.height // 2))
        return self._move_cursor_and_notify(self.cursor + direction)

    def action_page(self, direction: int) -> None:
        """Scroll one page down (`direction` 1) or up (-1). With the focus, the cursor follows."""
        self.scroll_lines(direction * max(1, self.size.height - 2))
        if self.has_focus and self.has_cursor and (rows := self._get_visible_rows()):
            self.cursor = rows[-1 if direction > 0 else 0][0]
            self.post_message(self.CursorMoved())

    def action_jump(self, index: int) -> None:
        """Jump to the end if `index` is negative, and otherwise to the start."""
        self._top_line, self.is_following = (0, 0), index < 0
        self.cursor = max(0, self.block_count - 1) if index < 0 else 0
        self.post_message(self.CursorMoved())
        self.invalidate_view()

    def render_lines(self, crop: Region) -> list[Strip]:
        """Return the visible lines within `crop`.

        This bypasses Textual's cache, which is keyed by screen row, so that scrolling reuses rendered lines.
        """
        rows, width = self._get_visible_rows(), self.size.width
        shows_cursor = self.has_cursor and (self.has_focus or self.always_shows_cursor)
        while len(self._framed_line_cache) > 3 * self.size.height:
            del self._framed_line_cache[next(iter(self._framed_line_cache))]
        strips = []
        for y in crop.line_range:
            line, is_at_cursor, selected_span = BLANK_LINE, False, None
            if y < len(rows):
                index, line_index = rows[y]
                cursor_line = shows_cursor and self.render_cursor_line(index, line_index)
                line = cursor_line or self._get_block(index)[line_index]
                is_at_cursor = (
                    shows_cursor and index == self.cursor and self.has_cursor_marker(index, line_index)
                )
                selected_span = self._get_selected_span(index, line_index) if self._drag_points else None
            cache_key = id(line), is_at_cursor, selected_span, y in self._thumb_rows
            # Remove and reinsert the entry, so that eviction is least recently used first.
            cached_entry = self._framed_line_cache.pop(cache_key, None)
            strip = (
                cached_entry[1]
                if cached_entry
                else self._frame_line(line, is_at_cursor, selected_span, y in self._thumb_rows, width - 2)
            )
            # Keep a reference to `line`, so that its `id` is not reused.
            self._framed_line_cache[cache_key] = line, strip
            strips.append(strip if crop.width == width else strip.crop(*crop.column_span))
        return strips

    def _frame_line(
        self,
        line: Strip,
        is_at_cursor: bool,
        selected_span: tuple[int, int] | None,
        has_thumb: bool,
        width: int,
    ) -> Strip:
        """Return `line` fitted to `width`, between the cursor gutter and the scroll bar."""
        palette = self.palette
        line_style = palette.base_style
        if is_at_cursor and self.highlights_cursor:
            line_style += palette["cursor"]
            line = Strip(Segment.apply_style(line, post_style=palette["cursor"]))
        if selected_span:
            line = self._highlight_selection(line, *selected_span)
        if line.cell_length > width:
            line = line.crop(0, width - 1) + Strip([Segment("…", line_style + palette["dim"])])
        gutter = Segment("▌" if is_at_cursor else " ", line_style + palette["primary"])
        scroll_bar = Segment("▐" if has_thumb else " ", palette.base_style + palette["faint"])
        strip = Strip(
            [gutter, *line, Segment(" " * (width - line.cell_length), line_style), scroll_bar], width + 2
        )
        for line_filter in self.get_line_filters():  # such as the filter for NO_COLOR
            strip = strip.apply_filter(line_filter, self.background_colors[1])
        return strip

    def has_cursor_marker(self, index: int, line_index: int) -> bool:
        """Return whether line `line_index` of block `index` shows the gutter marker when under the cursor."""
        return True

    def render_cursor_line(self, index: int, line_index: int) -> Strip | None:
        """Return a replacement for a block's line while the cursor is visible, or None to keep the line."""
        return None

    def on_resize(self) -> None:
        self.invalidate_view()

    def on_focus(self) -> None:
        self.invalidate_view()

    def on_blur(self) -> None:
        self._drag_points = []
        self.invalidate_view()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.scroll_lines(-3)

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.scroll_lines(3)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        """Start dragging the scroll bar's thumb or a text selection."""
        if event.button == 1 and self._get_visible_rows() and (offset := event.get_content_offset(self)):
            self.capture_mouse()
            self.selected_text = ""
            self._is_dragging_thumb = offset.x >= self.size.width - 1 and bool(self._thumb_rows)
            self._drag_points = [] if self._is_dragging_thumb else [self._locate_pointer(event)] * 2
            self.on_mouse_move(event)

    def on_mouse_move(self, event: events.MouseEvent) -> None:
        """Move the dragged thumb, or extend the selection and scroll if the pointer is outside the pane."""
        if self.app.mouse_captured is not self or not self._get_visible_rows():
            return
        y, height = event.get_content_offset_capture(self).y, self.size.height
        if self._is_dragging_thumb:
            block_offset = max(0.0, min(y / max(1, height - 1), 0.999999)) * self.block_count
            self._top_line = (
                int(block_offset),
                int(block_offset % 1 * len(self._get_block(int(block_offset)))),
            )
            self.is_following = y >= height - 1
        elif self._drag_points:
            if not 0 <= y < height:
                self.scroll_lines(-1 if y < 0 else 1)
            self._drag_points[1] = self._locate_pointer(event)
        self.invalidate_view()

    def on_mouse_up(self) -> None:
        """Copy the selection to the clipboard or, if the pointer did not move, handle a click."""
        if self.app.mouse_captured is not self:
            return
        self.release_mouse()
        if self._drag_points and self._drag_points[0] != self._drag_points[1]:
            self.selected_text = self._extract_selected_text()
            self.app.copy_to_clipboard(self.selected_text)
        elif self._drag_points:
            (clicked_index, line_index, column), self._drag_points = self._drag_points[0], []
            was_selected, self.cursor = clicked_index == self.cursor, min(clicked_index, self.block_count - 1)
            self.post_message(self.CursorMoved())
            if not self.handle_control_click(line_index, column):
                self.handle_block_click(was_selected)
        self.invalidate_view()

    def handle_control_click(self, line_index: int, column: int) -> bool:
        """Activate the control at `line_index` and `column` of the cursor's block; return False if none."""
        return False

    def handle_block_click(self, was_selected: bool) -> None:
        """Handle a click on a block. By default, post `Selected` if the block already had the cursor."""
        if was_selected:
            self.post_message(self.Selected())

    def _move_cursor_and_notify(self, index: int) -> None:
        self._drag_points, self.selected_text = [], ""
        self.move_cursor(index)
        self.post_message(self.CursorMoved())

    def _get_block(self, index: int) -> Sequence[Strip]:
        """Return the lines of block `index`, from the cache if possible. There is always at least one."""
        if index not in self._block_cache:
            try:
                width = max(10, self.size.width - 2)
                self._block_cache[index] = self.render_block(index, width) or [Strip([])]
            except StorageError:  # the status line reports it, and recovery redraws every block
                self._block_cache[index] = [self.palette.to_strip([Span("…", "dim")])]
        return self._block_cache[index]

    def _offset_address(self, address: LineAddress, line_count: int) -> LineAddress:
        """Return the address `line_count` lines after `address`, clamped to the bounds of the list."""
        if not self.block_count:
            return 0, 0
        index, line_index = min(address[0], self.block_count - 1), address[1]
        line_index = min(line_index, len(self._get_block(index)) - 1) + line_count
        while line_index < 0 and index > 0:
            index -= 1
            line_index += len(self._get_block(index))
        while index < self.block_count - 1 and line_index >= len(self._get_block(index)):
            line_index -= len(self._get_block(index))
            index += 1
        return index, max(0, min(line_index, len(self._get_block(index)) - 1))

    def _list_rows_from(self, top: LineAddress) -> list[LineAddress]:
        """Return the addresses of up to one screen of lines, starting at `top`."""
        rows: list[LineAddress] = []
        index, first_line = top
        while index < self.block_count and (free_rows := self.size.height - len(rows)) > 0:
            rows += [
                (index, line)
                for line in range(first_line, min(len(self._get_block(index)), first_line + free_rows))
            ]
            index, first_line = index + 1, 0
        return rows

    def _find_top_to_align_bottom(self, index: int) -> LineAddress:
        """Return the scroll position that puts the last line of block `index` on the bottom row."""
        return self._offset_address((index, 10**9), 1 - self.size.height)

    def _get_visible_rows(self) -> list[LineAddress]:
        """Return the address of each visible line, updating the scroll position and the scroll bar if needed.

        After a change of size or palette, the blocks are rendered again with the same text at the top.
        """
        if not self.size.width:  # the widget is hidden; keep its scroll position
            return []
        cache_key = self.size, self.palette
        if cache_key != self._cache_key or len(self._block_cache) > _MAX_CACHED_BLOCKS:
            scrolled_count = self._count_scrolled_characters()
            self._cache_key, self._visible_rows_cache = cache_key, None
            self._block_cache.clear()
            self._framed_line_cache.clear()
            if scrolled_count and self._top_line[0] < self.block_count:
                cumulative_counts = list(
                    accumulate(map(_count_alphanumerics, self._get_block(self._top_line[0])))
                )
                self._top_line = self._top_line[0], bisect_right(cumulative_counts, scrolled_count)
                self._resize_anchor = self._top_line, scrolled_count
        if self._visible_rows_cache is not None:
            return self._visible_rows_cache
        if not self.block_count or not self.size.height:
            self._thumb_rows = range(0)
            return []
        top = (
            self._find_top_to_align_bottom(self.block_count - 1)
            if self.is_following
            else self._offset_address(self._top_line, 0)
        )
        if self._should_reveal_cursor:
            cursor_start = self.cursor, 0
            top = (
                cursor_start
                if cursor_start < top
                else max(top, min(cursor_start, self._find_top_to_align_bottom(self.cursor)))
            )
            self._should_reveal_cursor = False
        rows = self._list_rows_from(top)
        index, line_index = rows[-1]
        is_at_end = index == self.block_count - 1 and line_index == len(self._get_block(index)) - 1
        if is_at_end and len(rows) < self.size.height:
            rows = self._list_rows_from(top := self._find_top_to_align_bottom(self.block_count - 1))
        self._top_line, self._visible_rows_cache, self.is_following = (
            top,
            rows,
            is_at_end and self.follows_end,
        )
        self._update_thumb(rows, is_at_end)
        return rows

    def _count_scrolled_characters(self) -> int:
        """Count the top block's letters and digits above the viewport. Rewrapping preserves this count."""
        if self._resize_anchor[0] == self._top_line:  # prevents drift over consecutive resizes
            return self._resize_anchor[1]
        hidden_lines = (
            () if self.is_following else self._block_cache.get(self._top_line[0], ())[: self._top_line[1]]
        )
        return sum(map(_count_alphanumerics, hidden_lines))

    def _update_thumb(self, rows: list[LineAddress], is_at_end: bool) -> None:
        """Set the screen rows of the scroll bar's thumb. There are none if the entire list is visible."""
        top_fraction, bottom_fraction = (
            (index + line_index / len(self._get_block(index))) / self.block_count
            for index, line_index in (rows[0], rows[-1])
        )
        height = self.size.height
        thumb_height = max(1, round((bottom_fraction - top_fraction) * height))
        start = (
            height - thumb_height if is_at_end else min(round(top_fraction * height), height - thumb_height)
        )
        self._thumb_rows = range(0) if is_at_end and rows[0] == (0, 0) else range(start, start + thumb_height)

    def _locate_pointer(self, event: events.MouseEvent) -> tuple[int, int, int]:
        """Return the block index, line index and column nearest to the mouse pointer."""
        rows, (x, y) = self._get_visible_rows(), event.get_content_offset_capture(self)
        return *rows[max(0, min(y, len(rows) - 1))], max(0, x - 1)

    def _get_selected_span(self, index: int, line_index: int) -> tuple[int, int] | None:
        """Return the selected (start, stop) columns of a block's line, or None if it has no selection."""
        start, end = sorted(self._drag_points)
        if start == end or not start[:2] <= (index, line_index) <= end[:2]:
            return None
        start_column = start[2] if (index, line_index) == start[:2] else 0
        stop_column = end[2] + 1 if (index, line_index) == end[:2] else 10**6
        return start_column, stop_column

    def _highlight_selection(self, line: Strip, start: int, end: int) -> Strip:
        highlighted = Strip(Segment.apply_style(line.crop(start, end), post_style=Style(reverse=True)))
        return Strip.join([line.crop(0, start), highlighted, line.crop(end, line.cell_length)])

    @property
    def selected_blocks(self) -> range:
        """The indexes of the blocks that the visible mouse selection covers; empty without a selection."""
        start, end = sorted(self._drag_points) if self._drag_points else [(0, 0, 0)] * 2
        return range(start[0], min(end[0] + 1, self.block_count)) if start != end else range(0)

    def _extract_selected_text(self) -> str:
        return "\n".join(
            line.crop(*span).text.rstrip()
            for index in self.selected_blocks
            for line_index, line in enumerate(self._get_block(index))
            if (span := self._get_selected_span(index, line_index))
        )


def _count_alphanumerics(line: Strip) -> int:
    return sum(map(str.isalnum, line.text))
