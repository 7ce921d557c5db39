"""Scan the raw rows of the SQLite tables, for code such as erasure that must inspect all stored data.

An *object* is a row of `chat_objects`: a message, an attachment or a long string, stored once per thread
under an integer *key*. Checkpoints and writes contain references to keys instead of the values. A *chunk* is
an object that lists 64 keys, from which long lists are built. docs/storage.md describes the format.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import ormsgpack

from chatagent.checkpoint import attachments
from chatagent.checkpoint.database import Database
from chatagent.checkpoint.objects import REFERENCE_MARKER, ObjectReference, ObjectTable, parse_reference
from chatagent.checkpoint.schema import CITATION_MARKER, HAS_CITATION_SQL, VALUE_COLUMNS
from chatagent.checkpoint.trace_channels import FILE_VERSION

# The pseudo-channel of a system prompt that is long enough to be stored as a separate object.
SYSTEM_PROMPT_CHANNEL = "settings.system"
TRACE_ONLY_CHANNEL = "aside"  # The pseudo-channel of a message that only a trace references.
_REFERENCE_PREFIX_PATTERN = re.compile(re.escape(REFERENCE_MARKER))
_STRING_HEADER_PATTERN = rb"(?:[\xa0-\xbf]|\xd9.|\xda..)"  # MessagePack fixstr, str 8 and str 16.
_EXTENSION_HEADERS = (b"\xc7", b"\xc8", b"\xc9")  # MessagePack ext 8, ext 16 and ext 32.


class StoredRow(NamedTuple):
    """An undecoded row of `checkpoints`, `writes` or `chat_objects`.

    Attributes:
        encoding: The serializer's type tag for `data`.
        checkpoint_id: The ID of the checkpoint, or of the checkpoint that a write is stored on. Empty in a
            subgraph and for an object.
        channel: A write's channel. For an object: `SYSTEM_PROMPT_CHANNEL`, `TRACE_ONLY_CHANNEL`,
            `FILE_VERSION` or "". Only `iter_thread_rows` sets this field and `checkpoint_id`.
    """

    table: str
    rowid: int
    thread_id: str
    encoding: str
    data: bytes
    checkpoint_id: str = ""
    channel: str = ""


def iter_thread_rows(db: Database, thread_id: str) -> Iterator[StoredRow]:
    """Yield all of a thread's rows in insertion order: each checkpoint, followed by its writes.

    An object is yielded just before the first checkpoint or group of writes that references it. Unreferenced
    objects and orphaned writes come last. Chunks and attachments are not yielded as rows.
    """
    root_id_sql = "iif(checkpoint_ns = '', checkpoint_id, '')"
    writes_by_checkpoint: dict[tuple[str, str], list[StoredRow]] = defaultdict(list)
    for namespace, checkpoint_id, *row in db.run_query(
        f"SELECT checkpoint_ns, checkpoint_id, rowid, thread_id, type, value, {root_id_sql}, channel"
        " FROM writes WHERE thread_id = ? ORDER BY +rowid",
        thread_id,
    ):
        writes_by_checkpoint[namespace, checkpoint_id].append(StoredRow("writes", *row))
    objects_query = (
        "SELECT key, id, message_id IS NULL FROM chat_objects"
        f" WHERE thread_id = ? AND type NOT IN ('chunk', '{attachments.OBJECT_TYPE}')"
    )
    unvisited_objects = {
        key: (has_no_id, rowid) for key, rowid, has_no_id in db.run_query(objects_query, thread_id)
    }
    key_finder = KeyFinder(ObjectTable(db, thread_id))

    def iter_object_rows(
        keys: Iterable[int], referencing_rows: Sequence[StoredRow] = ()
    ) -> Iterator[StoredRow]:
        """Yield the unvisited objects among `keys`, classified by how `referencing_rows` use them."""
        for has_no_id, rowid, key in sorted(
            (*unvisited_objects.pop(key), key) for key in keys if key in unvisited_objects
        ):
            row = _read_row(db, "chat_objects", rowid)
            system_prompt_entry = (
                ormsgpack.packb({"system": bytes(ObjectReference.from_target(key))})[1:]
                if has_no_id
                else None
            )
            is_system_prompt = system_prompt_entry and any(
                system_prompt_entry in holder.data for holder in referencing_rows
            )
            is_trace_only = has_no_id and row.encoding == "msgpack" and row.data[:1] in _EXTENSION_HEADERS
            is_file_version = any(
                holder.channel == FILE_VERSION and bytes(ObjectReference.from_target(key)) in holder.data
                for holder in referencing_rows
            )
            channel = (
                SYSTEM_PROMPT_CHANNEL
                if is_system_prompt
                else TRACE_ONLY_CHANNEL
                if is_trace_only
                else FILE_VERSION
                if is_file_version
                else ""
            )
            yield row._replace(channel=channel)

    for (rowid,) in db.run_query(
        "SELECT rowid FROM checkpoints WHERE thread_id = ? ORDER BY +rowid", thread_id
    ):
        ((namespace, checkpoint_id, *row),) = db.run_query(
            f"SELECT checkpoint_ns, checkpoint_id, rowid, thread_id, type, checkpoint, {root_id_sql}"
            " FROM checkpoints WHERE rowid = ?",
            rowid,
        )
        for row_group in (
            [StoredRow("checkpoints", *row)],
            writes_by_checkpoint.pop((namespace, checkpoint_id), []),
        ):
            yield from iter_object_rows(
                [
                    key
                    for group_row in row_group
                    for key in key_finder.find_new_keys(find_references(group_row))
                ],
                row_group,
            )
            yield from row_group
    yield from iter_object_rows(list(unvisited_objects))
    yield from (row for orphaned_writes in writes_by_checkpoint.values() for row in orphaned_writes)


def find_rows_containing(
    db: Database, patterns: Sequence[bytes], thread_id: str | None = None
) -> Iterator[StoredRow]:
    """Yield the rows whose data contains any of `patterns`, in `thread_id` or, if None, in all threads."""
    for table, column in VALUE_COLUMNS.items():
        contains_condition = " OR ".join([f"instr({column}, ?)"] * len(patterns))
        condition, parameters = (
            (f"thread_id = ? AND ({contains_condition})", [thread_id, *patterns])
            if thread_id
            else (contains_condition, patterns)
        )
        for (rowid,) in db.run_query(f"SELECT rowid FROM {table} WHERE {condition}", *parameters):
            yield _read_row(db, table, rowid)


def find_rows_citing(db: Database, message_ids: Collection[str]) -> Iterator[StoredRow]:
    """Yield the rows, in any thread, with a recalled passage that may quote one of `message_ids`."""
    if not message_ids:
        return
    prefix_length = min(len(message_id.encode()) for message_id in message_ids)
    id_prefixes = {message_id.encode()[:prefix_length] for message_id in message_ids}
    citation_pattern = re.compile(
        re.escape(CITATION_MARKER) + _STRING_HEADER_PATTERN + b"#(.{%d})" % prefix_length, re.DOTALL
    )
    for table, has_citation_condition in HAS_CITATION_SQL.items():
        query = f"SELECT rowid, thread_id, type, {VALUE_COLUMNS[table]} FROM {table}"
        for row in db.connection.execute(f"{query} WHERE {has_citation_condition}"):
            if not id_prefixes.isdisjoint(citation_pattern.findall(row[-1])):
                yield StoredRow(table, *row)


def _read_row(db: Database, table: str, rowid: int) -> StoredRow:
    """Read one row of `table`. A message's attached texts are inlined, but its images are not."""
    query = f"SELECT thread_id, type, {VALUE_COLUMNS[table]} FROM {table} WHERE rowid = ?"
    ((thread_id, encoding, data),) = db.run_query(query, rowid)
    if table == "chat_objects" and encoding == "msgpack":
        data = attachments.inline_attachments(
            ObjectTable(db, thread_id), data, convert_image=lambda image: image.reference
        )
    return StoredRow(table, rowid, thread_id, encoding, data)


def find_references(row: StoredRow) -> Iterator[bytes]:
    """Yield the object references in `row` by scanning its bytes, without decoding it.

    Text cannot produce a false match, because a reference's first byte (0xC1) never occurs in UTF-8.
    """
    if row.encoding == "bytes" and row.data.startswith(REFERENCE_MARKER):
        yield row.data
    for match in _REFERENCE_PREFIX_PATTERN.finditer(row.data) if row.encoding == "msgpack" else ():
        start = match.start()
        if row.data[start - 3] == 0xC5:  # 0xC5 and 0xC4 are MessagePack's bin 16 and bin 8 headers.
            yield row.data[start : start + int.from_bytes(row.data[start - 2 : start])]
        elif row.data[start - 2] == 0xC4:
            yield row.data[start : start + row.data[start - 1]]


class KeyFinder:
    """Expands references to object keys, visiting each chunk once even if many lists share it.

    Attributes:
        seen_keys: Every key reached so far, including the keys of chunks.
    """

    def __init__(self, objects: ObjectTable) -> None:
        self._objects = objects
        self.seen_keys: set[int] = set()

    def find_new_keys(self, references: Iterable[bytes]) -> set[int]:
        """Return the non-chunk keys that `references` reach and that no earlier call has returned."""
        new_keys: set[int] = set()
        for target in map(parse_reference, references):
            keys: set[int] = set()
            for depth, keys_at_depth in reversed(
                list(enumerate([[target]] if isinstance(target, int) else target))
            ):
                keys = keys.union(keys_at_depth) - self.seen_keys
                self.seen_keys |= keys
                if depth:
                    keys = set(self._objects.expand_levels([[], list(keys)]))
            new_keys |= keys
        return new_keys
