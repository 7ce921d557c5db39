"""Read a stock `SqliteSaver`'s file while another program writes to it. The file is never modified."""

import json
import re
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

lazy from langgraph.checkpoint.base import BaseCheckpointSaver
lazy from langgraph.checkpoint.sqlite import SqliteSaver

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.database import Database, connect_read_only, to_storage_error
from chatagent.errors import ChatError
from chatagent.events import Listener
from chatagent.records import Step
from chatagent.storage.decoding import decode_object_fields, decode_value
from chatagent.storage.external import search_patterns
from chatagent.storage.external.catalog import LATEST_CHECKPOINTS_SQL, TIPS_SQL, ExternalCatalog
from chatagent.storage.external.message_mirror import MessageMirror
from chatagent.storage.external.reader import MESSAGE_WRITES_CONDITION, StockReader, is_serialized_message
from chatagent.storage.protocols import ReadableStore
from chatagent.storage.read_only import raise_read_only
from chatagent.storage.steps import ParsedCheckpoint, parse_checkpoint
lazy from chatagent.storage.checkpoint_copy import create_verbatim_serde

_COMMIT_DELAY_SECONDS = 1.5  # A commit becomes visible some time after the file's mtime changes.


class _ReadOnlyFileDatabase:
    """A read-only `SqlDatabase` that opens a connection per query.

    A persistent connection would prevent the writer from checkpointing and deleting its WAL.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def run_query(self, sql: str, *parameters: Any) -> list[Any]:
        # Retry once: the writer may have started or exited since `connect_read_only` checked for a WAL.
        with suppress(sqlite3.Error):
            return self._run_on_new_connection(sql, parameters)
        try:
            return self._run_on_new_connection(sql, parameters)
        except sqlite3.Error as error:
            raise to_storage_error(error, str(self._path)) from error

    def fetch_value(self, sql: str, *parameters: Any) -> Any:
        return next((row[0] for row in self.run_query(sql, *parameters)), None)

    def has_table(self, name: str) -> bool:
        return bool(self.run_query("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def transaction(self) -> NoReturn:
        raise_read_only()

    def hold_lock(self, name: str, timeout: float) -> NoReturn:
        raise_read_only()

    def _run_on_new_connection(self, sql: str, parameters: tuple[Any, ...]) -> list[Any]:
        """Run `sql` with the functions `regexp` and `message_count`, emulating `task_path` in old schemas."""
        with closing(connect_read_only(self._path)) as connection:
            connection.create_function(
                "regexp", 2, lambda pattern, data: bool(data and re.search(pattern, data))
            )
            connection.create_function("message_count", 2, _count_messages)
            if "task_path" in sql and "task_path" not in str(
                connection.execute("PRAGMA table_info(writes)").fetchall()
            ):
                connection.execute(
                    "CREATE TEMP VIEW writes AS SELECT rowid, *, '' AS task_path FROM main.writes"
                )
            return connection.execute(sql, parameters).fetchall()


class _StockSqliteReader(StockReader):
    """A reader of a stock `SqliteSaver`'s tables. Their schema matches, so the base queries apply."""

    _PAGE_SIZE = 20

    def is_any_deleted(self, checkpoint_ids: Collection[str]) -> bool:
        rows = self._source.run_query(
            "SELECT checkpoint_id FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ?", *self._scope
        )
        return not {checkpoint_id for (checkpoint_id,) in rows}.issuperset(checkpoint_ids)

    def _parse_checkpoint_row(
        self, checkpoint_id: str, parent_id: str | None, encoding: str, data: bytes, metadata: Any
    ) -> ParsedCheckpoint:
        return parse_checkpoint(
            checkpoint_id,
            parent_id,
            self._decode_channel_value(encoding, data, "", checkpoint_id),
            json.loads(metadata or "{}"),
        )

    def _parse_step_row(
        self, checkpoint_id: str, parent_id: str | None, encoding: str, data: bytes, metadata: Any
    ) -> Step:
        return parse_checkpoint(
            checkpoint_id,
            parent_id,
            decode_value(encoding, data, _decode_without_messages),
            json.loads(metadata or "{}"),
        )[0]

    def _query_message_writes(
        self, min_checkpoint_id: str, max_bytes: int
    ) -> Iterable[tuple[str, str, bytes]]:
        return self._source.run_query(
            "SELECT checkpoint_id, type, value FROM writes WHERE thread_id = ? AND checkpoint_ns = ''"
            f" AND checkpoint_id >= ? AND {MESSAGE_WRITES_CONDITION} AND length(value) <= ?"
            " ORDER BY checkpoint_id",
            self.thread_id, min_checkpoint_id, max_bytes,
        )  # fmt: skip


class StockSqliteStore(ReadableStore):
    """The threads in the stock `SqliteSaver`'s file at `path`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.catalog = ExternalCatalog(_ReadOnlyFileDatabase(path))
        self._mirror = MessageMirror(self.catalog.db, _StockSqliteReader)
        self._exit_stack = ExitStack()

    @property
    def db(self) -> Database:
        return self._mirror.db

    @cached_property
    def verbatim_saver(self) -> BaseCheckpointSaver[Any]:
        connection = self._exit_stack.enter_context(closing(connect_read_only(self._path)))
        saver = SqliteSaver(connection, serde=create_verbatim_serde())
        langgraph_compat.skip_setup(saver, connection)
        return saver

    def get_reader(self, thread_id: str) -> StockReader:
        return self._mirror.get_reader(thread_id)

    def get_generation(self) -> object:
        return self._mirror.db

    def search_messages(self, query: str, listener: Listener) -> Iterator[tuple[str, int]]:
        self.refresh_caches()
        return self._mirror.search_messages(query, self._find_candidate_threads, listener)

    def refresh_caches(self) -> None:
        self._mirror.mark_stale()

    def get_data_version(self) -> object:
        """Return the modification times of the file and its WAL.

        For `_COMMIT_DELAY_SECONDS` after a modification, the token differs on every call.
        """
        modification_times = []
        for path in (self._path, Path(f"{self._path}-wal")):
            with suppress(OSError):
                modification_times.append(path.stat().st_mtime)
        current_time = time.time()
        return modification_times, any(
            0 <= current_time - mtime < _COMMIT_DELAY_SECONDS for mtime in modification_times
        ) and current_time

    def get_message_counts(self) -> dict[str, int | None]:
        return dict(
            self.catalog.db.run_query(
                f"SELECT id, message_count(type, checkpoint) FROM ({LATEST_CHECKPOINTS_SQL})"
                " CROSS JOIN checkpoints ON thread_id = id AND checkpoint_ns = '' AND checkpoint_id = newest"
            )
        )

    def backup_to(self, path: Path) -> NoReturn:
        raise ChatError(
            "Cannot back up another program's database.",
            'To copy its threads, use `export` with `format="langgraph"`.',
        )

    def check_not_database_file(self, path: Path) -> None:
        if path.exists() and path.samefile(self._path):
            raise ChatError(f"{path} is the database itself.", "Choose another path.")

    def close(self) -> None:
        self._exit_stack.close()
        self._mirror.db.close()

    def _find_candidate_threads(self, query: str) -> Iterable[str]:
        """Return the IDs of the threads that may have a message with every word of `query`, newest first."""
        patterns = [
            pattern.encode()
            for pattern in search_patterns.build_byte_patterns(
                query, lambda byte: f"\\x{byte:02x}", "[\\x80-\\xbf]"
            )
        ]
        write_condition, checkpoint_condition = (
            " AND ".join([f"{column} REGEXP ?"] * len(patterns)) for column in ("value", "checkpoint")
        )
        rows = self.catalog.db.run_query(
            f"""SELECT thread_id FROM (
                SELECT thread_id, checkpoint_id FROM writes
                WHERE checkpoint_ns = '' AND {MESSAGE_WRITES_CONDITION} AND {write_condition}
                UNION ALL
                SELECT thread_id, checkpoint_id FROM ({TIPS_SQL})
                CROSS JOIN checkpoints USING (thread_id, checkpoint_id)
                WHERE checkpoint_ns = '' AND {checkpoint_condition}
            ) GROUP BY thread_id ORDER BY max(checkpoint_id) DESC""",
            *patterns * 2,
        )
        return [thread_id for (thread_id,) in rows]


def _decode_without_messages(code: int, data: bytes) -> Any:
    """Decode a MessagePack extension to its fields, or to None if it is a message."""
    return (
        None
        if is_serialized_message(code, data)
        else decode_object_fields(code, data, _decode_without_messages)
    )


def _count_messages(encoding: str, data: bytes) -> int | None:
    """Return the length of an encoded checkpoint's `messages` list, or None if it has no readable list."""
    messages = (
        decode_value(encoding, data, _decode_without_messages)["channel_values"].get("messages")
        if encoding == "msgpack"
        else None
    )
    return len(messages) if isinstance(messages, list) else None
