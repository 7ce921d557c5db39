"""Benchmark a turn on each saver, with the same graph, `durability="sync"` and SQLite's default syncing."""

import gc
import sqlite3
import statistics
import time
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages

from benchmarks import create_fake_model, create_imported_database, generate_prose, print_row, time_call
from chatagent import Chat, CompactSqliteSaver
from chatagent.storage.checkpoint_copy import build_checkpoint_config

THREAD_CONFIG = build_checkpoint_config("t")
REPLY_TEXT = generate_prose(0, 990)
COUNTER = count()


class DeltaState(TypedDict):
    messages: Annotated[
        list,
        DeltaChannel(
            lambda current, writes: add_messages(current, [message for write in writes for message in write]),
            snapshot_frequency=100,
        ),
    ]


class NullSaver(BaseCheckpointSaver):
    """A saver that holds only the latest checkpoint, in memory, to measure LangGraph's own cost per turn."""

    latest, conn = None, sqlite3.connect(":memory:")

    @classmethod
    def from_conn_string(cls, name):
        return nullcontext(cls())

    def get_tuple(self, config):
        return self.latest and self.latest._replace(checkpoint=copy_checkpoint(self.latest.checkpoint))

    def put(self, config, checkpoint, metadata, new_versions):
        self.latest = CheckpointTuple(
            build_checkpoint_config("t", checkpoint["id"]), checkpoint, metadata, None, []
        )
        return self.latest.config

    def put_writes(self, *arguments):
        pass


def create_prompt(kind="plain"):
    return HumanMessage(generate_prose(number := next(COUNTER), 100), id=f"{number:036}", name=kind)


def create_reply():
    return AIMessage(f"{(number := next(COUNTER)):010}{REPLY_TEXT}", id=f"{number:036}")


def create_tool_round():
    call = {"name": "lookup", "args": {"query": generate_prose(1, 40)}, "id": str(next(COUNTER))}
    return [AIMessage("", tool_calls=[call]), ToolMessage(generate_prose(2, 200), tool_call_id=call["id"])]


def generate_reply(state):
    return {
        "messages": [*(create_tool_round() if state["messages"][-1].name == "tools" else ()), create_reply()]
    }


def get_used_bytes(connection):
    page_count, free_page_count, page_size = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (page_count - free_page_count) * page_size


def measure_saver(open_saver, state_schema, message_count, is_mixed, turn_count):
    """Return (milliseconds, kilobytes stored) per turn, on a thread of `message_count` messages.

    If `is_mixed`, the turns cycle through: tool call, plain turn, edit plus plain turn, fork.
    """
    Path("turns.db").unlink(missing_ok=True)
    with open_saver("turns.db") as saver:
        graph = (
            StateGraph(state_schema)
            .add_node("answer", generate_reply)
            .add_edge(START, "answer")
            .compile(saver)
        )
        history = []
        while len(history) < message_count:
            history += [
                create_prompt(),
                *(create_tool_round() if is_mixed and len(history) % 5 == 0 else ()),
                create_reply(),
            ]
        message_to_edit = history[2]
        graph.update_state(THREAD_CONFIG, {"messages": history}, "answer")
        del history
        graph.invoke({"messages": [create_prompt()]}, THREAD_CONFIG, durability="sync")
        gc.collect()
        initial_bytes, times, fork_config = get_used_bytes(saver.conn), [], THREAD_CONFIG
        for turn_index in range(turn_count):
            turn_kind, config = turn_index % 4 if is_mixed else 1, THREAD_CONFIG
            start = time.perf_counter()
            if turn_kind == 2:
                fork_config = graph.update_state(
                    THREAD_CONFIG,
                    {"messages": [message_to_edit.model_copy(update={"content": f"edit {turn_index}"})]},
                    "answer",
                )
            elif turn_kind == 3:
                config = fork_config
            graph.invoke(
                {"messages": [create_prompt("tools" if turn_kind == 0 else "plain")]},
                config,
                durability="sync",
            )
            times.append((time.perf_counter() - start) * 1000)
        cycle_means = [statistics.mean(times[index : index + 4]) for index in range(0, turn_count, 4)]
        stored_bytes = get_used_bytes(saver.conn) - initial_bytes
        return statistics.median(cycle_means), stored_bytes / turn_count / 1000


def measure_app_turn(message_count):
    """Return (milliseconds per `Thread.send`, kilobytes per send, milliseconds per `NullSaver` turn)."""
    floor_ms, _ = measure_saver(NullSaver.from_conn_string, MessagesState, message_count, False, 40)
    model = create_fake_model(create_reply().content for _ in count())
    with Chat(
        create_imported_database(f"app{message_count}", message_count), model=model, tools=False
    ) as chat:
        thread = chat.thread(chat.threads()[0].id)
        thread.send("warm")
        initial_bytes = get_used_bytes(chat.store.db.connection)
        turn_ms = time_call(lambda: thread.send(generate_prose(next(COUNTER), 100)), 100)
        chat.search("index")
        return turn_ms, (get_used_bytes(chat.store.db.connection) - initial_bytes) / 100 / 1000, floor_ms


def measure_history_listing(turn_count):
    """Return the milliseconds to list the history of 500 stock turns and of `turn_count` compact turns."""
    timings = {}
    for saver_class in (SqliteSaver, CompactSqliteSaver):
        db = f"{saver_class.__name__}{turn_count}.db"
        with saver_class.from_conn_string(db) as saver:
            graph = (
                StateGraph(MessagesState)
                .add_node("answer", generate_reply)
                .add_edge(START, "answer")
                .compile(saver)
            )
            for _ in range(500 if saver_class is SqliteSaver else turn_count):
                graph.invoke({"messages": [create_prompt()]}, THREAD_CONFIG)
            if saver_class is SqliteSaver:
                timings["stock"] = time_call(lambda graph=graph: list(graph.get_state_history(THREAD_CONFIG)))
    # The stock saver is quadratic: 2,000 turns would take 16 times as long and need a 9 GB file.
    with Chat(db) as chat:
        return timings["stock"], time_call(lambda: chat.history("t").log(all=True), 5)


def main():
    savers = {
        "stock": (SqliteSaver.from_conn_string, MessagesState),
        "delta": (SqliteSaver.from_conn_string, DeltaState),
        "compact": (CompactSqliteSaver.from_conn_string, MessagesState),
        "compact unwatched": (
            partial(CompactSqliteSaver.from_conn_string, watch_messages=False),
            MessagesState,
        ),
        "floor": (NullSaver.from_conn_string, MessagesState),
    }
    for is_mixed in (False, True):
        for message_count, target in ((20, "1x"), (200, ""), (2000, ""), (20_000, "")):
            turn_count, round_count = {20: (12, 15), 20_000: (12, 3)}.get(message_count, (40, 5))
            results_by_saver = {name: [] for name in savers if not (is_mixed and name == "floor")}
            for _ in range(round_count):  # interleaved, because the machine's speed may drift
                for name, results in results_by_saver.items():
                    results.append(measure_saver(*savers[name], message_count, is_mixed, turn_count))
            ms_by_saver, kb_by_saver = (
                {
                    name: statistics.median(result[field_index] for result in results)
                    for name, results in results_by_saver.items()
                }
                for field_index in (0, 1)
            )
            best_stock_ms = min(ms_by_saver["stock"], ms_by_saver["delta"])
            print_row(
                f"{'mixed' if is_mixed else 'plain'} turn at {message_count:,} messages",
                ", ".join(f"{name} {elapsed_ms:.1f}" for name, elapsed_ms in ms_by_saver.items()) + " ms",
            )
            print_row("  compact vs. stock", f"{ms_by_saver['stock'] / ms_by_saver['compact']:.1f}x")
            print_row(
                "  vs. the faster of stock and delta",
                ", ".join(
                    f"{name} {best_stock_ms / ms_by_saver[name]:.1f}x" for name in list(ms_by_saver)[2:]
                ),
                target,
            )
            print_row(
                "  stored",
                ", ".join(f"{name} {kb_by_saver[name]:,.1f}" for name in list(kb_by_saver)[:3]) + " KB",
                "8 KB",
            )
    for message_count in (20, 2000, 20_000):
        print_row(
            f"end-to-end turn at {message_count:,} messages",
            "{:.1f} ms {:.1f} KB; floor {:.1f} ms".format(*measure_app_turn(message_count)),
            "12 KB; 2.5x the floor at 20,000",
        )
    stock_ms, compact_ms = measure_history_listing(2000)
    print_row(
        "listing: stock history of 500 turns, compact tree of 2,000",
        f"{stock_ms:,.0f} ms, {compact_ms:.0f} ms: {stock_ms / compact_ms:.0f}x",
        "50x",
    )
