"""Converts the inline markers in ChatGPT's text to Markdown.

ChatGPT displays markers as names, links, citations and cards. A widget is a marker that consists of a kind
and arguments, delimited by private-use characters. The message's metadata may describe a marker:
`content_references` is keyed by the marker's text, and the older `citations` by its offset.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from chatagent.errors import ChatError
from chatagent.interchange.importers.artifacts import Artifact
from chatagent.interchange.importers.optional_fields import (
    coerce_to_dict,
    filter_dicts,
    get_string,
    parse_json_or_none,
)
from chatagent.interchange.markup import (
    CitedSource,
    deduplicate_sources,
    format_bullet_list,
    format_citation,
    format_label,
    join_paragraphs,
)
from chatagent.interchange.skipped_content import SkippedKind
from chatagent.text import MAX_MESSAGE_CHARACTERS

_ARGUMENT_SEPARATOR = "\ue202"
_HIGHLIGHT_PATTERN = re.compile("[\ue203\ue204\ue206]")
_MARKER_PATTERN = re.compile(
    "\ue200(?P<widget>[^\ue200\ue201]*)\ue201"
    "|【[^【】†\n]{1,200}†[^【】]{0,500}】"
    r"|(?:&#8203;)?:{1,2}contentReference\[oaicite:\d+\]\{index=\d+\}"
    r"|(?:file)?cite(?:turn\d+[a-z]+\d+)+"  # some exports strip the private-use characters
)
# Every marker contains one of these, and a substring search is faster than `_MARKER_PATTERN`.
_MARKER_SUBSTRINGS = ("\ue200", "†", "oaicite", "citeturn")
_WRITING_BLOCK_PATTERN = re.compile(r"^:::writing\{(.*)\}[ \t]*\n((?s:.*?))(?:\n:::[ \t]*$|\Z)", re.MULTILINE)
_RESULT_ID_PATTERN = re.compile(r"turn\d+[a-z]+\d+")
_HIDDEN_WIDGET_KINDS = ("entity_metadata", "memcite")
_IMAGE_WIDGET_KINDS = ("i", "image", "image_group")
_LINK_WIDGET_KINDS = ("url", "link", "link_title", "video")


def parse_search_results(metadata: dict[str, Any]) -> dict[str, CitedSource]:
    """Map each result ID that a widget can cite, such as "turn0search1", to its source in `metadata`."""
    return {
        f"turn{ref.get('turn_index')}{ref.get('ref_type')}{ref.get('ref_index')}": _parse_source(entry)
        for group in filter_dicts(metadata.get("search_result_groups"))
        for entry in filter_dicts(group.get("entries"))
        if (ref := coerce_to_dict(entry.get("ref_id")))
    }


def render_reply(
    text: str,
    metadata: dict[str, Any],
    search_results: Mapping[str, CitedSource],
    skipped_counts: Counter[SkippedKind],
) -> str:
    """Convert a reply's markers and writing blocks to Markdown, and append a list of its uncited sources.

    Args:
        text: The raw text of the reply.
        metadata: The raw message's metadata.
        search_results: The sources of the current turn, from `parse_search_results`.
        skipped_counts: Incremented for each image, widget or citation that cannot be rendered.

    Raises:
        ChatError: The rendered markers exceed `MAX_MESSAGE_CHARACTERS`.
    """
    renderer = _MarkerRenderer(text, metadata, search_results, skipped_counts)
    if any(substring in text for substring in _MARKER_SUBSTRINGS):
        text = _MARKER_PATTERN.sub(renderer.render_marker, text)
    text = _strip_highlights(text)
    if ":::writing" in text:
        text = _WRITING_BLOCK_PATTERN.sub(_render_writing_block, text)
    return join_paragraphs([text, format_bullet_list("Sources:", renderer.list_uncited_sources())])


def render_widgets(text: str) -> str:
    """Convert only the widgets in a prompt or in reasoning, where other markers could be literal text."""
    if "\ue200" in text:
        renderer = _MarkerRenderer(text, {}, {}, Counter())
        text = _MARKER_PATTERN.sub(
            lambda match: match[0] if match["widget"] is None else renderer.render_marker(match), text
        )
    return _strip_highlights(text)


def _strip_highlights(text: str) -> str:
    return text if text.isascii() else _HIGHLIGHT_PATTERN.sub("", text)


class _MarkerRenderer:
    """A renderer for the markers of one message, which records the URLs that they cite."""

    def __init__(
        self,
        text: str,
        metadata: dict[str, Any],
        search_results: Mapping[str, CitedSource],
        skipped_counts: Counter[SkippedKind],
    ) -> None:
        self._search_results, self._skipped_counts = search_results, skipped_counts
        self._references = filter_dicts(metadata.get("content_references"))
        self._references_by_marker = {
            _normalize_marker(get_string(reference, "matched_text")): reference
            for reference in self._references
        }
        self._citations = filter_dicts(metadata.get("citations"))
        self._citations_by_offset = _index_citations_by_offset(text, self._citations)
        self._cited_urls: set[str] = set()
        self._character_count = 0

    def render_marker(self, match: re.Match[str]) -> str:
        """Return the Markdown for a match of `_MARKER_PATTERN`, enforcing a limit on the total length."""
        text = self._convert_marker(match)
        self._character_count += len(text)
        # Any number of markers can expand the same large reference.
        if self._character_count > MAX_MESSAGE_CHARACTERS:
            raise ChatError(f"The citations of one reply are over {MAX_MESSAGE_CHARACTERS:,} characters.")
        return text

    def _convert_marker(self, match: re.Match[str]) -> str:
        reference = self._references_by_marker.get(_normalize_marker(match[0]), {})
        kind, *arguments = ("cite" if match["widget"] is None else match["widget"]).split(_ARGUMENT_SEPARATOR)
        sources = deduplicate_sources(
            [*_iter_sources(reference), *_iter_sources(self._citations_by_offset.get(match.start(), {}))]
            or [
                self._search_results[result_id]
                for result_id in _RESULT_ID_PATTERN.findall(match[0])
                if result_id in self._search_results
            ]
        )
        if kind in ("cite", "filecite"):
            citation = self._render_citation(sources, reference)
            needs_space = match.string[match.start() - 1 : match.start()].strip()
            return f" {citation}" if citation and needs_space else citation
        return self._render_widget(kind, arguments, sources, get_string(reference, "alt"))

    def list_uncited_sources(self) -> list[CitedSource]:
        """Return the web sources in the message's metadata that no rendered marker has cited."""
        all_sources = deduplicate_sources(
            source
            for reference in (*self._references, *self._citations)
            for source in _iter_sources(reference)
        )
        return [
            source
            for source in all_sources
            if source.url and _strip_tracking_parameter(source.url) not in self._cited_urls
        ]

    def _render_citation(self, sources: list[CitedSource], reference: dict[str, Any]) -> str:
        """Return the citation of `sources`, falling back to the alt text of `reference`."""
        if sources:
            return format_citation(self._record_cited(sources))
        if not (alt_text := get_string(reference, "alt")) and reference.get("type") != "hidden":
            self._skipped_counts[SkippedKind.CITATION] += 1
        return alt_text

    def _render_widget(
        self, kind: str, arguments: list[str], sources: list[CitedSource], alt_text: str
    ) -> str:
        """Render a non-citation widget. An unsupported `kind` becomes `alt_text` or a placeholder."""
        first_argument = arguments[0] if arguments else ""
        payload = parse_json_or_none(first_argument)
        if kind in _HIDDEN_WIDGET_KINDS:
            return ""
        if kind.endswith("entity") and isinstance(payload, list) and payload:
            return str(payload[1] if len(payload) > 1 else payload[0])  # the list is [type or ID, name, ...]
        if kind in _LINK_WIDGET_KINDS and first_argument:
            return self._render_link(arguments, sources, alt_text)
        if kind == "navlist" and sources:
            return format_bullet_list(
                "" if _RESULT_ID_PATTERN.match(first_argument) else first_argument,
                self._record_cited(sources),
            )
        if kind == "products" and (products := sources or _parse_product_selections(payload)):
            return format_bullet_list("", self._record_cited(products))
        if formula := _extract_formula(payload):
            return f"$${formula}$$"
        self._skipped_counts[SkippedKind.IMAGE if kind in _IMAGE_WIDGET_KINDS else SkippedKind.WIDGET] += 1
        if kind in _IMAGE_WIDGET_KINDS:
            query = payload.get("query") if isinstance(payload, dict) else ""
            return alt_text or format_label(
                "images", ", ".join(map(str, query)) if isinstance(query, list) else query
            )
        return alt_text or format_label("widget", kind)

    def _render_link(self, arguments: list[str], sources: list[CitedSource], alt_text: str) -> str:
        """Render a link to the first URL in `arguments` or `sources`, falling back to plain text."""
        title = "" if _RESULT_ID_PATTERN.fullmatch(arguments[0]) else arguments[0]
        argument_sources = [CitedSource("", argument) for argument in arguments if "://" in argument]
        if targets := self._record_cited([*argument_sources, *sources][:1]):
            return str(CitedSource(title or targets[0].title, targets[0].url))
        if not alt_text:
            self._skipped_counts[SkippedKind.CITATION] += 1
        return alt_text or title

    def _record_cited(self, sources: list[CitedSource]) -> list[CitedSource]:
        """Record the URLs of `sources` as cited, and return `sources`."""
        self._cited_urls.update(_strip_tracking_parameter(source.url) for source in sources)
        return sources


def _normalize_marker(marker: str) -> str:
    """Remove delimiters and zero-width spaces, so that `marker` can be compared with a `matched_text`."""
    return re.sub("[\ue200-\ue206]|&#8203;", "", marker).strip()


def _strip_tracking_parameter(url: str) -> str:
    """Remove the `utm_source` parameter, which ChatGPT appends to only some occurrences of a URL."""
    return re.sub(r"[?&]utm_source=chatgpt\.com$", "", url)


def _index_citations_by_offset(text: str, citations: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Map the offset of each marker in `text` to its entry in `citations`.

    The exported `start_ix` can be wrong, for example after an emoji. If there are as many citations as
    markers, they are paired in order instead.
    """
    citations_by_start = {
        citation["start_ix"]: citation for citation in citations if isinstance(citation.get("start_ix"), int)
    }
    marker_offsets = (
        [match.start() for match in _MARKER_PATTERN.finditer(text) if "†" in match[0]]
        if citations_by_start
        else []
    )
    if len(marker_offsets) == len(citations_by_start):
        return {
            offset: citations_by_start[start]
            for offset, start in zip(marker_offsets, sorted(citations_by_start), strict=True)
        }
    return citations_by_start


def _iter_sources(reference: dict[str, Any]) -> Iterator[CitedSource]:
    """Yield the sources in a content reference or citation, recursively."""
    if reference.get("url") or reference.get("type") == "file":
        yield _parse_source(reference)
    for key in ("metadata", "item", "product"):
        if isinstance(nested := reference.get(key), dict):
            yield from _iter_sources(nested)
    for key in ("items", "fallback_items", "supporting_websites", "sources", "products", "entries"):
        for nested in filter_dicts(reference.get(key)):
            yield from _iter_sources(nested)


def _parse_source(fields: dict[str, Any]) -> CitedSource:
    return CitedSource(
        get_string(fields, "title", "name", "attribution"), get_string(fields, "url", "cloud_doc_url")
    )


def _parse_product_selections(payload: Any) -> list[CitedSource]:
    """Return the product names in a `products` widget, whose selections are `[ID, name]` pairs."""
    pairs = payload.get("selections") if isinstance(payload, dict) else None
    if not isinstance(pairs, list):
        return []
    return [CitedSource(str(pair[-1])) for pair in pairs if isinstance(pair, list) and pair]


def _extract_formula(payload: Any) -> str:
    """Return the LaTeX source of the math widgets in `payload`, or ""."""
    widgets = payload.items() if isinstance(payload, dict) else ()
    return "".join(
        get_string(coerce_to_dict(fields), "content") for name, fields in widgets if name.startswith("math")
    )


def _render_writing_block(match: re.Match[str]) -> str:
    """Render a `:::writing` block, the inline document of newer exports, as an artifact."""
    title = re.search(r'\b(?:subject|title)="([^"]*)"', match[1])
    return str(Artifact(title[1] if title else "", "markdown", match[2]))
