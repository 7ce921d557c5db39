"""The input of the context policy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from chatagent.context.turns import find_tool_call_group, find_turn_range
from chatagent.core.reducers import count_leading_system_messages
from chatagent.records import PINNED, Message


class RecalledSpan(NamedTuple):
    """A span of a trimmed message's text. Only offsets are stored, so edited text cannot reappear.

    Attributes:
        position: The message's position in the transcript.
        short_id: The message's shortened ID, to detect that another message is now at `position`.
        start: The offset of the span's first character in the message's `full_text`.
        end: The offset after the span's last character.
    """

    position: int
    short_id: str
    start: int
    end: int


@dataclass(frozen=True)
class ConversationState:
    """Everything, besides the window, that a request is built from.

    Attributes:
        transcript: All messages. It may be lazy: the policy indexes it and never iterates over it.
        find_position: Returns the position in `transcript` of a message ID, or None.
        marks: Maps a message ID to "pinned" or "left out".
        summary: The summary of the messages before the window, if there is one.
        recalled: The spans that memory selected for the last prompt.
        passages: The passages that the retrieval sources returned for the last prompt.
        source_count: The number of retrieval sources. Part of the token budget is reserved for each.
    """

    transcript: Sequence[Message]
    find_position: Callable[[str], int | None]
    marks: Mapping[str, str] = field(default_factory=dict)
    summary: str | None = None
    recalled: Sequence[RecalledSpan] = ()
    passages: Sequence[Mapping[str, Any]] = ()
    source_count: int = 0

    @cached_property
    def pinned_positions(self) -> list[int]:
        """The sorted positions of the pinned messages and of the messages that they depend on.

        A pinned message includes its tool call or results, and its turn's prompt and final reply. Leading
        system messages are excluded.
        """
        transcript = self.transcript
        positions: set[int] = set()
        for message_id, mark in self.marks.items():
            if mark == PINNED and (position := self.find_position(message_id)) is not None:
                positions.update(
                    find_tool_call_group(transcript, position), _get_turn_endpoints(transcript, position)
                )
        system_count = count_leading_system_messages(transcript) if positions else 0
        return sorted(position for position in positions if position >= system_count)


def _get_turn_endpoints(messages: Sequence[Message], position: int) -> list[int]:
    """Return the positions of the prompt and of the last reply without tool calls in `position`'s turn."""
    turn = find_turn_range(messages, position)
    if messages[position].type == "system" or messages[turn.start].type != "human":
        return []
    replies = (
        index for index in reversed(turn) if messages[index].type == "ai" and not messages[index].call_ids
    )
    return [turn.start, *islice(replies, 1)]
