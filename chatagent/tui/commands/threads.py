"""Commands that open, organize, search, import, export and copy threads, and that attach files."""

import os
from pathlib import Path
from typing import Any

from chatagent.api.chat import Chat
from chatagent.api.drafts import Draft
from chatagent.api.history import History
from chatagent.config.loader import get_copy_destination
from chatagent.errors import ChatError
from chatagent.presentation.spans import Span
from chatagent.system.file_content import validate_file
from chatagent.text import escape_controls
from chatagent.tui.screens.dialogs import ConfirmDialog, InputDialog
from chatagent.tui.screens.search import SearchDialog
from chatagent.tui.session import ActionRequest
from chatagent.tui.shell import AppShell

_FORMATS_BY_SUFFIX = {".md": "markdown", ".json": "json", ".jsonl": "openai", ".db": "langgraph"}


def open_new_thread(app: AppShell) -> None:
    """Open a new, empty thread."""
    app.open_thread(None)


def open_selected_thread(app: AppShell) -> None:
    """Open the thread under the thread list's cursor."""
    if thread_info := app.thread_list.get_thread_info(app.thread_list.cursor):
        app.open_thread(thread_info.id)


async def rename_thread(app: AppShell) -> None:
    """Ask for a new name for the selected thread, and apply it."""
    history = get_selected_thread(app)
    if name := await app.push_screen_wait(
        InputDialog("Rename the thread", history.name if history.view.exists else "")
    ):
        history.rename(name)
        app.reload_snapshot()


async def tag_thread(app: AppShell) -> None:
    """Edit the selected thread's tags as a comma-separated list."""
    history = get_selected_thread(app)
    if (
        text := await app.push_screen_wait(
            InputDialog("Tags", ", ".join(history.tags), "Separate tags with commas.")
        )
    ) is not None:
        tags = [tag for part in text.split(",") if (tag := part.strip().lstrip("#"))]
        history.tag(tags, remove=[old_tag for old_tag in history.tags if old_tag not in tags])
        app.reload_snapshot()


async def filter_threads(app: AppShell) -> None:
    """Ask for a name fragment or `#tag`, and filter the thread list by it."""
    dialog = InputDialog(
        "Filter the threads",
        app.thread_list.filter_text,
        "Part of a name, or #tag. Leave empty to list all threads.",
    )
    if (text := await app.push_screen_wait(dialog)) is not None:
        app.thread_list.filter_text, app.thread_list.cursor = text.strip(), 0
        app.focus_pane(app.thread_list)


async def search_threads(app: AppShell) -> None:
    """Open the search dialog, then display the selected hit's message at its checkpoint."""
    if hit := await app.push_screen_wait(SearchDialog(app.session.engine.chat)):
        app.open_thread(hit.thread, checkpoint_id=hit.checkpoint)
        app.transcript.is_following = False
        app.transcript.unfolded_ids.add(hit.message)
        app.transcript.move_cursor(app.session.snapshot.messages.find_position(hit.message) or 0)
        app.focus_pane(app.transcript)


async def attach_file(app: AppShell) -> None:
    """Ask for a file's path, validate the file, and attach it to the next prompt."""
    if path_text := await app.push_screen_wait(
        InputDialog("Attach a text file, a PDF or an image", complete_paths=True)
    ):
        validate_file(path := parse_path(path_text))
        app.session.attachments.append(path)
        app.draw_bars()


def clear_attachments(app: AppShell) -> None:
    """Remove the attachments of the next prompt."""
    app.session.attachments = []


async def import_chats(app: AppShell) -> None:
    """Ask for a path, import the conversations in it, and open the last used thread if any was imported."""
    session = app.session

    def show_result(result: Any) -> None:
        if result.threads:
            app.open_thread(session.chat.store.catalog.get_last_used_id())
        warnings = ([Span(escape_controls(f"Skipped {reason}"), "warning")] for reason in result.skipped[:4])
        app.show_status([Span(str(result), "dim")], *warnings)

    if path_text := await app.push_screen_wait(
        InputDialog("Import a file, directory or zip archive", complete_paths=True)
    ):
        app.runner.submit_action(
            ActionRequest(
                session.history.id,
                lambda thread: session.engine.chat.import_from(parse_path(path_text), thread.listener),
                on_success=show_result,
            )
        )


async def export_thread(app: AppShell) -> None:
    """Ask for a path, and export the open thread in the format that the file extension selects."""
    session, thread_id = app.session, app.session.history.id
    hint = "The extension selects the format: .md, .json (all branches), .jsonl (OpenAI) or .db (LangGraph)."
    if not (
        path_text := await app.push_screen_wait(
            InputDialog("Export to", "chat.md", hint, complete_paths=True)
        )
    ):
        return
    if (path := parse_path(path_text)).suffix not in _FORMATS_BY_SUFFIX:
        raise ChatError(f"{path.name} has no supported file extension.", hint)
    if await confirm_overwrite(app, "Export", path):
        export_format = _FORMATS_BY_SUFFIX[path.suffix]
        app.runner.submit_action(
            ActionRequest(
                thread_id,
                lambda _: session.engine.chat.export(path, export_format, [thread_id], overwrite=True),
                on_success=lambda _: _show_notice(app, f"Exported to {path.resolve()}."),
            )
        )


async def back_up_database(app: AppShell) -> None:
    """Ask for a path, and write a backup of the database to it."""
    session = app.session
    if not (
        path_text := await app.push_screen_wait(
            InputDialog("Back up the database to", "chat-backup.db", complete_paths=True)
        )
    ):
        return
    if await confirm_overwrite(app, "Back up", path := parse_path(path_text)):
        app.runner.submit_action(
            ActionRequest(
                session.history.id,
                lambda _: session.engine.chat.backup(path, overwrite=True),
                runs_graph=False,
                on_success=lambda _: _show_notice(app, f"Backed up to {path.resolve()}."),
            )
        )


def _show_notice(app: AppShell, text: str) -> None:
    app.show_status([Span(escape_controls(text), "dim")])


def get_selected_thread(app: AppShell) -> History:
    """Return the thread under the cursor if the thread list has the focus, or else the open thread."""
    thread_info = (
        app.thread_list.get_thread_info(app.thread_list.cursor) if app.focus_scope == "threads" else None
    )
    return app.session.chat.open_history(thread_info.id) if thread_info else app.session.history


async def confirm_overwrite(app: AppShell, title: str, path: Path) -> bool:
    """Return True if `path` does not exist, or if the user agrees to overwrite it."""
    is_confirmed = (
        await app.push_screen_wait(ConfirmDialog(title, f"Overwrite {path}?")) if path.exists() else True
    )
    return bool(is_confirmed)


def parse_path(text: str) -> Path:
    """Convert `text` to a path, expanding `~` and stripping the quotes around a drag-and-dropped file."""
    return Path(os.path.expanduser(text.strip().strip("'\"")))  # noqa: PTH111 (Path.expanduser raises for an unknown ~user)


def copy_thread(app: AppShell) -> None:
    """Copy the open thread from a read-only database to the user's database, and restart the app on the copy.

    The prompt input's text is appended to the copy's draft.
    """
    config = app.session.chat.config
    destination = get_copy_destination(config.db)

    def copy_to_destination(history: History) -> str:
        with Chat(destination, config=config) as chat:
            return app.session.engine.call_with_load_lock(
                chat.copy_thread, config.db, history.id, history.listener
            )

    def restart_on_copy(thread_id: str) -> None:
        with Chat(destination, config=config) as chat:
            draft = Draft(chat.store.catalog, thread_id)
            draft.save_text("\n\n".join(filter(None, [draft.text, app.prompt.text])))
        app.restart_target = destination, thread_id
        app.exit()

    app.runner.submit_action(
        ActionRequest(
            app.session.history.id, copy_to_destination, runs_graph=False, on_success=restart_on_copy
        )
    )
