"""Tests of how requests are adapted to each provider, and how its responses are parsed.

`tests/api/test_invariants.py` combines these cases at random.
"""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessageChunk

from chatagent import Cancelled, Chat, ChatError
from chatagent.events import Token
from chatagent.models import context_size
from chatagent.models.chunk_filter import ChunkFilter
from chatagent.system.event_loop import Job
from chatagent.system.file_content import FileContent
from tests.support.observers import collect_notices
from tests.support.paths import FIXTURES
from tests.support.provider_rules import ApiError, get_blocks
from tests.support.provider_server import MODEL_SPECS
from tests.support.provider_streams import Reply
from tests.support.scripted_model import build_tool_call_prompt, build_write_prompt, get_texts

CLAUDE, GPT, DEEPSEEK, GEMINI, MISTRAL, ROUTER, OLLAMA = MODEL_SPECS
CALCULATOR_PROMPT = build_tool_call_prompt(
    ("calculator", {"expression": "1+1"}), ("calculator", {"expression": "2+2"})
)


@pytest.fixture
def thread(provider, workspace):
    with Chat(workspace=workspace) as chat:
        yield chat.thread("test")


def list_sent_thinking_flags(provider):
    replies = [message for message in provider.requests[-1]["messages"] if message["role"] == "assistant"]
    return [any(block["type"] == "thinking" for block in get_blocks(reply)) for reply in replies]


def test_claude_thinking_blocks_are_resent_until_their_prefix_changes(thread, provider):
    for text in "abc":
        thread.send(text, model=CLAUDE)
    assert list_sent_thinking_flags(provider) == [True, True]
    thread.edit(3, "B")
    thread.send("d")
    assert list_sent_thinking_flags(provider) == [True, False, False]
    thread.send(CALCULATOR_PROMPT)
    assert list_sent_thinking_flags(provider) == [True, False, False, True, True]
    thread.send("e", window=7)
    assert list_sent_thinking_flags(provider) == [False, False]
    assert provider.validation_errors == []
    assert all(message.reasoning for message in thread.snapshot().messages if message.role == "assistant")


@pytest.mark.parametrize("spec", MODEL_SPECS)
def test_tool_call_turn_resumes_after_edit_or_settings_change(thread, provider, spec):
    for initial_spec in (spec, "openai:mock"):
        assert thread.send(build_write_prompt("a"), model=initial_spec).after.pending
        thread.edit("last", "Let me see.")
        assert thread.approve(model=spec, system=initial_spec).reply.startswith("re: ")
    thread.send(build_tool_call_prompt(("calculator", '{"expression": ')), model="openai:mock")
    thread.send(build_write_prompt("never"))
    assert thread.send("go on", model=spec).reply == "re: go on"
    assert provider.validation_errors == []


@pytest.mark.parametrize("spec", MODEL_SPECS)
def test_irregular_imported_thread_is_accepted_and_not_modified(provider, spec):
    with Chat(model=spec, context=100_000) as chat:
        (thread_id,) = chat.import_from(FIXTURES / "awkward.jsonl").threads
        before = [dict(message.fields) for message in chat.history(thread_id).snapshot().messages]
        after = chat.thread(thread_id).send("go on").after
        assert [dict(message.fields) for message in after.messages[:-2]] == before
    assert all(
        text in "".join(provider.get_sent_texts()) for text in ("noon", "Be briefer.", "And again.", "go on")
    )
    assert provider.validation_errors == []


@pytest.mark.parametrize("spec", [CLAUDE, GPT, DEEPSEEK, ROUTER, OLLAMA])
def test_reasoning_is_streamed_stored_and_resent_with_tool_calls(thread, provider, spec):
    events = []
    thread.listener = events.append
    tool_call_reply = thread.send(CALCULATOR_PROMPT, model=spec).messages[1]
    streamed = [
        event.reasoning
        for event in events
        if isinstance(event, Token) and event.message == tool_call_reply.id
    ]
    assert "".join(streamed) == tool_call_reply.to_json()["reasoning"] == "hmm 1"
    assert "hmm 1" in str(provider.requests[-1])
    thread.send("next", model="openai:mock")
    assert "hmm" not in str(provider.requests[-1])
    assert provider.validation_errors == []


def test_gemini_thought_signature_is_resent(thread, provider):
    assert thread.send(CALCULATOR_PROMPT, model=GEMINI).reply == "re: 4"
    assert "signed call_1_0" in str(provider.requests[-1])


def test_forget_removes_reasoning_signatures(thread, provider):
    thread.send("my secret is hunter2hunter2", model=GEMINI)
    thread.send(CALCULATOR_PROMPT)
    thread.send(CALCULATOR_PROMPT, model=ROUTER)
    thread.forget(1)
    assert "signed" not in str([dict(message.fields) for message in thread.snapshot().messages])
    assert thread.send("go on").reply == "re: go on"


def test_think_tags_are_parsed_as_reasoning_and_not_resent(thread, provider):
    provider.script = [["\n<thi", "nk>two and", " two</t", "hink>\n", "\nFour, no <think> tag."]]
    reply = thread.send("sum").messages[-1]
    assert (reply.reasoning, reply.content) == ("two and two", "Four, no <think> tag.")
    thread.send("more")
    assert "two and two" not in str(provider.requests[-1])


@given(st.text("ab<>/ "), st.text("ab<>/ ").map("x".__add__), st.lists(st.integers(0, 40)))
def test_chunk_filter_output_is_independent_of_chunk_boundaries(reasoning, content, split_offsets):
    raw_text = f"<think>{reasoning}</think> last words{content}"
    boundaries = [0, *sorted(split_offsets), len(raw_text) + 40]

    async def filter_and_merge_chunks():
        async def stream_chunks():
            for start, end in pairwise(boundaries):
                yield AIMessageChunk(raw_text[start:end])

        return sum(
            [chunk async for chunk in ChunkFilter(["last words"]).filter_stream(stream_chunks())],
            AIMessageChunk(""),
        )

    reply = Job(filter_and_merge_chunks()).result()
    assert (reply.additional_kwargs.get("reasoning_content", ""), reply.content) == (reasoning, content)


@pytest.mark.parametrize(
    ("spec", "finish_reason", "expected_reason"),
    [
        (CLAUDE, "refusal", "declined"),
        (CLAUDE, "model_context_window_exceeded", "context full"),
        (CLAUDE, "max_tokens", "length"),
        (GPT, "max_output_tokens", "length"),
        (GPT, "content_filter", "declined"),
        (DEEPSEEK, "length", "length"),
        (OLLAMA, "length", "length"),
    ],
)
def test_truncated_reply_records_finish_reason_and_can_be_continued(
    thread, provider, spec, finish_reason, expected_reason
):
    provider.script = [
        Reply(["One, two, thr"], finish_reason=finish_reason),
        Reply(["One, two", ", three. ", "Done."]),
    ]
    truncated = thread.send("count", model=spec).messages[-1]
    assert (truncated.metadata["cut_short"], truncated.metadata["ending"]) == (True, expected_reason)
    change = thread.continue_reply()
    (completed,) = change.messages
    assert (completed.id, completed.content, completed.can_continue) == (
        truncated.id,
        "One, two, three. Done.",
        False,
    )
    assert (len(change.after.messages), completed.usage.output, len(thread.versions(2))) == (2, 10, 2)
    thread.send("next")
    assert provider.get_sent_texts() == ["count", "One, two, three. Done.", "next"]
    assert (provider.validation_errors, thread.undo(), thread.undo()) == ([], "send", "continue")


def test_cancelled_continuation_saves_original_and_partial_text(thread, provider, cli):
    provider.script = [Reply(["A start. "], finish_reason="length"), "hang", ["the end."]]
    thread.send("a")
    thread.listener = lambda event: isinstance(event, Token) and thread.cancel()
    with pytest.raises(Cancelled):
        thread.continue_reply()
    assert get_texts(thread.snapshot()) == ["a", "A start. re: "]
    assert cli("continue").out == "the end.\n"
    assert get_texts(thread.snapshot()) == ["a", "A start. re: the end."]
    assert "not a truncated reply" in cli("continue", code=1).err


def test_reasoning_only_reply_is_saved_and_can_be_continued(thread, provider):
    provider.script = [Reply([], reasoning="so hard", finish_reason="length")]
    reply = thread.send("a", model=DEEPSEEK).messages[-1]
    assert (reply.content, reply.reasoning, reply.can_continue) == ("", "so hard", True)
    assert get_texts(thread.continue_reply().after) == ["a", "re: a"]


def test_reply_without_finish_reason_is_complete_after_done_event(thread, provider):
    provider.script = [Reply(["line\u2028break\x85"], finish_reason=None)]
    reply = thread.send("a").messages[-1]
    assert (reply.content, reply.can_continue, reply.usage[:3]) == (
        "line\u2028break\x85",
        False,
        (100, 40, 5),
    )


@pytest.mark.parametrize(("spec", "expected_rejection_count"), [("openai:gpt-5.6", 2), ("openai:gemma", 1)])
def test_rejected_request_is_adapted_once_without_disabling_tools(
    thread, provider, spec, expected_rejection_count
):
    thread.configure(model=spec, system="rules", max_tokens=99)
    assert [thread.send(text).reply.endswith("4") for text in ("a", CALCULATOR_PROMPT)] == [False, True]
    assert (len(provider.validation_errors), "rules" in str(provider.requests[-1])) == (
        expected_rejection_count,
        True,
    )


@pytest.mark.parametrize("spec", [DEEPSEEK, OLLAMA, "openai:blind"])
def test_text_only_model_receives_placeholder_for_earlier_image(thread, provider, spec):
    thread.send("look", attach=[FileContent("photo.png", b"\x89PNG")], model=CLAUDE)
    notices = collect_notices(thread)
    thread.send("and you?", model=spec)
    assert (provider.get_sent_texts()[0], "placeholder for 1 image" in notices[0]) == (
        "look\n[image left out]",
        True,
    )
    assert thread.snapshot().messages[0].media


@pytest.mark.parametrize("spec", ["openai:mock", CLAUDE, GPT, OLLAMA])
def test_context_overflow_trims_retries_and_saves_context_size(cli, provider, spec):
    for index in range(6):
        cli("send", "--thread", "t", f"{index} " + "word " * 100, "--model", spec)
    provider.context_size = 3000
    assert "is retried without" in cli("send", "-c", "short").err
    previewed_messages, rejection_count = (
        cli("context", "more", "--json")["messages"],
        len(provider.validation_errors),
    )
    assert cli("send", "-c", "more").err == ""
    assert [text for text in provider.get_sent_texts() if text] == [
        message["content"] for message in previewed_messages
    ]
    assert (len(provider.validation_errors), len(previewed_messages) > 3) == (rejection_count, True)
    assert "This turn alone is too long" in cli("send", "-c", "word " * 1000, code=1).err
    assert cli("send", "-c", "still there?").out == "re: still there?\n"


@pytest.mark.parametrize(
    "error_message",
    [
        "request (4000 tokens) exceeds the available context size (2000 tokens), try increasing it",
        "prompt is too long: 4000 tokens > 2000 maximum",
        "The input token count (4000) exceeds the maximum number of tokens allowed (2000).",
        "This model's maximum context length is 2,000 tokens. You requested 4,000 tokens (3000 in messages)",
        "Prompt contains 4000 tokens, too large for model with 2000 maximum context length",
    ],
)
def test_context_size_is_inferred_from_overflow_error(error_message):
    assert (
        context_size.is_context_overflow(error_message),
        context_size.infer_context_size(error_message, 1000),
    ) == (
        True,
        500,
    )


def test_silent_prompt_truncation_is_detected(thread, provider):
    provider.script, notices = [Reply(["ok"], usage={"prompt_tokens": 1024})], collect_notices(thread)
    thread.send("word " * 3000)
    assert "read only 1,024 tokens" in notices[0]
    thread.send("next")
    assert provider.get_sent_texts() == ["next"]


@pytest.mark.parametrize(
    ("spec", "api_error", "expected_pattern"),
    [
        (
            "openai:mock",
            ApiError(429, "You exceeded your quota", {"code": "insufficient_quota"}),
            "out of credit",
        ),
        (
            GEMINI,
            ApiError(400, "User location is not served"),
            r"\(HTTP 400\): User location is not served\.",
        ),
    ],
)
def test_provider_error_is_reported_without_rate_limit_hint(
    thread, provider, spec, api_error, expected_pattern
):
    provider.script = [api_error] * 3
    with pytest.raises(ChatError, match=expected_pattern) as exc_info:
        thread.send("a", model=spec)
    assert "Wait" not in exc_info.value.hint


def test_tools_are_opt_in_for_model_that_makes_spurious_calls(cli, provider):
    cli("send", "hi", "--model", "ollama:llama3.2")
    cli("send", "hi", "--model", "ollama:llama3.2", "--tools")
    assert [bool(request.get("tools")) for request in provider.requests] == [False, True]


def test_inferred_context_size_is_discarded_if_retry_fails(thread, provider):
    for text in "ab":
        thread.send(text * 400)
    overflow_error = ApiError(
        400, "The maximum context length is 8000 tokens. You requested 90000 (89000 to complete)."
    )
    provider.script = [overflow_error] * 2
    with pytest.raises(ChatError, match="89000 to complete"):
        thread.send("c", max_tokens=89_000)
    thread.replay(max_tokens="default")
    assert len(provider.get_sent_texts()) == 5


@pytest.mark.parametrize(
    ("text", "expected_reasoning"),
    [
        ("Two and two.\n</think>\n\nFour.", "Two and two."),
        ("```\n</think>\n```", ""),
        ("End with </think>.", ""),
    ],
)
def test_text_before_unmatched_closing_think_tag_is_reasoning(thread, provider, text, expected_reasoning):
    provider.script = [[text]]
    reply = thread.send("sum").messages[-1]
    assert (reply.reasoning, reply.content) == (expected_reasoning, "Four." if expected_reasoning else text)


@pytest.mark.parametrize("spec", MODEL_SPECS)
@pytest.mark.parametrize("export_format", ["json", "openai", "langgraph"])
def test_provider_replies_can_be_exported_imported_and_resent(cli, provider, spec, export_format):
    cli("send", CALCULATOR_PROMPT, "--model", spec)
    assert "re: 4" in cli("export").out
    cli("export", "out", "--format", export_format)
    cli("import", "out", "--db", "other.db")
    for target_spec in (spec, CLAUDE):
        cli("send", "-c", "go on", "--db", "other.db", "--model", target_spec)
    assert (provider.validation_errors, "re: 4" in provider.get_sent_texts()) == ([], True)
