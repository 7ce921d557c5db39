"""Read the config file and the `CHATAGENT_*` environment variables, and write settings to the file."""

import os
from pathlib import Path
from typing import Any
lazy import tomllib

lazy import tomlkit

from chatagent.config.settings import Config
from chatagent.errors import UsageError
from chatagent.system.directories import get_config_path
from chatagent.text import NOT_TEXT_MESSAGE, decode_text
lazy from chatagent.system.files import replace_file


def load_config() -> Config:
    """Load the configuration: environment variables override the config file, which overrides the defaults.

    Raises:
        UsageError: The file is unreadable, or a setting is unknown or invalid.
    """
    config = Config().with_options(_read_config_file(), f" in {get_config_path()}")
    for name in ("db", "model", "window"):
        variable = f"CHATAGENT_{name.upper()}"
        config = config.with_options({name: os.environ.get(variable) or None}, f" in {variable}")
    return config


def get_copy_destination(watched_database: Path | str) -> Path | str:
    """Return the database that receives threads copied from the external store `watched_database`.

    This is the configured database or, if that is `watched_database` itself, the default database.
    """
    configured_database = load_config().db
    return Config().db if configured_database == watched_database else configured_database


def save_setting(name: str, value: Any, table: str = "") -> None:
    """Write the setting `name`, or the entry `name` of `table`, to the config file.

    The file's comments and layout are preserved.

    Raises:
        UsageError: The file cannot be parsed or written.
    """
    path = get_config_path()
    try:
        document = tomlkit.parse(decode_text(path.read_bytes()).text if path.exists() else "")
        (document.setdefault(table, tomlkit.table(True)) if table else document)[name] = value
        replace_file(path.resolve(), tomlkit.dumps(document).encode())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot save `{name}` in {path}: {error}.") from error


def _read_config_file() -> dict[str, Any]:
    """Return the unvalidated options in the config file, or {} if the file does not exist."""
    path = get_config_path()
    if not path.exists():
        return {}

    try:
        options = tomllib.loads(decode_text(path.read_bytes()).text)
    except UnicodeError:
        raise UsageError(f"{path} {NOT_TEXT_MESSAGE}.", "Save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        hint = r"Put strings in quotes, and a Windows path in single quotes: 'C:\notes'."
        raise UsageError(f"Cannot read {path}: {error}.", hint) from None
    # Resolve paths relative to the config file. Otherwise the directory that the agent may write to would
    # depend on the working directory.
    for name in ("db", "workspace", "docs"):
        if isinstance(options.get(name), str) and "://" not in options[name]:
            options[name] = path.parent / Path(options[name]).expanduser()
    return options
