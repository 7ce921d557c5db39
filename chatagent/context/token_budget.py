"""Fitting the earlier turns of a request into a token budget."""

import math
from collections.abc import Collection, Iterable

from chatagent.context.message_groups import MessageGroup, split_into_turns
from chatagent.models.tokens import estimate_message_tokens


def count_tokens(groups: Iterable[MessageGroup]) -> int:
    """Return the estimated size of `groups` in tokens."""
    return sum(estimate_message_tokens(message) for group in groups for message in group)


def drop_oldest_turns(
    groups: list[MessageGroup], token_budget: int, step_tokens: int, pinned_ids: Collection[str]
) -> list[MessageGroup]:
    """Drop whole turns, oldest first and pinned ones last, until `groups` fits in `token_budget`.

    Like the window's reducer it then drops more unpinned turns, up to a multiple of `step_tokens`, so that
    the next requests start at the same message.
    """
    tokens_by_id = {group[0].id: count_tokens([group]) for group in groups}
    excess_tokens = sum(tokens_by_id.values()) - token_budget
    target_tokens = math.ceil(excess_tokens / step_tokens) * step_tokens
    dropped_ids: set[str] = set()
    dropped_tokens = 0
    for turn in split_into_turns(sorted(groups, key=lambda group: group[0].id in pinned_ids)):
        group_ids = [group[0].id for group in turn]
        turn_tokens = sum(tokens_by_id[group_id] for group_id in group_ids)
        exceeds_target = dropped_tokens + turn_tokens > target_tokens
        if dropped_tokens >= excess_tokens and (exceeds_target or group_ids[0] in pinned_ids):
            break
        dropped_ids.update(group_ids)
        dropped_tokens += turn_tokens
    return [group for group in groups if group[0].id not in dropped_ids]
