"""Reconstructs Claude's artifacts and files from tool calls or, in older exports, from inline tags."""

import html
import re
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from chatagent.interchange.importers.artifacts import (
    Artifact,
    ArtifactEditor,
    ArtifactsById,
    ReplySegment,
    put_artifact,
)
from chatagent.interchange.importers.optional_fields import coerce_to_dict, filter_dicts, get_string
from chatagent.interchange.markup import CitedSource, deduplicate_sources, format_bullet_list, join_paragraphs

_TAG_PATTERN = re.compile(
    r"<antThinking>(?P<thought>[^<]*)</antThinking>"
    r'|<antArtifact(?P<attributes>(?:\s+\w+="[^"\n]*"){1,20})\s*>(?P<content>.*?)(?:</antArtifact>|\Z)',
    re.DOTALL,
)
_ATTRIBUTE_PATTERN = re.compile(r'\b(\w+)="([^"]*)"')
_LANGUAGES_BY_MEDIA_TYPE = {
    "text/markdown": "markdown",
    "text/html": "html",
    "image/svg+xml": "svg",
    "application/vnd.ant.react": "jsx",
    "application/vnd.ant.mermaid": "mermaid",
}
# The file tools of Claude and of common MCP servers. An MCP tool is exported as "server:name".
_FILE_TOOLS = {
    "create_file", "file_create", "write_file", "write", "str_replace", "edit_file", "edit_block", "edit",
    "str_replace_editor", "str_replace_based_edit_tool",
}  # fmt: skip


def parse_inline_tags(
    artifacts: ArtifactsById, text: str
) -> tuple[ArtifactsById, list[ReplySegment], list[str]]:
    """Split a reply's `text` at its `<antArtifact>` and `<antThinking>` tags.

    Returns:
        The updated artifacts, the segments of the reply, and the content of each `<antThinking>` tag.
    """
    segments, reasoning, start = [], [], 0
    for tag in _TAG_PATTERN.finditer(text):
        segments.append(ReplySegment(text[start : tag.start()].strip()))
        start = tag.end()
        if tag["thought"] is not None:
            reasoning.append(tag["thought"])
            continue
        fields = {name: html.unescape(value) for name, value in _ATTRIBUTE_PATTERN.findall(tag["attributes"])}
        fields |= {"id": fields.get("identifier", ""), "content": tag["content"].strip("\n")}
        artifacts, segment = _write_artifact(artifacts, fields)
        segments.append(segment)
    return artifacts, [*segments, ReplySegment(text[start:].strip() if start else text)], reasoning


def apply_tool_call(
    artifacts: ArtifactsById, tool_name: str, arguments: dict[str, Any], editor: ArtifactEditor
) -> tuple[ArtifactsById, ReplySegment] | None:
    """Apply a tool call that writes or edits an artifact, a file, an HTML widget or a message draft.

    Returns:
        The updated artifacts and the segment to add to the reply, or None for any other call.
    """
    tool_name = tool_name.rpartition(":")[2].lower()
    if tool_name in ("artifacts", "create_artifact"):
        if get_string(arguments, "content"):
            return _write_artifact(artifacts, arguments)
        return _edit_artifact(artifacts, get_string(arguments, "id"), arguments, editor)
    if tool_name in _FILE_TOOLS and (path := get_string(arguments, "path", "file_path")):
        if text := get_string(arguments, "file_text", "content"):
            artifact = Artifact(path, PurePosixPath(path).suffix.removeprefix("."), text)
            return put_artifact(artifacts, path, artifact), ReplySegment(str(artifact), path)
        return _edit_artifact(artifacts, path, arguments, editor)
    if code := get_string(arguments, "widget_code"):
        return artifacts, ReplySegment(str(Artifact(get_string(arguments, "title"), "html", code)), tool_name)
    if tool_name.startswith("message_compose") and (variants := filter_dicts(arguments.get("variants"))):
        drafts = (
            Artifact(get_string(variant, "subject", "label"), "", get_string(variant, "body"))
            for variant in variants
        )
        return artifacts, ReplySegment(join_paragraphs(map(str, drafts)), tool_name)
    return None


def parse_citation_source(citation: dict[str, Any]) -> CitedSource:
    """Return the title and URL of `citation`. Each is "" if it is missing."""
    url = get_string(citation, "url") or get_string(coerce_to_dict(citation.get("details")), "url")
    title = get_string(coerce_to_dict(citation.get("metadata")), "preview_title")
    return CitedSource(title or get_string(citation, "title", "document_title"), url)


def _write_artifact(artifacts: ArtifactsById, fields: dict[str, Any]) -> tuple[ArtifactsById, ReplySegment]:
    """Create or rewrite an artifact. A rewrite that omits the title or language inherits the previous one."""
    artifact_id = get_string(fields, "id")
    previous = (artifacts.get(artifact_id) if artifact_id else None) or Artifact("", "", "")
    language = get_string(fields, "language") or _LANGUAGES_BY_MEDIA_TYPE.get(
        get_string(fields, "type"), previous.language
    )
    artifact = Artifact(get_string(fields, "title") or previous.title, language, fields["content"])
    citations = filter_dicts(fields.get("md_citations"))
    nested_sources = [source for citation in citations for source in filter_dicts(citation.get("sources"))]
    source_list = format_bullet_list(
        "Sources:", deduplicate_sources(map(parse_citation_source, [*citations, *nested_sources]))
    )
    # A segment that lists sources gets a distinct ID, so that a later edit does not replace it.
    segment = ReplySegment(
        join_paragraphs([str(artifact), source_list]),
        f"{artifact_id} and sources" if source_list else artifact_id,
    )
    return put_artifact(artifacts, artifact_id, artifact), segment


def _edit_artifact(
    artifacts: ArtifactsById, artifact_id: str, arguments: dict[str, Any], editor: ArtifactEditor
) -> tuple[ArtifactsById, ReplySegment] | None:
    """Apply the insertion or replacements in `arguments`. Return None for a dry run, or if there are none."""
    if isinstance(line_number := arguments.get("insert_line"), int):
        new_text = get_string(arguments, "insert_text", "new_str")
        return editor.apply_edit(
            artifacts, artifact_id, partial(_insert_after_line, line_number, new_text), new_text
        )
    replacements = [
        (old_text, get_string(edit, "new_str", "new_string", "newText"))
        for edit in filter_dicts(arguments.get("edits")) or [arguments]
        if (old_text := get_string(edit, "old_str", "old_string", "oldText"))
    ]
    if not replacements or arguments.get("dryRun"):
        return None
    transform = partial(
        _apply_replacements, replacements, bool(arguments.get("replace_all")), editor.remaining_characters
    )
    return editor.apply_edit(
        artifacts, artifact_id, transform, join_paragraphs(new_text for _, new_text in replacements)
    )


def _apply_replacements(
    replacements: list[tuple[str, str]], replace_all: bool, max_length: int, text: str
) -> str | None:
    """Apply `(old, new)` literal replacements. Return None if one has no match or exceeds `max_length`."""
    for old_text, new_text in replacements:
        match_count = text.count(old_text) if replace_all else int(old_text in text)
        if not match_count or match_count * len(new_text) > max_length - len(text):
            return None
        text = text.replace(old_text, new_text, match_count)
    return text


def _insert_after_line(line_number: int, new_text: str, text: str) -> str | None:
    """Insert `new_text` after the 1-based `line_number` (0 prepends). Return None if it is out of range."""
    lines = text.split("\n")
    if not 0 <= line_number <= len(lines):
        return None
    return "\n".join([*lines[:line_number], new_text.removesuffix("\n"), *lines[line_number:]])
