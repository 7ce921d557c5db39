"""The interface through which a run operates on the built-in graph or on a user graph.

An adapter holds the operations that differ between graphs. Their capabilities, which can be tested without
loading a graph, are in `GraphProfile`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from langchain_core.messages import AnyMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.store.base import BaseStore

from chatagent.checkpoint import langgraph_compat
from chatagent.config.settings import Settings
from chatagent.context.request import Request
from chatagent.core.time_travel import Graph
from chatagent.debugger.graph_options import GraphOptions, GraphOutline
from chatagent.errors import UsageError
from chatagent.events import Listener
from chatagent.graph_profile import GraphProfile, get_graph_profile
from chatagent.history.snapshot import Snapshot
from chatagent.models.client import ModelClient
from chatagent.records import Message, ToolCall
from chatagent.system.event_loop import Job


class StateUpdate(NamedTuple):
    """One write to the graph's state.

    Attributes:
        values: The value to write to each channel.
        as_node: The node to which the write is attributed, whose edges determine the pending nodes. If it is
            None, `values` must be passed as the graph's input.
    """

    values: Any
    as_node: str | None


class RunCursor(Protocol):
    """The part of `BranchCursor` that adapters use: a run's current state, settings and thread tags."""

    settings: Settings
    tags: list[str]

    def get_snapshot(self) -> Snapshot:
        """Return the stored state at the current checkpoint."""

    def get_values(self) -> dict[str, Any]:
        """Return the current channel values as the graph's own objects."""

    def get_messages(self) -> list[AnyMessage]:
        """Return the current transcript as message objects with IDs."""

    def resolve_marks(self, writes: Sequence[AnyMessage]) -> dict[str, str]:
        """Return the mark of each message ID as it will be once `writes` are applied to the transcript."""


class GraphAdapter(ABC):
    """The graph-specific operations of a run. The default implementations add nothing to LangGraph.

    Attributes:
        identity: The graph's identifier, stored with each checkpoint and thread that the graph writes.
        saver: The checkpointer that each run's `BranchSaver` wraps.
        options: The runtime context, `configurable` values and breakpoints.
        upserts_by_id: Whether the reducer of `messages` is `add_messages`.
        stream_modes: The `stream_mode` to pass to `astream`.
        outline: A user graph's nodes, channels and schemas. None for the built-in graph.
        original_graph: A user graph as it was loaded, unmodified. None for the built-in graph.
    """

    identity: str
    saver: BaseCheckpointSaver[Any]
    options: GraphOptions
    upserts_by_id = True
    stream_modes: Sequence[str] = ("messages", "custom")
    outline: GraphOutline | None = None
    original_graph: Graph | None = None

    @property
    def profile(self) -> GraphProfile:
        """The graph's capabilities."""
        return get_graph_profile(self.identity)

    @abstractmethod
    def get_graph(self, settings: Settings) -> Graph:
        """Return the compiled graph to run under `settings`. Each run attaches its own checkpointer."""

    @abstractmethod
    def build_turn_update(self, cursor: RunCursor, messages: Sequence[Any]) -> StateUpdate:
        """Return the update that starts a turn with `messages`, which are upserts and removals."""

    @abstractmethod
    def build_in_place_update(self, cursor: RunCursor, messages: Sequence[Any]) -> StateUpdate:
        """Return the update that writes `messages` without starting a turn. Pending tasks stay pending."""

    @abstractmethod
    def list_foreign_channels(self, snapshot: Snapshot) -> list[str]:
        """Return the channels of another graph's `snapshot` that this graph would drop or misread."""

    def build_context(self, settings: Settings, pending_calls: Sequence[ToolCall], is_rerun: bool) -> Any:
        """Return the value that nodes receive as `runtime.context`.

        Args:
            settings: The run's settings.
            pending_calls: The tool calls that await approval at the run's checkpoint.
            is_rerun: See `RunOptions.is_rerun`.

        Raises:
            ChatError: The model or the context is invalid.
        """
        return None

    def open_store(
        self, thread_id: str, previous_identity: str | None, get_checkpoint_id: Callable[[], str | None]
    ) -> BaseStore | None:
        """Return the `runtime.store` for one run, or None to keep the graph's own.

        Args:
            thread_id: The thread that the run extends.
            previous_identity: The graph that wrote the run's starting checkpoint, if it is known.
            get_checkpoint_id: Returns the run's current checkpoint, to which a store write is attributed.
        """
        return None

    def get_failure_hint(self) -> str:
        """Return the hint for the `GraphFailure` that is raised when a node fails."""
        return "Replay resumes from the failed step."

    def reload_graph(self) -> bool:
        """Reload the graph if its source files or `configurable` changed, and return whether it did so."""
        return False

    def build_adoption_update(self, cursor: RunCursor) -> StateUpdate | None:
        """Return the update that converts another graph's state for this graph, or None if none is needed."""
        return None

    def has_outdated_state(self, cursor: RunCursor) -> bool:
        """Return whether the pending step would read a state computed under other settings or marks."""
        return False

    def build_closing_messages(
        self, snapshot: Snapshot, partial_text: str, is_cancelled: bool
    ) -> list[AnyMessage]:
        """Return the messages that end a failed or cancelled turn. If there are none, it stays unfinished.

        `partial_text` is the text that was streamed after the checkpoint of `snapshot`.
        """
        return []

    async def check_prompt(self, settings: Settings, prompt: Message, listener: Listener) -> None:
        """Raise `ChatError` if the model cannot accept the attachments of `prompt`."""
        return

    async def check_tool_calls(
        self, settings: Settings, calls: Sequence[ToolCall], listener: Listener
    ) -> None:
        """Raise `ChatError` if the tool of one of `calls` is unavailable. Call it before an approval."""
        return

    def start_prefill(self, settings: Settings, build_request: Callable[[], Request]) -> Job[None] | None:
        """Start loading the next request into the model's prompt cache, and return the job, if any."""
        return None

    def reserve_models(self, settings: Sequence[Settings]) -> AbstractContextManager[None]:
        """Return a context manager that keeps the model of each of `settings` loaded for concurrent runs.

        Raises:
            ChatError: A model is invalid, or the graph does not support comparing models.
        """
        raise UsageError("Your graph chooses its own models, so chatagent cannot compare them.")

    def cancel_prefill(self) -> None:
        """Cancel the job that `start_prefill` started, if there is one."""
        return

    def get_model_spec(self, settings: Settings) -> str | None:
        """Return the spec of the model that `settings` select, or None if the user's code supplies it."""
        return None

    def get_model_to_preload(self, settings: Settings) -> ModelClient | None:
        """Return the model that `settings` select, if it can be loaded in advance without a download."""
        return None

    def close(self) -> None:
        """Release the resources that the graph holds, such as model connections and tool sessions."""
        return


def get_reducer_names(graph: Graph) -> dict[str, str]:
    """Map each state channel of `graph` to its reducer's name, or to "overwrite" if it has no reducer."""
    return {
        name: _get_reducer_name(channel)
        for name, channel in langgraph_compat.get_state_channels(graph).items()
    }


def _get_reducer_name(channel: Any) -> str:
    reducer = getattr(channel, "operator", None) or getattr(channel, "reducer", None)
    if reducer is None:
        return "overwrite"
    name = getattr(getattr(reducer, "func", reducer), "__name__", "custom")
    prefix = "operator." if getattr(reducer, "__module__", "") == "_operator" else ""
    return "add_messages" if name == "_add_messages" else prefix + name
