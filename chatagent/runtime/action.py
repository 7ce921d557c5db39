"""An action: one user operation on a thread, which holds the thread's lock and is one step for `undo`."""

import copy
import uuid
import zlib

from chatagent.errors import ChatError
from chatagent.events import Listener
from chatagent.graph_profile import BUILT_IN_IDENTITY
from chatagent.history.snapshot import Snapshot
from chatagent.history.summaries import derive_title, summarize_state
from chatagent.history.thread_settings import ActionSettings
from chatagent.history.view import ThreadView
from chatagent.runtime.adapters.base import GraphAdapter, get_reducer_names
from chatagent.runtime.cancellation import ActionController
from chatagent.storage.catalog import HeadMove


class Action:
    """The state that an action's runs share. Create it while holding the thread's lock.

    `start` is the snapshot at which the action begins.

    Attributes:
        name: The label that is stored with its checkpoints and that `undo` returns, such as "send".
        id: The `action_id` that is stored with its checkpoints.
        action_settings: The caller's overrides, and the thread's settings to which they apply.
        settings: The effective settings.
        reducers_key: A hash of the graph's reducer names, under which the thread's metadata stores them.
        left_out: The message versions that are marked "left out". They are saved when the head moves.
    """

    def __init__(
        self,
        name: str,
        view: ThreadView,
        adapter: GraphAdapter,
        controller: ActionController,
        listener: Listener,
        action_settings: ActionSettings,
        start: Snapshot,
    ) -> None:
        self.name, self.id = name, uuid.uuid4().hex[:8]
        self.view, self.adapter, self.controller, self.listener = view, adapter, controller, listener
        self._apply_settings(action_settings)
        self._undo_checkpoint_id = view.head
        self._has_moved_head = False
        self.left_out = view.load_left_out_versions(
            include_head_marks=start.checkpoint != self._undo_checkpoint_id
        )
        self.left_out.include_checkpoint_marks(start.stored_marks, start.messages.select_by_ids)

    def derive_trial(self, action_settings: ActionSettings) -> Action:
        """Return a copy of this action that runs under the trial settings `action_settings`.

        From then on, only one of the action and its copies may move the head.
        """
        (trial_action := copy.copy(self))._apply_settings(action_settings)
        trial_action._save_trial()
        return trial_action

    def check_graph_compatibility(self, start: Snapshot) -> None:
        """Raise `ChatError` if another graph wrote the thread, or the state `start` suggests that one did.

        This graph would drop the channels that it does not declare, and misread the others.
        """
        thread_graph = self.view.metadata.graph_identity
        if thread_graph is None:
            foreign_channels = self.adapter.list_foreign_channels(start)
            other_graph = foreign_channels and f"a graph with other channels ({', '.join(foreign_channels)})"
        else:
            description = (
                "the built-in graph" if thread_graph == BUILT_IN_IDENTITY else f"the graph {thread_graph}"
            )
            other_graph = description if thread_graph != self.adapter.identity else ""
        if other_graph:
            hint = "Omit `graph=`" if thread_graph == BUILT_IN_IDENTITY else "Name it with `graph=`"
            raise ChatError(
                f"This thread was written by {other_graph}.",
                f"{hint}, or pass `adopt=True` to continue with the current graph.",
            )

    def check_server(self) -> None:
        """Raise `ServerChanged` if the model now resolves to a server that the user has not chosen.

        Call it before any write that leads to a model call. A `model` override counts as choosing the server.
        """
        if "model" not in self.action_settings.overrides and (
            spec := self.adapter.get_model_spec(self.settings)
        ):
            self.action_settings.thread_settings.check_server(spec)

    def add_cost(self, cost: float) -> None:
        """Add `cost`, in US dollars, to the thread's total."""
        with self.view.catalog.edit_metadata(self.view.id) as metadata:
            metadata.cost = (metadata.cost or 0) + cost

    def move_head(self, checkpoint_id: str, message_count: int) -> None:
        """Move the thread's head to `checkpoint_id`. The first move saves settings and an undo entry.

        Call it in the transaction that stores the checkpoint, so that a crash cannot leave the two
        inconsistent.
        """
        catalog, thread_id = self.view.catalog, self.view.id
        undo = None
        if self._undo_checkpoint_id is None:  # this is a new thread's empty first checkpoint
            self._undo_checkpoint_id = checkpoint_id
        elif not self._has_moved_head and checkpoint_id != self._undo_checkpoint_id:
            undo, self._has_moved_head = HeadMove(self.name, self._undo_checkpoint_id), True
            self.save_settings()
        catalog.save_left_out(thread_id, self.left_out)
        catalog.move_head(thread_id, checkpoint_id, message_count, undo)

    def update_thread_summary(self, head: Snapshot, start: Snapshot) -> None:
        """Update the message count and the title in the thread list, after a run from `start` to `head`."""
        catalog, thread_id = self.view.catalog, self.view.id
        if head.step and head.step.message_count is None:  # a DeltaChannel's length is not stored
            catalog.set_columns(thread_id, message_count=len(head.messages))
        # The title is derived from the first message, unless it has another source, such as an import.
        if head.profile.has_user_state and head.state and not (head.messages or start.values):
            catalog.set_columns(thread_id, title=summarize_state(head.state))
        if head.messages and (not start.messages or head.messages.get_key(0) != start.messages.get_key(0)):
            old_title, new_title = derive_title(start.messages), derive_title(head.messages)
            if old_title is None or catalog.get_column(thread_id, "title") in ("", old_title):
                catalog.set_columns(thread_id, title=new_title)

    def save_settings(self) -> None:
        """Save the action's settings, and the graph's identity, reducers and topology, with the thread.

        Call it when the head moves to a checkpoint that this action wrote.
        """
        catalog, action_settings, outline = self.view.catalog, self.action_settings, self.adapter.outline
        if action_settings.trial_key:
            self._save_trial()
        elif action_settings.overrides or action_settings.thread_settings.trial_settings:
            action_settings.thread_settings.save_overrides(action_settings.overrides)
        with catalog.edit_metadata(self.view.id) as metadata:
            metadata.graph_identity = self.adapter.identity
            metadata.reducers = metadata.reducer_sets[self.reducers_key] = self._reducer_names
            metadata.topology = outline.topology if outline else None
            metadata.head_trial_key = action_settings.trial_key or None

    def _apply_settings(self, action_settings: ActionSettings) -> None:
        self.action_settings, self.settings = action_settings, action_settings.settings
        self._reducer_names = get_reducer_names(self.adapter.get_graph(self.settings))
        self.reducers_key = f"{zlib.crc32(repr(self._reducer_names).encode()):08x}"

    def _save_trial(self) -> None:
        """Store the trial settings and the reducer names, to which the action's checkpoints refer by key."""
        with self.view.catalog.edit_metadata(self.view.id) as metadata:
            if self.action_settings.trial_settings:
                metadata.trials[self.action_settings.trial_key] = self.action_settings.trial_settings
            metadata.reducer_sets[self.reducers_key] = self._reducer_names
