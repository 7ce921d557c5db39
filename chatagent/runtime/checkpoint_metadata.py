"""The metadata stored with each checkpoint of a run, so that readers need neither the graph nor LangGraph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from langgraph.checkpoint.base import Checkpoint

from chatagent.checkpoint import langgraph_compat
from chatagent.core.time_travel import Graph
from chatagent.history.snapshot import Snapshot
from chatagent.records import PartialReply
from chatagent.runtime.action import Action
from chatagent.runtime.pending_writes import TaskWrites
from chatagent.runtime.rebase_queue import RebaseQueue
from chatagent.runtime.run_options import RunOptions
from chatagent.storage.checkpoint_copy import build_checkpoint_config, save_fork_writes


@dataclass(frozen=True)
class CheckpointExtras:
    """Data to store with the next checkpoint that only the caller of the write knows.

    Attributes:
        metadata: Entries that add to or override the checkpoint's metadata.
        fork_writes: The writes that produce the checkpoint if it is a fork. LangGraph stores none for a fork.
        task_writes: The pending writes to copy from the step that an edit interrupts.
        step_start: The ID and the step number of the checkpoint at which the interrupted step began.
    """

    metadata: dict[str, Any] = field(default_factory=dict)
    fork_writes: dict[str, Any] = field(default_factory=dict)
    task_writes: TaskWrites = field(default_factory=dict)
    step_start: tuple[str, int] | None = None


class CheckpointRecorder:
    """The `CheckpointHooks` of one run: adds metadata to each checkpoint, and moves the head to it.

    `on_saved` is called after each commit with the checkpoint's ID and the node that wrote it.

    Attributes:
        moves_head: Whether each new checkpoint becomes the thread's head.
        running_nodes: The pending nodes, whose writes will produce the next checkpoint.
    """

    def __init__(
        self,
        action: Action,
        graph: Graph,
        queue: RebaseQueue,
        get_options: Callable[[], RunOptions],
        on_saved: Callable[[str, str], None],
    ) -> None:
        self._action, self._graph, self._on_saved = action, graph, on_saved
        self._queue, self._get_options = queue, get_options
        self.moves_head = not get_options().is_concurrent
        self.running_nodes: tuple[str, ...] = ()
        self._partial_checkpoint_id: str | None = None  # the checkpoint that has stored partial replies
        self._extras = CheckpointExtras()
        self._next_tasks: list[langgraph_compat.ScheduledTask] = []
        self._writer_node = ""

    @property
    def options(self) -> RunOptions:
        """The run's options, including any override in effect."""
        return self._get_options()

    def reset_to(self, snapshot: Snapshot) -> None:
        """Record the next checkpoint as a child of `snapshot`."""
        self.running_nodes = snapshot.step.next if snapshot.step else ()
        self._partial_checkpoint_id = snapshot.checkpoint if snapshot.partial_replies else None

    def attach_head(self) -> None:
        """Move the thread's head to each later checkpoint."""
        self.moves_head = True

    @contextmanager
    def attach_extras(self, extras: CheckpointExtras) -> Iterator[None]:
        """Store `extras` with the first checkpoint that is written during the `with` block."""
        self._extras = extras
        try:
            yield
        finally:
            self._extras = CheckpointExtras()

    def save_partial_replies(self, checkpoint_id: str | None, replies: list[PartialReply]) -> None:
        """Store the `replies` streamed since `checkpoint_id` in the thread's metadata, outside the state.

        An empty `replies` deletes those that were stored last.
        """
        if storage_checkpoint_id := checkpoint_id if replies else self._partial_checkpoint_id:
            self._action.view.catalog.save_partial_replies(
                self._action.view.id, storage_checkpoint_id, replies
            )
        self._partial_checkpoint_id = checkpoint_id if replies else None

    def build_metadata(self, checkpoint: Checkpoint, metadata: Any) -> dict[str, Any]:
        """Return the entries to add to LangGraph's `metadata`. docs/storage.md describes each key."""
        step_start_id, step = self._extras.step_start or (checkpoint["id"], metadata["step"])
        self._next_tasks = langgraph_compat.compute_next_tasks(
            self._graph, {**checkpoint, "id": step_start_id}, step
        )
        entries: dict[str, Any] = {
            "action": self.options.label or self._action.name,
            "action_id": self._action.id,
            "chat_graph": self._action.adapter.identity,
            "chat_reducers": self._action.reducers_key,
            "chat_next": [task.node for task in self._next_tasks],
        }
        if metadata["source"] == "loop":
            entries["as_node"] = "+".join(dict.fromkeys(self.running_nodes))
        if len(self._next_tasks) > 1:
            entries["chat_tasks"] = [task.id for task in self._next_tasks]
        if self._extras.step_start:
            entries["chat_continues"] = step_start_id
        entries |= self._queue.build_metadata()
        if trial_key := self._action.action_settings.trial_key:
            entries["chat_trial"] = trial_key
        if self.options.is_rerun:
            entries["rerun"] = True
        entries |= self._extras.metadata
        self._writer_node = entries.get("as_node", "")
        return entries

    def before_commit(self, checkpoint: Checkpoint) -> None:
        """Store the extras' writes, delete the previous step's partial replies, and move the head."""
        saver = self._action.adapter.saver
        config = build_checkpoint_config(self._action.view.id, checkpoint["id"])
        if self._extras.fork_writes:
            save_fork_writes(saver, config, self._extras.fork_writes.items())
        task_paths = {task.id: task.path for task in self._next_tasks}
        for task_id, writes in self._extras.task_writes.items():
            saver.put_writes(config, writes, task_id, task_paths.get(task_id, ""))
        self.save_partial_replies(None, [])  # the step that streamed them has ended
        if self.moves_head:
            messages = checkpoint["channel_values"].get("messages")
            self._action.move_head(checkpoint["id"], len(messages) if isinstance(messages, list) else 0)

    def after_commit(self, checkpoint: Checkpoint) -> None:
        """Update `running_nodes`, clear the extras, and report `checkpoint` to `on_saved`."""
        self.running_nodes = tuple(task.node for task in self._next_tasks)
        extras, self._extras = self._extras, CheckpointExtras()
        # Do not report a thread's empty first checkpoint, or one that holds only raw input: neither has
        # anything to display.
        if extras.metadata.get("action") != "start" and self.running_nodes != (langgraph_compat.START,):
            self._on_saved(checkpoint["id"], self._writer_node)
