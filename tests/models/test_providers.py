"""Tests of streaming, tool calls, errors and attachments for each provider API, against the mock server."""

import socket

import pytest

from chatagent import Cancelled, Chat, ChatError
from chatagent.events import Notice, Token
from tests.support.pdf import build_pdf
from tests.support.provider_server import API_KEY
from tests.support.scripted_model import build_tool_call_prompt, build_write_prompt, get_texts

SPECS = ["openai:mock", "anthropic:claude-sonnet-5", "ollama:mock", "responses:gpt-5.4-mini"]


@pytest.fixture(params=SPECS)
def remote_thread(request, provider, workspace):
    with Chat(model=request.param, workspace=workspace) as chat:
        yield chat.thread()


def test_replies_stream_and_history_is_sent(remote_thread, provider, home):
    events = []
    remote_thread.listener = events.append
    remote_thread.send("héllo 你好", system="rules")
    assert [event.text for event in events if isinstance(event, Token) and event.text] == [
        "re: ",
        "héllo 你好",
    ]
    remote_thread.edit(2, "edited reply")
    assert remote_thread.send("again").reply == "re: again"
    assert provider.get_sent_texts()[-3:] == ["héllo 你好", "edited reply", "again"]
    assert "rules" in str(provider.requests[-1])
    assert remote_thread.snapshot().state["tokens"] > 0
    assert not any(API_KEY.encode() in path.read_bytes() for path in home.glob("chat.db*") if path.is_file())


def test_tool_calls_stay_valid_through_edits_and_trimming(remote_thread, provider, workspace):
    change = remote_thread.send(
        build_tool_call_prompt(
            ("calculator", {"expression": "6*7"}), ("write_file", {"path": "a", "content": "x"})
        )
    )
    assert [call.name for call in change.after.pending] == ["write_file"]
    remote_thread.edit(2, "Let me see.")
    remote_thread.approve(args={"path": "b", "content": "y"})
    assert [path.name for path in workspace.iterdir()] == ["b"]
    assert '"b"' in str(provider.requests[-1]).replace("'", '"')
    remote_thread.send(build_write_prompt("never"))
    for window in (9, 4, 2):
        assert remote_thread.send("go on", window=window).reply.endswith("go on")


def test_model_without_tool_support_is_retried_without_tools(remote_thread, provider):
    remote_thread.send(build_tool_call_prompt(("calculator", {"expression": "6*7"})))
    provider.supports_tools, events = False, []
    remote_thread.listener = events.append
    assert [remote_thread.send(text).reply for text in "ab"] == ["re: a", "re: b"]
    assert [bool(request.get("tools")) for request in provider.requests[-3:]] == [True, False, False]
    assert ["does not support tools" in event.text for event in events if isinstance(event, Notice)] == [True]


@pytest.mark.parametrize(
    ("status_code", "expected_cause"),
    [(429, "rate-limited"), (404, "cannot find"), (500, "HTTP 500"), (401, "refused the API key")],
)
def test_http_error_reports_cause_and_saves_prompt(remote_thread, provider, status_code, expected_cause):
    provider.script = [status_code] * 5
    with pytest.raises(ChatError, match=expected_cause) as exc_info:
        remote_thread.send("a")
    assert exc_info.value.hint
    provider.script = []
    assert get_texts(remote_thread.replay().after) == ["a", "re: a"]


@pytest.mark.parametrize("script_entry", ["break", "stop early"])
def test_prematurely_ended_stream_fails_and_marks_reply_incomplete(remote_thread, provider, script_entry):
    provider.script = [script_entry]
    with pytest.raises(ChatError, match="ended prematurely"):
        remote_thread.send("a")
    assert remote_thread.snapshot().messages[-1].to_json()["cut_short"]
    assert get_texts(remote_thread.replay().after) == ["a", "re: a"]


def test_cancel_closes_connection_to_stalled_server(remote_thread, provider):
    provider.script = ["hang"]
    remote_thread.listener = lambda event: isinstance(event, Token) and event.text and remote_thread.cancel()
    with pytest.raises(Cancelled):
        remote_thread.send("a")
    assert provider.client_disconnected.wait(30)
    assert get_texts(remote_thread.snapshot()) == ["a", "re: "]


@pytest.mark.parametrize("spec", SPECS[:3])
def test_unreachable_server_raises_connection_error(provider, monkeypatch, spec):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "OLLAMA_HOST"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}")
        with Chat(model=spec) as chat, pytest.raises(ChatError, match="Cannot connect"):
            chat.thread().send("a")


def test_api_key_echoed_in_error_is_not_stored_or_printed(provider, cli, monkeypatch, home):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-key-12345")
    error = cli("send", "a", code=1).err
    assert ("OPENAI_API_KEY" in error, "sk-wrong" in error) == (True, False)
    assert b"sk-wrong" not in (home / "chat.db").read_bytes()


def test_missing_api_key_or_package_error_includes_hint(cli):
    assert "Set ANTHROPIC_API_KEY" in cli("send", "a", "--model", "anthropic:claude-sonnet-5", code=1).err
    assert "pip install langchain-groq" in cli("send", "a", "--model", "groq:llama", code=1).err


def test_api_key_alone_does_not_select_provider(provider, monkeypatch):
    monkeypatch.delenv("CHATAGENT_MODEL")
    with Chat() as chat:
        assert chat.adapter.build_context(chat.thread().settings).model.connection.is_local


def test_ollama_num_ctx_matches_context_setting(provider):
    with Chat(model="ollama:mock") as chat:
        context_size = chat.thread().send("a").after.state["settings"]["context"]
    assert provider.requests[0]["options"]["num_ctx"] == context_size


def test_empty_reply_is_an_error(provider, cli):
    provider.script = [[""]]
    assert "empty reply" in cli("send", "a", code=1).err


def test_reasoning_is_stored_separately_from_content(provider):
    with Chat(model=SPECS[1]) as chat:
        reply = chat.thread().send("a").messages[-1]
    assert (reply.reasoning, reply.content) == ("hmm", "re: a")


def test_attachments_reach_the_provider_and_are_stored_once(remote_thread, provider, home):
    (home / "notes.txt").write_bytes("\ufeffline one\r\nстрока".encode())
    (home / "paper.pdf").write_bytes(build_pdf("printed words"))
    (home / "photo.png").write_bytes(b"PNG" * 50_000)
    remote_thread.send("look", attach=["notes.txt", "paper.pdf", "photo.png"])
    for text in "abc":
        remote_thread.send(text)
    request_text = str(provider.requests[-1])
    assert all(part in request_text for part in ("line one\\nстрока", "printed words", "UE5HUE5H"))
    assert (
        remote_thread.view.store.db.fetch_value(
            "SELECT count(*) FROM chat_objects WHERE instr(data, 'UE5HUE5H')"
        )
        == 1
    )
    edited = remote_thread.edit(1, "see").messages[0]
    assert (edited.content, edited.attachments) == ("see", ["notes.txt", "paper.pdf", "photo.png"])


@pytest.mark.parametrize(
    ("name", "content", "options", "expected_cause"),
    [
        ("big.png", b"x" * 6_000_000, [], "too large"),
        ("program.bin", b"\x7fELF\0\0", [], "not UTF-8 text"),
        ("photo.png", b"x", ["--model", "local:135m"], "does not support images"),
        ("long.txt", b"word " * 9000, ["--context", "2000"], "Attach fewer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_attachment_is_rejected_before_sending(
    provider, cli, home, name, content, options, expected_cause
):
    (home / name).write_bytes(content)
    assert expected_cause in cli("send", "look", "--attach", name, *options, code=1).err
    assert (provider.requests, cli("threads", "--json")) == ([], [])
