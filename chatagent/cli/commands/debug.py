"""The commands that run, inspect and test a user graph."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Any

from chatagent.api.chat import Chat
from chatagent.cli.chat_factory import ChatFactory
from chatagent.cli.commands.manage import print_result
from chatagent.cli.commands.run import execute_action, resolve_or_create_thread
from chatagent.cli.input import read_text_argument
from chatagent.cli.output import print_error, print_json, print_lines, print_note
from chatagent.errors import Cancelled, ChatError
from chatagent.history.snapshot import Snapshot
from chatagent.presentation.debugger import (
    render_state,
    render_stop_reason,
    render_trace,
    render_turn_diagram,
)
from chatagent.presentation.errors import format_error
from chatagent.presentation.spans import Line, Span
from chatagent.records import shorten_checkpoint_id
from chatagent.storage.catalog import generate_thread_id
from chatagent.text import parse_json, pluralize
lazy from chatagent.api.check import run_case
lazy from chatagent.presentation.case_difference import render_check_result


def handle_run(chat: Chat, options: Namespace) -> int:
    """Run the graph on the JSON input `options.value`."""
    graph_input = _parse_json_value(options, "The input")
    return execute_action(
        chat,
        options,
        lambda thread: thread.run(graph_input, at=options.at),
        resolve_or_create_thread(chat, options),
    )


def handle_set(chat: Chat, options: Namespace) -> int:
    """Replace the value of `options.channel` with the JSON `options.value`, in a new checkpoint."""
    value = _parse_json_value(options, "The value")
    return execute_action(
        chat,
        options,
        lambda thread: thread.set(options.channel, value, as_node=options.as_node, at=options.at),
    )


def handle_resume(chat: Chat, options: Namespace) -> int:
    """Resume the pending tasks, answering an interrupt with the JSON `options.value` if it was passed."""
    resume_arguments = () if options.value is None else (_parse_json_value(options, "The answer"),)
    return execute_action(
        chat,
        options,
        lambda thread: thread.resume(*resume_arguments, step=options.step, at=options.at, **options.settings),
    )


def handle_state(chat: Chat, options: Namespace) -> None:
    """Print the value of every channel at the checkpoint `options.at`."""
    snapshot = chat.history(options.thread).snapshot(options.at)
    return (
        print_json(snapshot.to_state_json())
        if options.json
        else print_lines(_render_snapshot_state(snapshot))
    )


def handle_trace(chat: Chat, options: Namespace) -> None:
    """Print the nodes, subgraphs and model calls of the turn that contains `options.checkpoint`."""
    attempts = chat.history(options.thread).trace(options.checkpoint)
    if options.json:
        return print_json([attempt.to_json() for attempt in attempts])
    return (
        print_lines(render_trace(attempts, full=options.full))
        if attempts
        else print_note("No node has run in that turn.")
    )


def handle_draw(chat: Chat, options: Namespace) -> None:
    """Print a diagram of the graph, highlighting the path of the turn at `options.checkpoint`.

    With `--graph`, the topology is that of the loaded graph, and the path is shown only if that graph wrote
    the selected thread.
    """
    if options.graph is None:
        history = chat.history(options.thread)
        return print_lines(render_turn_diagram(history.view, history.snapshot(options.checkpoint)))
    with redirect_stdout(sys.stderr):  # importing the user graph may print
        outline, identity = chat.adapter.outline, chat.adapter.identity
    selected_history = (
        chat.history(options.thread) if options.thread or chat.store.catalog.get_last_used_id() else None
    )
    history = (
        selected_history
        if selected_history and selected_history.snapshot().graph == identity
        else chat.open_history(generate_thread_id())
    )
    return print_lines(
        render_turn_diagram(history.view, history.snapshot(options.checkpoint), outline and outline.topology)
    )


def handle_record(chat: Chat, options: Namespace) -> None:
    """Save the current branch as a regression case in `options.file`."""
    history = chat.history(options.thread)
    turn_count = history.record(options.file, ignore=options.ignore or (), overwrite=bool(options.yes))
    print_result(
        options,
        {"file": options.file, "turns": turn_count},
        f"Recorded {pluralize(turn_count, 'turn')} in {options.file}.",
    )


def handle_check(factory: ChatFactory, options: Namespace) -> int:
    """Run each case in `options.files`, print the results, and return the highest exit code.

    The user's database is not opened. A `ChatError` in one file does not stop the remaining files.
    """
    check_options = {name: getattr(options, name) for name in ("live", "update", "allow_effects")}
    check_options["ignore"] = options.ignore or ()
    chat_options = {"config": factory.config, **factory.graph_config, **options.settings}
    results, exit_code = [], 0
    for file in options.files:
        try:
            with redirect_stdout(sys.stderr):
                check_result = run_case(file, options.graph, **check_options, **chat_options)
        except Cancelled:
            raise
        except ChatError as error:
            print_error(error)
            results.append({"file": file, "passed": False, "error": format_error(error)})
            exit_code = max(exit_code, error.exit_code)
            continue
        results.append(check_result.to_json())
        exit_code = max(exit_code, not check_result.passed)
        if not options.json:
            print_lines(render_check_result(check_result))
    if options.json:
        print_json(results)
    elif any(result.get("difference") and not result["passed"] for result in results):
        print_note("If the change is intended, --update accepts it.")
    return int(exit_code)


def _parse_json_value(options: Namespace, label: str) -> Any:
    """Parse `options.value`, or standard input if it is `-`, as JSON. `label` names the value in errors."""
    return parse_json(read_text_argument(options.value), label)


def _render_snapshot_state(snapshot: Snapshot) -> Iterator[Line]:
    yield [Span(f"checkpoint {shorten_checkpoint_id(snapshot.checkpoint or 'none')}", "dim")]
    yield from render_state(snapshot.values)
    yield from render_stop_reason(snapshot)
