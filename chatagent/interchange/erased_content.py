"""Prevents a re-import from restoring content that the user erased from an imported thread.

The store does not record forgotten text. If an entire imported message was forgotten, its text can be looked
up in the export. After any other erasure the text is unknown, so any message could contain it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from langchain_core.messages import BaseMessage

from chatagent.checkpoint import attachments
from chatagent.checkpoint.packing import map_leaves
from chatagent.interchange.conversation import Conversation
from chatagent.models.message_adaptation import build_langchain_message
from chatagent.records import FORGOTTEN, Message
from chatagent.storage.decoding import decode_value
from chatagent.storage.erasure.message_plan import MIN_QUOTE_LENGTH
from chatagent.storage.fulltext import to_indexed_text
from chatagent.storage.protocols import WorkingStore
from chatagent.storage.reader import CheckpointReader
from chatagent.storage.sqlite.rows import find_rows_containing


class ErasedContent:
    """The text that was erased from a thread, as far as it can be recovered from the thread's export.

    Attributes:
        is_unknown: Whether content was erased that cannot be identified.
    """

    def __init__(self, store: WorkingStore, conversation: Conversation, was_pruned: bool) -> None:
        """Compare the stored thread with `conversation`. `was_pruned` makes the erased content unknown."""
        forgotten_texts = None if was_pruned else _recover_forgotten_texts(store, conversation)
        self.is_unknown = forgotten_texts is None
        self._words: set[str] = set()
        self._quotes: set[str] = set()
        if forgotten_texts:
            remaining_texts = (
                _join_message_text(message)
                for message in CheckpointReader(store.db, conversation.id).iter_all_messages()
            )
            self._words = _extract_words(forgotten_texts) - _extract_words(remaining_texts)
            lines = (line.strip() for text in forgotten_texts for line in text.splitlines())
            self._quotes = {*forgotten_texts, *(line for line in lines if len(line) >= MIN_QUOTE_LENGTH)}

    def may_appear_in(self, message: BaseMessage) -> bool:
        """Return whether `message` may contain erased text, which is always true if `is_unknown`.

        A match is an entire forgotten text, a long line of one, or a word that occurs only in forgotten
        texts.
        """
        if self.is_unknown or not self._quotes:
            return self.is_unknown
        text = _join_message_text(Message.from_langchain(message))
        return any(quote in text for quote in self._quotes) or not self._words.isdisjoint(
            _extract_words([text])
        )


def _recover_forgotten_texts(store: WorkingStore, conversation: Conversation) -> list[str] | None:
    """Return the export's text of each forgotten message, or None if anything else was redacted."""
    originals = {node.id: Message.from_langchain(node.message) for node in conversation.nodes if node.message}
    texts: list[str] = []
    for row in find_rows_containing(store.db, [FORGOTTEN.encode()], conversation.id):
        fields = (
            decode_value(row.encoding, row.data)
            if (row.table, row.encoding) == ("chat_objects", "msgpack")
            else None
        )
        stored = Message.from_fields(fields if isinstance(fields, dict) else {})
        if stored.id not in originals or _join_message_text(stored) != FORGOTTEN:
            return None
        texts += filter(
            None, [_join_message_text(originals[stored.id]), originals[stored.id].content.strip()]
        )
    title = store.catalog.get_column(conversation.id, "title") or ""
    if FORGOTTEN in str(store.catalog.get_metadata(conversation.id).to_json()):
        return None
    if title == FORGOTTEN and texts:  # the title was derived from a forgotten message
        return [*texts, conversation.title] if conversation.title else texts
    return None if FORGOTTEN in title else texts


def _join_message_text(message: Message) -> str:
    """Return the text, attachments, reasoning and tool call arguments of `message` as one string."""
    arguments = (str(value) for call in message.tool_calls for value in call.args.values())
    return "\n".join([message.full_text, message.reasoning, *arguments]).strip()


def _extract_words(texts: Iterable[str]) -> set[str]:
    return {word for text in texts for word in re.findall(r"[^\W_]+", to_indexed_text(text).casefold())}


class RedactedMessages:
    """The messages of a thread that `forget` redacted, for reuse in checkpoints that are imported later."""

    def __init__(self, store: WorkingStore, thread_id: str) -> None:
        reader = CheckpointReader(store.db, thread_id)
        rows = store.db.run_query(
            "SELECT key FROM chat_objects WHERE thread_id = ? AND message_id > ''"
            " AND (instr(data, ?) OR instr(data, ?))",
            thread_id, FORGOTTEN.encode(), attachments.ATTACHMENT_MARKER,
        )  # fmt: skip
        self._versions_by_id = defaultdict[str | None, list[Message]](list)
        for version in reader.load_messages([key for (key,) in rows]).values():
            if FORGOTTEN in _join_message_text(version):
                self._versions_by_id[version.id].append(version)

    def apply_redactions(self, value: Any) -> Any:
        """Return the state or write `value` with each forgotten message replaced by its redacted version."""
        return map_leaves(value, self._replace_leaf) if self._versions_by_id else value

    def _replace_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, list):
            return list(map(self._replace_leaf, leaf))
        if isinstance(leaf, BaseMessage) and leaf.type != "remove" and leaf.id in self._versions_by_id:
            original = Message.from_langchain(leaf)
            for version in self._versions_by_id[leaf.id]:
                if may_be_redacted_form(version, original):
                    return build_langchain_message(version.fields)
        return leaf


def may_be_redacted_form(redacted: Message, original: Message) -> bool:
    """Return whether `redacted` matches `original`, treating each `FORGOTTEN` marker as a wildcard.

    Only the full text and the tool call IDs are compared.
    """
    if (redacted.call_ids, redacted.tool_call_id) != (original.call_ids, original.tool_call_id):
        return False
    prefix, *fragments = redacted.full_text.split(FORGOTTEN)
    if not fragments:
        return redacted.full_text == original.full_text
    text, end = original.full_text, len(prefix)
    for fragment in fragments:
        if (start := text.find(fragment, end)) < 0:
            return False
        end = start + len(fragment)
    return text.startswith(prefix) and text.endswith(fragments[-1])
