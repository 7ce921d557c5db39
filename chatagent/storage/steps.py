"""Build a `Step` from a stored checkpoint, using chatagent's metadata keys or else the channel values."""

from collections.abc import Mapping
from sys import intern
from typing import Any

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.objects import count_items, parse_reference
from chatagent.records import Step

ParsedCheckpoint = tuple[Step, dict[str, Any]]  # A step and its channel values, which may contain references.
_DEFAULT_ACTION_BY_SOURCE = {"input": "send", "loop": ""}


def parse_checkpoint(
    checkpoint_id: str, parent_id: str | None, checkpoint: Mapping[str, Any], metadata: Mapping[str, Any]
) -> ParsedCheckpoint:
    """Return the `Step` and the channel values of a decoded checkpoint. No message is loaded.

    The step's `message_count` is None if `messages` has a version but no stored list, as for a
    `DeltaChannel`. docs/storage.md lists the `metadata` keys.
    """
    values = checkpoint["channel_values"]
    messages = values.get("messages")
    if isinstance(levels := parse_reference(messages), list):
        message_count: int | None = count_items(levels)
    elif isinstance(messages, list | range):  # A range is a placeholder for a list that was not loaded.
        message_count = len(messages)
    else:
        message_count = None if "messages" in checkpoint["channel_versions"] else 0
    # The strings are interned because the checkpoint tree retains every step, and most values repeat.
    source, node = intern(str(metadata.get("source", ""))), intern(str(metadata.get("as_node", "")))
    # A graph that ran outside chatagent records no action, so each non-loop checkpoint starts an action.
    action = metadata.get("action") or _DEFAULT_ACTION_BY_SOURCE.get(source, source)
    step = Step(
        id=checkpoint_id,
        parent=parent_id,
        created_at=checkpoint["ts"],
        action=intern(str(action)),
        action_id=intern(str(metadata.get("action_id") or (checkpoint_id if action else ""))),
        source=source,
        node=node,
        next=tuple(metadata["chat_next"])
        if "chat_next" in metadata
        else langgraph_compat.infer_next_nodes(values),
        message_count=message_count,
        target=target if isinstance(target := metadata.get("target"), int) else None,
        queue_checkpoint_id=str(metadata.get("queue", "")),
        queue_position=metadata.get("chat_queue_from"),
        queue_parent_id=metadata.get("chat_queue_after", ""),
        graph=metadata.get("chat_graph"),
        reducers_key=intern(metadata.get("chat_reducers", "")),
        task_ids=tuple(metadata.get("chat_tasks", ())),
        continued_checkpoint_id=metadata.get("chat_continues", ""),
        is_replay=bool(metadata.get("rerun")),
        trial_key=str(metadata.get("chat_trial", "")),
        starts_turn=(source, node) in (("input", ""), ("update", langgraph_compat.START)),
        is_node_output=source == "loop" and node != langgraph_compat.START and action != "import",
        replaced_channel=metadata.get("chat_sets", ""),
        is_subgraph_fork=bool(metadata.get("chat_inside")),
        delta_channels=_list_delta_channels(checkpoint, metadata)
        if langgraph_compat.DELTA_COUNTERS_KEY in metadata
        else (),
        messages_reference=messages if isinstance(levels, list) else None,
    )
    return step, values


def _list_delta_channels(checkpoint: Mapping[str, Any], metadata: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the `DeltaChannel`s that have been written but have no snapshot in `checkpoint`."""
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    return tuple(
        name
        for name in metadata[langgraph_compat.DELTA_COUNTERS_KEY]
        if name not in values and name in versions
    )
