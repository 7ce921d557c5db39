"""The echo model: a deterministic stub that needs no server, key or download."""

import re
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult

from chatagent.records import NOTES_END, NOTES_START
from chatagent.text import pluralize


class EchoModel(BaseChatModel):
    """A chat model that repeats the last message, after a prefix that identifies the reply as an echo."""

    @property
    def _llm_type(self) -> str:
        return "echo"

    def bind_tools(self, tools: Any, **options: Any) -> Self:
        """Return this model unchanged: it never calls a tool."""
        return self

    def _stream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> Iterator[ChatGenerationChunk]:
        message_count_text = pluralize(sum(message.type != "system" for message in messages), "message")
        prompt = str(messages[-1].text)
        if prompt.startswith(NOTES_START):
            prompt = prompt.partition(NOTES_END)[2]
        # Recorded cases compare this text.
        text = f"echo (no real model, saw {message_count_text}): {prompt}"
        for chunk_text in re.findall(r".{1,2000}", text, re.DOTALL):
            yield ChatGenerationChunk(message=AIMessageChunk(content=chunk_text))

    async def _astream(
        self, messages: list[BaseMessage], *args: Any, **kwargs: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        for chunk in self._stream(messages):
            yield chunk

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return generate_from_stream(self._stream(messages))
