"""BM25-style ranking of full-text matches, shared by memory, cross-thread recall and document search."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from chatagent.storage.fulltext import build_keyword_queries

MAX_CANDIDATES = 120
# Beyond this many matched rows, the most frequent keywords are skipped: they are the slowest to score and the
# least informative.
_MAX_MATCHED_ROWS = 5000
# Weights by offset from a match. An answer often shares no keyword with the query, but a neighbor does.
_NEIGHBOR_WEIGHTS = {0: 1, -1: 0.5, 1: 0.5, -2: 0.25, 2: 0.25}
_LENGTH_WEIGHT = 0.3  # the length normalization parameter `b` of BM25


def score_matching_rows(
    fetch_value: Callable[..., Any],
    tables: Sequence[str],
    query_text: str,
    row_ids: range | dict[int, int],
) -> Counter[int]:
    """Score each matching row by the summed inverse document frequency of the keywords that it contains.

    Args:
        fetch_value: Runs an SQL query with parameters and returns its single value.
        tables: The FTS tables that are the shards of one index.
        query_text: The text whose keywords are searched for.
        row_ids: The IDs of the rows to search, in ascending order.
    """
    first_row_id, last_row_id, row_count = next(iter(row_ids), 1), next(reversed(row_ids), 0), len(row_ids)
    sql = "SELECT group_concat(rowid) FROM {0} WHERE {0} MATCH ? AND rowid BETWEEN ? AND ?"

    def fetch_joined_row_ids(term: str) -> str:
        """Return the IDs of the rows that match `term`, comma-separated, to be parsed only if needed."""
        return ",".join(
            filter(
                None, (fetch_value(sql.format(table), term, first_row_id, last_row_id) for table in tables)
            )
        )

    scores: dict[int, float] = defaultdict(float)
    remaining_rows = _MAX_MATCHED_ROWS
    for joined_row_ids in sorted(map(fetch_joined_row_ids, build_keyword_queries(query_text)), key=len):
        matched_ids = json.loads(f"[{joined_row_ids}]")
        if (remaining_rows := remaining_rows - len(matched_ids)) < 0 and scores:
            break
        matched_ids = [row_id for row_id in matched_ids if row_id in row_ids]
        idf = math.log(1 + (row_count - len(matched_ids) + 0.5) / (len(matched_ids) + 0.5))
        for row_id in matched_ids:
            scores[row_id] += idf
    return Counter(scores)


def rank_matches[Container: Hashable](
    matches: Mapping[tuple[Container, int], tuple[float, int]],
) -> list[tuple[tuple[Container, int], float]]:
    """Return ((container, position), score) pairs for `matches` and their neighbors, best first.

    Scores are normalized by length, because a long text contains more keywords by chance. Each match also
    adds part of its score to the neighboring positions, which may be out of range.

    Args:
        matches: Maps (container, position) to (score, text length). A container is a sequence of texts, such
            as a thread or a document.
    """
    mean_length = max(1.0, sum(length for _, length in matches.values()) / max(1, len(matches)))
    scores: dict[tuple[Container, int], float] = defaultdict(float)
    for (container, position), (score, length) in matches.items():
        for offset, weight in _NEIGHBOR_WEIGHTS.items():
            scores[container, position + offset] += (
                weight * score / (1 + _LENGTH_WEIGHT * (length / mean_length - 1))
            )
    # On equal scores, the later position ranks first.
    return sorted(scores.items(), key=lambda item: (item[1], item[0][1]), reverse=True)
