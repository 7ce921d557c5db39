"""The output of the context policy: what one model call is sent."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

from chatagent.context.turns import find_turn_start
from chatagent.models.tokens import estimate_message_tokens
from chatagent.records import Message
from chatagent.text import estimate_tokens


@dataclass(frozen=True)
class Request:
    """The content of one model request, before it is adapted to the model's capabilities.

    Attributes:
        system: The system prompt, including any summary.
        messages: The messages that follow the system prompt.
        notes: The retrieved passages and recalled messages. They change at every turn, so they are placed
            late, where they do not invalidate the cached prefix. They precede the last prompt, because a
            small model repeats notes that follow the prompt.
        recalled_positions: The transcript positions of the messages that `notes` quotes.
    """

    system: str
    messages: list[Message]
    notes: str = ""
    recalled_positions: list[int] = field(default_factory=list)

    @cached_property
    def token_count(self) -> int:
        """The estimated size of the request in tokens."""
        return estimate_tokens(self.system + self.notes) + sum(map(estimate_message_tokens, self.messages))

    @property
    def last_prompt_index(self) -> int:
        """The index of the last user message in `messages`, or 0 if there is none."""
        return find_turn_start(self.messages, len(self.messages) - 1)

    def find_common_prefix(self, other: Request) -> Request | None:
        """Return the prefix that this request shares with `other`, or None if they share none."""
        pairs = zip(self.messages, other.messages, strict=False)
        common_messages = [
            message for message, _ in takewhile(lambda pair: pair[0].has_same_content(pair[1]), pairs)
        ]
        if other.notes != self.notes:
            common_messages = common_messages[
                : min(request.last_prompt_index for request in (self, other) if request.notes)
            ]
        return (
            Request(self.system, common_messages)
            if self.system == other.system and (common_messages or self.system)
            else None
        )


def compute_input_ranges(
    request: Request, sent_positions: Collection[int], summarized_count: int
) -> list[list[int]]:
    """Return the [start, stop) ranges of the transcript that `request` contains, recalls or summarizes.

    `sent_positions` are the positions of its messages. Its summary covers the first `summarized_count`.
    """
    ranges = [[0, summarized_count]] if summarized_count else []
    positions = {*sent_positions, *request.recalled_positions}
    for position in sorted(position for position in positions if position >= summarized_count):
        if ranges and ranges[-1][1] == position:
            ranges[-1][1] += 1
        else:
            ranges.append([position, position + 1])
    return ranges
