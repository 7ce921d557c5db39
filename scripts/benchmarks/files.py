"""Benchmark import, erasure, image attachments and document retrieval."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import CHATAGENT, generate_conversation, generate_prose, print_row, time_call, time_command
from chatagent import Chat
from chatagent.agent.retrieval.documents import DocumentSource
from chatagent.agent.retrieval.source import RetrievalQuery
from chatagent.events import ignore_event

_PEAK_MEMORY_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write_chatgpt_export(path, conversation_count, message_count):
    """Write a synthetic ChatGPT export to `path` and return its formatted size."""
    with Path(path).open("w") as file:
        for conversation_index in range(conversation_count):
            mapping = {
                f"{conversation_index}-{position}": {
                    "parent": f"{conversation_index}-{position - 1}" if position else None,
                    "message": {
                        "author": {"role": message["role"]},
                        "create_time": 1.7e9 + position,
                        "content": {"parts": [message["content"] * 2]},
                    },
                }
                for position, message in enumerate(
                    generate_conversation(message_count, conversation_index % 50 * message_count)
                )
            }
            file.write(
                ("," if conversation_index else "[")
                + json.dumps(
                    {"id": str(conversation_index), "title": f"Chat {conversation_index}", "mapping": mapping}
                )
            )
        file.write("]")
    return f"{Path(path).stat().st_size / 1e6:,.0f} MB"


def measure_process(*arguments, program=CHATAGENT):
    """Run `program` and return its formatted wall time and peak memory.

    A small intermediate process starts it, because a child's `ru_maxrss` starts at its parent's.
    """
    start = time.monotonic()
    process = subprocess.run(
        [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, program, *arguments], check=True, capture_output=True
    )
    return f"{time.monotonic() - start:.1f} s, {int(process.stdout) / 1000:.0f} MB of memory"


def measure_erasure(db):
    """Return the formatted median times to search, forget and delete new 20-message threads in `db`."""
    times = {"forget": [], "delete": [], "next search": [], "CLI forget": [], "CLI delete": []}
    with Chat(db, model="echo") as chat:
        for thread_index in range(14):
            thread = chat.thread()
            for turn_index in range(10):
                thread.send(generate_prose(thread_index * 10 + turn_index, 500))
            times["next search"].append(time_call(lambda: chat.search("part")))
            if thread_index % 2:
                times["forget"].append(time_call(lambda thread=thread: thread.forget(3)))
                times["delete"].append(time_call(thread.delete))
            else:
                times["CLI forget"].append(
                    time_command(CHATAGENT, "forget", "3", "--yes", "--db", db, repeat_count=1)
                )
                times["CLI delete"].append(
                    time_command(CHATAGENT, "delete", "--yes", "--db", db, repeat_count=1)
                )
    return ", ".join(f"{name} {statistics.median(samples):.0f}" for name, samples in times.items()) + " ms"


def send_images(image_count, window):
    with Chat(f"images{image_count}-{window}.db", model="echo", window=window) as chat:
        thread = chat.thread("images")
        for _ in range(image_count):
            Path("photo.png").write_bytes(b"\x89PNG" + os.urandom(10**6))
            thread.send("What is this?", attach=["photo.png"])


def main():
    size = write_chatgpt_export("long.json", 1, 20_000)
    print_row(
        f"import one thread of 20,000 messages ({size})",
        measure_process("import", "long.json", "--db", "long.db"),
        "15 s",
    )
    print_row("forget a message in that thread", measure_process("forget", "3", "--yes", "--db", "long.db"))
    for conversation_count in (160, 1600, 4000):
        size, db = write_chatgpt_export("many.json", conversation_count, 100), f"many{conversation_count}.db"
        print_row(
            f"import {conversation_count:,} conversations ({size})",
            measure_process("import", "many.json", "--db", db),
            "500 MB",
        )
        print_row(
            f"a thread of 20 messages in a database of {Path(db).stat().st_size / 1e6:,.0f} MB",
            measure_erasure(db),
            "+50 ms",
        )
    with Chat(db) as chat:
        print_row(
            "forget --text in that database",
            f"{time_call(lambda: chat.forget_text('nowhere to be found')):,.0f} ms",
        )
        print_row(
            "VACUUM of that database", f"{time_call(lambda: chat.store.db.run_query('VACUUM')):,.0f} ms"
        )
    print_row("a thread of 20 messages in an empty database", measure_erasure("empty.db"))
    for image_count, window in ((10, 200), (100, 200), (100, 20)):
        script = f"from benchmarks.files import send_images; send_images({image_count}, {window})"
        print_row(
            f"send {image_count} images of 1 MB at a window of {window}",
            measure_process("-c", script, program=sys.executable),
        )
    with Chat("images100-200.db", model="echo") as chat:
        thread, initial_size = chat.thread("images"), Path(chat.config.db).stat().st_size
        edit_ms = time_call(lambda: thread.edit(1, os.urandom(4).hex()), 50)
    print_row(
        "50 edits of a message with an image",
        f"{edit_ms:.0f} ms each, "
        f"{(Path('images100-200.db').stat().st_size - initial_size) / 1e6:.2f} MB in total",
    )
    print_row("show 100 images", measure_process("show", "--db", "images100-200.db"))
    print_row("export 100 images", measure_process("export", "--format", "json", "--db", "images100-200.db"))

    os.environ["XDG_CACHE_HOME"] = str(Path.cwd())
    for document_count in (1000, 10_000):
        for document_index in range(document_count):
            path = Path(f"docs{document_count}/{document_index % 20}/{document_index}.md")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(
                "\n\n".join(generate_prose(document_index * 8 + offset, 500) for offset in range(8))
            )
        docs, questions = (
            DocumentSource(Path(f"docs{document_count}")),
            (generate_prose(10**6 + offset, 60) for offset in range(99)),
        )

        def search_documents(docs=docs, questions=questions):
            assert asyncio.run(docs.search(RetrievalQuery(next(questions), "", frozenset(), ignore_event)))

        print_row(
            f"{document_count:,} documents of 4 KB: indexing, then a query",
            f"{time_call(search_documents):,.0f} ms, {time_call(search_documents, 21):.0f} ms",
            "50 ms for 1,000",
        )
