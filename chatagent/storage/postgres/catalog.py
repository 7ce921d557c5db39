"""The thread catalog in PostgreSQL, where other machines and other programs write concurrently."""

from typing import Any

from chatagent.records import ThreadInfo
from chatagent.storage.catalog import Catalog
from chatagent.storage.external.catalog import LATEST_CHECKPOINTS_SQL, QueryThrottle, get_checkpoint_timestamp
from chatagent.storage.postgres.connection import PostgresDatabase


class PostgresCatalog(Catalog):
    """A catalog that also finds the threads that other programs wrote, and registers them when listing."""

    def __init__(self, db: PostgresDatabase) -> None:
        super().__init__(db)
        self._postgres, self._discovery_throttle = db, QueryThrottle()

    def list_threads(self, limit: int = 2**62, offset: int = 0, matching: str = "") -> list[ThreadInfo]:
        self._register_external_threads()
        return super().list_threads(limit, offset, matching)

    def count_threads(self, matching: str = "") -> int:
        self._register_external_threads()
        return super().count_threads(matching)

    def get_last_used_id(self) -> str | None:
        if not (thread_id := super().get_last_used_id()):
            self._register_external_threads()
        return thread_id or super().get_last_used_id()

    def find_thread_id(self, reference: str) -> str | None:
        if "\0" in reference:  # PostgreSQL text cannot contain NUL.
            return None
        return super().find_thread_id(reference) or (reference if self.has_checkpoints(reference) else None)

    def get_column(self, thread_id: str, name: str) -> Any:
        if name not in ("head", "details"):
            return super().get_column(thread_id, name)
        rows = self._postgres.run_cached_query(
            "SELECT head, details FROM chat_threads WHERE id = ?", thread_id, lock_name=thread_id
        )
        return rows[0][name == "details"] if rows else None

    def _read_metadata_json(self, thread_id: str) -> str:
        """Return the metadata JSON. In a transaction, lock the row against concurrent updates."""
        if not self._postgres.in_transaction:
            return super()._read_metadata_json(thread_id)
        query = "SELECT details FROM chat_threads WHERE id = ? FOR UPDATE"
        return self.db.fetch_value(query, thread_id) or "{}"

    def _register_external_threads(self) -> None:
        """Insert a catalog row for each thread that has checkpoints but no row. The query is throttled."""
        if self._postgres.is_read_only or not self._discovery_throttle.is_due:
            return
        with self._discovery_throttle.measure_query():
            unregistered_clause = "WHERE NOT EXISTS (SELECT FROM chat_threads WHERE id = stored.id)"
            rows = self.db.run_query(f"SELECT * FROM ({LATEST_CHECKPOINTS_SQL}) stored {unregistered_clause}")
        if rows:
            self.db.run_query(
                "INSERT INTO chat_threads (id, updated_at) SELECT * FROM unnest(?::text[], ?::text[])"
                " ON CONFLICT DO NOTHING",
                [thread_id for thread_id, _ in rows],
                [get_checkpoint_timestamp(latest_id) for _, latest_id in rows],
            )  # fmt: skip
