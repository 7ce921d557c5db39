"""The commands that move the head, configure or label a thread, and import, export or copy threads."""

import json
from argparse import Namespace
from dataclasses import asdict

from chatagent.api.chat import Chat
from chatagent.api.history import History
from chatagent.cli.output import EventPrinter, print_json, print_note
from chatagent.config.loader import get_copy_destination
from chatagent.errors import UsageError, mask_password
from chatagent.presentation.labels import format_action_label, format_cost
from chatagent.records import shorten_checkpoint_id
from chatagent.text import escape_controls, pluralize, truncate_to_line


def handle_switch(chat: Chat, options: Namespace) -> None:
    """Move the head to `options.checkpoint`."""
    history = open_selected_history(chat, options)
    history.switch(options.checkpoint)
    _print_head(history, options, "Switched")


def handle_undo(chat: Chat, options: Namespace) -> None:
    """Undo the thread's last action, and print the new head."""
    history = open_selected_history(chat, options)
    _print_head(history, options, f"Undid {format_action_label(history.undo())}")


def handle_redo(chat: Chat, options: Namespace) -> None:
    """Redo the last undone action, and print the new head."""
    history = open_selected_history(chat, options)
    _print_head(history, options, f"Redid {format_action_label(history.redo())}")


def handle_settings(chat: Chat, options: Namespace) -> None:
    """Save the setting options with the thread, then print its settings, earlier system prompts and cost.

    Raises:
        UsageError: `--earlier-system` is out of range.
    """
    history, overrides = open_selected_history(chat, options), options.settings
    if (number := options.earlier_system) is not None:
        if not 1 <= number <= len(history.earlier_systems):
            raise UsageError(f"There is no earlier system prompt {number}.", "`settings` lists them.")
        overrides["system"] = history.earlier_systems[number - 1]
    history.configure(**overrides)
    values = history.settings.to_dict()
    lines = [
        f"{name} = {json.dumps(value, ensure_ascii=False)}"
        for name, value in values.items()
        if value not in (None, "", {})
    ]
    lines += [
        f"earlier system {number}: {truncate_to_line(text, 100)}"
        for number, text in enumerate(history.earlier_systems, 1)
    ]
    lines += [f"cost so far: {format_cost(history.cost)}"] if history.cost else []
    print_result(
        options, values | {"earlier_systems": history.earlier_systems, "cost": history.cost}, "\n".join(lines)
    )


def handle_rename(chat: Chat, options: Namespace) -> None:
    """Set the thread's name to `options.name`."""
    history = open_selected_history(chat, options)
    history.rename(options.name)
    print_result(options, {"id": history.id, "name": history.name}, f"Renamed to {history.name}.")


def handle_tag(chat: Chat, options: Namespace) -> None:
    """Add `options.tags` to the thread, or remove them with `--remove`, and print the thread's tags."""
    history = open_selected_history(chat, options)
    tags = history.tag(remove=options.tags) if options.remove else history.tag(options.tags)
    print_result(options, tags, " ".join(f"#{tag}" for tag in tags) or "No tags.")


def handle_import(chat: Chat, options: Namespace) -> None:
    """Import `options.source`, and print a summary and the reason for each skipped conversation."""
    printer = EventPrinter(quiet=True)
    try:
        result = chat.import_from(options.source, printer)
    finally:
        printer.finish()
    for reason in result.skipped:
        print_note(f"Skipped {reason}")
    print_result(options, asdict(result), str(result))


def handle_copy(chat: Chat, options: Namespace) -> None:
    """Copy the selected thread from the `--db` database to `options.to`, or to the default database.

    Raises:
        UsageError: The source and the destination are the same database.
    """
    printer, source = EventPrinter(quiet=True), chat.config.db
    with Chat(options.to or get_copy_destination(source), config=chat.config) as destination_chat:
        if destination_chat.config.db == source:
            raise UsageError(
                "The source and the destination are the same database.", "Select the source with --db."
            )
        try:
            thread_id = destination_chat.copy_thread(source, chat.resolve_thread_id(options.thread), printer)
        finally:
            printer.finish()
    destination = mask_password(str(destination_chat.config.db))
    print_result(
        options,
        {"thread": thread_id, "db": destination},
        f"Copied to {destination}, as the thread {thread_id}.",
    )


def handle_export(chat: Chat, options: Namespace) -> None:
    """Export the selected thread, or every thread with `--all`, to a destination or standard output."""
    thread_ids = None if options.all else [chat.resolve_thread_id(options.thread)]
    chat.export(options.destination, options.format, thread_ids, overwrite=bool(options.yes))
    if options.destination not in (None, "-"):
        description = (
            f"the thread {chat.history(thread_ids[0]).name!r} (--all exports every thread)"
            if thread_ids
            else "every thread"
        )
        print_result(
            options,
            {"exported": thread_ids or [info.id for info in chat.threads()]},
            f"Exported {description}.",
        )


def handle_backup(chat: Chat, options: Namespace) -> None:
    """Copy the entire database to `options.destination`."""
    chat.backup(options.destination, overwrite=bool(options.yes))
    thread_count = chat.store.catalog.count_threads()
    hint = f"To use the copy: chatagent --db {options.destination}"
    summary = f"Backed up {pluralize(thread_count, 'thread')}. {hint}"
    print_result(options, {"backup": options.destination, "threads": thread_count}, summary)


def open_selected_history(chat: Chat, options: Namespace) -> History:
    """Open the thread that the THREAD argument or `--thread` names, or else the last used thread."""
    return chat.history(
        options.thread if getattr(options, "named", None) is None else options.named, EventPrinter(quiet=True)
    )


def print_result(options: Namespace, json_value: object, text: str) -> None:
    """Print `json_value` if `--json` was passed, or else `text`."""
    return print_json(json_value) if options.json else print(escape_controls(text))


def _print_head(history: History, options: Namespace, action_summary: str) -> None:
    """Print the head's ID and message count after `action_summary`, or its snapshot with `--json`."""
    snapshot = history.snapshot()
    if options.json:
        return print_json(snapshot.to_json())
    short_id = shorten_checkpoint_id(snapshot.checkpoint or "")
    return print(
        f"{action_summary}: the head is {short_id}, with {pluralize(len(snapshot.messages), 'message')}."
    )
