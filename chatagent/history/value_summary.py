"""One-line summaries of channel values and writes."""

import json
from typing import Any

from chatagent.history.channel_values import to_json_with_message_ids
from chatagent.storage.message_list import MessageList
from chatagent.text import pluralize


def summarize_value(value: Any, max_length: int = 200) -> str:
    """Return a count if `value` is a message list, or else its JSON truncated to `max_length` characters."""
    if isinstance(value, dict) and "__overwrite__" in value:
        return f"Overwrite({summarize_value(value['__overwrite__'], max_length)})"
    if isinstance(value, MessageList):
        removal_count = sum(message.type == "remove" for message in value[:200])
        if removal_count and value[0].id == "__remove_all__":
            return f"RemoveMessage(all), then {pluralize(len(value) - 1, 'message')}"
        message_count = len(value) - removal_count
        return pluralize(message_count, "message") + (
            f", {removal_count} RemoveMessage" if removal_count else ""
        )
    text = json.dumps(to_json_with_message_ids(value), ensure_ascii=False)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
