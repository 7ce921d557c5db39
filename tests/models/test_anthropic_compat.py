"""Tests of each assumption that `anthropic_compat` makes about the installed langchain-anthropic."""

import json

import httpx2
import pytest
from anthropic.types import RawMessageStartEvent, RawMessageStopEvent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessageChunk

from chatagent.models.providers.anthropic_compat import AnthropicChatModel
from chatagent.models.reply_assembly import assemble_reply

START_USAGE = {
    "input_tokens": 60,
    "cache_read_input_tokens": 30,
    "cache_creation_input_tokens": 10,
    "output_tokens": 0,
}


def build_events(start_usage=START_USAGE, final_usage=None):
    """Return the stream events of the reply "hi". By default, only `message_start` counts input tokens."""
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "mock", "content": []}
    return [
        {"type": "message_start", "message": message | {"usage": start_usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}},
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": final_usage or {"output_tokens": 5},
        },
        {"type": "message_stop"},
    ]


async def collect_chunks(model_class, events):
    """Return the chunks that `model_class` streams when an in-process transport responds with `events`."""
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(200, text=body, headers={"content-type": "text/event-stream"})
    )
    async with httpx2.AsyncClient(transport=transport) as client:
        model = model_class(
            model="mock", api_key="none", base_url="http://mock.invalid", http_async_client=client
        )
        return [chunk async for chunk in model.astream("hello")]


async def test_astream_passes_each_event_to_the_private_converter():
    event_types = []

    class RecordingChat(ChatAnthropic):
        def _make_message_chunk_from_anthropic_event(self, event, *args, **kwargs):
            event_types.append(event.type)
            return super()._make_message_chunk_from_anthropic_event(event, *args, **kwargs)

    events = build_events()
    await collect_chunks(RecordingChat, events)
    assert event_types == [event["type"] for event in events]


def test_the_private_converter_returns_an_optional_chunk_and_the_block_start():
    convert_event = ChatAnthropic(model="mock", api_key="none")._make_message_chunk_from_anthropic_event
    start_event, *_, stop_event = build_events()
    chunk, block_start = convert_event(RawMessageStartEvent(**start_event), coerce_content_to_string=True)
    assert isinstance(chunk, AIMessageChunk)
    assert block_start is None
    assert convert_event(RawMessageStopEvent(**stop_event), coerce_content_to_string=True) == (None, None)


async def test_chat_anthropic_ignores_the_input_tokens_of_message_start():
    """If this fails, `anthropic_compat` is no longer needed."""
    chunks = await collect_chunks(ChatAnthropic, build_events())
    assert sum(chunk.usage_metadata["input_tokens"] for chunk in chunks if chunk.usage_metadata) == 0


@pytest.mark.parametrize(
    ("start_usage", "final_usage", "input_tokens", "cache_read", "cache_creation"),
    [
        (START_USAGE, None, 100, 30, 10),
        (START_USAGE, START_USAGE | {"input_tokens": 70, "output_tokens": 5}, 110, 30, 10),
        ({"input_tokens": 60, "output_tokens": 0}, None, 60, 0, 0),
    ],
    ids=["message_start only", "message_delta takes precedence", "no cache counts"],
)
async def test_the_reply_counts_input_tokens_once(
    start_usage, final_usage, input_tokens, cache_read, cache_creation
):
    chunks = await collect_chunks(AnthropicChatModel, build_events(start_usage, final_usage))
    reply = assemble_reply(chunks, "anthropic:mock", "anthropic", allow_empty=False)
    assert reply.usage_metadata == {
        "input_tokens": input_tokens,
        "output_tokens": 5,
        "total_tokens": input_tokens + 5,
        "input_token_details": {"cache_read": cache_read, "cache_creation": cache_creation},
    }
    assert "opening_usage" not in reply.response_metadata


async def test_message_start_may_omit_usage():
    chunks = await collect_chunks(AnthropicChatModel, build_events(start_usage=None))
    assert "".join(chunk.text for chunk in chunks) == "hi"
    assert not any("opening_usage" in chunk.response_metadata for chunk in chunks)
