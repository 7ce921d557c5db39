"""Benchmark a long thread's input cost with prompt prefix caching, and the latency that memory adds."""

import json
import os
import statistics
from itertools import pairwise
from pathlib import Path

from benchmarks import create_imported_database, generate_markdown, generate_prose, print_row, time_call
from chatagent import Chat
from chatagent.models.specs import LOCAL_MODELS
from chatagent.records import NOTES_END
from chatagent.text import count_common_prefix
from tests.support import real_servers
from tests.support.provider_server import ProviderServer

TURN_COUNT, WINDOW_SIZE = 200, 40
CACHED_PRICE, UNCACHED_PRICE = 0.1, 1.25
OPTIONS = {
    "sliding": {"window_step": 1},
    "in steps": {},
    "in steps, with --docs": {"docs": "docs"},
    "in steps, with --summary": {"summary": True},
    "in steps, with --memory": {"memory": True},
    "sliding, in a context of 4,096": {"window_step": 1, "context": 4096},
    "in steps, in a context of 4,096": {"context": 4096},
}


def serialize_request(request):
    """Serialize `request` in the order in which a model processes it: tools, then messages."""
    return json.dumps([request.get("tools"), request["messages"]], ensure_ascii=False)


def measure_request_costs():
    """Estimate the input cost of each of `OPTIONS` from the requests that the mock provider receives."""
    Path("docs").mkdir()
    for document_index in range(50):
        Path(f"docs/{document_index}.md").write_text(generate_markdown(10_000 + document_index))
    baseline = None
    for name, options in OPTIONS.items():
        with ProviderServer() as provider:
            os.environ.update(provider.environment)
            provider.transform_prompt = lambda text: generate_markdown(len(text) + sum(text.encode()) % 1000)
            with Chat("wire.db", model="openai:mock", window=WINDOW_SIZE, **options) as chat:
                thread = chat.thread()
                for turn_index in range(TURN_COUNT):
                    thread.send(generate_prose(turn_index, 100))
        turn_requests = [request for request in provider.requests if request.get("tools")]
        texts = list(map(serialize_request, turn_requests))
        cached_length = sum(count_common_prefix(*pair) for pair in pairwise(texts))
        total_length = sum(map(len, texts))
        notes_length = sum(
            len(json.dumps("".join(request["messages"][-1]["content"].rpartition(NOTES_END)[:2]))) - 2
            for request in turn_requests
        )
        extra_length = notes_length + sum(
            len(serialize_request(request)) for request in provider.requests if not request.get("tools")
        )
        cost = cached_length * CACHED_PRICE + (total_length - notes_length - cached_length) * UNCACHED_PRICE
        mean_window_size = statistics.mean(
            sum(message["role"] != "system" for message in request["messages"]) for request in turn_requests
        )
        baseline = (cost, mean_window_size) if name.startswith("sliding") else baseline
        ratio = cost / baseline[0]
        print_row(
            name,
            f"{cached_length / (total_length - notes_length):.1%} cached prefix; {ratio:.3f}× sliding; "
            f"{mean_window_size:.1f} messages in window, "
            f"{ratio * baseline[1] / mean_window_size:.3f}× per message"
            + f"; retrieval and summary +{extra_length * UNCACHED_PRICE / baseline[0]:.3f}"
            * bool(extra_length),
            "85%; 0.25×" * (name == "in steps"),
        )


def measure_llama_cpp_cache():
    """Report the cached input tokens that a llama.cpp server counts, with a sliding and a stepped window."""
    model_path = LOCAL_MODELS["135m"].path
    if not (model_path.exists() and real_servers.SERVERS_DIRECTORY.exists()):
        return print_row(
            "llama.cpp token counts", "skipped: run scripts/install-servers and scripts/test first"
        )
    baseline_cost = None
    for name in ("sliding", "in steps"):
        with real_servers.run_llama_cpp(model_path, context_size=4096) as url:
            providers = {"llama": {"url": f"{url}/v1"}}
            options = {"window": WINDOW_SIZE, "tools": False, "max_tokens": 8, **OPTIONS[name]}
            with Chat("real.db", model="llama:smol", providers=providers, **options) as chat:
                thread = chat.thread()
                usages = [
                    thread.send(f"Say something about {turn_index}.").messages[-1].usage
                    for turn_index in range(TURN_COUNT)
                ]
        input_tokens, cached_tokens = (
            sum(usage.input for usage in usages),
            sum(usage.cached for usage in usages),
        )
        cost = cached_tokens * CACHED_PRICE + (input_tokens - cached_tokens) * UNCACHED_PRICE
        baseline_cost = baseline_cost or cost
        print_row(
            f"llama.cpp token counts, {name}",
            f"{cached_tokens:,} of {input_tokens:,} cached ({cached_tokens / input_tokens:.1%}); "
            f"{cost / baseline_cost:.3f}×",
        )
    return None


def measure_memory_latency():
    for message_count in (200, 2000, 20_000):
        with Chat(create_imported_database(f"memory{message_count}", message_count), model="echo") as chat:
            thread, prompts = (
                chat.open_thread(chat.resolve_thread_id(None)),
                (generate_prose(-seed, 100) for seed in range(1, 999)),
            )
            first_turn_ms = time_call(lambda: thread.send(next(prompts), memory=True))  # noqa: B023
            times = {False: [], True: []}
            for has_memory in [True, False] * 3:  # interleaved, because the machine's speed may drift
                thread.send(next(prompts), memory=has_memory)
                times[has_memory] += [time_call(lambda: thread.send(next(prompts))) for _ in range(7)]  # noqa: B023
            off_ms, on_ms = map(statistics.median, times.values())
            result = (
                f"{off_ms:.0f} ms per turn, {on_ms - off_ms:+.0f} with memory; "
                f"first turn, with indexing, {first_turn_ms:,.0f}"
            )
            print_row(f"memory at {message_count:,} messages", result, "+30" * (message_count == 20_000))


def main():
    measure_request_costs()
    measure_memory_latency()
    measure_llama_cpp_cache()
