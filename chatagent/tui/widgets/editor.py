"""A multi-line text input with submit and readline-style kill and yank keys."""

from dataclasses import dataclass

from rich.text import Text
from textual import events
from textual.message import Message
from textual.widgets import TextArea

from chatagent.text import escape_controls

# The keys whose deleted text Ctrl+Y inserts again, as in readline, with `TextArea`'s action for each.
_KILL_ACTIONS = {
    **dict.fromkeys(("ctrl+w", "ctrl+backspace", "alt+backspace"), "delete_word_left"),
    "ctrl+u": "delete_to_start_of_line",
    "ctrl+k": "delete_to_end_of_line_or_delete_line",
    "alt+delete": "delete_word_right",
}


class Editor(TextArea):
    """A text area in which Enter submits, and Ctrl+J, Alt+Enter or Shift+Enter inserts a newline.

    Ctrl+Y yanks the last killed text or, directly after Ctrl+Z or with nothing to yank, redoes.
    """

    @dataclass
    class Submitted(Message):
        """Posted with the editor's text when the user presses Enter."""

        text: str

    class FocusAboveRequested(Message):
        """Posted when the user presses Up in an empty editor."""

    def __init__(self, placeholder: str = "", *, clear_on_submit: bool = False) -> None:
        super().__init__(placeholder=placeholder, highlight_cursor_line=False)
        self._clear_on_submit = clear_on_submit
        self.cursor_blink = False  # blinking would make an idle app redraw continuously
        self._killed_text = ""  # cleared by a yank or a submit
        self._previous_key = ""

    @property
    def is_editing(self) -> bool:
        """Whether the editor has text, or deleted text that Ctrl+Y or Ctrl+Z is expected to restore."""
        return bool(self.text or self._killed_text) or self._previous_key in ("ctrl+z", "ctrl+x")

    def set_text(self, text: str) -> None:
        """Replace the text, and move the cursor to its end."""
        self.text = text
        self.move_cursor(self.document.end)

    def get_line(self, line_index: int) -> Text:
        """Return line `line_index` for display, with control characters shown as symbols."""
        line = super().get_line(line_index)
        line.plain = escape_controls(line.plain)  # preserves the length, so cursor columns stay valid
        return line

    async def on_key(self, event: events.Key) -> None:
        """Handle the kill, yank, submit, newline and Up keys, and leave the others to `TextArea`."""
        previous_key, self._previous_key = self._previous_key, event.key
        if event.key in _KILL_ACTIONS:
            await self._kill_text(event.key, append=previous_key in _KILL_ACTIONS)
        elif event.key == "ctrl+y" and self._killed_text and previous_key != "ctrl+z":
            self.replace(self._killed_text, *self.selection, maintain_selection_offset=False)
            self._killed_text = ""
        elif event.key == "enter":
            self._killed_text = ""
            self.post_message(self.Submitted(self.text))
            if self._clear_on_submit:  # clear synchronously, or the next keys would extend the old text
                self.clear()
        elif event.key in ("ctrl+j", "shift+enter", "alt+enter"):
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        elif event.key == "up" and not self.text:
            self.post_message(self.FocusAboveRequested())
        else:
            return
        event.stop()
        event.prevent_default()

    async def _kill_text(self, key: str, *, append: bool) -> None:
        """Run the deletion for `key`, and save the text for Ctrl+Y. `append` extends the previous kill."""
        old_text, old_cursor = self.text, self.cursor_location
        await self.run_action(_KILL_ACTIONS[key])
        start = len(self.get_text_range((0, 0), self.cursor_location))
        if deleted_text := old_text[start : start + len(old_text) - len(self.text)]:
            previous_kill = self._killed_text if append else ""
            self._killed_text = (
                deleted_text + previous_kill
                if self.cursor_location < old_cursor
                else previous_kill + deleted_text
            )
