"""Rendering of message diffs, word diffs and unified diffs."""

from chatagent.history.diff import Diff, DiffEntry, DiffSegment
from chatagent.presentation.spans import Line, Span
from chatagent.records import shorten_message_id
from chatagent.text import escape_controls, escape_for_pager, pluralize, truncate_to_line

_CHANGE_SIGNS = {"added": "+", "removed": "-", "changed": "~"}
_CONTEXT_CHARS = 24


def render_diff_entry(diff: Diff, entry: DiffEntry, effect: str = "") -> Line:
    """Return one line for a changed, added or removed message: its sign, short ID and an excerpt.

    `effect` is an optional label after the ID, such as "upserted" or "appended".
    """
    style = "accent" if entry.kind == "changed" else entry.kind
    short_id = escape_controls(shorten_message_id(entry.id))
    line = [Span(f"{_CHANGE_SIGNS[entry.kind]} {short_id} {effect}{' ' * bool(effect)}", style)]
    segments = diff.diff_entry_words(entry)
    if entry.kind != "changed":
        return [*line, Span(truncate_to_line(segments[0].text, 40) if segments else "")]
    return [*line, *render_compact_word_diff(segments)]


def render_change_summary(diff: Diff, *, first_only: bool = False) -> list[Line]:
    """Return a line for each entry of `diff`, then the message counts before and after.

    With `first_only`, the only entry listed is the first changed message, if there is one.
    """
    entries = [entry for entry in diff.entries if entry.kind == "changed"][:1] if first_only else diff.entries
    lines = [
        render_diff_entry(diff, entry, "upserted" if entry.kind == "changed" else entry.kind)
        for entry in entries
    ]
    return [*lines, [Span(format_message_counts(diff), "dim")]]


def format_message_counts(diff: Diff) -> str:
    """Return the message counts before and after `diff`, as in "4 → 2 messages"."""
    return f"{len(diff.before):,} → {pluralize(len(diff.after), 'message')}"


def render_word_diff(segments: list[DiffSegment]) -> Line:
    """Return the complete text of `segments`, with added and removed words styled."""
    return [_render_segment(kind, text) for kind, text in segments]


def _render_segment(kind: str, text: str) -> Span:
    return Span(text, "" if kind == "same" else f"{kind} word")


def render_compact_word_diff(segments: list[DiffSegment]) -> Line:
    """Return a word diff of the first 40 `segments` on one line, with long segments elided."""
    line = []
    for index, (kind, text) in enumerate(segments[:40]):
        text = escape_for_pager(text).replace("\n", " ").replace("\t", " ")
        if len(text) > (2 * _CONTEXT_CHARS if kind == "same" else 8 * _CONTEXT_CHARS):
            keep_start, keep_end = index > 0 or kind != "same", index < len(segments) - 1 or kind != "same"
            text = f"{text[:_CONTEXT_CHARS] * keep_start}…{text[-_CONTEXT_CHARS:] * keep_end}"
        if kind == "added" and index and segments[index - 1].kind == "removed":
            line.append(Span("→", "dim"))
        line.append(_render_segment(kind, text))
    return line


def render_unified_diff_line(text: str) -> Line:
    """Return one line of a unified diff, styled by its first character."""
    return [Span(escape_controls(text), {"+": "added", "-": "removed", "@": "dim"}.get(text[:1], ""))]
