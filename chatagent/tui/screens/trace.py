"""The dialog that shows a turn's trace: a tree of task attempts above the selected attempt's details."""

from collections.abc import Sequence

from textual.binding import Binding
from textual.widgets import Rule

from chatagent.history.trace import TaskAttempt, walk_attempts
from chatagent.presentation.debugger import render_attempt_details, render_attempt_heading
from chatagent.tui.screens.dialogs import ChoiceList, Dialog
from chatagent.tui.widgets.panes import WrappedLines
from chatagent.tui.widgets.virtual_list import VirtualList


class TraceTree(ChoiceList):
    """The list of task attempts, indented by subgraph depth."""

    always_shows_cursor = True


class TraceDialog(Dialog[str]):
    """A trace viewer that returns the reference of a checkpoint to replay from.

    The cursor starts on the last failed attempt, if there is one.
    """

    DEFAULT_CSS = """
    TraceDialog TraceTree { max-height: 45%; }
    TraceDialog Rule.-horizontal { margin: 0; color: $panel; }
    """
    BINDINGS = [
        Binding("r", "replay"),
        Binding("q", "close"),
        Binding("pagedown", "page(1)", priority=True),
        Binding("pageup", "page(-1)", priority=True),
    ]
    key_hints = [
        ("↑ ↓", "task", ""),
        ("PgDn", "scroll", "page(1)"),
        ("r", "replay from this step", "replay"),
    ]

    def __init__(self, attempts: Sequence[TaskAttempt]) -> None:
        self._rows = list(walk_attempts(attempts))
        self._tree = TraceTree(
            [render_attempt_heading(attempt, len(node_path) - 1)] for node_path, attempt in self._rows
        )
        self._tree.styles.height = len(self._rows)
        failed_indexes = [index for index, (_, attempt) in enumerate(self._rows) if attempt.error]
        self._tree.move_cursor(failed_indexes[-1] if failed_indexes else 0)
        self._details = WrappedLines(render_attempt_details(self._selected_attempt))
        super().__init__("Trace", self._tree, Rule(), self._details, large=True)

    @property
    def _selected_attempt(self) -> TaskAttempt:
        return self._rows[self._tree.cursor][1]

    def on_virtual_list_cursor_moved(self, event: VirtualList.CursorMoved) -> None:
        """Show the details of the newly selected attempt."""
        event.stop()
        if self.focused is self._tree:
            self._details.show_lines(render_attempt_details(self._selected_attempt))

    def action_page(self, direction: int) -> None:
        """Scroll the details one page down (`direction` 1) or up (-1)."""
        self._details.action_page(direction)

    def action_replay(self) -> None:
        """Close with the selected attempt's checkpoint.

        An attempt in a subgraph without checkpoints uses the checkpoint of the nearest enclosing task.
        """
        selected_path = self._rows[self._tree.cursor][0]
        preceding_rows = reversed(self._rows[: self._tree.cursor + 1])
        self.close_with_result(
            next(
                (
                    attempt.checkpoint
                    for path, attempt in preceding_rows
                    if attempt.checkpoint and selected_path[: len(path)] == path
                ),
                None,
            )
        )
