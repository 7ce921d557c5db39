"""Tests of the embedded model server with the real SmolLM2-135M, downloaded and converted on first use."""

import os
import subprocess
import sys

import httpx2
import psutil
import pytest
lazy from huggingface_hub import hf_hub_download
lazy from tokenizers import Tokenizer

from chatagent import Cancelled, Chat, ChatError
from chatagent.events import Progress, Token
from chatagent.models.specs import LOCAL_MODELS
from tests.support.paths import REAL_CACHE
from tests.support.scripted_model import get_texts
from tests.support.tui_driver import launch_tui

SPEC = "local:135m"


@pytest.fixture
def local_chat(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", REAL_CACHE)
    with Chat(model=SPEC, temperature=0) as chat:
        try:
            chat.adapter.build_context(chat.config).model.connection.load_blocking()
        except ChatError as error:
            if os.environ.get("CI") or "Cannot download" not in error.cause:
                raise
            pytest.skip(error.cause)
        yield chat


def test_local_model_supports_send_edit_and_replay(local_chat):
    thread = local_chat.thread()
    assert "Paris" in thread.send("What is the capital of France? Answer in one word.").reply
    before = thread.snapshot()
    assert (
        "Tokyo" in thread.edit(1, "What is the capital of Japan? Answer in one word.", regenerate=True).reply
    )
    after = thread.replay().after
    assert after.messages.ids == before.messages.ids
    assert "Tokyo" in get_texts(after)[1]
    assert len(thread.branches()) == 3


def test_server_requires_api_key_and_matches_reference_tokenizer(local_chat):
    connection = local_chat.adapter.build_context(local_chat.config).model.connection
    url, api_key = connection.get_chat_model("openai").url.removesuffix("/v1"), connection.api_key
    text = "Hello, world! 12345 + 6 = привет 你好 🙂\n\n  def f(x):\n\treturn x's"
    with httpx2.Client(trust_env=False) as client:
        assert client.post(f"{url}/tokenize", json={"content": text}).status_code == 401
        response = client.post(
            f"{url}/tokenize", json={"content": text}, headers={"Authorization": f"Bearer {api_key}"}
        )
    model = LOCAL_MODELS["135m"]
    reference_tokenizer = Tokenizer.from_file(
        hf_hub_download(model.repository, "tokenizer.json", revision=model.revision)
    )
    assert response.json()["tokens"] == reference_tokenizer.compile().encode(text).ids
    assert not any(api_key in " ".join(child.cmdline()) for child in psutil.Process().children())


def test_server_exits_when_parent_is_killed(local_chat):
    program = (
        "from chatagent.models.client import ModelClient\n"
        f"m = ModelClient({SPEC!r}); m.connection.load_blocking(); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        (server,) = psutil.Process(parent.pid).children()
        parent.kill()
    try:
        server.wait(30)
    except psutil.TimeoutExpired:
        # In a container whose PID 1 does not reap orphans, an exited process remains a zombie.
        assert server.status() == psutil.STATUS_ZOMBIE


def test_offline_download_fails_with_error_and_saves_prompt(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (
        "Cannot download HuggingFaceTB/SmolLM2-135M-Instruct"
        in cli("send", "hi", "--model", SPEC, code=1).err
    )
    assert [message["content"] for message in cli("show", "--json")["messages"]] == ["hi"]


def test_model_preparation_can_be_cancelled(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with Chat(model=SPEC) as chat:
        thread = chat.thread()
        thread.listener = lambda event: (
            isinstance(event, Progress) and "Preparing" in event.label and thread.cancel()
        )
        with pytest.raises(Cancelled):
            thread.send("hi")
        assert not any("chatagent.models.local" in child.cmdline() for child in psutil.Process().children())
        assert list(LOCAL_MODELS["135m"].path.parent.glob("*.download")) == []


def test_model_spec_accepts_gguf_path(local_chat, home):
    (home / "broken.gguf").write_text("not a model")
    with pytest.raises(ChatError, match="The local model"):
        local_chat.thread().send("hi", model="local:broken.gguf")
    thread = local_chat.thread()
    thread.listener = lambda event: isinstance(event, Token) and thread.cancel()
    with pytest.raises(Cancelled):
        thread.send("Tell me a long story.", model=f"local:{LOCAL_MODELS['135m'].path}")
    assert thread.snapshot().messages[-1].role == "assistant"


@pytest.mark.parametrize("prefill_matches", [False, True])
def test_shifted_window_is_cached_only_after_matching_prefill(local_chat, prefill_matches):
    thread = local_chat.thread()
    for text in ("Hello", "Count these: " + "one two three " * 40):
        thread.send(text, window=3, max_tokens=4)
    prefill_job = thread.start_prefill(**{} if prefill_matches else {"system": "Something else."})
    prefill_job.result()
    usage = thread.send("Thanks").messages[-1].fields["usage_metadata"]
    assert (usage["input_token_details"]["cache_read"] > 120) == prefill_matches


def test_prefill_follows_each_action_and_unrelated_prompt_cancels_prefill(local_chat):
    thread = local_chat.thread()
    for text in ("Hello", "Count these: " + "one two three " * 40):
        thread.send(text, window=3, max_tokens=4)
    local_chat.adapter._prefill_job.result()
    assert thread.send("Thanks").messages[-1].usage.cached > 120
    thread.edit(5, "Count these: " + "four five six " * 400)
    prefill_job = local_chat.adapter._prefill_job
    local_chat.thread().send("Hello", max_tokens=1)
    with pytest.raises(Cancelled):
        prefill_job.result()


async def test_tui_prefills_draft_prompt(local_chat):
    prompt = "one two three " * 30
    async with launch_tui(lambda: Chat(model=SPEC, max_tokens=2)) as tui:
        await tui.send_prompts("Hello")
        tui.app.prompt.set_text(prompt)
        await tui.wait_until(
            lambda: (
                (prefill_thread := tui.app.session.engine._prefill_thread) and not prefill_thread.is_alive()
            )
        )
        await tui.press_keys("enter")
        usage = tui.app.session.snapshot.messages[-1].usage
    assert usage.input - usage.cached < 10
