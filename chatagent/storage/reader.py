"""Read checkpoints as plain data, without importing LangGraph. Messages are decoded on demand."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.database import Database
from chatagent.checkpoint.objects import parse_reference
from chatagent.checkpoint.trace_channels import TRACE_PREFIX
from chatagent.records import Message, Step
from chatagent.storage.catalog import SqlDatabase
from chatagent.storage.decoding import decode_value, to_message, to_message_with_attachments
from chatagent.storage.message_list import MessageList
from chatagent.storage.message_reader import MessageReader
from chatagent.storage.steps import ParsedCheckpoint, parse_checkpoint

# LangGraph discards the writes of an `update_state` that forks. They are stored for the inspector on the new
# checkpoint, in channels with this prefix, which no graph reads.
FORK_WRITE_PREFIX = "__written__:"
_SCOPE_CONDITION = "thread_id = ? AND checkpoint_ns = ?"
_STEP_COLUMNS = "checkpoint_id, parent_checkpoint_id, type, checkpoint, CAST(metadata AS TEXT)"
_MAX_ROWID_SCAN = 1000
_REFERENCE_CARRYING_TYPES = (dict, list, bytes)


class PendingWrite(NamedTuple):
    """A value that a task wrote to a channel, stored on the checkpoint from which the task ran."""

    task_id: str
    task_path: str
    channel: str
    value: Any
    sequence_number: int  # Increases with the time of the write.


class CheckpointReader(MessageReader):
    """Reads the checkpoints and pending writes of one thread in one namespace ("" for the root graph).

    A reader caches messages, so discard it when the store's generation changes.
    """

    _PAGE_SIZE = 500  # Checkpoints per query. Other Python threads can use the connection between pages.
    _WRITES_TABLE, _VALUE_COLUMN = "writes", "value"

    def __init__(self, db: Database, thread_id: str, namespace: str = "") -> None:
        super().__init__(db, thread_id)
        # Has the checkpoints; `db` has the messages. A subclass can replace it.
        self._source: SqlDatabase = db
        self._scope = thread_id, namespace
        self._rebuilt_transcript: tuple[str, list[int | Message]] = "", []

    def for_namespace(self, namespace: str) -> CheckpointReader:
        """Return a reader of the same thread's checkpoints in the subgraph `namespace`."""
        return CheckpointReader(self.db, self.thread_id, namespace)

    def is_any_deleted(self, checkpoint_ids: Collection[str]) -> bool:
        """Return whether another program has deleted any of `checkpoint_ids`.

        This is always false for chatagent's SQLite tables, where a deletion changes the generation instead.
        """
        return False

    def get_latest_id(self) -> str | None:
        """Return the greatest checkpoint ID, or None if there are no checkpoints."""
        return (
            self._source.fetch_value(
                f"SELECT max(checkpoint_id) FROM checkpoints WHERE {_SCOPE_CONDITION}", *self._scope
            )
            or None
        )

    def iter_steps_after(self, row_number: int) -> Iterator[tuple[int, Step]]:
        """Yield (row number, step) for each checkpoint after `row_number`; 0 yields all of them.

        The order is insertion order, which does not depend on the clock.
        """
        return ((rowid, self._parse_step_row(*row)) for rowid, *row in self._iter_rows_after(row_number))

    def iter_checkpoints(self) -> Iterator[ParsedCheckpoint]:
        """Yield every checkpoint's step and channel values, in insertion order."""
        return (self._parse_checkpoint_row(*row) for _, *row in self._iter_rows_after(0))

    def load_checkpoint(self, checkpoint_id: str) -> tuple[Step, dict[str, Any]] | None:
        """Return a checkpoint's step and channel values, with references unresolved, or None if absent."""
        query = f"SELECT {_STEP_COLUMNS} FROM checkpoints WHERE {_SCOPE_CONDITION} AND checkpoint_id = ?"
        return next(
            (
                self._parse_checkpoint_row(*row)
                for row in self._source.run_query(query, *self._scope, checkpoint_id)
            ),
            None,
        )

    def load_step(self, checkpoint_id: str) -> Step | None:
        """Return a checkpoint's step, or None if absent. This can be faster than `load_checkpoint`."""
        query = f"SELECT {_STEP_COLUMNS} FROM checkpoints WHERE {_SCOPE_CONDITION} AND checkpoint_id = ?"
        return next(
            (
                self._parse_step_row(*row)
                for row in self._source.run_query(query, *self._scope, checkpoint_id)
            ),
            None,
        )

    def is_tip(self, checkpoint_id: str) -> bool:
        """Return whether the checkpoint has no children."""
        return self.get_first_child_id(checkpoint_id) is None

    def get_first_child_id(self, checkpoint_id: str) -> str | None:
        """Return the ID of the checkpoint's earliest written child, or None if it has no children."""
        query = f"SELECT rowid FROM checkpoints WHERE {_SCOPE_CONDITION} AND checkpoint_id = ?"
        rowid = self._source.fetch_value(query, *self._scope, checkpoint_id)
        if rowid is None:
            return None
        condition = self._build_later_rows_condition(rowid)
        children_sql = f"FROM checkpoints WHERE {condition} AND parent_checkpoint_id = ?"
        return (
            self._source.fetch_value(
                f"SELECT checkpoint_id, min(+rowid) {children_sql}", *self._scope, checkpoint_id
            )
            or None
        )

    def load_writes(self, checkpoint_id: str, channel: str | None = None) -> list[PendingWrite]:
        """Return the checkpoint's pending writes, in the order that LangGraph applies them.

        With `channel`, return only that channel's writes. Without it, trace channels are excluded.
        """
        return [
            PendingWrite(
                task_id,
                task_path,
                name,
                self._decode_channel_value(encoding, data, name, checkpoint_id),
                rowid,
            )
            for task_id, task_path, name, encoding, data, rowid in self._query_writes(checkpoint_id, channel)
        ]

    def _query_writes(self, checkpoint_id: str, channel: str | None) -> list[Any]:
        """Return the (task ID, task path, channel, encoding, data, write order) rows for `load_writes`."""
        channel_condition = "channel = ?" if channel else "instr(channel, ?) != 1"
        return self._source.run_query(
            f"SELECT task_id, task_path, channel, type, value, rowid FROM writes WHERE {_SCOPE_CONDITION}"
            f" AND checkpoint_id = ? AND {channel_condition} ORDER BY task_path, task_id, idx",
            *self._scope, checkpoint_id, channel or TRACE_PREFIX,
        )  # fmt: skip

    def load_channel_writes(self, channel: str) -> list[tuple[str, Any]]:
        """Return (checkpoint ID, value) for every write to `channel` on any branch."""
        rows = self._source.run_query(
            f"SELECT checkpoint_id, type, {self._VALUE_COLUMN} FROM {self._WRITES_TABLE}"
            f" WHERE {_SCOPE_CONDITION} AND channel = ?",
            *self._scope, channel,
        )  # fmt: skip
        return [
            (checkpoint_id, self._decode_channel_value(encoding, data, channel, checkpoint_id))
            for checkpoint_id, encoding, data in rows
        ]

    def load_producing_writes(
        self, step: Step, is_first_child: bool, load_writes: Callable[[str], list[PendingWrite]] | None = None
    ) -> list[PendingWrite]:
        """Return the writes that produced the checkpoint `step`.

        Args:
            step: The checkpoint. If it is a fork, it stores these writes itself.
            is_first_child: Whether `step` is its parent's first child. A parent's pending writes produced
                only its first child.
            load_writes: Replaces `self.load_writes`, for a caller that caches the results.
        """
        load_writes = load_writes or self.load_writes
        fork_writes = [
            write._replace(channel=write.channel.removeprefix(FORK_WRITE_PREFIX))
            for write in load_writes(step.id)
            if write.channel.startswith(FORK_WRITE_PREFIX)
        ]
        if fork_writes or not is_first_child or step.source == "fork":
            return fork_writes
        # If `update_state` followed a failed superstep, the parent also has the writes of that superstep's
        # finished tasks, which did not produce `step`.
        parent_writes = load_writes(step.parent or "")
        return [
            write
            for write in parent_writes
            if langgraph_compat.is_state_channel(write.channel)
            and (step.source == "loop" or not write.task_path.startswith(langgraph_compat.TASK_PATH_PREFIX))
        ]

    def resolve_references(self, value: Any) -> Any:
        """Return `value` with every nested reference replaced by its message, string or message list."""
        if not isinstance(value, _REFERENCE_CARRYING_TYPES):
            return value
        if isinstance(value, dict):
            return {key: self.resolve_references(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.resolve_references, value))
        target = parse_reference(value)
        if isinstance(target, int):
            item = decode_value(*self.objects.fetch_objects([target])[target])
            return to_message_with_attachments(self.objects, item) if isinstance(item, dict) else item
        return value if target is None else self.to_message_list(value)

    def to_message_list(self, value: Any) -> MessageList:
        """Convert a channel value or a write, with referenced or inline messages, to a `MessageList`."""
        target = parse_reference(value)
        if isinstance(target, list):
            return MessageList(self, levels=target)
        items = value if isinstance(value, list) else [] if value is None else [value]
        return MessageList(
            self, [parse_reference(item) or to_message(self.resolve_references(item)) for item in items]
        )

    def load_transcript(self, step: Step | None, values: dict[str, Any]) -> MessageList:
        """Return the `messages` channel of the checkpoint with `step` and the channel `values`."""
        is_delta_channel = step is not None and step.message_count is None
        return (
            self._rebuild_delta_transcript(step)
            if step and is_delta_channel
            else self.to_message_list(values.get("messages"))
        )

    def load_state(self, step: Step | None, channel_values: dict[str, Any]) -> dict[str, Any]:
        """Return a checkpoint's resolved state channels: `messages` first, if present, then by name."""
        channel_names = sorted(
            filter(langgraph_compat.is_state_channel, channel_values.keys() - {"messages"})
        )
        values = {name: self.resolve_references(channel_values[name]) for name in channel_names}
        values |= (
            {name: self._load_delta_channel(step, name) for name in step.delta_channels if name != "messages"}
            if step
            else {}
        )
        has_messages = "messages" in channel_values or (step and step.message_count is None)
        return {"messages": self.load_transcript(step, channel_values), **values} if has_messages else values

    def read_marks(self, checkpoint_id: str | None) -> tuple[Mapping[str, str], MessageList]:
        """Return the built-in graph's `settings.marks` as a checkpoint stores them, and its transcript."""
        step, values = self.load_checkpoint(checkpoint_id or "") or (None, {})
        settings = values.get("settings")
        marks = settings.get("marks") if isinstance(settings, dict) else None
        return marks if isinstance(marks, dict) else {}, self.load_transcript(step, values)

    def load_graph_input(self, checkpoint_id: str) -> Any:
        """Return the graph's input at a checkpoint that starts a turn, or None at any other checkpoint."""
        _, channel_values = self.load_checkpoint(checkpoint_id) or (None, {})
        return self.resolve_references(channel_values.get(langgraph_compat.START))

    def load_messages_at(self, checkpoint_id: str | None) -> MessageList:
        """Return the transcript at `checkpoint_id`, which is empty if there is no such checkpoint."""
        return self.load_transcript(*(self.load_checkpoint(checkpoint_id or "") or (None, {})))

    def _rebuild_delta_transcript(self, step: Step) -> MessageList:
        """Rebuild a `DeltaChannel` transcript by upserting the later writes into its last snapshot.

        The previous result is cached, and serves as the snapshot if it belongs to an ancestor of `step`.
        """
        ancestor_ids: list[str] = []
        base_items: list[int | Message] = []
        current: Step | None = step
        while current and current.id != self._rebuilt_transcript[0]:
            current, values = self.load_checkpoint(current.parent or "") or (None, {})
            ancestor_ids += [current.id] if current else []
            if "messages" in values:
                base_items = self.to_message_list(values["messages"]).items
                break
        else:
            base_items = self._rebuilt_transcript[1] if current else []
        base_messages = MessageList(self, base_items)
        items_by_id = {
            message_id or object(): item
            for message_id, item in zip(base_messages.ids, base_items, strict=True)
        }
        for write in (
            write
            for ancestor_id in reversed(ancestor_ids)
            for write in self.load_writes(ancestor_id, "messages")
        ):
            written_messages = self.to_message_list(write.value)
            for item, message in zip(written_messages.items, written_messages, strict=True):
                if message.type != "remove":
                    items_by_id[message.id or object()] = item
                elif items_by_id.pop(message.id, None) is None and message.id == "__remove_all__":
                    items_by_id.clear()
        self._rebuilt_transcript = step.id, list(items_by_id.values())
        return MessageList(self, self._rebuilt_transcript[1])

    def _load_delta_channel(self, step: Step, channel: str) -> dict[str, Any]:
        """Return a `DeltaChannel`'s last snapshot and later writes, which only its reducer can combine."""
        writes: list[Any] = []
        current: Step | None = step
        values: dict[str, Any] = {}
        while current and channel not in values:
            current, values = self.load_checkpoint(current.parent or "") or (None, {})
            writes[:0] = [write.value for write in self.load_writes(current.id, channel)] if current else []
        return dict(self.resolve_references({"snapshot": values.get(channel), "writes_since": writes}))

    def find_subgraph_checkpoints(self, id_suffix: str) -> list[tuple[str, str]]:
        """Return (namespace, ID) for each subgraph checkpoint whose ID ends in `id_suffix`, oldest first."""
        return self._source.run_query(
            "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ? AND checkpoint_ns > ''"
            " AND substr(checkpoint_id, length(checkpoint_id) + 1 - ?) = ? ORDER BY checkpoint_id",
            self.thread_id, len(id_suffix), id_suffix,
        )  # fmt: skip

    def _iter_rows_after(self, row_number: int) -> Iterator[Any]:
        """Yield the rowid and `_STEP_COLUMNS` of each checkpoint after `row_number`, in pages."""
        condition = self._build_later_rows_condition(row_number)
        query = f"SELECT rowid FROM checkpoints WHERE {condition} ORDER BY +rowid"
        rows = self._source.run_query(query, *self._scope)
        for start in range(0, len(rows), self._PAGE_SIZE):
            yield from self._source.run_query(
                f"SELECT rowid, {_STEP_COLUMNS} FROM checkpoints"
                " WHERE rowid IN (SELECT value FROM json_each(?)) ORDER BY rowid",
                json.dumps([rowid for (rowid,) in rows[start : start + self._PAGE_SIZE]]),
            )

    def _build_later_rows_condition(self, row_number: int) -> str:
        """Return a SQL condition for this reader's checkpoints after `row_number`.

        A unary `+` disables an index: SQLite scans the rowid range if it is short, and otherwise uses the
        index on the thread ID.
        """
        max_rowid = self._source.fetch_value("SELECT max(rowid) FROM checkpoints") or 0
        return (
            f"rowid > {row_number} AND +{_SCOPE_CONDITION}"
            if row_number and max_rowid - row_number < _MAX_ROWID_SCAN
            else f"+rowid > {row_number} AND {_SCOPE_CONDITION}"
        )

    def _parse_checkpoint_row(
        self, checkpoint_id: str, parent_id: str | None, encoding: str, data: bytes, metadata: Any
    ) -> ParsedCheckpoint:
        return parse_checkpoint(
            checkpoint_id, parent_id, decode_value(encoding, data), json.loads(metadata or "{}")
        )

    def _parse_step_row(
        self, checkpoint_id: str, parent_id: str | None, encoding: str, data: bytes, metadata: Any
    ) -> Step:
        return self._parse_checkpoint_row(checkpoint_id, parent_id, encoding, data, metadata)[0]

    def _decode_channel_value(self, encoding: str, data: bytes, channel: str, checkpoint_id: str) -> Any:
        """Decode a stored value. `channel` and `checkpoint_id` are for subclasses that mirror messages."""
        return decode_value(encoding, data)
