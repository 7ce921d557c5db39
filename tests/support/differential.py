"""Strategies that generate graphs and operations, and a harness that compares `Thread` with LangGraph."""

import asyncio
import operator
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from chatagent import ChatError
from chatagent.checkpoint import langgraph_compat
from chatagent.storage.checkpoint_copy import build_checkpoint_config

BARE_CONFIG = build_checkpoint_config("bare")


class State(MessagesState):
    log: Annotated[list[str], operator.add]


@dataclass(frozen=True)
class NodeSpec:
    name: str
    kind: str  # succeeds, fails, interrupts or subgraph
    subgraph: GraphSpec | None
    predecessors: tuple[str, ...]
    trigger: str  # edges, join, goto or send
    defer: bool
    breakpoint: str


@dataclass(frozen=True)
class GraphSpec:
    nodes: tuple[NodeSpec, ...]


@st.composite
def graph_specs(draw, prefix="n", depth=0):
    nodes = []
    for number in range(draw(st.integers(1, 3 if depth else 5))):
        name, candidate_predecessors = f"{prefix}{number}", [START, *(node.name for node in nodes)]
        kind = draw(
            st.sampled_from(["succeeds", "succeeds", "fails", "interrupts", *["subgraph"] * (depth < 2)])
        )
        nodes.append(
            NodeSpec(
                name,
                kind,
                draw(graph_specs(f"{name}_", depth + 1)) if kind == "subgraph" else None,
                tuple(
                    draw(
                        st.lists(st.sampled_from(candidate_predecessors), min_size=1, max_size=2, unique=True)
                    )
                ),
                draw(st.sampled_from(["edges", "edges", "join", "goto", "send"])),
                draw(st.sampled_from([False, False, False, True])),
                draw(st.sampled_from(["", "", "", "", "", "before", "after"])),
            )
        )
    return GraphSpec(tuple(nodes))


class InstrumentedGraph:
    """A graph compiled from a `GraphSpec`, which counts each node's executions in `run_counts`."""

    def __init__(self, spec, recursion_limit, saver=None):
        self.run_counts, self.is_broken = Counter(), True
        self.graph = self._compile_graph(spec, saver).with_config(recursion_limit=recursion_limit)

    def _compile_graph(self, spec, saver=None):
        builder, gotos = StateGraph(State), {node.name: [] for node in spec.nodes if not node.subgraph}
        for node in spec.nodes:
            runnable = (
                self._compile_graph(node.subgraph)
                if node.subgraph
                else self._create_node_function(node, gotos[node.name])
            )
            builder.add_node(node.name, runnable, defer=node.defer)
            if node.trigger == "join" and START not in node.predecessors:
                builder.add_edge(list(node.predecessors), node.name)
                continue
            for source in node.predecessors:
                if node.trigger == "goto" and source in gotos:
                    gotos[source].append(node.name)
                elif node.trigger == "send":
                    builder.add_conditional_edges(source, self._create_send_router(node.name), [node.name])
                else:
                    builder.add_edge(source, node.name)
        before, after = (
            [node.name for node in spec.nodes if node.breakpoint == when] for when in ("before", "after")
        )
        return builder.compile(saver, interrupt_before=before, interrupt_after=after)

    def _create_send_router(self, target):
        async def send_twice(state):
            return [Send(target, {"messages": state["messages"], "log": []})] * 2

        send_twice.__name__ = f"to_{target}"
        return send_twice

    def _create_node_function(self, node, goto):
        async def run_node(state):
            self.run_counts[node.name] += 1
            if node.kind == "fails" and self.is_broken:
                for _ in range(1500):  # Yield to the event loop, so that concurrent tasks finish first.
                    await asyncio.sleep(0)
                raise ValueError(node.name)
            resume_value = interrupt(node.name) if node.kind == "interrupts" else ""
            reply = AIMessage(f"{node.name} {resume_value}", id=f"{node.name}-{len(state['messages'])}")
            return Command(update={"messages": [reply], "log": [node.name]}, goto=goto)

        return run_node


class DifferentialHarness:
    """Applies each operation to a bare LangGraph graph and to a `Thread` on an identical graph.

    Every operation takes one generated integer, which some use to select an interrupt or a checkpoint.
    """

    def __init__(self, spec, recursion_limit, create_chat):
        self.bare, self.wrapped = (
            InstrumentedGraph(spec, recursion_limit, InMemorySaver()),
            InstrumentedGraph(spec, recursion_limit),
        )
        self.chat = create_chat(self.wrapped.graph)
        self.thread, self.edited_text = self.chat.thread(), None

    def run_both(self, thread_action, input, config=BARE_CONFIG):
        """Call `thread_action` and invoke the bare graph with `input`. Both must fail, or neither."""
        failed = [True, True]
        with suppress(ValueError, GraphRecursionError):
            asyncio.run(self.bare.graph.ainvoke(input, config, durability="sync"))
            failed[0] = False
        with suppress(ChatError):
            thread_action()
            failed[1] = False
        assert failed[0] == failed[1]

    def send_prompt(self, _):
        """Send a `HumanMessage`, since a string would answer a pending interrupt."""
        self.run_both(lambda: self.thread.send(HumanMessage("hi")), {"messages": [HumanMessage("hi")]})

    def repair_and_resume(self, _):
        self.bare.is_broken = self.wrapped.is_broken = False
        self.resume_pending(_)

    def resume_pending(self, _):
        if self.thread.snapshot().next:
            self.run_both(self.thread.replay, None)

    def answer_interrupt(self, index):
        bare_interrupts, thread_interrupts = (
            self.bare.graph.get_state(BARE_CONFIG).interrupts,
            self.thread.snapshot().questions,
        )
        values = [pending.value for pending in thread_interrupts]
        if unique_values := sorted(value for value in values if values.count(value) == 1):
            value = unique_values[index % len(unique_values)]
            bare_id, thread_interrupt_id = (
                next(pending.id for pending in interrupts if pending.value == value)
                for interrupts in (bare_interrupts, thread_interrupts)
            )
            self.run_both(
                lambda: self.thread.approve(thread_interrupt_id, args=index), Command(resume={bare_id: index})
            )

    def edit_first_message(self, index):
        """Edit only the thread, since an in-place edit must change the text and nothing else."""
        if self.thread.snapshot().messages:
            self.edited_text = f"edit {index}"
            self.thread.edit(1, self.edited_text)

    def replay_checkpoint(self, index):
        history = reversed(list(self.bare.graph.get_state_history(BARE_CONFIG)))
        bare_states = [state for state in history if state.metadata["source"] == "loop"]
        thread_steps = [step for step in self.thread.log(all=True) if step.source == "loop"]
        assert [state.next for state in bare_states] == [step.next for step in thread_steps]
        parent_ids = {state.parent_config["configurable"]["checkpoint_id"] for state in bare_states}
        non_tip_indexes = [
            state_index
            for state_index, state in enumerate(bare_states)
            if state.config["configurable"]["checkpoint_id"] in parent_ids
        ]
        if non_tip_indexes:
            selected_index, self.edited_text = non_tip_indexes[index % len(non_tip_indexes)], None
            self.run_both(
                lambda: self.thread.replay(thread_steps[selected_index].id),
                None,
                bare_states[selected_index].config,
            )

    def _is_interrupted(self, task):
        subgraph_tasks = self.bare.graph.get_state(task.state).tasks if task.state else None
        return (
            bool(task.interrupts)
            if subgraph_tasks is None
            else any(map(self._is_interrupted, subgraph_tasks))
        )

    def assert_equivalent(self):
        latest_state, snapshot = self.bare.graph.get_state(BARE_CONFIG), self.thread.snapshot()
        checkpoint_state = self.bare.graph.get_state(latest_state.config)
        assert self.wrapped.run_counts == self.bare.run_counts
        assert snapshot.next == (latest_state.next or checkpoint_state.next)
        # LangGraph still lists a subgraph's answered interrupt if the subgraph then reached a breakpoint.
        expected_interrupts = [
            pending.value
            for task in latest_state.tasks
            if self._is_interrupted(task)
            for pending in task.interrupts
            if pending in latest_state.interrupts
        ]
        assert sorted(pending.value for pending in snapshot.questions) == sorted(expected_interrupts)
        assert snapshot.state.get("log", []) == checkpoint_state.values["log"]
        assert [m.content for m in snapshot.messages[1:]] == [
            m.text for m in checkpoint_state.values["messages"][1:]
        ]
        assert self.edited_text is None or snapshot.messages[0].content == self.edited_text
        # Inferring the next nodes, as for a stock saver's checkpoint, must give the same result.
        _, values = self.thread.view.reader.load_checkpoint(snapshot.checkpoint)
        assert sorted(langgraph_compat.infer_next_nodes(values)) == sorted(checkpoint_state.next)


operations = st.sampled_from(
    [
        "send_prompt",
        "resume_pending",
        "resume_pending",
        "repair_and_resume",
        "answer_interrupt",
        "answer_interrupt",
        "edit_first_message",
        "edit_first_message",
        "replay_checkpoint",
    ]
)
operation_sequences = st.lists(st.tuples(operations, st.integers(1, 9)), min_size=3, max_size=8)
