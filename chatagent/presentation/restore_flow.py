"""The restore flow: a diff, the confirmation questions, the operation, and its report."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from difflib import unified_diff
from itertools import islice
from typing import Any, NamedTuple, Protocol

from chatagent.history.restore_plan import FileChange, RestorePlan, RestoreResult, format_skip_warnings
from chatagent.presentation.diffs import render_unified_diff_line
from chatagent.presentation.spans import Line, Span
from chatagent.text import decode_text, escape_controls, pluralize

_MAX_DIFF_LINES = 2000


class RestorableThread(Protocol):
    """The part of `History` that the flow uses. See `History.restore` for its documentation."""

    def restore(self, *, overwrite: Collection[str], only: RestorePlan) -> RestoreResult: ...


class RestoreReport(NamedTuple):
    """The result of a restore, as display text and as `--json` output."""

    text: str
    json: dict[str, Any]
    warnings: list[str]  # one for each skipped file
    can_undo: bool
    has_failures: bool  # whether a file was skipped that the user had not declined


@dataclass(frozen=True)
class RestoreFlow:
    """One planned restore. An interface takes these steps, in order:

    1. Show `render_diff()` and ask `format_question()`. A refusal ends the flow.
    2. Ask each of `file_questions`. No general confirmation, such as `--yes`, answers these.
    3. Call `execute()` with the answers, and show the report.
    """

    plan: RestorePlan

    @property
    def file_questions(self) -> dict[str, str]:
        """The question for each file that needs a separate confirmation, keyed by path."""
        return {
            change.path: _format_file_question(change)
            for change in self.plan.changes
            if change.confirmation_reason
        }

    @property
    def warnings(self) -> list[str]:
        """One warning for each file that the plan cannot restore."""
        return format_skip_warnings(self.plan.errors)

    def render_diff(self) -> list[Line]:
        """Return the diff from each file's current content to its restored content."""
        return [line for change in self.plan.changes for line in _render_file_diff(change)]

    def format_question(self, file_count: int) -> str:
        """Return the question that confirms `file_count` of the plan's files at once."""
        return f"Restore {pluralize(file_count, 'file')} in {self.plan.workspace}?"

    def format_no_changes(self) -> str:
        """Return the report of a restore that has nothing to do."""
        other_workspaces = ", ".join(self.plan.other_workspaces)
        suffix = f" It also wrote files in {other_workspaces}." if self.plan.other_workspaces else ""
        return f"No file that the agent wrote in {self.plan.workspace} differs.{suffix}"

    def execute(self, thread: RestorableThread, answers: Mapping[str, bool | None]) -> RestoreReport:
        """Restore the files. `answers` has the answer to each of `file_questions`; None means unanswered."""
        approved_paths = [path for path, is_approved in answers.items() if is_approved]
        restored, skipped = thread.restore(only=self.plan, overwrite=approved_paths)
        summary = f"Restored {pluralize(len(restored), 'file')}."
        return RestoreReport(
            text=summary if restored or skipped else self.format_no_changes(),
            json={"restored": restored, "left": skipped},
            warnings=format_skip_warnings(skipped),
            can_undo=bool(restored),
            has_failures=any(answers.get(path) is not False for path in skipped),
        )


def _format_file_question(change: FileChange) -> str:
    verb = (
        "Remove"
        if change.restored_content is None
        else "Recreate"
        if change.current_content is None
        else "Overwrite"
    )
    return f"{change.path}: {change.confirmation_reason} {verb} it? `undo` reverts this."


def _render_file_diff(change: FileChange) -> Iterator[Line]:
    """Yield a heading for `change`, then the unified diff from the current to the restored content."""
    verb = (
        "remove"
        if change.restored_content is None
        else "recreate"
        if change.current_content is None
        else "change"
    )
    yield [
        Span(f"{verb} {escape_controls(change.path)}", "strong"),
        Span(f"  {change.confirmation_reason}".rstrip(), "warning"),
    ]
    try:
        old_lines, new_lines = (
            decode_text(data or b"").text.splitlines()
            for data in (change.current_content, change.restored_content)
        )
    except UnicodeError:
        yield [Span("Binary file.", "dim")]
    else:
        lines = list(islice(unified_diff(old_lines, new_lines, lineterm=""), 2, None))
        yield from map(render_unified_diff_line, lines[:_MAX_DIFF_LINES] or ["(no change to its lines)"])
        if len(lines) > _MAX_DIFF_LINES:
            yield [Span(f"and {pluralize(len(lines) - _MAX_DIFF_LINES, 'more line')}", "dim")]
    yield []
