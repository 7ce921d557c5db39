"""Tests of the CLI's commands: output, exit codes, configuration precedence and option handling."""

import inspect
import io
import os
import signal
import subprocess
import sys

import pytest

from chatagent import Chat, __version__
from chatagent.cli.command_spec import Resource
from chatagent.cli.command_table import COMMANDS, DEFAULT_COMMAND
from tests.support.paths import CHATAGENT
from tests.support.sample_texts import MARKUP_AND_CONTROL_TEXT
from tests.support.scripted_model import build_write_prompt


def get_message_contents(snapshot_json):
    return [message["content"] for message in snapshot_json["messages"]]


def test_command_sequence_produces_the_expected_text_and_json(cli):
    assert cli("send", "one", "--thread", "t").out == "echo (no real model, saw 1 message): one\n"
    send_result = cli("send", "-c", "two", "--window", "2", "--json")
    assert [(message["role"], message["in_window"]) for message in send_result["messages"]] == [
        ("user", True),
        ("assistant", True),
    ]
    assert {"thread", "checkpoint", "messages", "pending"} <= set(send_result)
    assert [message["in_window"] for message in cli("show", "--json")["messages"]] == [
        False,
        False,
        True,
        True,
    ]
    assert "2 earlier messages not sent" in cli("show").out

    first_message_id = cli("show", "--json")["messages"][0]["id"]
    upsert_line, count_line = cli("edit", "1", "uno").out.splitlines()
    assert (upsert_line, count_line[:14]) == (
        f"~ {first_message_id[-6:]} upserted [-one-]→{{+uno+}}",
        "4 → 4 messages",
    )
    assert cli("diff", "@-1", "--json") == {
        "added": [],
        "removed": [],
        "changed": [{"id": first_message_id, "before": "one", "after": "uno"}],
    }
    assert [version["content"] for version in cli("versions", first_message_id[-6:], "--json")] == [
        "one",
        "uno",
    ]

    assert len(cli("replay", "--json")["messages"]) == 1
    assert [(branch["current"], branch["message_count"]) for branch in cli("branches", "--json")] == [
        (False, 4),
        (True, 4),
    ]
    log = cli("log", "--json")
    assert [checkpoint["parent"] for checkpoint in log] == [
        None,
        *(checkpoint["id"] for checkpoint in log[:-1]),
    ]
    assert (log[1]["action"], log[1]["next"], log[1]["message_count"]) == ("send", ["trim"], 1)
    short_checkpoint_id = cli("log", "--all").out.splitlines()[1].split()[1]
    assert len(cli("switch", short_checkpoint_id, "--json")["messages"]) == 2
    assert "Undid switch" in cli("undo").out
    assert get_message_contents(cli("context", "three", "--json")) == ["three"]

    cli("send", "another thread")
    cli("rename", "second")
    cli("tag", "work")
    assert [(thread["name"], thread["message_count"]) for thread in cli("threads", "--json")] == [
        ("second", 2),
        ("t", 4),
    ]
    assert [thread["name"] for thread in cli("threads", "--tag", "work", "--json")] == ["second"]
    assert {"thread", "checkpoint", "message", "snippet"} <= set(cli("search", "uno", "--json")[0])


def test_read_only_commands_escape_control_characters(cli):
    cli("send", MARKUP_AND_CONTROL_TEXT)
    cli("edit", "1", f"{MARKUP_AND_CONTROL_TEXT} more", "--regenerate")
    commands = ["show", "log --all", "log --steps", "branches", "diff @-1", "inspect", "context", "threads"]
    for command in [*commands, "search привет", "versions 1", "show --json"]:
        result = cli(*command.split())
        output = str(result) if "--json" in command else result.out + result.err
        assert output
        assert not set("\x1b\x07\x9b") & set(output), command
    assert get_message_contents(cli("show", "--json"))[0] == f"{MARKUP_AND_CONTROL_TEXT} more"


def test_pending_approval_exits_with_code_3(provider, cli, workspace):
    pending_calls = cli("send", build_write_prompt("a", "b"), "--workspace", workspace, "--json", code=3)[
        "pending"
    ]
    assert "+text of a" in cli("show").out
    cli("approve", "--args", "{}", "--workspace", workspace, code=1)
    cli("approve", pending_calls[0]["id"], "--args", "[", "--workspace", workspace, code=2)
    cli(
        "approve",
        pending_calls[0]["id"],
        "--args",
        '{"path": "c", "content": ""}',
        "--workspace",
        workspace,
        code=3,
    )
    assert "no thanks" in cli("reject", "--reason", "no thanks").out
    assert [path.name for path in workspace.iterdir()] == ["c"]


@pytest.mark.parametrize("command", ["delete", "prune", "forget 1"])
def test_erasure_requires_confirmation(cli, monkeypatch, command):
    cli("send", "a")
    cli("replay")
    before = cli("log", "--all", "--json"), cli("show", "--json")
    for answer, exit_code in (("", 2), ("n\n", 1)):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        assert "cannot be undone" in cli(*command.split(), code=exit_code).err
    assert (cli("log", "--all", "--json"), cli("show", "--json")) == before
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    cli(*command.split())
    assert not cli("threads", "--json") or (cli("log", "--all", "--json"), cli("show", "--json")) != before


@pytest.mark.parametrize(
    ("arguments", "exit_code", "expected_cause"),
    [
        (["show"], 1, "no threads yet"),
        (["show", "--thread", "nope"], 1, "no thread 'nope'"),
        (["send", " ", "--thread", "new"], 2, "empty"),
        (["send", "a", "--window", "0"], 2, "`window` must be"),
        (["send", "a", "--workspace", "nowhere"], 2, "an existing directory"),
        (["send", "a", "--model", "gpt"], 2, "is not a valid model spec"),
        (["send", "a", "--model", "local:huge"], 2, "no local model"),
        (["send", "a", "--db", "."], 1, "Cannot open"),
        (["--db", "other.db", "show"], 2, "after the command"),
        (["sned"], 2, "invalid choice"),
        ([], 2, "needs a terminal"),
    ],
)
def test_invalid_invocation_reports_its_cause(cli, arguments, exit_code, expected_cause):
    result = cli(*arguments, code=exit_code)
    assert (expected_cause in result.err, result.out) == (True, "")
    assert cli("threads", "--json") == []


def test_setting_precedence_is_flag_then_thread_then_environment_then_file(cli, config_file, monkeypatch):
    def count_window_messages(*arguments):
        return sum(message["in_window"] for message in cli("show", "--json", *arguments)["messages"])

    for text in "abcde":
        cli("send", "-c", text)
    config_file.write_bytes("\ufeff# мой файл\r\nwindow = 8\r\n".encode())
    assert count_window_messages() == 8
    monkeypatch.setenv("CHATAGENT_WINDOW", "6")
    assert count_window_messages() == 6
    cli("replay", "--window", "4")
    assert (count_window_messages(), count_window_messages("--window", "2"), count_window_messages()) == (
        4,
        2,
        4,
    )


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (b"windw = 4", "Unknown setting `windw`"),
        (b"window = true", "`window` in"),
        (b"model = echo", "line 1"),
        (b'docs = "C:\\Users"', "single quotes"),
        (b'allow = "write_file"', "a list of tool names"),
        ('system = "café"'.encode("latin-1"), "not UTF-8"),
    ],
)
def test_invalid_config_error_names_the_file_and_cause(cli, config_file, content, expected_cause):
    config_file.write_bytes(content)
    stderr = cli("threads", code=2).err
    assert (expected_cause in stderr, "config.toml" in stderr) == (True, True)


def test_edit_without_text_opens_the_external_editor(cli, monkeypatch, home):
    (home / "editor.py").write_text("import sys; open(sys.argv[1], 'a').write('second line\\n')")
    monkeypatch.setenv("EDITOR", f"{sys.executable} {home / 'editor.py'}")
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    cli("send", "first line")
    assert get_message_contents(cli("edit", "1", "--json")) == ["first line\nsecond line"]


def test_stdin_bom_and_crlf_are_normalized(cli):
    subprocess.run(
        [*CHATAGENT, "send", "-"],
        input="\ufeffпервая\r\nsecond\r\n".encode(),
        check=True,
        capture_output=True,
    )
    assert get_message_contents(cli("show", "--json"))[0] == "первая\nsecond"


def test_an_export_is_utf_8_in_any_locale(cli):
    cli("send", "привет")
    result = subprocess.run(
        [*CHATAGENT, "export"], env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert "привет".encode() in result.stdout


def test_broken_pipe_prints_no_error_and_the_reply_is_saved(cli):
    for arguments in (["send", "a"], ["show"]):
        read_fd, write_fd = os.pipe()
        os.close(read_fd)
        result = subprocess.run([*CHATAGENT, *arguments], stdout=write_fd, stderr=subprocess.PIPE)
        os.close(write_fd)
        assert (result.returncode, result.stderr) == (0, b"")
    assert get_message_contents(cli("show", "--json"))[1].endswith(": a")


def test_ctrl_c_saves_the_partial_reply(provider, cli):
    provider.script = ["hang"]
    with subprocess.Popen(
        [*CHATAGENT, "send", "a"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A background job inherits SIG_IGN for SIGINT, so restore the default handler.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.read(4) == b"re: "
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert get_message_contents(cli("show", "--json")) == ["a", "re: "]


def test_terminal_output_is_colored_unless_no_color_is_set(cli, monkeypatch):
    cli("send", "a")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert "\x1b[36m" in cli("show").out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli("show").out


def test_read_only_commands_do_not_import_langgraph(cli):
    cli("send", "a")
    program = (
        "import sys; from chatagent.cli import run\n"
        "for command in 'show', 'log', 'threads', 'search a', 'inspect', 'diff @-1', 'undo':\n"
        "    assert not run(command.split())\n"
        "assert not {'langgraph', 'langchain_core', 'textual'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_version_flag_and_shell_completion(cli):
    assert cli("--version").out == f"chatagent {__version__}\n"
    script = cli("completion", "bash").out
    completion_command = (
        'COMP_WORDS=(chatagent edit --reg); COMP_CWORD=2; _shtab_chatagent; echo "${COMPREPLY[@]}"'
    )
    assert (
        subprocess.run(
            ["bash"], input=f"{script}\n{completion_command}", text=True, capture_output=True
        ).stdout
        == "--regenerate\n"
    )
    assert all("regenerate" in cli("completion", shell).out for shell in ("zsh", "fish"))


def test_demo_prints_reducer_results_and_creates_no_database(cli, home):
    output = " ".join(cli("demo").out.split())
    for expected_text in (
        "operator.add 2 messages: 'helo', 'hello' add_messages 1 message: 'hello'",
        "operator.add 3 messages: 'hello', 'Hi!', 'Hi!' add_messages 2 messages",
        "after step 2 1 message: 'It is 42.'",
        "(old + new)[-4:] tool '42'",
        "operator.add r1, r10, r2 append_in_order r1, r2, r10",
        "returns the state 6 results",
    ):
        assert expected_text in output
    assert list(home.iterdir()) == []


def test_empty_thread_can_be_read_renamed_and_deleted(cli):
    with Chat() as chat:
        chat.thread("empty")
    assert [cli(command, "--json") for command in ("log", "branches")] == [[], []]
    assert (cli("show", "--json")["messages"], cli("prune", "--json")) == ([], {"pruned": 0})
    for command in ("replay", "undo", "inspect", "edit 1 x", "versions last", "diff @-1"):
        assert "Error" not in cli(*command.split(), code=1).err
    assert cli("rename", "empty", "renamed", "--json")["name"] == "renamed"
    cli("delete", "", "--yes", code=1)
    cli("delete", "renamed", "--yes")
    assert cli("threads", "--json") == []


def test_model_file_is_saved_as_an_absolute_path(home):
    (home / "custom.gguf").touch()
    with Chat() as chat:
        (thread := chat.thread()).configure(model="local:custom.gguf")
        assert thread.settings.model == f"local:{home / 'custom.gguf'}"


@pytest.mark.parametrize(
    ("command", "exit_code", "expected_message"),
    [
        ("pin 1 --window 2", 2, "unrecognized arguments: --window"),
        ("remove 1 --model echo", 2, "unrecognized arguments: --model"),
        ("pin 1 --out --clear", 2, "contradict"),
        (
            "send b --graph tests.support.user_graphs:builder --model echo",
            2,
            "--model applies only to the built-in graph",
        ),
        ("send b --graph tests.support.user_graphs:builder --no-tools", 2, "--tools applies only"),
        ("delete t --thread t --yes", 2, "named twice"),
        ("log --graph tests.support.user_graphs:builder", 0, "--graph has no effect"),
        ("edit 1 b --recall", 0, "--recall has no effect"),
    ],
)
def test_ineffective_option_causes_an_error_or_a_warning(cli, command, exit_code, expected_message):
    assert cli("send", "a", "--thread", "t").err == ""
    assert expected_message in cli(*command.split(), code=exit_code).err


def test_every_handler_takes_the_resource_that_its_command_declares():
    expected_parameters = {
        Resource.NONE: ("options",),
        Resource.PARSER: ("parser", "options"),
        Resource.CHAT_FACTORY: ("factory", "options"),
        Resource.CHAT: ("chat", "options"),
        Resource.READ_ONLY_CHAT: ("chat", "options"),
    }
    for command in (DEFAULT_COMMAND, *COMMANDS.values()):
        parameters = tuple(inspect.signature(command.load_handler()).parameters)
        assert parameters == expected_parameters[command.resource], command.name


def test_ignored_option_rules_refer_to_declared_arguments():
    for command in COMMANDS.values():
        dests = {argument.dest for argument in (*command.arguments, *command.shared_options)}
        for rule in command.ignored_options:
            assert {rule.option.dest, *rule.when, *rule.unless} <= dests, command.name


def test_help_imports_no_handler():
    program = (
        "import sys; from chatagent.cli import run; run(['--help'])\n"
        "assert not [name for name in sys.modules if name.startswith('chatagent.cli.commands.')]"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
