"""Imports threads from a LangGraph SQLite or PostgreSQL database, as a saver-to-saver copy.

A checkpoint's address is its `(namespace, checkpoint ID)` pair.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.sqlite import SqliteSaver

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.database import Database, connect_read_only
from chatagent.config.validation import parse_postgres_url
from chatagent.errors import ChatError, StorageError, describe_exception
from chatagent.events import Listener, Progress
from chatagent.interchange.checkpoint_writer import register_thread
from chatagent.interchange.conversation import Conversation, ImportResult
from chatagent.interchange.erased_content import RedactedMessages
from chatagent.interchange.portable_metadata import select_portable_metadata
from chatagent.storage.catalog import Catalog
from chatagent.storage.checkpoint_copy import (
    Saver,
    build_checkpoint_config,
    copy_checkpoint,
    create_verbatim_serde,
)
from chatagent.storage.protocols import WorkingStore, WritableStore
from chatagent.storage.pruned_branches import get_id_suffix, load_pruned_suffixes
from chatagent.storage.sqlite.saver import CompactSqliteSaver
from chatagent.text import truncate_to_line
lazy from chatagent.storage.postgres.postgres_store import PostgresChatStore

_SELECT_ADDRESSES = "SELECT thread_id, checkpoint_ns, checkpoint_id FROM checkpoints"
_ORDER_BY = " ORDER BY thread_id, checkpoint_id"


class _SourceDatabase(NamedTuple):
    """An open database to import from."""

    saver: Saver
    rows: list[tuple[str, str, str]]  # the thread ID, namespace and ID of each checkpoint to import
    catalog: Catalog | None  # None for a stock SQLite saver's database


def is_database(source: str) -> bool:
    """Return whether `source` is a PostgreSQL URL or the path of a SQLite file.

    Raises:
        ChatError: The file exists but cannot be read.
    """
    if parse_postgres_url(source) is not None:
        return True
    if not (path := Path(source).expanduser()).is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError as error:
        raise ChatError(f"Cannot read {path}: {error.strerror}.") from error


def import_database(source: str, store: WritableStore, result: ImportResult, listener: Listener) -> None:
    """Copy every thread of the database `source` into `store`, and record each outcome in `result`.

    A thread that cannot be copied is added to `result.skipped`.

    Raises:
        ChatError: `source` is not a checkpoint database.
        StorageError: A database cannot be read or written.
    """
    with _open_source(source, None) as source_database:
        report_progress = _create_progress_reporter(listener, len(source_database.rows))
        for source_id, group in groupby(source_database.rows, lambda row: row[0]):
            try:
                addresses = [row[1:] for row in group]
                outcome = _copy_checkpoints(source_database, source_id, addresses, store, report_progress)
                result.record_thread(*outcome)
            except StorageError:
                raise
            except Exception as error:
                reason = truncate_to_line(describe_exception(error), 200)
                result.skipped.append(f"thread {truncate_to_line(source_id)}: {reason}")


def copy_thread(source: str, source_id: str, store: WritableStore, listener: Listener) -> str:
    """Copy the thread `source_id` from the database `source`, and return its ID in `store`.

    The copy becomes the last used thread.

    Raises:
        ChatError: `source` is the store's own file, is not a checkpoint database, or has no such thread.
    """
    store.check_not_database_file(Path(source).expanduser())
    with _open_source(source, source_id) as source_database:
        if not source_database.rows:
            raise ChatError(f"There is no thread {source_id!r} in {source}.")
        addresses = [row[1:] for row in source_database.rows]
        thread_id, _ = _copy_checkpoints(
            source_database, source_id, addresses, store, _create_progress_reporter(listener, len(addresses))
        )
    store.catalog.mark_used(thread_id)
    return thread_id


def _create_progress_reporter(listener: Listener, total: int) -> Callable[[], None]:
    """Return a function that reports one more of `total` checkpoints to `listener` on each call."""
    counter = count(1)
    return lambda: listener(Progress("Importing checkpoints", next(counter), total))


def _copy_checkpoints(
    source_database: _SourceDatabase,
    source_id: str,
    addresses: list[tuple[str, str]],
    store: WritableStore,
    report_progress: Callable[[], None],
) -> tuple[str, bool]:
    """Copy the checkpoints at `addresses` that `store` lacks, without restoring pruned or forgotten content.

    Returns:
        The thread's ID in `store`, and whether any checkpoint was added.
    """
    thread_id, existing_addresses = _choose_thread_id(store, source_id, addresses)
    if existing_addresses.issuperset(addresses):
        return thread_id, False
    pruned_suffixes = load_pruned_suffixes(store.catalog, thread_id)
    omitted_ids: set[str | None] = set()
    is_changed = False
    with store.open_working_store([thread_id]) as working_store, working_store.db.transaction():
        redacted_messages = RedactedMessages(working_store, thread_id)
        for namespace, checkpoint_id in addresses:
            report_progress()
            if (namespace, checkpoint_id) in existing_addresses:
                continue
            checkpoint_tuple = _reassign_thread(
                source_database.saver.get_tuple(build_checkpoint_config(source_id, checkpoint_id, namespace)),
                thread_id,
            )
            is_pruned = get_id_suffix(checkpoint_id) in pruned_suffixes
            if is_pruned or _has_parent_in(checkpoint_tuple, omitted_ids):
                omitted_ids.add(checkpoint_id)
            else:
                checkpoint_tuple.checkpoint["channel_values"] = redacted_messages.apply_redactions(
                    checkpoint_tuple.checkpoint["channel_values"]
                )
                checkpoint_tuple = checkpoint_tuple._replace(
                    pending_writes=redacted_messages.apply_redactions(checkpoint_tuple.pending_writes)
                )
                copy_checkpoint(checkpoint_tuple, working_store.compact_saver)
                is_changed = True
        if is_changed:
            latest_id = max(id_ for namespace, id_ in addresses if not namespace and id_ not in omitted_ids)
            _register_copied_thread(working_store, thread_id, latest_id, source_database.catalog, source_id)
    return thread_id, is_changed


def _has_parent_in(checkpoint_tuple: CheckpointTuple, checkpoint_ids: set[str | None]) -> bool:
    """Return whether the checkpoint's parent, or a parent graph's checkpoint, is in `checkpoint_ids`."""
    parent_config, metadata = checkpoint_tuple.parent_config, checkpoint_tuple.metadata
    parent_ids = [parent_config["configurable"]["checkpoint_id"]] if parent_config else []
    return not checkpoint_ids.isdisjoint([*parent_ids, *metadata.get("parents", {}).values()])


@contextmanager
def _open_source(source: str, thread_id: str | None) -> Iterator[_SourceDatabase]:
    """Open `source` read-only, and list the checkpoints of `thread_id`, or of all threads if it is None."""
    query, parameters = (
        (_SELECT_ADDRESSES + _ORDER_BY, ())
        if thread_id is None
        else (f"{_SELECT_ADDRESSES} WHERE thread_id = ?{_ORDER_BY}", (thread_id,))
    )
    if url := parse_postgres_url(source):
        with closing(PostgresChatStore(url, for_user_graph=False, is_read_only=True)) as postgres_store:
            yield _SourceDatabase(
                postgres_store.verbatim_saver,
                postgres_store.catalog.db.run_query(query, *parameters),
                postgres_store.catalog,
            )
        return
    path = Path(source).expanduser().resolve()
    try:
        with closing(connect_read_only(path)) as connection:
            # Skip tombstone rows, whose thread ID is not a string.
            rows = [row for row in connection.execute(query, parameters) if isinstance(row[0], str)]
            if connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'chat_objects'").fetchone():
                db = Database(connection)
                yield _SourceDatabase(
                    CompactSqliteSaver(db, serde=create_verbatim_serde()), rows, Catalog(db)
                )
            else:
                stock_saver = SqliteSaver(connection, serde=create_verbatim_serde())
                langgraph_compat.skip_setup(stock_saver, connection)
                yield _SourceDatabase(stock_saver, rows, None)
    except sqlite3.Error as error:
        raise ChatError(f"{path} is not a LangGraph checkpoint database: {error}.") from error


def _choose_thread_id(
    store: WritableStore, thread_id: str, addresses: list[tuple[str, str]]
) -> tuple[str, set[Any]]:
    """Return the ID to import the thread under, and the addresses that are already stored under that ID.

    A suffix is appended to `thread_id` if it belongs to a thread that shares no checkpoint with `addresses`,
    such as thread "1" of another database.
    """
    existing_addresses = {
        row[1:] for row in store.catalog.db.run_query(f"{_SELECT_ADDRESSES} WHERE thread_id = ?", thread_id)
    }
    if existing_addresses and existing_addresses.isdisjoint(addresses):
        return _choose_thread_id(store, f"{thread_id}-{addresses[0][1][-6:]}", addresses)
    return thread_id, existing_addresses


def _reassign_thread(checkpoint_tuple: CheckpointTuple | None, thread_id: str) -> CheckpointTuple:
    """Set `thread_id` in the configs of `checkpoint_tuple`, in place, and return the tuple."""
    if checkpoint_tuple is None:
        raise ChatError("A checkpoint was deleted while it was being read.")
    for config in filter(None, [checkpoint_tuple.config, checkpoint_tuple.parent_config]):
        config["configurable"]["thread_id"] = thread_id
    return checkpoint_tuple


def _register_copied_thread(
    store: WorkingStore,
    thread_id: str,
    latest_checkpoint_id: str,
    source_catalog: Catalog | None,
    source_id: str,
) -> None:
    """Add the thread to the catalog, with the head, name, title and metadata in `source_catalog`, if any."""
    conversation = Conversation(thread_id, [])
    if source_catalog:
        conversation.name, conversation.title = (
            source_catalog.get_column(source_id, "name"),
            source_catalog.get_column(source_id, "title") or "",
        )
        conversation.metadata = select_portable_metadata(source_catalog.get_metadata(source_id))
    register_thread(
        store,
        conversation,
        (source_catalog and source_catalog.get_column(source_id, "head")) or latest_checkpoint_id,
    )
