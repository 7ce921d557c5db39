"""Benchmark `trace`, `record` and `check` on the built-in graph and on third-party agents."""

import asyncio
import time
from pathlib import Path

from langchain.agents import create_agent

from chatagent import Chat, check
from tests.support import third_party_agents

GRAPHS = {
    "built-in": lambda: None,
    "create_agent": lambda: create_agent(third_party_agents.PlannedModel(), system_prompt="Be brief."),
    "with a tool call": lambda: third_party_agents.create_forecaster(""),
    "swarm": third_party_agents.build_swarm,
    "supervisor": third_party_agents.build_supervisor,
    "deepagents": third_party_agents.build_deep_agent,
}


def time_in_seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


async def run_without_checkpointer(graph, turn_count):
    """Run `turn_count` turns on `graph` with no checkpointer, as a lower bound for the time of `check`."""
    graph, state = graph.compile() if hasattr(graph, "compile") else graph, {"messages": []}
    for turn_index in range(turn_count):
        state = await graph.ainvoke(
            state | {"messages": [*state["messages"], ("user", f"Question {turn_index}")]}
        )


def measure_graph(name, turn_count):
    graph, case_path = GRAPHS[name](), Path(f"{name} {turn_count}.yaml")
    with Chat(case_path.with_suffix(".db"), graph=graph, model=None if graph else "echo") as chat:
        thread = chat.thread()
        turn_times = [
            time_in_seconds(lambda index=index: thread.send(f"Question {index}: " + "words " * 15))
            for index in range(turn_count)
        ]
        trace_seconds = time_in_seconds(lambda: [attempt.to_json() for attempt in chat.history().trace()])
        record_seconds = time_in_seconds(lambda: chat.history().record(case_path))
    third_party_agents.REQUESTS.clear()
    check_times = sorted(
        time_in_seconds(lambda: check(case_path, graph)) for _ in range(3 if turn_count <= 100 else 1)
    )
    case_kb, database_kb = (
        path.stat().st_size / turn_count / 1000 for path in (case_path, case_path.with_suffix(".db"))
    )
    baseline_text = (
        f", bare {time_in_seconds(lambda: asyncio.run(run_without_checkpointer(graph, turn_count))):.2f} s"
        if graph
        else ""
    )
    print(
        f"{name}, {turn_count} turns: turn {sorted(turn_times[-9:])[4] * 1000:.0f} ms,"
        f" trace {trace_seconds * 1000:.0f} ms,"
        f" record {record_seconds:.2f} s, check {check_times[len(check_times) // 2]:.2f} s{baseline_text},"
        f" KB per turn: file {case_kb:.1f}, database {database_kb:.0f}",
        flush=True,
    )


def main():
    for name in GRAPHS:
        measure_graph(name, 100)
    for name in ("built-in", "create_agent"):
        measure_graph(name, 1000)
