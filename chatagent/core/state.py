"""The graph's state: `messages` is the full transcript, and `window` is the part that the model reads.

Trimming `messages` itself would lose the transcript, so there are two channels. Each turn starts with a node
that writes the new and edited messages to `window`, whose reducer then trims it.
"""

from collections.abc import Sequence
from typing import Annotated, Any

# Lazy, so that a UI can call `locate_window` without waiting for LangGraph to load.
lazy from langchain_core.messages import AnyMessage, RemoveMessage
lazy from langgraph.graph import MessagesState
lazy from langgraph.graph.message import REMOVE_ALL_MESSAGES

from .reducers import count_leading_system_messages, last_n_messages


def create_windowed_state(n: int, step: int = 1) -> Any:
    """Return a state class whose `window` channel has the reducer `last_n_messages(n, step)`.

    Checkpoints store values and not reducers, so an existing thread can continue with any `n`.
    """

    class WindowedState(MessagesState):  # inherits `messages`, with the reducer `add_messages`
        window: Annotated[list[AnyMessage], last_n_messages(n, step)]

    return WindowedState


def build_window_update(messages: Sequence[AnyMessage], window: Sequence[AnyMessage]) -> list[Any]:
    """Return the write that updates `window` with the new and edited messages in the transcript `messages`.

    The write is not trimmed here: the reducer of `window` does that.
    """
    if not window:
        return list(messages)
    positions = locate_window(messages, window)
    if not positions:
        return build_window_reset(messages)  # a message was removed, so an older one may fit again
    # Skip edits of trimmed messages: the reducer no longer has their IDs, and would append them as new.
    edited_messages = [
        messages[position]
        for position, window_message in zip(positions, window, strict=True)
        if vars(messages[position]) != vars(window_message)
    ]
    return [*edited_messages, *messages[positions[-1] + 1 :]]


def locate_window(messages: Sequence[Any], window: Sequence[Any]) -> list[int]:
    """Return the position in `messages` of each message in `window`, or [] if their IDs do not match."""
    window_ids = [message.id for message in window]
    if not window_ids:
        return []
    end = len(messages)
    while end > 0 and messages[end - 1].id != window_ids[-1]:  # skip messages newer than the window
        end -= 1
    positions = list(range(max(0, end - len(window_ids)), end))
    system_count = min(count_leading_system_messages(messages), len(positions))
    positions[:system_count] = range(system_count)  # the reducer never trims these
    return positions if [messages[position].id for position in positions] == window_ids else []


def build_window_reset(messages: Sequence[AnyMessage]) -> list[Any]:
    """Return the write that clears `window` and refills it from `messages`, as is needed when `n` grows."""
    return [RemoveMessage(REMOVE_ALL_MESSAGES), *messages]
