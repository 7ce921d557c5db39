"""Detecting whether a typed answer to an interrupt is a rejection.

The match is deliberately broad: a false positive costs one confirmation, but a false negative can run a side
effect.
"""

import re

_MAX_SEARCHED_CHARACTERS = 200  # at each end of a long answer
_ONE_WORD_ANSWERS = frozenset({"n", "f", "0", "n a", "off", "null", "nil", "none", "н", "q", "x"})
_NEGATIVE_WORDS = frozenset(
    """no nope nah naw not never nevermind nvm negative false dont doesnt wont cant cannot shouldnt wouldnt
    cancel cancelled canceled stop halt abort deny denied reject rejected decline declined refuse disagree
    disapprove veto hold wait later skip pause quit exit undo forget wrong mistake
    nein nicht non pas nee nej nei não nao nie hayır нет не отмена стоп ні""".split()
)
# For text without word breaks, and emoji.
_NEGATIVE_PATTERN = re.compile("不|否|别|取消|いいえ|いや|やめ|ない|아니|취소|👎|❌|🚫|⛔|🛑")


def is_negative(text: str) -> bool:
    """Return whether `text` may be intended as a rejection."""
    if len(text) > 2 * _MAX_SEARCHED_CHARACTERS:
        text = f"{text[:_MAX_SEARCHED_CHARACTERS]} {text[-_MAX_SEARCHED_CHARACTERS:]}"
    words = re.findall(r"\w+", re.sub("['’]", "", text).casefold())
    return (
        " ".join(words) in _ONE_WORD_ANSWERS
        or any(word in _NEGATIVE_WORDS or re.fullmatch("n+o+", word) for word in words)
        or bool(_NEGATIVE_PATTERN.search(text))
    )
