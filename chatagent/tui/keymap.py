"""The table of TUI commands, from which the key bindings, footer, command palette and help are built."""

from typing import NamedTuple

from textual.binding import Binding, BindingType


class TuiCommand(NamedTuple):
    """The declaration of one TUI command.

    Attributes:
        name: The key of the command's handler in `commands/registry.py`. A slash command matches the words of
            `name` and `title`.
        title: The text shown in the command palette, the slash command list and the help.
        keys_by_scope: Comma-separated Textual key names by focus scope (see `AppShell.focus_scope`). The keys
            of the scope "anywhere" apply in every pane.
        footer_label: The label in the footer, or "" to omit the command from the footer.
        condition: The condition in `commands/conditions.py` that enables the command, or "" if the command is
            always enabled.
        is_listed: Whether the command palette and the slash command list include the command.
    """

    name: str
    title: str
    keys_by_scope: dict[str, str]
    footer_label: str = ""
    condition: str = ""
    is_listed: bool = True


_TURN_SCOPES = ("message", "timeline", "graph")
# The conditions of the debugger's commands, which the help omits for the built-in graph.
GRAPH_CONDITIONS = ("graph", "traced checkpoint")
COMMANDS = [
    TuiCommand(
        "dismiss",
        "Close the suggestion list",
        {"anywhere": "escape"},
        condition="suggestions",
        is_listed=False,
    ),
    TuiCommand("cancel", "Cancel the reply", {"anywhere": "escape"}, "cancel", "busy"),
    TuiCommand(
        "approve",
        "Approve the pending tool call",
        {"anywhere": "ctrl+y", "message": "a"},
        "approve",
        "pending",
    ),
    TuiCommand(
        "reject", "Reject the pending tool call", {"anywhere": "ctrl+x", "message": "d"}, "reject", "pending"
    ),
    TuiCommand(
        "edit_arguments",
        "Edit the pending tool call's arguments",
        {"anywhere": "ctrl+e"},
        "arguments",
        "pending",
    ),
    TuiCommand("approve_all", "Approve all pending tool calls", {}, condition="pending"),
    TuiCommand("abandon", "Abandon the pending tool calls", {}, condition="pending"),
    TuiCommand("edit", "Edit the message", {"message": "e"}, "edit", "messages"),
    TuiCommand(
        "switch_checkpoint", "Switch to this checkpoint", {"timeline": "enter"}, "switch", "checkpoints"
    ),
    TuiCommand("replay", "Replay this turn", {"message": "r", "timeline": "r"}, "replay", "checkpoints"),
    TuiCommand("shrink_window", "Shrink the window", {"message": "minus"}, "trim"),
    TuiCommand(
        "retry",
        "Replay the last turn, or resume an unfinished turn",
        {"anywhere": "ctrl+r"},
        "replay",
        "checkpoints",
    ),
    TuiCommand(
        "continue_reply",
        "Continue the truncated reply",
        {"anywhere": "f5"},
        condition="truncated reply",
    ),
    TuiCommand(
        "replay_onward",
        "Replay this turn and all later turns",
        {"message": "R", "timeline": "R"},
        condition="checkpoints",
    ),
    TuiCommand(
        "replay_with", "Replay this turn with another model", {"message": "m"}, condition="windowed messages"
    ),
    TuiCommand(
        "compare",
        "Compare models on the draft, or on this turn",
        {"anywhere": "f9"},
        "compare",
        "thread settings",
    ),
    TuiCommand("keep_answer", "Select this answer", {"compare": "enter"}, "select", "comparison"),
    TuiCommand(
        "previous_answer", "Previous answer", {"compare": "left"}, "answers", "comparison", is_listed=False
    ),
    TuiCommand("next_answer", "Next answer", {"compare": "right"}, condition="comparison", is_listed=False),
    TuiCommand(
        "diff_answers", "Diff the other answers against this answer", {"compare": "d"}, "diff", "comparison"
    ),
    TuiCommand("stop_answer", "Stop this answer", {"compare": "x"}, "stop", "running comparison"),
    TuiCommand(
        "restore", "Restore the files that the agent wrote", {"anywhere": "f10"}, condition="workspace"
    ),
    TuiCommand("replay_all", "Replay the entire conversation", {}, condition="messages"),
    TuiCommand(
        "previous_version", "Previous version of the message", {"message": "left"}, "versions", "messages"
    ),
    TuiCommand("next_version", "Next version of the message", {"message": "right"}, condition="messages"),
    TuiCommand("undo", "Undo", {"message": "u", "timeline": "u"}, "undo"),
    TuiCommand("redo", "Redo", {"message": "U", "timeline": "U"}),
    TuiCommand("copy", "Copy the message", {"message": "y"}, "copy", "messages"),
    TuiCommand("copy_code", "Copy a code block of the message", {"message": "Y"}, condition="messages"),
    TuiCommand("fold", "Fold or unfold the message", {"message": "space,enter"}, condition="messages"),
    TuiCommand("raw", "Toggle raw or rendered Markdown", {"message": "S"}, condition="messages"),
    TuiCommand(
        "actions",
        "List the message's actions",
        {"message": "full_stop"},
        "actions",
        "messages",
        is_listed=False,
    ),
    TuiCommand("pin", "Pin the message in the window", {"message": "p"}, "pin", "messages"),
    TuiCommand("leave_out", "Leave the message out of the window", {"message": "o"}, condition="messages"),
    TuiCommand("remove", "Remove the message", {"message": "x"}, condition="messages"),
    TuiCommand("forget", "Forget the message permanently", {"message": "X"}, condition="messages"),
    TuiCommand("forget_text", "Forget a text in every thread", {}),
    TuiCommand(
        "pick",
        "Cherry-pick a turn from another branch",
        {"message": "P", "timeline": "p"},
        "pick",
        "messages",
    ),
    TuiCommand("grow_window", "Grow the window", {"anywhere": "f8", "message": "plus,equals_sign"}),
    TuiCommand("memory", "Toggle memory of trimmed messages", {"anywhere": "f7"}),
    TuiCommand("set_window", "Set the window size", {"message": "w"}),
    TuiCommand(
        "context", "Show the context sent to the model", {"anywhere": "f2", "message": "c"}, "context"
    ),
    TuiCommand("summary", "Show the running summary", {}, condition="summary"),
    TuiCommand("steps", "Toggle between steps and turns", {"timeline": "space"}, "steps"),
    TuiCommand(
        "diff", "Diff with the marked checkpoint, or the head", {"timeline": "d"}, "diff", "checkpoints"
    ),
    TuiCommand("mark", "Mark this checkpoint for a diff", {"timeline": "m"}, "mark", "checkpoints"),
    TuiCommand(
        "inspect",
        "Inspect the reducers at this checkpoint",
        {"timeline": "i", "message": "i"},
        "inspect",
        "checkpoints",
    ),
    TuiCommand("name_branch", "Name this branch", {"timeline": "n"}, "name", "checkpoints"),
    TuiCommand("prune_branch", "Prune this branch permanently", {"timeline": "X"}, condition="checkpoints"),
    TuiCommand("prune_others", "Prune all branches except the current branch", {}, condition="checkpoints"),
    TuiCommand("graph", "Focus the graph pane", {"anywhere": "f9"}, "graph", "graph"),
    TuiCommand(
        "toggle_breakpoint",
        "Toggle a breakpoint on this node",
        {"graph": "b,enter"},
        "breakpoint",
        "graph",
        is_listed=False,
    ),
    TuiCommand(
        "choose_breakpoint",
        "Toggle a breakpoint on any node, including in subgraphs",
        {"graph": "B"},
        condition="graph",
    ),
    TuiCommand("step", "Run one step", {"anywhere": "f10", "graph": "s"}, "step", "graph"),
    TuiCommand(
        "trace",
        "Trace this turn",
        {"anywhere": "f12", **dict.fromkeys(_TURN_SCOPES, "t")},
        "trace",
        "traced checkpoint",
    ),
    TuiCommand(
        "state",
        "Show the state (all channels)",
        dict.fromkeys(_TURN_SCOPES, "v"),
        "state",
        "traced checkpoint",
    ),
    TuiCommand("set_channel", "Edit a channel as JSON", {"graph": "e"}, "edit state", "graph"),
    TuiCommand("graph_values", "Set the graph's input and context", {"graph": "i"}, "input", "graph"),
    TuiCommand("record", "Record this branch as a test case", {}, condition="traced checkpoint"),
    TuiCommand("check", "Check a recorded case", {}, condition="graph"),
    TuiCommand("open_thread", "Open the thread", {"threads": "enter"}, "open", is_listed=False),
    TuiCommand("rename", "Rename the thread", {"threads": "n"}, "rename"),
    TuiCommand("tag", "Tag the thread", {"threads": "t"}, "tag"),
    TuiCommand("filter_threads", "Filter the threads by name or tag", {"threads": "slash"}, "filter"),
    TuiCommand("delete", "Delete the thread permanently", {"threads": "X"}, "delete"),
    TuiCommand("timeline", "Focus or hide the timeline", {"anywhere": "ctrl+t"}, "timeline"),
    TuiCommand("threads", "Focus or hide the thread list", {"anywhere": "ctrl+l"}, "threads"),
    TuiCommand("new_thread", "New thread", {"anywhere": "ctrl+n"}, "new"),
    TuiCommand("search", "Search all threads", {"anywhere": "ctrl+f", "message": "slash"}, "search"),
    TuiCommand("choose_model", "Choose the model", {"anywhere": "ctrl+o"}, "model"),
    TuiCommand("default_model", "Make this model the default", {}),
    TuiCommand("add_server", "Add a server, such as LM Studio or OpenRouter", {}),
    TuiCommand("parameters", "Set the temperature and other parameters", {"anywhere": "f6"}),
    TuiCommand("choose_preset", "Choose a preset", {}),
    TuiCommand("system_prompt", "Set the system prompt", {"message": "s"}),
    TuiCommand("earlier_system", "Restore an earlier system prompt", {}),
    TuiCommand("attach", "Attach a file", {"anywhere": "f3"}),
    TuiCommand("detach", "Remove the attachments", {}, condition="attachments"),
    TuiCommand("external_editor", "Write the message in $EDITOR", {"anywhere": "ctrl+g"}),
    TuiCommand("import_chats", "Import chats", {}),
    TuiCommand(
        "copy_thread",
        "Copy this thread into your own database",
        {"anywhere": "ctrl+s"},
        "copy thread",
        "read-only",
    ),
    TuiCommand("export", "Export the thread", {}, condition="messages"),
    TuiCommand("backup", "Back up the database", {}),
    TuiCommand("light_or_dark", "Toggle the light or dark theme", {"anywhere": "f4"}),
    TuiCommand("choose_theme", "Choose a theme", {}),
    TuiCommand("earlier_prompts", "Recall or search earlier prompts", {"input": "ctrl+up,alt+up"}),
    TuiCommand("scroll_up", "Scroll the conversation up", {"input": "pageup"}, is_listed=False),
    TuiCommand("scroll_down", "Scroll the conversation down", {"input": "pagedown"}, is_listed=False),
    TuiCommand("back", "Return to the input and the head", {"anywhere": "escape"}, is_listed=False),
    TuiCommand(
        "help",
        "Help",
        {"anywhere": "f1", **dict.fromkeys((*_TURN_SCOPES, "threads"), "question_mark")},
    ),
    TuiCommand("leave", "Quit", {"anywhere": "ctrl+q"}),
]
COMMANDS_BY_NAME = {command.name: command for command in COMMANDS}
# Command names by key, for keys that also edit text. `PromptInput` decides whether such a key edits or runs
# the command.
COMMANDS_BY_EDITING_KEY = {
    COMMANDS_BY_NAME[name].keys_by_scope["anywhere"]: name for name in ("approve", "reject", "edit_arguments")
}
_KEY_LABELS = {
    "escape": "Esc", "left": "←", "right": "→", "minus": "-", "plus": "+", "slash": "/", "question_mark": "?",
    "full_stop": ".", "ctrl+up": "^↑", "pageup": "PgUp", "pagedown": "PgDn",
}  # fmt: skip


def build_bindings(scope: str) -> list[BindingType]:
    """Build the Textual bindings of the commands that have a key in the focus scope `scope`.

    Bindings in the scopes "anywhere" and "input" take priority over the focused widget's own, except for the
    keys in `COMMANDS_BY_EDITING_KEY`.
    """
    return [
        Binding(
            keys,
            f"app.run_command('{command.name}')",
            show=False,
            priority=scope in ("anywhere", "input") and keys not in COMMANDS_BY_EDITING_KEY,
        )
        for command in COMMANDS
        if (keys := command.keys_by_scope.get(scope))
    ]


def format_key_label(keys: str) -> str:
    """Return the display label of the first of the comma-separated `keys`, such as "^R" for "ctrl+r"."""
    key = keys.partition(",")[0]
    if key.startswith("ctrl+") and key not in _KEY_LABELS:
        return f"^{key[5:].upper()}"
    return _KEY_LABELS.get(key, key.capitalize() if len(key) > 1 else key)
