"""Tests of prompt completion, mouse input, sidebars and search in the TUI, and of the `send` command."""

import json
import re
import sqlite3
from datetime import UTC, datetime

import pytest
from textual import events

from chatagent import Chat
from chatagent.config.loader import load_config
from chatagent.presentation.labels import disambiguate_title
from chatagent.presentation.search_hits import render_search_hit
from chatagent.tui.mentions import resolve_mention
from tests.support.observers import read_stored_bytes
from tests.support.pseudo_terminal import PseudoTerminal, wait_until
from tests.support.scripted_model import get_texts
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import USER_GRAPHS_FILE


@pytest.fixture
def open_chat(model):
    return lambda: Chat(model=model)


@pytest.fixture
def project_files(home):
    files = {"a b.txt": "spaced", "src/one.py": "first", "src/deep/one.py": "second", "src/two.md": "third"}
    files |= {"src/.env": "secret", "src/build.log": "secret", "src/blob.bin": "\0", ".gitignore": "*.log"}
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    (home / "src" / "link.py").symlink_to(home / "src" / ".env")


async def test_earlier_prompts_are_recalled_and_searched(open_chat):
    async with launch_tui(open_chat) as tui:
        await tui.send_prompts("the red fox", "a blue whale")
        await tui.press_keys("ctrl+n")
        await tui.send_prompts("newest")
        await tui.press_keys("ctrl+up")
        await tui.wait_until("the red fox")
        await tui.press_keys("ctrl+up", "enter")
        assert (tui.app.prompt.text, len(tui.get_message_texts())) == ("a blue whale", 2)
        await tui.press_keys("ctrl+u", "alt+up")
        await tui.wait_until("the red fox")
        await tui.press_keys(*"FOX", "enter", "!", "enter")
        assert tui.get_message_texts()[2] == "the red fox!"
        await tui.press_keys("z", "ctrl+up")
        await tui.wait_until("No earlier prompt")
        await tui.press_keys("escape", "enter")
        assert tui.get_message_texts()[4] == "z"


async def test_slash_lists_commands_but_a_path_is_sent_as_a_prompt(open_chat):
    async with launch_tui(open_chat) as tui:
        paths = ["/etc/hosts is odd", "/sys", "/nowhere at all", "/"]
        await tui.send_prompts(*paths[:3])
        await tui.type_text("/")
        assert "Compare models" in tui.get_screen_text()
        await tui.press_keys("escape", "enter")
        assert tui.get_message_texts()[::2] == paths
        await tui.send_prompts("/undo")
        assert (len(tui.get_message_texts()), tui.app.prompt.text) == (6, "")
        await tui.send_prompts("/clear")
        assert tui.get_message_texts() == []
        await tui.send_prompts("/model")
        await tui.wait_until("Choose a model")


def test_mention_resolves_a_file_directory_or_glob(project_files, home):
    def resolve_paths(mention):
        return sorted(path.as_posix() for path in resolve_mention(mention).files)

    assert resolve_paths("src/") == ["src/deep/one.py", "src/one.py", "src/two.md"]
    assert resolve_mention("src/").skipped_count == 4
    assert (resolve_paths("src/*.py"), resolve_paths("**/one.py?")) == (
        ["src/one.py"],
        ["src/deep/one.py", "src/one.py"],
    )
    assert (resolve_paths(r"a\ b.txt,"), resolve_paths("src/.env")) == (["a b.txt"], ["src/.env"])
    assert (
        resolve_paths("src")
        == resolve_paths("nobody")
        == resolve_paths("x" * 5000)
        == resolve_paths("~nobody/*")
        == resolve_paths("")
        == []
    )
    for number in range(101):
        (home / "src" / f"{number}.txt").write_text("x")
    assert resolve_mention("src/").exceeds_limit


async def test_typed_mention_is_completed_and_attached(open_chat, model, project_files):
    async with launch_tui(open_chat) as tui:
        await tui.press_keys(*"see @a", "tab", *"and @sr", "enter")
        assert "src/  3 files" in tui.get_screen_text() and "4 skipped" in tui.get_screen_text()
        await tui.press_keys("tab", "enter")
        assert tui.get_message_texts()[0] == r"see @a\ b.txt and @src/ "
        request_text = model.requests[-1][-1].text
        assert re.findall('name="(.*)"', request_text) == [
            "a b.txt",
            "src/one.py",
            "two.md",
            "src/deep/one.py",
        ]
        assert "secret" not in request_text

        tui.app.post_message(events.Paste("pasted @src/two.md"))
        await tui.wait_until("pasted @")
        await tui.press_keys("home", "x", "end", "enter")
        await tui.send_prompts("typed @src/two.md", "me@src/two.md")
        assert [message.attachments for message in tui.app.session.snapshot.messages[2::2]] == [
            [],
            ["two.md"],
            [],
        ]


def test_alt_enter_inserts_a_newline(cli):
    with PseudoTerminal() as terminal:
        terminal.read_until("end a message")
        terminal.type_text("one\x1b\rtwo\r")
        terminal.read_until("saw 1")
    wait_until(lambda: cli("show", "--json")["messages"][0]["content"] == "one\ntwo")


async def test_versions_and_actions_can_be_clicked(open_chat):
    async with launch_tui(open_chat) as tui:
        await tui.send_prompts("a")
        await tui.press_keys("up", "e", "2", "enter", "escape")
        await tui.click_text("‹")
        await tui.wait_until("‹1/2›")
        await tui.click_text("›")
        await tui.wait_until(lambda: tui.get_message_texts() == ["a", "re: a2"])
        await tui.click_text("≡")
        await tui.wait_until("Message actions")
        await tui.click_text("Edit the message")
        await tui.wait_until("Edit user message")
        await tui.press_keys("escape")
        await tui.click_text("re: a2", button=3)
        await tui.wait_until("Message actions")
        await tui.click_text("Edit the message")
        await tui.wait_until("Edit assistant message")


async def test_long_prompt_is_folded_and_raw_view_displays_its_source(open_chat):
    async with launch_tui(open_chat, size=(100, 60)) as tui:
        tui.app.prompt.set_text("**a**\n```sh\nls\n```\n" + "".join(f"line {n}\n" for n in range(30)))
        await tui.press_keys("enter", "up", "up")
        assert (
            "**a**" in tui.get_screen_text()
            and "▌```" not in tui.get_screen_text()
            and "35 lines" in tui.get_screen_text()
        )
        assert tui.get_screen_text().count("line 29") == 1
        await tui.press_keys("S")
        assert "▌```sh" in tui.get_screen_text() and "35 lines" not in tui.get_screen_text()


async def test_resize_preserves_the_scroll_position(open_chat):
    async with launch_tui(open_chat, size=(100, 20)) as tui:
        tui.app.prompt.set_text(" ".join(f"w{n}" for n in range(3000)))
        await tui.press_keys("enter", *["pageup"] * 4)
        first_visible_word = tui.get_screen_text().splitlines()[2].split()[0]
        for width in (50, 105, 70, 100):
            await tui.pilot.resize_terminal(width, 20)
            await tui.wait_until(lambda: first_visible_word in tui.get_screen_text().splitlines()[2].split())


async def test_sidebar_visibility_is_toggled_and_persisted(open_chat):
    def list_visible_sidebars(tui):
        return [title for title in ("Threads", "Timeline") if title in tui.get_screen_text().splitlines()[0]]

    async with launch_tui(open_chat) as tui:
        assert list_visible_sidebars(tui) == ["Timeline"]
        await tui.press_keys("ctrl+t", "ctrl+t", "ctrl+l", "escape")
        assert list_visible_sidebars(tui) == ["Threads"]
    assert (load_config().show_threads, load_config().show_timeline) == (True, False)
    async with launch_tui(open_chat) as tui:
        assert list_visible_sidebars(tui) == ["Threads"]
        await tui.send_prompts("a")
        await tui.pilot.resize_terminal(80, 24)
        await tui.press_keys("ctrl+t")
        assert tui.app.timeline.size.width == 80 and "Send a message" not in tui.get_screen_text()
        await tui.press_keys("ctrl+t")
        assert list_visible_sidebars(tui) == [] and "re: a" in tui.get_screen_text()
    assert load_config().show_timeline is False


def test_titles_with_a_common_prefix_show_their_difference():
    titles = [f"Can you please help me to debug this {language} program" for language in ("Python", "Rust")]
    assert [disambiguate_title(title, titles, 28)[:28] for title in titles] == [
        "Can you…Python program",
        "Can you…Rust program",
    ]
    assert disambiguate_title("short", titles, 28) == "short"


@pytest.mark.parametrize(
    ("text", "query", "expected_highlights"),
    [
        ("python " * 50 + "spying " * 30 + "use py-spy dump", "py-spy", ["py", "spy"]),
        ("İ " * 99 + "Le CAFÉ noir", "cafe", ["CAFÉ"]),
        ("啊" * 200 + "我的猫很好", "猫", ["猫"]),
        ("x " * 99 + "зелёная ёлка", "елка", ["ёлка"]),
    ],
)
def test_search_hit_highlights_the_match(chat, thread, text, query, expected_highlights):
    thread.send(text)
    heading, line = render_search_hit(chat.search(query)[-1], query)
    assert [span.text for span in line if span.style == "match"][
        -len(expected_highlights) :
    ] == expected_highlights
    assert "user" in heading[1].text


async def test_search_hit_shows_the_message_date_and_enter_selects_the_message(open_chat, home):
    message = {"sender": "human", "text": "zebra", "created_at": "2021-03-15T12:00:00Z"}
    (home / "old.json").write_text(json.dumps([{"uuid": "t", "chat_messages": [message]}]))
    with open_chat() as chat:
        chat.import_from("old.json")
        for number in range(30):
            chat.thread("t").send(f"later {number}")
        assert datetime.fromisoformat(chat.search("zebra")[0].created_at) == datetime(
            2021, 3, 15, 12, tzinfo=UTC
        )
    async with launch_tui(open_chat) as tui:
        await tui.press_keys("ctrl+f", *"zebra")
        await tui.wait_until("Mar 2021")
        await tui.press_keys("enter")
        assert (tui.app.focus_scope, tui.app.transcript.selected_message.content) == ("message", "zebra")
        assert "▌zebra" in tui.get_screen_text()


def test_send_renders_at_a_terminal_and_is_raw_in_a_pipe(provider, cli):
    reply = ["# Title\n\n", "**bo", "ld** 2*3*4\n\n", *(f"- item {n}\n" for n in range(60)), "\x1b[2J"]
    provider.script, provider.delay = [reply, reply], 0.002
    assert cli("send", "a").out == "".join(reply) + "\n"
    with PseudoTerminal("send", "a") as terminal:
        assert terminal.wait_for_exit() == 0
    lines = []
    for cursor_up_count, line in re.findall(r"(?:\x1b\[(\d+)A\r\x1b\[J)?(.*?)\r\n", terminal.output.decode()):
        assert int(cursor_up_count or 0) < 30
        lines = [*lines[: len(lines) - int(cursor_up_count or 0)], re.sub(r"\x1b\[[\d;]*m", "", line)]
    assert lines == ["Title", "", "bold 2*3*4", "", *(f"• item {n}" for n in range(60)), "  ␛[2J"]


def test_no_save_reads_a_thread_without_writing(provider, cli, home):
    def dump_database():
        return list(sqlite3.connect(home / "chat.db").iterdump())

    cli("send", "first", "--system", "rules")
    cli("send", "-c", "second")
    before = dump_database()
    assert cli("send", "zanzibar", "--no-save", "--thread", "new").out == "re: zanzibar\n"
    assert provider.get_sent_texts() == ["zanzibar"]
    cli("send", "-c", "zanzibar", "--no-save", "--window", "3")
    assert provider.get_sent_texts() == ["rules", "second", "re: second", "zanzibar"]
    cli("send", "zanzibar", "--no-save", "--at", "@-1")
    assert provider.get_sent_texts() == ["rules", "first", "re: first", "zanzibar"]
    assert dump_database() == before and b"zanzibar" not in read_stored_bytes(home)
    cli("send", "the second zanzibar", "--no-save", "--recall")
    assert "re: second" in provider.get_sent_texts()[-1] and b"zanzibar" not in read_stored_bytes(home)


def test_no_save_on_postgres_with_a_user_graph(cli, postgres):
    options = "--db", postgres, "--graph", f"{USER_GRAPHS_FILE}:delta"
    cli("send", "a", *options)
    assert len(cli("send", "-c", "b", "--no-save", "--json", *options)["messages"]) == 2
    with Chat(postgres) as chat:
        assert len(get_texts(chat.history().snapshot())) == 2


def test_the_demo_uses_the_saved_theme(config_file):
    config_file.write_text('theme = "chatagent-light"')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLORTERM", "truecolor")
        with PseudoTerminal("demo", "--tui") as terminal:
            terminal.read_until("Tour")
    assert b"48;2;252;252;250" in terminal.output
