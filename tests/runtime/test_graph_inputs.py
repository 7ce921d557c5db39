"""A user graph's input, runtime context and store, and loading and reloading it from a project."""

import json
import operator
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest
from langgraph.channels import UntrackedValue
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt
from pydantic import BaseModel

from chatagent import Chat, ChatError
from tests.support import user_graphs
from tests.support.observers import read_stored_bytes
from tests.support.paths import CHATAGENT
from tests.support.scripted_model import get_texts
from tests.support.user_graphs import (
    USER_GRAPHS_FILE,
    build_chain,
    build_reply_update,
    build_single_node_graph,
)


def test_input_context_and_configurable_reach_the_graph_and_only_the_input_is_stored(cli, home):
    flags = "--runtime-context", '{"name": "Ann", "api_key": "context-secret"}', "--input", '{"mood": "glad"}'
    flags += (
        "--configurable",
        '{"greeting": "Hi", "token": "config-secret"}',
        "--graph",
        f"{USER_GRAPHS_FILE}:with_runtime_context",
    )
    assert cli("send", "a", *flags).out == "Hi Ann, glad, one of 1\n"
    assert cli("replay", *flags[:2], *flags[4:]).out == "Hi Ann, glad, one of 1\n"
    assert cli("state", "--json")["values"]["mood"] == "glad"
    assert b"-secret" not in read_stored_bytes(home)


def test_store_is_persistent_shared_by_threads_and_redacted_by_forget_text(home):
    for count, name in enumerate(["Annabel", "Bob"], 1):
        with Chat(graph=user_graphs.with_runtime_context, runtime_context={"name": name}) as chat:
            assert chat.thread().send("a").reply.endswith(f"one of {count}")
    with Chat() as chat:
        assert "graphs' store" in {location.kind for location in chat.forget_text("Annabel")}
    assert b"Annabel" not in read_stored_bytes(home)


def test_store_compiled_into_the_graph_is_not_replaced():
    store = InMemoryStore()
    with Chat(
        graph=user_graphs.with_runtime_context.compile(store=store), runtime_context={"name": "Ann"}
    ) as chat:
        chat.thread().send("a")
    assert [item.key for item in store.search(("seen",))] == ["Ann"]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["send", "a", "--runtime-context", '{"nam": "x"}'], "context has no `nam`"),
        (["send", "a", "--runtime-context", '{"name": 3}'], "at name"),
        (["send", "a", "--runtime-context", "{name}"], "--runtime-context is not JSON"),
        (["send", "a", "--input", '{"mod": 1}'], "takes no input `mod`"),
        (["send", "a", "--input", '{"messages": []}'], "Use `run`"),
        (["send", "a", "--configurable", '{"thread_id": "x"}'], "cannot set `thread_id`"),
        (["send", "a", "--configurable", "[]"], "must be a JSON object"),
        (["send", "a", "--break", "gret"], "The nodes are greet_visitor"),
        (["run", "[1]"], "input must be a JSON object"),
        (["run", "null"], "Use `resume`"),
    ],
)
def test_invalid_argument_is_rejected_before_a_thread_is_created(cli, arguments, expected_error):
    assert (
        expected_error in cli(*arguments, "--graph", f"{USER_GRAPHS_FILE}:with_runtime_context", code=2).err
    )
    assert cli("threads", "--json") == []


def test_missing_context_field_is_reported_and_defaults_apply(cli):
    assert (
        "which needs `name`"
        in cli("send", "a", "--graph", f"{USER_GRAPHS_FILE}:with_runtime_context", code=1).err
    )

    @dataclass
    class Defaults:
        tone: str = "kind"

    graph = build_chain(
        MessagesState,
        lambda state, runtime: build_reply_update(runtime.context.tone),
        context_schema=Defaults,
    )
    with Chat(graph=graph) as chat:
        assert chat.thread().send("a").reply == "kind"


def test_cli_runs_a_graph_without_a_messages_channel(cli):
    graph_flags = "--graph", f"{USER_GRAPHS_FILE}:without_messages"
    assert "as JSON, with `run`" in cli("send", "a", *graph_flags, code=2).err
    assert cli("run", '{"draft": "one"}', *graph_flags).out == "draft\n  one\nfinal\n  ONE\n"
    state = cli("run", '{"draft": "two"}', "-c", *graph_flags, "--json")
    assert (state["values"], state["next"]) == ({"draft": "two", "final": "TWO"}, [])
    assert "final\n  TWO" in cli("show").out
    assert cli("state", "--at", "@-1", "--json")["values"]["final"] == "ONE"
    cli("replay", "--all", *graph_flags)
    assert [row.partition(" ")[2][8:] for row in cli("log").out.splitlines()[1:]] == [
        'replay {"draft": "one"}',
        'replay {"draft": "two"}',
    ]


class Profile(BaseModel):
    turns: int


def test_json_values_are_converted_to_the_state_schemas_classes():
    class State(BaseModel):
        profile: Profile
        doubled: int = 0

    with Chat(graph=build_chain(State, lambda state: {"doubled": state.profile.turns * 2})) as chat:
        thread = chat.thread()
        assert thread.run({"profile": {"turns": 2}}).after.state["doubled"] == 4
        with pytest.raises(ChatError, match="at turns"):
            thread.set("profile", {"turns": "many"})
        thread.set("profile", {"turns": 5}, as_node="__start__")
        assert thread.resume().after.state["doubled"] == 10


def test_functional_api_entrypoint_supports_resume_trace_and_replay():
    task_inputs = []

    @task
    def to_uppercase(text, api_key):
        task_inputs.append(text)
        return text.upper()

    @entrypoint()
    def run_workflow(text: str, *, previous=None):
        uppercased = to_uppercase(text, api_key="hush-hush").result()
        return f"{previous or ''}{uppercased}{interrupt('And?')}"

    with Chat(graph=run_workflow) as chat:
        thread = chat.thread()
        assert [pending.value for pending in thread.run("a").after.questions] == ["And?"]
        assert (thread.send("!").after.state["__end__"], task_inputs) == ("A!", ["a"])
        thread.run("b")
        assert thread.resume(None).after.state["__end__"] == "A!BNone"
        (task_attempt,) = thread.trace()[0].children
        assert (task_attempt.input, task_attempt.writes) == (
            {"text": "b", "api_key": "[key]"},
            [("__return__", "B")],
        )
        assert (thread.replay().after.questions[0].value, task_inputs) == ("And?", ["a", "b", "b"])


def test_untracked_value_is_not_stored_in_the_trace(home):
    class State(MessagesState):
        session: Annotated[str, UntrackedValue]
        log: Annotated[list, operator.add]

    graph = build_chain(
        State, lambda state: {"session": "volatile"}, lambda state: {"log": [len(state["session"])]}
    )
    with Chat(graph=graph) as chat:
        assert chat.thread().send("a").after.state["log"] == [8]
    assert b"volatile" not in read_stored_bytes(home)


GRAPH_SOURCE = """
import os
from langgraph.graph import START, MessagesState, StateGraph
from .words import WORD

def speak(state):
    return {"messages": [("ai", f"{WORD} {os.environ['SHOP_NAME']}")]}

graph = StateGraph(MessagesState).add_node(speak).add_edge(START, "speak")
"""


@pytest.fixture
def project(home, monkeypatch):
    """Create a project in the layout of LangGraph's template, and yield its package directory.

    `langgraph.json` and `.env` have a UTF-8 BOM and `.env` has CRLF line endings, as on Windows.
    """
    (package := home / "src" / "shop").mkdir(parents=True)
    files = {
        "__init__.py": "from shop.graph import graph",
        "graph.py": GRAPH_SOURCE,
        "words.py": "WORD = 'one'",
    }
    for name, text in files.items():
        (package / name).write_text(text)
    manifest = {"dependencies": ["."], "graphs": {"agent": "./src/shop/graph.py:graph"}, "env": ".env"}
    (home / "langgraph.json").write_text(json.dumps(manifest), "utf-8-sig")
    (home / ".env").write_text('# comment\r\nexport SHOP_NAME="Bits & Bobs"\r\n', "utf-8-sig")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield package
    os.environ.pop("SHOP_NAME", None)
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "shop_words")]:
        del sys.modules[name]


def test_graph_and_env_file_are_loaded_from_langgraph_json(cli, project):
    assert cli("send", "a", "--graph", "agent").out == "one Bits & Bobs\n"
    assert cli("send", "b", "-c", "--graph", "src/shop/graph.py:graph").out == "one Bits & Bobs\n"
    assert "has agent" in cli("send", "a", "--graph", "agnet", code=2).err
    cli("record", "case.yaml")
    assert cli("check", "case.yaml").out == "ok case.yaml  2 turns\n"


def test_dependency_directory_that_is_a_package_is_importable_by_name(cli, home, project):
    (dependency_directory := home / "libs" / "shop_words").mkdir(parents=True)
    (dependency_directory / "__init__.py").write_text("WORD = 'shared'")
    (project / "words.py").write_text("from shop_words import WORD")
    manifest = json.loads((home / "langgraph.json").read_bytes()) | {
        "dependencies": [".", "./libs/shop_words"]
    }
    (home / "langgraph.json").write_text(json.dumps(manifest))
    assert cli("send", "a", "--graph", "agent").out == "shared Bits & Bobs\n"


def test_changed_project_file_reloads_the_graph_and_a_failed_reload_keeps_the_previous_graph(project):
    with Chat(graph="agent") as chat:
        thread = chat.thread()
        assert (thread.send("a").reply, chat.reload_graph()) == ("one Bits & Bobs", False)
        (project / "words.py").write_text("WORD = 'two'")
        assert (chat.reload_graph(), thread.replay().reply) == (True, "two Bits & Bobs")
        for invalid_source, expected_error in [
            ("WORD = (", "SyntaxError"),
            ("\nWORD = 1 / 0", r"\(words.py, line 2\): Zero"),
        ]:
            (project / "words.py").write_text(invalid_source)
            with pytest.raises(ChatError, match=expected_error):
                chat.reload_graph()
            assert (chat.reload_graph(), thread.replay().reply) == (False, "two Bits & Bobs")
        (project / "words.py").write_text("WORD = 'six'")
        (project.parent.parent / ".env").write_text("SHOP_NAME=Odds")
        assert (chat.reload_graph(), get_texts(thread.replay().after)) == (True, ["a", "six Odds"])


def test_context_manager_factory_receives_the_config_and_exits_on_close():
    events = []

    @asynccontextmanager
    async def open_graph(config):
        events.append("open")
        yield build_single_node_graph(
            MessagesState, lambda state: build_reply_update(config["configurable"]["word"])
        )
        events.append("closed")

    with Chat(graph=open_graph, configurable={"word": "hi"}) as chat:
        assert (chat.thread().send("a").reply, events) == ("hi", ["open"])
    assert events == ["open", "closed"]


def test_state_schema_classes_are_deserialized_in_strict_msgpack_mode():
    command = [*CHATAGENT, "send", "a", "--thread", "t", "--graph", f"{USER_GRAPHS_FILE}:custom"]
    environment = os.environ | {
        "LANGGRAPH_STRICT_MSGPACK": "true",
        "PYTHONPATH": str(Path(USER_GRAPHS_FILE).parents[2]),
    }
    for _ in range(2):
        assert subprocess.check_output(command, env=environment, stdin=subprocess.DEVNULL) == b"re: a\n"
