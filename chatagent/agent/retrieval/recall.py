"""Retrieval from other threads and from this thread's trimmed messages, on current branches only."""

import asyncio
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from typing import Any

from chatagent.agent.retrieval.source import (
    MAX_PASSAGE_CHARACTERS,
    MAX_PASSAGES_PER_SOURCE,
    RetrievalQuery,
    RetrievalResult,
)
from chatagent.context.ranking import rank_matches, score_matching_rows
from chatagent.context.visibility import is_recallable
from chatagent.records import Message, shorten_message_id
from chatagent.storage.fulltext import extract_excerpt
from chatagent.storage.left_out_versions import LeftOutVersions
from chatagent.storage.protocols import ReadableStore
from chatagent.storage.reader import CheckpointReader
from chatagent.storage.search import get_max_object_rowid, list_shard_tables, update_search_index

_MAX_CANDIDATE_ROWS = 2000
_MAX_RANKED_MESSAGES = 40  # each can be in a different thread, whose head must then be loaded
_THREAD_SEPARATOR = " in thread "  # precedes the thread ID in a passage's `origin`


def get_source_thread_id(passage: Mapping[str, Any]) -> str | None:
    """Return the ID of the thread that a stored passage was recalled from, or None for another source's."""
    return (
        passage["origin"].partition(_THREAD_SEPARATOR)[2] if passage["source"] == RecallSource.name else None
    )


class RecallSource:
    """A retrieval source that searches the full-text index of the messages in `store`."""

    name = "recall"
    timeout: float | None = None

    def __init__(self, store: ReadableStore) -> None:
        self._store = store

    async def search(self, query: RetrievalQuery) -> list[RetrievalResult]:
        """Return excerpts of the stored messages that best match `query`, without duplicate texts."""
        return await asyncio.to_thread(self._search_sync, query)

    def _search_sync(self, query: RetrievalQuery) -> list[RetrievalResult]:
        self._store.load_head_messages()
        update_search_index(self._store.db, query.listener)
        candidates = dict(islice(self._iter_candidates(query), _MAX_RANKED_MESSAGES))
        ranking = rank_matches(
            {location: (score, len(message.full_text)) for location, (score, message) in candidates.items()}
        )
        results_by_text: dict[str, RetrievalResult] = {}
        for thread_id, position in (location for location, _ in ranking if location in candidates):
            message = candidates[thread_id, position][1]
            # Identify the thread by ID. Its title quotes another message, whose text an edit may have
            # removed.
            origin = f"{message.role} message {shorten_message_id(message.id)}{_THREAD_SEPARATOR}{thread_id}"
            text = extract_excerpt(message.full_text, query.text, MAX_PASSAGE_CHARACTERS)
            results_by_text.setdefault(text, RetrievalResult(origin, text, f"#{message.id}"))
            if len(results_by_text) == MAX_PASSAGES_PER_SOURCE:
                break
        return list(results_by_text.values())

    def _iter_candidates(
        self, query: RetrievalQuery
    ) -> Iterator[tuple[tuple[str, int], tuple[float, Message]]]:
        """Yield `((thread ID, position), (score, message))` for each recallable match, best first."""
        db, load_head, allows_thread = self._store.db, cache(self._load_head), cache(query.allows_thread)
        row_ids = range(1, get_max_object_rowid(db) + 1)
        scores = score_matching_rows(db.fetch_value, list_shard_tables(db), query.text, row_ids)
        for row_id, score in scores.most_common(_MAX_CANDIDATE_ROWS):
            for thread_id, key in db.run_query(
                "SELECT thread_id, key FROM chat_objects WHERE id = ?", row_id
            ):
                is_current_thread = thread_id == query.thread_id
                if not (is_current_thread or allows_thread(thread_id)):
                    continue
                reader, positions, marks = load_head(thread_id)
                # Skip a message that is not on the head's branch, or that memory already searches.
                if key not in positions or (is_current_thread and query.has_memory):
                    continue
                message = reader.load_messages([key])[key]
                is_redundant = (
                    is_current_thread and message.id in query.window_ids
                ) or message.content.strip() == query.text.strip()
                if is_recallable(message, marks) and not is_redundant:
                    yield (thread_id, positions[key]), (score, message)

    def _load_head(self, thread_id: str) -> tuple[CheckpointReader, dict[object, int], dict[str, str]]:
        """Return a thread's reader, the position of each message key at its head, and its marks."""
        reader = self._store.get_reader(thread_id)
        catalog = self._store.catalog
        marks, messages = reader.read_marks(catalog.get_column(thread_id, "head") or reader.get_latest_id())
        positions: dict[object, int] = {key: position for position, key in enumerate(messages.items)}
        return (
            reader,
            positions,
            LeftOutVersions(catalog.get_metadata(thread_id).left_out).resolve_marks(
                marks, messages.select_by_ids
            ),
        )
