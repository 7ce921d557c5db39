"""A dialog with several labelled, single-line inputs."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from rich.text import Text
from textual.binding import Binding
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Input, Static

from chatagent.errors import ChatError
from chatagent.presentation.errors import format_error
from chatagent.text import escape_controls
from chatagent.tui.screens.dialogs import Dialog

_MAX_ROWS_WITHOUT_SCROLL = 7


class FormField(NamedTuple):
    """The label, initial value and placeholder of a form's input. `is_secret` masks the value."""

    label: str
    value: str = ""
    placeholder: str = ""
    is_secret: bool = False


class FormDialog[T](Dialog[T]):
    """A form that returns the result of `parse_values`, which receives the stripped texts by field name.

    If `parse_values` raises `ChatError`, the dialog displays the error and stays open.
    """

    DEFAULT_CSS = """
    FormDialog Horizontal { height: 1; margin: 1 1 0 0; }
    FormDialog Horizontal Input, FormDialog Horizontal Input:focus {
        width: 1fr; height: 1; border: none; padding: 0 1; background: $surface;
    }
    FormDialog #error { color: $error; min-height: 1; }
    """
    BINDINGS = [Binding("up", "app.focus_previous"), Binding("down", "app.focus_next")]
    key_hints = [("↑ ↓", "move", "focus_next"), ("Enter", "save", "submit")]

    def __init__(
        self, title: str, fields: Mapping[str, FormField], parse_values: Callable[[dict[str, str]], T]
    ) -> None:
        self._parse_values, self._error_label = parse_values, Static(id="error")
        self._inputs = {
            name: Input(escape_controls(field.value), field.placeholder, password=field.is_secret)
            for name, field in fields.items()
        }
        for field_input in self._inputs.values():
            field_input.cursor_blink = False
        labels = [Static(Text(escape_controls(field.label))) for field in fields.values()]
        for label in labels:
            label.styles.width = min(32, max(15, *(len(field.label) + 2 for field in fields.values())))
        rows = list(map(Horizontal, labels, self._inputs.values(), strict=False))
        body = [VerticalScroll(*rows, can_focus=False)] if len(rows) > _MAX_ROWS_WITHOUT_SCROLL else rows
        super().__init__(title, *body, self._error_label)

    def action_focus_next(self) -> None:
        """Focus the next input."""
        self.focus_next()

    def on_input_submitted(self) -> None:
        """Submit the form when Enter is pressed in any input."""
        self.action_submit()

    def action_submit(self) -> None:
        """Close with the parsed values, or display the validation error."""
        try:
            self.close_with_result(
                self._parse_values(
                    {name: field_input.value.strip() for name, field_input in self._inputs.items()}
                )
            )
        except ChatError as error:
            self._error_label.update(Text(escape_controls(format_error(error))))
