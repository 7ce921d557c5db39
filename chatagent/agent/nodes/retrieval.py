"""The retrieval nodes, one per source, which search for passages that are relevant to the prompt.

The nodes run concurrently in one step, and all write to `results` and `source_status`. The reducers of the
two channels merge the writes.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from langgraph.config import get_config
from langgraph.runtime import Runtime

from chatagent.agent.nodes.event_emitter import create_event_emitter
from chatagent.agent.nodes.request import build_model_request
from chatagent.agent.retrieval.source import RetrievalQuery, RetrievalSource
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.state import ChatState, Passage
from chatagent.context.turns import find_turn_start
from chatagent.errors import describe_exception
from chatagent.events import Notice
from chatagent.records import Message
from chatagent.text import replace_surrogates


def create_retrieval_node(
    source: RetrievalSource, rank: int
) -> Callable[..., Coroutine[Any, Any, dict[str, Any]]]:
    """Return a node that searches `source`. Passages from a source with a lower `rank` are sorted first.

    The node reports an error or a timeout as a notice and in `source_status`. An exception would fail the
    entire step, and the model would not reply.
    """

    async def retrieve_passages(state: ChatState, runtime: Runtime[AgentContext]) -> dict[str, Any]:
        window, emit_event = state["window"], create_event_emitter()
        query = RetrievalQuery(
            text=Message.from_langchain(window[find_turn_start(window, len(window) - 1)]).content,
            thread_id=str(get_config().get("configurable", {}).get("thread_id", "")),
            window_ids=frozenset(
                message.id for message in build_model_request(state, runtime.context).messages
            ),
            listener=emit_event,
            has_memory=runtime.context.settings.memory,
            allows_thread=runtime.context.allows_thread,
        )
        try:
            async with asyncio.timeout(source.timeout):
                matches = await source.search(query)
        except Exception as error:
            status = (
                "timed out" if isinstance(error, TimeoutError) else f"failed: {describe_exception(error)}"
            )
            emit_event(Notice(f"The {source.name} source {status}"))
            return {"source_status": {source.name: status}}
        results = [
            Passage(
                seq=[rank, index],
                source=source.name,
                origin=replace_surrogates(origin),
                text=replace_surrogates(text),
                cites=cites,
            )
            for index, (origin, text, cites) in enumerate(matches)
        ]
        return {"results": results, "source_status": {source.name: f"found {len(results)}"}}

    return retrieve_passages
