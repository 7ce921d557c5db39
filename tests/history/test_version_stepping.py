"""Tests that stepping to another version of a message never reverts an edit or removal of another."""

import pytest

from chatagent import Chat
from tests.support.observers import collect_notices
from tests.support.scripted_model import get_texts


@pytest.fixture(params=["sqlite", "postgres"])
def thread(request, model):
    """Yield a thread with two turns, whose second prompt has the versions "b" and "b2" on two branches."""
    database = request.getfixturevalue("postgres") if request.param == "postgres" else None
    with Chat(database, model=model) as chat:
        (thread := chat.thread("test")).send("secret")
        thread.send("b")
        thread.edit(3, "b2", regenerate=True)
        yield thread


def test_a_later_edit_is_applied_to_the_other_branch(thread, model):
    thread.edit(1, "redacted")
    thread.edit(2, "noted")
    notices = collect_notices(thread)
    assert get_texts(thread.step_version(3, -1)) == ["redacted", "noted", "b", "re: b"]
    assert notices == ["Kept your later changes to 2 other messages."]
    thread.send("c")
    assert "secret" not in str(get_texts(model.requests[-1]))


def test_stepping_back_and_forth_writes_one_checkpoint_and_undo_reverts_it(thread):
    edited_checkpoint = thread.edit(1, "redacted").after.checkpoint
    step_count = len(thread.log(all=True))
    for direction, expected in [(-1, "b"), (1, "b2"), (-1, "b")]:
        assert get_texts(thread.step_version(3, direction))[::2] == ["redacted", expected]
    assert len(thread.log(all=True)) == step_count + 1
    assert [thread.undo() for _ in range(3)] == ["switch"] * 3
    assert thread.head == edited_checkpoint


def test_a_later_removal_is_applied_through_a_history(thread, model):
    thread.remove(1)
    with Chat(thread.view.config.db, model=model) as chat:
        assert get_texts(chat.history("test").step_version(2, -1)) == ["re: secret", "b", "re: b"]


def test_stepping_an_edit_keeps_a_later_edit_of_a_later_message(thread):
    thread.edit(1, "first edit")
    thread.edit(3, "second edit")
    assert get_texts(thread.step_version(1, -1))[::2] == ["secret", "second edit"]


def test_newest_edit_across_branches_takes_precedence(thread):
    thread.edit(1, "older edit")
    thread.edit(1, "newer edit")
    thread.undo()
    thread.edit(3, "b3", regenerate=True)
    thread.edit(1, "newest edit")
    assert get_texts(thread.step_version(3, -1))[::2] == ["newest edit", "b2"]


def test_stepping_a_reply_restores_its_original_prompt(thread):
    notices = collect_notices(thread)
    assert get_texts(thread.step_version(4, -1))[2:] == ["b", "re: b"]
    assert notices == ["This reply answers message 3 as it was before your edit."]


def test_stepping_a_reply_preserves_a_later_edit_of_its_prompt(thread):
    thread.edit(3, "redacted")
    snapshot = thread.step_version(4, -1)
    assert get_texts(snapshot)[2:] == ["redacted", "re: b"]
    assert snapshot.stale(3)


def test_an_edited_reply_does_not_replace_the_reply_to_another_prompt(thread):
    thread.edit(4, "my own answer to b2")
    assert get_texts(thread.step_version(3, -1))[2:] == ["b", "re: b"]


def test_stepping_preserves_an_edit_of_a_message_absent_from_the_current_branch(thread):
    thread.edit(1, "first edit")
    thread.edit(3, "redacted")
    thread.remove(4)
    thread.regenerate(1)
    assert get_texts(thread.step_version(1, -1)) == ["secret", "re: secret", "redacted"]
