"""Benchmark turns, concurrent writers and external stores on a loopback PostgreSQL server with fsync on."""

import asyncio
import itertools
import statistics
import subprocess
import sys
import time

import psycopg
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from benchmarks import CHATAGENT, generate_prose, print_row, time_call
from chatagent import Chat, build_graph
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support.processes import run_postgres

COUNTER = itertools.count()
WRITER_SCRIPT = """
import sys, time
from chatagent import Chat

with Chat(sys.argv[1], model="echo") as chat:
    chat.thread().send("warm")
    print(flush=True)
    sys.stdin.readline()
    deadline, turn_count = time.monotonic() + 8, 0
    while time.monotonic() < deadline:
        chat.thread(f"{sys.argv[2]} {int(deadline - time.monotonic()) // 2}").send("hello")
        turn_count += 1
    print(turn_count)
"""


def create_graph_builder():
    def generate_reply(state):
        return {"messages": [AIMessage(generate_prose(next(COUNTER), 1000))]}

    return StateGraph(MessagesState).add_node("answer", generate_reply).add_edge(START, "answer")


def generate_history(message_count):
    message_specs = ((HumanMessage, 100), (AIMessage, 1000))
    return [
        message_class(generate_prose(position, character_count), id=str(position))
        for position, (message_class, character_count) in zip(
            range(message_count), itertools.cycle(message_specs)
        )
    ]


def create_database(server):
    """Create an empty database on `server` and return its URL."""
    with psycopg.connect(f"{server.url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE d{(number := next(COUNTER))}")
    return f"{server.url}/d{number}"


def measure_turn_overhead(url, message_count):
    """Time a turn in a `Thread` relative to the same graph on a bare `PostgresSaver`.

    The samples are interleaved, so that drift in the machine's speed affects all variants equally.
    """
    with (
        PostgresSaver.from_conn_string(url) as saver,
        Chat(url, graph=create_graph_builder()) as user_graph_chat,
        Chat(url, model="echo") as built_in_chat,
    ):
        bare_user_graph, threads = (
            create_graph_builder().compile(saver),
            [user_graph_chat.thread(), built_in_chat.thread()],
        )
        bare_user_graph.update_state(
            build_checkpoint_config(str(message_count)),
            {"messages": generate_history(message_count)},
            "answer",
        )
        bare_built_in_graph = build_graph("echo", saver, window=200, window_step=100)
        bare_built_in_graph.invoke(
            {"messages": [*generate_history(message_count), "first"]}, build_checkpoint_config("built-in")
        )
        for thread in threads:
            thread.send("first")
            thread.set("messages", generate_history(message_count))
        actions = [
            lambda: bare_user_graph.invoke(
                {"messages": [generate_prose(1, 100)]},
                build_checkpoint_config(str(message_count)),
                durability="sync",
            ),
            lambda: bare_built_in_graph.invoke(
                {"messages": [generate_prose(1, 100)]}, build_checkpoint_config("built-in"), durability="sync"
            ),
            *(lambda thread=thread: thread.send(generate_prose(1, 100)) for thread in threads),
        ]
        times = [[time_call(action, 1) for action in actions] for _ in range(16)][1:]
    medians = list(map(statistics.median, zip(*times, strict=True)))
    for label, bare_ms, thread_ms in zip(
        ("one node", "built-in graph"), medians[:2], medians[2:], strict=True
    ):
        print_row(
            f"{label} at {message_count:,} messages: bare, in a Thread",
            f"{bare_ms:.0f}, {thread_ms:.0f} ms: {thread_ms / bare_ms:.2f}×",
            "1.5×",
        )


def measure_concurrent_writers(url, writer_count, is_thread_shared):
    """Measure the total turns per second of `writer_count` processes that each send for 8 s."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    thread_names = [
        f"{writer_count} {'shared' if is_thread_shared else index}" for index in range(writer_count)
    ]
    processes = [
        subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, url, name], **pipes) for name in thread_names
    ]
    for process in processes:
        process.stdout.readline()
    start = time.monotonic()
    for process in processes:
        print(file=process.stdin, flush=True)
    turn_count = sum(int(process.stdout.readline()) for process in processes)
    rate = turn_count / (time.monotonic() - start)
    for process in processes:
        process.communicate()
    print_row(
        f"{writer_count} writers, on {'one thread' if is_thread_shared else 'separate threads'}",
        f"{rate:.0f} turns per second",
    )


def measure_external_store(label, db, saver, thread_count, long_turn_count):
    """Populate `db` through a stock saver, then time the read-only commands and the TUI on it."""
    graph = create_graph_builder().compile(saver)
    for index in range(thread_count):
        graph.invoke(
            {"messages": [generate_prose(index, 100)]},
            build_checkpoint_config(f"thread {index}"),
            durability="exit",
        )
    for index in range(long_turn_count):
        graph.invoke({"messages": [generate_prose(index, 100)]}, build_checkpoint_config("long"))
    for command in (["show"], ["log"], ["search", "walrus"], ["threads"]):
        arguments = [CHATAGENT, *command, "--db", db]
        elapsed_ms = time_call(
            lambda arguments=arguments: subprocess.run(arguments, check=True, capture_output=True), 3
        )
        print_row(
            f"{label}, {thread_count:,} threads and one of {2 * long_turn_count} messages: {command[0]}",
            f"{elapsed_ms:.0f} ms",
        )
    asyncio.run(measure_tui_refresh(label, db, graph))


async def measure_tui_refresh(label, db, graph):
    """Time opening the TUI on `db`, and its latency in displaying turns that `graph` writes."""
    from tests.support.tui_driver import launch_tui

    start = time.perf_counter()
    async with launch_tui(lambda: Chat(db, read_only_if_external=True)) as tui:
        open_seconds, latencies = time.perf_counter() - start, []
        for turn_index in range(7):
            await asyncio.sleep(1.6 + turn_index / 14)
            graph.invoke({"messages": [f"news {turn_index}"]}, build_checkpoint_config("long"))
            start = time.perf_counter()
            await tui.wait_until(
                lambda text=f"news {turn_index}": text == tui.app.session.snapshot.messages[-2].content
            )
            latencies.append(time.perf_counter() - start)
    print_row(
        f"{label}: TUI startup with timeline; max latency of a new turn",
        f"{open_seconds:.2f} s; {max(latencies):.2f} s",
    )


def main():
    with run_postgres(fsync=True) as server:
        for count in (200, 2000):
            measure_turn_overhead(create_database(server), count)
        url = create_database(server)
        for count, is_thread_shared in [(1, False), (4, False), (16, False), (4, True), (16, True)]:
            measure_concurrent_writers(url, count, is_thread_shared)
        with PostgresSaver.from_conn_string(url := create_database(server)) as saver:
            saver.setup()
            saver.conn.execute("SET synchronous_commit = off")
            measure_external_store("PostgreSQL", url, saver, 10_000, 250)
    with SqliteSaver.from_conn_string("stock.db") as saver:
        saver.conn.execute("PRAGMA synchronous = OFF")
        measure_external_store("stock SQLite", "stock.db", saver, 10_000, 250)
