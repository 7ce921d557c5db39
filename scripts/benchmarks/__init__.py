"""Helpers shared by the benchmark's parts: synthetic conversations, timing and reporting."""

import json
import random
import statistics
import subprocess
import sys
import time
from functools import cache
from itertools import accumulate, count
from pathlib import Path

from chatagent import Chat

CHATAGENT = str(Path(sys.executable).with_name("chatagent"))


@cache
def _build_vocabulary():
    """Return 30,000 synthetic words and their cumulative weights, which follow Zipf's law."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfwypvbgk", k=rng.randint(2, 9))) for _ in range(30_000)]
    return words, list(accumulate(1 / rank for rank in range(1, len(words) + 1)))


def generate_prose(seed, character_count):
    words, weights = _build_vocabulary()
    return " ".join(random.Random(seed).choices(words, cum_weights=weights, k=character_count // 4))[
        :character_count
    ]


def generate_markdown(seed):
    """Return about 1,000 characters of Markdown with a heading, a list, a code fence and a table."""
    text = generate_prose(seed, 800)
    return (
        f"## Part {seed}\n\n{text[:300]} **{text[300:320].strip()}** and `code`.\n\n"
        f"- {text[320:380]}\n- {text[380:440]}\n\n"
        f"```python\ndef step_{seed}(items):\n"
        f"    return [item * {seed} for item in items if item]  # keep\n```\n\n"
        f"| Name | Count |\n|---|--:|\n| first | {seed} |\n| second | 2 |\n\n{text[440:]}"
    )


def generate_conversation(message_count, seed=0):
    for message_seed in range(seed, seed + message_count):
        yield (
            {"role": "assistant", "content": generate_markdown(message_seed)}
            if (message_seed - seed) % 2
            else {"role": "user", "content": generate_prose(message_seed, 100)}
        )


def create_imported_database(name, message_count, thread_count=1):
    """Import synthetic threads into `name`.db and return its path. Each ends in the marker LASTWORD."""
    with Path(f"{name}.jsonl").open("w") as file:
        for thread_index in range(thread_count):
            messages = list(generate_conversation(message_count, thread_index * message_count))
            messages[-1]["content"] += " LASTWORD"
            print(json.dumps({"messages": messages}), file=file)
    with Chat(f"{name}.db") as chat:
        chat.import_from(f"{name}.jsonl")
    return f"{name}.db"


def create_sent_database(name, turn_count):
    """Send `turn_count` prompts to one thread in `name`.db and return its path.

    The thread has more checkpoints than an imported one, and each checkpoint has more data.
    """
    with Chat(f"{name}.db", model=create_fake_model(map(generate_markdown, count())), tools=False) as chat:
        chat.store.db.run_query("PRAGMA synchronous = OFF")
        thread = chat.thread()
        for turn_index in range(turn_count):
            thread.send(generate_prose(turn_index, 100))
    return f"{name}.db"


def create_fake_model(replies):
    from langchain_core.language_models import GenericFakeChatModel

    return GenericFakeChatModel(messages=replies, disable_streaming=True)


def time_command(*command, repeat_count=7):
    """Return the median wall time of `command` in milliseconds, including process startup."""
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True), repeat_count)


def time_call(action, repeat_count=1):
    """Return the median wall time of `repeat_count` calls of `action`, in milliseconds."""

    def time_one_call():
        start = time.perf_counter()
        action()
        return (time.perf_counter() - start) * 1000

    return statistics.median(time_one_call() for _ in range(repeat_count))


def print_row(label, result, target=""):
    print(f"{label:<61} {result}" + (f"   (target: {target})" if target else ""), flush=True)
