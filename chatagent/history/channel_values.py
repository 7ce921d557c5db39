"""Converting channel values to JSON data and to text."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from chatagent.records import Message
from chatagent.storage.message_list import MessageList

UUID_OR_TIMESTAMP_PATTERN = re.compile(
    r"(?P<id>(?<![0-9a-f])[0-9a-f]{8}(-?)[0-9a-f]{4}\2[1467][0-9a-f]{3}\2[89ab][0-9a-f]{3}\2[0-9a-f]{12}(?![0-9a-f]))"
    # Only a timestamp with microseconds is assumed to come from the system clock, and so to vary.
    r"|(?P<time>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\.\d{6}(?:Z|[+-]\d\d:\d\d)?)"
)


def to_json_data(value: Any, convert_message: Callable[[Message], Any] = Message.to_json) -> Any:
    """Convert `value` to JSON data, using `convert_message` for messages and `repr` for unsupported types."""
    if isinstance(value, Message):
        return convert_message(value)
    if isinstance(value, Mapping):
        return {str(key): to_json_data(item, convert_message) for key, item in value.items()}
    if isinstance(value, list | MessageList):
        return [to_json_data(item, convert_message) for item in value]
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def to_json_with_message_ids(value: Any) -> Any:
    """Convert `value` to JSON data in which each message is replaced by its ID."""
    if isinstance(value, MessageList):
        return value.ids
    if isinstance(value, Message):
        return value.id
    if isinstance(value, dict):
        return {str(key): to_json_with_message_ids(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(to_json_with_message_ids, value))
    return value if value is None or isinstance(value, str | int | float) else repr(value)


def to_json_text(value: Any) -> str:
    """Return `value` as indented JSON text."""
    return json.dumps(to_json_data(value), indent=2, ensure_ascii=False)


def list_strings(value: Any, *, include_keys: bool = False) -> list[str]:
    """Return each scalar in the JSON data `value` as a string. With `include_keys`, dict keys count too."""
    if isinstance(value, dict):
        value = [*value, *value.values()] if include_keys else list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in list_strings(item, include_keys=include_keys)]
    return [str(value)]


def mask_uuids_and_timestamps(text: str) -> str:
    """Replace each UUID with `<id>` and each timestamp with `<time>`, so that two runs can be compared."""
    return UUID_OR_TIMESTAMP_PATTERN.sub(lambda match: "<id>" if match["id"] else "<time>", text)
