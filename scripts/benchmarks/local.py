"""Benchmark the default local model's time to first token in a thread that exceeds its window.

A pause after each turn simulates the user's reading and typing time.
"""

import statistics
import time

from benchmarks import print_row
from chatagent import Chat
from chatagent.events import Token

CITIES = "Lisbon Oslo Nairobi Quito Hanoi Perth Tunis Riga Lima Osaka Accra Porto Bergen Cusco Split".split()
PAUSE_SECONDS = 20


def main():
    with Chat("local.db", model="local") as chat:
        token_times, latencies = [], []
        thread = chat.thread(
            listener=lambda event: isinstance(event, Token) and token_times.append(time.monotonic())
        )
        for day, city in enumerate([*CITIES * 2, CITIES[0]]):
            token_times.clear()
            start = time.monotonic()
            thread.send(
                f"On day {day + 1} of the trip we reach {city} by the morning train, leave our bags at a "
                f"small hotel near the station, and walk to the old market of {city} for lunch. "
                "Suggest one thing to do next, in one sentence."
            )
            latencies += [token_times[0] - start] * bool(day)  # skip the first turn, which loads the model
            time.sleep(PAUSE_SECONDS)
        print_row(
            "time to first token, 30 turns",
            f"median {statistics.median(latencies):.2f} s, max {max(latencies):.2f} s",
            "1.75 s",
        )
        print_row("per turn", " ".join(f"{latency:.1f}" for latency in latencies))
        print_row("largest request", f"{thread.snapshot().state['peak_context']:,} tokens")
