"""Assembling streamed chunks into a normalized reply that can be stored."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from langchain_core.exceptions import IncompleteStreamError
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    message_chunk_to_message,
)
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.messages.tool import invalid_tool_call

from chatagent.errors import ModelFailure
from chatagent.models.error_translation import translate_error
from chatagent.records import Message
from chatagent.text import sanitize_json_value

# Maps each provider's finish reasons for an incomplete reply to the stored value.
_NORMALIZED_FINISH_REASONS = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length"),
    **dict.fromkeys(("context_exceeded", "model_context_window_exceeded", "model_length"), "context full"),
    **dict.fromkeys(("refusal", "content_filter", "safety"), "declined"),
    **dict.fromkeys(
        ("incomplete", "error", "failed", "pause_turn", "insufficient_system_resource"), "stopped"
    ),
}


def assemble_reply(chunks: Sequence[AIMessage], spec: str, api: str, allow_empty: bool) -> AIMessage:
    """Merge `chunks` into one reply, and repair its content, tool calls and usage.

    An incomplete reply gets the metadata `cut_short`, and its normalized finish reason as `ending`.

    Args:
        chunks: The streamed chunks, or the single message from a model that cannot stream.
        spec: The model's spec, for error messages.
        api: The `ModelCapabilities.api` of the request.
        allow_empty: Whether an empty reply is valid. A continuation is empty if the partial reply was
            truncated just before its end.

    Raises:
        ModelFailure: The reply is empty, or an Ollama stream ended prematurely.
    """
    streamed_chunks = [chunk for chunk in chunks if isinstance(chunk, AIMessageChunk)]
    merged = add_ai_message_chunks(*streamed_chunks) if streamed_chunks else chunks[-1]
    reply = message_chunk_to_message(merged)
    assert isinstance(reply, AIMessage)
    # LangChain completes truncated JSON. Mark such calls as invalid, so that no tool runs with partial
    # arguments, such as half of a file's content.
    truncated_args_by_id = {
        call_chunk["id"]: call_chunk["args"]
        for call_chunk in getattr(merged, "tool_call_chunks", ())
        if not _is_json(call_chunk["args"])
    }
    reply.invalid_tool_calls += [
        invalid_tool_call(name=call["name"], args=truncated_args_by_id[call["id"]], id=call["id"])
        for call in reply.tool_calls
        if call["id"] in truncated_args_by_id
    ]
    reply.tool_calls = [
        sanitize_json_value(call) for call in reply.tool_calls if call["id"] not in truncated_args_by_id
    ]
    reply.content = sanitize_json_value(reply.content)
    # Merging strings with blocks leaves empty parts, which Anthropic rejects.
    if isinstance(reply.content, list):
        reply.content = [_convert_refusal_to_text(part) for part in reply.content if part != ""]
    if api in ("openai", "ollama") and not Message.from_langchain(reply).reasoning:
        _extract_unopened_reasoning(reply)
    reply.additional_kwargs = sanitize_json_value(reply.additional_kwargs)
    reply.additional_kwargs.pop("tool_calls", None)  # a duplicate, which an edit would leave stale

    used_ids = {None, ""}
    calls: list[Any] = [*reply.tool_calls, *reply.invalid_tool_calls]
    for call in calls:  # some servers omit call IDs or repeat them
        call["id"] = uuid.uuid4().hex[:9] if call["id"] in used_ids else call["id"]
        used_ids.add(call["id"])

    metadata = reply.response_metadata
    opening_usage, usage = metadata.pop("opening_usage", None), reply.usage_metadata
    if opening_usage and usage and not usage["input_tokens"]:
        usage.update(opening_usage | {"total_tokens": opening_usage["input_tokens"] + usage["output_tokens"]})
    if api == "ollama" and not metadata.get("done"):  # the other APIs' clients detect this themselves
        raise translate_error(IncompleteStreamError(), spec)
    raw_reasons = (metadata.get(f"{key}_reason") for key in ("normalized_finish", "finish", "stop", "done"))
    finish_reason = next(
        filter(None, (_NORMALIZED_FINISH_REASONS.get(str(reason).lower()) for reason in raw_reasons)), None
    )
    record = Message.from_langchain(reply)
    if not (calls or record.content.strip() or record.media or (allow_empty and not finish_reason)):
        if not record.reasoning.strip():
            problem = "declined to answer" if finish_reason == "declined" else "sent an empty reply"
            reason_suffix = f" ({finish_reason})" if finish_reason not in (None, "declined") else ""
            raise ModelFailure(
                f"{spec} {problem}{reason_suffix}.", "Your message is saved: edit it, or replay to try again."
            )
        finish_reason = finish_reason or "only thought"
    if finish_reason:
        metadata |= {"cut_short": True, "ending": finish_reason}
    return reply


def _extract_unopened_reasoning(reply: AIMessage) -> None:
    """Move the text before an unmatched `</think>` into the reasoning of `reply`, in place.

    Some chat templates write the opening `<think>` themselves, so the reply contains only the closing tag.
    """
    reasoning, close_tag, answer = reply.text.partition("\n</think>\n")
    if close_tag and "<think>" not in reasoning and reasoning.count("```") % 2 == 0:
        reply.content, reply.additional_kwargs["reasoning_content"] = answer.lstrip("\n"), reasoning


def _convert_refusal_to_text(part: Any) -> Any:
    is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {"type": "text", "text": part.get("refusal") or ""} if is_refusal else part


def _is_json(text: str | None) -> bool:
    try:
        json.loads(text or "{}", strict=False)
    except ValueError:
        return False
    return True
