"""A model's capabilities: inferred from its spec and profile, then corrected after server rejections."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from chatagent.models.servers import ModelServer, ProviderTables, resolve_server

LOCAL_PROFILE = {"image_inputs": False}
_UNSUPPORTED_PATTERN = "support|requires|not allowed|not permitted|unrecognized|unknown|enable|extra"
_USER_FIRST_MODEL_PATTERN = (
    "anthropic|claude|bedrock|gemini|gemma|google|m[ia][a-z]*stral|mixtral|deepseek-reasoner"
)
# The fields that affect the messages of a request, and therefore its preview.
_PREVIEWED_FIELDS = ("tools", "media", "system_role", "alternates", "needs_user_first")
_PROFILE_KEY_BY_MEDIA_TYPE = {
    "image": "image_inputs",
    "file": "pdf_inputs",
    "audio": "audio_inputs",
    "video": "video_inputs",
}


@dataclass(frozen=True)
class ModelCapabilities:
    """What a model accepts in a request, and what it requires.

    Attributes:
        api: One of `API_NAMES`, or "" for any other LangChain model.
        tools: Whether the model accepts tools.
        media: The accepted media block types: "image", "file", "audio" or "video".
        system_role: Whether the model accepts system messages.
        alternates: Whether user and assistant messages must alternate, as some chat templates require.
        needs_user_first: Whether a request that starts with a reply is rejected.
        supports_prefill: Whether the model continues a partial reply at the end of a request. None means only
            if this model generated that reply on llama.cpp.
        needs_cache_control: Whether prompt caching requires `cache_control` breakpoints.
        accepts_signed_reasoning: Whether the model's signed reasoning is sent back while its prefix is
            unchanged.
        needs_reasoning: Whether replies in a turn with tool calls must include `reasoning_content`. None
            means only if the model has returned that field.
        needs_signatures: Whether tool calls must include thought signatures, as for Gemini.
        outputs_reasoning: Whether to request the model's reasoning in the response.
        reports_usage: Whether the server accepts `stream_options.include_usage`.
        max_tokens_parameter: The name of the request parameter that limits the reply's length.
    """

    api: str = ""
    tools: bool = True
    media: frozenset[str] = frozenset(["image"])
    system_role: bool = True
    alternates: bool = True
    needs_user_first: bool = False
    supports_prefill: bool | None = None
    needs_cache_control: bool = False
    accepts_signed_reasoning: bool = True
    needs_reasoning: bool | None = None
    needs_signatures: bool = False
    outputs_reasoning: bool = False
    reports_usage: bool = True
    max_tokens_parameter: str = "max_tokens"


def infer_capabilities(
    spec: str, server: ModelServer | None, profile: Mapping[str, Any]
) -> ModelCapabilities:
    """Infer the capabilities of the model `spec` from its name, its `server` and LangChain's `profile`.

    `server` is None for a model that chatagent does not connect to itself.
    """
    api, spec_and_address = (server.api, f"{spec} {server.address}".lower()) if server else ("", "")
    if api == "openai" and "//api.openai.com/" in f"{spec_and_address}/":
        api = "responses"
    # If the profile is silent, assume that a server accepts only images, and any other model all media types.
    media = {
        media_type
        for media_type, profile_key in _PROFILE_KEY_BY_MEDIA_TYPE.items()
        if profile.get(profile_key, media_type == "image" or not server)
    }
    if re.search("deepseek-(chat|reasoner|r1)", spec_and_address):
        media = set()
    return ModelCapabilities(
        api=api,
        tools=profile.get("tool_calling", True),
        media=frozenset(media),
        alternates=server is not None,
        needs_user_first=api == "anthropic"
        or bool(re.search(_USER_FIRST_MODEL_PATTERN, f"{spec.lower()} {spec_and_address}")),
        supports_prefill=True if api == "ollama" or spec.partition(":")[0] == "local" else None,
        needs_cache_control=api == "anthropic"
        or ("openrouter" in spec_and_address and "claude" in spec_and_address),
        needs_reasoning=True if re.search("deepseek|kimi|moonshot", spec_and_address) else None,
        needs_signatures=bool(re.search("gemini|googleapis", spec_and_address))
        and "openrouter" not in spec_and_address,
        outputs_reasoning=bool(profile.get("reasoning_output")),
    )


def predict_capabilities(
    spec: str, providers: ProviderTables, overrides: str | None = None
) -> ModelCapabilities:
    """Return the capabilities of `spec` without loading it. `overrides` is a result of `encode_overrides`."""
    provider = spec.partition(":")[0]
    if provider == "local":
        capabilities = infer_capabilities(spec, ModelServer("local", "http://127.0.0.1"), LOCAL_PROFILE)
    else:
        capabilities = infer_capabilities(
            spec, resolve_server(provider, providers) if ":" in spec else None, {}
        )
    fields = {
        name: value for name, value in json.loads(overrides or "{}").items() if name in _PREVIEWED_FIELDS
    }
    fields["media"] = frozenset(fields.get("media", capabilities.media))
    return replace(capabilities, **fields)


def encode_overrides(actual: ModelCapabilities, predicted: ModelCapabilities) -> str | None:
    """Return as JSON the previewed fields in which `actual` differs from `predicted`, or None."""
    names = [name for name in _PREVIEWED_FIELDS if getattr(actual, name) != getattr(predicted, name)]
    return json.dumps({name: getattr(actual, name) for name in names}, default=sorted) if names else None


def downgrade_capabilities(
    error_text: str,
    capabilities: ModelCapabilities,
    sent_tools: bool,
    sent_media: bool,
    starts_with_reply: bool,
) -> ModelCapabilities | None:
    """Return the capabilities to retry with after a rejection, or None if `error_text` suggests no change.

    Servers have no error codes for these cases, so the text is matched against patterns. The first rule that
    applies and changes `capabilities` is used.

    Args:
        error_text: The server's error message.
        capabilities: The capabilities that the rejected request was built with.
        sent_tools: Whether the request offered tools.
        sent_media: Whether the request contained images or other media.
        starts_with_reply: Whether the request's first non-system message was a reply.
    """

    def error_matches(*patterns: str) -> bool:
        return all(re.search(pattern, error_text, re.IGNORECASE) for pattern in patterns)

    is_chat_completions = capabilities.api == "openai"
    rules: list[tuple[bool, dict[str, Any]]] = [
        (is_chat_completions and error_matches("/responses|responses api"), {"api": "responses"}),
        (is_chat_completions and error_matches("stream_options|include_usage"), {"reports_usage": False}),
        (
            is_chat_completions and error_matches("max_completion_tokens"),
            {"max_tokens_parameter": "max_completion_tokens"},
        ),
        (
            is_chat_completions and error_matches("reasoning_content"),
            {"needs_reasoning": error_matches("missing|passed back|required")},
        ),
        (is_chat_completions and error_matches("thought.?signature"), {"needs_signatures": True}),
        (error_matches("reasoning summar|encrypted content is not supported"), {"outputs_reasoning": False}),
        (
            error_matches("signature|thinking`? block|'reasoning'|encrypted.content"),
            {"accepts_signed_reasoning": False},
        ),
        (error_matches("prefill"), {"supports_prefill": False}),
        (error_matches("cache_control"), {"needs_cache_control": False}),
        (sent_media and error_matches("image|vision|multi.?modal"), {"media": frozenset()}),
        (error_matches("system (role|message|prompt)|developer instruction", "not "), {"system_role": False}),
        (error_matches("alternate"), {"alternates": True}),
        (starts_with_reply and error_matches("alternate|first|begin|start"), {"needs_user_first": True}),
        (
            sent_tools
            and (error_matches("alternate") or error_matches("tool|function.call", _UNSUPPORTED_PATTERN)),
            {"tools": False},
        ),
    ]
    candidates = (replace(capabilities, **change) for applies, change in rules if applies)
    return next((candidate for candidate in candidates if candidate != capabilities), None)
