"""Tests compatibility with the database and case formats of released versions.

Release 0.2.0 wrote `fixtures/format-2.db` and `fixtures/case-1.yaml`. Never regenerate them.
"""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from chatagent import Chat, CompactSqliteSaver
from chatagent.api.check import run_case
from tests.support.paths import FIXTURES
from tests.support.scripted_model import get_texts
from tests.support.store_graphs import build_account_graph, build_notes_graph
from tests.support.tui_driver import launch_tui


@pytest.fixture
def format_1(home):
    return Path(shutil.copy(FIXTURES / "format-1.db", home / "chat.db"))


@pytest.fixture
def format_2(home):
    return Path(shutil.copy(FIXTURES / "format-2.db", home / "chat.db"))


def get_format_version(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_read_only_commands_leave_format_1_unchanged(cli, format_1):
    original = format_1.read_bytes()
    commands = [
        "threads",
        "show",
        "log --all",
        "branches",
        "diff @-1",
        "inspect",
        "versions 1",
        "state",
        "tag",
    ]
    for command in [*commands, "settings", "export --format json", "context hi --memory --window 2"]:
        assert cli(*command.split()).out
    assert cli("search", "北京", "--json")
    cli("send", "-c", "北京", "--no-save", "--recall")
    with CompactSqliteSaver.from_conn_string(str(format_1)) as saver:
        assert list(saver.list(None, limit=3))
    assert format_1.read_bytes() == original


async def test_browsing_in_the_tui_leaves_format_1_unchanged(format_1, model):
    original = format_1.read_bytes()
    async with launch_tui(lambda: Chat(model=model)) as tui:
        first_id = tui.app.session.history.id
        await tui.press_keys("ctrl+l", "down", "enter", "ctrl+t", "up")
        assert tui.app.session.history.id != first_id
    assert format_1.read_bytes() == original


def test_the_first_write_migrates_and_both_processes_can_still_search(format_1, model):
    with Chat(model=model) as reader, Chat(model=model) as writer:
        hit_counts = [len(chat.search("北京")) for chat in (reader, writer)]
        assert get_format_version(format_1) == 1
        writer.thread().send("北京")
        assert get_format_version(format_1) == 2
        assert [len(chat.search("北京")) for chat in (reader, writer)] == [count + 2 for count in hit_counts]


def test_a_read_only_command_creates_no_database(cli, home):
    assert cli("threads", "--json") == []
    assert not (home / "chat.db").exists()


def test_marks_from_format_2_apply_on_a_sibling_branch(format_2, model):
    with Chat(model=model) as chat:
        (thread := chat.thread("marked")).step_version(3, -1)
        thread.send("next")
        assert get_texts(model.requests[-1]) == ["b", "re: b", "next"]


def test_a_mark_from_format_2_is_not_inherited_and_can_be_undone(format_2, model):
    with Chat(model=model) as chat:
        thread = chat.thread("marked")
        assert thread.regenerate().after.window == {2, 3}
        assert [thread.undo() for _ in range(3)] == ["replay", "leave out", "leave out"]
        assert thread.snapshot().window == {0, 1, 2, 3}


def test_a_summary_from_format_2_is_continued_or_discarded(format_2, model):
    with Chat(model=model) as chat:
        thread = chat.thread("summarized")
        assert "user: b" in thread.snapshot().summary
        thread.send("d")
        assert get_texts(model.requests[-1]) == ["d"]
        thread.undo()
        assert "user: c" in thread.send("d", summary=True).after.summary


def test_store_items_from_format_2_stay_readable(format_2):
    with Chat(graph=build_notes_graph()) as chat:
        (thread := chat.thread()).send("put toy ball")
        assert thread.send("put pet dog").reply == "pet=dog toy=ball"
        thread.delete()
        assert chat.thread("notes").send("list").reply == "pet=cat"
        assert chat.thread("notes").send("delete pet").reply == "empty"


def test_a_version_1_case_passes_and_is_upgraded_by_update():
    path = Path(shutil.copy(FIXTURES / "case-1.yaml", "case.yaml"))
    options = {"graph": build_account_graph(), "runtime_context": {"user_id": "customer-7731"}}
    assert run_case(path, **options).difference is None
    assert run_case(path, update=True, **options).updated
    assert ("chatagent_case: 2" in path.read_text(), "customer-7731" in path.read_text()) == (True, False)
    assert run_case(path, **options).difference is None
