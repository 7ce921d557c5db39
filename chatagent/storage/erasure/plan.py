"""The erasure plan, and the planner logic shared by forgetting a message and forgetting a text.

The *target* is the message or text being forgotten. A plan lists the rows to rewrite, and the locations to
show the user for confirmation. Building a plan writes nothing; `deletion.apply_erasure_plan` applies it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chatagent.checkpoint import langgraph_compat, trace_channels
from chatagent.checkpoint.database import Database
from chatagent.checkpoint.raw_values import pack_raw
from chatagent.records import FORGOTTEN, Message
from chatagent.storage.catalog import Catalog
from chatagent.storage.erasure.redaction import RedactionVisitor, clear_message_fields, strip_signed_reasoning
from chatagent.storage.graph_store.write_log import StoreWrite, redact_store_row
from chatagent.storage.left_out_versions import LeftOutVersions, compute_fingerprint
from chatagent.storage.metadata import ThreadMetadata
from chatagent.storage.sqlite.rows import TRACE_ONLY_CHANNEL, StoredRow, find_rows_citing
from chatagent.text import count_common_prefix

SIGNED_REASONING, PENDING_CALL = "signed reasoning", "waiting call"
# A row with a summary or signed reasoning, which can change without containing the target, has one of these.
_DERIVED_TEXT_MARKERS = (b"digest", b"thinking", b"reasoning", b"signature")
_FILE_REPLACEMENT_MARKER = b"\xa6digest\xd9"  # in the interrupt of a tool call that replaces a file
# Channels whose values may quote a fragment of any text.
_QUOTING_CHANNELS = (langgraph_compat.ERROR, trace_channels.QUOTED_TEXT)


class TextLocation(NamedTuple):
    """A location that an erasure changes, as reported to the user.

    Attributes:
        thread: The thread's ID, or "" for the graph store.
        kind: The kind of text, such as "message", "title", "draft" or "summary".
        message: The message's ID, or "" if the location is not in a message.
    """

    thread: str
    kind: str
    message: str = ""


@dataclass
class ErasurePlan:
    """The changes that a `forget` operation will make.

    Attributes:
        places: Each affected location, with an excerpt of its text after redaction.
        row_updates: The new data for each `(table, rowid)`. None deletes the row.
        metadata_updates: The new metadata of checkpoints, by rowid.
        catalog_updates: The new catalog column values, by thread ID.
        interrupted_checkpoints: The `(thread_id, checkpoint_id)` of each checkpoint that loses an interrupt.
        store_item_updates: The new prefix, key and value of graph store rows, by rowid.
        store_writes: The graph store writes to erase, in the form that they have after redaction.
        forgotten_texts: The text and tool arguments of every version of a forgotten message.
    """

    places: dict[TextLocation, str] = field(default_factory=dict)
    row_updates: dict[tuple[str, int], bytes | None] = field(default_factory=dict)
    metadata_updates: dict[int, bytes] = field(default_factory=dict)
    catalog_updates: dict[str, dict[str, Any]] = field(default_factory=dict)
    interrupted_checkpoints: set[tuple[str, str]] = field(default_factory=set)
    store_item_updates: dict[int, list[str]] = field(default_factory=dict)
    store_writes: list[StoreWrite] = field(default_factory=list)
    forgotten_texts: set[str] = field(default_factory=set)

    @property
    def thread_ids(self) -> set[str]:
        """The IDs of the threads that have an affected location."""
        return {location.thread for location in self.places if location.thread}


class ErasurePlanner(RedactionVisitor):
    """A visitor that records each redaction in `plan`. Subclasses define the target through `redact_text`.

    After the target's first occurrence in a thread, the planner also removes data that may contain the target
    in a form that no search can find: summaries, signed reasoning, and the prompts and errors in traces.
    """

    def __init__(self, db: Database) -> None:
        self.db, self.plan = db, ErasurePlan()
        self._current_row = StoredRow("", 0, "", "", b"")
        self._changed_message_ids: set[str] = set()
        # The IDs and arguments of redacted tool calls, serialized as they would be in an interrupt.
        self._changed_call_patterns: set[bytes] = set()
        self._has_seen_target = False  # whether the target has occurred so far in the current thread
        self._has_redacted_file = False  # whether a file version in the current thread has been redacted
        self._earlier_summary_digests: set[str] = set()
        self._new_fingerprints: dict[tuple[str, str], str] = {}  # by message ID and old fingerprint
        self._pending_excerpt = ""  # around the first change since the last recorded location

    def redact_text(self, text: str, message_id: str) -> str:
        """Return `text` with the target replaced. `message_id` is the containing message's ID, or ""."""
        return text

    def visit_text(self, text: str, message_id: str) -> str:
        """Apply `redact_text`. If the text changes, mark the target as seen and keep an excerpt."""
        if (redacted := self.redact_text(text, message_id)) != text:
            self._has_seen_target = True
            self._pending_excerpt = self._pending_excerpt or _excerpt_first_change(text, redacted)
        return redacted

    def visit_message(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Redact a message, and strip its signed reasoning if the target has been seen."""
        self._pending_excerpt, original = "", Message.from_fields(fields)
        if self._current_row.channel == TRACE_ONLY_CHANNEL:
            return self._visit_traced_message(fields)
        redacted = super().visit_message(fields)
        if redacted != fields:
            self._record_message_change(original, Message.from_fields(redacted))
            self._record_location("message", original.id)
        if self._has_seen_target and (stripped := strip_signed_reasoning(redacted)) is not redacted:
            self._record_location(SIGNED_REASONING, original.id)
            return stripped
        return redacted

    def visit_summary(self, summary: dict[str, Any]) -> dict[str, Any] | None:
        """Drop a summary that contains the target, or that was written later and so may paraphrase it."""
        if super().visit_summary(summary) == summary and (
            not self._has_seen_target or summary["digest"] in self._earlier_summary_digests
        ):
            self._earlier_summary_digests.add(summary["digest"])
            return summary
        self._pending_excerpt = ""
        self._record_location("summary")
        return None

    def visit_passage(self, passage: dict[str, Any]) -> dict[str, Any]:
        """Redact a retrieved passage, and record its location if it changes."""
        if (redacted := super().visit_passage(passage)) != passage:
            self._record_location("retrieved passage")
        return redacted

    def plan_row(self, row: StoredRow, may_contain_target: bool) -> None:
        """Plan the update or deletion of `row`. Call this for each of a thread's rows, in write order.

        If `may_contain_target` is false, the row is decoded only if it may hold an interrupt or derived text.
        """
        self._current_row, self._pending_excerpt = row, ""
        if row.channel == langgraph_compat.INTERRUPT:
            self._plan_interrupt_row(row)
        elif row.channel in _QUOTING_CHANNELS and self._has_seen_target:
            self.plan.row_updates[row.table, row.rowid] = None
        elif (may_contain_target or _may_be_derived(row)) and (data := self.visit_row(row)):
            self.plan.row_updates[row.table, row.rowid] = data
            self._has_redacted_file |= row.channel == trace_channels.FILE_VERSION
            if self._pending_excerpt:  # no message or passage consumed the excerpt
                self._record_location(
                    "kept version of a file" if row.channel == trace_channels.FILE_VERSION else "saved state"
                )

    def plan_citing_rows(self, message_ids: set[str] | None = None) -> None:
        """Plan the redaction of the passages, in any thread, that cite a changed message or `message_ids`.

        Each such passage is redacted entirely, because its boundary may cut through the target text.
        """
        self._changed_message_ids |= message_ids or set()
        citation_redactor = _CitationRedactor(self._changed_message_ids)
        for row in find_rows_citing(self.db, self._changed_message_ids):
            data = self.plan.row_updates.get((row.table, row.rowid), row.data)
            if data and (redacted := citation_redactor.visit_row(row._replace(data=data))):
                self.plan.row_updates[row.table, row.rowid] = redacted
                self.plan.places.setdefault(TextLocation(row.thread_id, "retrieved passage"), "")

    def redact_entry(self, thread_id: str, kind: str, text: str, redact: Callable[[str], str]) -> str:
        """Return `redact(text)` for a catalog or graph store text, and record its location if it changes."""
        if (redacted := redact(text)) != text:
            self.plan.places.setdefault(TextLocation(thread_id, kind), _excerpt_first_change(text, redacted))
        return redacted

    def load_redacted_metadata(self, thread_id: str) -> ThreadMetadata:
        """Return the thread's metadata with unsent text redacted and left-out marks moved to new versions."""

        def redact_field(kind: str, text: str, message_id: str = "") -> str:
            return self.redact_entry(thread_id, kind, text, lambda text: self.redact_text(text, message_id))

        metadata = Catalog(self.db).get_metadata(thread_id)
        metadata.transform_unsent_text(redact_field)
        left_out = LeftOutVersions(metadata.left_out)
        left_out.replace_fingerprints(self._new_fingerprints)
        metadata.left_out = left_out.statuses
        return metadata

    def plan_graph_store(self) -> None:
        """Plan the redaction of every row in the graph store, where a graph may have copied the target."""

        def redact_store_text(text: str) -> str:
            return self.redact_entry("", "graphs' store", text, lambda text: self.redact_text(text, ""))

        if self.db.has_table("store_migrations"):
            for rowid, prefix, key, value_json in self.db.run_query(
                "SELECT rowid, prefix, key, value FROM store"
            ):
                value = json.loads(value_json)
                if (redacted_row := redact_store_row(prefix, key, value, redact_store_text)) != [
                    prefix,
                    key,
                    value,
                ]:
                    self.plan.store_item_updates[rowid] = [
                        *redacted_row[:2],
                        json.dumps(redacted_row[2], ensure_ascii=False),
                    ]

    def begin_thread(self) -> None:
        """Reset the per-thread state before scanning the rows of another thread."""
        self._has_seen_target = self._has_redacted_file = False

    def _visit_traced_message(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Clear a trace-only message entirely if the target has been seen.

        A node can copy any fragment of its input into a prompt, where no search would find it.
        """
        super().visit_message(fields)  # sets `_has_seen_target` if this is the first occurrence
        if self._has_seen_target and (cleared_fields := clear_message_fields(fields)) != fields:
            self._pending_excerpt = ""
            self._record_location("prompts in later traces")
            return cleared_fields
        return fields

    def _plan_interrupt_row(self, row: StoredRow) -> None:
        """Plan the deletion of an interrupt that the erasure affects.

        That is an interrupt that contains the target; one for a redacted tool call, which would write the
        placeholder if approved; or one whose diff may contain lines of a redacted file version.
        """
        may_quote_redacted_file = self._has_redacted_file and _FILE_REPLACEMENT_MARKER in row.data
        if (
            may_quote_redacted_file
            or self.visit_row(row)
            or any(pattern in row.data for pattern in self._changed_call_patterns)
        ):
            self.plan.row_updates[row.table, row.rowid] = None
            if row.checkpoint_id:
                self.plan.interrupted_checkpoints.add((row.thread_id, row.checkpoint_id))

    def _record_message_change(self, old: Message, new: Message) -> None:
        """Record a redacted message's ID, its new fingerprint and, if they changed, its tool calls."""
        self._changed_message_ids.add(old.id)
        self._new_fingerprints[old.id, compute_fingerprint(old)] = compute_fingerprint(new)
        if old.tool_calls != new.tool_calls:
            self._changed_call_patterns.update(call_id.encode() for call_id in old.call_ids if call_id)
            self._changed_call_patterns.update(pack_raw(call.args) for call in old.tool_calls if call.args)
        self._changed_message_ids.discard("")

    def _record_location(self, kind: str, message_id: str = "") -> None:
        """Add a location in the current row's thread to the plan, consuming the pending excerpt."""
        self.plan.places.setdefault(
            TextLocation(self._current_row.thread_id, kind, message_id), self._pending_excerpt
        )
        self._pending_excerpt = ""


class _CitationRedactor(RedactionVisitor):
    """Replaces each retrieved passage that cites one of `message_ids` with the placeholder."""

    def __init__(self, message_ids: set[str]) -> None:
        self._message_ids = message_ids

    def visit_passage(self, passage: dict[str, Any]) -> dict[str, Any]:
        cites_target = str(passage["cites"]).removeprefix("#") in self._message_ids
        # Clearing the citation keeps the row from growing, even if the text was only a short reference.
        return passage | {"text": FORGOTTEN, "cites": ""} if cites_target else passage


def _may_be_derived(row: StoredRow) -> bool:
    """Return whether `row` may need redaction even if it does not contain the target literally."""
    return row.channel in (TRACE_ONLY_CHANNEL, trace_channels.FILE_VERSION) or any(
        marker in row.data for marker in _DERIVED_TEXT_MARKERS
    )


def _excerpt_first_change(old: str, new: str) -> str:
    """Return an excerpt of `new` around the first character at which it differs from `old`."""
    start = count_common_prefix(old, new)
    return "…" * (start > 30) + new[max(0, start - 30) : start + 80]
