"""Assembling the trace of a turn from the checkpoints of one branch.

A checkpoint that several branches share holds the trace events of all of them, so the events are filtered.
The built-in graph records no trace, so its attempts are derived from its checkpoints.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from chatagent.history.snapshot import Snapshot
from chatagent.history.trace import ModelCall, TaskAttempt, TraceEvent, load_trace_events
from chatagent.history.view import ThreadView
from chatagent.records import Message, Step


def list_turn_steps(view: ThreadView, checkpoint_id: str | None, *, include_later: bool = True) -> list[Step]:
    """Return the steps of the turn that contains `checkpoint_id`, oldest first.

    With `include_later`, the steps after `checkpoint_id` are included, unless it is the head.
    """
    steps = []
    for step in view.iter_ancestry(checkpoint_id):
        steps.append(step)
        if _is_turn_start(step):
            break
    ends_at_checkpoint = not include_later or checkpoint_id in (None, view.head)
    later_steps = (
        []
        if ends_at_checkpoint
        else view.list_steps_between(checkpoint_id or "", view.find_tip(checkpoint_id or ""))
    )
    return [*reversed(steps), *takewhile(lambda step: not _is_turn_start(step), later_steps)]


def load_turn_trace(view: ThreadView, checkpoint_id: str | None) -> list[TaskAttempt]:
    """Return the top-level task attempts of the turn that contains `checkpoint_id`."""
    steps = list_turn_steps(view, checkpoint_id)
    return [
        event
        for _, events in iter_branch_events(view, steps)
        for event in events
        if isinstance(event, TaskAttempt)
    ]


def iter_branch_events(view: ThreadView, steps: Sequence[Step]) -> Iterator[tuple[Step, list[TraceEvent]]]:
    """Yield each of `steps`, a contiguous part of one branch, with the events that ran from it there."""
    for step, next_step in zip(steps, [*steps[1:], None], strict=False):
        if not step.next or (next_step and next_step.source == "fork"):  # a fork repeats the step
            yield step, []
        elif not step.is_traced:
            yield (
                step,
                list(_derive_attempts(view, step, next_step))
                if next_step and next_step.is_node_output
                else [],
            )
        elif view.reader.get_first_child_id(step.id) == (next_step and next_step.id):
            yield step, load_trace_events(view.reader, step)
        else:  # the step finished on another branch, so this branch has only the events up to a pause
            events = load_trace_events(view.reader, step, action_id=step.action_id)
            has_stopped = any(
                not isinstance(event, TaskAttempt) or event.outcome != "done" for event in events
            )
            yield step, events if has_stopped and not (next_step and next_step.starts_turn) else []


def _is_turn_start(step: Step) -> bool:
    return step.starts_turn or (step.source, step.action) == ("update", "import")


def _derive_attempts(view: ThreadView, step: Step, next_step: Step) -> Iterator[TaskAttempt]:
    """Yield an attempt for each node that ran from the untraced `step`, with any known model calls."""
    for node in step.next:
        model_calls = (
            _derive_model_calls(view, node, step, next_step) if node in ("model", "summarize") else []
        )
        yield TaskAttempt(node, "done", None, model_calls, step.id, view.reader)


def _derive_model_calls(view: ThreadView, node: str, step: Step, next_step: Step) -> list[ModelCall]:
    """Reconstruct the model call that the built-in `node` made between `step` and `next_step`, if any."""
    before, after = view.load_stored_snapshot(step.id), view.load_stored_snapshot(next_step.id)
    if not after.profile.uses_thread_settings:
        return []
    model = str(after.recorded_settings.get("model") or "")
    if node == "summarize":
        summary = Message.from_fields({"type": "ai", "content": after.summary})
        return [ModelCall(model, None, summary)] if after.summary not in ("", before.summary) else []
    reply = after.messages[-1]
    if not reply.model:  # the node wrote the call-limit message without calling the model
        return []
    if (previous_message := before.messages[-1]).id == reply.id:
        reply = Message.from_fields(
            {**reply.fields, "content": reply.content.removeprefix(previous_message.content)}
        )
    return [ModelCall(model, _reconstruct_request(before, after), reply, reply.metadata.get("seconds"))]


def _reconstruct_request(before: Snapshot, after: Snapshot) -> list[Message]:
    """Return the messages that the `model` node sent between the snapshots `before` and `after`.

    The recalled messages and the context size are read from `after`, because the node itself writes them.
    """
    conditions = before.conditions._replace(context_size=after.recorded_settings.get("context"))
    request = replace(
        before, state={**before.state, "recalled": after.state.get("recalled")}, conditions=conditions
    ).request
    messages = list(request.messages)
    if request.notes:
        prompt = messages[request.last_prompt_index]
        messages[request.last_prompt_index] = Message.from_fields(
            {"type": "human", "content": request.notes + prompt.full_text}
        )
    system_message = Message.from_fields({"type": "system", "content": request.system})
    return [system_message, *messages] if request.system else messages
