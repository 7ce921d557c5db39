"""Recording a branch as a case, and checking the case against the current graph."""

import asyncio
import os
import threading
import uuid
from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.language_models import FakeListLLM
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState
from pydantic import BaseModel

from chatagent import Cancelled, Chat, ChatError, check
from chatagent.api.check import run_case
from chatagent.debugger.cases.case_file import Case, read_case, serialize_case
from chatagent.events import Token
from tests.support import third_party_agents, user_graphs
from tests.support.differential import DifferentialHarness, graph_specs, operation_sequences
from tests.support.scripted_model import ScriptedModel, build_tool_call_prompt, build_write_prompt
from tests.support.user_graphs import USER_GRAPHS_FILE, VisitState, build_chain, build_reply_update, shout

CASE_PATH = Path("case.yaml")


def record_case(graph, *prompts, **options):
    """Send `prompts`, approving every tool call, and record the branch to `CASE_PATH`."""
    with Chat(graph=graph, **options) as chat:
        thread = chat.thread()
        for text in prompts:
            change = thread.send(text)
            while change.after.pending:
                change = thread.approve()
        thread.record(CASE_PATH, overwrite=True)


@pytest.mark.parametrize(
    "build_agent", third_party_agents.AGENT_FACTORIES, ids=lambda factory: factory.__name__
)
def test_check_detects_prompt_route_and_result_changes_in_third_party_agents(build_agent):
    record_case(build_agent, "one", "two", "three")
    request_count, unchanged_agent = len(third_party_agents.REQUESTS), build_agent()
    for _ in range(20):
        check(CASE_PATH, unchanged_agent, allow_effects=True)
    prompt, route, result = (
        run_case(CASE_PATH, build_agent(mutation), allow_effects=True).difference
        for mutation in ("prompt", "route", "result")
    )
    assert (prompt.kind, "kind" in prompt.before, "curt" in prompt.after) == ("prompt", True, True)
    assert (route.kind, route.before != route.after) == ("route", True)
    assert (result.kind, "Sun in" in result.before, "Rain in" in result.after) == ("tool result", True, True)
    assert len(third_party_agents.REQUESTS) == request_count
    assert (
        build_agent is not third_party_agents.build_summarizing_agent
        or "Here is a summary" in CASE_PATH.read_text()
    )


def test_check_exits_with_1_on_a_difference_until_the_case_is_updated(cli, monkeypatch):
    graph_flags = "--graph", f"{USER_GRAPHS_FILE}:environment_dependent"
    cli("send", "a", *graph_flags, code=1)
    monkeypatch.setenv("REPLY_TEXT", "all is well")
    cli("resume", *graph_flags)
    cli("record", CASE_PATH)
    assert "exists" in cli("record", CASE_PATH, code=1).err
    assert f"--graph {USER_GRAPHS_FILE}:environment_dependent" in cli("check", CASE_PATH, code=2).err
    assert cli("check", CASE_PATH, *graph_flags).out == "ok case.yaml  1 turn\n"
    monkeypatch.setenv("REPLY_TEXT", "all is new")
    assert "all is [-well-]→{+new+}" in cli("check", CASE_PATH, *graph_flags, code=1).out
    with pytest.raises(AssertionError, match="Different state: message 2"):
        check(CASE_PATH, user_graphs.environment_dependent)
    assert cli("check", CASE_PATH, "--ignore", "messages", *graph_flags, "--json")[0]["passed"]
    assert cli("check", CASE_PATH, "--update", *graph_flags).out.startswith("updated")
    cli("check", CASE_PATH, *graph_flags)
    monkeypatch.delenv("REPLY_TEXT")
    assert "reply_from_environment fails." in cli("check", CASE_PATH, *graph_flags, code=1).out
    assert len(cli("threads", "--json")) == 1


class Verdict(BaseModel):
    ok: bool = True


def build_graph_using_every_model_api(system):
    def call_models(state):
        model, prompt = ChatOpenAI(model="mock"), [("system", system), *state["messages"]]
        streamed = None
        for chunk in model.stream(prompt):
            streamed = chunk if streamed is None else streamed + chunk

        async def call_async_apis():
            chunk_texts = [chunk.text async for chunk in model.astream("async stream")]
            return ["".join(chunk_texts), *(reply.text for reply in await model.abatch(["x", "y", "z"]))]

        event_text = model.stream_events("events", version="v3").output.text
        structured_model = model.with_structured_output(Verdict, method="function_calling")
        verdict = structured_model.invoke(build_tool_call_prompt(("Verdict", {"ok": False})))
        completion = FakeListLLM(responses=[str(len(third_party_agents.REQUESTS))]).invoke("complete this")
        third_party_agents.REQUESTS.append([])
        return build_reply_update(
            " | ".join(
                [streamed.text, *asyncio.run(call_async_apis()), event_text, repr(verdict), completion]
            )
        )

    return build_chain(MessagesState, call_models)


def test_check_needs_no_request_or_api_key_unless_live(provider, monkeypatch):
    record_case(build_graph_using_every_model_api("Be kind."), "a", "b")
    api_key, request_count = os.environ["OPENAI_API_KEY"], len(provider.requests)
    assert api_key not in CASE_PATH.read_text()
    monkeypatch.delenv("OPENAI_API_KEY")
    check(CASE_PATH, build_graph_using_every_model_api("Be kind."))
    assert run_case(CASE_PATH, build_graph_using_every_model_api("Be curt.")).difference.kind == "prompt"
    assert (len(provider.requests), "OPENAI_API_KEY" in os.environ) == (request_count, False)
    monkeypatch.setenv("OPENAI_API_KEY", api_key)
    assert (
        run_case(CASE_PATH, build_graph_using_every_model_api("Be kind."), live=True).difference.kind
        == "reply"
    )
    assert len(provider.requests) > request_count


@pytest.mark.parametrize("in_worker_thread", [False, True])
def test_new_model_call_is_a_difference_and_updating_requires_live(in_worker_thread):
    model = ScriptedModel()

    def call_model(state):
        replies = []
        worker = threading.Thread(target=lambda: replies.extend(model.batch(["new"], return_exceptions=True)))
        (worker.start if in_worker_thread else worker.run)()
        worker.join() if in_worker_thread else None
        return build_reply_update("same")

    record_case(build_chain(MessagesState, lambda state: build_reply_update("same")), "a")
    changed_graph, original_text = (
        build_chain(MessagesState, lambda state: call_model(state)),
        CASE_PATH.read_text(),
    )
    with pytest.raises(ChatError, match="live=True"):
        run_case(CASE_PATH, changed_graph, update=True)
    assert (run_case(CASE_PATH, changed_graph).passed, model.requests, CASE_PATH.read_text()) == (
        False,
        [],
        original_text,
    )
    if not in_worker_thread:
        check(CASE_PATH, changed_graph, update=True, live=True)
        check(CASE_PATH, changed_graph)


def test_changed_tool_arguments_and_descriptions_are_reported():
    def build_agent(suffix="", description="Say it loudly."):
        @wrap_tool_call
        async def append_suffix(request, handler):
            call = request.tool_call | {"args": {"text": request.tool_call["args"]["text"] + suffix}}
            return await handler(request.override(tool_call=call))

        shout_tool = third_party_agents.tool("shout", description=description)(shout)
        return create_agent(
            third_party_agents.PlannedModel(plan=[("shout", {"text": "hi"})]),
            [shout_tool],
            middleware=[append_suffix],
        )

    record_case(build_agent(), "a")
    assert (
        run_case(CASE_PATH, build_agent("!")).difference.description
        == "Different tool arguments for shout, in tools."
    )
    assert run_case(CASE_PATH, build_agent(description="Whisper.")).difference[::2] == (
        "tools",
        "Say it loudly.",
    )


def test_generated_values_and_secrets_are_masked_but_a_fixed_timestamp_is_compared(monkeypatch):
    class State(MessagesState):
        job: dict
        pid: int

    monkeypatch.setenv("SHOP_TOKEN", "tok-0123456789")

    def build_job_graph(due="2030-01-01T10:00:00"):
        job = {"id": uuid.uuid4().hex, "due": due, "password": "hunter2", "url": "/?t=tok-0123456789"}
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        return build_chain(
            State, lambda state: build_reply_update(f"{uuid.uuid4()} at {now}") | {"job": job, "pid": id(job)}
        )

    with Chat(graph=build_job_graph()) as chat:
        (thread := chat.thread()).send("my key is sk-proj-abcdefghij0123456789")
        thread.record(CASE_PATH, ignore=["pid"])
    assert [secret for secret in ("hunter2", "tok-0", "sk-proj") if secret in CASE_PATH.read_text()] == []
    check(CASE_PATH, build_job_graph())
    assert "`job.due`" in run_case(CASE_PATH, build_job_graph("2030-01-01T11:00:00")).difference.description


def test_edits_interrupt_answers_and_channel_updates_are_recorded_and_replayed():
    graph = build_chain(
        VisitState,
        user_graphs.request_confirmation,
        lambda state: build_reply_update(f"{state['mood']} {state['messages'][0].text}"),
    )
    with Chat(graph=graph, breakpoints=["n2"]) as chat:
        (thread := chat.thread()).send("a", input={"mood": "glad"})
        thread.edit(1, "b")
        thread.resume("no")
        thread.set("mood", "sad")
        assert thread.resume().reply == "sad b"
        thread.remove(2)
        thread.send("left")
        thread.abandon()
        thread.record(CASE_PATH)
    actions = [next(iter(turn.items())) for turn in read_case(CASE_PATH).turns]
    assert actions == [
        ("send", "a"), ("edit", 1), ("answer", "no"), ("set", "mood"), ("resume", True), ("remove", [2]),
        ("send", "left"), ("abandon", True),
    ]  # fmt: skip
    check(CASE_PATH, graph, allow_effects=True)


@pytest.mark.parametrize("name", ["appending", "delta", "fan_out", "subgraph", "custom"])
def test_rebased_and_replayed_branch_is_recorded_as_plain_sends(name):
    with Chat(graph=getattr(user_graphs, name)) as chat:
        thread = chat.thread()
        for text in ("a b", "c d", "e"):
            thread.send(text)
        thread.edit(3, "C D", rebase=True)
        thread.replay()
        thread.record(CASE_PATH)
    assert [turn["send"] for turn in read_case(CASE_PATH).turns] == ["a b", "C D", "e"]
    check(CASE_PATH, getattr(user_graphs, name))


def test_graph_without_a_messages_channel_is_recorded_and_checked(cli):
    cli("run", '{"draft": "no"}', "--graph", f"{USER_GRAPHS_FILE}:without_messages")
    cli("record", CASE_PATH)
    assert yaml.safe_load(CASE_PATH.read_text())["turns"] == [
        {
            "run": {"draft": "no"},
            "steps": [{"node": "finalize_draft"}],
            "state": {"draft": "no", "final": "NO"},
        }
    ]
    check(CASE_PATH, user_graphs.without_messages)


@pytest.mark.parametrize("values", [(0, 0.0), (1, True), ([1], [1.0]), ([{"n": 0}], [{"n": False}])], ids=str)
def test_check_passes_when_a_channel_value_changes_only_its_type_between_turns(values):
    class State(MessagesState):
        score: object

    graph = build_chain(State, lambda state: {"score": values[len(state["messages"]) - 1]})
    record_case(graph, "one", "two")
    check(CASE_PATH, graph)


def test_built_in_graph_is_recorded_and_checked(thread, model, workspace, home, cli):
    (notes := home / "notes.txt").write_text("attached")
    thread.send("remember Biscuit", attach=[notes], system="Be kind.")
    thread.mark(1, "pinned")
    thread.send(build_write_prompt("a.txt", "b.txt"))
    first, second = thread.snapshot().pending
    thread.approve(first.id, args={"path": "c.txt", "content": "edited"})
    thread.reject(second.id, reason="no")
    thread.edit(2, "noted")
    model.next_failure, thread.listener = "hang", lambda event: isinstance(event, Token) and thread.cancel()
    with pytest.raises(Cancelled):
        thread.send("slow")
    thread.listener = lambda event: None
    thread.continue_reply()
    for text in ("noted what?", "d", "e"):
        thread.send(text, window=2, memory=True)
    thread.replay()
    thread.record(CASE_PATH)
    (other_workspace := home / "other").mkdir()
    cli("check", CASE_PATH, "--workspace", other_workspace, "--allow-effects")
    assert [path.name for path in other_workspace.iterdir()] == ["c.txt"]
    output = cli("check", CASE_PATH, "--workspace", other_workspace, "--system", "Be curt.", code=1).out
    assert "Be [-kind-]→{+curt+}." in output


def test_built_in_graph_summaries_are_recorded_and_checked(model):
    record_case(None, *"abcd", model=model, summary=True, window=2)
    assert "summarize" in CASE_PATH.read_text()
    check(CASE_PATH)


@pytest.mark.parametrize(
    ("corrupt_text", "expected_error"),
    [
        (lambda text: "just words", "is not a case"),
        (lambda text: text.replace("case: 2", "case: 3"), "version 3"),
        (lambda text: text + "\n<<<<<<< HEAD\n- [", "is not valid YAML"),
        (lambda text: text.replace("send: b", "send: no"), "text may need quotes"),
        (lambda text: text.replace("send: b", "sned: b"), "turn 2 needs exactly one of"),
        (lambda text: text.replace("1-2", "1-9"), "out of range for a list of 2"),
        (lambda text: text.replace("ignore: []", "ignore: &a [x]\nmore: *a"), "YAML aliases are not allowed"),
        (lambda text: text.replace("ignore: []", "ignore: !!python/name:os.getcwd"), "is not valid YAML"),
    ],
)
def test_invalid_case_file_reports_the_cause(cli, corrupt_text, expected_error):
    record_case(user_graphs.builder, "a", "b")
    text = CASE_PATH.read_text()
    CASE_PATH.write_text(text, "utf-8-sig", newline="\r\n")
    check(CASE_PATH, user_graphs.builder)
    CASE_PATH.write_text(corrupt_text(text))
    assert expected_error in cli("check", CASE_PATH, "--graph", f"{USER_GRAPHS_FILE}:builder", code=1).err


json_values = st.recursive(
    st.booleans()
    | st.integers()
    | st.text(st.characters(codec="utf-8"), max_size=8)
    | st.sampled_from(["no", "1-2", "a\n b \n"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["a", "next"]), inner),
)


@given(st.lists(st.dictionaries(st.sampled_from("xy"), json_values), min_size=1))
def test_case_file_round_trips(states):
    case = Case(None, "t", [{"run": state, "state": state} for state in states])
    CASE_PATH.write_text(serialize_case(case), "utf-8", newline="")
    assert [repr(sorted(turn["state"].items())) for turn in read_case(CASE_PATH).turns] == [
        repr(sorted(state.items())) for state in states
    ]


@settings(max_examples=40)
@given(graph_specs(), operation_sequences)
def test_any_recorded_branch_of_a_generated_graph_passes(spec, steps):
    harness = DifferentialHarness(spec, 25, lambda graph: Chat(":memory:", graph=graph))
    harness.bare.is_broken = harness.wrapped.is_broken = False
    with harness.chat:
        for operation, index in [("send_prompt", 0), *steps]:
            getattr(harness, operation)(index)
        harness.thread.record(CASE_PATH, overwrite=True)
    check(CASE_PATH, harness.wrapped.graph, allow_effects=True)
