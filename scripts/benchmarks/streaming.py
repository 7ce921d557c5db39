"""Benchmark the TUI's CPU usage while one long reply streams at 200 chunks per second."""

import os
from itertools import pairwise

from benchmarks import generate_markdown, generate_prose, print_row
from benchmarks.terminal import Terminal
from tests.support.provider_server import ProviderServer

REPLIES = {
    "mixed Markdown": "\n\n".join(map(generate_markdown, range(20))),
    "a 2,000-line code fence": "```python\n"
    + "".join(f"value_{n} = compute({n}, 'text')\n" for n in range(2000))
    + "```",
    "a 500-row table": "| a | b | c |\n|---|---|---|\n"
    + "".join(f"| {n} | {generate_prose(n, 20)} | x |\n" for n in range(500)),
    "a 100 KB paragraph": generate_prose(1, 100_000),
    "30,000 Chinese characters": "".join(chr(0x4E00 + n * 7 % 5000) for n in range(30_000)),
}


def split_into_chunks(text, chunk_count):
    """Split `text` into `chunk_count` chunks, and append a chunk with the marker LASTWORD."""
    return [
        text[len(text) * index // chunk_count : len(text) * (index + 1) // chunk_count]
        for index in range(chunk_count)
    ] + ["\n\nLASTWORD"]


def main():
    with ProviderServer() as provider:
        os.environ.update(provider.environment)
        for index, (name, text) in enumerate(
            [*REPLIES.items(), ("5,000 chunks at once", REPLIES["mixed Markdown"])]
        ):
            with Terminal(f"stream{index}.db", "openai:mock") as terminal:
                terminal.wait_for_text("end a message")
                terminal.wait_for_warm_up()
                is_paced = name in REPLIES
                provider.delay, provider.script = (
                    0.005 * is_paced,
                    [split_into_chunks(text, 2000 if is_paced else 5000)],
                )
                start, cpu_seconds = terminal.type_keys("go\r"), [terminal.get_cpu_seconds()]
                for quarter in range(1, 5) if is_paced else ():
                    terminal.read_until(start + 2.45 * quarter)
                    cpu_seconds.append(terminal.get_cpu_seconds())
                end = terminal.wait_for_text("LASTWORD")
                utilization = ", ".join(
                    f"{(after - before) / 2.45:.0%}" for before, after in pairwise(cpu_seconds)
                )
                lag = end - provider.arrival_times[-1] - 10 * is_paced
                print_row(
                    name,
                    f"{utilization} of a core by quarter; " * is_paced
                    + f"fully rendered {lag:.2f} s after the last chunk",
                    "flat",
                )
