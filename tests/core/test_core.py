"""Tests that `chatagent.core` is self-contained, and that the app runs its graphs through it."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from langgraph.graph import add_messages

import chatagent
from chatagent import build_graph, last_n
from chatagent.agent.state import create_chat_state
from chatagent.core import state
from tests.support.scripted_model import get_texts

PACKAGE_DIRECTORY = Path(chatagent.__file__).parent
CORE_FILES = sorted(PACKAGE_DIRECTORY.glob("core/*.py"))


def find_ast_nodes(path, *node_types):
    return [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, node_types)]


def test_core_is_within_line_limit_and_depends_only_on_langgraph():
    assert sum(len(path.read_text("utf-8").splitlines()) for path in CORE_FILES) <= 400
    module_names = {
        alias.name for path in CORE_FILES for node in find_ast_nodes(path, ast.Import) for alias in node.names
    }
    module_names |= {
        node.module for path in CORE_FILES for node in find_ast_nodes(path, ast.ImportFrom) if not node.level
    }
    packages = {name.partition(".")[0] for name in module_names} - sys.stdlib_module_names
    assert packages == {"langgraph", "langchain_core"}


def test_standalone_copy_demonstrates_edit_replay_and_trimming(home):
    shutil.copytree(PACKAGE_DIRECTORY / "core", home / "core")
    output = subprocess.run([sys.executable, "-m", "core"], check=True, capture_output=True, text=True).stdout
    original, edit, replay, old_branch, window, transcript = (
        re.findall(r"^  (\S{6})  \w+ +(.*)", section, re.MULTILINE)
        for section in output.strip().split("\n\n")
    )
    assert edit == [(original[0][0], "My cat is Marzipan."), original[1]]
    assert (replay[:3], replay[3][0], len(replay)) == (old_branch[:3], old_branch[3][0], 4)
    assert replay[3][1] != old_branch[3][1]
    assert (window, len(transcript)) == (transcript[2:], 6)


def test_only_core_and_demo_call_a_graph():
    call_pattern = re.compile(r"graph\.a?(stream|invoke|update_state|bulk_update_state)|\.a?update_state\(")
    callers = {
        path.parent.name
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if call_pattern.search(path.read_text("utf-8"))
    }
    assert callers == {"core", "demo"}


@pytest.mark.parametrize(
    ("reducer", "expected_request", "expected_window"),
    [
        (state.last_n_messages, ["b", "re: b", "c"], {4, 5}),
        (lambda n, step: add_messages, ["a", "re: a", "b", "re: b", "c"], {0, 1, 2, 3, 4, 5}),
        (lambda n, step: last_n(2), ["re: b", "c"], {4, 5}),
    ],
)
def test_reducer_determines_the_request_and_the_displayed_window(
    thread, model, monkeypatch, request, reducer, expected_request, expected_window
):
    """Invariant 9: replacing the reducer changes both the request and `Snapshot.window`."""
    monkeypatch.setattr(state, "last_n_messages", reducer)
    create_chat_state.cache_clear()
    request.addfinalizer(create_chat_state.cache_clear)
    for text in "abc":
        after = thread.send(text, window=3).after
    assert (get_texts(model.requests[-1]), after.window) == (expected_request, expected_window)


def test_input_schema_lists_the_state_channels():
    assert {"messages", "window", "summary"} <= set(build_graph("echo").get_input_jsonschema()["properties"])
