"""UUIDs, timestamps and `context` values in traces and cases."""

import json
import uuid
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

import pytest
from langgraph.graph import MessagesState

from chatagent import Chat
from chatagent.api.check import run_case
from tests.support.observers import read_stored_bytes
from tests.support.scripted_model import ScriptedModel
from tests.support.store_graphs import ORDER_ID, Account, build_account_graph
from tests.support.user_graphs import build_chain, build_reply_update

OTHER_ID = "0d9e8f7a-1b2c-4d3e-9f40-5a6b7c8d9e0f"
CASE_PATH = Path("case.yaml")


class AuditedState(MessagesState):
    audit: list[str]


def record_case(graph, *prompts, **options):
    """Send `prompts`, record the branch to `CASE_PATH`, and return the last turn's first attempt as JSON."""
    with Chat(graph=graph, **options) as chat:
        thread = chat.thread()
        for prompt in prompts:
            thread.send(prompt(thread) if callable(prompt) else prompt)
        thread.record(CASE_PATH, overwrite=True)
        return thread.trace()[0].to_json()


def build_echo_graph(word_index):
    return build_chain(
        MessagesState, lambda state: build_reply_update(state["messages"][-1].text.split()[word_index])
    )


@pytest.mark.parametrize(
    "prompt", [f"{ORDER_ID} {OTHER_ID}", "2026-01-02T03:04:05.678901 2026-01-02T03:04:06.000001"]
)
def test_a_value_from_the_input_is_compared_literally(prompt):
    record_case(build_echo_graph(0), prompt)
    assert run_case(CASE_PATH, build_echo_graph(0)).passed
    difference = run_case(CASE_PATH, build_echo_graph(1)).difference
    assert [difference.before, difference.after] == [f"assistant: {word}" for word in prompt.split()]


def build_ticket_graph(closed_index, audit_count=1):
    def open_tickets(state):
        ids = [str(uuid.uuid4()) for _ in range(2 + audit_count)]
        text = f"Opened {ids[0]} and {ids[1]} at {datetime.now(UTC).isoformat(timespec='microseconds')}"
        return {"audit": ids[2:], **build_reply_update(f"{text}; closed {ids[closed_index]}")}

    return build_chain(AuditedState, open_tickets)


def test_generated_uuids_are_numbered():
    record_case(build_ticket_graph(0), "a", "b")
    assert run_case(CASE_PATH, build_ticket_graph(0)).passed
    difference = run_case(CASE_PATH, build_ticket_graph(1)).difference
    assert difference.before.endswith("<id:messages.1> and <id:messages.2> at <time>; closed <id:messages.1>")
    assert difference.after.endswith("closed <id:messages.2>")


def test_an_ignored_channel_does_not_shift_the_numbers():
    record_case(build_ticket_graph(0), "a", "b")
    assert not run_case(CASE_PATH, build_ticket_graph(0, audit_count=3)).passed
    assert run_case(CASE_PATH, build_ticket_graph(0, audit_count=3), ignore=["audit"]).passed


def test_a_generated_uuid_that_the_model_and_the_user_repeat_still_matches():
    graph = build_chain(
        MessagesState, lambda _: {"messages": [ScriptedModel().invoke(f"ticket {uuid.uuid4()}")]}
    )
    record_case(graph, "open", lambda thread: f"close {thread.snapshot().messages[-1].content}")
    assert run_case(CASE_PATH, graph).difference is None


@pytest.mark.parametrize("context", [{"user_id": "customer-7731"}, Account("customer-7731")])
def test_context_values_are_in_no_trace_and_no_case(home, context):
    attempt = record_case(build_account_graph(), "hello", runtime_context=context)
    assert attempt["model_calls"][0]["prompt"][0]["content"].startswith(
        "Be brief. You serve [context.user_id]."
    )
    assert b"customer-7731" not in read_stored_bytes(home) + CASE_PATH.read_bytes()
    assert run_case(CASE_PATH, build_account_graph(), runtime_context=context).passed


def test_a_changed_default_of_the_context_is_still_a_difference():
    record_case(build_account_graph(), "hello", runtime_context=Account("ann"))
    CASE_PATH.write_text(CASE_PATH.read_text().replace("Be brief.", "Be thorough."))
    assert (
        run_case(CASE_PATH, build_account_graph(), runtime_context=Account("ann")).difference.kind == "prompt"
    )


def test_a_template_and_a_configurable_value_are_masked(home):
    def call_model(state, config):
        template, region = (config["configurable"][name] for name in ("template", "region"))
        ScriptedModel().invoke([("system", template.format(region=region)), *state["messages"]])
        return build_reply_update("ok")

    configurable = {"template": "Confidential pricing rules for {region}.", "region": "zanzibar"}
    attempt = record_case(build_chain(MessagesState, call_model), "hello", configurable=configurable)
    assert (
        attempt["model_calls"][0]["prompt"][0]["content"] == "[configurable.template] [configurable.region]."
    )
    assert not any(
        text in read_stored_bytes(home) + CASE_PATH.read_bytes() for text in (b"Confidential", b"zanzibar")
    )


def test_a_context_value_that_the_user_typed_does_not_fail_the_check():
    record_case(build_account_graph(), "I am customer-7731", runtime_context={"user_id": "customer-7731"})
    assert run_case(CASE_PATH, build_account_graph(), runtime_context={"user_id": "customer-7731"}).passed


@pytest.mark.parametrize("serialize", [json.dumps, repr, quote])
def test_an_escaped_context_value_is_masked(home, serialize):
    def call_model(state, config):
        ScriptedModel().invoke([("system", serialize(config["configurable"]["name"])), *state["messages"]])
        return build_reply_update("ok")

    record_case(build_chain(MessagesState, call_model), "hello", configurable={"name": "José\nAlvarez"})
    assert b"Alvarez" not in read_stored_bytes(home) + CASE_PATH.read_bytes()
