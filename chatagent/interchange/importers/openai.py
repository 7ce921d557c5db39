"""Parses the message format of OpenAI's chat API and fine-tuning files."""

import json
import uuid
from typing import Any

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ToolMessage,
    convert_to_messages,
)
from langchain_core.messages.tool import invalid_tool_call, tool_call

from chatagent.errors import ChatError
from chatagent.interchange.conversation import Conversation, ConversationNode, derive_content_id
from chatagent.interchange.importers.optional_fields import coerce_to_dict, get_string, parse_json_or_none

_ROLES = {
    "user": "user", "human": "user",
    "assistant": "assistant", "ai": "assistant",
    "tool": "tool", "function": "tool",
    "system": "system", "developer": "system",
}  # fmt: skip


def parse_conversation(data: dict[str, Any]) -> Conversation:
    """Convert an object with a `messages` list to a `Conversation` with a single branch.

    The thread ID is a hash of the messages. A missing or duplicate message ID is replaced deterministically.

    Raises:
        ChatError: `messages` is not a list, or a message has an invalid role, content or tool call.
    """
    if not isinstance(data["messages"], list):
        raise ChatError("`messages` is not a list.")
    thread_id = derive_content_id(data["messages"])
    nodes: list[ConversationNode] = []
    message_ids: set[str] = set()
    pending_calls: dict[str, str] = {}  # the tool name of each unanswered call of the last reply, by call ID
    for message_number, raw_message in enumerate(data["messages"], 1):
        message = _parse_message(message_number, raw_message, pending_calls)
        if isinstance(message, AIMessage):
            calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
            pending_calls = {call["id"]: call["name"] for call in calls}
        elif isinstance(message, ToolMessage):
            pending_calls.pop(message.tool_call_id, None)
        exported_id = str(raw_message.get("id") or "")
        message.id = (
            exported_id
            if exported_id and exported_id not in message_ids
            else str(uuid.uuid5(uuid.NAMESPACE_OID, f"{thread_id}/{message_number}"))
        )
        message_ids.add(message.id)
        nodes.append(ConversationNode(message.id, nodes[-1].id if nodes else None, message=message))
    return Conversation(thread_id, nodes, title=str(data.get("title") or ""))


def _parse_message(message_number: int, raw_message: Any, pending_calls: dict[str, str]) -> BaseMessage:
    """Convert one message. The 1-based `message_number` is used in errors and in generated call IDs."""
    role = _ROLES.get(str(raw_message.get("role")).strip().lower()) if isinstance(raw_message, dict) else None
    if role is None:
        raise ChatError(f"Message {message_number} has no known `role`.")
    content = raw_message.get("content") or raw_message.get("refusal") or ""
    calls = raw_message.get("tool_calls") or (
        [{"function": raw_message["function_call"]}] if raw_message.get("function_call") else []
    )
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str | list) or not ("content" in raw_message or calls or content):
        raise ChatError(f"Message {message_number} has no text or list of parts as its `content`.")
    if isinstance(content, list):  # the Responses API names text parts `input_text` and `output_text`
        content = [
            part | {"type": "text"}
            if isinstance(part, dict) and str(part.get("type")).endswith("put_text")
            else part
            for part in content
        ]
    fields: dict[str, Any] = {"role": role, "content": content, "name": raw_message.get("name")}
    if role == "tool":
        fields["tool_call_id"] = (
            raw_message.get("tool_call_id")
            or _infer_call_id(raw_message, pending_calls)
            or f"call-{message_number}"
        )
    message = convert_to_messages([fields])[0]
    if isinstance(message, AIMessage):
        for call_number, call in enumerate(calls, 1):
            _add_tool_call(message, call, f"call-{message_number}-{call_number}")
        if reasoning := get_string(raw_message, "reasoning_content", "reasoning"):
            message.additional_kwargs["reasoning_content"] = reasoning
    return message


def _infer_call_id(result: dict[str, Any], pending_calls: dict[str, str]) -> str | None:
    """Return the ID of the first pending call to the function that `result` names, or else of any function.

    A legacy `function` message has a function name but no call ID.
    """
    matching_ids = (
        call_id for call_id, tool_name in pending_calls.items() if tool_name == result.get("name")
    )
    return next(matching_ids, None) or next(iter(pending_calls), None)


def _add_tool_call(reply: AIMessage, call: Any, default_id: str) -> None:
    """Append `call` to `reply.tool_calls`, or to `invalid_tool_calls` if its arguments are not an object."""
    function = coerce_to_dict(call.get("function", call)) if isinstance(call, dict) else {}
    if not (name := get_string(function, "name")):
        raise ChatError("A tool call has no function name.")
    call_id = str(call.get("id") or default_id)
    raw_arguments = function.get("arguments") or function.get("args") or {}
    if isinstance(
        arguments := parse_json_or_none(raw_arguments) if isinstance(raw_arguments, str) else raw_arguments,
        dict,
    ):
        reply.tool_calls.append(tool_call(name=name, args=arguments, id=call_id))
    else:
        error = "Its arguments are not a JSON object."
        reply.invalid_tool_calls.append(
            invalid_tool_call(name=name, args=str(raw_arguments), id=call_id, error=error)
        )
