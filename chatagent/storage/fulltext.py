"""Convert text to FTS5 terms and queries, and locate the matches. Input is never parsed as FTS5 syntax."""

import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

lazy from snowballstemmer import stemmer

from chatagent.text import count_common_prefix, make_excerpt

# Thai, Japanese and Chinese have no spaces between words, so each character is indexed as a term and a word
# is queried as a phrase.
UNSPACED_SCRIPT_RANGES = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
# Not precompiled, which would add 3 ms to startup.
_UNSPACED_CHARACTER_PATTERN = f"[{UNSPACED_SCRIPT_RANGES}]"
_WORD_PATTERN = rf"[{UNSPACED_SCRIPT_RANGES}]+|[^\W_{UNSPACED_SCRIPT_RANGES}]+"
_MAX_TERMS = 32
_STOP_WORDS = frozenset(
    """a an and are as at be by can did do does for from had has have how i in is it me my of on or that the
    there this to was we were what when where which who why will with you your
    а в во вы где да до же за и из или к как какая какой кто ли меня мне мой мы на не о от по с у что это я
    什么 怎么 多少 哪里 是什 可以""".split()
)


def to_indexed_text(text: str) -> str:
    """Return `text` as it is indexed: normalized, with each character of an unspaced script as a term."""
    return text if text.isascii() else re.sub(_UNSPACED_CHARACTER_PATTERN, r" \g<0> ", _normalize_text(text))


def split_words(text: str) -> list[str]:
    """Return up to `_MAX_TERMS` normalized, lowercase words from the first 2,000 characters of `text`."""
    return re.findall(_WORD_PATTERN, _normalize_text(text[:2000]).lower())[:_MAX_TERMS]


def build_all_words_query(text: str) -> str:
    """Return an FTS5 query that requires every word of `text`, for incremental search.

    Each word matches as a prefix, except for ASCII words of one or two characters.
    """
    return " ".join(
        f'"{to_indexed_text(word)}"{"*" * (len(word) > 2 or not word.isascii())}'
        for word in split_words(text)
    )


def build_keyword_queries(question: str) -> list[str]:
    """Return one FTS5 query per keyword of `question`, matching any inflection. Stop words are skipped."""
    return [
        f'"{to_indexed_text(stem)}"'
        + "*" * (len(stem) > 2 and not re.match(_UNSPACED_CHARACTER_PATTERN, stem))
        for stem in _extract_keyword_stems(question)
    ]


def extract_excerpt(text: str, query: str, max_length: int) -> str:
    """Return the span of `text` that `find_best_span` selects, with an ellipsis at each truncated end."""
    return make_excerpt(text, *find_best_span(text, query, max_length))


def find_match_spans(text: str, query: str) -> list[tuple[int, int]]:
    """Return the (start, end) of up to 5,000 words of `text` that `build_all_words_query(query)` matches."""
    patterns = []
    for word in sorted(map(_fold_case_and_accents, split_words(query)), key=len, reverse=True):
        suffix_pattern = (
            r"[^\W_]*" if len(word) > 2 or not word.isascii() else rf"(?![^\W_{UNSPACED_SCRIPT_RANGES}])"
        )
        patterns.append(
            re.escape(word)
            if re.match(_UNSPACED_CHARACTER_PATTERN, word)
            else rf"(?<![^\W_{UNSPACED_SCRIPT_RANGES}]){re.escape(word)}{suffix_pattern}"
        )
    matches = re.finditer("|".join(patterns), _fold_case_and_accents(text)) if patterns else iter(())
    return [match.span() for match in islice(matches, 5000)]


def extract_search_excerpt(text: str, query: str, max_length: int) -> str:
    """Return up to `max_length` characters of `text`, starting shortly before the best match of `query`.

    The best match is an occurrence of the entire query or, failing that, the match that is followed closely
    by the most distinct query words.
    """
    folded_text = _fold_case_and_accents(text)
    folded_query = _fold_case_and_accents(query.strip())
    spans = find_match_spans(text, query)

    def score_match(span_index: int) -> tuple[bool, int]:
        """Return whether the entire query starts at this match, and how many distinct words are nearby."""
        start = spans[span_index][0]
        nearby_prefixes = {
            folded_text[span_start : min(span_end, span_start + 3)]
            for span_start, span_end in spans[span_index : span_index + 12]
            if span_end <= start + max_length // 2
        }
        return folded_text.startswith(folded_query, start), len(nearby_prefixes)

    match_start = spans[max(range(len(spans)), key=score_match)][0] if spans else 0
    start = match_start - max_length // 6 if match_start > max_length // 3 else 0
    return make_excerpt(text, start, start + max_length)


def _fold_case_and_accents(text: str) -> str:
    """Return `text` in lowercase and without accents, preserving every character's offset."""
    if text.isascii():
        return text.lower()
    return text.translate(
        {
            ord(character): unicodedata.normalize("NFKD", character)[0].lower()[0]
            for character in set(text)
            if not "\u3040" <= character <= "\ud7af"
        }
    )


def find_best_span(text: str, query: str, max_length: int) -> tuple[int, int]:
    """Return the (start, end) of the `max_length` characters of `text` with the most keywords of `query`."""
    if len(text) <= max_length:
        return 0, len(text)
    lowered = text.replace("İ", "I").lower().replace("ё", "е")  # Preserves character offsets.
    occurrences = [
        (match.start(), stem)
        for stem in _extract_keyword_stems(query)
        for match in _find_first_occurrences(stem, lowered)
    ]

    def count_stems_from(start: int) -> int:
        return len({stem for offset, stem in occurrences if start <= offset < start + max_length * 3 // 4})

    best_offset = max(sorted(offset for offset, _ in occurrences), key=count_stems_from, default=0)
    start = max(0, min(best_offset - max_length // 4, len(text) - max_length))
    return start, start + max_length


@lru_cache(maxsize=8)
def _extract_keyword_stems(question: str) -> tuple[str, ...]:
    """Return the distinct stems of the words of `question`, without stop words.

    A word of an unspaced script is split into bigrams. Only both ends of a long question are used, since the
    actual question precedes or follows any pasted text.
    """
    sampled_text = question if len(question) <= 2000 else f"{question[:1000]} {question[-1000:]}"
    stems: list[str] = []
    for word in re.findall(_WORD_PATTERN, _normalize_text(sampled_text).lower()):
        terms = (
            [word[index : index + 2] for index in range(max(1, len(word) - 1))]
            if re.match(_UNSPACED_CHARACTER_PATTERN, word)
            else [word]
        )
        stems += [term for term in terms if term not in _STOP_WORDS]
    stems = list(dict.fromkeys(stems))
    selected_stems = (
        stems if len(stems) <= _MAX_TERMS else [*stems[: _MAX_TERMS // 2], *stems[-_MAX_TERMS // 2 :]]
    )
    return tuple(dict.fromkeys(map(_stem_word, selected_stems)))


def _find_first_occurrences(stem: str, text: str) -> Iterator[re.Match[str]]:
    return islice(re.finditer(re.escape(stem), text), 4)


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("ё", "е").replace("Ё", "Е")


def _stem_word(word: str) -> str:
    """Return the Russian or English stem of `word`, or `word` itself if the stem is under 3 characters."""
    stem = stemmer("russian" if "а" <= word[0] <= "я" else "english").stemWord(word)
    # The index has unstemmed words, so the stem must be a prefix of the word.
    stem = word[: count_common_prefix(word, stem)]
    return stem if len(stem) > 2 else word
