"""Tests that exports preserve content, and that an import restores nothing that the user erased."""

import json
from pathlib import Path

import pytest

from chatagent import Chat
from chatagent.system.file_content import FileContent
from tests.support.observers import read_stored_bytes
from tests.support.paths import FIXTURES
from tests.support.pseudo_terminal import PseudoTerminal
from tests.support.scripted_model import ScriptedModel, build_tool_call_prompt, get_texts

RIGHT_TO_LEFT = "\u2067שלום\u2069 and \u202bعالم\u202c"


def write_through_agent(thread, content):
    """Have the agent write `content` to notes.txt, and return the resulting checkpoint ID."""
    thread.send(build_tool_call_prompt(("write_file", {"path": "notes.txt", "content": content})))
    return thread.approve().after.checkpoint


def test_restore_works_after_a_json_import(chat, thread, workspace):
    (path := workspace / "notes.txt").write_bytes(original := "original\r\n".encode("utf-16"))
    initial_checkpoint_id = thread.send("hello").after.checkpoint
    first_write_checkpoint_id = write_through_agent(thread, "one\n" * 500)
    first_bytes = path.read_bytes()
    write_through_agent(thread, "two\n")
    thread.restore(first_write_checkpoint_id)
    chat.export("export.json", "json")
    with Chat("other.db", workspace=workspace) as other_chat:
        imported = other_chat.history(other_chat.import_from("export.json").threads[0])
        assert (imported.restore(initial_checkpoint_id).restored, path.read_bytes()) == (
            ["notes.txt"],
            original,
        )
        assert (imported.restore(first_write_checkpoint_id).restored, path.read_bytes()) == (
            ["notes.txt"],
            first_bytes,
        )
        assert other_chat.import_from("export.json").unchanged == 1


@pytest.mark.parametrize(("field", "value"), [("path", 7), ("before", {"text": 1}), ("checkpoint", "other")])
def test_corrupt_file_version_fails_the_import(chat, thread, cli, field, value):
    write_through_agent(thread, "one")
    chat.export("export.json", "json")
    exported = json.loads(Path("export.json").read_text())
    next(entry for entry in exported[0]["checkpoints"] if "files" in entry)["files"][0][field] = value
    Path("export.json").write_text(json.dumps(exported))
    assert "Nothing was imported" in cli("import", "export.json", "--db", "other.db", code=1).err


def test_markdown_export_puts_attachments_in_a_code_fence(thread, cli):
    thread.send("Review this.", attach=[FileContent("a.md", b"```py\nx = 1\n```")])
    assert (
        '> attached: a.md\n\n````\n<file name="a.md">\n```py\nx = 1\n```\n</file>\n````' in cli("export").out
    )


def test_piped_output_preserves_right_to_left_text(cli):
    assert RIGHT_TO_LEFT in cli("send", RIGHT_TO_LEFT).out
    for command in ("show", "context", "export", "export --format openai", "diff @-1", "state"):
        assert RIGHT_TO_LEFT in cli(*command.split()).out, command
    for command in ("export", "threads", "threads --json", "log", "search and", "versions 1", "inspect"):
        result = cli(*command.split())
        assert "\ufffd" not in str(result), command


@pytest.mark.parametrize(
    "command",
    ["show", "log", "threads", "export", "export --format json", "export --format openai", "replay"],
)
def test_terminal_output_escapes_control_characters_in_messages(cli, command):
    cli("send", "a \x1b]52;c;AAAA\x07 \x9b31m \u202e b")
    with PseudoTerminal(*command.split()) as terminal:
        assert terminal.wait_for_exit() == 0
    assert b"AAAA" in terminal.output
    assert not any(control in terminal.output.decode() for control in ("\x1b]", "\x07", "\x9b", "\u202e"))


@pytest.fixture(params=["sqlite", "postgres"])
def destination(request):
    database = request.getfixturevalue("postgres") if request.param == "postgres" else "destination.db"
    with Chat(database, model=ScriptedModel()) as chat:
        yield chat


@pytest.mark.parametrize("name", ["chatgpt.json", "claude.json"])
def test_a_pruned_branch_of_a_chat_export_stays_pruned(destination, name):
    histories = map(destination.history, destination.import_from(FIXTURES / name).threads)
    history = next(history for history in histories if len(history.branches()) > 1)
    history.prune()
    expected = [checkpoint.id for checkpoint in history.log(all=True)]
    result = destination.import_from(FIXTURES / name)
    assert ([checkpoint.id for checkpoint in history.log(all=True)], result.threads) == (expected, [])
    assert result.left_out["withheld"] > 0
    history.delete()
    destination.import_from(FIXTURES / name)
    assert len(destination.history(history.id).branches()) > 1


@pytest.mark.parametrize("format", ["json", "langgraph"])
def test_reimport_of_an_extended_source_restores_no_pruned_branch(chat, thread, destination, format):
    pruned_tip = thread.send("zanzibar").after.checkpoint
    thread.edit(1, "edited", regenerate=True)
    chat.export("export", format)
    (imported := destination.history(destination.import_from("export").threads[0])).prune()
    thread.send("new on the edited branch")
    thread.send("new on the pruned branch", at=pruned_tip)
    chat.export("export", format, overwrite=True)
    destination.import_from("export")
    assert [get_texts(imported.snapshot(branch.checkpoint))[::2] for branch in imported.branches()] == [
        ["edited", "new on the edited branch"]
    ]
    assert destination.search("re zanzibar") == destination.search("pruned") == []


@pytest.mark.parametrize("format", ["json", "langgraph"])
def test_reimport_of_an_extended_source_restores_no_forgotten_message(chat, thread, home, format):
    thread.send("my password is zanzibar", window=4)
    thread.send("second")
    chat.export("export", format)
    Path("copy").mkdir()
    with Chat(home / "copy" / "chat.db") as other_chat:
        (imported := other_chat.history(other_chat.import_from("export").threads[0])).forget(1)
        thread.remove(3)
        thread.send("third", window=20)
        chat.export("export", format, overwrite=True)
        assert other_chat.import_from("export").threads == [imported.id]
        assert get_texts(imported.snapshot(thread.head))[-2:] == ["third", "re: third"]
        assert b"zanzibar" not in read_stored_bytes(home / "copy")


def test_json_export_includes_the_record_of_pruned_branches(chat, thread, destination):
    thread.send("a")
    thread.edit(1, "edited", regenerate=True)
    chat.export("before.json", "json")
    thread.prune()
    chat.export("after.json", "json")
    destination.import_from("after.json")
    assert destination.import_from("before.json").unchanged == 1
