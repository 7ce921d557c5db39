"""Reading the trace that is stored on a checkpoint: a tree of task attempts, with their model calls.

`chatagent.debugger.tracer` stores the trace as pending writes, in the channels of `trace_channels`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from chatagent.checkpoint import langgraph_compat, trace_channels
from chatagent.history.channel_values import to_json_data
from chatagent.records import FORGOTTEN, Message, Step
from chatagent.storage.reader import CheckpointReader


class ModelCall(NamedTuple):
    """One call to a model within a task.

    Attributes:
        model: The model's name.
        prompt: The messages that were sent, or None if they are unknown.
        reply: The model's reply, or None if the call failed.
        seconds: The call's duration, if it is known.
        tools_json: The definitions of the tools that were offered, as JSON text.
    """

    model: str
    prompt: Sequence[Message] | None
    reply: Message | None
    seconds: float | None = None
    tools_json: str = "[]"

    @property
    def tools(self) -> list[Any]:
        """The parsed tool definitions, or an empty list if `tools_json` is invalid."""
        try:
            return list(json.loads(self.tools_json))
        except ValueError:  # redaction by `forget` can make the JSON invalid
            return []

    def to_json(self) -> dict[str, Any]:
        """Return the call as JSON data, with its token counts and only the names of its tools."""
        usage = self.reply and self.reply.usage
        return {
            "model": self.model,
            "prompt": to_json_data(self.prompt),
            "reply": to_json_data(self.reply),
            "tokens": {"input": usage.input, "output": usage.output} if usage else None,
            "seconds": self.seconds,
            "tools": list(map(get_tool_name, self.tools)),
        }


@dataclass
class TaskAttempt:
    """One execution of a task. A task that is resumed after a pause or a failure has several attempts.

    Attributes:
        node: The name of the node or `@task`.
        outcome: "done", "failed", "paused" or "cancelled".
        seconds: The attempt's duration, if it is known.
        model_calls: The model calls that the task made.
        checkpoint: The ID of the checkpoint that the task ran from, in its own graph or subgraph. It is "" in
            a subgraph that stores no checkpoints.
        reader: The reader for the namespace of `checkpoint`.
        fields: The structural fields of the trace record, such as the task ID and the namespace.
        quoted_fields: The fields that may quote the conversation, such as the error. They are stored
            separately, so that they can be erased.
        children: The attempts of the subgraph nodes and `@task` functions that ran inside this attempt.
    """

    node: str
    outcome: str
    seconds: float | None
    model_calls: list[ModelCall]
    checkpoint: str
    reader: CheckpointReader = field(repr=False)
    fields: Mapping[str, Any] = field(default_factory=dict, repr=False)
    quoted_fields: Mapping[str, Any] = field(default_factory=dict, repr=False)
    children: list[TaskAttempt] = field(default_factory=list)

    @property
    def label(self) -> str:
        """The node's name, followed by a 1-based number if a `Send` created the task."""
        send_index = self.fields.get("send")
        return self.node if send_index is None else f"{self.node} #{send_index + 1}"

    @property
    def error(self) -> str | None:
        """The error message, or `FORGOTTEN` if it was erased, or None if the attempt did not fail."""
        return self.quoted_fields.get("error", FORGOTTEN) if self.outcome == "failed" else None

    @property
    def traceback(self) -> str:
        """The traceback of the failure, or "" if there is none."""
        return str(self.quoted_fields.get("traceback", ""))

    @property
    def interrupts(self) -> dict[str, Any]:
        """The value of each interrupt that the attempt raised, by interrupt ID."""
        return dict(self.quoted_fields.get("asks", {}))

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """The records of the tool calls that ran in the attempt."""
        return list(self.quoted_fields.get("tool_calls", ()))

    @cached_property
    def input(self) -> Any:
        """The task's input: `@task` arguments, a `Send` payload, the graph's input, or channel values."""
        if self.fields.get("call") is not None:
            return self.quoted_fields.get("input")
        step, stored_values = self.reader.load_checkpoint(self.checkpoint) or (None, {})
        if (send_index := self.fields.get("send")) is not None:
            sends = stored_values.get(langgraph_compat.SENDS, ())
            return self.reader.resolve_references(sends[send_index][1]) if send_index < len(sends) else None
        if step is None or langgraph_compat.START in stored_values:
            return self.reader.resolve_references(stored_values.get(langgraph_compat.START))
        values, input_channels = self.reader.load_state(step, stored_values), self.fields.get("reads")
        return (
            values
            if input_channels is None
            else {name: values[name] for name in input_channels if name in values}
        )

    @cached_property
    def writes(self) -> list[tuple[str, Any]]:
        """A finished attempt's `(channel, value)` writes. A `@task`'s result is under `__return__`."""
        return [
            (write.channel, self.reader.resolve_references(write.value))
            for write in (self.reader.load_writes(self.checkpoint) if self.outcome == "done" else ())
            if write.task_id == self.fields.get("task", write.task_id)
            and (langgraph_compat.is_state_channel(write.channel) or write.channel == langgraph_compat.RETURN)
        ]

    def to_json(self) -> dict[str, Any]:
        """Return the attempt and its descendants as JSON data."""
        return {
            "node": self.node,
            "outcome": self.outcome,
            "seconds": self.seconds,
            "error": self.error,
            "traceback": self.traceback or None,
            "checkpoint": self.checkpoint or None,
            "input": to_json_data(self.input),
            "writes": [{"channel": channel, "value": to_json_data(value)} for channel, value in self.writes],
            "model_calls": [call.to_json() for call in self.model_calls],
            "tool_calls": self.tool_calls,
            "interrupts": list(self.interrupts.values()),
            "children": [child.to_json() for child in self.children],
        }


class RunStop(NamedTuple):
    """A trace event for a run that ended with pending tasks, for a reason other than an interrupt.

    Attributes:
        why: "breakpoint", "step", "failed" or "cancelled".
        where: The paths of the nodes at which the run stopped, such as "subgraph > node".
        error: The error message of a failure.
        traceback: The traceback of a failure.
    """

    why: str
    where: list[str]
    error: str = ""
    traceback: str = ""


class InterruptAnswers(NamedTuple):
    """A trace event for a resume that answered interrupts.

    Attributes:
        values: The resume values, by the 1-based indexes from `get_interrupt_indexes`.
        interrupt_count: The number of interrupts that were pending.
    """

    values: dict[int, Any]
    interrupt_count: int


TraceEvent = TaskAttempt | RunStop | InterruptAnswers


def load_trace_events(reader: CheckpointReader, step: Step, action_id: str | None = None) -> list[TraceEvent]:
    """Return the trace events of the runs from `step`, oldest first, optionally for only `action_id`.

    Concurrent tasks are in LangGraph's order, and nested attempts are in their parent's `children`.
    """
    quoted_by_task_id = {
        write.task_id: reader.resolve_references(write.value)
        for write in reader.load_writes(step.id, trace_channels.QUOTED_TEXT)
    }
    trace_writes = [
        write
        for channel in (trace_channels.ATTEMPT, trace_channels.STOP, trace_channels.ANSWERS)
        for write in reader.load_writes(step.id, channel)
    ]
    events: list[TraceEvent] = []
    # Attempts by their parent's ID, or "" at the top level. A child is stored before its parent.
    children: dict[str, list[TaskAttempt]] = defaultdict(list)
    for write in sorted(trace_writes, key=lambda write: write.task_id):
        fields, quoted_fields = write.value, quoted_by_task_id.get(write.task_id, {})
        if action_id not in (None, fields["action"]):
            continue
        if write.channel == trace_channels.ATTEMPT:
            attempt = _parse_attempt(reader, step, fields, quoted_fields)
            attempt.children = sort_attempts(children.pop(fields["id"], []))
            children[fields["parent"]].append(attempt)
            continue
        events += sort_attempts(children.pop("", []))
        if write.channel == trace_channels.STOP:
            events.append(_parse_stop(fields, quoted_fields))
        else:
            answers = reader.resolve_references(fields["answers"])
            events.append(
                InterruptAnswers({int(index): value for index, value in answers.items()}, fields["asked"])
            )
    # An attempt is an orphan if its parent is still running or was ended by a crash.
    return [*events, *sort_attempts([attempt for orphans in children.values() for attempt in orphans])]


def find_last_failure(reader: CheckpointReader, step: Step) -> RunStop | None:
    """Return the last failure of a run from `step`, even if the turn was resumed afterwards, or None."""
    stop_writes = reader.load_writes(step.id, trace_channels.STOP) if step.is_traced and step.next else ()
    if not (failures := [write for write in stop_writes if write.value["why"] == "failed"]):
        return None
    quoted_values = (
        write.value
        for write in reader.load_writes(step.id, trace_channels.QUOTED_TEXT)
        if write.task_id == failures[-1].task_id
    )
    return _parse_stop(failures[-1].value, reader.resolve_references(next(quoted_values, {})))


def walk_attempts(
    attempts: Sequence[TaskAttempt], parent_path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], TaskAttempt]]:
    """Yield `(node path, attempt)` for each of `attempts` and their descendants, in pre-order."""
    for attempt in attempts:
        yield (node_path := (*parent_path, attempt.node)), attempt
        yield from walk_attempts(attempt.children, node_path)


def get_tool_name(tool: Any) -> str:
    """Return the name in the tool definition `tool`, which may have any provider's format."""
    fields = tool.get("function", tool) if isinstance(tool, dict) else {}
    return str(fields.get("name") or fields.get("type") or tool)


def _parse_stop(fields: Mapping[str, Any], quoted_fields: Mapping[str, Any]) -> RunStop:
    error = quoted_fields.get("error", FORGOTTEN if fields["why"] == "failed" else "")
    return RunStop(fields["why"], fields["where"], error, quoted_fields.get("traceback", ""))


def _parse_attempt(
    reader: CheckpointReader, step: Step, fields: Mapping[str, Any], quoted_fields: Mapping[str, Any]
) -> TaskAttempt:
    model_calls = [
        ModelCall(
            call["model"],
            reader.to_message_list(call["prompt"]),
            reader.to_message_list(call["reply"])[0] if call["reply"] else None,
            call["seconds"],
            reader.resolve_references(call["tools"]),
        )
        for call in fields["calls"]
    ]
    if fields["namespace"]:
        task_reader, checkpoint_id = reader.for_namespace(fields["namespace"]), fields["checkpoint"]
    else:  # with a parent, this is a `@task`, or a node of a graph that was invoked with its own thread ID
        task_reader, checkpoint_id = (
            reader,
            step.id if fields["call"] is not None or not fields["parent"] else "",
        )
    return TaskAttempt(
        fields["node"],
        fields["outcome"],
        fields["seconds"],
        model_calls,
        checkpoint_id,
        task_reader,
        fields,
        quoted_fields,
    )


def sort_attempts(attempts: list[TaskAttempt]) -> list[TaskAttempt]:
    """Return `attempts` in a deterministic order: by subgraph invocation, step, task index and node."""

    def get_sort_key(attempt: TaskAttempt) -> tuple[Any, ...]:
        fields = attempt.fields
        # From a task's second subgraph invocation on, the namespace ends with a counter.
        namespace_suffix = fields["namespace"].rpartition(langgraph_compat.NAMESPACE_SEPARATOR)[2]
        task_index = fields["send"] if fields["call"] is None else fields["call"]
        return (
            int(namespace_suffix) if namespace_suffix.isdigit() else 0,
            fields["step"],
            -1 if task_index is None else task_index,
            attempt.node,
        )

    return sorted(attempts, key=get_sort_key)
