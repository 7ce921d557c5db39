"""Resolving the user's references to checkpoints and messages.

LangGraph treats an unknown ID as a new ID. These functions raise `ChatError` instead.
"""

import re
from collections.abc import Iterable, Mapping

from chatagent.errors import ChatError
from chatagent.history.tree import CheckpointTree
from chatagent.records import Step
from chatagent.storage.message_list import MessageList
from chatagent.text import pluralize

_MIN_ID_SUFFIX_LENGTH = 4
_CHECKPOINT_HINT = "`log` with `all=True` lists them."


def find_checkpoint(tree: CheckpointTree, branch_names: Mapping[str, str], reference: str) -> str:
    """Return the checkpoint ID for `reference`: a full ID, an ID suffix, or a branch name, meaning its tip.

    Raises:
        ChatError: `reference` matches no checkpoint, or more than one.
    """
    if branch_names.get(reference) in tree.steps:
        return tree.follow_first_children(branch_names[reference])
    return _resolve_id(tree.steps, reference, "checkpoint", _CHECKPOINT_HINT)


def find_checkpoint_actions_ago(steps: Iterable[Step], action_count: int) -> str:
    """Resolve `@-N`: return the ID of the last checkpoint before the `action_count` most recent actions.

    `steps` are the head and its ancestors. A step without an action ID belongs to its parent's action.

    Raises:
        ChatError: The branch has too few actions.
    """
    actions_ago, child = -1, None
    for step in steps:
        if child is None or child.action_id not in ("", step.action_id):
            actions_ago += 1
        if actions_ago == action_count:
            return step.id
        child = step
    raise ChatError(
        f"@-{action_count} is out of range: this branch has {pluralize(max(actions_ago, 0), 'action')}.",
        _CHECKPOINT_HINT,
    )


def find_message(messages: MessageList, reference: str | int) -> int:
    """Return the 0-based position for `reference`: a message ID or its suffix, a 1-based number, or "last".

    Raises:
        ChatError: `reference` matches no message, or more than one.
    """
    reference = str(reference)
    if reference == "last" and messages:
        return len(messages) - 1
    if re.fullmatch(r"[1-9][0-9]{0,8}", reference) and int(reference) <= len(messages):
        return int(reference) - 1
    hint = f"This branch has {pluralize(len(messages), 'message')}; `show` lists them."
    return messages.ids.index(_resolve_id(messages.ids, reference, "message", hint))


def is_position(reference: str) -> bool:
    """Return whether `reference` is "last" or a number that is too short to be a short ID.

    Such a number is never matched as an ID suffix, even if it is out of range as a position.
    """
    return reference == "last" or (reference.isdigit() and len(reference) < 6)


def _resolve_id(ids: Iterable[str], reference: str, kind: str, hint: str) -> str:
    """Return the one ID that equals or ends with `reference`. `kind` and `hint` are for the error message."""
    if reference and reference in ids:
        return reference
    is_valid_suffix = len(reference) >= _MIN_ID_SUFFIX_LENGTH and not is_position(reference)
    matches = [full_id for full_id in ids if full_id.endswith(reference)] if is_valid_suffix else []
    if len(matches) > 1:
        raise ChatError(
            f"{reference!r} matches {len(matches)} {kind}s.", f"Use a full ID: {', '.join(matches[:3])}."
        )
    if not matches:
        raise ChatError(f"There is no {kind} {reference[:80]!r}.", hint)
    return matches[0]
