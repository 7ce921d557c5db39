"""Mirror the messages of a stock saver in SQLite, so that views and search work on them unchanged."""

from collections.abc import Callable, Iterable, Iterator

from chatagent.checkpoint.database import Database, connect_sqlite
from chatagent.events import Listener
from chatagent.storage.catalog import SqlDatabase
from chatagent.storage.external.reader import EncodedValue, ReaderMirror, StockReader
from chatagent.storage.fulltext import build_all_words_query
from chatagent.storage.search import search_index, update_search_index


class MessageMirror(ReaderMirror):
    """An in-memory database of the messages that have been read from `source`, and the readers that fill it.

    Args:
        source: The database that has the saver's tables.
        create_reader: Builds the reader of those tables, from this mirror and a thread ID.
        transcoder: Converts a stored value to MessagePack, if the saver has a custom serializer.
    """

    def __init__(
        self,
        source: SqlDatabase,
        create_reader: Callable[[ReaderMirror, str], StockReader],
        transcoder: Callable[[EncodedValue], EncodedValue] | None = None,
    ) -> None:
        self.source, self._create_reader, self._transcoder = source, create_reader, transcoder
        self.refresh_count = 0
        self.discard_messages()

    def discard_messages(self) -> None:
        """Discard all messages and readers. `db` is replaced, so it can serve as a store's generation."""
        self.db = Database(connect_sqlite(":memory:"))
        self._readers: dict[str, StockReader] = {}

    def mark_stale(self) -> None:
        """Make the readers look for new writes the next time that they list a message's versions."""
        self.refresh_count += 1

    def get_reader(self, thread_id: str) -> StockReader:
        """Return the cached reader for `thread_id`, reusing its decoded messages."""
        if thread_id not in self._readers:
            self._readers[thread_id] = self._create_reader(self, thread_id)
        return self._readers[thread_id]

    def transcode_value(self, stored: EncodedValue) -> EncodedValue:
        """Return `stored` converted by the transcoder, or unchanged if there is no transcoder."""
        return self._transcoder(stored) if self._transcoder else stored

    def search_messages(
        self, query: str, find_candidates: Callable[[str], Iterable[str]], listener: Listener
    ) -> Iterator[tuple[str, int]]:
        """Yield the thread ID and key of each message that has every word of `query`.

        `source` has no index, so `find_candidates(query)` scans it for the IDs of the threads that may match,
        newest first. Only those threads are mirrored and indexed.
        """
        if fts_query := build_all_words_query(query):
            for thread_id in find_candidates(query):
                self.get_reader(thread_id).load_all_versions()
                update_search_index(self.db, listener)
                yield from search_index(self.db, fts_query, thread_id)
