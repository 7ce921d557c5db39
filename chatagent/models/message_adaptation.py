"""Adapting stored messages to the format that a model accepts. The stored messages are never modified.

Each message is rebuilt from its text, media and tool calls, which all providers accept. Provider-specific
content, such as signed reasoning, is sent back only to the model that generated it.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    RemoveMessage,
    SystemMessage,
    ToolMessage,
    messages_from_dict,
)

from chatagent.core.reducers import count_leading_system_messages
from chatagent.models.capabilities import ModelCapabilities
from chatagent.records import REASONING_BLOCK_TYPES, Message, load_attachments

# A preview needs no tools. A lazy import would load them, since `dataclass` evaluates the annotations.
if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

# The `additional_kwargs` keys for the signatures from an OpenAI-compatible server. `forget` removes the keys
# that contain "signature".
CALL_SIGNATURES_KEY, REASONING_SIGNATURES_KEY = "call_signatures", "reasoning_signatures"
# The value that Gemini documents for a tool call without a real signature.
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_PLACEHOLDER_REASONING = "(none)"  # Kimi treats empty reasoning as missing
_PLACEHOLDER_REPLY = "(The user went on before I had replied.)"
_PLACEHOLDER_PROMPT = "(The conversation begins.)"
_IMAGE_MIME_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class Adaptation(NamedTuple):
    """One way in which a request differs from the stored messages, because the model requires it.

    Attributes:
        message: The ID of the message that is changed, or before which a message is inserted.
        description: A description of the change, for the request preview.
    """

    message: str
    description: str


@dataclass(frozen=True)
class AdaptedRequest:
    """A request in the format that one model accepts.

    Attributes:
        messages: The adapted messages.
        tools: The tools that are offered.
        model_identity: The model's spec and its server's address.
        omitted_media_count: The number of the prompts' media blocks that were replaced by a text placeholder.
    """

    messages: list[BaseMessage]
    tools: Sequence[BaseTool]
    model_identity: tuple[str, str]
    omitted_media_count: int

    @property
    def starts_with_reply(self) -> bool:
        """Whether the first message after the system prompt is an assistant message."""
        return _find_leading_reply(self.messages) is not None

    def compute_reply_digest(self, reply: AIMessage) -> str:
        """Return a digest of this request and `reply`, to detect later whether either has changed."""
        prefix = _PrefixDigest(self.model_identity, self.tools)
        for message in self.messages:
            prefix.add_message(message)
        return prefix.compute_reply_digest(reply)


def adapt_request(
    history: Sequence[BaseMessage],
    tools: Sequence[BaseTool],
    capabilities: ModelCapabilities,
    model_identity: tuple[str, str],
    notes: str = "",
) -> AdaptedRequest:
    """Build the request for a model from `history`.

    Args:
        history: The messages to send, in which every tool call is followed by its result.
        tools: The tools to offer. If there are none, calls are omitted and results become user messages.
        capabilities: What the model accepts and requires.
        model_identity: The model's spec and its server's address.
        notes: Text to prepend to the last prompt.
    """
    adapter = _MessageAdapter(capabilities, model_identity[0], bool(tools))
    messages = adapter.adapt_history(history)
    if capabilities.needs_cache_control:
        # Only a block can have a cache breakpoint. Convert every message to blocks, so that its format does
        # not change when the breakpoint moves to a later message.
        messages = [
            _replace_content(message, _get_content_blocks(message))
            if message.content and message.type != "system"
            else message
            for message in messages
        ]
    prompt_index = max(
        (index for index, message in enumerate(messages) if message.type == "human"), default=0
    )
    if notes:
        blocks = [_make_text_block(notes), *_get_content_blocks(messages[prompt_index])]
        messages[prompt_index] = _replace_content(
            messages[prompt_index], blocks if capabilities.needs_cache_control else _merge_text_blocks(blocks)
        )
    if capabilities.api in ("openai", "ollama"):
        _restore_reasoning(messages, adapter.own_replies, capabilities)
    elif capabilities.accepts_signed_reasoning:
        _restore_signed_replies(
            messages, adapter.own_replies, _PrefixDigest(model_identity, tools), capabilities
        )
    if capabilities.needs_cache_control:
        # Set a breakpoint at the end of the prefix that the next turn will share, and at a final tool result.
        stable_prefix_end = prompt_index - 1 if notes else prompt_index
        last_breakpoint = len(messages) - 1 if messages[-1].type == "tool" else stable_prefix_end
        for index in {stable_prefix_end, last_breakpoint} - {-1}:
            messages[index] = _add_cache_control(messages[index])
    return AdaptedRequest(messages, tools, model_identity, adapter.omitted_media_count)


def list_adaptations(
    history: Sequence[BaseMessage], capabilities: ModelCapabilities, spec: str, has_tools: bool
) -> list[Adaptation]:
    """Return the changes that `adapt_request` makes to the roles, order and content of `history`."""
    adapter = _MessageAdapter(capabilities, spec, has_tools)
    adapter.adapt_history(history)
    return list(dict.fromkeys(adapter.adaptations))


def build_langchain_message(fields: Mapping[str, Any]) -> BaseMessage:
    """Build the LangChain message that has the stored `fields`."""
    message_type = Message.from_fields(fields).type
    message_type = message_type if message_type in ("human", "ai", "system", "tool", "remove") else "ai"
    if message_type == "remove":
        return RemoveMessage(fields["id"])
    data = {key: value for key, value in fields.items() if key not in ("type", "role")}
    return messages_from_dict([{"type": message_type, "data": data}])[0]


def sanitize_tool_name(name: str) -> str:
    """Return `name` as all providers accept it: 1 to 64 ASCII letters, digits, underscores or hyphens."""
    return re.sub("[^A-Za-z0-9_-]", "_", name)[:64] or "unknown"


class _MessageAdapter:
    """The state of adapting one message history to a model's capabilities.

    Attributes:
        own_replies: The stored replies of this model whose tool call IDs and names were not rewritten, by
            message ID. Only their provider-specific content can be sent back.
        omitted_media_count: The number of the prompts' media blocks that were replaced by a text placeholder.
        adaptations: The changes that were made.
    """

    def __init__(self, capabilities: ModelCapabilities, spec: str, has_tools: bool) -> None:
        self._capabilities, self._spec, self._has_tools = capabilities, spec, has_tools
        self._calls_by_stored_id: dict[str, dict[str, Any]] = {}  # the last reply's adapted calls
        self._used_call_ids: set[str] = set()
        self.own_replies: dict[str | None, AIMessage] = {}
        self.omitted_media_count = 0
        self.adaptations: list[Adaptation] = []

    def adapt_history(self, history: Sequence[BaseMessage]) -> list[BaseMessage]:
        """Return `history` with the roles, order and content that the model accepts."""
        messages = list(self._adapt_messages(list(map(_load_message_attachments, history))))
        if self._capabilities.needs_user_first and (index := _find_leading_reply(messages)) is not None:
            self._record_adaptation(
                messages[index], f'The user message "{_PLACEHOLDER_PROMPT}" is inserted before it.'
            )
            messages.insert(index, HumanMessage(_PLACEHOLDER_PROMPT))
        has_calls_as_text = not self._has_tools and any(message.type == "tool" for message in history)
        return (
            list(self._alternate_roles(messages))
            if self._capabilities.alternates or has_calls_as_text
            else messages
        )

    def _record_adaptation(self, message: BaseMessage, description: str) -> None:
        self.adaptations.append(Adaptation(message.id or "", description))

    def _alternate_roles(self, messages: Sequence[BaseMessage]) -> Iterator[BaseMessage]:
        """Merge consecutive messages of one role, which a removal or a failed turn can leave.

        A placeholder reply is inserted between a tool result and a user message.
        """
        previous_role = ""
        for role, role_group in groupby(messages, key=lambda message: message.type):
            consecutive = list(role_group)
            if (previous_role, role) == ("tool", "human"):
                self._record_adaptation(
                    consecutive[0], f'The assistant message "{_PLACEHOLDER_REPLY}" is inserted before it.'
                )
                yield AIMessage(_PLACEHOLDER_REPLY)
            if role == "tool" or len(consecutive) == 1:
                yield from consecutive
            else:
                for message in consecutive[1:]:
                    self._record_adaptation(
                        message, "It is merged with the previous message, so that roles alternate."
                    )
                blocks = [
                    block
                    for message in consecutive
                    if message.content
                    for block in (_make_text_block("\n\n"), *_get_content_blocks(message))
                ][1:]
                yield consecutive[-1].model_copy(update={"content": _merge_text_blocks(blocks), "id": None})
            previous_role = role

    def _adapt_messages(self, history: Sequence[BaseMessage]) -> Iterator[BaseMessage]:
        """Yield each message of `history` in a role and format that the model accepts."""
        for index, message in enumerate(history):
            if isinstance(message, AIMessage):
                yield from self._adapt_reply(message)
            elif isinstance(message, ToolMessage):
                yield self._adapt_tool_result(message)
            elif message.type != "system":
                yield self._adapt_prompt(message)
            elif self._capabilities.system_role and (index == 0 or not self._capabilities.alternates):
                yield SystemMessage(message.text)
            else:  # most servers accept a system message only at the start
                self._record_adaptation(message, 'It is sent as a user message: "(Instructions: …)".')
                yield HumanMessage(f"(Instructions: {message.text})", id=message.id)

    def _adapt_prompt(self, message: BaseMessage) -> BaseMessage:
        """Return `message` as an unnamed user message with only the blocks that the model accepts."""
        if isinstance(message.content, str):
            is_plain = message.type == "human" and not message.name
            return message if is_plain else HumanMessage(message.content, id=message.id)
        # `content_blocks` converts each provider's media format to LangChain's standard format.
        blocks = [self._adapt_block(message, dict(block)) for block in message.content_blocks]
        return HumanMessage(_merge_text_blocks(blocks), id=message.id)

    def _adapt_block(self, message: BaseMessage, block: dict[str, Any]) -> dict[str, Any]:
        """Return a prompt's content `block`, or a text placeholder if the model does not accept it."""
        block_type, capabilities = block["type"], self._capabilities
        if block_type in ("text", "text-plain") and "text" in block:
            return _make_text_block(block["text"])
        if block.get("base64"):
            is_usable = block_type != "image" or block.get("mime_type") in _IMAGE_MIME_TYPES
        else:
            is_usable = not capabilities.api or (
                capabilities.api != "ollama" and block.get("url", "").startswith("http")
            )
        if is_usable and (
            block_type in capabilities.media or (block_type == "non_standard" and capabilities.media)
        ):
            block.pop("id", None)  # LangChain generates a different ID for every request
            return block["value"] if block_type == "non_standard" else block
        self.omitted_media_count += 1
        label = "attachment" if block_type == "non_standard" else block_type
        self._record_adaptation(message, f'Its {label} is replaced by the note "[{label} left out]".')
        return _make_text_block(f"\n[{label} left out]")

    def _get_text(self, message: BaseMessage) -> str:
        """Return the text of a reply or a tool result, with a placeholder for each media block."""
        record = Message.from_langchain(message)
        placeholders = [f"[{block.get('type')} left out]" for block in record.media]
        for placeholder in placeholders:
            self._record_adaptation(
                message, f'A part that is not text is replaced by the note "{placeholder}".'
            )
        return "\n".join([record.full_text, *placeholders])

    def _adapt_reply(self, message: AIMessage) -> Iterator[BaseMessage]:
        """Yield `message` rebuilt from its text and tool calls, or nothing if neither remains."""
        is_own_reply = message.response_metadata.get("model_name") == self._spec
        all_calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
        # Calls with the same ID share one result, so keep only one of them.
        unique_calls = list({call["id"]: call for call in all_calls}.values())
        calls = [
            self._adapt_tool_call(call, f"{message.id}/{index}", is_own_reply)
            for index, call in enumerate(unique_calls)
        ]
        self._calls_by_stored_id = {
            stored_call["id"]: adapted_call
            for stored_call, adapted_call in zip(unique_calls, calls, strict=True)
        }
        if calls and not self._has_tools:
            self._record_adaptation(
                message, "Its tool calls are omitted, since the model is offered no tools."
            )
        elif changed_fields := [
            key
            for key in ("id", "name", "args")
            if [call[key] for call in calls] != [call[key] for call in all_calls]
        ]:
            self._record_adaptation(
                message, f"These fields of its tool calls are rewritten: {', '.join(changed_fields)}."
            )
        # Providers reject tool calls in a request that offers no tools.
        calls = calls if self._has_tools else []
        text = message.content if isinstance(message.content, str) else self._get_text(message)
        if is_own_reply and [(call["id"], call["name"]) for call in calls] == [
            (call["id"], call["name"]) for call in all_calls
        ]:
            self.own_replies[message.id] = message
        if calls or text.strip():
            yield AIMessage(text if text.strip() else "", id=message.id, tool_calls=calls)

    def _adapt_tool_call(self, call: dict[str, Any], id_seed: str, is_own_reply: bool) -> dict[str, Any]:
        """Return `call` with a valid name and arguments, and if needed a new ID derived from `id_seed`.

        Mistral accepts only IDs of nine alphanumeric characters, and Anthropic rejects duplicate IDs.
        """
        call_id = call["id"]
        if not is_own_reply or call_id in self._used_call_ids:
            call_id = hashlib.sha256(id_seed.encode()).hexdigest()[:9]
        self._used_call_ids.add(call_id)
        arguments = call["args"] if isinstance(call["args"], dict) else {}  # servers reject malformed JSON
        return {
            "type": "tool_call",
            "id": call_id,
            "name": sanitize_tool_name(call["name"] or ""),
            "args": arguments,
        }

    def _adapt_tool_result(self, message: ToolMessage) -> BaseMessage:
        """Return `message` with its call's adapted ID, or as a user message if no tools are offered."""
        call, text = self._calls_by_stored_id[message.tool_call_id], self._get_text(message)
        if not text.strip():
            self._record_adaptation(message, 'Its empty text is sent as "(no output)".')
            text = "(no output)"
        if self._has_tools:
            return ToolMessage(
                text, id=message.id, tool_call_id=call["id"], name=call["name"], status=message.status
            )
        arguments = json.dumps(call["args"], ensure_ascii=False, default=str)
        self._record_adaptation(
            message, f'It is sent as a user message: "(The tool {call["name"]} was run on …)".'
        )
        return HumanMessage(
            f"(The tool {call['name']} was run on {arguments}. It gave: {text})", id=message.id
        )


def _find_leading_reply(messages: Sequence[BaseMessage]) -> int | None:
    """Return the index of the first message after the system prompt, if it is the assistant's."""
    index = count_leading_system_messages(messages)
    return index if index < len(messages) and messages[index].type == "ai" else None


def _restore_reasoning(
    messages: list[BaseMessage], own_replies: dict[str | None, AIMessage], capabilities: ModelCapabilities
) -> None:
    """Add the stored reasoning and signatures to the replies of each turn with tool calls, in place.

    DeepSeek and Kimi reject such a turn without reasoning, and Gemini rejects a tool call without a
    signature. A placeholder is used if a required value is not available.
    """
    needs_reasoning = capabilities.needs_reasoning
    if needs_reasoning is None:
        needs_reasoning = any(
            reply.response_metadata.get("reasoning_field") == "reasoning_content"
            for reply in own_replies.values()
        )
    turn_starts = [index for index, message in enumerate(messages) if message.type == "human" or not index]
    for start, end in zip(turn_starts, [*turn_starts[1:], len(messages)], strict=True):
        replies = [message for message in messages[start:end] if isinstance(message, AIMessage)]
        for reply in replies if any(reply.tool_calls for reply in replies) else ():
            stored_kwargs = own_replies[reply.id].additional_kwargs if reply.id in own_replies else {}
            sent_kwargs = reply.additional_kwargs
            sent_kwargs |= {
                key: stored_kwargs[key]
                for key in (CALL_SIGNATURES_KEY, REASONING_SIGNATURES_KEY)
                if key in stored_kwargs
            }
            if capabilities.api == "ollama":
                sent_kwargs["reasoning_content"] = stored_kwargs.get("reasoning_content")
            elif needs_reasoning:
                sent_kwargs["reasoning_content"] = (
                    stored_kwargs.get("reasoning_content") or _PLACEHOLDER_REASONING
                )
            if capabilities.needs_signatures and reply.tool_calls:
                sent_kwargs.setdefault(
                    CALL_SIGNATURES_KEY, {reply.tool_calls[0]["id"]: _PLACEHOLDER_SIGNATURE}
                )


def _restore_signed_replies(
    messages: list[BaseMessage],
    own_replies: dict[str | None, AIMessage],
    prefix: _PrefixDigest,
    capabilities: ModelCapabilities,
) -> None:
    """Replace each adapted reply with its stored original, in place, if its digest (`seal`) still matches.

    Anthropic rejects a thinking block if anything before it has changed, as after an edit or a trim. The
    OpenAI Responses API needs the original only for replies with tool calls.
    """
    signed_replies = {
        reply_id: reply
        for reply_id, reply in own_replies.items()
        if "seal" in reply.response_metadata and (reply.tool_calls or capabilities.api != "responses")
    }
    for index, message in enumerate(messages if signed_replies else ()):
        reply = signed_replies.get(message.id)
        if reply and reply.response_metadata["seal"] == prefix.compute_reply_digest(reply):
            messages[index] = reply
        prefix.add_message(messages[index])


def _add_cache_control(message: BaseMessage) -> BaseMessage:
    """Return `message` with a cache breakpoint on its last block.

    Anthropic caches a request only up to a breakpoint, and looks up the cache only from a later breakpoint.
    """
    *earlier_blocks, last_block = _get_content_blocks(message)
    if last_block["type"] in REASONING_BLOCK_TYPES:  # a reasoning block cannot have a breakpoint
        return message
    return _replace_content(message, [*earlier_blocks, last_block | {"cache_control": {"type": "ephemeral"}}])


class _PrefixDigest:
    """An incremental hash of a request's prefix: the model's identity, the tools and the messages so far."""

    def __init__(self, model_identity: tuple[str, str], tools: Sequence[BaseTool]) -> None:
        tool_definitions = [(tool.name, tool.description, _get_tool_schema(tool)) for tool in tools]
        self._digest = hashlib.sha256(
            json.dumps([model_identity, tool_definitions], sort_keys=True, default=str).encode()
        )

    def add_message(self, message: BaseMessage) -> None:
        """Extend the prefix with `message`."""
        self._digest.update(_serialize_for_digest(message))

    def compute_reply_digest(self, reply: AIMessage) -> str:
        """Return the digest of the prefix followed by `reply`, without extending the prefix."""
        return hashlib.sha256(self._digest.digest() + _serialize_for_digest(reply)).hexdigest()[:16]


def _serialize_for_digest(message: BaseMessage) -> bytes:
    """Serialize the parts of `message` that a model reads. Cache breakpoints are excluded."""
    blocks = [
        {key: block[key] for key in block.keys() - {"cache_control"}}
        for block in _get_content_blocks(message)
    ]
    tool_fields = [getattr(message, name, None) for name in ("tool_calls", "tool_call_id", "status")]
    return json.dumps([message.type, blocks, tool_fields], sort_keys=True, default=str).encode()


def _get_tool_schema(tool: BaseTool) -> Any:
    return tool.args_schema if isinstance(tool.args_schema, dict) else tool.args


def _make_text_block(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _get_content_blocks(message: BaseMessage) -> list[dict[str, Any]]:
    parts = [message.content] if isinstance(message.content, str) else message.content
    return [_make_text_block(part) if isinstance(part, str) else part for part in parts]


def _load_message_attachments(message: BaseMessage) -> BaseMessage:
    """Return `message` with its attachment data loaded, in a copy that is released with the request."""
    is_plain = isinstance(message.content, str)
    return message if is_plain else _replace_content(message, load_attachments(message.content))


def _replace_content(message: BaseMessage, content: Any) -> BaseMessage:
    return message.model_copy(update={"content": content})


def _merge_text_blocks(parts: list[dict[str, Any]]) -> Any:
    """Merge adjacent text blocks. Return a string if only text remains, as some servers require."""
    blocks: list[dict[str, Any]] = []
    for is_text, group in groupby(parts, key=lambda part: part.get("type") == "text"):
        if not is_text:
            blocks += group
        elif (text := "".join(part["text"] for part in group)).strip():
            blocks.append(_make_text_block(text))
    return (
        "".join(block["text"] for block in blocks)
        if all(block.get("type") == "text" for block in blocks)
        else blocks
    )
