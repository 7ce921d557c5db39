"""The commands that run the graph or edit the transcript, and the printing of their results."""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from chatagent.api.chat import Chat
from chatagent.api.drafts import UnsavedEdit
from chatagent.cli.graph_printer import UserGraphPrinter
from chatagent.cli.input import is_declined_at_terminal, read_piped_text, read_stdin, read_text_argument
from chatagent.cli.output import EventPrinter, print_json, print_lines, print_note
from chatagent.errors import ChatError, UsageError
from chatagent.events import Token
from chatagent.history.references import find_message
from chatagent.history.snapshot import Snapshot
from chatagent.history.view import ThreadView
from chatagent.models.specs import SPEC_HINT, find_local_model, split_spec
from chatagent.presentation.debugger import format_interrupt_location, render_state, render_stop_reason
from chatagent.presentation.diffs import render_change_summary
from chatagent.presentation.message_details import describe_pending_work, format_truncation_note
from chatagent.presentation.spans import Span
from chatagent.presentation.tool_calls import format_tool_call, render_pending_tool_call
from chatagent.records import LEFT_OUT, PINNED, shorten_checkpoint_id
from chatagent.system.file_content import FileContent
from chatagent.text import (
    escape_controls,
    parse_json,
    pluralize,
    replace_surrogates,
    truncate_to_line,
    validate_message_text,
)
lazy from chatagent.api.thread import Thread
lazy from chatagent.runtime.change import Change
lazy from chatagent.system.editor import edit_text

EXIT_PAUSED = 3
_STATE_COMMANDS = ("run", "set", "resume")


def handle_send(chat: Chat, options: Namespace) -> int:
    """Send a prompt and stream the reply. With `--no-save`, run it in a temporary database."""
    text, attachments = read_prompt(options)
    send_options: dict[str, Any] = {
        "at": options.at,
        "attach": attachments,
        "input": options.input,
        **options.settings,
    }
    if not options.no_save:
        return execute_action(
            chat,
            options,
            lambda thread: thread.send(text, **send_options),
            resolve_or_create_thread(chat, options),
        )
    catalog, source_thread_id = chat.store.catalog, None
    if options.thread:
        source_thread_id = catalog.find_thread_id(replace_surrogates(options.thread).strip())
    elif _should_use_last_thread(options):
        source_thread_id = catalog.get_last_used_id()
    with chat.unsaved(source_thread_id, options.at) as (temporary_chat, thread_id):
        send_options["at"] = "@"
        return execute_action(
            temporary_chat, options, lambda thread: thread.send(text, **send_options), thread_id
        )


def read_prompt(options: Namespace) -> tuple[str, list[FileContent | str]]:
    """Return the prompt's text and attachments. Piped standard input is prepended to `options.text`.

    Raises:
        UsageError: `-` is passed more than once, or the text is not a valid message.
    """
    attachment_paths = options.attach or []
    if [options.text, *attachment_paths].count("-") > 1:
        raise UsageError(
            "Standard input can be read only once.", "Pass `-` as the text, or as one attachment."
        )
    attachments = [read_stdin() if path == "-" else path for path in attachment_paths]
    # Supports `git diff | chatagent send "review this"`, unless an argument already names standard input.
    piped_text = "" if {"-", "/dev/stdin"} & {options.text, *attachment_paths} else read_piped_text()
    parts = (part for part in (piped_text, read_text_argument(options.text)) if part.strip())
    return validate_message_text("\n\n".join(parts)), attachments


def resolve_or_create_thread(chat: Chat, options: Namespace) -> str:
    """Return the ID of the thread for a new turn: `--thread`, the last used thread, or a new thread."""
    if options.thread is None and _should_use_last_thread(options):
        options.thread = chat.store.catalog.get_last_used_id()
    return chat.resolve_thread_id(options.thread, create=True)


def _should_use_last_thread(options: Namespace) -> bool:
    """Return whether `--continue` or `--at` selects the last used thread in the absence of `--thread`."""
    return bool(options.resume or options.at != "@")


def handle_edit(chat: Chat, options: Namespace) -> int:
    """Replace the text of `options.message` with `options.text`, or edit it in `$EDITOR` if that is omitted.

    Raises:
        UsageError: The text is omitted, and standard input is not a terminal.
    """
    history = chat.history(options.thread)

    def apply_edit(message_reference: str, text: str) -> int:
        replay_options = {"regenerate": options.regenerate, "rebase": options.rebase}
        return execute_action(
            chat,
            options,
            lambda thread: thread.edit(
                message_reference, text, at=options.at, **replay_options, **options.settings
            ),
            history.id,
        )

    if options.text is not None:
        return apply_edit(options.message, read_text_argument(options.text))
    if not sys.stdin.isatty():
        raise UsageError("The new text is missing.", "Pass TEXT, or `-` to read it from standard input.")
    messages = history.snapshot(options.at).messages
    message = messages[find_message(messages, options.message)]
    unsaved_edit = UnsavedEdit(chat.store.catalog, history.id, message.id, message.content)
    text = edit_text(unsaved_edit.text, unsaved_edit.save_text)
    unsaved_edit.save_text(text)  # keep a draft until the edit is stored, because storing it can fail
    # Refer to the message by ID, because positions can change while the editor is open.
    exit_code = apply_edit(message.id or options.message, text)
    unsaved_edit.discard_text()
    return exit_code


def handle_replay(chat: Chat, options: Namespace) -> int:
    """Replay from `options.checkpoint`, or replay the turn of `options.message`, on a new branch."""
    if options.message is not None:
        replay_options = {"rebase": options.all, "at": options.checkpoint or "@", **options.settings}
        return execute_action(
            chat, options, lambda thread: thread.regenerate(options.message, **replay_options)
        )
    return execute_action(
        chat, options, lambda thread: thread.replay(options.checkpoint, all=options.all, **options.settings)
    )


def handle_continue(chat: Chat, options: Namespace) -> int:
    """Continue the truncated reply at `options.at`."""
    return execute_action(
        chat, options, lambda thread: thread.continue_reply(at=options.at, **options.settings)
    )


def handle_pick(chat: Chat, options: Namespace) -> int:
    """Cherry-pick the turn of `options.message` from the branch at `options.source`."""
    return execute_action(
        chat, options, lambda thread: thread.pick(options.message, options.source, at=options.at)
    )


def handle_remove(chat: Chat, options: Namespace) -> int:
    """Remove `options.message` from the transcript, in a new checkpoint."""
    return execute_action(chat, options, lambda thread: thread.remove(options.message, at=options.at))


def handle_pin(chat: Chat, options: Namespace) -> int:
    """Pin `options.message`, mark it as left out with `--out`, or clear its mark with `--clear`."""
    mark = "" if options.clear else LEFT_OUT if options.out else PINNED
    return execute_action(chat, options, lambda thread: thread.mark(options.message, mark, at=options.at))


def handle_approve(chat: Chat, options: Namespace) -> int:
    """Approve the pending tool call `options.call`, or all pending calls. `--args` replaces the arguments."""
    arguments = None if options.args is None else parse_json(options.args, "--args")
    return execute_action(
        chat, options, lambda thread: thread.approve(options.call, args=arguments, **options.settings)
    )


def handle_reject(chat: Chat, options: Namespace) -> int:
    """Reject the pending tool call `options.call`, or all pending calls, with `options.reason`."""
    return execute_action(
        chat, options, lambda thread: thread.reject(options.call, reason=options.reason, **options.settings)
    )


def confirm_model_download(view: ThreadView, overrides: dict[str, Any], options: Namespace) -> None:
    """Ask for confirmation if the thread's model, with `overrides` applied, must first be downloaded.

    Nothing is asked with `--yes`, or without a terminal.

    Raises:
        ChatError: The user declines.
    """
    spec = view.thread_settings.load_with_overrides(overrides).model or "local"
    provider, name = split_spec(spec)
    model = find_local_model(name) if provider == "local" else None
    if model and not model.path.exists() and not options.yes:
        question = f"The model {spec} is a {model.download_gb} GB download from huggingface.co. Download it?"
        if is_declined_at_terminal(question):
            raise ChatError("Nothing was downloaded or sent.", f"Choose another with --model. {SPEC_HINT}")


def execute_action(
    chat: Chat, options: Namespace, action: Callable[[Thread], Change], thread_id: str | None = None
) -> int:
    """Run `action` on a thread while streaming its events, then print the result and how to resume.

    Args:
        chat: The chat that contains the thread.
        options: The parsed options of the command.
        action: Calls one method of the `Thread`, and returns its `Change`.
        thread_id: The thread to run on. By default, it is `--thread` or the last used thread.

    Returns:
        `EXIT_PAUSED` if the run paused with pending tasks, as at an interrupt or a breakpoint, or else 0.
    """
    view = chat.open_history(thread_id or chat.resolve_thread_id(options.thread)).view
    is_single_reply = chat.profile.streams_single_reply
    printer = EventPrinter(options.json) if is_single_reply else UserGraphPrinter(view, options.json)
    try:
        with redirect_stdout(sys.stdout if is_single_reply else sys.stderr):  # a user graph may print
            thread = chat.open_thread(view.id, printer)
            if is_single_reply and not _is_in_place_edit(options) and options.command != "run":
                confirm_model_download(view, options.settings, options)
            change = action(thread)
        expects_reply = is_single_reply and not _is_in_place_edit(options) and options.command != "continue"
        if expects_reply and change.reply not in "".join(printer.streamed_chunks):  # it was not streamed
            printer(Token(change.reply))
    finally:
        printer.finish()
    snapshot = change.after
    if options.json:
        print_json(
            snapshot.to_state_json()
            if options.command in _STATE_COMMANDS
            else snapshot.to_json(change.positions)
        )
    else:
        _print_change(change, options)
    is_stopped = bool(snapshot.next) and snapshot.unfinished and not _is_in_place_edit(options)
    if getattr(options, "no_save", False):
        if snapshot.next:
            print_note(
                "The run paused, and with --no-save it cannot be resumed. Send again without --no-save."
            )
    elif not options.json or is_stopped:
        _print_resume_hints(snapshot, is_stopped)
    return EXIT_PAUSED if (snapshot.pending and options.command != "set") or is_stopped else 0


def _print_resume_hints(snapshot: Snapshot, is_stopped: bool) -> None:
    """Print to standard error why the run paused, and the commands that resume it."""
    if is_stopped or snapshot.input_interrupt:
        print_lines(render_stop_reason(snapshot), sys.stderr)
    for call in snapshot.pending_approvals:
        print_lines(render_pending_tool_call(call), sys.stderr)
    if snapshot.pending_approvals:
        location = format_interrupt_location(snapshot)
        print_note(f"Waiting for approval{location}: run `approve` or `reject`, with the same options.")
    if snapshot.input_interrupt:
        print_note("Answer with `send -c TEXT` or `resume JSON`, with the same options.")
    if is_stopped:
        print_note("`resume` finishes the run, and `resume --step` runs one step.")
    elif snapshot.queued and not snapshot.pending:
        print_note(f"`replay` {describe_pending_work(snapshot)}.")


def _is_in_place_edit(options: Namespace) -> bool:
    """Return whether the command only modifies state, without running a node."""
    is_replay = options.command == "edit" and (options.regenerate or options.rebase)
    return options.command in ("edit", "pick", "remove", "pin", "set") and not is_replay


def _print_change(change: Change, options: Namespace) -> None:
    """Print what `change` did besides the reply: tool calls, sources, state, trimming and edit summary."""
    for message in change.messages:
        for call in message.tool_calls:
            if call not in change.after.pending:
                print_note(truncate_to_line(f"tool: {format_tool_call(call)}", 200))
        for number, source in enumerate(message.metadata.get("sources", ()), 1):
            print_note(f"[{number}] {source}")
    before, after = change.before, change.after
    if options.command == "set":
        short_id = shorten_checkpoint_id(after.checkpoint or "")
        print(f"Set {escape_controls(options.channel)}, in checkpoint {short_id}.")
        print_lines(render_stop_reason(after) if after.unfinished else (), sys.stderr)
    elif (
        after.profile.has_user_state and (not after.messages or options.command == "run") and not change.reply
    ):
        print_lines(render_state(after.state))
    # A window with a step of 1 trims messages at every turn, so only its first trim is reported.
    should_report_trim = not before.trimmed_count or after.conditions.settings.window_spec.step > 1
    if (
        options.command == "send"
        and (trim_count := after.trimmed_count - before.trimmed_count) > 0
        and should_report_trim
    ):
        hint = (
            ""
            if after.conditions.settings.memory
            else " --memory recalls them, --window N sends more, `pin` keeps one."
        )
        print_note(f"{pluralize(trim_count, 'earlier message')} left the window.{hint}")
    if (
        change.messages
        and (truncation_note := format_truncation_note(last_message := change.messages[-1]))
        and not _is_in_place_edit(options)
    ):
        can_continue = last_message.can_continue and not getattr(options, "no_save", False)
        print_note(f"The reply was {truncation_note}." + " `continue` extends it." * can_continue)
    if options.command in ("edit", "pick", "remove", "pin"):
        has_streamed = not _is_in_place_edit(options)
        lines = render_change_summary(change.diff, first_only=has_streamed)
        lines[-1].append(Span(f", checkpoint {shorten_checkpoint_id(change.after.checkpoint or '')}", "dim"))
        print_lines(lines, sys.stderr if has_streamed else sys.stdout)
        if not has_streamed and (stale_position := change.first_stale_position) is not None:
            number = stale_position + 1
            print_note(f"Message {number:,} is stale. `replay --message {number}` replays its turn.")
