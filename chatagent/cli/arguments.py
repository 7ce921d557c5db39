"""The arguments, options and option groups that several commands share."""

from argparse import BooleanOptionalAction
from typing import Any

from chatagent.cli.command_spec import Argument
from chatagent.config.settings import SETTING_SPECS, THREAD_SETTING_NAMES

_SETTING_ACTIONS: dict[str, Any] = {
    "param": "append",
    "tools": BooleanOptionalAction,
    "memory": BooleanOptionalAction,
    "summary": BooleanOptionalAction,
}


def create_switch(flag: str, help: str) -> Argument:
    """Return an option that takes no value."""
    return Argument(flag, action="store_true", help=help)


def create_setting_options(*setting_names: str) -> tuple[Argument, ...]:
    """Return the option that overrides each setting. Its value is None unless it is passed."""
    return tuple(map(_create_setting_option, setting_names))


def _create_setting_option(setting_name: str) -> Argument:
    setting = SETTING_SPECS[setting_name]
    keywords: dict[str, Any] = {"metavar": setting.metavar} if setting.metavar else {}
    action = _SETTING_ACTIONS.get(setting_name, "store" if setting.metavar else "store_true")
    flag = f"--{setting_name.replace('_', '-')}"
    return Argument(flag, action=action, default=None, help=setting.help, **keywords)


# Positional arguments
CHECKPOINT = Argument("checkpoint", metavar="CHECKPOINT", help="an ID, a branch name, @ or @-N")
CHECKPOINT_OR_HEAD = CHECKPOINT.replace(nargs="?", default="@", help="default: the head")
MESSAGE = Argument("message", metavar="MESSAGE", help="an ID, a 1-based position, or `last`")
THREAD_NAME = Argument("named", metavar="THREAD", nargs="?", help="the same as --thread")
TOOL_CALL = Argument("call", metavar="ID", nargs="?", help="one pending tool call (default: all)")

# Options
DB, WORKSPACE, LANGSMITH = create_setting_options("db", "workspace", "langsmith")
THREAD = Argument("--thread", metavar="T", help="a thread's name or ID (default: the last used)")
JSON = create_switch("--json", "print one JSON value")
YES = create_switch("--yes", "skip the confirmation")
AT = Argument("--at", metavar="CHECKPOINT", default="@", help="use this checkpoint instead of the head")
CONTINUE = Argument(
    "-c", "--continue", action="store_true", dest="resume", help="continue the last used thread"
)
ATTACH = Argument("--attach", metavar="FILE", action="append", help="a text file, PDF or image, or `-`")
GRAPH = Argument(
    "--graph",
    metavar="MODULE:NAME",
    help="run a user graph; also accepts file.py:name, or a name in ./langgraph.json",
)
ADOPT = create_switch("--adopt", "continue a thread that another graph wrote")
INPUT = Argument("--input", metavar="JSON", help="additional input keys for your graph")
RUNTIME_CONTEXT = Argument(
    "--runtime-context", metavar="JSON", help="your graph's `context`; masked in traces and cases"
)
CONFIGURABLE = Argument(
    "--configurable", metavar="JSON", help="your graph's `configurable`; masked in traces and cases"
)
BREAK = Argument(
    "--break", metavar="NODE", action="append", dest="breakpoints", help="pause before this node"
)
IGNORE = Argument(
    "--ignore", metavar="CHANNEL", action="append", help="exclude this channel from the comparison"
)

# Option groups
THREAD_OPTIONS = (DB, THREAD, JSON, GRAPH)
THREAD_SETTING_OPTIONS = create_setting_options(*THREAD_SETTING_NAMES)
# The settings that change what the next request contains.
PREVIEW_OPTIONS = create_setting_options(
    "context", "model", "window", "window_step", "memory", "summary", "system", "preset"
)
# The settings that matter only when the built-in graph generates a reply.
GENERATION_OPTIONS = create_setting_options("tools", "workspace", "docs", "recall", "web")
BUILT_IN_GRAPH_OPTIONS = (*THREAD_SETTING_OPTIONS, *create_setting_options("context"), *GENERATION_OPTIONS)
AGENT_OPTIONS = (*BUILT_IN_GRAPH_OPTIONS, ADOPT, LANGSMITH)
GRAPH_CONFIG_OPTIONS = (RUNTIME_CONTEXT, CONFIGURABLE)
# The JSON values that only a user graph takes.
USER_GRAPH_OPTIONS = (INPUT, *GRAPH_CONFIG_OPTIONS)
RUN_OPTIONS = (*THREAD_OPTIONS, *AGENT_OPTIONS, *GRAPH_CONFIG_OPTIONS, BREAK, YES)
