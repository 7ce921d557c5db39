"""Tests each assumption of `checkpoint/langgraph_compat.py` against LangGraph's stock savers."""

import re
from contextlib import suppress
from pathlib import Path

import ormsgpack
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt

from chatagent.checkpoint import langgraph_compat
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from chatagent.storage.decoding import decode_value
from tests.support import user_graphs

THREAD_CONFIG = build_checkpoint_config("t")


@pytest.fixture
def saver():
    with SqliteSaver.from_conn_string(":memory:") as saver:
        yield saver


@pytest.fixture
def interrupted_graph(saver):
    """Return a graph with four tasks: one finished, two interrupted (one from a `Send`) and one deferred."""
    builder = StateGraph(MessagesState).add_node("deferred", lambda state: {}, defer=True)
    builder.add_node("done", lambda state: {}).add_node("interrupting", lambda state: interrupt("?"))
    for name in ("done", "interrupting", "deferred"):
        builder.add_edge(START, name)
    graph = builder.add_conditional_edges(START, lambda state: [Send("interrupting", {})]).compile(saver)
    graph.invoke({"messages": ["hi"]}, THREAD_CONFIG)
    return graph


def test_computed_next_tasks_match_langgraph(interrupted_graph, saver):
    saved = saver.get_tuple(THREAD_CONFIG)
    tasks = langgraph_compat.compute_next_tasks(interrupted_graph, saved.checkpoint, saved.metadata["step"])
    assert [task[:2] for task in tasks] == [
        task[:2] for task in interrupted_graph.get_state(THREAD_CONFIG).tasks
    ]
    stored = saver.conn.execute(
        "SELECT task_id, task_path FROM writes WHERE checkpoint_id = ?", [saved.checkpoint["id"]]
    )
    assert set(stored) == {(task.id, task.path) for task in tasks}
    assert all(task.path.startswith(langgraph_compat.TASK_PATH_PREFIX) for task in tasks)


def test_triggers_and_private_channels_are_named_as_assumed(interrupted_graph, saver):
    for saved in list(saver.list(THREAD_CONFIG)):
        values = decode_value(*saver.serde.dumps_typed(saved.checkpoint))["channel_values"]
        assert sorted(langgraph_compat.infer_next_nodes(values)) == sorted(
            interrupted_graph.get_state(saved.config).next
        )
    assert [
        name for name in interrupted_graph.channels if not name.startswith(langgraph_compat.PRIVATE_PREFIXES)
    ] == ["messages"]
    assert (
        langgraph_compat.START,
        f"{langgraph_compat.NODE_TRIGGER_PREFIX}done" in interrupted_graph.channels,
    ) == (START, True)


def test_a_finished_task_is_identified_by_its_writes(interrupted_graph, saver):
    from langgraph.pregel._task_status import CONTROL_WRITES

    writes = saver.get_tuple(THREAD_CONFIG).pending_writes
    finished = {task for task, channel, _ in writes if channel not in langgraph_compat.CONTROL_CHANNELS}
    assert [
        task.name for task in interrupted_graph.get_state(THREAD_CONFIG).tasks if task.id in finished
    ] == ["done"]
    assert sum(channel == langgraph_compat.INTERRUPT for _, channel, _ in writes) == 2
    assert CONTROL_WRITES == langgraph_compat.CONTROL_CHANNELS


def test_a_failure_is_written_to_the_error_channel(saver):
    with suppress(ZeroDivisionError):
        user_graphs.failing.compile(saver).invoke({"messages": ["hi"]}, THREAD_CONFIG)
    assert [channel for _, channel, _ in saver.get_tuple(THREAD_CONFIG).pending_writes] == [
        langgraph_compat.ERROR
    ]


def test_an_update_as_input_preserves_pending_tasks(interrupted_graph, saver):
    before = interrupted_graph.get_state(saver.get_tuple(THREAD_CONFIG).config)
    langgraph_compat.copy_with_state_as_input(interrupted_graph).update_state(
        THREAD_CONFIG, {"messages": ["more"]}, langgraph_compat.INPUT
    )
    after = interrupted_graph.get_state(THREAD_CONFIG)
    assert (after.next, len(after.values["messages"])) == (before.next, 2)
    assert interrupted_graph.input_channels == START


def test_a_delta_channel_is_stored_as_assumed(saver):
    graph = user_graphs.delta.compile(saver)
    for text in "abc":
        graph.invoke({"messages": [text]}, THREAD_CONFIG)
    history = list(saver.list(THREAD_CONFIG))
    assert any("messages" in saved.metadata.get(langgraph_compat.DELTA_COUNTERS_KEY, ()) for saved in history)
    snapshot = next(filter(None, (saved.checkpoint["channel_values"].get("messages") for saved in history)))
    code = ormsgpack.unpackb(saver.serde.dumps_typed(snapshot)[1], ext_hook=lambda code, data: code)
    assert (type(snapshot).__name__, code) == (
        langgraph_compat.DELTA_SNAPSHOT_CLASS,
        langgraph_compat.DELTA_SNAPSHOT_CODE,
    )


def test_msgpack_internals_match_the_stock_serializer():
    internals, value = (
        langgraph_compat.load_msgpack_internals(),
        [user_graphs.Profile(turns=1), Send("a", {1})],
    )
    data = ormsgpack.packb(value, default=internals.encode_object, option=internals.options)
    assert JsonPlusSerializer().dumps_typed(value) == ("msgpack", data)
    assert (("builtins", "set") in internals.safe_types, internals.create_send(["a", 1])) == (
        True,
        Send("a", 1),
    )


def test_a_saver_that_skips_its_setup_reads_without_writing(interrupted_graph, saver):
    saver.conn.executescript("ALTER TABLE writes DROP COLUMN task_path; PRAGMA query_only = ON")
    langgraph_compat.skip_setup(reader := SqliteSaver(saver.conn), saver.conn)
    assert reader.get_tuple(THREAD_CONFIG).pending_writes


def test_a_node_whose_router_fails_keeps_its_writes_and_counts_as_finished():
    """If this test starts to fail, `drop_failed_writes` can be removed."""
    builder = StateGraph(MessagesState).add_node("a", lambda state: {"messages": ["from a"]})
    builder.add_edge(START, "a").add_conditional_edges("a", lambda state: 1 / 0)
    graph = builder.compile(InMemorySaver())
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"messages": []}, THREAD_CONFIG)
    assert [message.text for message in graph.invoke(None, THREAD_CONFIG)["messages"]] == ["from a"]


def test_no_other_module_uses_private_names():
    private_name = re.compile(
        r"langgraph[\w.]*\._|branch:to|__(pregel|interrupt__|resume__|error__|start__|input__)"
    )
    modules = Path(langgraph_compat.__file__).parent.parent.rglob("*.py")
    assert [path.name for path in modules if private_name.search(path.read_text("utf-8"))] == [
        "langgraph_compat.py"
    ]
