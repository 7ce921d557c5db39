"""Encoding a scripted reply as the stream events of each provider API.

Each `stream_*_reply` function yields the events as strings. Some record reasoning in `issued_reasoning`,
which is `ProviderServer.issued_reasoning`.
"""

import json
from dataclasses import dataclass, field

from tests.support.provider_rules import compute_signature


@dataclass
class Reply:
    """A scripted reply of the mock provider server.

    Attributes:
        chunks: The text chunks.
        calls: The tool calls, as `(call_id, name, arguments)` tuples.
        reasoning: The reasoning text, which only reasoning models send.
        finish_reason: The API's own value. "" selects the API's normal finish reason. With None, a Chat
            Completions stream has no finish reason.
        usage: Overrides for the usage fields of a Chat Completions stream.
    """

    chunks: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    reasoning: str = "hmm"
    finish_reason: str | None = ""
    usage: dict = field(default_factory=dict)


def _serialize_arguments(value):
    return value if isinstance(value, str) else json.dumps(value)


def _format_sse_event(event_type, **fields):
    return f"event: {event_type}\ndata: {json.dumps({'type': event_type, **fields})}\n\n"


def stream_openai_reply(request, reply, issued_reasoning):
    model = request["model"]

    def format_event(delta, finish_reason=None, **extra_fields):
        choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
        chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 0, "model": model}
        return f"data: {json.dumps(chunk | {'choices': choices} | extra_fields, ensure_ascii=False)}\n\n"

    yield format_event({"role": "assistant", "content": ""})
    if "deepseek" in model:
        yield from (
            format_event({"reasoning_content": character, "content": None}) for character in reply.reasoning
        )
        issued_reasoning |= {call_id: reply.reasoning for call_id, _, _ in reply.calls}
    if "router" in model:
        for part in (*({"text": character} for character in reply.reasoning), {"signature": "signed"}):
            detail = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0, **part}
            yield format_event({"reasoning": part.get("text"), "reasoning_details": [detail]})
    yield from (format_event({"content": chunk}) for chunk in reply.chunks)
    for index, (call_id, name, arguments) in enumerate(reply.calls):
        call, arguments_json = {"id": call_id, "type": "function"}, _serialize_arguments(arguments)
        if "gemini" in model:  # Gemini sends each tool call in one chunk, without an index.
            signature_fields = (
                {"extra_content": {"google": {"thought_signature": f"signed {call_id}"}}} if not index else {}
            )
            yield format_event(
                {
                    "tool_calls": [
                        call | signature_fields | {"function": {"name": name, "arguments": arguments_json}}
                    ]
                }
            )
        else:
            yield format_event(
                {
                    "tool_calls": [
                        call | {"index": index, "function": {"name": name, "arguments": arguments_json[:3]}}
                    ]
                }
            )
            yield format_event(
                {"tool_calls": [{"index": index, "function": {"arguments": arguments_json[3:]}}]}
            )
    if reply.finish_reason is not None:
        yield format_event({}, reply.finish_reason or ("tool_calls" if reply.calls else "stop"))
    if request.get("stream_options", {}).get("include_usage"):
        usage = {
            "prompt_tokens": 100,
            "completion_tokens": 5,
            "prompt_tokens_details": {"cached_tokens": 40},
        }
        yield format_event(None, usage=usage | reply.usage)
    yield "data: [DONE]\n\n"


def stream_responses_reply(request, reply, issued_reasoning):
    response_index = len(issued_reasoning)
    items = [
        {
            "type": "function_call",
            "id": f"fc_{response_index}_{call_index}",
            "call_id": call_id,
            "name": name,
            "arguments": _serialize_arguments(arguments),
        }
        for call_index, (call_id, name, arguments) in enumerate(reply.calls)
    ]
    if reply.chunks:
        content = [{"type": "output_text", "text": "".join(reply.chunks), "annotations": []}]
        items.insert(
            0, {"type": "message", "id": f"msg_{response_index}", "role": "assistant", "content": content}
        )
    reasoning_item = {"type": "reasoning", "id": f"rs_{response_index}", "summary": []}
    if "reasoning.encrypted_content" in request.get("include", ()):
        reasoning_item["encrypted_content"] = f"sealed {reasoning_item['id']}"
    issued_reasoning[reasoning_item["id"]] = items[0]["id"] if items else None
    response = {
        "id": f"resp_{response_index}",
        "object": "response",
        "created_at": 0,
        "model": request["model"],
        "output": [],
    }
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "status": "in_progress"}

    yield _format_sse_event("response.created", response=response)
    for index, item in enumerate([reasoning_item, *items]):
        item_location = {"output_index": index, "item_id": item["id"]}
        empty_fields = {key: type(item[key])() for key in ("arguments", "content") if key in item}
        initial_item = {
            key: value for key, value in (item | empty_fields).items() if key != "encrypted_content"
        }
        yield _format_sse_event("response.output_item.added", item=initial_item, **item_location)
        if item is reasoning_item and request.get("reasoning", {}).get("summary"):
            part = {"type": "summary_text", "text": ""}
            yield _format_sse_event(
                "response.reasoning_summary_part.added", summary_index=0, part=part, **item_location
            )
            yield _format_sse_event(
                "response.reasoning_summary_text.delta",
                summary_index=0,
                delta=reply.reasoning,
                **item_location,
            )
            reasoning_item["summary"] = [part | {"text": reply.reasoning}]
        elif item["type"] == "message":
            yield from (
                _format_sse_event("response.output_text.delta", content_index=0, delta=chunk, **item_location)
                for chunk in reply.chunks
            )
            yield _format_sse_event(
                "response.output_text.done", content_index=0, text="".join(reply.chunks), **item_location
            )
        elif item["type"] == "function_call":
            yield _format_sse_event(
                "response.function_call_arguments.delta", delta=item["arguments"], **item_location
            )
        yield _format_sse_event("response.output_item.done", item=item, **item_location)
    usage = {"input_tokens": 100, "output_tokens": 5, "total_tokens": 105}
    usage |= {"input_tokens_details": {"cached_tokens": 40}, "output_tokens_details": {"reasoning_tokens": 2}}
    response |= {
        "output": [reasoning_item, *items],
        "usage": usage,
        "status": "incomplete" if reply.finish_reason else "completed",
    }
    details = {"incomplete_details": {"reason": reply.finish_reason}} if reply.finish_reason else {}
    yield _format_sse_event(f"response.{response['status']}", response=response | details)


def stream_anthropic_reply(request, reply, issued_reasoning):
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 5}
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [],
    }
    yield _format_sse_event("message_start", message=message | {"usage": usage})
    thinking_deltas = [
        {"type": "thinking_delta", "thinking": reply.reasoning},
        {"type": "signature_delta", "signature": compute_signature(request, request["messages"])},
    ]
    blocks = [({"type": "thinking", "thinking": "", "signature": ""}, thinking_deltas)]
    if reply.chunks:
        blocks.append(
            ({"type": "text", "text": ""}, [{"type": "text_delta", "text": chunk} for chunk in reply.chunks])
        )
    for call_id, name, arguments in reply.calls:
        delta = {"type": "input_json_delta", "partial_json": _serialize_arguments(arguments)}
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, [delta]))
    for index, (initial_block, deltas) in enumerate(blocks):
        yield _format_sse_event("content_block_start", index=index, content_block=initial_block)
        yield from (_format_sse_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield _format_sse_event("content_block_stop", index=index)
    stop_reason = reply.finish_reason or ("tool_use" if reply.calls else "end_turn")
    yield _format_sse_event("message_delta", delta={"stop_reason": stop_reason}, usage=usage)
    yield _format_sse_event("message_stop")


def stream_ollama_reply(request, reply, issued_reasoning):
    def format_event(done=False, **message):
        final_fields = {
            "done_reason": reply.finish_reason or "stop",
            "prompt_eval_count": 100,
            "eval_count": 5,
        }
        line = {"model": request["model"], "message": {"role": "assistant", "content": "", **message}}
        return json.dumps(line | {"done": done} | (final_fields if done else {})) + "\n"

    if request.get("think"):
        yield format_event(thinking=reply.reasoning)
    yield from (format_event(content=chunk) for chunk in reply.chunks)
    if reply.calls:
        yield format_event(
            tool_calls=[
                {"function": {"name": name, "arguments": arguments}} for _, name, arguments in reply.calls
            ]
        )
    yield format_event(done=True)
