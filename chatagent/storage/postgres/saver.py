"""Adapters that run LangGraph's `PostgresSaver` and `PostgresStore` on the current session's connection."""

import asyncio
import copy
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from datetime import UTC
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.store.base import BaseStore, Op, Result
from langgraph.store.postgres import PostgresStore

from chatagent.checkpoint.async_methods import AsyncSaverMixin
from chatagent.checkpoint.database import BUSY_TIMEOUT_SECONDS
from chatagent.storage.checkpoint_copy import create_verbatim_serde
from chatagent.storage.postgres.connection import PostgresDatabase
from chatagent.storage.postgres.encoding_cache import CachingSerializer
from chatagent.storage.postgres.reader import WRITE_ORDER_KEY


class SessionSaver(AsyncSaverMixin):
    """A checkpointer that delegates to `stock_saver`, using `serde` and the current session's connection.

    Its writes therefore join the open transaction, and use the connection that holds the thread's lock.
    """

    def __init__(
        self, postgres: PostgresDatabase, stock_saver: PostgresSaver, serde: SerializerProtocol
    ) -> None:
        super().__init__(serde=serde)
        self._postgres, self._stock_saver = postgres, stock_saver

    @contextmanager
    def bind_stock_saver(self) -> Iterator[PostgresSaver]:
        """Yield a copy of the stock saver that is bound to the current session and to `self.serde`."""
        with self._postgres.acquire_session() as session:
            saver: Any = copy.copy(self._stock_saver)
            saver.conn, saver.serde, saver.lock = session.connection, self.serde, nullcontext()
            yield saver

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        with self.bind_stock_saver() as saver:
            return saver.get_tuple(config)

    def list(self, config: RunnableConfig | None, **filters: Any) -> Iterator[CheckpointTuple]:
        with self.bind_stock_saver() as saver:
            return iter([*saver.list(config, **filters)])

    def put(
        self, config: RunnableConfig, checkpoint: Any, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        """Store a checkpoint, adding the server's time to its metadata under `WRITE_ORDER_KEY`."""
        with self._postgres.transaction(), self.bind_stock_saver() as saver:
            server_timestamp = (
                self._postgres.fetch_value("SELECT clock_timestamp()")
                .astimezone(UTC)
                .isoformat(timespec="microseconds")
            )
            return saver.put(config, checkpoint, metadata | {WRITE_ORDER_KEY: server_timestamp}, new_versions)

    def put_writes(self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = "") -> None:
        with self._postgres.transaction(), self.bind_stock_saver() as saver:
            saver.put_writes(config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        with self._postgres.transaction(), self.bind_stock_saver() as saver:
            saver.delete_thread(thread_id)

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Any) -> Any:
        with self.bind_stock_saver() as saver:
            return saver.get_delta_channel_history(config=config, channels=channels)

    def with_allowlist(self, extra_allowlist: Any) -> SessionSaver:
        """Return a saver whose serializer also loads the classes in `extra_allowlist`."""
        serde, stock_saver = self.serde, copy.copy(self._stock_saver)
        stock_saver.serde = serde.inner if isinstance(serde, CachingSerializer) else serde
        extended_serde = stock_saver.with_allowlist(extra_allowlist).serde
        extended_serde = (
            CachingSerializer(extended_serde, serde.watch_messages)
            if isinstance(serde, CachingSerializer)
            else extended_serde
        )
        return SessionSaver(self._postgres, self._stock_saver, extended_serde)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self._stock_saver.get_next_version(current, channel)


@contextmanager
def open_stock_saver(url: str) -> Iterator[PostgresSaver]:
    """Yield a plain `PostgresSaver` on `url`, as an export target. Only the stock tables are created."""
    with closing(PostgresDatabase(url)) as postgres, postgres.acquire_session() as session:
        serde = CachingSerializer(create_verbatim_serde(), watch_messages=False)
        saver = PostgresSaver(session.connection, serde=serde)
        saver.setup()
        yield saver


class SessionGraphStore(BaseStore):
    """A graph store that delegates to LangGraph's `PostgresStore` on the current session's connection."""

    def __init__(self, postgres: PostgresDatabase) -> None:
        self._postgres = postgres
        with postgres.hold_lock("", timeout=BUSY_TIMEOUT_SECONDS), postgres.acquire_session() as session:
            PostgresStore(session.connection).setup()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        with self._postgres.acquire_session() as session:
            return PostgresStore(session.connection).batch(ops)

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, ops)
