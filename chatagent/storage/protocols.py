"""The interfaces through which the rest of the program uses a storage back end.

`SqliteChatStore` and `PostgresChatStore` are writable. A back end that can only be read, such as
`StockSqliteStore`, implements `ReadableStore`, and `ReadOnlyStore` adds the write methods, which raise
`ReadOnlyError`.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

lazy from langgraph.checkpoint.base import BaseCheckpointSaver
lazy from langgraph.store.base import BaseStore

from chatagent.checkpoint.database import Database
from chatagent.errors import ChatError
from chatagent.events import Listener
from chatagent.storage.catalog import Catalog
from chatagent.storage.reader import CheckpointReader
lazy from chatagent.storage.graph_store.write_log import StoreWrite
lazy from chatagent.storage.sqlite.saver import CompactSqliteSaver


class ReadableStore(Protocol):
    """A source of threads to list, view, search and copy. Methods with a body are optional.

    A back end without chatagent's SQLite tables can delegate `db`, `get_reader`, `get_generation`,
    `refresh_caches` and `search_messages` to a `MessageMirror`.

    Attributes:
        catalog: The threads, with their names, heads and metadata.
    """

    catalog: Catalog

    @property
    def db(self) -> Database:
        """The SQLite database with the messages that readers load, and their full-text index."""

    @property
    def verbatim_saver(self) -> BaseCheckpointSaver[Any]:
        """A saver for copying checkpoints. It needs none of the classes that they contain."""

    def get_reader(self, thread_id: str) -> CheckpointReader:
        """Return a reader of the thread's checkpoints, which is valid until the generation changes."""

    def get_generation(self) -> object:
        """Return a token that changes when stored messages may have been erased, invalidating caches."""

    def refresh_caches(self) -> None:
        """Make the writes and erasures of other processes visible to later reads."""

    def get_data_version(self) -> object:
        """Return a token that changes when another process writes. May raise `StorageError`."""

    def search_messages(self, query: str, listener: Listener) -> Iterator[tuple[str, int]]:
        """Yield the thread ID and key of each message that has every word of `query`, newest first."""

    def close(self) -> None:
        """Release the connections that the store opened."""

    def get_message_counts(self) -> dict[str, int | None]:
        """Return message counts by thread ID, for the threads that one bulk query can count."""
        return {}

    def load_head_messages(self) -> None:
        """Load the messages at every thread's head into `db`, so that recall can search them."""
        return

    def backup_to(self, path: Path) -> None:
        """Write a consistent copy of the database to `path`. Raises `ChatError` if that is unsupported."""
        raise ChatError("`backup` supports only SQLite databases.")

    def check_not_database_file(self, path: Path) -> None:
        """Raise `ChatError` if `path` is the store's own file."""
        return


class WritableStore(ReadableStore, Protocol):
    """A store that graphs can run on, and that threads can be imported into and deleted from.

    Attributes:
        is_read_only: Whether every write raises `ReadOnlyError`, as for a read-only database role.
        recall_store: The store in which recall searches earlier conversations; usually this one.
    """

    is_read_only: bool
    recall_store: ReadableStore

    @property
    def saver(self) -> BaseCheckpointSaver[Any]:
        """The checkpointer that graphs run on."""

    def open_graph_store(self) -> BaseStore:
        """Return the `runtime.store` for a graph that has none of its own."""

    def open_working_store(
        self, thread_ids: Collection[str], *, erase_patterns: Sequence[bytes] | None = None
    ) -> AbstractContextManager[WorkingStore]:
        """Open `thread_ids` in SQLite form, and keep the changes that the `with` block makes.

        For an erasure, pass the byte strings to be erased, if any: every thread that contains one is
        included, as are the entire catalog and the graph store.
        """

    def delete_thread(self, thread_id: str) -> None:
        """Erase the thread, its graph store writes, and the passages that recall copied from it."""

    def delete_branches(
        self, thread_id: str, checkpoint_ids: set[str], store_writes: Collection[StoreWrite]
    ) -> None:
        """Erase `checkpoint_ids`, and the `store_writes` that the steps leading to them made."""


class WorkingStore(WritableStore, Protocol):
    """A store whose `db` also has the checkpoints. Import and `forget` operate on those tables directly."""

    @property
    def compact_saver(self) -> CompactSqliteSaver:
        """A saver on `db` that loads instances of user classes as dicts."""

    def erasure_transaction(self, thread_id: str | None = None) -> AbstractContextManager[None]:
        """Open a transaction, after which no erased data remains in the file or its write-ahead log.

        Messages that the block deletes from `thread_id` are also redacted from recalled passages.
        """

    def redact_citations(self, message_ids: set[str]) -> None:
        """Redact the passages, in any thread, that recall copied from `message_ids`."""
