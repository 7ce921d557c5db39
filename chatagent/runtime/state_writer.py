"""A run's writes that execute no node: LangGraph's `update_state`, called through `core`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AnyMessage, RemoveMessage
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from chatagent.checkpoint import langgraph_compat
from chatagent.core import time_travel
from chatagent.debugger.graph_errors import wrap_run_error
from chatagent.errors import ChatError
from chatagent.runtime.adapters.base import GraphAdapter, StateUpdate
from chatagent.runtime.branch_cursor import BranchCursor
from chatagent.runtime.checkpoint_metadata import CheckpointExtras, CheckpointRecorder
from chatagent.runtime.pending_writes import collect_task_writes
from chatagent.runtime.subgraph_replay import SubgraphStep, fork_checkpoint
from chatagent.system.event_loop import Job


class StateWriter:
    """Writes checkpoints on top of the cursor's current one.

    `messages` are always upserts and removals. `target` is the position of the message that a write concerns.
    """

    def __init__(self, adapter: GraphAdapter, cursor: BranchCursor, recorder: CheckpointRecorder) -> None:
        self._adapter, self._cursor, self._recorder = adapter, cursor, recorder

    def prepare_state(self) -> None:
        """Make the state writable by this graph: initialize a new thread, or convert another graph's."""
        if self._cursor.saver.checkpoint_id is None:  # an empty first checkpoint, for `undo` to return to
            with self._recorder.attach_extras(CheckpointExtras({"action": "start", "action_id": "start"})):
                self._drop_pending_tasks()
            return
        adoption_update = self._adapter.build_adoption_update(self._cursor)
        if self._has_messages_without_ids():
            self._write_message_ids(adoption_update.values if adoption_update else {})
        elif adoption_update:
            self._write_update(adoption_update, CheckpointExtras())

    def open_turn(self, messages: Sequence[Any], target: int | None) -> None:
        """Write `messages` so that the graph's entry node is pending."""
        self.prepare_state()
        self._write_update(
            self._adapter.build_turn_update(self._cursor, messages), CheckpointExtras({"target": target})
        )

    def amend_messages(self, messages: Sequence[Any], target: int | None) -> None:
        """Write `messages` in place: a finished turn stays finished, and pending tasks stay pending."""
        self.prepare_state()
        update = self._adapter.build_in_place_update(self._cursor, messages)
        self._write_in_place(update, CheckpointExtras({"target": target}), messages)

    def write_channel(self, channel: str, value: Any, as_node: str | None) -> None:
        """Write `value` to `channel`. If `as_node` is None, pending tasks stay pending."""
        self.prepare_state()
        update = StateUpdate({channel: value}, as_node or langgraph_compat.INPUT)
        self._write_in_place(update, CheckpointExtras({"chat_sets": channel}), ())

    def end_turn(self, closing_messages: Sequence[AnyMessage]) -> None:
        """Write the turn's last messages, and drop all pending tasks."""
        if "messages" in self._cursor.graph.channels:
            self.amend_messages(closing_messages, None)
        while self._cursor.get_snapshot().next:
            self._drop_pending_tasks()

    def fork_into_subgraph(self, subgraph_step: SubgraphStep) -> None:
        """Fork at the root checkpoint of `subgraph_step`, and have its subgraphs start from that step."""
        saver, root = self._cursor.saver, self._cursor.load_checkpoint(subgraph_step.root_checkpoint_id)
        metadata = {"source": "fork", "step": root.metadata["step"] + 1, "parents": {}}
        with self._recorder.attach_extras(CheckpointExtras({"chat_inside": True})):
            saver.put(root.config, fork_checkpoint(root), metadata, {})
        saver.seed_subgraphs(subgraph_step.checkpoints_by_stable_namespace)

    def _drop_pending_tasks(self) -> None:
        Job(time_travel.drop_pending_tasks(self._cursor.graph, self._cursor.build_config())).result()

    def _has_messages_without_ids(self) -> bool:
        """Return whether another graph left messages to which `add_messages` would give random IDs."""
        snapshot = self._cursor.get_snapshot()
        is_own_checkpoint = snapshot.step is not None and snapshot.step.graph == self._adapter.identity
        return self._adapter.upserts_by_id and not is_own_checkpoint and "" in snapshot.messages.ids

    def _write_message_ids(self, other_writes: Mapping[str, Any]) -> None:
        """Store the IDs that the cursor derives, so that the action's own writes can refer to them."""
        writes = {
            **other_writes,
            "messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *self._cursor.get_messages()],
        }
        self._write_in_place(StateUpdate(writes, langgraph_compat.INPUT), CheckpointExtras(), ())
        self._cursor.record_id_assignment()

    def _write_in_place(self, update: StateUpdate, extras: CheckpointExtras, edits: Sequence[Any]) -> None:
        """Write `update`, and copy the pending step's writes to the new checkpoint with `edits` applied."""
        cursor = self._cursor
        if update.as_node == langgraph_compat.INPUT and cursor.get_snapshot().next:
            current = cursor.load_checkpoint(cursor.saver.checkpoint_id)
            extras = replace(
                extras, task_writes=collect_task_writes(current, edits, interrupts_only=not cursor.can_resume)
            )
            if cursor.can_resume:
                step_start = cursor.find_step_start() or current
                extras = replace(
                    extras, step_start=(step_start.checkpoint["id"], step_start.metadata["step"])
                )
        self._write_update(update, extras)

    def _write_update(self, update: StateUpdate, extras: CheckpointExtras) -> None:
        """Write `update` as a checkpoint with `extras`. Raise `GraphFailure` if the graph's code fails."""
        assert update.as_node is not None
        extras = replace(extras, metadata=extras.metadata | {"as_node": update.as_node})
        if not self._cursor.saver.is_at_tip and isinstance(update.values, dict):
            extras = replace(extras, fork_writes=update.values)
        graph = self._cursor.graph
        if update.as_node == langgraph_compat.INPUT:
            graph = langgraph_compat.copy_with_state_as_input(graph)
        with self._recorder.attach_extras(extras):
            try:
                Job(
                    time_travel.edit(graph, self._cursor.build_config(), update.values, update.as_node)
                ).result()
            except ChatError:
                raise
            except Exception as error:  # from a reducer or a router
                raise wrap_run_error(error, "Nothing was changed.") from error
