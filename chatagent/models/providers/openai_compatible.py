"""A streaming client for servers that implement the OpenAI Chat Completions API.

`ChatOpenAI` is not used, for three reasons. It drops the fields that these servers add, such as reasoning.
OpenAI's SDK hides the `[DONE]` event, which is the only sign of a complete reply from some servers. And
importing both packages would make startup a third slower.
"""

import asyncio
import json
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any

import httpx2
from langchain_core.exceptions import IncompleteStreamError
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import agenerate_from_stream
from langchain_core.messages import (
    AIMessageChunk,
    BaseMessage,
    convert_to_openai_data_block,
    is_data_content_block,
)
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import ToolCallChunk, tool_call_chunk
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

from chatagent.models.message_adaptation import CALL_SIGNATURES_KEY, REASONING_SIGNATURES_KEY
from chatagent.models.retry import ServerError, post_with_retries
from chatagent.records import ROLE_BY_TYPE
from chatagent.system.event_loop import Job

_MAX_EVENT_BYTES = 50_000_000


class OpenAICompatibleChatModel(BaseChatModel):
    """A chat model for messages from `adapt_request`. A call's keywords become fields of the request body."""

    model: str
    url: str = Field(repr=False, exclude=True)  # may contain a password
    client: httpx2.AsyncClient = Field(repr=False, exclude=True)

    @property
    def _llm_type(self) -> str:
        return "openai-compatible"

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[Any, Any]:
        return self.bind(tools=list(map(convert_to_openai_tool, tools)), **kwargs)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return Job(agenerate_from_stream(self._astream(messages, stop, **kwargs))).result()

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        """Yield the reply's chunks, and then an empty chunk with the usage and the metadata.

        Raises:
            ServerError: The server returned an error status or an error event.
            IncompleteStreamError: The stream ended without a finish reason or `[DONE]`.
        """
        parameters = kwargs.pop("extra_body", {}) | ({"stop": stop} if stop else {})
        body = {
            "model": self.model,
            "messages": list(map(_serialize_message, messages)),
            "stream": True,
            **kwargs,
        }
        base_url, separator, query = self.url.partition("?")  # Azure's URL has the API version in its query
        response = await post_with_retries(
            self.client, f"{base_url}/chat/completions{separator}{query}", body | parameters
        )
        parser = _ChunkParser()
        try:
            events = aiter(httpx2.EventSource(response, _MAX_EVENT_BYTES))
            async for event in events:
                if event.data.strip() == "[DONE]":
                    parser.is_complete = True
                    await _drain_events(events)
                    break
                data = json.loads(event.data or "{}")
                if data.get("error"):
                    raise ServerError("The server sent an error event", data["error"])
                if chunk := parser.parse_chunk(data):
                    yield ChatGenerationChunk(message=chunk)
        finally:
            await response.aclose()
        if not parser.is_complete:
            raise IncompleteStreamError
        yield ChatGenerationChunk(
            message=AIMessageChunk(
                content="",
                usage_metadata=_parse_usage(parser.usage) if parser.usage else None,
                response_metadata=parser.response_metadata,
                additional_kwargs=parser.additional_kwargs,
            )
        )


async def _drain_events(events: AsyncIterator[Any]) -> None:
    """Read the remaining events, for at most 0.2 seconds, so that the connection can be reused."""
    with suppress(TimeoutError, httpx2.HTTPError):
        async with asyncio.timeout(0.2):
            async for _ in events:
                pass


def _serialize_message(message: Any) -> dict[str, Any]:
    """Convert a LangChain message to the Chat Completions format, with its reasoning and signatures."""
    content = message.content
    if isinstance(content, list):
        content = [
            convert_to_openai_data_block(part) if is_data_content_block(part) else part for part in content
        ]
    payload = {"role": ROLE_BY_TYPE[message.type], "content": content}
    if message.type == "tool":
        payload["tool_call_id"] = message.tool_call_id
    if message.type == "ai":
        additional_kwargs = message.additional_kwargs
        wire_keys = {"reasoning_content": "reasoning_content", REASONING_SIGNATURES_KEY: "reasoning_details"}
        payload |= {
            wire_key: additional_kwargs[langchain_key]
            for langchain_key, wire_key in wire_keys.items()
            if langchain_key in additional_kwargs
        }
        if calls := [
            _serialize_tool_call(call, additional_kwargs.get(CALL_SIGNATURES_KEY, {}))
            for call in message.tool_calls
        ]:
            payload |= {"tool_calls": calls, "content": content or None}
    return payload


def _serialize_tool_call(call: dict[str, Any], signatures: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": json.dumps(call["args"], ensure_ascii=False)}
    signature_fields = {"extra_content": signature} if (signature := signatures.get(call["id"])) else {}
    return {"type": "function", "id": call["id"], "function": function, **signature_fields}


def _parse_usage(counts: dict[str, Any]) -> UsageMetadata:
    """Convert a Chat Completions `usage` object to LangChain's `UsageMetadata`."""

    def extract_details(field: str, **wire_keys: str) -> Any:
        details = counts.get(field) or {}
        return {
            langchain_key: details[wire_key]
            for langchain_key, wire_key in wire_keys.items()
            if details.get(wire_key) is not None
        }

    input_tokens, output_tokens = counts.get("prompt_tokens") or 0, counts.get("completion_tokens") or 0
    return UsageMetadata(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        total_tokens=counts.get("total_tokens") or input_tokens + output_tokens,
        input_token_details=extract_details(
            "prompt_tokens_details", cache_read="cached_tokens", cache_creation="cache_write_tokens"
        ),
        output_token_details=extract_details("completion_tokens_details", reasoning="reasoning_tokens"),
    )


class _ChunkParser:
    """A parser that converts the events of one streamed reply to message chunks.

    It accumulates usage, metadata and signatures for the final chunk, because LangChain would sum or
    concatenate values that occur in several chunks.
    """

    def __init__(self) -> None:
        self.is_complete = False
        self.usage: dict[str, Any] | None = None
        self.response_metadata: dict[str, Any] = {}
        self.additional_kwargs: dict[str, Any] = {}
        self._call_ids: list[str | None] = []
        self._call_index_by_server_index: dict[object, int] = {}  # Gemini omits the index: its key is None

    def parse_chunk(self, data: dict[str, Any]) -> AIMessageChunk | None:
        """Return the chunk for an event's JSON `data`, or None if it has no text, reasoning or tool call."""
        if usage := data.get("usage"):
            self.usage = usage
            if isinstance(cost := usage.get("cost"), int | float):  # reported by OpenRouter
                self.response_metadata["cost"] = float(cost)
        if "timings" in data:
            self.response_metadata["llama_cpp"] = True
        choice: dict[str, Any] = next(iter(data.get("choices") or ()), {})
        delta = choice.get("delta") or {}
        if choice.get("finish_reason"):
            self.is_complete = True
            self.response_metadata.setdefault("finish_reason", choice["finish_reason"])
        if delta.get("refusal"):
            self.response_metadata["finish_reason"] = "refusal"
        for detail in delta.get("reasoning_details") or ():
            self._merge_reasoning_detail(detail)
        text, reasoning = _split_text_and_reasoning(delta.get("content") or delta.get("refusal") or "")
        for field in ("reasoning_content", "reasoning"):
            if not reasoning and isinstance(delta.get(field), str) and (reasoning := delta[field]):
                self.response_metadata["reasoning_field"] = field
        calls = list(map(self._parse_tool_call_delta, delta.get("tool_calls") or ()))
        if not (text or reasoning or calls):
            return None
        additional_kwargs = {"reasoning_content": reasoning} if reasoning else {}
        return AIMessageChunk(content=text, additional_kwargs=additional_kwargs, tool_call_chunks=calls)

    def _parse_tool_call_delta(self, delta: dict[str, Any]) -> ToolCallChunk:
        """Convert a tool call delta, assigning a unique index and an ID if the server provides none."""
        server_index, call_id, function = (
            delta.get("index"),
            delta.get("id") or None,
            delta.get("function") or {},
        )
        call_index = self._call_index_by_server_index.get(server_index)
        has_other_id = call_id and call_index is not None and call_id != self._call_ids[call_index]
        is_new = call_index is None or (function.get("name") and (server_index is None or has_other_id))
        if call_index is None or is_new:
            call_index = self._call_index_by_server_index[server_index] = len(self._call_ids)
            self._call_ids.append(call_id or uuid.uuid4().hex[:9])
        if signature := delta.get("extra_content"):
            self.additional_kwargs.setdefault(CALL_SIGNATURES_KEY, {})[self._call_ids[call_index]] = signature
        arguments = function.get("arguments")
        return tool_call_chunk(
            name=function.get("name") if is_new else None,
            args=json.dumps(arguments) if isinstance(arguments, dict) else arguments,
            id=self._call_ids[call_index] if is_new else None,
            index=call_index,
        )

    def _merge_reasoning_detail(self, detail: dict[str, Any]) -> None:
        """Accumulate a fragment of `reasoning_details`, OpenRouter's format for signed reasoning."""
        details = self.additional_kwargs.setdefault(REASONING_SIGNATURES_KEY, [])
        last_detail = details[-1] if details else {}
        if "data" in detail or any(last_detail.get(key) != detail.get(key) for key in ("type", "index")):
            details.append(detail)
        else:
            concatenated_fields = {
                key: (last_detail.get(key) or "") + detail[key]
                for key in ("text", "summary")
                if detail.get(key)
            }
            last_detail |= {key: value for key, value in detail.items() if value} | concatenated_fields


def _split_text_and_reasoning(content: Any) -> tuple[str, str]:
    """Return the (text, reasoning) in `content`, which is a list of parts for Mistral's reasoning models."""
    if isinstance(content, str):
        return content, ""
    reasoning_parts = (item for part in content for item in part.get("thinking", ()))
    return "".join(part.get("text", "") for part in content), "".join(
        item.get("text", "") for item in reasoning_parts
    )
