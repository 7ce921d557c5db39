"""Benchmark model comparison, cherry-picking, stale reply detection and file restoration."""

import os
import statistics
import time
from pathlib import Path

from benchmarks import (
    CHATAGENT,
    create_imported_database,
    generate_markdown,
    generate_prose,
    print_row,
    time_call,
    time_command,
)
from benchmarks.streaming import split_into_chunks
from benchmarks.terminal import Terminal
from chatagent import Chat
from tests.support.provider_server import ProviderServer
from tests.support.scripted_model import ScriptedModel, build_tool_call_prompt

MODELS = ["openai:mock", "openai:second", "anthropic:third", "ollama:fourth"]
F9 = "\x1b[20~"


def time_cli(*arguments, repeat_count=3):
    return time_command(CHATAGENT, *map(str, arguments), repeat_count=repeat_count)


def measure_compare(provider, message_count):
    """Time `compare` on four models relative to one. Each reply streams for 5 s, at 50 chunks per second."""
    db, reply = (
        create_imported_database(f"compared{message_count}", message_count),
        split_into_chunks("\n\n".join(map(generate_markdown, range(3))), 250),
    )
    provider.delay, provider.script = 0.02, [reply] * 200
    with Chat(db) as chat:
        thread = chat.thread(chat.threads()[0].id)
        thread.compare("warm up", models=MODELS)
        single_model_ms = time_call(lambda: thread.send("hi", model=MODELS[0]))
        four_models_ms = time_call(lambda: thread.compare("hi", models=MODELS))
    flags = [argument for model in MODELS for argument in ("--model", model)]
    cli_send_ms = time_cli("send", "-c", "hi", "--db", db, "--model", MODELS[2], repeat_count=1)
    cli_compare_ms = time_cli("compare", "-c", "hi", "--db", db, *flags, repeat_count=1)
    result = f"Python {four_models_ms / single_model_ms:.2f}x, CLI {cli_compare_ms / cli_send_ms:.2f}x"
    with Terminal(db, MODELS[0]) as terminal:
        terminal.wait_for_text("LASTWORD")
        terminal.wait_for_warm_up()
        for attempt in range(2):  # the first attempt imports the provider SDKs
            terminal.time_key_response(f"hi{F9}")
            for model in MODELS[1:] * (not attempt):
                terminal.time_key_response(f"{model}\t")
            start = terminal.type_keys("\r")
            terminal.read_until(start + 3)
            echo_latencies = [
                (lambda typed_at, key=key: terminal.wait_for_text(key) - typed_at)(terminal.type_keys(key))
                for key in "ÀÁÂÃÄ"
            ]
            tui_compare_ms = (terminal.wait_for_text("Your next message") - start) * 1000
            terminal.time_key_response("\x7f" * 5)
        result += (
            f", TUI {tui_compare_ms / single_model_ms:.2f}x, "
            f"key echo latency {statistics.median(echo_latencies) * 1000:.0f} ms"
        )
    print_row(f"four models vs. one, at {message_count:,} messages", result, "1.2x")


def measure_pick_and_staleness(message_count):
    """Time `pick`, and the display of a thread in which 20 edits have made most replies stale."""
    db = create_imported_database(f"picked{message_count}", message_count)
    show_ms = time_cli("show", "--db", db)
    with Chat(db, model="echo") as chat:
        thread = chat.thread(chat.threads()[0].id)
        side_checkpoint_id = thread.send("aside").after.checkpoint
        thread.undo()
        pick_ms = time_call(lambda: (thread.pick("last", side_checkpoint_id), thread.undo()), 5)
        for message_number in range(1, message_count, message_count // 20):
            thread.edit(message_number, f"edit {message_number}")
    result = (
        f"pick {pick_ms:.0f} ms; show {show_ms:.0f} ms, and {time_cli('show', '--db', db):.0f} after 20 edits"
    )
    with Terminal(db) as terminal:
        result += f"; TUI startup {(terminal.wait_for_text('LASTWORD') - terminal.start_time) * 1000:.0f} ms"
        terminal.wait_for_warm_up()
        terminal.time_key_response("\x1b[A")
        start = terminal.type_keys("\x1b[H")
        result += f", jump to start {(terminal.wait_for_text('stale') - start) * 1000:.0f}"
    print_row(f"at {message_count:,} messages", result)


def measure_restore(write_count, message_count):
    """Time restoring the workspace after `write_count` writes. Each 10 KB file is written five times."""
    (workspace := Path(f"workspace{write_count}").resolve()).mkdir()
    db, turn_times = create_imported_database(f"written{write_count}", message_count), []
    with Chat(db, model=ScriptedModel(), workspace=workspace, allow=["write_file"], window=2) as chat:
        thread = chat.thread(chat.threads()[0].id)
        initial_checkpoint_id = thread.head
        for write_index in range(write_count):
            arguments = {
                "path": f"{write_index % (write_count // 5)}.txt",
                "content": generate_prose(write_index, 10_000),
            }
            start_time = time.perf_counter()
            thread.send(build_tool_call_prompt(("write_file", arguments)))
            turn_times.append((time.perf_counter() - start_time) * 1000)
        plan_ms = time_call(lambda: thread.plan_to_restore(initial_checkpoint_id), 3)
        restore_ms, undo_ms = time_call(lambda: thread.restore(initial_checkpoint_id)), time_call(thread.undo)
    cli_ms = time_cli(
        "restore", initial_checkpoint_id, "--db", db, "--workspace", workspace, "--yes", repeat_count=1
    )
    result = f"turn {statistics.median(turn_times[-9:]):.0f}, plan {plan_ms:.0f}, restore {restore_ms:.0f}"
    print_row(
        f"{write_count:,} writes after {message_count:,} messages",
        f"{result}, undo {undo_ms:.0f}, CLI {cli_ms:.0f} ms",
    )


def main():
    with ProviderServer() as provider:
        os.environ.update(provider.environment)
        for message_count in (200, 20_000):
            measure_compare(provider, message_count)
    for message_count in (2000, 20_000):
        measure_pick_and_staleness(message_count)
    for write_count, message_count in ((50, 2000), (500, 20_000)):
        measure_restore(write_count, message_count)
