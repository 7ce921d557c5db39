"""Finding the messages that share unusual words with a forgotten text, and so may still reveal it."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from chatagent.history.view import ThreadView
from chatagent.records import FORGOTTEN, Message
from chatagent.storage.fulltext import UNSPACED_SCRIPT_RANGES

_WORD_PATTERN = re.compile(rf"(?=([{UNSPACED_SCRIPT_RANGES}]{{3}}))|([^\W_{UNSPACED_SCRIPT_RANGES}]{{3,}})")
# An alphabetic word that occurs in more messages than this is treated as part of the thread's topic.
_MAX_DOCUMENT_FREQUENCY = 20
_STOP_WORDS = frozenset(
    """about after again all also always and another answer any anything are around ask back because been
    before being best better between both but call called can cannot come could day did does doing done down
    each else even every fine first for forget from get give going good got great had has have hello help her
    here him his how into its just keep know last let like little long look made make many may maybe mean mine
    more most much must name need never new next not note nothing now off okay old once one only other our out
    over own people please put really remember right said same say see she should show some something sorry
    still such sure take tell than thank thanks that the their them then there these they thing things think
    this those though through time too try two under until use used using very want was way well were what
    when where which while who why will with without work would yes yet you your
    без был была были быть вот все где для его если есть еще или как когда кто меня мне мой моя надо нет они
    при так там тебя только тут уже что чтобы это этот""".split()
)


class ResidueMatch(NamedTuple):
    """A message, or the system prompt, that shares unusual words with a forgotten text.

    Attributes:
        id: The message's ID, or "" for the system prompt.
        role: The message's role, or "system prompt".
        position: The 1-based message number at the head, or None if the head does not have the message.
        shared_words: The number of distinct shared words.
    """

    id: str
    role: str
    position: int | None
    shared_words: int


def find_residue_matches(view: ThreadView, texts: Iterable[str]) -> list[ResidueMatch]:
    """Return the messages on any branch that share unusual words with `texts`, most shared words first."""
    unusual_words = find_unusual_words(texts)
    words_by_message: dict[tuple[str, str], set[str]] = {
        ("", "system prompt"): _extract_words(view.settings.system) & unusual_words
    }
    transcript = view.load_stored_snapshot().messages
    for message in (
        *view.reader.iter_all_messages(),
        *(item for item in transcript.items if isinstance(item, Message)),
    ):
        text = " ".join(
            [message.full_text, message.reasoning, *(str(call.args) for call in message.tool_calls)]
        )
        words_by_message.setdefault((message.id, message.role), set()).update(
            _extract_words(text) & unusual_words
        )

    document_frequencies = Counter(word for words in words_by_message.values() for word in words)
    frequent_words = {
        word
        for word, count in document_frequencies.items()
        if count > _MAX_DOCUMENT_FREQUENCY and word.isalpha()
    }
    positions = {message_id: number for number, message_id in enumerate(transcript.ids, 1) if message_id}
    leftovers = [
        ResidueMatch(message_id, role, positions.get(message_id), len(words - frequent_words))
        for (message_id, role), words in words_by_message.items()
    ]
    return sorted(
        (leftover for leftover in leftovers if leftover.shared_words),
        key=lambda leftover: -leftover.shared_words,
    )


def find_unusual_words(texts: Iterable[str]) -> set[str]:
    """Return the words of three or more characters in `texts`, except stop words."""
    return _extract_words(" ".join(texts)) - _STOP_WORDS - _extract_words(FORGOTTEN)


def _extract_words(text: str) -> set[str]:
    """Return the case-folded words in `text`. A script without spaces is split into character trigrams."""
    return {trigram or word for trigram, word in _WORD_PATTERN.findall(text.casefold())}
