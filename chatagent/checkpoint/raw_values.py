"""Lossless decoding and re-encoding of stored MessagePack values, without loading any class."""

from typing import Any

import ormsgpack


class SerializedObject:
    """A MessagePack extension value, which is how LangGraph serializes a Python object.

    Attributes:
        code: The extension type code.
        parts: The decoded payload: usually the module name, the class name, and then the object's fields.
    """

    def __init__(self, code: int, parts: Any) -> None:
        self.code, self.parts = code, parts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SerializedObject) and self.parts == other.parts


def unpack_raw(data: bytes) -> Any:
    """Decode MessagePack `data`, representing each extension value as a `SerializedObject`."""
    return ormsgpack.unpackb(
        data,
        ext_hook=lambda code, payload: SerializedObject(code, unpack_raw(payload)),
        option=ormsgpack.OPT_NON_STR_KEYS,
    )


def pack_raw(value: Any) -> bytes:
    """Encode `value` as MessagePack. This is the inverse of `unpack_raw`."""
    return ormsgpack.packb(
        value,
        default=lambda serialized: ormsgpack.Ext(serialized.code, pack_raw(serialized.parts)),
        option=ormsgpack.OPT_NON_STR_KEYS,
    )
