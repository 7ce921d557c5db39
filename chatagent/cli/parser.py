"""Builds argparse parsers from the command table, and parses the command line."""

from argparse import ArgumentParser, Namespace

from chatagent import __version__
from chatagent.cli.command_spec import CommandSpec
from chatagent.cli.command_table import COMMANDS, DEFAULT_COMMAND

_PATH_METAVARS = ("PATH", "FILE", "DIR", "SOURCE", "DEST")
_PATH_COMPLETERS = {"bash": "_shtab_compgen_files", "zsh": "_files"}


def build_parser(with_commands: bool = True) -> ArgumentParser:
    """Return the parser of the entire program. `with_commands` adds the subparsers, which takes 10 ms."""
    parser = ArgumentParser(prog="chatagent", description=DEFAULT_COMMAND.help, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"chatagent {__version__}")
    _add_arguments(parser, DEFAULT_COMMAND)
    subparsers = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for command in COMMANDS.values() if with_commands else ():
        subparser = subparsers.add_parser(command.name, help=command.help, description=command.help)
        _add_arguments(subparser, command)
    return parser


def parse_command_line(arguments: list[str]) -> tuple[CommandSpec, Namespace]:
    """Return the command that `arguments` names, and its options. Only that command's parser is built.

    Raises:
        SystemExit: After argparse has printed help, the version or a usage error.
    """
    if arguments and (command := COMMANDS.get(arguments[0])):
        parser = ArgumentParser(
            prog=f"chatagent {command.name}", description=command.help, allow_abbrev=False
        )
        _add_arguments(parser, command)
        parser.set_defaults(command=command.name)
        # Intermixed parsing allows an option between two positional arguments, but does not support `--`.
        parse = parser.parse_args if "--" in arguments else parser.parse_intermixed_args
        return command, parse(arguments[1:])
    parser = build_parser(with_commands=bool(arguments))
    options = parser.parse_args(arguments)
    if options.command:  # argparse would silently drop the options that precede the command
        parser.error(f"put options after the command's name: chatagent {options.command} {arguments[0]} ...")
    return DEFAULT_COMMAND, options


def _add_arguments(parser: ArgumentParser, command: CommandSpec) -> None:
    for argument in (*command.arguments, *command.shared_options):
        action = parser.add_argument(*argument.names, **argument.keywords)
        if action.metavar in _PATH_METAVARS:
            action.complete = _PATH_COMPLETERS  # type: ignore[attr-defined]
