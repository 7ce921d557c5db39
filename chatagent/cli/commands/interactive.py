"""The commands that launch the TUI: the default command, and `demo`."""

import sys
from argparse import Namespace
from functools import partial

from chatagent.cli.output import print_lines
from chatagent.errors import UsageError
lazy from chatagent.cli.chat_factory import ChatFactory
lazy from chatagent.demo.lessons import run_lessons
lazy from chatagent.tui.launch import run_tour, run_tui


def handle_tui(factory: ChatFactory, options: Namespace) -> int:
    """Run the TUI, and return its exit code."""
    _require_terminal()
    open_chat = partial(factory.open_chat, read_only=True)
    return run_tui(open_chat, options.thread, options.settings, graph_input=options.input)


def handle_demo(options: Namespace) -> int:
    """Print the lessons or, with `--tui`, run the guided tour."""
    if options.tui:
        _require_terminal()
        return run_tour()
    print_lines(run_lessons())
    return 0


def _require_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError(
            "The TUI needs a terminal.", "In a script, use `chatagent send`; see `chatagent --help`."
        )
