"""`ThreadView`: the queries on one thread, which do not need LangGraph."""

import re
from bisect import bisect_left
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from chatagent.config.settings import Config, Settings, WindowSpec
from chatagent.errors import ChatError
from chatagent.graph_profile import BUILT_IN_IDENTITY, GraphProfile, get_graph_profile
from chatagent.history.checkpoint_history import CheckpointHistory
from chatagent.history.diff import Diff
from chatagent.history.graph_detection import describe_built_in_reducers, detect_graph_identity
from chatagent.history.pending_tasks import load_pending_tasks, load_pending_trace_events
from chatagent.history.references import find_checkpoint, find_checkpoint_actions_ago, find_message
from chatagent.history.snapshot import Snapshot
from chatagent.history.snapshot_conditions import resolve_conditions
from chatagent.history.stale_replies import StaleReplyDetector
from chatagent.history.thread_settings import ThreadSettings
from chatagent.records import SHORT_CHECKPOINT_ID_LENGTH, Message, PartialReply, QueuedPrompt, Step
from chatagent.storage.left_out_versions import LeftOutVersions
from chatagent.storage.message_list import MessageList
from chatagent.storage.metadata import ThreadMetadata
from chatagent.storage.protocols import WritableStore
from chatagent.text import replace_surrogates
lazy from chatagent.history.inspector import Inspection, inspect_step
lazy from chatagent.history.user_input import list_user_inputs


class Branch(NamedTuple):
    """A branch of a thread, identified by its tip.

    Attributes:
        checkpoint: The ID of the tip.
        current: Whether the head is on this branch.
        message_count: The number of messages at the tip.
        name: The branch's name, or None if it is unnamed.
    """

    checkpoint: str
    current: bool
    message_count: int
    name: str | None


class MessageVersion(NamedTuple):
    """One version of a message.

    Attributes:
        message: The message, as it is in this version.
        checkpoint: The ID of the head if it has this version, or else of the newest checkpoint that does.
    """

    message: Message
    checkpoint: str


class ThreadView(CheckpointHistory):
    """A thread's checkpoints together with its metadata and settings, from which snapshots are built.

    `graph_identity` identifies the graph that would run the thread's next action. A parameter named `at` or
    `reference` takes a checkpoint reference: see `resolve_reference`.
    """

    def __init__(
        self, store: WritableStore, thread_id: str, config: Config, graph_identity: str = BUILT_IN_IDENTITY
    ) -> None:
        super().__init__(store, thread_id)
        self.graph_identity, self.config = graph_identity, config
        self.thread_settings = ThreadSettings(self.catalog, thread_id, config)
        self._head_marks_cache: tuple[object, Any] = None, None  # a cache key, and the result of `read_marks`

    @property
    def name(self) -> str:
        """The thread's display name, or its ID if the catalog has no entry for it."""
        thread_info = self.catalog.get_thread_info(self.id)
        return thread_info.name if thread_info else self.id

    @property
    def exists(self) -> bool:
        """Whether the catalog has an entry for the thread."""
        return self.catalog.get_column(self.id, "id") is not None

    @property
    def metadata(self) -> ThreadMetadata:
        """The thread's metadata, which all its branches share."""
        return self.catalog.get_metadata(self.id)

    @property
    def tags(self) -> list[str]:
        """The thread's tags."""
        return self.metadata.tags

    @property
    def settings(self) -> Settings:
        """The settings in effect at the head."""
        return self.thread_settings.load_current()

    def get_thread_settings_at(self, step: Step | None) -> ThreadSettings:
        """Return the settings for a run from `step`, including the trial that `step` belongs to, if any."""
        return (
            self.thread_settings
            if step is None or step.id == self.head
            else self.thread_settings.with_trial(step.trial_key)
        )

    @property
    def cost(self) -> float | None:
        """The total cost in US dollars of the model calls with a known price, on all branches."""
        return self.metadata.cost

    def load_left_out_versions(
        self, metadata: ThreadMetadata | None = None, *, include_head_marks: bool = True
    ) -> LeftOutVersions:
        """Return the message versions that the user has marked "left out", which are never sent to a model.

        Args:
            metadata: The thread's metadata, if the caller has already loaded it.
            include_head_marks: Whether to include the versions that only the head's state marks as left out.
        """
        left_out = LeftOutVersions((metadata or self.metadata).left_out)
        if include_head_marks:
            if (cache_key := (self.head, self.reader)) != self._head_marks_cache[0]:
                self._head_marks_cache = cache_key, self.reader.read_marks(cache_key[0])
            marks, messages = self._head_marks_cache[1]
            left_out.include_checkpoint_marks(marks, messages.select_by_ids)
        return left_out

    def resolve_reference(self, reference: str) -> str | None:
        """Return the full checkpoint ID for `reference`, or None for "@" in a thread without checkpoints.

        Args:
            reference: "@" for the head, "@-N" for N actions before the head, a branch name, or a full or
                short checkpoint ID.

        Raises:
            ChatError: `reference` matches no checkpoint, or more than one.
        """
        head, reference = self.head, replace_surrogates(reference)
        if reference == "@":
            return head
        if reference == head or self.reader.load_checkpoint(reference):
            return reference
        if match := re.fullmatch(r"@-([0-9]{1,9})", reference):
            return find_checkpoint_actions_ago(self.iter_ancestry(head), int(match[1]))
        return find_checkpoint(self.load_tree(), self.metadata.branch_names, reference)

    def resolve_subgraph_reference(self, reference: str) -> tuple[str, str] | None:
        """Return the namespace and full ID of the subgraph checkpoint that `reference` matches.

        Returns None if `reference` matches a checkpoint of the root graph, or no checkpoint.
        """
        with suppress(ChatError):
            self.resolve_reference(reference)
            return None
        matches = (
            self.reader.find_subgraph_checkpoints(replace_surrogates(reference))
            if len(reference) >= SHORT_CHECKPOINT_ID_LENGTH
            else []
        )
        return matches[0] if matches else None

    def load_snapshot(self, at: str = "@", **settings: Any) -> Snapshot:
        """Return the snapshot at the reference `at`, including any partially streamed reply.

        `settings` override the settings that the snapshot's window is computed with, and are not saved.
        """
        return self.load_stored_snapshot(at, **settings).with_partial_reply()

    def load_stored_snapshot(self, at: str = "@", **settings: Any) -> Snapshot:
        """Return the snapshot at `at` as the graph stored it: `load_snapshot` without a partial reply."""
        checkpoint_id, reader, metadata = self.resolve_reference(at), self.reader, self.metadata
        is_head = at == "@" or checkpoint_id == self.head
        step, values = reader.load_checkpoint(checkpoint_id or "") or (None, {})
        state = reader.load_state(step, values)
        messages = state.pop("messages", MessageList(reader))
        graph_identity = detect_graph_identity(step, state, metadata.graph_identity)
        # If the writer is unknown, no channel has a known meaning.
        writer_profile = GraphProfile() if graph_identity is None else get_graph_profile(graph_identity)
        stored_window = state.pop("window", None) if writer_profile.has_window else None
        recorded_settings = (state.get("settings") or {}) if writer_profile.uses_thread_settings else {}
        # A turn that has not started will run with the current settings.
        uses_recorded_settings = (
            not is_head and step is not None and not writer_profile.is_before_turn(step.next)
        )
        thread_settings = self.thread_settings if at == "@" else self.get_thread_settings_at(step)
        conditions, next_conditions = resolve_conditions(
            thread_settings, recorded_settings, settings, self.config.context, is_past=uses_recorded_settings
        )
        reader.reserve_cache(min(len(messages), conditions.settings.window_spec.n))
        pending_nodes, interrupts = load_pending_tasks(reader, step) if step and step.next else ((), [])
        # Skip edit detection for another program's checkpoints: they have no chatagent edits, and are slow to
        # read.
        is_external = self.store.is_read_only and step is not None and step.graph is None
        window_size = WindowSpec.from_settings(recorded_settings).n if "window" in recorded_settings else None
        return Snapshot(
            thread=self.id,
            step=step,
            graph=self.graph_identity if graph_identity is None else graph_identity,
            messages=messages,
            stored_window=stored_window if isinstance(stored_window, MessageList) else MessageList(reader),
            state=state,
            conditions=conditions,
            next_conditions=next_conditions,
            next=pending_nodes,
            questions=interrupts,
            partial_replies=[
                PartialReply(*reply_fields)
                for reply_fields in metadata.partial_replies.get(checkpoint_id or "", ())
                if checkpoint_id
            ],
            load_is_tip=lambda: step is None or reader.is_tip(step.id),
            left_out_versions=self.load_left_out_versions(
                metadata,
                include_head_marks=not is_head
                and (graph_identity is None or writer_profile.has_window)
                and not is_external,
            ),
            load_queued_prompts=partial(self.list_queued_prompts, step),
            load_trace_events=partial(load_pending_trace_events, reader, step),
            stale_reply_detector=StaleReplyDetector(
                self,
                None if is_external else checkpoint_id,
                messages,
                window_size,
                self._load_stale_reply_detector,
            ),
        )

    def list_queued_prompts(self, step: Step | None) -> list[QueuedPrompt]:
        """Return the prompts that a rebase has not yet replayed at `step`, in order.

        `step` stores a reference to the first such prompt on the old branch, from which they are read.
        If the rebase started from another stopped rebase, the remaining prompts of that rebase follow.
        """
        prompts: list[QueuedPrompt] = []
        # The checkpoint that holds the queued prompts may have been pruned.
        while step and step.queue_checkpoint_id and self.reader.load_checkpoint(step.queue_checkpoint_id):
            source_snapshot = self.load_snapshot(step.queue_checkpoint_id)
            if step.queue_parent_id:
                prompts += self.list_prompts_since(step.queue_parent_id, source_snapshot)
            elif step.queue_position is not None:
                prompts += map(
                    partial(QueuedPrompt, step.queue_checkpoint_id),
                    source_snapshot.list_prompts_from(step.queue_position),
                )
            else:
                prompts += map(
                    partial(QueuedPrompt, step.queue_checkpoint_id),
                    source_snapshot.list_prompts_after(self.load_snapshot(step.id)),
                )
            step = source_snapshot.step
        return prompts

    def list_prompts_since(
        self, checkpoint_id: str, tip: Snapshot, position: int | None = None
    ) -> list[QueuedPrompt]:
        """Return the prompts that were sent after `checkpoint_id` on the branch that ends at `tip`.

        For the built-in graph, a `position` selects the prompts at or after that position instead.
        """
        tip_id = tip.checkpoint or ""
        if tip.profile.preserves_prompts:
            positions = (
                tip.list_prompts_after(self.load_snapshot(checkpoint_id))
                if position is None
                else tip.list_prompts_from(position)
            )
            return list(map(partial(QueuedPrompt, tip_id), positions))
        previous_step = self.load_tree().steps.get(checkpoint_id)
        return [
            QueuedPrompt(tip_id, turn_input=turn_input)
            for turn_input in list_user_inputs(
                self.reader, self.list_steps_between(checkpoint_id, tip_id), previous_step
            )
        ]

    def list_steps(self, *, all: bool = False) -> list[Step]:
        """Return the steps from the root to the head or, with `all`, of every branch, oldest first."""
        tree = self.load_tree()
        return [
            self._add_message_count(step)
            for step in (tree.steps.values() if all else tree.get_path(self.head))
        ]

    def list_branches(self) -> list[Branch]:
        """Return one `Branch` for each tip, oldest first."""
        names_by_tip, current_tip_id = self.get_branch_names(), self.find_tip(self.head or "")
        tips = map(self._add_message_count, self.load_tree().list_tips())
        return [
            Branch(tip.id, tip.id == current_tip_id, tip.message_count or 0, names_by_tip.get(tip.id))
            for tip in tips
        ]

    def get_branch_names(self) -> dict[str, str]:
        """Map the ID of each named branch's tip to the branch's name."""
        tree = self.load_tree()
        return {
            tree.follow_first_children(start_id): name
            for name, start_id in self.metadata.branch_names.items()
        }

    def diff_checkpoints(self, before: str, after: str = "@") -> Diff:
        """Diff the transcripts, and a user graph's channels, at the references `before` and `after`."""
        old, new = self.load_snapshot(before), self.load_snapshot(after)
        if not (old.profile.has_user_state or new.profile.has_user_state):
            return Diff(old.messages, new.messages)
        return Diff(old.messages, new.messages, (old.state, new.state))

    def inspect_checkpoint(self, at: str = "@") -> Inspection:
        """Return each channel's writes, reducer and values for the step that produced the checkpoint `at`.

        Raises:
            ChatError: `at` is not a valid reference, or the thread has no checkpoints.
        """
        if (step := self.load_tree().steps.get(self.resolve_reference(at) or "")) is None:
            raise ChatError("This thread has no checkpoints yet.", "Send a message first.")
        before, after = self.load_channel_values(step.parent), self.load_channel_values(step.id)
        recorded_reducers = self.metadata.reducer_sets.get(step.reducers_key)
        reducers = recorded_reducers or self._infer_reducers(self.load_snapshot(step.id))
        return inspect_step(step, before, self.load_writes(step), after, reducers)

    def list_versions(self, message: str | int, at: str = "@") -> list[MessageVersion]:
        """Return every version of a message on any branch, oldest first.

        `message` is a message reference, as for `find_message`, in the transcript at `at`.
        """
        messages = self.load_snapshot(at).messages
        self.reader.load_all_versions()
        keys = self.reader.list_version_keys(messages[find_message(messages, message)].id)
        messages_by_key = self.reader.load_messages(keys)
        return [
            MessageVersion(messages_by_key[key], checkpoint_id)
            for key in keys
            if (checkpoint_id := self.find_checkpoint_with_message(key))
        ]

    def get_version_number_and_count(self, snapshot: Snapshot, position: int) -> tuple[int, int]:
        """Return the 1-based version number and the version count of the message at `position`."""
        key = snapshot.messages.get_key(position)
        version_keys = self.reader.list_version_keys(snapshot.messages[position].id)
        return (
            (version_keys.index(key) + 1, len(version_keys))
            if isinstance(key, int) and key in version_keys
            else (1, 1)
        )

    def count_turns_to_replay(self, reference: str) -> int:
        """Return the number of turns that `replay(reference, all=True)` would run."""
        snapshot = self.load_snapshot(reference)
        later_prompts = self.list_prompts_since(
            snapshot.checkpoint or "", self.load_snapshot(self.find_tip(snapshot.checkpoint or "") or "@")
        )
        return max(1, len(later_prompts) + bool(snapshot.next or snapshot.unfinished))

    def find_checkpoint_that_added(self, snapshot: Snapshot, position: int) -> str:
        """Return the ID of the ancestor checkpoint that added the message at `position` in `snapshot`."""
        message_id, ancestry = snapshot.messages[position].id, self.iter_ancestry(snapshot.checkpoint)

        def lacks_message(step: Step) -> bool:
            messages = self.load_messages(step.id)
            return not (messages.has_id(message_id) if message_id else len(messages) > position)

        # Exponential search, so that finding a recent message loads only recent steps.
        steps = [next(ancestry)]
        while older_steps := list(islice(ancestry, len(steps))):
            steps += older_steps
            if lacks_message(steps[-1]):
                break
        return steps[bisect_left(steps, True, lo=1, key=lacks_message) - 1].id

    def _load_stale_reply_detector(self, checkpoint_id: str) -> StaleReplyDetector:
        return self.load_stored_snapshot(checkpoint_id).stale_reply_detector

    def _add_message_count(self, step: Step) -> Step:
        """Return `step` with its `message_count`, which is computed if the checkpoint lacks it."""
        if step.message_count is not None:
            return step
        return step._replace(message_count=len(self.load_messages(step.id)))

    def _infer_reducers(self, snapshot: Snapshot) -> dict[str, str]:
        """Map each channel to its reducer's name, for a checkpoint that does not record its reducers."""
        if snapshot.profile.has_user_state:
            return self.metadata.reducers
        return describe_built_in_reducers(*WindowSpec.from_settings(snapshot.recorded_settings))
