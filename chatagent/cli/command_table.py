"""The declaration of every command, in the order that `--help` lists them."""

from chatagent.cli.arguments import (
    ADOPT,
    AGENT_OPTIONS,
    AT,
    ATTACH,
    BREAK,
    CHECKPOINT,
    CHECKPOINT_OR_HEAD,
    CONFIGURABLE,
    CONTINUE,
    DB,
    GENERATION_OPTIONS,
    GRAPH,
    GRAPH_CONFIG_OPTIONS,
    IGNORE,
    INPUT,
    JSON,
    LANGSMITH,
    MESSAGE,
    PREVIEW_OPTIONS,
    RUN_OPTIONS,
    THREAD,
    THREAD_NAME,
    THREAD_OPTIONS,
    THREAD_SETTING_OPTIONS,
    TOOL_CALL,
    WORKSPACE,
    YES,
    create_switch,
)
from chatagent.cli.command_spec import Argument, CommandSpec, IgnoredOption, Resource, UsageRule
lazy from chatagent.cli.commands import (
    compare,
    completion,
    debug,
    erase,
    interactive,
    manage,
    query,
    restore,
    run,
)

_CONTINUE_WITH_THREAD = IgnoredOption(CONTINUE, "--thread selects the thread", when=["thread"])
_THREAD_NAMED_TWICE = UsageRule(
    lambda passed: {"named", "thread"} <= passed, "The thread is named twice.", "Omit --thread."
)
# `compare` has its own --model and --preset, which can be repeated.
_COMPARE_AGENT_OPTIONS = [option for option in AGENT_OPTIONS if option.dest not in ("model", "preset")]

# The command that runs if none is named. Its help describes the entire program.
DEFAULT_COMMAND = CommandSpec(
    "",
    "A terminal chat under version control. With no command, it opens the TUI.",
    lambda: interactive.handle_tui,
    Resource.CHAT_FACTORY,
    shared_options=[DB, THREAD, GRAPH, *AGENT_OPTIONS, *GRAPH_CONFIG_OPTIONS, BREAK, INPUT],
)

_COMMAND_SPECS = [
    CommandSpec(
        "send",
        "send a message and stream the reply",
        lambda: run.handle_send,
        arguments=[
            Argument("text", metavar="TEXT", help="`-` reads standard input"),
            CONTINUE,
            ATTACH,
            create_switch("--no-save", "write nothing to the database"),
        ],
        shared_options=[*RUN_OPTIONS, AT, INPUT],
        ignored_options=[_CONTINUE_WITH_THREAD],
    ),
    CommandSpec(
        "show",
        "print the transcript",
        lambda: query.handle_show,
        Resource.READ_ONLY_CHAT,
        shared_options=[*THREAD_OPTIONS, AT, *PREVIEW_OPTIONS],
    ),
    CommandSpec(
        "edit",
        "replace a message's text",
        lambda: run.handle_edit,
        arguments=[
            MESSAGE,
            Argument(
                "text", metavar="TEXT", nargs="?", help="`-` reads standard input; default: open $EDITOR"
            ),
            create_switch("--regenerate", "drop the later messages, and replay the turn"),
            create_switch("--rebase", "like --regenerate, then replay every later prompt"),
        ],
        shared_options=[*RUN_OPTIONS, AT],
        ignored_options=[
            IgnoredOption(option, "an in-place edit calls no model", unless=["regenerate", "rebase"])
            for option in GENERATION_OPTIONS
        ],
    ),
    CommandSpec(
        "replay",
        "replay a turn, on a new branch",
        lambda: run.handle_replay,
        arguments=[
            CHECKPOINT.replace(nargs="?"),
            create_switch("--all", "also replay every later prompt; with no CHECKPOINT, from the first"),
            Argument(
                "--message", metavar="MESSAGE", help="replay this message's turn, with the edits made since"
            ),
        ],
        shared_options=RUN_OPTIONS,
    ),
    CommandSpec(
        "continue",
        "continue a truncated reply",
        lambda: run.handle_continue,
        shared_options=[*RUN_OPTIONS, AT],
    ),
    CommandSpec(
        "compare",
        "send a prompt to two to four models concurrently",
        lambda: compare.handle_compare,
        arguments=[
            Argument("text", metavar="TEXT", nargs="?", help="as for `send`; default: the last prompt"),
            Argument("--model", metavar="SPEC", action="append", dest="models", help="repeat for each model"),
            Argument(
                "--preset",
                metavar="NAME",
                action="append",
                dest="preset_names",
                help="repeat for each preset",
            ),
            CONTINUE,
            ATTACH,
        ],
        shared_options=[DB, THREAD, JSON, *_COMPARE_AGENT_OPTIONS, YES, AT],
        ignored_options=[_CONTINUE_WITH_THREAD],
    ),
    CommandSpec(
        "pick",
        "cherry-pick a turn from another branch",
        lambda: run.handle_pick,
        arguments=[
            MESSAGE,
            Argument(
                "--from", metavar="CHECKPOINT", help=CHECKPOINT.keywords["help"], dest="source", required=True
            ),
        ],
        shared_options=[*THREAD_OPTIONS, ADOPT, AT],
    ),
    CommandSpec(
        "remove",
        "remove a message from the transcript",
        lambda: run.handle_remove,
        arguments=[MESSAGE],
        shared_options=[*THREAD_OPTIONS, ADOPT, AT],
    ),
    CommandSpec(
        "pin",
        "keep a message in the window",
        lambda: run.handle_pin,
        arguments=[
            MESSAGE,
            create_switch("--out", "exclude the message from the window instead"),
            create_switch("--clear", "clear the message's mark"),
        ],
        shared_options=[*THREAD_OPTIONS, ADOPT, AT],
        usage_rules=[
            UsageRule(
                lambda passed: {"out", "clear"} <= passed,
                "--out and --clear contradict each other.",
                "Pass only one of them.",
            )
        ],
    ),
    CommandSpec(
        "context",
        "print the content of the next request",
        lambda: query.handle_context,
        Resource.READ_ONLY_CHAT,
        arguments=[Argument("text", metavar="TEXT", nargs="?", default="", help="the prompt to preview")],
        shared_options=[*THREAD_OPTIONS, AT, *PREVIEW_OPTIONS],
    ),
    CommandSpec(
        "log",
        "list this branch's checkpoints",
        lambda: query.handle_log,
        Resource.READ_ONLY_CHAT,
        arguments=[
            create_switch("--all", "draw every branch"),
            create_switch("--steps", "a row for each graph step, not each turn"),
        ],
        shared_options=THREAD_OPTIONS,
        ignores_graph=True,
    ),
    CommandSpec(
        "inspect",
        "show what each reducer did at a checkpoint",
        lambda: query.handle_inspect,
        Resource.READ_ONLY_CHAT,
        arguments=[CHECKPOINT.replace(nargs="?", default="@")],
        shared_options=THREAD_OPTIONS,
        ignores_graph=True,
    ),
    CommandSpec(
        "versions",
        "list a message's versions",
        lambda: query.handle_versions,
        Resource.READ_ONLY_CHAT,
        arguments=[MESSAGE],
        shared_options=[*THREAD_OPTIONS, AT],
        ignores_graph=True,
    ),
    CommandSpec(
        "branches",
        "list the tips of the branches",
        lambda: query.handle_branches,
        Resource.READ_ONLY_CHAT,
        arguments=[Argument("--name", metavar="NAME", help="name the current branch, or the branch at --at")],
        shared_options=[*THREAD_OPTIONS, AT],
        ignored_options=[IgnoredOption(AT, "it only selects the branch for --name", unless=["name"])],
        ignores_graph=True,
    ),
    CommandSpec(
        "switch",
        "move the head",
        lambda: manage.handle_switch,
        arguments=[CHECKPOINT],
        shared_options=THREAD_OPTIONS,
    ),
    CommandSpec(
        "diff",
        "compare two checkpoints",
        lambda: query.handle_diff,
        Resource.READ_ONLY_CHAT,
        arguments=[
            Argument("before", metavar="A", help=CHECKPOINT.keywords["help"]),
            Argument("after", metavar="B", nargs="?", default="@", help="default: the head"),
        ],
        shared_options=THREAD_OPTIONS,
        ignores_graph=True,
    ),
    CommandSpec(
        "undo",
        "undo the last action",
        lambda: manage.handle_undo,
        shared_options=[*THREAD_OPTIONS, WORKSPACE],
    ),
    CommandSpec(
        "redo",
        "redo the last undone action",
        lambda: manage.handle_redo,
        shared_options=[*THREAD_OPTIONS, WORKSPACE],
    ),
    CommandSpec(
        "restore",
        "revert agent-written files to a checkpoint",
        lambda: restore.handle_restore,
        arguments=[CHECKPOINT_OR_HEAD],
        shared_options=[DB, THREAD, JSON, WORKSPACE, YES],
    ),
    CommandSpec(
        "approve",
        "approve and run pending tool calls",
        lambda: run.handle_approve,
        arguments=[TOOL_CALL, Argument("--args", metavar="JSON", help="replace the call's arguments first")],
        shared_options=RUN_OPTIONS,
    ),
    CommandSpec(
        "reject",
        "reject pending tool calls",
        lambda: run.handle_reject,
        arguments=[
            TOOL_CALL,
            Argument("--reason", metavar="TEXT", default="", help="the reason to send to the model"),
        ],
        shared_options=RUN_OPTIONS,
    ),
    CommandSpec(
        "run",
        "run your graph on an input",
        lambda: debug.handle_run,
        arguments=[Argument("value", metavar="JSON", help="the input; `-` reads standard input"), CONTINUE],
        shared_options=[*THREAD_OPTIONS, *GRAPH_CONFIG_OPTIONS, BREAK, ADOPT, LANGSMITH, AT],
        ignored_options=[_CONTINUE_WITH_THREAD],
    ),
    CommandSpec(
        "state",
        "print every channel",
        lambda: debug.handle_state,
        Resource.READ_ONLY_CHAT,
        shared_options=[*THREAD_OPTIONS, AT],
        ignores_graph=True,
    ),
    CommandSpec(
        "set",
        "replace a channel's value",
        lambda: debug.handle_set,
        arguments=[
            Argument("channel", metavar="CHANNEL", help="a channel name, as `state` prints it"),
            Argument("value", metavar="JSON", help="the new value; `-` reads standard input"),
            Argument("--as-node", metavar="NODE", help="apply the update as if this node had written it"),
        ],
        shared_options=[*THREAD_OPTIONS, *GRAPH_CONFIG_OPTIONS, ADOPT, AT],
    ),
    CommandSpec(
        "resume",
        "resume after a failure, a breakpoint or an interrupt",
        lambda: debug.handle_resume,
        arguments=[
            Argument(
                "value", metavar="JSON", nargs="?", help="the interrupt's answer; `-` reads standard input"
            ),
            create_switch("--step", "run one step, and pause"),
        ],
        shared_options=[*RUN_OPTIONS, AT],
    ),
    CommandSpec(
        "trace",
        "show a turn's nodes, subgraphs and model calls",
        lambda: debug.handle_trace,
        Resource.READ_ONLY_CHAT,
        arguments=[CHECKPOINT_OR_HEAD, create_switch("--full", "print each input, prompt and write in full")],
        shared_options=THREAD_OPTIONS,
        ignores_graph=True,
    ),
    CommandSpec(
        "draw",
        "draw your graph, with a turn's path",
        lambda: debug.handle_draw,
        Resource.READ_ONLY_CHAT,
        arguments=[CHECKPOINT_OR_HEAD],
        shared_options=[DB, THREAD, GRAPH, CONFIGURABLE],
    ),
    CommandSpec(
        "record",
        "save the current branch as a test case",
        lambda: debug.handle_record,
        Resource.READ_ONLY_CHAT,
        arguments=[Argument("file", metavar="FILE", help="the new YAML file")],
        shared_options=[*THREAD_OPTIONS, IGNORE, YES],
        ignores_graph=True,
    ),
    CommandSpec(
        "check",
        "run recorded cases against the current code",
        lambda: debug.handle_check,
        Resource.CHAT_FACTORY,
        arguments=[
            Argument("files", metavar="FILE", nargs="+", help="a case file from `record`"),
            create_switch("--live", "call the real models instead of using the recorded replies"),
            create_switch("--allow-effects", "repeat the recorded approvals, and so their effects"),
            create_switch("--update", "accept the differences, and write them to the file"),
        ],
        shared_options=[DB, JSON, GRAPH, *AGENT_OPTIONS, *GRAPH_CONFIG_OPTIONS, IGNORE],
        ignored_options=[IgnoredOption(DB, "`check` uses a temporary database")],
        has_implicit_graph=True,
    ),
    CommandSpec(
        "models",
        "list the models that the configured servers offer",
        lambda: query.handle_models,
        Resource.READ_ONLY_CHAT,
        shared_options=[DB, JSON],
    ),
    CommandSpec(
        "settings",
        "print a thread's settings, or change them",
        lambda: manage.handle_settings,
        arguments=[
            Argument("--earlier-system", metavar="N", type=int, help="restore earlier system prompt N")
        ],
        shared_options=[DB, THREAD, JSON, *THREAD_SETTING_OPTIONS],
        usage_rules=[
            UsageRule(
                lambda passed: {"system", "earlier_system"} <= passed,
                "--system and --earlier-system contradict each other.",
                "Pass only one of them.",
            )
        ],
    ),
    CommandSpec(
        "threads",
        "list the threads",
        lambda: query.handle_threads,
        Resource.READ_ONLY_CHAT,
        arguments=[Argument("--tag", metavar="TAG", help="only threads with this tag")],
        shared_options=[DB, JSON],
    ),
    CommandSpec(
        "rename",
        "name a thread",
        lambda: manage.handle_rename,
        arguments=[THREAD_NAME, Argument("name", metavar="NAME", help="the new name")],
        shared_options=THREAD_OPTIONS,
        usage_rules=[_THREAD_NAMED_TWICE],
        ignores_graph=True,
    ),
    CommandSpec(
        "tag",
        "tag a thread",
        lambda: manage.handle_tag,
        arguments=[
            Argument("tags", metavar="TAG", nargs="*", help="default: list the tags"),
            create_switch("--remove", "remove the tags instead"),
        ],
        shared_options=THREAD_OPTIONS,
        ignores_graph=True,
    ),
    CommandSpec(
        "search",
        "search every thread and branch",
        lambda: query.handle_search,
        Resource.READ_ONLY_CHAT,
        arguments=[
            Argument("query", metavar="QUERY", nargs="+", help="words that must all match"),
            Argument("--limit", metavar="N", type=int, default=50, help="at most N results (default: 50)"),
        ],
        shared_options=[DB, JSON],
    ),
    CommandSpec(
        "delete",
        "erase a thread",
        lambda: erase.handle_delete,
        arguments=[THREAD_NAME],
        shared_options=[*THREAD_OPTIONS, YES],
        usage_rules=[_THREAD_NAMED_TWICE],
        ignores_graph=True,
    ),
    CommandSpec(
        "prune",
        "erase a branch, or all but the current one",
        lambda: erase.handle_prune,
        arguments=[CHECKPOINT.replace(nargs="?")],
        shared_options=[*THREAD_OPTIONS, YES],
        ignores_graph=True,
    ),
    CommandSpec(
        "forget",
        "redact a message, or a text, in every version and checkpoint",
        lambda: erase.handle_forget,
        arguments=[
            MESSAGE.replace(nargs="?"),
            Argument(
                "--text",
                metavar="TEXT",
                help="redact this text in the entire database; `-` reads standard input",
            ),
        ],
        shared_options=[*THREAD_OPTIONS, AT, YES],
        usage_rules=[
            UsageRule(
                lambda passed: ("message" in passed) == ("text" in passed),
                "Specify what to forget.",
                "Pass either a MESSAGE or --text TEXT.",
            )
        ],
        ignored_options=[
            IgnoredOption(option, "--text is forgotten in every thread", when=["text"])
            for option in (THREAD, AT)
        ],
        ignores_graph=True,
    ),
    CommandSpec(
        "import",
        "import chats or LangGraph checkpoints",
        lambda: manage.handle_import,
        arguments=[Argument("source", metavar="SOURCE", help="a file, directory, zip or postgresql:// URL")],
        shared_options=[DB, JSON],
    ),
    CommandSpec(
        "copy",
        "copy a thread from the --db database into your default database",
        lambda: manage.handle_copy,
        Resource.READ_ONLY_CHAT,
        arguments=[Argument("--to", metavar="PATH", help="copy into this database instead")],
        shared_options=[DB, THREAD, JSON],
        requires_database=True,
    ),
    CommandSpec(
        "export",
        "export a thread",
        lambda: manage.handle_export,
        Resource.READ_ONLY_CHAT,
        arguments=[
            Argument("destination", metavar="DEST", nargs="?", help="default: standard output"),
            Argument("--format", choices=["markdown", "json", "openai", "langgraph"], default="markdown"),
            create_switch("--all", "export every thread"),
        ],
        shared_options=[*THREAD_OPTIONS, YES],
        ignored_options=[
            IgnoredOption(THREAD, "--all exports every thread", when=["all"]),
            IgnoredOption(JSON, "--format selects the output format", unless=["destination"]),
        ],
        ignores_graph=True,
    ),
    CommandSpec(
        "backup",
        "write a complete copy of the database",
        lambda: manage.handle_backup,
        arguments=[Argument("destination", metavar="DEST", help="the new file")],
        shared_options=[DB, JSON, YES],
        requires_database=True,
    ),
    CommandSpec(
        "demo",
        "an offline tour of reducers and time travel",
        lambda: interactive.handle_demo,
        Resource.NONE,
        arguments=[create_switch("--tui", "walk through a sample conversation")],
        shared_options=[DB],
        ignored_options=[IgnoredOption(DB, "`demo` uses a temporary database")],
    ),
    CommandSpec(
        "completion",
        "print a shell's completion script",
        lambda: completion.handle_completion,
        Resource.PARSER,
        arguments=[Argument("shell", choices=["bash", "zsh", "fish"])],
    ),
]
COMMANDS = {command.name: command for command in _COMMAND_SPECS}
