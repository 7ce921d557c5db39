"""Reporting what one step did to each channel: the old value, the writes, the reducer and the new value."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from chatagent.history.channel_values import to_json_with_message_ids
from chatagent.history.diff import Diff, DiffEntry
from chatagent.records import Step
from chatagent.storage.message_list import MessageList


@dataclass(frozen=True)
class ChannelReport:
    """The effect of one step on one channel.

    Attributes:
        name: The channel's name.
        reducer: The name of the channel's reducer, or "unknown".
        before: The value at the parent checkpoint, or None if it was not set.
        writes: The values that the step wrote to the channel.
        after: The value after the reducer applied `writes`.
        transcript: The `messages` channel after the step.
    """

    name: str
    reducer: str
    before: Any
    writes: list[Any]
    after: Any
    transcript: MessageList

    @cached_property
    def diff(self) -> Diff | None:
        """The diff of `before` and `after`, or None if the channel does not hold a list of messages."""
        if not isinstance(self.before, MessageList) and not isinstance(self.after, MessageList):
            return None
        before, after = (
            value if isinstance(value, MessageList) else self.transcript[:0]
            for value in (self.before, self.after)
        )
        return Diff(before, after)

    @property
    def is_touched(self) -> bool:
        """Whether the step wrote to the channel or changed its value."""
        return bool(self.writes) or self.before != self.after

    def classify_effect(self, entry: DiffEntry) -> str:
        """Return "appended", "inserted", "replaced", "removed" or "trimmed" for an `entry` of `diff`.

        A message is "trimmed" if it left this channel but is still in the transcript.
        """
        if entry.kind == "removed":
            is_in_transcript = self.name != "messages" and self.transcript.find_position(entry.id) is not None
            return "trimmed" if is_in_transcript else "removed"
        if entry.kind == "changed":
            return "replaced"
        return "inserted" if (entry.after_position or 0) < self._append_position else "appended"

    @cached_property
    def _append_position(self) -> int:
        """The position in `after` that follows the last message that the step did not add."""
        diff = self.diff
        added_positions = (
            {entry.after_position for entry in diff.entries if entry.kind == "added"} if diff else set()
        )
        return next(
            (
                position + 1
                for position in reversed(range(len(diff.after) if diff else 0))
                if position not in added_positions
            ),
            0,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the report as JSON data, with each message replaced by its ID."""
        values = {"before": self.before, "writes": self.writes, "after": self.after}
        report = {"channel": self.name, "reducer": self.reducer, **to_json_with_message_ids(values)}
        if diff := self.diff:
            report["effects"] = [
                {"id": entry.id, "effect": self.classify_effect(entry)} for entry in diff.entries
            ]
        return report


@dataclass(frozen=True)
class Inspection:
    """The report on the step that produced one checkpoint, with a `ChannelReport` for each channel."""

    step: Step
    channels: list[ChannelReport]

    @property
    def writer(self) -> str:
        """A label for what wrote the checkpoint: a node, `update_state`, or LangGraph's `source` value."""
        step = self.step
        if step.source == "loop":
            return f"node {step.node}"
        return f"update_state as {step.node}" if step.node else step.source

    def to_json(self) -> dict[str, Any]:
        """Return the inspection as JSON data."""
        channels = [channel.to_json() for channel in self.channels]
        return {
            "checkpoint": self.step.id,
            "action": self.step.action,
            "writer": self.writer,
            "channels": channels,
        }


def inspect_step(
    step: Step,
    before: Mapping[str, Any],
    writes: list[tuple[str, Any]],
    after: Mapping[str, Any],
    reducers: Mapping[str, str],
) -> Inspection:
    """Build the report for `step` from the channel values `before` and `after` it, and its `writes`.

    `reducers` maps each channel to its reducer's name, and determines the order of the channels.
    """
    channels = []
    for name in dict.fromkeys([*reducers, *before, *after]):
        if name in before or name in after:
            channel_writes = [value for channel, value in writes if channel == name]
            reducer = reducers.get(name, "unknown")
            channels.append(
                ChannelReport(
                    name, reducer, before.get(name), channel_writes, after.get(name), after["messages"]
                )
            )
    return Inspection(step, channels)
