"""Sample user graphs, covering the state schemas, reducers and control flow that LangGraph supports.

A node function's name is also its node name, which tests expect in output.
"""

import operator
import os
from dataclasses import dataclass
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Send, interrupt
from pydantic import BaseModel

from tests.support.scripted_model import ScriptedModel

USER_GRAPHS_FILE = __file__


class Profile(BaseModel):
    turns: int


class CustomState(MessagesState):
    profile: Profile
    log: Annotated[list[str], operator.add]


def answer(state):
    return {"messages": [("ai", f"re: {state['messages'][-1].content}")]}


def build_single_node_graph(state_schema, node=answer):
    """Return a builder whose only node, named "answer", runs `node`."""
    return StateGraph(state_schema).add_node("answer", node).add_edge(START, "answer")


def build_chain(state_schema, *nodes, **options):
    """Return a builder that runs `nodes` in sequence. A lambda is named "n" plus its 1-based index."""
    named_nodes = [
        (f"n{number}" if getattr(node, "__name__", "<")[0] == "<" else node.__name__, node)
        for number, node in enumerate(nodes, 1)
    ]
    return StateGraph(state_schema, **options).add_sequence(named_nodes).add_edge(START, named_nodes[0][0])


def build_reply_update(text):
    return {"messages": [("ai", text)]}


async def count_turns(state):
    profile = state.get("profile") or Profile(turns=0)
    return {**answer(state), "profile": Profile(turns=profile.turns + 1), "log": ["answered"]}


def reduce_message_batches(messages, writes):
    return add_messages(messages, [message for write in writes for message in write])


class DeltaState(TypedDict):
    messages: Annotated[list, DeltaChannel(reduce_message_batches, snapshot_frequency=3)]


class AppendingState(TypedDict):
    messages: Annotated[list, operator.add]


def build_parallel_graph():
    builder = StateGraph(CustomState).add_node("answer", answer)
    for name in "ab":
        builder.add_node(name, lambda state, name=name: {"log": [name]}).add_edge(START, name)
    return builder.add_edge(["a", "b"], "answer")


def build_parallel_leaves_graph():
    return (
        build_single_node_graph(CustomState)
        .add_node("side", lambda state: {"log": ["side"]})
        .add_edge(START, "side")
    )


def shout(text: str) -> str:
    """Say it loudly."""
    return text.upper()


def build_approval_agent(config):
    return create_agent(ScriptedModel(), [shout], middleware=[HumanInTheLoopMiddleware({"shout": True})])


def request_confirmation(state):
    return {"messages": [AIMessage(f"you said {interrupt({'question': 'Sure?'})}")]}


def build_two_interrupt_graph():
    return (
        build_single_node_graph(MessagesState, request_confirmation)
        .add_node("other", request_confirmation)
        .add_edge(START, "other")
    )


def answer_with_new_id(state):
    reply = ScriptedModel().invoke(state["messages"])
    return {"messages": [AIMessage(reply.content)]}


@dataclass
class VisitorContext:
    name: str
    api_key: str = ""


class VisitState(MessagesState):
    mood: str


async def greet_visitor(state, config, runtime):
    await runtime.store.aput(("seen",), runtime.context.name, {"who": runtime.context.name})
    greeting, visitors = config["configurable"].get("greeting"), await runtime.store.asearch(("seen",))
    return build_reply_update(
        f"{greeting} {runtime.context.name}, {state.get('mood')}, one of {len(visitors)}"
    )


class EssayState(TypedDict):
    draft: str
    final: str


def finalize_draft(state):
    return {"final": state["draft"].upper()}


class JokesState(MessagesState):
    jokes: Annotated[list, operator.add]


def generate_joke(topic):
    print("thinking")
    return {"jokes": [FakeListChatModel(responses=[f"a joke about {topic}"], sleep=0.002).invoke(topic).text]}


def send_topics(state):
    return [Send("generate_joke", word) for word in state["messages"][-1].text.split()]


def reply_from_environment(state):
    """Reply with `$REPLY_TEXT`. Raises KeyError until a test sets that variable."""
    return build_reply_update(os.environ["REPLY_TEXT"])


environment_dependent = build_chain(MessagesState, reply_from_environment)
with_runtime_context = build_chain(VisitState, greet_visitor, context_schema=VisitorContext)
without_messages = build_chain(EssayState, finalize_draft)
fan_out = (
    StateGraph(JokesState)
    .add_sequence([generate_joke, answer])
    .add_conditional_edges(START, send_topics, ["generate_joke"])
)
builder = build_single_node_graph(MessagesState)
compiled = build_single_node_graph(MessagesState).compile(InMemorySaver())
custom = build_single_node_graph(CustomState, count_turns)
subgraph = build_single_node_graph(MessagesState, create_agent(ScriptedModel()))
delta = build_single_node_graph(DeltaState)
appending = build_single_node_graph(
    AppendingState,
    lambda state: {"messages": [{"role": "assistant", "content": f"re: {state['messages'][-1].content}"}]},
)
new_id = build_single_node_graph(MessagesState, answer_with_new_id)
with_interrupt = build_single_node_graph(MessagesState, request_confirmation)
with_nested_interrupt = build_single_node_graph(MessagesState, with_interrupt.compile())
with_breakpoint = build_single_node_graph(MessagesState).compile(interrupt_before=["answer"])
failing = build_single_node_graph(MessagesState, lambda state: 1 / 0)
