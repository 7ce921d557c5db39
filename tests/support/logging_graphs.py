"""Graphs whose nodes log their execution, for the debugger's tests."""

import operator
from typing import Annotated

from langgraph.graph import START, MessagesState, StateGraph

from tests.support.user_graphs import build_chain


class LogState(MessagesState):
    log: Annotated[list, operator.add]
    note: str


def create_logging_node(name, executed_nodes):
    """Return a node called `name`, which appends that name to `executed_nodes` and to the `log` channel."""

    def log_execution(state):
        executed_nodes.append(name)
        return {"log": [name + state.get("note", "")]}

    log_execution.__name__ = name
    return log_execution


def build_nested_graph(executed_nodes):
    """Return a builder for first -> outer(a -> inner(b -> c) -> d) -> last."""
    inner = build_chain(
        LogState, create_logging_node("b", executed_nodes), create_logging_node("c", executed_nodes)
    ).compile()
    outer = StateGraph(LogState).add_sequence(
        [create_logging_node("a", executed_nodes), ("inner", inner), create_logging_node("d", executed_nodes)]
    )
    steps = [
        create_logging_node("first", executed_nodes),
        ("outer", outer.add_edge(START, "a").compile()),
        create_logging_node("last", executed_nodes),
    ]
    return StateGraph(LogState).add_sequence(steps).add_edge(START, "first")
