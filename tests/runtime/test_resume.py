"""Resuming runs only pending tasks, whereas a replay also repeats completed tasks."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from chatagent import Cancelled, Chat, ChatError
from chatagent.agent.user_messages import create_prompt
from chatagent.events import Progress, Saved, Token, ignore_event
from chatagent.history.thread_settings import ActionSettings
from chatagent.runtime.action import Action
from chatagent.runtime.cancellation import ActionController
from chatagent.runtime.run import Run
from chatagent.runtime.run_options import RunOptions
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support.scripted_model import ScriptedModel, build_tool_call_prompt, get_texts
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import USER_GRAPHS_FILE, answer, build_single_node_graph, shout


class Shop:
    """A graph with parallel `bill` and `ship` nodes. `ship` raises ValueError unless `is_open`."""

    def __init__(self):
        self.bill_count, self.is_open = 0, False
        self.graph = (
            StateGraph(MessagesState).add_node("bill", self.bill_order).add_node("ship", self.ship_order)
        )
        self.graph.add_edge(START, "bill").add_edge(START, "ship")

    async def bill_order(self, state):
        self.bill_count += 1

    async def ship_order(self, state):
        model_reply = await ScriptedModel().ainvoke("which carrier?")
        return answer(state) if self.is_open else int(model_reply.text)


@pytest.mark.parametrize("nested", [False, True])
def test_failure_stores_no_reply_and_resume_skips_the_completed_task(nested):
    shop = Shop()
    with Chat(
        graph=build_single_node_graph(MessagesState, shop.graph.compile()) if nested else shop.graph
    ) as chat:
        thread = chat.thread()
        with pytest.raises(ChatError, match=r"in (answer > )?ship \(test_resume.py, line \d+\): ValueError"):
            thread.send("a")
        failed = thread.snapshot()
        assert (get_texts(failed), failed.unfinished, failed.next) == (
            ["a"],
            True,
            ("answer" if nested else "ship",),
        )
        thread.edit(1, "b")
        shop.is_open = True
        assert (get_texts(thread.replay().after), shop.bill_count) == (["b", "re: b"], 1)
        assert (get_texts(thread.replay(failed.checkpoint).after), shop.bill_count) == (["a", "re: a"], 2)


def test_unfinished_tip_of_another_branch_resumes():
    shop = Shop()
    with Chat(graph=shop.graph) as chat:
        thread = chat.thread()
        with pytest.raises(ChatError):
            thread.send("a")
        unfinished_tip, shop.is_open = thread.head, True
        thread.undo()
        thread.send("b")
        assert (get_texts(thread.replay(unfinished_tip).after), shop.bill_count) == (["a", "re: a"], 2)


async def test_ctrl_r_resumes():
    shop = Shop()
    async with launch_tui(lambda: Chat(graph=shop.graph)) as tui:
        await tui.send_prompts("a")
        assert "Ctrl+R resumes this unfinished turn, at ship" in tui.get_screen_text()
        shop.is_open = True
        await tui.press_keys("ctrl+r")
        assert (tui.get_message_texts(), shop.bill_count) == (["a", "re: a"], 1)


def test_edit_propagates_to_an_interrupted_subgraph():
    model = ScriptedModel()
    agent = create_agent(model, [shout], middleware=[HumanInTheLoopMiddleware({"shout": True})])
    with Chat(graph=build_single_node_graph(MessagesState, agent)) as chat:
        thread = chat.thread()
        thread.send("first")
        pending_calls = thread.send(build_tool_call_prompt(("shout", {"text": "hi"}))).after.pending
        thread.edit(1, "edited")
        assert (thread.remove(2).after.pending, len(model.requests)) == (pending_calls, 2)
        after = thread.approve().after
    assert (get_texts(after)[0], get_texts(after)[-1], len(after.messages)) == ("edited", "re: HI", 5)
    assert (get_texts(model.requests[-1])[0], len(model.requests)) == ("edited", 3)


def test_interrupt_accepts_a_new_answer_after_undo_and_edit():
    with Chat(graph=f"{USER_GRAPHS_FILE}:with_nested_interrupt") as chat:
        thread = chat.thread()
        thread.send("a")
        thread.approve(args="old")
        thread.undo()
        assert thread.edit(1, "b").after.pending
        assert get_texts(thread.approve(args="new").after) == ["b", "you said new"]


def test_breakpoint_on_the_first_node_pauses_and_is_reported(cli):
    graph_flags = "--graph", f"{USER_GRAPHS_FILE}:with_breakpoint"
    paused = cli("send", "a", *graph_flags, code=3)
    assert (paused.out, "Paused at a breakpoint" in paused.err, "before answer" in paused.err) == (
        "",
        True,
        True,
    )
    assert cli("replay", *graph_flags).out == "re: a\n"


@pytest.mark.parametrize("failure", ["fail", "break", "hang"])
@pytest.mark.parametrize("edit_before_resume", [False, True])
def test_stopped_rebase_reports_queued_prompts_and_resumes(thread, model, failure, edit_before_resume):
    for text in "abcdef":
        thread.send(text)

    def inject_failure(event):
        if isinstance(event, Progress) and "4 prompts" in event.label:
            model.next_failure = failure
        if isinstance(event, Token) and failure == "hang" and model.requests[-1][-1].text == "c":
            thread.cancel()

    thread.listener = inject_failure
    with pytest.raises(Cancelled if failure == "hang" else ChatError, match="3 prompts still to replay"):
        thread.edit(1, "A", rebase=True)
    thread.listener = ignore_event
    if edit_before_resume:
        thread.edit(3, "b")
    assert thread.snapshot().to_json()["queued"] == 3
    after = thread.replay().after
    assert (get_texts(after), after.queued) == (
        [content for prompt in "Abcdef" for content in (prompt, f"re: {prompt}")],
        [],
    )
    assert len(model.requests) == 6 + 7


@pytest.fixture
def stopped_rebase(thread, model):
    for text in "abc":
        thread.send(text)
    thread.listener = lambda event: isinstance(event, Progress) and setattr(model, "next_failure", "fail")
    with pytest.raises(ChatError):
        thread.edit(1, "A", rebase=True)
    thread.listener = ignore_event
    return thread


def test_resumed_rebase_skips_a_removed_prompt(stopped_rebase):
    stopped_rebase.remove("last")
    assert get_texts(stopped_rebase.replay().after) == ["A", "re: A", "c", "re: c"]


def test_second_rebase_includes_the_queued_prompts_of_a_stopped_rebase(stopped_rebase):
    assert get_texts(stopped_rebase.edit(1, "Z", rebase=True).after)[::2] == ["Z", "b", "c"]


async def test_the_tui_offers_to_finish_a_rebase(stopped_rebase, model):
    async with launch_tui(lambda: Chat(model=model), size=(200, 40)) as tui:
        assert "1 prompt still to replay" in tui.get_screen_text()
        await tui.press_keys("ctrl+r")
        assert tui.get_message_texts()[-1] == "re: c"


def test_concurrent_runs_use_separate_branches_and_one_becomes_the_head():
    events = []

    async def reply_after_barrier(state):
        await asyncio.to_thread(start_barrier.wait, 30)
        return {"messages": [await ScriptedModel().ainvoke(state["messages"])]}

    with Chat(
        graph=build_single_node_graph(
            MessagesState, build_single_node_graph(MessagesState, reply_after_barrier).compile()
        )
    ) as chat:
        thread, start_barrier = chat.thread(), threading.Barrier(1)
        start, start_barrier = thread.send("a").after, threading.Barrier(2)
        action = Action(
            "compare",
            thread.view,
            chat.adapter,
            ActionController(chat.store.db, thread.id),
            events.append,
            ActionSettings(thread.view.thread_settings, {}),
            start,
        )
        runs = {text: Run(action, start, RunOptions(is_concurrent=True)) for text in "xy"}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda text: runs[text].run_turn([create_prompt(text)], 2), runs))
        assert thread.head == start.checkpoint
        for text, run in runs.items():
            tokens = [event for event in events if isinstance(event, Token) and event.run == run.id]
            reply = run.cursor.get_snapshot().messages[-1]
            assert "".join(token.text for token in tokens) == reply.content == f"re: {text}"
            assert {(token.namespace[0][:7], token.node, token.message) for token in tokens} == {
                ("answer:", "answer", reply.id)
            }
            assert [event for event in events if isinstance(event, Saved) and event.run == run.id][
                -1
            ].checkpoint == run.cursor.get_snapshot().checkpoint
        runs["x"].take_head()
        assert (get_texts(thread.snapshot())[2:], len(thread.branches())) == (["x", "re: x"], 2)
        assert (thread.undo(), thread.head) == ("compare", start.checkpoint)


@pytest.mark.parametrize(
    "channels", [{"window": 7, "city": "Oslo"}, {"window": "wide"}, {"settings": "dark"}]
)
def test_user_graph_with_a_built_in_channel_name_is_not_treated_as_built_in(cli, channels):
    state = TypedDict("UserState", {**MessagesState.__annotations__, **dict.fromkeys(channels, object)})
    builder = build_single_node_graph(state, lambda state: answer(state) | channels)
    with SqliteSaver.from_conn_string("stock.db") as stock_saver:
        builder.compile(stock_saver).invoke({"messages": ["a"]}, build_checkpoint_config("imported"))
    with Chat(graph=builder) as chat:
        chat.import_from("stock.db")
        assert chat.thread("recorded").send("a").after.state == channels
    for thread_id in ("imported", "recorded"):
        inspected = cli("inspect", "--thread", thread_id, "--json")["channels"]
        assert {
            channel["channel"]: channel["after"] for channel in inspected if channel["channel"] != "messages"
        } == channels
        assert "--adopt" in cli("send", "b", "--thread", thread_id, code=1).err
        assert "saw 3 messages" in cli("send", "b", "--thread", thread_id, "--adopt").out
        assert "saw 1 message" in cli("edit", "1", "c", "--regenerate", "--thread", thread_id).out
        assert all(
            cli("show", "--thread", thread_id, "--at", step["id"])
            for step in cli("log", "--thread", thread_id, "--all", "--json")
        )


def test_rebase_from_inside_an_earlier_rebase_replays_only_prompts_in_the_transcript(thread):
    for text in "ab":
        thread.send(text)
    thread.edit(1, "A", rebase=True)
    thread.switch(next(step.id for step in thread.log() if step.action == "rebase" and not step.next))
    assert get_texts(thread.edit(1, "AA", rebase=True).after) == ["AA", "re: AA"]
