"""Lenient accessors for an export's optional fields, so that an unexpected type does not fail the import."""

import json
from typing import Any

from chatagent.text import sanitize_json_value


def coerce_to_dict(value: Any) -> dict[str, Any]:
    """Return `value` as a dict, parsing it if it is JSON text. Return an empty dict for any other value."""
    if isinstance(value, str):
        value = parse_json_or_none(value)
    return value if isinstance(value, dict) else {}


def filter_dicts(value: Any) -> list[dict[str, Any]]:
    """Return the dicts in the list `value`, or an empty list if `value` is not a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def get_string(fields: dict[str, Any], *keys: str) -> str:
    """Return the first non-empty string that `fields` has under one of `keys`, or ""."""
    for key in keys:
        if (value := fields.get(key)) and isinstance(value, str):
            return value
    return ""


def parse_json_or_none(text: str) -> Any:
    """Parse `text` as JSON, allowing control characters in strings. Return None if it is invalid."""
    try:
        return sanitize_json_value(json.loads(text, strict=False))
    except ValueError, RecursionError:
        return None
