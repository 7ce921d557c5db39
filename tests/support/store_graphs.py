"""Graphs that use LangGraph's store or `runtime.context`, or that generate UUIDs."""

import uuid
from dataclasses import dataclass

from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph

ORDER_ID = "6f1c2a34-9b7d-4e21-8c55-0a1b2c3d4e5f"


def build_graph(node, name="graph", **options):
    return (
        StateGraph(MessagesState, **options).add_node(node).add_edge(START, node.__name__).compile(name=name)
    )


def run_store_command(state, *, store):
    """Run the prompt (`put KEY TEXT`, `delete KEY` or `list`) on the store, and reply with all items."""
    command, *arguments = state["messages"][-1].text.split(" ", 2)
    if command == "put":
        store.put(("notes", "ann"), arguments[0], {"text": arguments[1].split()[-1]})
    elif command == "delete":
        store.delete(("notes", "ann"), arguments[0])
    items = store.search(("notes",), limit=100)
    assert all(store.get(item.namespace, item.key).value == item.value for item in items)
    assert {item.key for item in store.search((), limit=100)} == {item.key for item in items}
    assert (
        store.list_namespaces() == store.list_namespaces(suffix=("ann",)) == [("notes", "ann")] * bool(items)
    )
    assert store.list_namespaces(prefix=("notes",), max_depth=1) == [("notes",)] * bool(items)
    return {
        "messages": [
            ("ai", " ".join(sorted(f"{item.key}={item.value['text']}" for item in items)) or "empty")
        ]
    }


@dataclass
class Account:
    user_id: str
    instructions: str = "Be brief."


def greet_account(state, runtime):
    system = f"{runtime.context.instructions} You serve {runtime.context.user_id}. Ticket {uuid.uuid4()}."
    return {
        "messages": [FakeListChatModel(responses=["ok"]).invoke([("system", system), *state["messages"]])]
    }


def build_notes_graph(name="notes"):
    return build_graph(run_store_command, name)


def build_account_graph():
    return build_graph(greet_account, context_schema=Account)
