"""Conversion of a graph's values to JSON-compatible data for traces."""

import dataclasses
import uuid
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable
from pydantic import BaseModel

from chatagent.text import sanitize_json_value

_MAX_DEPTH = 20


def to_plain_data(value: Any, depth: int = 0) -> Any:
    """Return `value` as JSON-compatible data. `depth` is the current recursion depth.

    An unsupported or too deeply nested object becomes `<TypeName>`, because its `repr` might reveal an API
    key.
    """
    if value is None or isinstance(value, str | int | float):
        return sanitize_json_value(value.value if isinstance(value, Enum) else value)
    if depth < _MAX_DEPTH:
        if isinstance(value, BaseMessage):
            return {"role": value.type, "content": sanitize_json_value(str(value.text))}
        if isinstance(value, Mapping):
            return {
                sanitize_json_value(str(key)): to_plain_data(item, depth + 1) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [to_plain_data(item, depth + 1) for item in value]
        if not isinstance(value, Runnable) and (field_names := get_field_names(value)):
            return {name: to_plain_data(getattr(value, name, None), depth + 1) for name in field_names}
    return (
        str(value)
        if isinstance(value, date | uuid.UUID | PurePath | Decimal)
        else f"<{type(value).__name__}>"
    )


def get_field_names(value: Any) -> list[str] | None:
    """Return a mapping's keys, the field names of a Pydantic model or a dataclass instance, or else None."""
    if isinstance(value, Mapping):
        return list(map(str, value))
    if isinstance(value, BaseModel):
        return list(type(value).model_fields)
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return [field.name for field in dataclasses.fields(value)] if is_instance else None
