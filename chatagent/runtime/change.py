"""The `Change` record that each `Thread` action returns."""

from dataclasses import dataclass

from chatagent.history.diff import Diff
from chatagent.history.snapshot import Snapshot
from chatagent.records import Message

_MAX_STALE_SCAN_MESSAGES = 20


@dataclass(frozen=True)
class Change:
    """The result of an action. Snapshots read messages on demand, so use it before the `Chat` closes.

    Attributes:
        before: The state at which the action started.
        after: The state that the action produced.
        messages: The messages that the action added or changed.
        positions: The 0-based position of each of `messages` in `after.messages`.
    """

    before: Snapshot
    after: Snapshot
    messages: list[Message]
    positions: list[int]

    @property
    def reply(self) -> str:
        """The text of the last assistant message in `messages`, or "" if there is none."""
        return next((m.content for m in reversed(self.messages) if m.role == "assistant"), "")

    @property
    def diff(self) -> Diff:
        """The differences between the transcripts of `before` and `after`."""
        return Diff(self.before.messages, self.after.messages)

    @property
    def first_stale_position(self) -> int | None:
        """The position of the first stale reply within 20 messages of the first change, or None."""
        first_changed_positions = (
            self.before.messages.list_differing_positions(self.after.messages)[:1] + self.positions[:1]
        )
        start = min(first_changed_positions, default=len(self.after.messages))
        scanned_positions = range(start, min(start + _MAX_STALE_SCAN_MESSAGES, len(self.after.messages)))
        return next((position for position in scanned_positions if self.after.stale(position)), None)
