"""`History`: the operations on one thread that do not run its graph, such as reading, undo and erasure."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from chatagent.config.settings import Settings
from chatagent.errors import ChatError, UsageError
from chatagent.events import Listener, Notice, ignore_event
from chatagent.history.channel_values import to_json_data
from chatagent.history.diff import Diff
from chatagent.history.references import find_message, is_position
from chatagent.history.snapshot import Snapshot
from chatagent.history.summaries import derive_title
from chatagent.history.trace import TaskAttempt
from chatagent.history.view import Branch, MessageVersion, ThreadView
from chatagent.presentation.spans import to_plain_text
from chatagent.records import LEFT_OUT, MARK_ACTIONS, Message, Step
from chatagent.runtime.cancellation import ActionController
from chatagent.storage.catalog import HeadMove
from chatagent.storage.left_out_versions import LeftOutVersions, compute_fingerprint
from chatagent.storage.message_list import MessageList
from chatagent.storage.pruned_branches import record_pruned_branches
from chatagent.text import escape_controls, pluralize, validate_name
lazy from chatagent.api import forget, restore
lazy from chatagent.api.forget import ForgetResult
lazy from chatagent.debugger.cases.recorder import record_case
lazy from chatagent.history.inspector import Inspection
lazy from chatagent.history.later_edits import LaterEdits, find_later_edits
lazy from chatagent.history.restore_plan import RestorePlan, RestoreResult, format_skip_warnings
lazy from chatagent.history.turn_trace import load_turn_trace
lazy from chatagent.presentation.debugger import render_turn_diagram
lazy from chatagent.storage.erasure.plan import ErasurePlan


class History:
    """Reads one thread, moves its head, and names or erases its contents. `Chat.history` returns one.

    A checkpoint reference (`at`, `checkpoint`, `branch`) is "@" for the head, "@-N" for N actions earlier, a
    full or short checkpoint ID, or a branch name. A message reference (`message`) is a number counted from 1,
    a full or short message ID, or "last".

    Besides the errors that it lists, a method raises `ChatError` if a reference matches nothing or is
    ambiguous, and `StorageError` if the database cannot be read or written. A method that moves the head,
    restores or erases waits for the thread's lock, and raises `Cancelled` if `cancel` ends the wait.

    Args:
        view: The thread's reader.
        switch_with_edits: Calls `Thread.switch_with_edits`, which loads the graph. Only `step_version` uses
            it.
        listener: Called with each event of the thread's operations.

    Attributes:
        id: The thread's ID.
        view: The thread's reader, which has the further queries that the UIs and the exporters need.
    """

    def __init__(
        self,
        view: ThreadView,
        switch_with_edits: Callable[[str, LaterEdits], Snapshot],
        listener: Listener = ignore_event,
    ) -> None:
        self.view, self.id, self.listener = view, view.id, listener
        self._switch_with_edits = switch_with_edits
        self._catalog = view.catalog
        self._controller = ActionController(view.catalog.db, view.id)

    @property
    def head(self) -> str | None:
        """The ID of the checkpoint from which the next action starts, or None in an empty thread."""
        return self.view.head

    @property
    def name(self) -> str:
        """The thread's name or, if it has none, its title or ID."""
        return self.view.name

    @property
    def tags(self) -> list[str]:
        """The thread's tags."""
        return self.view.tags

    @property
    def settings(self) -> Settings:
        """The effective settings: those saved with the thread, and the configured defaults for the others."""
        return self.view.settings

    @property
    def earlier_systems(self) -> list[str]:
        """The thread's previous system prompts, newest first."""
        return self.view.thread_settings.list_previous_values("system")

    @property
    def cost(self) -> float | None:
        """The cost in US dollars of the priced model calls on all branches, or None if there are none."""
        return self.view.cost

    def snapshot(self, at: str = "@", **settings: Any) -> Snapshot:
        """Return the state at a checkpoint, including any reply that was partly streamed after it.

        Args:
            at: The checkpoint.
            **settings: Thread settings under which to compute the window. They are not saved.

        Raises:
            TypeError: A keyword is not a thread setting.
            UsageError: A setting's value is invalid.
        """
        return self.view.load_snapshot(at, **settings)

    def log(self, *, all: bool = False) -> list[Step]:
        """Return the checkpoints up to the head or, with `all`, those of every branch, oldest first."""
        return self.view.list_steps(all=all)

    def branches(self) -> list[Branch]:
        """Return each branch's tip, message count and name, and whether it is the current branch."""
        return self.view.list_branches()

    def diff(self, before: str, after: str = "@") -> Diff:
        """Return the differences from the checkpoint `before` to the checkpoint `after`.

        They cover the messages and, for a user graph, the other channels.
        """
        return self.view.diff_checkpoints(before, after)

    def inspect(self, at: str = "@") -> Inspection:
        """Return the writes that produced the checkpoint `at`, and each channel's reducer and change.

        Raises:
            ChatError: The thread has no checkpoints.
        """
        return self.view.inspect_checkpoint(at)

    def state(self, at: str = "@") -> dict[str, Any]:
        """Return the value of every channel at the checkpoint `at`, as JSON-compatible data."""
        return dict(to_json_data(self.snapshot(at).values))

    def trace(self, at: str = "@") -> list[TaskAttempt]:
        """Return a user graph's task attempts in the turn that contains the checkpoint `at`.

        The attempts are in execution order. Those inside a subgraph are in their parent's `children`.
        """
        return load_turn_trace(self.view, self.view.resolve_reference(at))

    def draw(self, at: str = "@") -> str:
        """Return a text diagram of the thread's graph, with the turn's path up to the checkpoint `at`.

        Raises:
            ChatError: No user graph has run on this thread.
        """
        return "\n".join(
            to_plain_text(line).rstrip() for line in render_turn_diagram(self.view, self.snapshot(at))
        )

    def record(self, path: Path | str, *, ignore: Sequence[str] = (), overwrite: bool = False) -> int:
        """Save the current branch as a case file for `chatagent.check`, and return its number of turns.

        Args:
            path: The output file.
            ignore: The channels to omit from the file and from later comparisons.
            overwrite: Replace the file if it exists.

        Raises:
            UsageError: `ignore` names an unknown channel.
            ChatError: The branch cannot be recorded, or the file exists without `overwrite` or cannot be
                written.
        """
        return record_case(self.view, Path(path).expanduser(), ignore, overwrite)

    def versions(self, message: str | int, at: str = "@") -> list[MessageVersion]:
        """Return every version of a message on any branch, oldest first, each with a checkpoint that has it.

        Args:
            message: The message.
            at: The checkpoint at which `message` is resolved.
        """
        return self.view.list_versions(message, at)

    def switch(self, checkpoint: str, *, amend: bool = False) -> Snapshot:
        """Move the head to `checkpoint`, and return the snapshot there. The next action starts from it.

        Args:
            checkpoint: The new head.
            amend: Record no separate `undo` step if one action wrote both the old and the new head, as with
                two answers of a comparison.
        """
        with self._lock_thread():
            head, target = self.head, self.view.resolve_reference(checkpoint)
            if head and target and target != head:
                action_ids = {
                    step.action_id for step in map(self.view.reader.load_step, (head, target)) if step
                }
                self._move_head(target, None if amend and len(action_ids) == 1 else HeadMove("switch", head))
        return self.snapshot()

    def step_version(self, message: str | int, direction: int, at: str = "@") -> Snapshot | None:
        """Switch to a checkpoint that has the previous or the next version of a message.

        The user's later edits and removals of other messages are applied there too, which loads the graph.

        Args:
            message: The message.
            direction: -1 for the previous version, or 1 for the next.
            at: The checkpoint that has the version from which to step.

        Returns:
            The snapshot at the new head, or None if there is no version in that direction.
        """
        view, snapshot = self.view, self.snapshot(at)
        position = find_message(snapshot.messages, message)
        version_keys = view.reader.list_version_keys(snapshot.messages[position].id)
        index = view.get_version_number_and_count(snapshot, position)[0] - 1
        candidate_keys = version_keys[index + 1 :] if direction > 0 else reversed(version_keys[:index])
        if not (target := next(filter(None, map(view.find_checkpoint_with_message, candidate_keys)), None)):
            return None
        edits = find_later_edits(view, snapshot, position, target)
        if edit_count := len(edits.edit_sources) + len(edits.removed_ids):
            result = self._switch_with_edits(target, edits)
            self.listener(Notice(f"Kept your later changes to {pluralize(edit_count, 'other message')}."))
        else:
            result = self.switch(target)
        if edits.reverted_prompt_id:
            message_number = (result.messages.find_position(edits.reverted_prompt_id) or 0) + 1
            self.listener(
                Notice(f"This reply answers message {message_number:,} as it was before your edit.")
            )
        return result

    def undo(self) -> str:
        """Undo the last action, and return its name, such as "send". Its checkpoints are kept.

        Undoing a `restore` puts the files back, and reports each skipped file to the listener.

        Raises:
            ChatError: There is nothing to undo, or a restore's directory has not been named as `workspace`.
        """
        return self._undo_or_redo(undo=True)

    def redo(self) -> str:
        """Redo the last undone action, and return its name.

        Raises:
            ChatError: There is nothing to redo, or a restore's directory has not been named as `workspace`.
        """
        return self._undo_or_redo(undo=False)

    def plan_to_restore(self, checkpoint: str = "@") -> RestorePlan:
        """Return the file changes that `restore(checkpoint)` would make, without making them.

        Raises:
            UsageError: The `workspace` setting is not set.
        """
        return restore.plan_restore(self.view, self.view.resolve_reference(checkpoint) or "")

    def restore(
        self, checkpoint: str = "@", *, overwrite: Collection[str] = (), only: RestorePlan | None = None
    ) -> RestoreResult:
        """Restore the workspace files that the agent wrote to their content at a checkpoint.

        The head does not move. `undo` reverts the restore.

        Args:
            checkpoint: The checkpoint whose file versions are restored.
            overwrite: The workspace-relative paths to restore although they need confirmation, because they
                are hidden or contain the user's changes. Other such files are skipped.
            only: The result of `plan_to_restore` that the user confirmed, which is used instead of
                `checkpoint`. A file that has changed since then is skipped.

        Returns:
            The restored paths, and the reason for each skipped path.

        Raises:
            UsageError: The `workspace` setting is not set.
        """
        with self._lock_thread():
            return restore.apply_restore(self.view, only or self.plan_to_restore(checkpoint), overwrite)

    def configure(self, **settings: Any) -> None:
        """Save `settings`, which are fields of `Settings`, with the thread. A value of None is ignored.

        Raises:
            TypeError: A keyword is not a thread setting.
            UsageError: A setting's value is invalid.
        """
        if overrides := self.view.thread_settings.validate_overrides(settings):
            self.view.thread_settings.save_overrides(overrides)

    def rename(self, name: str) -> None:
        """Set the thread's name to `name`.

        Raises:
            UsageError: `name` is empty, is too long or has control characters.
            ChatError: Another thread has that name.
        """
        name = validate_name(name)
        with self._catalog.db.transaction():
            if self._catalog.get_id_by_name(name) not in (None, self.id):
                raise ChatError(f"Another thread is called {name!r}.", "Choose another name.")
            self._catalog.set_columns(self.id, name=name)

    def tag(self, add: Sequence[str] = (), remove: Sequence[str] = ()) -> list[str]:
        """Add the tags `add` to the thread, remove the tags `remove`, and return the resulting tags.

        Raises:
            UsageError: A new tag is empty, is too long or has control characters.
        """
        if not (add or remove):
            return self.tags
        with self._catalog.edit_metadata(self.id) as metadata:
            tags = dict.fromkeys([*metadata.tags, *map(validate_name, add)])
            metadata.tags = [tag for tag in tags if tag not in remove]
        return metadata.tags

    def name_branch(self, name: str, at: str = "@") -> None:
        """Name a branch, replacing its previous name. The name is a reference to the tip as the branch grows.

        Args:
            name: The new name. If another branch has it, the name moves to this branch.
            at: A checkpoint on the branch.

        Raises:
            UsageError: `name` is invalid or starts with "@".
            ChatError: The thread has no checkpoints.
        """
        name, tree = validate_name(name), self.view.load_tree()
        if name.startswith("@"):
            raise UsageError("A branch's name cannot begin with @.")
        if not (tip := self.view.find_tip(self.view.resolve_reference(at) or "")):
            raise ChatError("This thread has no branch yet.", "Send a message first.")
        with self._catalog.edit_metadata(self.id) as metadata:
            other_names = {
                existing_name: named_checkpoint_id
                for existing_name, named_checkpoint_id in metadata.branch_names.items()
                if tree.follow_first_children(named_checkpoint_id) != tip
            }
            metadata.branch_names = other_names | {name: tip}

    def delete(self) -> None:
        """Irreversibly erase the thread and all its branches, without asking for confirmation."""
        with self._lock_thread():
            self.view.store.delete_thread(self.id)
        forget.clear_caches()

    def find_prunable_checkpoints(self, branch: str | None = None) -> set[str]:
        """Return the IDs of the checkpoints that `prune(branch)` would erase.

        Args:
            branch: A checkpoint of the branch. The result has that checkpoint, its descendants, and the
                ancestors that no other branch shares. None selects all but the head and its ancestors.

        Raises:
            ChatError: `branch` is the head or one of its ancestors.
        """
        tree, head = self.view.load_tree(), self.head
        current_ids = {step.id for step in tree.get_path(head)}
        if branch is None:
            return set(tree.steps) - current_ids
        subtree_root = self.view.resolve_reference(branch) or ""
        if subtree_root in current_ids or not subtree_root:
            raise ChatError("That checkpoint is on the current branch.", "Switch to another branch first.")
        while (
            (parent := tree.steps[subtree_root].parent)
            and parent not in current_ids
            and len(tree.get_children(parent)) == 1
        ):
            subtree_root = parent
        return tree.collect_descendants(subtree_root)

    def prune(self, branch: str | None = None, *, only: set[str] | None = None) -> int:
        """Irreversibly erase one branch, or all but the current one, without asking for confirmation.

        Args:
            branch: A checkpoint of the branch to erase. None erases all but the head and its ancestors.
            only: The result of `find_prunable_checkpoints` that the user confirmed.

        Returns:
            The number of erased checkpoints.

        Raises:
            ChatError: `branch` is the head or one of its ancestors, or the checkpoints to erase differ from
                `only`. Nothing is erased.
        """
        with self._lock_thread():
            ids_to_delete = self.find_prunable_checkpoints(branch)
            if only is not None and ids_to_delete != only:
                raise ChatError(
                    "The thread has changed since the prune was confirmed, so nothing was erased.",
                    "Prune again.",
                )
            # A title that was derived from a pruned message would preserve that message's text.
            title, head_messages = self._catalog.get_column(self.id, "title"), self.snapshot().messages
            if any(
                escape_controls(derive_title(self.view.load_messages(step.id)) or "")
                == escape_controls(title or "")
                for step in self.view.load_tree().select_steps_covering_messages(ids_to_delete)
            ):
                self._catalog.set_columns(self.id, title=derive_title(head_messages) or "")
            self._drop_left_out_versions(ids_to_delete)
            steps = self.view.load_tree().steps
            record_pruned_branches(
                self._catalog,
                self.id,
                (
                    checkpoint_id
                    for checkpoint_id in ids_to_delete
                    if steps[checkpoint_id].parent not in ids_to_delete
                ),
            )
            self.view.store.delete_branches(
                self.id, ids_to_delete, self.view.list_store_writes(ids_to_delete)
            )
        forget.clear_caches()
        return len(ids_to_delete)

    def forget(self, message: str | int, at: str = "@", *, only: ErasurePlan | None = None) -> ForgetResult:
        """Irreversibly redact a message in every version and checkpoint, without asking for confirmation.

        Later quotations of the message in this thread are redacted too.

        Args:
            message: The message. An ID may identify a message on any branch.
            at: The checkpoint at which `message` is resolved first.
            only: The result of `plan_to_forget` that the user confirmed. A larger erasure is refused.

        Returns:
            The other locations that were `changed`, and the `leftovers` that may still reveal the message.

        Raises:
            ChatError: The message has no ID, or has appeared in a location that `only` lacks. Nothing is
                erased.
        """
        with self._lock_thread():
            return forget.forget_message(self.view, self.find_message_to_forget(message, at).id, only)

    def plan_to_forget(self, message: str | int, at: str = "@") -> ErasurePlan:
        """Return the plan of `forget(message, at)` without changing anything. Its `places` would change.

        Raises:
            ChatError: The message has no ID.
        """
        return forget.plan_forget_message(self.view, self.find_message_to_forget(message, at).id)

    def find_message_to_forget(self, message: str | int, at: str = "@") -> Message:
        """Return the message that `forget(message, at)` would redact. An ID may match on any branch.

        Raises:
            ChatError: The message has no ID.
        """
        messages = self.snapshot(at).messages
        try:
            target = messages[find_message(messages, message)]
        except ChatError:
            if is_position(str(message)):
                raise  # a message number refers only to this branch
            self.view.reader.load_all_versions()
            keys_by_id = {
                message_id: key
                for key, message_id in reversed(self.view.reader.get_message_ids().items())
                if message_id
            }
            all_messages = MessageList(self.view.reader, list(keys_by_id.values()))
            target = all_messages[find_message(all_messages, message)]
        if not target.id:
            raise ChatError(
                "That message has no ID by which to find its copies.", "Delete the thread instead."
            )
        return target

    def cancel(self, run: str | None = None) -> None:
        """Cancel the running action, which then raises `Cancelled`. Any Python thread may call this.

        Args:
            run: The `run` of an event. In a comparison, only that run stops, and the action continues.
        """
        self._controller.cancel(run)

    def _lock_thread(self) -> AbstractContextManager[None]:
        return self._controller.lock_thread(self.listener)

    def _undo_or_redo(self, *, undo: bool) -> str:
        """Undo or redo one head move or restore, and return the name of its action."""
        with self._lock_thread(), self._catalog.db.transaction():
            if not (move := self._catalog.toggle_move(self.id, self.head or "", undo=undo)):
                raise ChatError(f"There is nothing to {'undo' if undo else 'redo'}.")
            self._catalog.mark_used(self.id)
            if not move.action.startswith(restore.RESTORE_ACTION_PREFIX):
                previous_head = self.head
                self._move_head(move.other_head)
                if move.action in MARK_ACTIONS.values():
                    self._toggle_left_out(move.action, previous_head if undo else move.other_head, undo=undo)
                return move.action
            result = restore.undo_or_redo_restore(
                self.view, move.action.removeprefix(restore.RESTORE_ACTION_PREFIX), undo=undo
            )
        for warning in format_skip_warnings(result.skipped):
            self.listener(Notice(warning))
        return restore.RESTORE_ACTION_PREFIX.strip()

    def _move_head(self, checkpoint_id: str, undo: HeadMove | None = None) -> None:
        """Move the head to `checkpoint_id` and activate its trial settings. `undo` is the entry to record."""
        step, message_count = (
            self.view.reader.load_step(checkpoint_id),
            len(self.view.load_messages(checkpoint_id)),
        )
        with self._catalog.db.transaction():
            self._catalog.save_left_out(self.id, self.view.load_left_out_versions())
            self._catalog.move_head(self.id, checkpoint_id, message_count, undo)
            with self._catalog.edit_metadata(self.id) as metadata:
                metadata.head_trial_key = step.trial_key or None if step else None

    def _toggle_left_out(self, action: str, last_checkpoint: str | None, *, undo: bool) -> None:
        """Undo or redo the effect of a mark `action`, which ended at `last_checkpoint`, on `left_out`."""
        step = next(
            (ancestor for ancestor in self.view.iter_ancestry(last_checkpoint) if ancestor.action == action),
            None,
        )
        if step is None:
            return
        (old_marks, _), (new_marks, messages) = map(self.view.reader.read_marks, (step.parent, step.id))
        changed_ids = [
            message_id for message_id, mark in new_marks.items() if mark != old_marks.get(message_id, "")
        ]
        left_out = self.view.load_left_out_versions()
        for message in messages.select_by_ids(changed_ids).values():
            left_out.set_status(message, (old_marks if undo else new_marks).get(message.id) == LEFT_OUT)
        self._catalog.save_left_out(self.id, left_out)

    def _drop_left_out_versions(self, pruned_ids: set[str]) -> None:
        """Delete the fingerprints of the message versions that exist only in the checkpoints `pruned_ids`.

        A fingerprint that outlived its message would allow a short erased text to be found by brute force.
        """
        left_out, reader = LeftOutVersions(self.view.metadata.left_out), self.view.reader
        if left_out.message_ids:
            reader.load_all_versions()
        remaining_steps = [step for step in self.view.load_tree().steps.values() if step.id not in pruned_ids]
        stored_entries, remaining_entries = set[tuple[str, str]](), set[tuple[str, str]]()
        for message_id in left_out.message_ids:
            for key, version in reader.load_messages(reader.list_version_keys(message_id)).items():
                stored_entries.add(entry := (message_id, compute_fingerprint(version)))
                if any(map(self.view.build_message_predicate(key), reversed(remaining_steps))):
                    remaining_entries.add(entry)
        left_out.replace_fingerprints(dict.fromkeys(stored_entries - remaining_entries))
        self._catalog.save_left_out(self.id, left_out)
