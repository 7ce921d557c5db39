"""Tests that the "left out" mark applies to one version of a message, on every branch."""

import json
from pathlib import Path

import pytest

from chatagent import Chat
from chatagent.storage.left_out_versions import compute_fingerprint
from tests.support.observers import read_stored_bytes
from tests.support.scripted_model import ScriptedModel, build_tool_call_prompt, get_texts


@pytest.fixture(params=["sqlite", "postgres"])
def chat(request, model):
    database = request.getfixturevalue("postgres") if request.param == "postgres" else None
    with Chat(database, model=model) as chat:
        yield chat


def send_and_get_request(thread, model, **options):
    preview = thread.snapshot(options.get("at", "@")).next_request("next")
    thread.send("next", **options)
    assert get_texts(preview.messages) == get_texts(model.requests[-1])
    return get_texts(model.requests[-1])


def test_mark_applies_to_send_at_an_earlier_checkpoint(thread, model):
    before_mark = thread.send("private").after.checkpoint
    thread.mark(1, "left out")
    assert send_and_get_request(thread, model, at=before_mark) == ["next"]


def test_mark_applies_after_stepping_versions(thread, model):
    thread.send("private")
    thread.send("question")
    thread.edit(3, "other question", regenerate=True)
    thread.mark(1, "left out")
    thread.step_version(3, -1)
    assert send_and_get_request(thread, model) == ["question", "re: question", "next"]


def test_mark_applies_to_a_mid_turn_replay(thread, model):
    thread.send("private")
    thread.send("question")
    before_reply = thread.log()[-2].id
    thread.edit(3, "other question", regenerate=True)
    thread.mark(1, "left out")
    thread.replay(before_reply)
    assert get_texts(model.requests[-1]) == ["question"]


def test_a_replayed_reply_does_not_inherit_the_mark_even_with_the_same_text(thread, model):
    prompt = build_tool_call_prompt(("calculator", {"expression": "1+1"}))
    thread.send(prompt)
    thread.mark(2, "left out")
    marked = thread.mark(4, "left out").after.checkpoint
    assert not any(thread.regenerate().after.marks.values())
    assert send_and_get_request(thread, model) == [prompt, "", "2", "re: 2", "next"]
    assert send_and_get_request(thread, model, at=marked) == [prompt, "next"]


def test_an_edit_is_a_new_version_and_the_old_one_stays_left_out(thread, model):
    thread.send("private")
    thread.mark(1, "left out")
    thread.edit(1, "public")
    assert send_and_get_request(thread, model) == ["public", "re: private", "next"]
    thread.step_version(1, -1)
    assert send_and_get_request(thread, model) == ["next"]


def test_request_starts_with_reply_to_left_out_prompt_only_if_reply_is_pinned(thread, model):
    start = thread.send("private").after.checkpoint
    assert thread.mark(1, "left out").after.window == set()
    assert send_and_get_request(thread, model) == ["next"]
    thread.mark(2, "pinned", at=start)
    assert send_and_get_request(thread, model) == ["re: private", "next"]


def test_a_rebase_leaves_out_the_reply_only_on_its_own_branch(thread):
    for text in ("a", "private", "c"):
        thread.send(text)
    thread.mark(3, "left out")
    assert thread.replay(all=True).after.window == {0, 1, 4, 5}
    assert [thread.undo(), thread.undo()] == ["replay", "leave out"]
    assert thread.snapshot().window == set(range(6))


def test_clearing_the_mark_applies_to_every_branch(thread, model):
    thread.send("private")
    marked = thread.mark(1, "left out").after.checkpoint
    thread.mark(1, "")
    assert send_and_get_request(thread, model, at=marked) == ["private", "re: private", "next"]


@pytest.mark.parametrize("second_mark", ["left out", "pinned", ""])
def test_undo_and_redo_restore_the_previous_mark(thread, second_mark):
    first = thread.send("private").after
    message_id = first.messages[0].id
    thread.mark(1, "left out")
    thread.mark(1, second_mark, at=first.checkpoint)
    expected_marks = [second_mark, "left out", "", "left out", second_mark]
    actual_marks = [thread.snapshot().marks.get(message_id, "")]
    for operation in (thread.undo, thread.undo, thread.redo, thread.redo):
        operation()
        actual_marks.append(thread.snapshot().marks.get(message_id, ""))
    assert actual_marks == expected_marks


def test_the_mark_survives_forgetting_part_of_the_text(chat, thread, model):
    original = thread.send("private PIN 4471").after
    thread.mark(1, "left out")
    chat.forget_text("4471")
    assert compute_fingerprint(original.messages[0]) not in json.dumps(thread.view.metadata.to_json())
    assert send_and_get_request(thread, model, at=original.checkpoint) == ["next"]


def test_pruning_deletes_the_fingerprint_of_a_pruned_version(model, home):
    with Chat(model=model) as chat:
        (thread := chat.thread()).send("kept")
        fork = thread.mark(1, "left out").after.checkpoint
        fingerprint = compute_fingerprint(thread.send("4471").messages[0])
        thread.mark(3, "left out")
        assert fingerprint.encode() in read_stored_bytes(home)
        thread.switch(fork)
        thread.prune()
        assert fingerprint.encode() not in read_stored_bytes(home)
        assert send_and_get_request(thread, model, at=thread.log()[3].id) == ["next"]


@pytest.mark.parametrize("format", ["json", "langgraph"])
@pytest.mark.parametrize("is_head_before_mark", [False, True])
def test_the_mark_survives_export_and_import(chat, thread, format, is_head_before_mark):
    before_mark = thread.send("private").after.checkpoint
    thread.mark(1, "left out")
    if is_head_before_mark:
        thread.switch(before_mark)
    chat.export("exported", format)
    with Chat("other.db", model=(model := ScriptedModel())) as other:
        copy = other.thread(other.import_from("exported").threads[0])
        assert send_and_get_request(copy, model, at=before_mark) == ["next"]


def test_a_summary_that_covers_the_version_is_not_sent_on_another_branch(thread, model):
    for text in ("private", "b", "c"):
        summarized = thread.send(text, window=2, summary=True).after
    assert "user: private" in summarized.summary
    thread.mark(1, "left out")
    assert "user: private" not in thread.snapshot(summarized.checkpoint).next_request("next").system
    thread.send("next", at=summarized.checkpoint)
    assert "user: private" not in model.requests[-1][0].text


def test_exports_mark_or_omit_the_message(chat, thread):
    thread.send("private")
    thread.mark(1, "left out")
    chat.export("out.md", "markdown")
    chat.export("out.jsonl", "openai")
    assert "## User (left out)\n\nprivate" in Path("out.md").read_text()
    assert json.loads(Path("out.jsonl").read_text())["messages"] == [
        {"role": "assistant", "content": "re: private"}
    ]
