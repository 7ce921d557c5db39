"""The TUI's entry points. Textual is imported lazily, after its environment variables are set."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from chatagent.api.chat import Chat
from chatagent.config.loader import load_config
from chatagent.errors import ChatError
from chatagent.system.signals import handle_termination_signals
from chatagent.text import escape_controls
from chatagent.tui.textual_compat import map_alt_enter_to_newline, suppress_write_errors
lazy from chatagent.demo.sample import create_sample_chat_factory
lazy from chatagent.tui.app import ChatApp

# Under the kitty keyboard protocol, Chinese or Japanese from an input method arrives as raw escape sequences.
# Textual reads this variable at import time. Setting it to 0 enables Shift+Enter; Ctrl+J always works.
os.environ.setdefault("TEXTUAL_DISABLE_KITTY_KEY", "1")
# Textual waits one frame before each paint, so a high frame rate lowers latency. It costs nothing while idle.
os.environ.setdefault("TEXTUAL_FPS", "240")


def run_tui(
    open_chat: Callable[..., Chat],
    thread: str | None,
    settings: dict[str, Any],
    show_tour: bool = False,
    graph_input: Any = None,
) -> int:
    """Run the TUI until the user quits, print any unsaved text to stderr, and return the exit code.

    Args:
        open_chat: Opens a `Chat`. After the user copies a thread from a read-only database, the TUI restarts
            and passes the destination database as the first argument.
        thread: The name or ID of the thread to open or create, or None for the last used thread.
        settings: Setting overrides for the opened thread and for new threads.
        show_tour: Whether to show the guided tour.
        graph_input: Additional input values for a user graph.
    """
    map_alt_enter_to_newline()
    app = ChatApp(open_chat, thread, settings, show_tour, graph_input)
    with handle_termination_signals(app.handle_hangup), suppress_write_errors():
        try:
            app.run()
        finally:
            # Save the draft after a crash too, when there may be no screen to report an error on.
            with suppress(Exception):
                app.save_draft()
            app.session.close()
    for text in app.session.unsaved.texts:
        print(
            f"The following text could not be saved to the database:\n\n{escape_controls(text)}\n",
            file=sys.stderr,
        )
    if app.restart_target:
        return run_tui(
            partial(open_chat, app.restart_target[0]),
            app.restart_target[1],
            settings,
            graph_input=graph_input,
        )
    return app.return_code or 0


def run_tour() -> int:
    """Run the guided tour on a sample chat in a temporary directory, and return the exit code."""
    theme = None
    with suppress(ChatError):  # The tour needs no config, so an invalid config is ignored.
        theme = load_config().theme
    with tempfile.TemporaryDirectory() as directory:
        return run_tui(create_sample_chat_factory(Path(directory), theme), None, {}, show_tour=True)
