"""Parses Claude's export: a list of `chat_messages`. Newer exports have parent links, and thus branches."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage

from chatagent.agent.user_messages import create_file_block
from chatagent.interchange.conversation import (
    Conversation,
    ConversationNode,
    derive_content_id,
    parse_timestamp,
    walk_branches,
)
from chatagent.interchange.importers import claude_artifacts
from chatagent.interchange.importers.artifacts import (
    ArtifactEditor,
    ArtifactsById,
    ReplySegment,
    append_segment,
    build_fallback_text,
    join_segments,
)
from chatagent.interchange.importers.optional_fields import coerce_to_dict, filter_dicts, get_string
from chatagent.interchange.markup import CitedSource, format_citation, format_label, join_paragraphs
from chatagent.interchange.skipped_content import SkippedKind

_ROOT_PARENT_ID = "00000000-0000-4000-8000-000000000000"
_TEXT_BLOCK_TYPES = ("text", "voice_note")
_FILE_BLOCK_TYPES = ("document", "image")
_HIDDEN_BLOCK_TYPES = ("token_budget", "injected_prompt_block", "redacted_thinking", "flag")
_WIDGET_TOOL_PATTERN = re.compile(r"_v\d+$")  # as in places_map_display_v0
_WORD_SUFFIX_PATTERN = re.compile(r"[A-Za-z0-9]{0,40}")


def parse_conversation(data: dict[str, Any]) -> Conversation:
    """Convert one conversation object of a Claude export to a `Conversation`.

    A message without a parent link becomes the child of the preceding message.

    Raises:
        ChatError: The parent links form a cycle.
    """
    thread_id = str(data.get("uuid") or derive_content_id(data))
    has_parent_links = any(raw_message.get("parent_message_uuid") for raw_message in data["chat_messages"])
    nodes: list[ConversationNode] = []
    raw_messages: dict[str, dict[str, Any]] = {}
    for index, raw_message in enumerate(data["chat_messages"]):
        node_id = str(raw_message.get("uuid") or derive_content_id([thread_id, index]))
        parent_id = (
            raw_message.get("parent_message_uuid")
            if has_parent_links and "parent_message_uuid" in raw_message
            else nodes and nodes[-1].id
        )
        parent_id = None if parent_id == _ROOT_PARENT_ID else parent_id or None
        nodes.append(ConversationNode(node_id, parent_id, parse_timestamp(raw_message.get("created_at"))))
        raw_messages[node_id] = raw_message
    conversation = Conversation(
        id=thread_id,
        nodes=nodes,
        title=str(data.get("name") or ""),
        head_node_id=data.get("current_leaf_message_uuid"),
        updated_at=parse_timestamp(data.get("updated_at") or data.get("created_at")),
    )
    parser = _ClaudeParser(raw_messages, conversation.skipped_counts)
    walk_branches(conversation.sort_topologically(), ArtifactsById(), parser.parse_node)
    return conversation


class _ClaudeParser:
    """A `walk_branches` visitor that sets the `message` of each node of one conversation."""

    def __init__(self, raw_messages: dict[str, dict[str, Any]], skipped_counts: Counter[SkippedKind]) -> None:
        self._raw_messages, self._skipped_counts = raw_messages, skipped_counts
        self._editor = ArtifactEditor(skipped_counts)

    def parse_node(self, node: ConversationNode, artifacts: ArtifactsById) -> ArtifactsById:
        """Set `node.message` unless the message is empty, and return the branch's artifacts after it."""
        raw_message = self._raw_messages[node.id]
        if raw_message.get("sender") in ("human", "user"):
            node.message = self._parse_prompt(node.id, raw_message)
            return artifacts
        builder = _ReplyBuilder(artifacts, self._editor, self._skipped_counts)
        blocks = filter_dicts(raw_message.get("content"))
        failed_indexes = _find_failed_call_indexes(blocks)
        for index, block in enumerate(blocks):
            builder.add_block(block, has_failed=index in failed_indexes)
        # `text` is only a fallback: it repeats the blocks, with a placeholder for each tool call.
        if not join_segments(builder.segments):
            builder.add_text(raw_message.get("text") or "")
        file_placeholders = self._list_missing_files(raw_message, [])
        text = "\n".join(filter(None, [join_segments(builder.segments), *file_placeholders]))
        reasoning = join_paragraphs(builder.reasoning)
        if text.strip():
            additional_kwargs = {"reasoning_content": reasoning} if reasoning else {}
            node.message = AIMessage(text, id=node.id, additional_kwargs=additional_kwargs)
            fallback_text = build_fallback_text(builder.segments)
            node.fallback_text = fallback_text and "\n".join([fallback_text, *file_placeholders])
        elif reasoning:
            self._skipped_counts[SkippedKind.REASONING] += 1
        return builder.artifacts

    def _parse_prompt(self, node_id: str, raw_message: dict[str, Any]) -> HumanMessage | None:
        """Convert a user message and the extracted text of its attachments. Return None if it is empty."""
        blocks = filter_dicts(raw_message.get("content"))
        known_types = (*_TEXT_BLOCK_TYPES, *_HIDDEN_BLOCK_TYPES, *_FILE_BLOCK_TYPES)
        self._skipped_counts[SkippedKind.UNKNOWN] += sum(
            block.get("type") not in known_types for block in blocks
        )
        text = join_paragraphs(
            get_string(block, "text") for block in blocks if block.get("type") in _TEXT_BLOCK_TYPES
        )
        files = [
            file for file in filter_dicts(raw_message.get("attachments")) if file.get("extracted_content")
        ]
        names = [str(file.get("file_name") or "pasted text") for file in files]
        text = "\n".join(
            filter(None, [text or raw_message.get("text"), *self._list_missing_files(raw_message, names)])
        )
        if not files:
            return HumanMessage(text, id=node_id) if text.strip() else None
        file_blocks = [
            create_file_block(name, file["extracted_content"])
            for name, file in zip(names, files, strict=True)
        ]
        content: list[Any] = [{"type": "text", "text": text or "(attached)"}, *file_blocks]
        return HumanMessage(content, id=node_id, additional_kwargs={"attachments": names})

    def _list_missing_files(self, raw_message: dict[str, Any], included_names: list[str]) -> list[str]:
        """Return a placeholder for each file whose content the export omits, and count the file as skipped.

        The files in `included_names` are excluded, because their text is imported.
        """
        files = filter_dicts(raw_message.get("files") or raw_message.get("files_v2"))
        file_references = [
            file for file in filter_dicts(raw_message.get("attachments")) if not file.get("extracted_content")
        ]
        file_references += [
            block
            for block in filter_dicts(raw_message.get("content"))
            if block.get("type") in _FILE_BLOCK_TYPES
        ]
        ids, names = ({get_string(file, key) for file in files} - {""} for key in ("file_uuid", "file_name"))
        files += [
            file
            for file in file_references
            if get_string(file, "file_uuid") not in ids and _get_file_name(file) not in names
        ]
        missing_files = [file for file in files if _get_file_name(file) not in included_names]
        self._skipped_counts.update(
            SkippedKind.IMAGE if _is_image(file) else SkippedKind.FILE for file in missing_files
        )
        return [format_label("file", _get_file_name(file)) for file in missing_files]


class _ReplyBuilder:
    """An accumulator for the segments, reasoning and artifact changes of one reply."""

    def __init__(
        self, artifacts: ArtifactsById, editor: ArtifactEditor, skipped_counts: Counter[SkippedKind]
    ) -> None:
        self.artifacts, self._editor, self._skipped_counts = artifacts, editor, skipped_counts
        self.segments: list[ReplySegment] = []
        self.reasoning: list[str] = []

    def add_block(self, block: dict[str, Any], has_failed: bool) -> None:
        """Add a content block. `has_failed` is whether it is a tool call whose result is an error."""
        block_type = block.get("type")
        if block_type in _TEXT_BLOCK_TYPES:
            self.add_text(_insert_citations(block))
        elif block_type == "thinking":
            summaries = (get_string(item, "summary") for item in filter_dicts(block.get("summaries")))
            self.reasoning.append(get_string(block, "thinking") or join_paragraphs(summaries))
        elif block_type == "tool_use":
            self._add_tool_call(block, has_failed)
        elif block_type == "tool_result":
            self._append_to_reasoning(block)
            self._add_outputs(filter_dicts(block.get("content")))
        elif block_type not in (*_HIDDEN_BLOCK_TYPES, *_FILE_BLOCK_TYPES):
            self._skipped_counts[SkippedKind.UNKNOWN] += 1

    def add_text(self, text: str) -> None:
        """Add reply text, extracting its inline artifact and reasoning tags."""
        self.artifacts, segments, reasoning = claude_artifacts.parse_inline_tags(self.artifacts, text)
        self.segments += segments
        self.reasoning += reasoning

    def _add_tool_call(self, block: dict[str, Any], has_failed: bool) -> None:
        """Add the artifact that a tool call writes. Record edits and all other calls in the reasoning."""
        tool_name, arguments = get_string(block, "name"), coerce_to_dict(block.get("input"))
        artifact_change = (
            None
            if has_failed
            else claude_artifacts.apply_tool_call(self.artifacts, tool_name, arguments, self._editor)
        )
        if artifact_change:
            self.artifacts, segment = artifact_change
            self.segments = append_segment(self.segments, segment)
        elif not has_failed and _WIDGET_TOOL_PATTERN.search(tool_name):
            self._skipped_counts[SkippedKind.WIDGET] += 1
        # An edit's arguments are the only record of the text that it removed.
        if not artifact_change or artifact_change[1].repeats_earlier_text:
            self._append_to_reasoning(block)

    def _append_to_reasoning(self, block: dict[str, Any]) -> None:
        """Append the input of a tool call, or the content of a tool result, to the reasoning as JSON."""
        payload = json.dumps(block.get("input") or block.get("content"), ensure_ascii=False)
        self.reasoning.append(f"{block.get('name')}: {payload}")

    def _add_outputs(self, outputs: list[dict[str, Any]]) -> None:
        """Count a tool result's images and generated files as skipped, and add a placeholder per file.

        The export omits files that code generated, such as spreadsheets, unless they are also artifacts.
        """
        self._skipped_counts[SkippedKind.IMAGE] += sum(output.get("type") == "image" for output in outputs)
        for path in (
            get_string(output, "file_path", "name")
            for output in outputs
            if output.get("type") == "local_resource"
        ):
            name = PurePosixPath(path).name  # the result often refers to a copy in another directory
            if not any(artifact_id.endswith(f"/{name}") for artifact_id in self.artifacts):
                self._skipped_counts[SkippedKind.FILE] += 1
                self.segments.append(ReplySegment(format_label("file", name)))


def _find_failed_call_indexes(blocks: list[dict[str, Any]]) -> set[int]:
    """Return the indexes in `blocks` of the tool calls whose result is an error.

    Older exports have no call IDs, so a result without an ID belongs to the preceding call.
    """
    indexes_by_call_id: dict[str, int] = {}
    failed_indexes = set()
    for index, block in enumerate(blocks):
        if block.get("type") == "tool_use":
            indexes_by_call_id[""] = indexes_by_call_id[get_string(block, "id")] = index
        elif block.get("is_error") and (call_id := get_string(block, "tool_use_id")) in indexes_by_call_id:
            failed_indexes.add(indexes_by_call_id[call_id])
    return failed_indexes


def _insert_citations(block: dict[str, Any]) -> str:
    """Return the text of `block` with an inline citation after each cited passage."""
    text = get_string(block, "text")
    sources_by_end: dict[int, list[CitedSource]] = defaultdict(list)
    for citation in filter_dicts(block.get("citations")):
        end = citation.get("end_index")
        end = end if isinstance(end, int) and 0 < end <= len(text) else len(text)
        if text[end - 1 : end].isalnum() and (word_suffix := _WORD_SUFFIX_PATTERN.match(text, end)):
            end = word_suffix.end()  # an emoji can shift the offset into a word, so move to its end
        if (source := claude_artifacts.parse_citation_source(citation)) != CitedSource(""):
            sources_by_end[end].append(source)

    def iter_parts() -> Iterator[str]:
        start = 0
        for end, sources in sorted(sources_by_end.items()):
            yield f"{text[start:end]} {format_citation(sources)}"
            start = end
        yield text[start:]

    return "".join(iter_parts())


def _get_file_name(file: dict[str, Any]) -> str:
    return get_string(file, "file_name", "title")


def _is_image(file: dict[str, Any]) -> bool:
    has_image_extension = _get_file_name(file).lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp"))
    return has_image_extension or "image" in (file.get("file_kind"), file.get("type"))
