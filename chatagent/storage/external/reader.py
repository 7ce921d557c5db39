"""Read a stock saver's thread through the `CheckpointReader` interface.

Each message that is encountered is stored under a key in an in-memory SQLite database, and is decoded only on
demand.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from typing import Any, Protocol, Self

import ormsgpack

from chatagent.checkpoint.database import Database
from chatagent.checkpoint.langgraph_compat import PYDANTIC_CODE
from chatagent.checkpoint.objects import ObjectReference
from chatagent.checkpoint.trace_channels import TRACE_PREFIX
from chatagent.errors import StorageError
from chatagent.storage.catalog import SqlDatabase
from chatagent.storage.decoding import decode_object_fields, decode_value
from chatagent.storage.reader import FORK_WRITE_PREFIX, CheckpointReader
from chatagent.text import replace_surrogates

EncodedValue = tuple[str, bytes]
MESSAGE_WRITES_CONDITION = f"channel IN ('messages', '{FORK_WRITE_PREFIX}messages')"
# A larger write is usually a subgraph returning the entire transcript, which is too slow to prefetch.
_MAX_PREFETCH_BYTES = 256_000


class ReaderMirror(Protocol):
    """The part of `MessageMirror` that its readers use."""

    db: Database  # Stores the mirrored messages.
    source: SqlDatabase  # Has the stock saver's tables.
    refresh_count: int  # Incremented whenever `source` may have new rows.

    def transcode_value(self, stored: EncodedValue) -> EncodedValue:
        """Return `stored` as MessagePack, if only the saver's own serializer can read its encoding."""


class _MessageKey(int):
    """A message's object key, as a placeholder while the enclosing value is being decoded."""


class StockReader(CheckpointReader, ABC):
    """The base class of readers of a stock saver's tables, which copy the messages into `mirror`."""

    def __init__(self, mirror: ReaderMirror, thread_id: str) -> None:
        super().__init__(mirror.db, thread_id)
        self._mirror, self._source = mirror, mirror.source
        self._key_by_data: dict[bytes, _MessageKey] = {}
        # The earliest known checkpoint ID of each message.
        self._first_checkpoint_by_key: dict[int, str] = {}
        self._last_scanned_checkpoint_id = ""
        self._scanned_refresh_count = -1

    def for_namespace(self, namespace: str) -> Self:
        subgraph_reader = copy(self)
        subgraph_reader._scope, subgraph_reader._rebuilt_transcript = (self.thread_id, namespace), ("", [])
        return subgraph_reader

    def list_version_keys(self, message_id: str) -> list[int]:
        """Return the keys of the versions of `message_id`, oldest first.

        Only writes of up to `_MAX_PREFETCH_BYTES` are scanned, since nearly every version was written alone.
        """
        if self._scanned_refresh_count != self._mirror.refresh_count:
            with suppress(StorageError):  # A message can be displayed without its other versions.
                self._scan_message_writes(self._last_scanned_checkpoint_id, _MAX_PREFETCH_BYTES)
            self._scanned_refresh_count = self._mirror.refresh_count
        keys = super().list_version_keys(message_id)
        return (
            keys
            if len(keys) < 2
            else sorted(keys, key=lambda key: self._get_sort_key(self._first_checkpoint_by_key[key]))
        )

    def load_all_versions(self) -> None:
        self._scan_message_writes("", 2**31 - 1)
        tips = self._source.run_query(
            "SELECT checkpoint_id FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ''"
            " EXCEPT SELECT parent_checkpoint_id FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ''",
            self.thread_id, self.thread_id,
        )  # fmt: skip
        for (tip,) in tips:  # LangGraph stores no writes for an update that forks.
            self.load_checkpoint(tip)

    @abstractmethod
    def _query_message_writes(
        self, min_checkpoint_id: str, max_bytes: int
    ) -> Iterable[tuple[str, str, bytes]]:
        """Return (checkpoint ID, encoding, data) for the root graph's writes to `messages`, oldest first.

        Writes before `min_checkpoint_id`, and writes larger than `max_bytes`, are skipped.
        """

    def _get_sort_key(self, checkpoint_id: str) -> str:
        """Return a key that orders checkpoints by when they were written."""
        return checkpoint_id

    def _scan_message_writes(self, min_checkpoint_id: str, max_bytes: int) -> None:
        """Mirror the messages in the writes that `_query_message_writes` returns."""
        for checkpoint_id, encoding, data in self._query_message_writes(min_checkpoint_id, max_bytes):
            self._decode_channel_value(encoding, data, "messages", checkpoint_id)
            self._last_scanned_checkpoint_id = max(self._last_scanned_checkpoint_id, checkpoint_id)

    def _decode_channel_value(self, encoding: str, data: bytes, channel: str, checkpoint_id: str) -> Any:
        """Decode a stored value, mirroring its messages and replacing them with references.

        The result has the form that `CompactSqliteSaver` stores. A message that occurs only in a trace or a
        subgraph is stored without an ID, so it is neither a version nor searchable.
        """
        is_unindexed = channel.startswith(TRACE_PREFIX) or bool(self._scope[1])
        orders_versions = channel.endswith("messages") and not is_unindexed
        reused_keys: list[_MessageKey] = []

        def decode_extension(code: int, payload: bytes) -> Any:
            if key := self._key_by_data.get(payload):
                reused_keys.append(key)
                return key
            if not is_serialized_message(code, payload):
                return decode_object_fields(code, payload, decode_extension)
            encoded_message = ormsgpack.packb(ormsgpack.Ext(code, payload))
            if is_unindexed:
                return _MessageKey(self.objects.store_object("msgpack", encoded_message))
            message_id = replace_surrogates(decode_object_fields(code, payload).get("id") or "")
            key = self._key_by_data[payload] = _MessageKey(
                self.objects.store_object("msgpack", encoded_message, message_id)
            )
            self._first_checkpoint_by_key[key] = checkpoint_id
            return key

        with self.db.transaction():
            value = self._replace_keys_with_references(
                decode_value(*self._mirror.transcode_value((encoding, data)), decode_extension)
            )
        for key in reused_keys if orders_versions else ():
            if checkpoint_id < self._first_checkpoint_by_key[key]:
                self._first_checkpoint_by_key[key] = checkpoint_id
        return value

    def _replace_keys_with_references(self, value: Any) -> Any:
        """Replace each `_MessageKey` in `value`, and each list of only such keys, with one reference."""
        if type(value) is _MessageKey:
            return ObjectReference.from_target(int(value))
        if isinstance(value, dict):
            return {name: self._replace_keys_with_references(item) for name, item in value.items()}
        if not isinstance(value, list):
            return value
        if set(map(type, value)) == {_MessageKey}:
            return ObjectReference.from_target(self.objects.carry_full_chunks([list(map(int, value))]))
        return list(map(self._replace_keys_with_references, value))


def is_serialized_message(code: int, data: bytes) -> bool:
    """Return whether a MessagePack extension is a LangChain message, by the module name at its start."""
    return code == PYDANTIC_CODE and b"langchain_core.messages" in data[:40]
