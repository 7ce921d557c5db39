"""Tests that the TUI asks for confirmation before each erasure and displays its report."""

import pytest

from chatagent import Chat
from tests.support.tui_driver import launch_tui


@pytest.fixture
def open_chat(model):
    with Chat(model=model) as chat:
        thread = chat.thread("notes")
        thread.send("the code is zebra42")
        thread.replay()
    return lambda: Chat(model=model)


async def test_prune_and_delete_run_only_after_confirmation(open_chat):
    async with launch_tui(open_chat) as tui:
        for answer, expected_branch_count in (("n", 2), ("y", 1)):
            await tui.run_command("Prune all branches")
            await tui.wait_until("Erase 1 branch")
            await tui.press_keys(answer)
            assert len(tui.app.session.history.branches()) == expected_branch_count
        await tui.wait_until("Erased")
        await tui.run_command("Prune all branches")
        await tui.wait_until("There is no other branch.")
        await tui.run_command("Delete the thread")
        await tui.wait_until("Erase the thread 'notes'")
        await tui.press_keys("y")
    with open_chat() as chat:
        assert chat.threads() == []


async def test_forget_reports_its_result(open_chat):
    async with launch_tui(open_chat) as tui:
        await tui.run_command("Forget a text")
        await tui.type_text("zebra42")
        await tui.press_keys("enter")
        await tui.wait_until("Redact the text in 1 thread")
        await tui.press_keys("y")
        await tui.wait_until("Forgotten in")
        assert "zebra42" not in tui.get_screen_text()
        await tui.press_keys("up", "X")
        await tui.wait_until("Redact the assistant message")
        await tui.press_keys("y")
        await tui.wait_until(
            lambda: "Forgotten." in tui.get_screen_text() or "Forgotten, but" in tui.get_screen_text()
        )
