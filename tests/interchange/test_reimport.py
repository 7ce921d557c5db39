"""Tests that a reimport repairs `damaged.db`, which version 0.1.0 imported from `damaged.json`."""

import json
import shutil

import pytest

from chatagent import Chat
from tests.support.interchange import (
    build_artifact_update,
    build_claude_export,
    dump_history,
    format_document,
    import_content,
    list_branch_texts,
)
from tests.support.paths import FIXTURES
from tests.support.scripted_model import get_texts

EXPORT_PATH = FIXTURES / "damaged.json"


@pytest.fixture(params=["sqlite", "postgres"])
def chat(request, model, home):
    shutil.copy(FIXTURES / "damaged.db", home / "old.db")
    db = "old.db" if request.param == "sqlite" else request.getfixturevalue("postgres")
    with Chat(db, model=model) as chat:
        if request.param == "postgres":
            chat.import_from("old.db")
        yield chat


def list_head_texts(chat, thread_id):
    return get_texts(chat.history(thread_id).snapshot())


def dump_all_snapshots(chat, thread_id):
    history = chat.history(thread_id)
    return json.dumps([history.snapshot(checkpoint.id).to_json() for checkpoint in history.log(all=True)])


def dump_checkpoints_by_thread(chat):
    return {info.id: dump_history(chat.history(info.id))[1] for info in chat.threads()}


def test_repair_adds_a_branch_once_and_changes_no_checkpoint(chat):
    before, damaged_branches = dump_checkpoints_by_thread(chat), list_branch_texts(chat.history("gpt"))
    assert list_head_texts(chat, "gpt")[1] == "It is , since spring."
    result = chat.import_from(EXPORT_PATH)
    assert (len(result.mended), result.mended, result.unchanged) == (3, result.threads, 1)
    assert "(3 repaired, on a new branch)" in str(result)
    after = dump_checkpoints_by_thread(chat)
    assert all(checkpoint in after[thread_id] for thread_id in before for checkpoint in before[thread_id])
    with Chat(":memory:") as fresh_chat:
        fresh_chat.import_from(EXPORT_PATH)
        assert all(
            list_head_texts(chat, thread_id) == list_head_texts(fresh_chat, thread_id) for thread_id in before
        )
        assert sorted(list_branch_texts(chat.history("gpt"))) == sorted(
            damaged_branches + list_branch_texts(fresh_chat.history("gpt"))
        )
    _, call_message, tool_result, _ = chat.history("Tide").snapshot().messages
    assert call_message.call_ids == [tool_result.tool_call_id]
    assert {hit.thread for hit in chat.search("crowns")} == {"gpt"}
    assert (chat.import_from(EXPORT_PATH).unchanged, dump_checkpoints_by_thread(chat)) == (4, after)
    assert chat.thread("claude").send("more").reply


def test_repair_does_not_move_the_head_of_a_modified_thread(chat):
    chat.thread("gpt").send("new prompt")
    chat.thread("claude").edit(5, "Bye")
    chat.history("claude").prune()
    heads = [chat.history(thread_id).head for thread_id in ("gpt", "claude")]
    assert len(chat.import_from(EXPORT_PATH).mended) >= 2
    assert [chat.history(thread_id).head for thread_id in ("gpt", "claude")] == heads
    assert "4821 crowns" in list_branch_texts(chat.history("gpt"))[-1][3]


def test_a_later_export_extends_the_repaired_branch(chat):
    chat.import_from(EXPORT_PATH)
    export = json.loads(EXPORT_PATH.read_text())
    export[1]["chat_messages"].append({"uuid": "m6", "sender": "human", "text": "Later"})
    result = import_content(chat, export)
    assert (result.threads, result.mended) == (["claude"], [])
    assert list_head_texts(chat, "claude")[3::3] == [format_document("quince, rye"), "Later"]
    assert import_content(chat, export).threads == []


@pytest.mark.parametrize("retained_branch", ["repaired", "damaged"])
def test_reimport_restores_neither_branch_after_pruning(chat, retained_branch):
    damaged_head = chat.history("claude").head
    chat.import_from(EXPORT_PATH)
    if retained_branch == "damaged":
        chat.history("claude").switch(damaged_head)
    chat.history("claude").prune()
    before = dump_checkpoints_by_thread(chat)
    assert (chat.import_from(EXPORT_PATH).threads, dump_checkpoints_by_thread(chat)) == ([], before)


@pytest.mark.parametrize(("thread_id", "text"), [("gpt", "Io Marsh"), ("gpt", "4821"), ("claude", "quince")])
def test_a_thread_from_which_a_text_was_forgotten_is_not_repaired(chat, thread_id, text):
    chat.forget_text(text)
    result = chat.import_from(EXPORT_PATH)
    assert (thread_id in result.threads, len(result.mended)) == (False, 2)
    assert result.left_out["withheld"]
    assert text not in dump_all_snapshots(chat, thread_id)


@pytest.mark.parametrize(
    ("thread_id", "message_id", "forgotten_text", "repaired_text"),
    [
        ("gpt", "n6", "sailor", "It is Io Marsh"),
        ("gpt", "n2", "Io Marsh", "[Gulls]"),
        ("gpt", "n5", "4821", "It is Io Marsh"),
        ("claude", "m1", "quince", "Glad to help."),
    ],
)
def test_repair_skips_a_forgotten_message(chat, thread_id, message_id, forgotten_text, repaired_text):
    chat.history(thread_id).forget(message_id)
    chat.import_from(EXPORT_PATH)
    assert forgotten_text not in dump_all_snapshots(chat, thread_id)
    assert repaired_text in dump_all_snapshots(chat, thread_id)
    assert "[forgotten]" in list_head_texts(chat, thread_id)
    assert chat.import_from(EXPORT_PATH).threads == []


def test_new_artifact_edit_does_not_restore_forgotten_text(chat):
    chat.import_from(EXPORT_PATH)
    chat.forget_text("quince")
    chat.forget_text("Pantry")
    export = json.loads(EXPORT_PATH.read_text())[1]
    reply = [{"type": "text", "text": "Changed."}, build_artifact_update("rye", "oats")]
    export["chat_messages"] += build_claude_export(*["-"] * 6, "Oats", reply)[0]["chat_messages"][6:]
    assert import_content(chat, [export]).left_out == {"withheld": 1}
    assert list_head_texts(chat, "claude")[-2:] == ["Oats", "Changed."]
    assert "quince" not in dump_all_snapshots(chat, "claude")
    assert chat.history("claude").name == "[forgotten]"


def test_a_less_complete_export_does_not_replace_an_import(chat):
    export = json.loads(EXPORT_PATH.read_text())[0] | {"id": "new"}
    import_content(chat, [export])
    export["mapping"]["n8"]["message"]["metadata"] = {}
    assert import_content(chat, [export]).threads == []
