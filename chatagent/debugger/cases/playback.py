"""Playback of a case's recorded replies in place of every LangChain model, so that no request is sent.

LangChain's cache would be the public mechanism, but streaming bypasses it. Instead, during a check, stubs
override each model's `_generate` and `_stream` methods. Those are the methods that a model integration
implements, and every other entry point calls them.
"""

import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from langchain_core.language_models import BaseChatModel, BaseLanguageModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import (
    ChatGeneration,
    ChatGenerationChunk,
    ChatResult,
    Generation,
    GenerationChunk,
    LLMResult,
)
from langchain_core.runnables import ensure_config

from chatagent.checkpoint import langgraph_compat
from chatagent.debugger.cases.normalization import CaseNormalizer
from chatagent.debugger.cases.outcome import CaseTurn
from chatagent.errors import ModelFailure
from chatagent.records import Message

_patch_lock = threading.Lock()
# These providers' clients cannot be constructed without an API key, although playback never uses the key.
_API_KEY_VARIABLES = [
    f"{name}_API_KEY"
    for name in "ANTHROPIC AZURE_OPENAI DEEPSEEK FIREWORKS GOOGLE GROQ OPENAI OPENROUTER TOGETHER XAI".split()
]


class MissingRecordedReply(ModelFailure):
    """The graph made a model call for which the case has no recorded reply."""


class _RecordedCall(NamedTuple):
    """A model call in a case, with the path of the node that made it."""

    node: str
    request: Any  # the normalized messages, or None if the request was not recorded
    reply: Mapping[str, Any] | None  # None if the call failed


class Playback:
    """Matches each model call of the current turn to a recorded call, and returns the recorded reply.

    Attributes:
        has_missing_reply: Whether any call had no recorded reply, even if its node caught the error.
    """

    def __init__(self, normalizer: CaseNormalizer, mask_text: Callable[[str], str]) -> None:
        """`mask_text` masks the parts of a message that vary between runs, before prompts are compared."""
        self._normalizer, self._mask_text = normalizer, mask_text
        self._unused_calls: list[_RecordedCall] = []
        self._lock = threading.Lock()
        self.has_missing_reply = False

    def load_turn(self, turn: CaseTurn) -> None:
        """Replace the available replies with the model calls recorded in `turn`."""
        self._unused_calls = [
            _RecordedCall(step["node"], call["request"], call["reply"])
            for step in turn.get("steps", ())
            for call in step.get("model_calls", ())
        ]

    def take_reply(self, prompt: Sequence[BaseMessage], namespace: str) -> AIMessage:
        """Consume and return the recorded reply that best matches `prompt`, for the task in `namespace`.

        Raises:
            MissingRecordedReply: The task's node has no unused recorded call.
            RuntimeError: The matching call failed when it was recorded.
        """
        node = " > ".join(
            langgraph_compat.get_node_names(namespace.split(langgraph_compat.NAMESPACE_SEPARATOR))
        )
        with self._lock:
            # Match by suffix, because the namespace of a `@task` omits its caller.
            calls = [call for call in self._unused_calls if f" > {call.node}".endswith(f" > {node}")]
            if not calls:
                self.has_missing_reply = True
                raise MissingRecordedReply(
                    f"The case has no recorded reply for this model call in {node or 'an unknown node'}."
                )
            best_match = self._find_best_match(calls, prompt)
            # The built-in graph's summary has no recorded request. It stays available, because one recorded
            # reply serves all the calls that produced the summary.
            if best_match.request is not None:
                self._unused_calls = [call for call in self._unused_calls if call is not best_match]
        if (fields := best_match.reply) is None:
            raise RuntimeError("This call of a model failed when it was recorded.")
        return AIMessage(**deepcopy({name: value for name, value in fields.items() if name != "role"}))

    def _find_best_match(self, calls: list[_RecordedCall], prompt: Sequence[BaseMessage]) -> _RecordedCall:
        """Return the call in `calls` whose request equals `prompt`, or else is the most similar.

        Order is not sufficient, because concurrent tasks call models in any order. Equality is not required,
        because the prompt may have changed since the recording.
        """
        calls = [call for call in calls if len(call.request or ()) == len(prompt)] or calls[:1]
        if len(calls) == 1:
            return calls[0]
        request = [self._normalizer.normalize_message(Message.from_langchain(message)) for message in prompt]

        def find_differences(call: _RecordedCall) -> Iterator[tuple[str, str]]:
            pairs = (pair for pair in zip(call.request, request, strict=True) if pair[0] != pair[1])
            masked = (
                (self._mask_text(str(recorded)), self._mask_text(str(actual))) for recorded, actual in pairs
            )
            return (pair for pair in masked if pair[0] != pair[1])

        def score_similarity(call: _RecordedCall) -> float:
            return sum(
                SequenceMatcher(None, recorded, actual).quick_ratio() - 1
                for recorded, actual in find_differences(call)
            )

        equal_calls = (call for call in calls if not any(find_differences(call)))
        return next(equal_calls, None) or max(calls, key=score_similarity)


@contextmanager
def patch_models(playback: Playback) -> Iterator[None]:
    """Make every LangChain chat model and text model reply from `playback` during the block.

    The patch is process-wide, because a node may call a model from a thread that it starts.
    """
    chat_overrides, text_overrides = (
        _build_attribute_overrides(_ChatModelStub(playback)),
        _build_attribute_overrides(_TextModelStub(playback)),
    )

    def get_patched_attribute(model: Any, name: str) -> Any:
        if name in chat_overrides:
            return (chat_overrides if isinstance(model, BaseChatModel) else text_overrides)[name]
        return object.__getattribute__(model, name)

    with _patch_lock:
        BaseLanguageModel.__getattribute__ = get_patched_attribute  # type: ignore[method-assign]
        try:
            yield
        finally:
            del BaseLanguageModel.__getattribute__


@contextmanager
def set_placeholder_api_keys(project_environment: Mapping[str, str]) -> Iterator[None]:
    """Set each missing provider API key variable to a placeholder during the block.

    The variables in `project_environment` are skipped, because loading the graph will set them.
    """
    missing_names = [
        name for name in _API_KEY_VARIABLES if name not in os.environ and name not in project_environment
    ]
    os.environ.update(dict.fromkeys(missing_names, "unused"))
    try:
        yield
    finally:
        for name in missing_names:
            os.environ.pop(name, None)


def _build_attribute_overrides(stub: _ModelStub) -> dict[str, Any]:
    """Return the model attributes that route calls to `stub`, and disable caching and rate limiting."""
    return {
        "_generate": stub.generate_reply,
        "_agenerate": stub.agenerate_reply,
        "_stream": stub.stream_reply,
        "_astream": stub.astream_reply,
        "_stream_chat_model_events": None,
        "_astream_chat_model_events": None,
        "_requires_finish_signal": lambda: False,
        "cache": False,
        "rate_limiter": None,
    }


class _ModelStub(ABC):
    """Replacements for a model's generation and streaming methods, which reply from a `Playback`."""

    def __init__(self, playback: Playback) -> None:
        self._playback = playback

    @abstractmethod
    def generate_reply(
        self, model_input: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Any: ...

    @abstractmethod
    def stream_reply(
        self, model_input: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[Any]: ...

    async def agenerate_reply(
        self, model_input: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Any:
        return self.generate_reply(model_input, stop, run_manager)

    async def astream_reply(
        self, model_input: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        for chunk in self.stream_reply(model_input, stop, run_manager):
            yield chunk

    def _take_reply(self, prompt: Sequence[BaseMessage], run_manager: Any) -> AIMessage:
        # Try both sources: a caller can replace the metadata, and a thread that a node starts has no config.
        namespace = run_manager.metadata.get("langgraph_checkpoint_ns") if run_manager else None
        return self._playback.take_reply(
            prompt, namespace or ensure_config()["configurable"].get("checkpoint_ns", "")
        )


class _ChatModelStub(_ModelStub):
    """The stub for a `BaseChatModel`. It streams the entire reply as one chunk."""

    def generate_reply(
        self, model_input: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._take_reply(model_input, run_manager))])

    def stream_reply(
        self, model_input: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[Any]:
        reply = self._take_reply(model_input, run_manager)
        calls = [{**call, "args": json.dumps(call["args"])} for call in reply.tool_calls]
        call_chunks = [
            tool_call_chunk(name=call["name"], args=call["args"], id=call["id"], index=index)
            for index, call in enumerate(list[Any]([*calls, *reply.invalid_tool_calls]))
        ]
        fields = reply.model_dump(exclude={"type", "tool_calls", "invalid_tool_calls"})
        yield ChatGenerationChunk(
            message=AIMessageChunk(**fields, tool_call_chunks=call_chunks, chunk_position="last")
        )


class _TextModelStub(_ModelStub):
    """The stub for a text completion model. Each prompt is matched as one user message."""

    def generate_reply(
        self, model_input: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> LLMResult:
        replies = (self._take_reply([HumanMessage(prompt)], run_manager) for prompt in model_input)
        return LLMResult(generations=[[Generation(text=reply.text)] for reply in replies])

    def stream_reply(
        self, model_input: Any, stop: Any = None, run_manager: Any = None, **kwargs: Any
    ) -> Iterator[Any]:
        yield GenerationChunk(text=self._take_reply([HumanMessage(model_input)], run_manager).text)
