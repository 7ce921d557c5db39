"""A uniform interface to a chat model, which loads it on first use and adapts to server rejections."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, HumanMessage
from langchain_core.tools import BaseTool
from langgraph.constants import TAG_NOSTREAM

from chatagent.config.settings import Settings
from chatagent.errors import ChatError, RequestTooLong
from chatagent.events import Listener, Notice, Spent, ignore_event
from chatagent.models import prices
from chatagent.models.capabilities import (
    ModelCapabilities,
    downgrade_capabilities,
    encode_overrides,
    predict_capabilities,
)
from chatagent.models.chunk_filter import ChunkFilter
from chatagent.models.connection import ModelConnection
from chatagent.models.context_size import LearnedContextSize, infer_context_size, is_context_overflow
from chatagent.models.continuation import build_continuation_prompt
from chatagent.models.error_translation import format_error_detail, get_rejection_text, translate_error
from chatagent.models.message_adaptation import AdaptedRequest, adapt_request
from chatagent.models.providers.parameters import apply_settings, list_unsupported_settings
from chatagent.models.reply_assembly import assemble_reply
from chatagent.models.servers import ProviderTables
from chatagent.models.stream_batching import read_in_batches
from chatagent.models.tokens import estimate_message_tokens, get_input_token_budget
from chatagent.records import Message
from chatagent.text import pluralize

_NO_TOOLS_NOTICE = "{} does not support tools, so none are offered."


class ModelClient:
    """A client that streams replies from one model, and learns its capabilities and context size.

    Args:
        model: A model spec such as "openai:NAME", or a LangChain chat model.
        context_size: The configured context size in tokens, or None to detect it.
        providers: The `[providers.NAME]` tables of the config.

    Attributes:
        connection: The model's server, API key and LangChain chat model.
        spec: The model's spec or, for a LangChain chat model, its name.
        learned_context_size: The context size that was inferred from the server's responses.
    """

    def __init__(
        self,
        model: str | BaseChatModel,
        context_size: int | None = None,
        providers: ProviderTables | None = None,
    ) -> None:
        self.connection = ModelConnection(model, context_size, providers or {})
        self.spec = self.connection.spec
        self._configured_context_size = context_size
        self._predicted_capabilities = predict_capabilities(self.spec, providers or {})
        self._last_capabilities = self._predicted_capabilities  # as of the last accepted request
        self.learned_context_size = LearnedContextSize(
            repr((self.connection.identity, context_size)) if self.connection.server else None
        )
        self._sent_notices: set[str] = set()

    @property
    def context_size(self) -> int | None:
        """The smaller of the declared and learned context sizes, in estimated tokens, or None if unknown.

        Unless it is configured, the declared size is known only after the model is loaded.
        """
        return min(
            filter(None, [self.connection.context_size, self.learned_context_size.value]), default=None
        )

    @property
    def learned_settings(self) -> dict[str, Any]:
        """The context size and capability overrides to store in the state, for an exact request preview."""
        overrides = encode_overrides(self._last_capabilities, self._predicted_capabilities)
        return {
            "context": self.context_size,
            "context_given": self._configured_context_size,
            "abilities": overrides,
        }

    async def generate_reply(
        self,
        messages: Sequence[BaseMessage],
        tools: Sequence[BaseTool],
        settings: Settings,
        listener: Listener = ignore_event,
        on_chunk: Callable[[AIMessageChunk], None] = lambda chunk: None,
        notes: str = "",
    ) -> AIMessage:
        """Stream a reply to `messages`, retrying with downgraded capabilities if the request is rejected.

        Args:
            messages: The request's messages. If the last is a partial reply, the model continues it.
            tools: The tools to offer, if the model accepts tools.
            settings: The source of the request's parameters, such as `temperature`.
            listener: Receives progress, notice and cost events.
            on_chunk: Called with each chunk as it arrives.
            notes: Text to prepend to the last prompt.

        Returns:
            The reply or, after a partial reply, only its continuation.

        Raises:
            RequestTooLong: The request exceeds the context size. `context_size` is tentatively lowered.
            ModelFailure: The model cannot be loaded, the request failed or the reply is empty.
        """
        connection = self.connection
        await connection.load(listener)
        capabilities, error_detail = connection.capabilities, ""
        tried_capabilities = {capabilities}
        while True:
            continuation_prompt, repeated_prefixes = self._prepare_continuation(messages[-1], capabilities)
            request = self._build_request([*messages, *continuation_prompt], tools, capabilities, notes)
            start_time = time.monotonic()
            chunks: list[AIMessageChunk] = []
            try:
                stream = self._open_stream(request, settings, capabilities, listener)
                async with aclosing(stream):
                    async for chunk in ChunkFilter(repeated_prefixes).filter_stream(read_in_batches(stream)):
                        if not chunks:
                            self._record_accepted_request(
                                request, tools, capabilities, error_detail, listener
                            )
                        chunks.append(chunk)
                        on_chunk(chunk)
                break
            except ChatError:
                raise
            except Exception as error:
                has_streamed_text = any(chunk.text for chunk in chunks)
                rejection_text = "" if has_streamed_text else get_rejection_text(error)
                error_detail = format_error_detail(error, connection.api_key)
                if is_context_overflow(rejection_text):
                    sent_messages = [*messages, HumanMessage(notes)]
                    raise self._handle_overflow(rejection_text, error_detail, sent_messages) from None
                has_media = any(Message.from_langchain(message).media for message in request.messages)
                downgraded = downgrade_capabilities(
                    rejection_text, capabilities, bool(request.tools), has_media, request.starts_with_reply
                )
                if downgraded is None or downgraded in tried_capabilities:
                    # Drop the cause: LangGraph stores the exception, and the cause may contain an API key.
                    raise translate_error(error, self.spec, connection.server, connection.api_key) from None
                tried_capabilities.add(capabilities := downgraded)
        reply = assemble_reply(chunks, self.spec, capabilities.api, allow_empty=bool(repeated_prefixes))
        await self._annotate_reply(reply, request, capabilities, time.monotonic() - start_time)
        if cost := reply.response_metadata.get("cost"):
            listener(Spent(cost))
        self._detect_truncated_input(reply, request, listener)
        if request.tools and reply.response_metadata.get("llama_cpp") and await connection.ignores_tools():
            self._last_capabilities = connection.capabilities = replace(connection.capabilities, tools=False)
            self._notify_once(
                _NO_TOOLS_NOTICE.format(self.spec), listener, " Its chat template ignores them."
            )
        return reply

    async def warm_prompt_cache(
        self, messages: Sequence[BaseMessage], tools: Sequence[BaseTool], settings: Settings
    ) -> None:
        """Have a running local model process and cache `messages`, the prefix of the next request.

        The local model's prompt processing is slow. For any other model, this does nothing.
        """
        if self.connection.is_local_server_running:
            capabilities = self.connection.capabilities
            request = self._build_request(messages, tools, capabilities)
            async for _ in self._open_stream(
                request, replace(settings, max_tokens=1), capabilities, ignore_event
            ):
                pass

    async def validate_attachments(self, prompt: Message, listener: Listener) -> None:
        """Raise `ChatError` if `prompt` has images that the model does not accept, or is too long for it."""
        connection = self.connection
        # The local model accepts no images, so do not download it only to reject them.
        if not (prompt.media and connection.is_local):
            await connection.load(listener)
        if prompt.media and (connection.is_local or "image" not in connection.capabilities.media):
            raise ChatError(
                f"{self.spec} does not support images.", "Remove the image, or choose another model."
            )
        prompt_tokens = estimate_message_tokens(prompt)
        if self.context_size and self.exceeds_context(
            prompt_tokens + self.context_size - get_input_token_budget(self.context_size)
        ):
            cause = (
                f"The prompt and its attachments are about {prompt_tokens:,} tokens; "
                f"the context size of {self.spec} is {self.context_size:,}."
            )
            raise ChatError(cause, "Attach fewer or smaller files, or search them with `docs=`.")

    def exceeds_context(self, token_count: int) -> bool:
        """Return whether a request of `token_count` estimated tokens certainly exceeds the context size.

        The estimate can be three times the count of a large tokenizer. Unless the size is configured or the
        model is local, a request within that factor is left for the server to accept or reject.
        """
        is_exact = self._configured_context_size or self.connection.is_local
        return bool(
            self.connection.context_size
            and token_count > self.connection.context_size * (1 if is_exact else 3)
        )

    def _prepare_continuation(
        self, last_message: BaseMessage, capabilities: ModelCapabilities
    ) -> tuple[Sequence[BaseMessage], list[str]]:
        """Return the result of `build_continuation_prompt` if `last_message` is a reply, else empty lists."""
        if last_message.type != "ai":
            return [], []
        partial_reply, supports_prefill = (
            Message.from_langchain(last_message),
            capabilities.supports_prefill,
        )
        if supports_prefill is None:
            supports_prefill = partial_reply.model == self.spec and bool(
                partial_reply.metadata.get("llama_cpp")
            )
        # With prefill, a reasoning model's template would open a reasoning section in the middle of the text.
        return build_continuation_prompt(
            partial_reply.content, supports_prefill and not partial_reply.reasoning
        )

    def _build_request(
        self,
        messages: Sequence[BaseMessage],
        tools: Sequence[BaseTool],
        capabilities: ModelCapabilities,
        notes: str = "",
    ) -> AdaptedRequest:
        """Adapt `messages` to `capabilities`, and decide whether to offer `tools`."""
        # If SmolLM2 is offered tools after a tool result, it calls them endlessly instead of answering.
        must_answer = self.connection.is_small and messages[-1].type == "tool"
        offered_tools = tools if capabilities.tools and not must_answer else ()
        return adapt_request(messages, offered_tools, capabilities, self.connection.identity, notes)

    def _open_stream(
        self, request: AdaptedRequest, settings: Settings, capabilities: ModelCapabilities, listener: Listener
    ) -> Any:
        """Return the chunk stream for `request`. Unsupported settings are omitted, each with a notice."""
        connection = self.connection
        for name in list_unsupported_settings(
            settings, capabilities, connection.profile, connection.model_name
        ):
            self._notify_once(
                f"{self.spec} does not support `{name}` {getattr(settings, name)}, so it was not sent.",
                listener,
            )
            settings = replace(settings, **{name: None})  # type: ignore[arg-type]
        if connection.is_local and settings.temperature is None:
            settings = replace(settings, temperature=0.3)
        chat_model, keywords = apply_settings(
            connection.get_chat_model(capabilities.api), settings, capabilities, connection.context_size
        )
        bound_model = chat_model.bind_tools(request.tools) if request.tools else chat_model
        return bound_model.astream(request.messages, {"tags": [TAG_NOSTREAM]}, **keywords)

    def _record_accepted_request(
        self,
        request: AdaptedRequest,
        tools: Sequence[BaseTool],
        capabilities: ModelCapabilities,
        rejection_detail: str,
        listener: Listener,
    ) -> None:
        """Keep the capabilities and context size that the server accepted, and report what was omitted.

        `rejection_detail` is the error of the previous attempt, or "" if the first attempt was accepted.
        """
        self._last_capabilities = capabilities
        reason = f" Server error: {rejection_detail}." if rejection_detail else ""
        if tools and not capabilities.tools:
            self._notify_once(_NO_TOOLS_NOTICE.format(self.spec), listener, reason)
        if request.omitted_media_count:
            omitted_media = pluralize(request.omitted_media_count, "image or file", "images or files")
            self._notify_once(
                f"{self.spec} was sent a placeholder for {omitted_media} that it does not support.",
                listener,
                reason,
            )
        # The rejection may have been caused by one invalid image, so do not disable media permanently.
        if not re.search("support|unknown", rejection_detail):
            capabilities = replace(capabilities, media=self.connection.capabilities.media)
        self.connection.capabilities = capabilities
        self.learned_context_size.confirm_tentative_size()
        if self.connection.price_sources:
            prices.preload_price_data()

    def _handle_overflow(
        self, error_text: str, rejection_detail: str, messages: Sequence[BaseMessage]
    ) -> RequestTooLong:
        """Tentatively lower the context size that `messages` overflowed, and return the error to raise."""
        estimated_tokens = sum(
            estimate_message_tokens(Message.from_langchain(message)) for message in messages
        )
        self.learned_context_size.tentative_size = max(
            1, min(infer_context_size(error_text, estimated_tokens), self.context_size or estimated_tokens)
        )
        return RequestTooLong(f"The request is too long for {self.spec}: {rejection_detail}.")

    async def _annotate_reply(
        self, reply: AIMessage, request: AdaptedRequest, capabilities: ModelCapabilities, seconds: float
    ) -> None:
        """Add the model's name, the duration, the cost and the prefix digest (`seal`) to the metadata."""
        metadata, connection = reply.response_metadata, self.connection
        metadata |= {"model_name": self.spec, "seconds": round(seconds, 2)}
        if capabilities.api not in ("openai", "ollama") and (
            isinstance(reply.content, list) or reply.additional_kwargs
        ):
            metadata["seal"] = request.compute_reply_digest(reply)
        if reply.usage_metadata and "cost" not in metadata and connection.price_sources:
            cost = await asyncio.to_thread(
                prices.calculate_cost, reply.usage_metadata, connection.model_name, connection.price_sources
            )
            metadata |= {} if cost is None else {"cost": cost}

    def _detect_truncated_input(self, reply: AIMessage, request: AdaptedRequest, listener: Listener) -> None:
        """Lower the context size and send a notice if the server silently truncated the request.

        A word is at least one token, so a token count well below the word count indicates truncation.
        """
        input_tokens = reply.usage_metadata["input_tokens"] if reply.usage_metadata else 0
        if input_tokens < 500:  # no model's context size is this small
            return
        word_count = sum(len(message.text.split()) for message in request.messages)
        if input_tokens < word_count * 0.9:
            cause = (
                f"{self.spec} read only {input_tokens:,} tokens of {word_count:,} words: "
                "its server truncated the request."
            )
            listener(Notice(f"{cause} Later requests are limited to that size; replay this turn."))
            self.learned_context_size.tentative_size = input_tokens
            self.learned_context_size.confirm_tentative_size()

    def _notify_once(self, text: str, listener: Listener, reason: str = "") -> None:
        """Send a notice of `text` followed by `reason`, unless this client has already sent `text`."""
        if text not in self._sent_notices:
            self._sent_notices.add(text)
            listener(Notice(text + reason))
