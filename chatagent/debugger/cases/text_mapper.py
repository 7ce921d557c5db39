"""Cached text replacement in a case's turns, each of which shares most messages with the previous turn."""

from collections.abc import Callable
from typing import Any


class TextMapper:
    """Applies `replace` to every string and key in plain data. Each dict object is converted only once."""

    def __init__(self, replace: Callable[[str], str]) -> None:
        self._replace = replace
        # By `id`: the original dict, retained so that its `id` is not reused, and its converted copy.
        self._converted_dicts: dict[int, tuple[object, dict[Any, Any]]] = {}

    def map_strings(self, value: Any) -> Any:
        """Return a copy of `value` with `replace` applied to every string, including dict keys."""
        if isinstance(value, str):
            return self._replace(value)
        if isinstance(value, list):
            return list(map(self.map_strings, value))
        if not isinstance(value, dict):
            return value
        if id(value) not in self._converted_dicts:
            self._converted_dicts[id(value)] = (
                value,
                {self.map_strings(key): self.map_strings(item) for key, item in value.items()},
            )
        return self._converted_dicts[id(value)][1]
