"""Builds the content of the header, the input's title, the status lines, the footer and the help screen."""

from collections.abc import Iterator
from contextlib import suppress

from chatagent.errors import Cancelled, ChatError, GraphFailure, ReadOnlyError, ServerChanged, StorageError
from chatagent.history.snapshot import Snapshot
from chatagent.models.specs import format_model_label
from chatagent.presentation.errors import format_hint
from chatagent.presentation.labels import format_cost, format_preset_label, shorten_model_name
from chatagent.presentation.message_details import (
    describe_pending_work,
    format_window_boundary,
    render_stale_causes,
)
from chatagent.presentation.spans import Line, Span
from chatagent.records import shorten_checkpoint_id
from chatagent.text import escape_controls, pluralize, truncate_to_line
from chatagent.tui.keymap import (
    COMMANDS,
    COMMANDS_BY_EDITING_KEY,
    GRAPH_CONDITIONS,
    TuiCommand,
    format_key_label,
)
from chatagent.tui.mentions import MentionedFiles
from chatagent.tui.session import Session
from chatagent.tui.widgets.panes import BarItem, create_key_item

_INPUT_FOOTER_COMMANDS = (
    "cancel",
    "approve",
    "reject",
    "edit_arguments",
    "copy_thread",
    "graph",
    "trace",
    "timeline",
    "threads",
    "new_thread",
    "search",
    "choose_model",
    "compare",
    "context",
)
_BUILT_IN_FOOTER_COMMANDS = ("choose_model", "context")


def build_header(session: Session) -> tuple[list[BarItem], list[BarItem]]:
    """Return the header's left items (thread name and tags) and right items (model, settings and usage).

    On the right, a read-only store shows only that status, and a user graph shows the graph's name.
    """
    snapshot, history = session.snapshot, session.history
    name = escape_controls(history.name) if history.view.exists else "New thread"
    title = [
        BarItem(
            [Span(name, "strong"), *(Span(f" #{tag}", "dim") for tag in history.tags)],
            _format_action("rename"),
        )
    ]
    tracing_items = [BarItem([Span("→ LangSmith", "warning")])] if session.chat.config.langsmith else []
    if session.chat.store.is_read_only:
        return title, [BarItem([Span("live, read-only", "warning")], _format_action("copy_thread"))]
    if not snapshot.profile.uses_thread_settings:
        name = truncate_to_line(session.chat.graph_name.rpartition("/")[2] or "user graph", 40)
        return title, [*tracing_items, BarItem([Span(name, "accent")], _format_action("graph"))]
    model = session.model  # the model of the next message, even while an earlier checkpoint is viewed
    settings, context_size = session.effective_settings, snapshot.conditions.context_size
    window_count, message_count = len(snapshot.window), len(snapshot.messages)
    name, used_tokens = (
        format_model_label(model) if model else "choose a model",
        _abbreviate_number(snapshot.request.token_count),
    )
    token_usage = f"{used_tokens}/{_abbreviate_number(context_size)}" if context_size else used_tokens
    preset, total_cost = format_preset_label(session.chat.config, settings), history.cost
    cost = format_cost(total_cost) if total_cost else ""
    # Each entry is (text, short text, style, command). An entry with empty text is omitted.
    item_specs = [
        (truncate_to_line(name, 32), shorten_model_name(name, 14), "accent", "choose_model"),
        (truncate_to_line(preset, 20), truncate_to_line(preset, 10), "secondary", "choose_preset"),
        ("system" * bool(settings.system), "sys", "secondary", "system_prompt"),
        ("memory" * settings.memory, "mem", "secondary", "memory"),
        (
            f"{window_count:,} of {pluralize(message_count, 'message')} in context",
            f"window {window_count:,}/{message_count:,}",
            "dim",
            "set_window",
        ),
        (f"{token_usage} tokens" * bool(snapshot.messages), f"{used_tokens} tok", "dim", "context"),
        (cost, cost, "dim", "parameters"),
    ]
    items = (
        BarItem([Span(text, style)], _format_action(command_name), [Span(short_text, style)])
        for text, short_text, style, command_name in item_specs
        if text
    )
    return title, [*tracing_items, *items]


def _abbreviate_number(number: int) -> str:
    """Return `number` in a short form, such as "950", "1.2k", "128k" or "1M"."""
    if number < 1000:
        return str(number)
    return f"{number / 1e6:.2g}M" if number >= 1e6 else f"{number / 1000:.{int(number < 10_000)}f}k"


def build_input_title(snapshot: Snapshot, evicted_count: int, width: int) -> Line:
    """Return the title of the input's border: the count of messages outside the window, and related keys.

    `evicted_count` is the number of messages that sending the draft would evict. A shorter label is used if
    the title would not fit in `width`. The title is empty if no message is trimmed or evicted.
    """
    if not (evicted_count or snapshot.trimmed_count):
        return []
    has_memory = snapshot.next_conditions.settings.memory
    if evicted_count:
        labels = [
            f"{pluralize(evicted_count, 'message')} will leave the window",
            f"{evicted_count:,} will leave",
        ]
    else:
        labels = [format_window_boundary(snapshot), f"{snapshot.trimmed_count:,} not sent"]
    keys = [("F7", "memory is on" if has_memory else "memory"), ("F8", "grow"), ("↑ p", "pin")]
    hints = [span for key, label in keys for span in (Span(f"  {key}", "key"), Span(f" {label}", "dim"))]
    available_width = width - 6 - sum(len(span.text) for span in hints)
    return [Span(labels[len(labels[0]) > available_width], "dim" if has_memory else "warning"), *hints]


def get_placeholder(session: Session) -> str:
    """Return the placeholder of the empty input, which says what input is expected."""
    if session.chat.store.is_read_only:
        return "Read-only. Ctrl+S copies this thread, to edit or replay it."
    if session.snapshot.input_interrupt:
        return "Answer the interrupt; Ctrl+E for JSON…"
    outline = session.engine.outline
    return (
        "Graph input, or Enter for a form…" if outline and not outline.accepts_messages else "Send a message…"
    )


def build_status_lines(
    session: Session, selected_position: int | None, mentioned_files: MentionedFiles
) -> list[Line]:
    """Return the lines above the input: errors, progress, key hints and attachments.

    Args:
        session: The TUI's state.
        selected_position: The position of the message under the cursor, or None if the cursor is hidden.
        mentioned_files: The files that the draft's `@` mentions resolve to.
    """
    snapshot, lines = session.snapshot, list(session.status_lines)
    is_idle = not (session.running_action or session.chat.store.is_read_only)
    if load_error := session.engine.load_error:
        fallback_note = " The previous version of the graph is still loaded." * bool(session.engine.outline)
        lines.append(
            [
                Span(escape_controls(load_error.cause), "removed"),
                Span(f" {escape_controls(_format_hint_with_key(load_error))}".rstrip() + fallback_note),
            ]
        )
    # The transcript already shows a node's failure, with its traceback.
    is_error_in_transcript = isinstance(session.error, GraphFailure) and snapshot.stop
    if session.error and not (
        isinstance(session.error, Cancelled)
        or is_error_in_transcript
        or str(session.error) == str(load_error)
    ):
        lines.append(
            [
                Span(escape_controls(session.error.cause), "removed"),
                Span(f" {escape_controls(_format_hint_with_key(session.error))}"),
            ]
        )
    if session.unsaved.replies:
        lines.append([Span("The reply is not saved yet. The write will be retried; y copies it.", "warning")])
    if session.progress:
        lines.append([Span(escape_controls(str(session.progress)), "accent")])
    if queued_count := len(session.action_queue) - 1 if session.action_queue else 0:
        lines.append([Span(f"{queued_count} more queued", "dim")])
    last_message = snapshot.messages[-1] if snapshot.messages else None
    if session.viewed_checkpoint_id:
        short_id = shorten_checkpoint_id(session.viewed_checkpoint_id)
        lines.append(
            [Span(f"Viewing {short_id}.", "warning"), Span(" Sending forks here; Esc returns.", "dim")]
        )
    elif is_idle and (pending_work := _describe_resume(snapshot)):
        step_hint = (
            [Span(" F10", "key"), Span(" runs one step.", "dim")] if snapshot.profile.is_traced else []
        )
        lines.append([Span("Ctrl+R", "key"), Span(f" {pending_work}.", "dim"), *step_hint])
    elif (
        is_idle and last_message and last_message.metadata.get("cut_short") and not session.visible_comparison
    ):
        continue_hint = [
            Span("F5", "key"),
            Span(" continues the reply; ", "dim"),
        ] * last_message.can_continue
        lines.append([*continue_hint, Span("Ctrl+R", "key"), Span(" replays the turn.", "dim")])
    with suppress(StorageError):  # the poller reports the error within half a second
        lines += _iter_hints(session, selected_position) if is_idle else []
    if files := list(dict.fromkeys([*session.attachments, *mentioned_files.files])):
        count_span = Span(f"{pluralize(len(files), 'file')}: " * (len(files) > 1), "dim")
        lines.append(
            [
                Span("Attached: ", "dim"),
                count_span,
                Span(truncate_to_line(", ".join(path.name for path in files), 200)),
            ]
        )
    if mentioned_files.skipped_count:
        lines.append(
            [
                Span(
                    f"{mentioned_files.skipped_count:,} skipped: hidden, git-ignored, too large or binary.",
                    "dim",
                )
            ]
        )
    return lines


def _iter_hints(session: Session, selected_position: int | None) -> Iterator[Line]:
    """Yield hints about an open comparison, a stale reply, a trial model and outdated workspace files."""
    if session.visible_comparison:
        yield [
            Span("Your next message follows ●. ", "dim"),
            Span("↑", "key"),
            Span(" focuses the answers; ", "dim"),
            Span("Esc", "key"),
            Span(" closes.", "dim"),
        ]
        return
    if selected_position is not None and (causes := render_stale_causes(session.snapshot, selected_position)):
        yield from causes
        yield [
            Span("r", "key"),
            Span(" replays this turn; ", "dim"),
            Span("R", "key"),
            Span(" replays the later turns too.", "dim"),
        ]
    thread_settings = session.history.view.thread_settings
    if (
        not session.viewed_checkpoint_id
        and (trial_model := thread_settings.trial_settings.get("model"))
        and trial_model != thread_settings.with_trial("").load_current().model
    ):
        yield [
            Span(f"Sending from here makes {truncate_to_line(trial_model, 40)} this thread's model.", "dim")
        ]
    if session.outdated_file_count and not session.viewed_checkpoint_id:
        outdated_text = pluralize(session.outdated_file_count, "file differs", "files differ")
        yield [
            Span(f"{outdated_text} from this checkpoint. ", "warning"),
            Span("F10", "key"),
            Span(" restores.", "dim"),
        ]


def _describe_resume(snapshot: Snapshot) -> str:
    """Return the description of the pending work, or "" if there is none or storage is unavailable."""
    try:
        return describe_pending_work(snapshot)
    except StorageError:  # the poller reports the error within half a second
        return ""


def build_footer(
    scope: str, available_commands: list[TuiCommand], has_messages: bool, is_editing: bool
) -> tuple[list[BarItem], list[BarItem]]:
    """Return the footer's left items (keys for the focused pane) and right items (palette and help).

    Args:
        scope: The keymap scope of the focused widget, such as "input" or "timeline".
        available_commands: The commands whose conditions currently hold.
        has_messages: Whether the transcript has a message to move the focus to.
        is_editing: Whether the input has a draft, in which case keys that also edit text need Tab first.
    """

    def create_command_item(command: TuiCommand, key_scope: str) -> BarItem:
        keys = (
            "← →"
            if command.name in ("previous_version", "previous_answer")
            else format_key_label(command.keys_by_scope[key_scope])
        )
        if scope == "input" and is_editing and command.keys_by_scope[key_scope] in COMMANDS_BY_EDITING_KEY:
            keys = f"Tab {keys}"  # while the input has the focus, this key edits the draft
        return create_key_item(keys, command.footer_label, _format_action(command.name))

    if any(command.condition == "suggestions" for command in available_commands):
        items = [
            create_key_item("↑ ↓", "move", ""),
            create_key_item("Tab", "complete", ""),
            create_key_item("Esc", "close", _format_action("dismiss")),
        ]
    elif scope == "input":
        has_user_graph = any(command.condition == "graph" for command in available_commands)
        items = [
            create_command_item(command, "anywhere")
            for name in _INPUT_FOOTER_COMMANDS
            for command in available_commands
            if command.name == name and not (has_user_graph and name in _BUILT_IN_FOOTER_COMMANDS)
        ]
        urgent_count = sum(
            command.condition in ("busy", "pending") and bool(command.footer_label)
            for command in available_commands
        )
        items[urgent_count:urgent_count] = [
            create_key_item("↑", "messages", "app.focus_messages")
        ] * has_messages
    else:
        items = [
            create_command_item(command, "anywhere")
            for command in available_commands
            if command.condition == "busy"
        ]
        items += [
            create_command_item(command, scope)
            for command in available_commands
            if command.footer_label and scope in command.keys_by_scope
        ]
    help_key = "F1" if scope == "input" else "?"
    return items, [
        create_key_item("^P", "commands", "app.command_palette"),
        create_key_item(help_key, "help", _format_action("help")),
    ]


def build_help_lines(include_graph_commands: bool) -> list[Line]:
    """Return the key bindings by scope. Debugger commands are listed only with `include_graph_commands`."""
    title_by_scope = {
        "anywhere": "Anywhere",
        "input": "In the input",
        "message": "On a message (↑ from an empty input)",
        "compare": "On a comparison's answer (↑ from an empty input)",
        "timeline": "In the timeline",
        "threads": "In the thread list",
    } | ({"graph": "In the graph"} if include_graph_commands else {})
    commands = [
        command for command in COMMANDS if include_graph_commands or command.condition not in GRAPH_CONDITIONS
    ]
    extra_keys_by_scope = {
        "anywhere": [("^P", "Search all commands"), ("Tab", "Next pane"), ("drag", "Select and copy")],
        "input": [
            ("Enter", "Send"),
            ("^J", "New line (also Alt+Enter)"),
            ("/", "Commands"),
            ("@", "Attach files, directories or globs"),
        ],
        "message": [("↑ ↓", "Move; Home and End jump to the first and last")],
        "timeline": [("↑ ↓", "View a checkpoint; this changes nothing")],
    }
    lines: list[Line] = []
    for scope, title in title_by_scope.items():
        keys = [
            (format_key_label(command.keys_by_scope[scope]), command.title)
            for command in commands
            if scope in command.keys_by_scope
        ]
        lines += [
            [Span(title, "strong")],
            *(
                [Span(f"  {key:<8}", "key"), Span(text)]
                for key, text in extra_keys_by_scope.get(scope, []) + keys
            ),
            [],
        ]
    return lines


def _format_action(command_name: str) -> str:
    """Return the Textual action string that runs the command `command_name`."""
    return f"app.run_command('{command_name}')"


def _format_hint_with_key(error: ChatError) -> str:
    """Return the hint of `error`, naming a key binding where the TUI has one for the next step."""
    if isinstance(error, ReadOnlyError):
        return "Ctrl+S copies the thread to your own database, where it is writable."
    if isinstance(error, ServerChanged):
        return "To send it there, choose the model again with Ctrl+O."
    return format_hint(error)
