"""List the threads in a stock saver's tables, on SQLite or PostgreSQL."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from chatagent.checkpoint.langgraph_compat import get_timestamp_ticks
from chatagent.records import ThreadInfo
from chatagent.storage.catalog import Catalog, SqlDatabase

# Each thread's greatest checkpoint ID. The recursion is a skip scan, which seeks the index once per thread.
LATEST_CHECKPOINTS_SQL = """
WITH RECURSIVE threads (id) AS (
    SELECT min(thread_id) FROM checkpoints
    UNION ALL
    SELECT (SELECT min(thread_id) FROM checkpoints WHERE thread_id > id) FROM threads WHERE id IS NOT NULL
)
SELECT id, (SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = id AND checkpoint_ns = '') AS newest
FROM threads WHERE id IS NOT NULL
"""
# The root graph's checkpoints that have no children.
TIPS_SQL = """
SELECT thread_id, checkpoint_id FROM checkpoints WHERE checkpoint_ns = ''
EXCEPT SELECT thread_id, parent_checkpoint_id FROM checkpoints WHERE checkpoint_ns = ''
"""
_UUID_EPOCH = datetime(1582, 10, 15, tzinfo=UTC)


def get_checkpoint_timestamp(checkpoint_id: str | None) -> str:
    """Return the time in a UUIDv6 `checkpoint_id` in ISO 8601 format, or the Unix epoch if it is no UUID."""
    try:
        timestamp = _UUID_EPOCH + timedelta(microseconds=get_timestamp_ticks(checkpoint_id) // 10)
    except TypeError, ValueError:
        timestamp = datetime.fromtimestamp(0, UTC)
    return timestamp.isoformat(timespec="microseconds")


class QueryThrottle:
    """Limits a repeated query to 10% of wall-clock time. A query of at most 10 ms is not throttled."""

    def __init__(self) -> None:
        self._next_due_time = 0.0

    @property
    def is_due(self) -> bool:
        """Whether the query may run again."""
        return time.monotonic() >= self._next_due_time

    @contextmanager
    def measure_query(self) -> Iterator[None]:
        """Time the query in the `with` block, and set when it is next due."""
        start = time.monotonic()
        yield
        elapsed_seconds = time.monotonic() - start
        self._next_due_time = start + elapsed_seconds * 10 * (elapsed_seconds > 0.01)


class ExternalCatalog(Catalog):
    """A read-only catalog for a database without chatagent's tables, derived from its checkpoints.

    A thread's name is its ID. No head is stored, so the latest checkpoint serves as the head.
    """

    def __init__(self, db: SqlDatabase) -> None:
        super().__init__(db)
        self._cached_threads: list[ThreadInfo] = []
        self._listing_throttle = QueryThrottle()

    def list_threads(self, limit: int = 2**62, offset: int = 0, matching: str = "") -> list[ThreadInfo]:
        if self._listing_throttle.is_due:
            with self._listing_throttle.measure_query():
                rows = sorted(
                    self.db.run_query(LATEST_CHECKPOINTS_SQL), key=lambda row: row[1] or "", reverse=True
                )
                self._cached_threads = [
                    ThreadInfo(thread_id, thread_id, get_checkpoint_timestamp(latest_id), 0, [])
                    for thread_id, latest_id in rows
                ]
        pattern = matching.casefold()
        matches = (
            [info for info in self._cached_threads if pattern in info.id.casefold()]
            if pattern
            else self._cached_threads
        )
        return matches[offset : offset + limit]

    def count_threads(self, matching: str = "") -> int:
        return len(self.list_threads(matching=matching))

    def get_thread_info(self, thread_id: str) -> ThreadInfo | None:
        query = "SELECT max(checkpoint_id) FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ''"
        latest_id = self.db.fetch_value(query, thread_id)
        return (
            ThreadInfo(thread_id, thread_id, get_checkpoint_timestamp(latest_id), 0, [])
            if latest_id
            else None
        )

    def get_last_used_id(self) -> str | None:
        return next((info.id for info in self.list_threads(1)), None)

    def find_thread_id(self, reference: str) -> str | None:
        return reference if self.has_checkpoints(reference) else None

    def get_column(self, thread_id: str, name: str) -> Any:
        info = self.get_thread_info(thread_id) if name in ("id", "updated_at") else None
        return getattr(info, name) if info else "" if name == "title" else None
