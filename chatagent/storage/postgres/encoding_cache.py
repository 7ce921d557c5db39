"""A serializer that caches encoded messages.

`PostgresSaver` stores every message at every step, so re-encoding them would dominate a turn's duration.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import ormsgpack
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.message_cache import CachedMessages, cache_message, get_lookup_key
from chatagent.storage.external.reader import is_serialized_message

_MAX_CACHE_BYTES = 100_000_000
_OVERHEAD_BYTES_PER_MESSAGE = 3000


class CachingSerializer(SerializerProtocol):
    """Produces the same bytes as `inner`, but encodes and decodes each message of a list only once.

    With `watch_messages`, it detects a message that was mutated in place, as `CompactSqliteSaver` does.
    """

    def __init__(self, inner: SerializerProtocol, watch_messages: bool) -> None:
        self.inner, self.watch_messages = inner, watch_messages
        self._encode = langgraph_compat.load_msgpack_internals().encode_object
        self._clear_cache()

    def dumps_typed(self, obj: Any) -> tuple[str, bytes]:
        """Serialize `obj`, using the cache if it is a nonempty list of messages."""
        if not (type(obj) is list and obj and all(isinstance(item, BaseMessage) for item in obj)):
            return self.inner.dumps_typed(obj)
        self._evict_if_over_budget(len(obj))
        return "msgpack", ormsgpack.packb(list(map(self._encode_message, obj)))

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        """Deserialize an (encoding, bytes) pair, using the cache if it is a list of objects."""
        if data[0] == "msgpack":
            items = ormsgpack.unpackb(data[1], ext_hook=_RawExtension, option=ormsgpack.OPT_NON_STR_KEYS)
            if type(items) is list and all(type(item) is _RawExtension for item in items):
                self._evict_if_over_budget(len(items))
                return list(map(self._decode_extension, items))
        return self.inner.loads_typed(data)

    def _clear_cache(self) -> None:
        self._entry_by_lookup_key: dict[Hashable, tuple[CachedMessages, ormsgpack.Ext]] = {}
        self._entry_by_data: dict[bytes, CachedMessages] = {}
        self._cached_bytes = 0

    def _evict_if_over_budget(self, message_count: int) -> None:
        """Clear the cache if it is over budget and has more than twice `message_count` messages.

        The current list always fits; otherwise a large thread would be re-encoded at every step.
        """
        if self._cached_bytes > _MAX_CACHE_BYTES and len(self._entry_by_lookup_key) > 2 * message_count > 2:
            self._clear_cache()

    def _encode_message(self, message: BaseMessage) -> ormsgpack.Ext:
        entry = self._entry_by_lookup_key.get(get_lookup_key(message, self.watch_messages))
        if entry and entry[0].is_equal_to([message]):
            return entry[1]
        encoded: ormsgpack.Ext = self._encode(message)
        self._add_to_cache(message, encoded, len(str(message.content)), is_decoded=False)
        return encoded

    def _decode_extension(self, extension: _RawExtension) -> Any:
        if entry := self._entry_by_data.get(extension.data):
            return entry.get_messages()[0]
        encoded = ormsgpack.Ext(*extension)
        value = self.inner.loads_typed(("msgpack", ormsgpack.packb(encoded)))
        if is_serialized_message(*extension) and (
            cached := self._add_to_cache(value, encoded, len(extension.data), is_decoded=True)
        ):
            self._entry_by_data[extension.data] = cached
            return cached.get_messages()[0]
        return value

    def _add_to_cache(
        self, message: BaseMessage, encoded: ormsgpack.Ext, size: int, *, is_decoded: bool
    ) -> CachedMessages | None:
        """Cache `message` with its encoding, and return the entry, or None if it cannot be cached safely."""
        if cached := cache_message(0, message, watch=self.watch_messages, is_decoded=is_decoded):
            self._entry_by_lookup_key[get_lookup_key(message, self.watch_messages)] = cached, encoded
            self._cached_bytes += size + _OVERHEAD_BYTES_PER_MESSAGE
        return cached


class _RawExtension(NamedTuple):
    """An undecoded MessagePack extension value."""

    code: int
    data: bytes
