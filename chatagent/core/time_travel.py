"""Edit, replay and resume. These functions work on any graph that has a checkpointer.

A `config` selects the starting point: with only a `thread_id`, the thread's latest checkpoint; with a
`checkpoint_id` too, that checkpoint. No call modifies a checkpoint. Each call appends children to one, and
appending to a checkpoint that already has a child creates a branch.

They use the async API because only an asyncio task can be cancelled in the middle of a model's reply. Those
that run nodes return the graph's async stream, and pass `options`, such as `stream_mode`, to `astream`.
"""

import uuid
from collections.abc import AsyncIterator
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.graph import END
from langgraph.pregel import Pregel
from langgraph.types import Command

Graph = Pregel[Any, Any, Any, Any]  # the result of `StateGraph.compile` or `@entrypoint`


def send(graph: Graph, config: RunnableConfig, values: Any, **options: Any) -> AsyncIterator[Any]:
    """Start a turn with the input `values`, such as `{"messages": [prompt]}`, and return the stream.

    `durability="sync"` saves each step's checkpoint before the next step starts.
    """
    return graph.astream(values, config, durability="sync", **options)


async def edit(graph: Graph, config: RunnableConfig, values: Any, as_node: str) -> RunnableConfig:
    """Write `values` to the state without running a node, and return the new checkpoint's config.

    With `{"messages": [edited]}`, the `add_messages` reducer makes this an upsert: a message with a known ID
    replaces the original at its position, any other is appended, and a `RemoveMessage` deletes. An edit is
    therefore a copy of a message with the same ID and new content.

    The write is attributed to `as_node`, whose edges determine the pending nodes. After the last node, none
    is pending. After START the first node is, so `resume` then replies to the edited conversation.
    """
    return await graph.aupdate_state(config, values, as_node)


def replay(graph: Graph, checkpoint: RunnableConfig, **options: Any) -> AsyncIterator[Any]:
    """Run every node that was pending at `checkpoint` again, on a new branch, and return the stream.

    No message is duplicated, because the branch starts from the state that `checkpoint` stores. The old reply
    is not in that state: it stays on the old branch.
    """
    return graph.astream(None, checkpoint, durability="sync", **options)


def resume(graph: Graph, config: RunnableConfig, answer: Any = None, **options: Any) -> AsyncIterator[Any]:
    """Finish the latest checkpoint's step after a failure or an `interrupt()`, and return the stream.

    `answer`, unless it is None, becomes the return value of the pending `interrupt()`.

    The only difference from `replay` is that this discards `checkpoint_id`. LangGraph then reuses the
    pending writes of the nodes that had finished, and runs the others. With a `checkpoint_id`, it runs all of
    them again, so a node that charges a card would charge it twice.
    """
    latest_config: RunnableConfig = {
        **config,
        "configurable": {**config["configurable"], "checkpoint_id": None},
    }
    command: Command[Any] | None = None if answer is None else Command(resume=answer)
    return graph.astream(command, latest_config, durability="sync", **options)


async def drop_pending_tasks(graph: Graph, config: RunnableConfig) -> RunnableConfig:
    """Append a checkpoint with no pending node, without running any, and return its config."""
    return await graph.aupdate_state(config, None, END)


def derive_reply_id(prompt_id: str | None, reply_index: int = 0) -> str:
    """Return a deterministic ID for a turn's reply number `reply_index`, counted from 0.

    Replay does not need this to avoid duplicates. The stable ID makes a replayed reply a version of the old
    one, and makes a step that writes twice on one branch replace its message instead of appending another.
    """
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{prompt_id}/{reply_index}"))
