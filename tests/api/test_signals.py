"""Tests that typed, piped and streamed text survives signals, crashes and storage failures."""

import io
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.graph import MessagesState
from textual.drivers._writer_thread import WriterThread

from chatagent import Cancelled, Chat, ChatError
from chatagent.cli import run
from chatagent.events import Token
from chatagent.system.editor import edit_text
from chatagent.system.signals import handle_termination_signals
from chatagent.tui.textual_compat import suppress_write_errors
from tests.support.paths import CHATAGENT
from tests.support.pseudo_terminal import PseudoTerminal, wait_until
from tests.support.scripted_model import ScriptedModel, get_stored_draft, get_texts
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import build_single_node_graph


def load_message_texts(db=None):
    with Chat(db) as chat:
        return get_texts(chat.history().snapshot()) if chat.threads() else []


def load_texts_from_file_copy(home):
    return load_message_texts(shutil.copy(home / "chat.db", Path(tempfile.mkdtemp(dir=home), "copy.db")))


@pytest.mark.parametrize("termination", ["close", "SIGHUP", "SIGTERM"])
@pytest.mark.parametrize("arguments", [(), ("send", "hello")])
def test_hangup_or_sigterm_shuts_down_cleanly(provider, home, termination, arguments):
    provider.script = ["hang"]
    with PseudoTerminal(*arguments) as terminal:
        if not arguments:
            terminal.read_until("Send a message")
            terminal.type_text("hello\runsent")
            terminal.read_until("Esc")
        terminal.read_until("re:")
        terminal.close() if termination == "close" else terminal.process.send_signal(
            getattr(signal, termination)
        )
        terminal.wait_for_exit()
        if not arguments and termination != "close":  # mouse reporting and the alternate screen are off
            assert terminal.output.rfind(b"[?1000l") > terminal.output.rfind(b"[?1000h")
            assert terminal.output.rfind(b"[?1049l") > terminal.output.rfind(b"[?1049h")
    assert (not (home / "chat.db-wal").exists(), load_texts_from_file_copy(home)) == (True, ["hello", "re: "])
    with Chat() as chat:
        assert get_stored_draft(chat.history()) == ("" if arguments else "unsent")


def test_hangup_preserves_text_saved_in_the_editor(cli, home, monkeypatch):
    cli("send", "first")
    script = "import sys, time; open(sys.argv[1], 'w').write('long revision'); print('saved'); time.sleep(60)"
    (home / "editor.py").write_text(script)
    monkeypatch.setenv("VISUAL", f"{sys.executable} {home / 'editor.py'}")
    with PseudoTerminal("edit", "1") as terminal:
        terminal.read_until("saved")
        terminal.close()
        terminal.wait_for_exit()
    assert (load_message_texts()[0], list(home.glob("cache/**/message.md"))) == ("first", [])
    monkeypatch.setenv("VISUAL", "true")
    with PseudoTerminal("edit", "1") as terminal:
        assert (terminal.wait_for_exit(), load_message_texts()[0]) == (0, "long revision")


def test_hangup_in_tui_editor_saves_the_text_as_a_draft(home, monkeypatch):
    script = "import sys, time; open(sys.argv[1], 'w').write('long draft'); print('saved'); time.sleep(600)"
    (home / "editor.py").write_text(script)
    monkeypatch.setenv("VISUAL", f"{sys.executable} {home / 'editor.py'}")
    with PseudoTerminal("--model", "echo") as terminal:
        terminal.read_until("Send a message")
        terminal.type_text("\x07")
        terminal.read_until("saved")
        terminal.close()
        terminal.wait_for_exit()
    with Chat() as chat:
        assert (get_stored_draft(chat.history()), list(home.glob("cache/**/message.md"))) == (
            "long draft",
            [],
        )


def test_textual_writer_thread_survives_a_closed_terminal(monkeypatch):
    controller_fd, terminal_fd = os.openpty()
    os.close(controller_fd)
    with io.TextIOWrapper(io.FileIO(terminal_fd, "w"), write_through=True) as stream:
        monkeypatch.setattr(sys, "__stderr__", stream)
        with suppress_write_errors():
            writer = WriterThread(sys.__stderr__)
            writer.write("frame")
            writer.start()
            writer.join(0.2)
            assert writer.is_alive()
            writer.stop()


def test_sigterm_during_editor_startup_terminates_the_editor(monkeypatch):
    original_popen, processes, saved_texts, quit_calls = subprocess.Popen, [], [], []

    def start_and_raise_sigterm(command):
        processes.append(original_popen(command))
        signal.raise_signal(signal.SIGTERM)
        return processes[0]

    monkeypatch.setattr(subprocess, "Popen", start_and_raise_sigterm)
    monkeypatch.setenv("VISUAL", f"{sys.executable} -c 'import time; time.sleep(20)'")
    with handle_termination_signals(lambda: quit_calls.append(True)):
        edit_text("draft", saved_texts.append)
    assert (processes[0].returncode, saved_texts, quit_calls) == (-signal.SIGTERM, ["draft"], [True])


@pytest.mark.parametrize("next_command", ["send", "replay"])
def test_partial_reply_survives_sigkill(provider, cli, next_command):
    provider.script = ["hang"]
    with PseudoTerminal("send", "a") as terminal:
        terminal.read_until("re:")
        wait_until(lambda: load_message_texts() == ["a", "re: "])
    assert cli("show", "--json")["messages"][1]["cut_short"]
    cli(*{"send": ["send", "-c", "b"], "replay": ["replay"]}[next_command])
    assert (
        load_message_texts() == {"send": ["a", "re: ", "b", "re: b"], "replay": ["a", "re: a"]}[next_command]
    )
    with Chat() as chat:
        assert "partial" not in chat.history().view.metadata.to_json()


def test_cancel_stores_partial_output_of_a_user_graph_outside_the_state(cli):
    model = ScriptedModel(next_failure="hang")

    async def call_model(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    with Chat(graph=build_single_node_graph(MessagesState, call_model)) as chat:
        thread = chat.thread(listener=lambda event: isinstance(event, Token) and thread.cancel())
        with pytest.raises(Cancelled):
            thread.send("a")
        assert (get_texts(thread.snapshot()), thread.snapshot().unfinished) == (["a"], True)
        assert "answer: partial output before it was stopped\nre: " in cli("show").out


def test_database_file_is_complete_without_wal_when_idle(thread, home):
    for number in range(11):
        thread.send(f"prompt {number}")
    wait_until(lambda: (home / "chat.db-wal").stat().st_size == 0)
    assert len(load_texts_from_file_copy(home)) == 22


def test_backup_is_complete_private_and_restorable(cli, chat, thread, home):
    thread.send("earlier")
    cli("backup", "copy.db")
    assert "exists" in cli("backup", "copy.db", code=1).err
    assert "database itself" in cli("backup", "chat.db", "--yes", code=1).err
    assert [(path.name, path.stat().st_mode & 0o777) for path in home.glob("copy*")] == [("copy.db", 0o600)]
    thread.send("later")
    for name in ("chat.db", "chat.db-wal"):  # simulates the files after a crash
        shutil.copy(name, name.replace("chat", "crashed"))
    cli("backup", "crashed.db", "--db", "copy.db", "--yes")
    assert load_message_texts("crashed.db") == ["earlier", "re: earlier"]
    with closing(sqlite3.connect("crashed.db")) as db:
        assert [
            db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("integrity_check", "journal_mode")
        ] == ["ok", "wal"]


@pytest.mark.parametrize("has_wal", [False, True])
def test_show_and_export_work_in_a_read_only_directory(thread, has_wal):
    thread.send("a")
    with thread.view.store.db.lock, tempfile.TemporaryDirectory() as directory:
        if not has_wal:
            thread.view.store.db.truncate_wal()
        for name in ["chat.db", "chat.db-wal"][: 1 + has_wal]:
            Path(shutil.copy(name, directory)).chmod(0o644)
        Path(directory).chmod(0o555)
        program = (
            "import os, chatagent.interchange.exporters.export, chatagent.cli as cli\n"
            "for command in 'show', 'export --format json', 'log': cli.run(command.split())\n"
            "os.chdir('/'), os.geteuid() or os.setuid(65534), print('now')\n"  # root ignores file modes
            f"os.environ.update(XDG_CONFIG_HOME='/none', CHATAGENT_DB='{directory}/chat.db')\n"
            "assert not any(cli.run(c.split()) for c in ('show', 'export', 'export --format json', 'log'))"
        )
        output = subprocess.run(
            [sys.executable, "-c", program], check=True, capture_output=True, text=True
        ).stdout
        assert output.partition("now")[2].count("re: a") >= 3
        Path(directory).chmod(0o700)


def send_with_stdin(*arguments, stdin_data):
    subprocess.run(
        [*CHATAGENT, "send", "--model", "echo", *arguments], input=stdin_data, check=True, capture_output=True
    )
    with Chat() as chat:
        return chat.history().snapshot().messages[0]


def test_piped_input_is_sent_with_the_text():
    assert send_with_stdin("review this", stdin_data=b"-old\n+new\n").content == "-old\n+new\n\nreview this"
    assert send_with_stdin("alone", stdin_data=b"\n").content == "alone"


def test_an_attachment_can_come_from_a_pipe(home):
    os.mkfifo(home / "pipe")
    threading.Thread(target=(home / "pipe").write_text, args=["from the pipe"], daemon=True).start()
    message = send_with_stdin("look", "--attach", "pipe", "--attach", "-", stdin_data=b"\x89PNG\r\n\x1a\n")
    assert (message.content, "from the pipe" in message.full_text) == ("look", True)
    assert (message.attachments, message.media[0]["mime_type"]) == (["pipe", "standard input"], "image/png")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
def test_byte_order_mark_is_decoded_in_stdin_attachments_docs_and_config(config_file, home, encoding):
    def encode_with_bom(text):
        return f"\ufeff{text}\r\n".encode(encoding)

    (home / "docs").mkdir()
    (home / "docs" / "a.txt").write_bytes(encode_with_bom("ёжик в лесу"))
    config_file.write_bytes(encode_with_bom('system = "будь краток"'))
    message = send_with_stdin(
        "-", "--attach", "docs/a.txt", "--docs", "docs", stdin_data=encode_with_bom("ёжик\r\nгде")
    )
    assert message.full_text == 'ёжик\nгде\n\n<file name="a.txt">\nёжик в лесу\n\n</file>'
    with Chat() as chat:
        state = chat.history().snapshot().state
    assert (state["settings"]["system"], state["results"][0]["text"]) == ("будь краток", "ёжик в лесу")


def test_send_in_a_terminal_requires_confirmation_before_a_download(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with PseudoTerminal("send", "hi") as terminal:
        terminal.read_until("3.4 GB download")
        terminal.type_text("n\n")
        assert (terminal.wait_for_exit(), load_message_texts()) == (1, [])
    with PseudoTerminal("send", "hi") as terminal:
        terminal.type_text("y\n")
        terminal.read_until("Cannot download")


async def test_unsaved_edit_survives_escape_and_quit(model):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("a")
        await tui.press_keys("up", "home", "e", "b", "escape")
        assert tui.get_message_texts()[0] == "a"
        await tui.press_keys("e", "c", "ctrl+q")
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.press_keys("up", "home", "e")
        assert "(unsaved edit)" in tui.get_screen_text()
        await tui.press_keys("enter")
        assert tui.get_message_texts()[0] == "abc"
        await tui.press_keys("e", "x", "escape", "e", "ctrl+o", "escape")
        assert "revisions" not in tui.app.session.history.view.metadata.to_json()


@pytest.mark.parametrize("second_draft", ["", "second"])
async def test_quitting_one_tui_preserves_the_draft_of_another(model, thread, second_draft):
    thread.send("a")
    async with launch_tui(lambda: Chat(model=model)) as second_tui:
        async with launch_tui(lambda: Chat(model=model)) as first_tui:
            await first_tui.press_keys(*"first", "ctrl+q")
        second_tui.app.prompt.set_text(second_draft)
        await second_tui.app.action_quit()
    async with launch_tui(lambda: Chat(model=model)) as tui:
        assert tui.app.prompt.text == "\n\n".join(filter(None, ["first", second_draft]))
        await tui.press_keys("enter")
        assert get_stored_draft(thread) == ""


async def test_unsaved_reply_stays_on_screen_until_the_write_succeeds(model):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("a")
        connections = tui.app.session.chat.store.db, tui.app.session.engine.chat.store.db

        def set_read_only(is_read_only):
            for db in connections:
                db.run_query(f"PRAGMA query_only = {is_read_only}")

        class ReadOnlyTrigger(list):
            def append(self, request):
                set_read_only(True)

        model.requests = ReadOnlyTrigger()
        await tui.send_prompts("b")
        assert (
            "re: b" in tui.get_screen_text(),
            "not saved yet" in tui.get_screen_text(),
            load_message_texts()[-1],
        ) == (True, True, "b")
        set_read_only(False)
        await tui.wait_until(lambda: "not saved yet" not in tui.get_screen_text())
        assert ("re: b" in tui.get_screen_text(), load_message_texts()[-1]) == (True, "re: b")


async def test_tui_reports_a_deleted_database_and_can_still_back_up(model, home):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("a")
        for path in home.glob("chat.db*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        await tui.wait_until("was deleted")
        await tui.send_prompts("b")
        assert (tui.app.prompt.text, len(model.requests)) == ("b", 1)
        await tui.run_command("Back up the database")
        await tui.press_keys("enter")
    assert (load_message_texts("chat-backup.db"), tui.app.session.unsaved.texts) == (["a", "re: a"], ["b"])


def test_write_fails_after_the_database_file_is_replaced(thread, home):
    thread.send("a")
    assert run(["backup", "copy.db"]) == 0
    (home / "copy.db").replace(home / "chat.db")
    with pytest.raises(ChatError, match="deleted or replaced"):
        thread.send("b")
