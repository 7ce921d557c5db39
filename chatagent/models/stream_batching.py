"""Reading a stream in batches, because waking up for a chunk costs five times the CPU of processing it."""

import asyncio
import time
from collections.abc import AsyncIterator

_PAUSE_SECONDS = 0.045  # less than one frame of the UI
_MIN_BLOCKING_READ_SECONDS = 0.001  # a slower read means that the socket's buffer was empty
_UNBATCHED_CHUNK_COUNT = 20  # the start of a reply is never delayed
_BACKLOG_BATCH_SIZE = 60  # a batch this large indicates a backlog, so no pause follows


async def read_in_batches[T](stream: AsyncIterator[T]) -> AsyncIterator[T]:
    """Yield the items of `stream`, pausing after a read that blocked so that the next items accumulate."""
    item_count = batch_size = 0
    read_start_time = time.monotonic()
    async for item in stream:
        was_read_blocked = time.monotonic() - read_start_time > _MIN_BLOCKING_READ_SECONDS
        yield item
        item_count, batch_size = item_count + 1, batch_size + 1
        if was_read_blocked:
            if item_count > _UNBATCHED_CHUNK_COUNT and batch_size < _BACKLOG_BATCH_SIZE:
                await asyncio.sleep(_PAUSE_SECONDS)
            batch_size = 0
        read_start_time = time.monotonic()
