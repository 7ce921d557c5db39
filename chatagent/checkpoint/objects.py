"""Content-addressed storage of each thread's messages, and the references that checkpoints store instead.

An object is a message, a long string, an attachment, or a chunk of 64 keys. Its key is an integer that is
unique within its thread. A list is stored as `KeyLevels`, like the digits of a base-64 number: `levels[0]`
has the keys of the trailing items that do not fill a chunk, `levels[1]` the keys of the chunks that do not
fill a chunk of chunks, and so on. Lists therefore share their unchanged chunks, and an append or an edit
writes O(log n) objects.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import ormsgpack

from chatagent.checkpoint.database import Database
from chatagent.checkpoint.schema import HASH_PREFIX_SQL

CHUNK_SIZE = 64
REFERENCE_MARKER = b"\xc1ref\x00"
# Substitutes for a chunk that another process erased after the referring checkpoint was read.
_ERASED_CHUNK = (0,) * CHUNK_SIZE
KeyLevels = list[list[int]]


class ObjectReference(bytes):
    """A reference to one stored object or to a list of objects, encoded as bytes to suit any serializer."""

    @classmethod
    def from_target(cls, target: int | KeyLevels) -> ObjectReference:
        """Return a reference to `target`: one object's key, or a list's levels."""
        return cls(REFERENCE_MARKER + ormsgpack.packb(target))


def parse_reference(value: object) -> Any:
    """Return the key or the `KeyLevels` that `value` refers to, or None if `value` is not a reference."""
    if isinstance(value, bytes) and value.startswith(REFERENCE_MARKER):
        return ormsgpack.unpackb(value[len(REFERENCE_MARKER) :])
    return None


def has_reference_marker(value: bytes) -> bool:
    """Return whether `value` starts with `REFERENCE_MARKER`, and so would be parsed as a reference."""
    return value.startswith(REFERENCE_MARKER)


def count_items(levels: KeyLevels) -> int:
    """Return the length of the list that `levels` encodes, without reading any chunk."""
    total = 0
    for keys in reversed(levels):
        total = total * CHUNK_SIZE + len(keys)
    return total


def compute_content_hash(data: bytes) -> bytes:
    """Return the first 16 bytes of the SHA-256 digest of `data`."""
    return hashlib.sha256(data).digest()[:16]


class ObjectTable:
    """One thread's rows in `chat_objects`, with a cache of the chunks that have been read or written.

    Discard the instance when `Database.get_generation` changes.
    """

    def __init__(self, db: Database, thread_id: str) -> None:
        self.db = db
        self.thread_id = thread_id
        self.chunks_by_key: dict[int, tuple[int, ...]] = {}
        self._keys_by_chunk: dict[tuple[int, ...], int] = {}
        self._last_scanned_key = 0  # the highest key at the last `load_all_chunks`

    def find_key(self, data: bytes, message_id: str | None) -> int | None:
        """Return the key of the object with this `data` and `message_id`, or None if it is not stored."""
        key: int | None = self.get_column_by_hash("key", compute_content_hash(data), message_id)
        return key

    def get_column_by_hash(self, column: str, content_hash: bytes, message_id: str | None = None) -> Any:
        """Return `column` of the object with this `content_hash` and `message_id`, or None if absent."""
        return self.db.fetch_value(
            f"SELECT {column} FROM chat_objects"
            f" WHERE thread_id = ? AND message_id IS ? AND {HASH_PREFIX_SQL} = ? AND hash = ?",
            self.thread_id, message_id, 0 if message_id else content_hash[:1], content_hash,
        )  # fmt: skip

    def store_object(self, encoding: str, data: bytes, message_id: str | None = None) -> int:
        """Insert `data` unless it is already stored under `message_id`, and return its key.

        `encoding` is the row's `type`. An object without a `message_id` is not a version of any message, and
        is excluded from search.
        """
        if (
            key := self.get_column_by_hash("key", content_hash := compute_content_hash(data), message_id)
        ) is None:
            key = self._get_last_key() + 1
            self.db.run_query(
                "INSERT INTO chat_objects (thread_id, message_id, hash, key, type, data)"
                " VALUES (?, ?, ?, ?, ?, ?)",
                self.thread_id, message_id, content_hash, key, encoding, data,
            )  # fmt: skip
        return int(key)

    def fetch_objects(self, keys: Iterable[int]) -> dict[int, tuple[str, bytes]]:
        """Return the encoding and data of each object in `keys`, by key. Missing objects are omitted."""
        rows = self.db.run_query(
            "SELECT key, type, data FROM chat_objects"
            " WHERE thread_id = ? AND key IN (SELECT value FROM json_each(?))",
            self.thread_id,
            json.dumps(list(keys)),
        )
        return {key: (encoding, data) for key, encoding, data in rows}

    def store_chunk(self, keys: tuple[int, ...]) -> int:
        """Store a chunk that contains `keys`, unless it exists, and return the chunk's key."""
        if keys not in self._keys_by_chunk:
            self._cache_chunk(self.store_object("chunk", ormsgpack.packb(keys)), keys)
        return self._keys_by_chunk[keys]

    def carry_full_chunks(self, levels: KeyLevels) -> KeyLevels:
        """Return `levels` with every full group of 64 keys stored as a chunk and carried up one level."""
        new_levels: KeyLevels = []
        carried_keys: list[int] = []
        while carried_keys or len(new_levels) < len(levels):
            keys = [*(levels[len(new_levels)] if len(new_levels) < len(levels) else ()), *carried_keys]
            chunked_count = len(keys) - len(keys) % CHUNK_SIZE
            carried_keys = [
                self.store_chunk(tuple(keys[start : start + CHUNK_SIZE]))
                for start in range(0, chunked_count, CHUNK_SIZE)
            ]
            new_levels.append(keys[chunked_count:])
        return new_levels

    def expand_levels(self, levels: KeyLevels) -> list[int]:
        """Return the keys of a list's items in order. For `levels[1:]`, return its leaf chunks' keys."""
        keys: list[int] = []
        for level in reversed(levels):
            self._load_chunks(keys)
            chunk_keys, keys = keys, []
            for chunk_key in chunk_keys:
                keys += self.chunks_by_key.get(chunk_key, _ERASED_CHUNK)
            keys += level
        return keys

    def get_chunk_at(self, levels: KeyLevels, position: int) -> Sequence[int]:
        """Return the item keys of the leaf chunk, or of the partial tail, that contains `position`."""
        depth = len(levels) - 1
        while depth and position >= (level_item_count := len(levels[depth]) * CHUNK_SIZE**depth):
            position, depth = position - level_item_count, depth - 1
        keys: Sequence[int] = levels[depth]
        for child_depth in range(depth, 0, -1):
            index, position = divmod(position, CHUNK_SIZE**child_depth)
            self._load_chunks([keys[index]])
            keys = self.chunks_by_key.get(keys[index], _ERASED_CHUNK)
        return keys

    def load_all_chunks(self) -> None:
        """Cache all of the thread's chunks, unless no object has been added since the previous call."""
        query = "SELECT key FROM chat_objects WHERE thread_id = ? AND message_id IS NULL AND type = 'chunk'"
        if (last_key := self._get_last_key()) != self._last_scanned_key:
            self._load_chunks(key for (key,) in self.db.run_query(query, self.thread_id))
            self._last_scanned_key = last_key

    def _get_last_key(self) -> int:
        return (
            self.db.fetch_value("SELECT max(key) FROM chat_objects WHERE thread_id = ?", self.thread_id) or 0
        )

    def _load_chunks(self, keys: Iterable[int]) -> None:
        if missing_keys := [key for key in keys if key not in self.chunks_by_key]:
            for key, (_, data) in self.fetch_objects(missing_keys).items():
                self._cache_chunk(key, tuple(ormsgpack.unpackb(data)))

    def _cache_chunk(self, key: int, item_keys: tuple[int, ...]) -> None:
        self.chunks_by_key[key] = item_keys
        self._keys_by_chunk[item_keys] = key
