"""A lazily loaded list of stored messages."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import overload

from chatagent.checkpoint.objects import CHUNK_SIZE, KeyLevels, count_items
from chatagent.records import Message
from chatagent.storage.message_reader import MessageReader


class MessageList(Sequence[Message]):
    """A read-only sequence of messages, decoded on demand in pages of `CHUNK_SIZE`.

    Args:
        reader: Loads the messages by key.
        items: Each message's key, or the message itself if it is stored inline. Ignored if `levels` is set.
        levels: The chunk tree of a stored list (see `chatagent.checkpoint.objects`). With it, `len` and
            indexing do not expand the list.
    """

    def __init__(
        self, reader: MessageReader, items: Sequence[int | Message] = (), levels: KeyLevels | None = None
    ) -> None:
        self.reader, self._levels = reader, levels
        self._length = count_items(levels) if levels else len(items)
        if not levels:
            self.items = list(items)

    @cached_property
    def items(self) -> list[int | Message]:
        """Each message's key, or the message if it is stored inline. Equal items mean equal messages."""
        return list(self.reader.objects.expand_levels(self._levels or []))

    @cached_property
    def ids(self) -> list[str]:
        """The message IDs in order, with "" for a message that has no ID."""
        id_by_key = self.reader.get_message_ids()
        return [id_by_key.get(item) or "" if isinstance(item, int) else item.id for item in self.items]

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> MessageList: ...
    def __getitem__(self, index: int | slice) -> Message | MessageList:
        if isinstance(index, slice):
            start, stop, step = index.indices(self._length)
            in_one_page = step == 1 and start < stop and start // CHUNK_SIZE == (stop - 1) // CHUNK_SIZE
            if in_one_page:
                return MessageList(
                    self.reader, self._get_page(start)[start % CHUNK_SIZE : (stop - 1) % CHUNK_SIZE + 1]
                )
            return MessageList(self.reader, self.items[index] if range(start, stop, step) else ())
        position = range(self._length)[index]
        page = self._get_page(position)
        item = page[position % CHUNK_SIZE]
        if not isinstance(item, int):
            return item
        return self.reader.load_message(item, page)

    def __iter__(self) -> Iterator[Message]:
        for start in range(0, self._length, CHUNK_SIZE):
            page = self._get_page(start)
            yield from (
                self.reader.load_message(item, page) if isinstance(item, int) else item for item in page
            )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, MessageList):
            return list(self) == other
        return len(self) == len(other) and self.starts_with(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def get_key(self, position: int) -> int | Message:
        """Return `items[position]` without expanding the list or decoding the message."""
        return self._get_page(position)[position % CHUNK_SIZE]

    def with_appended(self, message: Message) -> MessageList:
        """Return a new list with `message` at the end. Nothing is stored."""
        return MessageList(self.reader, [*self.items, message])

    def find_position(self, message_id: str) -> int | None:
        """Return the position of the first message with `message_id`, or None."""
        return self._position_by_id.get(message_id)

    def has_id(self, message_id: str) -> bool:
        """Return whether the list has `message_id`. Unlike `find_position`, this does not load every ID."""
        if self._levels:
            return not set(self.reader.list_keys(message_id)).isdisjoint(self.items)
        return message_id in self.ids

    def select_by_ids(self, message_ids: Collection[str]) -> dict[str, Message]:
        """Return this list's versions of `message_ids`, keyed by ID, without reading other messages' IDs."""
        if not message_ids:
            return {}
        if not self._levels:
            return {
                message_id: self[position]
                for message_id in message_ids
                if (position := self.find_position(message_id)) is not None
            }
        keys = {key for message_id in message_ids for key in self.reader.list_keys(message_id)}
        return {
            message.id: message
            for message in self.reader.load_messages([*keys.intersection(self.items)]).values()
        }

    def has_same_content(self, message: Message) -> bool:
        """Return whether the list has a message with the same ID and content as `message`."""
        position = self.find_position(message.id)
        return position is not None and self[position].has_same_content(message)

    def starts_with(self, other: MessageList) -> bool:
        """Return whether `other` is a prefix of this list."""
        own_levels, other_levels = self._levels, other._levels
        if own_levels and other_levels and own_levels[1:] == other_levels[1:]:
            return own_levels[0][: len(other_levels[0])] == other_levels[0]
        return self.items[: len(other)] == other.items

    def list_differing_positions(self, other: MessageList) -> list[int]:
        """Return the positions of the messages that `other` lacks or has in a different version."""
        if self.starts_with(other):
            return list(range(len(other), len(self)))
        other_items = set(other.items)
        return [position for position, item in enumerate(self.items) if item not in other_items]

    @cached_property
    def _position_by_id(self) -> dict[str, int]:
        """The position of each message ID's first occurrence."""
        return dict(zip(reversed(self.ids), reversed(range(self._length)), strict=True))

    def _get_page(self, position: int) -> Sequence[int | Message]:
        """Return the page of up to `CHUNK_SIZE` items that contains `position`."""
        if self._levels and position >= self._length - len(self._levels[0]):
            return self._levels[0]
        if self._levels:
            return self.reader.objects.get_chunk_at(self._levels, position)
        start = position - position % CHUNK_SIZE
        return self.items[start : start + CHUNK_SIZE]
