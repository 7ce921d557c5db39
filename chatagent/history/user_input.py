"""Recovering the inputs that the user sent to a user graph, from its checkpoints.

The final transcript is not enough, because the graph's nodes can remove prompts or add user messages.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chatagent.checkpoint.langgraph_compat import START
from chatagent.records import Step, TurnInput
from chatagent.storage.reader import CheckpointReader


class _TranscriptChange(NamedTuple):
    """The messages that one step added to, changed in and removed from the transcript."""

    step: Step
    added_types: dict[str, str]  # maps each added message's ID to its type
    changed_ids: list[str]
    removed_ids: set[str]


def list_user_inputs(
    reader: CheckpointReader, steps: Sequence[Step], previous_step: Step | None = None
) -> list[TurnInput]:
    """Return the user's inputs in `steps`, oldest first, without the prompts that the user later removed.

    `steps` is a contiguous part of one branch, and `previous_step` is the parent of its first step.
    """
    inputs: list[TurnInput] = []
    input_by_message_id: dict[str, TurnInput] = {}
    removed_ids: set[str] = set()
    pending_input_step = (
        previous_step
        if previous_step and (previous_step.has_raw_input or previous_step.next == (START,))
        else None
    )
    for step, added_types, changed_ids, step_removed_ids in _iter_transcript_changes(reader, steps):
        if step.has_raw_input:
            pending_input_step = step
        consumed_input_step = None  # the step whose raw input this step merges into the state
        if step.source == "loop":
            consumed_input_step, pending_input_step = pending_input_step, None
        if step.is_node_output and not consumed_input_step:
            continue
        removed_ids |= step_removed_ids
        for message_id in filter(input_by_message_id.__contains__, changed_ids):
            input_by_message_id[message_id].checkpoint_by_message_id[message_id] = step.id
        for turn_input in _iter_new_inputs(step, consumed_input_step, added_types):
            inputs.append(turn_input)
            input_by_message_id |= dict.fromkeys(turn_input.checkpoint_by_message_id, turn_input)
            removed_ids -= turn_input.checkpoint_by_message_id.keys()
    filtered_inputs = (
        turn_input._replace(
            checkpoint_by_message_id={
                message_id: checkpoint_id
                for message_id, checkpoint_id in turn_input.checkpoint_by_message_id.items()
                if message_id not in removed_ids
            }
        )
        for turn_input in inputs
    )
    return [
        turn_input
        for turn_input, original_input in zip(filtered_inputs, inputs, strict=True)
        if turn_input.checkpoint_by_message_id or not original_input.checkpoint_by_message_id
    ]


def find_last_user_input(reader: CheckpointReader, ancestry: Iterator[Step]) -> TurnInput | None:
    """Return the user's last input, or None. `ancestry` yields steps newest first, and is consumed lazily."""
    steps: list[Step] = []
    for step in ancestry:
        steps.append(step)
        may_start_input = step.starts_turn or step.action == "import"
        if may_start_input and (inputs := list_user_inputs(reader, steps[::-1])):
            return inputs[-1]
    return None


def collect_ids_removed_by_nodes(reader: CheckpointReader, steps: Sequence[Step]) -> set[str]:
    """Return the IDs of the messages that nodes, and not the user, removed in `steps`."""
    return {
        message_id
        for change in _iter_transcript_changes(reader, steps)
        if change.step.is_node_output
        for message_id in change.removed_ids
    }


def _iter_new_inputs(step: Step, input_step: Step | None, added_types: dict[str, str]) -> Iterator[TurnInput]:
    """Yield the inputs that `step` added to the transcript.

    `input_step` holds the raw input that `step` consumed. If it is None, the step is a direct state update,
    and each added user message is a separate input.
    """
    if input_step is None:
        yield from (
            TurnInput(step.parent or "", "", {message_id: step.id})
            for message_id, message_type in added_types.items()
            if message_type == "human"
        )
        return
    prompts = {
        message_id: step.id for message_id, message_type in added_types.items() if message_type != "tool"
    }
    # An input with a target and no new message only replays an earlier prompt.
    if prompts or input_step.target is None:
        yield TurnInput(input_step.parent or "", input_step.id, {} if "" in prompts else prompts)


def _iter_transcript_changes(reader: CheckpointReader, steps: Sequence[Step]) -> Iterator[_TranscriptChange]:
    """Yield the change that each of `steps` made to its parent's transcript."""
    old = reader.load_messages_at(steps[0].parent if steps else None)
    for step in steps:
        new = reader.load_messages_at(step.id)
        known_ids = set() if new.starts_with(old) else set(old.ids)
        # An edit assigns an ID to a message that had none. Such a message is not new.
        positions = (
            position
            for position in new.list_differing_positions(old)
            if position >= len(old) or old[position].id or new[position].id in known_ids
        )
        written_types = {new[position].id: new[position].type for position in positions}
        added_types = {
            message_id: message_type
            for message_id, message_type in written_types.items()
            if message_id not in known_ids
        }
        yield _TranscriptChange(
            step,
            added_types,
            [message_id for message_id in written_types if message_id in known_ids],
            known_ids - set(new.ids) if known_ids else set(),
        )
        old = new
