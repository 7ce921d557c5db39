"""The lessons that `chatagent demo` prints. Every value comes from running a real graph.

Each `_demonstrate_*` function is one lesson, and yields (label, result) rows. Its docstring is printed: the
first line as the title, and the rest as the explanation.
"""

import operator
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, TypedDict

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langgraph.graph import START, StateGraph, add_messages

from chatagent import reducers
from chatagent.presentation.spans import Line, Span
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from chatagent.storage.sqlite.saver import CompactSqliteSaver
from chatagent.text import pluralize

Reducer = Callable[[Any, Any], Any]
_COMPARED_REDUCERS: dict[str, Reducer] = {"operator.add": operator.add, "add_messages": add_messages}
_THREAD_CONFIG = build_checkpoint_config("demo")


def run_lessons() -> Iterator[Line]:
    """Run each lesson on a new in-memory checkpointer, and yield its title, results and explanation."""
    for number, lesson in enumerate(
        (
            _demonstrate_edit,
            _demonstrate_replay,
            _demonstrate_draft,
            _demonstrate_trimming,
            _demonstrate_reducers,
            _demonstrate_parallel_writes,
            _demonstrate_merge_node,
        ),
        1,
    ):
        title, _, explanation = (lesson.__doc__ or "").partition("\n")
        yield [Span(f"{number}. {title}", "strong")]
        with CompactSqliteSaver.from_conn_string(":memory:") as saver:
            for label, result in lesson(saver):
                yield [Span(f"   {label:<22}", "accent"), Span(result)]
        yield from ([Span(f"   {line.strip()}", "dim")] for line in explanation.strip().splitlines())
        yield []
    yield [Span("To try all this on a sample conversation: "), Span("chatagent demo --tui", "strong")]


def _create_builder(reducer: Reducer | None, value_type: type = list) -> StateGraph[Any]:
    """Return a graph builder whose state is one channel, `value`, which `reducer` updates."""
    channel = Annotated[value_type, reducer] if reducer else value_type
    return StateGraph(TypedDict("State", {"value": channel}))  # type: ignore[operator]


def _build_chain(
    saver: CompactSqliteSaver, reducer: Reducer | None, *writes: Any, value_type: type = list
) -> Any:
    """Reset the demo thread, and return a graph whose sequential nodes each write one of `writes`."""
    saver.delete_thread("demo")
    builder = _create_builder(reducer, value_type)
    builder.add_sequence(
        [(f"step{index}", partial(_write_value, write)) for index, write in enumerate(writes)]
    )
    return builder.add_edge(START, "step0").compile(saver)


def _write_value(value: Any, state: Any, delay: float = 0) -> dict[str, Any]:
    """Return a write of `value` after `delay` seconds. With `value` bound, this is a node function."""
    time.sleep(delay)
    return {"value": value}


def _format_messages(messages: list[AnyMessage]) -> str:
    return (
        f"{pluralize(len(messages), 'message')}: {', '.join(repr(message.content) for message in messages)}"
    )


def _demonstrate_edit(saver: CompactSqliteSaver) -> Iterator[tuple[str, str]]:
    """Edit: correct "helo" to "hello" by writing it again under the same ID

    add_messages upserts: it replaces a message with a known ID, and appends any other.
    """
    for name, reducer in _COMPARED_REDUCERS.items():
        graph = _build_chain(saver, reducer, [])
        graph.invoke({"value": [HumanMessage("helo", id="1")]}, _THREAD_CONFIG)
        graph.update_state(_THREAD_CONFIG, {"value": [HumanMessage("hello", id="1")]}, as_node="step0")
        yield name, _format_messages(graph.get_state(_THREAD_CONFIG).values["value"])


def _demonstrate_replay(saver: CompactSqliteSaver) -> Iterator[tuple[str, str]]:
    """Replay: rewind to before the reply's step, keeping the state, and run that step again

    A step that writes the same ID each time is idempotent: a replay adds no duplicate.
    """
    for name, reducer in _COMPARED_REDUCERS.items():
        graph = _build_chain(saver, reducer, [AIMessage("Hi!", id="reply")])
        graph.invoke({"value": [HumanMessage("hello", id="1")]}, _THREAD_CONFIG)
        rewound = graph.update_state(_THREAD_CONFIG, {"value": []}, as_node=START)
        yield name, _format_messages(graph.invoke(None, rewound)["value"])


def _demonstrate_draft(saver: CompactSqliteSaver) -> Iterator[tuple[str, str]]:
    """A draft, replaced by its final answer

    The draft remains in the earlier checkpoint.
    """
    graph = _build_chain(
        saver, add_messages, [AIMessage("Thinking...", id="a")], [AIMessage("It is 42.", id="a")]
    )
    graph.invoke({"value": []}, _THREAD_CONFIG)
    final, draft, *_ = graph.get_state_history(_THREAD_CONFIG)
    yield "after step 1", _format_messages(draft.values["value"])
    yield "after step 2", _format_messages(final.values["value"])


def _demonstrate_trimming(saver: CompactSqliteSaver) -> Iterator[tuple[str, str]]:
    """Trim: keep the last 4 messages

    The slice starts with a tool result whose call was trimmed, which providers reject.
    """
    call = AIMessage("(calls the calculator)", tool_calls=[{"name": "calculator", "args": {}, "id": "c"}])
    messages = [HumanMessage("6 * 7?"), call, ToolMessage("42", tool_call_id="c"), AIMessage("It is 42.")]
    messages += [HumanMessage("Thanks"), AIMessage("Any time.")]
    for name, reducer in (
        ("(old + new)[-4:]", reducers.last_n(4)),
        ("last_n_messages(4)", reducers.last_n_messages(4)),
    ):
        graph = _build_chain(saver, reducer, *([message] for message in messages))
        retained = graph.invoke({"value": []}, _THREAD_CONFIG)["value"]
        yield name, ", ".join(f"{message.type} {message.content!r}" for message in retained)


def _demonstrate_reducers(saver: CompactSqliteSaver) -> Iterator[tuple[str, str]]:
    """Every kind of reducer, given two writes

    ChatState uses them for its summary, tokens, peak context, tools used, tags, status and settings.
    """
    nested = {"marks": {"a": "pinned"}}, {"marks": {"b": "left out"}}
    cases: list[tuple[str, Reducer | None, Any, Any]] = [
        ("overwrite", None, "old", "new"),
        ("operator.add", operator.add, 120, 80),
        ("maximum", reducers.maximum, 120, 80),
        ("operator.or_", operator.or_, {1, 2}, {2, 3}),
        ("ordered_union", reducers.ordered_union, ["work", "sql"], ["sql", "bug"]),
        ("last_n(3)", reducers.last_n(3), [1, 2], [3, 4]),
        ("merge_dicts", reducers.merge_dicts, *nested),
        ("deep_merge", reducers.deep_merge, *nested),
    ]
    for name, reducer, first, second in cases:
        graph = _build_chain(saver, reducer, second, value_type=type(first))
        result = graph.invoke({"value": first}, _THREAD_CONFIG)["value"]
        yield name, f"{first!r}, {second!r} → {result!r}"


def _build_fan_out(reducer: Reducer, delays: dict[str, float], merge_node: Any = lambda state: {}) -> Any:
    """Return a graph with one parallel node per key of `delays`, all of which join at `merge_node`.

    Each node is named "r<N>", sleeps for its delay in seconds, and writes a result with sequence key N.
    """
    builder = _create_builder(reducer).add_node("merge", merge_node)
    for name, delay in delays.items():
        builder.add_node(name, partial(_write_value, [{"seq": int(name[1:]), "from": name}], delay=delay))
        builder.add_edge(START, name)
    return builder.add_edge(list(delays), "merge").compile()


def _demonstrate_parallel_writes(saver: CompactSqliteSaver) -> Iterator[tuple[str, str]]:
    """Three sources in parallel

    operator.add merges in the order of node names, so r10 comes before r2. A sequence key sets the order.
    """
    delays = {"r1": 0.10, "r2": 0.05, "r10": 0.0}
    updates = _build_fan_out(operator.add, delays).stream(
        {"value": []}, {"max_concurrency": 3}, stream_mode="updates"
    )
    yield "finished in the order", ", ".join(name for update in updates for name in update if name in delays)
    for name, reducer in (("operator.add", operator.add), ("append_in_order", reducers.append_in_order)):
        results = _build_fan_out(reducer, delays).invoke({"value": []})["value"]
        yield name, ", ".join(result["from"] for result in results)


def _demonstrate_merge_node(saver: CompactSqliteSaver) -> Iterator[tuple[str, str]]:
    """The merge node that doubles its list

    A node's return value is a write, which the reducer appends to the channel. Return only new items.
    """
    for name, merge in (
        ("returns the state", lambda state: state),
        ("returns nothing new", lambda state: {}),
    ):
        graph = _build_fan_out(operator.add, {"r1": 0, "r2": 0, "r3": 0}, merge)
        merged = graph.invoke({"value": []})["value"]
        yield name, f"{len(merged)} results"
