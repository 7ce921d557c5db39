"""All uses of LangGraph's private API. `test_langgraph_compat.py` verifies each assumption.

Importing this module does not import LangGraph.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

lazy from langgraph._internal._typing import MISSING
lazy from langgraph.channels import BaseChannel
lazy from langgraph.checkpoint.serde import _msgpack, jsonplus
lazy from langgraph.checkpoint.serde.types import _DeltaSnapshot
lazy from langgraph.pregel._algo import prepare_next_tasks, task_path_str

START = "__start__"
# An update attributed to this pseudo-node follows no edge and is not a step, so pending tasks stay pending.
INPUT = "__input__"
INTERRUPT, ERROR, RESUME = "__interrupt__", "__error__", "__resume__"
_ERROR_SOURCE_NODE = "__error_source_node__"  # written with an error that an `error_handler` will handle
# A task is finished once it has written to a channel outside this set.
CONTROL_CHANNELS = frozenset({INTERRUPT, ERROR, RESUME, _ERROR_SOURCE_NODE})
NODE_TRIGGER_PREFIX = "branch:to:"  # followed by a node's name: the channel that triggers that node
TRIGGER_PREFIXES = ("branch:", "join:")
PRIVATE_PREFIXES = ("__", *TRIGGER_PREFIXES)  # prefixes of the channels that are not state
TASK_PATH_PREFIX = "~__pregel"  # distinguishes a task's writes from those of a state update
DELTA_COUNTERS_KEY = "counters_since_delta_snapshot"  # a key of checkpoint metadata
# MessagePack extension codes. Codes up to that of a Pydantic model, such as a message, store a class name.
PYDANTIC_CODE = 5
DELTA_SNAPSHOT_CODE, DELTA_SNAPSHOT_CLASS = 7, "_DeltaSnapshot"
# State channels with reserved names: a non-dict state, and an `@entrypoint`'s result and saved value.
ROOT = "__root__"
RESERVED_STATE_CHANNELS = frozenset({ROOT, "__end__", "__previous__"})
SENDS = "__pregel_tasks"  # the channel of pending `Send`s
SEND_PATH_PREFIX = "__pregel_push"  # the first element of the path of a `Send` task or a `@task` call
RETURN = "__return__"  # the channel to which a `@task` writes its result
NAMESPACE_SEPARATOR = "|"  # separates the `node:task_id` parts of a namespace


def is_state_channel(channel: str) -> bool:
    """Return whether `channel` holds graph state, as opposed to LangGraph's control or trigger data."""
    return channel in RESERVED_STATE_CHANNELS or not channel.startswith(PRIVATE_PREFIXES)


def get_node_names(namespace_parts: Sequence[str]) -> list[str]:
    """Return the node name in each `node:task_id` part of a namespace.

    Numeric parts, which LangGraph adds when a task calls more than one subgraph, are skipped.
    """
    return [part.partition(":")[0] for part in namespace_parts if not part.isdigit()]


def get_timestamp_ticks(checkpoint_id: str | None) -> int:
    """Return the creation time in `checkpoint_id`, a version 6 UUID, as 100 ns ticks since 1582."""
    digits = uuid.UUID(checkpoint_id).hex
    return int(digits[:12] + digits[13:16], 16)


def get_state_channels(graph: Any) -> dict[str, Any]:
    """Return the state channels of the compiled `graph` by name, without its managed values."""
    return {
        name: channel
        for name, channel in graph.channels.items()
        if is_state_channel(name) and isinstance(channel, BaseChannel)
    }


class ScheduledTask(NamedTuple):
    """A task that LangGraph will run in the next step. `path` is the `task_path` stored with its writes."""

    id: str
    node: str
    path: str


def compute_next_tasks(graph: Any, checkpoint: Any, step: int) -> list[ScheduledTask]:
    """Return the tasks that LangGraph will schedule after `checkpoint`, whose step number is `step`."""
    values = checkpoint["channel_values"]
    # Restore only the non-state channels: the state does not affect scheduling, and may be large.
    channels = {
        name: spec.from_checkpoint(MISSING if is_state_channel(name) else values.get(name, MISSING))
        for name, spec in graph.channels.items()
        if isinstance(spec, BaseChannel)
    }
    tasks = prepare_next_tasks(
        checkpoint,
        [],
        graph.nodes,
        channels,
        {name: spec for name, spec in graph.channels.items() if name not in channels},
        {"configurable": {}},
        step + 1,
        step + 3,
        for_execution=False,
    )
    return [ScheduledTask(task.id, task.name, task_path_str(task.path)) for task in tasks.values()]


def infer_next_nodes(channel_values: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the pending nodes of a checkpoint, inferred from its `Send`s and trigger channels.

    This needs neither the graph nor chatagent's metadata, so it works on a stock saver's checkpoints.
    """
    nodes = [send[0] if isinstance(send, list) else send.node for send in channel_values.get(SENDS) or ()]
    for channel, value in channel_values.items():
        if not channel.startswith((START, NODE_TRIGGER_PREFIX, "join:")):
            continue
        # The trigger of a deferred node stores `(value, is_ready)`.
        is_deferred = isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], bool)
        if is_deferred and not value[1]:
            continue
        if channel.startswith("join:"):
            _, sources, node = channel.split(":", 2)
            if len(value[0] if is_deferred else value) == sources.count("+") + 1:
                nodes += [node] * (node not in nodes)
        else:
            nodes.append(channel.removeprefix(NODE_TRIGGER_PREFIX))
    return tuple(nodes)


def drop_failed_writes(writes: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any]]:
    """Return a task's `writes`, keeping only those to control channels if the task has an unhandled error.

    When a router raises, its node has already written. On resume, LangGraph would treat that node as
    finished, follow no edge, and silently end the turn.
    """
    channels = {channel for channel, _ in writes}
    if ERROR not in channels or _ERROR_SOURCE_NODE in channels:
        return writes
    return [write for write in writes if write[0] in CONTROL_CHANNELS]


def copy_with_state_as_input(graph: Any) -> Any:
    """Return a copy of `graph` on which an update as `INPUT` writes directly to the state channels."""
    graph_copy = graph.copy()
    graph_copy.input_channels = list(get_state_channels(graph))
    return graph_copy


def get_strict_allowlist(graph: Any) -> set[tuple[str, ...]] | None:
    """Return the classes in `graph`'s schemas if it was compiled with LANGGRAPH_STRICT_MSGPACK, else None."""
    return getattr(graph, "_serde_allowlist", None)


class MsgpackInternals(NamedTuple):
    """The private parts of LangGraph's MessagePack serializer that `UserClassSerializer` reuses.

    Attributes:
        encode_object: The `default` hook, which encodes an object as an extension type.
        options: The ormsgpack option flags.
        safe_types: The classes that LangGraph always allows to be loaded.
        is_strict: Whether LANGGRAPH_STRICT_MSGPACK is set.
        create_send: Builds a `Send` from its stored arguments.
        create_delta_snapshot: Builds a `DeltaChannel` snapshot from its stored value.
    """

    encode_object: Callable[[Any], Any]
    options: int
    safe_types: frozenset[tuple[str, ...]]
    is_strict: bool
    create_send: Callable[[Any], Any]
    create_delta_snapshot: Callable[[Any], Any]


def load_msgpack_internals() -> MsgpackInternals:
    """Import LangGraph's serializer and return its private parts."""
    return MsgpackInternals(
        jsonplus._msgpack_default,
        jsonplus._option,
        _msgpack.SAFE_MSGPACK_TYPES,
        _msgpack.STRICT_MSGPACK_ENABLED,
        jsonplus._send_from_args,
        _DeltaSnapshot,
    )


def skip_setup(stock_saver: Any, connection: Any) -> None:
    """Mark the `SqliteSaver` `stock_saver` as set up, so that it reads any schema version without writing."""
    columns = {row[1] for row in connection.execute("PRAGMA table_info(writes)")}
    stock_saver.is_setup, stock_saver._has_task_path = True, "task_path" in columns
