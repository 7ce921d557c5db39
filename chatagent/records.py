"""Immutable records of messages, checkpoints and threads, usable without importing LangChain."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any, NamedTuple, Protocol, Self

from chatagent.graph_profile import get_graph_profile

FORGOTTEN = "[forgotten]"
PINNED, LEFT_OUT = "pinned", "left out"
# Maps each mark to the stored label of the action that sets it.
MARK_ACTIONS = {PINNED: "pin", LEFT_OUT: "leave out", "": "unmark"}
# These delimit the notes (recalled messages and retrieved passages) that are prepended to a prompt.
NOTES_START, NOTES_END = "<context>\n", "\n</context>\n\n"
# The stored finish reason of a turn that reached the limit on model calls.
CALL_LIMIT_FINISH_REASON = "too many calls"
MAX_COMPARED_MODELS = 4
SHORT_CHECKPOINT_ID_LENGTH = 7
ROLE_BY_TYPE = {"human": "user", "ai": "assistant", "tool": "tool", "system": "system"}
_TYPE_BY_ROLE = {role: message_type for message_type, role in ROLE_BY_TYPE.items()} | {
    "AIMessageChunk": "ai",
    "function": "tool",
    "developer": "system",
}
REASONING_BLOCK_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_NON_MEDIA_BLOCK_TYPES = {"text", *REASONING_BLOCK_TYPES, "tool_use", "tool_call", "function_call"}


def shorten_message_id(message_id: str) -> str:
    """Return the last 6 characters of `message_id`, which are displayed in place of the full ID."""
    return message_id[-6:]


def fill_missing_ids(message_ids: Sequence[str | None], thread_id: str) -> list[str]:
    """Replace each empty ID with one derived from `thread_id` and its index, stable across checkpoints."""
    if all(message_ids):
        return list(filter(None, message_ids))
    used_ids = set(message_ids)

    def derive_id(index: int) -> str:
        candidates = (
            str(uuid.uuid5(uuid.NAMESPACE_OID, f"{thread_id}/{index}/{attempt}")) for attempt in count()
        )
        return next(candidate for candidate in candidates if candidate not in used_ids)

    return [message_id or derive_id(index) for index, message_id in enumerate(message_ids)]


def shorten_checkpoint_id(checkpoint_id: str) -> str:
    """Return the suffix of `checkpoint_id` for display. The prefix is a timestamp, and so not distinctive."""
    return checkpoint_id[-SHORT_CHECKPOINT_ID_LENGTH:]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call. The last four fields are set only while the call is awaiting approval.

    Attributes:
        id: The call's ID, which its result refers to.
        name: The tool's name.
        args: The tool's arguments.
        preview: A description of the call's effect, such as a diff.
        folder: The directory that the call would act in. The field's name is a key in stored interrupts.
        digest: The hash of the file content that the call would replace, or "".
        warning: A reason for extra caution. A call with a warning needs approval even if `allow` lists the
            tool.
    """

    id: str
    name: str
    args: dict[str, Any]
    preview: str = ""
    folder: str = ""
    digest: str = ""
    warning: str = ""

    @property
    def approval_details(self) -> dict[str, str]:
        """The values that the approval covers, which are compared again before the tool runs."""
        if self.folder:
            return {"folder": self.folder, "digest": self.digest}
        return {"preview": self.preview}

    def to_json(self) -> dict[str, Any]:
        """Return the call's `id`, `name`, `args` and any `warning` as a JSON-compatible dict."""
        warning = {"warning": self.warning} if self.warning else {}
        return {"id": self.id, "name": self.name, "args": self.args, **warning}


class Usage(NamedTuple):
    """The token usage of a reply, as reported by the server, and its cost.

    Attributes:
        input: The number of input tokens.
        cached: The number of input tokens that were read from the provider's prompt cache.
        output: The number of output tokens.
        cost: The cost in US dollars, or None if it is unknown.
    """

    input: int
    cached: int
    output: int
    cost: float | None


class Attachment:
    """A lazy placeholder for the base64 data of an image or another file in a stored message.

    Attributes:
        reference: The value that is stored in the message in place of the data.
        read: Loads the base64 data from the database.
    """

    def __init__(self, reference: bytes, read: Callable[[], str]) -> None:
        self.reference, self.read = reference, read

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Attachment):
            return self.reference == other.reference
        return isinstance(other, str) and self.read() == other


def map_block_values(content: Any, convert: Callable[[Mapping[str, Any], str], Any]) -> Any:
    """Return a copy of message `content` with each leaf value of a dict replaced by `convert(dict, key)`."""
    if isinstance(content, list):
        return [map_block_values(block, convert) for block in content]
    if not isinstance(content, dict):
        return content
    return {
        key: map_block_values(value, convert) if isinstance(value, dict | list) else convert(content, key)
        for key, value in content.items()
    }


def load_attachments(content: Any) -> Any:
    """Return a copy of message `content` with each `Attachment` replaced by its base64 data."""

    def load_value(block: Mapping[str, Any], key: str) -> Any:
        return block[key].read() if isinstance(block[key], Attachment) else block[key]

    return map_block_values(content, load_value)


@dataclass(frozen=True, slots=True)
class Message:
    """A read-only view of a stored message.

    Attributes:
        id: The message's ID.
        type: LangChain's message type: "human", "ai", "tool" or "system".
        content: The message's text, without the text of attached files.
        stored_fields: All fields of the LangChain message, with `Attachment` placeholders for file data.
    """

    id: str
    type: str
    content: str
    stored_fields: Mapping[str, Any] = field(repr=False, hash=False)

    @classmethod
    def from_langchain(cls, message: object) -> Self:
        """Create a message from a LangChain message object, sharing its fields."""
        return cls.from_fields(vars(message))

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Create a message from the fields of a LangChain message.

        Args:
            fields: The fields, such as `vars(message)`. The type is read from `role` or `type`, and is "ai"
                by default.

        Returns:
            A message that refers to `fields` without copying it.
        """
        message_type = fields.get("role") or fields.get("type") or "ai"
        if isinstance(content := fields.get("content"), str):  # fast path for the common case
            return cls(fields.get("id") or "", _TYPE_BY_ROLE.get(message_type, message_type), content, fields)
        blocks = _get_content_blocks(fields)
        if (fields.get("additional_kwargs") or {}).get("attachments"):
            blocks = blocks[:1]
        return cls(
            fields.get("id") or "",
            _TYPE_BY_ROLE.get(message_type, message_type),
            _join_text_blocks(blocks),
            fields,
        )

    @property
    def fields(self) -> Mapping[str, Any]:
        """All fields of the LangChain message, with attachment data loaded from the database."""
        if isinstance(content := self.stored_fields.get("content"), list):
            return {**self.stored_fields, "content": load_attachments(content)}
        return self.stored_fields

    @property
    def role(self) -> str:
        """The role: "user", "assistant", "tool" or "system". An unknown type counts as "assistant"."""
        return ROLE_BY_TYPE.get(self.type, "assistant")

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The `response_metadata`, with keys such as `edited`, `cut_short`, `sources` and `recalled`.

        `cut_short` is true for an incomplete reply, and `ending` is then its normalized finish reason.
        """
        return self.stored_fields.get("response_metadata") or {}

    @property
    def model(self) -> str:
        """The name of the model that generated the message, or "" if it is unknown."""
        return str(self.metadata.get("model_name") or "")

    @property
    def request_ranges(self) -> list[range] | None:
        """The ranges of transcript positions that this reply's request covered, or None if unrecorded.

        The positions refer to the transcript at the time of the request.
        """
        try:
            return [range(start, stop) for start, stop in self.metadata["given"]]
        except KeyError, TypeError, ValueError:
            return None

    @property
    def picked_from(self) -> str:
        """The ID of the checkpoint that the message was cherry-picked from, or ""."""
        return str(self.metadata.get("picked_from") or "")

    @property
    def usage(self) -> Usage | None:
        """The reply's token usage and cost, or None if the server reported no usage."""
        if not (usage_metadata := self.stored_fields.get("usage_metadata")):
            return None
        cached_tokens = (usage_metadata.get("input_token_details") or {}).get("cache_read") or 0
        return Usage(
            usage_metadata["input_tokens"],
            cached_tokens,
            usage_metadata["output_tokens"],
            self.metadata.get("cost"),
        )

    @property
    def can_continue(self) -> bool:
        """Whether this is a truncated reply without tool calls, which the model can continue."""
        is_truncated = (
            self.metadata.get("cut_short") and self.metadata.get("ending") != CALL_LIMIT_FINISH_REASON
        )
        return self.type == "ai" and bool(is_truncated) and not self.call_ids

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The message's well-formed tool calls."""
        return [
            ToolCall(call["id"], call["name"], call["args"])
            for call in self.stored_fields.get("tool_calls") or ()
        ]

    @property
    def call_ids(self) -> list[str]:
        """The IDs of all tool calls that need a result, including malformed calls, which are also sent."""
        calls = [
            *(self.stored_fields.get("tool_calls") or ()),
            *(self.stored_fields.get("invalid_tool_calls") or ()),
        ]
        return [call["id"] for call in calls]

    @property
    def tool_call_id(self) -> str | None:
        """The ID of the tool call that this message is the result of, or None."""
        return self.stored_fields.get("tool_call_id")

    @property
    def reasoning(self) -> str:
        """The model's reasoning text, from content blocks and `reasoning_content`, or ""."""
        parts = list(map(_get_block_reasoning, _get_content_blocks(self.stored_fields)))
        parts.append((self.stored_fields.get("additional_kwargs") or {}).get("reasoning_content"))
        return "".join(part for part in parts if isinstance(part, str))

    @property
    def media(self) -> list[dict[str, Any]]:
        """The content blocks other than text, reasoning and tool calls. Their data may be `Attachment`s."""
        blocks = [] if self._has_string_content else _get_content_blocks(self.stored_fields)
        return [block for block in blocks if block.get("type") not in _NON_MEDIA_BLOCK_TYPES]

    @property
    def attachments(self) -> list[str]:
        """The names of the attached files or, if none are recorded, the types of the `media` blocks."""
        names = (self.stored_fields.get("additional_kwargs") or {}).get("attachments")
        return list(names or (str(block.get("type")) for block in self.media))

    @property
    def full_text(self) -> str:
        """The message's text, including the text of attached files."""
        return (
            self.content
            if self._has_string_content
            else _join_text_blocks(_get_content_blocks(self.stored_fields))
        )

    @property
    def _has_string_content(self) -> bool:
        return isinstance(self.stored_fields.get("content"), str)

    def has_same_content(self, other: Message) -> bool:
        """Compare this message with another, ignoring IDs, usage and timings, which differ at every replay.

        Args:
            other: The message to compare with.

        Returns:
            Whether the type, full text, media, and the names and arguments of the tool calls are all equal.
        """

        def get_comparison_key(message: Message) -> tuple[Any, ...]:
            return (
                message.type,
                message.full_text,
                message.media,
                [(call.name, call.args) for call in message.tool_calls],
            )

        return get_comparison_key(self) == get_comparison_key(other)

    def to_json(self) -> dict[str, Any]:
        """Convert the message to the form that `--json` prints.

        Returns:
            A dict with `id`, `role` and `content`, and with each optional field that is not empty.
        """
        optional_fields = {
            "tool_calls": [call.to_json() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "attachments": self.attachments,
            "model": self.model,
            "reasoning": self.reasoning,
            "usage": (usage := self.usage) and usage._asdict(),
            **{
                key: self.metadata.get(key)
                for key in ("edited", "cut_short", "sources", "recalled", "seconds", "picked_from")
            },
        }
        non_empty_fields = {name: value for name, value in optional_fields.items() if value}
        return {"id": self.id, "role": self.role, "content": self.content, **non_empty_fields}


class MessageLike(Protocol):
    """A chatagent `Message` or a LangChain message."""

    @property
    def type(self) -> str:
        """LangChain's message type, such as "human" or "ai"."""


class TurnInput(NamedTuple):
    """The location of the input that started a turn of a user graph, whose nodes may have removed it since.

    Attributes:
        parent_checkpoint_id: The checkpoint that precedes the input, or "" if there is none.
        input_checkpoint_id: The checkpoint that stores the graph's raw input, or "" if there is none.
        checkpoint_by_message_id: Maps the ID of each input message to the last checkpoint that changed it.
    """

    parent_checkpoint_id: str
    input_checkpoint_id: str
    checkpoint_by_message_id: dict[str, str]


class QueuedPrompt(NamedTuple):
    """The location, on the original branch, of a prompt that a rebase has yet to replay.

    Attributes:
        checkpoint: The ID of a checkpoint on the original branch.
        position: For the built-in graph, which never removes a prompt, its position in the transcript.
        turn_input: For a user graph, the location of the turn's input.
    """

    checkpoint: str
    position: int = 0
    turn_input: TurnInput | None = None


class PartialReply(NamedTuple):
    """The text that a node had streamed when its step was stopped.

    Attributes:
        node: The node's name.
        message_id: The ID of the message that was being streamed.
        text: The text received so far.
    """

    node: str
    message_id: str
    text: str


class Step(NamedTuple):
    """The metadata of a checkpoint, without its channel values.

    Attributes:
        id: The checkpoint's ID.
        parent: The parent checkpoint's ID, or None for a root.
        created_at: The creation time in ISO 8601 format.
        action: The label of the user's action, such as "send", "edit" or "replay".
        action_id: The ID that all checkpoints of one action share.
        source: LangGraph's `source`: "input", "loop", "update" or "fork".
        node: The node that wrote the checkpoint.
        next: The pending nodes.
        message_count: The length of the transcript, or None if a `DeltaChannel` stores no value here.
        target: The position of the message that the action applied to.
        queue_checkpoint_id: In a rebase, the checkpoint whose prompts are being replayed.
        queue_position: In a rebase, the position in `queue_checkpoint_id` of the next prompt to replay.
        queue_parent_id: In a rebase of a user graph, the checkpoint that precedes the next input to replay.
        graph: The identity of the graph that wrote the checkpoint, or None if it was not recorded.
        reducers_key: The key of the channels' reducer names in the thread's metadata.
        task_ids: The task ID of each node in `next`, if there are several.
        continued_checkpoint_id: For an edit in the middle of a step, the checkpoint whose tasks are still
            pending.
        is_replay: Whether the checkpoint belongs to the replay of a turn.
        trial_key: The key of the trial's settings in the thread's metadata, or "" outside a trial.
        starts_turn: Whether this is the first checkpoint of a turn.
        is_node_output: Whether a node wrote the checkpoint, and not the user or an import.
        replaced_channel: The channel whose value the user replaced in this step, or "".
        is_subgraph_fork: Whether this is a fork that resumes inside a subgraph.
        delta_channels: The `DeltaChannel`s for which the checkpoint stores no value.
        messages_reference: The encoded reference to the stored message list, if the checkpoint has one.
    """

    id: str
    parent: str | None
    created_at: str
    action: str
    action_id: str
    source: str
    node: str
    next: tuple[str, ...]
    message_count: int | None
    target: int | None = None
    queue_checkpoint_id: str = ""
    queue_position: int | None = None
    queue_parent_id: str = ""
    graph: str | None = None
    reducers_key: str = ""
    task_ids: tuple[str, ...] = ()
    continued_checkpoint_id: str = ""
    is_replay: bool = False
    trial_key: str = ""
    starts_turn: bool = False
    is_node_output: bool = False
    replaced_channel: str = ""
    is_subgraph_fork: bool = False
    delta_channels: tuple[str, ...] = ()
    messages_reference: bytes | None = None

    @property
    def has_raw_input(self) -> bool:
        """Whether the checkpoint stores a turn's raw input, which the next step writes to the channels."""
        return self.starts_turn and self.source == "input"

    @property
    def may_rewrite_messages(self) -> bool:
        """Whether the user may have replaced or removed existing messages in this step."""
        return not (self.is_node_output or self.has_raw_input or self.action in ("send", "import"))

    @property
    def is_traced(self) -> bool:
        """Whether the checkpoint was written by a graph whose runs record a trace."""
        return self.graph is not None and get_graph_profile(self.graph).is_traced


@dataclass(frozen=True, slots=True)
class Answer:
    """The result of one model in a comparison.

    Attributes:
        model: The model's spec.
        preset: The name of the preset that was applied, or None.
        checkpoint: The ID of the tip of the model's branch.
        content: The text of the replies, which may be incomplete.
        seconds: The duration of the run.
        cost: The cost in US dollars, or None if it is unknown.
        error: The cause of the run's failure, or None.
        cut_short: Whether a reply is incomplete.
        pending: The tool calls that await approval. A comparison runs no call that has side effects.
    """

    model: str
    preset: str | None
    checkpoint: str
    content: str
    seconds: float
    cost: float | None
    error: str | None
    cut_short: bool
    pending: list[ToolCall]

    def to_json(self) -> dict[str, Any]:
        """Return all fields as a JSON-compatible dict."""
        return asdict(self) | {"pending": [call.to_json() for call in self.pending]}


@dataclass(frozen=True, slots=True)
class ThreadInfo:
    """A thread's entry in the list of threads.

    Attributes:
        id: The thread's ID.
        name: The thread's display name.
        updated_at: The time of the last change in ISO 8601 format.
        message_count: The number of messages, or 0 for a thread in an external store.
        tags: The thread's tags.
    """

    id: str
    name: str
    updated_at: str
    message_count: int
    tags: list[str]


@dataclass(frozen=True, slots=True)
class SearchHit:
    """A message that matches a full-text search.

    Attributes:
        thread: The thread's ID.
        thread_name: The thread's display name.
        checkpoint: The ID of a checkpoint that contains the message.
        message: The message's ID.
        snippet: A one-line excerpt around the match.
        role: The message's role.
        created_at: The creation time of the first checkpoint on that branch that contains this text.
    """

    thread: str
    thread_name: str
    checkpoint: str
    message: str
    snippet: str
    role: str
    created_at: str


def _get_content_blocks(fields: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the `content` in `fields` as a list of blocks, with each string wrapped in a text block."""
    content = fields.get("content") or ""
    parts = content if isinstance(content, list) else [content]
    return [part if isinstance(part, dict) else {"type": "text", "text": str(part)} for part in parts]


def _get_block_reasoning(block: dict[str, Any]) -> Any:
    """Return the reasoning in a content block, in Anthropic's, OpenAI's or LangChain's format, or None."""
    if block.get("type") == "reasoning" and isinstance(summary := block.get("summary"), list):  # OpenAI
        return "\n\n".join(str(part.get("text") or "") for part in summary if isinstance(part, dict))
    return block.get("thinking") or block.get("reasoning")


def _join_text_blocks(blocks: list[dict[str, Any]]) -> str:
    return "".join(str(block.get("text") or "") for block in blocks if block.get("type") == "text")
