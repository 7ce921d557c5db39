"""Applies an export's regex replacements in a subprocess, with a timeout.

An untrusted pattern can backtrack indefinitely, and `re` has no timeout. This file is also the subprocess's
script, so it must import only the standard library.
"""

import faulthandler
import json
import re
import subprocess
import sys
from typing import Any

RegexReplacement = tuple[str, str, bool]  # pattern, replacement, and whether to replace every match


def apply_replacements(
    text: str, replacements: list[RegexReplacement], timeout: float, max_length: int
) -> str | None:
    """Apply `replacements` to `text` in order, and return the result.

    Returns:
        None if a pattern is invalid or has no match, the replacements take over `timeout` seconds, or the
        text could exceed `max_length` characters.
    """
    worker_input = json.dumps([text, replacements, timeout, max_length]).encode()
    process = subprocess.run([sys.executable, "-I", "-S", __file__], input=worker_input, capture_output=True)
    return None if process.returncode else str(json.loads(process.stdout))


def _apply_replacement(text: str, pattern: str, replacement: str, replace_all: bool, max_length: int) -> str:
    """Apply one replacement. Exit the process if nothing matches or the text could exceed `max_length`."""
    result_length = len(text)

    def expand_match(match: re.Match[str]) -> str:
        nonlocal result_length
        # Each backslash may be a group reference, which can expand to the entire match.
        if result_length + replacement.count("\\") * len(match[0]) > max_length:
            sys.exit("too long")
        try:
            expanded = match.expand(replacement)
        except re.error, IndexError:  # the backslashes are literal text, not escapes or group references
            expanded = replacement
        result_length += len(expanded) - len(match[0])
        return expanded

    text, match_count = re.subn(pattern, expand_match, text, count=0 if replace_all else 1, flags=re.DOTALL)
    if not match_count:
        sys.exit("no match")
    return text


def _run_worker(text: str, replacements: list[Any], timeout: float, max_length: int) -> None:
    """Run in the subprocess: write the edited `text` to standard output as JSON, or exit with an error."""
    faulthandler.dump_traceback_later(timeout, exit=True)  # exits even if the parent process was killed
    for pattern, replacement, replace_all in replacements:
        text = _apply_replacement(text, pattern, replacement, replace_all, max_length)
    json.dump(text, sys.stdout)


if __name__ == "__main__":
    _run_worker(*json.load(sys.stdin))
