"""Tests `CompactSqliteSaver` as a drop-in replacement: async use, shared databases and user classes."""

import asyncio
import sqlite3
import subprocess
import sys
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import aiosqlite
import ormsgpack
import pytest
from langchain_core.messages import AIMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import MessagesState
from langgraph.store.sqlite import SqliteStore
from pydantic import BaseModel, SecretStr

from chatagent import Chat, CompactSqliteSaver
from chatagent.checkpoint.serialization import UserClassSerializer
from chatagent.errors import UnloadableState
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support.scripted_model import ScriptedModel, get_texts
from tests.support.user_graphs import build_chain, build_reply_update, builder

THREAD_CONFIG = build_checkpoint_config("t")


async def run_two_turns(saver):
    graph = builder.compile(saver)
    for text in "ab":
        state = await graph.ainvoke({"messages": [text]}, THREAD_CONFIG)
    assert get_texts(state["messages"]) == ["a", "re: a", "b", "re: b"]
    assert len([snapshot async for snapshot in graph.aget_state_history(THREAD_CONFIG)]) == 6
    return graph


async def test_each_async_constructor_works():
    async with CompactSqliteSaver.from_conn_string("a.db") as saver:
        await saver.setup()
        graph = await run_two_turns(saver)
        assert (await asyncio.to_thread(graph.get_state, THREAD_CONFIG)).values["messages"]
        with pytest.raises(asyncio.InvalidStateError):
            graph.get_state(THREAD_CONFIG)
    async with aiosqlite.connect(":memory:") as connection:
        await run_two_turns(CompactSqliteSaver(connection))
    await run_two_turns(CompactSqliteSaver(unawaited_connection := aiosqlite.connect("b.db")))
    await unawaited_connection.close()


@pytest.mark.parametrize(
    "connect", [aiosqlite.connect, lambda path: sqlite3.connect(path, check_same_thread=False)]
)
async def test_a_locked_file_does_not_block_the_event_loop(connect):
    locking_connection = sqlite3.connect("a.db", isolation_level=None)
    locking_connection.execute("BEGIN EXCLUSIVE")
    turns_task = asyncio.create_task(run_two_turns(CompactSqliteSaver(connection := connect("a.db"))))
    await asyncio.sleep(0.1)  # returns only if the event loop is not blocked on the lock
    assert not turns_task.done()
    locking_connection.close()
    await turns_task
    if close_coroutine := connection.close():
        await close_coroutine


@pytest.mark.parametrize("path", ["app.db", ":memory:"])
def test_the_saver_shares_a_connection_with_a_concurrent_store(path):
    connection = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
    (store := SqliteStore(connection)).setup()

    def write_store_items(state, runtime):
        for number in range(20):
            runtime.store.put(("notes",), f"{len(state['messages'])}-{number}", {})
        return build_reply_update("noted")

    graph = build_chain(MessagesState, write_store_items).compile(CompactSqliteSaver(connection), store=store)
    for _ in range(20):
        state = graph.invoke({"messages": ["a"]}, THREAD_CONFIG)
    assert (len(state["messages"]), len(store.search(("notes",), limit=1000))) == (40, 400)


@pytest.mark.parametrize("saver_first", [False, True])
def test_a_host_apps_tables_version_and_transaction_are_preserved(saver_first):
    connection = sqlite3.connect("app.db", check_same_thread=False)
    connection.row_factory = sqlite3.Row
    graph = builder.compile(saver := CompactSqliteSaver(connection))
    if saver_first:
        saver.setup()
    assert connection.execute("PRAGMA user_version").fetchone()[0] == 0
    connection.executescript("CREATE TABLE orders (id); PRAGMA user_version = 7")
    graph.invoke({"messages": ["a"]}, THREAD_CONFIG)
    connection.execute("INSERT INTO orders VALUES (1)")
    graph.get_state(THREAD_CONFIG)
    connection.rollback()
    assert [
        connection.execute(query).fetchone()[0]
        for query in ("PRAGMA user_version", "SELECT count(*) FROM orders")
    ] == [7, 0]
    with Chat("app.db") as chat:
        assert get_texts(chat.history("t").snapshot()) == ["a", "re: a"]


class Colour(Enum):
    RED = "red"


class Point(NamedTuple):
    x: int


class Inner(BaseModel):
    colour: Colour


class Outer(BaseModel):
    inner: Inner
    secret: SecretStr


@dataclass(frozen=True)
class Box:
    payload: Any
    count: int = field(init=False, default=3)


class ScoredMessage(AIMessage):
    score: float = 0


class State(MessagesState):
    payload: Any


def test_user_classes_round_trip():
    @dataclass
    class LocalDataclass:
        box: Any

    class NestedModel(BaseModel):
        n: int

    payload = [
        Outer(inner=Inner(colour=Colour.RED), secret="s"),
        Box({Point(1)}),
        LocalDataclass(Box(NestedModel(n=1))),
        Path("a"),
    ]
    update = {"payload": payload, "messages": [ScoredMessage("a", id="1", score=0.5)]}
    assert UserClassSerializer().dumps_typed(update) == JsonPlusSerializer().dumps_typed(update)
    for is_first_run in (True, False):
        with CompactSqliteSaver.from_conn_string("a.db") as saver:
            graph = build_chain(State, lambda state: update).compile(saver)
            values = (
                graph.invoke({"messages": []}, THREAD_CONFIG)
                if is_first_run
                else graph.get_state(THREAD_CONFIG).values
            )
            assert (values, type(values["messages"][0])) == (update, ScoredMessage)


USER_CLASS_SCRIPT = """
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel
from chatagent import CompactSqliteSaver

class Shop:
    class Cart(BaseModel):
        items: int

class State(MessagesState):
    cart: object

def add_item(state):
    return {"cart": Shop.Cart(items=state["cart"].items + 1 if "cart" in state else 1)}

with CompactSqliteSaver.from_conn_string("a.db") as saver:
    graph = StateGraph(State).add_node(add_item).add_edge(START, "add_item").compile(saver)
    print(graph.invoke({"messages": []}, {"configurable": {"thread_id": "t"}})["cart"].items)
"""


def test_user_classes_load_in_another_process_and_erasure_does_not_need_them():
    assert [
        subprocess.check_output([sys.executable, "-c", USER_CLASS_SCRIPT], text=True) for _ in range(2)
    ] == [
        "1\n",
        "2\n",
    ]
    with CompactSqliteSaver.from_conn_string("a.db") as saver:
        with pytest.raises(UnloadableState, match=r"__main__\.Cart, but no such class"):
            saver.get_tuple(THREAD_CONFIG)
        saver.prune(["t"])
        assert saver.db.fetch_value("SELECT count(*) FROM checkpoints") == 1


def create_marker_file(*arguments, **options):
    Path("marked").touch()


class MarkerFileCreator:
    __init__ = create_marker_file


@pytest.mark.parametrize("code", range(6))
@pytest.mark.parametrize(
    "name",
    [
        (__name__, "create_marker_file"),
        (__name__, "MarkerFileCreator"),
        ("never_imported", "Thing"),
        (ScriptedModel.__module__, ScriptedModel.__name__),
    ],
)
def test_deserialization_imports_no_module_and_constructs_only_data_classes(home, monkeypatch, code, name):
    (home / "never_imported.py").write_text("open('marked', 'w')")
    monkeypatch.syspath_prepend(home)
    inner = ormsgpack.Ext(code, ormsgpack.packb([*name, [] if code == 1 else {}, "__call__"]))
    nested = ormsgpack.Ext(0, ormsgpack.packb(["builtins", "set", [inner]]))
    for value in (inner, nested):
        with pytest.raises(UnloadableState, match=name[1]):
            UserClassSerializer().loads_typed(("msgpack", ormsgpack.packb(value)))
    assert not Path("marked").exists()
