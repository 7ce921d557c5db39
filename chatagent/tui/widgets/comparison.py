"""State and widgets of a model comparison, whose answers are side by side or, if narrow, stacked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from textual.containers import Grid, Vertical
from textual.strip import Strip

from chatagent.events import Answered, Asked, Event, Progress, Saved, Token
from chatagent.history.diff import diff_words
from chatagent.presentation.diffs import render_word_diff
from chatagent.presentation.labels import format_trial_name
from chatagent.presentation.markdown import renderer
from chatagent.presentation.markdown.streaming import StreamingMarkdown
from chatagent.presentation.message_details import render_answer_stats
from chatagent.presentation.spans import Line, Span
from chatagent.presentation.tool_calls import format_tool_call
from chatagent.records import Answer
from chatagent.text import escape_controls, truncate_to_line
from chatagent.tui.keymap import build_bindings
from chatagent.tui.widgets.panes import Bar, BarItem
from chatagent.tui.widgets.virtual_list import VirtualList

_MIN_COLUMN_WIDTH = 38  # terminal cells per answer
_MIN_FOLLOW_HEIGHT = 6


@dataclass
class ComparisonEntry:
    """One model's answer in a comparison. `stream` has the text so far, and `answer` the final result."""

    run_id: str
    name: str
    stream: StreamingMarkdown = field(default_factory=StreamingMarkdown)
    placeholder: str = "…"  # reasoning or progress, shown until the first text arrives
    answer: Answer | None = None


@dataclass
class ComparisonState:
    """The state of one comparison, which is built from its events.

    Attributes:
        thread_id: The thread in which the comparison runs.
        prompt: The prompt that every model answers.
        entries: The entries, keyed by run ID.
        selected_entry: The entry that the user selected before all runs had finished.
        diff_base: The entry against which the other answers are shown as word diffs.
    """

    thread_id: str
    prompt: str
    entries: dict[str, ComparisonEntry] = field(default_factory=dict)
    selected_entry: ComparisonEntry | None = None
    diff_base: ComparisonEntry | None = None

    def apply_event(self, event: Event) -> ComparisonEntry | None:
        """Update the entry of the event's run, and return it. Return None if the run has no entry."""
        if isinstance(event, Asked):
            self.entries[event.run] = ComparisonEntry(event.run, format_trial_name(event.model, event.preset))
        if entry := self.entries.get(event.run):
            if isinstance(event, Token):
                entry.stream.append(event.text)
                entry.placeholder = (entry.placeholder + event.reasoning)[-400:]
            elif isinstance(event, Saved) and entry.stream:
                entry.stream.append("\n\n")
            elif isinstance(event, Progress):
                entry.placeholder = str(event)
            elif isinstance(event, Answered):
                entry.answer = event.answer
        return entry


class AnswerPane(VirtualList):
    """One entry's scrollable answer. Its `heading` bar is mounted separately by `ComparePane`."""

    BINDINGS = build_bindings("compare")
    has_cursor = False
    follows_end = True

    def __init__(self, comparison: ComparisonState, entry: ComparisonEntry) -> None:
        super().__init__()
        self._comparison, self.entry, self.block_count = comparison, entry, 1
        self.heading = Bar()

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        palette, entry, diff_base = self.palette, self.entry, self._comparison.diff_base
        if (answer := entry.answer) is None:
            placeholder_lines = [
                palette.to_strip([Span(truncate_to_line(entry.placeholder[-width:], width), "dim")])
            ]
            return entry.stream.render_lines(width, palette) if entry.stream else placeholder_lines
        if diff_base and diff_base.answer:
            word_diff = render_word_diff(diff_words(diff_base.answer.content, answer.content))
            return palette.wrap_text(palette.to_text(word_diff), width)
        notes: list[Line] = [
            [Span(f"would run {format_tool_call(call)[:400]}", "warning")] for call in answer.pending
        ]
        notes += [[Span(escape_controls(answer.error), "removed")]] if answer.error else []
        notes += [[Span("… truncated", "warning")]] if answer.cut_short else []
        note_lines = (strip for note in notes for strip in palette.wrap_text(palette.to_text(note), width))
        return [*renderer.render_markdown(answer.content, width, palette), *note_lines]

    def handle_block_click(self, was_selected: bool) -> None:
        """Do nothing: a click only moves the focus, and selecting an answer needs a key or the footer."""

    def draw_heading(self, head_id: str | None) -> None:
        """Update the heading, marking the answer if it is selected or its checkpoint is `head_id`."""
        answer = self.entry.answer
        is_selected = self._comparison.selected_entry is self.entry or (
            answer and answer.checkpoint == head_id
        )
        name = [
            Span("● " if is_selected else "○ ", "accent"),
            Span(self.entry.name, "key" if self.has_focus else "strong"),
        ]
        stats = render_answer_stats(answer)[:1] if answer else [Span("answering…", "dim")]
        self.heading.show_items([BarItem(name)], [BarItem(stats)])
        self.heading.set_class(self.has_focus, "-focused")


class ComparePane(Vertical):
    """The prompt and a grid of answer panes, shown instead of the transcript during a comparison."""

    DEFAULT_CSS = """
    ComparePane Grid { grid-gutter: 0 1; }
    ComparePane Grid Bar { height: 2; border-top: solid $panel; }
    ComparePane Grid Bar.-focused { border-top: heavy $primary; }
    """

    def __init__(self, comparison: ComparisonState) -> None:
        self.comparison = comparison
        self.answer_panes = [AnswerPane(comparison, entry) for entry in comparison.entries.values()]
        self._grid = Grid(*(Vertical(pane.heading, pane) for pane in self.answer_panes))
        self._grid_shape = 0, ""
        title = Bar([BarItem([Span("you  ", "key"), Span(truncate_to_line(comparison.prompt, 300))])])
        super().__init__(title, self._grid)

    def on_resize(self) -> None:
        self._update_grid()

    def _update_grid(self) -> None:
        """Fit the number of columns to the width, and give the focused answer's row the most height."""
        pane_count, max_columns = len(self.answer_panes), self.size.width // _MIN_COLUMN_WIDTH
        column_count = (
            pane_count if max_columns >= pane_count else 2 if max_columns > 1 and pane_count == 4 else 1
        )
        rows = [
            self.answer_panes[start : start + column_count] for start in range(0, pane_count, column_count)
        ]
        row_heights = " ".join(
            f"{len(rows) if any(pane is self.screen.focused for pane in row) else 1}fr" for row in rows
        )
        if (column_count, row_heights) != self._grid_shape:
            self._grid_shape = column_count, row_heights
            self._grid.styles.grid_size_columns, self._grid.styles.grid_rows = column_count, row_heights

    def draw_headings(self, head_id: str | None) -> None:
        """Update the layout and every answer's heading. `head_id` is the thread's head checkpoint."""
        if self.is_mounted:
            self._update_grid()
        for pane in self.answer_panes:
            pane.draw_heading(head_id)

    def redraw_entries(self, entries: Iterable[ComparisonEntry]) -> None:
        """Redraw the panes of `entries`, whose text or result has changed."""
        run_ids = {entry.run_id for entry in entries}
        for pane in self.answer_panes:
            if pane.entry.run_id in run_ids:
                pane.invalidate_view(0)
                if pane.entry.answer and pane.size.height < _MIN_FOLLOW_HEIGHT and not pane.has_focus:
                    pane.action_jump(0)  # in a short pane, the start is more informative than the end
