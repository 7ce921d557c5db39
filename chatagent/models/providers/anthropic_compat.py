"""The only module that relies on private names of langchain-anthropic.

`ChatAnthropic` reads input token counts only from the final `message_delta` event, where some compatible
servers omit them, and has no public hook for stream events. `tests/models/test_anthropic_compat.py` tests
each assumption against the installed version.
"""

from typing import Any

from langchain_anthropic import ChatAnthropic


class AnthropicChatModel(ChatAnthropic):
    """A `ChatAnthropic` that also reports the input token counts of the `message_start` event."""

    def _make_message_chunk_from_anthropic_event(self, event: Any, *args: Any, **kwargs: Any) -> Any:
        """Convert `event`, and add a `message_start` event's counts to the chunk's `opening_usage`."""
        chunk, block_start = super()._make_message_chunk_from_anthropic_event(event, *args, **kwargs)
        if chunk is not None and event.type == "message_start" and (usage := event.message.usage):
            cache_read = usage.cache_read_input_tokens or 0
            cache_creation = usage.cache_creation_input_tokens or 0
            chunk.response_metadata["opening_usage"] = {
                "input_tokens": (usage.input_tokens or 0) + cache_read + cache_creation,
                "input_token_details": {"cache_read": cache_read, "cache_creation": cache_creation},
            }
        return chunk, block_start
