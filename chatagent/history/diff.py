"""Comparing two transcripts by message ID, and two texts by word."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple
lazy from difflib import SequenceMatcher

from chatagent.history.channel_values import to_json_data, to_json_text
from chatagent.records import Message, load_attachments
from chatagent.storage.message_list import MessageList
from chatagent.text import count_common_prefix

_WORD_PATTERN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+|\s+|.", re.DOTALL)
_MAX_COMPARED_PAIRS = 250_000  # matching is quadratic


class DiffEntry(NamedTuple):
    """One message that differs between two transcripts.

    Attributes:
        kind: "added", "removed" or "changed".
        id: The message's ID.
        before_position: The position in `Diff.before`, or None if the message was added.
        after_position: The position in `Diff.after`, or None if the message was removed.
    """

    kind: Literal["added", "removed", "changed"]
    id: str
    before_position: int | None
    after_position: int | None


class DiffSegment(NamedTuple):
    """A run of text that is in both compared texts, only in the old text, or only in the new text."""

    kind: Literal["same", "removed", "added"]
    text: str


class ChannelChange(NamedTuple):
    """A channel's old and new values, as JSON data. A value is None if the channel was not set."""

    name: str
    before: Any
    after: Any

    @property
    def segments(self) -> list[DiffSegment]:
        """The word diff of the two values' JSON texts."""
        return diff_words(
            *("" if value is None else to_json_text(value) for value in (self.before, self.after))
        )


class Diff:
    """The differences between two transcripts, computed on demand.

    Messages are read lazily, so use a diff before its `Chat` closes.

    Args:
        before: The old transcript.
        after: The new transcript.
        states: For a user graph, the old and new values of the other channels. Replies are then also matched
            by their location in the conversation, because their IDs can differ in every run.
    """

    def __init__(
        self,
        before: MessageList,
        after: MessageList,
        states: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None,
    ) -> None:
        self.before, self.after, self._states = before, after, states

    @cached_property
    def channels(self) -> list[ChannelChange]:
        """The changed channels other than `messages`. The list is empty for the built-in graph."""
        old, new = self._states or ({}, {})
        changes = (
            ChannelChange(name, to_json_data(old.get(name)), to_json_data(new.get(name)))
            for name in {**old, **new}
        )
        return [change for change in changes if to_json_text(change.before) != to_json_text(change.after)]

    @cached_property
    def entries(self) -> list[DiffEntry]:
        """The added, removed and changed messages, in transcript order. Shared messages are not loaded."""
        unmatched_positions = {
            self.before.ids[position] or position: position
            for position in self.before.list_differing_positions(self.after)
        }
        entries = []
        differing_positions = self.after.list_differing_positions(self.before)
        old_ids_by_position = (
            self._match_replies_by_anchor(list(unmatched_positions.values()), differing_positions)
            if self._states
            else {}
        )
        for position in differing_positions:
            message_id = self.after.ids[position]
            # A message without an ID is matched by position, even if an edit has since assigned an ID.
            keys = old_ids_by_position.get(position), message_id, position
            old_position = next(
                (unmatched_positions.pop(key) for key in keys if key in unmatched_positions), None
            )
            if old_position is None:
                entries.append(DiffEntry("added", message_id, None, position))
            elif not self.before[old_position].has_same_content(self.after[position]):
                entries.append(DiffEntry("changed", message_id, old_position, position))
        entries += [
            DiffEntry("removed", self.before.ids[position], position, None)
            for position in unmatched_positions.values()
        ]
        return sorted(
            entries,
            key=lambda entry: (
                entry.after_position if entry.before_position is None else entry.before_position,
                entry.kind == "added",
            ),
        )

    def _match_replies_by_anchor(
        self, removed_positions: list[int], added_positions: list[int]
    ) -> dict[int, str]:
        """Map the position of each added reply to the ID of the removed reply that has the same anchor."""
        shared_ids = (
            set(self.before.ids) & set(self.after.ids) if removed_positions and added_positions else set()
        )
        old_ids_by_anchor = {
            anchor: self.before.ids[position]
            for position, anchor in _iter_reply_anchors(self.before, removed_positions, shared_ids)
        }
        return {
            position: old_ids_by_anchor[anchor]
            for position, anchor in _iter_reply_anchors(self.after, added_positions, shared_ids)
            if anchor in old_ids_by_anchor
        }

    def get_messages(self, entry: DiffEntry) -> tuple[Message | None, Message | None]:
        """Return the old and new messages of `entry`, with None for a side that lacks the message."""
        before = None if entry.before_position is None else self.before[entry.before_position]
        return before, None if entry.after_position is None else self.after[entry.after_position]

    def diff_entry_words(self, entry: DiffEntry) -> list[DiffSegment]:
        """Return the word diff of the two messages of `entry`, including tool calls and attachments."""
        before, after = (
            to_comparable_text(message) if message else "" for message in self.get_messages(entry)
        )
        return diff_words(before, after)

    def to_json(self) -> dict[str, Any]:
        """Return JSON data with the added and removed IDs, the changed texts, and any changed channels."""
        channels = [{"channel": name, "before": old, "after": new} for name, old, new in self.channels]
        changed = [(entry.id, *self.get_messages(entry)) for entry in self.entries if entry.kind == "changed"]
        return {
            "added": [entry.id for entry in self.entries if entry.kind == "added"],
            "removed": [entry.id for entry in self.entries if entry.kind == "removed"],
            "changed": [
                {"id": message_id, "before": old.content, "after": new.content}
                for message_id, old, new in changed
                if old and new
            ],
            **({"channels": channels} if channels else {}),
        }


def _iter_reply_anchors(
    messages: MessageList, positions: list[int], shared_ids: set[str]
) -> Iterator[tuple[int, object]]:
    """Yield `(position, anchor)` for each reply or tool result at `positions` that is not in `shared_ids`.

    An anchor locates a message without its ID. It consists of the ID of the last shared message before it,
    its type, and its ordinal among the messages of that type since the shared message.
    """
    anchor_id, counts = "", Counter[tuple[str, str]]()
    for position in positions:
        if position and messages.ids[position - 1] in shared_ids:
            anchor_id = messages.ids[position - 1]
        if messages.ids[position] not in shared_ids and (message_type := messages[position].type) in (
            "ai",
            "tool",
        ):
            counts[anchor_id, message_type] += 1
            yield position, (anchor_id, message_type, counts[anchor_id, message_type])


def to_comparable_text(message: Message) -> str:
    """Return the text of `message`, plus a line for each tool call and a checksum line for attachments."""
    call_lines = [
        f"{call.name}({json.dumps(call.args, ensure_ascii=False, default=str)})"
        for call in message.tool_calls
    ]
    attachment_lines = [
        f"[{block.get('type')} {zlib.crc32(repr(block).encode()):08x}]"
        for block in load_attachments(message.media)
    ]
    if attached_text := message.full_text[len(message.content) :]:
        attachment_lines.append(f"[attached text {zlib.crc32(attached_text.encode()):08x}]")
    return "\n".join(filter(None, [message.content, *call_lines, *attachment_lines]))


def diff_words(before: str, after: str) -> list[DiffSegment]:
    """Return the non-empty segments of the word diff of `before` and `after`. A CJK character is a word."""
    return [
        segment
        for segment in _iter_segments(
            _WORD_PATTERN.findall(before), _WORD_PATTERN.findall(after), by_line=True
        )
        if segment.text
    ]


def _iter_segments(old: list[str], new: list[str], by_line: bool) -> Iterator[DiffSegment]:
    """Yield the diff segments of the word lists `old` and `new`.

    If the lists are too long to match by word, `by_line` matches lines first, and then the words of the
    differing lines. A range that is still too long is reported as entirely replaced.
    """
    prefix_length = count_common_prefix(old, new)
    suffix_length = count_common_prefix(old[prefix_length:][::-1], new[prefix_length:][::-1])
    yield DiffSegment("same", "".join(old[:prefix_length]))
    common_suffix = DiffSegment("same", "".join(old[len(old) - suffix_length :]))
    old, new = old[prefix_length : len(old) - suffix_length], new[prefix_length : len(new) - suffix_length]
    is_line_diff = by_line and len(old) * len(new) > _MAX_COMPARED_PAIRS
    if is_line_diff:
        old, new = "".join(old).splitlines(keepends=True), "".join(new).splitlines(keepends=True)
    opcodes: Any = [("replace", 0, len(old), 0, len(new))]
    if len(old) * len(new) <= _MAX_COMPARED_PAIRS * (100 if is_line_diff else 1):
        opcodes = SequenceMatcher(lambda word: word.isspace(), old, new, autojunk=is_line_diff).get_opcodes()
    for operation, old_start, old_end, new_start, new_end in opcodes:
        removed, added = "".join(old[old_start:old_end]), "".join(new[new_start:new_end])
        if operation == "equal":
            yield DiffSegment("same", removed)
        elif is_line_diff:
            yield from _iter_segments(
                _WORD_PATTERN.findall(removed), _WORD_PATTERN.findall(added), by_line=False
            )
        else:
            yield from (DiffSegment("removed", removed), DiffSegment("added", added))
    yield common_suffix
