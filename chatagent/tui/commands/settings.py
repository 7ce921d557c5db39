"""Commands that change the window size, memory, the system prompt and the theme."""

from chatagent.api.drafts import UnsavedEdit
from chatagent.config.loader import save_setting
from chatagent.config.settings import MAX_WINDOW
from chatagent.errors import ChatError
from chatagent.presentation.spans import Span
from chatagent.text import pluralize, replace_surrogates, truncate_to_line
from chatagent.tui.screens.dialogs import ChoiceDialog, InputDialog, TextAreaDialog
from chatagent.tui.shell import AppShell


async def set_window(app: AppShell) -> None:
    """Ask for the window size, in messages, and apply it."""
    hint = "The number of recent messages sent to the model. Older messages stay in the transcript."
    if size := await app.push_screen_wait(InputDialog("Window size", str(_get_window_size(app)), hint)):
        _resize_window(app, size)


def shrink_window(app: AppShell) -> None:
    """Shrink the window by one turn (two messages), to a minimum of one message.

    The base is the number of messages now in the window, if that is below the configured size: reducing a
    size of 200 would have no effect on six messages.
    """
    size = _get_window_size(app)
    message_count = min(size, len(app.session.snapshot.window) or size)
    _resize_window(app, max(1, message_count - 2))


def grow_window(app: AppShell) -> None:
    """Grow the window by one turn (two messages), up to `MAX_WINDOW`.

    A window that advances in steps is doubled instead, because a small increase could leave it with fewer
    messages than before.
    """
    size = _get_window_size(app)
    grown_spec = app.session.effective_settings.with_options(
        {"window": min(size // 2 * 2 + 2, MAX_WINDOW)}
    ).window_spec
    _resize_window(app, grown_spec.n if grown_spec.step == 1 else min(2 * size, MAX_WINDOW))


def toggle_memory(app: AppShell) -> None:
    """Enable or disable memory, which retrieves relevant messages from outside the window."""
    require_built_in_graph(app)
    app.session.update_settings(memory=(is_enabled := not app.session.effective_settings.memory))
    app.reload_snapshot(include_sidebars=False)
    text = (
        "Memory is on: trimmed messages are retrieved when relevant to the prompt."
        if is_enabled
        else "Memory is off."
    )
    app.show_status([Span(text, "dim")])


async def edit_system_prompt(app: AppShell) -> None:
    """Edit the thread's system prompt in a dialog."""
    require_built_in_graph(app)
    session = app.session
    revision = UnsavedEdit(
        session.chat.store.catalog, session.history.id, "system", session.effective_settings.system
    )
    dialog = TextAreaDialog("System prompt", revision.text, revision=revision)
    if (text := await app.push_screen_wait(dialog)) is None:
        return report_unapplied_edit(app, revision, dialog.editor.text)
    session.update_settings(system=text)
    revision.discard_text()
    if revision.original_text not in ("", text) and session.history.earlier_systems:
        session.status_lines = [[Span("To restore the earlier system prompt, use Ctrl+P.", "dim")]]
    return app.reload_snapshot()


async def restore_system_prompt(app: AppShell) -> None:
    """List the thread's earlier system prompts, and apply the selected prompt."""
    require_built_in_graph(app)
    if not (system_prompts := app.session.history.earlier_systems):
        raise ChatError("This thread has no earlier system prompts.")
    options = [[[Span(truncate_to_line(text, 200))]] for text in system_prompts]
    if (index := await app.push_screen_wait(ChoiceDialog("Earlier system prompts", options))) is not None:
        app.session.update_settings(system=system_prompts[index])
        app.reload_snapshot()


def report_unapplied_edit(app: AppShell, revision: UnsavedEdit, text: str) -> None:
    """Report that a cancelled dialog's changed `text` is stored in `revision`.

    If storing it failed, append `text` to the prompt input instead, so that it is not lost.
    """
    if text.strip() and text != revision.original_text:
        if revision.text == replace_surrogates(text):
            app.show_status([Span("Not applied. The edit is kept until you reopen the dialog.", "dim")])
        else:
            app.prompt.set_text("\n\n".join(filter(None, [app.prompt.text, text])))


async def choose_theme(app: AppShell) -> None:
    """List the available themes, and apply the selected theme."""
    names = sorted(app.available_themes, key=lambda name: (not name.startswith("chatagent"), name))
    if (
        index := await app.push_screen_wait(ChoiceDialog("Theme", [[[Span(name)]] for name in names]))
    ) is not None:
        _apply_theme(app, names[index])


def toggle_dark_theme(app: AppShell) -> None:
    """Switch between the app's light and dark themes."""
    _apply_theme(app, "chatagent-light" if app.current_theme.dark else "chatagent-dark")


def _apply_theme(app: AppShell, name: str) -> None:
    """Apply the theme `name` and, except during the tour, save it in the config file."""
    app.theme = name
    if not app.tour:
        save_setting("theme", name)


def require_built_in_graph(app: AppShell) -> None:
    """Raise `ChatError` if the open thread's graph does not use the thread's settings."""
    if not app.session.snapshot.profile.uses_thread_settings:
        raise ChatError("This graph manages its own model and context.")


def _get_window_size(app: AppShell) -> int:
    require_built_in_graph(app)
    return app.session.effective_settings.window_spec.n


def _resize_window(app: AppShell, size: int | str) -> None:
    app.session.update_settings(window=size)
    app.reload_snapshot(include_sidebars=False)
    app.show_status([Span(f"The window holds up to {pluralize(_get_window_size(app), 'message')}.", "dim")])
