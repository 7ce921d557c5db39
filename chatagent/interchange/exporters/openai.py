"""Exports threads as JSON Lines, in the message format of OpenAI's chat API and fine-tuning files."""

import json
from collections.abc import Iterator, Sequence

from langchain_core.messages import (
    convert_to_openai_messages,
)

from chatagent.context.turns import find_tool_call_group
from chatagent.history.view import ThreadView
from chatagent.models.message_adaptation import build_langchain_message
from chatagent.records import LEFT_OUT


def serialize_threads(threads: Sequence[ThreadView]) -> Iterator[str]:
    """Yield one JSON line per thread, with its system prompt and the messages of its current branch.

    A message that is marked as left out is omitted, together with the rest of its tool call group.
    """
    for thread in threads:
        system_messages = [{"role": "system", "content": text} for text in [thread.settings.system] if text]
        snapshot = thread.load_snapshot()
        omitted_positions = {
            position
            for message_id, mark in snapshot.marks.items()
            if mark == LEFT_OUT
            for position in find_tool_call_group(
                snapshot.messages, snapshot.messages.find_position(message_id) or 0
            )
        }
        included = (
            message for position, message in enumerate(snapshot.messages) if position not in omitted_positions
        )
        messages = convert_to_openai_messages(
            [build_langchain_message(message.fields) for message in included]
        )
        yield json.dumps({"messages": system_messages + messages}, ensure_ascii=False) + "\n"
