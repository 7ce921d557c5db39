"""The TUI's debugger commands, driven by key presses."""

import sys
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState

from chatagent import Chat
from tests.support import user_graphs
from tests.support.logging_graphs import build_nested_graph
from tests.support.scripted_model import ScriptedModel
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import VisitState, build_chain, build_reply_update

GRAPH_SOURCE = """
from langgraph.graph import START, MessagesState, StateGraph

def speak(state):
    return {"messages": [("ai", WORD)]}

graph = StateGraph(MessagesState).add_node(speak).add_edge(START, "speak")
"""


async def test_graph_reloads_when_its_source_changes(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (source := Path("speaker.py")).write_text(GRAPH_SOURCE)
    async with launch_tui(lambda: Chat(graph="speaker.py:graph")) as tui:
        await tui.send_prompts("a")
        await tui.wait_until("✗ speak")
        assert "Failed in speak:" in tui.get_screen_text() and '("ai", WORD)' in tui.get_screen_text()
        source.write_text(GRAPH_SOURCE + "WORD = (")
        await tui.wait_until("SyntaxError")
        source.write_text(GRAPH_SOURCE + "WORD = 'fixed'")
        await tui.press_keys("ctrl+r")
        assert (tui.get_message_texts(), "SyntaxError" in tui.get_screen_text()) == (["a", "fixed"], False)
        source.write_text(GRAPH_SOURCE + "WORD = 'better'")
        await tui.wait_until(lambda: tui.app.session.engine.load_count == 4)
        await tui.press_keys("ctrl+r")
        assert tui.get_message_texts() == ["a", "better"]
        await tui.run_command("Record this branch")
        await tui.press_keys("enter")
        await tui.wait_until("Recorded 1 turn")
        source.write_text(GRAPH_SOURCE + "WORD = 'worse'")
        await tui.run_command("Check a recorded")
        await tui.press_keys("enter")
        await tui.wait_until("better→worse")
        await tui.press_keys("escape")
        await tui.run_command("Record this branch")
        await tui.press_keys("home", "'", "end", "'", "enter")  # Terminals quote a dropped file's path.
        await tui.wait_until("Overwrite case.yaml?")
    del sys.modules["speaker"]


async def test_context_form_preserves_the_prompt():
    async with launch_tui(lambda: Chat(graph=user_graphs.with_runtime_context), size=(80, 24)) as tui:
        await tui.send_prompts("a")
        await tui.wait_until("context.name")
        await tui.press_keys("enter")
        assert "name is required" in tui.get_screen_text()
        await tui.press_keys("escape")
        assert tui.app.prompt.text == "a"
        await tui.press_keys("enter")
        await tui.wait_until("context.name")
        await tui.press_keys(*"glad", "down", *"Ann", "down", "down", *'{"greeting": "Hi"}', "enter")
        await tui.wait_until("Hi Ann, glad, one of 1")
        assert tui.app.prompt.text == ""


async def test_missing_state_key_opens_the_form():
    async with launch_tui(
        lambda: Chat(graph=build_chain(VisitState, lambda state: build_reply_update(state["mood"])))
    ) as tui:
        await tui.send_prompts("a")
        await tui.wait_until("needs `mood`")
        await tui.send_prompts("glad")
        await tui.wait_until(lambda: tui.get_message_texts() == ["a", "glad"])


async def test_state_replaces_the_transcript_and_channels_are_editable():
    async with launch_tui(lambda: Chat(graph=user_graphs.without_messages), size=(80, 24)) as tui:
        await tui.send_prompts("words")
        await tui.wait_until("needs input values")
        await tui.press_keys("enter")
        await tui.wait_until("WORDS")
        await tui.send_prompts('{"draft": "[/]"}')
        await tui.press_keys("f9", "e", "down", "enter", "backspace", "!", "enter")
        await tui.wait_until("Not JSON")
        await tui.press_keys('"', "enter", "enter")
        assert tui.app.session.snapshot.state == {"draft": "[/]", "final": "[/]!"}
        await tui.press_keys("ctrl+t", "d")
        assert "final  channel" in tui.get_screen_text()


async def test_breakpoint_step_trace_and_subgraph_replay():
    executed_nodes = []
    graph = build_nested_graph(executed_nodes)
    async with launch_tui(lambda: Chat(graph=graph)) as tui:
        await tui.wait_until("○ outer")
        await tui.press_keys("f9", "down", "down", "b", "escape")
        await tui.send_prompts("a")
        assert (
            "Paused at a breakpoint, before outer." in tui.get_screen_text()
            and "◎ outer ◆" in tui.get_screen_text()
        )
        await tui.press_keys("f10")
        assert "Paused after one step, before last." in tui.get_screen_text()
        await tui.press_keys("ctrl+r", "f12", *["down"] * 5)
        assert "│ │ ● c" in tui.get_screen_text() and '["c"]' in tui.get_screen_text()
        executed_nodes.clear()
        await tui.press_keys("r")
        await tui.wait_until(lambda: executed_nodes == ["c", "d", "last"])


async def test_typed_text_resumes_an_interrupt():
    async with launch_tui(lambda: Chat(graph=user_graphs.with_interrupt)) as tui:
        await tui.send_prompts("a")
        assert "interrupt in answer" in tui.get_screen_text() and "Sure?" in tui.get_screen_text()
        await tui.send_prompts("quite")
        assert tui.get_message_texts() == ["a", "you said quite"]


async def test_parallel_nodes_stream_separately_and_show_as_running():
    async def stream_reply(state):
        return {"messages": [AIMessage((await ScriptedModel(next_failure="hang").ainvoke("x")).text)]}

    graph = (
        build_chain(MessagesState, stream_reply)
        .add_node("other", stream_reply)
        .add_edge("__start__", "other")
    )
    async with launch_tui(lambda: Chat(graph=graph)) as tui:
        await tui.pilot.press("a", "enter")
        await tui.wait_until(
            lambda: tui.get_screen_text().count("\n re:") == 2 and tui.get_screen_text().count("◉") == 2
        )
        assert "\n stream_reply " in tui.get_screen_text() and "\n other " in tui.get_screen_text()
        await tui.press_keys("escape")
        assert "Cancelled in" in tui.get_screen_text()


@pytest.mark.parametrize("key", ["f1", "f9", "f12"])
async def test_debugger_commands_are_hidden_for_the_built_in_graph(key):
    async with launch_tui(lambda: Chat(model="echo"), size=(140, 120)) as tui:
        await tui.send_prompts("a")
        await tui.press_keys(key)
        command_titles = [command.title for command in tui.app.get_system_commands(tui.app.screen_stack[0])]
        visible_text = (tui.get_screen_text() + " ".join(command_titles)).lower()
        assert [word for word in ("graph", "trace", "pause", "test case") if word in visible_text] == []
