"""An error's hint as the CLI and the TUI display it.

The lower layers name an option as a Python keyword in backticks, such as `adopt=True` or `graph=`. Users of
the command line need the flag instead.
"""

import re

from chatagent.errors import ChatError

_FLAG_BY_KEYWORD = {
    "adopt": "--adopt",
    "all": "--all",
    "allow_effects": "--allow-effects",
    "at": "--at",
    "db": "--db",
    "docs": "--docs",
    "format": "--format",
    "graph": "--graph",
    "live": "--live",
    "model": "--model",
    "models": "--model",
    "overwrite": "--yes",
    "presets": "--preset",
    "runtime_context": "--runtime-context",
    "workspace": "--workspace",
}
_KEYWORD_PATTERN = re.compile(rf"""(?:`(\w+)` with )?`({"|".join(_FLAG_BY_KEYWORD)})=(?:True|"([^`]*)")?`""")


def format_hint(error: ChatError) -> str:
    """Return `error.hint` with each `keyword=`, `keyword=True` or `keyword="value"` written as its flag."""

    def format_flag(match: re.Match[str]) -> str:
        command, keyword, value = match.groups()
        flag = f"{_FLAG_BY_KEYWORD[keyword]} {value or ''}".rstrip()
        return f"`{command} {flag}`" if command else flag

    return _KEYWORD_PATTERN.sub(format_flag, error.hint)


def format_error(error: ChatError) -> str:
    """Return the cause and the hint of `error` as one line."""
    return f"{error.cause} {format_hint(error)}".strip()
