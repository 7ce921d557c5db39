"""The PostgreSQL store, which is read-only if the database role has no write access."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

lazy from langgraph.checkpoint.postgres import PostgresSaver
lazy from langgraph.checkpoint.serde.base import SerializerProtocol
lazy from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
lazy from langgraph.store.base import BaseStore

from chatagent.checkpoint import schema
from chatagent.checkpoint.database import BUSY_TIMEOUT_SECONDS, Database
from chatagent.errors import ChatError
from chatagent.events import Listener
from chatagent.storage.erasure.branch_deletion import delete_branches
from chatagent.storage.external import search_patterns
from chatagent.storage.external.catalog import LATEST_CHECKPOINTS_SQL, TIPS_SQL, ExternalCatalog
from chatagent.storage.external.message_mirror import MessageMirror
from chatagent.storage.external.reader import MESSAGE_WRITES_CONDITION, EncodedValue, StockReader
from chatagent.storage.graph_store.write_log import StoreWrite, erase_store_writes, list_store_writes
from chatagent.storage.postgres.catalog import PostgresCatalog
from chatagent.storage.postgres.connection import PostgresDatabase
from chatagent.storage.postgres.deletion import PostgresThreadTables, find_threads_containing
from chatagent.storage.postgres.reader import MESSAGES_HEADER_SQL, PostgresReader, parse_array_length
from chatagent.storage.protocols import WorkingStore, WritableStore
from chatagent.storage.read_only import raise_read_only
lazy from chatagent.checkpoint.serialization import UserClassSerializer
lazy from chatagent.storage.checkpoint_copy import create_verbatim_serde
lazy from chatagent.storage.postgres.encoding_cache import CachingSerializer
lazy from chatagent.storage.postgres.saver import SessionGraphStore, SessionSaver
lazy from chatagent.storage.postgres.working_copy import WorkingCopy

# For each table: whether the role may read it and whether it may write it, or NULLs if it does not exist.
_PRIVILEGES_SQL = """
SELECT has_table_privilege(to_regclass(name), 'SELECT'),
    has_table_privilege(to_regclass(name), 'INSERT') AND current_setting('transaction_read_only') = 'off'
FROM unnest(ARRAY['checkpoints', 'chat_threads', 'chat_erasures']) name
"""


class PostgresChatStore(WritableStore):
    """Stores threads in the stock `PostgresSaver`'s tables, with the catalog in separate tables.

    Args:
        source: A PostgreSQL URL or a `PostgresSaver`.
        for_user_graph: Whether `saver` must support user classes and messages that are mutated in place.
        read_only_if_external: Open the database read-only, creating no tables, if it has checkpoints but no
            catalog.
        is_read_only: Open the database read-only in every case.

    Raises:
        ChatError: `source` is another kind of saver, the connection fails, or the store is read-only and has
            no readable checkpoints table.
    """

    def __init__(
        self,
        source: str | Any,
        *,
        for_user_graph: bool,
        read_only_if_external: bool = False,
        is_read_only: bool = False,
    ) -> None:

        self._user_saver: PostgresSaver | None = (
            None if isinstance(source, str) else _require_postgres_saver(source)
        )
        self._postgres = postgres = PostgresDatabase(self._user_saver.conn if self._user_saver else source)
        (can_read, can_write), (has_catalog, _), (can_read_erasures, _) = postgres.run_query(_PRIVILEGES_SQL)
        is_external = (
            can_read and not has_catalog and postgres.fetch_value("SELECT true FROM checkpoints LIMIT 1")
        )
        postgres.is_read_only = self.is_read_only = (
            is_read_only or can_write is False or bool(read_only_if_external and is_external)
        )
        self.catalog = (
            ExternalCatalog(postgres) if self.is_read_only and not has_catalog else PostgresCatalog(postgres)
        )
        self.recall_store = self
        self._mirror = MessageMirror(postgres, PostgresReader, self._transcode_value)
        self._is_for_user_graph = for_user_graph
        if self.is_read_only and not can_read:
            self.close()
            raise ChatError(
                "This database has no LangGraph checkpoints that this role may read.", "Check the URL."
            )
        self._erasure_count: int | None = None
        self._has_erasures_table = bool(can_read_erasures or not self.is_read_only)
        if not self.is_read_only and (can_read is None or can_read_erasures is None):
            self._create_schema()

    @property
    def db(self) -> Database:
        return self._mirror.db

    @cached_property
    def saver(self) -> SessionSaver:
        """The checkpointer that graphs run on. First access migrates the stock tables, unless read-only."""
        default_serde = (
            UserClassSerializer()
            if self._is_for_user_graph
            else JsonPlusSerializer(allowed_msgpack_modules=None)
        )
        serde = self._user_saver.serde if self._user_saver else default_serde
        saver = self._create_saver(
            serde if self._has_custom_serde else CachingSerializer(serde, self._is_for_user_graph)
        )
        if not self.is_read_only:
            self._migrate_saver_tables(saver)
        return saver

    @cached_property
    def verbatim_saver(self) -> SessionSaver:
        return (
            self.saver
            if self._has_custom_serde
            else self._create_saver(CachingSerializer(create_verbatim_serde(), watch_messages=False))
        )

    def open_graph_store(self) -> BaseStore:
        return SessionGraphStore(self._postgres)

    def get_reader(self, thread_id: str) -> StockReader:
        return self._mirror.get_reader(thread_id)

    def get_generation(self) -> object:
        return self._mirror.db

    def search_messages(self, query: str, listener: Listener) -> Iterator[tuple[str, int]]:
        self.refresh_caches()
        return self._mirror.search_messages(query, self._find_candidate_threads, listener)

    def refresh_caches(self) -> None:
        """Mark the mirrored messages as stale, and discard them if any process has erased data."""
        self._mirror.mark_stale()
        erasure_count = (
            self._postgres.run_cached_query("SELECT count(*) FROM chat_erasures")[0][0]
            if self._has_erasures_table
            else 0
        )
        if self._erasure_count not in (None, erasure_count):
            self._mirror.discard_messages()
        self._erasure_count = erasure_count

    def get_data_version(self) -> object:
        """Return the server's MVCC snapshot, which changes at any commit and needs no table or privilege."""
        return self._postgres.fetch_value("SELECT pg_current_snapshot()::text")

    def get_message_counts(self) -> dict[str, int | None]:
        """Return the latest checkpoint's message count for each thread that has no head in the catalog."""
        rows = self._postgres.run_query(
            f"SELECT id, {MESSAGES_HEADER_SQL} FROM ({LATEST_CHECKPOINTS_SQL}) threads"
            " JOIN checkpoints c ON thread_id = id AND checkpoint_ns = '' AND checkpoint_id = newest"
        )
        threads_with_head = (
            set(self._postgres.run_query("SELECT id FROM chat_threads WHERE head IS NOT NULL"))
            if isinstance(self.catalog, PostgresCatalog)
            else ()
        )
        return {
            thread_id: parse_array_length(header)
            for thread_id, header in rows
            if (thread_id,) not in threads_with_head
        }

    def load_head_messages(self) -> None:
        for thread_id, head in self._postgres.run_query("SELECT id, head FROM chat_threads"):
            reader = self.get_reader(thread_id)
            reader.load_checkpoint(head or reader.get_latest_id() or "")

    @contextmanager
    def open_working_store(
        self, thread_ids: Collection[str], *, erase_patterns: Sequence[bytes] | None = None
    ) -> Iterator[WorkingStore]:
        """Yield an in-memory `WorkingCopy` of the threads, and write its changes back in one transaction."""
        if self.is_read_only:
            raise_read_only()
        affected_thread_ids = [] if erase_patterns is None else self._find_threads_for_erasure(erase_patterns)
        working_copy = WorkingCopy(self._postgres, self.verbatim_saver)
        working_copy.fetch_threads({*thread_ids, *affected_thread_ids}, erase_patterns is not None)
        yield working_copy.store
        with self._postgres.transaction():
            if working_copy.write_back_changes() and erase_patterns is not None:
                self._record_erasure()
        self.refresh_caches()

    def delete_thread(self, thread_id: str) -> None:
        with self._erasure_transaction(thread_id):
            erase_store_writes(self._postgres, list_store_writes(self._postgres, thread_id))
            self.verbatim_saver.delete_thread(thread_id)
            self.catalog.delete_thread(thread_id)

    def delete_branches(
        self, thread_id: str, checkpoint_ids: set[str], store_writes: Collection[StoreWrite]
    ) -> None:
        with self._erasure_transaction(thread_id):
            delete_branches(PostgresThreadTables(self.catalog, thread_id), checkpoint_ids, store_writes)

    def backup_to(self, path: Path) -> NoReturn:
        raise ChatError("`backup` supports only SQLite databases.", "Use pg_dump.")

    def close(self) -> None:
        self._postgres.close()
        self._mirror.db.close()

    def _transcode_value(self, stored: EncodedValue) -> EncodedValue:
        """Re-encode `stored` as MessagePack if the user's saver has a custom serializer."""
        if not (self._user_saver and self._has_custom_serde):
            return stored

        return create_verbatim_serde().dumps_typed(self._user_saver.serde.loads_typed(stored))

    def _find_candidate_threads(self, query: str) -> Iterable[str]:
        """Return the IDs of the threads that may have a message with every word of `query`, newest first."""
        if self._has_custom_serde:
            return [info.id for info in self.catalog.list_threads()]
        patterns = search_patterns.build_byte_patterns(query, _escape_byte, r"\\[0-7]{3}")
        matches_condition = "encode(blob, 'escape') ~ ALL(?)"
        rows = self._postgres.run_query(
            f"""SELECT thread_id FROM (
                SELECT thread_id, checkpoint_id FROM checkpoint_writes
                WHERE checkpoint_ns = '' AND {MESSAGE_WRITES_CONDITION} AND {matches_condition}
                UNION ALL
                SELECT thread_id, checkpoint_id FROM ({TIPS_SQL}) tips, LATERAL (
                    SELECT blob FROM checkpoints c JOIN checkpoint_blobs USING (thread_id, checkpoint_ns)
                    WHERE thread_id = tips.thread_id AND checkpoint_ns = ''
                    AND checkpoint_id = tips.checkpoint_id AND channel = 'messages'
                    AND version = checkpoint -> 'channel_versions' ->> 'messages' LIMIT 1
                ) found WHERE {matches_condition}
            ) hits GROUP BY thread_id ORDER BY max(checkpoint_id) DESC""",
            patterns,
            patterns,
        )
        return [thread_id for (thread_id,) in rows]

    def _find_threads_for_erasure(self, patterns: Sequence[bytes]) -> list[str]:
        """Return the IDs of the threads that may contain any of `patterns`, or any retrieved passage."""
        if self._has_custom_serde:
            return [info.id for info in self.catalog.list_threads()]
        return find_threads_containing(self._postgres, patterns)

    @property
    def _has_custom_serde(self) -> bool:
        """Whether the user's saver has a serializer, such as an encrypting one, that SQL cannot search."""
        return self._user_saver is not None and type(self._user_saver.serde).__name__ != "JsonPlusSerializer"

    def _create_saver(self, serde: SerializerProtocol) -> SessionSaver:
        with self._postgres.acquire_session() as session:
            return SessionSaver(self._postgres, self._user_saver or PostgresSaver(session.connection), serde)

    def _create_schema(self) -> None:
        self.saver  # noqa: B018 (creating the saver creates the stock tables)
        with self._postgres.hold_lock("", timeout=BUSY_TIMEOUT_SECONDS), self._postgres.transaction():
            for statement in (*schema.CATALOG_STATEMENTS, schema.CREATE_ERASURES_TABLE):
                self._postgres.run_query(statement)

    def _migrate_saver_tables(self, saver: SessionSaver) -> None:
        """Run `setup` only if migrations are pending, because it always requires the CREATE privilege."""
        with saver.bind_stock_saver() as stock_saver:
            has_table = self._postgres.has_table("checkpoint_migrations")
            applied_count = has_table and self._postgres.fetch_value(
                "SELECT count(*) FROM checkpoint_migrations"
            )
            is_current = applied_count >= len(stock_saver.MIGRATIONS)
        if not is_current:
            with (
                self._postgres.hold_lock("", timeout=BUSY_TIMEOUT_SECONDS),
                saver.bind_stock_saver() as stock_saver,
            ):
                stock_saver.setup()

    @contextmanager
    def _erasure_transaction(self, thread_id: str) -> Iterator[None]:
        """Open a transaction that also redacts the recalled copies of messages deleted from `thread_id`."""

        def count_versions() -> Counter[str]:
            self._mirror.discard_messages()
            (reader := self.get_reader(thread_id)).load_all_versions()
            return Counter(filter(None, reader.get_message_ids().values()))

        with self._postgres.transaction():
            initial_version_counts = count_versions() if self._find_threads_for_erasure(()) else Counter()
            yield
            if initial_version_counts and (deleted_versions := initial_version_counts - count_versions()):
                with self.open_working_store([], erase_patterns=()) as working_store:
                    working_store.redact_citations(set(deleted_versions))
            self._record_erasure()
        self._mirror.discard_messages()

    def _record_erasure(self) -> None:
        """Add a row to `chat_erasures`, which makes every process discard its cached messages."""
        self._postgres.run_query("INSERT INTO chat_erasures DEFAULT VALUES")


def _require_postgres_saver(saver: Any) -> PostgresSaver:
    if not isinstance(saver, PostgresSaver):
        raise ChatError(
            f"Unsupported checkpointer {type(saver).__name__}: expected a PostgresSaver or a SQLite database."
        )
    return saver


def _escape_byte(byte: int) -> str:
    """Return a regular expression for a letter's or digit's `byte` in the output of `encode(…, 'escape')`."""
    return chr(byte) if byte < 0x80 else f"\\\\{byte:03o}"
