"""Commands that compare several models' answers, or replay a turn with another model."""

from typing import Any

from chatagent.context.turns import find_turn_start
from chatagent.errors import ChatError
from chatagent.models.specs import make_spec_absolute
from chatagent.text import validate_message_text
from chatagent.tui.commands.conversation import (
    get_selected_position,
    get_selected_reference,
    submit_operation,
)
from chatagent.tui.commands.settings import require_built_in_graph
from chatagent.tui.commands.time_travel import move_head
from chatagent.tui.screens.model_picker import PRESET_PREFIX, ComparePicker, ModelPicker
from chatagent.tui.session import ActionRequest
from chatagent.tui.shell import AppShell
from chatagent.tui.widgets.comparison import AnswerPane, ComparisonEntry, ComparisonState
lazy from chatagent.api.thread import Thread


async def compare_models(app: AppShell) -> None:
    """Ask for models and presets, and stream their answers to one prompt side by side.

    The prompt is the selected turn's if the transcript has the focus. Otherwise it is the draft or, if the
    draft is empty, the last prompt.
    """
    require_built_in_graph(app)
    session, snapshot, reference = app.session, app.session.snapshot, app.session.reference
    text = app.prompt.text if app.focus_scope != "message" and app.prompt.text.strip() else None
    if text is None and snapshot.last_prompt_position is None:
        raise ChatError("There is no prompt to compare models on.", "Type a prompt first.")
    position = 0 if text else find_turn_start(snapshot.messages, get_selected_position(app))
    comparison = ComparisonState(
        session.history.id, validate_message_text(text) if text else snapshot.messages[position].content
    )
    config = session.chat.config
    marked_choices = session.last_compared or list(filter(None, [session.effective_settings.model]))
    picker = ComparePicker(
        session.list_recent_models(), config.providers, list(config.presets), marked_choices
    )
    if not await app.push_screen_wait(picker):
        return
    session.last_compared, overrides = picker.marked_choices, session.overrides
    if text:
        app.attach_mentioned_files(text)
    attachments = session.attachments if text else []
    presets = [
        name.removeprefix(PRESET_PREFIX) for name in picker.marked_choices if name.startswith(PRESET_PREFIX)
    ]
    models = [name for name in picker.marked_choices if not name.startswith(PRESET_PREFIX)]

    def run_comparison(thread: Thread) -> Any:
        thread.configure(**overrides)
        return thread.compare(
            text, models=models, presets=presets, message=position + 1, at=reference, attach=attachments
        )

    def switch_to_selection(result: object) -> None:
        if comparison.selected_entry:
            _switch_to_answer(app, comparison.selected_entry)

    session.viewed_checkpoint_id = None
    if text:
        app.prompt.set_text("")
        session.attachments = []
    request_fields: dict[str, Any] = {"text": text or "", "is_send": bool(text), "attachments": attachments}
    app.runner.submit_action(
        ActionRequest(
            session.history.id,
            run_comparison,
            is_streaming=True,
            on_success=switch_to_selection,
            comparison=comparison,
            **request_fields,
        )
    )


async def replay_with_model(app: AppShell) -> None:
    """Ask for a model, and replay the selected message's turn with it."""
    require_built_in_graph(app)
    session, message_reference, reference = app.session, get_selected_reference(app), app.session.reference
    picker = ModelPicker(
        session.list_recent_models(), session.chat.config.providers, title="Replay with", can_add_server=False
    )
    if spec := await app.push_screen_wait(picker):
        model_override: dict[str, Any] = {"model": make_spec_absolute(spec)}
        submit_operation(
            app,
            lambda thread, overrides: thread.regenerate(
                message_reference, at=reference, **overrides | model_override
            ),
            overrides_model=True,
        )


def select_answer(app: AppShell) -> None:
    """Move the head to the focused answer.

    If the comparison is still running, the other runs are cancelled, and the head moves when it ends.
    """
    comparison, entry = _get_focused_entry(app)
    if entry.answer and entry.answer.error and not entry.answer.content:
        raise ChatError("This model returned no answer.", "Select another answer, or press Esc.")
    if not app.session.running_action:
        return _switch_to_answer(app, entry)
    comparison.selected_entry = entry
    for other_run_id in comparison.entries.keys() - {entry.run_id}:
        app.session.engine.cancel_action(other_run_id)
    return None


def stop_answer(app: AppShell) -> None:
    """Cancel the focused answer's run. The other runs continue."""
    app.session.engine.cancel_action(_get_focused_entry(app)[1].run_id)


def diff_answers(app: AppShell) -> None:
    """Toggle a word diff of the other answers against the focused answer."""
    comparison, entry = _get_focused_entry(app)
    if entry.answer is None:
        raise ChatError("This answer is still streaming.", "Wait for it to finish.")
    comparison.diff_base = None if comparison.diff_base is entry else entry
    if app.compare_pane:
        app.compare_pane.redraw_entries(comparison.entries.values())
        for answer_pane in app.compare_pane.answer_panes:
            answer_pane.action_jump(0)


def focus_previous_answer(app: AppShell) -> None:
    """Focus the previous answer, wrapping around to the last."""
    _focus_adjacent_answer(app, -1)


def focus_next_answer(app: AppShell) -> None:
    """Focus the next answer, wrapping around to the first."""
    _focus_adjacent_answer(app, 1)


def _focus_adjacent_answer(app: AppShell, direction: int) -> None:
    if (pane := app.compare_pane) and isinstance(app.focused, AnswerPane):
        pane.answer_panes[(pane.answer_panes.index(app.focused) + direction) % len(pane.answer_panes)].focus()


def _get_focused_entry(app: AppShell) -> tuple[ComparisonState, ComparisonEntry]:
    if not (app.compare_pane and isinstance(app.focused, AnswerPane)):
        raise ChatError("No answer is selected.", "Press ↑ to focus the answers.")
    return app.compare_pane.comparison, app.focused.entry


def _switch_to_answer(app: AppShell, entry: ComparisonEntry) -> None:
    if answer := entry.answer:
        app.transcript.is_following = True
        move_head(app, lambda history: history.switch(answer.checkpoint, amend=True), lambda _: None)
