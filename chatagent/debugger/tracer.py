"""Tracing of a user graph's run: each task's duration and outcome, and each model call and tool call."""

import asyncio
import dataclasses
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, message_chunk_to_message
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp, GraphInterrupt

from chatagent.checkpoint import langgraph_compat, trace_channels
from chatagent.debugger.context_mask import ContextMask
from chatagent.debugger.graph_errors import format_user_traceback, get_failed_node_path
from chatagent.debugger.json_conversion import get_field_names, to_plain_data
from chatagent.errors import Cancelled, describe_exception
from chatagent.history.snapshot import Snapshot
from chatagent.system.secrets import SecretMasker

TraceRow = tuple[str, list[tuple[str, Any]]]  # a synthetic task ID, and its `(channel, value)` writes
_NAMESPACE_SEPARATOR = langgraph_compat.NAMESPACE_SEPARATOR

# A context variable is used instead of `config["callbacks"]`, which a node can replace.
_active_tracer: ContextVar[Tracer | None] = ContextVar("chatagent_tracer", default=None)
register_configure_hook(_active_tracer, inheritable=True)


@dataclasses.dataclass
class _RunningAttempt:
    """An execution of a task that has started and not yet finished.

    Attributes:
        run_id: The LangChain run ID of the task.
        parent: The enclosing attempt, for a task in a subgraph or a `@task` call.
        node_path: The names of the enclosing nodes and of this node, outermost first.
        fields: The value to store in the `ATTEMPT` channel.
        quoted_fields: The value to store in the `QUOTED_TEXT` channel: errors, arguments and interrupts.
        inputs: The task's input.
        start_time: The `time.perf_counter` value at the start.
        has_children: Whether a nested attempt has started.
        has_paused_child: Whether a nested attempt has paused.
        child_interrupt_ids: The IDs of the interrupts that nested attempts raised.
    """

    run_id: uuid.UUID
    parent: _RunningAttempt | None
    node_path: tuple[str, ...]
    fields: dict[str, Any]
    quoted_fields: dict[str, Any]
    inputs: Any
    start_time: float = dataclasses.field(default_factory=time.perf_counter)
    has_children: bool = False
    has_paused_child: bool = False
    child_interrupt_ids: set[str] = dataclasses.field(default_factory=set)


class Tracer(BaseCallbackHandler):
    """A LangChain callback handler that records a run's trace as rows of pending writes.

    Callbacks may arrive on any thread. The saver stores the rows that `drain_rows` returns, and keeps the two
    attributes up to date.

    Attributes:
        checkpoint_ids: By namespace, the ID of the checkpoint that its tasks run from.
        pending_nodes: By namespace, the nodes that are pending at that checkpoint.
    """

    run_inline = True

    def __init__(
        self,
        action_id: str,
        secret_masker: SecretMasker,
        context_mask: ContextMask,
        on_running: Callable[[tuple[tuple[str, ...], ...]], None],
    ) -> None:
        """Create a tracer for one action.

        Args:
            action_id: The ID to store in every trace event.
            secret_masker: Masks API keys and other secrets.
            context_mask: Masks the graph's `context` and `configurable` values.
            on_running: Called with the node paths of the running tasks whenever a task starts or finishes.
        """
        self._action_id, self._secret_masker, self._on_running = action_id, secret_masker, on_running
        self._context_mask = context_mask
        self.checkpoint_ids: dict[str, str] = {}
        self.pending_nodes: dict[str, tuple[str, ...]] = {}
        self._breakpoint_paths: list[list[str]] = []  # the node paths at which subgraphs have paused
        self._lock = threading.RLock()
        self._running_attempts: dict[str, _RunningAttempt] = {}  # by the task's namespace
        # Maps the ID of a task's run, and of each run nested in it, to the task's attempt.
        self._attempts_by_run_id: dict[uuid.UUID | None, _RunningAttempt] = {}
        self._running_model_calls: dict[uuid.UUID, tuple[dict[str, Any], float]] = {}
        self._send_paths: dict[str, str] = {}  # by task ID
        self._finished_rows: list[TraceRow] = []
        self._last_timestamp_ns = 0

    @contextmanager
    def trace_callbacks(self) -> Iterator[None]:
        """Receive the callbacks of every LangChain run that starts inside the block."""
        self._breakpoint_paths = []
        token = _active_tracer.set(self)
        try:
            yield
        finally:
            _active_tracer.reset(token)
            # After a cancellation, synchronous nodes may still be running on their threads.
            for attempt in reversed(list(self._running_attempts.values())):
                self._finish_attempt(attempt.run_id, asyncio.CancelledError())

    def record_event(
        self, channel: str, fields: dict[str, Any], quoted: Mapping[str, Any] | None = None
    ) -> None:
        """Queue a row that writes `fields` to the trace channel `channel`.

        `quoted` holds any errors and arguments. It is masked, and written to the `QUOTED_TEXT` channel.
        """
        with self._lock:
            self._last_timestamp_ns = max(self._last_timestamp_ns + 1, time.time_ns())
            writes = [(channel, fields | {"action": self._action_id})]
            writes += [(trace_channels.QUOTED_TEXT, self._redact_value(quoted))] if quoted else []
            self._finished_rows.append((f"{trace_channels.TRACE_PREFIX}{self._last_timestamp_ns}", writes))

    def record_stop(self, snapshot: Snapshot, error: Exception | None, is_stepping: bool) -> None:
        """Record a `STOP` event if the run was cancelled, failed, or paused at a breakpoint or after a step.

        Nothing is recorded if the run finished or only waits for interrupts, which LangGraph stores itself.

        Args:
            snapshot: The state at which the run ended.
            error: The exception that ended the run, if any.
            is_stepping: Whether the user asked to run a single step.
        """
        node_paths, quoted = self._breakpoint_paths or [[node] for node in dict.fromkeys(snapshot.next)], {}
        if isinstance(error, Cancelled):
            reason = "cancelled"
        elif error:
            reason, node_paths = (
                "failed",
                [failed_path] if (failed_path := get_failed_node_path(error)) else node_paths,
            )
            quoted = {"error": describe_exception(error), "traceback": format_user_traceback(error)}
        elif snapshot.next and (snapshot.unfinished or self._breakpoint_paths):
            reason = "step" if is_stepping and not self._breakpoint_paths else "breakpoint"
        else:
            return
        self.record_event(
            trace_channels.STOP,
            {"why": reason, "where": [" > ".join(node_path) for node_path in node_paths]},
            quoted,
        )

    def drain_rows(self) -> list[TraceRow]:
        """Return the queued rows, and clear the queue."""
        with self._lock:
            rows, self._finished_rows = self._finished_rows, []
        return rows

    def get_stable_namespace(self, namespace: str) -> str:
        """Return a subgraph's `namespace` in a form that is the same on every branch.

        Task IDs differ between branches, so each is removed or, for a `Send` task, replaced by the task's
        path.
        """
        parts = (part.partition(":") for part in namespace.split(_NAMESPACE_SEPARATOR))
        return _NAMESPACE_SEPARATOR.join(
            node + self._send_paths.get(task_id, "") for node, _, task_id in parts
        )

    def on_chain_start(
        self,
        serialized: Any,
        inputs: Any,
        *,
        run_id: uuid.UUID,
        parent_run_id: uuid.UUID | None = None,
        metadata: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Start an attempt if the run is a graph task, or else map the run to its parent's attempt."""
        with self._lock:
            parent, run_metadata = self._attempts_by_run_id.get(parent_run_id), metadata or {}
            namespace = run_metadata.get("langgraph_checkpoint_ns")
            if (
                namespace
                and namespace not in self._running_attempts
                and kwargs.get("name") == run_metadata["langgraph_node"]
            ):
                parent = parent or self._running_attempts.get(namespace.rpartition(_NAMESPACE_SEPARATOR)[0])
                attempt = self._start_attempt(run_id, parent, run_metadata, inputs)
                self._attempts_by_run_id[run_id] = self._running_attempts[namespace] = attempt
                self._report_running_nodes()
            elif parent:
                self._attempts_by_run_id[run_id] = parent

    def on_chain_end(self, outputs: Any, *, run_id: uuid.UUID, **kwargs: Any) -> None:
        self._finish_attempt(run_id, None)

    def on_chain_error(self, error: BaseException, *, run_id: uuid.UUID, **kwargs: Any) -> None:
        self._finish_attempt(run_id, error)

    def on_tool_start(
        self,
        serialized: dict[str, Any],
        input_str: str,
        *,
        run_id: uuid.UUID,
        inputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Add the tool's name and arguments to the enclosing attempt."""
        if attempt := self._find_enclosing_attempt(kwargs):
            self._attempts_by_run_id[run_id] = attempt
            call = {
                "name": serialized.get("name"),
                "args": to_plain_data(input_str if inputs is None else inputs),
            }
            attempt.quoted_fields.setdefault("tool_calls", []).append(call)

    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: uuid.UUID, **kwargs: Any
    ) -> None:
        """Add a model call, with its masked prompt and tool schemas, to the enclosing attempt."""
        if attempt := self._find_enclosing_attempt(kwargs):
            tools = self._redact_value((kwargs.get("invocation_params") or {}).get("tools") or [])
            call = {
                "model": str(
                    (kwargs.get("metadata") or {}).get("ls_model_name") or (serialized or {}).get("name", "")
                ),
                "prompt": self._mask_prompt(messages[0], attempt),
                # As one long string, the schemas are stored once and shared between calls.
                "tools": json.dumps(tools, ensure_ascii=False),
                "reply": None,
                "seconds": None,
            }
            attempt.fields["calls"].append(call)
            self._running_model_calls[run_id] = call, time.perf_counter()

    def on_llm_start(self, serialized: Any, prompts: list[str], *, run_id: uuid.UUID, **kwargs: Any) -> None:
        """Record a text model's call as a chat model call with one user message."""
        self.on_chat_model_start(serialized, [[HumanMessage(prompts[0])]], run_id=run_id, **kwargs)

    def on_llm_end(self, response: LLMResult, *, run_id: uuid.UUID, **kwargs: Any) -> None:
        """Add the reply and the duration to the model call `run_id`."""
        if run_id in self._running_model_calls:
            (call, start_time), generation = self._running_model_calls.pop(run_id), response.generations[0][0]
            reply = message_chunk_to_message(
                getattr(generation, "message", None) or AIMessage(generation.text)
            )
            call["seconds"] = round(time.perf_counter() - start_time, 4)
            call["reply"] = reply.model_copy(deep=True)  # the node may mutate the original

    def _redact_value(self, value: Any) -> Any:
        """Return `value` as plain data, with secrets and context values masked."""
        return self._context_mask.mask_value(self._secret_masker.mask_secrets(to_plain_data(value)))

    def _mask_prompt(self, prompt: list[BaseMessage], attempt: _RunningAttempt) -> list[BaseMessage]:
        """Mask context values in the messages that the node built. State messages are stored in any case."""
        if not self._context_mask:
            return list(prompt)
        inputs = attempt.inputs
        state_messages = (
            inputs.get("messages") if isinstance(inputs, Mapping) else getattr(inputs, "messages", None)
        )
        state_object_ids = set(map(id, state_messages)) if isinstance(state_messages, list) else set()
        return [
            message if id(message) in state_object_ids else self._context_mask.mask_message(message)
            for message in prompt
        ]

    def _find_enclosing_attempt(self, callback_kwargs: Mapping[str, Any]) -> _RunningAttempt | None:
        """Return the attempt that a callback belongs to, by its parent run ID or else by its namespace."""
        namespace = (callback_kwargs.get("metadata") or {}).get("langgraph_checkpoint_ns", "")
        parent_run_id = callback_kwargs.get("parent_run_id")
        return self._attempts_by_run_id.get(parent_run_id) or self._running_attempts.get(namespace)

    def _start_attempt(
        self, run_id: uuid.UUID, parent: _RunningAttempt | None, metadata: Mapping[str, Any], inputs: Any
    ) -> _RunningAttempt:
        """Return a new attempt for the task that LangGraph's run `metadata` describes."""
        namespace, _, task_part = metadata["langgraph_checkpoint_ns"].rpartition(_NAMESPACE_SEPARATOR)
        task_id, task_path = task_part.rpartition(":")[2], to_plain_data(metadata["langgraph_path"])
        is_push_task = task_path[0] == langgraph_compat.SEND_PATH_PREFIX
        is_task_call = is_push_task and task_path[-1] is True  # A `@task` call runs in its caller's graph.
        self._send_paths[task_id] = str(task_path) if is_push_task else ""
        fields = {
            "id": run_id.hex[-12:],
            "parent": parent.fields["id"] if parent else "",
            "task": task_id,
            "node": metadata["langgraph_node"],
            "namespace": parent.fields["namespace"] if is_task_call and parent else namespace,
            "scope": metadata["langgraph_checkpoint_ns"],
            "step": metadata["langgraph_step"],
            "send": task_path[1] if is_push_task and not is_task_call else None,
            "call": task_path[2] if is_task_call else None,
            "reads": None if is_push_task else get_field_names(inputs),
            "calls": [],
        }
        if parent:
            parent.has_children = True
        node_path = (*(parent.node_path if parent else ()), fields["node"])
        # Only a `@task` call's input is recorded. LangGraph stores the input of any other task itself,
        # without the values that must not be stored.
        return _RunningAttempt(
            run_id,
            parent,
            node_path,
            fields,
            {"input": to_plain_data(inputs)} if is_task_call else {},
            inputs,
        )

    def _finish_attempt(self, run_id: uuid.UUID, error: BaseException | None) -> None:
        """End the run `run_id`. If it is a task's own run, queue that task's `ATTEMPT` event."""
        with self._lock:
            attempt = self._attempts_by_run_id.pop(run_id, None)
            if attempt is None or attempt.run_id != run_id:
                return
            fields, quoted = attempt.fields, attempt.quoted_fields
            del self._running_attempts[task_namespace := fields.pop("scope")]
            fields["outcome"] = _classify_outcome(error)
            fields["seconds"] = round(time.perf_counter() - attempt.start_time, 4)
            fields["checkpoint"] = (
                self.checkpoint_ids.get(fields["namespace"], "") if fields["namespace"] else ""
            )
            if error and fields["outcome"] == "failed":
                quoted |= {"error": describe_exception(error), "traceback": format_user_traceback(error)}
            elif isinstance(error, GraphInterrupt):
                self._record_pause(attempt, task_namespace, error)
            # Record the START task only if its router did something: a call, a nested task or an error.
            if fields["node"] != langgraph_compat.START or quoted or fields["calls"] or attempt.has_children:
                self.record_event(trace_channels.ATTEMPT, fields, quoted)
            self._report_running_nodes()

    def _record_pause(self, attempt: _RunningAttempt, task_namespace: str, pause: GraphInterrupt) -> None:
        """Record the interrupts or the breakpoint at which `attempt` paused.

        An interrupt propagates through every enclosing task, and is attributed only to the innermost. A
        `pause` without interrupts is a breakpoint in a subgraph.
        """
        interrupts = {interrupt.id: interrupt.value for interrupt in (pause.args[0] if pause.args else ())}
        if own_interrupts := {
            interrupt_id: to_plain_data(value)
            for interrupt_id, value in interrupts.items()
            if interrupt_id not in attempt.child_interrupt_ids
        }:
            attempt.quoted_fields["asks"] = own_interrupts
        attempt.fields["at_breakpoint"] = not interrupts
        if not (interrupts or attempt.has_paused_child):
            # The subgraph's namespace is the task's or, with `checkpointer=True`, has no task IDs.
            subgraph_namespaces = (
                namespace
                for namespace in reversed(self.pending_nodes)
                if namespace.startswith(task_namespace)
                or namespace == _NAMESPACE_SEPARATOR.join(attempt.node_path)
            )
            self._breakpoint_paths += [
                [*attempt.node_path, node]
                for node in dict.fromkeys(self.pending_nodes.get(next(subgraph_namespaces, ""), ()))
            ]
        if attempt.parent:
            attempt.parent.child_interrupt_ids |= interrupts.keys()
            attempt.parent.has_paused_child = True

    def _report_running_nodes(self) -> None:
        self._on_running(
            tuple(
                attempt.node_path
                for attempt in self._running_attempts.values()
                if attempt.node_path != (langgraph_compat.START,)
            )
        )


def _classify_outcome(error: BaseException | None) -> str:
    if isinstance(error, GraphInterrupt):
        return "paused"
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    # A handoff to the parent graph exits its task by raising `GraphBubbleUp`, which is not a failure.
    return "done" if error is None or isinstance(error, GraphBubbleUp) else "failed"
