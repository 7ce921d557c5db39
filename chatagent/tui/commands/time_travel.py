"""Commands for message versions, checkpoints and branches: switch, undo, cherry-pick, diff and inspect."""

import asyncio
from collections.abc import Callable
from typing import Any

from chatagent.api.history import History
from chatagent.errors import ChatError
from chatagent.presentation.diffs import render_change_summary
from chatagent.presentation.inspection import render_inspection
from chatagent.presentation.labels import format_action_label
from chatagent.presentation.spans import Span
from chatagent.presentation.timeline import list_turns_on_other_branches, render_turn_preview
from chatagent.records import shorten_checkpoint_id
from chatagent.tui.commands.conversation import (
    get_selected_position,
    get_selected_reference,
    submit_operation,
)
from chatagent.tui.screens.dialogs import ChoiceDialog, InputDialog, PagerDialog
from chatagent.tui.screens.diff import SideBySideDiff
from chatagent.tui.session import ActionRequest
from chatagent.tui.shell import AppShell
from chatagent.tui.widgets.panes import WrappedLines


def switch_to_previous_version(app: AppShell) -> None:
    """Move the head to a checkpoint that has the selected message's previous version."""
    _switch_version(app, -1)


def switch_to_next_version(app: AppShell) -> None:
    """Move the head to a checkpoint that has the selected message's next version."""
    _switch_version(app, 1)


def switch_to_checkpoint(app: AppShell) -> None:
    """Move the head to the displayed checkpoint, and focus the prompt input."""
    reference = app.session.reference
    move_head(app, lambda history: history.switch(reference), lambda _: app.focus_pane(app.prompt))


def undo_action(app: AppShell) -> None:
    """Undo the thread's last action."""
    move_head(
        app,
        History.undo,
        lambda action: app.show_status(
            *app.session.status_lines,
            [
                Span(f"Undid {format_action_label(action)}. ", "dim"),
                Span("U", "key"),
                Span(" redoes it.", "dim"),
            ],
        ),
    )


def redo_action(app: AppShell) -> None:
    """Redo the last undone action."""
    move_head(
        app,
        History.redo,
        lambda action: app.show_status(
            *app.session.status_lines, [Span(f"Redid {format_action_label(action)}.", "dim")]
        ),
    )


async def cherry_pick_turn(app: AppShell) -> None:
    """Cherry-pick the viewed turn onto the current branch.

    If the head is displayed, ask which turn of another branch to cherry-pick.
    """
    session, view = app.session, app.session.history.view
    source_checkpoint_id, message_reference = session.viewed_checkpoint_id, get_selected_reference(app)
    if source_checkpoint_id is None:
        rows = await asyncio.to_thread(list_turns_on_other_branches, view)
        if not rows:
            raise ChatError(
                "No other branch has a turn that this one lacks.", "A replay or an edit creates a branch."
            )
        options = [render_turn_preview(view, row) for row in rows]
        if (
            index := await app.push_screen_wait(
                ChoiceDialog("Cherry-pick a turn from another branch", options)
            )
        ) is None:
            return
        source_checkpoint_id, message_reference = rows[index].steps[-1].id, "last"

    def show_change(change: Any) -> None:
        session.viewed_checkpoint_id = None
        app.show_status(*render_change_summary(change.diff)[-6:])

    submit_operation(
        app,
        lambda thread, _: thread.pick(message_reference, source_checkpoint_id),
        is_streaming=False,
        on_success=show_change,
    )


def toggle_steps(app: AppShell) -> None:
    """Switch the timeline between one row per turn and one row per step."""
    app.timeline.by_turn = not app.timeline.by_turn
    app.focus_pane(app.timeline)


def toggle_diff_base(app: AppShell) -> None:
    """Mark or unmark the displayed checkpoint as the base for `show_diff`."""
    checkpoint_id = app.session.snapshot.checkpoint
    app.timeline.marked_checkpoint_id = (
        None if app.timeline.marked_checkpoint_id == checkpoint_id else checkpoint_id
    )
    app.timeline.reset_blocks(app.timeline.block_count)


def show_diff(app: AppShell) -> None:
    """Diff the displayed checkpoint against the diff base, if one is set, or else against the head.

    If the head itself is displayed, it is diffed against the state before the last action.
    """
    history, displayed_id = app.session.history, app.session.snapshot.checkpoint or ""
    if (marked_id := app.timeline.marked_checkpoint_id) and marked_id != displayed_id:
        before_id, after_id = marked_id, displayed_id
    elif app.session.viewed_checkpoint_id:
        before_id, after_id = displayed_id, history.head or ""
    else:  # The head is displayed and no other checkpoint is marked: diff against "@-1".
        before_id, after_id = history.view.resolve_reference("@-1") or "", displayed_id
    branch_names = history.view.get_branch_names()
    before_label, after_label = (
        f"{shorten_checkpoint_id(checkpoint_id)} {branch_names.get(checkpoint_id, '')}".strip()
        for checkpoint_id in (before_id, after_id)
    )
    app.push_screen(
        PagerDialog(
            "Diff",
            SideBySideDiff(history.diff(before_id or "@", after_id or "@"), (before_label, after_label)),
        )
    )


def inspect_checkpoint(app: AppShell) -> None:
    """Show the displayed checkpoint's channel writes and reducer results."""
    inspection = app.session.history.inspect(app.session.reference)
    app.push_screen(PagerDialog("Reducers", WrappedLines(render_inspection(inspection))))


async def name_branch(app: AppShell) -> None:
    """Ask for a name, and assign it to the branch of the displayed checkpoint."""
    history, reference = app.session.history, app.session.reference
    if name := await app.push_screen_wait(InputDialog("Name this branch")):
        history.name_branch(name, reference)
        app.reload_snapshot()


def move_head(
    app: AppShell, operation: Callable[[History], Any], on_success: Callable[[Any], object]
) -> None:
    """Queue `operation`, which moves the head.

    On success, the new head is displayed and `on_success` is called with the operation's result.
    """

    def show_new_head(result: Any) -> None:
        app.session.viewed_checkpoint_id = None
        on_success(result)

    # Undoing a file restore writes a checkpoint, which requires LangGraph.
    may_write = bool(app.session.chat.config.workspace)
    app.runner.submit_action(
        ActionRequest(app.session.history.id, operation, runs_graph=may_write, on_success=show_new_head)
    )


def _switch_version(app: AppShell, direction: int) -> None:
    """Switch to the selected message's previous (`direction` -1) or next (1) version."""
    message_id = app.session.snapshot.messages[get_selected_position(app)].id
    reference = app.session.reference

    def restore_cursor(snapshot: Any) -> None:
        if snapshot and (position := snapshot.messages.find_position(message_id)) is not None:
            app.transcript.block_count = max(app.transcript.block_count, position + 1)
            app.transcript.move_cursor(position)

    def step_version(history: History) -> Any:
        # `step_version` imports LangGraph if it has to reapply later edits.
        return app.session.engine.call_with_load_lock(history.step_version, message_id, direction, reference)

    move_head(app, step_version, restore_cursor)
