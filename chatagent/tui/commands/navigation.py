"""Commands that move the focus, scroll, copy text and open read-only views."""

import asyncio

from textual.widget import Widget

from chatagent.config.loader import save_setting
from chatagent.errors import ChatError
from chatagent.presentation.markdown.renderer import extract_code_blocks
from chatagent.presentation.request_preview import render_request_preview
from chatagent.presentation.spans import Span
from chatagent.text import escape_controls, pluralize, truncate_to_line
from chatagent.tui.commands.conversation import abandon_calls, get_selected_position
from chatagent.tui.external_editor import edit_in_external_editor
from chatagent.tui.keymap import format_key_label
from chatagent.tui.layout import Sidebar
from chatagent.tui.screens.dialogs import ChoiceDialog, PagerDialog
from chatagent.tui.shell import AppShell
from chatagent.tui.widgets import status_bars
from chatagent.tui.widgets.panes import WrappedLines


def return_to_input(app: AppShell) -> None:
    """Focus the prompt input and display the head, closing a finished comparison.

    If the input already has the focus and tool calls are pending, abandon the calls instead.
    """
    if app.focus_scope == "input" and app.can_run_command("abandon"):
        return abandon_calls(app)
    if app.session.viewed_checkpoint_id or (app.compare_pane and not app.session.running_action):
        app.session.viewed_checkpoint_id = app.session.comparison = None
        app.reload_snapshot()
    app.transcript.is_following = True
    app.transcript.invalidate_view()
    return app.focus_pane(app.prompt)


def toggle_timeline(app: AppShell) -> None:
    """Show and focus the timeline, or hide it if it has the focus."""
    _toggle_sidebar(app, app.panes.right, app.timeline)


def toggle_thread_list(app: AppShell) -> None:
    """Show and focus the thread list, or hide it if it has the focus."""
    _toggle_sidebar(app, app.panes.left, app.thread_list)


def _toggle_sidebar(app: AppShell, sidebar: Sidebar, pane: Widget) -> None:
    """Focus `pane`, or hide `sidebar` if `pane` has the focus. Save a changed preference in the config."""
    should_show = app.screen_stack[0].focused is not pane
    has_changed = app.panes.set_preference(sidebar, should_show)
    if should_show:
        app.focus_pane(pane)
    else:
        return_to_input(app)
    if has_changed and not app.tour:
        save_setting(sidebar.config_key, should_show)


def dismiss_suggestions(app: AppShell) -> None:
    """Close the suggestion list above the prompt input."""
    app.prompt.dismiss_suggestions()


async def search_prompt_history(app: AppShell) -> None:
    """Open the list of earlier prompts or, if it is open, select the next older prompt."""
    if app.prompt.searched_prompts is not None:
        return app.prompt.suggestions.move_cursor(app.prompt.suggestions.cursor - 1)
    app.focus_pane(app.prompt)
    return app.prompt.search_prompt_history(
        await asyncio.to_thread(app.session.chat.earlier_prompts, app.session.history.id)
    )


async def show_message_actions(app: AppShell) -> None:
    """List the commands that apply to the selected message, and run the selected command."""
    commands = [command for command in app.list_palette_commands() if "message" in command.keys_by_scope]
    options = [
        [[Span(f"{format_key_label(command.keys_by_scope['message']):<6}", "key"), Span(command.title)]]
        for command in commands
    ]
    if (index := await app.push_screen_wait(ChoiceDialog("Message actions", options))) is not None:
        await app.run_action(f"run_command('{commands[index].name}')")


def toggle_raw(app: AppShell) -> None:
    """Switch the selected message between its source text and rendered Markdown."""
    app.transcript.cursor = get_selected_position(app)
    app.transcript.toggle_raw()


def scroll_up(app: AppShell) -> None:
    """Scroll the transcript up by one page."""
    app.transcript.action_page(-1)


def scroll_down(app: AppShell) -> None:
    """Scroll the transcript down by one page."""
    app.transcript.action_page(1)


def toggle_fold(app: AppShell) -> None:
    """Fold or unfold the selected message."""
    app.transcript.cursor = get_selected_position(app)
    app.transcript.toggle_fold()


def copy_message(app: AppShell) -> None:
    """Copy the selected message's source text to the clipboard."""
    app.copy_to_clipboard(app.session.snapshot.messages[get_selected_position(app)].content)


async def copy_code(app: AppShell) -> None:
    """Copy a code block of the selected message, asking which if there are several."""
    blocks = extract_code_blocks(app.session.snapshot.messages[get_selected_position(app)].content)
    if not blocks:
        raise ChatError("This message has no code block.", "Press y to copy the entire message.")
    options = [
        [[Span(truncate_to_line(code)), Span(f"  {pluralize(len(code.splitlines()), 'line')}", "dim")]]
        for code in blocks
    ]
    index = 0 if len(blocks) == 1 else await app.push_screen_wait(ChoiceDialog("Copy which block?", options))
    if index is not None:
        app.copy_to_clipboard(blocks[index])


async def show_context(app: AppShell) -> None:
    """Preview the request that the model would receive for the current draft."""
    # Render off the UI thread: rendering imports LangChain, and memory may first have to index a long
    # imported thread.
    lazy_lines = render_request_preview(app.session.history.view, app.session.snapshot, app.prompt.text)
    lines = await asyncio.to_thread(app.session.engine.call_with_load_lock, list, lazy_lines)
    app.push_screen(PagerDialog("Context of the next request", WrappedLines(lines)))


def show_summary(app: AppShell) -> None:
    """Show the running summary of the messages that were trimmed from the window."""
    app.push_screen(
        PagerDialog(
            "Summary of the trimmed messages",
            WrappedLines([[Span(escape_controls(app.session.snapshot.summary))]]),
        )
    )


def open_external_editor(app: AppShell) -> None:
    """Edit the draft in `$VISUAL` or `$EDITOR`."""
    edit_in_external_editor(app, app.prompt)
    app.focus_pane(app.prompt)


def show_help(app: AppShell) -> None:
    """Show the key bindings, including the debugger's if a user graph is in use."""
    app.push_screen(
        PagerDialog(
            "Keys",
            WrappedLines(
                status_bars.build_help_lines(app.can_run_command("graph") or app.can_run_command("trace"))
            ),
        )
    )


async def quit_app(app: AppShell) -> None:
    """Save the draft and exit."""
    await app.action_quit()
