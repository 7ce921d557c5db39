"""The `trim` node, which starts each turn.

The node does not trim. It writes the new and edited messages to `window`, and that channel's reducer,
`last_n_messages`, drops the oldest.
"""

from collections.abc import Mapping
from typing import Any

from langgraph.runtime import Runtime
from langgraph.types import Overwrite

from chatagent.agent.nodes.summary import is_summary_outdated
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.state import ChatState
from chatagent.config.settings import WindowSpec
from chatagent.core.state import build_window_reset, build_window_update


async def update_window(state: ChatState, runtime: Runtime[AgentContext]) -> dict[str, Any]:
    """Return the writes that update `window` and clear the previous turn's retrieved and recalled text."""
    writes = compute_derived_writes(state, runtime.context)
    if state["source_status"]:
        # `Overwrite` bypasses the reducer. A plain empty write would be merged, and so change nothing.
        writes |= {"results": Overwrite([]), "source_status": Overwrite({})}
    if state.get("recalled"):
        writes["recalled"] = []
    return writes


def compute_derived_writes(state: Mapping[str, Any], context: AgentContext) -> dict[str, Any]:
    """Return the writes that synchronize `window`, `settings` and `summary` with `messages` and `context`.

    If the window size has grown, `window` is refilled from the transcript. The summary is cleared if it is
    outdated or disabled.
    """
    messages, window = state["messages"], state["window"]
    has_grown = window and context.settings.window_spec.is_larger_than(
        WindowSpec.from_settings(state["settings"])
    )
    writes: dict[str, Any] = {
        "window": build_window_reset(messages) if has_grown else build_window_update(messages, window)
    }
    if changed_settings := context.get_changed_settings(state["settings"]):
        writes["settings"] = changed_settings
    if state.get("summary") and (not context.settings.summary or is_summary_outdated(state)):
        writes["summary"] = None
    return writes
