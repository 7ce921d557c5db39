"""The irreversible commands: delete, prune and forget. Each asks for confirmation."""

import asyncio
from collections.abc import Callable

from chatagent.errors import ChatError
from chatagent.presentation.erasure_flows import (
    TEXT_NOT_FOUND,
    ErasableThread,
    ErasureFlow,
    ErasureReport,
    prepare_delete,
    prepare_forget_message,
    prepare_forget_text,
    prepare_prune,
)
from chatagent.presentation.spans import Span
from chatagent.text import escape_controls
from chatagent.tui.commands.conversation import get_selected_reference
from chatagent.tui.commands.threads import get_selected_thread
from chatagent.tui.screens.dialogs import ConfirmDialog, PagerDialog, TextAreaDialog
from chatagent.tui.session import ActionRequest
from chatagent.tui.shell import AppShell
from chatagent.tui.widgets.panes import WrappedLines


async def delete_thread(app: AppShell) -> None:
    """Delete the selected thread. If it was open, open the last used thread."""
    history = get_selected_thread(app)

    def close_deleted_thread(_: ErasureReport) -> None:
        if history.id == app.session.history.id:
            app.prompt.set_text("")
            app.open_thread(app.session.chat.store.catalog.get_last_used_id())

    await _run_flow(app, prepare_delete(history), history.id, close_deleted_thread)


async def prune_branch(app: AppShell) -> None:
    """Delete the branch of the displayed checkpoint."""
    await _prune_branches(app, app.session.reference)


async def prune_other_branches(app: AppShell) -> None:
    """Delete every branch except the current branch."""
    await _prune_branches(app, None)


async def forget_message(app: AppShell) -> None:
    """Erase the selected message from storage, or run `forget_text` if transcript text is selected."""
    if app.transcript.selected_blocks:
        await forget_text(app)
        return
    session, reference = app.session, app.session.reference
    message = session.history.find_message_to_forget(get_selected_reference(app), reference)

    def show_report(report: ErasureReport) -> None:
        lines = [[Span(escape_controls(line))] for line in report.text.split("\n")]
        app.redact_draft()
        if report.has_residue:
            app.push_screen(PagerDialog(flow.title, WrappedLines(lines)))
        else:
            app.show_status(*lines)

    app.save_draft()
    history = session.engine.chat.open_history(session.history.id)
    flow = await asyncio.to_thread(
        session.engine.call_with_load_lock, prepare_forget_message, history, message, reference
    )
    await _run_flow(app, flow, history.id, show_report)


async def forget_text(app: AppShell) -> None:
    """Ask for a text, which defaults to the selection, and erase it from every thread."""
    session = app.session
    selected_text = (
        app.transcript.selected_source if app.transcript.selected_text else app.prompt.selected_text
    )
    if not (
        text := await app.push_screen_wait(TextAreaDialog("Forget this text in every thread", selected_text))
    ):
        return

    def show_report(report: ErasureReport) -> None:
        app.redact_draft()
        app.show_status([Span(report.text, "dim")])

    app.save_draft()
    app.transcript.selected_text, chat = "", session.engine.chat
    flow = await asyncio.to_thread(
        session.engine.call_with_load_lock, prepare_forget_text, chat, chat.store.catalog, text
    )
    if flow.question is None:
        raise ChatError(TEXT_NOT_FOUND, "The text must match exactly.")
    if await _confirm_flow(app, flow):
        app.runner.submit_action(
            ActionRequest(session.history.id, lambda _: flow.execute(chat), on_success=show_report)
        )


async def _prune_branches(app: AppShell, branch: str | None) -> None:
    """Prune `branch` or, if it is None, every branch except the current branch."""
    history = app.session.history
    flow = prepare_prune(history, branch)
    if flow.question is None:
        raise ChatError("There is no other branch.")
    await _run_flow(app, flow, history.id, lambda report: app.show_status([Span(report.text, "dim")]))


async def _run_flow(
    app: AppShell,
    flow: ErasureFlow[ErasableThread],
    thread_id: str,
    show_report: Callable[[ErasureReport], object],
) -> None:
    """Ask for confirmation, then queue `flow` to execute on the engine's instance of the thread."""
    if await _confirm_flow(app, flow):
        app.runner.submit_action(ActionRequest(thread_id, flow.execute, on_success=show_report))


async def _confirm_flow[Target](app: AppShell, flow: ErasureFlow[Target]) -> bool:
    """Ask the flow's question in a dialog. Return False if the user declines or there is nothing to erase."""
    return flow.question is not None and bool(
        await app.push_screen_wait(ConfirmDialog(flow.title, flow.question))
    )
