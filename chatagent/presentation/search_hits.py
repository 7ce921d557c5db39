"""Rendering of full-text search results."""

from chatagent.presentation.labels import format_short_date
from chatagent.presentation.spans import Line, Span
from chatagent.records import SearchHit
from chatagent.storage.fulltext import find_match_spans
from chatagent.text import truncate_to_line


def render_search_hit(hit: SearchHit, query: str) -> list[Line]:
    """Return two lines: the hit's thread, role and date, then its snippet with `query` highlighted."""
    line, previous_end = [Span("  ")], 0
    for start, end in find_match_spans(hit.snippet, query):
        line += [Span(hit.snippet[previous_end:start]), Span(hit.snippet[start:end], "match")]
        previous_end = end
    details = Span(f"  {hit.role} · {format_short_date(hit.created_at)}", "dim")
    heading = [Span(truncate_to_line(hit.thread_name, 50), "accent"), details]
    return [heading, [*line, Span(hit.snippet[previous_end:])]]
