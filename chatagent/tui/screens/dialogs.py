"""The base class of all dialogs, and the generic confirmation, input, choice and pager dialogs."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.strip import Strip
from textual.suggester import Suggester
from textual.widget import Widget
from textual.widgets import Input, Static

from chatagent.api.drafts import UnsavedEdit
from chatagent.errors import StorageError
from chatagent.presentation.spans import Line
from chatagent.text import escape_controls
from chatagent.tui.widgets.editor import Editor
from chatagent.tui.widgets.panes import Bar, create_key_item
from chatagent.tui.widgets.virtual_list import VirtualList


class Dialog[T](ModalScreen[T | None]):
    """A modal screen with a title, the `body` widgets and a bar of key hints. Esc closes it with None.

    With `large`, the dialog fills the screen.

    Attributes:
        key_hints: A (key, label, action) tuple for each hint. Clicking the hint runs the action.
    """

    DEFAULT_CSS = """
    Dialog { align: center middle; background: $background 70%; }
    Dialog > Vertical {
        width: 90%; min-width: 16; max-width: 100; height: auto; max-height: 90%;
        border: round $primary; background: $background; border-title-style: bold;
    }
    Dialog.-large { background: $background; }
    Dialog.-large > Vertical { width: 100%; max-width: 200; height: 100%; max-height: 100%; }
    Dialog Static { padding: 0 1; }
    Dialog VerticalScroll { height: auto; max-height: 45vh; scrollbar-size-vertical: 1; }
    Dialog Input, Dialog Input:focus {
        border: round $panel; background: $background; background-tint: $background 0%; padding: 0 1;
    }
    """
    BINDINGS = [Binding("escape", "close", priority=True)]
    key_hints: Sequence[tuple[str, str, str]] = ()

    def __init__(self, title: str, *body: Widget, large: bool = False) -> None:
        super().__init__(classes="-large" if large else "")
        self._title, self._body = title, body

    def compose(self) -> ComposeResult:
        hints = [*self.key_hints, ("Esc", "close", "close")]
        frame = Vertical(
            *self._body,
            Bar([create_key_item(key, label, f"screen.{action}") for key, label, action in hints]),
        )
        frame.border_title = Content(escape_controls(self._title))
        yield frame

    def close_with_result(self, result: T | None) -> None:
        """Dismiss the dialog with `result`, unless it is already dismissed."""
        if self.is_current:  # Queued key events can arrive after the dialog is dismissed.
            self.app.delay_update(0.015)  # Without the delay, the underlying screen is painted three times.
            self.dismiss(result)

    def action_close(self) -> None:
        """Close the dialog with None."""
        self.close_with_result(None)


class YesNoDialog(Dialog[bool]):
    """A dialog that returns True for `y`, and None for `n` or Esc."""

    BINDINGS = [Binding("y", "confirm"), Binding("n", "close")]
    key_hints = [("y", "yes", "confirm"), ("n", "no", "close")]

    def action_confirm(self) -> None:
        """Close the dialog with True."""
        self.close_with_result(True)


class ConfirmDialog(YesNoDialog):
    """A yes/no dialog for a text `question`. The last line stays visible; the preceding lines scroll."""

    def __init__(self, title: str, question: str) -> None:

        details, _, last_line = escape_controls(question).rpartition("\n")
        detail_widgets = [VerticalScroll(Static(Text(details)))] if details else []
        super().__init__(title, *detail_widgets, Static(Text(f"\n{last_line}\n")))


class InputDialog(Dialog[str]):
    """A dialog that returns one line of text. With `complete_paths`, Tab completes file paths."""

    BINDINGS = [Binding("tab", "complete", priority=True)]
    key_hints = [("Enter", "submit", "submit")]

    def __init__(self, title: str, value: str = "", hint: str = "", *, complete_paths: bool = False) -> None:
        self._input = Input(escape_controls(value), suggester=PathSuggester() if complete_paths else None)
        self._input.cursor_blink = False
        super().__init__(title, self._input, *([Static(Text(hint, "dim"))] if hint else []))
        if complete_paths:
            self.key_hints = [*self.key_hints, ("Tab", "complete", "complete")]

    def on_input_submitted(self) -> None:
        """Submit the text when Enter is pressed."""
        self.action_submit()

    def action_submit(self) -> None:
        """Close the dialog with the input's text."""
        self.close_with_result(self._input.value)

    async def action_complete(self) -> None:
        """Replace the input's text with the suggested path, if there is one."""
        if self._input.suggester and (path := await self._input.suggester.get_suggestion(self._input.value)):
            self._input.value = path
            self._input.cursor_position = len(path)


class TextAreaDialog(Dialog[str]):
    """A dialog that returns multi-line text.

    With `revision`, the text is stored when the dialog closes or the app exits, so that a cancelled edit can
    be resumed.
    """

    BINDINGS = [Binding("ctrl+o", "revert", priority=True)]
    key_hints = [("Enter", "submit", "submit"), ("^J", "new line", "")]

    def __init__(
        self, title: str, text: str, *extra_widgets: Widget, revision: UnsavedEdit | None = None
    ) -> None:
        self.editor = Editor()
        self._initial_text, self._revision, self._is_finished = text, revision, False
        if revision and text != revision.original_text:
            title, self.key_hints = (
                f"{title} (unsaved edit)",
                [*self.key_hints, ("^O", "revert", "revert")],
            )
        super().__init__(title, self.editor, *extra_widgets)

    def on_mount(self) -> None:
        """Load the initial text into the editor."""
        self.editor.set_text(self._initial_text)

    def on_unmount(self) -> None:
        """Store the unsaved edit if the app exits while the dialog is open."""
        if not self._is_finished:
            self._save_revision()

    def close_with_result(self, result: str | None) -> None:
        """Store the unsaved edit, then dismiss the dialog with `result`."""
        self._is_finished = True
        self._save_revision()
        super().close_with_result(result)

    def action_revert(self) -> None:
        """Replace the editor's text with the original text of the unsaved edit."""
        if self._revision:  # `replace` is recorded in the undo history, so Ctrl+Z undoes the revert.
            self.editor.replace(self._revision.original_text, (0, 0), self.editor.document.end)

    def _save_revision(self) -> None:
        if self._revision:
            # The command that opened the dialog restores the text to the prompt input.
            with suppress(StorageError):
                self._revision.save_text(self.editor.text)

    def on_editor_submitted(self, event: Editor.Submitted) -> None:
        """Submit the dialog, and stop the event so that the app does not send the text as a prompt."""
        event.stop()
        self.action_submit()

    def on_editor_focus_above_requested(self, event: Editor.FocusAboveRequested) -> None:
        """Stop the event, so that the app does not focus the transcript behind the dialog."""
        event.stop()

    def action_submit(self) -> None:
        """Close the dialog with the editor's text."""
        self.close_with_result(self.editor.text)


class ChoiceList(VirtualList):
    """A list of options, each of one or more lines."""

    def __init__(self, options: Iterable[list[Line]] = ()) -> None:
        super().__init__()
        self.show_options(options)

    def show_options(self, options: Iterable[list[Line]]) -> None:
        """Replace the options, and move the cursor to the first."""
        self._options, self.cursor, self._top_line = list(options), 0, (0, 0)
        self.reset_blocks(len(self._options))

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        return [self.palette.to_strip(line) for line in self._options[index]]

    def handle_block_click(self, was_selected: bool) -> None:
        """Activate an option on the first click, even if it was not under the cursor."""
        super().handle_block_click(was_selected=True)


class MatchList(ChoiceList, can_focus=False):
    """A list of matches below an input. It never takes the focus from the input."""

    always_shows_cursor = True


class ChoiceDialog(Dialog[int]):
    """A dialog that returns the index of the selected option."""

    BINDINGS = [Binding("enter", "submit")]
    key_hints = [("Enter", "select", "submit")]

    def __init__(self, title: str, options: list[list[Line]]) -> None:
        self.choice_list = ChoiceList(options)
        self.choice_list.styles.height = min(sum(map(len, options)), 16)
        super().__init__(title, self.choice_list)

    def on_virtual_list_selected(self, event: VirtualList.Selected) -> None:
        """Submit the clicked option."""
        event.stop()
        self.action_submit()

    def action_submit(self) -> None:
        """Close the dialog with the index of the option under the cursor."""
        self.close_with_result(self.choice_list.cursor)


class PagerDialog(Dialog[None]):
    """A full-screen dialog that displays read-only, scrollable `content`."""

    BINDINGS = [Binding("q", "close")]

    def __init__(self, title: str, content: VirtualList) -> None:
        super().__init__(title, content, large=True)


class PathSuggester(Suggester):
    """Completes file paths in an `Input`."""

    def __init__(self) -> None:
        super().__init__(use_cache=False, case_sensitive=True)

    async def get_suggestion(self, value: str) -> str | None:
        """Return `value` completed with the first matching directory entry, or None if none matches."""
        directory, name_prefix = os.path.split(value)
        try:
            entries = sorted(Path(directory).expanduser().iterdir())
        except OSError, RuntimeError, ValueError:
            return None
        for entry in entries:
            is_listed = entry.name == escape_controls(entry.name) and (
                name_prefix or not entry.name.startswith(".")
            )
            if is_listed and entry.name.startswith(name_prefix):
                return value + entry.name[len(name_prefix) :] + os.sep * entry.is_dir()
        return None
