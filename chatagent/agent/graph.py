"""The built-in graph's nodes and edges.

START → trim ─┬→ docs ──────┬→ model → END
              ├→ recall ────┤   ↑  ↓
              ├→ web ───────┤  tools
              └→ summarize ─┘

One run from START to END is one turn, and LangGraph saves a checkpoint after each step:

1. `trim` writes the new messages to the `window` channel, whose reducer drops the oldest.
2. The retrieval nodes and `summarize` run in parallel. Each exists only if it is configured.
3. `model` sends the window, the retrieved passages and the summary to the model, and writes the reply.
4. If the reply has tool calls, `tools` runs them, and then `model` runs again with their results.

No node or edge implements edit or replay. Both operate on checkpoints: see `chatagent.core.time_travel`.
"""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.runtime import Runtime, get_runtime

from chatagent.agent.messages_channel import MessagesChannel
from chatagent.agent.nodes import summary
from chatagent.agent.nodes.model import call_model
from chatagent.agent.nodes.retrieval import create_retrieval_node
from chatagent.agent.nodes.tools import call_tool, has_unanswered_calls
from chatagent.agent.nodes.window import update_window
from chatagent.agent.retrieval.source import RetrievalSource
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.state import ChatState, create_chat_state
from chatagent.agent.tools.toolbox import Toolbox
from chatagent.config.settings import SHORT_WINDOW, Settings
from chatagent.core.time_travel import Graph
from chatagent.graph_profile import TRIM_NODE
from chatagent.models.client import ModelClient
from chatagent.system.event_loop import Job

NodeFunction = Callable[[ChatState, Runtime[AgentContext]], Coroutine[Any, Any, dict[str, Any]]]


def build_graph(
    model: str | BaseChatModel,
    checkpointer: BaseCheckpointSaver[Any] | None = None,
    *,
    window: int = SHORT_WINDOW,
    window_step: int = 1,
    system: str = "",
    tools: Sequence[BaseTool] = (),
    sources: Sequence[RetrievalSource] = (),
    summarize: bool = False,
) -> Graph:
    """Build and compile the built-in graph for use as a library, without `Chat`.

    Args:
        model: A model spec, such as "echo" or "local", or a LangChain chat model.
        checkpointer: Any LangGraph saver. Without a saver, no state persists between invocations, and an
            interrupt cannot be resumed.
        window: The maximum number of messages that the model reads: `n` of `last_n_messages`.
        window_step: How many messages are dropped at once when the window is full.
        system: The system prompt.
        tools: The tools that the model may call. A tool with `metadata={"effect": True}` first raises an
            interrupt; resume with `{"id": CALL_ID, "approved": True}`.
        sources: The retrieval sources to search at each turn. Each becomes a node with the source's `name`.
        summarize: Whether to maintain a summary of the trimmed messages, and send it to the model.

    Returns:
        A compiled graph over `ChatState`. It runs synchronously or asynchronously, and needs no `context`
        argument. A run raises `ModelFailure` if the model returns no complete reply.

    Raises:
        UsageError: `model` is not a valid model spec.
        ValueError: `window` or `window_step` is less than 1.
    """
    if window < 1 or window_step < 1:
        raise ValueError(f"window and window_step must be at least 1, not {window} and {window_step}")
    settings = Settings(window=window, window_step=window_step, system=system, summary=summarize)
    context = AgentContext(settings, ModelClient(model), Toolbox(tools), source_count=len(sources))
    return create_graph_builder(context, sources).compile(checkpointer, name="chatagent")


def create_graph_builder(
    default_context: AgentContext, sources: Sequence[RetrievalSource]
) -> StateGraph[Any, Any, Any, Any]:
    """Return the uncompiled graph, with one retrieval node for each of `sources`.

    The settings in `default_context` fix the window's reducer, and whether there is a `summarize` node. The
    nodes also use `default_context` in any run that does not pass an `AgentContext` as its `context`.
    """
    parallel_nodes: dict[str, NodeFunction] = {
        source.name: create_retrieval_node(source, rank) for rank, source in enumerate(sources)
    }
    if default_context.settings.summary:
        parallel_nodes["summarize"] = summary.update_summary

    # No `context_schema` is declared: LangGraph's server would let any client supply the context, and so
    # choose the model.
    builder = StateGraph(create_chat_state(*default_context.settings.window_spec))
    # An optimization only: this channel gives the same results as the schema's, faster on long transcripts.
    builder.channels["messages"] = MessagesChannel(list, add_messages)
    nodes = {TRIM_NODE: update_window, **parallel_nodes, "model": call_model, "tools": call_tool}
    for name, function in nodes.items():
        builder.add_node(name, _NodeRunnable(function, default_context))

    builder.add_edge(START, TRIM_NODE)
    # Fan out: the nodes that follow the same node run concurrently, in one step.
    for name in parallel_nodes:
        builder.add_edge(TRIM_NODE, name)
    # Fan in: an edge from a list of nodes waits for all of them, so `model` runs once.
    builder.add_edge(list(parallel_nodes) or TRIM_NODE, "model")
    # The tool loop. `tools` runs one call per step, so it repeats until every call has a result.
    builder.add_conditional_edges("model", has_unanswered_calls, {True: "tools", False: END})
    builder.add_conditional_edges("tools", has_unanswered_calls, {True: "tools", False: "model"})
    return builder


class _NodeRunnable(Runnable[Any, Any]):
    """A node wrapper that adds what LangGraph lacks: a default context, and `invoke` for an async node."""

    def __init__(self, function: NodeFunction, default_context: AgentContext) -> None:
        self._function, self._default_context = function, default_context

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        runtime: Runtime[Any] = get_runtime()
        if not isinstance(runtime.context, AgentContext):
            runtime = runtime.override(context=self._default_context)
        return await self._function(input, runtime)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return Job(self.ainvoke(input)).result()
