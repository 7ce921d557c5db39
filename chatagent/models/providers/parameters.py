"""Translate a thread's settings into the request parameters of each provider API."""

from collections.abc import Mapping
from typing import Any, cast

from langchain_core.language_models import BaseChatModel

from chatagent.config.settings import Settings
from chatagent.models.capabilities import ModelCapabilities

_THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192}
_MAX_THINKING_BUDGET, _DEFAULT_REPLY_TOKENS = 16_384, 4096


def list_unsupported_settings(
    settings: Settings, capabilities: ModelCapabilities, profile: Mapping[str, Any], model_name: str
) -> list[str]:
    """Return the names of the settings that have a value and that the model is known to reject.

    They are omitted from the request, but remain in the thread's settings for use with another model.
    """
    accepts_temperature = profile.get("temperature", True)
    if capabilities.api == "responses" and model_name.startswith("gpt-5") and "chat" not in model_name:
        accepts_temperature = settings.reasoning == "none"
    accepts_reasoning = profile.get("reasoning_output", True)
    # Reasoning cannot be disabled for this model.
    if capabilities.api == "anthropic" and "reasoning_effort_default" in profile:
        accepts_reasoning = settings.reasoning != "none"
    elif capabilities.api == "anthropic" and settings.reasoning not in (None, "none"):
        accepts_temperature = False  # no Claude model accepts it with thinking enabled
    is_unsupported = {"temperature": not accepts_temperature, "reasoning": not accepts_reasoning}
    return [key for key in is_unsupported if is_unsupported[key] and getattr(settings, key) is not None]


def apply_settings(
    chat_model: BaseChatModel, settings: Settings, capabilities: ModelCapabilities, context_size: int | None
) -> tuple[BaseChatModel, dict[str, Any]]:
    """Return the chat model and the call keywords that apply `settings` for the API `capabilities.api`.

    `context_size` is sent only to Ollama. For other LangChain models, the result may be a modified copy of
    `chat_model`.
    """
    level, parameters = settings.reasoning, dict(settings.param)
    common_keywords = {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
    keywords: dict[str, Any]
    if capabilities.api == "openai":
        keywords = {
            "temperature": settings.temperature,
            capabilities.max_tokens_parameter: settings.max_tokens,
            "reasoning_effort": level,
            "stream_options": {"include_usage": True} if capabilities.reports_usage else None,
            "extra_body": parameters,
        }
    elif capabilities.api == "responses":
        wants_summary = capabilities.outputs_reasoning
        reasoning = _omit_none({"effort": level, "summary": "auto" if wants_summary else None})
        is_reasoning_model = (chat_model.profile or {}).get("reasoning_output", True)
        # With `store=False`, a tool call's encrypted reasoning must be received and then sent back with it.
        include = (
            ["reasoning.encrypted_content"]
            if is_reasoning_model and capabilities.accepts_signed_reasoning
            else None
        )
        keywords = common_keywords | {
            "reasoning": reasoning or None,
            "include": include,
            "extra_body": parameters or None,
        }
    elif capabilities.api == "anthropic":
        keywords = (
            _omit_none(common_keywords)
            | _build_thinking_parameters(chat_model, settings)
            | {"extra_body": parameters or None}
        )
    elif capabilities.api == "ollama":
        think_by_level = {
            None: capabilities.outputs_reasoning or None,
            "none": False,
            "minimal": "low",
            "xhigh": "max",
        }
        options = {
            "num_ctx": context_size,
            "temperature": settings.temperature,
            "num_predict": settings.max_tokens,
        }
        keywords = {"options": _omit_none(options | {"think": think_by_level.get(level, level)}) | parameters}
    else:
        return _apply_model_fields(
            chat_model, _omit_none(common_keywords | {"reasoning_effort": level}) | parameters
        )
    return chat_model, _omit_none(keywords)


def _build_thinking_parameters(chat_model: BaseChatModel, settings: Settings) -> dict[str, Any]:
    """Return Anthropic's request parameters for `settings.reasoning`.

    Newer Claude models take an effort level, and omit their thinking unless `display` requests it. Older
    models take a token budget, which counts towards `max_tokens`.
    """
    profile, level = cast(dict[str, Any], chat_model.profile or {}), settings.reasoning
    adaptive_thinking = {"thinking": {"type": "adaptive", "display": "summarized"}}
    if level is None:
        return adaptive_thinking if "reasoning_effort_default" in profile else {}
    if level == "none":
        return {"thinking": {"type": "disabled"}}
    if "max" in profile.get("reasoning_effort_levels", ()):
        return adaptive_thinking | {"effort": "low" if level == "minimal" else level}
    budget = _THINKING_BUDGETS.get(level, _MAX_THINKING_BUDGET)
    max_tokens = budget + (settings.max_tokens or _DEFAULT_REPLY_TOKENS)
    return {"thinking": {"type": "enabled", "budget_tokens": budget}, "max_tokens": max_tokens}


def _apply_model_fields(
    chat_model: BaseChatModel, values: dict[str, Any]
) -> tuple[BaseChatModel, dict[str, Any]]:
    """Return a copy of `chat_model` with the `values` that are its fields set, and the remaining `values`.

    Every LangChain model reads its own fields, but not every model accepts them as call keywords.
    """
    if not values:
        return chat_model, {}
    fields = type(chat_model).model_fields
    field_names = {"max_tokens": "num_predict"} if "num_predict" in fields else {}
    field_names |= {alias: name for name, field in fields.items() for alias in (field.alias, name) if alias}
    update = {field_names[key]: value for key, value in values.items() if key in field_names}
    return chat_model.model_copy(update=update), {
        key: value for key, value in values.items() if key not in field_names
    }


def _omit_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
