"""Delete branches of a thread on any back end. `ThreadTables` supplies the SQL that differs."""

from collections.abc import Collection
from typing import Any, Protocol

from chatagent.storage.catalog import Catalog
from chatagent.storage.graph_store.write_log import StoreWrite, erase_store_writes

type CheckpointAddress = tuple[str, str]  # namespace, checkpoint ID
type CheckpointLinks = dict[CheckpointAddress, tuple[str, dict[str, Any]]]  # to parent ID, metadata


class ThreadTables(Protocol):
    """The rows of one thread in a saver's tables. Every method runs in the caller's transaction."""

    thread_id: str
    catalog: Catalog

    def load_links(self) -> CheckpointLinks:
        """Return the parent ID and metadata of each checkpoint in any namespace, in write order."""

    def delete_task_writes(self, checkpoint_ids: Collection[str]) -> None:
        """Delete the pending writes of these root checkpoints, except interrupts and fork writes."""

    def delete_rows(self, addresses: Collection[CheckpointAddress]) -> None:
        """Delete the checkpoints at `addresses`, and all of their pending writes."""

    def collect_garbage(self) -> None:
        """Delete the stored values that no checkpoint or write refers to."""


def delete_branches(
    tables: ThreadTables, checkpoint_ids: set[str], store_writes: Collection[StoreWrite]
) -> None:
    """Delete root checkpoints, their subgraphs' checkpoints, and the writes that produced them.

    `store_writes` are the graph store writes that those steps made. Call this in a transaction.
    """
    erase_store_writes(tables.catalog.db, store_writes)
    links = tables.load_links()
    first_child_ids: dict[str, str] = {}
    for (namespace, checkpoint_id), (parent_id, _) in links.items():
        if not namespace:
            first_child_ids.setdefault(parent_id, checkpoint_id)
    # A checkpoint's writes produced its first child: LangGraph forks before it replays a step.
    parent_ids = {parent_id for parent_id, child_id in first_child_ids.items() if child_id in checkpoint_ids}
    affected_ids = parent_ids | checkpoint_ids
    subgraph_addresses = [
        (namespace, checkpoint_id)
        for (namespace, checkpoint_id), (_, metadata) in links.items()
        if namespace and metadata.get("parents", {}).get("") in affected_ids
    ]
    tables.delete_task_writes([parent_id for parent_id in parent_ids - checkpoint_ids if parent_id])
    root_addresses = [("", checkpoint_id) for checkpoint_id in checkpoint_ids]
    delete_checkpoints(tables, [*subgraph_addresses, *root_addresses])


def delete_checkpoints(tables: ThreadTables, addresses: Collection[CheckpointAddress]) -> None:
    """Delete the checkpoints at `addresses`, the catalog's references to them, and unreferenced values."""
    tables.delete_rows(addresses)
    root_ids = {checkpoint_id for namespace, checkpoint_id in addresses if not namespace}
    tables.catalog.drop_checkpoint_references(tables.thread_id, root_ids)
    tables.collect_garbage()
