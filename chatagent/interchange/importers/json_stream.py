"""Streams the JSON values of a file, directory or zip archive one at a time, to limit memory use."""

import io
import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from chatagent.errors import ChatError
from chatagent.events import Listener, Progress
from chatagent.interchange.importers.archives import READ_ERRORS, open_source_files
from chatagent.text import sanitize_json_value

MAX_CONVERSATION_CHARACTERS = 200_000_000
_BLOCK_SIZE = 1 << 20
_SEPARATOR_PATTERN = re.compile(r"[\s,]*")
_SURROGATE_ESCAPE_PATTERN = re.compile(r"\\u[dD][89a-fA-F]")


def iter_json_values(path: Path, skipped: list[str], listener: Listener) -> Iterator[tuple[str, Any]]:
    """Yield `(location, value)` for each conversation at `path`, with a location such as "a.jsonl, line 3".

    Args:
        path: A JSON or JSON Lines file, a directory or a zip archive.
        skipped: Receives an error message for each file or line that cannot be read.
        listener: Receives `Progress` events, in bytes, if the source is larger than `_BLOCK_SIZE`.

    Raises:
        ChatError: `path` does not exist, is a corrupt archive, or is too large.
    """
    with open_source_files(path, skipped) as files:
        total_bytes, completed_bytes = sum(file.size for file in files), 0
        for file in files:
            try:
                with file.open() as binary_file:
                    values = _iter_file_values(binary_file, file.name, skipped)
                    for location, value in _group_bare_messages(values):
                        if total_bytes > _BLOCK_SIZE:
                            listener(Progress("Importing", completed_bytes + binary_file.tell(), total_bytes))
                        yield f"{file.name}, {location}", value
            except UnicodeError:
                skipped.append(f"{file.name}: the file is not UTF-8 text.")
            except READ_ERRORS as error:
                skipped.append(f"{file.name}: {error}")
            completed_bytes += file.size


def _iter_file_values(
    binary_file: IO[bytes], file_name: str, skipped: list[str]
) -> Iterator[tuple[str, Any]]:
    """Yield `(location, value)` pairs from one file, detecting its encoding and whether it is JSON Lines.

    An invalid line of a JSON Lines file is reported in `skipped`, and the following lines are still read.
    """
    magic_bytes = binary_file.read(4)
    binary_file.seek(0)
    if magic_bytes == b"PK\x03\x04":
        raise ChatError("the file is a truncated zip archive. Download it again.")
    text_file = io.TextIOWrapper(binary_file, json.detect_encoding(magic_bytes))
    first_lines = [line for _ in range(4) if (line := text_file.readline(8 * _BLOCK_SIZE)).strip()]
    text_file.seek(0)
    if (
        len(first_lines) < 2
        or first_lines[0].strip() in ("[", "{")
        or not any(map(_is_complete_value, first_lines[:2]))
    ):
        yield from (
            (f"conversation {number}", value)
            for number, value in enumerate(_iter_top_level_values(text_file), 1)
        )
    else:
        for number, line in enumerate(iter(lambda: text_file.readline(MAX_CONVERSATION_CHARACTERS), ""), 1):
            try:
                if line.strip():
                    yield f"line {number}", _decode_value(line.strip(), 0, reject_trailing_data=True)[0]
            except (ValueError, ChatError) as error:
                skipped.append(f"{file_name}, line {number}: {getattr(error, 'msg', error)}")
    text_file.detach()


def _is_complete_value(line: str) -> bool:
    """Return whether `line` is exactly one JSON object or array."""
    try:
        return line.startswith(("{", "[")) and bool(_decode_value(line.strip(), 0, reject_trailing_data=True))
    except ValueError, ChatError:
        return False


def _iter_top_level_values(text_file: IO[str]) -> Iterator[Any]:
    """Yield the items of a top-level array, or else each top-level value, reading the file in blocks.

    An object with a `conversations` list is replaced by the items of that list.

    Raises:
        ChatError: The JSON is invalid or truncated, or a value exceeds `MAX_CONVERSATION_CHARACTERS`.
    """
    buffer, discarded_line_count = text_file.read(_BLOCK_SIZE), 0
    offset = len(buffer) - len(buffer.lstrip())
    in_array = buffer.startswith("[", offset)
    offset += in_array
    while True:
        offset = _SEPARATOR_PATTERN.match(buffer, offset).end()  # type: ignore[union-attr]
        if in_array and buffer.startswith("]", offset):
            if (buffer[offset + 1 :] + text_file.read(_BLOCK_SIZE)).strip():
                raise ChatError("the data after the closing bracket was not read.")
            return
        try:
            value, offset = _decode_value(buffer, offset)
        except json.JSONDecodeError as error:
            needs_more_input = error.pos >= len(buffer) - 12 or error.msg.startswith("Unterminated")
            if len(buffer) - offset > MAX_CONVERSATION_CHARACTERS:
                raise ChatError(
                    f"one conversation is over {MAX_CONVERSATION_CHARACTERS:,} characters."
                ) from None
            if not (
                next_block := text_file.read(max(_BLOCK_SIZE, len(buffer) - offset))
                if needs_more_input
                else ""
            ):
                if offset == len(buffer) and not in_array:
                    return
                problem = (
                    "the JSON is truncated"
                    if needs_more_input and len(buffer) > 12
                    else f"the file is not JSON: {error.msg}"
                )
                raise ChatError(f"{problem} (line {discarded_line_count + error.lineno}).") from None
            discarded_line_count += buffer.count("\n", 0, offset)
            buffer, offset = buffer[offset:] + next_block, 0
        else:
            is_wrapper = isinstance(value, dict) and isinstance(value.get("conversations"), list)
            yield from value["conversations"] if is_wrapper else [value]


def _decode_value(buffer: str, start: int, reject_trailing_data: bool = False) -> tuple[Any, int]:
    """Decode the JSON value at `buffer[start]`, replacing lone surrogates. Return it and its end offset."""
    try:
        value, end = _DECODER.raw_decode(buffer, start)
        if reject_trailing_data and end < len(buffer):
            raise json.JSONDecodeError("Extra data", buffer, end)
        has_surrogates = _SURROGATE_ESCAPE_PATTERN.search(buffer, start, end)
        return sanitize_json_value(value) if has_surrogates else value, end
    except RecursionError:
        raise ChatError("the JSON is nested too deeply to decode.") from None


def _group_bare_messages(values: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Merge each run of top-level message objects into one list, which is imported as one conversation."""
    for are_messages, group in groupby(values, lambda item: isinstance(item[1], dict) and "role" in item[1]):
        if are_messages:
            locations, messages = zip(*group, strict=True)
            yield locations[0], list(messages)
        else:
            yield from group


# An integer that may not fit in 64 bits cannot be stored, so it is decoded as a string.
_DECODER = json.JSONDecoder(
    strict=False, parse_int=lambda digits: int(digits) if len(digits) < 19 else digits
)
