"""Continuing a truncated reply.

llama.cpp and Ollama support prefill: they continue a partial reply at the end of a request. Most other
servers reject such a request, so the model is prompted to continue and to repeat its last words first. The
repetition is the only way to know whether whitespace belongs between the two parts.
"""

import re

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.messages.ai import add_usage

from chatagent.records import Message

_LAST_WORDS_PATTERN = re.compile(r"(?s)(?<!\S)\S.{0,40}\Z|\S.{0,20}\Z")
_CONTINUE_PROMPT = (
    "Your reply was cut off. Go on with it, and say nothing else. Begin with its last words, which were:"
)


def build_continuation_prompt(
    partial_text: str, supports_prefill: bool
) -> tuple[list[HumanMessage], list[str]]:
    """Return the messages that request the continuation of `partial_text`, and the prefixes to remove.

    The messages are appended to the request; with prefill there are none. The prefixes are the repetitions of
    `partial_text` that the response may start with, for `ChunkFilter`.
    """
    last_words = _LAST_WORDS_PATTERN.search(partial_text[-60:])
    if supports_prefill or not last_words:
        return [], [partial_text.lstrip()] * bool(partial_text.strip())
    return [HumanMessage(f"{_CONTINUE_PROMPT}\n{last_words[0]}")], [partial_text.lstrip(), last_words[0]]


def merge_continuation(partial_reply: AIMessage, continuation: AIMessage) -> AIMessage:
    """Return one reply with the text, reasoning, usage, cost and duration of both parts combined.

    The digest (`seal`) is dropped, because the result is not a reply that the model signed.
    """
    partial_record, continuation_record = (
        Message.from_langchain(partial_reply),
        Message.from_langchain(continuation),
    )
    metadata = {key: value for key, value in continuation.response_metadata.items() if key != "seal"}
    metadata |= {
        key: partial_record.metadata[key]
        for key in ("edited", "given", "picked_from")
        if key in partial_record.metadata
    }
    for key in ("cost", "seconds"):
        if key in metadata:
            metadata[key] += partial_record.metadata.get(key, 0)
    reasoning = "\n\n".join(filter(None, [partial_record.reasoning, continuation_record.reasoning]))
    usages = [usage for usage in (partial_reply.usage_metadata, continuation.usage_metadata) if usage]
    return continuation.model_copy(
        update={
            "content": partial_record.content + continuation_record.content,
            "additional_kwargs": continuation.additional_kwargs
            | ({"reasoning_content": reasoning} if reasoning else {}),
            "response_metadata": metadata,
            "usage_metadata": add_usage(*usages) if len(usages) == 2 else next(iter(usages), None),
        }
    )
