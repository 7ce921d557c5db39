"""Rendering of the result of checking a recorded case, with its first difference."""

from chatagent.debugger.cases.check_result import CheckResult
from chatagent.debugger.cases.difference import CaseDifference
from chatagent.history.diff import diff_words
from chatagent.presentation.diffs import render_compact_word_diff
from chatagent.presentation.spans import Line, Span
from chatagent.text import escape_controls, pluralize, truncate_to_line


def render_check_result(result: CheckResult) -> list[Line]:
    """Return a status line for the case, followed by its first difference if it has one."""
    path = Span(truncate_to_line(str(result.path), 300), "strong")
    if result.difference is None:
        return [[Span("ok ", "added"), path, Span(f"  {pluralize(result.turn_count, 'turn')}", "dim")]]
    status = Span("updated ", "accent") if result.updated else Span("differs ", "removed")
    return [
        [
            status,
            path,
            Span(f"  turn {result.turn_number} of {result.turn_count}, {result.action_summary}", "dim"),
        ],
        *_format_difference(result.difference),
    ]


def _format_difference(difference: CaseDifference) -> list[Line]:
    return [
        [Span(escape_controls(difference.description))],
        [Span("  "), *render_compact_word_diff(diff_words(difference.before, difference.after))],
    ]
