"""Convert a search query to regular expressions over stored bytes, to preselect the threads to index."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import chain

from chatagent.storage.fulltext import split_words

_MAX_WORDS, _MAX_WORD_LENGTH = 3, 12


def build_byte_patterns(
    query: str, escape_byte: Callable[[int], str], continuation_byte_pattern: str
) -> list[str]:
    """Return a regular expression over UTF-8 bytes for each of the longest words of `query`.

    Like the search index, the expressions ignore case and accents.

    Args:
        query: The search text.
        escape_byte: Returns the expression that matches one byte, in the database's regex dialect.
        continuation_byte_pattern: The expression that matches any UTF-8 continuation byte.
    """
    # Combining diacritical marks start with the byte 0xCC or 0xCD in UTF-8.
    combining_marks = f"(?:(?:{escape_byte(0xCC)}|{escape_byte(0xCD)}){continuation_byte_pattern})*"

    def build_character_pattern(character: str) -> str:
        forms = {
            character,
            character.upper(),
            *_get_character_variants().get(_get_base_character(character), ()),
        }
        return f"(?:{'|'.join(''.join(map(escape_byte, form.encode())) for form in sorted(forms))})"

    longest_words = sorted(split_words(query), key=len, reverse=True)[:_MAX_WORDS]
    return [
        combining_marks.join(map(build_character_pattern, word[:_MAX_WORD_LENGTH])) for word in longest_words
    ]


def _get_base_character(character: str) -> str:
    return unicodedata.normalize("NFKD", character).lower()[0]


@cache
def _get_character_variants() -> dict[str, set[str]]:
    """Map each base character to its Latin, Greek, Cyrillic and full-width case and accent variants."""
    variants = defaultdict(set)
    for character in map(chr, chain(range(0x30, 0x530), range(0x1E00, 0x1F00), range(0xFF10, 0xFF5B))):
        if character.isalnum():
            variants[_get_base_character(character)].add(character)
    return variants
