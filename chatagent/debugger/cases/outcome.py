"""Construction of a turn's outcome. Recording and checking both use it, so their results are comparable."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from chatagent.checkpoint import langgraph_compat
from chatagent.debugger.cases.normalization import CaseNormalizer, serialize_message
from chatagent.history.trace import ModelCall, RunStop, TaskAttempt, TraceEvent, sort_attempts, walk_attempts
from chatagent.history.view import ThreadView

CaseTurn = dict[str, Any]  # a user action and its outcome; docs/debugging.md describes the keys
OUTCOME_KEYS = ("steps", "next", "waits", "breakpoint", "error", "state")


def build_outcome(
    view: ThreadView, events: Sequence[TraceEvent], end_checkpoint_id: str, normalizer: CaseNormalizer
) -> CaseTurn:
    """Return the outcome of a turn: its state, and whichever other `OUTCOME_KEYS` are not empty.

    Args:
        view: The thread in which the turn ran.
        events: The turn's trace events, in order.
        end_checkpoint_id: The checkpoint at which the turn ended.
        normalizer: Converts the values to case data.
    """
    snapshot = view.load_stored_snapshot(end_checkpoint_id)
    attempts = _select_last_attempts([event for event in events if isinstance(event, TaskAttempt)])
    steps = [
        _serialize_step(node_path, attempt, normalizer) for node_path, attempt in walk_attempts(attempts)
    ]
    stop = events[-1] if events and isinstance(events[-1], RunStop) else RunStop("", [])
    is_paused = stop.why in ("breakpoint", "step")
    pending_nodes = stop.where if is_paused else snapshot.step.next if snapshot.step else ()
    # The built-in graph's other channels are internal bookkeeping, and are not compared.
    values = (
        snapshot.values
        if snapshot.profile.has_user_state
        else {"messages": snapshot.messages, "summary": snapshot.summary or None}
    )
    outcome = {
        "steps": steps,
        "next": sorted(set(pending_nodes)),
        "waits": bool(view.reader.load_writes(end_checkpoint_id, langgraph_compat.INTERRUPT))
        if snapshot.profile.interrupts_are_approvals
        else any("asks" in step for step in steps),
        "breakpoint": is_paused,
        "error": normalizer.normalize_value(stop.error),
    }
    state = {name: normalizer.normalize_value(value) for name, value in values.items() if value is not None}
    return {name: value for name, value in outcome.items() if value} | {"state": state}


def omit_channels(turn: CaseTurn, channels: Collection[str]) -> CaseTurn:
    """Return `turn` without `channels` in its state."""
    if "state" not in turn:
        return turn
    return turn | {"state": {name: value for name, value in turn["state"].items() if name not in channels}}


def _select_last_attempts(attempts: list[TaskAttempt]) -> list[TaskAttempt]:
    """Return each task's last attempt, unless it was cancelled, with the children of all of its attempts.

    The result describes the run as if no task had failed or paused before its last attempt.
    """
    attempts_by_task: dict[object, TaskAttempt] = {}
    for attempt in attempts:
        earlier = attempts_by_task.get(task_id := attempt.fields.get("task", id(attempt)))
        attempts_by_task[task_id] = replace(
            attempt, children=[*(earlier.children if earlier else ()), *attempt.children]
        )
    last_attempts = [
        replace(attempt, children=_select_last_attempts(attempt.children))
        for attempt in attempts_by_task.values()
        if attempt.outcome != "cancelled"
    ]
    return sort_attempts(last_attempts) if all(attempt.fields for attempt in last_attempts) else last_attempts


def _serialize_step(
    node_path: tuple[str, ...], attempt: TaskAttempt, normalizer: CaseNormalizer
) -> dict[str, Any]:
    """Return the `steps` entry for `attempt`. An error is reported only on the innermost failed attempt."""
    fields = {
        "node": " > ".join(node_path),
        "model_calls": [_serialize_model_call(call, normalizer) for call in attempt.model_calls],
        "tool_calls": normalizer.normalize_value(attempt.tool_calls),
        "asks": normalizer.normalize_value(list(attempt.interrupts.values())),
        "error": not any(child.error for child in attempt.children)
        and normalizer.normalize_value(attempt.error),
    }
    return {name: value for name, value in fields.items() if value}


def _serialize_model_call(call: ModelCall, normalizer: CaseNormalizer) -> dict[str, Any]:
    return {
        "tools": normalizer.normalize_tools(call),
        "request": None if call.prompt is None else normalizer.normalize_messages(call.prompt),
        "reply": call.reply and normalizer.serialize_input(serialize_message(call.reply)),
    }
