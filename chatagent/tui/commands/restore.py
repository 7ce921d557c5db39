"""The command that restores the agent's files to their state at a checkpoint."""

import asyncio

from chatagent.presentation.restore_flow import RestoreFlow, RestoreReport
from chatagent.presentation.spans import Line, Span
from chatagent.text import escape_controls
from chatagent.tui.screens.dialogs import ConfirmDialog, YesNoDialog
from chatagent.tui.session import ActionRequest
from chatagent.tui.shell import AppShell
from chatagent.tui.widgets.panes import WrappedLines


async def restore_files(app: AppShell) -> None:
    """Preview restoring the agent's files to the displayed checkpoint, and restore them if confirmed."""
    history = app.session.history
    flow = RestoreFlow(await asyncio.to_thread(history.plan_to_restore, app.session.reference))
    warnings = _render_warnings(flow.warnings)
    if not flow.plan.changes:
        app.show_status(*warnings or [[Span(escape_controls(flow.format_no_changes()), "dim")]])
        return
    diff_lines = await asyncio.to_thread(flow.render_diff)
    title = flow.format_question(len(flow.plan.changes))
    if not await app.push_screen_wait(YesNoDialog(title, WrappedLines([*diff_lines, *warnings]), large=True)):
        return
    answers = {
        path: bool(await app.push_screen_wait(ConfirmDialog("Confirm this file", question)))
        for path, question in flow.file_questions.items()
    }

    def show_report(report: RestoreReport) -> None:
        undo_hint = [Span(" u", "key"), Span(" on a message undoes the restore.", "dim")]
        summary = [Span(escape_controls(report.text), "dim"), *(undo_hint if report.can_undo else ())]
        app.show_status(summary, *_render_warnings(report.warnings))

    app.runner.submit_action(
        ActionRequest(history.id, lambda thread: flow.execute(thread, answers), on_success=show_report)
    )


def _render_warnings(warnings: list[str]) -> list[Line]:
    return [[Span(escape_controls(warning), "warning")] for warning in warnings]
