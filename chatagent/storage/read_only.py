"""Adapt a `ReadableStore` to the `WritableStore` protocol, which documents the methods."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

lazy from langgraph.checkpoint.base import BaseCheckpointSaver
lazy from langgraph.checkpoint.memory import InMemorySaver

from chatagent.checkpoint.database import Database
from chatagent.errors import ReadOnlyError
from chatagent.events import Listener
from chatagent.storage.protocols import ReadableStore, WritableStore
from chatagent.storage.reader import CheckpointReader
lazy from chatagent.storage.graph_store.write_log import StoreWrite


def raise_read_only() -> NoReturn:
    """Raise `ReadOnlyError`, with a hint on how to get a writable copy of a thread."""
    raise ReadOnlyError(
        "This database is open read-only.",
        "To modify a thread, `copy` it into your own database.",
    )


class ReadOnlyStore(WritableStore):
    """Delegates every read to `source`, and raises `ReadOnlyError` for every write."""

    is_read_only = True

    def __init__(self, source: ReadableStore) -> None:
        self._source, self.recall_store = source, self
        self.catalog = source.catalog

    @property
    def db(self) -> Database:
        return self._source.db

    @property
    def verbatim_saver(self) -> BaseCheckpointSaver[Any]:
        return self._source.verbatim_saver

    @cached_property
    def saver(self) -> BaseCheckpointSaver[Any]:
        """An empty saver that lets a graph load. It is never written: locking a thread fails first."""
        return InMemorySaver()

    def get_reader(self, thread_id: str) -> CheckpointReader:
        return self._source.get_reader(thread_id)

    def get_generation(self) -> object:
        return self._source.get_generation()

    def refresh_caches(self) -> None:
        self._source.refresh_caches()

    def get_data_version(self) -> object:
        return self._source.get_data_version()

    def search_messages(self, query: str, listener: Listener) -> Iterator[tuple[str, int]]:
        return self._source.search_messages(query, listener)

    def close(self) -> None:
        self._source.close()

    def get_message_counts(self) -> dict[str, int | None]:
        return self._source.get_message_counts()

    def load_head_messages(self) -> None:
        self._source.load_head_messages()

    def backup_to(self, path: Path) -> None:
        self._source.backup_to(path)

    def check_not_database_file(self, path: Path) -> None:
        self._source.check_not_database_file(path)

    def open_graph_store(self) -> NoReturn:
        raise_read_only()

    def open_working_store(
        self, thread_ids: Collection[str], *, erase_patterns: Sequence[bytes] | None = None
    ) -> NoReturn:
        raise_read_only()

    def delete_thread(self, thread_id: str) -> NoReturn:
        raise_read_only()

    def delete_branches(
        self, thread_id: str, checkpoint_ids: set[str], store_writes: Collection[StoreWrite]
    ) -> NoReturn:
        raise_read_only()
