"""Reads a command's input from standard input, and asks for confirmation."""

import os
import sys
import threading
from contextlib import suppress

from chatagent.cli.output import print_note
from chatagent.errors import ChatError, UsageError
from chatagent.text import escape_controls
lazy from chatagent.system.file_content import FileContent

_TERMINAL_DEVICE = "CON" if os.name == "nt" else "/dev/tty"
_STDIN_NOTICE_DELAY_SECONDS = 3


def read_stdin() -> FileContent:
    """Read standard input to its end, as the content of a file named "standard input"."""
    return FileContent.from_stream("standard input", sys.stdin.buffer)


def read_text_argument(argument: str) -> str:
    """Return `argument`, or the text of standard input if `argument` is `-`."""
    return _extract_text(read_stdin()) if argument == "-" else argument


def read_piped_text() -> str:
    """Return the text that is piped or redirected to standard input, or "" if there is none.

    A notice is printed if the read blocks for `_STDIN_NOTICE_DELAY_SECONDS`.
    """
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    notice_timer = threading.Timer(
        _STDIN_NOTICE_DELAY_SECONDS, print_note, ["Reading standard input. Add </dev/null to skip it."]
    )
    notice_timer.start()
    try:
        return _extract_text(read_stdin())
    except OSError:  # `nohup` opens standard input as write-only
        return ""
    finally:
        notice_timer.cancel()


def confirm_erasure(question: str, assume_yes: bool | None) -> None:
    """Print the details in `question`, and require confirmation of its last line unless `assume_yes`.

    Raises:
        ChatError: The user declines or does not answer.
    """
    details, _, last_line = question.rpartition("\n")
    if details:
        print(escape_controls(details), file=sys.stderr)
    if not assume_yes:
        require_confirmation(last_line, refusal_effect="nothing was erased")


def require_confirmation(question: str, refusal_effect: str) -> None:
    """Ask `question`, and return only if the answer is yes.

    Args:
        question: The yes/no question.
        refusal_effect: The consequence that the error states, such as "nothing was erased".

    Raises:
        UsageError: No answer can be read.
        ChatError: The answer is not yes.
    """
    if (is_confirmed := ask_yes_no(question)) is None:
        raise UsageError(f"There was no answer, so {refusal_effect}.", "Pass --yes to skip the confirmation.")
    if not is_confirmed:
        raise ChatError(f"{refusal_effect.capitalize()}.")


def ask_yes_no(question: str) -> bool | None:
    """Print `question` to standard error, and return whether the answer is yes, or None if there is none.

    The answer is read from standard input or, if that is exhausted, from the controlling terminal.
    """
    _print_question(question)
    with suppress(OSError):  # standard input cannot be read
        if answer := sys.stdin.readline() or _read_terminal_line():
            return _is_yes(answer)
    print(file=sys.stderr)
    return None


def is_declined_at_terminal(question: str) -> bool:
    """Ask `question`, and return whether the user declines. Return False if there is no terminal."""
    is_stdin_terminal = sys.stdin is not None and sys.stdin.isatty()
    if not (is_stdin_terminal or sys.stderr.isatty()):
        return False
    _print_question(question)
    answer = sys.stdin.readline() if is_stdin_terminal else _read_terminal_line()
    return answer is not None and not _is_yes(answer)


def _read_terminal_line() -> str | None:
    """Read a line from the controlling terminal, bypassing standard input. Return None if there is none."""
    if not sys.stderr.isatty():
        return None
    try:
        with open(_TERMINAL_DEVICE) as terminal:  # noqa: PTH123 (a device)
            return terminal.readline()
    except OSError:
        return None


def _print_question(question: str) -> None:
    print(f"{escape_controls(question)} [y/N] ", end="", file=sys.stderr, flush=True)


def _is_yes(answer: str) -> bool:
    return answer.strip().lower() in ("y", "yes")


def _extract_text(content: FileContent) -> str:
    return content.text.removesuffix("\n")
