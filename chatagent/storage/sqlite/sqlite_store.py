"""The default storage back end: a SQLite database in chatagent's own format."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

lazy from langgraph.checkpoint.base import BaseCheckpointSaver
lazy from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
lazy from langgraph.store.base import BaseStore

from chatagent.checkpoint.database import BUSY_TIMEOUT_SECONDS, Database
from chatagent.errors import StorageError
from chatagent.events import Listener
from chatagent.storage.catalog import Catalog
from chatagent.storage.erasure import secure_delete
from chatagent.storage.fulltext import build_all_words_query
from chatagent.storage.protocols import WorkingStore
from chatagent.storage.reader import CheckpointReader
from chatagent.storage.search import search_index, update_search_index
lazy from chatagent.storage.checkpoint_copy import create_verbatim_serde
lazy from chatagent.storage.erasure import deletion
lazy from chatagent.storage.erasure.branch_deletion import delete_branches
lazy from chatagent.storage.erasure.plan import ErasurePlanner
lazy from chatagent.storage.graph_store.sqlite import open_sqlite_store
lazy from chatagent.storage.graph_store.write_log import StoreWrite, erase_store_writes, list_store_writes
lazy from chatagent.storage.sqlite.saver import CompactSqliteSaver

# A marker table that exists from an erasure until the file and its WAL have been scrubbed.
_SCRUB_PENDING_TABLE = "chat_unscrubbed"


class SqliteChatStore(WorkingStore):
    """Stores checkpoints, messages, the catalog and the search index in one SQLite database.

    Args:
        db: The database, which `close` closes.
        for_user_graph: Whether `saver` must support nodes that mutate messages in place and state that
            contains user classes. The built-in graph needs neither.
    """

    is_read_only = False

    def __init__(self, db: Database, for_user_graph: bool = False) -> None:

        self._db, self._is_for_user_graph = db, for_user_graph
        self.catalog = Catalog(db)
        self.recall_store = self
        self._exit_stack = ExitStack()

    @property
    def db(self) -> Database:
        return self._db

    @cached_property
    def compact_saver(self) -> CompactSqliteSaver:
        # Erasure and the built-in graph need no user classes, so their instances are loaded as dicts.
        serde = JsonPlusSerializer(allowed_msgpack_modules=None)
        return CompactSqliteSaver(self.db, serde=serde, watch_messages=self._is_for_user_graph)

    @cached_property
    def saver(self) -> BaseCheckpointSaver[Any]:
        if self._is_for_user_graph:
            return CompactSqliteSaver(self.db)
        saver = CompactSqliteSaver(self.db, serde=self.compact_saver.serde, watch_messages=False)
        saver.defers_image_loading = True
        return saver

    def open_graph_store(self) -> BaseStore:
        # Two processes must not run the graph store's migrations concurrently.
        with self.db.hold_lock("", timeout=BUSY_TIMEOUT_SECONDS):
            return open_sqlite_store(self.db.path, self._exit_stack)

    @cached_property
    def verbatim_saver(self) -> BaseCheckpointSaver[Any]:
        return CompactSqliteSaver(self.db, serde=create_verbatim_serde())

    def get_reader(self, thread_id: str) -> CheckpointReader:
        return CheckpointReader(self.db, thread_id)

    def get_generation(self) -> object:
        return self.db.get_generation()

    def refresh_caches(self) -> None:
        """Do nothing: every query sees the latest commit."""

    def get_data_version(self) -> object:
        self.db.check_file_exists()
        return self.db.get_data_version()

    def search_messages(self, query: str, listener: Listener) -> Iterator[tuple[str, int]]:
        update_search_index(self.db, listener)
        return search_index(self.db, build_all_words_query(query))

    @contextmanager
    def open_working_store(
        self, thread_ids: Collection[str], *, erase_patterns: Sequence[bytes] | None = None
    ) -> Iterator[WorkingStore]:
        """Yield this store itself, since every thread is already in SQLite form."""
        yield self

    def backup_to(self, path: Path) -> None:
        self.db.backup_to(path)

    def check_not_database_file(self, path: Path) -> None:
        self.db.check_not_database_file(path)

    def delete_thread(self, thread_id: str) -> None:
        with self.erasure_transaction(thread_id):
            erase_store_writes(self.db, list_store_writes(self.db, thread_id))
            self.compact_saver.delete_thread(thread_id)

    def delete_branches(
        self, thread_id: str, checkpoint_ids: set[str], store_writes: Collection[StoreWrite]
    ) -> None:
        with self.erasure_transaction(thread_id):
            tables = deletion.SqliteThreadTables(self.db, self.compact_saver.serde, thread_id)
            delete_branches(tables, checkpoint_ids, store_writes)

    @contextmanager
    def erasure_transaction(self, thread_id: str | None = None) -> Iterator[None]:
        message_ids_query = "SELECT message_id FROM chat_objects WHERE thread_id = ? AND message_id != ''"
        with self.db.transaction():
            initial_version_counts = Counter(self.db.run_query(message_ids_query, thread_id))
            yield
            if deleted_versions := initial_version_counts - Counter(
                self.db.run_query(message_ids_query, thread_id)
            ):
                self.redact_citations({message_id for (message_id,) in deleted_versions})
            secure_delete.rewrite_small_tables(self.db)
            self.db.run_query(f"CREATE TABLE IF NOT EXISTS {_SCRUB_PENDING_TABLE} (empty)")
        self._scrub_file(BUSY_TIMEOUT_SECONDS)

    def redact_citations(self, message_ids: set[str]) -> None:
        with self.db.transaction():
            (planner := ErasurePlanner(self.db)).plan_citing_rows(message_ids)
            deletion.apply_erasure_plan(self.db, self.compact_saver.serde, planner.plan)

    def finish_pending_scrub(self) -> None:
        """Retry a scrub that a full disk, a crash or a concurrent reader prevented. Failures are ignored."""
        if self.db.has_table(_SCRUB_PENDING_TABLE):
            with suppress(StorageError):
                self._scrub_file(timeout=0)

    def _scrub_file(self, timeout: float) -> None:
        """Remove all remnants of erased data from the database file and its WAL.

        Raises:
            StorageError: The scrub failed, or another reader blocked it for `timeout` seconds.
        """
        try:
            # Checkpoint the WAL first, so that the erased pages are zeroed even if VACUUM fails.
            self.db.truncate_wal(timeout=0)
            secure_delete.vacuum_if_needed(self.db)
            if not self.db.truncate_wal(timeout):
                raise StorageError(
                    "Another process's read is blocking the WAL checkpoint.",
                    "Close that process.",
                )
            self.db.run_query(f"DROP TABLE IF EXISTS {_SCRUB_PENDING_TABLE}")
        except StorageError as error:
            raise StorageError(
                f"The data was erased permanently, but copies may remain in the file. {error.cause}",
                "Resolve the storage error; the next command retries the WAL checkpoint and VACUUM, "
                "which may need free space of twice the file's size.",
            ) from error

    def close(self) -> None:
        self._exit_stack.close()
        self.db.close()
