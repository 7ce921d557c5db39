"""Memory: selecting the trimmed messages of a branch that are relevant to a prompt, by full-text search."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import islice

from chatagent.context.conversation_state import RecalledSpan
from chatagent.context.notes import format_recalled_line
from chatagent.context.ranking import MAX_CANDIDATES, rank_matches, score_matching_rows
from chatagent.context.visibility import is_recallable
from chatagent.errors import StorageError
from chatagent.events import Listener
from chatagent.records import Message, shorten_message_id
from chatagent.storage.fulltext import find_best_span
from chatagent.storage.message_list import MessageList
from chatagent.storage.search import list_shard_tables, list_unindexed_ranges, update_search_index
from chatagent.text import estimate_tokens

_MAX_RECALLED_CHARACTERS = 8800
_NOTES_OVERHEAD_TOKENS = 40  # for the header and the delimiters of the notes
_MAX_EXCERPT_CHARACTERS = 700  # does not apply to the best match, which may use most of the budget
_MIN_SCORE_RATIO = 0.1  # relative to the highest score
_MAX_LOADED_CANDIDATES = 100


def recall_messages(
    messages: MessageList,
    sent_positions: Collection[int],
    marks: Mapping[str, str],
    query: str,
    token_budget: int,
    listener: Listener,
) -> list[RecalledSpan]:
    """Return the spans of unsent messages that best match `query`, in transcript order.

    Args:
        messages: The branch's transcript. Other branches' versions of its messages are not searched.
        sent_positions: The positions that the request already contains, which are never recalled.
        marks: The marks by message ID. Left-out messages are never recalled.
        query: The text to search for.
        token_budget: The maximum estimated size of the recalled lines, including their header.
        listener: Receives progress events if the search index must be updated first.
    """
    matches = _score_matching_messages(messages, sent_positions, marks, query, listener)
    scores = rank_matches({("", position): match for position, match in matches.items()})
    ranked_positions = [
        position
        for (_, position), score in scores
        if score >= scores[0][1] * _MIN_SCORE_RATIO and 0 <= position < len(messages)
    ]
    candidates = _load_messages(
        messages,
        [position for position in ranked_positions if position not in sent_positions][
            :_MAX_LOADED_CANDIDATES
        ],
    )
    best_position = max(
        matches, key=lambda position: (matches[position][0], -matches[position][1]), default=None
    )

    recalled: list[RecalledSpan] = []
    token_budget, remaining_characters = token_budget - _NOTES_OVERHEAD_TOKENS, _MAX_RECALLED_CHARACTERS
    for position in sorted(candidates, key=lambda position: position != best_position):
        message = candidates[position]
        if not is_recallable(message, marks):
            continue
        text = message.full_text
        characters_per_token = min(len(text), _MAX_EXCERPT_CHARACTERS) / max(
            1, estimate_tokens(text[:_MAX_EXCERPT_CHARACTERS])
        )
        max_span_length = min(
            _MAX_RECALLED_CHARACTERS if position == best_position else _MAX_EXCERPT_CHARACTERS,
            int(token_budget * characters_per_token * 0.7),
        )
        if max_span_length < min(len(text), 100):
            continue
        span = RecalledSpan(
            position, shorten_message_id(message.id), *find_best_span(text, query, max_span_length)
        )
        line = format_recalled_line(message, span) + "\n"
        if len(line) <= remaining_characters and (line_tokens := estimate_tokens(line) + 1) <= token_budget:
            recalled.append(span)
            token_budget, remaining_characters = token_budget - line_tokens, remaining_characters - len(line)
    return sorted(recalled)


def _score_matching_messages(
    messages: MessageList,
    sent_positions: Collection[int],
    marks: Mapping[str, str],
    query: str,
    listener: Listener,
) -> dict[int, tuple[float, int]]:
    """Map the positions of the best-matching recallable messages to their scores and text lengths."""
    if len(sent_positions) >= len(messages):
        return {}
    db, keys_by_row = messages.reader.db, messages.reader.get_keys_by_rowid()
    positions_by_key: dict[object, int] = dict(zip(messages.items, range(len(messages)), strict=True))
    for position in sent_positions:
        positions_by_key.pop(messages.items[position], None)
    if any(
        keys_by_row.get(row) in positions_by_key
        for row_range in list_unindexed_ranges(db)
        for row in row_range
    ):
        with suppress(StorageError):  # If the database is not writable, search the index as it is.
            update_search_index(db, listener)
    row_scores = score_matching_rows(db.fetch_value, list_shard_tables(db, keys_by_row), query, keys_by_row)
    branch_scores = (
        (positions_by_key[keys_by_row[row]], score)
        for row, score in row_scores.most_common()
        if keys_by_row[row] in positions_by_key
    )
    scores = dict(islice(branch_scores, MAX_CANDIDATES))
    return {
        position: (scores[position], len(message.full_text))
        for position, message in _load_messages(messages, list(scores)).items()
        if is_recallable(message, marks)
    }


def _load_messages(messages: MessageList, positions: list[int]) -> dict[int, Message]:
    """Load only the messages at `positions`, without the rest of their storage pages."""
    items = {position: messages.items[position] for position in positions}
    loaded = messages.reader.load_messages([item for item in items.values() if isinstance(item, int)])
    return {position: loaded[item] if isinstance(item, int) else item for position, item in items.items()}
