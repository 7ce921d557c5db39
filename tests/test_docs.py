"""Tests that the documentation's examples run, its links resolve and its references match the code."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from chatagent.cli.command_table import COMMANDS
from chatagent.config.loader import load_config
from chatagent.config.settings import SETTING_SPECS
from chatagent.tui import keymap
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def extract_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("name", ["guide.md", "python.md"])
def test_python_examples_run(name):
    program = "\n".join(extract_code_blocks(read_page(name), "python"))
    assert "assert" in program
    exec(compile(program, name, "exec"), {"__name__": "example"})


def test_postgres_example_runs(postgres):
    import psycopg

    (program,) = extract_code_blocks(read_page("databases.md"), "py")
    exec(program.replace("postgresql://localhost/chat", postgres), {})
    with psycopg.connect(postgres) as connection:
        assert connection.execute("SELECT name, message_count FROM chat_threads").fetchall() == [
            ("shared", 2)
        ]


def test_debugging_walkthrough_runs(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (source := Path("support.py")).write_text(read_page("support.py"))
    (script,), (test_source,) = (
        extract_code_blocks(read_page("debugging.md"), language) for language in ("sh", "py")
    )
    for command, _, exit_code in (line.partition("  # exits with ") for line in script.splitlines()):
        if command == "fix":
            source.write_text(source.read_text().replace(".text}", ".text.lower()}"))
        else:
            cli(*shlex.split(command)[1:], code=int(exit_code or 0))
    exec(f"{test_source}\ntest_billing()", {})
    source.write_text(source.read_text().replace("Be brief.", "Be thorough."))
    assert "[-brief-]→{+thorough+}" in cli("check", "case.yaml", "--graph", "support.py:graph", code=1).out
    del sys.modules["support"]


def test_cli_page_lists_same_commands_and_flags_as_help(cli):
    text = read_page("cli.md")
    help_text = "".join(cli(*command, "--help").out for command in [(), *zip(COMMANDS)])
    assert re.findall(r"^\| `([a-z]+)", text, re.MULTILINE) == list(COMMANDS)
    assert set(re.findall(r"--[a-z][a-z-]*", text)) == set(re.findall(r"--[a-z][a-z-]*", help_text))


def test_every_key_and_setting_is_documented(config_file):
    labels = {
        keymap.format_key_label(key) for command in keymap.COMMANDS for key in command.keys_by_scope.values()
    }
    assert {label for label in labels if f"`{label}`" not in read_page("tui.md")} == set()
    assert {name for name in SETTING_SPECS if f"`{name}`" not in read_page("configuration.md")} == set()
    config_file.write_text(extract_code_blocks(read_page("configuration.md"), "toml")[0])
    assert list(load_config().mcp) == ["notes"]
    config_file.write_text("\n".join(extract_code_blocks(read_page("models.md"), "toml")))
    assert load_config().with_options({"preset": "reviewer"}).param == {"top_p": 0.9}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_link_targets_exist(path):
    targets = re.findall(r"\]\((?!http)([^)#]+)", path.read_text("utf-8"))
    assert [target for target in targets if not (path.parent / target).exists()] == []


def test_graph_in_langgraph_json_replies(monkeypatch):
    import json
    import runpy

    monkeypatch.setenv("CHATAGENT_MODEL", "echo")
    file, name = json.loads((ROOT / "langgraph.json").read_text())["graphs"]["chatagent"].split(":")
    assert runpy.run_path(ROOT / file)[name].invoke({"messages": ["hi"]})["messages"][-1].text.endswith("hi")
