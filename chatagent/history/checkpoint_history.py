"""Traversing a thread's stored checkpoints, and reading their channel values and writes."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, Self

from chatagent.history.tree import CheckpointTree, TimelineRow
from chatagent.records import Step
from chatagent.storage.message_list import MessageList
from chatagent.storage.protocols import WritableStore
from chatagent.storage.reader import CheckpointReader
lazy from chatagent.storage.graph_store.write_log import StoreWrite, list_store_writes

_MAX_STEPS_READ_INDIVIDUALLY = 200  # beyond this depth, loading the entire tree is faster


class CheckpointHistory:
    """The checkpoints of the thread `thread_id`, on every branch, independent of any settings.

    The tree is cached and extended as checkpoints are stored. It is rebuilt after an erasure.
    """

    def __init__(self, store: WritableStore, thread_id: str) -> None:
        self.store, self.catalog, self.id = store, store.catalog, thread_id
        self._generation: object = None
        self._tree_lock = threading.Lock()
        self._is_reader_pinned = False

    @property
    def reader(self) -> CheckpointReader:
        """The thread's checkpoint reader. An erasure replaces it, and discards the cached tree."""
        if not self._is_reader_pinned and (generation := self.store.get_generation()) != self._generation:
            self._reader, self._tree, self._last_rowid = self.store.get_reader(self.id), CheckpointTree(), 0
            self._generation = generation
        return self._reader

    def pin_reader(self) -> Self:
        """Stop checking for an erasure at each read, and return `self`. For short-lived views only."""
        self._is_reader_pinned = bool(self.reader)
        return self

    @property
    def head(self) -> str | None:
        """The ID of the checkpoint that the next action starts from, or None in an empty thread."""
        head = self.catalog.get_column(self.id, "head")
        self.store.refresh_caches()
        return head or self.reader.get_latest_id()  # An external store's thread has no stored head.

    def load_tree(self) -> CheckpointTree:
        """Return the checkpoint tree, updated with the checkpoints stored or deleted since the last call."""
        self.store.refresh_caches()
        with self._tree_lock:
            if self.reader.is_any_deleted(self._tree.steps.keys()):
                self._tree, self._last_rowid = CheckpointTree(), 0
            reader, tree = self.reader, self._tree
            for row_id, step in reader.iter_steps_after(self._last_rowid):
                tree.add_step(step)
                if tree is self._tree:
                    self._last_rowid = row_id
            return tree

    def list_timeline_rows(self, *, by_turn: bool = True, stop_at: str | None = None) -> list[TimelineRow]:
        """Update the tree and return its rows, thread-safely. See `CheckpointTree.list_rows`."""
        tree = self.load_tree()
        with self._tree_lock:  # another Python thread may be adding steps
            return tree.list_rows(by_turn=by_turn, stop_at=stop_at)

    def iter_ancestry(self, checkpoint_id: str | None) -> Iterator[Step]:
        """Yield the step of `checkpoint_id` and then its ancestors, newest first, loading them lazily."""
        for depth in count():
            if depth == _MAX_STEPS_READ_INDIVIDUALLY:
                self.load_tree()
            reader = self.reader
            if not (
                step := self._tree.steps.get(checkpoint_id or "") or reader.load_step(checkpoint_id or "")
            ):
                return
            yield step
            checkpoint_id = step.parent

    def list_steps_between(self, ancestor_id: str, tip_id: str | None) -> list[Step]:
        """Return the steps after `ancestor_id`, up to and including `tip_id`, oldest first."""
        return self.load_tree().get_path(tip_id, ancestor_id=ancestor_id)

    def find_tip(self, checkpoint_id: str) -> str:
        """Return the head if it is a proper descendant of `checkpoint_id`, or else the newest tip below it.

        A tip is returned unchanged.
        """
        if checkpoint_id and self.reader.is_tip(checkpoint_id):
            return checkpoint_id
        head, tree = self.head, self.load_tree()
        descendant_ids = tree.collect_descendants(checkpoint_id)
        if head in descendant_ids and head != checkpoint_id:
            return head
        return next((step_id for step_id in reversed(tree.steps) if step_id in descendant_ids), checkpoint_id)

    def load_messages(self, checkpoint_id: str) -> MessageList:
        """Return the transcript at `checkpoint_id`."""
        reader = self.reader
        if (step := self._tree.steps.get(checkpoint_id)) and step.messages_reference:
            return reader.to_message_list(step.messages_reference)
        return reader.load_messages_at(checkpoint_id)

    def load_channel_values(self, checkpoint_id: str | None) -> dict[str, Any]:
        """Return every channel's value at `checkpoint_id`. The result always has a "messages" key."""
        reader = self.reader
        return {"messages": MessageList(reader)} | reader.load_state(
            *reader.load_checkpoint(checkpoint_id or "") or (None, {})
        )

    def load_writes(self, step: Step) -> list[tuple[str, Any]]:
        """Return `(channel, value)` for each write that produced the checkpoint `step`."""
        reader = self.reader
        writes = reader.load_producing_writes(step, self._tree.is_first_child(step))
        return [(write.channel, reader.resolve_references(write.value)) for write in writes]

    def list_store_writes(self, checkpoint_ids: set[str]) -> list[StoreWrite]:
        """Return the writes to the graphs' store by the steps that led to, or ran from, `checkpoint_ids`."""
        tree = self.load_tree()
        steps = (tree.steps[checkpoint_id] for checkpoint_id in checkpoint_ids)
        # LangGraph forks before it runs a step again, so only a first child results from its parent's step.
        parent_ids = {step.parent or "" for step in steps if tree.is_first_child(step)}
        return list_store_writes(self.catalog.db, self.id, checkpoint_ids | parent_ids)

    def find_checkpoint_with_message(self, key: int) -> str | None:
        """Return the ID of a checkpoint that has the stored message `key`, or None if no checkpoint has it.

        The head is preferred, and then the newest checkpoint.
        """
        has_message, head = self.build_message_predicate(key), self.reader.load_checkpoint(self.head or "")
        if head and has_message(head[0]):
            return head[0].id
        return next(
            (step.id for step in reversed(list(self.load_tree().steps.values())) if has_message(step)), None
        )

    def find_step_that_wrote(self, key: int, path: list[Step]) -> Step:
        """Return the first step in `path` that has the stored message `key`, by binary search.

        `path` is a branch's steps, oldest first, and its last step must have the message.
        """
        return path[bisect_left(path, True, hi=len(path) - 1, key=self.build_message_predicate(key))]

    def build_message_predicate(self, key: int) -> Callable[[Step], bool]:
        """Return a predicate for the steps whose transcript has the stored message `key`."""
        contains_key = self.reader.build_membership_test(key)
        return lambda step: (
            contains_key(step.messages_reference)
            if step.messages_reference
            else key in self.load_messages(step.id).items
        )
