"""Debugger commands for a user graph: run, pause, step, trace, edit state, and record and check cases."""

import shlex
from functools import partial
from typing import Any

from chatagent.errors import AmbiguousAnswer, ChatError, EffectNotAllowed, GraphFailure
from chatagent.history.channel_values import to_json_text
from chatagent.history.value_summary import summarize_value
from chatagent.presentation.debugger import render_state, render_stop_reason
from chatagent.presentation.spans import Span
from chatagent.text import escape_controls, pluralize, truncate_to_line, validate_message_text
from chatagent.tui.commands.conversation import edit_json, submit_operation, submit_text
from chatagent.tui.commands.graph_values import (
    MissingGraphValuesError,
    build_graph_input,
    check_required_values,
    prompt_for_values,
    require_outline,
)
from chatagent.tui.commands.navigation import return_to_input
from chatagent.tui.commands.threads import confirm_overwrite, parse_path
from chatagent.tui.screens.dialogs import ChoiceDialog, ConfirmDialog, InputDialog, PagerDialog
from chatagent.tui.screens.trace import TraceDialog
from chatagent.tui.session import ActionRequest
from chatagent.tui.shell import AppShell
from chatagent.tui.widgets.panes import WrappedLines
lazy from chatagent.api.thread import Thread
lazy from chatagent.presentation.case_difference import render_check_result
lazy from chatagent.runtime.change import Change


def send_graph_input(app: AppShell, text: str, has_filled_form: bool = False) -> None:
    """Send `text` to the user graph as an interrupt's resume value, a prompt or the entire input.

    The choice depends on the loaded graph, so it is made on the engine's thread. If required values are
    missing, a form requests them and the send is repeated with `has_filled_form` set.
    """
    session = app.session
    reference, attachments, extra_input = session.reference, session.attachments, dict(session.graph_input)

    def send_input(thread: Thread, overrides: dict[str, Any]) -> Change:
        outline, snapshot = require_outline(session), thread.snapshot(reference)
        check_required_values(
            session,
            {**snapshot.state, **extra_input}
            if outline.accepts_messages and not snapshot.input_interrupt
            else None,
        )
        if snapshot.input_interrupt:
            return thread.send(validate_message_text(text), at=reference, attach=attachments)
        if outline.accepts_messages:
            return thread.send(text, at=reference, attach=attachments, input=extra_input)
        return thread.run(build_graph_input(outline, text, extra_input, has_filled_form), at=reference)

    async def prompt_and_resend(app: AppShell, error: MissingGraphValuesError) -> None:
        is_resume_value = bool(session.snapshot.input_interrupt)
        is_message = is_resume_value or require_outline(session).accepts_messages
        if await prompt_for_values(
            app, error.cause, not is_resume_value, initial_text="" if is_message else text
        ):
            app.prompt.set_text(app.prompt.text.removeprefix(text).lstrip("\n"))
            send_graph_input(app, text if is_message else "", has_filled_form=True)

    def handle_error(error: ChatError) -> None:
        if isinstance(error, AmbiguousAnswer):
            session.error = None
            app.start_command(partial(_choose_resume_value, text=text))
        elif isinstance(error, MissingGraphValuesError):
            session.error = None
            app.start_command(partial(prompt_and_resend, error=error))
        elif isinstance(error, GraphFailure) and isinstance(error.missing_key, str):
            app.start_command(partial(_prompt_for_missing_key, name=error.missing_key))

    submit_text(app, text, send_input, on_error=handle_error, on_saved=session.clear_graph_input)


async def _choose_resume_value(app: AppShell, text: str) -> None:
    """Ask whether to resume the pending interrupt with a falsy value or with `text`, such as "no"."""
    reference = app.session.reference
    if (interrupt := app.session.history.snapshot(reference).input_interrupt) is None:
        return
    options = [
        [
            [
                Span(to_json_text(interrupt.falsy_answer), "strong"),
                Span("  if the node tests the value's truthiness", "dim"),
            ]
        ],
        [
            [
                Span(f'"{truncate_to_line(text, 24)}"', "strong"),
                Span("  if the node parses the text, which is truthy", "dim"),
            ]
        ],
    ]
    if (index := await app.push_screen_wait(ChoiceDialog("Resume with which value?", options))) is not None:
        app.prompt.set_text(app.prompt.text.removeprefix(text).lstrip("\n"))
        resume_values = {interrupt.id: (interrupt.falsy_answer, validate_message_text(text))[index]}
        submit_operation(app, lambda thread, _: thread.resume(resume_values, at=reference), text=text)


def toggle_graph_focus(app: AppShell) -> None:
    """Focus the graph pane, or return to the prompt input if the pane already has the focus."""
    return return_to_input(app) if app.focus_scope == "graph" else app.focus_pane(app.graph_pane)


def toggle_breakpoint(app: AppShell) -> None:
    """Set or clear the breakpoint on the node that is selected in the graph pane."""
    if app.graph_pane.selected_node not in require_outline(app.session).nodes:
        raise ChatError("Only a node can have a breakpoint.")
    _toggle_node_breakpoint(app, str(app.graph_pane.selected_node))


async def choose_breakpoint(app: AppShell) -> None:
    """List all nodes, including those of subgraphs, and toggle the breakpoint on the selected node."""
    nodes, breakpoints = require_outline(app.session).nodes, app.session.graph_options.breakpoints
    options = [
        [[Span("◆ " if node in breakpoints else "  ", "removed"), Span(escape_controls(node))]]
        for node in nodes
    ]
    if (index := await app.push_screen_wait(ChoiceDialog("Toggle a breakpoint", options))) is not None:
        _toggle_node_breakpoint(app, nodes[index])


def run_one_step(app: AppShell) -> None:
    """Run the displayed checkpoint's pending nodes, and pause after that step."""
    reference = app.session.reference
    if not app.session.snapshot.next:
        raise ChatError(
            "The graph is not paused.", "Set a breakpoint with F9 and b, or view an earlier checkpoint."
        )
    submit_operation(app, lambda thread, _: thread.resume(step=True, at=reference))


async def show_trace(app: AppShell) -> None:
    """Show the focused turn's trace, and replay from the step that the user selects, if any."""
    if not (attempts := app.session.history.trace(_get_focused_turn_reference(app))):
        raise ChatError("No node has run in this turn.")
    if checkpoint := await app.push_screen_wait(TraceDialog(attempts)):
        submit_operation(app, lambda thread, _: thread.replay(checkpoint))


def show_state(app: AppShell) -> None:
    """Show the displayed checkpoint's channel values, and why the graph stopped there."""
    snapshot = app.session.snapshot
    # List the message channels last, because the transcript already shows them.
    channels = {**snapshot.state, **snapshot.values}
    app.push_screen(
        PagerDialog("State", WrappedLines([*render_stop_reason(snapshot), *render_state(channels)]))
    )


async def edit_channel(app: AppShell) -> None:
    """Ask for a channel, its new JSON value and the node to attribute the write to, then write the value."""
    outline = require_outline(app.session)
    values, reference = app.session.snapshot.values, app.session.reference
    summaries = {
        channel: truncate_to_line(summarize_value(values[channel])) if channel in values else "not set"
        for channel in outline.channels
    }
    options = [
        [[Span(escape_controls(channel)), Span(f"  {summaries[channel]}", "dim")]]
        for channel in outline.channels
    ]
    if (channel_index := await app.push_screen_wait(ChoiceDialog("Edit which channel?", options))) is None:
        return
    channel = outline.channels[channel_index]
    nodes = [node for node in outline.nodes if " > " not in node]  # Subgraph nodes are excluded.
    value_json = to_json_text(values.get(channel))
    edit_result = await edit_json(app, f"{channel}, as JSON", f"channel {channel}", value_json)
    if edit_result is None:
        return
    node_options = [[[Span("No node"), Span("  pending nodes are unchanged", "dim")]]]
    node_options += [
        [[Span(escape_controls(node)), Span("  its edges determine the next nodes", "dim")]] for node in nodes
    ]
    if (
        node_index := await app.push_screen_wait(ChoiceDialog("Write as which node?", node_options))
    ) is not None:
        as_node, (value, revision) = nodes[node_index - 1] if node_index else None, edit_result
        submit_operation(
            app,
            lambda thread, _: thread.set(channel, value, as_node=as_node, at=reference),
            is_streaming=False,
            on_saved=revision.discard_text,
        )


async def edit_graph_values(app: AppShell) -> None:
    """Open the form for the graph's input, context and `configurable`.

    A graph that takes no messages runs immediately if the form provides input.
    """
    if await prompt_for_values(app, "Graph input and context"):
        if require_outline(app.session).accepts_messages or not app.session.graph_input:
            app.show_status([Span("The values apply to the graph's next run.", "dim")])
        else:
            send_graph_input(app, "", has_filled_form=True)


async def record_case(app: AppShell) -> None:
    """Ask for a path, and record the current branch there as a regression test case."""
    history = app.session.history
    if not (
        path_text := await app.push_screen_wait(
            InputDialog("Record this branch to", "case.yaml", complete_paths=True)
        )
    ):
        return
    if not await confirm_overwrite(app, "Record", path := parse_path(path_text)):
        return

    def show_result(turn_count: int) -> None:
        command = ["chatagent", "check", path_text]
        if app.session.profile.is_traced:
            command += ["--graph", app.session.chat.graph_name]
        text = f"Recorded {pluralize(turn_count, 'turn')}. `{shlex.join(command)}` checks the case."
        app.show_status([Span(escape_controls(text), "dim")])

    app.runner.submit_action(
        ActionRequest(history.id, lambda thread: thread.record(path, overwrite=True), on_success=show_result)
    )


async def check_case(app: AppShell) -> None:
    """Ask for a recorded case's path, and check the case against the loaded graph."""
    dialog = InputDialog(
        "Case file to check", "case.yaml", "The graph's nodes and tools will run.", complete_paths=True
    )
    if path_text := await app.push_screen_wait(dialog):
        _run_check(app, path_text, allow_effects=False)


def _run_check(app: AppShell, path_text: str, *, allow_effects: bool) -> None:
    """Queue the check. If it stops at a side effect, offer to repeat it with `allow_effects`."""

    async def confirm_effects(app: AppShell, cause: str) -> None:
        question = f"{cause}\nRepeat the check with the recorded approvals and their side effects?"
        if await app.push_screen_wait(ConfirmDialog("Allow side effects?", question)):
            _run_check(app, path_text, allow_effects=True)

    def handle_error(error: ChatError) -> None:
        if isinstance(error, EffectNotAllowed):
            app.session.error = None
            app.start_command(partial(confirm_effects, cause=error.cause))

    app.runner.submit_action(
        ActionRequest(
            app.session.history.id,
            lambda _: app.session.engine.chat.check(parse_path(path_text), allow_effects=allow_effects),
            on_success=lambda result: app.push_screen(
                PagerDialog("Check", WrappedLines(render_check_result(result)))
            ),
            on_error=handle_error,
        )
    )


async def _prompt_for_missing_key(app: AppShell, name: str) -> None:
    """Handle a node's `KeyError` for `name`: if it is an unset input field, ask for the input and resume."""
    session = app.session
    is_input = any(field.name == name for field in require_outline(session).input_fields)
    if (
        is_input
        and name not in session.history.snapshot().values
        and await prompt_for_values(app, f"The graph needs `{name}`.")
    ):
        values = dict(session.graph_input)

        def write_and_resume(thread: Thread, overrides: dict[str, Any]) -> Change:
            for channel, value in values.items():
                thread.set(channel, value)
            return thread.resume()

        submit_operation(app, write_and_resume, on_saved=session.clear_graph_input)


def _toggle_node_breakpoint(app: AppShell, node: str) -> None:
    breakpoints = app.session.graph_options.breakpoints
    app.session.graph_options.breakpoints = (
        [other_node for other_node in breakpoints if other_node != node]
        if node in breakpoints
        else [*breakpoints, node]
    )
    app.draw_graph()


def _get_focused_turn_reference(app: AppShell) -> str:
    """Return the reference of the checkpoint that added the selected message, or else the displayed one."""
    session = app.session
    if app.focus_scope != "message" or app.transcript.cursor >= len(session.snapshot.messages):
        return session.reference
    return session.history.view.find_checkpoint_that_added(session.snapshot, app.transcript.cursor)
