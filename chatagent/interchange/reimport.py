"""Reconciles an import with a previous import of the same conversation.

Existing checkpoints are reused. If an older importer omitted a message or stored it incompletely, that
message and its descendants are repaired: they are written again, on a new branch. A checkpoint's ID ends in a
hash of the export's node ID, which identifies both the original checkpoint and its repair.
"""

import hashlib
from functools import cached_property
from typing import NamedTuple

from langchain_core.messages import BaseMessage

from chatagent.interchange.conversation import Conversation, ConversationNode
from chatagent.interchange.erased_content import ErasedContent, may_be_redacted_form
from chatagent.interchange.skipped_content import SkippedKind
from chatagent.models.message_adaptation import build_langchain_message
from chatagent.records import Message
from chatagent.storage.protocols import WorkingStore
from chatagent.storage.pruned_branches import ID_SUFFIX_LENGTH, get_id_suffix
from chatagent.storage.reader import CheckpointReader

# Stored in checkpoint metadata. A checkpoint with the current revision is never repaired, so a less complete
# export cannot replace a more complete one.
IMPORTER_REVISION_KEY, IMPORTER_REVISION = "chat_importer", 2


def derive_id_suffix(thread_id: str, node_id: str, is_repaired: bool = False) -> str:
    """Return the deterministic ID suffix of a node's checkpoint, or of its repair if `is_repaired`."""
    hash_input = f"{thread_id}/{node_id}" + "/mended" * is_repaired
    return hashlib.sha256(hash_input.encode()).hexdigest()[:ID_SUFFIX_LENGTH]


class NodeResolution(NamedTuple):
    """The message to import for a node, and its checkpoint. Exactly one of the two ID fields is set."""

    message: BaseMessage
    new_id_suffix: str = ""  # the ID suffix of the checkpoint to create
    existing_checkpoint_id: str = ""  # the stored checkpoint to reuse


class _ImportedCheckpoint(NamedTuple):
    """The checkpoint that a previous import wrote for a node."""

    id: str
    parent_id: str | None
    is_current_revision: bool
    is_repaired: bool


class PreviousImport:
    """The checkpoints that previous imports of a conversation stored. There are none on the first import.

    Attributes:
        has_repairs: Whether `resolve_node` has assigned a new repair checkpoint to any node.
    """

    def __init__(self, store: WorkingStore, conversation: Conversation) -> None:
        self._store, self._conversation, self._thread_id = store, conversation, conversation.id
        self._reader = CheckpointReader(store.db, conversation.id)
        rows = store.db.run_query(
            "SELECT checkpoint_id, parent_checkpoint_id, json_extract(CAST(metadata AS TEXT), ?)"
            " FROM checkpoints WHERE thread_id = ? AND checkpoint_ns = ''",
            f"$.{IMPORTER_REVISION_KEY}", conversation.id,
        )  # fmt: skip
        rows_by_suffix = {get_id_suffix(row[0]): row for row in rows}
        self._checkpoints_by_node: dict[str, _ImportedCheckpoint] = {}  # a repair replaces the original
        for node in conversation.nodes if rows else ():
            for is_repaired in (False, True):
                if row := rows_by_suffix.get(derive_id_suffix(self._thread_id, node.id, is_repaired)):
                    self._checkpoints_by_node[node.id] = _ImportedCheckpoint(
                        row[0], row[1], row[2] == IMPORTER_REVISION, is_repaired
                    )
        self._new_repair_count = 0
        self.has_repairs = False
        # Computed before any checkpoint is written, because it depends on the text that the thread contains.
        self._erased_content = (
            ErasedContent(store, conversation, self._has_pruned_repairs()) if rows else None
        )

    def resolve_node(self, node: ConversationNode, parent_checkpoint_id: str) -> NodeResolution | None:
        """Decide whether `node` reuses a checkpoint, needs a new one, or needs a repair.

        A message that could restore erased content is withheld, and counted in the conversation's
        `skipped_counts`.

        Args:
            node: A node whose ancestors have been resolved.
            parent_checkpoint_id: The checkpoint that the node's parent resolved to.

        Returns:
            The resolution, or None if the node has no message or the entire message is withheld.
        """
        if node.message is None:
            return None
        if (stored := self._checkpoints_by_node.get(node.id)) is None:
            return self._resolve_new_node(node, node.message)
        if stored.is_current_revision or stored.is_repaired:
            return NodeResolution(node.message, existing_checkpoint_id=stored.id)
        stored_message, message = self._reader.load_messages_at(stored.id)[-1], node.message
        needs_repair = not may_be_redacted_form(stored_message, Message.from_langchain(message))
        if needs_repair and self._may_restore_erased_text(message):
            self._conversation.skipped_counts[SkippedKind.WITHHELD] += 1
            needs_repair = False
        if not needs_repair:
            if stored.parent_id == parent_checkpoint_id or (
                self._erased_content and self._erased_content.is_unknown
            ):
                return NodeResolution(message, existing_checkpoint_id=stored.id)
            # Only the parent changed: copy the stored message, which preserves its redactions.
            message = build_langchain_message(stored_message.fields)
        self._new_repair_count += 1
        self.has_repairs = True
        return NodeResolution(message, derive_id_suffix(self._thread_id, node.id, is_repaired=True))

    def record_repairs(self) -> None:
        """Add the number of new repairs to the thread's metadata, so that pruning them can be detected."""
        if self._new_repair_count:
            with self._store.catalog.edit_metadata(self._thread_id) as metadata:
                metadata.repaired_count = (metadata.repaired_count or 0) + self._new_repair_count

    def is_head_user_created(self) -> bool:
        """Return whether the thread's head was written by a user action rather than by an import.

        `Catalog.has_moves` is not sufficient, because pruning can delete all of a thread's head moves.
        """
        step = self._reader.load_step(self._store.catalog.get_column(self._thread_id, "head") or "")
        return step is not None and step.action not in ("import", "start")

    def _resolve_new_node(self, node: ConversationNode, message: BaseMessage) -> NodeResolution | None:
        """Resolve a node that has no checkpoint, withholding any text that could restore erased content."""
        was_skipped = node.id in self._outdated_ancestor_ids
        if (was_skipped or node.fallback_text is not None) and self._may_restore_erased_text(message):
            text = "" if was_skipped else node.fallback_text
            self._conversation.skipped_counts[SkippedKind.WITHHELD] += text != message.content
            if not text:
                return None
            message = message.model_copy(update={"content": text})
        return NodeResolution(message, derive_id_suffix(self._thread_id, node.id))

    def _may_restore_erased_text(self, message: BaseMessage) -> bool:
        return self._erased_content is not None and self._erased_content.may_appear_in(message)

    def _has_pruned_repairs(self) -> bool:
        """Return whether fewer repair checkpoints exist than previous imports wrote."""
        written_count = self._store.catalog.get_metadata(self._thread_id).repaired_count or 0
        return sum(stored.is_repaired for stored in self._checkpoints_by_node.values()) < written_count

    @cached_property
    def _outdated_ancestor_ids(self) -> set[str | None]:
        """The IDs of the nodes that an older importer must have read, because it stored a descendant."""
        parent_ids = {node.id: node.parent_id for node in self._conversation.nodes}
        ancestor_ids: set[str | None] = {None}
        for node_id in (
            key for key, stored in self._checkpoints_by_node.items() if not stored.is_current_revision
        ):
            ancestor_id = parent_ids[node_id]
            while ancestor_id is not None and ancestor_id not in ancestor_ids:
                ancestor_ids.add(ancestor_id)
                ancestor_id = parent_ids[ancestor_id]
        return ancestor_ids
