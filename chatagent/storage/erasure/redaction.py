"""Redaction of the text inside serialized values, without changing their structure or loading any class.

The text to redact may equal an ID, a type or a node name. Those structural values must stay unchanged.
"""

import re
from collections.abc import Callable
from typing import Any

from chatagent.checkpoint import langgraph_compat, trace_channels
from chatagent.checkpoint.attachments import is_base64_field
from chatagent.checkpoint.objects import has_reference_marker
from chatagent.checkpoint.raw_values import SerializedObject, pack_raw, unpack_raw
from chatagent.config.settings import THREAD_SETTING_NAMES
from chatagent.records import FORGOTTEN, LEFT_OUT, PINNED, REASONING_BLOCK_TYPES, Message
from chatagent.storage.reader import FORK_WRITE_PREFIX
from chatagent.storage.sqlite.rows import SYSTEM_PROMPT_CHANNEL, StoredRow

RedactFunction = Callable[[str], str]
_STRUCTURAL_KEYS = {
    "type", "id", "role", "name", "status", "tool_call_id", "call_id", "tool_use_id", "usage_metadata",
    "model_provider", "output_version", "mime_type", "media_type", "signature", "encrypted_content",
}  # fmt: skip
_FIELD_NAME_PATTERN = re.compile("[A-Za-z_]+")
_SETTINGS_KEYS = {*THREAD_SETTING_NAMES, "marks", "sources", "context", "context_given", "abilities"}
_MARKS = (PINNED, LEFT_OUT, "")
# Everything under these keys is user data, including nested keys and numbers.
_FREE_FORM_KEYS = {"args", "input", "artifact"}


class RedactionVisitor:
    """Traverses a stored row and calls a `visit_*` method for each kind of text.

    Each method returns the replacement for its argument. This base class changes nothing: subclasses override
    methods to choose what is redacted.
    """

    def visit_text(self, text: str, message_id: str) -> str:
        """Return the replacement for `text`. `message_id` is the containing message's ID, or ""."""
        return text

    def visit_message(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return a message's `fields` with `visit_text` applied to all non-structural text."""

        def redact_text(text: str) -> str:
            return self.visit_text(text, str(fields.get("id") or ""))

        redacted: dict[str, Any] = _redact_message_parts(fields, redact_text)
        message = Message.from_fields(redacted)
        if (
            isinstance(redacted["content"], list)
            and (joined_text := redact_text(message.content)) != message.content
        ):
            # The match spans several content blocks, so merge them.
            redacted["content"] = _replace_text_blocks(redacted["content"], joined_text)
        if (
            message.type != "tool"
            and isinstance(name := fields.get("name"), str)
            and redact_text(name) != name
        ):
            redacted["name"] = None  # providers reject the placeholder's brackets
        return redacted

    def visit_summary(self, summary: dict[str, Any]) -> dict[str, Any] | None:
        """Return `summary` with its text visited. An override may return None to drop the summary."""
        return summary | {"text": self._visit_value(summary["text"])}

    def visit_passage(self, passage: dict[str, Any]) -> dict[str, Any]:
        """Return the retrieved `passage` with its text and origin visited."""
        return passage | {key: self._visit_value(passage[key]) for key in ("text", "origin")}

    def visit_system_prompt(self, text: str) -> str:
        """Return the replacement for a system prompt. By default, `visit_text` is not applied to it."""
        return text

    def visit_file_text(self, text: str) -> str:
        """Return the replacement for the inline text of a file version. A long text is a separate row."""
        return self.visit_text(text, "")

    def visit_row(self, row: StoredRow) -> bytes | None:
        """Return the row's redacted data, or None if it is unchanged or has an unsupported encoding."""
        if row.encoding in ("bytes", "bytearray"):
            data: bytes = self._visit_value(row.data)
            return None if data == row.data else data
        if row.encoding != "msgpack":
            return None
        old_value = unpack_raw(row.data)
        if row.table == "checkpoints":
            values = {
                name: self._visit_channel(name, value) for name, value in old_value["channel_values"].items()
            }
            new_value = old_value | {"channel_values": values}
        elif row.channel == SYSTEM_PROMPT_CHANNEL and isinstance(old_value, str):
            new_value = self.visit_system_prompt(old_value)
        else:
            new_value = self._visit_channel(row.channel.removeprefix(FORK_WRITE_PREFIX), old_value)
        return None if new_value == old_value else pack_raw(new_value)

    def _visit_channel(self, name: str, value: Any) -> Any:
        """Return the redacted `value` of the channel `name`, preserving the structure of known channels."""
        if name.startswith(langgraph_compat.TRIGGER_PREFIXES) or name == trace_channels.STOP:
            return value
        if name == trace_channels.ATTEMPT:
            return value | {
                "calls": [
                    call | self._visit_value(_select_call_texts(call), has_structural_keys=True)
                    for call in value["calls"]
                ]
            }
        if name == trace_channels.FILE_VERSION and isinstance(value, dict):
            text_contents = {
                side: value[side]
                for side in ("before", "after")
                if isinstance((value[side] or {}).get("text"), str)
            }
            redacted_contents = {
                side: content | {"text": self.visit_file_text(content["text"])}
                for side, content in text_contents.items()
            }
            return (
                value | redacted_contents | {key: self._visit_value(value[key]) for key in ("root", "path")}
            )
        if name == trace_channels.ANSWERS:
            return value | {"answers": self._visit_value(value["answers"], has_structural_keys=True)}
        if name == "settings" and isinstance(value, dict):
            return {
                key if key in _SETTINGS_KEYS else self._visit_key(key): self._visit_setting(key, item)
                for key, item in value.items()
            }
        return self._visit_value(
            value, has_structural_keys=bool(name) and not langgraph_compat.is_state_channel(name)
        )

    def _visit_setting(self, name: Any, value: Any) -> Any:
        """Return the redacted `value` of the entry `name` in the `settings` channel.

        Types are checked because a user graph may also have a `settings` channel, with arbitrary content.
        """
        if name == "marks" and isinstance(value, dict) and all(mark in _MARKS for mark in value.values()):
            return value
        return (
            self.visit_system_prompt(value)
            if name == "system" and isinstance(value, str)
            else self._visit_value(value)
        )

    def _visit_key(self, key: Any) -> Any:
        """Return a redacted dict key. A key that looks like a field name changes only on a full match."""
        if not isinstance(key, str) or key in _STRUCTURAL_KEYS or key in _FREE_FORM_KEYS:
            return key
        redacted = self.visit_text(key, "")
        return key if _FIELD_NAME_PATTERN.fullmatch(key) and redacted != FORGOTTEN else redacted

    def _visit_value(self, value: Any, has_structural_keys: bool = False) -> Any:
        """Return the redacted `value`, recognizing messages, summaries and passages by their keys.

        With `has_structural_keys`, the outermost keys are field names and not user data, so they are kept.
        """
        if isinstance(value, str):
            return self.visit_text(value, "")
        if isinstance(value, bytes) and not has_reference_marker(value):
            return self.visit_text(value.decode(errors="surrogateescape"), "").encode(
                errors="surrogateescape"
            )
        if isinstance(value, list):
            return list(map(self._visit_value, value))
        if isinstance(value, SerializedObject):
            return SerializedObject(value.code, self._visit_object_parts(value))
        if not isinstance(value, dict):
            return value
        if "content" in value and isinstance(value.get("type") or value.get("role"), str):
            return value if value.get("type") == "remove" else self.visit_message(value)
        if value.keys() == {"text", "covers", "digest"}:
            return self.visit_summary(value)
        if value.keys() >= {"seq", "origin", "text", "cites"}:
            return self.visit_passage(value)
        return {
            key if has_structural_keys else self._visit_key(key): self._visit_value(item)
            for key, item in value.items()
        }

    def _visit_object_parts(self, value: SerializedObject) -> Any:
        """Return a serialized object's redacted parts, keeping its class name and a `Send`'s node name."""
        if value.code == langgraph_compat.DELTA_SNAPSHOT_CODE or not isinstance(value.parts, list):
            return self._visit_value(value.parts)
        if value.parts[1:2] == ["Send"]:
            module, name, (node, *arguments) = value.parts
            return [module, name, [node, *self._visit_value(arguments)]]
        return [
            part if isinstance(part, str | bytes) else self._visit_value(part, has_structural_keys=True)
            for part in value.parts
        ]


def strip_signed_reasoning(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a message's `fields` without signed or encrypted reasoning, or `fields` itself if it has none.

    Such reasoning is opaque, and can contain anything that the model read. The readable reasoning text is
    kept, as `reasoning_content`.
    """
    blocks = fields["content"] if isinstance(fields["content"], list) else []
    additional_kwargs = fields.get("additional_kwargs") or {}
    signed_keys = {key for key in additional_kwargs if key == "reasoning" or "signature" in key}
    if not signed_keys and not any(map(_is_reasoning_block, blocks)):
        return fields
    additional_kwargs = {key: value for key, value in additional_kwargs.items() if key not in signed_keys}
    if reasoning := Message.from_fields(fields).reasoning:
        additional_kwargs["reasoning_content"] = reasoning
    # Drop the block IDs too: OpenAI rejects an item ID whose preceding reasoning item is missing.
    remaining_blocks = [
        {
            key: value
            for key, value in block.items()
            if key != "id" or block.get("type") not in ("text", "function_call")
        }
        if isinstance(block, dict)
        else block
        for block in blocks
        if not _is_reasoning_block(block)
    ]
    return fields | {
        "content": (remaining_blocks or "") if blocks else fields["content"],
        "additional_kwargs": additional_kwargs,
    }


def _select_call_texts(call: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a traced model call that contain text."""
    return {key: call[key] for key in ("prompt", "reply", "tools")}


def clear_message_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a message's `fields` with all content removed.

    Tool calls keep their IDs and names, so that they stay paired with their results.
    """
    replacements: dict[str, Any] = {
        "content": FORGOTTEN,
        "additional_kwargs": {},
        "response_metadata": {},
        "artifact": None,
        "tool_calls": [{**call, "args": {}} for call in fields.get("tool_calls") or ()],
        "tool_call_chunks": [],
        "invalid_tool_calls": [
            {**call, "args": "{}", "error": None} for call in fields.get("invalid_tool_calls") or ()
        ],
    }
    # Omit these default fields from a message that is shorter than the placeholder, so that its row does not
    # grow. See `secure_delete.py`.
    omitted_keys = (
        ("additional_kwargs", "response_metadata") if len(str(fields["content"])) < len(FORGOTTEN) else ()
    )
    return {key: replacements.get(key, item) for key, item in fields.items() if key not in omitted_keys}


def redact_data(value: Any, redact: RedactFunction) -> Any:
    """Apply `redact` to every key, string and number in plain data. A redacted number becomes a string."""
    if isinstance(value, dict):
        return {redact_data(key, redact): redact_data(item, redact) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_data(item, redact) for item in value]
    if type(value) in (int, float) and (redacted := redact(str(value))) != str(value):
        return redacted
    return redact(value) if isinstance(value, str) else value


def _redact_message_parts(value: Any, redact: RedactFunction) -> Any:
    """Apply `redact` to the strings in a message's fields, except structural values and base64 data."""
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, list):
        return [_redact_message_parts(item, redact) for item in value]
    if not isinstance(value, dict):
        return value
    structural_keys = (
        _STRUCTURAL_KEYS | {"data"} if value.get("type") == "redacted_thinking" else _STRUCTURAL_KEYS
    )
    return {
        key: item
        if key in structural_keys or is_base64_field(value, key)
        else (redact_data if key in _FREE_FORM_KEYS else _redact_message_parts)(item, redact)
        for key, item in value.items()
    }


def _replace_text_blocks(blocks: list[Any], text: str) -> list[Any]:
    """Return `blocks` with all text blocks replaced by one block of `text`, at the index of the first."""
    is_text = [not isinstance(block, dict) or block.get("type") == "text" for block in blocks]
    other_blocks = [block for block, is_text_block in zip(blocks, is_text, strict=True) if not is_text_block]
    first_text_index = is_text.index(True)
    return [
        *other_blocks[:first_text_index],
        {"type": "text", "text": text},
        *other_blocks[first_text_index:],
    ]


def _is_reasoning_block(block: Any) -> bool:
    return isinstance(block, dict) and block.get("type") in REASONING_BLOCK_TYPES
