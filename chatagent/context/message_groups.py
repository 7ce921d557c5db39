"""Grouping messages into the units that a request includes or omits as a whole."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from chatagent.context.turns import find_tool_call_group
from chatagent.records import Message

type MessageGroup = list[Message]  # a message, followed by the results of its tool calls


def group_messages(messages: Sequence[Message]) -> list[MessageGroup]:
    """Group each message with its tool results.

    Empty messages, unanswered tool calls and orphaned results are omitted, because providers reject them.
    """
    groups = []
    for index, message in enumerate(messages):
        if message.type == "tool":
            continue
        tool_messages = messages[index + 1 : find_tool_call_group(messages, index).stop]
        results = {result.tool_call_id: result for result in tool_messages}
        call_ids = message.call_ids
        has_content = call_ids or message.full_text.strip() or message.media
        if has_content and all(call_id in results for call_id in call_ids):
            groups.append([message, *(result for call_id, result in results.items() if call_id in call_ids)])
    return groups


def split_into_turns(groups: list[MessageGroup]) -> Iterator[list[MessageGroup]]:
    """Split `groups` before each prompt. The first turn may have no prompt."""
    starts = [index for index, group in enumerate(groups) if index == 0 or is_prompt_group(group)]
    return (groups[start:end] for start, end in pairwise([*starts, len(groups)]))


def is_prompt_group(group: MessageGroup) -> bool:
    """Return whether `group` is a user message."""
    return group[0].type == "human"
