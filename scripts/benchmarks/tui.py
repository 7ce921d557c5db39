"""Benchmark startup, navigation and sending in the TUI, on a pseudo-terminal."""

import os
import random
import statistics
import time

from benchmarks import create_imported_database, generate_markdown, print_row
from benchmarks.terminal import Terminal
from chatagent import Chat
from tests.support.provider_server import ProviderServer

UP, DOWN, RIGHT, LEFT, HOME, END, PAGE_UP = (f"\x1b[{code}" for code in ("A", "B", "C", "D", "H", "F", "5~"))
ESCAPE, CTRL_T, F4 = "\x1b", "\x14", "\x1bOS"


def time_startup(db, text):
    """Return the median milliseconds from starting the TUI on `db` until it displays `text`."""

    def time_one_startup():
        with Terminal(db) as terminal:
            return (terminal.wait_for_text(text) - terminal.start_time) * 1000

    return statistics.median(time_one_startup() for _ in range(7))


def format_medians(**samples):
    return (
        ", ".join(
            f"{name.replace('_', ' ')} {statistics.median(times):.0f}" for name, times in samples.items()
        )
        + " ms"
    )


def measure_navigation(db):
    with Terminal(db) as terminal:
        terminal.wait_for_text("LASTWORD")
        terminal.wait_for_warm_up()
        terminal.time_key_response(UP)
        return format_medians(
            page=[terminal.time_key_response(PAGE_UP) for _ in range(9)],
            jump=[terminal.time_key_response(key) for key in (HOME, END) * 4],
            resize=[terminal.time_resize(141 + offset, 40) for offset in range(9)],
            theme=[terminal.time_key_response(F4) for _ in range(8)],
        )


def measure_branch_navigation():
    db, rng = create_imported_database("branched", 2000), random.Random(0)
    with Chat(db, model="echo") as chat:
        thread = chat.thread(chat.threads()[0].id)
        base_checkpoint_id = thread.head
        for branch_index in range(199):
            thread.edit(
                1999 if branch_index > 185 else rng.randrange(1, 2000, 2),
                f"branch {branch_index}",
                regenerate=True,
                at=base_checkpoint_id,
            )
    with Terminal(db) as terminal:
        terminal.wait_for_text("branch 198")
        terminal.wait_for_warm_up()
        terminal.time_key_response(UP + UP)
        version_times = [terminal.time_key_response(LEFT) for _ in range(9)]
        terminal.time_key_response(CTRL_T)
        timeline_times, diff_times = [], []
        for _ in range(9):
            terminal.time_key_response(PAGE_UP)
            timeline_times.append(terminal.time_key_response(UP))
            diff_times.append(terminal.time_key_response("d"))
            terminal.time_key_response("q")
        return format_medians(timeline=timeline_times, version=version_times, diff=diff_times)


def measure_sending(provider, db):
    with Terminal(db, "openai:mock") as terminal:
        terminal.wait_for_text("LASTWORD")
        terminal.wait_for_warm_up()
        request_latencies, edit_latencies = [], []
        for _ in range(11):
            terminal.time_key_response("hello")
            start = terminal.type_keys("\r")
            terminal.wait_until_idle(0.4)
            request_latencies.append((provider.arrival_times[-1] - start) * 1000)
        terminal.time_key_response(UP)
        for _ in range(9):
            terminal.time_key_response("e")
            terminal.time_key_response("x")
            start = terminal.type_keys("\r")
            edit_latencies.append((terminal.wait_for_text("upserted") - start) * 1000)
            terminal.wait_until_idle()
        print_row(
            "at 2,000 messages, after warm-up",
            format_medians(Enter_to_request=request_latencies, edit_on_screen=edit_latencies),
            "30 ms",
        )

        terminal.time_key_response(ESCAPE)
        initial_cpu_seconds = terminal.get_cpu_seconds()
        time.sleep(20)
        print_row("idle", f"{(terminal.get_cpu_seconds() - initial_cpu_seconds) / 20:.2%} of a core", "1%")

    with Terminal(db, "openai:mock") as terminal:
        terminal.wait_for_text("end a message")
        terminal.wait_for_warm_up()
        memory_samples = []
        for turn_index in range(1001):
            provider.script = [[generate_markdown(turn_index), f"\n\nEND{turn_index}."]]
            terminal.type_keys(f"turn {turn_index}\r")
            terminal.wait_for_text(f"END{turn_index}.")
            provider.requests.clear()
            if turn_index in (0, 100, 500, 1000):
                memory_samples.append(
                    f"{terminal.process.memory_info().rss / 1e6:.0f} MB after {turn_index:,}"
                )
        print_row("memory over 1,000 turns of 1 KB", ", ".join(memory_samples), "15 MB more")


def main():
    dbs = {
        message_count: create_imported_database(f"long{message_count}", message_count)
        for message_count in (200, 2000, 20_000)
    }
    startup_times = {message_count: time_startup(db, "LASTWORD") for message_count, db in dbs.items()}
    formatted_times = ", ".join(f"{elapsed_ms:.0f}" for elapsed_ms in startup_times.values())
    print_row(
        "open 200, 2,000 and 20,000 messages",
        f"{formatted_times} ms: {startup_times[20_000] / startup_times[200]:.2f}x",
        "1.5x",
    )
    empty_db_ms, many_threads_ms = (
        time_startup("empty.db", "end a message"),
        time_startup(create_imported_database("many", 2, thread_count=5000), "end a message"),
    )
    print_row(
        "start with no threads, and with 5,000",
        f"{empty_db_ms:.0f}, {many_threads_ms:.0f} ms: {many_threads_ms / empty_db_ms:.2f}x",
        "1.2x",
    )
    for message_count in (200, 20_000):
        print_row(
            f"navigation in {message_count:,} messages", measure_navigation(dbs[message_count]), "50 ms"
        )
    print_row("2,000 messages and 200 branches", measure_branch_navigation(), "50 ms")
    with ProviderServer() as provider:
        os.environ.update(provider.environment)
        measure_sending(provider, dbs[2000])
