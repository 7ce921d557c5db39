"""A `messages` channel that is fast to update when the transcript is long.

The reducer is still `add_messages`. Because `add_messages` indexes its entire list at each write, the channel
passes it only the slice that the write affects.
"""

from collections.abc import Sequence
from typing import Any, Self

from langgraph.channels import BinaryOperatorAggregate
from langgraph.graph.message import REMOVE_ALL_MESSAGES


class MessagesChannel(BinaryOperatorAggregate[Any]):
    """LangGraph's reducer channel, specialized to apply `add_messages` to a slice of the transcript."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Maps a set of message IDs to their positions in the current value.
        self._positions_cache: dict[frozenset[Any], list[int]] = {}

    def copy(self) -> Self:
        """Return a copy that shares the position cache.

        LangGraph evaluates a conditional edge by applying its node's writes to a copy of the channel. With a
        shared cache, the original does not repeat the search when it receives the same writes.
        """
        channel_copy = super().copy()
        channel_copy._positions_cache = self._positions_cache
        return channel_copy

    def update(self, values: Sequence[Any]) -> bool:
        """Apply one step's writes, `values`, and return whether there were any."""
        if not values:
            return False
        affected_slice, self._positions_cache = self._find_affected_slice(values), {}
        if affected_slice is None:
            return super().update(values)
        transcript, self.value = list(self.value), self.value[affected_slice]
        try:
            return super().update(values)
        finally:
            transcript[affected_slice] = self.value
            self.value = transcript

    def _find_affected_slice(self, writes: Sequence[Any]) -> slice | None:
        """Return the slice of the transcript that `writes` replace, remove from or append to.

        Returns None if `add_messages` needs the entire list: to clear it, or to convert items to messages.
        """
        messages: Any = self.value
        try:
            written_ids = frozenset([None, *(message.id for write in writes for message in write)])
            if written_ids not in self._positions_cache:
                self._positions_cache[written_ids] = [
                    position for position, message in enumerate(messages) if message.id in written_ids
                ]
        except AttributeError, TypeError:
            return None
        if REMOVE_ALL_MESSAGES in written_ids:
            return None
        if not (positions := self._positions_cache[written_ids]):
            return slice(len(messages), None)
        existing_ids = {messages[position].id for position in positions} - {None}
        may_append = len(writes) > 1 or any(message.id not in existing_ids for message in writes[0])
        return slice(positions[0], None if may_append else positions[-1] + 1)
