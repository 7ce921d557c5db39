"""Parses ChatGPT's export: a `mapping` of nodes linked by `parent`. Newer exports omit `children`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage

from chatagent.interchange.conversation import (
    Conversation,
    ConversationNode,
    derive_content_id,
    parse_timestamp,
    walk_branches,
)
from chatagent.interchange.importers.artifacts import (
    ArtifactsById,
    ReplySegment,
    append_segment,
    build_fallback_text,
    join_segments,
)
from chatagent.interchange.importers.chatgpt_canvas import CanvasTracker, is_failed_result
from chatagent.interchange.importers.chatgpt_widgets import parse_search_results, render_reply, render_widgets
from chatagent.interchange.importers.optional_fields import coerce_to_dict, filter_dicts, get_string
from chatagent.interchange.markup import CitedSource, format_code_block, format_label, join_paragraphs
from chatagent.interchange.skipped_content import SkippedKind

MAX_REASONING_CHARACTERS = 100_000
_HIDDEN_CONTENT_TYPES = {"thoughts", "reasoning_recap", "user_editable_context", "model_editable_context"}


class _BranchState(NamedTuple):
    """The parser state that a node passes to its children.

    ChatGPT exports reasoning, tool calls, tool results and canvas calls as separate nodes. They accumulate in
    `segments` and `reasoning`, and become part of the next reply.
    """

    artifacts: ArtifactsById
    search_results: Mapping[str, CitedSource]  # the current turn's web search results, by result ID
    segments: Sequence[ReplySegment] = ()
    reasoning: str = ""


def parse_conversation(data: dict[str, Any]) -> Conversation:
    """Convert one conversation object of a ChatGPT export to a `Conversation`, with all of its branches.

    Raises:
        ChatError: The parent links form a cycle, or the citations of a reply exceed the message size limit.
    """
    mapping = {str(node_id): node for node_id, node in data["mapping"].items() if isinstance(node, dict)}
    parent_ids = {
        str(child): node_id for node_id, node in mapping.items() for child in node.get("children") or ()
    }
    nodes = [
        ConversationNode(
            node_id,
            node.get("parent") or parent_ids.get(node_id),
            parse_timestamp((node.get("message") or {}).get("create_time")),
        )
        for node_id, node in mapping.items()
    ]
    conversation = Conversation(
        id=str(
            data.get("conversation_id")
            or data.get("id")
            or derive_content_id([data.get("create_time"), next(iter(mapping), "")])
        ),
        nodes=nodes,
        title=str(data.get("title") or ""),
        head_node_id=data.get("current_node"),
        updated_at=parse_timestamp(data.get("update_time") or data.get("create_time")),
    )
    sorted_nodes = conversation.sort_topologically()
    raw_messages = {node_id: node.get("message") or {} for node_id, node in mapping.items()}
    walk_branches(
        sorted_nodes,
        _BranchState({}, {}),
        _ChatGptParser(sorted_nodes, raw_messages, conversation.skipped_counts).parse_node,
    )
    return conversation


class _ChatGptParser:
    """A `walk_branches` visitor that sets the `message` of each node of one conversation."""

    def __init__(
        self,
        nodes: list[ConversationNode],
        raw_messages: dict[str, Any],
        skipped_counts: Counter[SkippedKind],
    ) -> None:
        self._raw_messages, self._skipped_counts = raw_messages, skipped_counts
        self._canvas = CanvasTracker(skipped_counts)
        self._children: dict[str | None, list[dict[str, Any]]] = defaultdict(list)
        for node in nodes:
            self._children[node.parent_id].append(raw_messages[node.id])

    def parse_node(self, node: ConversationNode, branch: _BranchState) -> _BranchState:
        """Set `node.message` if the node is a prompt or completes a reply. Return its children's state."""
        raw_message = self._raw_messages[node.id]
        metadata = raw_message.get("metadata") or {}
        if search_results := parse_search_results(metadata):
            branch = branch._replace(search_results={**branch.search_results, **search_results})
        artifacts, user_artifact_segments = self._canvas.apply_user_changes(branch.artifacts, raw_message)
        branch = self._add_app_report(branch._replace(artifacts=artifacts), metadata)
        if not metadata.get("is_visually_hidden_from_conversation"):
            is_prompt = _get_role(raw_message) in ("user", "system")
            branch = (
                self._parse_prompt(node, branch, user_artifact_segments)
                if is_prompt
                else self._parse_reply_step(node, branch)
            )
        children = self._children.get(node.id, [])
        if not children or any(_get_role(child) == "user" for child in children):  # the turn ends here
            if branch.segments and node.message is None:
                return self._finish_reply(node, branch)
            self._skipped_counts[SkippedKind.REASONING] += bool(branch.reasoning)
        return branch

    def _parse_prompt(
        self, node: ConversationNode, branch: _BranchState, user_artifact_segments: list[ReplySegment]
    ) -> _BranchState:
        """Convert a user or system node, including its quotation, file names and user-created canvases."""
        raw_message = self._raw_messages[node.id]
        content, metadata = raw_message.get("content") or {}, raw_message.get("metadata") or {}
        if _get_content_type(content) in _HIDDEN_CONTENT_TYPES:
            return branch
        text = render_widgets(_extract_text(content, self._skipped_counts))
        files = [file for file in filter_dicts(metadata.get("attachments")) if file.get("name")]
        # An image is both a content part and an attachment, and has already been counted as a part.
        self._skipped_counts[SkippedKind.FILE] += sum(f"//{file.get('id')}]" not in text for file in files)
        text = "\n".join(filter(None, [text, *(format_label("file", file["name"]) for file in files)]))
        quotation = "\n".join(f"> {line}" for line in get_string(metadata, "targeted_reply").splitlines())
        if not (text := join_paragraphs([quotation, text, join_segments(user_artifact_segments)])).strip():
            return branch
        node.message = (HumanMessage if _get_role(raw_message) == "user" else SystemMessage)(text, id=node.id)
        if quotation:
            node.fallback_text = text.removeprefix(quotation).lstrip()
        return _BranchState(branch.artifacts, {}, branch.segments)

    def _parse_reply_step(self, node: ConversationNode, branch: _BranchState) -> _BranchState:
        """Convert an assistant or tool node to a canvas segment, reasoning, or the text that ends a reply."""
        raw_message = self._raw_messages[node.id]
        content, metadata = raw_message.get("content") or {}, raw_message.get("metadata") or {}
        role, recipient = _get_role(raw_message), str(raw_message.get("recipient") or "all")
        if role == "assistant" and recipient.startswith("canmore."):
            tool_result = next((child for child in self._children[node.id] if _get_role(child) == "tool"), {})
            arguments = (
                get_string(content, "text")
                if _get_content_type(content) == "code"
                else _extract_text(content, Counter())
            )
            if arguments and not is_failed_result(tool_result):
                artifacts, segment = self._canvas.apply_tool_call(
                    branch.artifacts, node.id, arguments, tool_result
                )
                return branch._replace(artifacts=artifacts, segments=append_segment(branch.segments, segment))
        self._count_charts(metadata)
        node_skipped_counts: Counter[SkippedKind] = Counter()
        text = _extract_text(content, node_skipped_counts)
        is_generated_image = (
            role == "tool" and _get_content_type(content) == "multimodal_text" and text.startswith("[image")
        )
        if not is_generated_image and (
            role != "assistant" or _get_content_type(content) in _HIDDEN_CONTENT_TYPES or recipient != "all"
        ):
            self._skipped_counts[SkippedKind.IMAGE] += node_skipped_counts[SkippedKind.IMAGE]
            reasoning = f"{branch.reasoning}\n\n{render_widgets(text)}".strip()
            # Keep one character over the limit, so that `_finish_reply` can detect the truncation.
            return branch._replace(reasoning=reasoning[-MAX_REASONING_CHARACTERS - 1 :])
        self._skipped_counts.update(node_skipped_counts)
        if not (text := self._render_text(text, metadata, branch)).strip():
            return branch
        return self._finish_reply(node, branch._replace(segments=[*branch.segments, ReplySegment(text)]))

    def _finish_reply(self, node: ConversationNode, branch: _BranchState) -> _BranchState:
        """Set `node.message` to the accumulated segments and reasoning, and return a state without them."""
        model = (self._raw_messages[node.id].get("metadata") or {}).get("model_slug")
        reasoning = branch.reasoning[-MAX_REASONING_CHARACTERS:]
        self._skipped_counts[SkippedKind.REASONING] += reasoning != branch.reasoning
        node.message = AIMessage(
            join_segments(branch.segments),
            id=node.id,
            additional_kwargs={"reasoning_content": reasoning} if reasoning else {},
            response_metadata={"model_name": str(model)} if model else {},
        )
        node.fallback_text = build_fallback_text(branch.segments)
        return _BranchState(branch.artifacts, branch.search_results)

    def _add_app_report(self, branch: _BranchState, metadata: dict[str, Any]) -> _BranchState:
        """Append the deep research report in an app widget's state. Count any other app widget as skipped."""
        widget_state = coerce_to_dict(coerce_to_dict(metadata.get("chatgpt_sdk")).get("widget_state"))
        if not (report := coerce_to_dict(widget_state.get("report_message"))):
            self._skipped_counts[SkippedKind.WIDGET] += bool(widget_state)
            return branch
        text = _extract_text(coerce_to_dict(report.get("content")), self._skipped_counts)
        segment = ReplySegment(
            self._render_text(text, coerce_to_dict(report.get("metadata")), branch), artifact_id="report"
        )
        return branch._replace(segments=[*branch.segments, segment]) if segment.text.strip() else branch

    def _render_text(self, text: str, metadata: dict[str, Any], branch: _BranchState) -> str:
        """Render the markers in `text` as Markdown, and count its links to sandbox files as skipped."""
        self._skipped_counts[SkippedKind.FILE] += text.count("](sandbox:")
        return render_reply(text, metadata, branch.search_results, self._skipped_counts)

    def _count_charts(self, metadata: dict[str, Any]) -> None:
        """Count the images and interactive visualizations of a code execution as skipped."""
        outputs = filter_dicts(coerce_to_dict(metadata.get("aggregate_result")).get("messages"))
        self._skipped_counts[SkippedKind.IMAGE] += sum(
            output.get("message_type") == "image" for output in outputs
        )
        # A visualization of type "chart" duplicates an image that was counted above.
        visualizations = filter_dicts(metadata.get("ada_visualizations"))
        self._skipped_counts[SkippedKind.WIDGET] += sum(
            visualization.get("type") != "chart" for visualization in visualizations
        )


def _get_role(raw_message: dict[str, Any]) -> Any:
    return (raw_message.get("author") or {}).get("role")


def _get_content_type(content: Any) -> str:
    return str(content.get("content_type") or "") if isinstance(content, dict) else "text"


def _extract_text(content: Any, skipped_counts: Counter[SkippedKind]) -> str:
    """Return the text of a message's `content` or of one part. Count media and unknown parts as skipped."""
    if isinstance(content, str):
        return content
    content_type = _get_content_type(content)
    if content_type == "code":
        return format_code_block(
            str(content.get("text") or ""), str(content.get("language") or ""), min_fence_length=3
        )
    if "audio" in content_type and "asset_pointer" in content_type:  # the transcription is a separate part
        skipped_counts[SkippedKind.AUDIO] += 1
        skipped_counts[SkippedKind.VIDEO] += bool(
            content.get("frames_asset_pointers") or content.get("video_container_asset_pointer")
        )
        return ""
    if "asset_pointer" in content_type:
        media_type = content_type.partition("_asset_pointer")[0].replace("_", " ")
        skipped_counts[
            {"image": SkippedKind.IMAGE, "video container": SkippedKind.VIDEO}.get(
                media_type, SkippedKind.FILE
            )
        ] += 1
        return format_label(media_type, content.get("asset_pointer") or "not exported")
    parts = (
        content.get("parts")
        or content.get("thoughts")
        or [content.get(key) for key in ("text", "content", "result")]
    )
    text = "\n".join(
        filter(None, (_extract_text(part, skipped_counts) for part in parts if isinstance(part, str | dict)))
    )
    if text or content_type in ("", "text", "multimodal_text", "audio_transcription"):
        return text or get_string(content, "summary")  # a reasoning part may have only a summary
    skipped_counts[SkippedKind.UNKNOWN] += 1
    return ""
