"""Replaying from a checkpoint inside a subgraph.

A fork gives each task a new ID, and therefore each subgraph a new namespace, in which the subgraph would
restart. To prevent that, when the new branch enters a subgraph on the path to the replayed checkpoint, the
subgraph's old checkpoint is copied into the new namespace.
"""

from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.base.id import uuid6

from chatagent.checkpoint import langgraph_compat
from chatagent.errors import ChatError
from chatagent.storage import checkpoint_copy
from chatagent.storage.checkpoint_copy import build_checkpoint_config

# The metadata key under which a subgraph's checkpoint stores the result of `Tracer.get_stable_namespace`.
STABLE_NAMESPACE_KEY = "chat_place"


class SubgraphStep(NamedTuple):
    """A checkpoint inside a subgraph, with the checkpoints of the graphs that enclose it.

    Attributes:
        root_checkpoint_id: The root graph's checkpoint from which the outermost subgraph ran.
        checkpoints_by_stable_namespace: The checkpoint of each subgraph level, by the namespace from
            `Tracer.get_stable_namespace`, which is the same on every branch.
    """

    root_checkpoint_id: str
    checkpoints_by_stable_namespace: dict[str, CheckpointTuple]


def load_subgraph_step(
    saver: BaseCheckpointSaver[Any], thread_id: str, namespace: str, checkpoint_id: str
) -> SubgraphStep:
    """Load the checkpoint `checkpoint_id` of the subgraph `namespace`, and those of its enclosing graphs.

    Raises:
        ChatError: A checkpoint is missing, or was stored without a trace and so has no stable namespace.
    """

    def load_checkpoint(namespace: str, checkpoint_id: str) -> tuple[str, CheckpointTuple]:
        saved = saver.get_tuple(build_checkpoint_config(thread_id, checkpoint_id, namespace))
        if saved is None or STABLE_NAMESPACE_KEY not in saved.metadata:
            raise ChatError("That subgraph checkpoint was not traced.", "Replay its turn first.")
        return str(saved.metadata.get(STABLE_NAMESPACE_KEY)), saved

    stable_namespace, innermost = load_checkpoint(namespace, checkpoint_id)
    parents = innermost.metadata["parents"]
    return SubgraphStep(
        parents[""],
        dict(load_checkpoint(*parent) for parent in parents.items() if parent[0])
        | {stable_namespace: innermost},
    )


def fork_checkpoint(saved: CheckpointTuple) -> Checkpoint:
    """Return a copy of the checkpoint of `saved` with a new ID, so that none of its tasks has run."""
    return {**copy_checkpoint(saved.checkpoint), "id": str(uuid6(clock_seq=saved.metadata["step"]))}


def copy_into_namespace(
    saver: BaseCheckpointSaver[Any], source: CheckpointTuple, destination: RunnableConfig
) -> None:
    """Store a fork of `source` as the latest checkpoint of the namespace that `destination` names."""
    thread_id, namespace = (destination["configurable"][key] for key in ("thread_id", "checkpoint_ns"))
    parents = destination["configurable"]["checkpoint_map"]

    def relocate_checkpoint(saved: CheckpointTuple) -> CheckpointTuple:
        parent_id = saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None
        return saved._replace(
            config=build_checkpoint_config(thread_id, saved.checkpoint["id"], namespace),
            parent_config=build_checkpoint_config(thread_id, parent_id, namespace),
            metadata=saved.metadata | {"parents": parents},
        )

    # A DeltaChannel's value is rebuilt from the ancestors' writes, so those must be copied too.
    needs_ancestors = (
        langgraph_compat.DELTA_COUNTERS_KEY in source.metadata
        and source.config["configurable"]["checkpoint_ns"] != namespace
    )
    ancestor: CheckpointTuple | None = source
    while needs_ancestors and ancestor and ancestor.parent_config:
        if ancestor := saver.get_tuple(ancestor.parent_config):
            checkpoint_copy.copy_checkpoint(relocate_checkpoint(ancestor), saver)
    checkpoint_copy.copy_checkpoint(
        relocate_checkpoint(source._replace(checkpoint=fork_checkpoint(source), pending_writes=[])), saver
    )
