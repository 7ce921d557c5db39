"""Benchmark CLI commands, including process startup, and the same operations through the Python API."""

import os
import sys

from benchmarks import (
    CHATAGENT,
    create_imported_database,
    create_sent_database,
    generate_prose,
    print_row,
    time_call,
    time_command,
)
from chatagent import Chat
from tests.support.provider_server import ProviderServer


def main():
    import_ms = time_command(sys.executable, "-c", "import langgraph.graph")
    print_row("import langgraph.graph", f"{import_ms:.0f} ms")
    print_row("--help", f"{time_command(CHATAGENT, '--help'):.0f} ms")
    many_threads_db = create_imported_database("many", 20, thread_count=5000)
    for command in (["threads"], ["search", generate_prose(5, 30).split()[1]], ["log"], ["show"]):
        elapsed_ms = time_command(CHATAGENT, *command, "--db", many_threads_db)
        print_row(
            f"{command[0]}, among 5,000 threads",
            f"{elapsed_ms:.0f} ms: {elapsed_ms / import_ms:.2f} of that import",
            "0.5",
        )
    with Chat(many_threads_db) as chat:
        words = generate_prose(7, 400).split()
        queries = [word[:prefix_length] for word in words[:30] for prefix_length in (1, 2, 3, 9)] + [
            " ".join(words[index : index + 3]) for index in range(30)
        ]
        times = sorted(time_call(lambda query=query: chat.search(query), 3) for query in queries)
        print_row(
            "search in 100,000 messages: median and max of 150 queries",
            f"{times[75]:.0f} ms, {times[-1]:.0f} ms",
            "50 ms",
        )

    with ProviderServer() as provider:
        os.environ.update(provider.environment)
        for model in ("echo", "openai:mock"):
            print_row(
                f"send, one shot, {model}",
                f"{time_command(CHATAGENT, 'send', 'hi', '--db', 'new.db', '--model', model):.0f} ms",
            )
        print_row(
            "import langgraph.graph, langchain_openai",
            f"{time_command(sys.executable, '-c', 'import langgraph.graph, langchain_openai'):.0f} ms",
        )
    dbs_by_label = {
        f"{length:,}": create_imported_database(f"long{length}", length) for length in (200, 2000, 20_000)
    }
    for length, db in (dbs_by_label | {"20,000 sent": create_sent_database("sent", 10_000)}).items():
        commands = [
            "show",
            "log --all",
            "diff @-1",
            "send -c hi",
            "edit 3 changed",
            "replay",
            "export --format json",
        ]
        times = [
            time_command(
                CHATAGENT,
                *command_line.split(),
                "--db",
                db,
                *["--model", "echo"] * (command_line[:4] in "send edit repl"),
            )
            for command_line in commands
        ]
        print_row(
            f"CLI at {length} messages",
            ", ".join(
                f"{command_line.split()[0]} {elapsed_ms:.0f}"
                for command_line, elapsed_ms in zip(commands, times, strict=True)
            )
            + " ms",
        )
        with Chat(db, model="echo") as chat:
            thread = chat.thread(chat.threads()[0].id)
            actions = {
                "send": lambda thread=thread: thread.send("hi"),
                "edit": lambda thread=thread: thread.edit(3, os.urandom(4).hex()),
                "replay": thread.replay,
                "diff": lambda thread=thread: thread.diff("@-1").entries,
                "inspect": lambda thread=thread: thread.inspect().to_json(),
                "undo": thread.undo,
                "search": lambda chat=chat: chat.search(generate_prose(7, 30).split()[1]),
            }
            print_row(
                f"Python at {length} messages",
                ", ".join(f"{name} {time_call(action, 9):.1f}" for name, action in actions.items()) + " ms",
            )
