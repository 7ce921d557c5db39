"""Tests of named model servers: API keys, URLs, proxies, config validation and model listing."""

import json
import socket
import subprocess
import sys
import threading

import pytest
lazy from langchain_openai.data._profiles import _PROFILES

from chatagent import Chat, ChatError
from chatagent.models.providers import factory
from chatagent.models.servers import resolve_server
from chatagent.system.editor import split_command
from tests.support.observers import read_stored_bytes
from tests.support.processes import find_free_port
from tests.support.provider_server import API_KEY, ProviderServer

APIS = ["openai", "responses", "anthropic", "ollama"]


@pytest.fixture
def other_server():
    with ProviderServer() as server:
        server.key, server.models = "other-key-123456", ["qwen3", "vendor/big:free"]
        yield server


def format_provider_table(server, *lines, name="mine"):
    return "\n".join([f"[providers.{name}]", f'url = "{server.url}/v1"', *lines, ""])


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("key_source", ["variable", "command", "none"])
def test_server_receives_only_its_own_api_key(
    provider, other_server, config_file, cli, monkeypatch, home, api, key_source
):
    for name in ("OLLAMA_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, API_KEY)
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, f"X-Gateway: {API_KEY}")
    monkeypatch.setenv("MINE", other_server.key)
    command = json.dumps([sys.executable, "-c", "import os; print(os.environ['MINE'], 'a note', sep='\\n')"])
    key_setting = {"variable": 'key_env = "MINE"', "command": f"key_command = {command}", "none": ""}[
        key_source
    ]
    other_server.key = "" if key_source == "none" else other_server.key
    config_file.write_text(format_provider_table(other_server, f'api = "{api}"', key_setting))
    assert cli("send", "hi", "--model", "mine:vendor/big:free").out == "re: hi\n"
    assert "mine:qwen3" in cli("models", "--json")
    assert (other_server.requests[0]["model"], provider.requests) == ("vendor/big:free", [])
    sent_headers = [str(headers) for headers in other_server.headers]
    assert all(API_KEY not in headers and other_server.key in headers for headers in sent_headers)
    assert b"other-key" not in read_stored_bytes(home)


def test_invalid_key_error_names_key_command_and_redacts_key(other_server, config_file, cli, home):
    config_file.write_text(
        format_provider_table(
            other_server, f"key_command = {json.dumps([sys.executable, '-c', 'print(7**20)'])}"
        )
    )
    error = cli("send", "hi", "--model", "mine:x", code=1).err
    assert ("providers.mine.key_command" in error, str(7**20) in error) == (True, False)
    assert str(7**20).encode() not in read_stored_bytes(home)


@pytest.mark.parametrize(
    ("key_setting", "expected_error"),
    [
        ('key_env = "NOT_SET"', "Set NOT_SET"),
        ('key_command = ["no-such-program"]', "key_command` failed to run"),
        ('key_command = ["false"]', "exited with 1"),
        ("", "Add `key_env` or `key_command` to [providers.mine]"),
    ],
)
def test_missing_api_key_error_includes_hint(other_server, config_file, cli, key_setting, expected_error):
    config_file.write_text(format_provider_table(other_server, key_setting))
    assert expected_error in cli("send", "hi", "--model", "mine:x", code=1).err


@pytest.mark.parametrize("arguments", [["send", "-c", "b"], ["replay"], ["edit", "1", "b", "--regenerate"]])
def test_thread_is_not_sent_to_changed_server_url_until_model_is_reselected(
    provider, other_server, cli, monkeypatch, arguments
):
    other_server.key = API_KEY
    cli("send", "private")
    log_before = cli("log", "--all", "--json")
    monkeypatch.setenv("OPENAI_BASE_URL", other_server.url.replace("//", "//user:hunter2@") + "/v1")
    error = cli(*arguments, code=1).err
    assert all(fragment in error for fragment in (provider.url, other_server.url, "--model openai:mock"))
    assert (other_server.requests, cli("log", "--all", "--json"), "hunter2" in error) == (
        [],
        log_before,
        False,
    )
    cli("edit", "2", "needs no model")
    cli("settings", "--model", "openai:mock")
    cli(*arguments)
    assert len(other_server.requests) == 1


def test_new_default_model_does_not_send_local_thread_to_remote_server(provider, config_file):
    with Chat() as chat:
        chat.thread("t").send("private")
    config_file.write_text('[providers.cloud]\nurl = "https://cloud.invalid/v1"\n')
    with Chat() as chat:
        thread_settings = chat.history("t").view.thread_settings
        thread_settings.check_server("ollama:mock")
        with pytest.raises(ChatError, match="Nothing was sent"):
            thread_settings.check_server("cloud:big")


def test_export_and_import_omit_server_url_and_extra_parameters(provider, cli, home):
    cli("send", "a", "--model", "openai:mock", "--param", 'provider={"only": ["x"]}', "--temperature", "0.5")
    cli("export", "out.json", "--format", "json")
    assert provider.url not in (home / "out.json").read_text()
    cli("import", "out.json", "--db", "other.db")
    settings = cli("settings", "--db", "other.db", "--json")
    assert (settings["param"], settings["temperature"]) == ({}, 0.5)


def test_models_lists_all_servers_and_uses_cache_for_unreachable_server(provider, config_file, cli):
    with ProviderServer() as server:
        server.models = ["b", "a", "\x1b[31m"]
        config_file.write_text(format_provider_table(server, 'key_env = "OPENAI_API_KEY"'))
        expected_specs = ["mine:a", "mine:b", "openai:mock", "anthropic:mock", "ollama:mock"]
        assert cli("models", "--json") == expected_specs
    result = cli("models")
    assert (result.out.split(), "mine: Cannot connect" in result.err) == (expected_specs, True)


def test_models_is_empty_without_configured_servers(cli):
    assert cli("models", "--json") == []


def test_a_server_can_be_added_from_python(other_server, config_file, monkeypatch):
    monkeypatch.setenv("MINE", other_server.key)
    config_file.write_text("window = 9  # mine\n")
    with Chat() as chat:
        chat.add_server("mine", url=f"{other_server.url}/v1/", key_env="MINE")
        assert chat.thread().send("a", model=chat.models()[0]).reply == "re: a"
    with Chat() as chat:
        assert (list(chat.config.providers), chat.recent_models()) == (["mine"], ["mine:qwen3"])
    assert config_file.read_text().startswith("window = 9  # mine\n")


@pytest.mark.parametrize(
    ("config_text", "expected_pattern"),
    [
        ('[providers.a]\napi = "openai"', "`providers.a.url` in .* is missing"),
        ('[providers.a]\nurl = "localhost:1234"', "`providers.a.url` in .* must be a URL such as"),
        ('[providers.a]\nurl = "http://h"\napi = "gemini"', "`providers.a.api` .* one of openai"),
        (
            '[providers.a]\nurl = "http://h"\nkey = "sk-secret"',
            "`providers.a.key` .* Known: url, api, key_env",
        ),
        ('[providers.a]\nurl = "http://h"\nkey_env = "sk-secret"', "`providers.a.key_env` .* not the key"),
        ('[providers.a]\nurl = "http://h"\nkey_command = "pass x"', "`providers.a.key_command` .* a list"),
        ('[providers.a]\nurl = "http://h"\nkey_env = "A"\nkey_command = ["b"]', "Keep one"),
        ('[providers.local]\nurl = "http://h"', "are reserved"),
        ('[providers]\nkey = "sk-secret"', r"\[providers.NAME\]"),
        ('[presets.a]\ntemperature = "hot"', "`presets.a.temperature` .* a number such as"),
        ("[presets.a]\ntemprature = 1", "`presets.a.temprature` .* Known: .*temperature"),
        ('[presets.a]\nworkspace = "."', "`presets.a.workspace`"),
        ('preset = "b"\n[presets.a]', "no preset 'b'. Known: a"),
        ('[mcp.a]\ncommand = "x"\ntimeout = "1m"', "`mcp.a.timeout` .* seconds"),
    ],
)
def test_invalid_config_table_error_names_key_and_fix(config_file, config_text, expected_pattern):
    config_file.write_text(config_text)
    with pytest.raises(ChatError, match=expected_pattern) as exc_info:
        Chat()
    assert "sk-secret" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("host", "expected_url"),
    [
        ("0.0.0.0", "http://0.0.0.0:11434"),
        (":8000", "http://127.0.0.1:8000"),
        ("box:9", "http://box:9"),
        ("https://box/ollama/", "https://box/ollama"),
    ],
)
def test_ollama_host_parsing_matches_ollama(monkeypatch, host, expected_url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert resolve_server("ollama", {}).url == expected_url


@pytest.mark.parametrize("spec", ["openai:mock", "anthropic:mock", "ollama:mock", "responses:mock"])
@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_proxy_is_bypassed_for_loopback_server(provider, cli, monkeypatch, spec, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{find_free_port()}")
    assert cli("send", "a", "--model", spec).out == "re: a\n"


def test_socks_proxy_is_used_for_remote_server(config_file, cli, monkeypatch, provider):
    def relay_bytes(source, sink):
        while data := source.recv(65536):
            sink.sendall(data)

    def serve_socks_connection():
        """Serve one SOCKS5 connection, and relay it to `provider` whichever host it requests."""
        with listener.accept()[0] as client, socket.create_connection(provider.server_address) as server:
            client.recv(99)
            client.sendall(b"\5\0")
            connect_requests.append(client.recv(999))
            client.sendall(b"\5\0\0\1" + bytes(6))
            threading.Thread(target=relay_bytes, args=(server, client), daemon=True).start()
            relay_bytes(client, server)

    config_file.write_text('[providers.far]\nurl = "http://far.invalid/v1"\nkey_env = "OPENAI_API_KEY"\n')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect_requests = []
        threading.Thread(target=serve_socks_connection, daemon=True).start()
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{listener.getsockname()[1]}")
        assert cli("send", "a", "--model", "far:x").out == "re: a\n"
    assert b"far.invalid" in connect_requests[0]
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1:1")
    assert "The proxy in ALL_PROXY" in cli("send", "a", "--model", "far:x", code=1).err


def test_split_command_strips_quotes_on_windows():
    arguments = split_command(r'"C:\Program Files\Code\code.exe" --wait C:\x', is_windows=True)
    assert arguments == [r"C:\Program Files\Code\code.exe", "--wait", r"C:\x"]


def test_openai_compatible_client_does_not_import_openai_sdk(provider):
    program = "import sys; from chatagent.cli import run; run(['send', 'hi']); print('openai' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
        == "re: hi\nFalse\n"
    )


def test_gateway_uses_openai_headers_and_model_profiles(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-1")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: a:b\nX-Team: c")
    with Chat(model="openai:gpt-4o") as chat:
        after = chat.thread().send("hi").after
    sent_headers = {name.lower(): value for name, value in provider.headers[0].items()}
    assert (sent_headers["openai-organization"], sent_headers["x-gateway"], sent_headers["x-team"]) == (
        "org-1",
        "a:b",
        "c",
    )
    assert after.conditions.context_size == _PROFILES["gpt-4o"]["max_input_tokens"]
    assert {
        name
        for name in _PROFILES
        if not factory._OPENAI_MODEL_PATTERN.match(name) and "embedding" not in name
    } == set()


def test_transient_error_is_retried_at_base_url_with_query_string(provider, cli, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1?api-version=1")
    provider.script = [429, 503]
    assert (cli("send", "hi").out, len(provider.requests)) == ("re: hi\n", 3)
    provider.script = [400]
    assert ("HTTP 400" in cli("send", "hi", code=1).err, len(provider.requests)) == (True, 4)
