"""Tests that private data reaches a model or LangSmith only when the user allows it."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from chatagent import Chat, ChatError
from tests.support.paths import CHATAGENT
from tests.support.scripted_model import build_tool_call_prompt, get_texts
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import USER_GRAPHS_FILE


@pytest.fixture
def langsmith():
    """Yield the request bodies that a mock LangSmith server receives, and an environment that uses it."""
    request_bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        def do_POST(self):
            request_bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.do_GET()

        do_PATCH = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        tracing_variables = {
            "LANGSMITH_TRACING": "true",
            "LANGSMITH_ENDPOINT": url,
            "LANGSMITH_API_KEY": "test",
        }
        yield request_bodies, os.environ | tracing_variables | {"CHATAGENT_MODEL": "echo"}
        server.shutdown()


TRACING_PROGRAM = """
from chatagent import Chat, build_graph
for graph in None, {graph!r}:
    with Chat(graph=graph) as chat:
        thread = chat.thread()
        thread.send("private"), thread.edit(1, "private"), thread.replay()
build_graph("echo").invoke({{"messages": ["direct invocation"]}})
from langchain_core.tracers.langchain import wait_for_all_tracers
wait_for_all_tracers()
"""


def test_chat_disables_tracing_without_affecting_other_graphs_in_the_process(langsmith):
    request_bodies, environment = langsmith
    subprocess.run(
        [sys.executable, "-c", TRACING_PROGRAM.format(graph=f"{USER_GRAPHS_FILE}:subgraph")],
        env=environment,
        check=True,
    )
    assert (b"direct invocation" in b"".join(request_bodies), b"private" in b"".join(request_bodies)) == (
        True,
        False,
    )


@pytest.mark.parametrize("flag", [[], ["--langsmith"]])
def test_cli_traces_only_with_langsmith_flag_and_prints_a_notice(langsmith, flag):
    request_bodies, environment = langsmith
    command = [*CHATAGENT, "send", "private", *flag]
    result = subprocess.run(command, env=environment, check=True, capture_output=True, text=True, input="")
    assert (b"private" in b"".join(request_bodies), "LangSmith" in result.stderr) == (bool(flag), bool(flag))


async def test_tui_shows_tracing_indicator(model):
    async with launch_tui(lambda: Chat(model=model, langsmith=True)) as tui:
        assert "→ LangSmith" in tui.get_screen_text()


@pytest.fixture
def project(workspace, home):
    ignore_files = {
        ".gitignore": "*.key\n!public.key\n/build/\n",
        "src/.gitignore": "local_settings.py\n!build/\n",
        ".git/info/exclude": "excluded.txt\n",
        "../config/git/ignore": "*.pem\n",
    }
    secret_paths = ".env .git/config a.key public.key build/public.key src/build/a src/local_settings.py"
    secret_paths += " excluded.txt a.pem a.txt src/build/a.key"
    for name, text in (dict.fromkeys(secret_paths.split(), "SECRET") | ignore_files).items():
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text(text)
    (workspace / "link").symlink_to(".env")
    return workspace


@pytest.mark.parametrize(
    ("path", "needs_approval"),
    [
        *((path, True) for path in ".env .git/config link src/../.env a.key build/public.key".split()),
        *((path, True) for path in "src/local_settings.py excluded.txt a.pem src/build/a.key".split()),
        *((path, False) for path in "a.txt public.key src/build/a".split()),
    ],
)
def test_hidden_and_ignored_files_need_approval(project, thread, path, needs_approval):
    change = thread.send(build_tool_call_prompt(("read_file", {"path": path})))
    assert (bool(change.after.pending), "SECRET" in change.reply) == (needs_approval, not needs_approval)
    if needs_approval:
        assert thread.approve().reply == "re: SECRET"


def test_allowed_tools_still_need_approval_for_private_paths(project, model):
    with Chat(model=model, workspace=project, allow=["write_file", "list_files"]) as chat:
        calls = ("list_files", {"path": ".git"}), ("write_file", {"path": ".git/config", "content": ""})
        assert len(chat.thread().send(build_tool_call_prompt(*calls)).after.pending) == 2


@pytest.mark.parametrize(
    "exclude_message",
    [lambda thread, number: thread.mark(number, "left out"), lambda thread, number: thread.forget(number)],
)
@pytest.mark.parametrize(
    ("position", "run_rebase"),
    [
        (3, lambda thread: thread.edit(1, "first", rebase=True)),
        (3, lambda thread: thread.replay(thread.log()[0].id, all=True)),
        (1, lambda thread: thread.replay(all=True)),
        (5, lambda thread: thread.replay(all=True)),
    ],
)
def test_rebase_never_sends_left_out_or_forgotten_messages(
    thread, model, exclude_message, position, run_rebase
):
    prompts = ["first", "second", "third"]
    prompts[position // 2] = "a private matter"
    for text in prompts:
        thread.send(text)
    exclude_message(thread, position)
    before, model.requests[:] = get_texts(thread.snapshot()), []
    after = run_rebase(thread).after
    assert (get_texts(after), after.unfinished, len(model.requests)) == (before, False, 2)
    thread.send("more")
    assert [
        text for request in model.requests for text in get_texts(request) if "private" in text or "[" in text
    ] == []


def test_left_out_prompt_cannot_be_replayed(thread, model):
    model.next_failure = "fail"
    with pytest.raises(ChatError):
        thread.send("private")
    thread.mark(1, "left out")
    for replay in (thread.replay, thread.regenerate, lambda: thread.edit(1, "private", regenerate=True)):
        with pytest.raises(ChatError, match="left out"):
            replay()
    assert len(model.requests) == 1


def test_thread_is_resolved_only_by_its_displayed_name(cli):
    cli("send", "test", "--thread", "medical")
    assert cli("send", "x", "--thread", "test").out == "echo (no real model, saw 1 message): x\n"
    cli("send", "by title")
    assert "saw 3 messages" in cli("send", "y", "--thread", "by title").out


def test_prefill_sends_no_request_to_a_provider(provider):
    with Chat() as chat:
        (thread := chat.thread()).send("a")
        thread.start_prefill()
    assert len(provider.requests) == 1


def get_passage_origins(docs_directory, model):
    with Chat(model=model, docs=docs_directory) as chat:
        return sorted(chat.thread().send("lighthouse").messages[-1].metadata.get("sources", ()))


def test_docs_skips_git_ignored_files_and_drops_them_from_its_index(model, home):
    for name in ("repo/.git/x", "repo/docs/a.md", "repo/docs/b.secret.md", "repo/docs/drafts/c.md"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(f"The lighthouse of {name}.")
    assert get_passage_origins(home / "repo/docs", model) == ["a.md", "b.secret.md", "drafts/c.md"]
    (home / "repo/.gitignore").write_text("*.secret.md\n")
    (home / "repo/docs/.gitignore").write_text("drafts/\n")
    (home / "repo/docs/link.md").symlink_to("drafts/c.md")
    assert get_passage_origins(home / "repo/docs", model) == ["a.md"]
    assert not any(b"secret.md" in index.read_bytes() for index in home.glob("cache/**/*.db*"))


def test_docs_reads_an_explicitly_specified_ignored_directory(model, home):
    (home / ".git").mkdir()
    (home / ".gitignore").write_text("*.secret.md\nnotes/\n")
    (home / "notes").mkdir()
    for name in ("a.md", "b.secret.md"):
        (home / "notes" / name).write_text("The lighthouse.")
    assert get_passage_origins(home / "notes", model) == ["a.md"]


@pytest.fixture
def remote_servers(provider, config_file, monkeypatch):
    """Configure two providers with remote URLs, and route their requests to the mock provider as a proxy."""
    tables = (
        f'[providers.{name}]\nurl = "http://{name}.invalid/v1"\nkey_env = "OPENAI_API_KEY"\n'
        for name in ("first", "second")
    )
    config_file.write_text("".join(tables))
    for name in ("ALL_PROXY", "NO_PROXY", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(name, provider.url)


def test_remote_server_receives_recalled_text_only_from_threads_that_use_that_server(
    provider, remote_servers, cli
):
    models = {"local": "openai:mock", "echoed": "echo", "first": "first:a", "second": "second:a"}
    for name, spec in models.items():
        provider.script = [["noted"]]
        cli("send", f"lighthouse of the {name} thread", "--model", spec)

    def get_recalled_names(spec):
        cli("send", "lighthouse", "--recall", "--no-save", "--model", spec)
        return [name for name in models if f"the {name} thread" in provider.get_sent_texts()[-1]]

    assert get_recalled_names("first:b") == ["first"]
    assert get_recalled_names("second:a") == ["second"]
    assert len(get_recalled_names("openai:mock")) > 1


def test_passages_recalled_for_a_local_model_are_not_replayed_to_a_remote_one(provider, remote_servers):
    with Chat(recall=True) as chat:
        chat.thread().send("the lighthouse is in zanzibar")
        (thread := chat.thread()).send("lighthouse")
        assert "zanzibar" in provider.get_sent_texts()[-1]
        thread.replay(thread.log()[-2].id, model="first:a")
        assert provider.get_sent_texts() == ["lighthouse"]
