"""Detection of recorded approvals, whose side effects a check repeats only with `allow_effects`."""

from typing import Any

from chatagent.debugger.cases.case_file import get_action_name
from chatagent.debugger.cases.outcome import CaseTurn


def is_approval(turn: CaseTurn) -> bool:
    """Return whether `turn` approves a tool call, or answers an interrupt with anything but a rejection."""
    action = get_action_name(turn)
    if action == "answers":
        return not all(map(_is_rejection, turn[action].values()))
    return action == "approve" or (action == "answer" and not _is_rejection(turn[action]))


def _is_rejection(answer: Any) -> bool:
    """Return whether `answer` is a resume value that `reject` sends. Any other value may be an approval."""
    if isinstance(answer, dict) and isinstance(answer.get("decisions"), list):
        return all(map(_is_rejection, answer["decisions"]))
    if isinstance(answer, dict):
        return answer.get("type") == "reject" or answer.get("approved") is False
    return answer is False
