"""One-line summaries that the runtime stores as thread titles or emits as notices."""

from collections.abc import Mapping, Sequence
from typing import Any

from chatagent.history.value_summary import summarize_value
from chatagent.records import Message
from chatagent.text import pluralize, truncate_to_line


def derive_title(messages: Sequence[Message]) -> str | None:
    """Return a one-line title from the first of `messages`, or None if there are no messages."""
    return truncate_to_line(messages[0].content) if messages else None


def summarize_state(state: Mapping[str, Any]) -> str:
    """Return a one-line summary of the channels in `state`, for a graph that has no messages."""
    return truncate_to_line(
        "  ".join(f"{name}: {summarize_value(value, 60)}" for name, value in state.items())
    )


def format_model_call_estimate(turn_count: int) -> str:
    """Return a notice of how many model calls it takes to run `turn_count` turns."""
    return f"This takes {pluralize(turn_count, 'model call')}, and more if tools are used."
