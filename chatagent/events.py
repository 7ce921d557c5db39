"""The events that a running action sends to its listener."""

from collections.abc import Callable
from dataclasses import dataclass, field

from chatagent.records import Answer


@dataclass(frozen=True, slots=True, kw_only=True)
class _BaseEvent:
    """The origin of an event. A field is empty if it does not apply, as for the progress of an import.

    Attributes:
        run: The ID of the run that emitted the event.
        namespace: The path of the subgraph that emitted the event, or () for the root graph.
        node: The name of the node that emitted the event.
        message: The ID of the message that is being streamed.
    """

    run: str = field(default="", compare=False)
    namespace: tuple[str, ...] = field(default=(), compare=False)
    node: str = field(default="", compare=False)
    message: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Token(_BaseEvent):
    """A streamed chunk of a reply.

    Attributes:
        text: The chunk's part of the reply's text.
        reasoning: The chunk's part of the model's reasoning.
        speaker: In a user graph, the name of the agent, or the path of the node, that called the model.
        last: In a user graph, whether this is the last chunk of the model call.
    """

    text: str
    reasoning: str = ""
    speaker: str = ""
    last: bool = False


@dataclass(frozen=True, slots=True)
class Running(_BaseEvent):
    """The set of running tasks in a user graph has changed.

    Attributes:
        tasks: The path of each running task: the names of the enclosing subgraph nodes, then its own node.
    """

    tasks: tuple[tuple[str, ...], ...]


@dataclass(frozen=True, slots=True)
class Saved(_BaseEvent):
    """A checkpoint was committed, and is now the tip of the run's branch.

    Attributes:
        checkpoint: The checkpoint's ID.
    """

    checkpoint: str


@dataclass(frozen=True, slots=True)
class Progress(_BaseEvent):
    """The progress of a slow operation.

    Attributes:
        label: A description of the operation.
        done: The number of completed units.
        total: The total number of units, or 0 if it is unknown. A total above 100,000 is displayed as a size
            in bytes.
        is_persistent: Whether the label remains on screen after a reply starts to stream.
    """

    label: str
    done: int = 0
    total: int = 0
    is_persistent: bool = False

    def __str__(self) -> str:
        if self.total > 100_000:
            return f"{self.label} {self.done / 1e6:,.0f} of {self.total / 1e6:,.0f} MB"
        return f"{self.label} {self.done:,} of {self.total:,}" if self.total else self.label


@dataclass(frozen=True, slots=True)
class Notice(_BaseEvent):
    """A warning or an informational message. The action continues.

    Attributes:
        text: The message for the user.
    """

    text: str


@dataclass(frozen=True, slots=True)
class Spent(_BaseEvent):
    """A model call with a known cost has finished.

    Attributes:
        cost: The cost of the call in US dollars.
    """

    cost: float


@dataclass(frozen=True, slots=True)
class Asked(_BaseEvent):
    """A run of a model comparison is starting.

    Attributes:
        model: The spec of the run's model.
        preset: The name of the run's preset, or None.
    """

    model: str
    preset: str | None


@dataclass(frozen=True, slots=True)
class Answered(_BaseEvent):
    """A run of a model comparison has finished, successfully or not.

    Attributes:
        answer: The run's result.
    """

    answer: Answer


Event = Token | Running | Saved | Progress | Notice | Spent | Asked | Answered
Listener = Callable[[Event], None]


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the default listener."""
