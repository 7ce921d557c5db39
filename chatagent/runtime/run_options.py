"""The immutable configuration of a `Run`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    """How a run executes the graph and labels its checkpoints.

    Attributes:
        label: The `action` to store in checkpoint metadata, or None for the action's name.
        is_rerun: The turn may have run before, so a tool with an effect requires approval even if the
            `allow` setting lists it. It is False only for a turn that is known to be new.
        is_stepping: Pause after one step.
        is_concurrent: Other runs of the action may execute at the same time. The run always forks, and
            does not move the head until `Run.take_head` is called.
    """

    label: str | None = None
    is_rerun: bool = True
    is_stepping: bool = False
    is_concurrent: bool = False
