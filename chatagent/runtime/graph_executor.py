"""A run's calls that execute nodes: sending input, resuming and replaying, all through `core`."""

from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from chatagent.agent.user_messages import compute_message_writes
from chatagent.checkpoint import trace_channels
from chatagent.core import time_travel
from chatagent.debugger.breakpoints import apply_breakpoints, resolve_breakpoints
from chatagent.debugger.graph_errors import wrap_run_error
from chatagent.debugger.json_conversion import to_plain_data
from chatagent.debugger.tracer import Tracer
from chatagent.errors import Cancelled, ChatError, StorageError
from chatagent.history.interrupts import get_interrupt_indexes
from chatagent.runtime.action import Action
from chatagent.runtime.branch_cursor import BranchCursor
from chatagent.runtime.branch_saver import StepContinuation
from chatagent.runtime.checkpoint_metadata import CheckpointExtras, CheckpointRecorder
from chatagent.runtime.pending_writes import create_edit_applier
from chatagent.runtime.state_writer import StateWriter
from chatagent.runtime.stream_events import StreamRelay
from chatagent.storage.checkpoint_copy import build_checkpoint_config


class GraphExecutor:
    """Streams the graph from the cursor's checkpoint until it finishes, pauses, fails or is cancelled.

    A failure is raised as a `ChatError`, after the partial reply and the trace are stored.
    """

    def __init__(
        self,
        action: Action,
        cursor: BranchCursor,
        writer: StateWriter,
        recorder: CheckpointRecorder,
        relay: StreamRelay,
        tracer: Tracer | None,
    ) -> None:
        self._action, self._cursor, self._writer = action, cursor, writer
        self._recorder, self._relay, self._tracer = recorder, relay, tracer
        self._breakpoints = resolve_breakpoints(cursor.graph, action.adapter.options.breakpoints)

    def check_can_run(self) -> None:
        """Raise `ChatError` if the server or the context is invalid. Call it before writing a prompt."""
        self._action.check_server()
        self._action.adapter.build_context(self._cursor.settings, (), False)

    def send_input(self, graph_input: Any, target: int | None) -> None:
        """Run a turn on `graph_input`. `target` is the position of its prompt, if it has one."""
        cursor = self._cursor
        with self._recorder.attach_extras(CheckpointExtras({"target": target})):
            self._stream_graph(partial(time_travel.send, cursor.graph, cursor.build_config(), graph_input))

    def resume_step(self, answers: dict[str, Any] | None = None) -> None:
        """Finish the pending tasks at a tip. `answers` maps interrupt IDs to their resume values."""
        cursor = self._cursor
        if answers and self._tracer:
            indexes = get_interrupt_indexes(cursor.get_snapshot().questions)
            by_index = {
                str(index): to_plain_data(answers[interrupt_id])
                for interrupt_id, index in indexes.items()
                if interrupt_id in answers
            }
            self._tracer.record_event(trace_channels.ANSWERS, {"answers": by_index, "asked": len(indexes)})
        with cursor.saver.continue_step(self._build_continuation()):
            self._stream_graph(partial(time_travel.resume, cursor.graph, cursor.build_config(), answers))

    def replay_step(self) -> None:
        """Run the pending step from its start, on a new branch."""
        config = self._cursor.build_config(force_checkpoint_id=True)
        self._stream_graph(partial(time_travel.replay, self._cursor.graph, config))

    def _build_continuation(self) -> StepContinuation | None:
        """Return the edits made since the pending step began, or None if no edit interrupted it."""
        cursor = self._cursor
        if (step_start := cursor.find_step_start()) is None:
            return None
        start_id = step_start.checkpoint["id"]
        edits = compute_message_writes(cursor.get_messages(start_id), cursor.get_messages())
        overwritten: dict[str, tuple[str, Any]] = {}
        for step in self._action.view.iter_ancestry(cursor.saver.checkpoint_id):
            if not step.continued_checkpoint_id:
                break
            if step.replaced_channel and step.replaced_channel not in overwritten:
                overwritten[step.replaced_channel] = step.id, cursor.get_values().get(step.replaced_channel)
        return StepContinuation(
            start_id, step_start.metadata["step"], create_edit_applier(edits), overwritten
        )

    def _stream_graph(self, open_stream: Callable[..., AsyncIterator[Any]]) -> None:
        """Call `open_stream` with the stream options, and relay its events until the graph stops."""
        adapter, cursor, options = self._action.adapter, self._cursor, self._recorder.options
        stream_options = {
            "stream_mode": list(adapter.stream_modes),
            "subgraphs": True,
            "context": adapter.build_context(
                cursor.settings, cursor.get_snapshot().pending, options.is_rerun
            ),
            "interrupt_after": "*" if options.is_stepping else None,
        }
        try:
            with (
                apply_breakpoints(self._breakpoints),
                self._tracer.trace_callbacks() if self._tracer else nullcontext(),
            ):
                consume_stream = self._relay.consume_stream(open_stream(**stream_options))
                self._action.controller.run_coroutine(consume_stream, self._relay.run_id)
        except StorageError:
            raise
        except Exception as error:
            cursor.invalidate_snapshot()
            self._save_partial_output(is_cancelled=isinstance(error, Cancelled))
            self._finish_trace(error)
            if isinstance(error, ChatError):
                raise
            raise wrap_run_error(error, adapter.get_failure_hint()) from error
        else:
            self._finish_trace(None)
        finally:
            cursor.invalidate_snapshot()

    def _save_partial_output(self, *, is_cancelled: bool) -> None:
        """Store the text that streamed before a failure or a cancellation, as the adapter directs."""
        partial_replies = self._relay.partial_replies
        text = "".join(reply.text for reply in partial_replies)
        if closing_messages := self._action.adapter.build_closing_messages(
            self._cursor.get_snapshot(), text, is_cancelled
        ):
            self._writer.end_turn(closing_messages)
        elif partial_replies:  # the intermediate output of a failed node is not a reply
            self._recorder.save_partial_replies(
                self._cursor.saver.checkpoint_id, partial_replies if is_cancelled else []
            )

    def _finish_trace(self, error: Exception | None) -> None:
        """Record why the graph stopped, unless it finished."""
        if self._tracer and (error or self._recorder.running_nodes):
            view, saver = self._action.view, self._cursor.saver
            config = build_checkpoint_config(view.id, saver.checkpoint_id)
            with view.catalog.db.transaction():
                saver.flush_trace(config)  # first, because it determines which interrupts are still pending
                snapshot = view.load_stored_snapshot(saver.checkpoint_id or "@")
                self._tracer.record_stop(snapshot, error, self._recorder.options.is_stepping)
                saver.flush_trace(config)
