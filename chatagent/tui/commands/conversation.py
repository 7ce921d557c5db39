"""Commands that send, edit, remove and replay messages, and that approve or reject tool calls."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from chatagent.api.drafts import UnsavedEdit
from chatagent.context.turns import find_turn_start
from chatagent.errors import ChatError, UsageError
from chatagent.history.summaries import format_model_call_estimate
from chatagent.presentation.diffs import render_change_summary
from chatagent.presentation.spans import Span
from chatagent.records import LEFT_OUT, PINNED
from chatagent.text import parse_json, validate_message_text
from chatagent.tui.commands.graph_values import (
    MissingGraphValuesError,
    check_required_values,
    prompt_for_values,
)
from chatagent.tui.commands.models import choose_model
from chatagent.tui.commands.settings import report_unapplied_edit
from chatagent.tui.screens.dialogs import ConfirmDialog, InputDialog, TextAreaDialog
from chatagent.tui.screens.edit import EditMessageDialog
from chatagent.tui.session import ActionRequest
from chatagent.tui.shell import AppShell
from chatagent.tui.typing_guard import LONG_KEY_DELAY_SECONDS
lazy from chatagent.api.thread import Thread
lazy from chatagent.runtime.change import Change

# The second argument is `Session.overrides`.
type ThreadOperation = Callable[[Thread, dict[str, Any]], Change]


def send_prompt(app: AppShell, text: str) -> None:
    """Send `text` and the session's attachments as a prompt, from the displayed checkpoint."""
    reference, attachments = app.session.reference, app.session.attachments
    submit_text(
        app, text, lambda thread, overrides: thread.send(text, at=reference, attach=attachments, **overrides)
    )


def submit_text(app: AppShell, text: str, operation: ThreadOperation, **request_fields: Any) -> None:
    """Queue `operation`, which sends `text`. On rejection, show the error and restore `text` to the input.

    `request_fields` are additional `ActionRequest` fields.
    """
    session = app.session
    try:
        if not session.profile.has_user_state:  # For a user graph, empty text may open the input form.
            validate_message_text(text)
        submit_operation(
            app, operation, text=text, is_send=True, attachments=session.attachments, **request_fields
        )
    except ChatError as error:
        session.error = error
        app.prompt.set_text(text.strip() and text)
        return app.draw_bars()
    session.attachments, app.transcript.is_following = [], True
    return None if session.engine.warmed_up.is_set() else app.save_draft()


def submit_operation(
    app: AppShell,
    operation: ThreadOperation,
    is_streaming: bool = True,
    overrides_model: bool = False,
    **request_fields: Any,
) -> None:
    """Queue `operation` on the open thread.

    If a streaming operation lacks a user graph's required context, a form requests it and the operation is
    submitted again.

    Args:
        operation: Called on the engine's thread with the `Thread` and the session's setting overrides.
        is_streaming: Whether `operation` streams a reply. If so, the focus moves to the prompt input.
        overrides_model: Whether `operation` specifies its own model, so that the thread needs none.
        **request_fields: Additional `ActionRequest` fields.

    Raises:
        ChatError: No model is selected, in which case the model picker opens, or a reply is streaming.
    """
    session = app.session
    # Require an explicit selection, so that no model is downloaded without the user's consent.
    if is_streaming and session.needs_model and not overrides_model:
        app.start_command(choose_model)
        raise ChatError("No model is selected.", "Press Ctrl+O to select a model.")
    overrides = session.overrides

    def run_operation(thread: Thread) -> Change:
        if is_streaming and session.profile.has_user_state and not request_fields.get("is_send"):
            check_required_values(session, None)
        return operation(thread, overrides)

    async def prompt_and_resubmit(app: AppShell, error: MissingGraphValuesError) -> None:
        session.error = None
        if await prompt_for_values(app, error.cause, include_input=False):
            app.prompt.set_text(app.prompt.text.removeprefix(request_fields.get("text", "")).lstrip("\n"))
            submit_operation(app, operation, is_streaming, **request_fields)

    def handle_error(error: ChatError) -> None:
        if isinstance(error, MissingGraphValuesError):
            app.start_command(partial(prompt_and_resubmit, error=error))

    app.runner.submit_action(
        ActionRequest(
            session.history.id,
            run_operation,
            is_streaming=is_streaming,
            **{"on_error": handle_error, **request_fields},
        )
    )
    # The graph pane keeps the focus, so that its keys can run the next step.
    if is_streaming and app.focus_scope not in ("input", "graph"):
        app.focus_pane(app.prompt)


async def edit_json(app: AppShell, title: str, subject: str, text: str) -> tuple[Any, UnsavedEdit] | None:
    """Edit `text` in a dialog until it is valid JSON. Return the value and its `UnsavedEdit`, or None on Esc.

    The edited text stays stored under the key `subject` until the caller calls `discard_text`.
    """
    revision = UnsavedEdit(app.session.chat.store.catalog, app.session.history.id, subject, text)
    text = revision.text
    while (
        edited_text := await app.push_screen_wait(TextAreaDialog(title, text, revision=revision))
    ) is not None:
        try:
            return parse_json(edited_text, "That"), revision
        except UsageError as error:
            title, text = error.cause.replace("That is not", "Not"), edited_text
    return None


def cancel_action(app: AppShell) -> None:
    """Cancel the running action. A partial reply is kept."""
    app.session.engine.cancel_action()


async def edit_message(app: AppShell) -> None:
    """Edit the selected message in a dialog, then save it in place, replay its turn or rebase."""
    snapshot, position, reference = app.session.snapshot, get_selected_position(app), app.session.reference
    message = snapshot.messages[position]
    if message.role == "tool":
        raise ChatError("A tool result cannot be edited.", "Edit the message before it, or remove it.")
    if app.session.running_action and app.session.running_action.is_streaming:
        raise ChatError("A reply is streaming.", "Wait for it to finish, or press Esc to cancel.")
    revision = UnsavedEdit(app.session.chat.store.catalog, snapshot.thread, message.id, message.content)
    text: str | None = revision.text
    while text is not None:  # Declining the rebase confirmation reopens the dialog.
        dialog = EditMessageDialog(snapshot, position, text, revision)
        text = await app.push_screen_wait(dialog)
        if dialog.mode == "edit":  # The transcript keeps the focus, and the user may start typing a prompt.
            app.typing_guard.next_delay_seconds = LONG_KEY_DELAY_SECONDS
        if text is None:
            return report_unapplied_edit(app, revision, dialog.editor.text)
        if dialog.mode != "rebase" or await _confirm_replay(app, len(snapshot.list_prompts_from(position))):
            break
    if text is None or (dialog.mode == "edit" and text == message.content):
        return None
    mode_flags: dict[str, Any] = {
        "regenerate": dialog.mode == "regenerate",
        "rebase": dialog.mode == "rebase",
    }
    message_reference = message.id or position + 1
    submit_operation(
        app,
        lambda thread, overrides: thread.edit(
            message_reference, text, at=reference, **mode_flags, **overrides
        ),
        is_streaming=dialog.mode != "edit",
        text=text,
        on_success=partial(_show_upsert, app),
        on_saved=revision.discard_text,
    )
    return None


def resume_or_replay(app: AppShell) -> None:
    """Resume an unfinished turn or rebase at the displayed checkpoint, or else replay the last turn."""
    snapshot, reference = app.session.snapshot, app.session.reference
    # In a user graph, a node may have written the transcript's last prompt, so the turn is replayed from its
    # stored input.
    needs_stored_input = (
        not (snapshot.profile.preserves_prompts or app.session.viewed_checkpoint_id or snapshot.questions)
        or not snapshot.messages
    )
    if snapshot.unfinished or (snapshot.queued and not snapshot.questions) or needs_stored_input:
        submit_operation(app, lambda thread, overrides: thread.replay(reference, **overrides))
    else:
        submit_operation(app, lambda thread, overrides: thread.regenerate("last", at=reference, **overrides))


def continue_reply(app: AppShell) -> None:
    """Ask the model to continue the truncated last reply."""
    reference = app.session.reference
    submit_operation(app, lambda thread, overrides: thread.continue_reply(at=reference, **overrides))


def replay_turn(app: AppShell) -> None:
    """Replay the selected turn on a new branch."""
    _replay_from_selection(app, include_later_turns=False)


async def replay_later_turns(app: AppShell) -> None:
    """Replay the selected turn and every later turn on a new branch, after confirmation."""
    session, snapshot = app.session, app.session.snapshot
    if app.focus_scope == "timeline" or not snapshot.messages:
        turn_count = session.history.view.count_turns_to_replay(session.reference)
    else:
        turn_count = len(
            snapshot.list_prompts_from(find_turn_start(snapshot.messages, get_selected_position(app)))
        )
    if await _confirm_replay(app, turn_count):
        _replay_from_selection(app, include_later_turns=True)


async def replay_all_turns(app: AppShell) -> None:
    """Replay every turn of the current branch on a new branch, after confirmation."""
    history = app.session.history
    if await _confirm_replay(app, len(history.view.list_prompts_since("", history.snapshot(), 0))):
        submit_operation(app, lambda thread, overrides: thread.replay(all=True, **overrides))


def remove_message(app: AppShell) -> None:
    """Remove the selected message from the transcript. The removal can be undone."""
    message_reference, reference = get_selected_reference(app), app.session.reference
    undo_hint = [Span("u", "key"), Span(" undoes it.", "dim")]
    submit_operation(
        app,
        lambda thread, _: thread.remove(message_reference, at=reference),
        is_streaming=False,
        on_success=lambda change: app.show_status(*render_change_summary(change.diff), undo_hint),
    )


def toggle_pinned(app: AppShell) -> None:
    """Pin the selected message in the window, or unpin it."""
    _toggle_mark(app, PINNED)


def toggle_left_out(app: AppShell) -> None:
    """Exclude the selected message from the window, or include it again."""
    _toggle_mark(app, LEFT_OUT)


def approve_call(app: AppShell) -> None:
    """Approve the first pending tool call, or all calls if the graph requires a single decision."""
    call_id = _get_pending_call_id(app)
    submit_operation(app, lambda thread, overrides: thread.approve(call_id, **overrides))


def approve_all_calls(app: AppShell) -> None:
    """Approve every pending tool call."""
    submit_operation(app, lambda thread, overrides: thread.approve(**overrides))


async def reject_call(app: AppShell) -> None:
    """Ask for an optional reason, and reject the calls that `approve_call` would approve."""
    call_id = _get_pending_call_id(app)
    dialog = InputDialog("Reject the tool call", hint="Optional: a reason to send to the model.")
    if (reason := await app.push_screen_wait(dialog)) is not None:
        submit_operation(app, lambda thread, overrides: thread.reject(call_id, reason=reason, **overrides))


async def edit_arguments(app: AppShell) -> None:
    """Approve the first pending call with edited JSON arguments, or resume an interrupt with a value."""
    call = app.session.snapshot.pending[0]
    is_plain_interrupt = call.name == "interrupt"
    title = "Resume value, as JSON" if is_plain_interrupt else "Arguments to approve, as JSON"
    text = "true" if is_plain_interrupt else json.dumps(call.args, indent=2, ensure_ascii=False, default=str)
    if edit_result := await edit_json(app, title, call.id, text):
        arguments, revision = edit_result
        submit_operation(
            app,
            lambda thread, overrides: thread.approve(call.id, args=arguments, **overrides),
            on_saved=revision.discard_text,
        )


def abandon_calls(app: AppShell) -> None:
    """Close the pending tool calls without running them or calling the model."""
    submit_operation(
        app,
        lambda thread, _: thread.abandon(),
        is_streaming=False,
        on_success=lambda _: app.show_status(
            [Span("Abandoned the pending tool calls. Undo restores them.", "dim")]
        ),
    )


def get_selected_position(app: AppShell) -> int:
    """Return the position under the transcript's cursor if it has the focus, or else the last position."""
    last_position = len(app.session.snapshot.messages) - 1
    return min(app.transcript.cursor, last_position) if app.focus_scope == "message" else last_position


def get_selected_reference(app: AppShell) -> str | int:
    """Return the selected message's ID or, if it has none, its 1-based number."""
    position = get_selected_position(app)
    return app.session.snapshot.messages[position].id or position + 1


def _show_upsert(app: AppShell, change: Change) -> None:
    """Show the result of an edit in the status lines, and advance the tour."""
    if app.tour:
        app.tour.record_command("upsert")
    app.show_status(*render_change_summary(change.diff, first_only=True))


def _get_pending_call_id(app: AppShell) -> str | None:
    """Return the first pending call's ID, or None if the graph requires a single decision for all calls."""
    interrupt = app.session.snapshot.questions[0]
    return None if interrupt.requires_all_decisions else interrupt.calls[0].id


def _toggle_mark(app: AppShell, mark: str) -> None:
    message_reference, reference = get_selected_reference(app), app.session.reference
    new_mark = "" if app.session.snapshot.marks.get(str(message_reference)) == mark else mark
    submit_operation(
        app, lambda thread, _: thread.mark(message_reference, new_mark, at=reference), is_streaming=False
    )


def _replay_from_selection(app: AppShell, include_later_turns: bool) -> None:
    """Replay from the displayed checkpoint if the timeline has the focus, else from the selected message."""
    session, reference = app.session, app.session.reference
    if app.focus_scope == "timeline" or not session.snapshot.messages:
        return submit_operation(
            app, lambda thread, overrides: thread.replay(reference, all=include_later_turns, **overrides)
        )
    message_reference = get_selected_reference(app)
    return submit_operation(
        app,
        lambda thread, overrides: thread.regenerate(
            message_reference, rebase=include_later_turns, at=reference, **overrides
        ),
    )


async def _confirm_replay(app: AppShell, turn_count: int) -> bool:
    question = f"{format_model_call_estimate(turn_count)} The original stays on its branch."
    return bool(await app.push_screen_wait(ConfirmDialog("Replay?", question)))
