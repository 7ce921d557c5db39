"""The nodes' dependencies, which they read from `runtime.context`.

State is checkpointed, so it must be serializable. The context is passed to each run and never stored, so it
can hold objects such as the model client, and a replay can use a different model.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from chatagent.agent.request_conditions import RequestConditions
from chatagent.agent.tools.toolbox import Toolbox
from chatagent.config.settings import Settings
from chatagent.context.conversation_state import RecalledSpan
from chatagent.events import Listener
from chatagent.models.client import ModelClient


@dataclass(frozen=True)
class AgentContext:
    """The settings and services for one run of the built-in graph.

    Attributes:
        settings: The thread's settings, including any overrides for this run.
        model: The client for the model that replies and summarizes.
        toolbox: The tools that the model may call.
        interrupted_call_ids: The IDs of the tool calls for which approval has already been requested.
        is_replay: Whether this turn has run before, so that its side effects may already have occurred.
        source_count: The number of retrieval sources.
        recall_messages: Finds the trimmed messages that are relevant to the last prompt. Its first two
            arguments are a thread ID and a checkpoint ID.
        emits_token_events: Whether the reply's chunks also go to the custom stream, as `Token` events.
        allows_thread: Returns whether the model may be sent text recalled from the thread with this ID.
    """

    settings: Settings
    model: ModelClient
    toolbox: Toolbox
    interrupted_call_ids: Collection[str] = ()
    is_replay: bool = False
    source_count: int = 0
    recall_messages: Callable[[str, str, RequestConditions, Listener], list[RecalledSpan]] | None = None
    emits_token_events: bool = False
    allows_thread: Callable[[str], bool] = lambda thread_id: True

    def get_changed_settings(self, recorded_settings: dict[str, Any]) -> dict[str, Any]:
        """Return this run's settings that differ from `recorded_settings`, the `settings` channel's value."""
        # Stored as JSON text: if it were a dict, `deep_merge` would retain parameters that have been unset.
        parameters = json.dumps(self.settings.param, ensure_ascii=False) if self.settings.param else None
        step = self.settings.window_spec.step
        current = self.settings.to_dict() | {"model": self.model.spec, "param": parameters}
        # A default value becomes None, so that it equals a missing key and causes no write.
        current |= {"window_step": step if step > 1 else None, "memory": self.settings.memory or None}
        current |= {"summary": self.settings.summary or None, "sources": self.source_count or None}
        return {name: value for name, value in current.items() if recorded_settings.get(name) != value}
