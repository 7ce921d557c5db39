"""Tests `CompactSqliteSaver`: conformance, equivalence to the stock saver, storage cost and caching."""

import dataclasses
import operator
import sqlite3
from contextlib import ExitStack, closing
from typing import Annotated, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Send

from chatagent import Chat, ChatError, CompactSqliteSaver
from chatagent.checkpoint.database import connect_sqlite
from chatagent.checkpoint.objects import ObjectReference
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support.scripted_model import get_texts

THREAD_CONFIG = build_checkpoint_config("t")


class State(MessagesState):
    extra: Annotated[list, operator.add]


def reply_node(state):
    last = state["messages"][-1]
    if last.content == "mutate":  # mutate in place, without returning the message as an update
        state["messages"][0].additional_kwargs["mutated"] = len(state["messages"])
    return {"messages": [AIMessage(f"re: {last.content}", id=f"re-{last.id}")]}


def build_graph(saver, state_schema=State):
    return StateGraph(state_schema).add_node("answer", reply_node).add_edge(START, "answer").compile(saver)


def build_messages(count, prefix="m"):
    return [HumanMessage(f"{prefix}{index} " + "x" * 100, id=f"{prefix}{index}") for index in range(count)]


def count_stored_bytes(saver):
    columns = {"checkpoints": "checkpoint", "writes": "value", "chat_objects": "data"}
    return sum(
        saver.db.fetch_value(f"SELECT total(length({column})) FROM {table}")
        for table, column in columns.items()
    )


@pytest.fixture
def saver():
    with CompactSqliteSaver.from_conn_string("saver.db") as saver:
        yield saver


async def test_the_saver_passes_the_full_conformance_suite():
    @checkpointer_test(name="compact")
    async def create_saver():
        with CompactSqliteSaver.from_conn_string(":memory:") as saver:
            yield saver

    report = await validate(create_saver)
    assert {
        name: (result.detected, result.failures)
        for name, result in report.results.items()
        if not result.passed
    } == {}
    assert {"prune", "copy_thread", "delete_for_runs"} <= set(report.results)


OPERATIONS = ["send", "bulk", "mutate", "change", "change unsaved", "remove", "fork", "edge case", "reopen"]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 999)), max_size=14))
def test_states_match_the_stock_saver(tmp_path_factory, operations):
    def run_operations(saver_class):
        path, configs = tmp_path_factory.mktemp("saver") / "db", []
        with ExitStack() as stack:
            graph = build_graph(stack.enter_context(saver_class.from_conn_string(str(path))))
            graph.invoke({"messages": build_messages(2)}, THREAD_CONFIG, durability="sync")
            for number, (operation, choice) in enumerate(operations):
                configs.append(graph.get_state(THREAD_CONFIG).config)
                messages = graph.get_state(THREAD_CONFIG).values["messages"]
                message = messages[choice % len(messages)]
                if operation == "reopen":
                    graph = build_graph(stack.enter_context(saver_class.from_conn_string(str(path))))
                elif operation.startswith("change"):
                    message.content += "!"
                    message.response_metadata.setdefault("marks", []).append((number, choice))
                    message.extra_field = number
                    if operation == "change":
                        graph.update_state(THREAD_CONFIG, {"messages": [message]}, "answer")
                elif operation == "remove" and len(messages) > 1:
                    graph.update_state(THREAD_CONFIG, {"messages": [RemoveMessage(message.id)]}, "answer")
                elif operation == "edge case":
                    edge_values = [
                        bytes(ObjectReference.from_target(1)),
                        "long" * 200,
                        {"inside": (message, [message, 1])},
                        {1, 2},
                    ]
                    graph.update_state(THREAD_CONFIG, {"extra": edge_values}, "answer")
                else:
                    new_messages = (
                        build_messages(choice % 150 + 1, f"{number}-")
                        if operation == "bulk"
                        else [HumanMessage(operation, id=str(number))]
                    )
                    config = configs[choice % len(configs)] if operation == "fork" else THREAD_CONFIG
                    graph.invoke({"messages": new_messages}, config, durability="sync")
            return [
                (
                    repr(state.values),
                    state.next,
                    state.metadata["step"],
                    [repr(task.result) for task in state.tasks],
                )
                for state in graph.get_state_history(THREAD_CONFIG)
            ]

    assert run_operations(CompactSqliteSaver) == run_operations(SqliteSaver)


class ValidatedMessage(HumanMessage, validate_assignment=True):
    """A message whose `__dict__` Pydantic replaces on each assignment."""


IN_PLACE_MUTATIONS = {
    "attribute": lambda message: setattr(message, "content", "changed"),
    "bypass pydantic": lambda message: object.__setattr__(message, "name", "changed"),
    "update __dict__": lambda message: vars(message).update(name="changed"),
    "new field": lambda message: setattr(message, "extra_field", "changed"),
    "empty dict": lambda message: dict.update(message.response_metadata, mark="changed"),
    "replace __dict__": lambda message: object.__setattr__(
        message, "__dict__", vars(message) | {"name": "changed"}
    ),
    "nested list": lambda message: message.additional_kwargs["marks"].append("changed"),
}


@pytest.mark.parametrize("message_class", [HumanMessage, ValidatedMessage])
@pytest.mark.parametrize("mutation_site", ["reducer", "router", "node", "between turns", "written back"])
@pytest.mark.parametrize("mutation", IN_PLACE_MUTATIONS)
def test_an_in_place_mutation_of_an_old_message_matches_the_stock_saver(
    message_class, mutation_site, mutation
):
    def run_turns(saver):
        def mutate_at(current_site, messages):
            if current_site == mutation_site and len(messages) > 131 and "changed" not in repr(messages[5]):
                IN_PLACE_MUTATIONS[mutation](messages[5])
            return messages

        class MutatingState(TypedDict):
            messages: Annotated[list, lambda old, new: mutate_at("reducer", add_messages(old, new))]

        def node(state):
            return reply_node({"messages": mutate_at("node", state["messages"])})

        builder = StateGraph(MutatingState).add_node("answer", node)
        builder.add_conditional_edges(
            START, lambda state: mutate_at("router", state["messages"]) and "answer"
        )
        graph = builder.compile(saver)
        initial_messages = [
            message_class(str(index), id=str(index), additional_kwargs={"marks": [index]})
            for index in range(130)
        ]
        graph.invoke({"messages": initial_messages}, THREAD_CONFIG, durability="sync")
        for turn in "ab":
            output_messages = graph.invoke(
                {"messages": build_messages(1, turn)}, THREAD_CONFIG, durability="sync"
            )["messages"]
            mutate_at("between turns", output_messages)
            if mutation_site == "written back":
                graph.update_state(
                    THREAD_CONFIG, {"messages": mutate_at(mutation_site, output_messages)[5:6]}, "answer"
                )
        # Skip input checkpoints: the stock saver encodes them on another thread while the reducer runs.
        steps = [
            step for step in graph.get_state_history(THREAD_CONFIG) if step.metadata["source"] != "input"
        ]
        return [repr(step.values["messages"][5]) for step in steps]

    serde = JsonPlusSerializer(allowed_msgpack_modules=[ValidatedMessage])
    with (
        closing(connect_sqlite(":memory:")) as compact_connection,
        closing(connect_sqlite(":memory:")) as stock_connection,
    ):
        actual, expected = (
            run_turns(CompactSqliteSaver(compact_connection, serde=serde)),
            run_turns(SqliteSaver(stock_connection, serde=serde)),
        )
    assert actual == expected
    assert ("changed" in actual[0], "changed" in actual[-1]) == (mutation_site != "between turns", False)


@pytest.mark.parametrize(("old", "new"), [(1, True), (False, 0)])
def test_an_in_place_mutation_that_equality_misses_is_stored(saver, old, new):
    def node(state):
        state["messages"][0].additional_kwargs["flag"] = new

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(saver)
    graph.invoke(
        {"messages": [HumanMessage("a", id="a", additional_kwargs={"flag": old})]},
        THREAD_CONFIG,
        durability="sync",
    )
    stored = CompactSqliteSaver(saver.db).get(THREAD_CONFIG)["channel_values"]["messages"][0]
    assert stored.additional_kwargs["flag"] is new


def test_a_turn_and_an_early_edit_store_few_bytes_in_a_long_thread(saver):
    graph = build_graph(saver)
    graph.invoke({"messages": build_messages(5000)}, THREAD_CONFIG)
    before = count_stored_bytes(saver)
    graph.invoke({"messages": [HumanMessage("hi")]}, THREAD_CONFIG)
    after_turn = count_stored_bytes(saver)
    graph.update_state(THREAD_CONFIG, {"messages": [HumanMessage("edited", id="m3")]}, "answer")
    assert after_turn - before < 4000
    assert count_stored_bytes(saver) - after_turn < 2000


def test_listing_checkpoints_reads_no_messages(thread):
    thread.send("a")
    statements = []
    with Chat() as chat:
        chat.store.db.connection.set_trace_callback(statements.append)
        assert [step.message_count for step in chat.history().log(all=True)] == [0, 1, 1, 2]
    assert statements
    assert not any("chat_objects" in statement for statement in statements)


def test_the_cache_stays_within_its_budget(saver):
    saver.max_cache_bytes, graph = 1_000_000, build_graph(saver)
    for number in range(40):
        graph.invoke({"messages": build_messages(100)}, build_checkpoint_config(str(number)))
        assert sum(packer.estimated_bytes for packer in saver._packer_cache._packers.values()) < 2_500_000
    assert len(graph.get_state(build_checkpoint_config("0")).values["messages"]) == 101


@dataclasses.dataclass
class UserDataclass:
    value: int


def test_state_can_be_read_while_listing(saver):
    graph = build_graph(saver)
    graph.invoke({"messages": build_messages(1)}, THREAD_CONFIG)
    assert [len(graph.get_state(saved.config).values["messages"]) for saved in saver.list(THREAD_CONFIG)] == [
        2,
        1,
        0,
    ]


async def test_the_saver_runs_async_graphs_with_sends(saver):
    builder = StateGraph(State).add_node("answer", reply_node)
    builder.add_conditional_edges(
        START, lambda state: [Send("answer", {"messages": [message]}) for message in state["messages"]]
    )
    graph = builder.compile(saver, interrupt_before=["answer"])
    await graph.ainvoke({"messages": [HumanMessage("a"), HumanMessage("b")]}, THREAD_CONFIG)
    assert get_texts((await graph.ainvoke(None, THREAD_CONFIG))["messages"]) == ["a", "b", "re: a", "re: b"]


def test_a_delta_channel_survives_pruning(saver):
    def reduce_messages(messages, writes):
        return add_messages(messages, [message for write in writes for message in write])

    class DeltaState(TypedDict):
        messages: Annotated[list, DeltaChannel(reduce_messages, snapshot_frequency=5)]

    graph = build_graph(saver, DeltaState)
    for number in range(7):
        graph.invoke({"messages": [HumanMessage(str(number))]}, THREAD_CONFIG)
    before = graph.get_state(THREAD_CONFIG).values
    saver.prune(["t"])
    assert graph.get_state(THREAD_CONFIG).values == before
    assert len(before["messages"]) == 14
    assert len(list(saver.list(THREAD_CONFIG))) < 12


@pytest.mark.parametrize("length", [2, 200])
def test_mutating_a_loaded_message_does_not_affect_other_snapshots(saver, length):
    tool_call = {"name": "look_up", "args": {"cities": ["Oslo"]}, "id": "1"}
    messages = [AIMessage(f"text {index}", id=str(index), tool_calls=[tool_call]) for index in range(length)]
    (graph := build_graph(saver)).update_state(THREAD_CONFIG, {"messages": messages}, "__start__")
    snapshots = [graph.get_state(THREAD_CONFIG).values["messages"] for _ in range(3)]
    mutated_message = snapshots.pop(1)[0]
    mutated_message.content, mutated_message.response_metadata["note"], mutated_message.undeclared_field = (
        "changed",
        1,
        2,
    )
    mutated_message.tool_calls[0]["args"]["cities"].append("Lima")
    assert snapshots == [messages, messages]
    assert graph.get_state(THREAD_CONFIG).values["messages"] == messages


def test_a_stock_savers_tables_are_read_but_not_written():
    with SqliteSaver.from_conn_string("stock.db") as stock:
        build_graph(stock).invoke({"messages": [HumanMessage("a")]}, THREAD_CONFIG)
        original = list(stock.conn.iterdump())
    with CompactSqliteSaver.from_conn_string("stock.db") as saver:
        saver.setup()
        assert get_texts(build_graph(saver).get_state(THREAD_CONFIG).values["messages"]) == ["a", "re: a"]
        assert len(list(saver.list(THREAD_CONFIG))) == 3
        for write in (
            lambda: build_graph(saver).invoke({"messages": [HumanMessage("b")]}, THREAD_CONFIG),
            lambda: saver.delete_thread("t"),
            lambda: saver.prune(["t"]),
            lambda: saver.copy_thread("t", "copy"),
        ):
            with pytest.raises(ChatError, match="convert=True"):
                write()
        assert list(saver.conn.iterdump()) == original


@pytest.mark.parametrize("saver_class", [SqliteSaver, CompactSqliteSaver])
def test_a_read_only_file_without_the_task_path_column_is_read(saver_class):
    with saver_class.from_conn_string("old.db") as writer:
        expected = build_graph(writer).invoke({"messages": [HumanMessage("a")]}, THREAD_CONFIG)
        writer.conn.execute("ALTER TABLE writes DROP COLUMN task_path")
        writer.conn.commit()
    connection = sqlite3.connect("file:old.db?mode=ro", uri=True, check_same_thread=False)
    assert build_graph(CompactSqliteSaver(connection)).get_state(THREAD_CONFIG).values == expected


def test_the_saver_converts_a_stock_database():
    with SqliteSaver.from_conn_string("stock.db") as stock:
        build_graph(stock).invoke({"messages": [HumanMessage("a")]}, THREAD_CONFIG)
    saver = CompactSqliteSaver(sqlite3.connect("stock.db", check_same_thread=False), convert=True)
    assert get_texts(
        build_graph(saver).invoke({"messages": [HumanMessage("b")]}, THREAD_CONFIG)["messages"]
    ) == [
        "a",
        "re: a",
        "b",
        "re: b",
    ]
    with Chat("stock.db") as chat:
        history = chat.history("t")
        assert (get_texts(history.snapshot("@-1")), len(history.snapshot().messages)) == (["a", "re: a"], 4)
        assert chat.threads()[0].message_count == 4


def test_a_copied_thread_is_readable_after_its_source_is_deleted(saver):
    graph = build_graph(saver)
    original = graph.invoke({"messages": build_messages(200)}, THREAD_CONFIG)
    saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    assert graph.get_state(build_checkpoint_config("copy")).values == original
