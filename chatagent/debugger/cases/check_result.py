"""The result of checking one case."""

from pathlib import Path
from typing import Any, NamedTuple

from chatagent.debugger.cases.difference import CaseDifference


class CheckResult(NamedTuple):
    """The result of checking one case file.

    Attributes:
        path: The case file.
        turn_count: The number of turns in the case.
        difference: The first difference from the recording, or None if there is none.
        turn_number: The 1-based number of the turn that differs, or 0.
        action_summary: A short description of the user's action in that turn.
        updated: Whether the file was rewritten with the new outcomes.
    """

    path: Path
    turn_count: int
    difference: CaseDifference | None = None
    turn_number: int = 0
    action_summary: str = ""
    updated: bool = False

    @property
    def passed(self) -> bool:
        """Whether the run matched the case, or the case was updated to match the run."""
        return self.difference is None or self.updated

    def to_json(self) -> dict[str, Any]:
        """Return the result as it appears in the JSON output of `check`."""
        difference = self.difference and {"turn": self.turn_number, **self.difference.to_json()}
        return {
            "file": str(self.path),
            "passed": self.passed,
            "updated": self.updated,
            "difference": difference,
        }
