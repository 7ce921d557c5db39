"""The timeline, thread list and inspector panes, a generic text pane, and one-line bars."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, cast

from textual import events
from textual.binding import Binding
from textual.strip import Strip
from textual.widget import Widget

from chatagent.api.history import History
from chatagent.errors import ChatError
from chatagent.history.inspector import Inspection
from chatagent.history.tree import TimelineRow
from chatagent.presentation.inspection import render_inspection
from chatagent.presentation.labels import disambiguate_title, format_short_date, shorten_model_name
from chatagent.presentation.spans import Line, Span
from chatagent.presentation.timeline import get_model_suffix, get_row_model, render_timeline_row
from chatagent.records import ThreadInfo
from chatagent.text import escape_controls, pluralize
from chatagent.tui.keymap import build_bindings
from chatagent.tui.widgets.virtual_list import ThemedApp, VirtualList

_PAGE_SIZE = 200


class TimelinePane(VirtualList):
    """The thread's checkpoint tree, with one row per turn or, if `by_turn` is False, per step."""

    BINDINGS = build_bindings("timeline")
    always_shows_cursor = True
    follows_end = True

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[TimelineRow] = []
        self.by_turn = True
        self.marked_checkpoint_id: str | None = None

    @property
    def selected_checkpoint_id(self) -> str | None:
        """The ID of the last checkpoint in the row under the cursor, or None if there are no rows."""
        return self.rows[self.cursor].steps[-1].id if self.rows else None

    def show_rows(
        self,
        history: History,
        rows: list[TimelineRow],
        head_id: str | None,
        branch_names: dict[str, str],
        checkpoint_id: str | None,
    ) -> None:
        """Display `rows`, and move the cursor to the row that contains `checkpoint_id`, or else the last row.

        `head_id` is the checkpoint to highlight, and `branch_names` is keyed by each tip's checkpoint ID.
        """
        self._history, self.rows, self._head_id, self._branch_names = history, rows, head_id, branch_names
        self.reset_blocks(len(rows))
        matching_indexes = (
            index
            for index in range(len(rows) - 1, -1, -1)
            if any(step.id == checkpoint_id for step in rows[index].steps)
        )
        self.move_cursor(next(matching_indexes, len(rows) - 1))

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        row = self.rows[index]
        if len(row.lanes) > 12:
            row = row._replace(lanes="⋯ " + row.lanes[-10:])
        line = render_timeline_row(self._history.view, row, self._head_id, self._branch_names, self.by_turn)
        if row.steps[-1].id == self.marked_checkpoint_id:
            line.insert(3, Span("◆ ", "warning"))
        strip = self.palette.to_strip(line)
        if not (model := self._get_changed_model(index)):
            return [strip]
        label = self.palette.to_strip([Span(f" {shorten_model_name(model, max(6, width // 3))}", "accent")])
        if strip.cell_length > (text_width := width - label.cell_length):
            strip = strip.crop(0, text_width - 1) + self.palette.to_strip([Span("…", "dim")])
        return [strip.adjust_cell_length(text_width, self.palette.base_style) + label]

    def _get_changed_model(self, index: int) -> str:
        """Return the model of row `index`, or "" if the nearest reply in the 7 rows above has the same model.

        The pane is too narrow to name the model on every row.
        """
        previous_models = (
            get_row_model(self._history.view, self.rows[previous_index])
            for previous_index in reversed(range(max(0, index - 7), index))
        )
        model = get_model_suffix(self._history.view, self.rows[index])
        return model if model and model != next(filter(None, previous_models), "") else ""


class ThreadListPane(VirtualList):
    """The list of threads, which is loaded one page at a time."""

    BINDINGS = build_bindings("threads")

    def __init__(self) -> None:
        super().__init__()
        self.filter_text = ""
        self._pages: dict[int, list[ThreadInfo]] = {}

    def show_threads(
        self, thread_count: int, load_page: Callable[[int, int], list[ThreadInfo]], current_thread_id: str
    ) -> None:
        """Display `thread_count` threads, and highlight `current_thread_id`.

        `load_page(limit, offset)` is called when a page is first needed.
        """
        self._load_page, self._current_thread_id, self._pages = load_page, current_thread_id, {}
        self.reset_blocks(thread_count)

    def get_thread_info(self, index: int) -> ThreadInfo | None:
        """Return the thread at `index`, loading its page if necessary, or None if there is no such thread."""
        page_index, offset = divmod(index, _PAGE_SIZE)
        if page_index not in self._pages:
            self._pages[page_index] = (
                self._load_page(_PAGE_SIZE, page_index * _PAGE_SIZE) if self.block_count else []
            )
        return self._pages[page_index][offset] if offset < len(self._pages[page_index]) else None

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        if (info := self.get_thread_info(index)) is None:
            return []
        is_current = info.id == self._current_thread_id
        page_names = [other.name for other in self._pages[index // _PAGE_SIZE]]
        name = Span(
            disambiguate_title(escape_controls(info.name), page_names, width - 2), "key" if is_current else ""
        )
        count_text = (
            f" · {pluralize(info.message_count, 'message')}" if info.message_count and not info.tags else ""
        )
        details = f"  {format_short_date(info.updated_at)}{count_text}"
        tags = (Span(f" #{tag}", "secondary") for tag in info.tags)
        return [
            self.palette.to_strip([Span("▸ " if is_current else "  ", "key"), name]),
            self.palette.to_strip([Span(details, "dim"), *tags]),
        ]

    def handle_block_click(self, was_selected: bool) -> None:
        """Open a thread on the first click."""
        super().handle_block_click(was_selected=True)


class WrappedLines(VirtualList):
    """A scrollable pane of wrapped lines, without a cursor."""

    has_cursor = False

    def __init__(self, lines: Iterable[Line] = (), *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.lines = list(lines)
        self.block_count = len(self.lines)

    def show_lines(self, lines: Iterable[Line]) -> None:
        """Display `lines` from the top. If they are unchanged, keep the scroll position."""
        if (lines := list(lines)) != self.lines:
            self.lines, self._top_line = lines, (0, 0)
            self.reset_blocks(len(lines))

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        text = self.palette.to_text(self.lines[index])
        if text.cell_len <= width or not text.plain.startswith("  "):
            return self.palette.wrap_text(text, width)
        first_line, *later_lines = self.palette.wrap_text(text, width - 4)  # leave space for a hanging indent
        return [first_line, *(Strip.blank(4, self.palette.base_style) + line for line in later_lines)]


class InspectorPane(WrappedLines):
    """The pane that shows what each reducer did at one checkpoint.

    A click, Space or Enter folds or unfolds the channels that contain no messages.
    """

    BINDINGS = [Binding("space,enter", "toggle_fold")]

    def __init__(self) -> None:
        super().__init__(id="inspector")
        self._inspection: Inspection | None = None
        self._is_folded = True

    def show_inspection(self, inspection: Inspection | None) -> None:
        """Display `inspection`, or clear the pane if it is None."""
        self._inspection = inspection
        self.show_lines(
            render_inspection(inspection, include_untouched=False, collapsed=self._is_folded)
            if inspection
            else ()
        )

    def action_toggle_fold(self) -> None:
        """Fold or unfold the channels that contain no messages."""
        self._is_folded = not self._is_folded
        with suppress(ChatError):  # the checkpoint has been erased since it was inspected
            self.show_inspection(self._inspection)

    def handle_block_click(self, was_selected: bool) -> None:
        self.action_toggle_fold()


class BarItem(NamedTuple):
    """One item of a `Bar`.

    Attributes:
        line: The item's text.
        action: The Textual action that a click runs, or "".
        short_line: A shorter form for an item on the right, used if the left side would be too narrow.
    """

    line: Line
    action: str = ""
    short_line: Line | None = None


class Bar(Widget):
    """One line of left-aligned and right-aligned items. Items that do not fit are shortened or dropped."""

    DEFAULT_CSS = "Bar { height: 1; }"
    ALLOW_SELECT = False

    def __init__(self, left: Sequence[BarItem] = (), *, id: str | None = None) -> None:
        super().__init__(id=id)
        self._items: tuple[Sequence[BarItem], Sequence[BarItem]] = left, ()
        self._click_regions: list[tuple[int, str]] = []

    def show_items(self, left: Sequence[BarItem], right: Sequence[BarItem] = ()) -> None:
        """Replace the left-aligned and right-aligned items, and redraw if they changed."""
        if (left, right) != self._items:
            self._items = left, right
            self.refresh()

    def render_line(self, y: int) -> Strip:
        """Lay out the items, giving the right side priority, and record their click regions."""
        palette, width = cast(ThemedApp, self.app).palette, self.size.width

        def render_padded(line: Line) -> Strip:
            return palette.to_strip([Span(" "), *line, Span(" ")])

        left, right = ([(render_padded(item.line), item.action) for item in side] for side in self._items)
        for index, item in reversed(list(enumerate(self._items[1]))):
            if item.short_line and sum(strip.cell_length for strip, _ in right) > width - 12:
                right[index] = render_padded(item.short_line), item.action
        while len(right) > 1 and sum(strip.cell_length for strip, _ in right) > width - 8:
            right.pop()
        remaining_width = max(0, width - sum(strip.cell_length for strip, _ in right))
        visible_items: list[tuple[Strip, str]] = []
        for strip, action in left:
            if strip.cell_length > remaining_width and visible_items:
                break
            truncated = strip.crop(0, remaining_width - 2) + palette.to_strip([Span("… ")])
            visible_items.append(
                (
                    strip if strip.cell_length <= remaining_width else truncated.crop(0, remaining_width),
                    action,
                )
            )
            remaining_width -= visible_items[-1][0].cell_length
        visible_items += [(Strip.blank(remaining_width, palette.base_style), ""), *right]
        self._click_regions = [(strip.cell_length, action) for strip, action in visible_items]
        return Strip.join(strip for strip, _ in visible_items).adjust_cell_length(width, palette.base_style)

    async def on_click(self, event: events.Click) -> None:
        """Run the action of the clicked item, if it has one."""
        x = event.get_content_offset_capture(self).x
        for length, action in self._click_regions:
            if (x := x - length) < 0:
                if action:
                    await self.run_action(action)
                return


def create_key_item(key: str, label: str, action: str) -> BarItem:
    """Return a bar item that shows `key` and its `label`, and runs `action` when clicked."""
    return BarItem([Span(key, "key"), Span(f" {label}", "dim")], action)
