"""Estimating the size of messages, and the part of a model's context that is available for input."""

import json

from chatagent.records import Message
from chatagent.text import estimate_tokens

_TOKENS_PER_MESSAGE = 5
_TOKENS_PER_IMAGE = 1500


def get_input_token_budget(context_size: int) -> int:
    """Return `context_size` minus the reserve for the reply: one eighth, up to 4,096 tokens."""
    return context_size - min(context_size // 8, 4096)


def estimate_message_tokens(message: Message) -> int:
    """Return the estimated size of `message` in tokens, including its tool calls and media."""
    calls_text = "".join(call.name + json.dumps(call.args, default=str) for call in message.tool_calls)
    text_tokens = estimate_tokens(message.full_text + calls_text)
    return text_tokens + _TOKENS_PER_MESSAGE + _TOKENS_PER_IMAGE * len(message.media)
