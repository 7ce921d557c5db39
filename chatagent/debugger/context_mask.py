"""Masking of a graph's `context` and `configurable` values in its traces and recorded cases."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from chatagent.debugger.graph_options import GraphOptions
from chatagent.debugger.json_conversion import to_plain_data
from chatagent.text import list_escaped_forms

_MIN_TEXT_LENGTH = 3  # a shorter value occurs in ordinary text by chance
_MIN_NUMBER_LENGTH = 4
_MIN_TEMPLATE_PART_LENGTH = 12
_TEMPLATE_FIELD_PATTERN = re.compile(r"\{\w*\}")


class ContextMask:
    """Replaces each `context` and `configurable` value with its path, such as `[context.user_id]`.

    Escaped and URL-encoded forms are replaced too. The mask is falsy if it has no value to replace.
    """

    def __init__(self, options: GraphOptions) -> None:
        sources = {"context": _omit_default_fields(options.context), "configurable": options.configurable}
        self._placeholders = {
            form: placeholder
            for name, value in sources.items()
            for text, placeholder in _iter_placeholders(to_plain_data(value), name)
            for form in (text, *list_escaped_forms(text), quote(text), quote_plus(text))
        }
        # Each placeholder maps to itself, so that masking twice changes nothing.
        self._placeholders |= {placeholder: placeholder for placeholder in self._placeholders.values()}
        alternatives = map(_build_word_pattern, sorted(self._placeholders, key=len, reverse=True))
        self._pattern = re.compile("|".join(alternatives)) if self._placeholders else None

    def __bool__(self) -> bool:
        return self._pattern is not None

    def mask_text(self, text: str) -> str:
        """Return `text` with each masked value replaced by its placeholder."""
        return self._pattern.sub(lambda match: self._placeholders[match[0]], text) if self._pattern else text

    def mask_value(self, value: Any) -> Any:
        """Apply `mask_text` to every string in the plain data `value`, except keys and `type` fields."""
        if isinstance(value, dict):
            return {key: item if key == "type" else self.mask_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.mask_value, value))
        return self.mask_text(value) if isinstance(value, str) else value

    def mask_message(self, message: BaseMessage) -> BaseMessage:
        """Return a masked copy of `message` without an ID, or `message` itself if nothing needs masking."""
        content = self.mask_value(message.content)
        return (
            message
            if content == message.content
            else message.model_copy(update={"content": content, "id": None})
        )


def _omit_default_fields(context: Any) -> Any:
    """Return the non-default fields of a Pydantic model or a dataclass, or any other `context` unchanged.

    Default values are part of the graph's code, so a check must be able to compare them.
    """
    if isinstance(context, BaseModel):
        defaults = {name: field.default for name, field in type(context).model_fields.items()}
    elif dataclasses.is_dataclass(context):
        defaults = {field.name: field.default for field in dataclasses.fields(context)}
    else:
        return context
    fields = {name: to_plain_data(getattr(context, name, None)) for name in defaults}
    return {name: value for name, value in fields.items() if value != to_plain_data(defaults[name])}


def _iter_placeholders(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Yield each maskable text in `value` with its placeholder, including a template's literal parts."""
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _iter_placeholders(item, f"{path}.{key}")
    elif isinstance(value, str):
        parts = (part.strip() for part in _TEMPLATE_FIELD_PATTERN.split(value))
        yield from ((part, f"[{path}]") for part in parts if len(part) >= _MIN_TEMPLATE_PART_LENGTH)
        if len(value.strip()) >= _MIN_TEXT_LENGTH:
            yield value.strip(), f"[{path}]"
    elif type(value) in (int, float) and len(str(value)) >= _MIN_NUMBER_LENGTH:
        yield str(value), f"[{path}]"


def _build_word_pattern(text: str) -> str:
    """Return a regex that matches a short `text` only as a whole ASCII word, and a long `text` anywhere."""
    if len(text) >= _MIN_TEMPLATE_PART_LENGTH:
        return re.escape(text)
    return rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])"
