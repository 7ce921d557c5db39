"""Conversion of messages and values to the plain data in a case, without secrets or message IDs.

The `normalize_*` methods produce data that is only compared, so they also drop metadata. The `serialize_*`
functions produce data that a check passes back to the graph.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from chatagent.history.channel_values import to_json_data
from chatagent.history.trace import ModelCall
from chatagent.records import Message, load_attachments
from chatagent.storage.left_out_versions import REVISION_KEY
from chatagent.storage.message_list import MessageList
from chatagent.system.secrets import SecretMasker

_RECORDED_MESSAGE_FIELDS = (
    "name", "tool_call_id", "tool_calls", "invalid_tool_calls", "additional_kwargs", "response_metadata",
    "usage_metadata",
)  # fmt: skip
_INTERNAL_METADATA_KEYS = ("seconds", "cost", "seal", "edited", "sources", "recalled", REVISION_KEY)


class CaseNormalizer:
    """Converts one thread's values to case data, with secrets masked. Converted messages are cached."""

    def __init__(self, secret_masker: SecretMasker) -> None:
        self._secret_masker = secret_masker
        self._cache_by_key: dict[int, dict[str, Any]] = {}
        self._tools_cache: dict[str, list[Any]] = {}
        self._cache_by_identity: dict[int, tuple[Message, dict[str, Any]]] = {}

    def normalize_value(self, value: Any) -> Any:
        """Return `value` as comparable plain data, with messages normalized and secrets masked."""
        if isinstance(value, str):
            return self._secret_masker.mask_secrets(value)
        if isinstance(value, Message):
            return self.normalize_message(value)
        if isinstance(value, MessageList):
            return self.normalize_messages(value)
        if isinstance(value, list):
            return list(map(self.normalize_value, value))
        if isinstance(value, Mapping):
            return {
                self.normalize_value(str(key)): self.normalize_value(
                    self._secret_masker.mask_field(key, item)
                )
                for key, item in value.items()
            }
        return to_json_data(value)

    def normalize_messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Apply `normalize_message` to `messages`, caching each result by object key or by identity."""
        if not isinstance(messages, MessageList):
            for message in messages:
                if id(message) not in self._cache_by_identity:
                    self._cache_by_identity[id(message)] = message, self.normalize_message(message)
            return [self._cache_by_identity[id(message)][1] for message in messages]
        uncached_keys = [
            key for key in messages.items if isinstance(key, int) and key not in self._cache_by_key
        ]
        self._cache_by_key |= {
            key: self.normalize_message(message)
            for key, message in messages.reader.load_messages(uncached_keys).items()
        }
        return [
            self._cache_by_key[item] if isinstance(item, int) else self.normalize_message(item)
            for item in messages.items
        ]

    def normalize_message(self, message: Message) -> dict[str, Any]:
        """Return `{role: text}`, plus any name, tool calls, media checksums and failure flag of `message`."""
        extras = {
            "name": message.stored_fields.get("name"),
            "tool_calls": [{"name": call.name, "args": call.args} for call in message.tool_calls],
            "media": [
                f"{part.get('type')} {zlib.crc32(repr(part).encode()):08x}"
                for part in load_attachments(message.media)
            ],
            "failed": message.stored_fields.get("status") == "error",
        }
        return dict(
            self.normalize_value(
                {message.role: message.full_text, **{key: item for key, item in extras.items() if item}}
            )
        )

    def normalize_tools(self, call: ModelCall) -> list[Any]:
        """Return the normalized tool schemas that the model was offered in `call`."""
        if call.tools_json not in self._tools_cache:
            self._tools_cache[call.tools_json] = self.normalize_value(call.tools)
        return self._tools_cache[call.tools_json]

    def serialize_input(self, value: Any) -> Any:
        """Return `value` as plain data that a check can pass back to the graph, with secrets masked."""
        return self._secret_masker.mask_secrets(to_json_data(value, serialize_message))


def serialize_message(message: Message) -> dict[str, Any]:
    """Return the fields needed to rebuild `message`, without its ID or chatagent's internal metadata."""
    fields = {name: message.fields.get(name) for name in _RECORDED_MESSAGE_FIELDS}
    fields["response_metadata"] = {
        key: value for key, value in message.metadata.items() if key not in _INTERNAL_METADATA_KEYS
    }
    fields["tool_calls"] = [call.to_json() for call in message.tool_calls]
    content = message.fields.get("content", "")
    return dict(
        to_json_data(
            {"role": message.role, "content": content, **{key: item for key, item in fields.items() if item}}
        )
    )
