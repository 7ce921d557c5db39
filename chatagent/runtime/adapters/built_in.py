"""The adapter for the built-in graph. It creates the models, tools and retrieval sources from the config."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, convert_to_messages
from langgraph.config import get_config
from langgraph.graph import START, add_messages
from langgraph.types import Overwrite

from chatagent.agent.graph import create_graph_builder
from chatagent.agent.messages_channel import MessagesChannel
from chatagent.agent.nodes.model import derive_next_reply_id
from chatagent.agent.nodes.window import compute_derived_writes
from chatagent.agent.request_conditions import RequestConditions
from chatagent.agent.retrieval.documents import DocumentSource
from chatagent.agent.retrieval.recall import RecallSource
from chatagent.agent.retrieval.recall_scope import RecallScope
from chatagent.agent.retrieval.source import RetrievalSource
from chatagent.agent.retrieval.web import WebSource
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.tools.toolbox import Toolbox, create_toolbox
from chatagent.agent.tools.workspace import FileWrite
from chatagent.agent.user_messages import create_cancelled_results
from chatagent.checkpoint.langgraph_compat import INPUT
from chatagent.config.settings import Config, Settings, WindowSpec
from chatagent.context.conversation_state import RecalledSpan
from chatagent.context.request import Request
from chatagent.context.turns import list_unanswered_call_ids
from chatagent.core.time_travel import Graph
from chatagent.debugger.graph_options import GraphOptions
from chatagent.events import Listener, ignore_event
from chatagent.graph_profile import BUILT_IN_IDENTITY
from chatagent.history.file_versions import record_file_write
from chatagent.history.snapshot import Snapshot
from chatagent.history.view import ThreadView
from chatagent.models.client import ModelClient
from chatagent.models.servers import resolve_server
from chatagent.models.specs import should_offer_tools
from chatagent.records import Message, ToolCall
from chatagent.reducers import deep_merge
from chatagent.runtime.adapters.base import GraphAdapter, RunCursor, StateUpdate
from chatagent.storage.protocols import WritableStore
from chatagent.system.event_loop import Job


class BuiltInGraphAdapter(GraphAdapter):
    """Runs the built-in graph, and caches its compiled form, model clients and toolboxes between runs.

    `model` is an injected chat model, which is used whenever the settings name no model.
    """

    identity = BUILT_IN_IDENTITY
    stream_modes = ("custom",)  # "messages" mode would scan the entire transcript at each run

    def __init__(
        self, store: WritableStore, config: Config, model: BaseChatModel | None, options: GraphOptions
    ) -> None:
        self.options = options
        self.saver, self._store, self._config = store.saver, store, config
        self._injected_model = model and ModelClient(model, config.context)
        self._models: dict[str, ModelClient] = {}
        self._reserved_specs: set[str] = set()  # the models of the comparison in progress
        self._toolboxes: dict[bool, Toolbox] = {}
        self._cached_graph: tuple[tuple[WindowSpec, bool], Graph] | None = None
        self._cached_view: ThreadView | None = None
        self._prefill_job: Job[None] | None = None

    def get_graph(self, settings: Settings) -> Graph:
        """Return the compiled graph, recompiling it if the window or the `summary` setting has changed.

        Those determine the window's reducer and the summary node. Other settings are passed as context.
        """
        context = self.build_context(settings)  # raises for an invalid model before anything is saved
        cache_key = settings.window_spec, settings.summary
        if self._cached_graph is None or self._cached_graph[0] != cache_key:
            self._cached_graph = (
                cache_key,
                create_graph_builder(context, self._retrieval_sources).compile(name="chatagent"),
            )
        return self._cached_graph[1]

    def build_context(
        self, settings: Settings, pending_calls: Sequence[ToolCall] = (), is_rerun: bool = False
    ) -> AgentContext:
        model = self._get_model(settings.model)
        pending_call_ids = {call.id for call in pending_calls}
        providers = None if model is self._injected_model else self._config.providers
        return AgentContext(
            settings,
            model,
            self._get_toolbox(model),
            pending_call_ids,
            is_rerun,
            len(self._retrieval_sources),
            self._recall_messages,
            emits_token_events=True,
            allows_thread=RecallScope(self._store.recall_store, model.spec, providers).allows_thread,
        )

    def build_turn_update(self, cursor: RunCursor, messages: Sequence[Any]) -> StateUpdate:
        # Unlike graph input, an update as START puts the prompt in `messages` in the turn's first checkpoint,
        # and needs one checkpoint fewer.
        return StateUpdate(
            {"messages": list(messages), **self._build_mark_and_tag_writes(cursor, messages)}, START
        )

    def build_in_place_update(self, cursor: RunCursor, messages: Sequence[Any]) -> StateUpdate:
        """Return an update of `messages` and of the channels derived from it, such as `window`."""
        values = cursor.get_values()
        mark_and_tag_writes = self._build_mark_and_tag_writes(cursor, messages)
        next_nodes = cursor.get_snapshot().next
        channel = MessagesChannel(list, add_messages).from_checkpoint(values["messages"])
        channel.update([list(messages)])
        new_transcript = channel.get()
        settings = deep_merge(values["settings"], mark_and_tag_writes.get("settings", {}))
        derived_writes = compute_derived_writes(
            {**values, "messages": new_transcript, "settings": settings}, self.build_context(cursor.settings)
        )
        # An update as "model" leaves no node pending, unless a tool call has no result.
        awaits_reply = (
            next_nodes and "tools" not in next_nodes and new_transcript and new_transcript[-1].type != "ai"
        )
        as_node = INPUT if awaits_reply or list_unanswered_call_ids(new_transcript) else "model"
        return StateUpdate(
            {"messages": list(messages), **deep_merge(mark_and_tag_writes, derived_writes)}, as_node
        )

    def list_foreign_channels(self, snapshot: Snapshot) -> list[str]:
        return [] if snapshot.graph == self.identity else sorted(snapshot.state)

    def build_adoption_update(self, cursor: RunCursor) -> StateUpdate | None:
        """Return an update that resets another graph's channels whose names this graph also uses."""
        snapshot, channels = cursor.get_snapshot(), self.get_graph(cursor.settings).channels
        colliding_channels: dict[str, Any] = {
            name: channels[name] for name in self.list_foreign_channels(snapshot) if name in channels
        }
        resets = {
            name: Overwrite(channel.get()) if channel.is_available() else None
            for name, channel in colliding_channels.items()
        }
        return StateUpdate({"messages": [], **resets}, INPUT) if resets else None

    def has_outdated_state(self, cursor: RunCursor) -> bool:
        snapshot = cursor.get_snapshot()
        is_mid_turn = not self.profile.is_before_turn(snapshot.next)
        changed_settings = is_mid_turn and (
            self.build_context(cursor.settings).get_changed_settings(snapshot.recorded_settings)
        )
        return (
            bool(changed_settings)
            or "settings" in self._build_mark_and_tag_writes(cursor)
            or snapshot.graph != self.identity
        )

    def build_closing_messages(
        self, snapshot: Snapshot, partial_text: str, is_cancelled: bool
    ) -> list[AnyMessage]:
        """Return "cancelled" results for the open tool calls, and `partial_text` as a truncated reply.

        This graph streams only its reply. After a failure with no streamed text, the result is empty.
        """
        messages = create_cancelled_results(snapshot.messages) if is_cancelled or partial_text else []
        if partial_text:
            reply_id = derive_next_reply_id(snapshot.messages)
            messages.append(AIMessage(**snapshot.build_incomplete_reply_fields(reply_id, partial_text)))
        return messages

    async def check_prompt(self, settings: Settings, prompt: Message, listener: Listener) -> None:
        await self.build_context(settings).model.validate_attachments(prompt, listener)

    async def check_tool_calls(
        self, settings: Settings, calls: Sequence[ToolCall], listener: Listener
    ) -> None:
        await self.build_context(settings).toolbox.check_tools_available(calls, listener)

    def start_prefill(self, settings: Settings, build_request: Callable[[], Request]) -> Job[None] | None:
        self.cancel_prefill()
        context = self.build_context(settings)
        if context.model.connection.is_local_server_running:
            self._prefill_job = Job(_prefill_request(context, build_request()))
        return self._prefill_job

    @contextmanager
    def reserve_models(self, settings: Sequence[Settings]) -> Iterator[None]:
        self._reserved_specs = {candidate.model or "local" for candidate in settings}
        try:
            for candidate in settings:
                self.build_context(candidate)
            yield
        finally:
            self._reserved_specs = set()

    def cancel_prefill(self) -> None:
        job, self._prefill_job = self._prefill_job, None
        if job:
            job.cancel()

    def get_model_spec(self, settings: Settings) -> str | None:
        return settings.model or (None if self._injected_model else "local")

    def get_model_to_preload(self, settings: Settings) -> ModelClient | None:
        model = self._get_model(settings.model) if settings.model else None
        return None if model is None or model.connection.needs_download else model

    def close(self) -> None:
        self.cancel_prefill()
        for model in self._models.values():
            model.connection.close()
        for toolbox in self._toolboxes.values():
            toolbox.close()

    def _recall_messages(
        self, thread_id: str, checkpoint_id: str, conditions: RequestConditions, listener: Listener
    ) -> list[RecalledSpan]:
        """Return the earlier messages to recall at `checkpoint_id`, as a request preview finds them."""
        snapshot = self._get_view(thread_id).load_stored_snapshot(checkpoint_id)
        snapshot = replace(snapshot, conditions=conditions, state={**snapshot.state, "recalled": []})
        return snapshot.find_recalled_spans(listener)

    def _record_file_write(self, file_write: FileWrite) -> None:
        """Record a tool's file write for `restore`, at the head: a tool with an effect runs only there."""
        view = self._get_view(get_config()["configurable"]["thread_id"])
        record_file_write(view, view.head or "", file_write)

    def _get_view(self, thread_id: str) -> ThreadView:
        """Return the cached view of `thread_id`, reusing its decoded messages."""
        if (view := self._cached_view) is None or view.id != thread_id:
            view = self._cached_view = ThreadView(self._store, thread_id, self._config)
        return view

    def _build_mark_and_tag_writes(self, cursor: RunCursor, messages: Sequence[Any] = ()) -> dict[str, Any]:
        """Return writes for the marks and tags that the state lacks, assuming `messages` are written."""
        snapshot, writes = cursor.get_snapshot(), dict[str, Any]()
        if marks := {
            message_id: mark
            for message_id, mark in cursor.resolve_marks(messages).items()
            if snapshot.stored_marks.get(message_id) != mark
        }:
            writes["settings"] = {"marks": marks}
        if tags := [
            tag
            for tag in cursor.tags
            if snapshot.graph != self.identity or tag not in snapshot.state.get("tags", ())
        ]:
            writes["tags"] = tags
        return writes

    def _get_model(self, spec: str | None) -> ModelClient:
        """Return the cached client for `spec`. A local model closes the other, unreserved clients."""
        if spec is None and self._injected_model:
            return self._injected_model
        spec = spec or "local"
        server = resolve_server(spec.partition(":")[0], self._config.providers)
        if spec not in self._models or self._models[spec].connection.server != server:
            self._models[spec] = ModelClient(spec, self._config.context, self._config.providers)
        if self._models[spec].connection.is_local:  # load one at a time: each uses gigabytes of memory
            for client in self._models.values():
                if client.spec != spec and client.spec not in self._reserved_specs:
                    client.connection.close()
        return self._models[spec]

    def _get_toolbox(self, model: ModelClient) -> Toolbox:
        config = self._config
        offers_tools = should_offer_tools(config, model.spec)
        if offers_tools not in self._toolboxes:
            self._toolboxes[offers_tools] = (
                create_toolbox(config, self._record_file_write) if offers_tools else Toolbox(())
            )
        return self._toolboxes[offers_tools]

    @cached_property
    def _retrieval_sources(self) -> list[RetrievalSource]:
        config, sources = self._config, list[RetrievalSource]()
        if config.docs:
            sources.append(DocumentSource(config.docs))
        if config.recall:
            sources.append(RecallSource(self._store.recall_store))
        if config.web:
            sources.append(WebSource(config.web))
        return sources


async def _prefill_request(context: AgentContext, request: Request) -> None:
    """Send `request` to the model only to fill its prompt cache, ignoring any error."""
    with suppress(Exception):  # this is only an optimization, and the turn itself reports any error
        system = [("system", request.system)] if request.system else []
        messages = convert_to_messages([*system, *(dict(message.fields) for message in request.messages)])
        tools = await context.toolbox.load_tools(ignore_event)
        await context.model.warm_prompt_cache(messages, list(tools.values()), context.settings)
