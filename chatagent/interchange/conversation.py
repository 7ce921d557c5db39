"""The format-independent conversation tree that the importers produce, and the result of an import."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from chatagent.errors import ChatError
from chatagent.interchange.skipped_content import SkippedKind, format_skipped_counts
from chatagent.storage.file_records import FileRecord
from chatagent.storage.metadata import ThreadMetadata
from chatagent.text import pluralize


class Splice(NamedTuple):
    """A change to a message list: replace `[start:stop]` with `messages`, or append if `start` is None."""

    messages: list[BaseMessage]
    start: int | None = None
    stop: int | None = None


@dataclass
class ConversationNode:
    """One node of an export's tree: a single message or, in the native format, an entire checkpoint.

    Only the native format sets `splices` and the attributes after it.

    Attributes:
        id: The node's ID in the export.
        parent_id: The ID of the parent node, or None for a root.
        created_at: The creation time, if the export has one.
        message: The message to append, or None for a hidden node, which only links other nodes.
        fallback_text: The message's text without the parts that repeat earlier messages. It is imported
            instead if the full text could restore content that the user erased.
        splices: The change to each message channel, relative to the parent.
        state: The values of the other channels.
        metadata: The checkpoint's metadata.
        writes: The `(channel, value)` writes that produced the checkpoint.
        deltas: The writes to each DeltaChannel, which are stored on the parent.
        file_records: The file versions that belong to this checkpoint or its parent.
    """

    id: str
    parent_id: str | None
    created_at: datetime | None = None
    message: BaseMessage | None = None
    fallback_text: str | None = field(default=None, kw_only=True)
    splices: dict[str, Splice] | None = None
    state: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    writes: list[tuple[str, Any]] = field(default_factory=list)
    deltas: dict[str, list[Any]] = field(default_factory=dict)
    file_records: list[FileRecord] = field(default_factory=list)


@dataclass
class Conversation:
    """A parsed conversation, which is imported as one thread.

    Attributes:
        id: The thread ID.
        nodes: The nodes of all branches, in any order.
        title: The title in the export, or "".
        head_node_id: The node that becomes the head. By default, it is the last in topological order.
        updated_at: The time of the last update, if the export has one.
        name: The name that the user assigned to the thread in chatagent.
        metadata: The portable thread metadata. Only a source that chatagent wrote has any.
        skipped_counts: The number of items that could not be imported, by kind.
    """

    id: str
    nodes: list[ConversationNode]
    title: str = ""
    head_node_id: str | None = None
    updated_at: datetime | None = None
    name: str | None = None
    metadata: ThreadMetadata | None = None
    skipped_counts: Counter[SkippedKind] = field(default_factory=Counter)

    def sort_topologically(self) -> list[ConversationNode]:
        """Return the nodes with every parent before its children, and siblings in chronological order.

        If any message lacks a timestamp, the export's order is used instead. A node whose parent is missing
        is reparented in place to the preceding node.

        Raises:
            ChatError: The parent links form a cycle.
        """
        nodes_by_id = {node.id: node for node in self.nodes}
        chronological = list(nodes_by_id.values())
        if all(node.created_at for node in chronological if node.message):
            chronological.sort(key=lambda node: node.created_at or datetime.min.replace(tzinfo=UTC))
        deferred_by_parent: dict[str | None, list[ConversationNode]] = defaultdict(list)
        sorted_nodes: dict[str | None, ConversationNode] = {}
        previous_id = None
        for node in chronological:
            if node.parent_id is not None and node.parent_id not in nodes_by_id:
                node.parent_id = previous_id
            previous_id = node.id
            if node.parent_id is not None and node.parent_id not in sorted_nodes:
                deferred_by_parent[node.parent_id].append(node)
                continue
            stack = [node]
            while stack:
                current = stack.pop()
                sorted_nodes[current.id] = current
                stack += reversed(deferred_by_parent.pop(current.id, ()))
        if deferred_by_parent:
            raise ChatError("The messages' parent links form a cycle.")
        return list(sorted_nodes.values())


@dataclass
class ImportResult:
    """The summary of an import. Its `str` is a one-line report.

    Attributes:
        threads: The IDs of the threads that were created or extended.
        unchanged: The number of conversations that added no checkpoint.
        skipped: One message for each conversation or file that could not be imported, with the reason.
        mended: The IDs in `threads` for which a previous import was repaired on a new branch.
        left_out: The number of omitted items by `SkippedKind` value, including those in unchanged threads.
    """

    threads: list[str] = field(default_factory=list)
    unchanged: int = 0
    skipped: list[str] = field(default_factory=list)
    mended: list[str] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        threads = pluralize(len(self.threads), "thread")
        repaired = f" ({len(self.mended):,} repaired, on a new branch)" if self.mended else ""
        other_counts = f"{self.unchanged:,} unchanged, {len(self.skipped):,} skipped"
        omitted = f" Omitted: {format_skipped_counts(self.left_out)}." if self.left_out else ""
        return f"Imported {threads}{repaired}; {other_counts}.{omitted}"

    def record_thread(self, thread_id: str, is_changed: bool, is_repaired: bool = False) -> None:
        """Count one imported conversation. The parameters are the fields of `WriteOutcome`."""
        if is_changed:
            self.threads.append(thread_id)
        else:
            self.unchanged += 1
        if is_repaired:
            self.mended.append(thread_id)

    def record_skipped_content(self, counts: Mapping[SkippedKind, int]) -> None:
        """Add the nonzero `counts` of one conversation to `left_out`."""
        for kind, count in counts.items():
            if count:
                self.left_out[kind.value] = self.left_out.get(kind.value, 0) + count


def walk_branches[State](
    nodes: list[ConversationNode], initial_state: State, visit: Callable[[ConversationNode, State], State]
) -> None:
    """Call `visit(node, state)` on each node, passing the state that the call for its parent returned.

    `nodes` must be sorted topologically. A root receives `initial_state`. A node's state is released once all
    of its children have been visited.
    """
    unvisited_child_counts = Counter(node.parent_id for node in nodes)
    states: dict[str | None, State] = {None: initial_state}
    for node in nodes:
        unvisited_child_counts[node.parent_id] -= 1
        is_last_child = not unvisited_child_counts[node.parent_id]
        state = visit(node, states.pop(node.parent_id) if is_last_child else states[node.parent_id])
        if unvisited_child_counts[node.id]:
            states[node.id] = state


def derive_content_id(value: Any) -> str:
    """Hash the JSON-serializable `value` to an ID that is stable across imports, for an item without one."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def parse_timestamp(value: Any) -> datetime | None:
    """Parse ISO 8601 text, or Unix time in seconds or milliseconds, as UTC. Return None if it is invalid."""
    try:
        if isinstance(value, str):
            parsed = datetime.fromisoformat(value)
            return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
        return datetime.fromtimestamp(value / 1000 if value > 1e11 else value, UTC) if value else None
    except ValueError, TypeError, OverflowError, OSError:
        return None
