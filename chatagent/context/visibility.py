"""Removing the messages that the user marked as left out."""

from collections.abc import Collection, Mapping
from itertools import takewhile

from chatagent.context.message_groups import MessageGroup, is_prompt_group, split_into_turns
from chatagent.records import FORGOTTEN, LEFT_OUT, Message


def select_visible_groups(
    groups: list[MessageGroup], marks: Mapping[str, str], pinned_ids: Collection[str], *, awaits_reply: bool
) -> tuple[list[MessageGroup], list[MessageGroup]]:
    """Return the groups that are not left out, as those before the last prompt and those of the last turn.

    While the last turn `awaits_reply` it stays complete, unless its prompt is left out: a model that cannot
    see its own tool calls repeats them.
    """
    last_prompt_index = max(
        (index for index, group in enumerate(groups) if is_prompt_group(group)), default=0
    )
    history, last_turn = groups[:last_prompt_index], groups[last_prompt_index:]
    history = _drop_left_out(_drop_leading_orphaned_replies(history, marks, pinned_ids), marks)
    if awaits_reply and last_turn and not _is_left_out(last_turn[0], marks):
        return history, last_turn
    if not history:
        last_turn = _drop_leading_orphaned_replies(last_turn, marks, pinned_ids)
    return history, _drop_left_out(last_turn, marks)


def is_recallable(message: Message, marks: Mapping[str, str]) -> bool:
    """Return whether `message` has text, and is neither left out nor forgotten."""
    return marks.get(message.id) != LEFT_OUT and message.full_text.strip() not in ("", FORGOTTEN)


def _is_left_out(group: MessageGroup, marks: Mapping[str, str]) -> bool:
    return any(marks.get(message.id) == LEFT_OUT for message in group)


def _drop_left_out(groups: list[MessageGroup], marks: Mapping[str, str]) -> list[MessageGroup]:
    return [group for group in groups if not _is_left_out(group, marks)]


def _drop_leading_orphaned_replies(
    groups: list[MessageGroup], marks: Mapping[str, str], pinned_ids: Collection[str]
) -> list[MessageGroup]:
    """Return `groups` without the unpinned replies to the left-out prompts that they begin with."""
    leading_turns = takewhile(
        lambda turn: is_prompt_group(turn[0]) and _is_left_out(turn[0], marks), split_into_turns(groups)
    )
    leading_groups = [group for turn in leading_turns for group in turn]
    retained_groups = [
        group for group in leading_groups if group[0].type != "ai" or group[0].id in pinned_ids
    ]
    return [*retained_groups, *groups[len(leading_groups) :]]
