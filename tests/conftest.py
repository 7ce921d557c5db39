"""The Hypothesis profile and the fixtures that all tests share."""

import json
import os
import shutil
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from chatagent import Chat
from chatagent.cli import run
from tests.support.processes import run_postgres
from tests.support.provider_server import ProviderServer
from tests.support.scripted_model import ScriptedModel

pytest.register_assert_rewrite("tests.support.differential")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Isolate each test from the developer's config, data, API keys and servers. Return its directory."""
    for name in list(os.environ):
        if name.startswith(
            (
                "CHATAGENT_",
                "OPENAI_",
                "ANTHROPIC_",
                "OLLAMA_",
                "DEEPSEEK_",
                "LANGSMITH_",
                "LANGCHAIN_",
                "NO_COLOR",
            )
        ):
            monkeypatch.delenv(name)
    for kind in ("CONFIG", "DATA", "CACHE"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(tmp_path / kind.lower()))
    monkeypatch.setenv("CHATAGENT_DB", str(tmp_path / "chat.db"))
    if ollama_path := shutil.which("ollama"):  # model discovery queries Ollama if it is on PATH
        directories = os.environ["PATH"].split(os.pathsep)
        monkeypatch.setenv(
            "PATH",
            os.pathsep.join(
                directory for directory in directories if Path(directory) != Path(ollama_path).parent
            ),
        )
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def config_file(home):
    path = home / "config" / "chatagent" / "config.toml"
    path.parent.mkdir(parents=True)
    return path


@pytest.fixture
def model():
    return ScriptedModel()


@pytest.fixture
def workspace(home):
    (directory := home / "workspace").mkdir()
    return directory


@pytest.fixture
def chat(model, workspace):
    with Chat(model=model, workspace=workspace) as chat:
        yield chat


@pytest.fixture
def thread(chat):
    return chat.thread("test")


@pytest.fixture
def provider(monkeypatch, config_file):
    """A mock provider server on loopback, with "openai:mock" as the default model."""
    with ProviderServer() as server:
        config_file.write_text(
            f'[providers.responses]\nurl = "{server.url}/v1"\napi = "responses"\nkey_env = "OPENAI_API_KEY"\n'
        )
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("CHATAGENT_MODEL", "openai:mock")
        yield server


@pytest.fixture
def cli(capsys, monkeypatch):
    """A function that runs a CLI command in this process and asserts that it exits with `code`.

    It returns the parsed output for `--json`, and otherwise an object with `out` and `err`. The model is
    `echo` unless CHATAGENT_MODEL is set.
    """
    monkeypatch.setenv("CHATAGENT_MODEL", os.environ.get("CHATAGENT_MODEL", "echo"))

    def run_cli(*arguments, code=0):
        exit_code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert exit_code == code, err
        return json.loads(out) if "--json" in arguments and out else SimpleNamespace(out=out, err=err)

    return run_cli


@pytest.fixture(scope="session")
def postgres_server():
    with run_postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database."""
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{postgres_server.url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{postgres_server.url}/{name}"
