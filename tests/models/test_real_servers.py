"""Integration tests against real Ollama, llama.cpp and MCP servers, with the real SmolLM2-135M."""

import json

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from chatagent import Chat, ChatError, check
from chatagent.models.client import ModelClient
from chatagent.models.specs import LOCAL_MODELS
from chatagent.system.file_content import FileContent
from tests.support import real_servers
from tests.support.observers import collect_notices
from tests.support.paths import REAL_CACHE
from tests.support.processes import skip_missing_dependency
from tests.support.scripted_model import build_tool_call_prompt

SHORT_REPLY_SETTINGS = {"temperature": 0, "max_tokens": 12}
CAPITAL_PROMPT = "What is the capital of {}? Answer in one word."


@pytest.fixture(scope="module")
def gguf_path():
    real_servers.require_executable("ollama/bin/ollama")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", REAL_CACHE)
        if not (path := LOCAL_MODELS["135m"].path).exists():
            connection = ModelClient("local:135m").connection
            try:
                connection.load_blocking()
            except ChatError as error:
                skip_missing_dependency(error.cause)
            connection.close()
    return path


@pytest.fixture(scope="module")
def server_urls(gguf_path, tmp_path_factory):
    with (
        real_servers.run_llama_cpp(gguf_path) as llama_url,
        real_servers.run_ollama(gguf_path, tmp_path_factory.mktemp("o")) as ollama_url,
    ):
        yield {"llama": llama_url, "ollama": ollama_url}


@pytest.fixture
def chat(server_urls):
    providers = {
        "llama": {"url": f"{server_urls['llama']}/v1"},
        "claude": {"url": server_urls["llama"], "api": "anthropic"},
        "gpt": {"url": f"{server_urls['llama']}/v1", "api": "responses"},
        "box": {"url": server_urls["ollama"], "api": "ollama"},
    }
    with Chat(providers=providers, tools=False, **SHORT_REPLY_SETTINGS) as chat:
        yield chat


@pytest.mark.parametrize("spec", ["llama:smol", "claude:smol", "gpt:smol", "box:smol"])
def test_real_server_supports_send_edit_replay_and_trimming(chat, spec):
    thread = chat.thread()
    assert "Paris" in thread.send(CAPITAL_PROMPT.format("France"), model=spec).reply
    assert "Tokyo" in thread.edit(1, CAPITAL_PROMPT.format("Japan"), regenerate=True).reply
    assert "Tokyo" in thread.replay().reply
    thread.remove(2)  # Leaves two consecutive prompts, which the chat template rejects.
    untrimmed = thread.send(CAPITAL_PROMPT.format("Italy")).messages[-1]
    trimmed = thread.send(CAPITAL_PROMPT.format("Italy"), window=1).messages[-1]
    assert ("Rome" in trimmed.content, trimmed.usage.input < untrimmed.usage.input) == (True, True)


@pytest.mark.parametrize("spec", ["llama:smol", "box:smol"])
def test_context_overflow_is_trimmed_without_silent_truncation(chat, spec):
    if spec.startswith("box"):
        chat = Chat(config=chat.config, context=512)
    thread = chat.thread()
    notices = collect_notices(thread)
    # Each letter of `filler` is one token, but chatagent estimates one token per two letters.
    filler = "q z x j " * (150 if spec.startswith("llama") else 75)
    for _ in range(2):
        assert thread.send(filler, model=spec).messages[-1].usage.input > len(filler) // 2
    assert ["is retried without 2 earlier messages" in text for text in notices] == [True]
    assert thread.snapshot().window == {2, 3}
    with pytest.raises(ChatError, match=r"This turn alone|too long"):
        thread.send("7,7\n" * 500)
    assert "Paris" in thread.send(CAPITAL_PROMPT.format("France")).reply
    chat.close()


@pytest.mark.parametrize("spec", ["llama:smol", "box:smol"])
def test_history_from_another_provider_is_accepted(provider, server_urls, chat, spec):
    with Chat() as hosted_chat:
        thread = hosted_chat.thread("moved")
        thread.send(
            "look", attach=[FileContent("photo.png", b"\x89PNG")], model="anthropic:claude-sonnet-5-6"
        )
        thread.send(
            build_tool_call_prompt(("calculator", {"expression": "1+1"})), model="responses:gpt-5.4-mini"
        )
    notices = collect_notices(thread := chat.thread("moved"))
    assert thread.send(CAPITAL_PROMPT.format("France"), model=spec).reply
    assert any("placeholder for 1 image" in text for text in notices)


def test_reasoning_is_stored_separately_from_content(chat, gguf_path):
    with real_servers.run_llama_cpp(gguf_path, real_servers.REASONING_TEMPLATE) as url:
        chat.config.providers["thinking"] = {"url": f"{url}/v1"}
        for spec in ("thinking:smol", "box:thinker"):
            thread = chat.thread()
            reply = thread.send("Tell me a story.", model=spec, reasoning="high").messages[-1]
            assert (bool(reply.reasoning), reply.content, reply.can_continue) == (True, "", True)


def test_models_are_listed_and_missing_tool_support_is_reported(chat):
    assert {"box:smol:latest", "box:thinker:latest"} < set(chat.models())
    with Chat(config=chat.config, tools=True) as chat_with_tools:
        notices = collect_notices(thread := chat_with_tools.thread())
        thread.send("hi", model="box:smol")
        # llama.cpp would accept the tools, but omit them from the prompt.
        thread.send("hi", model="llama:smol")
    assert [text.partition(" does not support tools")[0] for text in notices] == ["box:smol", "llama:smol"]


@pytest.mark.parametrize("server", ["llama", "ollama"])
def test_case_recorded_with_real_model_is_checked_without_model_calls(server_urls, provider, server):
    def build_agent(url, system="Be brief."):
        model = ChatOpenAI(
            model="smol", base_url=f"{url}/v1", api_key="none", max_retries=0, **SHORT_REPLY_SETTINGS
        )
        return create_agent(model, system_prompt=system)

    with Chat(graph=build_agent(server_urls[server])) as chat:
        thread = chat.thread()
        assert "Paris" in thread.send(CAPITAL_PROMPT.format("France")).reply
        thread.send(CAPITAL_PROMPT.format("Japan"))
        thread.record("case.yaml")
    check("case.yaml", build_agent(provider.url))
    with pytest.raises(AssertionError, match="verbose"):
        check("case.yaml", build_agent(provider.url, "Be verbose."))
    assert provider.requests == []


def test_third_party_mcp_server_tool_can_be_called(provider):
    mcp = {"world.time": {"command": str(real_servers.require_executable("mcp/bin/mcp-server-time"))}}
    with Chat(mcp=mcp) as chat:
        thread = chat.thread()
        thread.send(build_tool_call_prompt(("world_time_get_current_time", {"timezone": "Asia/Tokyo"})))
        assert json.loads(thread.approve().messages[0].content)["datetime"].endswith("+09:00")
    assert provider.validation_errors == []


@pytest.mark.parametrize("spec", ["llama:smol", "box:smol", "local:135m"])
def test_continued_reply_equals_untruncated_reply(chat, monkeypatch, spec):
    monkeypatch.setenv("XDG_CACHE_HOME", REAL_CACHE)
    prompt = "Count from one to twenty in words."
    expected_reply = chat.thread().send(prompt, model=spec).reply
    thread = chat.thread()
    assert thread.send(prompt, model=spec, max_tokens=6).reply != expected_reply
    assert thread.continue_reply().reply == expected_reply


def test_window_step_increases_llama_cpp_cache_hits(chat):
    def measure_cache_hit_ratio(step):
        thread = chat.thread()
        thread.configure(model="llama:smol", window=12, window_step=step, max_tokens=2)
        usages = [thread.send(f"{step} and {turn} make?").messages[-1].usage for turn in range(18)][6:]
        return sum(usage.cached for usage in usages) / sum(usage.input for usage in usages)

    assert measure_cache_hit_ratio(6) > 0.5 > measure_cache_hit_ratio(1) * 2
