"""Building the messages and writes that come from the user: prompts, attachments, edits and cancellations."""

import base64
import mimetypes
import re
import uuid
from collections.abc import Sequence
from itertools import compress, count
from operator import is_not
from pathlib import Path
from typing import Any

from langchain_core.messages import AnyMessage, HumanMessage, RemoveMessage, ToolMessage, convert_to_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES

from chatagent.context.turns import list_unanswered_call_ids
from chatagent.errors import ChatError
from chatagent.records import REASONING_BLOCK_TYPES, Message, fill_missing_ids
from chatagent.system.file_content import FileContent
from chatagent.text import replace_surrogates, validate_message_text

_CANCELLED_RESULT_TEXT = "Cancelled: the user moved on before this call returned."
MAX_IMAGE_BYTES = 5_000_000  # the lowest of the providers' limits
# Images are also detected by their leading bytes, because piped input has no file extension.
_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def create_prompt(text: str, attachments: Sequence[Path | str | FileContent] = ()) -> HumanMessage:
    """Return a user message with `text`, one content block per attachment, and a new ID.

    The ID is assigned here because `messages` and `window` would each assign a different ID to a message that
    has none.

    Raises:
        ChatError: `text` is invalid, or an attachment is unreadable, too large or of an unsupported type.
    """
    text, message_id = validate_message_text(text), str(uuid.uuid4())
    if not attachments:
        return HumanMessage(text, id=message_id)
    files = [
        file if isinstance(file, FileContent) else FileContent.from_path(Path(file).expanduser())
        for file in attachments
    ]
    names = [replace_surrogates(Path(file.name).name) for file in files]
    # Files with the same base name are distinguished by their paths.
    names = [
        name if names.count(name) == 1 else replace_surrogates(file.name)
        for name, file in zip(names, files, strict=True)
    ]
    content: list[Any] = [
        {"type": "text", "text": text},
        *map(_create_attachment_block, names, files, strict=False),
    ]
    return HumanMessage(content, id=message_id, additional_kwargs={"attachments": names})


def ensure_message_id(message: AnyMessage) -> AnyMessage:
    """Return `message` if it has an ID, or else a copy with a random ID."""
    return message if message.id else message.model_copy(update={"id": str(uuid.uuid4())})


def assign_ids(stored_messages: Sequence[Any], thread_id: str) -> list[AnyMessage]:
    """Convert a `messages` channel's value to message objects with deterministic IDs where IDs are missing.

    A user graph's reducer may store dicts, tuples or messages without IDs. Only `add_messages` prevents that.
    """
    if all(getattr(message, "id", None) for message in stored_messages):
        return list(stored_messages)
    messages: list[Any] = convert_to_messages(stored_messages)
    message_ids = fill_missing_ids([message.id for message in messages], thread_id)
    return [
        message if message.id else message.model_copy(update={"id": message_id})
        for message, message_id in zip(messages, message_ids, strict=True)
    ]


def replace_message_text(message: AnyMessage, text: str) -> AnyMessage:
    """Return a copy of `message` with `text`, flagged as edited and no longer as incomplete.

    The ID, role, tool calls and attachments are preserved.

    Raises:
        ChatError: `message` is a tool result, or `text` is invalid.
    """
    if message.type not in ("human", "ai", "system"):
        raise ChatError("A tool result cannot be edited.", "Edit the message before it, or remove it.")
    text = validate_message_text(text)
    content: Any = text
    if message.additional_kwargs.get("attachments"):
        content = [{"type": "text", "text": text}, *message.content[1:]]
    elif isinstance(message.content, list):
        non_text_blocks = [
            block for block in message.content if isinstance(block, dict) and block.get("type") != "text"
        ]
        # Providers require reasoning blocks before the text, and tool calls after it.
        reasoning_blocks = [block for block in non_text_blocks if block.get("type") in REASONING_BLOCK_TYPES]
        trailing_blocks = [block for block in non_text_blocks if block not in reasoning_blocks]
        content = (
            [*reasoning_blocks, {"type": "text", "text": text}, *trailing_blocks] if non_text_blocks else text
        )
    metadata = {
        key: value for key, value in message.response_metadata.items() if key not in ("cut_short", "ending")
    }
    return message.model_copy(update={"content": content, "response_metadata": metadata | {"edited": True}})


def create_cancelled_results(
    messages: Sequence[Message], text: str = _CANCELLED_RESULT_TEXT
) -> list[AnyMessage]:
    """Return an error result with `text` for each tool call in `messages` that has no result.

    Providers reject a request that contains a tool call without a result.
    """
    return [
        ToolMessage(text, id=str(uuid.uuid4()), tool_call_id=call_id, status="error")
        for call_id in list_unanswered_call_ids(messages)
    ]


def compute_message_writes(old: Sequence[AnyMessage], new: Sequence[AnyMessage]) -> list[Any]:
    """Return the upserts and removals with which `add_messages` transforms `old` into `new`."""
    prefix_length = next(compress(count(), map(is_not, old, new, strict=False)), min(len(old), len(new)))
    transcript, old, new = new, old[prefix_length:], new[prefix_length:]
    old_by_id = {message.id: message for message in old}
    new_ids = {message.id for message in new}
    retained_ids = [message.id for message in old if message.id in new_ids]
    if retained_ids != [
        message.id for message in new[: len(retained_ids)]
    ]:  # an upsert cannot insert or reorder
        return [RemoveMessage(REMOVE_ALL_MESSAGES), *transcript]
    upserts = [
        message
        for message in new
        if message.id not in old_by_id
        or (old_by_id[message.id] is not message and vars(old_by_id[message.id]) != vars(message))
    ]
    return [*upserts, *(RemoveMessage(str(message.id)) for message in old if message.id not in new_ids)]


def _create_attachment_block(name: str, file: FileContent) -> dict[str, Any]:
    """Return an image block if `file` is a supported image, or else a text block."""
    detected_types = (
        mime_type for mime_type, signature in _IMAGE_SIGNATURES.items() if re.match(signature, file.data)
    )
    mime_type = next(detected_types, mimetypes.guess_type(file.name)[0])
    if mime_type in _IMAGE_SIGNATURES:
        file.check_size(MAX_IMAGE_BYTES)
        return {"type": "image", "mime_type": mime_type, "base64": base64.b64encode(file.data).decode()}
    return create_file_block(name, file.text)


def create_file_block(name: str, text: str) -> dict[str, Any]:
    """Return a text content block that wraps an attachment's `text` in a `<file>` element."""
    return {"type": "text", "text": replace_surrogates(f'\n\n<file name="{name}">\n{text}\n</file>')}
