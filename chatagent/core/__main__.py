"""Demonstrate edit, replay and trim on a two-node graph. It needs no model and no API key."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph

from .state import build_window_update, create_windowed_state
from .time_travel import derive_reply_id, edit, replay, send

THREAD_CONFIG: RunnableConfig = {"configurable": {"thread_id": "demo"}}
CALL_COUNTER = itertools.count(1)  # distinguishes a replayed reply from the original


def update_window(state: Any) -> dict[str, Any]:
    """The "trim" node: write the transcript's new and edited messages to `window`."""
    return {"window": build_window_update(state["messages"], state["window"])}


def call_model(state: Any) -> dict[str, Any]:
    """The "model" node: in place of `chat_model.invoke(state["window"])`, list the prompts in the window."""
    window = state["window"]
    prompts = " + ".join(message.text for message in window if message.type == "human")
    reply = AIMessage(f"Call {next(CALL_COUNTER)} read: {prompts}", id=derive_reply_id(window[-1].id))
    return {"messages": [reply], "window": [reply]}


async def main() -> None:
    """Run the demonstration on LangGraph's own SQLite saver, in memory."""
    async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
        builder = StateGraph(create_windowed_state(n=4))
        builder.add_node("trim", update_window).add_node("model", call_model)
        builder.add_edge(START, "trim").add_edge("trim", "model")
        graph = builder.compile(saver)

        async def print_channel(
            title: str, config: RunnableConfig = THREAD_CONFIG, channel: str = "messages"
        ) -> None:
            messages = (await graph.aget_state(config)).values[channel]
            print(f"\n{title} ({len(messages)} in `{channel}`)")
            for message in messages:
                print(f"  {message.id[-6:]}  {message.type:<5}  {message.text}")

        prompt = HumanMessage("My cat is Biscuit.", id="turn-1")
        await drain_stream(send(graph, THREAD_CONFIG, {"messages": [prompt]}))
        await print_channel("A first turn")

        edited_prompt = prompt.model_copy(update={"content": "My cat is Marzipan."})
        await edit(graph, THREAD_CONFIG, {"messages": [edited_prompt]}, as_node="model")
        await print_channel("1. Edit: an upsert, with the same ID at the same position")

        await drain_stream(send(graph, THREAD_CONFIG, {"messages": [HumanMessage("Name her.", id="turn-2")]}))
        old_tip, before_reply = [
            state.config async for state in graph.aget_state_history(THREAD_CONFIG, limit=2)
        ]
        await drain_stream(replay(graph, before_reply))
        await print_channel("2. Replay: a second turn, replayed on a new branch, with no duplicates")
        await print_channel("   The old branch is unchanged", old_tip)

        await drain_stream(send(graph, THREAD_CONFIG, {"messages": [HumanMessage("And now?", id="turn-3")]}))
        await print_channel(
            "3. Trim: the reducer has dropped the first turn from the window", channel="window"
        )
        await print_channel("   The transcript is complete")


async def drain_stream(stream: AsyncIterator[Any]) -> None:
    """Consume `stream`: a graph runs only while its stream is read. A UI would display each item."""
    async for _ in stream:
        pass


if __name__ == "__main__":
    asyncio.run(main())
