"""Decoding, validating and escaping text from users, models and files, for storage and for display."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

lazy import webencodings

from chatagent.errors import UsageError

MAX_MESSAGE_CHARACTERS = 5_000_000
MAX_NAME_LENGTH = 200
MAX_TITLE_LENGTH = 60
NOT_TEXT_MESSAGE = "is not UTF-8 text, nor UTF-16 with a byte order mark"
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")
# A terminal interprets C0 and C1 controls, and bidirectional overrides reorder the displayed text.
CONTROL_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_TERMINAL_CONTROL_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SINGLE_TOKEN_BYTES = bytes(code for code in range(128) if not chr(code).isalpha() and chr(code) != " ")


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which neither SQLite nor a provider accepts, with U+FFFD."""
    return text if text.isascii() else _SURROGATE_PATTERN.sub("\ufffd", text)


class DecodedText(NamedTuple):
    """A decoded text and the name of its original encoding."""

    text: str
    encoding: str


def decode_text(data: bytes) -> DecodedText:
    """Decode the content of a file or a pipe as UTF-8, or in the encoding of its byte order mark.

    Raises:
        UnicodeError: `data` is invalid in that encoding, or contains a NUL character.
    """
    text, encoding = webencodings.decode(data, "utf-8", errors="strict")
    if "\0" in text:
        raise UnicodeError("the text contains a NUL character")
    return DecodedText(text, encoding.name)


def normalize_newlines(text: str) -> str:
    """Replace CRLF and CR line endings with LF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def sanitize_json_value(value: Any) -> Any:
    """Return a storable copy of JSON data: surrogates are replaced, and integers over 64 bits are strings."""
    if isinstance(value, dict):
        return {replace_surrogates(key): sanitize_json_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(sanitize_json_value, value))
    if isinstance(value, int) and not -(2**63) <= value < 2**63:  # msgpack has no larger integers
        return str(value)
    return replace_surrogates(value) if isinstance(value, str) else value


def parse_json(text: str, label: str) -> Any:
    """Parse and sanitize JSON that the user entered. Raises `UsageError`, naming the input as `label`."""
    try:
        return sanitize_json_value(json.loads(text))
    except (ValueError, RecursionError) as error:
        hint = """JSON strings need double quotes, as in '"yes"' or '{"path": "a.txt"}'."""
        raise UsageError(f"{label} is not JSON: {error}.", hint) from None


def validate_message_text(text: str) -> str:
    """Return `text` with surrogates replaced. Raises `UsageError` if it is blank or too long."""
    if len(text) > MAX_MESSAGE_CHARACTERS:
        raise UsageError(
            f"The message is over {MAX_MESSAGE_CHARACTERS:,} characters.", "Split it into several messages."
        )
    if not text.strip():
        raise UsageError("The message is empty.", "Type some text first.")
    return replace_surrogates(text)


def validate_name(name: str) -> str:
    """Return `name` with its whitespace collapsed.

    Raises:
        UsageError: `name` is blank, is longer than `MAX_NAME_LENGTH` or contains a control character.
    """
    name = " ".join(replace_surrogates(name).split())
    if not name or len(name) > MAX_NAME_LENGTH or name != escape_controls(name):
        raise UsageError(f"A name needs 1 to {MAX_NAME_LENGTH} characters, and no control characters.")
    return name


def escape_controls(text: str) -> str:
    """Replace control and bidirectional characters with visible symbols, so that a terminal ignores them."""
    return CONTROL_PATTERN.sub(_get_control_symbol, text.replace("\r\n", "\n"))


def escape_for_pager(text: str) -> str:
    """Escape like `escape_controls`, but keep the formatting characters that right-to-left text needs."""
    return _TERMINAL_CONTROL_PATTERN.sub(_get_control_symbol, text.replace("\r\n", "\n"))


def escape_json_controls(json_text: str) -> str:
    """Escape the control characters that JSON permits in a string but that a terminal would interpret."""
    if json_text.isascii() and "\x7f" not in json_text:
        return json_text
    return CONTROL_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", json_text)


def list_escaped_forms(text: str) -> set[str]:
    """Return the JSON-escaped and Python-escaped forms of `text` that differ from `text`."""
    forms = json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text)
    return {form[1:-1] for form in forms} - {text}


def split_lines(text: str) -> list[str]:
    """Split at LF and CRLF only. `str.splitlines` also splits at control characters, and so hides them."""
    return text.replace("\r\n", "\n").split("\n")


def truncate_to_line(text: str, max_length: int = MAX_TITLE_LENGTH) -> str:
    """Return the start of `text` on one line. A renderer must still escape its Unicode formatting."""
    line = escape_for_pager(" ".join(text[: max_length * 4].split()))
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def count_common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Count the leading items that are equal, by a binary search over slices, which are compared in C."""
    limit = min(len(first), len(second))
    if first[:limit] == second[:limit]:
        return limit
    return bisect_left(range(limit), True, key=lambda index: first[: index + 1] != second[: index + 1])


def make_excerpt(text: str, start: int, end: int) -> str:
    """Return `text[start:end]`, with an ellipsis on each side where text is omitted."""
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))


def estimate_tokens(text: str) -> int:
    """Return a deliberately high estimate of the number of tokens in `text`, without a tokenizer.

    Each digit, punctuation mark or newline counts as a token, as in many tokenizers. Other characters count
    as a quarter of a token, plus a surcharge for each extra UTF-8 byte, because Chinese costs more than
    English.
    """
    data = text.encode(errors="replace")
    single_token_count = len(data) - len(data.translate(None, _SINGLE_TOKEN_BYTES))
    return int((len(text) - single_token_count) / 4 + single_token_count + (len(data) - len(text)) * 0.65)


def pluralize(count: int, noun: str, plural: str = "") -> str:
    """Return `count` with `noun` or its plural, as in "1,200 messages". The default `plural` appends "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def _get_control_symbol(match: re.Match[str]) -> str:
    """Return the Unicode control picture of a matched C0 character, or U+FFFD for any other character."""
    code = ord(match[0])
    return chr(0x2400 + code) if code < 0x20 else "\ufffd"
