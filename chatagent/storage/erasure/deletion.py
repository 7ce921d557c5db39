"""Permanent deletion of threads, checkpoints and objects in SQLite, and application of erasure plans."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol

from chatagent.checkpoint import attachments
from chatagent.checkpoint.database import Database
from chatagent.checkpoint.langgraph_compat import DELTA_COUNTERS_KEY, INTERRUPT
from chatagent.checkpoint.objects import ObjectTable, compute_content_hash, parse_reference
from chatagent.checkpoint.packing import map_leaves
from chatagent.checkpoint.schema import VALUE_COLUMNS
from chatagent.storage.catalog import Catalog
from chatagent.storage.erasure import secure_delete
from chatagent.storage.erasure.branch_deletion import (
    CheckpointAddress,
    CheckpointLinks,
    ThreadTables,
    delete_checkpoints,
)
from chatagent.storage.erasure.plan import ErasurePlan
from chatagent.storage.graph_store.write_log import erase_store_writes
from chatagent.storage.reader import FORK_WRITE_PREFIX
from chatagent.storage.search import clear_index_shards


class SqliteThreadTables(ThreadTables):
    """One thread's rows in `CompactSqliteSaver`'s tables. `serde` decodes values to find their references."""

    def __init__(self, db: Database, serde: SerializerProtocol, thread_id: str) -> None:
        self._db, self._serde = db, serde
        self.thread_id, self.catalog = thread_id, Catalog(db)

    def load_links(self) -> CheckpointLinks:
        rows = self._db.run_query(
            "SELECT checkpoint_ns, checkpoint_id, parent_checkpoint_id, metadata FROM checkpoints"
            " WHERE thread_id = ? ORDER BY rowid",
            self.thread_id,
        )
        return {
            (namespace, checkpoint_id): (parent_id, json.loads(metadata or "{}"))
            for namespace, checkpoint_id, parent_id, metadata in rows
        }

    def delete_task_writes(self, checkpoint_ids: Collection[str]) -> None:
        condition = (
            "thread_id = ? AND checkpoint_ns = '' AND checkpoint_id = ?"
            " AND channel != ? AND instr(channel, ?) != 1"
        )
        for checkpoint_id in checkpoint_ids:
            secure_delete.delete_rows(
                self._db, "writes", condition, self.thread_id, checkpoint_id, INTERRUPT, FORK_WRITE_PREFIX
            )

    def delete_rows(self, addresses: Collection[CheckpointAddress]) -> None:
        condition = "thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"
        for namespace, checkpoint_id in addresses:
            for table in ("checkpoints", "writes"):
                secure_delete.delete_rows(
                    self._db, table, condition, self.thread_id, namespace, checkpoint_id
                )

    def collect_garbage(self) -> None:
        collect_garbage(self._db, self._serde, self.thread_id)


def delete_thread(db: Database, thread_id: str) -> None:
    """Delete a thread's checkpoints, writes, objects, search index entries and catalog entry."""
    with db.transaction():
        clear_index_shards(db, "thread_id = ?", thread_id)
        for table in VALUE_COLUMNS:
            secure_delete.delete_rows(db, table, "thread_id = ?", thread_id)
        Catalog(db).delete_thread(thread_id)
        _increment_generation(db)


def delete_runs(db: Database, serde: SerializerProtocol, run_ids: Sequence[str]) -> None:
    """Delete the checkpoints, in any thread, whose metadata has a `run_id` in `run_ids`."""
    with db.transaction():
        addresses_by_thread = defaultdict(list)
        for thread_id, namespace, checkpoint_id in db.run_query(
            "SELECT thread_id, checkpoint_ns, checkpoint_id FROM checkpoints"
            " WHERE json_extract(CAST(metadata AS TEXT), '$.run_id') IN (SELECT value FROM json_each(?))",
            json.dumps(list(map(str, run_ids))),
        ):
            addresses_by_thread[thread_id].append((namespace, checkpoint_id))
        for thread_id, addresses in addresses_by_thread.items():
            delete_checkpoints(SqliteThreadTables(db, serde, thread_id), addresses)


def prune_to_latest(db: Database, serde: SerializerProtocol, thread_id: str) -> None:
    """Delete a thread's checkpoints, except the latest in each namespace.

    The ancestors from which a `DeltaChannel`'s value is rebuilt are also kept.
    """
    with db.transaction():
        tables = SqliteThreadTables(db, serde, thread_id)
        links = tables.load_links()
        addresses_to_delete = set(links)
        for namespace, checkpoint_id in dict(sorted(links)).items():
            address = namespace, checkpoint_id
            unresolved_channels = set(links[address][1].get(DELTA_COUNTERS_KEY) or ())
            while address in addresses_to_delete:
                addresses_to_delete.remove(address)
                (row,) = db.run_query(
                    "SELECT type, checkpoint FROM checkpoints"
                    " WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?",
                    thread_id,
                    *address,
                )
                unresolved_channels -= set(serde.loads_typed(row)["channel_values"])
                if unresolved_channels:
                    address = namespace, links[address][0]
        delete_checkpoints(tables, addresses_to_delete)


def apply_erasure_plan(db: Database, serde: SerializerProtocol, plan: ErasurePlan) -> None:
    """Apply the updates in `plan`, and delete the objects that become unreferenced.

    `plan` addresses rows by rowid, so it must have been built in the current transaction.
    """
    for (table, rowid), data in plan.row_updates.items():
        if data is None:
            secure_delete.delete_rows(db, table, "rowid = ?", rowid)
        elif table != "chat_objects":
            secure_delete.update_row(db, table, rowid, **{VALUE_COLUMNS[table]: data})
        else:
            ((thread_id, encoding),) = db.run_query(
                "SELECT thread_id, type FROM chat_objects WHERE id = ?", rowid
            )
            data = attachments.extract_attachments(ObjectTable(db, thread_id), encoding, data)
            clear_index_shards(db, "id = ?", rowid)
            # Replace the hash too, because the old hash would allow a short secret to be brute-forced.
            secure_delete.update_row(db, table, rowid, data=data, hash=compute_content_hash(data))
    for rowid, metadata in plan.metadata_updates.items():
        secure_delete.update_row(db, "checkpoints", rowid, metadata=metadata)
    for rowid, store_row in plan.store_item_updates.items():
        db.run_query(
            "UPDATE OR REPLACE store SET prefix = ?, key = ?, value = ? WHERE rowid = ?", *store_row, rowid
        )
    erase_store_writes(db, plan.store_writes)
    for thread_id, columns in plan.catalog_updates.items():
        Catalog(db).set_columns(thread_id, **columns)
    for thread_id in plan.thread_ids | plan.catalog_updates.keys():
        collect_garbage(db, serde, thread_id)


def collect_garbage(db: Database, serde: SerializerProtocol, thread_id: str) -> None:
    """Delete the thread's objects that no checkpoint or write refers to, and invalidate all caches."""
    objects = ObjectTable(db, thread_id)
    live_keys_by_depth: dict[int, set[int]] = defaultdict(set)

    def mark_referenced(value: Any) -> None:
        if (target := parse_reference(value)) is not None:
            for depth, keys in enumerate([[target]] if isinstance(target, int) else target):
                live_keys_by_depth[depth].update(keys)

    for row in _iter_stored_values(db, thread_id):
        map_leaves(serde.loads_typed(row), mark_referenced)
    for depth in range(max(live_keys_by_depth, default=0), 0, -1):
        live_keys_by_depth[depth - 1].update(objects.expand_levels([[], list(live_keys_by_depth[depth])]))
    garbage_condition = "thread_id = ? AND type != ? AND key NOT IN (SELECT value FROM json_each(?))"
    parameters = (
        thread_id,
        attachments.OBJECT_TYPE,
        json.dumps([key for keys in live_keys_by_depth.values() for key in keys]),
    )
    clear_index_shards(db, garbage_condition, *parameters)
    secure_delete.delete_rows(db, "chat_objects", garbage_condition, *parameters)
    _delete_unused_attachments(db, thread_id)
    _increment_generation(db)


def _delete_unused_attachments(db: Database, thread_id: str) -> None:
    """Delete the thread's attachments whose marker appears in no stored message."""
    query = "SELECT id, hash FROM chat_objects WHERE thread_id = ? AND message_id IS NULL AND type = ?"
    if attachment_rows := db.run_query(query, thread_id, attachments.OBJECT_TYPE):
        referrers_query = (
            "SELECT data FROM chat_objects WHERE thread_id = ? AND type = 'msgpack' AND instr(data, ?)"
        )
        referenced_hashes = {
            content_hash
            for (data,) in db.run_query(referrers_query, thread_id, attachments.ATTACHMENT_MARKER)
            for content_hash in attachments.find_attachment_hashes(data)
        }
        for rowid, content_hash in attachment_rows:
            if content_hash not in referenced_hashes:
                secure_delete.delete_rows(db, "chat_objects", "id = ?", rowid)


def _iter_stored_values(db: Database, thread_id: str) -> Iterator[tuple[str, bytes]]:
    """Yield the encoding and data of each of the thread's checkpoints and writes."""
    yield from db.connection.execute(
        "SELECT type, checkpoint FROM checkpoints WHERE thread_id = ?", [thread_id]
    )
    yield from db.connection.execute("SELECT type, value FROM writes WHERE thread_id = ?", [thread_id])


def _increment_generation(db: Database) -> None:
    """Make every process discard its caches; see `Database.get_generation`."""
    db.run_query("UPDATE chat_meta SET generation = generation + 1")
