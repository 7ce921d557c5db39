"""Locating turns and tool calls in a list of chatagent or LangChain messages."""

from collections.abc import Sequence
from typing import Any

from chatagent.records import Message, MessageLike


def find_turn_start(messages: Sequence[MessageLike], position: int) -> int:
    """Return the position of the last user message at or before `position`, or 0 if there is none."""
    return next((index for index in range(position, -1, -1) if messages[index].type == "human"), 0)


def find_turn_range(messages: Sequence[MessageLike], position: int) -> range:
    """Return the positions of the turn that contains `position`, from its prompt up to the next prompt."""
    later_prompt_positions = (
        index for index in range(position + 1, len(messages)) if messages[index].type == "human"
    )
    return range(find_turn_start(messages, position), next(later_prompt_positions, len(messages)))


def find_tool_call_group(messages: Sequence[MessageLike], position: int) -> range:
    """Return the positions of the tool-calling reply and results that include `position`.

    For a message that is neither, the range contains only `position`.
    """
    start, end = position, position + 1
    while start > 0 and messages[start].type == "tool":
        start -= 1
    while end < len(messages) and messages[end].type == "tool":
        end += 1
    return range(start, end)


def list_unanswered_call_ids(messages: Sequence[Any]) -> list[str]:
    """Return the IDs of the tool calls at the end of `messages` that have no result yet."""
    if not messages:
        return []
    group = [messages[position] for position in find_tool_call_group(messages, len(messages) - 1)]
    reply, *results = (
        message if isinstance(message, Message) else Message.from_langchain(message) for message in group
    )
    answered_ids = {result.tool_call_id for result in results}
    return [call_id for call_id in reply.call_ids if call_id not in answered_ids]
