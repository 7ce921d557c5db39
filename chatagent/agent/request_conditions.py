"""Converting the built-in graph's settings and channels into the arguments of the context policy.

Snapshots use this module too, so it must not import LangGraph.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from chatagent.config.settings import Settings
from chatagent.context.conversation_state import ConversationState, RecalledSpan
from chatagent.context.policy import DEFAULT_MAX_MEMORY_TOKENS, ContextPolicy
from chatagent.models.tokens import get_input_token_budget
from chatagent.records import Message

# Recalled text is never in the cached prefix, and the embedded model processes a prompt slowly.
_MAX_LOCAL_MEMORY_TOKENS = 400


class RequestConditions(NamedTuple):
    """The thread's settings and the model's context size, which together determine the context policy."""

    settings: Settings
    context_size: int | None  # the model's context size in tokens, if known

    @property
    def policy(self) -> ContextPolicy:
        """The context policy for these settings and this context size."""
        settings = self.settings
        window_size, window_step = settings.window_spec
        return ContextPolicy(
            window_size=window_size,
            window_step=window_step,
            token_budget=get_input_token_budget(self.context_size) if self.context_size else None,
            system_prompt=settings.system,
            has_memory=settings.memory,
            max_memory_tokens=_MAX_LOCAL_MEMORY_TOKENS if settings.is_local else DEFAULT_MAX_MEMORY_TOKENS,
        )


def build_conversation_state(
    transcript: Sequence[Message], find_position: Callable[[str], int | None], state: Mapping[str, Any]
) -> ConversationState:
    """Return the policy's input for `transcript` and the built-in graph's other channels in `state`."""
    recorded_settings, summary = state.get("settings") or {}, state.get("summary")
    return ConversationState(
        transcript,
        find_position,
        marks=recorded_settings.get("marks") or {},
        summary=summary["text"] if summary else None,
        recalled=[RecalledSpan(*entry) for entry in state.get("recalled") or ()],
        passages=state.get("results") or (),
        source_count=recorded_settings.get("sources") or 0,
    )


def get_summarized_count(state: Mapping[str, Any]) -> int:
    """Return how many messages at the start of the transcript the `summary` channel of `state` covers."""
    return int((state.get("summary") or {}).get("covers", 0))
