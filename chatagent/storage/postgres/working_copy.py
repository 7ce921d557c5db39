"""Copy threads from PostgreSQL to an in-memory SQLite database, and write the changes back.

Import and `forget` operate on chatagent's SQLite tables, so this lets both back ends share one
implementation.
"""

from collections.abc import Collection, Iterable
from typing import Any

from chatagent.checkpoint.database import Database, connect_sqlite
from chatagent.checkpoint.objects import REFERENCE_MARKER
from chatagent.checkpoint.trace_channels import TRACE_PREFIX
from chatagent.storage.catalog import Catalog
from chatagent.storage.checkpoint_copy import (
    build_checkpoint_config,
    copy_checkpoint,
    create_verbatim_serde,
    save_fork_writes,
)
from chatagent.storage.postgres.connection import PostgresDatabase
from chatagent.storage.postgres.reader import WRITE_ORDER_KEY, get_write_order
from chatagent.storage.postgres.saver import SessionSaver
from chatagent.storage.sqlite.saver import CompactSqliteSaver
from chatagent.storage.sqlite.sqlite_store import SqliteChatStore

_THREAD_COLUMNS = "id, name, title, head, message_count, updated_at, used, details"
_CHECKPOINT_CONDITION = "thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
_WRITE_CONDITION = f"{_CHECKPOINT_CONDITION} AND task_id = ? AND idx = ?"
_WRITE_KEY_COLUMNS = "thread_id, checkpoint_ns, checkpoint_id, task_id, idx"
RowKey = tuple[Any, ...]


class WorkingCopy:
    """An editable SQLite copy of threads that `remote_saver` stores in `postgres`.

    Call `fetch_threads`, modify `store`, and then call `write_back_changes`.
    """

    def __init__(self, postgres: PostgresDatabase, remote_saver: SessionSaver) -> None:
        self._postgres, self._remote_saver = postgres, remote_saver
        self.store = SqliteChatStore(Database(connect_sqlite(":memory:")))
        self._db = self.store.db
        self._local_saver = CompactSqliteSaver(self._db, serde=create_verbatim_serde(), watch_messages=False)
        self._original_rows = self._snapshot_rows()

    def fetch_threads(self, thread_ids: Collection[str], include_full_catalog: bool) -> None:
        """Copy the checkpoints, writes and catalog data of `thread_ids` into `store`.

        With `include_full_catalog`, also copy every other thread's catalog row, and the graph store.
        """
        ids = list(thread_ids)
        with self._db.transaction():
            threads_query = f"SELECT {_THREAD_COLUMNS} FROM chat_threads WHERE ? OR id = ANY(?)"
            self._insert_rows(
                "chat_threads", self._postgres.run_query(threads_query, include_full_catalog, ids)
            )
            moves_query = "SELECT * FROM chat_moves WHERE thread_id = ANY(?)"
            self._insert_rows("chat_moves", self._postgres.run_query(moves_query, ids))
            for thread_id in ids:
                self._fetch_thread(thread_id)
            if include_full_catalog and self._postgres.has_table("store_migrations"):
                self._db.run_query("CREATE TABLE store_migrations (v)")
                self._db.run_query("CREATE TABLE store (prefix, key, value, UNIQUE (prefix, key))")
                self._insert_rows(
                    "store", self._postgres.run_query("SELECT prefix, key, value::text FROM store")
                )
        self._original_rows = self._snapshot_rows()

    def write_back_changes(self) -> bool:
        """Apply the changes in `store` to PostgreSQL, and return whether there were any.

        Call this in a PostgreSQL transaction. Deletions of checkpoints and threads are not propagated.
        """
        before, after = self._original_rows, self._snapshot_rows()
        # Rewriting a message leaves the rows that reference it unchanged, so in a thread with a rewritten
        # object, every row that has a reference counts as changed.
        modified_thread_ids = {
            thread_id
            for (thread_id, key), content_hash in before["objects"].items()
            if after["objects"].get((thread_id, key), content_hash) != content_hash
        }

        def list_changed_keys(table: str) -> list[RowKey]:
            rows = after[table].items()
            return [
                key
                for key, row in rows
                if row != before[table].get(key)
                or (key[0] in modified_thread_ids and REFERENCE_MARKER in row[0])
            ]

        new_keys = [key for key in after["checkpoints"] if key not in before["checkpoints"]]
        self._add_checkpoints(new_keys)
        self._rewrite_checkpoints(
            key for key in list_changed_keys("checkpoints") if key in before["checkpoints"]
        )
        for key in before["writes"].keys() - after["writes"].keys():
            self._postgres.run_query(f"DELETE FROM checkpoint_writes WHERE {_WRITE_CONDITION}", *key)
        for key in list_changed_keys("writes"):
            self._upsert_write(key)
        for key, row in after["threads"].items():
            if row != before["threads"].get(key):
                self._update_catalog_row(row, before["threads"].get(key))
        self._sync_store_items(before["store"], after["store"])
        return before != after

    def _snapshot_rows(self) -> dict[str, dict[RowKey, Any]]:
        """Return each local table's rows by primary key, for detecting changes."""

        def read_table(key_columns: str, value_columns: str, table: str) -> dict[RowKey, Any]:
            if not self._db.has_table(table):
                return {}
            key_length = key_columns.count(",") + 1
            rows = self._db.run_query(f"SELECT {key_columns}, {value_columns} FROM {table} ORDER BY rowid")
            return {row[:key_length]: row[key_length:] for row in rows}

        return {
            "checkpoints": read_table(
                "thread_id, checkpoint_ns, checkpoint_id", "checkpoint, metadata", "checkpoints"
            ),
            "writes": read_table(_WRITE_KEY_COLUMNS, "value", "writes"),
            "objects": read_table("thread_id, key", "hash", "chat_objects"),
            "threads": read_table("id", _THREAD_COLUMNS, "chat_threads"),
            "store": read_table("prefix, key", "value", "store"),
        }

    def _insert_rows(self, table: str, rows: Iterable[Any]) -> None:
        for row in rows:
            self._db.run_query(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)

    def _fetch_thread(self, thread_id: str) -> None:
        """Copy one thread's checkpoints, in write order, and its pending writes into the local database."""
        rows = self._postgres.run_query(
            f"SELECT checkpoint_id, metadata ->> '{WRITE_ORDER_KEY}', checkpoint_ns FROM checkpoints"
            " WHERE thread_id = ?",
            thread_id,
        )
        for checkpoint_id, _, namespace in sorted(rows, key=lambda row: get_write_order(*row[:2])):
            if checkpoint_tuple := self._remote_saver.get_tuple(
                build_checkpoint_config(thread_id, checkpoint_id, namespace)
            ):
                copy_checkpoint(checkpoint_tuple._replace(pending_writes=[]), self._local_saver)
        # Copy the writes row by row to preserve their primary keys. Traces come last, so that they reuse the
        # message objects that the other rows have stored.
        writes = self._postgres.run_query(
            "SELECT checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, blob"
            " FROM checkpoint_writes WHERE thread_id = ? ORDER BY starts_with(channel, ?), checkpoint_id",
            thread_id, TRACE_PREFIX,
        )  # fmt: skip
        with self._local_saver.open_packer(thread_id, write=True) as packer:
            for *key_values, channel, encoding, data in writes:
                value = packer.pack_value(
                    self._remote_saver.serde.loads_typed((encoding, data)),
                    is_unindexed=channel.startswith(TRACE_PREFIX),
                )
                self._insert_rows(
                    "writes", [(thread_id, *key_values, channel, *self._local_saver.serde.dumps_typed(value))]
                )

    def _add_checkpoints(self, keys: Iterable[RowKey]) -> None:
        """Copy the new local checkpoints with `keys` to PostgreSQL, without their pending writes."""
        for thread_id, namespace, checkpoint_id in keys:
            checkpoint_tuple = self._local_saver.get_tuple(
                build_checkpoint_config(thread_id, checkpoint_id, namespace)
            )
            assert checkpoint_tuple is not None
            copy_checkpoint(checkpoint_tuple._replace(pending_writes=[]), self._remote_saver)
            # Version lists and search find messages in the pending writes, so add a write for the message.
            is_imported_message = (
                checkpoint_tuple.metadata.get("action") == "import" and not checkpoint_tuple.pending_writes
            )
            if is_imported_message and (
                messages := checkpoint_tuple.checkpoint["channel_values"].get("messages")
            ):
                save_fork_writes(self._remote_saver, checkpoint_tuple.config, [("messages", messages[-1:])])

    def _rewrite_checkpoints(self, keys: Iterable[RowKey]) -> None:
        """Overwrite the PostgreSQL checkpoints with `keys`, and their blobs, with the local versions."""
        written_blob_keys: set[RowKey] = set()
        # Newest first: checkpoints share a blob per channel version, and the newest copy is the most
        # redacted.
        for thread_id, namespace, checkpoint_id in reversed(list(keys)):
            checkpoint_tuple = self._local_saver.get_tuple(
                build_checkpoint_config(thread_id, checkpoint_id, namespace)
            )
            assert checkpoint_tuple is not None
            with self._remote_saver.bind_stock_saver() as stock_saver:
                parent_config = checkpoint_tuple.parent_config or build_checkpoint_config(
                    thread_id, namespace=namespace
                )
                stock_saver.put(parent_config, checkpoint_tuple.checkpoint, checkpoint_tuple.metadata, {})
            for channel, value in checkpoint_tuple.checkpoint["channel_values"].items():
                blob_key = (
                    thread_id,
                    namespace,
                    channel,
                    str(checkpoint_tuple.checkpoint["channel_versions"].get(channel)),
                )
                if blob_key not in written_blob_keys:
                    written_blob_keys.add(blob_key)
                    self._postgres.run_query(
                        "UPDATE checkpoint_blobs SET type = ?, blob = ? WHERE thread_id = ?"
                        " AND checkpoint_ns = ? AND channel = ? AND version = ? AND type <> 'empty'",
                        *self._remote_saver.serde.dumps_typed(value), *blob_key,
                    )  # fmt: skip

    def _upsert_write(self, key: RowKey) -> None:
        """Copy the local pending write with `key` to PostgreSQL, with its references resolved."""
        ((task_path, channel, *encoded_value),) = self._db.run_query(
            f"SELECT task_path, channel, type, value FROM writes WHERE {_WRITE_CONDITION}", *key
        )
        with self._local_saver.open_packer(key[0], write=False) as packer:
            value = packer.unpack_value(
                self._local_saver.serde.loads_typed((encoded_value[0], encoded_value[1]))
            )
        self._postgres.run_query(
            f"INSERT INTO checkpoint_writes ({_WRITE_KEY_COLUMNS}, task_path, channel, type, blob)"
            f" VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT ({_WRITE_KEY_COLUMNS})"
            " DO UPDATE SET type = EXCLUDED.type, blob = EXCLUDED.blob",
            *key, task_path, channel, *self._remote_saver.serde.dumps_typed(value),
        )  # fmt: skip

    def _update_catalog_row(self, row: RowKey, original_row: RowKey | None) -> None:
        """Write only the changed columns, since another machine may have updated the others concurrently.

        A new name is skipped if a thread already has it.
        """
        catalog, thread_id = Catalog(self._postgres), row[0]
        new_values, original_values = (
            dict(zip(_THREAD_COLUMNS.split(", "), values or (), strict=False))
            for values in (row, original_row)
        )
        columns = {
            name: value
            for name, value in new_values.items() - original_values.items()
            if name not in ("id", "used")
        }
        if columns.get("name") and catalog.get_id_by_name(columns["name"]):
            del columns["name"]
        if columns:
            catalog.set_columns(thread_id, **columns)

    def _sync_store_items(self, before: dict[RowKey, Any], after: dict[RowKey, Any]) -> None:
        """Apply the differences between two snapshots of the graph store to PostgreSQL."""
        for key in before.keys() - after.keys():
            self._postgres.run_query("DELETE FROM store WHERE prefix = ? AND key = ?", *key)
        for key, (value,) in after.items() - before.items():
            self._postgres.run_query(
                "INSERT INTO store (prefix, key, value) VALUES (?, ?, ?::jsonb)"
                " ON CONFLICT (prefix, key) DO UPDATE SET value = EXCLUDED.value",
                *key, value,
            )  # fmt: skip
