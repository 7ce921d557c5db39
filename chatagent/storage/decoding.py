"""Decode stored values to plain data and `Message` records, without importing LangGraph or user classes."""

from collections.abc import Callable
from typing import Any

import ormsgpack

from chatagent.checkpoint import attachments, langgraph_compat
from chatagent.checkpoint.objects import ObjectTable
from chatagent.errors import StorageError
from chatagent.records import Message

ExtensionHook = Callable[[int, bytes], Any]  # Decodes a MessagePack extension from its code and data.


def decode_value(encoding: str, data: bytes, hook: ExtensionHook | None = None) -> Any:
    """Decode a stored value to plain dicts and lists, without loading any class.

    Args:
        encoding: The serializer's type tag, from the row's `type` column.
        data: The serialized value.
        hook: Decodes each serialized object. The default is `decode_object_fields`.

    Raises:
        StorageError: `encoding` needs a custom serializer, as encrypted or pickled data does.
    """
    if encoding == "msgpack":
        return ormsgpack.unpackb(
            data, ext_hook=hook or decode_object_fields, option=ormsgpack.OPT_NON_STR_KEYS
        )
    if encoding in ("null", "bytes", "bytearray"):
        return data or None
    raise StorageError(
        f"This thread has the encoding {encoding!r}, which only the serializer that wrote it can decode."
    )


def decode_object_fields(code: int, data: bytes, hook: ExtensionHook | None = None) -> Any:
    """Decode a MessagePack extension, LangGraph's `(module, class, fields, ...)`, to the object's fields.

    A `DeltaChannel` snapshot decodes to its value, and an `Overwrite` to its dict form. `hook` decodes nested
    objects.
    """
    value = decode_value("msgpack", data, hook)
    if code == langgraph_compat.DELTA_SNAPSHOT_CODE:
        return value
    if len(value) > 2 and value[1] == "Overwrite":
        return {"__overwrite__": value[2]["value"]}
    return value[2] if len(value) > 2 else value


def to_message_with_attachments(objects: ObjectTable, item: Any) -> Message:
    """Convert a decoded `chat_objects` row to a `Message`, loading its attached texts but not its images."""
    if isinstance(item, dict) and isinstance(item.get("content"), list):
        item["content"] = attachments.resolve_markers(
            objects, item["content"], convert_image=lambda image: image
        )
    return to_message(item)


def to_message(item: Any) -> Message:
    """Convert any form that LangGraph accepts to a `Message`: a dict, a (role, text) pair, or text."""
    if isinstance(item, Message):
        return item
    if isinstance(item, list) and len(item) == 2:
        return Message.from_fields({"role": item[0], "content": item[1]})
    return Message.from_fields(item if isinstance(item, dict) else {"role": "user", "content": str(item)})
