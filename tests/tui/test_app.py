"""Tests of the TUI's main workflows, with key fuzzing and screen snapshots."""

import asyncio
import os
import random
import re
from pathlib import Path

import pytest
from textual import events

from chatagent import Chat
from chatagent.demo.sample import create_sample_chat_factory
from chatagent.tui.app import ChatApp
from chatagent.tui.commands.registry import COMMAND_HANDLERS
from chatagent.tui.keymap import COMMANDS_BY_NAME
from tests.support.sample_texts import MARKUP_AND_CONTROL_TEXT
from tests.support.scripted_model import (
    build_tool_call_prompt,
    build_write_prompt,
    get_stored_draft,
    get_texts,
)
from tests.support.tui_driver import launch_tui


@pytest.fixture
def open_chat(model, workspace):
    return lambda: Chat(model=model, workspace=workspace)


def test_every_command_has_a_handler():
    assert set(COMMAND_HANDLERS) == set(COMMANDS_BY_NAME)


async def test_edit_replay_and_trim(open_chat, model):
    async with launch_tui(open_chat) as tui:
        assert "Send a message" in tui.get_screen_text()
        assert all(feature in tui.get_screen_text() for feature in ("Edit.", "Replay.", "Trim."))
        await tui.send_prompts("helo", "b")
        first_message_id = tui.app.session.snapshot.messages[0].id
        await tui.press_keys("up", "home", "e", "left", "l", "enter")
        assert f"{first_message_id[-6:]} upserted helo→hello" in tui.get_screen_text()
        assert "4 → 4 messages" in tui.get_screen_text()
        assert "‹2/2›  edited" in tui.get_screen_text()

        await tui.press_keys("end", "minus", "r")
        assert "2 earlier messages not sent" in tui.get_screen_text()
        assert (get_texts(model.requests[-1]), tui.get_message_texts()) == (
            ["b"],
            ["hello", "re: helo", "b", "re: b"],
        )
        await tui.press_keys("up", "home", "left")
        assert tui.get_message_texts()[0] == "helo"
        await tui.press_keys("u", "x")
        assert tui.get_message_texts() == ["re: helo", "b", "re: b"]
    async with launch_tui(open_chat) as tui:
        assert "├─○" in tui.get_screen_text()
        await tui.press_keys("up", "u")
        assert tui.get_message_texts()[0] == "hello"


async def test_rebase_requires_confirmation(open_chat):
    async with launch_tui(open_chat) as tui:
        await tui.send_prompts("a", "b")
        await tui.press_keys("up", "home", "e", "2", "ctrl+l")
        assert "2 model calls" in tui.get_screen_text()
        await tui.press_keys("y")
        assert tui.get_message_texts() == ["a2", "re: a2", "b", "re: b"]


async def test_declining_a_rebase_preserves_the_editor_text(open_chat):
    async with launch_tui(open_chat) as tui:
        await tui.send_prompts("a", "b")
        await tui.press_keys("up", "home", "e", "2", "ctrl+l", "n", "enter")
        assert tui.get_message_texts() == ["a2", "re: a", "b", "re: b"]


async def test_timeline_previews_diffs_and_forks_from_a_checkpoint(open_chat):
    async with launch_tui(open_chat, size=(80, 24)) as tui:
        await tui.send_prompts("a", "b")
        head = tui.app.session.history.head
        assert "Timeline" not in tui.get_screen_text()
        await tui.pilot.resize_terminal(180, 24)
        await tui.wait_until(
            lambda: "Timeline" in tui.get_screen_text() and "Threads" in tui.get_screen_text()
        )
        await tui.pilot.resize_terminal(80, 24)
        await tui.wait_until(lambda: "Timeline" not in tui.get_screen_text())
        await tui.press_keys("ctrl+t", "up")
        assert (tui.get_message_texts(), tui.app.session.history.head) == (["a", "re: a"], head)
        await tui.press_keys("d")
        assert re.search(r"│ user  \w+  added", tui.get_screen_text())
        await tui.press_keys("escape", "i")
        assert "last_n_messages(200, step=100)" in tui.get_screen_text()
        await tui.press_keys("escape", "space")
        assert "  trim" in tui.get_screen_text()
        await tui.press_keys("enter")
        await tui.send_prompts("c")
        assert tui.get_message_texts() == ["a", "re: a", "c", "re: c"]
        await tui.run_command("Prune all branches")
        await tui.press_keys("y")
        assert len(tui.app.session.history.branches()) == 1


async def test_escape_saves_the_partial_reply_and_ctrl_r_replays(open_chat, model):
    async with launch_tui(open_chat) as tui:
        model.next_failure = "hang"
        await tui.type_text(["a", "enter"])
        await tui.wait_until("re:")
        await tui.type_text(["b", "enter"])
        await tui.press_keys("escape")
        assert (tui.get_message_texts(), "truncated" in tui.get_screen_text(), tui.app.prompt.text) == (
            ["a", "re: "],
            True,
            "b",
        )
        await tui.press_keys("ctrl+r")
        assert tui.get_message_texts() == ["a", "re: a"]


async def test_failed_turn_shows_its_cause_and_resumes_after_restart(provider):
    provider.script = [401]
    async with launch_tui(Chat) as tui:
        await tui.send_prompts("a")
        assert "refused the API key" in tui.get_screen_text()
    async with launch_tui(Chat) as tui:
        assert "Ctrl+R resumes" in tui.get_screen_text()
        await tui.press_keys("ctrl+r")
        assert tui.get_message_texts() == ["a", "re: a"]


async def test_first_launch_prompts_for_a_model_and_saves_it(config_file):
    config_file.write_text("# user comment\n")
    async with launch_tui(Chat) as tui:
        await tui.wait_until("3.4 GB download")
        assert "OPENAI_API_KEY is not set" in tui.get_screen_text()
        await tui.press_keys("escape")
        await tui.send_prompts("draft", "echo")
        await tui.press_keys("enter")
        assert (tui.get_message_texts()[0], "echo (no real model)" in tui.get_screen_text()) == (
            "draft",
            True,
        )
    assert config_file.read_text() == '# user comment\nmodel = "echo"\n'


async def test_context_view_reflects_system_prompt_pin_and_window(open_chat, model):
    async with launch_tui(open_chat) as tui:
        await tui.run_command("Set the system prompt")
        await tui.send_prompts("rules", "a", "b")
        await tui.press_keys("up", "home", "p", "w", "1", "enter", "escape", "c", "f2")
        assert re.search(r"3 messages, about \d+ tokens.*rules.*pinned.*c", tui.get_screen_text(), re.DOTALL)
        await tui.press_keys("escape", "enter")
        assert get_texts(model.requests[-1]) == ["rules", "a", "re: a", "c"]


async def test_resizing_the_window_reports_the_new_size(open_chat):
    async with launch_tui(open_chat) as tui:
        await tui.send_prompts("a", "b")
        await tui.press_keys("up", "minus")
        await tui.wait_until(lambda: "The window holds up to 2 messages." in tui.get_screen_text())
        await tui.press_keys("f8")
        await tui.wait_until(lambda: "The window holds up to 4 messages." in tui.get_screen_text())


async def test_theme_toggle_is_persisted(open_chat):
    async with launch_tui(open_chat) as tui:
        dark_background = tui.app.screen.get_style_at(40, 10).bgcolor
        await tui.press_keys("f4")
        await tui.wait_until(lambda: tui.app.screen.get_style_at(40, 10).bgcolor != dark_background)
    async with launch_tui(open_chat) as tui:
        assert tui.app.theme == "chatagent-light"


async def test_tool_calls_are_approved_rejected_and_edited(open_chat, workspace):
    async with launch_tui(open_chat) as tui:
        tui.app.prompt.set_text(build_write_prompt("a", "b", "c"))
        await tui.press_keys("enter")
        assert "+text of a" in tui.get_screen_text()
        await tui.press_keys("ctrl+y", "ctrl+x")
        await tui.send_prompts("no")
        await tui.press_keys("ctrl+e", "x", "enter")
        assert "Not JSON" in tui.get_screen_text()
        await tui.press_keys("backspace", "enter")
        assert sorted(path.name for path in workspace.iterdir()) == ["a", "c"]
        assert "▸ failed  The user rejected this call. Reason: no" in tui.get_screen_text()


async def test_escape_cancels_a_pending_tool_call(open_chat, workspace):
    async with launch_tui(open_chat) as tui:
        tui.app.prompt.set_text(build_write_prompt("a"))
        await tui.press_keys("enter", "escape")
        assert (tui.get_message_texts()[-1][:9], list(workspace.iterdir())) == ("Cancelled", [])


async def test_user_graph_runs_and_a_load_error_is_reported():
    async with launch_tui(lambda: Chat(graph="tests.support.user_graphs:with_interrupt")) as tui:
        await tui.send_prompts("a")
        assert "Sure?" in tui.get_screen_text()
        await tui.press_keys("ctrl+y")
        assert tui.get_message_texts() == ["a", "you said True"]
    async with launch_tui(lambda: Chat(graph="nowhere.py:graph")) as tui:
        await tui.wait_until("Check --graph")


async def test_drafts_persist_across_thread_switch_search_and_deletion(open_chat):
    async with launch_tui(open_chat) as tui:
        await tui.send_prompts("apples")
        await tui.press_keys("up", "up", "e", "f7", *"figs", "ctrl+r", "escape")
        await tui.type_text("unsent")
        await tui.press_keys("ctrl+n")
        assert (tui.get_message_texts(), tui.app.prompt.text) == ([], "")
        await tui.send_prompts("pears")
        await tui.press_keys("ctrl+f", *"appl")
        await tui.wait_until("re: apples")
        await tui.press_keys("enter")
        assert (tui.get_message_texts(), tui.app.prompt.text, tui.app.transcript.cursor) == (
            ["apples", "re: apples"],
            "unsent",
            1,
        )
        await tui.press_keys("escape", "ctrl+l", "home", "t", *"food", "enter", "slash", *"#food", "enter")
        assert (tui.app.thread_list.block_count, tui.get_screen_text().count(" #food")) == (1, 2)
        await tui.press_keys("X", "y", "escape", "!", "ctrl+q")
    async with launch_tui(open_chat) as tui:
        assert (tui.app.prompt.text, len(tui.app.session.chat.threads())) == ("unsent!", 1)


async def test_sent_prompt_stays_in_the_draft_until_saved(open_chat, thread, model):
    async with launch_tui(open_chat) as tui:
        model.next_failure = "hang"
        with thread._lock_thread():
            await tui.pilot.press(*"sent", "enter", *"next")
            await tui.wait_until(lambda: get_stored_draft(thread) == "sent\n\nnext")
        await tui.wait_until("re:")
        assert get_stored_draft(thread) == "next"


async def test_prompt_saved_during_quit_is_removed_from_the_draft(open_chat, thread):
    app = ChatApp(open_chat)
    with thread._lock_thread():
        async with app.run_test() as pilot:
            await pilot.press(*"sent", "enter", "ctrl+q")
        assert get_stored_draft(thread) == "sent"
    while not thread.snapshot().messages:
        await asyncio.sleep(0.01)
    app.session.close()
    assert (get_texts(thread.snapshot())[0], get_stored_draft(thread)) == ("sent", "")


async def test_external_writes_are_displayed(open_chat, thread):
    async with launch_tui(open_chat) as tui:
        thread.send("external prompt")
        await tui.wait_until("re: external prompt")


async def test_attach_dialog_completes_the_path(open_chat, home, model):
    (home / "minutes.txt").write_text("we agreed")
    async with launch_tui(open_chat) as tui:
        await tui.press_keys("f3", "m", "tab", "enter")
        await tui.send_prompts("read")
        assert "we agreed" in model.requests[-1][-1].text
        assert "attached: minutes.txt" in tui.get_screen_text()


async def test_control_characters_and_markup_are_escaped_on_every_screen(open_chat):
    async with launch_tui(open_chat) as tui:
        tui.app.post_message(events.Paste(f"{MARKUP_AND_CONTROL_TEXT} &#27;[2J [a](http://x/\x1b)"))
        await tui.wait_until("你好")
        screens = [tui.get_screen_text()]
        for keys in (
            "enter",
            "up e",
            "x enter",
            "c",
            "escape i",
            "escape ctrl+t up d",
            "escape ctrl+l n",
            "escape X",
            "n ctrl+f x",
        ):
            await tui.press_keys(*keys.split())
            screens.append(tui.get_screen_text())
        assert not any(set("\x1b\x07\x9b") & set(screen) for screen in screens)
        assert "[/] [bold]x" in screens[1]
        assert "🙂 你好 привет" in screens[1]


async def test_megabyte_paste_is_sent_untruncated(open_chat, model):
    text = "a line of pasted text\n" * 48_000
    async with launch_tui(open_chat) as tui:
        tui.app.post_message(events.Paste(text))
        await tui.wait_until("pasted text")
        await tui.press_keys("enter")
        assert model.requests[-1][-1].text == text
        assert "Space unfolds" in tui.get_screen_text()


async def test_mouse_selection_and_clipboard(open_chat):
    code = "print('" + "long " * 30 + "')\n"
    async with launch_tui(open_chat) as tui:
        tui.app.prompt.set_text(f"first words\n\n```python\n{code}```")
        await tui.press_keys("enter")
        await tui.click_text("re: first")
        await tui.press_keys("Y")
        assert tui.app.clipboard == code
        await tui.click_text("y copy")
        assert tui.app.clipboard == tui.get_message_texts()[1]
        await tui.pilot.mouse_down(tui.app.transcript, (1, 1))
        await tui.pilot.hover(tui.app.transcript, (5, 1))
        await tui.pilot.mouse_up(tui.app.transcript, (5, 1))
        assert tui.app.clipboard == "first"
        await tui.click_text("start")
        assert tui.get_message_texts() == []


async def test_every_message_of_a_long_thread_is_reached_by_scrolling(open_chat, chat, home):
    (home / "long.json").write_text(
        str([{"role": "user", "content": f"m{index}."} for index in range(150)]).replace("'", '"')
    )
    chat.import_from("long.json")
    async with launch_tui(open_chat) as tui:
        seen_numbers = set()
        for _ in range(16):
            seen_numbers.update(re.findall(r"(?m)^ m(\d+)\.  ", tui.get_screen_text()))
            await tui.press_keys("pageup")
        assert len(seen_numbers) == 150


async def test_tour_runs_to_completion(home):
    async with launch_tui(create_sample_chat_factory(home), show_tour=True) as tui:
        await tui.press_keys(
            *"up up e x enter left r up minus c escape ctrl+t up d escape i escape u".split()
        )
        while "Save the plan" in "".join(tui.get_message_texts()):
            await tui.press_keys("up")
        await tui.press_keys("f10")
        await tui.wait_until("remove plan.md")
        await tui.press_keys("y")
        while "¥20,000" not in tui.get_message_texts()[-1]:
            await tui.press_keys("up")
        await tui.press_keys("p", "f9", "enter")
        await tui.wait_until("forgetful (echo)")
        await tui.press_keys(*"up d enter".split())
        assert "That is the tour" in tui.get_screen_text()


FUZZ_KEYS = [
    *"up up up down left right home end pageup pagedown tab enter enter enter escape escape space".split(),
    *"e r R u U x p P o a d m i c y n w minus plus 3 ctrl+r ctrl+t ctrl+l".split(),
    *"f10 S full_stop ctrl+up slash at".split(),
    *"ctrl+y ctrl+x ctrl+e ctrl+f ctrl+n f2".split(),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "3"))))
async def test_random_keys_preserve_invariants(provider, workspace, seed, monkeypatch):
    # Some keys select the local model, which must not be downloaded.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    rng, provider.delay, texts_by_checkpoint = random.Random(seed), 0.01, {}
    async with launch_tui(lambda: Chat(workspace=workspace)) as tui:
        for _ in range(120):
            random_value = rng.random()
            if random_value < 0.15 and len(tui.app.screen_stack) == 1:
                tui.app.prompt.focus()
                tui.app.prompt.set_text(
                    rng.choice(["hi", build_write_prompt("f"), build_tool_call_prompt(("clock", {}))])
                )
                provider.script += [rng.choice([None, None, ["word "] * 30, "break"])]
                await tui.pilot.press("enter")
            elif random_value > 0.96 and len(tui.app.screen_stack) == 1:
                tui.app.session.last_compared = ["openai:mock", "anthropic:other", "openai:third"]
                await tui.pilot.press("f9", "enter")
            elif random_value < 0.2:
                await tui.pilot.resize_terminal(rng.randint(20, 200), rng.randint(8, 60))
            else:
                await tui.pilot.press(rng.choice(FUZZ_KEYS))
            error, snapshot = tui.app.session.error, tui.app.session.snapshot
            assert not error or not re.search(r"\w+Error|HTTP 400", error.cause)
            assert (
                texts_by_checkpoint.setdefault(snapshot.checkpoint, tui.get_message_texts())
                == tui.get_message_texts()
            )
            assert len(set(snapshot.messages.ids)) == len(snapshot.messages)


SNAPSHOT_CASES = {
    "chat": ((140, 40), ""),
    "narrow": ((80, 24), "up"),
    "edit": ((80, 24), "up up e x"),
    "timeline": ((140, 40), "ctrl+t up up up up up"),
    "diff": ((140, 40), "ctrl+t up up up up up d"),
    "context": ((80, 24), "f2"),
    "help": ((80, 24), "f1"),
}


@pytest.mark.parametrize("name", SNAPSHOT_CASES)
async def test_screen_matches_snapshot(home, name):
    """After an intended change, run with UPDATE_SCREENS=1 to regenerate the snapshots and review the diff."""
    size, keys = SNAPSHOT_CASES[name]
    async with launch_tui(create_sample_chat_factory(home), size=size) as tui:
        await tui.press_keys(*keys.split())
        screen_text = tui.get_screen_text() + "\n"
    snapshot_path = Path(__file__).with_name("screens") / f"{name}.txt"
    if os.environ.get("UPDATE_SCREENS"):
        snapshot_path.write_text(screen_text, "utf-8")
    assert screen_text == snapshot_path.read_text("utf-8")
