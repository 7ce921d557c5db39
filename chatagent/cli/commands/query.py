"""The commands that query threads and models without running a graph. None of them imports LangGraph."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from datetime import datetime
from functools import partial

from chatagent.api.chat import Chat
from chatagent.cli import output
from chatagent.cli.output import EventPrinter, print_json, print_note
from chatagent.history.cached_prefix import find_cached_prefix
from chatagent.history.snapshot import Snapshot
from chatagent.history.trace import find_last_failure
from chatagent.history.tree import CheckpointTree
from chatagent.presentation.message_details import (
    describe_pending_work,
    format_reply_stats,
    format_truncation_note,
    format_window_boundary,
    list_message_badges,
    list_message_footnotes,
    render_partial_output,
    render_stale_causes,
)
from chatagent.presentation.spans import Line, Span
from chatagent.presentation.tool_calls import format_tool_call, render_pending_tool_call
from chatagent.records import shorten_checkpoint_id, shorten_message_id
from chatagent.system.directories import get_config_path
from chatagent.text import escape_controls, pluralize, truncate_to_line
lazy from chatagent.history.request_adaptations import preview_adaptations  # imports LangChain
lazy from chatagent.presentation import debugger
lazy from chatagent.presentation.diffs import render_word_diff
lazy from chatagent.presentation.inspection import render_inspection
lazy from chatagent.presentation.request_preview import render_request_preview
lazy from chatagent.presentation.search_hits import render_search_hit
lazy from chatagent.presentation.timeline import render_timeline_row


def handle_show(chat: Chat, options: Namespace) -> None:
    """Print the transcript at `options.at`, and a note if it has pending work."""
    snapshot = chat.history(options.thread).view.pin_reader().load_snapshot(options.at, **options.settings)
    if options.json:
        return print_json(snapshot.to_json())
    output.print_lines(_render_transcript(snapshot))
    if pending_work := describe_pending_work(snapshot):
        print_note(f"`replay` {pending_work}.")
    return None


def handle_context(chat: Chat, options: Namespace) -> None:
    """Print the request that the model would be sent for the prompt `options.text`."""
    view = chat.history(options.thread).view
    snapshot = view.load_snapshot(options.at, **options.settings)
    if not options.json:
        return output.print_lines(render_request_preview(view, snapshot, options.text))
    request = snapshot.next_request(options.text)
    cached_prefix = find_cached_prefix(view, snapshot, request)
    return print_json(
        {
            "system": request.system,
            "messages": [message.to_json() for message in request.messages],
            "tokens": request.token_count,
            "notes": request.notes,
            "adaptations": [
                adaptation._asdict() for adaptation in preview_adaptations(view, snapshot, request)
            ],
            "recalled": [snapshot.messages[position].id for position in request.recalled_positions],
            "unchanged": cached_prefix
            and {"messages": len(cached_prefix.messages), "tokens": cached_prefix.token_count},
        }
    )


def handle_log(chat: Chat, options: Namespace) -> None:
    """Print the timeline of the current branch, or of all branches, with a row per turn or per step."""
    view = chat.history(options.thread).view.pin_reader()
    steps = view.list_steps(all=options.all)
    if options.json:
        fields = ("id", "parent", "created_at", "action", "next", "message_count", "node")
        errors = {
            step.id: {"error": failure.error}
            for step in steps
            if (failure := find_last_failure(view.reader, step))
        }
        return print_json(
            [{name: getattr(step, name) for name in fields} | errors.get(step.id, {}) for step in steps]
        )
    tree, head, branch_names = CheckpointTree(), view.head, view.get_branch_names()
    for step in steps:
        tree.add_step(step)
    rows = tree.list_rows(by_turn=not options.steps, stop_at=head)
    render_row = partial(
        render_timeline_row, head=head, branch_names=branch_names, by_turn=not options.steps, with_model=True
    )
    return output.print_lines(render_row(view, row) for row in rows)


def handle_inspect(chat: Chat, options: Namespace) -> None:
    """Print the writes and reducer results of each channel at `options.checkpoint`."""
    inspection = chat.history(options.thread).inspect(options.checkpoint)
    return (
        print_json(inspection.to_json())
        if options.json
        else output.print_lines(render_inspection(inspection))
    )


def handle_versions(chat: Chat, options: Namespace) -> None:
    """List the versions of `options.message`, each with a checkpoint that contains it."""
    versions = chat.history(options.thread).versions(options.message, options.at)
    if options.json:
        return print_json(
            [{"checkpoint": checkpoint, **message.to_json()} for message, checkpoint in versions]
        )
    return output.print_lines(
        [
            Span(f"{number}/{len(versions)} {shorten_checkpoint_id(checkpoint)} ", "dim"),
            Span(f"{truncate_to_line(message.model)}  " * bool(message.model), "accent"),
            Span(truncate_to_line(message.content, 100)),
        ]
        for number, (message, checkpoint) in enumerate(versions, 1)
    )


def handle_branches(chat: Chat, options: Namespace) -> None:
    """List the tip of each branch. With `--name`, first name the branch at `options.at`."""
    history = chat.history(options.thread)
    if options.name is not None:
        history.name_branch(options.name, options.at)
    if options.json:
        return print_json([branch._asdict() for branch in history.branches()])
    for tip, is_current, message_count, name in history.branches():
        label = f"{'●' if is_current else '○'} {shorten_checkpoint_id(tip)} " + (f"({name}) " if name else "")
        last_messages = history.view.load_messages(tip)[-1:]
        output.print_lines([[
            Span(escape_controls(label), "accent" if is_current else ""),
            Span(f"{pluralize(message_count, 'message')}  ", "dim"),
            Span(truncate_to_line(last_messages[0].content) if last_messages else ""),
        ]])  # fmt: skip
    return None


def handle_diff(chat: Chat, options: Namespace) -> None:
    """Print a word diff of the messages and channels of `options.before` and `options.after`."""
    diff = chat.history(options.thread).diff(options.before, options.after)
    if options.json:
        return print_json(diff.to_json())
    for entry in diff.entries:
        role = next(filter(None, diff.get_messages(entry))).role
        style = "accent" if entry.kind == "changed" else entry.kind
        styles_by_kind = {"same": ""} | {
            kind: f"{kind} word" if entry.kind == "changed" else kind for kind in ("added", "removed")
        }
        header = [Span(f"{entry.kind} {role} {escape_controls(shorten_message_id(entry.id))}", style)]
        if model_names := dict.fromkeys(
            truncate_to_line(message.model)
            for message in diff.get_messages(entry)
            if message and message.model
        ):
            header.append(Span(f"  {' → '.join(model_names)}", "dim"))
        output.print_lines(
            [header, [Span(text, styles_by_kind[kind]) for kind, text in diff.diff_entry_words(entry)], []]
        )
    for change in diff.channels:
        word_diff = render_word_diff(change.segments)
        output.print_lines(
            [[Span(f"changed channel {escape_controls(change.name)}", "accent")], word_diff, []]
        )
    return None if diff.entries or diff.channels else print_note("No differences.")


def handle_threads(chat: Chat, options: Namespace) -> None:
    """List all threads, or only those with `options.tag`."""
    threads = chat.threads(options.tag)
    if options.json:
        return print_json(list(map(asdict, threads)))
    for thread in threads:
        updated_at = datetime.fromisoformat(thread.updated_at).astimezone().isoformat(" ", "minutes")[:16]
        details = Span(f"{escape_controls(thread.id)}  {updated_at} {thread.message_count:>6}  ", "dim")
        output.print_lines(
            [[details, Span(thread.name), *(Span(f" #{tag}", "accent") for tag in thread.tags)]]
        )
    return None


def handle_models(chat: Chat, options: Namespace) -> None:
    """List the model specs that the configured providers offer."""
    specs = chat.models(EventPrinter(quiet=True))
    if not specs:
        print_note(
            f"No server lists a model. Set a provider's key, or add [providers.NAME] to {get_config_path()}."
        )
    return print_json(specs) if options.json else output.print_lines([Span(spec)] for spec in specs)


def handle_search(chat: Chat, options: Namespace) -> None:
    """Print the messages, in any thread and branch, that contain every word of `options.query`."""
    printer, query = EventPrinter(quiet=True), " ".join(options.query)
    hits = chat.search(query, options.limit, printer)
    printer.finish()
    if options.json:
        return print_json(list(map(asdict, hits)))
    for hit in hits:
        checkpoint_id, message_id = shorten_checkpoint_id(hit.checkpoint), shorten_message_id(hit.message)
        location = f"  {hit.thread} at {checkpoint_id}, message {message_id}"
        heading, text = render_search_hit(hit, query)
        output.print_lines([[*heading, Span(escape_controls(location), "dim")], text])
    return None if hits else print_note("No message contains every word of the query.")


def _render_transcript(snapshot: Snapshot) -> Iterator[Line]:
    """Yield the lines of `show`: the messages, then any partial output, summary and pending approvals."""
    window_start = snapshot.window_start
    for position, message in enumerate(snapshot.messages):
        if position == window_start:
            yield from ([Span(f"───── {format_window_boundary(snapshot)} ─────", "dim")], [])
        details = [
            shorten_message_id(message.id),
            truncate_to_line(message.model),
            format_reply_stats(message),
        ]
        notes = [*filter(None, details), *list_message_badges(snapshot, position)]
        yield [
            Span(f"{position + 1} {message.role}", "accent"),
            Span(escape_controls(f"  {'  '.join(notes)}"), "dim"),
        ]
        if message.content:
            yield [Span(message.content)]
        if truncation_note := format_truncation_note(message):
            yield [Span(f"… {truncation_note}", "warning")]
        yield from ([Span(f"calls {format_tool_call(call)}", "dim")] for call in message.tool_calls)
        yield from ([Span(text, "dim")] for text in list_message_footnotes(message))
        yield from render_stale_causes(snapshot, position)
        yield []
    if snapshot.profile.has_user_state and not snapshot.messages:
        yield from debugger.render_state(snapshot.state)
    yield from render_partial_output(snapshot)
    yield from debugger.render_stop_reason(snapshot)
    if summary := snapshot.summary:
        yield from ([Span("Summary of the trimmed messages", "accent")], [Span(summary)], [])
    for call in snapshot.pending_approvals:
        yield [Span(f"Waiting for approval{debugger.format_interrupt_location(snapshot)}:", "accent")]
        yield from render_pending_tool_call(call)
