"""Writes a parsed `Conversation` to the store as checkpoints that the built-in graph can run from.

A checkpoint that appends a message costs O(log n) in the length of the transcript, because it shares the
stored message lists of its parent.
"""

import uuid
from datetime import UTC, datetime
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from chatagent.checkpoint.attachments import extract_attachments
from chatagent.checkpoint.langgraph_compat import DELTA_COUNTERS_KEY, get_timestamp_ticks
from chatagent.checkpoint.objects import KeyLevels, ObjectReference, count_items, parse_reference
from chatagent.errors import ChatError
from chatagent.interchange.conversation import Conversation, ConversationNode, Splice
from chatagent.interchange.erased_content import RedactedMessages
from chatagent.interchange.reimport import (
    IMPORTER_REVISION,
    IMPORTER_REVISION_KEY,
    PreviousImport,
    derive_id_suffix,
)
from chatagent.interchange.skipped_content import SkippedKind
from chatagent.records import FORGOTTEN
from chatagent.storage import file_records
from chatagent.storage.catalog import Catalog
from chatagent.storage.checkpoint_copy import build_checkpoint_config, save_fork_writes
from chatagent.storage.message_list import MessageList
from chatagent.storage.metadata import ThreadMetadata
from chatagent.storage.protocols import WorkingStore
from chatagent.storage.pruned_branches import (
    get_id_suffix,
    load_pruned_suffixes,
    record_pruned_branches,
)
from chatagent.storage.reader import CheckpointReader
from chatagent.text import truncate_to_line

_UUID_EPOCH_TICKS = 0x01B21DD213814000  # 100 ns ticks from 1582 to 1970


class _WrittenCheckpoint(NamedTuple):
    """The data of a stored checkpoint that is needed to write its children."""

    checkpoint_id: str
    step: int
    levels_by_channel: dict[str, KeyLevels]
    action_id: str = "start"


class WriteOutcome(NamedTuple):
    """The result of writing one conversation.

    Attributes:
        thread_id: The ID of the thread that stores the conversation.
        is_changed: Whether any checkpoint was added.
        is_repaired: Whether a message of a previous import was repaired on a new branch.
    """

    thread_id: str
    is_changed: bool
    is_repaired: bool


def write_conversation(store: WorkingStore, conversation: Conversation) -> WriteOutcome:
    """Add the checkpoints of `conversation` that `store` lacks, in one transaction, and register the thread.

    Existing checkpoints are not modified, and pruned branches are not restored.

    Raises:
        ChatError: The conversation has no messages, its parent links form a cycle, or a native export has a
            duplicate message ID in one checkpoint.
    """
    nodes = conversation.sort_topologically()
    if not any(node.message or node.splices for node in nodes):
        raise ChatError("The conversation has no messages.")
    with store.db.transaction():
        if not (nodes := _omit_pruned_nodes(store, conversation, nodes)):
            return WriteOutcome(conversation.id, is_changed=False, is_repaired=False)
        previous_import = PreviousImport(store, conversation)
        writer = _CheckpointWriter(store, conversation, previous_import)
        for node in nodes:
            writer.write_node(node)
        is_native = nodes[0].splices is not None
        if is_native and not (conversation.metadata and conversation.metadata.graph_identity):
            writer.check_unique_message_ids(nodes)
        if writer.has_new_checkpoints and (is_native or not previous_import.is_head_user_created()):
            head = (
                writer.checkpoints_by_node.get(conversation.head_node_id or "")
                or writer.checkpoints_by_node[nodes[-1].id]
            )
            register_thread(store, conversation, head.checkpoint_id)
        previous_import.record_repairs()
    return WriteOutcome(conversation.id, writer.has_new_checkpoints, previous_import.has_repairs)


def _omit_pruned_nodes(
    store: WorkingStore, conversation: Conversation, nodes: list[ConversationNode]
) -> list[ConversationNode]:
    """Return the topologically sorted `nodes` without the branches that the user pruned from the thread."""
    if not (pruned_suffixes := load_pruned_suffixes(store.catalog, conversation.id)):
        return nodes
    query = "SELECT checkpoint_id FROM checkpoints WHERE thread_id = ?"
    stored_suffixes = {
        get_id_suffix(checkpoint_id) for (checkpoint_id,) in store.db.run_query(query, conversation.id)
    }
    omitted_ids: set[str | None] = set()
    for node in nodes:
        # A node can have two checkpoints: the original import, and its repair on another branch.
        suffixes = (
            {derive_id_suffix(conversation.id, node.id, is_repaired) for is_repaired in (False, True)}
            if node.splices is None
            else {get_id_suffix(node.id)}
        )
        is_pruned = node.parent_id in omitted_ids or not suffixes.isdisjoint(pruned_suffixes)
        if is_pruned and suffixes.isdisjoint(stored_suffixes):
            omitted_ids.add(node.id)
            conversation.skipped_counts[SkippedKind.WITHHELD] += node.message is not None
    return [node for node in nodes if node.id not in omitted_ids]


def register_thread(store: WorkingStore, conversation: Conversation, head: str) -> None:
    """Set the catalog's head, title, name and metadata for an imported thread.

    Nothing is changed if the checkpoint `head` does not exist, or if the user has moved the thread's head. A
    redacted title is preserved, and a name that is already in use is not assigned.
    """
    catalog, reader = store.catalog, CheckpointReader(store.db, conversation.id)
    step, values = reader.load_checkpoint(head) or (None, {})
    messages = reader.load_transcript(step, values)
    if step is None or catalog.has_moves(conversation.id):
        return
    first_prompt = next((message.content for message in messages if message.type == "human"), "")
    old_title = catalog.get_column(conversation.id, "title") or ""
    catalog.move_head(conversation.id, head, len(messages))
    catalog.set_columns(
        conversation.id,
        title=old_title
        if FORGOTTEN in old_title
        else truncate_to_line(conversation.title, 200) or truncate_to_line(first_prompt),
        updated_at=conversation.updated_at.isoformat() if conversation.updated_at else step.created_at,
    )
    if conversation.name and not catalog.get_id_by_name(conversation.name):
        catalog.set_columns(conversation.id, name=conversation.name)
    if conversation.metadata is not None:
        _merge_metadata(catalog, conversation.id, conversation.metadata)


def _merge_metadata(catalog: Catalog, thread_id: str, imported: ThreadMetadata) -> None:
    """Apply the portable fields of `imported` to the thread's metadata."""
    record_pruned_branches(catalog, thread_id, imported.pruned_suffixes)
    with catalog.edit_metadata(thread_id) as metadata:
        metadata.settings |= imported.settings
        metadata.previous_settings = imported.previous_settings or metadata.previous_settings
        metadata.left_out = metadata.left_out or imported.left_out  # local marks take precedence
        metadata.cost, metadata.tags = imported.cost, imported.tags
        metadata.branch_names = imported.branch_names
        metadata.graph_identity, metadata.reducers = imported.graph_identity, imported.reducers


class _CheckpointWriter:
    """A writer that converts the nodes of one conversation to checkpoints.

    Attributes:
        checkpoints_by_node: The checkpoint of each node ID processed so far. A node without a message maps to
            its parent's checkpoint, and None maps to the empty root checkpoint.
        has_new_checkpoints: Whether any checkpoint was added to the store.
    """

    def __init__(
        self, store: WorkingStore, conversation: Conversation, previous_import: PreviousImport
    ) -> None:
        self._saver, self._thread_id = store.compact_saver, conversation.id
        self._previous_import = previous_import
        self._store, self._reader = store, CheckpointReader(store.db, conversation.id)
        self._redacted_messages = RedactedMessages(store, conversation.id)
        self._is_existing_thread = self._reader.get_latest_id() is not None
        timestamps = [node.created_at for node in conversation.nodes if node.created_at]
        self._default_time = min(timestamps, default=conversation.updated_at or datetime.now(UTC))
        # Maps `id(message)` to its object key. The reference to the message prevents reuse of that `id()`.
        self._keys_by_identity: dict[int, tuple[int, BaseMessage]] = {}
        self.checkpoints_by_node: dict[str | None, _WrittenCheckpoint] = {}
        self.has_new_checkpoints = False

    def write_node(self, node: ConversationNode) -> None:
        """Write the checkpoint for `node`, if it needs one. The node's parent must have been written."""
        if node.splices is not None:  # native format: preserve the checkpoint's ID and metadata
            parent = self.checkpoints_by_node.get(node.parent_id)
            self.checkpoints_by_node[node.id] = self._put_checkpoint(
                node, str(uuid.UUID(node.id)), parent, node.splices, node.metadata
            )
            return
        if None not in self.checkpoints_by_node:
            root = ConversationNode("", None)
            root_metadata = {"source": "update", "action": "start", "action_id": "start"}
            root_id = self._derive_checkpoint_id(root, None, derive_id_suffix(self._thread_id, root.id))
            self.checkpoints_by_node[None] = self._put_checkpoint(root, root_id, None, {}, root_metadata)
        parent = self.checkpoints_by_node[node.id] = self.checkpoints_by_node[node.parent_id]
        if (resolution := self._previous_import.resolve_node(node, parent.checkpoint_id)) is None:
            return
        checkpoint_id = resolution.existing_checkpoint_id or self._derive_checkpoint_id(
            node, parent, resolution.new_id_suffix
        )
        starts_turn = resolution.message.type not in ("ai", "tool") or parent.action_id == "start"
        metadata = {
            "source": "update" if starts_turn else "loop",
            "action": "import",
            "action_id": checkpoint_id[-8:] if starts_turn else parent.action_id,
            "as_node": "model",
            "target": count_items(parent.levels_by_channel.get("messages", [])),
            IMPORTER_REVISION_KEY: IMPORTER_REVISION,
        }
        self.checkpoints_by_node[node.id] = self._put_checkpoint(
            node, checkpoint_id, parent, {"messages": Splice([resolution.message])}, metadata
        )

    def check_unique_message_ids(self, nodes: list[ConversationNode]) -> None:
        """Raise `ChatError` if the transcript of any of the written `nodes` has a duplicate message ID.

        A duplicate persists in a child that only inserts messages, so the parent of such a child is not
        checked.
        """
        extended_node_ids = {node.parent_id for node in nodes if self._is_append_only(node)}
        for node in nodes:
            if node.id not in extended_node_ids:
                levels = self.checkpoints_by_node[node.id].levels_by_channel.get("messages")
                message_ids = MessageList(self._reader, levels=levels).ids
                if len(set(message_ids)) < len(message_ids):
                    raise ChatError(f"Checkpoint {node.id} contains a duplicate message ID.")

    def _is_append_only(self, node: ConversationNode) -> bool:
        """Return whether `node` neither removes nor replaces a message of its parent's transcript."""
        splice = (node.splices or {}).get("messages")
        return splice is None or splice.start == splice.stop

    def _put_checkpoint(
        self,
        node: ConversationNode,
        checkpoint_id: str,
        parent: _WrittenCheckpoint | None,
        splices: dict[str, Splice],
        metadata: dict[str, Any],
    ) -> _WrittenCheckpoint:
        """Store the checkpoint that applies `splices` to `parent`, unless `checkpoint_id` already exists."""
        step, action_id = parent.step + 1 if parent else -1, metadata.get("action_id", "")
        if self._is_existing_thread and (existing := self._reader.load_checkpoint(checkpoint_id)):
            # Children extend the stored lists, because the export may contain text that was since forgotten.
            references = {name: parse_reference(value) for name, value in existing[1].items()}
            stored_levels = {name: levels for name, levels in references.items() if isinstance(levels, list)}
            return _WrittenCheckpoint(checkpoint_id, step, stored_levels, action_id)
        levels_by_channel = dict(parent.levels_by_channel) if parent else {}
        levels_by_channel |= {
            name: self._apply_splice(levels_by_channel.get(name, []), splice)
            for name, splice in splices.items()
        }
        values = node.state | {
            name: ObjectReference.from_target(levels) for name, levels in levels_by_channel.items()
        }
        # The version must be unique to this checkpoint, because PostgresSaver keys each value by its version.
        version = f"{step + 2:032}.{checkpoint_id[-12:]}"
        checkpoint: Any = {
            "v": 4,
            "id": checkpoint_id,
            "ts": (node.created_at or self._default_time).isoformat(),
            "channel_values": values,
            "channel_versions": dict.fromkeys([*values, *node.deltas], version),
            "versions_seen": {},
            "updated_channels": None,
        }
        stored_metadata: Any = {**metadata, "step": step, "parents": {}}
        if node.deltas:
            stored_metadata[DELTA_COUNTERS_KEY] = dict.fromkeys(node.deltas, (0, 0))
            self._put_deltas(node, parent)
        self._saver.put(
            build_checkpoint_config(self._thread_id, parent.checkpoint_id if parent else None),
            checkpoint,
            stored_metadata,
            {},
        )
        if node.writes:
            save_fork_writes(
                self._saver,
                build_checkpoint_config(self._thread_id, checkpoint_id),
                self._redacted_messages.apply_redactions(node.writes),
            )
        for record in node.file_records:
            file_records.save_file_record(self._store, self._thread_id, record)
        self.has_new_checkpoints = True
        return _WrittenCheckpoint(checkpoint_id, step, levels_by_channel, action_id)

    def _put_deltas(self, node: ConversationNode, parent: _WrittenCheckpoint | None) -> None:
        """Store the node's DeltaChannel writes on `parent`, which is where LangGraph reads them.

        A channel is skipped if a sibling or a previous import has already stored its writes.
        """
        for channel, values in node.deltas.items():
            if parent and not self._reader.load_writes(parent.checkpoint_id, channel):
                writes = [(channel, value) for value in values]
                self._saver.put_writes(
                    build_checkpoint_config(self._thread_id, parent.checkpoint_id),
                    writes,
                    f"import {channel}",
                )

    def _apply_splice(self, levels: KeyLevels, splice: Splice) -> KeyLevels:
        """Store the messages of `splice`, and return the key levels of the list after the splice."""
        objects, new_keys = self._reader.objects, list(map(self._store_message, splice.messages))
        if splice.start is None or splice.start == count_items(levels):
            return objects.carry_full_chunks([[*(levels[0] if levels else ()), *new_keys], *levels[1:]])
        all_keys = objects.expand_levels(levels)
        all_keys[splice.start : splice.stop] = new_keys
        return objects.carry_full_chunks([all_keys])

    def _store_message(self, message: BaseMessage) -> int:
        """Store `message` once, with the thread's redactions applied, and return its object key."""
        if id(message) not in self._keys_by_identity:
            encoding, data = self._saver.serde.dumps_typed(self._redacted_messages.apply_redactions(message))
            data = extract_attachments(self._reader.objects, encoding, data)
            self._keys_by_identity[id(message)] = (
                self._reader.objects.store_object(encoding, data, message.id),
                message,
            )
        return self._keys_by_identity[id(message)][0]

    def _derive_checkpoint_id(
        self, node: ConversationNode, parent: _WrittenCheckpoint | None, id_suffix: str
    ) -> str:
        """Return a deterministic version 6 UUID, LangGraph's ID format, that sorts after the parent's ID."""
        ticks = _UUID_EPOCH_TICKS + (int(node.created_at.timestamp() * 1e7) if node.created_at else 0)
        if parent:
            ticks = max(ticks, get_timestamp_ticks(parent.checkpoint_id) + 1)
        timestamp_hex = f"{ticks:015x}"
        return str(uuid.UUID(f"{timestamp_hex[:12]}6{timestamp_hex[12:]}8{id_suffix}"))
