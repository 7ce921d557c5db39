"""Short labels for models, presets, actions, titles, dates and costs."""

import re
from collections.abc import Sequence
from datetime import datetime

from chatagent.config.settings import Config, Settings
from chatagent.text import count_common_prefix, escape_controls, truncate_to_line

_DISPLAY_NAME_BY_ACTION = {"cut short": "truncated", "regenerate": "edit+replay"}


def shorten_model_name(spec: str, max_length: int) -> str:
    """Return the model `spec` without its provider prefix or directory, truncated to `max_length`."""
    return truncate_to_line((spec.partition(":")[2] or spec).rpartition("/")[2], max_length)


def format_trial_name(model: str, preset: str | None) -> str:
    """Return "preset (model)", or only the model if `preset` is not set."""
    return truncate_to_line(f"{preset} ({model})" if preset else model, 80)


def format_preset_label(config: Config, settings: Settings) -> str:
    """Return the active preset's name, with "*" if `settings` differ from it, or "" if there is no preset."""
    preset = config.presets.get(settings.preset or "")
    if preset is None:
        return ""
    return escape_controls(settings.preset or "") + "*" * (settings.with_options(preset) != settings)


def format_action_label(action: str) -> str:
    """Return the display name of the `action` label that a checkpoint's metadata stores."""
    return _DISPLAY_NAME_BY_ACTION.get(action) or escape_controls(action)


def find_divergence_index(text: str, other: str) -> int:
    """Return the index in `text` of the first word that differs from `other`.

    If `text` is a prefix of `other`, return the index of its last word. The search for the start of the word
    looks back at most 20 characters.
    """
    prefix_length = max(0, min(count_common_prefix(text, other), len(text.rstrip()) - 1))
    partial_word = re.search(r"\S*\Z", text[max(0, prefix_length - 20) : prefix_length])
    return prefix_length - len(partial_word[0] if partial_word else "")


def disambiguate_title(title: str, other_titles: Sequence[str], width: int) -> str:
    """Return `title`, eliding its middle if truncation to `width` would hide how it differs from others.

    That applies if `title` exceeds `width` and shares over two thirds of `width` with one of `other_titles`.
    """
    divergence_index = max(
        (
            find_divergence_index(title, other_title)
            for other_title in other_titles
            if other_title != title and other_title[:8] == title[:8]
        ),
        default=0,
    )
    return (
        f"{title[: width // 4]}…{title[divergence_index:]}"
        if len(title) > width and divergence_index > width * 2 // 3
        else title
    )


def format_short_date(timestamp: str) -> str:
    """Format an ISO 8601 `timestamp` in local time: "3 Apr 14:05" this year, and otherwise "3 Apr 2024"."""
    local_time = datetime.fromisoformat(timestamp).astimezone()
    day = f"{local_time.day} {local_time:%b}"
    return (
        f"{day} {local_time:%H:%M}" if local_time.year == datetime.now().year else f"{day} {local_time.year}"
    )


def format_cost(cost: float) -> str:
    """Format `cost` in US dollars, with four decimals if it is below $0.10 but not zero."""
    return f"${cost:,.2f}" if cost >= 0.1 or not cost else f"${cost:.4f}" if cost >= 0.0001 else "<$0.0001"
