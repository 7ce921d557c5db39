"""Planning the erasure of one message: all of its versions, and the later text that derives from it.

A *quote* is the message's entire text, or an entire tool argument. A *secret* is a part of the message that
looks like a key or a token. Both are redacted wherever they appear after the message in its thread.
"""

import json
import re
from collections import defaultdict
from typing import Any

from chatagent.checkpoint.database import Database
from chatagent.records import FORGOTTEN, Message
from chatagent.storage.catalog import Catalog
from chatagent.storage.erasure.plan import ErasurePlan, ErasurePlanner
from chatagent.storage.erasure.redaction import RedactionVisitor, clear_message_fields
from chatagent.storage.reader import CheckpointReader
from chatagent.storage.sqlite.rows import StoredRow, find_rows_containing, iter_thread_rows
from chatagent.text import MAX_TITLE_LENGTH, escape_controls, normalize_newlines, truncate_to_line

MIN_QUOTE_LENGTH = 12  # shorter text, such as "yes", occurs in other messages by chance
_LONG_WORD_PATTERN = re.compile(rf"[\w+/-]{{{MIN_QUOTE_LENGTH},}}", re.ASCII)
_MAX_SCANNED_SECRETS = 100  # above this count, decoding a row is faster than searching it for each secret
_ALPHANUMERIC_RUN_PATTERN = re.compile(r"[A-Za-z0-9]{8,}")


def plan_message_erasure(db: Database, thread_id: str, message_id: str) -> ErasurePlan:
    """Return the changes that erase message `message_id` from thread `thread_id`, without writing any."""
    rows = find_rows_containing(db, [message_id.encode()], thread_id)
    versions_by_row = {(row.table, row.rowid): _find_versions(row, message_id) for row in rows}
    planner = _MessagePlanner(
        db, message_id, [version for row_versions in versions_by_row.values() for version in row_versions]
    )
    for row in iter_thread_rows(db, thread_id):
        planner.record_versions(row_versions := versions_by_row.get((row.table, row.rowid), []))
        planner.plan_row(row, may_contain_target=bool(row_versions) or planner.may_contain_target(row.data))
    planner.plan_citing_rows({message_id})
    planner.plan_catalog_entry(thread_id)
    planner.plan_graph_store()
    return planner.plan


def _find_versions(row: StoredRow, message_id: str) -> list[Message]:
    collector = _VersionCollector(message_id)
    collector.visit_row(row)
    return collector.versions


class _VersionCollector(RedactionVisitor):
    """Appends each version of the message `message_id` that it visits to `versions`, and changes nothing."""

    def __init__(self, message_id: str) -> None:
        self._message_id = message_id
        self.versions: list[Message] = []

    def visit_message(self, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("id") == self._message_id:
            self.versions.append(Message.from_fields(fields))
        return fields


class _MessagePlanner(ErasurePlanner):
    """Plans the erasure of one message, given all of its `versions`.

    Rows must be visited in write order, so that text that predates the message is recognized and kept.
    """

    def __init__(self, db: Database, message_id: str, versions: list[Message]) -> None:
        super().__init__(db)
        self._message_id, self._versions = message_id, versions
        self.plan.forgotten_texts = {text for version in versions for text in _list_texts(version)}
        self._quotes = sorted(
            {quote for version in versions for quote in _extract_quotes(version)}, key=len, reverse=True
        )
        self._secrets = {secret for version in versions for secret in _extract_secrets(version)}
        self._seen_fragments: set[str] = set()  # the quotes and secrets of the versions visited so far
        # By message ID or text: the quotes that it contained before the target message introduced them.
        self._preexisting_quotes: dict[str, set[str]] = defaultdict(set)

    def record_versions(self, versions: list[Message]) -> None:
        """Record that the scan has reached `versions`, so that their fragments are redacted from now on."""
        for version in versions:
            self._seen_fragments |= _extract_quotes(version) | _extract_secrets(version)
            self._has_seen_target = True

    def may_contain_target(self, data: bytes) -> bool:
        """Return whether the raw row `data` may contain a quote or a secret, and so must be decoded."""
        text = data.decode(errors="replace")
        if any(quote in text for quote in self._quotes):
            return True
        return len(self._secrets) > _MAX_SCANNED_SECRETS or any(secret in text for secret in self._secrets)

    def visit_message(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Clear a version of the target message entirely. Redact any other message as usual."""
        if fields.get("id") != self._message_id:
            return super().visit_message(fields)
        cleared_fields = clear_message_fields(fields)
        self._record_message_change(Message.from_fields(fields), Message.from_fields(cleared_fields))
        return cleared_fields

    def redact_text(self, text: str, message_id: str) -> str:
        """Replace the quotes and secrets in `text`, except those that predate the target message."""
        if message_id == self._message_id:
            return FORGOTTEN
        container_key = message_id or text  # the ID identifies a message across its edits
        for quote in (quote for quote in self._quotes if quote in text):
            if quote not in self._seen_fragments:
                self._preexisting_quotes[container_key].add(quote)
            elif quote not in self._preexisting_quotes.get(container_key, ()):
                text = text.replace(quote, FORGOTTEN)
        return _LONG_WORD_PATTERN.sub(self._redact_secret, text) if self._secrets else text

    def visit_file_text(self, text: str) -> str:
        """Redact a file version entirely if the message wrote or read all of it, however short it is."""
        if (
            self._has_seen_target
            and text.strip()
            and text in map(normalize_newlines, self.plan.forgotten_texts)
        ):
            self._pending_excerpt = FORGOTTEN
            return FORGOTTEN
        return super().visit_file_text(text)

    def plan_catalog_entry(self, thread_id: str) -> None:
        """Plan the redaction of the thread's title and metadata, and drop the message's unsaved edit.

        A title that was generated from a different first message is kept.
        """
        catalog = Catalog(self.db)
        head_id = catalog.get_column(thread_id, "head")
        first_messages = CheckpointReader(self.db, thread_id).load_messages_at(head_id)[:1]

        def redact_title(title: str) -> str:
            if (
                first_messages
                and first_messages[0].id != self._message_id
                and _is_title_of(first_messages[0], title)
            ):
                return title
            return (
                FORGOTTEN
                if any(_is_title_of(version, title) for version in self._versions)
                else self.redact_text(title, "")
            )

        metadata = self.load_redacted_metadata(thread_id)
        metadata.unsaved_edits.pop(self._message_id, None)
        self.plan.catalog_updates[thread_id] = {
            "title": self.redact_entry(
                thread_id, "title", catalog.get_column(thread_id, "title"), redact_title
            ),
            "details": json.dumps(metadata.to_json(), ensure_ascii=False),
        }

    def _redact_secret(self, word_match: re.Match[str]) -> str:
        """Return the placeholder if the matched word contains a secret of the message, or else the word."""
        secrets = self._secrets.intersection(_list_secret_candidates(word_match[0]))
        self._secrets -= secrets - self._seen_fragments  # these predate the message, so keep them
        return FORGOTTEN if secrets & self._seen_fragments else word_match[0]


def _is_title_of(message: Message, title: str) -> bool:
    """Return whether `title` is the title that would be generated from `message`."""
    return bool(title) and escape_controls(title) == escape_controls(
        truncate_to_line(message.content, max(len(title), MAX_TITLE_LENGTH))
    )


def _list_texts(version: Message) -> list[str]:
    """Return the full text of `version`, and the value of each of its tool call arguments."""
    arguments = (str(value) for call in version.tool_calls for value in call.args.values())
    return [version.full_text, *arguments]


def _extract_quotes(version: Message) -> set[str]:
    """Return the texts of `version` that are long enough to be recognized as quotes."""
    texts = {text.strip() for text in (version.content, *_list_texts(version))}
    texts |= set(map(normalize_newlines, texts))  # the form in which file versions are stored
    return {text for text in texts if len(text) >= MIN_QUOTE_LENGTH}


def _extract_secrets(version: Message) -> set[str]:
    """Return the runs in `version`'s long words that mix letters and digits, as keys and tokens do.

    A reply often repeats only such a run, and not the entire message.
    """
    words = (word for text in _list_texts(version) for word in _LONG_WORD_PATTERN.findall(text))
    runs = (run for word in words for run in _ALPHANUMERIC_RUN_PATTERN.findall(word))
    return {run for run in runs if not (run.isalpha() or run.isdigit())}


def _list_secret_candidates(text: str) -> list[str]:
    """Return each long alphanumeric run in `text`, with and without its first character.

    In a tool call's raw JSON, the first character may be the end of an escape sequence.
    """
    return [run[start:] for run in _ALPHANUMERIC_RUN_PATTERN.findall(text) for start in (0, 1)]
