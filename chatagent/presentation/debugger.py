"""Rendering for the debugger of user graphs: stop reason, state, trace and diagram."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from chatagent.errors import ChatError
from chatagent.history.channel_values import to_json_data, to_json_text
from chatagent.history.snapshot import Snapshot
from chatagent.history.trace import ModelCall, TaskAttempt, get_tool_name, walk_attempts
from chatagent.history.value_summary import summarize_value
from chatagent.history.view import ThreadView
from chatagent.presentation.spans import Line, Span
from chatagent.presentation.tool_calls import format_tool_call
from chatagent.records import Message, shorten_checkpoint_id
from chatagent.storage.message_list import MessageList
from chatagent.text import escape_controls, pluralize, split_lines, truncate_to_line
lazy from chatagent.history.turn_trace import list_turn_steps
lazy from chatagent.presentation import graph_diagram

_OUTCOME_MARKERS = {
    "done": ("●", "accent"),
    "failed": ("✗", "removed"),
    "paused": ("◎", "warning"),
    "cancelled": ("○", "dim"),
}
_MAX_SUMMARY_MESSAGES = 4  # trailing request messages in a summary, in addition to the first


def render_stop_reason(snapshot: Snapshot) -> Iterator[Line]:
    """Yield lines that say where and why the graph stopped, and the value of each interrupt that needs input.

    Tool approvals and instructions for resuming are left to the caller.
    """
    if stop := snapshot.stop:
        node_paths = ", ".join(stop.where)
        message_by_reason = {
            "breakpoint": f"Paused at a breakpoint, before {node_paths}.",
            "step": f"Paused after one step, before {node_paths}.",
            "cancelled": f"Cancelled in {node_paths}.",
            "failed": f"Failed in {node_paths or 'the graph'}"
            + (":" if stop.traceback else f": {stop.error}"),
        }
        yield [
            Span(
                escape_controls(message_by_reason[stop.why]), "removed" if stop.why == "failed" else "warning"
            )
        ]
        yield from render_text_lines(stop.traceback)
    elif snapshot.unfinished and snapshot.next and snapshot.profile.is_traced:
        yield [Span(escape_controls(f"Next: {', '.join(dict.fromkeys(snapshot.next))}."), "warning")]
    for interrupt in snapshot.questions:
        if interrupt.expects_value:
            node_path = snapshot.get_interrupt_node_path(interrupt)
            yield [Span(escape_controls(f"Paused by an interrupt in {node_path}:"), "warning")]
            yield from render_text_lines(
                interrupt.value if isinstance(interrupt.value, str) else to_json_text(interrupt.value)
            )


def format_interrupt_location(snapshot: Snapshot) -> str:
    """Return " in <node path>" for the first pending interrupt, to append to "waiting for approval".

    Return "" for the built-in graph, whose node names mean nothing to the user.
    """
    return (
        escape_controls(f" in {snapshot.get_interrupt_node_path(snapshot.questions[0])}")
        if snapshot.profile.is_traced
        else ""
    )


def render_text_lines(text: str, indent: str = "") -> Iterator[Line]:
    """Return one unstyled line for each line of `text`, prefixed with `indent`. Empty text has no lines."""
    return ([Span(indent + line)] for line in split_lines(text) if text)


def render_state(values: Mapping[str, Any]) -> Iterator[Line]:
    """Yield each name in `values` as a heading, followed by its indented value."""
    for name, value in values.items():
        yield [Span(escape_controls(name), "accent")]
        yield from _render_value(value, "  ")


def build_turn_diagram(
    view: ThreadView,
    snapshot: Snapshot,
    topology: graph_diagram.AdjacencyMap,
    running: Collection[tuple[str, ...]] | None = None,
    breakpoints: Collection[str] = (),
) -> list[graph_diagram.DiagramNode]:
    """Return the graph's diagram, with the path that the turn took up to `snapshot` highlighted.

    Args:
        view: The thread that contains `snapshot`.
        snapshot: The checkpoint at which the highlighted path ends.
        topology: The nodes and edges to draw.
        running: The node path of each running task, or None if the graph is not running.
        breakpoints: The names of the nodes to mark as breakpoints.
    """
    steps = list_turn_steps(view, snapshot.checkpoint, include_later=False)
    stop = snapshot.stop if running is None else None
    failed_nodes = (
        [node_path.partition(" > ")[0] for node_path in stop.where] if stop and stop.why == "failed" else []
    )
    statuses = graph_diagram.NodeStatuses(
        running or (), snapshot.next if running is None else (), failed_nodes, breakpoints
    )
    return graph_diagram.render_diagram(
        topology, graph_diagram.compute_execution_path(topology, steps), statuses
    )


def render_turn_diagram(
    view: ThreadView, snapshot: Snapshot, topology: graph_diagram.AdjacencyMap | None = None
) -> list[Line]:
    """Return the lines of the turn's diagram. `topology` defaults to the one stored with the thread.

    Raises:
        ChatError: `topology` is not given, and no user graph has run on the thread.
    """
    if not (topology := topology or view.metadata.topology):
        raise ChatError("No user graph has run on this thread.", "Name one with `graph=`.")
    return [line for node in build_turn_diagram(view, snapshot, topology) for line in node.lines]


def render_trace(attempts: Sequence[TaskAttempt], *, full: bool) -> Iterator[Line]:
    """Yield a heading and the details of each task attempt, with subgraph tasks indented under their parent.

    With `full`, values are shown in full; otherwise each is summarized on one line.
    """
    for node_path, attempt in walk_attempts(attempts):
        indent = "│ " * (len(node_path) - 1)
        yield render_attempt_heading(attempt, len(node_path) - 1)
        details = render_attempt_details(attempt) if full else _render_attempt_summary(attempt)
        yield from (
            [Span(f"{indent}{'│' if attempt.children else ' '}   ", "dim"), *line] for line in details
        )


def render_attempt_heading(attempt: TaskAttempt, depth: int) -> Line:
    """Return one line with the attempt's outcome, label and statistics, indented by its subgraph `depth`."""
    marker, style = _OUTCOME_MARKERS[attempt.outcome]
    calls = attempt.model_calls
    token_count = sum(
        usage.input + usage.output for call in calls if (usage := call.reply and call.reply.usage)
    )
    details = [
        _format_duration(attempt.seconds),
        pluralize(len(calls), "model call") * bool(calls),
        pluralize(token_count, "token") * bool(token_count),
        ", ".join(dict.fromkeys(str(call["name"]) for call in attempt.tool_calls)),
        attempt.outcome * (attempt.outcome != "done"),
        f"from {shorten_checkpoint_id(attempt.checkpoint)}" * bool(attempt.checkpoint),
    ]
    return [
        Span("│ " * depth, "dim"),
        Span(f"{marker} ", style),
        Span(escape_controls(attempt.label), "strong"),
        Span(escape_controls(f"  {' · '.join(filter(None, details))}"), "dim"),
    ]


def render_attempt_details(attempt: TaskAttempt) -> Iterator[Line]:
    """Yield the attempt's error, interrupts, tool calls, writes, model calls and input, in that order."""
    if attempt.error:
        yield [Span("error", "removed")]
        yield from render_text_lines(attempt.traceback or attempt.error, "  ")
    sections = [("interrupt", value) for value in attempt.interrupts.values()]
    sections += [(f"calls {call['name']}", call["args"]) for call in attempt.tool_calls]
    sections += [(f"writes {channel}", value) for channel, value in attempt.writes]
    for title, value in sections:
        yield from render_state({title: value})
    for call in attempt.model_calls:
        yield _render_model_call_heading(call)
        if call.tools:
            yield [Span(escape_controls(f"  tools: {', '.join(map(get_tool_name, call.tools))}"), "dim")]
        for message in call.prompt or ():
            yield from _render_message(message, "  ")
        yield from _render_message(call.reply, "  ", "reply") if call.reply else ()
    node_input = attempt.input
    if isinstance(node_input, dict):
        yield from render_state({f"input {name}": value for name, value in node_input.items()})
    elif node_input is not None:
        yield from render_state({"input": node_input})


def _render_attempt_summary(attempt: TaskAttempt) -> Iterator[Line]:
    """Yield one truncated line for each input, message, tool call, write and interrupt, then any error."""

    def render_field(label: str, text: str) -> Line:
        return [Span(f"{label:<10}", "dim"), Span(truncate_to_line(text, 110))]

    if (node_input := attempt.input) is not None:
        input_items = node_input.items() if isinstance(node_input, dict) else [("", node_input)]
        yield render_field(
            "input",
            " · ".join(
                f"{name}{': ' * bool(name)}{summarize_value(value, 80)}" for name, value in input_items
            ),
        )
    for call in attempt.model_calls:
        yield _render_model_call_heading(call)
        prompt = call.prompt or []
        for index in (
            sorted({0, *range(max(0, len(prompt) - _MAX_SUMMARY_MESSAGES), len(prompt))}) if prompt else ()
        ):
            if index == len(prompt) - _MAX_SUMMARY_MESSAGES > 1:
                yield render_field("", f"… {pluralize(index - 1, 'message')} …")
            yield render_field(prompt[index].role, _format_message_body(prompt[index]))
        yield from [render_field("reply", _format_message_body(call.reply))] if call.reply else ()
    yield from (
        render_field("calls", f"{call['name']}({summarize_value(call['args'])})")
        for call in attempt.tool_calls
    )
    for channel, value in attempt.writes:
        written_value = value[-1] if isinstance(value, MessageList) and len(value) == 1 else value
        summary = (
            _format_message_body(written_value)
            if isinstance(written_value, Message)
            else summarize_value(value)
        )
        yield render_field("writes", f"{channel}: {summary}")
    yield from (render_field("interrupt", summarize_value(value)) for value in attempt.interrupts.values())
    if attempt.error and not any(child.error for child in attempt.children):
        yield from (
            [Span(text, "removed")] for ((text, _),) in render_text_lines(attempt.traceback or attempt.error)
        )


def _render_model_call_heading(call: ModelCall) -> Line:
    usage = call.reply and call.reply.usage
    details = [f"{usage.input:,} in · {usage.output:,} out" if usage else "", _format_duration(call.seconds)]
    details.append("no reply" * (call.reply is None))
    return [
        Span(escape_controls(f"model {call.model}"), "secondary"),
        Span(f"  {' · '.join(filter(None, details))}", "dim"),
    ]


def _render_value(value: Any, indent: str) -> Iterator[Line]:
    """Yield messages by role, a string verbatim, and any other value as a one-line summary or as JSON."""
    if isinstance(value, MessageList | Message):
        for message in [value] if isinstance(value, Message) else value:
            yield from _render_message(message, indent)
    else:
        is_short = len(summary := summarize_value(to_json_data(value), 71)) <= 70
        text = (
            value
            if isinstance(value, str) and value.strip()
            else summary
            if is_short
            else to_json_text(value)
        )
        yield from render_text_lines(text, indent)


def _render_message(message: Message, indent: str, label: str = "") -> Iterator[Line]:
    first_line, *later_lines = split_lines(_format_message_body(message))
    role = "remove" if message.type == "remove" else message.role
    yield [Span(f"{indent}{label or role}  ", "strong" if label else "dim"), Span(first_line)]
    yield from ([Span(f"{indent}  {line}")] for line in later_lines)


def _format_message_body(message: Message) -> str:
    """Return the message's text, tool calls and media types, or the target ID of a `RemoveMessage`."""
    parts = [
        message.full_text,
        *map(format_tool_call, message.tool_calls),
        *(f"[{block.get('type')}]" for block in message.media),
    ]
    return "\n".join(filter(None, parts)) or message.id * (message.type == "remove")


def _format_duration(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"
