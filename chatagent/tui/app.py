"""The Textual app, which dispatches keys, clicks and command palette entries to command handlers."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from textual import events
from textual.app import SystemCommand
from textual.screen import Screen

from chatagent.errors import ChatError
from chatagent.tui.keymap import format_key_label
from chatagent.tui.shell import AppShell
from chatagent.tui.widgets.editor import Editor
from chatagent.tui.widgets.prompt import PromptInput
lazy from chatagent.tui.commands import conversation, debug
lazy from chatagent.tui.commands.registry import COMMAND_HANDLERS


class ChatApp(AppShell):
    """`AppShell` plus command dispatch.

    The `commands` package is imported on first use, because importing its dialogs would delay the first
    paint.
    """

    async def on_event(self, event: events.Event) -> None:
        """Route user input through the typing guard while a pane with single-key commands has the focus."""
        if (
            isinstance(event, events.Key | events.Paste | events.MouseDown)
            and not event.is_forwarded
            and len(self.screen_stack) == 1
            and self.focus_scope != "input"
        ):
            return await self.typing_guard.handle_event(event)
        return await super().on_event(event)

    def on_ready(self) -> None:
        """After the first paint, draw the sidebars, start the warm-up, and ask for a model if needed."""
        self.draw_sidebars()
        session = self.session
        session.engine.start_warm_up(session.history.id, session.overrides)
        if session.needs_model:
            self.action_run_command("choose_model")

    def handle_hangup(self) -> None:
        """Cancel the running action and schedule the app to quit. Called from a termination signal's handler.

        Cancelling first saves the partial reply even if the terminal is already closed.
        """
        self.session.engine.cancel_action()
        with suppress(RuntimeError):  # No event loop is running if the app is already exiting.
            asyncio.get_running_loop().call_soon_threadsafe(self.call_next, self.action_quit)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """Disable the key bindings of commands whose conditions do not hold."""
        return action != "run_command" or self.can_run_command(str(parameters[0]))

    def action_run_command(self, name: str) -> None:
        """Run the command `name` if it is available. Most commands first clear the status and the error."""
        if not self.can_run_command(name):
            return
        if name not in ("cancel", "dismiss", "scroll_up", "scroll_down"):
            self.session.status_lines, self.session.error = [], None
        self.start_command(COMMAND_HANDLERS[name])
        if self.tour:
            self.tour.record_command(name)
        self.draw_bars()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """Yield the command palette's entries, or none while a dialog is open."""
        for command in self.list_palette_commands() if screen is self.screen_stack[0] else ():
            keys = command.keys_by_scope.get(self.focus_scope) or command.keys_by_scope.get("anywhere")
            yield SystemCommand(
                command.title,
                format_key_label(keys) if keys else "",
                partial(self.action_run_command, command.name),
            )

    def on_prompt_input_command_requested(self, event: PromptInput.CommandRequested) -> None:
        """Run a slash command, or a command whose key the prompt input did not use for editing."""
        self.action_run_command(event.name)

    def on_editor_submitted(self, event: Editor.Submitted) -> None:
        """Attach the mentioned files and send the submitted text, as a prompt or as a user graph's input."""
        try:
            self.attach_mentioned_files(event.text)
        except ChatError as error:
            self.prompt.set_text(event.text)
            self.session.error = error
            return self.draw_bars()
        has_user_state = self.session.profile.has_user_state
        send_text = debug.send_graph_input if has_user_state else conversation.send_prompt
        return send_text(self, event.text)

    def on_virtual_list_selected(self) -> None:
        """Accept the clicked suggestion, or run the default command of the focused list."""
        if self.prompt.suggestions.items:
            return self.prompt.accept_suggestion()
        commands_by_pane = {
            self.timeline: "switch_checkpoint",
            self.thread_list: "open_thread",
            self.graph_pane: "toggle_breakpoint",
        }
        for pane, command in commands_by_pane.items():
            if self.focused is pane:  # Lists in dialogs post this message too.
                self.action_run_command(command)
        return None
