"""The `chatagent` command-line interface."""

from chatagent.cli.entry_point import main, run

__all__ = ["main", "run"]
