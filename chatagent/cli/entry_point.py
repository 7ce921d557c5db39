"""The CLI's entry point: process setup, error reporting and exit codes.

Each command imports only the modules that it needs, so most commands never load LangGraph.
"""

import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

from chatagent.cli.parser import parse_command_line
from chatagent.errors import ChatError, describe_exception
from chatagent.system.signals import handle_termination_signals
lazy from chatagent.cli.dispatch import run_command
lazy from chatagent.cli.output import print_error


def main() -> NoReturn:
    """Run the command in `sys.argv`, and terminate the process with its exit code."""
    # Imports allocate half a million objects and no garbage, and one collection during them takes 80 ms.
    gc.set_threshold(700_000, 5, 20)
    for stream in (sys.stdout, sys.stderr):
        # Write UTF-8 to a file or pipe regardless of the locale, so that an export loses no characters.
        encoding = None if stream.isatty() else "utf-8"
        stream.reconfigure(encoding=encoding, errors="backslashreplace")  # type: ignore[union-attr]
    with handle_termination_signals(_raise_keyboard_interrupt):
        exit_code = run(sys.argv[1:])
        # All data is on disk. Skip interpreter shutdown, which takes longer than most commands.
        os._exit(exit_code)


def _raise_keyboard_interrupt() -> NoReturn:
    raise KeyboardInterrupt


def run(arguments: list[str]) -> int:
    """Run the command line `arguments`, which exclude the program name, and return the exit code.

    An exception is printed to standard error, or re-raised if `CHATAGENT_DEBUG` is set. `KeyboardInterrupt`
    returns 130, and a broken pipe returns 0.
    """
    try:
        try:
            command, options = parse_command_line(arguments)
            return run_command(command, options)
        finally:
            sys.stdout.flush()
    except SystemExit as system_exit:  # argparse exits after --help, --version or a usage error
        return int(system_exit.code or 0)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 0
    except Exception as error:
        if os.environ.get("CHATAGENT_DEBUG"):
            raise
        unexpected_error = ChatError(describe_exception(error), "Set CHATAGENT_DEBUG=1 for a traceback.")
        chat_error = error if isinstance(error, ChatError) else unexpected_error
        with suppress(OSError):  # the terminal may have been closed
            print_error(chat_error)
        return chat_error.exit_code
