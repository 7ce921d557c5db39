"""Validating and writing the values that the user supplies: a graph's input, or a channel's new value."""

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.graph import add_messages
from langgraph.types import Overwrite

from chatagent.agent.user_messages import compute_message_writes, ensure_message_id
from chatagent.checkpoint import langgraph_compat
from chatagent.errors import UsageError
from chatagent.runtime import schemas
from chatagent.runtime.run import Run


def validate_graph_input(run: Run, graph_input: Any) -> Any:
    """Return `graph_input` converted to the graph's input schema.

    Raises:
        UsageError: The input is invalid, or the graph is the built-in graph.
    """
    _require_user_graph(run, "takes only messages")
    return schemas.validate_input(run.graph, graph_input)


def validate_extra_input(run: Run, extra_input: Mapping[str, Any]) -> Any:
    """Validate the input keys that accompany a prompt, like `validate_graph_input`, but reject `messages`."""
    if isinstance(extra_input, Mapping) and "messages" in extra_input:
        raise UsageError("The text is the message, so the input cannot have `messages` too.", "Use `run`.")
    return validate_graph_input(run, extra_input)


def set_channel(run: Run, name: str, value: Any, as_node: str | None) -> None:
    """Replace the value of the channel `name` with the JSON `value`, bypassing the channel's reducer.

    The edges of `as_node` then determine the pending nodes. If it is None, pending tasks stay pending.

    Raises:
        UsageError: The channel, the node or the value is invalid. The built-in graph accepts only `messages`,
            without `as_node`.
    """
    channels = langgraph_compat.get_state_channels(run.graph)
    if name not in channels:
        raise UsageError(f"There is no channel `{name}`.", f"There are {', '.join(channels)}.")
    if name != "messages" or as_node:
        _require_user_graph(run, "allows setting only `messages`, and not as a node")
    if as_node is not None and (as_node not in run.graph.nodes or not schemas.has_keyed_state(run.graph)):
        node_names = (
            ", ".join(run.graph.nodes) if schemas.has_keyed_state(run.graph) else "none that writes a channel"
        )
        raise UsageError(f"There is no node {as_node!r} to write as.", f"There are {node_names}.")

    if name == "messages" or _is_message_channel(channels[name], run.cursor.get_values().get(name)):
        current_messages = (
            run.cursor.get_messages() if name == "messages" else run.cursor.get_values().get(name) or []
        )
        value = list(map(ensure_message_id, schemas.parse_messages(value, current_messages)))
        if len({message.id for message in value}) < len(value):
            raise UsageError("Two of the messages have the same ID.", "Omit the ID of a new message.")
        if name == "messages" and as_node is None:
            # Write it as ordinary message edits, which also apply to a paused subgraph.
            return run.writer.amend_messages(compute_message_writes(current_messages, value), None)
    else:
        value = schemas.validate_channel_value(run.graph, name, value)
    return run.writer.write_channel(
        name, Overwrite(value) if schemas.has_reducer(channels[name]) else value, as_node
    )


def _is_message_channel(channel: Any, value: Any) -> bool:
    """Return whether `channel` uses `add_messages`, or its current `value` is a list of messages."""
    holds_messages = (
        isinstance(value, list) and bool(value) and all(isinstance(item, BaseMessage) for item in value)
    )
    return holds_messages or getattr(channel, "operator", None) is add_messages


def _require_user_graph(run: Run, reason: str) -> None:
    if not run.action.adapter.profile.has_user_state:
        raise UsageError(f"The built-in graph {reason}.", "Name your graph with `graph=`.")
