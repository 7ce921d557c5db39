"""The adapter for a user graph. It adds only a checkpointer, and a store if the graph has none."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from langchain_core.messages import RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.graph import add_messages
from langgraph.store.base import BaseStore
from langgraph.types import Overwrite

from chatagent.checkpoint import langgraph_compat
from chatagent.config.settings import Settings
from chatagent.core.time_travel import Graph
from chatagent.debugger.breakpoints import collect_node_paths
from chatagent.debugger.graph_options import GraphOptions, GraphOutline
from chatagent.debugger.topology import extract_topology
from chatagent.errors import UsageError
from chatagent.history.snapshot import Snapshot
from chatagent.records import ToolCall
from chatagent.runtime import schemas
from chatagent.runtime.adapters.base import GraphAdapter, RunCursor, StateUpdate
from chatagent.runtime.graph_loader import GraphLoader
from chatagent.storage.graph_store.scoped import ScopedStore
from chatagent.storage.graph_store.sqlite import LazyGraphStore
from chatagent.storage.protocols import WritableStore


class _MaterializedDeltaChannel(DeltaChannel[Any]):
    """A `DeltaChannel` that puts its full value in each checkpoint, so that readers need no reducer.

    The compact saver stores each message once, however many checkpoints contain it.
    """

    __slots__ = ()

    def checkpoint(self) -> Any:
        """Return a copy of the full value, which a `DeltaChannel` would omit from the checkpoint."""
        return copy.copy(self.value) if self.is_available() else super().checkpoint()


class UserGraphAdapter(GraphAdapter):
    """Runs the graph that `loader` loads. The constructor loads it, and raises `ChatError` if that fails."""

    def __init__(self, store: WritableStore, loader: GraphLoader, options: GraphOptions) -> None:
        self._loader, self.options = loader, options
        self._base_saver, self._catalog_db = store.saver, store.catalog.db
        self._graph_store = LazyGraphStore(store.open_graph_store)
        self._load_graph()

    def reload_graph(self) -> bool:
        # A graph factory receives `configurable`, so a change to it requires a reload too.
        if (
            has_changed := self._loader.has_changed()
            or self.options.configurable != self._loaded_configurable
        ):
            self._load_graph()
        return has_changed

    def build_context(self, settings: Settings, pending_calls: Sequence[ToolCall], is_rerun: bool) -> Any:
        return schemas.validate_context(self._graph, self.options.context)

    def open_store(
        self, thread_id: str, previous_identity: str | None, get_checkpoint_id: Callable[[], str | None]
    ) -> BaseStore | None:
        """Return a store scoped to this graph, or None if the graph has a store of its own.

        If another graph wrote the thread, the store adopts that graph's writes: those of this thread, or
        those of all threads if that graph's file no longer exists.
        """
        if self._graph.store is not None:
            return None
        store = ScopedStore(self._graph_store, self.identity, thread_id, get_checkpoint_id)
        if (
            previous_identity
            and previous_identity != self.identity
            and self._catalog_db.has_table("store_migrations")
        ):
            previous_file = Path(previous_identity.rpartition(":")[0])
            store.adopt_writes(
                previous_identity, all_threads=previous_file.is_absolute() and not previous_file.exists()
            )
        return store

    def get_failure_hint(self) -> str:
        required_names = [field.name for field in schemas.list_context_fields(self._graph) if field.required]
        if required_names and self.options.context is None:
            names = ", ".join(f"`{name}`" for name in required_names)
            return f"No runtime context was passed: `resume` with `runtime_context=`, which needs {names}."
        return "`resume` runs the failed step again."

    def close(self) -> None:
        self._loader.close()

    def _load_graph(self) -> None:
        """Load the graph, and update the attributes derived from it, such as `identity` and `outline`."""
        self._loaded_configurable = copy.copy(self.options.configurable)
        graph, self.identity = self._loader.load_graph(self._loaded_configurable)
        self.original_graph, allowlist = graph, langgraph_compat.get_strict_allowlist(graph)
        self.saver = self._base_saver.with_allowlist(allowlist) if allowlist else self._base_saver
        materialized_channels = {
            name: _MaterializedDeltaChannel(
                channel.reducer, channel.typ, snapshot_frequency=channel.snapshot_frequency
            )
            for name, channel in graph.channels.items()
            if type(channel) is DeltaChannel
        }
        self._graph = graph.copy({"channels": graph.channels | materialized_channels})
        self.outline = GraphOutline(
            extract_topology(graph),
            list(collect_node_paths(graph)),
            list(langgraph_compat.get_state_channels(graph)),
            schemas.list_input_fields(graph),
            schemas.list_context_fields(graph),
        )
        self.upserts_by_id = getattr(graph.channels.get("messages"), "operator", None) is add_messages

    def get_graph(self, settings: Settings) -> Graph:
        return self._graph

    def build_turn_update(self, cursor: RunCursor, messages: Sequence[Any]) -> StateUpdate:
        # As graph input: resuming from an update would skip a breakpoint on the first node, and would count
        # steps differently.
        return StateUpdate({"messages": self._build_messages_write(cursor, messages)}, None)

    def build_in_place_update(self, cursor: RunCursor, messages: Sequence[Any]) -> StateUpdate:
        return StateUpdate({"messages": self._build_messages_write(cursor, messages)}, langgraph_compat.INPUT)

    def list_foreign_channels(self, snapshot: Snapshot) -> list[str]:
        channels = [*snapshot.state, *(["window"] if snapshot.stored_window else [])]
        return sorted(name for name in channels if name not in self._graph.channels)

    def _build_messages_write(self, cursor: RunCursor, messages: Sequence[Any]) -> Any:
        """Return the value to write to the `messages` channel so that it applies these upserts and removals.

        A reducer other than `add_messages` is only assumed to append, so an edit overwrites the entire list.
        """
        if self.upserts_by_id:
            return list(messages)
        if "messages" not in self._graph.channels:
            raise UsageError(
                "This graph has no `messages` channel to send to.", "Give it its input as JSON, with `run`."
            )
        transcript: list[Any] = cursor.get_messages()
        if not schemas.has_reducer(self._graph.channels["messages"]):
            return add_messages(transcript, list(messages))
        existing_ids = {message.id for message in transcript}
        if any(message.id in existing_ids or isinstance(message, RemoveMessage) for message in messages):
            return Overwrite(add_messages(transcript, list(messages)))
        return list(messages)
