"""A support agent with one deliberate bug, for debugging.md. It uses fake models, so it needs no API key."""

from typing import Literal

from langchain_core.language_models import FakeListChatModel
from langgraph.graph import START, MessagesState, StateGraph

classifier = FakeListChatModel(responses=["Billing"])
writer = FakeListChatModel(responses=["The pro plan is $29 a month."], sleep=0.02)
ROUTES = {"billing": "look_up", "other": "answer"}


class State(MessagesState):
    topic: str
    facts: str


def classify(state):
    prompt = [("system", "Answer with one word: billing or other."), *state["messages"]]
    return {"topic": classifier.invoke(prompt).text}


def route(state) -> Literal["look_up", "answer"]:
    return ROUTES[state["topic"]]


def look_up(state):
    return {"facts": "Basic costs $9, and pro $29."}


def answer(state):
    prompt = [("system", f"Be brief. {state.get('facts', '')}"), *state["messages"]]
    return {"messages": [writer.invoke(prompt)]}


graph = StateGraph(State).add_node(classify).add_sequence([look_up, answer])
graph.add_edge(START, "classify").add_conditional_edges("classify", route)
