"""Preserving a pending step's progress across an edit.

`update_state` creates a checkpoint whose tasks are new: finished tasks would run again, and pending
interrupts would be lost. Their pending writes are therefore copied to the new checkpoint.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import AnyMessage, BaseMessage, RemoveMessage
from langgraph.checkpoint.base import CheckpointTuple

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.packing import map_leaves
from chatagent.checkpoint.trace_channels import TRACE_PREFIX
from chatagent.storage.reader import FORK_WRITE_PREFIX

TaskWrites = dict[str, list[tuple[str, Any]]]


def create_edit_applier(edits: Sequence[AnyMessage]) -> Callable[[Any], Any]:
    """Return a function that applies `edits` (replacements and removals) to each message list in a value.

    A task's writes and a subgraph's state can hold a copy of the transcript. Writing back an unedited copy
    would revert the edits.
    """
    edits_by_id = {message.id: message for message in edits}

    def apply_to_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, list):
            return leaf
        return [
            edits_by_id.get(item.id, item) if isinstance(item, BaseMessage) else item
            for item in leaf
            if not (isinstance(item, BaseMessage) and isinstance(edits_by_id.get(item.id), RemoveMessage))
        ]

    return partial(map_leaves, convert=apply_to_leaf)


def collect_task_writes(
    saved: CheckpointTuple, edits: Sequence[AnyMessage], *, interrupts_only: bool
) -> TaskWrites:
    """Return the pending writes of `saved` by task ID, with `edits` applied to the messages in them.

    Fork writes and trace events are omitted. With `interrupts_only`, so is everything except interrupts.
    """
    apply_edits = create_edit_applier(edits)
    writes_by_task: TaskWrites = defaultdict(list)
    for task_id, channel, value in saved.pending_writes or ():
        if channel == langgraph_compat.INTERRUPT or not (
            interrupts_only or channel.startswith((FORK_WRITE_PREFIX, TRACE_PREFIX))
        ):
            writes_by_task[task_id].append((channel, apply_edits(value)))
    return writes_by_task
