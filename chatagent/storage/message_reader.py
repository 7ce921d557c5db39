"""Read a thread's stored messages by key, decoding each on demand."""

from collections.abc import Callable, Iterator, Sequence

from chatagent.checkpoint.database import Database
from chatagent.checkpoint.objects import CHUNK_SIZE, ObjectTable, parse_reference
from chatagent.records import Message
from chatagent.storage.decoding import decode_value, to_message, to_message_with_attachments

_BASE_CACHE_SIZE = 256  # In messages, in addition to those that `reserve_cache` requests.


class MessageReader:
    """Loads and caches the messages of one thread. A key identifies one version of one message."""

    def __init__(self, db: Database, thread_id: str) -> None:
        self.db = db
        self.thread_id = thread_id
        self.objects = ObjectTable(db, thread_id)
        self._message_cache: dict[int, Message] = {}
        self._cache_capacity = _BASE_CACHE_SIZE
        self._message_id_by_key: dict[int, str] = {}
        self._last_key = 0
        self._keys_by_rowid: dict[int, int] = {}

    def load_all_versions(self) -> None:
        """Load every message version into `db`, so that version lists, iteration and search are complete.

        This is a no-op here. A reader of a stock saver's tables overrides it.
        """

    def reserve_cache(self, message_count: int) -> None:
        """Enlarge the cache to fit `message_count` messages that will be read repeatedly."""
        self._cache_capacity = max(self._cache_capacity, message_count + _BASE_CACHE_SIZE)

    def load_messages(self, keys: list[int]) -> dict[int, Message]:
        """Return the message for each of `keys`. An erased key yields an empty message."""
        messages = {key: message for key in keys if (message := self._message_cache.get(key))}
        if missing_keys := [key for key in keys if key not in messages]:
            rows = self.objects.fetch_objects(missing_keys)
            decoded = {
                key: to_message_with_attachments(self.objects, decode_value(*row))
                for key, row in rows.items()
            }
            if len(self._message_cache) > self._cache_capacity:
                self._message_cache = {}
            self._message_cache.update(decoded)
            # Another process may have erased a message since its checkpoint was read.
            messages |= {key: decoded.get(key) or to_message("") for key in missing_keys}
        return messages

    def iter_all_messages(self) -> Iterator[Message]:
        """Yield every version of every message on all branches, except `RemoveMessage` entries."""
        keys = [key for key, message_id in self.get_message_ids().items() if message_id is not None]
        for start in range(0, len(keys), 1000):
            yield from (
                message
                for message in self.load_messages(keys[start : start + 1000]).values()
                if message.type != "remove"
            )

    def get_keys_by_rowid(self) -> dict[int, int]:
        """Map the `chat_objects` rowid of each of the thread's objects to its key, in ascending order.

        The search index uses the same rowids.
        """
        query = "SELECT id, key FROM chat_objects WHERE thread_id = ? AND key > ? ORDER BY key"
        self._keys_by_rowid.update(
            self.db.run_query(query, self.thread_id, next(reversed(self._keys_by_rowid.values()), 0))
        )
        return self._keys_by_rowid

    def load_message(self, key: int, page: Sequence[int | Message]) -> Message:
        """Return the message with `key`, prefetching the rest of its `page` on a cache miss.

        If `page` is not full, the messages stored after `key` are prefetched too, since a log or an export
        reads them next.
        """
        if message := self._message_cache.get(key):
            return message
        query = (
            "SELECT key FROM chat_objects WHERE thread_id = ? AND key BETWEEN ? AND ? AND +message_id > ''"
        )
        following_rows = (
            self.db.run_query(query, self.thread_id, key + 1, key + CHUNK_SIZE)
            if len(page) < CHUNK_SIZE
            else []
        )
        return self.load_messages(
            [
                *(item for item in page if isinstance(item, int)),
                *(following_key for (following_key,) in following_rows),
            ]
        )[key]

    def get_message_ids(self) -> dict[int, str]:
        """Map each object key to its message ID, or to None if the object is not a message version."""
        query = "SELECT key, message_id FROM chat_objects WHERE thread_id = ? AND key > ? ORDER BY key"
        if rows := self.db.run_query(query, self.thread_id, self._last_key):
            self._message_id_by_key.update(rows)
            self._last_key = rows[-1][0]
        return self._message_id_by_key

    def build_membership_test(self, key: int) -> Callable[[bytes], bool]:
        """Return a predicate for whether a list reference contains `key`, without expanding the list."""
        self.objects.load_all_chunks()
        containing_keys = {key}
        # One pass in key order suffices, because a chunk's key is greater than the keys that it contains.
        for chunk_key, item_keys in sorted(self.objects.chunks_by_key.items()):
            if not containing_keys.isdisjoint(item_keys):
                containing_keys.add(chunk_key)
        return lambda reference: not all(map(containing_keys.isdisjoint, parse_reference(reference)))

    def list_keys(self, message_id: str) -> list[int]:
        """Return the keys of all objects with `message_id`, including removals, oldest first."""
        query = "SELECT key FROM chat_objects WHERE thread_id = ? AND message_id = ? ORDER BY +key"
        return [key for (key,) in self.db.run_query(query, self.thread_id, message_id)] if message_id else []

    def list_version_keys(self, message_id: str) -> list[int]:
        """Return the keys of the versions of `message_id`, oldest first.

        Removals are excluded, except that a single key is returned without being decoded.
        """
        keys = self.list_keys(message_id)
        return (
            keys
            if len(keys) < 2
            else [key for key in keys if self.load_messages([key])[key].type != "remove"]
        )
