"""Tests for stepped window trimming, prompt caching, and recall of trimmed messages by memory."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from chatagent import Chat
from chatagent.config.settings import Settings
from chatagent.events import Notice
from chatagent.records import NOTES_END, NOTES_START
from chatagent.text import estimate_tokens
from tests.support.observers import read_stored_bytes
from tests.support.provider_rules import get_blocks
from tests.support.scripted_model import build_tool_call_prompt, build_write_prompt, get_texts
from tests.support.tui_driver import launch_tui


def import_thread(chat, *texts):
    """Import `texts` as alternating prompts and replies, and return the new thread."""
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    Path("import.jsonl").write_text(json.dumps({"messages": messages}))
    return chat.thread(chat.import_from("import.jsonl").threads[0])


def build_filler_texts(count):
    return [f"chatter number {index}" for index in range(count)]


def get_request_notes(model):
    """Return the retrieved notes that precede the prompt in the last request to `model`."""
    return model.requests[-1][-1].text.rpartition(NOTES_END)[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"model": "openai:x"}, (200, 100)),
        ({"model": "local:135m"}, (40, 20)),
        ({}, (40, 20)),
        ({"window": 19}, (19, 1)),
        ({"window": 20}, (20, 10)),
        ({"window": 40, "window_step": 1}, (40, 1)),
        ({"window": 4, "window_step": 9}, (4, 4)),
    ],
)
def test_window_spec_defaults(settings, expected):
    assert Settings(**settings).window_spec == expected


@pytest.mark.parametrize("options", [{}, {"memory": True}, {"summary": True}, {"docs": "workspace"}])
@pytest.mark.parametrize("limit", [{"window": 20}, {"context": 3000}])
def test_request_prefix_changes_only_at_a_window_step(provider, workspace, options, limit):
    (workspace / "notes.md").write_text("\n\n".join(f"topic{n} " * 30 for n in range(30)))
    provider.transform_prompt = lambda text: text[:400]
    with Chat(**options, **limit) as chat:
        thread = chat.thread()
        for turn in range(30):
            prompt = f"topic{turn} and topic{turn // 3} " + "word " * 60
            preview = thread.snapshot().next_request(prompt)
            thread.send(prompt)
            if "summary" not in options:
                assert len(provider.get_sent_texts()) == len(preview.messages)
    turns = [request["messages"] for request in provider.requests if request.get("tools")]
    prefix_change_count = sum(new[: len(old) - 1] != old[:-1] for old, new in pairwise(turns))
    assert 2 <= prefix_change_count <= 5
    assert any(NOTES_START in turn[-1]["content"] for turn in turns) == bool(
        {"memory", "docs"} & set(options)
    )


def test_window_step_of_one_refills_the_window(thread, model):
    for turn in range(11):
        thread.send(str(turn), window=20)
    assert len(model.requests[-1]) == 11
    assert len(thread.snapshot(window_step=1).window) == 20
    thread.send("more", window_step=1)
    assert len(model.requests[-1]) == 19


@pytest.mark.parametrize("spec", ["anthropic:claude-sonnet-5-6", "openai:openrouter/claude"])
def test_claude_cache_breakpoint_marks_the_reusable_prefix(provider, spec):
    def get_cache_marked_texts():
        blocks = [block for message in provider.requests[-1]["messages"] for block in get_blocks(message)]
        return [block.get("text") for block in blocks if "cache_control" in block]

    with Chat(model=spec, window=4, memory=True) as chat:
        thread = chat.thread()
        for text in ("my walrus is Wally", "b"):
            thread.send(text)
        assert get_cache_marked_texts() == ["b"]
        thread.send("which walrus?")
        assert (get_cache_marked_texts(), "Wally" in provider.get_sent_texts()[-1]) == (["re: b"], True)
        thread.send(prompt := build_tool_call_prompt(("clock", {})))
        assert get_cache_marked_texts()[0] == prompt
    assert provider.validation_errors == []


def test_preview_reports_the_unchanged_prefix(cli):
    def get_unchanged_count(*options):
        prefix = cli("context", "next", "--json", *options)["unchanged"]
        return prefix and prefix["messages"]

    for text in "abc":
        cli("send", "--thread", "t", text)
    assert (
        get_unchanged_count(),
        get_unchanged_count("--system", "new"),
        get_unchanged_count("--window", "4"),
    ) == (5, None, None)
    assert get_unchanged_count("--model", "openai:other") is None
    cli("edit", "3", "B")
    above, _, below = cli("context", "next").out.partition("unchanged above")
    assert (get_unchanged_count(), "\nB\n" in above, "\nB\n" in below) == (2, False, True)


def test_send_prints_a_notice_when_messages_are_trimmed(cli):
    errors = [cli("send", "--thread", "t", str(turn), "--window", "4").err for turn in range(4)]
    assert [bool(error) for error in errors] == [False, False, True, False]
    assert "2 earlier messages left the window. --memory" in errors[2]


def test_memory_is_off_by_default_and_persists_once_enabled(chat, model, cli):
    thread = import_thread(chat, "My locker code is 4711.", "Noted.", *build_filler_texts(60))
    thread.send("What is my locker code?", window=4)
    assert get_request_notes(model) == ""
    reply = thread.replay(memory=True).messages[-1]
    assert "user: My locker code is 4711.\nassistant: Noted." in get_request_notes(model)
    assert reply.to_json()["recalled"][:2] == [1, 2]
    assert cli("show").out.split("\n")[0].endswith("  recalled")
    assert "4711" in cli("context", "the locker again", "--json")["notes"]
    assert cli("context", "the locker again", "--json", "--no-memory")["notes"] == ""
    thread.send("zzz")
    assert get_request_notes(model) == ""


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("Редкая рукопись хранится в подвале.", "Где хранятся рукописи?"),
        ("绿茶要用八十度的水。", "泡绿茶的水温是多少？"),
        ("We adopted two greyhounds.", "Tell me about the greyhound adoption"),
        (
            "def parse_invoice(rows):\n" + "    total += rows[1].amount\n" * 120,
            "why does parse_invoice crash?",
        ),
        ("The password is swordfish.", "filler " * 2000 + "so what is the password?"),
    ],
    ids=["Russian", "Chinese", "stemming", "pasted code", "a question after a paste"],
)
def test_memory_recalls_the_relevant_message(chat, model, fact, question):
    import_thread(chat, *build_filler_texts(20), fact, *build_filler_texts(41)).send(
        question, window=4, memory=True
    )
    assert fact.strip() in get_request_notes(model)


def test_memory_selects_the_relevant_passage_within_its_token_budget(chat, model):
    long_text = "padding " * 3000 + "the walrus is called Wally " + "padding " * 3000
    for texts in ([long_text] * 2, ["walrus " * 20] * 400, ["海象 walrus " * 30] * 400):
        import_thread(chat, *texts, *build_filler_texts(4)).send("walrus?", window=4, memory=True)
        assert ("walrus" in get_request_notes(model), len(get_request_notes(model)) < 9000) == (True, True)
        assert estimate_tokens(get_request_notes(model)) <= 2500


def test_memory_recalls_messages_trimmed_by_the_context_limit(model):
    with Chat(model=model, context=1000, memory=True) as chat:
        import_thread(chat, "My walrus is Wally.", *["word " * 100] * 21).send("Which walrus?")
    assert "Wally" in get_request_notes(model)


@pytest.mark.parametrize("is_interrupted", [False, True])
@pytest.mark.parametrize("change", ["edit", "remove", "leave out", "forget"])
def test_memory_never_recalls_replaced_or_excluded_text(chat, model, home, change, is_interrupted):
    other_thread = import_thread(chat, "another thread's walrus is hunter3hunter3", "ok")
    thread = import_thread(chat, "my walrus is hunter2hunter2", "ok", *build_filler_texts(20))
    thread.configure(window=4, memory=True)
    (home / "import.jsonl").unlink()
    thread.send(
        build_write_prompt("walrus") if is_interrupted else build_tool_call_prompt(("clock", {"walrus": 1}))
    )
    assert "hunter2" in str(model.requests[-1])
    {
        "edit": lambda: thread.edit(1, "my walrus is shy"),
        "remove": lambda: thread.remove(1),
        "leave out": lambda: thread.mark(1, "left out"),
        "forget": lambda: thread.forget(1),
    }[change]()
    thread.approve() if is_interrupted else thread.send("which walrus?")
    request_text = " ".join(get_texts(model.requests[-1]))
    assert ("hunter" in request_text, "is shy" in request_text, other_thread.id in request_text) == (
        False,
        change == "edit",
        False,
    )
    assert (b"hunter2" in read_stored_bytes(home)) == (change != "forget")


def test_memory_searches_only_the_current_branch(thread, model):
    thread.configure(window=2, memory=True)
    start = thread.send("hello").after.checkpoint
    thread.send("my walrus is Wally")
    thread.send("my walrus is Wilma", at=start)
    thread.send("which walrus?")
    assert ("Wilma" in get_request_notes(model), "Wally" in get_request_notes(model)) == (True, False)


def test_document_ranking_includes_adjacent_passages(model, workspace):
    filler = " filler" * 100
    (workspace / "a.md").write_text(f"The ferry{filler}\n\nIt leaves at noon{filler}")
    for name in "bcd":
        (workspace / f"{name}.md").write_text(f"Autumn leaves{filler}")
    (workspace / "e.md").write_text(f"Rain{filler}\n\n" * 9)
    with Chat(model=model, docs=workspace) as chat:
        chat.thread().send("The ferry leaves when?")
    assert "at noon" in get_request_notes(model)


def test_summary_reports_call_count_in_advance_and_covers_trimmed_messages(provider):
    provider.transform_prompt, notices = lambda text: "in short", []
    with Chat(summary=True, context=4000) as chat:
        thread = import_thread(chat, *(f"message{n} " + "word " * 100 for n in range(80)))
        thread.listener = lambda event: (
            isinstance(event, Notice) and notices.append((event.text, len(provider.requests)))
        )
        after = thread.send("go on").after
        covered_count, call_count = after.state["summary"]["covers"], len(provider.requests) - 1
        assert notices == [
            (f"Summarizing {covered_count} earlier messages takes {call_count} model calls.", 0)
        ]
        assert covered_count == after.window_start > 40


async def test_tui_shows_trimmed_message_count_and_key_hints(model):
    async with launch_tui(lambda: Chat(model=model, window=4), size=(80, 24)) as tui:
        await tui.send_prompts("my walrus is Wally", "b")
        assert "F7" not in tui.get_screen_text()
        await tui.type_text("c")
        await tui.wait_until("2 messages will leave the window  F7 memory  F8 grow  ↑ p pin")
        await tui.press_keys("enter", "f7")
        await tui.wait_until("2 earlier messages not sent  F7 memory is on")
        await tui.type_text("which walrus?")
        await tui.press_keys("f2")
        await tui.wait_until("It has 4 recalled messages")
        await tui.press_keys("escape", "enter")
        await tui.wait_until("recalled 4 earlier messages: 1, 2, 3, 4")
        await tui.press_keys("up", "home")
        assert "recalled\n▌my walrus is Wally" in "\n".join(
            line.rstrip(" ▐") for line in tui.get_screen_text().split("\n")
        )
        await tui.press_keys("f8", "f8")
        assert "F7" not in tui.get_screen_text()


async def test_resizing_a_stepped_window_changes_its_length_monotonically(model):
    with Chat(model=model) as chat:
        import_thread(chat, *build_filler_texts(100)).configure(window=16)
    async with launch_tui(lambda: Chat(model=model)) as tui:
        window_lengths = []
        for key in ["up", *["plus"] * 4, *["minus"] * 4]:
            await tui.press_keys(key)
            window_lengths.append(len(tui.app.session.snapshot.window))
    assert window_lengths[:5] == sorted(set(window_lengths[:5]))
    assert window_lengths[4:] == sorted(set(window_lengths[4:]), reverse=True)


def test_prompt_sent_with_notes_is_excluded_from_the_unchanged_prefix(cli):
    for text in ("my walrus", "b", "c", "which walrus?"):
        cli("send", "--thread", "t", text, "--window", "6", "--window-step", "4", "--memory")
    assert cli("context", "zzz", "--json")["unchanged"]["messages"] == 2
