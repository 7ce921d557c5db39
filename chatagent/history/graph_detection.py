"""Detecting which graph wrote a checkpoint. chatagent's runs record it; other programs and imports do not."""

from collections.abc import Mapping
from typing import Any

from chatagent.graph_profile import BUILT_IN_IDENTITY
from chatagent.records import Step

UNKNOWN_GRAPH_IDENTITY = "another graph"

# The names of the reducers of `ChatState`, duplicated because importing it would load LangGraph. A test
# checks that they match.
BUILT_IN_REDUCERS = {
    "messages": "add_messages",
    "window": "last_n_messages({window})",
    "summary": "overwrite",
    "settings": "deep_merge",
    "tags": "ordered_union",
    "tokens": "operator.add",
    "peak_context": "maximum",
    "tools_used": "operator.or_",
    "results": "append_in_order",
    "recalled": "overwrite",
    "source_status": "merge_dicts",
}


def describe_built_in_reducers(window_size: int, window_step: int) -> dict[str, str]:
    """Map each channel of the built-in graph to its reducer's name, with the window reducer's arguments."""
    arguments = f"{window_size}, step={window_step}" if window_step > 1 else window_size
    return {channel: reducer.format(window=arguments) for channel, reducer in BUILT_IN_REDUCERS.items()}


def detect_graph_identity(
    step: Step | None, state: Mapping[str, Any], thread_graph_identity: str | None
) -> str | None:
    """Return the identity of the graph that wrote `step`, inferring it from `state` if it is not recorded.

    Args:
        step: The checkpoint, or None if the thread has none.
        state: The value of every channel except `messages`.
        thread_graph_identity: The identity in the thread's metadata, if any.

    Returns:
        The identity, or `UNKNOWN_GRAPH_IDENTITY` for an unidentified user graph, or None if any graph could
        have written the checkpoint.
    """
    if step and step.graph is not None:
        return step.graph
    if thread_graph_identity not in (None, BUILT_IN_IDENTITY):
        return thread_graph_identity
    if not state:
        return thread_graph_identity
    # A user graph can use the same channel names, so every channel and the settings' keys must match.
    settings = state.get("settings")
    has_built_in_settings = isinstance(settings, dict) and settings.keys() >= {"model", "window", "system"}
    if has_built_in_settings and state.keys() <= BUILT_IN_REDUCERS.keys():
        return BUILT_IN_IDENTITY
    is_before_first_turn = state.keys() <= {"window", "settings", "tags"} and isinstance(
        settings, dict | None
    )
    return (
        BUILT_IN_IDENTITY
        if thread_graph_identity == BUILT_IN_IDENTITY and is_before_first_turn
        else UNKNOWN_GRAPH_IDENTITY
    )
