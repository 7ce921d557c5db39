"""Packing of graph state: replacing messages with references to stored objects, and restoring them.

Results are cached, so an unchanged message or chunk is not encoded or decoded again.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import is_
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Overwrite, Send

from chatagent.checkpoint import attachments
from chatagent.checkpoint.database import Database
from chatagent.checkpoint.langgraph_compat import DELTA_SNAPSHOT_CLASS
from chatagent.checkpoint.message_cache import (
    IMMUTABLE_TYPES,
    CachedMessages,
    cache_message,
    get_lookup_key,
    join_cached_messages,
    pause_garbage_collection,
)
from chatagent.checkpoint.objects import (
    CHUNK_SIZE,
    KeyLevels,
    ObjectReference,
    ObjectTable,
    has_reference_marker,
    parse_reference,
)
from chatagent.text import replace_surrogates

MIN_SHARED_STRING_LENGTH = 512
_MESSAGE_OVERHEAD_BYTES = 3000  # the approximate size of a cached message, excluding its text


def map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of the state value `value` with `convert` applied to each leaf.

    Dicts, lists, tuples, `Overwrite`, `Send` and delta snapshots are traversed. A list that starts with a
    message is a single leaf.
    """
    value_type = type(value)
    if value_type is dict:
        return {key: map_leaves(item, convert) for key, item in value.items()}
    if value_type in (list, tuple) and not (
        value_type is list and value and isinstance(value[0], BaseMessage)
    ):
        return value_type(map_leaves(item, convert) for item in value)
    if value_type is Overwrite or value_type.__name__ == DELTA_SNAPSHOT_CLASS:
        return value_type(map_leaves(value.value, convert))
    if value_type is Send:
        return Send(value.node, map_leaves(value.arg, convert), timeout=value.timeout)
    return convert(value)


class StatePacker:
    """Packs and unpacks the state values of one thread.

    Attributes:
        objects: The thread's object table.
        serde: The serializer of the stored objects.
        estimated_bytes: The approximate memory that the packer's caches retain.
    """

    def __init__(
        self,
        db: Database,
        thread_id: str,
        serde: SerializerProtocol,
        watch_messages: bool,
        defers_image_loading: bool,
    ) -> None:
        """Create a packer with empty caches.

        `watch_messages` enables detection of in-place mutation; see `message_cache`. With
        `defers_image_loading`, unpacked messages contain an unread `Attachment` for each image.
        """
        self._watch_messages, self._defers_image_loading = watch_messages, defers_image_loading
        self.objects = ObjectTable(db, thread_id)
        self.serde = serde
        self.estimated_bytes = _MESSAGE_OVERHEAD_BYTES
        self._decoded_by_key: dict[int, CachedMessages] = {}
        self._messages_by_lookup: dict[Hashable, CachedMessages] = {}
        self._chunks_by_lookup: dict[Hashable, CachedMessages] = {}
        # Maps the object key of each message that was written, but not read back, to its lookup key.
        self._written_lookup_keys: dict[int, Hashable] = {}
        self._last_loaded_list: tuple[list[Any], KeyLevels] = [], []

    def pack_value(self, value: Any, *, is_unmodified: bool = False, is_unindexed: bool = False) -> Any:
        """Store the messages and long strings in `value`, and return a copy with references in their place.

        Args:
            value: A channel value or a write.
            is_unmodified: Whether no user code has accessed `value` since `unpack_value` returned it. The
                reference of the last loaded list can then be reused without comparing fields.
            is_unindexed: Whether to store new messages without their ID, as for a trace. They are then not
                versions of a message, and are excluded from search.
        """
        items, levels = self._last_loaded_list
        has_same_length = type(value) is list and 0 < len(value) == len(items)
        if is_unmodified and has_same_length and all(map(is_, value, items, strict=True)):
            self._last_loaded_list = [], []
            return bytes(ObjectReference.from_target(levels))
        store_item = partial(self._store_item, is_unindexed=is_unindexed)
        return map_leaves(value, lambda leaf: self._pack_leaf(leaf, store_item))

    def unpack_value(self, value: Any) -> Any:
        """Return a copy of the packed `value` with each reference replaced by its object or list."""
        return map_leaves(value, self._unpack_leaf)

    def _serialize_item(self, item: Any) -> tuple[str, bytes]:
        """Return the encoding and data of `item`'s row, storing a message's attachments separately."""
        if not _has_content_blocks(item):
            return self.serde.dumps_typed(item)
        marked_message = item.model_copy(
            update={"content": attachments.replace_with_markers(self.objects, item.content)}
        )
        encoding, data = self.serde.dumps_typed(marked_message)
        return encoding, attachments.extract_attachments(self.objects, encoding, data)

    def _store_item(self, item: Any, is_unindexed: bool) -> int:
        """Store `item` unless it is cached or already stored, and return its key."""
        lookup_key = get_lookup_key(item, self._watch_messages)
        if (cached := self._messages_by_lookup.get(lookup_key)) and cached.is_equal_to([item]):
            return cached.key
        encoding, data = self._serialize_item(item)
        message_id = replace_surrogates(item.id or "") if isinstance(item, BaseMessage) else None
        if is_unindexed and self.objects.find_key(data, message_id) is None:
            return self.objects.store_object(encoding, data)
        key = self.objects.store_object(encoding, data, message_id)
        # Caching a message with deferred attachments would keep their data in memory.
        if not (self._defers_image_loading and attachments.ATTACHMENT_MARKER in data):
            self._evict_written(key)
            if self._cache_message(key, item, data, is_decoded=False):
                self._written_lookup_keys[key] = lookup_key
        return key

    def _pack_leaf(self, value: Any, store_item: Callable[[Any], int]) -> Any:
        """Return a reference for a message list, a message or a long string, and other values unchanged."""
        value_type = type(value)
        if value_type is list:
            return bytes(ObjectReference.from_target(self._store_list(value, store_item)))
        if value_type is ObjectReference:
            return bytes(value)
        if value_type in IMMUTABLE_TYPES:
            # Bytes that look like a reference are stored too, so that `unpack_value` cannot misread them.
            is_stored_separately = (value_type is str and len(value) >= MIN_SHARED_STRING_LENGTH) or (
                value_type is bytes and has_reference_marker(value)
            )
        else:
            is_stored_separately = isinstance(value, BaseMessage)
        return bytes(ObjectReference.from_target(store_item(value))) if is_stored_separately else value

    def _unpack_leaf(self, value: Any) -> Any:
        """Return the object or list that `value` refers to, or `value` itself if it is not a reference."""
        target = parse_reference(value)
        if target is None:
            return value
        if isinstance(target, int):
            return self._load_items([target])[0]
        with pause_garbage_collection():
            items = self._load_list(target)
        if len(items) >= CHUNK_SIZE:
            self._last_loaded_list = list(items), target
        return items

    def _store_list(self, items: list[Any], store_item: Callable[[Any], int]) -> KeyLevels:
        """Store `items`, skipping the chunks that are cached and unchanged, and return the list's levels."""
        chunked_count = len(items) - len(items) % CHUNK_SIZE
        chunk_keys = []
        for start in range(0, chunked_count, CHUNK_SIZE):
            chunk_items = items[start : start + CHUNK_SIZE]
            cached = self._chunks_by_lookup.get(self._get_chunk_lookup_key(chunk_items))
            if cached and cached.is_equal_to(chunk_items):
                chunk_keys.append(cached.key)
                continue
            keys, cache_entries = [], []
            for item in chunk_items:
                keys.append(key := store_item(item))
                cached = self._messages_by_lookup.get(get_lookup_key(item, self._watch_messages))
                cache_entries.append(cached if cached and cached.key == key else None)
            chunk_keys.append(self.objects.store_chunk(tuple(keys)))
            if cached_chunk := self._join_chunk(chunk_keys[-1], cache_entries):
                self._chunks_by_lookup[self._get_chunk_lookup_key(chunk_items)] = cached_chunk
        return self.objects.carry_full_chunks([list(map(store_item, items[chunked_count:])), chunk_keys])

    def _load_list(self, levels: KeyLevels) -> list[Any]:
        """Return the items of the list that `levels` encodes, caching each full chunk as one entry."""
        items: list[Any] = []
        for key in self.objects.expand_levels(levels[1:]):
            if key not in self._decoded_by_key:
                uncached = self._decode_missing(keys := self.objects.expand_levels([[], [key]]))
                if not (cached_chunk := self._join_chunk(key, list(map(self._decoded_by_key.get, keys)))):
                    items += self._collect_items(keys, uncached)
                    continue
                self._decoded_by_key[key] = cached_chunk
            chunk_items = (cached := self._decoded_by_key[key]).get_messages()
            # Replace any other version of the chunk that has the same lookup key.
            self._chunks_by_lookup[self._get_chunk_lookup_key(chunk_items)] = cached
            items += chunk_items
        return items + self._load_items(levels[0])

    def _load_items(self, keys: Sequence[int]) -> list[Any]:
        return self._collect_items(keys, self._decode_missing(keys))

    def _decode_missing(self, keys: Sequence[int]) -> dict[int, list[Any]]:
        """Decode and cache the objects in `keys` that are not cached. Return the uncacheable objects by key.

        Reads never return an object that was cached by a write, so a warm read equals a cold read.
        """
        missing_keys = [key for key in keys if key not in self._decoded_by_key]
        rows = self.objects.fetch_objects(missing_keys) if missing_keys else {}
        uncached = defaultdict[int, list[Any]](list)  # a separate object for each occurrence of a key
        for key in missing_keys:
            self._evict_written(key)
            item = self._deserialize_item(*rows[key])
            if cached := self._cache_message(key, item, rows[key][1], is_decoded=True):
                self._decoded_by_key[key] = cached
            else:
                uncached[key].append(item)
        return uncached

    def _collect_items(self, keys: Sequence[int], uncached: dict[int, list[Any]]) -> list[Any]:
        """Return the item for each of `keys`, from `uncached` (see `_decode_missing`) or from the cache."""
        return [
            uncached[key].pop() if key in uncached else self._decoded_by_key[key].get_messages()[0]
            for key in keys
        ]

    def _deserialize_item(self, encoding: str, data: bytes) -> Any:
        """Decode an object's row, and resolve its attachment markers."""
        if encoding != "msgpack" or attachments.ATTACHMENT_MARKER not in data:
            return self.serde.loads_typed((encoding, data))
        if self._defers_image_loading and _has_content_blocks(
            item := self.serde.loads_typed((encoding, data))
        ):
            item.content[:] = attachments.resolve_markers(
                self.objects, item.content, convert_image=lambda attachment: attachment
            )
            return item
        inlined_data = attachments.inline_attachments(
            self.objects, data, convert_image=lambda attachment: attachment.read()
        )
        return self.serde.loads_typed((encoding, inlined_data))

    def _evict_written(self, key: int) -> None:
        """Drop the cache entry from the write of object `key`, so that only its replacement uses memory."""
        lookup_key = self._written_lookup_keys.pop(key, None)
        if (cached := self._messages_by_lookup.get(lookup_key)) and cached.key == key:
            del self._messages_by_lookup[lookup_key]

    def _cache_message(
        self, key: int, message: Any, data: bytes, *, is_decoded: bool
    ) -> CachedMessages | None:
        """Cache `message` and add its size to `estimated_bytes`. Return None if it cannot be cached."""
        if (cached := cache_message(key, message, watch=self._watch_messages, is_decoded=is_decoded)) is None:
            return None
        self._messages_by_lookup[get_lookup_key(message, self._watch_messages)] = cached
        content_length = _count_characters(message.content) if attachments.ATTACHMENT_MARKER in data else 0
        self.estimated_bytes += len(data) + content_length + _MESSAGE_OVERHEAD_BYTES
        return cached

    def _join_chunk(self, key: int, parts: Sequence[CachedMessages | None]) -> CachedMessages | None:
        """Return a chunk's cache entry, built from its messages' entries, or None if any is missing."""
        if len(cached_parts := list(filter(None, parts))) < CHUNK_SIZE:
            return None
        self.estimated_bytes += _MESSAGE_OVERHEAD_BYTES
        return join_cached_messages(key, cached_parts)

    def _get_chunk_lookup_key(self, messages: Sequence[Any]) -> Hashable:
        watch = self._watch_messages
        return get_lookup_key(messages[0], watch), get_lookup_key(messages[-1], watch)


def _has_content_blocks(item: Any) -> bool:
    return isinstance(item, BaseMessage) and isinstance(item.content, list)


def _count_characters(value: Any) -> int:
    """Return the total length of the strings in the nested dicts and lists of `value`."""
    if isinstance(value, dict | list):
        return sum(map(_count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
