"""Trim: a reducer that keeps the last n messages.

A reducer is a pure function `(current value, write) -> new value`. The obvious one, `(current + write)[-n:]`,
has three faults:

- It appends an edited message as a duplicate, instead of replacing the original by ID.
- It can start the window at a tool result whose tool call was dropped, which providers reject.
- It changes the request's first message at every turn. Providers bill a cached prompt prefix at about 10% of
  the input price, so it is cheaper to drop several messages at once and then none for several turns.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

# Lazy, so that a UI can call `select_window_indexes` without waiting for LangGraph to load.
lazy from langchain_core.messages import RemoveMessage, convert_to_messages
lazy from langgraph.graph.message import REMOVE_ALL_MESSAGES, add_messages


def last_n_messages(n: int, step: int = 1) -> Callable[[Any, Any], list[Any]]:
    """Return a reducer that upserts messages by ID, as `add_messages` does, and then keeps the last `n`.

    Args:
        n: The maximum number of messages. Leading system messages do not count, and the last turn is kept
            in full even if it is longer.
        step: How many messages are dropped at once when there are more than `n`. It is capped at `n`, and is
            unrelated to a graph's steps.

    Raises:
        ValueError: `n` or `step` is less than 1.
    """
    if n < 1 or step < 1:
        raise ValueError(f"last_n_messages needs n and step of at least 1, not {n} and {step}")

    def reduce_window(window: Any, write: Any) -> list[Any]:
        current: list[Any] = convert_to_messages(window)
        updates: list[Any] = convert_to_messages(write if isinstance(write, list) else [write])

        # `add_messages` raises on the removal of an unknown ID, so ignore the removal of a trimmed message.
        known_ids = {message.id for message in current + updates if not isinstance(message, RemoveMessage)}
        known_ids.add(REMOVE_ALL_MESSAGES)
        updates = [item for item in updates if not isinstance(item, RemoveMessage) or item.id in known_ids]

        merged: Any = add_messages(current, updates)
        return [merged[index] for index in select_window_indexes(merged, n, step)]

    # A debugger displays a channel's reducer by this name.
    reduce_window.__name__ = f"last_n_messages({n}, step={step})" if step > 1 else f"last_n_messages({n})"
    return reduce_window


def select_window_indexes(messages: Sequence[Any], n: int, step: int = 1) -> list[int]:
    """Return the indexes of the leading system messages and of the last complete turns that fit in `n`.

    The number of dropped messages is rounded up to a multiple of `step`, and then to the start of a turn.
    """
    system_count = count_leading_system_messages(messages)
    excess_count = len(messages) - system_count - n
    if excess_count <= 0:
        return list(range(len(messages)))
    step = min(step, n)
    drop_count = math.ceil(excess_count / step) * step
    start = max(system_count, _find_window_start(messages, system_count + drop_count))
    return [*range(system_count), *range(start, len(messages))]


def count_leading_system_messages(messages: Sequence[Any]) -> int:
    """Count the system messages at the start of `messages`. They are never trimmed."""
    return next((index for index in range(len(messages)) if messages[index].type != "system"), len(messages))


def _find_window_start(messages: Sequence[Any], min_index: int) -> int:
    """Return the index of the first user message at or after `min_index`.

    Starting at a user message keeps every tool call together with its results.
    """
    for index in range(min_index, len(messages)):
        if messages[index].type == "human":
            return index
    # The last turn starts before `min_index`: keep all of it.
    for index in reversed(range(min_index)):
        if messages[index].type == "human":
            return index
    # There is no user message: move back from a tool result to its tool call.
    index = min_index
    while 0 < index < len(messages) and messages[index].type == "tool":
        index -= 1
    return index
