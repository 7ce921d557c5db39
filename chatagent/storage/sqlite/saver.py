"""`CompactSqliteSaver`: a `SqliteSaver` that stores each message once instead of in every checkpoint."""

import sqlite3
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial, wraps
from typing import Any, Self, cast

import aiosqlite
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.utils import search_where

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.aiosqlite_compat import AiosqliteWorker
from chatagent.checkpoint.async_methods import AsyncSaverMixin, OptionalAwaitable
from chatagent.checkpoint.database import Database, connect_sqlite
from chatagent.checkpoint.packing import StatePacker
from chatagent.checkpoint.serialization import UserClassSerializer
from chatagent.checkpoint.shared_connection import open_shared_database
from chatagent.checkpoint.trace_channels import TRACE_PREFIX
from chatagent.errors import ReadOnlyError
from chatagent.storage.catalog import Catalog
from chatagent.storage.checkpoint_copy import create_verbatim_serde
from chatagent.storage.erasure import deletion, secure_delete
from chatagent.storage.sqlite.migration import migrate_on_first_write


def _run_on_connection_thread[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """Decorate a saver method to run on the aiosqlite connection's worker thread, if there is one."""

    @wraps(method)
    def call_on_worker(*args: P.args, **kwargs: P.kwargs) -> T:
        worker = cast("CompactSqliteSaver", args[0])._worker
        if worker is None or worker.is_current_thread:
            return method(*args, **kwargs)
        return worker.run_blocking(lambda: method(*args, **kwargs))

    return call_on_worker


class CompactSqliteSaver(AsyncSaverMixin, SqliteSaver):
    """A drop-in replacement for `SqliteSaver` and `AsyncSqliteSaver` that deduplicates messages.

    It uses the stock saver's tables and logic, but checkpoints and writes hold references to messages, which
    are stored once per thread. Each checkpointer method has an async counterpart, such as `aput`. Methods
    raise `StorageError` if the database cannot be read or written.

    Args:
        conn: A `sqlite3` or `aiosqlite` connection, which the caller closes, or an open `Database`.
        serde: The serializer. The default, `UserClassSerializer`, loads only data classes that the program
            has already imported, and never imports a module that stored data names.
        watch_messages: Whether to detect messages that are mutated in place. If no code mutates them, pass
            False to avoid copying and comparing each message.
        convert: Whether to allow writes to tables that a stock saver created. Without it they raise
            `ReadOnlyError`, because a stock saver cannot read a thread that this saver has written to.

    Attributes:
        max_cache_bytes: The memory budget for decoded messages, in addition to the largest single state.
        defers_image_loading: Whether images are loaded as lazy `Attachment` objects. The graph must support
            them, as the built-in graph does.
    """

    max_cache_bytes = 100_000_000
    defers_image_loading = False

    def __init__(
        self,
        conn: sqlite3.Connection | aiosqlite.Connection | Database,
        *,
        serde: SerializerProtocol | None = None,
        watch_messages: bool = True,
        convert: bool = False,
    ) -> None:
        connection: Any = conn.connection if isinstance(conn, Database) else conn
        super().__init__(connection, serde=serde or UserClassSerializer())
        self.watch_messages, self._allows_conversion = watch_messages, convert
        self._worker = AiosqliteWorker(conn) if isinstance(conn, aiosqlite.Connection) else None
        self._packer_cache = _PackerCache()
        # A list of at most one item, so that shallow copies of this saver share the lazily opened database.
        self._shared_database = [conn] if isinstance(conn, Database) else []

    @classmethod
    def from_conn_string(cls, conn_string: str, **options: Any) -> _SaverContextManager[Self]:  # type: ignore[override]
        """Return a context manager, for `with` or `async with`, that opens a saver and closes it on exit.

        Args:
            conn_string: The path of the SQLite file, or ":memory:".
            **options: The constructor's keyword arguments: `serde`, `watch_messages` and `convert`.
        """
        return _SaverContextManager(conn_string, partial(cls, **options))

    @property
    def db(self) -> Database:
        """The `Database` that wraps the connection, opened on first access."""
        if not self.is_setup:
            with self.lock:
                if not self._shared_database:
                    self._shared_database.append(self._open_database())
                with self._shared_database[0].lock:
                    langgraph_compat.skip_setup(self, self._shared_database[0].connection)
        return self._shared_database[0]

    def _open_database(self) -> Database:
        db = open_shared_database(self._worker.sqlite_connection if self._worker else self.conn)
        migrate_on_first_write(db)
        if db.has_stock_tables:
            db.pending_migration = partial(self._convert_stock_tables, db)
        return db

    def _convert_stock_tables(self, db: Database) -> None:
        """Add chatagent's tables to a stock saver's file, or raise `ReadOnlyError` without `convert=True`."""
        # `chat_objects` exists if another process has already converted the file.
        if not (self._allows_conversion or db.has_table("chat_objects")):
            raise ReadOnlyError(
                f"{db.path or 'This database'} has a stock saver's tables, so nothing was written. "
                "That saver could not read a thread once CompactSqliteSaver has written to it.",
                "To convert the file, back it up and pass convert=True.",
            )
        db.create_schema(is_shared=True)
        langgraph_compat.skip_setup(self, db.connection)

    def setup(self) -> OptionalAwaitable:  # type: ignore[override]
        """Initialize the database. Calling this is optional, since every method does so on first use.

        Returns:
            An awaitable. With an aiosqlite connection, initialization runs only when it is awaited.
        """
        if self._worker and not self._worker.is_current_thread:
            return OptionalAwaitable(partial(self._run_in_thread, self.setup))
        self.db.get_generation()
        return OptionalAwaitable()

    async def _run_in_thread(self, function: Callable[[], Any]) -> Any:
        return await (self._worker.run_async(function) if self._worker else super()._run_in_thread(function))

    @contextmanager
    def cursor(self, transaction: bool = True) -> Generator[sqlite3.Cursor]:
        """Yield a cursor in a write transaction or, if `transaction` is false, in a read transaction."""
        # Reentrant, so that the stock methods join the transaction that stores their messages.
        with self.db.transaction(write=transaction), closing(self.db.connection.cursor()) as cursor:
            yield cursor

    @contextmanager
    def open_packer(self, thread_id: object, *, write: bool) -> Iterator[StatePacker]:
        """Yield the cached `StatePacker` for `thread_id`, in a read or `write` transaction."""
        with self.db.transaction(write=write), self._packer_cache.open_packer(self, str(thread_id)) as packer:
            yield packer

    @_run_on_connection_thread
    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint, and any of its messages that are new, in one transaction.

        Args:
            config: The thread ID, the namespace, and the parent's checkpoint ID, if there is a parent.
            checkpoint: The checkpoint, which replaces a stored checkpoint with the same ID.
            metadata: The checkpoint's metadata.
            new_versions: The versions of the channels that have changed since the parent.

        Returns:
            The config that addresses the stored checkpoint.

        Raises:
            ReadOnlyError: A stock saver created the tables and `convert` is not set.
        """
        configurable = config["configurable"]
        with self.open_packer(configurable["thread_id"], write=True) as packer:
            if not configurable.get("checkpoint_id"):
                Catalog(self.db).ensure_thread(str(configurable["thread_id"]), checkpoint["ts"])
            # A run's first checkpoint only adds the input to the state that `get_tuple` just returned, so its
            # other channels cannot have been mutated.
            starts_run = bool(new_versions) and metadata.get("source") == "input"
            values = {
                channel: packer.pack_value(value, is_unmodified=starts_run and channel not in new_versions)
                for channel, value in checkpoint["channel_values"].items()
            }
            self._erase_replaced_row("checkpoints", configurable, checkpoint["id"])
            return super().put(config, {**checkpoint, "channel_values": values}, metadata, new_versions)

    @_run_on_connection_thread
    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Store one task's pending writes in one transaction.

        Args:
            config: Addresses the checkpoint from which the task ran.
            writes: The (channel, value) pairs.
            task_id: The task's ID.
            task_path: The task's path, which determines the order in which writes are applied.

        Raises:
            ReadOnlyError: A stock saver created the tables and `convert` is not set.
        """
        with self.open_packer(config["configurable"]["thread_id"], write=True) as packer:
            packed_writes = [
                (channel, packer.pack_value(value, is_unindexed=channel.startswith(TRACE_PREFIX)))
                for channel, value in writes
            ]
            configurable = config["configurable"]
            # The stock saver replaces existing rows only for LangGraph's special channels, such as errors.
            if all(channel in WRITES_IDX_MAP for channel, _ in writes):
                for channel, _ in writes:
                    self._erase_replaced_row(
                        "writes",
                        configurable,
                        configurable["checkpoint_id"],
                        task_id=task_id,
                        idx=WRITES_IDX_MAP[channel],
                    )
            super().put_writes(config, packed_writes, task_id, task_path)

    def _erase_replaced_row(
        self, table: str, configurable: Mapping[str, Any], checkpoint_id: str, **other_key_columns: Any
    ) -> None:
        """Securely erase a row that the stock saver would REPLACE, since a DELETE leaves stray copies."""
        key = {
            "thread_id": str(configurable["thread_id"]),
            "checkpoint_ns": configurable["checkpoint_ns"],
            "checkpoint_id": checkpoint_id,
            **other_key_columns,
        }
        secure_delete.delete_rows(
            self.db, table, " AND ".join(f"{column} = ?" for column in key), *key.values()
        )

    @_run_on_connection_thread
    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Load a checkpoint with its metadata and pending writes.

        Args:
            config: The thread ID and, optionally, a namespace and a checkpoint ID. Without a checkpoint ID,
                the latest checkpoint is loaded.

        Returns:
            The checkpoint tuple with its messages resolved, or None if there is no such checkpoint.

        Raises:
            UnloadableState: The default serializer cannot or may not load a class in the checkpoint.
        """
        with self.open_packer(config["configurable"]["thread_id"], write=False) as packer:
            if checkpoint_tuple := super().get_tuple(config):
                checkpoint_tuple.checkpoint["channel_values"] = packer.unpack_value(
                    checkpoint_tuple.checkpoint["channel_values"]
                )
                return checkpoint_tuple._replace(
                    pending_writes=packer.unpack_value(checkpoint_tuple.pending_writes)
                )
        return None

    @_run_on_connection_thread
    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """Load the data from which LangGraph rebuilds `DeltaChannel` values.

        Args:
            config: Addresses the checkpoint whose ancestors are read.
            channels: The names of the channels.

        Returns:
            For each channel, its nearest snapshot, if any, and the writes since, with messages resolved.

        Raises:
            UnloadableState: As for `get_tuple`.
        """
        with self.open_packer(config["configurable"]["thread_id"], write=False) as packer:
            return dict(
                packer.unpack_value(super().get_delta_channel_history(config=config, channels=channels))
            )

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Yield checkpoint tuples in descending order of checkpoint ID.

        Args:
            config: Selects a thread and, optionally, a namespace or a checkpoint. None selects all threads.
            filter: Metadata values that a checkpoint must have.
            before: Yield only checkpoints with a smaller ID than this config's.
            limit: The maximum number of checkpoints.

        Raises:
            UnloadableState: As for `get_tuple`.
        """
        # No lock is held between items. The stock method holds one, which deadlocks a loop that reads state.
        where_clause, parameters = search_where(config, filter, before)
        key_columns = "thread_id", "checkpoint_ns", "checkpoint_id"
        where_clause = f"{where_clause} AND" if where_clause else "WHERE"
        query = f"SELECT {', '.join(key_columns)} FROM checkpoints {where_clause}"
        query += f" thread_id != {secure_delete.TOMBSTONE} ORDER BY checkpoint_id DESC LIMIT ?"
        for row in self._fetch_rows(query, *parameters, -1 if limit is None else limit):
            if checkpoint_tuple := self.get_tuple({"configurable": dict(zip(key_columns, row, strict=True))}):
                yield checkpoint_tuple

    @_run_on_connection_thread
    def _fetch_rows(self, query: str, *parameters: Any) -> Sequence[Any]:
        return self.db.run_query(query, *parameters)

    @property
    def _erasure_serde(self) -> SerializerProtocol:
        """A serializer for erasure, which only looks for references and must not fail on a missing class."""
        return create_verbatim_serde() if isinstance(self.serde, UserClassSerializer) else self.serde

    @_run_on_connection_thread
    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy all checkpoints, writes and messages of `source_thread_id` to `target_thread_id`.

        Raises:
            ValueError: The target thread already has checkpoints.
        """
        source, target = str(source_thread_id), str(target_thread_id)
        with self.db.transaction():
            if self.db.run_query("SELECT 1 FROM checkpoints WHERE thread_id = ? LIMIT 1", target):
                raise ValueError(f"Cannot copy into thread {target!r}: it already has checkpoints")
            deletion.delete_thread(self.db, target)
            for table, columns in _COPIED_COLUMNS_BY_TABLE.items():
                self.db.run_query(
                    f"INSERT INTO {table} (thread_id, {columns})"
                    f" SELECT ?, {columns} FROM {table} WHERE thread_id = ? ORDER BY rowid",
                    target,
                    source,
                )
            Catalog(self.db).ensure_thread(target)

    @_run_on_connection_thread
    def delete_thread(self, thread_id: str) -> None:
        """Delete all checkpoints, writes, messages and catalog data of `thread_id`, if it exists."""
        deletion.delete_thread(self.db, str(thread_id))

    @_run_on_connection_thread
    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete every checkpoint whose `run_id` metadata is in `run_ids`, along with its writes."""
        deletion.delete_runs(self.db, self._erasure_serde, run_ids)

    @_run_on_connection_thread
    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Delete old checkpoints, or entire threads.

        Args:
            thread_ids: The threads to prune.
            strategy: "keep_latest" keeps each namespace's latest checkpoint and the ancestors that its
                `DeltaChannel`s are rebuilt from. "delete" deletes the threads.

        Raises:
            ValueError: `strategy` is neither of these values.
        """
        if strategy not in ("keep_latest", "delete"):
            raise ValueError(f"Unknown strategy {strategy!r}: use 'keep_latest' or 'delete'")
        for thread_id in map(str, thread_ids):
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                deletion.prune_to_latest(self.db, self._erasure_serde, thread_id)


class _SaverContextManager[T]:
    """Opens a saver on a `sqlite3` connection in `with`, or on an `aiosqlite` connection in `async with`."""

    def __init__(self, path: str, create_saver: Callable[[Any], T]) -> None:
        self._path, self._create_saver = path, create_saver

    def __enter__(self) -> T:
        self._connection = connect_sqlite(self._path)
        return self._create_saver(self._connection)

    def __exit__(self, *exception: object) -> None:
        self._connection.close()

    async def __aenter__(self) -> T:
        self._async_connection = await aiosqlite.Connection(
            partial(connect_sqlite, self._path), iter_chunk_size=64
        )
        return self._create_saver(self._async_connection)

    async def __aexit__(self, *exception: object) -> None:
        await self._async_connection.close()


class _PackerCache:
    """Caches a `StatePacker` per thread, and evicts all of them when the memory budget is exceeded."""

    def __init__(self) -> None:
        self._packers: dict[str, StatePacker] = {}
        self._generation: object = None
        self._cached_bytes = 0
        self._largest_state_bytes = 0

    @contextmanager
    def open_packer(self, saver: CompactSqliteSaver, thread_id: str) -> Iterator[StatePacker]:
        """Yield the packer for `thread_id`, and then add its growth to the cache's size."""
        generation = saver.db.get_generation(), saver.serde
        # The largest state is exempt from the budget; otherwise a large thread would be decoded at every
        # step.
        if (
            generation != self._generation
            or self._cached_bytes > saver.max_cache_bytes + self._largest_state_bytes
        ):
            self._packers, self._generation, self._cached_bytes = {}, generation, 0
        packer = self._packers.get(thread_id)
        initial_bytes = packer.estimated_bytes if packer else 0
        packer = self._packers[thread_id] = packer or StatePacker(
            saver.db, thread_id, saver.serde, saver.watch_messages, saver.defers_image_loading
        )
        yield packer
        self._cached_bytes += packer.estimated_bytes - initial_bytes
        self._largest_state_bytes = max(self._largest_state_bytes, packer.estimated_bytes - initial_bytes)


_COPIED_COLUMNS_BY_TABLE = {
    "checkpoints": "checkpoint_ns, checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata",
    "writes": "checkpoint_ns, checkpoint_id, task_id, task_path, idx, channel, type, value",
    "chat_objects": "key, message_id, hash, type, data",
}
