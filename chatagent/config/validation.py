"""Validators that convert a setting's raw value from TOML, a flag or a keyword argument.

A validator raises `TypeError` or `ValueError` for an invalid value, which `validate_value` turns into a
`UsageError`. They do not use pydantic, because every command imports them and pydantic is slow to import.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from chatagent.errors import UsageError, mask_password
from chatagent.text import replace_surrogates, sanitize_json_value

UNSET = ""  # the value that resets an optional setting to None
API_NAMES = ("openai", "responses", "anthropic", "ollama")
# The request parameters that chatagent sets from the conversation and the context size.
_RESERVED_PARAMETERS = ("model", "messages", "input", "system", "tools", "stream", "num_ctx")


class SettingSpec(NamedTuple):
    """The validator of a setting, and the help for its flag.

    Attributes:
        expected: A description of the valid values, which completes the message "NAME must be ...".
        validate: Converts a raw value. Raises `TypeError`, `ValueError` or a more specific `UsageError`.
        metavar: The placeholder for the flag's value, or "" for a boolean flag.
        help: The flag's help text, or "" for a setting without a flag.
    """

    expected: str
    validate: Callable[[Any], Any]
    metavar: str = ""
    help: str = ""


def validate_value(label: str, spec: SettingSpec, value: Any, show_value: bool) -> Any:
    """Return `value` as converted by `spec`.

    Raises:
        UsageError: `value` is invalid. The message names `label`, and includes `value` if `show_value`.
    """
    try:
        return spec.validate(value)
    except TypeError, ValueError, RecursionError:
        raise UsageError(f"{label} must be {spec.expected}{f', not {value!r}' * show_value}.") from None


def _return_if(condition: object, value: Any) -> Any:
    """Return `value` if `condition` is true, and otherwise raise `ValueError`."""
    if not condition:
        raise ValueError
    return value


def make_count_validator(maximum: int) -> Callable[[Any], int]:
    """Return a validator for an integer from 1 to `maximum`, which also accepts a string of digits."""

    def validate_count(value: Any) -> int:
        number = int(_return_if(type(value) in (int, str), value))
        return int(_return_if(1 <= number <= maximum, number))

    return validate_count


def validate_text(value: Any) -> str:
    """Accept a string, and replace its lone surrogates."""
    return replace_surrogates(_return_if(isinstance(value, str), value))


def validate_model(value: Any) -> str:
    """Accept a non-empty model spec, and strip it. `split_spec` checks its syntax later."""
    return str(_return_if(validate_text(value), value)).strip()


def validate_url(value: Any) -> str:
    """Accept an HTTP or HTTPS URL with a host, and strip it."""
    parts = urlsplit(validate_text(value).strip())
    return str(
        _return_if(parts.scheme in ("http", "https") and parts.hostname and parts.port != 0, value)
    ).strip()


def make_optional(validate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return a validator that converts `UNSET` and "default" to None, and otherwise calls `validate`."""
    return lambda value: None if value in (UNSET, "default") else validate(value)


def validate_temperature(value: Any) -> float:
    """Accept a number, or a numeric string, from 0 to 100."""
    number = float(_return_if(type(value) in (int, float, str), value))
    return float(_return_if(0 <= number <= 100, number))


def make_pattern_validator(pattern: str) -> Callable[[Any], str]:
    """Return a validator for strings that fully match the regular expression `pattern`."""
    return lambda value: str(_return_if(re.fullmatch(pattern, validate_text(value)), value))


def validate_parameters(value: Any) -> dict[str, Any]:
    """Convert extra request parameters, as a mapping or a list of "KEY=JSON" strings, to a JSON dict.

    Raises:
        UsageError: A key is reserved for chatagent.
    """
    if not isinstance(value, Mapping):
        pairs = (pair.split("=", 1) for pair in validate_text_list(value))
        value = {key.strip(): json.loads(text) for key, text in pairs}
    if reserved_keys := [key for key in value if key in _RESERVED_PARAMETERS]:
        hint = "Use the `context` setting." if "num_ctx" in reserved_keys else "Remove it."
        raise UsageError(f"chatagent sets `{reserved_keys[0]}` itself, so it cannot be a `param`.", hint)
    return dict(
        sanitize_json_value(json.loads(json.dumps(dict(_return_if(all(value), value)), allow_nan=False)))
    )


def validate_boolean(value: Any) -> bool:
    """Accept only True or False."""
    return bool(_return_if(isinstance(value, bool), value))


class DatabaseUrl(str):
    """A database URL whose `repr` masks the password, as in a traceback or the `repr` of a `Config`."""

    def __repr__(self) -> str:
        return repr(mask_password(str(self)))


def parse_postgres_url(text: str) -> DatabaseUrl | None:
    """Return `text` as a `postgresql://` URL without any SQLAlchemy `+driver`, or None for other text."""
    scheme = re.match(r"postgres(ql)?(\+\w+)?://", text)
    return DatabaseUrl(f"postgresql://{text[scheme.end() :]}") if scheme else None


def validate_database(value: Any) -> Path | str:
    """Convert a PostgreSQL URL to a `DatabaseUrl`, and a file path to a `Path`. Other URLs are invalid."""
    if not (isinstance(value, str) and re.match(r"[a-z][a-z0-9]+(\+\w+)?://", value)):
        return _validate_path(value)
    return DatabaseUrl(_return_if(url := parse_postgres_url(value), url))


def _validate_path(value: Any) -> Path:
    return Path(_return_if(value, value)).expanduser()


def validate_directory(value: Any) -> Path:
    """Accept the path of an existing directory, and resolve it."""
    path = Path(value).expanduser().resolve()
    return Path(_return_if(path.is_dir(), path))


def validate_text_list(value: Any) -> tuple[str, ...]:
    """Convert a list or tuple of strings to a tuple."""
    return tuple(map(validate_text, _return_if(isinstance(value, list | tuple), value)))


def _validate_tables(value: Any) -> dict[str, dict[str, Any]]:
    """Accept a dict whose values are all dicts."""
    tables = _return_if(isinstance(value, dict), value).values()
    return dict(_return_if(all(isinstance(table, dict) for table in tables), value))


def validate_mcp_servers(value: Any) -> Any:
    """Validate the `[mcp.NAME]` tables: each needs a `command` or a `url`, and any `timeout` is positive."""
    for name, table in _validate_tables(value).items():
        _return_if("command" in table or "url" in table, table)
        timeout_spec = SettingSpec(
            "a number of seconds",
            lambda seconds: _return_if(type(seconds) in (int, float) and seconds > 0, seconds),
        )
        validate_value(f"`mcp.{name}.timeout`", timeout_spec, table.get("timeout", 1), show_value=True)
    return value


_PROVIDER_KEY_SPECS = {
    "url": SettingSpec('a URL such as "http://localhost:1234/v1"', validate_url),
    "api": SettingSpec(f"one of {', '.join(API_NAMES)}", make_pattern_validator("|".join(API_NAMES))),
    "key_env": SettingSpec(
        "the name of the variable that holds the key, not the key", make_pattern_validator(r"[A-Za-z_]\w*")
    ),
    "key_command": SettingSpec(
        'a list such as ["pass", "show", "NAME"]',
        lambda value: _return_if(validate_text_list(value), list(value)),
    ),
}


def validate_providers(value: Any) -> dict[str, dict[str, Any]]:
    """Validate the `[providers.NAME]` tables.

    Raises:
        UsageError: A name is invalid or reserved, a key is unknown or invalid, `url` is missing, or both
            `key_env` and `key_command` are set.
    """
    providers = {}
    for name, table in _validate_tables(value).items():
        table_name = f"providers.{name}"
        if not re.fullmatch(r"[\w.-]+", name) or name in ("local", "echo"):
            hint = "Use letters, digits, - and _. The names local and echo are reserved."
            raise UsageError(f"`{table_name}` is not a valid provider name.", hint)
        providers[name] = _validate_table(table_name, table, _PROVIDER_KEY_SPECS, show_values=False)
        if "url" not in table:
            raise UsageError(
                f"`{table_name}.url` is missing.", 'Add it, as in url = "http://localhost:1234/v1".'
            )
        if "key_env" in table and "key_command" in table:
            raise UsageError(f"`{table_name}` has both `key_env` and `key_command`.", "Keep one of them.")
    return providers


def validate_presets(value: Any, specs: Mapping[str, SettingSpec]) -> dict[str, dict[str, Any]]:
    """Validate the `[presets.NAME]` tables. `specs` has the settings that a preset may contain."""
    return {
        name: _validate_table(f"presets.{name}", table, specs)
        for name, table in _validate_tables(value).items()
    }


def _validate_table(
    table_name: str, table: Mapping[str, Any], specs: Mapping[str, SettingSpec], show_values: bool = True
) -> dict[str, Any]:
    """Validate each entry of `table` with its spec in `specs`, and reject unknown keys."""
    if unknown_keys := [key for key in table if key not in specs]:
        raise UsageError(
            f"`{table_name}.{unknown_keys[0]}` is not a known key.", f"Known: {', '.join(specs)}."
        )
    return {
        key: validate_value(f"`{table_name}.{key}`", specs[key], value, show_values)
        for key, value in table.items()
    }
