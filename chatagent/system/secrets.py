"""Masking API keys and passwords in traces and recorded cases."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

SECRET_PLACEHOLDER = "[key]"
_MIN_SECRET_LENGTH = 8  # a shorter value would match ordinary text by chance
_SECRET_VARIABLE_PATTERN = re.compile(r"(key|token|secret|password|passwd|credentials?)$", re.IGNORECASE)
# Stricter than the pattern for variables: in a graph's state, a field `key` or `token` is rarely a secret.
_SECRET_FIELD_PATTERN = re.compile(
    r"((api|access|auth|authorization|refresh|secret|private)[-_]?(key|token)|secret|password|authorization)$",
    re.IGNORECASE,
)
_KNOWN_KEY_FORMATS = r"\b(?:sk-|gsk_|xai-|lsv2_|ghp_|hf_|AIza|tvly-)(?=[\w-]*\d)[\w-]{20,}"


def is_secret_name(name: str) -> bool:
    """Return whether the variable `name` ends in a word such as KEY, TOKEN or PASSWORD."""
    return bool(_SECRET_VARIABLE_PATTERN.search(name))


class SecretMasker:
    """A filter that replaces secrets in JSON-like data with `SECRET_PLACEHOLDER`.

    It masks the values that have a secret's name in the environment or in `sources`, wherever they occur; any
    field that has a secret's name; and any text in a known API key format.
    """

    def __init__(self, *sources: Any) -> None:
        known_secrets = sorted(set(_find_secrets([dict(os.environ), *sources])), key=len, reverse=True)
        self._pattern = re.compile("|".join([*map(re.escape, known_secrets), _KNOWN_KEY_FORMATS]))

    def mask_secrets(self, value: Any) -> Any:
        """Return a copy of `value` with the secrets masked, recursing into lists and dicts."""
        if isinstance(value, str):
            return self._pattern.sub(SECRET_PLACEHOLDER, value)
        if isinstance(value, list):
            return list(map(self.mask_secrets, value))
        if not isinstance(value, dict):
            return value
        return {name: self.mask_secrets(self.mask_field(name, item)) for name, item in value.items()}

    def mask_field(self, name: object, value: Any) -> Any:
        """Return the placeholder if `value` is a non-empty string in a secret field `name`, else `value`."""
        return (
            SECRET_PLACEHOLDER
            if value and isinstance(value, str) and _SECRET_FIELD_PATTERN.search(str(name))
            else value
        )


def _find_secrets(value: Any, name: str = "") -> Iterator[str]:
    """Yield the strings in `value` that are stored under a secret's name. `name` is the key of `value`."""
    if isinstance(value, str):
        if len(value) >= _MIN_SECRET_LENGTH and (is_secret_name(name) or _SECRET_FIELD_PATTERN.search(name)):
            yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find_secrets(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _find_secrets(item, name)
