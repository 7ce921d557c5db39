"""Request validation for the mock provider server.

The rules come from each provider's documentation and error reports. docs/models.md lists the sources.
Each `validate_*_request` function raises if the real API would reject `request`. Its `issued_reasoning`
parameter is `ProviderServer.issued_reasoning`.
"""

import hashlib
import json
import re

_PLACEHOLDER_THOUGHT_SIGNATURES = ("skip_thought_signature_validator", "context_engineering_is_the_way_to_go")
_IMAGE_TYPE_PATTERN = "image/(png|jpeg|gif|webp)"


class ApiError(Exception):
    """An HTTP error response. `args` is the status code, the message and, optionally, extra error fields."""


def require_condition(condition, message, status=400):
    if not condition:
        raise ApiError(status, message)


def get_blocks(message):
    """Return the content of `message` as a list of content blocks."""
    content = message.get("content") or message.get("output") or ""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def get_text(message):
    """Return the concatenated text of `message`, including nested tool results."""
    return "".join(
        block.get("text") or (get_text(block) if "content" in block else "") for block in get_blocks(message)
    )


def get_messages(request):
    """Return the messages of `request`, or its input items for the Responses API."""
    return request.get("messages") or request["input"]


def _validate_tool_names(names):
    for name in names:
        require_condition(
            re.fullmatch("[a-zA-Z0-9_-]{1,64}", name), f"Invalid name {name!r}: it does not match the pattern"
        )


def _validate_tool_call_pairing(messages, strict_ids=True):
    """Require each tool call to be followed by its result. Unless `strict_ids`, match by order, not by ID."""
    pending_call_ids = []
    for message in messages:
        result_ids = [block["tool_use_id"] for block in get_blocks(message) if block["type"] == "tool_result"]
        for result_id in result_ids + [message.get("tool_call_id")] * (message["role"] == "tool"):
            require_condition(
                result_id in pending_call_ids if strict_ids else pending_call_ids,
                "a result must answer a call just before it",
            )
            pending_call_ids.remove(result_id if strict_ids else pending_call_ids[0])
        require_condition(
            not pending_call_ids or message["role"] == "tool", "each call must be followed by its result"
        )
        pending_call_ids += [call.get("id") for call in message.get("tool_calls") or ()]
        pending_call_ids += [block["id"] for block in get_blocks(message) if block["type"] == "tool_use"]
    require_condition(not pending_call_ids, "each call must be followed by its result")


def compute_signature(request, messages):
    """Return a thinking block's signature: a hash of the system prompt, tools and preceding `messages`.

    `cache_control` markers are excluded, because they may move between requests.
    """

    def normalize_message(message):
        blocks = [
            {key: value for key, value in block.items() if key != "cache_control"}
            for block in get_blocks(message)
        ]
        return [message.get("role"), blocks]

    prefix = [
        normalize_message({"content": request.get("system")}),
        request.get("tools"),
        *map(normalize_message, messages),
    ]
    return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()


def validate_anthropic_request(request, issued_reasoning):
    messages, tools = request["messages"], request.get("tools") or ()
    blocks = [block for message in messages for block in get_blocks(message)]
    calls = [block for block in blocks if block["type"] == "tool_use"]
    _validate_tool_call_pairing(messages)
    _validate_tool_names(tool_or_call["name"] for tool_or_call in (*tools, *calls))
    require_condition("max_tokens" in request, "max_tokens: Field required")
    require_condition({message["role"] for message in messages} <= {"user", "assistant"}, "Unexpected role")
    require_condition(
        messages[0]["role"] == messages[-1]["role"] == "user", "messages must begin and end with the user"
    )
    require_condition(tools or not calls, "requests with tool_use blocks must define tools")
    require_condition(len({call["id"] for call in calls}) == len(calls), "tool_use ids must be unique")
    require_condition(
        all(re.fullmatch(r"[\w-]+", call["id"], re.ASCII) for call in calls), "tool_use.id: bad pattern"
    )
    require_condition(
        sum("cache_control" in block for block in blocks) <= 4, "A maximum of 4 blocks with cache_control"
    )
    if (
        request["model"].startswith("claude-sonnet-5-6")
        or request.get("thinking", {}).get("type") == "enabled"
    ):
        require_condition(request.get("temperature", 1) == 1, "`temperature` is deprecated for this model")
    for index, message in enumerate(messages):
        for block in get_blocks(message):
            block_type = block["type"]
            require_condition(
                block_type in ("text", "image", "tool_use", "tool_result", "thinking"),
                f"Input tag '{block_type}' found",
            )
            require_condition(
                block_type != "text" or block["text"].strip(),
                "text content blocks must contain non-whitespace text",
            )
            if block_type == "image":
                require_condition(
                    message["role"] == "user", "'image' blocks are not permitted within assistant turns"
                )
                source = block["source"]
                require_condition(
                    source["type"] == "url" or re.fullmatch(_IMAGE_TYPE_PATTERN, source["media_type"]),
                    "media_type",
                )
            if block_type == "thinking":
                require_condition(
                    block.get("signature") == compute_signature(request, messages[:index]),
                    f"messages.{index}.content.0: Invalid `signature` in `thinking` block. "
                    "The block is bound to a different conversation.",
                )


def validate_responses_request(request, issued_reasoning):
    items, pending_call_ids = request["input"], []
    require_condition(request.get("store") is False, "`store` must be false")
    _validate_tool_names(
        tool_or_call["name"] for tool_or_call in (*request.get("tools", ()), *items) if "name" in tool_or_call
    )
    if request["model"].startswith("gpt-5") and request.get("reasoning", {}).get("effort") != "none":
        require_condition("temperature" not in request, "Unsupported parameter: 'temperature'")
    for previous_item, item, next_item in zip([{}, *items], items, [*items[1:], {}], strict=False):
        if item["type"] == "reasoning":
            require_condition(
                item.get("encrypted_content") == f"sealed {item['id']}",
                "Item not found: `store` is false",
                404,
            )
            has_following_item = next_item.get("id") == issued_reasoning.get(item["id"])
            require_condition(
                has_following_item,
                f"Item '{item['id']}' of type 'reasoning' was provided without its following item",
            )
        elif item.get("id") in issued_reasoning.values():
            has_reasoning_item = issued_reasoning.get(previous_item.get("id")) == item["id"]
            require_condition(
                has_reasoning_item, f"Item '{item['id']}' was provided without its required 'reasoning' item"
            )
        if item["type"] == "function_call":
            require_condition(len(item["call_id"]) <= 64, "Invalid 'call_id': string too long")
            pending_call_ids.append(item["call_id"])
        elif item["type"] == "function_call_output":
            require_condition(item["call_id"] in pending_call_ids, "No call found for the output")
            pending_call_ids.remove(item["call_id"])
        elif item["type"] == "message":
            require_condition(not pending_call_ids, "No output found for a call")
            allowed_types = (
                {"output_text"} if item["role"] == "assistant" else {"text", "input_text", "input_image"}
            )
            require_condition(
                {block["type"] for block in get_blocks(item)} <= allowed_types,
                "Invalid value for a part's type",
            )
    require_condition(not pending_call_ids, "No output found for a call")


def validate_ollama_request(request, issued_reasoning):
    _validate_tool_call_pairing(request["messages"], strict_ids=False)
    require_condition(request.get("truncate") is False, "`truncate` must be false")
    require_condition(
        not request.get("think") or "think" in request["model"], "this model does not support thinking"
    )


def validate_openai_request(request, issued_reasoning):
    """Apply the Chat Completions rules, then those of the provider that the model name implies."""
    messages, model = request["messages"], request["model"]
    _validate_tool_call_pairing(messages)
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    _validate_tool_names(
        tool_or_call["function"]["name"] for tool_or_call in (*request.get("tools", ()), *calls)
    )
    for call in calls:
        require_condition(len(call["id"]) <= 40, "Invalid 'tool_calls[0].id': string too long")
        require_condition(
            call["function"]["arguments"].endswith("}"), "Failed to parse the arguments as JSON", 500
        )
    for message in messages:
        allowed_types = {"text", "image_url"} if message["role"] == "user" else {"text"}
        require_condition(
            {block["type"] for block in get_blocks(message)} <= allowed_types,
            "Invalid value for a part's type",
        )
        extra_fields = message.keys() - {"role", "content", "name", "tool_calls", "tool_call_id"}
        require_condition(
            not extra_fields or "deepseek" in model or "router" in model,
            f"property {extra_fields} is unsupported",
        )
    require_condition(
        model.startswith("gemini") or not any("extra_content" in call for call in calls), "unknown field"
    )
    if model.startswith("gpt-5"):
        require_condition(
            "max_tokens" not in request, "Unsupported parameter. Use 'max_completion_tokens' instead."
        )
    if model.startswith("gpt-5.6"):
        hint = "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        require_condition(
            not request.get("tools"), f"Function tools with reasoning_effort are not supported. {hint}"
        )
    for name, validate_messages in {
        "deepseek": _validate_deepseek_messages,
        "gemini": _validate_gemini_messages,
        "mistral": _validate_mistral_messages,
    }.items():
        if name in model:
            validate_messages(messages, issued_reasoning)
    if "deepseek" in model or "blind" in model:
        image_flags = (block["type"] == "image_url" for message in messages for block in get_blocks(message))
        require_condition(not any(image_flags), "unknown variant `image_url`, expected `text`")
    if "gemma" in model:
        require_condition(messages[0]["role"] != "system", "System role not supported")


def _validate_deepseek_messages(messages, issued_reasoning):
    has_called = False
    for message in messages:
        has_called = message["role"] != "user" and (has_called or bool(message.get("tool_calls")))
        if has_called and message["role"] == "assistant":
            reasoning = (
                issued_reasoning.get(message["tool_calls"][0]["id"]) if message.get("tool_calls") else None
            )
            require_condition(
                message.get("reasoning_content") == reasoning
                if reasoning
                else message.get("reasoning_content"),
                "The `reasoning_content` in the thinking mode must be passed back to the API.",
            )


def _validate_gemini_messages(messages, issued_reasoning):
    """Require a thought signature on the first tool call of each reply in the current turn."""
    turn_start = max(index for index, message in enumerate(messages) if message["role"] == "user")
    for call in (message["tool_calls"][0] for message in messages[turn_start:] if message.get("tool_calls")):
        signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
        require_condition(signature, "Function call is missing a thought_signature in functionCall parts.")
        require_condition(
            signature in (f"signed {call['id']}", *_PLACEHOLDER_THOUGHT_SIGNATURES),
            "Corrupted thought signature.",
        )


def _validate_mistral_messages(messages, issued_reasoning):
    """Require alternating roles, ignoring tool calls and results, and 9-character alphanumeric call IDs."""
    non_system_messages = messages[messages[0]["role"] == "system" :]
    roles = [
        message["role"]
        for message in non_system_messages
        if message["role"] != "tool" and not message.get("tool_calls")
    ]
    require_condition(
        roles == (["user", "assistant"] * len(roles))[: len(roles)]
        and non_system_messages[0]["role"] == "user",
        "Conversation roles must alternate user/assistant/user/assistant/...",
    )
    for call in (call for message in messages for call in message.get("tool_calls") or ()):
        require_condition(
            re.fullmatch("[a-zA-Z0-9]{9}", call["id"]), "IDs should be alphanumeric strings with length 9!"
        )
