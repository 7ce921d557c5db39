"""The kinds of content that an import omits, and the text that reports their counts."""

from collections.abc import Mapping
from enum import StrEnum

from chatagent.text import pluralize


class SkippedKind(StrEnum):
    """A kind of content that was visible in the source application but is not imported.

    The values are the keys of `ImportResult.left_out`.
    """

    IMAGE = "image"
    AUDIO = "audio"
    VIDEO = "video"
    FILE = "file"
    WIDGET = "widget"
    CITATION = "citation"
    EDIT = "edit"
    USER_EDIT = "user_edit"
    REASONING = "reasoning"
    UNKNOWN = "unknown"
    WITHHELD = "withheld"


# The noun to pluralize and its qualifier, for each kind that is not reported by its value.
_PHRASES = {
    SkippedKind.AUDIO: ("audio clip", ""),
    SkippedKind.CITATION: ("citation", " with no source"),
    SkippedKind.EDIT: ("edit", " that could not be applied"),
    SkippedKind.USER_EDIT: ("canvas edit", " made by the user"),
    SkippedKind.REASONING: ("passage", " of reasoning"),
    SkippedKind.UNKNOWN: ("part", " of an unknown type"),
    SkippedKind.WITHHELD: ("message", " whose full text could restore erased content"),
}


def format_skipped_counts(counts: Mapping[str, int]) -> str:
    """Format the nonzero `counts`, keyed by `SkippedKind` value, as in "2 images, 1 audio clip"."""
    phrases = {kind: _PHRASES.get(kind, (kind.value, "")) for kind in SkippedKind if counts.get(kind)}
    return ", ".join(pluralize(counts[kind], noun) + qualifier for kind, (noun, qualifier) in phrases.items())
