"""Choosing the settings and the context size under which a snapshot's window is computed."""

from dataclasses import replace
from typing import Any

from chatagent.agent.request_conditions import RequestConditions
from chatagent.history.thread_settings import ThreadSettings, apply_recorded_settings


def resolve_conditions(
    thread_settings: ThreadSettings,
    recorded: dict[str, Any],
    overrides: dict[str, Any],
    context_size: int | None,
    *,
    is_past: bool,
) -> tuple[RequestConditions, RequestConditions]:
    """Return the conditions for displaying a checkpoint, and the conditions for its next turn.

    `recorded` is the checkpoint's `settings` channel, and `context_size` is the configured size, if any.
    With `is_past`, the checkpoint is displayed under `recorded`. `overrides` apply to both results.
    """
    current_settings = thread_settings.load_with_overrides(overrides)
    effective_size = context_size
    # The size that the last turn detected applies to the same model, unless `context_size` has changed.
    if current_settings.model in (None, recorded.get("model")) and effective_size in (
        None,
        recorded.get("context_given"),
    ):
        effective_size = recorded.get("context")
    next_conditions = RequestConditions(current_settings, effective_size)
    if not is_past:
        return next_conditions, next_conditions
    past_settings = apply_recorded_settings(current_settings, recorded).with_options(
        thread_settings.validate_overrides(overrides)
    )
    # The recorded `window_step` belongs to a different window size.
    if overrides.get("window") and not overrides.get("window_step"):
        past_settings = replace(past_settings, window_step=current_settings.window_step)
    return RequestConditions(
        past_settings, recorded.get("context", next_conditions.context_size)
    ), next_conditions
