"""Mapping the window, and the request that is built from it, to positions in the transcript."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from chatagent.config.settings import WindowSpec
from chatagent.context.conversation_state import ConversationState
from chatagent.context.request import Request
from chatagent.context.turns import find_tool_call_group
from chatagent.core.reducers import select_window_indexes
from chatagent.core.state import locate_window
from chatagent.records import LEFT_OUT, Message


def predict_window_positions(
    transcript: Sequence[Message],
    limits: WindowSpec,
    stored_window: Sequence[Message],
    stored_limits: WindowSpec,
) -> list[int]:
    """Return the positions that the window's reducer holds once it has seen all of `transcript`.

    `stored_window` is the reducer's last result, under `stored_limits`. It is returned unchanged if it is
    current, and ignored if `limits` allows more messages or one of its messages was removed.
    """
    stored_positions = (
        [] if limits.is_larger_than(stored_limits) else locate_window(transcript, stored_window)
    )
    if not stored_positions:
        return select_window_indexes(transcript, *limits)
    candidates = [*stored_positions, *range(stored_positions[-1] + 1, len(transcript))]
    if candidates == stored_positions and limits == stored_limits:
        return stored_positions
    return [
        candidates[index]
        for index in select_window_indexes([transcript[position] for position in candidates], *limits)
    ]


def find_visible_positions(
    conversation: ConversationState,
    window: Mapping[int, Message],
    request: Request,
    *,
    include_pending_calls: bool = False,
) -> frozenset[int]:
    """Return the positions of the messages in `request`, including those merged into its system text.

    `window` has the messages that `request` was built from, by position. `include_pending_calls` adds the
    transcript's last tool calls, which are sent as soon as they have results.
    """
    transcript, marks = conversation.transcript, conversation.marks
    visible_ids = {message.id for message in request.messages}
    if include_pending_calls and transcript:
        pending_positions = find_tool_call_group(transcript, len(transcript) - 1)
        visible_ids.update(transcript[position].id for position in pending_positions)
    system_messages = takewhile(lambda message: message.type == "system", window.values())
    visible_ids.update(message.id for message in system_messages if marks.get(message.id) != LEFT_OUT)
    candidates = {position: transcript[position] for position in conversation.pinned_positions} | dict(window)
    return frozenset(position for position, message in candidates.items() if message.id in visible_ids)
