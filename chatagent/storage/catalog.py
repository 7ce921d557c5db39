"""The catalog of threads: their names, metadata and heads, and each head's undo and redo history."""

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

from chatagent.errors import ChatError
from chatagent.records import PartialReply, ThreadInfo
from chatagent.storage.left_out_versions import LeftOutVersions
from chatagent.storage.metadata import ThreadMetadata

_NEXT_USE_COUNTER_SQL = "(SELECT coalesce(max(used), 0) + 1 FROM chat_threads)"
_THREAD_INFO_SQL = (
    "SELECT id, coalesce(name, nullif(title, ''), id), updated_at, message_count, details FROM chat_threads"
)


class SqlDatabase(Protocol):
    """The operations that SQLite and PostgreSQL connections share. Queries use `?` placeholders."""

    def run_query(self, sql: str, *parameters: Any) -> list[Any]:
        """Execute `sql` and return all result rows."""

    def fetch_value(self, sql: str, *parameters: Any) -> Any:
        """Return the first column of the first result row, or None if there are no rows."""

    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists."""

    def transaction(self) -> AbstractContextManager[Any]:
        """Open a write transaction, or join the transaction that is already open."""

    def hold_lock(self, name: str, timeout: float) -> AbstractContextManager[None]:
        """Hold the cross-process lock `name`. Raises `TimeoutError` after waiting `timeout` seconds."""


class HeadMove(NamedTuple):
    """An entry in a thread's undo history.

    Attributes:
        action: The label of the action that moved the head.
        other_head: The checkpoint ID that undoing the move, or redoing an undone move, makes the head.
    """

    action: str
    other_head: str


def generate_thread_id() -> str:
    """Return a random thread ID of 12 hexadecimal digits."""
    return uuid.uuid4().hex[-12:]


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format."""
    return datetime.now(UTC).isoformat()


class Catalog:
    """Reads and writes the `chat_threads` and `chat_moves` tables of `db`."""

    def __init__(self, db: SqlDatabase) -> None:
        self.db = db

    def ensure_thread(self, thread_id: str, created_at: str | None = None) -> None:
        """Insert a row for `thread_id` unless it has one. `created_at` defaults to the current time."""
        self.db.run_query(
            "INSERT INTO chat_threads (id, updated_at) VALUES (?, ?) ON CONFLICT DO NOTHING",
            thread_id,
            created_at or get_timestamp(),
        )

    def list_threads(self, limit: int = 2**62, offset: int = 0, matching: str = "") -> list[ThreadInfo]:
        """Return a page of threads, most recently updated first.

        `matching` is a case-insensitive filter: a substring of the name, or `#` followed by a tag.
        """
        if matching:  # Filter in Python, because SQLite case-folds only ASCII.
            pattern = matching.casefold()
            matches = [
                info
                for info in self.list_threads()
                if pattern in " #".join([info.name, *info.tags]).casefold()
            ]
            return matches[offset : offset + limit]
        rows = self.db.run_query(
            f"{_THREAD_INFO_SQL} ORDER BY updated_at DESC, id LIMIT ? OFFSET ?", limit, offset
        )
        return list(map(_to_thread_info, rows))

    def count_threads(self, matching: str = "") -> int:
        """Count the threads that `list_threads` returns for the filter `matching`."""
        return (
            len(self.list_threads(matching=matching))
            if matching
            else self.db.fetch_value("SELECT count(*) FROM chat_threads")
        )

    def get_thread_info(self, thread_id: str) -> ThreadInfo | None:
        """Return the thread's listing entry, or None if the thread does not exist."""
        return next(
            map(_to_thread_info, self.db.run_query(f"{_THREAD_INFO_SQL} WHERE id = ?", thread_id)), None
        )

    def get_last_used_id(self) -> str | None:
        """Return the ID of the most recently used thread, or None if there are no threads."""
        query = "SELECT id FROM chat_threads ORDER BY used DESC, updated_at DESC LIMIT 1"
        return self.db.fetch_value(query) or None

    def find_thread_id(self, reference: str) -> str | None:
        """Return the ID of the thread whose ID, name or title (tried in that order) is `reference`.

        The title of a named thread is not matched. The result is None if no thread matches.

        Raises:
            ChatError: Several threads match.
        """
        for condition in ("id = ?", "name = ?", "name IS NULL AND title = ?"):
            thread_ids = [
                thread_id
                for (thread_id,) in self.db.run_query(
                    f"SELECT id FROM chat_threads WHERE {condition}", reference
                )
            ]
            if len(thread_ids) > 1:
                raise ChatError(
                    f"Several threads have the title {reference!r}.",
                    f"Use an ID: {', '.join(thread_ids[:5])}.",
                )
            if thread_ids:
                return str(thread_ids[0])
        return None

    def create_thread(self, name: str) -> str:
        """Create a thread called `name` and return its ID, or the ID of an existing thread of that name.

        Another process may have created the thread since the caller looked it up.
        """
        with self.db.transaction():
            self.db.run_query(
                "INSERT INTO chat_threads (id, name, updated_at) VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
                generate_thread_id(),
                name,
                get_timestamp(),
            )
            return str(self.get_id_by_name(name))

    def get_id_by_name(self, name: str) -> str | None:
        """Return the ID of the thread called `name`, or None. Titles are not matched."""
        return self.db.fetch_value("SELECT id FROM chat_threads WHERE name = ?", name) or None

    def get_column(self, thread_id: str, name: str) -> Any:
        """Return column `name` of the thread's `chat_threads` row, or None if there is no such row."""
        return self.db.fetch_value(f"SELECT {name} FROM chat_threads WHERE id = ?", thread_id)

    def set_columns(self, thread_id: str, **values: Any) -> None:
        """Set columns of the thread's `chat_threads` row, inserting the row if it does not exist."""
        row = {"updated_at": get_timestamp(), **values}
        assignments = ", ".join(f"{name} = excluded.{name}" for name in values)
        with self.db.transaction():
            self.db.run_query(
                f"INSERT INTO chat_threads (id, {', '.join(row)}) VALUES (?{', ?' * len(row)})"
                f" ON CONFLICT (id) DO UPDATE SET {assignments}",
                thread_id, *row.values(),
            )  # fmt: skip

    def get_metadata(self, thread_id: str) -> ThreadMetadata:
        """Return a copy of the thread's metadata, which is empty if the thread does not exist."""
        return ThreadMetadata.from_json(json.loads(self._read_metadata_json(thread_id)))

    @contextmanager
    def edit_metadata(self, thread_id: str) -> Iterator[ThreadMetadata]:
        """Yield the metadata in a transaction, and save it if the block changed it. Do not nest these."""
        with self.db.transaction():
            stored_json = self._read_metadata_json(thread_id)
            metadata = ThreadMetadata.from_json(json.loads(stored_json))
            yield metadata
            if metadata.to_json() != json.loads(stored_json):
                self.save_metadata(thread_id, metadata)

    def save_metadata(self, thread_id: str, metadata: ThreadMetadata) -> None:
        """Replace all of the thread's metadata."""
        self.set_columns(thread_id, details=json.dumps(metadata.to_json(), ensure_ascii=False))

    def _read_metadata_json(self, thread_id: str) -> str:
        return self.get_column(thread_id, "details") or "{}"

    def save_left_out(self, thread_id: str, left_out: LeftOutVersions) -> None:
        """Store `left_out` in the thread's metadata if it has changed."""
        if left_out.has_changed:
            with self.edit_metadata(thread_id) as metadata:
                metadata.left_out = left_out.statuses

    def save_partial_replies(
        self, thread_id: str, checkpoint_id: str, replies: Sequence[PartialReply]
    ) -> None:
        """Store the text that has streamed after `checkpoint_id`. Empty `replies` delete the entry."""
        with self.edit_metadata(thread_id) as metadata:
            if replies:
                metadata.partial_replies[checkpoint_id] = list(map(list, replies))
            else:
                metadata.partial_replies.pop(checkpoint_id, None)

    def has_checkpoints(self, thread_id: str) -> bool:
        """Return whether the thread has at least one checkpoint."""
        return bool(self.db.run_query("SELECT 1 FROM checkpoints WHERE thread_id = ? LIMIT 1", thread_id))

    def mark_used(self, thread_id: str) -> None:
        """Make the thread the most recently used. A counter orders uses, as the clock can be set back."""
        if self.get_last_used_id() != thread_id:
            with self.db.transaction():
                self.db.run_query(
                    f"UPDATE chat_threads SET used = {_NEXT_USE_COUNTER_SQL} WHERE id = ?", thread_id
                )

    def move_head(
        self, thread_id: str, head: str, message_count: int, undo_move: HeadMove | None = None
    ) -> None:
        """Set the thread's head to the checkpoint ID `head`, which has `message_count` messages.

        Every head move goes through this method. Pass `undo_move` to make the move undoable.
        """
        with self.db.transaction():
            self.set_columns(thread_id, head=head, message_count=message_count, updated_at=get_timestamp())
            if undo_move:
                self.record_move(thread_id, undo_move)

    def record_move(self, thread_id: str, move: HeadMove) -> None:
        """Append `move` to the undo history, discard the redo history, and mark the thread as used."""
        with self.db.transaction():
            self.db.run_query("DELETE FROM chat_moves WHERE thread_id = ? AND undone = 1", thread_id)
            last_number = (
                self.db.fetch_value("SELECT max(number) FROM chat_moves WHERE thread_id = ?", thread_id) or 0
            )
            self.db.run_query(
                "INSERT INTO chat_moves VALUES (?, ?, ?, ?, 0)", thread_id, last_number + 1, *move
            )
            self.mark_used(thread_id)

    def has_moves(self, thread_id: str) -> bool:
        """Return whether the thread has any move to undo or redo."""
        return bool(self.db.run_query("SELECT 1 FROM chat_moves WHERE thread_id = ? LIMIT 1", thread_id))

    def toggle_move(self, thread_id: str, head: str, *, undo: bool) -> HeadMove | None:
        """Mark the last applied move as undone or, if `undo` is false, the first undone move as redone.

        The current `head` is stored as the move's new `other_head`. The caller then moves the head.

        Returns:
            The move, with the checkpoint ID to move to, or None if there is nothing to undo or redo.
        """
        rows = self.db.run_query(
            "SELECT number, action, other_head FROM chat_moves WHERE thread_id = ? AND undone = ?"
            f" ORDER BY number {'DESC' if undo else 'ASC'} LIMIT 1",
            thread_id,
            int(not undo),
        )
        for number, action, other_head in rows:
            self.db.run_query(
                "UPDATE chat_moves SET undone = ?, other_head = ? WHERE thread_id = ? AND number = ?",
                int(undo), head, thread_id, number,
            )  # fmt: skip
            return HeadMove(action, other_head)
        return None

    def drop_checkpoint_references(self, thread_id: str, deleted_ids: set[str]) -> None:
        """Remove the moves, head and partial replies that refer to checkpoints that were just deleted."""
        existing_ids_sql = "(SELECT checkpoint_id FROM checkpoints WHERE thread_id = ?)"
        with self.db.transaction():
            self.db.run_query(
                f"DELETE FROM chat_moves WHERE thread_id = ? AND other_head NOT IN {existing_ids_sql}",
                thread_id,
                thread_id,
            )
            self.db.run_query(
                f"UPDATE chat_threads SET head = NULL WHERE id = ? AND head NOT IN {existing_ids_sql}",
                thread_id,
                thread_id,
            )
            for checkpoint_id in deleted_ids.intersection(self.get_metadata(thread_id).partial_replies):
                self.save_partial_replies(thread_id, checkpoint_id, [])

    def delete_thread(self, thread_id: str) -> None:
        """Delete the thread's catalog row and undo history, but not its checkpoints."""
        with self.db.transaction():
            self.db.run_query("DELETE FROM chat_threads WHERE id = ?", thread_id)
            self.db.run_query("DELETE FROM chat_moves WHERE thread_id = ?", thread_id)


def _to_thread_info(row: Any) -> ThreadInfo:
    thread_id, name, updated_at, message_count, details = row
    return ThreadInfo(thread_id, name, updated_at, message_count, ThreadMetadata.read_tags(details))
