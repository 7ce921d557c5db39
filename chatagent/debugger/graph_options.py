"""The run options of a user graph, and the outline of a loaded graph that the UI displays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from chatagent.errors import UsageError


@dataclass
class GraphOptions:
    """The options that a user graph runs with, apart from its input. They are not saved with the thread.

    Attributes:
        context: The value of `runtime.context`: an instance of the graph's context schema, or its fields.
        configurable: Extra entries for `config["configurable"]`.
        breakpoints: The nodes to pause before, each as `node` or `outer > inner`.
    """

    context: Any = None
    configurable: Mapping[str, Any] = field(default_factory=dict)
    breakpoints: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        validate_configurable(self.configurable)


def validate_configurable(configurable: object) -> None:
    """Raise `UsageError` unless `configurable` is a mapping without `thread_id` or `checkpoint_*` keys."""
    if not isinstance(configurable, Mapping):
        raise UsageError(
            f"`configurable` must be a JSON object, not {type(configurable).__name__}.",
            """For example: {"user_id": "ann"}""",
        )
    if reserved_keys := [
        name for name in configurable if name == "thread_id" or name.startswith("checkpoint_")
    ]:
        raise UsageError(
            f"`configurable` cannot set `{reserved_keys[0]}`.",
            "Open the thread by name, and select a checkpoint with `at=`.",
        )


class SchemaField(NamedTuple):
    """A field of a graph's input schema or context schema."""

    name: str
    type: str  # the type annotation, as text
    required: bool

    @property
    def is_text(self) -> bool:
        """Whether the field's type is a string or an optional string."""
        return self.type in ("str", "str | None", "Optional[str]")


class GraphOutline(NamedTuple):
    """The structure of a loaded graph, as plain data for the UI.

    Attributes:
        topology: The possible successors of each node.
        nodes: The node names, including those of subgraphs as `outer > inner`.
        channels: The names of the state channels.
        input_fields: The input schema's fields, or one unnamed field if the input is a single value.
        context_fields: The context schema's fields.
    """

    topology: dict[str, list[str]]
    nodes: list[str]
    channels: list[str]
    input_fields: list[SchemaField]
    context_fields: list[SchemaField]

    @property
    def accepts_messages(self) -> bool:
        """Whether the graph's input has a `messages` field."""
        return any(field.name == "messages" for field in self.input_fields)
