"""Exports threads in chatagent's native JSON format, without importing LangChain.

The format contains every checkpoint of every branch. Each message is listed once per thread, and checkpoints
refer to it by index.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from chatagent.history.tree import CheckpointTree
from chatagent.history.view import ThreadView
from chatagent.interchange.native_format import FORMAT_VERSION, MESSAGE_CHANNELS
from chatagent.interchange.portable_metadata import select_portable_metadata
from chatagent.records import Message, Step
from chatagent.storage.file_records import FileRecord, load_file_records
from chatagent.storage.message_list import MessageList
from chatagent.storage.reader import CheckpointReader
from chatagent.text import count_common_prefix

_STEP_FIELDS = ("id", "parent", "created_at", "source", "action", "action_id", "target", "next")


def serialize_threads(threads: Sequence[ThreadView]) -> Iterator[str]:
    """Yield, in chunks, a JSON array with one object per thread."""
    yield "["
    for index, thread in enumerate(threads):
        yield ",\n" * bool(index)
        yield from _serialize_thread(thread)
    yield "]\n"


def _serialize_thread(thread: ThreadView) -> Iterator[str]:
    """Yield the thread's JSON object in chunks, so that only one message's images are in memory at a time."""
    head, entries = thread.head, _CheckpointEntries(thread.reader)
    columns = {name: thread.catalog.get_column(thread.id, name) for name in ("name", "title", "updated_at")}
    details = select_portable_metadata(thread.metadata).to_json()
    header = {"chatagent": FORMAT_VERSION, "id": thread.id, **columns, "head": head, "details": details}
    yield _encode_json(header).removesuffix("}") + ', "checkpoints": ['
    yield from _separate_with_commas(map(_encode_json, entries))
    yield '], "messages": ['
    yield from _separate_with_commas(_encode_json(message.fields) for message in entries.get_messages())
    yield "]}"


class _CheckpointEntries:
    """An iterable of a thread's checkpoints as entries of the native format.

    Iteration assigns each message an index when it first occurs.
    """

    def __init__(self, reader: CheckpointReader) -> None:
        self._reader = reader
        # Cached because a checkpoint's writes are loaded again for its child, which usually comes next.
        self._load_writes = lru_cache(maxsize=3)(reader.load_writes)
        self._message_indexes: dict[int | Message, int] = {}
        self._file_records = defaultdict[str, list[FileRecord]](list)  # by checkpoint ID
        for record in load_file_records(reader):
            self._file_records[record.checkpoint].append(record)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        reader, tree = self._reader, CheckpointTree()
        # The ID and values of the previous checkpoint, which is usually the parent of the next.
        previous: tuple[str | None, dict[str, Any]] = None, self._load_values(None, {})
        for stored_step, stored_values in reader.iter_checkpoints():
            tree.add_step(stored_step)
            step = tree.steps[stored_step.id]
            if previous[0] != step.parent:
                previous = (
                    step.parent,
                    self._load_values(*reader.load_checkpoint(step.parent or "") or (None, {})),
                )
            parent_values, values = previous[1], self._load_values(step, stored_values)
            yield self._build_entry(step, parent_values, values, tree.is_first_child(step))
            previous = step.id, values

    def get_messages(self) -> MessageList:
        """Return the messages that the entries refer to, in index order. Call it after iterating."""
        return MessageList(self._reader, list(self._message_indexes))

    def _build_entry(
        self, step: Step, parent_values: dict[str, Any], values: dict[str, Any], is_first_child: bool
    ) -> dict[str, Any]:
        """Return the entry for `step`: its message lists as splices of the parent's, its writes and state."""
        reader = self._reader
        entry = {key: getattr(step, key) for key in _STEP_FIELDS}
        message_channels = [name for name in MESSAGE_CHANNELS if isinstance(values.get(name), MessageList)]
        entry["as_node"] = step.node
        entry["changes"] = {
            name: splice
            for name in message_channels
            if (splice := self._compute_splice(parent_values.get(name), values[name])) is not None
        }
        entry["writes"] = [
            self._encode_write(write.channel, reader.resolve_references(write.value))
            for write in reader.load_producing_writes(step, is_first_child, self._load_writes)
        ]
        if delta_channels := [name for name in step.delta_channels if name != "messages"]:
            entry["deltas"] = {
                name: [
                    reader.resolve_references(write.value)
                    for write in reader.load_writes(step.parent or "", name)
                ]
                for name in delta_channels
            }
        # A file record is exported with the step that its write produced, which is also how it is pruned.
        records = self._file_records.get(step.parent or "", []) if is_first_child else []
        if step.id in self._file_records and reader.is_tip(step.id):
            records = records + self._file_records[step.id]
        if records:
            entry["files"] = [reader.resolve_references(vars(record)) for record in records]
        entry["state"] = {name: value for name, value in values.items() if name not in message_channels}
        return entry

    def _encode_write(self, channel: str, value: Any) -> dict[str, Any]:
        if isinstance(value, MessageList):
            return {"channel": channel, "put": self._assign_indexes(value.items)}
        return {"channel": channel, "value": value}

    def _compute_splice(self, old: Any, new: MessageList) -> dict[str, Any] | None:
        """Return the splice that transforms the list `old` into `new`, or None if nothing changed."""
        if not isinstance(old, MessageList):
            return {"from": 0, "to": 0, "put": self._assign_indexes(new.items)}
        if new.starts_with(old):
            added = new[len(old) :].items
            return {"from": len(old), "to": len(old), "put": self._assign_indexes(added)} if added else None
        start = count_common_prefix(old.items, new.items)
        suffix_length = count_common_prefix(old.items[start:][::-1], new.items[start:][::-1])
        return {
            "from": start,
            "to": len(old) - suffix_length,
            "put": self._assign_indexes(new.items[start : len(new) - suffix_length]),
        }

    def _assign_indexes(self, items: Sequence[int | Message]) -> list[int]:
        """Return the export index of each message or object key, assigning the next index to a new one."""
        return [self._message_indexes.setdefault(item, len(self._message_indexes)) for item in items]

    def _load_values(self, step: Step | None, stored_values: dict[str, Any]) -> dict[str, Any]:
        """Return the channel values of `step`, without any DeltaChannel other than `messages`.

        Such channels are exported as writes, because only the graph that defines them can reduce the writes
        to a value.
        """
        values = {"messages": MessageList(self._reader)} | self._reader.load_state(step, stored_values)
        for name in step.delta_channels if step else ():
            if name != "messages":
                del values[name]
        return values


def _separate_with_commas(texts: Iterator[str]) -> Iterator[str]:
    for index, text in enumerate(texts):
        yield ", " + text if index else text


def _to_json_value(value: Any) -> Any:
    """Convert a value that `json` cannot encode, falling back to its `repr`."""
    if isinstance(value, Message):
        return value.fields
    return list(value) if isinstance(value, MessageList) else repr(value)


_encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=_to_json_value).encode
