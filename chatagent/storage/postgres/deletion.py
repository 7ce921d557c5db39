"""Find and delete rows in `PostgresSaver`'s tables, without loading the messages that they contain."""

from collections.abc import Collection, Sequence

from chatagent.checkpoint.langgraph_compat import INTERRUPT
from chatagent.checkpoint.schema import CITATION_MARKER
from chatagent.storage.catalog import Catalog
from chatagent.storage.erasure.branch_deletion import CheckpointAddress, CheckpointLinks, ThreadTables
from chatagent.storage.postgres.connection import PostgresDatabase
from chatagent.storage.postgres.reader import WRITE_ORDER_KEY, get_write_order
from chatagent.storage.reader import FORK_WRITE_PREFIX

_CONTAINS_ANY_CONDITION = "EXISTS (SELECT FROM unnest(?::bytea[]) pattern WHERE position(pattern IN {}) > 0)"


def find_threads_containing(postgres: PostgresDatabase, patterns: Sequence[bytes]) -> list[str]:
    """Return the IDs of the threads that contain any of `patterns`, or any retrieved passage.

    A passage may be a copy of the text that is being erased.
    """
    citations_query = (
        "SELECT thread_id FROM checkpoint_blobs WHERE channel = 'results' AND position(? IN blob) > 0"
    )
    data_sql_by_table = {
        "checkpoint_blobs": "blob",
        "checkpoint_writes": "blob",
        "checkpoints": "convert_to(checkpoint::text || metadata::text, 'UTF8')",
    }
    pattern_queries = [
        f"SELECT thread_id FROM {table} WHERE {_CONTAINS_ANY_CONDITION.format(data_sql)}"
        for table, data_sql in data_sql_by_table.items()
        if patterns
    ]
    rows = postgres.run_query(
        " UNION ".join([citations_query, *pattern_queries]),
        CITATION_MARKER,
        *[list(patterns)] * len(pattern_queries),
    )
    return [thread_id for (thread_id,) in rows]


class PostgresThreadTables(ThreadTables):
    """One thread's rows in `PostgresSaver`'s tables, reached through the connection of `catalog`."""

    def __init__(self, catalog: Catalog, thread_id: str) -> None:
        self.thread_id, self.catalog, self._db = thread_id, catalog, catalog.db

    def load_links(self) -> CheckpointLinks:
        rows = self._db.run_query(
            f"SELECT checkpoint_id, metadata ->> '{WRITE_ORDER_KEY}', checkpoint_ns,"
            " parent_checkpoint_id, metadata FROM checkpoints WHERE thread_id = ?",
            self.thread_id,
        )
        rows.sort(key=lambda row: get_write_order(*row[:2]))
        return {
            (namespace, checkpoint_id): (parent_id, metadata)
            for checkpoint_id, _, namespace, parent_id, metadata in rows
        }

    def delete_task_writes(self, checkpoint_ids: Collection[str]) -> None:
        self._db.run_query(
            "DELETE FROM checkpoint_writes WHERE thread_id = ? AND checkpoint_ns = ''"
            " AND checkpoint_id = ANY(?) AND channel <> ? AND NOT starts_with(channel, ?)",
            self.thread_id, list(checkpoint_ids), INTERRUPT, FORK_WRITE_PREFIX,
        )  # fmt: skip

    def delete_rows(self, addresses: Collection[CheckpointAddress]) -> None:
        namespaces = [namespace for namespace, _ in addresses]
        checkpoint_ids = [checkpoint_id for _, checkpoint_id in addresses]
        for table in ("checkpoints", "checkpoint_writes"):
            self._db.run_query(
                f"DELETE FROM {table} WHERE thread_id = ?"
                " AND (checkpoint_ns, checkpoint_id) IN (SELECT * FROM unnest(?::text[], ?::text[]))",
                self.thread_id, namespaces, checkpoint_ids,
            )  # fmt: skip

    def collect_garbage(self) -> None:
        self._db.run_query(
            "DELETE FROM checkpoint_blobs WHERE thread_id = ? AND (checkpoint_ns, channel, version) IN ("
            " SELECT checkpoint_ns, channel, version FROM checkpoint_blobs WHERE thread_id = ?"
            " EXCEPT SELECT checkpoint_ns, key, value"
            " FROM checkpoints, jsonb_each_text(checkpoint -> 'channel_versions') WHERE thread_id = ?)",
            *[self.thread_id] * 3,
        )
