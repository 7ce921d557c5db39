"""A run's position on its branch, and the state that it reads there."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AnyMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from chatagent.agent.user_messages import assign_ids
from chatagent.checkpoint import langgraph_compat
from chatagent.core.time_travel import Graph
from chatagent.history.snapshot import Snapshot
from chatagent.records import LEFT_OUT, PINNED, Message
from chatagent.runtime import schemas
from chatagent.runtime.action import Action
from chatagent.runtime.branch_saver import BranchSaver
from chatagent.runtime.change import Change
from chatagent.runtime.checkpoint_metadata import CheckpointRecorder
from chatagent.storage.checkpoint_copy import build_checkpoint_config


class BranchCursor:
    """Reads the state at a run's current checkpoint. It never asks for the thread's latest checkpoint.

    Attributes:
        graph: The run's graph, with `saver` as its checkpointer.
        saver: Holds the current checkpoint's ID, and advances it with each checkpoint written.
        start: The state before the run's changes.
    """

    def __init__(
        self, action: Action, start: Snapshot, graph: Graph, saver: BranchSaver, recorder: CheckpointRecorder
    ) -> None:
        self.graph, self.saver, self.start = graph, saver, start
        self.settings, self.tags = action.settings, action.view.tags
        self._action, self._view, self._recorder = action, action.view, recorder
        self._pinned_ids = {message_id for message_id, mark in start.stored_marks.items() if mark == PINNED}
        self._base = start  # the state that the run writes on top of: `start`, or an earlier one
        self._base_with_ids: Snapshot | None = None  # set if the run had to assign IDs to `_base`
        self._cached_values: tuple[str | None, dict[str, Any]] = None, {}
        self._cached_snapshot: Snapshot | None = None
        self._move_to(start)

    @property
    def can_resume(self) -> bool:
        """Whether the pending step can be resumed. Otherwise it can only be replayed from its start."""
        snapshot = self.get_snapshot()
        step = snapshot.step
        has_copied_interrupts = (
            snapshot.questions
            and step
            and step.node == langgraph_compat.INPUT
            and not step.continued_checkpoint_id
        )
        return self.saver.is_at_tip and not has_copied_interrupts

    def get_snapshot(self) -> Snapshot:
        """Return the stored state at the current checkpoint."""
        if self._cached_snapshot is None or self._cached_snapshot.checkpoint != self.saver.checkpoint_id:
            self._cached_snapshot = self._view.load_stored_snapshot(self.saver.checkpoint_id or "@")
        return self._cached_snapshot

    def invalidate_snapshot(self) -> None:
        """Drop the cached snapshot. Tasks add pending writes to a checkpoint without changing its ID."""
        self._cached_snapshot = None

    def get_values(self, checkpoint_id: str | None = None) -> dict[str, Any]:
        """Return the channel values as the graph's own objects, at `checkpoint_id` or the current one."""
        if (checkpoint_id := checkpoint_id or self.saver.checkpoint_id) != self._cached_values[0]:
            values = self.graph.get_state(build_checkpoint_config(self._view.id, checkpoint_id)).values
            self._cached_values = checkpoint_id, values if schemas.has_keyed_state(self.graph) else {}
        return self._cached_values[1]

    def get_messages(self, checkpoint_id: str | None = None) -> list[AnyMessage]:
        """Return the transcript as message objects with IDs, at `checkpoint_id` or the current one."""
        return assign_ids(self.get_values(checkpoint_id).get("messages") or (), self._view.id)

    def load_checkpoint(self, checkpoint_id: str | None) -> CheckpointTuple:
        """Return an existing checkpoint exactly as it is stored."""
        stored = self.saver.inner.get_tuple(build_checkpoint_config(self._view.id, checkpoint_id))
        assert stored is not None
        return stored

    def load_input(self, checkpoint_id: str) -> Any:
        """Return the graph's raw input at `checkpoint_id`, which must be the first checkpoint of a turn."""
        return self.load_checkpoint(checkpoint_id).checkpoint["channel_values"].get(langgraph_compat.START)

    def find_step_start(self) -> CheckpointTuple | None:
        """Return the checkpoint at which the pending step began, if an edit has interrupted that step."""
        step = self.get_snapshot().step
        return (
            self.load_checkpoint(step.continued_checkpoint_id)
            if step and step.continued_checkpoint_id
            else None
        )

    def build_config(self, *, force_checkpoint_id: bool = False) -> RunnableConfig:
        """Return the config for a graph call. A tip's ID is omitted, as LangGraph would replay from it."""
        checkpoint_id = self.saver.checkpoint_id if force_checkpoint_id or not self.saver.is_at_tip else None
        location = build_checkpoint_config(self._view.id, checkpoint_id)["configurable"]
        return {"configurable": {**self._action.adapter.options.configurable, **location}}

    def resolve_marks(self, writes: Sequence[AnyMessage] = ()) -> dict[str, str]:
        """Return the mark of each message ID as it will be once `writes` are applied to the transcript."""
        snapshot, left_out = self.get_snapshot(), self._action.left_out
        versions = snapshot.messages.select_by_ids(left_out.message_ids)
        for write in writes:
            if write.id == REMOVE_ALL_MESSAGES:
                versions.clear()
            elif write.id in left_out.message_ids:
                versions[str(write.id)] = Message.from_langchain(write)
        cleared = dict.fromkeys([*snapshot.stored_marks, *left_out.message_ids], "")
        marked = {message_id: LEFT_OUT for message_id, version in versions.items() if version in left_out}
        return cleared | dict.fromkeys(self._pinned_ids, PINNED) | marked

    def set_mark(self, message: Message, mark: str) -> None:
        """Set `mark` ("pinned", "left out" or "") on a message. The next checkpoint saves it."""
        self._action.left_out.set_status(message, mark == LEFT_OUT)
        self._pinned_ids = self._pinned_ids - {message.id} | ({message.id} if mark == PINNED else set())

    def rewind_to(self, checkpoint_id: str) -> None:
        """Move to the earlier checkpoint `checkpoint_id`, so that the next write forks from it."""
        self._move_to(self._view.load_stored_snapshot(checkpoint_id))

    def reset_start(self) -> None:
        """Make the current state the `start`, which excludes the writes so far from `compute_change`."""
        self.start = self.get_snapshot()
        self._move_to(self.start)

    def record_id_assignment(self) -> None:
        """Note that the last write only assigned message IDs, which `compute_change` does not report."""
        self._base_with_ids = self.get_snapshot()
        if self._base is self.start:
            self._base = self.start = self._base_with_ids

    def compute_change(self) -> Change:
        """Return the messages that were added or changed between `start` and the current checkpoint."""
        after, before = self.get_snapshot(), self.start.messages
        # After a rewind, a reply that equals the earlier one still counts as new.
        unchanged = before if self._base is self.start else before[: len(self._base.messages)]
        positions = after.messages.list_differing_positions(
            self._base_with_ids.messages if self._base_with_ids else unchanged
        )
        return Change(self.start, after, [after.messages[position] for position in positions], positions)

    def _move_to(self, snapshot: Snapshot) -> None:
        self._base = self._cached_snapshot = snapshot
        checkpoint_id = snapshot.checkpoint
        is_tip = not checkpoint_id or (self._recorder.moves_head and self._view.reader.is_tip(checkpoint_id))
        self.saver.move_to(checkpoint_id, is_tip=is_tip)
        self._recorder.reset_to(snapshot)
