"""One line of checkpoints within an action."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from chatagent.debugger.context_mask import ContextMask
from chatagent.debugger.json_conversion import to_plain_data
from chatagent.debugger.tracer import Tracer
from chatagent.events import Saved
from chatagent.history.snapshot import Snapshot
from chatagent.records import PartialReply, QueuedPrompt
from chatagent.runtime.action import Action
from chatagent.runtime.branch_cursor import BranchCursor
from chatagent.runtime.branch_saver import BranchSaver
from chatagent.runtime.checkpoint_metadata import CheckpointRecorder
from chatagent.runtime.graph_executor import GraphExecutor
from chatagent.runtime.rebase_queue import RebaseQueue
from chatagent.runtime.run_options import RunOptions
from chatagent.runtime.state_writer import StateWriter
from chatagent.runtime.stream_events import StreamRelay
from chatagent.runtime.subgraph_replay import SubgraphStep
from chatagent.system.secrets import SecretMasker


class Run:
    """Extends one branch from the checkpoint `start`, and moves the thread's head along.

    A run is made of a cursor, which reads state, a writer, which edits it, and an executor, which runs nodes.
    Its methods are the operations that need more than one of them. Concurrent runs (see `RunOptions`) may be
    used from separate Python threads.

    Attributes:
        id: The `run` of the events that it emits.
        graph: The adapter's graph, without this run's checkpointer.
        cursor: The current checkpoint and its state.
        writer: The writes that execute no node.
        queue: The prompts that a rebase has yet to replay, initially `queued_prompts`.
    """

    def __init__(
        self,
        action: Action,
        start: Snapshot,
        options: RunOptions,
        queued_prompts: Iterable[QueuedPrompt] = (),
    ) -> None:
        adapter, is_traced = action.adapter, action.adapter.profile.is_traced
        self.id, self.action, self.settings = uuid.uuid4().hex[:8], action, action.settings
        self.graph = adapter.get_graph(self.settings)
        self.queue = RebaseQueue(queued_prompts)
        self._options = options
        self._recorder = CheckpointRecorder(
            action, self.graph, self.queue, lambda: self._options, self._report_saved
        )
        self._relay = StreamRelay(
            self.id, action.listener, self._save_partial_replies, action.add_cost, is_traced
        )
        tracer = self._create_tracer() if is_traced else None
        saver = BranchSaver(adapter.saver, action.view.catalog.db.transaction, self._recorder, tracer)
        store = adapter.open_store(
            action.view.id, start.step and start.step.graph, lambda: saver.checkpoint_id
        )
        bound_graph = self.graph.copy({"checkpointer": saver, "store": store or self.graph.store})
        self.cursor = BranchCursor(action, start, bound_graph, saver, self._recorder)
        self.writer = StateWriter(adapter, self.cursor, self._recorder)
        self._executor = GraphExecutor(action, self.cursor, self.writer, self._recorder, self._relay, tracer)

    @property
    def start(self) -> Snapshot:
        """The state before this run's changes."""
        return self.cursor.start

    @contextmanager
    def override_options(self, *, label: str | None = None, is_rerun: bool | None = None) -> Iterator[None]:
        """Replace the `RunOptions` fields that are not None, for the duration of the `with` block."""
        original = self._options
        is_rerun = original.is_rerun if is_rerun is None else is_rerun
        self._options = replace(original, label=label or original.label, is_rerun=is_rerun)
        try:
            yield
        finally:
            self._options = original

    def write_prompt(self, messages: Sequence[Any], target: int | None) -> None:
        """Write `messages` as the start of a turn, and leave the turn pending for other runs to execute.

        The graph's profile must have an `entry_node`. The parameters are those of `run_turn`.
        """
        adapter = self.action.adapter
        is_written = adapter.profile.is_before_turn(self.cursor.get_snapshot().next) and not messages
        if not is_written or adapter.has_outdated_state(self.cursor):
            self.writer.open_turn(messages, target)

    def run_turn(
        self, messages: Sequence[Any], target: int | None, extra_input: Mapping[str, Any] | None = None
    ) -> None:
        """Write `messages` as the start of a turn, and execute the turn.

        Args:
            messages: Upserts and removals.
            target: The position of the message that the turn responds to.
            extra_input: Input keys besides `messages`, for a user graph.
        """
        adapter = self.action.adapter
        if adapter.profile.entry_node is None:
            # The adapter rejects a graph that has no `messages` channel, before anything is saved.
            update = adapter.build_turn_update(self.cursor, messages)
            self.run_input({**(extra_input or {}), **update.values}, target)
        else:
            self._executor.check_can_run()
            self.writer.open_turn(messages, target)
            self._executor.resume_step()

    def run_input(self, graph_input: Any, target: int | None = None) -> None:
        """Execute a turn on the graph's raw input. `target` is the position of its prompt, if it has one."""
        self._executor.check_can_run()
        self.writer.prepare_state()
        self._executor.send_input(graph_input, target)

    def resume_pending(self, answers: dict[str, Any] | None = None) -> None:
        """Finish the pending step, with `answers` by interrupt ID. If it cannot be resumed, replay it."""
        self._executor.check_can_run()
        if self.action.adapter.has_outdated_state(self.cursor):
            self.writer.amend_messages([], None)
        if not (snapshot := self.cursor.get_snapshot()).next:  # a prompt with no reply and no pending step
            self.run_turn([], snapshot.last_prompt_position)
        elif self.cursor.can_resume:
            self.take_head()  # a resumed step may pause again without writing a checkpoint
            self._executor.resume_step(answers)
        else:
            self._executor.replay_step()

    def replay_subgraph(self, subgraph_step: SubgraphStep) -> None:
        """Replay from a checkpoint inside a subgraph, on a new branch."""
        self._executor.check_can_run()
        self.writer.fork_into_subgraph(subgraph_step)
        self._executor.resume_step()

    def recover_partial_reply(self) -> None:
        """Store the text that a crash left at `start` as a truncated reply, and start after it."""
        text = "".join(reply.text for reply in self.start.partial_replies)
        if closing_messages := self.action.adapter.build_closing_messages(
            self.start, text, is_cancelled=False
        ):
            with self.override_options(label="cut short", is_rerun=True):
                self.writer.end_turn(closing_messages)
            self.cursor.reset_start()

    def take_head(self) -> None:
        """Move the thread's head to the current checkpoint, and to each later one."""
        self._recorder.attach_head()
        snapshot, view = self.cursor.get_snapshot(), self.action.view
        with view.catalog.db.transaction():
            self.action.save_settings()
            if snapshot.checkpoint and snapshot.checkpoint != view.head:
                self.action.move_head(snapshot.checkpoint, len(snapshot.messages))

    def _create_tracer(self) -> Tracer:
        options = self.action.adapter.options
        secrets = SecretMasker(to_plain_data(options.context), to_plain_data(options.configurable))
        return Tracer(self.action.id, secrets, ContextMask(options), self._relay.report_running_tasks)

    def _save_partial_replies(self, replies: list[PartialReply]) -> None:
        self._recorder.save_partial_replies(self.cursor.saver.checkpoint_id, replies)

    def _report_saved(self, checkpoint_id: str, node: str) -> None:
        self._relay.clear_chunks()
        if self._recorder.moves_head:
            self.action.update_thread_summary(self.cursor.get_snapshot(), self.start)
        self.action.listener(Saved(checkpoint_id, run=self.id, node=node))
