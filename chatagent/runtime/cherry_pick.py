"""Cherry-picking: copying a turn from another branch with one write to `messages`."""

from langchain_core.messages import AnyMessage

from chatagent.agent.user_messages import compute_message_writes, create_cancelled_results
from chatagent.context.turns import find_tool_call_group, find_turn_range, list_unanswered_call_ids
from chatagent.errors import ChatError
from chatagent.history.snapshot import Snapshot
from chatagent.runtime.run import Run


def cherry_pick_turn(run: Run, source: Snapshot, position: int) -> None:
    """Copy the turn that contains `position` in `source`, with its marks, to the branch of `run`.

    The turn replaces this branch's version of it, identified by message IDs, or else is appended.

    Raises:
        ChatError: The turn has a message without an ID, is unfinished, or is already on this branch.
    """
    destination, turn_range = run.start, find_turn_range(source.messages, position)
    turn_messages = [source.messages[index] for index in turn_range]
    if not all(message.id for message in turn_messages):
        raise ChatError("The turn has messages without IDs, so its position cannot be determined.")
    if turn_messages[-1].type == "human" or list_unanswered_call_ids(turn_messages):
        raise ChatError(
            "The turn is not finished at the source checkpoint.",
            "Switch to that branch and finish the turn, or pick from a later checkpoint.",
        )

    shared_positions = [
        index
        for message in turn_messages
        if (index := destination.messages.find_position(message.id)) is not None
    ]
    replaced_positions = _find_replaced_positions(
        destination,
        shared_positions,
        has_prompt=destination.messages.find_position(turn_messages[0].id) is not None,
    )
    content_matches = [
        destination.messages[index].has_same_content(message)
        for index, message in zip(replaced_positions, turn_messages, strict=False)
    ]
    if len(replaced_positions) == len(turn_messages) and all(content_matches):
        raise ChatError(
            "This branch has that turn already.", "`log` with `all=True` shows the other branches."
        )

    current_messages, source_messages = run.cursor.get_messages(), run.cursor.get_messages(source.checkpoint)
    picked_messages = [_annotate_source(source_messages[index], source.checkpoint) for index in turn_range]
    # the same prompt, with a different reply
    if content_matches and content_matches[0] and turn_messages[0].type == "human":
        picked_messages[0] = current_messages[replaced_positions[0]]
    start, removed_positions = (
        replaced_positions[0] if replaced_positions else len(current_messages),
        set(replaced_positions),
    )
    cancelled_results = [] if replaced_positions else create_cancelled_results(destination.messages)
    following_messages = [
        message
        for index, message in enumerate(current_messages[start:], start)
        if index not in removed_positions
    ]
    for message in turn_messages:
        if mark := source.marks.get(message.id):
            run.cursor.set_mark(message, mark)
    run.writer.amend_messages(
        compute_message_writes(
            current_messages,
            [*current_messages[:start], *cancelled_results, *picked_messages, *following_messages],
        ),
        start + len(cancelled_results),
    )


def _find_replaced_positions(snapshot: Snapshot, shared_positions: list[int], has_prompt: bool) -> list[int]:
    """Return the positions in `snapshot` of the messages that the picked turn replaces.

    Those are `shared_positions`, whose IDs the picked turn also has, with their tool call groups so that no
    call loses its results. If `has_prompt`, the prompt is shared and its entire turn is replaced.
    """
    groups = (find_tool_call_group(snapshot.messages, position) for position in shared_positions)
    turn_range = find_turn_range(snapshot.messages, shared_positions[0]) if has_prompt else ()
    return sorted({*turn_range, *(position for group in groups for position in group)})


def _annotate_source(message: AnyMessage, checkpoint_id: str | None) -> AnyMessage:
    """Return a copy of `message` whose metadata records that it was picked from `checkpoint_id`."""
    metadata = message.response_metadata | {"picked_from": checkpoint_id}
    return message.model_copy(update={"response_metadata": metadata})
