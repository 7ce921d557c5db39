"""Copy checkpoints and their pending writes between any two LangGraph savers."""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import ormsgpack
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from chatagent.checkpoint.langgraph_compat import PYDANTIC_CODE
from chatagent.storage.reader import FORK_WRITE_PREFIX

Saver = BaseCheckpointSaver[Any]


def build_checkpoint_config(
    thread_id: str, checkpoint_id: str | None = None, namespace: str = ""
) -> RunnableConfig:
    """Return the config that addresses `checkpoint_id` or, if it is None, the latest checkpoint."""
    configurable = {"thread_id": thread_id, "checkpoint_ns": namespace}
    return {"configurable": configurable | ({"checkpoint_id": checkpoint_id} if checkpoint_id else {})}


def copy_checkpoint(checkpoint_tuple: CheckpointTuple, target: Saver) -> None:
    """Store `checkpoint_tuple` and its pending writes in `target`, with the same IDs and parent."""
    configurable = checkpoint_tuple.config["configurable"]
    parent_config = checkpoint_tuple.parent_config or build_checkpoint_config(
        configurable["thread_id"], namespace=configurable["checkpoint_ns"]
    )
    target.put(
        parent_config,
        checkpoint_tuple.checkpoint,
        checkpoint_tuple.metadata,
        checkpoint_tuple.checkpoint["channel_versions"],
    )
    copy_pending_writes(checkpoint_tuple, target)


def save_fork_writes(saver: Saver, config: RunnableConfig, writes: Iterable[tuple[str, Any]]) -> None:
    """Store `writes` on the checkpoint that they produced, in channels prefixed with `FORK_WRITE_PREFIX`."""
    saver.put_writes(
        config, [(FORK_WRITE_PREFIX + channel, value) for channel, value in writes], FORK_WRITE_PREFIX
    )


def copy_pending_writes(checkpoint_tuple: CheckpointTuple, target: Saver) -> None:
    """Store the pending writes of `checkpoint_tuple` in `target`, preserving their order."""
    writes_by_task: dict[str, list[tuple[str, Any]]] = defaultdict(list)
    for task_id, channel, value in checkpoint_tuple.pending_writes or ():
        writes_by_task[task_id].append((channel, value))
    # Savers return writes in application order but omit the task paths that determine it, so synthesize task
    # paths that sort in the same order.
    for task_index, (task_id, writes) in enumerate(writes_by_task.items()):
        target.put_writes(checkpoint_tuple.config, writes, task_id, f"~{task_index:06}")


def create_verbatim_serde() -> JsonPlusSerializer:
    """Return a serializer that round-trips any checkpoint without needing the user's classes.

    It deserializes messages and LangGraph's own types. Other objects stay encoded, as `ormsgpack.Ext`.
    """
    strict_serde = JsonPlusSerializer(allowed_msgpack_modules=None)

    @lru_cache(maxsize=4096)  # A stock saver repeats every message in every checkpoint.
    def decode_extension(code: int, data: bytes) -> Any:
        extension = ormsgpack.Ext(code, data)
        if code <= PYDANTIC_CODE and not any(
            module in data[:40] for module in (b"langchain_core.messages", b"langgraph.types")
        ):
            return extension
        return strict_serde.loads_typed(("msgpack", ormsgpack.packb(extension)))

    return JsonPlusSerializer(__unpack_ext_hook__=decode_extension)
