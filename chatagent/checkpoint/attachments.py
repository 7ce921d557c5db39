"""Storage of a message's images and files as separate objects, which all versions of the message share.

In the stored message, a marker replaces each attachment: `ATTACHMENT_MARKER`, the 16-byte content hash, and
the header of the data URL, if any. An attached text is loaded with its message. An image can stay unloaded,
as an `Attachment`, until it is sent or exported.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from chatagent.checkpoint.objects import ObjectTable, compute_content_hash
from chatagent.checkpoint.raw_values import SerializedObject, pack_raw, unpack_raw
from chatagent.errors import ChatError
from chatagent.records import Attachment, map_block_values

OBJECT_TYPE = "attachment"  # the `type` of an attachment's row in `chat_objects`
ATTACHMENT_MARKER = b"\xc1att\x00"
MIN_ATTACHMENT_LENGTH = 2048  # in characters; a shorter value stays in its message
_HASH_PATTERN = re.compile(re.escape(ATTACHMENT_MARKER) + b"(.{16})", re.DOTALL)


def is_base64_field(block: Mapping[str, Any], key: str) -> bool:
    """Return whether `block[key]` holds base64 data or a base64 data URL, in any provider's block format."""
    if key == "base64" or (key, block.get("type")) == ("data", "base64"):
        return True
    value = block[key]
    return (
        key not in ("text", "content")
        and isinstance(value, str)
        and value.startswith("data:")
        and ";base64," in value[:100]
    )


def extract_attachments(objects: ObjectTable, encoding: str, data: bytes) -> bytes:
    """Store the attachments of the serialized message `data`, and return `data` with markers in their place.

    A leading text block is the message's own text, and is never extracted. `data` is returned unchanged
    unless `encoding` is "msgpack".
    """

    def store_field(block: Mapping[str, Any], key: str) -> Any:
        value = block[key]
        if not (
            isinstance(value, str)
            and len(value) >= MIN_ATTACHMENT_LENGTH
            and (key == "text" or is_base64_field(block, key))
        ):
            return value
        # Exclude a data URL's header, so that the same image is stored once, whether it appears as plain
        # base64 or, as in a trace, as a data URL.
        header_length = value.find(",", 0, 100) + 1 if key != "text" else 0
        objects.store_object(OBJECT_TYPE, payload := value[header_length:].encode())
        return ATTACHMENT_MARKER + compute_content_hash(payload) + value[:header_length].encode()

    def extract_from_content(content: list[Any]) -> list[Any]:
        prompt_blocks = (
            content[:1] if isinstance(content[0], dict) and content[0].get("type") == "text" else []
        )
        return [*prompt_blocks, *map_block_values(content[len(prompt_blocks) :], store_field)]

    return (
        _transform_content(data, extract_from_content)
        if encoding == "msgpack" and len(data) > MIN_ATTACHMENT_LENGTH
        else data
    )


def replace_with_markers(objects: ObjectTable, content: list[Any]) -> list[Any]:
    """Return `content` with each `Attachment` replaced by a serializable value.

    An attachment that `objects` already contains becomes its marker, without being read. Any other attachment
    becomes its data.
    """

    def serialize_field(block: Mapping[str, Any], key: str) -> Any:
        if not isinstance(value := block[key], Attachment):
            return value
        return (
            value.reference
            if objects.get_column_by_hash("key", find_attachment_hashes(value.reference)[0])
            else value.read()
        )

    return list(map_block_values(content, serialize_field))


def resolve_markers(
    objects: ObjectTable, content: list[Any], convert_image: Callable[[Attachment], Any]
) -> list[Any]:
    """Return stored `content` with its attachment markers resolved.

    A marker for a text becomes that text. Any other marker becomes `convert_image(attachment)`, so the caller
    decides whether to read the data.
    """

    def resolve_field(block: Mapping[str, Any], key: str) -> Any:
        if not (isinstance(value := block[key], bytes) and _HASH_PATTERN.match(value)):
            return value
        attachment = Attachment(value, partial(_read_attachment, objects, value))
        return attachment.read() if key == "text" else convert_image(attachment)

    return list(map_block_values(content, resolve_field))


def inline_attachments(
    objects: ObjectTable, data: bytes, convert_image: Callable[[Attachment], Any]
) -> bytes:
    """Apply `resolve_markers` to the serialized message `data`, without loading the message's class.

    This is the inverse of `extract_attachments`.
    """
    return (
        _transform_content(data, partial(resolve_markers, objects, convert_image=convert_image))
        if ATTACHMENT_MARKER in data
        else data
    )


def find_attachment_hashes(data: bytes) -> list[bytes]:
    """Return the content hash of each attachment marker in `data`."""
    return _HASH_PATTERN.findall(data)


def _read_attachment(objects: ObjectTable, marker: bytes) -> str:
    """Return the original value that `marker` replaced. Raises `ChatError` if the attachment was erased."""
    _, content_hash, url_header = _HASH_PATTERN.split(marker, 1)
    if (data := objects.get_column_by_hash("data", content_hash)) is None:
        raise ChatError("The attachment was erased after its message was read.", "Reopen the thread.")
    return str(url_header + data, "utf-8")


def _transform_content(data: bytes, transform: Callable[[list[Any]], list[Any]]) -> bytes:
    """Apply `transform` to the content blocks of the serialized message `data`, if it has any."""
    message = unpack_raw(data)
    match message:
        case SerializedObject(parts=[_, _, {"content": [_, *_] as content} as fields, *_]):
            fields["content"] = transform(content)
            return data if fields["content"] == content else pack_raw(message)
    return data
