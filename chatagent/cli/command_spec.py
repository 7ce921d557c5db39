"""The types that declare a CLI command."""

from collections.abc import Callable, Sequence, Set
from enum import Enum, auto
from typing import Any, NamedTuple


class Argument:
    """A positional argument or an option: the parameters of one `ArgumentParser.add_argument` call."""

    def __init__(self, *names: str, **keywords: Any) -> None:
        self.names, self.keywords = names, keywords

    @property
    def flag(self) -> str:
        """The option's long name, such as `--continue`."""
        return self.names[-1]

    @property
    def dest(self) -> str:
        """The attribute of the parsed `Namespace` that holds the value."""
        return str(self.keywords.get("dest", self.flag.removeprefix("--").replace("-", "_")))

    def replace(self, **keywords: Any) -> Argument:
        """Return a copy with `keywords` added or overridden."""
        return Argument(*self.names, **self.keywords | keywords)


class Resource(Enum):
    """The object that is opened for a command. It determines the signature of the command's handler."""

    NONE = auto()  # handler(options)
    PARSER = auto()  # handler(parser, options), with the parser of the entire program
    CHAT_FACTORY = auto()  # handler(factory, options); the config is loaded, but no database is open
    CHAT = auto()  # handler(chat, options)
    READ_ONLY_CHAT = auto()  # like CHAT, but a missing database is treated as empty, and is not created


class UsageRule(NamedTuple):
    """A combination of arguments that is a usage error."""

    is_violated: Callable[[Set[str]], bool]  # takes the `dest` of each argument that was passed
    cause: str
    hint: str


class IgnoredOption(NamedTuple):
    """An option that a command accepts, but that has no effect and so causes a warning."""

    option: Argument
    reason: str
    when: Sequence[str] = ()  # warn only if all of these arguments were also passed, by `dest`
    unless: Sequence[str] = ()  # do not warn if any of these arguments was passed, by `dest`


type Handler = Callable[..., int | None]


class CommandSpec(NamedTuple):
    """One command. The parser, the option checks, dispatch and shell completion derive from its spec.

    Attributes:
        name: The command's name on the command line.
        help: Its line in `chatagent --help`, and its own description.
        load_handler: Returns the handler, which returns the exit code, or None for 0. The indirection defers
            the import of the handler's module until the command runs.
        resource: The object that is opened and passed to the handler.
        arguments: The command's own arguments, which its help lists first.
        shared_options: The options that it has in common with other commands.
        usage_rules: The combinations of arguments that it rejects.
        ignored_options: The options that it warns about.
        ignores_graph: Whether it never loads a graph, so that `--graph` causes a warning.
        requires_database: Whether a missing database is an error.
        has_implicit_graph: Whether it can find a user graph without `--graph`.
    """

    name: str
    help: str
    load_handler: Callable[[], Handler]
    resource: Resource = Resource.CHAT
    arguments: Sequence[Argument] = ()
    shared_options: Sequence[Argument] = ()
    usage_rules: Sequence[UsageRule] = ()
    ignored_options: Sequence[IgnoredOption] = ()
    ignores_graph: bool = False
    requires_database: bool = False
    has_implicit_graph: bool = False
