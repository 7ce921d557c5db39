"""The guided tour of `chatagent demo --tui`. Each step advances when the user runs its command."""

from chatagent.presentation.spans import Line, Span

# Each step is (the command that completes it, its instruction).
_STEPS = [
    ("upsert", "Press ↑ to focus the messages, select one, and press e. Change a word, then Enter."),
    (
        "previous_version",
        "That was an upsert: the same ID, at the same position. Press ← for its older version.",
    ),
    (
        "replay",
        "Nothing is lost. A reply to an edited message is marked stale. Press r to replay the turn.",
    ),
    (
        "shrink_window",
        "The new reply has the old one's ID. Press ↑, then - to shrink the window.",
    ),
    ("context", "The yellow line moved: only messages below it are in context. Press c to see the request."),
    ("timeline", "Close that with Esc, then press Ctrl+T for the timeline."),
    ("diff", "Move with ↑ and ↓ to view any checkpoint. Press d to compare one with the head."),
    ("inspect", "Close that, then press i to see what each reducer did there."),
    ("undo", "Close that, then press u to undo your last action."),
    ("restore", "The agent wrote plan.md. In the timeline, move above “Save the plan”, and press F10."),
    ("pick", "y removes the file, and u would undo that. Now move to “¥60,000”, and press p to pick it."),
    ("compare", "That turn is now on this branch. Press F9, then Enter, to compare two models on it."),
    ("keep_answer", "Press ↑ to focus the answers, d for a word diff, and Enter to select one."),
]
_END_TEXT = "That is the tour. This chat is a copy, so try anything; Ctrl+Q quits."


class Tour:
    """The user's progress through the tour's steps."""

    def __init__(self) -> None:
        self._step_index = 0

    def record_command(self, command: str) -> None:
        """Advance to the next step if `command` is the command name that the current step expects."""
        if self._step_index < len(_STEPS) and _STEPS[self._step_index][0] == command:
            self._step_index += 1

    def build_lines(self) -> list[Line]:
        """Return the current step's number and instruction, or the closing text after the last step."""
        if self._step_index == len(_STEPS):
            return [[Span(_END_TEXT)]]
        return [
            [
                Span(f"Tour {self._step_index + 1}/{len(_STEPS)}  ", "warning"),
                Span(_STEPS[self._step_index][1]),
            ]
        ]
