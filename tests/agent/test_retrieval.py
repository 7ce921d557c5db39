"""Tests of the retrieval sources (documents, recall and web search) and of the conversation summary."""

import asyncio
import random
import shutil

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from chatagent import Chat, build_graph
from chatagent.agent.retrieval.source import RetrievalResult
from chatagent.demo.sample import DATA_DIRECTORY
from chatagent.events import Notice
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support.pdf import build_pdf
from tests.support.scripted_model import build_tool_call_prompt, get_texts


def get_cited_sources(change):
    return change.messages[-1].metadata.get("sources", [])


class DelayedSource:
    """A retrieval source that waits on `barrier`, then sleeps for `delay` seconds before it returns.

    Sources that share a barrier time out unless they run concurrently. One named "broken" raises `OSError`.
    """

    def __init__(self, name, delay, barrier, timeout=20):
        self.name, self.delay, self.barrier, self.timeout = name, delay, barrier, timeout

    async def search(self, query):
        await self.barrier.wait()
        await asyncio.sleep(self.delay)
        if self.name == "broken":
            raise OSError("it is down")
        return [RetrievalResult(f"{self.name}{index}", query.text) for index in range(2)]


@pytest.mark.parametrize("seed", range(5))
def test_sources_run_concurrently_and_merge_in_deterministic_order(model, seed):
    rng, barrier = random.Random(seed), asyncio.Barrier(3)
    graph = build_graph(
        model, InMemorySaver(), sources=[DelayedSource(name, rng.uniform(0, 0.03), barrier) for name in "zam"]
    )
    for query in ("first", "second"):
        state = graph.invoke({"messages": [query]}, build_checkpoint_config("t"))
        assert [(result["origin"], result["text"]) for result in state["results"]] == [
            (f"{source_name}{index}", query) for source_name in "zam" for index in (0, 1)
        ]
    assert len(model.requests) == 2


async def test_source_failure_or_timeout_is_reported_without_affecting_other_sources(model):
    barrier = asyncio.Barrier(1)
    graph = build_graph(
        model,
        sources=[
            DelayedSource("broken", 0, barrier),
            DelayedSource("late", 99, barrier, 0.01),
            DelayedSource("good", 0, barrier),
        ],
    )
    state = await graph.ainvoke({"messages": ["q"]})
    assert state["source_status"] == {
        "broken": "failed: OSError: it is down",
        "late": "timed out",
        "good": "found 2",
    }
    assert state["messages"][-1].response_metadata["sources"] == ["good0", "good1"]


@pytest.fixture
def documents_directory(home):
    return shutil.copytree(DATA_DIRECTORY / "documents", home / "documents")


@pytest.mark.parametrize(
    ("query", "expected_file"),
    [
        ("When do the supplies come by boat?", "lighthouse.md"),
        ("How often are lemons watered?", "greenhouse.txt"),
        ("Где хранится редкая рукопись?", "library.ru.md"),
        ("绿茶要用多少度的水？", "teahouse.zh.md"),
    ],
)
def test_query_retrieves_matching_document(model, documents_directory, query, expected_file):
    with Chat(model=model, docs=documents_directory) as chat:
        assert get_cited_sources(chat.thread().send(query))[0] == expected_file
    assert (documents_directory / expected_file).read_text().splitlines()[-1] in model.requests[0][-1].text


def test_document_index_is_refreshed_and_unreadable_files_are_reported(model, documents_directory, home):
    (home / "private.md").write_text("walrus secrets")
    (documents_directory / "link.md").symlink_to(home / "private.md")
    (documents_directory / "broken.pdf").write_text("not a PDF")
    (documents_directory / "latin.txt").write_bytes("walrus café".encode("latin-1"))
    (documents_directory / "paper.pdf").write_bytes(build_pdf("The walrus sleeps at noon"))
    events = []
    with Chat(model=model, docs=documents_directory) as chat:
        thread = chat.thread(listener=events.append)
        assert get_cited_sources(thread.send("walrus")) == ["paper.pdf"]
        (documents_directory / "paper.pdf").unlink()
        (documents_directory / "greenhouse.txt").write_text("A walrus moved in.")
        assert get_cited_sources(thread.send("walrus")) == ["greenhouse.txt"]
        assert get_cited_sources(thread.send("tomatoes")) == []
    notices = [event.text for event in events if isinstance(event, Notice)]
    assert [sum(name in notice for notice in notices) for name in ("link.md", "broken.pdf", "latin.txt")] == [
        1,
        1,
        1,
    ]


def test_results_are_cleared_when_source_is_disabled(model, documents_directory):
    with Chat(model=model, docs=documents_directory) as chat:
        chat.thread("t").send("fog horn")
    with Chat(model=model) as chat:
        assert chat.thread("t").send("fog horn").after.state["results"] == []
    assert model.requests[-1][0].type == "human"


def test_recall_finds_current_branches_only(model):
    with Chat(model=model, recall=True, window=2) as chat:
        earlier_thread = chat.thread()
        earlier_thread.send("my locker code is 1111")
        earlier_thread.edit(1, "my locker code is 2222", regenerate=True)
        thread = chat.thread()
        thread.send("my bicycle is green")
        thread.send("what are my locker code and bicycle?")
    recalled = model.requests[-1][-1].text
    assert ("2222" in recalled, "green" in recalled, "1111" in recalled) == (True, True, False)


def test_web_source_queries_searxng_and_tolerates_http_403(provider, model):
    events = []
    with Chat(model=model, web=provider.url) as chat:
        thread = chat.thread(listener=events.append)
        assert get_cited_sources(thread.send("!!g tides & moons")) == [
            f"https://example.org/{index}" for index in range(3)
        ]
        provider.search_status = 403
        assert thread.send("again").reply == "re: again"
    assert provider.search_queries[0] == {"q": "g tides & moons", "format": "json"}
    assert "search.formats" in next(event.text for event in events if isinstance(event, Notice))


def test_summary_request_includes_tool_calls_and_attachments(model, home):
    (home / "minutes.txt").write_text("we agreed")
    with Chat(model=model, summary=True, window=2) as chat:
        thread = chat.thread()
        thread.send("read", attach=[home / "minutes.txt"])
        thread.send(build_tool_call_prompt(("calculator", {"expression": "6*7"})))
        summary = thread.send("next").after.summary
    assert "user: read [attached minutes.txt]" in summary
    assert "assistant: [called calculator with {'expression': '6*7'}]\ntool: 42" in summary


def test_summary_covers_trimmed_messages_and_is_invalidated_by_editing_them(model):
    with Chat(model=model, summary=True, window=2) as chat:
        thread = chat.thread()
        assert thread.send("apples").after.summary == ""
        thread.send("pears")
        summary = thread.send("plums").after.summary
        assert ("apples" in summary, "pears" in summary, "plums" in summary) == (True, True, False)
        assert get_texts(model.requests[-1])[0].endswith(summary)
        assert thread.edit(5, "peaches").after.summary == summary
        assert thread.edit(1, "oranges").after.summary == ""
        summary = thread.send("figs").after.summary
        assert ("user: oranges" in summary, "user: apples" in summary) == (True, False)
        thread.mark(1, "left out")
        assert "user: oranges" not in thread.send("dates").after.summary
