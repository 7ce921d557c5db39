"""Opens the resource that a command declares, and calls its handler."""

from argparse import Namespace

from chatagent.cli.command_spec import CommandSpec, Handler, Resource
from chatagent.cli.option_checks import check_options
from chatagent.cli.parser import build_parser
from chatagent.errors import ChatError
lazy from chatagent.cli.chat_factory import ChatFactory


def run_command(command: CommandSpec, options: Namespace) -> int:
    """Check `options`, run `command`, and return its exit code."""
    check_options(command, options)
    handler = command.load_handler()  # before a user graph is loaded, which changes `sys.path`
    match command.resource:
        case Resource.NONE:
            exit_code = handler(options)
        case Resource.PARSER:
            exit_code = handler(build_parser(), options)
        case Resource.CHAT_FACTORY:
            exit_code = handler(ChatFactory(options), options)
        case Resource.CHAT | Resource.READ_ONLY_CHAT:
            exit_code = _run_with_chat(command, handler, options)
    return exit_code or 0


def _run_with_chat(command: CommandSpec, handler: Handler, options: Namespace) -> int | None:
    """Call `handler` with a `Chat`, which is in memory if a read-only command's database is missing."""
    factory, read_only = ChatFactory(options), command.resource is Resource.READ_ONLY_CHAT
    is_missing = factory.is_database_missing
    if is_missing and command.requires_database:
        raise ChatError(
            f"There is no database at {factory.config.db}, so nothing was written.", "Check --db."
        )
    with factory.open_chat(":memory:" if is_missing and read_only else None, read_only=read_only) as chat:
        return handler(chat, options)
