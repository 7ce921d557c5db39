"""The edits and removals that switching to another version of one message would otherwise revert."""

from itertools import chain, takewhile, zip_longest
from typing import NamedTuple

from chatagent.context.turns import find_tool_call_group, find_turn_start
from chatagent.history.snapshot import Snapshot
from chatagent.history.view import ThreadView
from chatagent.records import Message
from chatagent.storage.message_list import MessageList


class LaterEdits(NamedTuple):
    """The user's later changes to the messages of a checkpoint that is being switched to.

    Attributes:
        edit_sources: Maps each edited message's ID to the ID of a checkpoint that has the edited version.
        removed_ids: The IDs of the removed messages.
        reverted_prompt_id: The ID of the prompt whose edit is not carried over, because the other version of
            the reply answers its older version. It is "" if there is no such prompt.
    """

    edit_sources: dict[str, str]
    removed_ids: list[str]
    reverted_prompt_id: str


def find_later_edits(view: ThreadView, current: Snapshot, position: int, target_id: str) -> LaterEdits:
    """Find the messages at the checkpoint `target_id` that the user has since edited or removed.

    Changes to a message are taken from the branch of `current` if that branch has or had the message, and
    otherwise from the descendants of `target_id`. The message at `position`, whose version is being switched,
    is exempt. So is its prompt, if the message was generated from the edited prompt: each version of a reply
    then stays with the prompt that it answers.
    """
    messages, target_messages = current.messages, view.load_messages(target_id)
    replaced_versions, base_messages = _collect_replaced_versions(view, current.checkpoint, target_id)
    replaced_ids = {message_id for message_id, _ in replaced_versions} - {messages[position].id}
    edited_ids, removed_positions = set[str](), set[int]()
    for index in target_messages.list_differing_positions(messages) if replaced_ids else ():
        message_id, key = target_messages.ids[index], target_messages.get_key(index)
        if message_id not in replaced_ids:
            continue
        if (current_index := messages.find_position(message_id)) is None:
            removed_positions.update(find_tool_call_group(target_messages, index))
        elif messages[current_index].metadata.get("edited"):
            # Both branches may have edited the merge base's version. The newer edit is then kept.
            is_older_edit = (
                target_messages[index].metadata.get("edited")
                and base_messages.find_position(message_id) is not None
            )
            if (message_id, key) in replaced_versions or (
                is_older_edit and _is_older(key, messages.get_key(current_index))
            ):
                edited_ids.add(message_id)

    prompt_index = find_turn_start(messages, position)
    prompt_id = messages[prompt_index].id
    reverts_prompt = (
        prompt_id in edited_ids
        and not messages[position].metadata.get("edited")
        and _is_older(messages.get_key(prompt_index), messages.get_key(position))
    )
    if reverts_prompt:
        edited_ids.remove(prompt_id)
    edit_sources = dict.fromkeys(edited_ids, current.checkpoint or "")
    for message_id, source_id in _find_edits_after(view, target_id).items():
        target_index = target_messages.find_position(message_id)
        if target_index is None or target_index in removed_positions or messages.has_id(message_id):
            continue
        if source_id is None:
            removed_positions.update(find_tool_call_group(target_messages, target_index))
        else:
            edit_sources[message_id] = source_id
    removed_ids = [target_messages.ids[index] for index in sorted(removed_positions)]
    return LaterEdits(edit_sources, removed_ids, prompt_id if reverts_prompt else "")


def _collect_replaced_versions(
    view: ThreadView, checkpoint_id: str | None, target_id: str
) -> tuple[set[tuple[str, int | Message]], MessageList]:
    """Return the ID and key of each version that the user replaced or removed since the merge base.

    The second item is the merge base's transcript.
    """
    base_id = _find_merge_base(view, checkpoint_id, target_id)
    replaced_versions: set[tuple[str, int | Message]] = set()
    for step in takewhile(lambda step: step.id != base_id, view.iter_ancestry(checkpoint_id)):
        if step.may_rewrite_messages:
            before = view.load_messages(step.parent or "")
            replaced_versions.update(
                (before[position].id, before.get_key(position))
                for position in before.list_differing_positions(view.load_messages(step.id))
            )
    return {entry for entry in replaced_versions if entry[0]}, view.load_messages(base_id or "")


def _find_merge_base(view: ThreadView, first_id: str | None, second_id: str) -> str | None:
    """Return the nearest common ancestor's ID. The two walks alternate, so shared history is not read."""
    visited_ids = set[str]()
    step_pairs = zip_longest(view.iter_ancestry(first_id), view.iter_ancestry(second_id))
    for step in filter(None, chain.from_iterable(step_pairs)):
        if step.id in visited_ids:
            return step.id
        visited_ids.add(step.id)
    return None


def _find_edits_after(view: ThreadView, checkpoint_id: str) -> dict[str, str | None]:
    """Map the ID of each message that a descendant edited in place to the newest such checkpoint.

    A message that a descendant removed maps to None.
    """
    tree = view.load_tree()
    descendant_ids = tree.collect_descendants(checkpoint_id) - {checkpoint_id}
    sources: dict[str, str | None] = {}
    for step in tree.steps.values():
        if step.id in descendant_ids and step.action in ("edit", "remove"):
            before, after = view.load_messages(step.parent or ""), view.load_messages(step.id)
            for message_id in filter(
                None, (before[index].id for index in before.list_differing_positions(after))
            ):
                sources[message_id] = step.id if after.has_id(message_id) else None
    return sources


def _is_older(first_key: int | Message, second_key: int | Message) -> bool:
    """Return whether `first_key` was stored before `second_key`. Integer keys increase in storage order."""
    return isinstance(first_key, int) and isinstance(second_key, int) and first_key < second_key
