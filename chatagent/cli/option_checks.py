"""Rejects, or warns about, the options that would have no effect."""

from argparse import Namespace
from collections.abc import Set

from chatagent.cli.arguments import BUILT_IN_GRAPH_OPTIONS, GRAPH, USER_GRAPH_OPTIONS
from chatagent.cli.command_spec import CommandSpec, IgnoredOption
from chatagent.cli.output import print_note
from chatagent.errors import UsageError


def check_options(command: CommandSpec, options: Namespace) -> None:
    """Print a warning for each option that `command` ignores.

    Raises:
        UsageError: If an option does not apply to the selected graph, or a usage rule is violated.
    """
    passed = _find_passed_arguments(options)
    _check_graph_options(command, passed)
    for rule in command.usage_rules:
        if rule.is_violated(passed):
            raise UsageError(rule.cause, rule.hint)
    ignored_options = list(command.ignored_options)
    if command.ignores_graph:
        ignored_options.insert(0, IgnoredOption(GRAPH, f"`{command.name}` needs only the stored data"))
    for ignored in ignored_options:
        if {ignored.option.dest, *ignored.when} <= passed and passed.isdisjoint(ignored.unless):
            print_note(f"{ignored.option.flag} has no effect: {ignored.reason}.")


def _find_passed_arguments(options: Namespace) -> set[str]:
    """Return the `dest` of each argument whose value is not None, False or `@`, and of `--no-tools`."""
    return {
        dest
        for dest, value in vars(options).items()
        if value not in (None, "@") and (value is not False or dest == "tools")
    }


def _check_graph_options(command: CommandSpec, passed: Set[str]) -> None:
    """Raise `UsageError` for a built-in graph option with `--graph`, or a user graph option without it."""
    if GRAPH.dest in passed:
        for option in BUILT_IN_GRAPH_OPTIONS:
            if option.dest in passed:
                raise UsageError(
                    f"{option.flag} applies only to the built-in graph, not with --graph.",
                    "Set it in your graph instead.",
                )
    elif not command.has_implicit_graph:
        for option in USER_GRAPH_OPTIONS:
            if option.dest in passed:
                raise UsageError(f"{option.flag} applies only to a user graph.", "Select one with --graph.")
