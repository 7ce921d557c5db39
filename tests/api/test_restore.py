"""Tests for restoring the files that the agent wrote to their contents at a checkpoint."""

import io
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatagent import Chat, ChatError
from chatagent.presentation import erasure_questions
from chatagent.storage.file_records import content_to_bytes, encode_content
from tests.support.observers import collect_notices, read_stored_bytes
from tests.support.scripted_model import build_tool_call_prompt
from tests.support.tui_driver import launch_tui


def write_file_with_agent(thread, content, path="a.txt"):
    thread.send(build_tool_call_prompt(("write_file", {"path": path, "content": content})))
    return thread.approve().after.checkpoint


def read_tree(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text() if path.is_file() else None
        for path in directory.rglob("*")
    }


@pytest.fixture(params=["sqlite", "postgres"])
def backend_thread(request, model, workspace):
    """Yield a thread on SQLite, and one on PostgreSQL."""
    db = request.getfixturevalue("postgres") if request.param == "postgres" else None
    with Chat(db, model=model, workspace=workspace) as chat:
        yield chat.thread("test")


def test_restore_works_for_any_checkpoint_on_any_branch_and_can_be_undone(backend_thread, workspace):
    thread = backend_thread
    (workspace / "a.txt").write_text("mine")
    (workspace / "other.txt").write_text("untouched")
    start, initial_tree = thread.send("hi").after.checkpoint, read_tree(workspace)
    trees_by_checkpoint = {start: initial_tree}
    for content, path in (("one", "a.txt"), ("new", "deep/er/b.txt"), ("two" * 300, "a.txt")):
        checkpoint = write_file_with_agent(thread, content, path)
        trees_by_checkpoint[checkpoint] = read_tree(workspace)
    thread.switch(start)
    trees_by_checkpoint[write_file_with_agent(thread, "three")] = initial_tree | {
        "a.txt": "three"
    }  # with no restore in between
    head = thread.head
    for checkpoint in [*trees_by_checkpoint, *reversed(trees_by_checkpoint)]:
        before = read_tree(workspace)
        restored, skipped = thread.restore(checkpoint)
        assert (read_tree(workspace), skipped, thread.head) == (trees_by_checkpoint[checkpoint], {}, head)
        if restored:
            assert (thread.undo(), read_tree(workspace)) == ("restore", before)
            assert (thread.redo(), read_tree(workspace), thread.head) == (
                "restore",
                trees_by_checkpoint[checkpoint],
                head,
            )
    thread.prune()
    thread.restore(start, overwrite=["a.txt"])
    assert (workspace / "a.txt").read_text() == "mine"


@given(
    st.binary()
    | st.builds(str.encode, st.text("a猫\r\n\ufeff"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
)
def test_content_encoding_round_trips_arbitrary_bytes(data):
    assert content_to_bytes(encode_content(data)) == data


def test_user_modified_file_requires_overwrite_on_every_restore(thread, workspace):
    first = write_file_with_agent(thread, "one")
    write_file_with_agent(thread, "two")
    (file := workspace / "a.txt").write_text("my work")
    for _ in range(2):
        assert list(thread.restore(first).skipped) == ["a.txt"] and file.read_text() == "my work"
        thread.restore(first, overwrite=["a.txt"])
        assert file.read_text() == "one"
        thread.undo()
        assert file.read_text() == "my work"


def test_undo_and_stale_plan_do_not_overwrite_a_user_modified_file(thread, workspace):
    first = write_file_with_agent(thread, "one")
    write_file_with_agent(thread, "two")
    plan, file, notices = thread.plan_to_restore(first), workspace / "a.txt", collect_notices(thread)
    thread.restore(first)
    file.write_text("my work")
    thread.undo()
    assert "in the meantime" in thread.restore(only=plan).skipped["a.txt"] and "Skipped: a.txt" in notices[0]
    assert file.read_text() == "my work"


def test_user_edit_between_two_agent_writes_is_preserved(thread, workspace):
    first = write_file_with_agent(thread, "one")
    (file := workspace / "a.txt").write_text("one, and mine")
    os.utime(file, (new_mtime := file.stat().st_mtime + 0.01, new_mtime))
    second = write_file_with_agent(thread, "one, mine, and two")
    assert "includes your change" in thread.restore(first).skipped["a.txt"]
    thread.restore(first, overwrite=["a.txt"])
    assert file.read_text() == "one"
    assert thread.restore(second).skipped == {}
    thread.switch(first)
    assert (thread.restore().skipped, file.read_text()) == ({}, "one, and mine")


def test_restore_modifies_only_the_currently_specified_workspace(thread, workspace, home, cli):
    start = thread.send("hi").after.checkpoint
    write_file_with_agent(thread, "one")
    shutil.copytree(workspace, home / "copy")
    assert "--workspace" in cli("restore", start, "--yes", code=2).err
    assert str(workspace) in cli("restore", start, "--workspace", "copy", "--yes").out
    assert read_tree(workspace) == read_tree(home / "copy") == {"a.txt": "one"}
    workspace.rename("moved")
    cli("restore", start, "--workspace", "moved", "--yes")
    assert read_tree(home / "moved") == {}
    shutil.rmtree(home / "cache")  # simulates a database from another user
    assert "--workspace" in cli("undo", code=2).err
    cli("undo", "--workspace", "moved")
    assert read_tree(home / "moved") == {"a.txt": "one"}


def test_restore_skips_symlinks_and_preserves_file_mode(thread, workspace, home):
    (file := workspace / "a.txt").write_text("mine")
    file.chmod(0o600)
    start = thread.send("hi").after.checkpoint
    write_file_with_agent(thread, "one")
    (home / "outside").write_text("one")
    file.unlink(), file.symlink_to(home / "outside")
    assert "link" in thread.restore(start, overwrite=["a.txt"]).skipped["a.txt"]
    file.unlink()
    thread.restore(start, overwrite=["a.txt"])
    assert (file.read_text(), file.stat().st_mode & 0o777, (home / "outside").read_text()) == (
        "mine",
        0o600,
        "one",
    )


def test_copied_thread_includes_file_versions_and_hidden_files_require_overwrite(
    chat, thread, workspace, home
):
    write_file_with_agent(thread, "one")
    write_file_with_agent(thread, "echo", ".hooks/run")
    shutil.rmtree(workspace), workspace.mkdir()
    chat.export("stock.db", "langgraph")
    for source in ("chat.db", "stock.db"):
        with Chat(home / f"from-{source}", workspace=workspace) as target_chat:
            history = target_chat.history(target_chat.copy_thread(source, thread.id))
            assert [
                (change.path, change.restored_content) for change in history.plan_to_restore().changes
            ] == [
                (".hooks/run", b"echo"),
                ("a.txt", b"one"),
            ]
    thread.restore(overwrite=["a.txt", ".hooks/run"])
    thread.restore("@-4")
    assert (list(thread.restore().skipped), read_tree(workspace)) == ([".hooks/run"], {"a.txt": "one"})


def test_cherry_picked_turn_includes_its_file_versions(thread, workspace):
    source_checkpoint = write_file_with_agent(thread, "one")
    thread.switch("@-2")
    thread.send("b")
    assert (thread.restore().restored, read_tree(workspace)) == (["a.txt"], {})
    thread.pick(1, source_checkpoint)
    assert (thread.restore().restored, read_tree(workspace)) == (["a.txt"], {"a.txt": "one"})


def test_identical_file_contents_are_stored_once(thread, workspace, chat):
    (workspace / "a.txt").write_text("zanzibar " * 1000)
    start = thread.send("hi").after.checkpoint
    for _ in range(3):
        write_file_with_agent(thread, "one")
        thread.restore(start)
    count_query = "SELECT count(*) FROM chat_objects WHERE instr(data, ?) AND NOT instr(data, '+one')"
    assert chat.store.db.fetch_value(count_query, b"zanzibar zanzibar") == 1


@pytest.mark.parametrize("secret", ["pin:zq", "a long secret\n" * 100], ids=["short", "long"])
@pytest.mark.parametrize("erasure_kind", ["message", "text", "prune", "delete"])
def test_erasure_removes_stored_file_contents(chat, thread, workspace, home, erasure_kind, secret):
    (file := workspace / "a.txt").write_bytes("old\r\n".encode("utf-16"))
    start = thread.send("hi").after.checkpoint
    secret_checkpoint = write_file_with_agent(thread, secret)
    thread.edit(3, "write it")
    write_file_with_agent(thread, "later")
    thread.restore(secret_checkpoint)
    if erasure_kind == "message":
        thread.forget(3), thread.forget(4)
    elif erasure_kind == "text":
        chat.forget_text(secret.splitlines()[0])
    else:
        thread.undo()
        thread.switch(start)
        write_file_with_agent(thread, "another branch")
        assert "files will be erased: a.txt" in erasure_questions.format_prune_question(
            thread.view, thread.find_prunable_checkpoints()
        )
        getattr(thread, erasure_kind)()
    for encoding in ("utf-8", "utf-16-le"):
        assert secret.splitlines()[0].encode(encoding) not in read_stored_bytes(home)
    if erasure_kind in ("message", "text"):
        assert "forgotten" in thread.restore(secret_checkpoint, overwrite=["a.txt"]).skipped.get(
            "a.txt", "forgotten"
        )
    if erasure_kind != "delete":
        thread.restore(start, overwrite=["a.txt"])
        assert file.read_bytes() == "old\r\n".encode("utf-16")


def test_redaction_placeholder_is_never_written_to_a_file(backend_thread, workspace):
    first = write_file_with_agent(backend_thread, "the password is swordfish")
    write_file_with_agent(backend_thread, "two")
    backend_thread.forget(2)
    assert backend_thread.restore(first) == ([], {"a.txt": "Part of that version was forgotten."})
    assert read_tree(workspace) == {"a.txt": "two"}


def test_restore_command_shows_diff_and_requires_confirmation(thread, workspace, cli, monkeypatch):
    start = thread.send("hi").after.checkpoint
    write_file_with_agent(thread, "one\x1b[2J")
    write_file_with_agent(thread, "one", "b.txt")
    (workspace / "b.txt").write_text("mine")
    restore_command = "restore", start, "--workspace", workspace

    def set_stdin(text):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))

    set_stdin("n\n")
    assert "remove a.txt\n@@ -1 +0,0 @@\n-one␛[2J" in cli(*restore_command, code=1).err
    assert "--yes" in cli(*restore_command, code=2).err and len(read_tree(workspace)) == 2
    assert cli(*restore_command, "--yes", "--json", code=1)["restored"] == ["a.txt"]
    assert read_tree(workspace) == {"b.txt": "mine"}
    set_stdin("y\n")
    cli(*restore_command, "--yes")
    assert read_tree(workspace) == {}
    cli("undo"), cli("undo")
    assert read_tree(workspace) == {"a.txt": "one\x1b[2J", "b.txt": "mine"}
    with pytest.raises(ChatError, match="no checkpoint"):
        thread.restore("nowhere")


async def test_tui_offers_restore_when_the_head_moves(model, workspace):
    with Chat(model=model, workspace=workspace) as chat:
        write_file_with_agent(chat.thread(), "one")
    async with launch_tui(lambda: Chat(model=model, workspace=workspace)) as tui:
        await tui.press_keys("up", "u")
        await tui.wait_until("1 file differs")
        await tui.press_keys("f10")
        await tui.wait_until("-one")
        await tui.press_keys("y")
        assert read_tree(workspace) == {} and "Restored 1 file" in tui.get_screen_text()
        await tui.press_keys("u")
        assert read_tree(workspace) == {"a.txt": "one"}
        (workspace / "a.txt").write_text("mine")
        await tui.press_keys("f10")
        await tui.wait_until("-mine")
        await tui.press_keys("y")
        await tui.wait_until("Confirm this file")
        await tui.press_keys("n")
        assert read_tree(workspace) == {"a.txt": "mine"} and "Skipped" in tui.get_screen_text()
