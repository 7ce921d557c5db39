"""The context policy: a pure function from a conversation's state to the request that the model is sent.

The model node and the preview both call it, so they cannot differ. It does no I/O, does not import LangGraph,
and reads only the window, the pinned turns and the recalled messages, however long the transcript is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from chatagent.config.settings import WindowSpec
from chatagent.context.conversation_state import ConversationState
from chatagent.context.message_groups import group_messages
from chatagent.context.notes import format_notes, format_recalled_lines
from chatagent.context.request import Request
from chatagent.context.token_budget import count_tokens, drop_oldest_turns
from chatagent.context.visibility import select_visible_groups
from chatagent.context.window import predict_window_positions
from chatagent.core.reducers import count_leading_system_messages
from chatagent.records import LEFT_OUT, Message
from chatagent.text import estimate_tokens

# By `estimate_tokens`, which overestimates: this is about 2,000 tokens of a real tokenizer.
DEFAULT_MAX_MEMORY_TOKENS = 2500
_RESERVED_TOKENS_PER_SOURCE = 900
_SUMMARY_HEADER = "Summary of the conversation before the messages below:\n"


@dataclass(frozen=True, kw_only=True)
class ContextPolicy:
    """The limits that decide which messages a request contains.

    Attributes:
        window_size: The maximum number of messages in the window: `n` of `last_n_messages`.
        window_step: How many messages leave a full window at once. A step above 1 keeps the request's prefix
            stable, and so cached, between steps. The token budget is enforced in steps of the same ratio.
        token_budget: The maximum estimated size of a request, or None for no limit.
        system_prompt: Appended to the transcript's leading system messages.
        has_memory: Whether excerpts of trimmed messages are added to the request.
        max_memory_tokens: The upper bound of `memory_token_budget`.
    """

    window_size: int
    window_step: int = 1
    token_budget: int | None = None
    system_prompt: str = ""
    has_memory: bool = False
    max_memory_tokens: int = DEFAULT_MAX_MEMORY_TOKENS

    @property
    def memory_token_budget(self) -> int:
        """The tokens available to recalled messages: at most a quarter of `token_budget`."""
        if not self.has_memory:
            return 0
        if self.token_budget is None:
            return self.max_memory_tokens
        return min(self.max_memory_tokens, self.token_budget // 4)

    def select_window(
        self,
        transcript: Sequence[Message],
        stored_window: Sequence[Message] = (),
        stored_limits: WindowSpec | None = None,
    ) -> list[int]:
        """Return the positions of the messages in the window, without running the window's reducer.

        Args:
            transcript: The `messages` channel.
            stored_window: The `window` channel, which may lag behind `transcript`. Omit it if there is none.
            stored_limits: The size and step that produced `stored_window`, by default this policy's.
        """
        limits = WindowSpec(self.window_size, self.window_step)
        return predict_window_positions(transcript, limits, stored_window, stored_limits or limits)

    def build_request(self, conversation: ConversationState, window: Sequence[Message]) -> Request:
        """Return `window` plus the pinned messages, minus those that are left out or exceed `token_budget`.

        The last turn is never dropped, so the request can still exceed the budget.
        """
        system_count = count_leading_system_messages(window)
        system_text = self._build_system_text(conversation, window[:system_count])
        recalled_lines = format_recalled_lines(conversation) if self.has_memory else {}
        notes = format_notes(recalled_lines.values(), conversation.passages, conversation.marks)

        window = window[system_count:]
        window_ids = {message.id for message in window}
        pinned = [conversation.transcript[position] for position in conversation.pinned_positions]
        pinned_ids = {message.id for message in pinned}
        groups = group_messages([*(message for message in pinned if message.id not in window_ids), *window])
        awaits_reply = bool(window) and (window[-1].type != "ai" or bool(window[-1].call_ids))
        history, last_turn = select_visible_groups(
            groups, conversation.marks, pinned_ids, awaits_reply=awaits_reply
        )

        if (budget := self.token_budget) is not None:
            # Reserved even if unused, or the request's prefix would move with the size of the notes.
            reserved_tokens = min(
                budget // 3,
                self.memory_token_budget + _RESERVED_TOKENS_PER_SOURCE * conversation.source_count,
            )
            notes_tokens = max(reserved_tokens, estimate_tokens(notes))
            fixed_tokens = estimate_tokens(system_text) + notes_tokens + count_tokens(last_turn)
            step_tokens = max(1, budget * self.window_step // self.window_size) if self.window_step > 1 else 1
            history = drop_oldest_turns(history, budget - fixed_tokens, step_tokens, pinned_ids)

        messages = [message for group in (*history, *last_turn) for message in group]
        return Request(system_text, messages, notes, list(recalled_lines))

    def _build_system_text(self, conversation: ConversationState, system_messages: Sequence[Message]) -> str:
        """Join the leading system messages, `system_prompt` and the summary."""
        marks = conversation.marks
        parts = [message.full_text for message in system_messages if marks.get(message.id) != LEFT_OUT]
        parts.append(self.system_prompt)
        # The summary changes only when the window's start does, so it invalidates no cached prefix.
        if conversation.summary is not None:
            parts.append(_SUMMARY_HEADER + conversation.summary)
        return "\n\n".join(filter(None, parts))
