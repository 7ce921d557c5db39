"""The dialog for editing a message, with a preview of the resulting upsert."""

from typing import cast

from rich.text import Text
from textual.binding import Binding
from textual.widgets import Static

from chatagent.api.drafts import UnsavedEdit
from chatagent.context.turns import find_tool_call_group, find_turn_range
from chatagent.errors import ChatError
from chatagent.history.diff import diff_words
from chatagent.history.snapshot import Snapshot
from chatagent.presentation.diffs import render_compact_word_diff
from chatagent.presentation.errors import format_error
from chatagent.presentation.spans import Span
from chatagent.records import shorten_message_id
from chatagent.text import escape_controls
from chatagent.tui.external_editor import edit_in_external_editor
from chatagent.tui.screens.dialogs import TextAreaDialog
from chatagent.tui.widgets.virtual_list import ThemedApp

_MAX_PREVIEW_CHARACTERS = 20_000
_MODE_KEYS = {"regenerate": "^R", "rebase": "^L"}


class EditMessageDialog(TextAreaDialog):
    """Edits the message at `position` in `snapshot`, starting from `text`, and returns the new text.

    Attributes:
        mode: How the user submitted the text. "edit" saves it in place, "regenerate" also replays one turn,
            and "rebase" also replays the later prompts.
    """

    BINDINGS = [
        Binding("ctrl+r", "submit_with_mode('regenerate')", priority=True),
        Binding("ctrl+l", "submit_with_mode('rebase')", priority=True),
        Binding("ctrl+g", "open_editor", priority=True),
    ]

    def __init__(self, snapshot: Snapshot, position: int, text: str, revision: UnsavedEdit) -> None:
        message, message_count = snapshot.messages[position], len(snapshot.messages)
        self.mode, self._mode_labels = "edit", _get_mode_labels(snapshot, position)
        self.key_hints = [
            ("Enter", "save", "submit"),
            *(
                (_MODE_KEYS[mode], label, f"submit_with_mode('{mode}')")
                for mode, label in self._mode_labels.items()
            ),
            ("^G", "$EDITOR", "open_editor"),
        ]
        self._original_text = message.content
        short_id = escape_controls(shorten_message_id(message.id))
        self._upsert_note = (
            f"add_messages upserts {short_id}: same ID, still message {position + 1} of {message_count}"
        )
        self._preview = Static()
        self._preview.styles.max_height = 6
        super().__init__(f"Edit {message.role} message", text, self._preview, revision=revision)

    def on_text_area_changed(self) -> None:
        """Update the preview with a word diff against the original, unless the texts are too long."""
        palette, text = cast(ThemedApp, self.app).palette, self.editor.text
        line = [Span(self._upsert_note, "dim")]
        if text != self._original_text and len(text) + len(self._original_text) < _MAX_PREVIEW_CHARACTERS:
            line += [Span("\n"), *render_compact_word_diff(diff_words(self._original_text, text))]
        self._preview.update(palette.to_text(line))

    def action_submit_with_mode(self, mode: str) -> None:
        """Submit the text with `mode`, if that mode applies to this message."""
        if mode in self._mode_labels:
            self.mode = mode
            self.action_submit()

    def action_open_editor(self) -> None:
        """Edit the text in the external editor. An error is displayed in place of the preview."""
        try:
            edit_in_external_editor(self.app, self.editor)
        except ChatError as error:
            self._preview.update(Text(escape_controls(format_error(error))))


def _get_mode_labels(snapshot: Snapshot, position: int) -> dict[str, str]:
    """Return the label of each mode that calls a model and applies to the message at `position`."""
    messages = snapshot.messages
    expects_reply = messages[find_tool_call_group(messages, position)[-1]].type in ("human", "tool")
    has_later_prompt = find_turn_range(messages, position).stop < len(messages)
    labels = {}
    if expects_reply or has_later_prompt:
        labels["regenerate"] = "replay" if expects_reply else "replay next"
    if has_later_prompt or snapshot.queued:
        labels["rebase"] = "rebase"
    return labels
