"""Separating inline reasoning from a streamed reply's text, and removing a repeated prefix."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from langchain_core.messages import AIMessageChunk

_OPEN_TAG, _CLOSE_TAG = "<think>", "</think>"


class ChunkFilter:
    """A state machine that rewrites the leading chunks of one streamed reply.

    It moves a leading `<think>…</think>` section into `reasoning_content`; a tag anywhere else is ordinary
    text. It then removes the first of `repeated_prefixes` that the text starts with, for a continuation that
    repeats the partial reply. Text that may be the start of a tag or a prefix is buffered.

    Each `_parse_*` method is a state: it consumes the buffer and returns the (text, reasoning) to emit.
    """

    def __init__(self, repeated_prefixes: Sequence[str] = ()) -> None:
        self._repeated_prefixes = repeated_prefixes
        self._buffer = ""
        self._parse_next: Any = self._parse_open_tag

    async def filter_stream(self, stream: AsyncIterator[Any]) -> AsyncIterator[Any]:
        """Yield each chunk of `stream`, rewritten, and then a chunk with any text left in the buffer."""
        async for chunk in stream:
            if self._parse_next is not None and chunk.text:
                self._buffer += chunk.text
                chunk = _replace_chunk_text(chunk, *self._parse_next())
            yield chunk
        if self._buffer:
            is_reasoning = self._parse_next == self._parse_reasoning
            text = "" if is_reasoning else self._strip_repeated_prefix(self._buffer)
            yield _replace_chunk_text(AIMessageChunk(content=""), text, self._buffer * is_reasoning)

    def _parse_open_tag(self) -> tuple[str, str]:
        stripped_text = self._buffer.lstrip()
        if stripped_text.startswith(_OPEN_TAG):
            self._buffer, self._parse_next = stripped_text.removeprefix(_OPEN_TAG), self._parse_reasoning
            return self._parse_reasoning()
        return ("", "") if _OPEN_TAG.startswith(stripped_text) else self._parse_text_start()

    def _parse_reasoning(self) -> tuple[str, str]:
        reasoning, close_tag, remainder = self._buffer.partition(_CLOSE_TAG)
        if close_tag:
            self._buffer, self._parse_next = remainder, self._parse_after_reasoning
            return self._parse_after_reasoning()[0], reasoning
        partial_tag_length = next(
            length for length in reversed(range(len(_CLOSE_TAG))) if reasoning.endswith(_CLOSE_TAG[:length])
        )
        reasoning, self._buffer = (
            reasoning[: len(reasoning) - partial_tag_length],
            reasoning[len(reasoning) - partial_tag_length :],
        )
        return "", reasoning

    def _parse_after_reasoning(self) -> tuple[str, str]:
        self._buffer = self._buffer.lstrip("\r\n")
        return self._parse_text_start() if self._buffer else ("", "")

    def _parse_text_start(self) -> tuple[str, str]:
        self._parse_next, stripped_text = self._parse_text_start, self._buffer.lstrip()
        if any(
            prefix.startswith(stripped_text) and prefix != stripped_text for prefix in self._repeated_prefixes
        ):
            return "", ""
        text, self._buffer, self._parse_next = self._strip_repeated_prefix(self._buffer), "", None
        return text, ""

    def _strip_repeated_prefix(self, text: str) -> str:
        stripped_text = text.lstrip()
        return next(
            (
                stripped_text.removeprefix(prefix)
                for prefix in self._repeated_prefixes
                if stripped_text.startswith(prefix)
            ),
            text,
        )


def _replace_chunk_text(chunk: Any, text: str, reasoning: str) -> Any:
    """Return `chunk` with its text replaced by `text`, and with `reasoning` as its `reasoning_content`."""
    if (text, reasoning) == (chunk.text, ""):
        return chunk
    content: Any = text
    if isinstance(chunk.content, list):
        text_flags = [isinstance(part, str) or part.get("type") == "text" for part in chunk.content]
        first_text_part = chunk.content[text_flags.index(True)]
        content = [
            part for part, is_text_part in zip(chunk.content, text_flags, strict=True) if not is_text_part
        ]
        content.append(text if isinstance(first_text_part, str) else first_text_part | {"text": text})
    additional_kwargs = chunk.additional_kwargs | ({"reasoning_content": reasoning} if reasoning else {})
    return chunk.model_copy(update={"content": content, "additional_kwargs": additional_kwargs})
