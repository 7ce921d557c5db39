"""Recording of a stored branch as a case, without running any node.

Failures that were later fixed, breakpoints and replays are omitted: a case contains the shortest sequence of
actions that leads to the head.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from chatagent.checkpoint import langgraph_compat, trace_channels
from chatagent.config.settings import WindowSpec
from chatagent.debugger.cases.case_file import Case, serialize_case
from chatagent.debugger.cases.generated_values import GeneratedValues
from chatagent.debugger.cases.normalization import CaseNormalizer, serialize_message
from chatagent.debugger.cases.outcome import CaseTurn, build_outcome, omit_channels
from chatagent.debugger.project import read_project
from chatagent.errors import ChatError, UsageError
from chatagent.graph_profile import BUILT_IN_IDENTITY
from chatagent.history.diff import Diff
from chatagent.history.snapshot import Snapshot
from chatagent.history.trace import InterruptAnswers, TaskAttempt, TraceEvent, walk_attempts
from chatagent.history.turn_trace import iter_branch_events
from chatagent.history.view import ThreadView
from chatagent.records import Message, Step
from chatagent.storage.output_file import write_text_atomically
from chatagent.system.secrets import SecretMasker

_UNSUCCESSFUL_OUTCOMES = {"failed", "cancelled"}
NODE_RUNNING_ACTIONS = ("send", "run", "resume", "answer", "answers", "approve", "reject", "continue")


def record_case(view: ThreadView, path: Path, ignored_channels: Collection[str], overwrite: bool) -> int:
    """Write the branch that ends at the head of `view` to the case file `path`, and return its turn count.

    Args:
        view: The thread to record.
        path: The output file.
        ignored_channels: The state channels to omit from the case.
        overwrite: Whether to replace an existing file.

    Raises:
        UsageError: A name in `ignored_channels` is not a channel.
        ChatError: The branch is empty, lacks a trace or was replayed from inside a subgraph, or `path` cannot
            be written.
    """
    snapshot, project = view.load_stored_snapshot(), read_project()
    channels = view.metadata.reducers or snapshot.values
    if unknown_channels := [name for name in ignored_channels if name not in channels]:
        raise UsageError(
            f"There is no channel `{unknown_channels[0]}` to ignore.",
            f"The channels are {', '.join(channels)}.",
        )
    generated_values = GeneratedValues(view.id)
    turns = [
        omit_channels(generated_values.replace_in_turn(turn), ignored_channels)
        for turn in _build_turns(view, CaseNormalizer(SecretMasker(project.environment)))
    ]
    graph = (
        None
        if snapshot.graph == BUILT_IN_IDENTITY
        else project.find_graph_name(snapshot.graph) or snapshot.graph.removeprefix(f"{Path.cwd()}{os.sep}")
    )
    write_text_atomically(
        view.store,
        path,
        serialize_case(Case(graph, view.id, turns, sorted(ignored_channels), generated_values.aliases)),
        overwrite,
    )
    return len(turns)


def _build_turns(view: ThreadView, normalizer: CaseNormalizer) -> list[CaseTurn]:
    """Return the turns of the branch from the thread's first checkpoint to its head."""
    path = view.load_tree().get_path(view.head)
    _validate_recordable(view, path)
    recorder = _TurnRecorder(view, normalizer, path[0])
    for index, (step, events) in enumerate(iter_branch_events(view, path)):
        next_step = next(
            (later_step for later_step in path[index + 1 : index + 50] if later_step.source != "fork"), None
        )
        recorder.add_step(step, next_step)
        recorder.add_events(step, [] if next_step and _is_abandoned_failure(events, next_step) else events)
    recorder.finish_recording(path[-1])
    return recorder.turns


def _is_abandoned_failure(events: Sequence[TraceEvent], next_step: Step) -> bool:
    """Return whether `events` contain a failure or cancellation that the user did not resume.

    Such a step is recorded as if it had not started.
    """
    attempts = walk_attempts([event for event in events if isinstance(event, TaskAttempt)])
    outcomes = {attempt.outcome for _, attempt in attempts}
    is_superseded = next_step.starts_turn or outcomes <= _UNSUCCESSFUL_OUTCOMES
    return next_step.source != "loop" and is_superseded and not outcomes.isdisjoint(_UNSUCCESSFUL_OUTCOMES)


def _validate_recordable(view: ThreadView, path: Sequence[Step]) -> None:
    """Raise `ChatError` if the branch `path` is empty, has a subgraph fork, or is missing a trace."""
    if len(path) < 2:
        raise ChatError("This thread has nothing to record.", "Send a message first.")
    if any(step.is_subgraph_fork for step in path):
        cause = "This branch was replayed from inside a subgraph, so it lacks the start of that turn."
        raise ChatError(cause, "Replay the whole turn, then record the new branch.")
    if not view.load_stored_snapshot().profile.is_traced:
        return
    start_checkpoint_ids = (step.parent or "" for step in path if step.is_node_output)
    if not all(
        view.reader.load_writes(checkpoint_id, trace_channels.ATTEMPT)
        for checkpoint_id in start_checkpoint_ids
    ):
        raise ChatError(
            "Part of this branch has no trace.", "Run `replay` with `all=True` to trace the entire branch."
        )


class _TurnRecorder:
    """Builds `turns` from a branch's steps and trace events, which must be added in order.

    The user's writes between two node runs are recorded by their net effect on the state, regardless of the
    operations that made them.
    """

    def __init__(self, view: ThreadView, normalizer: CaseNormalizer, first_step: Step) -> None:
        self._view, self._normalizer = view, normalizer
        self.turns: list[CaseTurn] = []
        self._turn_events: list[TraceEvent] = []  # the events of the current turn
        # The events of the entry point's router, which runs before the prompt is in the state.
        self._deferred_events: list[TraceEvent] = []
        self._recorded_checkpoint_id = first_step.id  # the last checkpoint that `turns` covers
        self._has_unrecorded_writes = False
        self._opening_step: Step | None = None  # the unrecorded step that starts a turn, if any
        self._input: dict[str, Any] = {}  # that turn's graph input, except `messages`
        self._settings: dict[str, Any] = {}  # the request settings that were last recorded

    def add_step(self, step: Step, next_step: Step | None) -> None:
        """Process one checkpoint: begin a turn for its action, or accumulate it as a user write.

        `next_step` is the next checkpoint on the branch that is not a fork, if any.
        """
        if step.replaced_channel:
            value = self._view.load_channel_values(step.id).get(step.replaced_channel)
            as_node = {} if step.node == langgraph_compat.INPUT else {"as_node": step.node}
            self._begin_turn_at(
                step,
                {"set": step.replaced_channel, "value": self._normalizer.serialize_input(value), **as_node},
            )
        elif step.action == "abandon":
            self._begin_turn_at(step, None if "abandon" in self.turns[-1] else {"abandon": True})
        elif step.has_raw_input and (step.target is None or not (next_step and next_step.source == "loop")):
            self._begin_turn_at(
                step, {"run": self._normalizer.serialize_input(self._view.reader.load_graph_input(step.id))}
            )
        elif step.starts_turn:
            graph_input = self._view.reader.load_graph_input(step.id) if step.has_raw_input else {}
            self._input |= {name: value for name, value in graph_input.items() if name != "messages"}
            self._opening_step, self._has_unrecorded_writes = step, True
        elif step.source in ("input", "update") or step.action == "import":
            self._has_unrecorded_writes = step.parent is not None
        elif not self._has_unrecorded_writes:
            self._recorded_checkpoint_id = step.id

    def add_events(self, step: Step, events: Sequence[TraceEvent]) -> None:
        """Add the trace `events` of `step` to the current turn. An interrupt answer begins a new turn."""
        if self._has_unrecorded_writes and step.next == (langgraph_compat.START,):
            self._deferred_events += events
            return
        events, self._deferred_events = [*self._deferred_events, *events], []
        if events:
            self._record_user_writes(step.id)
        if events and not step.is_traced:
            self._record_decision(step)
        for event in events:
            if isinstance(event, InterruptAnswers):
                values = self._normalizer.serialize_input(event.values)
                self._begin_turns(
                    {"answer": values["1"]} if event.interrupt_count == 1 else {"answers": values}
                )
                continue
            if not self.turns or self.turns[-1].keys().isdisjoint(NODE_RUNNING_ACTIONS):
                self._begin_turns({"resume": True})
            self._turn_events.append(event)

    def finish_recording(self, last_step: Step) -> None:
        """Record any remaining user writes up to `last_step`, and complete the last turn."""
        self._record_user_writes(last_step.id)
        self._end_turn()

    def _begin_turn_at(self, step: Step, action: CaseTurn | None) -> None:
        """Record the user writes before `step`, then begin a turn for `action` unless it is None."""
        self._record_user_writes(step.parent or "")
        if action:
            self._begin_turns(action)
        self._recorded_checkpoint_id = step.id

    def _begin_turns(self, *actions: CaseTurn) -> None:
        """End the current turn and append a turn for each of `actions`. Only the last will get an outcome."""
        self._end_turn()
        self.turns += actions

    def _end_turn(self) -> None:
        """Add the outcome, and any changed request settings, to the current turn."""
        if not self.turns:
            return
        turn, snapshot = self.turns[-1], self._view.load_stored_snapshot(self._recorded_checkpoint_id)
        if (
            snapshot.profile.uses_thread_settings
            and self._turn_events
            and (settings := _get_request_settings(snapshot)) != self._settings
        ):
            turn["settings"] = self._normalizer.serialize_input(
                {name: value for name, value in settings.items() if self._settings.get(name, "") != value}
            )
            self._settings = settings
        turn |= build_outcome(self._view, self._turn_events, self._recorded_checkpoint_id, self._normalizer)
        self._turn_events = []

    def _record_decision(self, step: Step) -> None:
        """Begin an `approve` or `reject` turn if a tool approval was answered at `step`.

        The built-in graph has no trace, so the answer is read from LangGraph's resume writes.
        """
        for write in self._view.reader.load_writes(step.id, langgraph_compat.RESUME)[-1:]:
            answer = self._normalizer.serialize_input(self._view.reader.resolve_references(write.value)[-1])
            details = {
                name: answer[name] for name in ("args", "reason") if answer.get(name) not in (None, "")
            }
            self._begin_turns(
                {"approve" if answer["approved"] is True else "reject": answer["id"], **details}
            )

    def _record_user_writes(self, checkpoint_id: str) -> None:
        """Begin the turns that reproduce the user's unrecorded writes, up to `checkpoint_id`."""
        if not self._has_unrecorded_writes:
            return
        before, after = map(self._view.load_stored_snapshot, (self._recorded_checkpoint_id, checkpoint_id))
        message_count = len(after.messages)
        ends_in_prompt = self._opening_step and message_count and after.messages[-1].type == "human"
        has_new_prompt = ends_in_prompt and before.messages.find_position(after.messages[-1].id) is None
        actions = [
            *_iter_transcript_actions(
                before, after, message_count - bool(has_new_prompt), bool(self._opening_step)
            ),
            *_iter_mark_actions(before, after),
        ]
        if has_new_prompt:
            prompt = serialize_message(after.messages[-1])
            is_text = prompt.keys() == {"role", "content"} and isinstance(prompt["content"], str)
            actions.append(
                {"send": prompt["content"] if is_text else prompt}
                | ({"input": self._input} if self._input else {})
            )
        elif self._opening_step and after.profile.streams_single_reply:
            actions.append({"continue" if after.messages[-1].can_continue else "resume": True})
        elif self._opening_step:
            actions.append({"run": {**self._input, "messages": []}})
        if actions:
            self._begin_turns(*self._normalizer.serialize_input(actions))
        self._recorded_checkpoint_id, self._has_unrecorded_writes = checkpoint_id, False
        self._opening_step, self._input = None, {}


def _iter_transcript_actions(
    before: Snapshot, after: Snapshot, message_count: int, closes_calls: bool
) -> Iterator[CaseTurn]:
    """Yield the actions that turn `before`'s transcript into the first `message_count` messages of `after`.

    These are `edit`, `remove` and `add` actions with 1-based positions, or one `set` action if those cannot
    express the change. `closes_calls` says that the writes start a turn, whose `send` adds results for the
    pending tool calls.
    """
    old_messages, new_messages = before.messages, after.messages[:message_count]
    entries = Diff(old_messages, new_messages).entries
    edited = [
        (entry.before_position, new_messages[entry.after_position])
        for entry in entries
        if entry.before_position is not None and entry.after_position is not None
    ]
    removed_numbers = [
        entry.before_position + 1
        for entry in entries
        if entry.after_position is None and entry.before_position is not None
    ]
    added_positions = [
        entry.after_position
        for entry in entries
        if entry.before_position is None and entry.after_position is not None
    ]
    remaining_ids = [
        old_id for position, old_id in enumerate(old_messages.ids, 1) if position not in removed_numbers
    ]
    keeps_order = all(
        old_id in ("", new_id) for old_id, new_id in zip(remaining_ids, new_messages.ids, strict=False)
    )
    if not (
        keeps_order and all(_is_text_edit(old_messages[position], message) for position, message in edited)
    ):
        yield {"set": "messages", "value": list(map(serialize_message, new_messages))}
        return
    yield from ({"edit": position + 1, "text": message.content} for position, message in edited)
    if removed_numbers:
        yield {"remove": removed_numbers}
    # Omit tool results that only close pending calls, because `send` adds them itself.
    if added_positions and not (
        closes_calls
        and message_count < len(after.messages)
        and all(new_messages[position].type == "tool" for position in added_positions)
    ):
        yield {"add": [serialize_message(new_messages[position]) for position in added_positions]}


def _is_text_edit(old: Message, new: Message) -> bool:
    """Return whether an `edit` action, which replaces only the text, can turn `old` into `new`."""
    return old.type == new.type != "tool" and old.tool_calls == new.tool_calls and bool(new.content.strip())


def _iter_mark_actions(before: Snapshot, after: Snapshot) -> Iterator[CaseTurn]:
    """Yield a `mark` action for each message whose mark differs between `before` and `after`."""
    for message_id, mark in after.stored_marks.items():
        if (
            mark != before.stored_marks.get(message_id, "")
            and (position := after.messages.find_position(message_id)) is not None
        ):
            yield {"mark": position + 1, "as": mark}


def _get_request_settings(snapshot: Snapshot) -> dict[str, Any]:
    """Return the settings at `snapshot` that determine a request. A case never selects the model."""
    settings = snapshot.recorded_settings
    window, window_step = WindowSpec.from_settings(settings)
    return {
        "system": settings.get("system", ""),
        "window": window,
        "window_step": window_step,
        "memory": bool(settings.get("memory")),
        "summary": bool(settings.get("summary") or snapshot.summary),
        "context": settings.get("context"),
    }
