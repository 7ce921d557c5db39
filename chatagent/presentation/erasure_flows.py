"""The delete, prune and forget flows: a confirmation question, the operation, and its report.

An interface calls a `prepare_*` function, asks the flow's `question`, calls `execute` if the user agrees, and
shows the report. Flows are data because the CLI runs these steps synchronously, whereas the TUI awaits a
dialog and queues `execute` on its engine thread.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from chatagent.history.view import ThreadView
from chatagent.presentation.erasure_questions import (
    format_delete_question,
    format_forget_message_question,
    format_forget_text_question,
    format_prune_question,
)
from chatagent.records import Message, shorten_message_id
from chatagent.storage.catalog import Catalog
from chatagent.storage.erasure.plan import ErasurePlan, TextLocation
from chatagent.text import pluralize
lazy from chatagent.history.forget_residue import ResidueMatch

TEXT_NOT_FOUND = "The text was not found in the database."
_MAX_RESIDUE_LINES = 20


class ErasableThread(Protocol):
    """The part of `History` that the flows use. See `History` for each method's documentation."""

    @property
    def view(self) -> ThreadView: ...
    def delete(self) -> None: ...
    def find_prunable_checkpoints(self, branch: str | None, /) -> set[str]: ...
    def prune(self, branch: str | None, /, *, only: set[str]) -> int: ...
    def plan_to_forget(self, message: str, at: str, /) -> ErasurePlan: ...
    def forget(
        self, message: str, at: str, /, *, only: ErasurePlan
    ) -> tuple[list[TextLocation], list[ResidueMatch]]: ...


class ErasableDatabase(Protocol):
    """The part of `Chat` that the flows use. See `Chat` for each method's documentation."""

    def plan_to_forget_text(self, text: str, /) -> ErasurePlan: ...
    def forget_text(self, text: str, /, *, only: ErasurePlan) -> list[TextLocation]: ...


class ErasureReport(NamedTuple):
    """The result of an erasure, as display text and as `--json` output."""

    text: str
    json: dict[str, Any]
    has_residue: bool = False  # whether `text` lists messages that may still reveal what was forgotten


@dataclass(frozen=True)
class ErasureFlow[Target]:
    """One planned erasure.

    Attributes:
        title: The operation's name, for a dialog.
        question: What will be lost, with the question on the last line. None if there is nothing to erase.
        execute: Erases no more than `question` describes. It takes its target as an argument so that it can
            run on a different connection from the one that planned it.
    """

    title: str
    question: str | None
    execute: Callable[[Target], ErasureReport]


def prepare_delete(thread: ErasableThread) -> ErasureFlow[ErasableThread]:
    """Plan the deletion of `thread`."""

    def execute_delete(target: ErasableThread) -> ErasureReport:
        target.delete()
        return ErasureReport("Deleted.", {"deleted": target.view.id})

    return ErasureFlow("Delete", format_delete_question(thread.view), execute_delete)


def prepare_prune(thread: ErasableThread, branch: str | None) -> ErasureFlow[ErasableThread]:
    """Plan the erasure of `branch`, or of every branch but the current one if `branch` is None."""
    checkpoint_ids = thread.find_prunable_checkpoints(branch)

    def execute_prune(target: ErasableThread) -> ErasureReport:
        pruned_count = target.prune(branch, only=checkpoint_ids) if checkpoint_ids else 0
        return ErasureReport(f"Erased {pluralize(pruned_count, 'checkpoint')}.", {"pruned": pruned_count})

    question = format_prune_question(thread.view, checkpoint_ids) if checkpoint_ids else None
    return ErasureFlow("Prune", question, execute_prune)


def prepare_forget_message(thread: ErasableThread, message: Message, at: str) -> ErasureFlow[ErasableThread]:
    """Plan the redaction of every version of `message`, which was looked up at the checkpoint `at`."""
    plan = thread.plan_to_forget(message.id, at)

    def execute_forget(target: ErasableThread) -> ErasureReport:
        locations, residue = target.forget(message.id, at, only=plan)
        result = {
            "forgotten": message.id,
            "changed": _serialize_locations(locations),
            "leftovers": _serialize_residue(residue),
        }
        return ErasureReport(_format_residue(residue), result, has_residue=bool(residue))

    return ErasureFlow("Forget", format_forget_message_question(thread.view, message, plan), execute_forget)


def prepare_forget_text(
    database: ErasableDatabase, catalog: Catalog, text: str
) -> ErasureFlow[ErasableDatabase]:
    """Plan the redaction of `text` in every thread. `catalog` supplies the thread names for the question."""
    plan = database.plan_to_forget_text(text)

    def execute_forget(target: ErasableDatabase) -> ErasureReport:
        locations = target.forget_text(text, only=plan)
        summary = f"Forgotten in {pluralize(len(locations), 'location')}." if locations else TEXT_NOT_FOUND
        return ErasureReport(summary, {"changed": _serialize_locations(locations)})

    return ErasureFlow(
        "Forget", format_forget_text_question(catalog, plan) if plan.places else None, execute_forget
    )


def _serialize_locations(locations: Sequence[TextLocation]) -> list[dict[str, str]]:
    return [
        {"thread": location.thread, "kind": location.kind, "message": location.message}
        for location in locations
    ]


def _serialize_residue(residue: Sequence[ResidueMatch]) -> list[dict[str, Any]]:
    return [
        {"id": message_id, "role": role, "position": position, "shared_words": word_count}
        for message_id, role, position, word_count in residue
    ]


def _format_residue(residue: Sequence[ResidueMatch]) -> str:
    """Return the report of a forgotten message, listing the messages that share rare words with it."""
    if not residue:
        return "Forgotten. No other message of this thread shares a rare word with it."
    lines = ["Forgotten, but these still share rare words with it:"]
    for message_id, role, position, word_count in residue[:_MAX_RESIDUE_LINES]:
        location = f"message {position}" if position else "on another branch"
        label = f"{location}, {role} {shorten_message_id(message_id)}" if message_id else f"the {role}"
        lines.append(f"  {label}: {pluralize(word_count, 'word')}")
    if len(residue) > _MAX_RESIDUE_LINES:
        lines.append(f"  and {len(residue) - _MAX_RESIDUE_LINES:,} more")
    return "\n".join([*lines, "Forget those too, or forget the secret as a text in every thread."])
