"""Parsing pending interrupts, and building the values that resume them.

A key in an interrupt's value identifies its format:

    tool_calls_to_approve: The built-in graph's approval request. Each resume decides one call.
    action_requests: LangChain's human-in-the-loop middleware. One resume decides all its calls.
    tool_call_id: With the type "tool_approval", an approval request for a single call.

Any other interrupt is a plain interrupt, which asks for a value. It is presented as one tool call named
"interrupt", so that it can also be approved or rejected.
"""

import json
import shlex
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from chatagent.errors import AmbiguousAnswer, ChatError, UsageError
from chatagent.history.channel_values import mask_uuids_and_timestamps, to_json_text
from chatagent.records import ToolCall
from chatagent.text import parse_json, truncate_to_line
lazy from chatagent.history.rejection_phrases import is_negative

_BOOLEAN_WORDS = dict.fromkeys(("y", "yes", "true"), True) | dict.fromkeys(("n", "no", "false"), False)


@dataclass(frozen=True)
class Decision:
    """The user's approval or rejection of pending tool calls.

    Attributes:
        approved: Whether the calls may run.
        reason: The reason for a rejection, which is passed to the graph.
        args: Replacement arguments for the call or, for a plain interrupt, the resume value.
    """

    approved: bool
    reason: str = ""
    args: Any = None

    def build_resume_values(
        self, interrupts: list[PendingInterrupt], selected_calls: list[ToolCall]
    ) -> tuple[dict[str, Any], list[ToolCall]]:
        """Apply this decision to the `selected_calls` of `interrupts`.

        Returns:
            The resume values by interrupt ID, and the selected calls that need a further resume.
        """
        resume_values, deferred_calls = {}, []
        for interrupt in interrupts:
            # Use the selected calls and not the interrupt's current ones: an approval applies only to the
            # preview that the user saw.
            pending_ids = {call.id for call in interrupt.calls}
            if matching_calls := [call for call in selected_calls if call.id in pending_ids]:
                resume_values[interrupt.id], decided_calls = interrupt.build_resume_value(
                    matching_calls, self
                )
                deferred_calls += matching_calls[len(decided_calls) :]
        return resume_values, deferred_calls


@dataclass(frozen=True)
class PendingInterrupt:
    """An interrupt that is waiting for a resume value.

    Attributes:
        id: LangGraph's ID for the interrupt.
        value: The argument of `interrupt()`.
        schema: The JSON schema of the resume value, or None if the interrupt declares none.
    """

    id: str
    value: Any
    schema: Any = None

    @property
    def expects_value(self) -> bool:
        """Whether this is a plain interrupt, which asks for a value and not for approval of tool calls."""
        return self.calls[0].id == self.id

    def parse_answer(self, text: str) -> Any:
        """Return the resume value for `text`: the string itself, unless the schema declares another type.

        Raises:
            AmbiguousAnswer: `text` reads as a rejection but would be sent as a string, and the schema is not
                an enum. The node may test the value's truth or compare it with a string, so either
                interpretation could run its side effect.
            UsageError: The schema declares another type, and `text` is not JSON.
        """
        schema = self.schema if isinstance(self.schema, dict) else {}
        declared_type = schema.get("type", "string" if "enum" in schema else "")
        if declared_type == "string" and "enum" in schema:
            return text
        if declared_type == "boolean" and (word := text.strip(" .!").lower()) in _BOOLEAN_WORDS:
            return _BOOLEAN_WORDS[word]
        if schema and declared_type != "string":
            with suppress(UsageError):
                return parse_json(text, "The answer")
            if declared_type:
                raise UsageError(f"This interrupt expects JSON with the schema {json.dumps(self.schema)}.")
        if is_negative(text):
            falsy_argument, text_argument = (
                shlex.quote(json.dumps(value, ensure_ascii=False))
                for value in (self.falsy_answer, text if len(text) < 60 else "TEXT")
            )
            raise AmbiguousAnswer(
                f"{truncate_to_line(text)!r} was not sent: "
                "a non-empty string is truthy, so the graph may treat it as an approval.",
                f"To reject, use `resume {falsy_argument}`. To send the text, use `resume {text_argument}`.",
            )
        return text

    @property
    def falsy_answer(self) -> str | bool:
        """The rejection for a node that tests truthiness: "" for a string schema, or else False."""
        return "" if isinstance(self.schema, dict) and self.schema.get("type") == "string" else False

    @property
    def calls(self) -> list[ToolCall]:
        """The tool calls that await approval or, for a plain interrupt, one call named "interrupt"."""
        if self._has_key("tool_calls_to_approve"):
            return [ToolCall(**call) for call in self.value["tool_calls_to_approve"]]
        if self._has_key("action_requests"):
            actions = enumerate(self.value["action_requests"], 1)
            return [
                ToolCall(f"{self.id}-{number}", action["name"], action["args"]) for number, action in actions
            ]
        if self._has_key("tool_call_id") and self.value.get("type") == "tool_approval":
            return [ToolCall(self.value["tool_call_id"], self.value["name"], self.value["args"])]
        return [ToolCall(self.id, "interrupt", {"value": self.value})]

    @property
    def requires_all_decisions(self) -> bool:
        """Whether one resume value must decide all of `calls`."""
        return self._has_key("action_requests")

    def build_resume_value(
        self, selected_calls: list[ToolCall], decision: Decision
    ) -> tuple[Any, list[ToolCall]]:
        """Return the resume value for `decision`, and the leading `selected_calls` that the value decides.

        Raises:
            UsageError: The interrupt requires a decision for all its calls, and only some are selected.
        """
        if self._has_key("tool_calls_to_approve"):
            call = selected_calls[0]
            return {"id": call.id, **vars(decision), "shown": call.approval_details}, [call]
        if self.requires_all_decisions:
            if len(selected_calls) != len(self.calls):
                raise UsageError(
                    f"This interrupt requires one decision for all {len(self.calls)} pending tool calls.",
                    "Omit the call ID.",
                )
            decisions = [_to_langchain_decision(call, decision) for call in selected_calls]
            return {"decisions": decisions}, selected_calls
        if selected_calls[0].name != "interrupt":
            return _to_langchain_decision(selected_calls[0], decision), selected_calls
        return decision.approved if decision.args is None else decision.args, selected_calls

    def _has_key(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value


def get_interrupt_indexes(interrupts: list[PendingInterrupt]) -> dict[str, int]:
    """Map each interrupt ID to a 1-based index that is stable across replays.

    The interrupts are sorted by value, because their IDs and the order in which they are raised vary.
    """
    sorted_interrupts = sorted(
        interrupts, key=lambda interrupt: mask_uuids_and_timestamps(to_json_text(interrupt.value))
    )
    return {interrupt.id: index for index, interrupt in enumerate(sorted_interrupts, 1)}


def index_answers(interrupts: list[PendingInterrupt], answer: Any) -> dict[int, Any]:
    """Return the resume values in `answer`, keyed by the indexes from `get_interrupt_indexes`.

    `answer` is a dict keyed by interrupt ID or, if only one interrupt is pending, its resume value.

    Raises:
        ChatError: No interrupt is pending.
        UsageError: Several interrupts are pending, and `answer` is not keyed by their IDs.
    """
    indexes = get_interrupt_indexes(interrupts)
    if not indexes:
        raise ChatError("No interrupt is pending.", "Use `resume` without an answer.")
    if isinstance(answer, dict) and answer and answer.keys() <= indexes.keys():
        return {indexes[interrupt_id]: value for interrupt_id, value in answer.items()}
    if len(indexes) > 1:
        example = json.dumps(dict.fromkeys(indexes, "..."))
        raise UsageError(f"{len(indexes)} interrupts are pending.", f"Answer any of them by ID: {example}")
    return {1: answer}


def select_calls(
    pending_calls: list[ToolCall], reference: str | None, decision: Decision | None = None
) -> list[ToolCall]:
    """Return the pending call whose ID is or ends with `reference`, or all calls if `reference` is None.

    Raises:
        ChatError: No call is pending, or `reference` does not match exactly one call, or `decision` edits
            arguments and several calls are selected.
        UsageError: The edited arguments of a tool call are not a dict.
    """
    if not pending_calls:
        raise ChatError("No tool call is pending.", "`show` lists the pending calls.")
    matches = [call for call in pending_calls if call.id == reference]
    matches = matches or [call for call in pending_calls if call.id.endswith(reference or "")]
    edits_arguments = decision is not None and decision.args is not None
    if len(matches) != 1 and (reference or edits_arguments):
        pending_ids = ", ".join(call.id for call in pending_calls)
        cause = (
            f"{reference!r} does not match exactly one pending call."
            if reference
            else "Specify the ID of the call to edit."
        )
        raise ChatError(cause, f"Pending: {pending_ids}.")
    if (
        decision
        and edits_arguments
        and matches[0].name != "interrupt"
        and not isinstance(decision.args, dict)
    ):
        raise UsageError("A tool's arguments must be a JSON object.", 'For example: {"path": "notes.txt"}')
    return matches


def _to_langchain_decision(call: ToolCall, decision: Decision) -> dict[str, Any]:
    """Convert `decision` to the format of LangChain's human-in-the-loop middleware."""
    if not decision.approved:
        return {"type": "reject", **({"message": decision.reason} if decision.reason else {})}
    if decision.args is None:
        return {"type": "approve"}
    return {"type": "edit", "edited_action": {"name": call.name, "args": decision.args}}
