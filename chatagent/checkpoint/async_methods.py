"""A checkpointer's async methods, derived from its synchronous methods."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple


def _create_async_method(method_name: str) -> Any:
    """Return an async method that runs the synchronous method `method_name` on another thread."""

    async def call_in_thread(self: AsyncSaverMixin, *args: Any, **kwargs: Any) -> Any:
        return await self._run_in_thread(lambda: getattr(self, method_name)(*args, **kwargs))

    return call_in_thread


class AsyncSaverMixin(BaseCheckpointSaver[str]):
    """Implements each async checkpointer method by running its synchronous counterpart on another thread.

    A subclass can override `_run_in_thread` to choose the thread.
    """

    async def _run_in_thread(self, function: Callable[[], Any]) -> Any:
        return await asyncio.to_thread(function)

    aget_tuple = _create_async_method("get_tuple")
    aput = _create_async_method("put")
    adelete_thread = _create_async_method("delete_thread")
    adelete_for_runs = _create_async_method("delete_for_runs")
    acopy_thread = _create_async_method("copy_thread")
    aprune = _create_async_method("prune")
    aget_delta_channel_history = _create_async_method("get_delta_channel_history")

    # Defined explicitly, because LangGraph passes `task_path` only if the signature declares it.
    async def aput_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        """Run `put_writes` on another thread."""
        await self._run_in_thread(lambda: self.put_writes(config, writes, task_id, task_path))

    async def alist(self, config: Any, **filters: Any) -> AsyncIterator[CheckpointTuple]:
        """Yield the results of `list`, fetching each checkpoint on another thread."""
        checkpoints = self.list(config, **filters)
        while checkpoint_tuple := await self._run_in_thread(lambda: next(checkpoints, None)):
            yield checkpoint_tuple


class OptionalAwaitable:
    """A return value that the caller may either await or ignore.

    It lets one method, such as `setup`, be synchronous as in `SqliteSaver` and async as in
    `AsyncSqliteSaver`. Awaiting it runs `coroutine_function`, if there is one.
    """

    def __init__(self, coroutine_function: Callable[[], Any] | None = None) -> None:
        self._coroutine_function = coroutine_function

    def __await__(self) -> Generator[Any]:
        if self._coroutine_function:
            yield from self._coroutine_function().__await__()
