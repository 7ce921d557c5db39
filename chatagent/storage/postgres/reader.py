"""Read checkpoints from `PostgresSaver`'s tables, which store channel values as separate blobs."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Self

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.trace_channels import TRACE_PREFIX
from chatagent.records import Step
from chatagent.storage.decoding import decode_value
from chatagent.storage.external.catalog import get_checkpoint_timestamp
from chatagent.storage.external.reader import MESSAGE_WRITES_CONDITION, ReaderMirror, StockReader
from chatagent.storage.steps import ParsedCheckpoint, parse_checkpoint

WRITE_ORDER_KEY = "chat_order"  # The metadata key of a checkpoint's write time, by the server's clock.
_SCOPE_CONDITION = "thread_id = ? AND checkpoint_ns = ?"
_FROM_BLOBS_SQL = (
    "FROM checkpoint_blobs b WHERE b.thread_id = c.thread_id AND b.checkpoint_ns = c.checkpoint_ns"
)
MESSAGES_HEADER_SQL = f"""(SELECT substring(blob FROM 1 FOR 5) {_FROM_BLOBS_SQL} AND channel = 'messages'
    AND version = c.checkpoint -> 'channel_versions' ->> 'messages')"""
# Loads only what a `Step` needs: the array header of `messages`, which has its length, and the trigger
# channels if the metadata does not name the next nodes.
_STEPS_SQL = f"""
SELECT checkpoint_id, parent_checkpoint_id, checkpoint - 'versions_seen', metadata,
    {MESSAGES_HEADER_SQL},
    CASE WHEN metadata -> 'chat_next' IS NULL THEN (
        SELECT array_agg(ARRAY[convert_to(key, 'UTF8'), convert_to(found.type, 'UTF8'), found.blob])
        FROM jsonb_each_text(checkpoint -> 'channel_versions'),
            LATERAL (SELECT type, blob {_FROM_BLOBS_SQL} AND channel = key AND version = value LIMIT 1) found
        WHERE key LIKE ANY(?) AND found.type <> 'empty'
    ) END
FROM checkpoints c WHERE {_SCOPE_CONDITION} AND checkpoint_id = ANY(?)
"""
_TRIGGER_CHANNEL_PATTERNS = [
    langgraph_compat.SENDS,
    *(f"{prefix}%" for prefix in langgraph_compat.TRIGGER_PREFIXES),
]
_MAX_CACHE_ENTRIES = 256


def get_write_order(checkpoint_id: str, server_timestamp: str | None) -> tuple[str, str]:
    """Return a (timestamp, ID) sort key that orders checkpoints by when they were written.

    `server_timestamp` takes precedence over the time in the ID, because the clients' clocks may differ.
    """
    return server_timestamp or get_checkpoint_timestamp(checkpoint_id), checkpoint_id


class PostgresReader(StockReader):
    """A reader of `PostgresSaver`'s tables that caches steps, checkpoints and blobs to avoid round trips."""

    _WRITES_TABLE, _VALUE_COLUMN = "checkpoint_writes", "blob"

    def __init__(self, mirror: ReaderMirror, thread_id: str) -> None:
        super().__init__(mirror, thread_id)
        self._clear_caches()

    def for_namespace(self, namespace: str) -> Self:
        (subgraph_reader := super().for_namespace(namespace))._clear_caches()
        return subgraph_reader

    def is_any_deleted(self, checkpoint_ids: Collection[str]) -> bool:
        self._refresh_steps()
        return not self._ordered_steps.keys() >= set(checkpoint_ids)

    def iter_steps_after(self, row_number: int) -> Iterator[tuple[int, Step]]:
        if not self._ordered_steps:  # Otherwise `is_any_deleted` has just refreshed them.
            self._refresh_steps()
        return enumerate(list(self._ordered_steps.values())[row_number:], row_number + 1)

    def iter_checkpoints(self) -> Iterator[ParsedCheckpoint]:
        self._refresh_steps()
        return filter(None, map(self.load_checkpoint, list(self._ordered_steps)))

    def load_checkpoint(self, checkpoint_id: str) -> ParsedCheckpoint | None:
        if not checkpoint_id or "\0" in checkpoint_id:
            return None
        if (parsed := self._checkpoint_cache.get(checkpoint_id)) is None:
            columns = "parent_checkpoint_id, checkpoint - 'versions_seen', metadata"
            query = f"SELECT {columns} FROM checkpoints WHERE {_SCOPE_CONDITION} AND checkpoint_id = ?"
            for parent_id, checkpoint, metadata in self._source.run_query(query, *self._scope, checkpoint_id):
                blobs = self._load_blobs(checkpoint_id, checkpoint["channel_versions"])
                checkpoint["channel_values"] = (checkpoint.get("channel_values") or {}) | blobs
                parsed = _add_to_cache(
                    self._checkpoint_cache,
                    checkpoint_id,
                    parse_checkpoint(checkpoint_id, parent_id, checkpoint, metadata),
                )
        return parsed

    def load_step(self, checkpoint_id: str) -> Step | None:
        if checkpoint_id not in self._step_cache and "\0" not in checkpoint_id:
            for row in self._source.run_query(
                _STEPS_SQL, _TRIGGER_CHANNEL_PATTERNS, *self._scope, [checkpoint_id]
            ):
                _add_to_cache(self._step_cache, checkpoint_id, self._build_step(*row))
        return self._step_cache.get(checkpoint_id)

    def get_first_child_id(self, checkpoint_id: str) -> str | None:
        children = self._source.run_query(
            f"SELECT checkpoint_id, metadata ->> '{WRITE_ORDER_KEY}' FROM checkpoints"
            f" WHERE {_SCOPE_CONDITION} AND parent_checkpoint_id = ?",
            *self._scope, checkpoint_id,
        )  # fmt: skip
        return min(get_write_order(*child) for child in children)[1] if children else None

    def _query_writes(self, checkpoint_id: str, channel: str | None) -> list[Any]:
        channel_condition = "channel = ?" if channel else "NOT starts_with(channel, ?)"
        return self._source.run_query(
            "SELECT task_id, task_path, channel, type, blob, xmin::text::bigint FROM checkpoint_writes"
            f' WHERE {_SCOPE_CONDITION} AND checkpoint_id = ? AND {channel_condition}'
            ' ORDER BY task_path COLLATE "C", task_id COLLATE "C", idx',
            *self._scope, checkpoint_id, channel or TRACE_PREFIX,
        )  # fmt: skip

    def _query_message_writes(
        self, min_checkpoint_id: str, max_bytes: int
    ) -> Iterable[tuple[str, str, bytes]]:
        return self._source.run_query(
            "SELECT checkpoint_id, type, blob FROM checkpoint_writes"
            f" WHERE thread_id = ? AND checkpoint_ns = '' AND checkpoint_id >= ?"
            f" AND {MESSAGE_WRITES_CONDITION} AND octet_length(blob) <= ? ORDER BY checkpoint_id",
            self.thread_id, min_checkpoint_id, max_bytes,
        )  # fmt: skip

    def _get_sort_key(self, checkpoint_id: str) -> str:
        if checkpoint_id not in self._timestamp_cache:
            query = (
                f"SELECT metadata ->> '{WRITE_ORDER_KEY}' FROM checkpoints"
                f" WHERE {_SCOPE_CONDITION} AND checkpoint_id = ?"
            )
            self._timestamp_cache[checkpoint_id], _ = get_write_order(
                checkpoint_id, self._source.fetch_value(query, *self._scope, checkpoint_id)
            )
        return self._timestamp_cache[checkpoint_id]

    def _clear_caches(self) -> None:
        self._timestamp_cache: dict[str, str] = {}
        self._ordered_steps: dict[str, Step] = {}
        self._step_cache: dict[str, Step] = {}
        self._checkpoint_cache: dict[str, ParsedCheckpoint] = {}
        # Maps (channel, version) to {channel: value}, or to {} if the channel is empty.
        self._blob_cache: dict[tuple[str, str], dict[str, Any]] = {}

    def _load_blobs(self, checkpoint_id: str, versions: dict[str, Any]) -> dict[str, Any]:
        """Return the channel values at `versions`. Blobs are cached, as adjacent checkpoints share most."""
        blobs_by_channel = {
            name: self._blob_cache.get((name, str(version))) for name, version in versions.items()
        }
        if missing_channels := [name for name, blob in blobs_by_channel.items() if blob is None]:
            rows = self._source.run_query(
                "SELECT wanted.channel, type, blob"
                " FROM unnest(?::text[], ?::text[]) wanted (channel, version),"
                f" LATERAL (SELECT type, blob FROM checkpoint_blobs WHERE {_SCOPE_CONDITION}"
                " AND channel = wanted.channel AND version = wanted.version LIMIT 1) b WHERE type <> 'empty'",
                missing_channels, [str(versions[name]) for name in missing_channels], *self._scope,
            )  # fmt: skip
            decoded_blobs = {
                name: {name: self._decode_channel_value(encoding, data, name, checkpoint_id)}
                for name, encoding, data in rows
            }
            for name in missing_channels:
                blobs_by_channel[name] = _add_to_cache(
                    self._blob_cache, (name, str(versions[name])), decoded_blobs.get(name, {})
                )
        return {name: value for blob in blobs_by_channel.values() for name, value in (blob or {}).items()}

    def _refresh_steps(self) -> None:
        """Append new checkpoints to `_ordered_steps`, or reload all of them if any has been deleted."""
        ((checkpoint_count, max_id),) = self._source.run_query(
            f"SELECT count(*), max(checkpoint_id) FROM checkpoints WHERE {_SCOPE_CONDITION}", *self._scope
        )
        if checkpoint_count == len(self._ordered_steps) and (max_id is None or max_id in self._ordered_steps):
            return
        checkpoint_ids = {
            checkpoint_id
            for (checkpoint_id,) in self._source.run_query(
                f"SELECT checkpoint_id FROM checkpoints WHERE {_SCOPE_CONDITION}", *self._scope
            )
        }
        if not checkpoint_ids >= self._ordered_steps.keys():
            self._clear_caches()
        rows = self._source.run_query(
            _STEPS_SQL,
            _TRIGGER_CHANNEL_PATTERNS,
            *self._scope,
            list(checkpoint_ids - self._ordered_steps.keys()),
        )
        rows.sort(key=lambda row: get_write_order(row[0], row[3].get(WRITE_ORDER_KEY)))
        self._ordered_steps = self._ordered_steps | {row[0]: self._build_step(*row) for row in rows}

    def _build_step(
        self,
        checkpoint_id: str,
        parent_id: str | None,
        checkpoint: Any,
        metadata: Any,
        messages_header: bytes | None,
        triggers: Any,
    ) -> Step:
        """Build a `Step` from a row of `_STEPS_SQL`."""
        values = checkpoint["channel_values"] = checkpoint.get("channel_values") or {}
        for name, encoding, data in triggers or ():
            values[name.decode()] = decode_value(*self._mirror.transcode_value((encoding.decode(), data)))
        if metadata.get("source") == "input" and langgraph_compat.START in checkpoint["channel_versions"]:
            values[langgraph_compat.START] = None
        values.pop("messages", None)
        if (message_count := parse_array_length(messages_header)) is not None:
            values["messages"] = range(message_count)
        return parse_checkpoint(checkpoint_id, parent_id, checkpoint, metadata)[0]


def parse_array_length(header: bytes | None) -> int | None:
    """Return the length of the MessagePack array that starts with `header`, or None if it is not an array."""
    if header and header[0] >> 4 == 0x9:
        return header[0] & 0x0F
    length_byte_count = {0xDC: 2, 0xDD: 4}.get(header[0]) if header else None
    return int.from_bytes(header[1 : 1 + length_byte_count]) if header and length_byte_count else None


def _add_to_cache[K, V](cache: dict[K, V], key: K, value: V) -> V:
    """Store and return `value`, first clearing `cache` if it is full."""
    if len(cache) >= _MAX_CACHE_ENTRIES:
        cache.clear()
    cache[key] = value
    return value
