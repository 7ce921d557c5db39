"""Distinguishes single-key commands from text that is typed while a pane has the focus."""

from collections.abc import Awaitable, Callable

from textual import events
from textual.app import App
from textual.timer import Timer

from chatagent.tui.keymap import COMMANDS_BY_NAME

KEY_DELAY_SECONDS = 0.3  # Longer than the interval between two keystrokes of a word.
# The delay for the key that approves a tool call, and for the first key after an edit, which often starts a
# message.
LONG_KEY_DELAY_SECONDS = 1.0
_APPROVAL_KEY = COMMANDS_BY_NAME["approve"].keys_by_scope["message"]
_EDITING_KEYS = ("enter", "backspace", "ctrl+j", "ctrl+w", "ctrl+u", "alt+backspace")


class TypingGuard:
    """Delays each printable key. If a different key follows within the delay, both go to the prompt input.

    `deliver_event` passes an event to the focused widget, and `focus_input` focuses the prompt input.

    Attributes:
        pending_keys: The delayed key presses: one key, or repetitions of the same key.
        next_delay_seconds: The delay for the next key. Every event resets it to `KEY_DELAY_SECONDS`.
    """

    def __init__(
        self,
        app: App[None],
        deliver_event: Callable[[events.Event], Awaitable[None]],
        focus_input: Callable[[], None],
    ) -> None:
        self._app, self._deliver_event, self._focus_input = app, deliver_event, focus_input
        self.pending_keys: list[events.Key] = []
        self.next_delay_seconds = KEY_DELAY_SECONDS
        self._timer: Timer | None = None

    async def handle_event(self, event: events.Key | events.Paste | events.MouseDown) -> None:
        """Delay `event` if it may be a command; otherwise deliver the pending keys and then `event`."""
        hold_seconds, self.next_delay_seconds = self.next_delay_seconds, KEY_DELAY_SECONDS
        if self._timer:
            self._timer.stop()
        if self._is_text_input(event):
            self._focus_input()
        elif isinstance(event, events.Key) and event.is_printable:
            self.pending_keys.append(event)
            hold_seconds = LONG_KEY_DELAY_SECONDS if event.key == _APPROVAL_KEY else hold_seconds
            self._timer = self._app.set_timer(hold_seconds, self._release_keys)
            return
        await self._release_keys()
        await self._deliver_event(event)

    def _is_text_input(self, event: events.Event) -> bool:
        """Return whether `event` indicates that the user is entering text, not a command."""
        if not isinstance(event, events.Key):
            return isinstance(event, events.Paste)
        if self.pending_keys:
            # The approval key approves only when no other key follows.
            if self.pending_keys[0].key == _APPROVAL_KEY:
                return True
            is_typing_key = event.is_printable or event.key in _EDITING_KEYS
            return is_typing_key and event.key != self.pending_keys[0].key
        return event.is_printable and event.key not in self._app.screen.active_bindings

    async def _release_keys(self) -> None:
        while self.pending_keys:
            await self._deliver_event(self.pending_keys.pop(0))
