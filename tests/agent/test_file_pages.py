"""Tests that `read_file` paginates a long file, and that a write after a partial read requires approval."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatagent import Chat
from chatagent.agent.tools.file_pages import MAX_RESULT_CHARACTERS, read_page
from tests.support.scripted_model import build_tool_call_prompt

LINES = [f"line {number} {'x' * 40}" for number in range(1, 1001)]


@pytest.fixture
def thread(model, workspace):
    (workspace / "long.txt").write_text("\n".join(LINES) + "\n")
    (workspace / "short.txt").write_text("a\nb\nc\n")
    with Chat(model=model, workspace=workspace, allow=["write_file"]) as chat:
        yield chat.thread()


def read_file(thread, **arguments):
    return thread.send(build_tool_call_prompt(("read_file", arguments))).messages[2].content


def write_file(thread, path, content):
    """Have the model call `write_file`, and return the tool calls that are pending approval."""
    return thread.send(
        build_tool_call_prompt(("write_file", {"path": path, "content": content}))
    ).after.pending


@given(st.lists(st.sampled_from([0, 1, 80, 9000, 19_799, 19_800, 45_000]), min_size=1, max_size=8))
def test_following_page_footers_returns_complete_text(line_lengths):
    text = "\n".join("abcdefg" * (length // 7) + "z" * (length % 7) for length in line_lengths) + "\n"
    offset, column, pages = 1, 1, []
    while True:
        result = read_page(text, offset, None, column)
        assert len(result) <= MAX_RESULT_CHARACTERS
        page, _, footer = result.partition("\n[Partial read: ")
        pages.append(page + "\n" * footer.startswith("lines"))
        if not (match := re.search(r"offset=(\d+)(?:, column=(\d+))?", footer)):
            break
        offset, column = int(match[1]), int(match[2] or 1)
    assert "".join(pages) == text


def test_offset_and_limit_select_lines(thread):
    assert read_file(thread, path="short.txt") == "a\nb\nc\n"
    assert read_file(thread, path="short.txt", offset=2, limit=1) == (
        "b\n[Partial read: lines 2-2 of 3. Continue with offset=3.]"
    )
    assert (
        read_file(thread, path="long.txt", offset=1000)
        == f"{LINES[-1]}\n[Partial read: lines 1000-1000 of 1000.]"
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"offset": 4}, "has 3 lines"), ({"offset": 0}, "at least 1"), ({"limit": 0}, "at least 1")],
)
def test_a_range_outside_the_file_is_an_error_for_the_model(thread, arguments, expected):
    assert expected in read_file(thread, path="short.txt", **arguments)


def test_write_after_partial_read_requires_approval_despite_allow(thread, workspace, cli):
    page = read_file(thread, path="long.txt").rpartition("\n")[0]
    thread.send("an unrelated turn")
    (call,) = write_file(thread, "./long.txt", page)
    assert call.warning.endswith(f"removes or changes {1000 - len(page.splitlines())} of its 1,000 lines.")
    assert (workspace / "long.txt").read_text().splitlines() == LINES
    assert call.warning in cli("show").out
    assert cli("show", "--json")["pending"][0]["warning"] == call.warning
    thread.approve()
    assert (workspace / "long.txt").read_text() == page
    assert write_file(thread, "long.txt", "the model's own text") == []


def test_allow_applies_to_write_after_complete_read(thread):
    read_file(thread, path="long.txt")
    read_file(thread, path="short.txt", limit=1)
    assert write_file(thread, "short.txt", "a\n")
    read_file(thread, path="short.txt")
    assert write_file(thread, "short.txt", "a\n") == []


def test_write_requires_approval_after_partial_read_message_is_removed(thread):
    read_file(thread, path="long.txt")
    thread.remove(3)
    assert write_file(thread, "long.txt", LINES[0])[0].warning.endswith("999 of its 1,000 lines.")
