"""Tests that delete, prune and forget erase all the targeted data and nothing else."""

import io
import json
import resource
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage
from langgraph.graph import MessagesState

from chatagent import Chat, ChatError
from chatagent.api.drafts import Draft
from tests.support import user_graphs
from tests.support.observers import read_stored_bytes
from tests.support.paths import CHATAGENT
from tests.support.scripted_model import (
    ScriptedModel,
    build_tool_call_prompt,
    build_write_prompt,
    get_stored_draft,
    get_texts,
)
from tests.support.tui_driver import launch_tui

SECRET = "hunter2xyzzy is my password"


def test_delete_leaves_no_data_and_reclaims_space(chat, thread, home):
    chat.thread("other").send("retained")
    thread.send(SECRET + " padding" * 100_000)
    Draft(chat.store.catalog, thread.id).save_text(SECRET)
    assert chat.search("hunter2xyzzy")
    thread.delete()
    assert b"hunter2" not in read_stored_bytes(home)
    assert len(read_stored_bytes(home)) < 150_000
    assert [hit.snippet for hit in chat.search("retained")] == ["re: retained", "retained"]


@pytest.mark.parametrize("explicit_branch", [True, False])
def test_prune_erases_a_branch_and_its_pending_writes_at_the_fork(chat, thread, home, explicit_branch):
    thread.send("a")
    fork_checkpoint_id = thread.head
    checkpoint_to_prune = thread.send(SECRET).after.checkpoint
    thread.send("b", at=fork_checkpoint_id)
    thread.replay()
    assert chat.search("hunter2xyzzy")
    thread.prune(checkpoint_to_prune if explicit_branch else None)
    assert b"hunter2" not in read_stored_bytes(home)
    assert len(thread.branches()) == (2 if explicit_branch else 1)
    assert get_texts(thread.send("c").after) == ["a", "re: a", "b", "re: b", "c", "re: c"]
    with pytest.raises(ChatError, match="on the current branch"):
        thread.prune(fork_checkpoint_id)


def test_forget_redacts_versions_quotes_titles_summaries_and_recall(model, home):
    with Chat(model=model, summary=True, recall=True, window=2) as chat, Chat(model=model) as second_chat:
        thread = chat.thread()
        thread.send(SECRET)
        thread.edit(1, f"{SECRET}, really", regenerate=True)
        thread.send("b")
        other_thread = chat.thread("other")
        assert other_thread.send("what is my password").after.state["results"]
        cached_thread = second_chat.thread(thread.id)
        cached_thread.warm_up()
        assert chat.search("hunter2xyzzy")
        thread.forget(1)
        assert b"hunter2" not in read_stored_bytes(home)
        assert [version.message.content for version in thread.versions(1)] == ["[forgotten]"] * 2
        assert thread.snapshot().summary == ""
        assert (chat.search("hunter2xyzzy"), bool(chat.search("forgotten"))) == ([], True)
        # `second_chat`, like another process, has cached the secret and must not write it back.
        assert get_texts(cached_thread.send("c", window=9).after)[:3] == [
            "[forgotten]",
            "re: [forgotten]",
            "b",
        ]
        assert b"hunter2" not in read_stored_bytes(home)


def test_forget_redacts_an_api_key_from_later_messages_that_quote_only_the_key(thread, home):
    key, non_secret_text = "sk-live-4eC39HqLyjWDarjt", "python3-requests, SHA256SUMS and internationalization"
    thread.send(f"Why does this fail?\nAPI_KEY={key}\n{non_secret_text}")
    thread.send(f"Try `Bearer {key}`, not 9f8e7d6c5b4a3210. See {non_secret_text}.")
    thread.send(build_tool_call_prompt(("write_file", {"path": "env", "content": f"key:\n{key[8:]}"})))
    thread.forget(1)
    assert key[8:].encode() not in read_stored_bytes(home)
    assert (
        get_texts(thread.snapshot())[2]
        == f"Try `Bearer [forgotten]`, not 9f8e7d6c5b4a3210. See {non_secret_text}."
    )
    assert thread.snapshot().pending == []


def test_a_forgotten_tool_call_stays_paired_with_its_result(thread, home, model):
    thread.send(build_write_prompt("hunter2.txt"))
    thread.reject()
    thread.forget(1)
    thread.forget(2)
    assert b"hunter2" not in read_stored_bytes(home)
    thread.send(build_tool_call_prompt(("clock", {})))
    assert [message.type for message in model.requests[-1]][:3] == ["human", "ai", "tool"]


def test_erasure_preserves_another_thread_with_the_same_messages(chat, thread):
    thread.send(SECRET)
    chat.store.compact_saver.copy_thread(thread.id, "copy")
    thread.forget(1)
    thread.delete()
    assert get_texts(chat.history("copy").snapshot()) == [SECRET, f"re: {SECRET}"]


def test_forgetting_a_message_that_quotes_storage_keywords_corrupts_nothing(chat, thread, model, workspace):
    first_snapshot = thread.send("a").after
    for text in (
        "langchain_core.messages",
        "0" * 20,
        first_snapshot.checkpoint,
        first_snapshot.messages[0].id,
        "model_validate_json",
    ):
        thread.send(text)
        thread.forget(len(thread.snapshot().messages) - 1)
    with Chat(model=model) as reopened:
        after = reopened.thread("test").send("b").after
        assert get_texts(after) == ["a", "re: a", *["[forgotten]", "re: [forgotten]"] * 5, "b", "re: b"]
        assert after.messages.ids[:2] == first_snapshot.messages.ids
        assert len(reopened.thread("test").replay(first_snapshot.checkpoint).after.messages) == 4


def test_prune_removes_a_title_derived_from_the_pruned_branch(chat, home):
    thread = chat.thread()
    thread.send("harmless")
    thread.edit(1, SECRET, regenerate=True)
    thread.undo()
    thread.prune()
    assert (thread.name, b"hunter2" in read_stored_bytes(home)) == ("harmless", False)


def test_forget_preserves_a_long_system_prompt(thread):
    system_prompt = f"{'rules ' * 100}{SECRET}"
    thread.send(SECRET, system=system_prompt)
    changed_locations, leftovers = thread.forget(1)
    assert thread.snapshot().recorded_settings["system"] == system_prompt
    assert ([location.kind for location in changed_locations], leftovers[0].role) == (
        ["message", "title"],
        "system prompt",
    )


def test_forget_closes_an_interrupted_tool_call_of_a_user_graph():
    with Chat(graph=user_graphs.build_approval_agent) as chat:
        (thread := chat.thread()).send(build_tool_call_prompt(("shout", {"text": "hi"})))
        thread.forget(2)
        assert (thread.snapshot().pending, thread.snapshot().messages[-1].role) == ([], "tool")


def test_forget_never_changes_earlier_content(thread, home, workspace):
    line = "TypeError in parse_sha256digest() at loader2026final.py"
    (home / "app.log").write_text(f"started\n{line}\n")
    thread.send(
        "call parse_sha256digest() in loader2026final.py", attach=["app.log"], system=f"Expect: {line}"
    )
    thread.send(line)
    thread.edit(1, "do call parse_sha256digest()")
    interrupted_snapshot = thread.send(
        build_tool_call_prompt(("write_file", {"path": "a.py", "content": "parse_sha256digest()"}))
    ).after
    before = [message.full_text for message in interrupted_snapshot.messages]
    changed_locations, _ = thread.forget(3)
    after = thread.snapshot()
    assert [message.full_text for message in after.messages] == [
        *before[:2],
        "[forgotten]",
        "re: [forgotten]",
        *before[4:],
    ]
    assert [(location.kind, location.message) for location in changed_locations] == [
        ("message", after.messages[3].id)
    ]
    assert after.recorded_settings["system"] == thread.settings.system == f"Expect: {line}"
    thread.approve()
    assert (workspace / "a.py").read_text() == "parse_sha256digest()"


def test_forget_lists_other_locations_before_confirmation(cli, thread, monkeypatch):
    thread.send("the key is sk-4eC39HqLyjWDarjt")
    thread.send(build_tool_call_prompt(("write_file", {"path": "env", "content": "sk-4eC39HqLyjWDarjt"})))
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    confirmation = cli("forget", "1", code=1).err
    for expected in (
        "message 2",
        "re: [forgotten]",
        "message 3",
        "message 4",
        "will be closed",
        "title",
        "'test'",
    ):
        assert expected in confirmation.partition("[y/N]")[0]
    assert thread.snapshot().pending


def test_forget_aborts_if_locations_exceed_the_confirmed_plan(thread):
    thread.send(SECRET)
    plan = thread.plan_to_forget(1)
    thread.send(f"again: {SECRET}")
    with pytest.raises(ChatError, match="more locations"):
        thread.forget(1, only=plan)
    assert get_texts(thread.snapshot())[0] == SECRET


@pytest.mark.parametrize("graph", [None, user_graphs.build_approval_agent])
def test_a_pending_tool_call_that_forget_redacts_is_closed(model, workspace, graph):
    tool_call = ("shout", {"text": SECRET}) if graph else ("write_file", {"path": "a", "content": SECRET})
    with Chat(model=model, workspace=workspace, graph=graph) as chat:
        thread = chat.thread()
        thread.send(SECRET)
        interrupted_checkpoint_id = thread.send(build_tool_call_prompt(tool_call)).after.checkpoint
        with Chat() as chat_without_graph:
            chat_without_graph.history().forget(1)
        after = thread.snapshot()
        assert (after.pending, after.unfinished, after.messages[-1].role) == ([], False, "tool")
        assert thread.snapshot(interrupted_checkpoint_id).pending == []
        assert thread.send("next").reply == "re: next"
    assert list(workspace.iterdir()) == []


@pytest.mark.parametrize(
    "secret",
    [
        "hunter2",
        "correct horse battery staple",
        "4111 1111 1111 1111",
        "Tr0ub4dor&3",
        "4821",
        "пароль-ёжик",
        "北京烤鸭好吃",
    ],
)
def test_forget_reports_remaining_messages_that_share_rare_words(cli, thread, secret):
    for text in ("what is the time please", f"please keep this: {secret}", "thanks", f"was it {secret}?"):
        thread.send(text)
    report = cli("forget", "3", "--yes", "--json")
    assert [leftover["position"] for leftover in report["leftovers"]] == [7, 8]
    assert "message 7, user" in cli("forget", "8", "--yes").out


SECRET_VARIANTS = [
    "x9",
    "hunter two",
    'say "q\\z"',
    "line one\nline two",
    "ёжик 北京",
    "48215",
    "a" * 70 + "z",
    "[brackets].*",
]


@pytest.mark.parametrize("secret", SECRET_VARIANTS)
def test_forget_text_redacts_every_location(cli, model, workspace, home, secret, monkeypatch):
    (home / "docs").mkdir()
    (home / "docs" / "a.txt").write_text(f"notes {secret}")
    with Chat(
        model=model, workspace=workspace, summary=True, recall=True, docs=home / "docs", window=2
    ) as chat:
        first, second = chat.thread(), chat.thread("named")
        first.send(f"{'padding ' * 7}{secret} notes", system=f"never say {secret}", attach=["docs/a.txt"])
        first.send(build_tool_call_prompt(("calculator", {"expression": "1", "id": secret, secret: 48215})))
        first.send("notes")
        second.send(f"notes {secret}")
        second.send(build_tool_call_prompt(("write_file", {"path": "a", "content": f"{secret}\n"})))
        second.tag([f"tag {secret}"])
        second.name_branch(f"branch {secret}")
        Draft(chat.store.catalog, second.id).save_text(f"unsent {secret}")
        chat.search("notes")
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{secret}\n".encode())))
        assert "Forgotten in" in cli("forget", "--text", "-", "--yes").out

        chat.export("all.json", "json")
        stored = (home / "all.json").read_text("utf-8") + json.dumps(
            [thread.view.metadata.to_json() for thread in (first, second)]
        )
        encodings = {
            secret,
            json.dumps(secret)[1:-1],
            json.dumps(json.dumps(secret))[3:-3],
            secret.split("\n")[-1],
        }
        if secret.isalnum() and len(secret) < 6:  # may occur by chance in IDs and binary data
            encodings = {f" {secret}", f'"{secret}'}
        assert [
            encoded
            for encoded in encodings
            if encoded in stored or (len(encoded) > 6 and encoded.encode() in read_stored_bytes(home))
        ] == []
        assert first.name.startswith(f"{'padding ' * 7}[forgotten]")
        assert (first.settings.system, get_stored_draft(second)) == (
            "never say [forgotten]",
            "unsent [forgotten]",
        )
        assert (second.snapshot().pending, second.send("more").reply) == ([], "re: more")


@settings(max_examples=25)
@given(
    st.sampled_from(
        "a e 1 - id ai got human tool text model script marks trim pinned left calculator call-".split()
    )
)
def test_forgetting_any_short_text_leaves_the_thread_usable(text):
    with Chat(":memory:", model=ScriptedModel()) as chat:
        thread = chat.thread()
        thread.send(f"Z {text} Z")
        thread.send(build_tool_call_prompt(("calculator", {"expression": "2*3"})))
        before = thread.mark(1, "pinned").after
        chat.forget_text(text)
        after = thread.snapshot()
        assert (after.messages.ids, after.marks, get_texts(after)[0]) == (
            before.messages.ids,
            before.marks,
            "Z [forgotten] Z",
        )
        assert [(message.type, message.call_ids) for message in after.messages] == [
            (message.type, message.call_ids) for message in before.messages
        ]
        assert thread.send("Z").reply == "re: Z"


SIGNED_REASONING_CASES = {
    "anthropic": [
        {"type": "thinking", "thinking": "hm", "signature": "SIGNED"},
        {"type": "redacted_thinking", "data": "SIGNED"},
    ],
    "openai": [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"}],
}


@pytest.mark.parametrize("provider", SIGNED_REASONING_CASES)
@pytest.mark.parametrize("as_text", [False, True])
def test_forget_removes_signed_reasoning_from_later_replies(home, provider, as_text):
    def reply_node(state):
        blocks = json.loads(
            json.dumps(SIGNED_REASONING_CASES[provider]).replace("SIGNED", f"SIGNED{len(state['messages'])}")
        )
        return {"messages": [AIMessage([*blocks, {"type": "text", "text": "ok", "id": "msg_1"}])]}

    with Chat(graph=user_graphs.build_single_node_graph(MessagesState, reply_node)) as chat:
        thread = chat.thread()
        for text in ("before", SECRET, "after"):
            thread.send(text)
        reasoning = thread.snapshot().messages[-1].reasoning
        chat.forget_text("hunter2xyzzy") if as_text else thread.forget(3)
        assert [
            position for position in (1, 3, 5) if f"SIGNED{position}".encode() in read_stored_bytes(home)
        ] == [1]
        last = thread.snapshot().messages[-1]
        assert (last.fields["content"], last.reasoning) == ([{"type": "text", "text": "ok"}], reasoning)


def test_forget_text_redacts_text_that_spans_content_blocks():
    blocks = [{"type": "text", "text": text} for text in ("it is hunt", "er2xyzzy, yes")]
    with Chat(
        graph=user_graphs.build_single_node_graph(
            MessagesState, lambda state: {"messages": [AIMessage(blocks)]}
        )
    ) as chat:
        (thread := chat.thread()).send("a")
        chat.forget_text("hunter2xyzzy")
        assert get_texts(thread.snapshot()) == ["a", "it is [forgotten], yes"]


@pytest.mark.parametrize("name", ["delta", "subgraph", "appending", "custom"])
def test_forget_works_on_a_user_graph(home, name):
    with Chat(graph=getattr(user_graphs, name)) as chat:
        thread = chat.thread()
        for text in ("a", SECRET, "b", "c"):
            thread.send(text)
        thread.forget(3)
        assert b"hunter2" not in read_stored_bytes(home)
        assert get_texts(thread.edit(1, "A", rebase=True).after)[::2] == ["A", "b", "c"]


def test_a_deleted_file_is_erased_from_the_document_index(model, home):
    for name in ("docs", "other"):
        (home / name).mkdir()
        for number in range(3):
            (home / name / f"{number}.txt").write_text(f"{name}secret{number}word")
    with Chat(model=model, docs=home / "other") as chat:
        chat.thread().send("hello")
    with Chat(model=model, docs=home / "docs") as chat:
        (thread := chat.thread()).send("hello")
        (home / "docs" / "0.txt").unlink()
        thread.send("hello")
        assert (b"secret0word" in read_stored_bytes(home), b"docssecret0" in read_stored_bytes(home)) == (
            True,
            False,
        )
        (home / "other" / "0.txt").unlink()
        thread.forget(1)
        assert (b"secret0word" in read_stored_bytes(home), b"docssecret1" in read_stored_bytes(home)) == (
            False,
            True,
        )


def test_forget_erases_an_editor_temporary_file_left_by_sigkill(cli, home, monkeypatch):
    cli("send", SECRET)
    (home / "editor.py").write_text("import os; os.kill(os.getppid(), 9)")
    monkeypatch.setenv("VISUAL", f"{sys.executable} {home / 'editor.py'}")
    subprocess.run(
        [sys.executable, "-c", f"from chatagent.system.editor import *; edit_text({SECRET!r}, print)"]
    )
    assert list(home.glob("cache/**/message.md"))
    cli("forget", "1", "--yes")
    assert b"hunter2" not in read_stored_bytes(home)


@pytest.mark.parametrize("erase", ["delete", "prune"])
def test_erased_messages_are_redacted_from_recalled_passages(model, home, erase):
    with Chat(model=model, recall=True) as chat:
        thread = chat.thread()
        thread.send("hello")
        thread.send(SECRET)
        assert chat.thread().send("my password?").after.state["results"]
        thread.undo()
        getattr(thread, erase)()
        assert b"hunter2" not in read_stored_bytes(home)


def test_each_confirmation_names_the_thread_branch_and_deleted_messages(cli, thread, monkeypatch):
    for number in range(10):
        thread.send(f"prompt {number}")
    thread.name_branch("long")
    thread.switch("@-9")
    for command, count_text in (("prune", "18 of its 20 messages"), ("delete", "20 messages")):
        monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
        confirmation = cli(command, code=1).err
        assert all(
            expected in confirmation
            for expected in ("'test'", "'long'", count_text, "user: prompt 1", "re: prompt 9")
        ), confirmation
    assert "prompt 0" not in cli("prune", "--yes").err


def test_delete_on_a_full_disk_reports_the_error_and_completes_later(cli, home):
    cli("send", "x" * 900_000, "--thread", "big")
    cli("send", SECRET, "--thread", "small")

    def delete_with_file_size_limit(max_bytes):
        return subprocess.run(
            [*CHATAGENT, "delete", "small", "--yes"],
            text=True,
            capture_output=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
        )

    failed_delete = delete_with_file_size_limit(40_000)
    assert (
        failed_delete.returncode,
        "was erased" in failed_delete.stderr,
        len(cli("threads", "--json")),
    ) == (
        1,
        False,
        2,
    )
    failed_scrub = delete_with_file_size_limit(400_000)
    assert (
        failed_scrub.returncode,
        "The data was erased" in failed_scrub.stderr,
        "intact" in failed_scrub.stderr,
    ) == (
        1,
        True,
        False,
    )
    assert (len(cli("threads", "--json")), b"hunter2" in read_stored_bytes(home)) == (1, False)
    with closing(sqlite3.connect("chat.db")) as db:
        assert not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'chat_unscrubbed'").fetchall()


async def test_the_tui_forgets_a_selection_even_from_open_drafts(model, home):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("my pin is 48215 ok")
        await tui.type_text("is 48215 right")
        await tui.pilot.mouse_down(tui.app.transcript, (11, 1))
        await tui.pilot.hover(tui.app.transcript, (15, 1))
        await tui.pilot.mouse_up(tui.app.transcript, (15, 1))
        await tui.wait_until("X forgets the text in every thread")
        await tui.press_keys("X", "enter")
        await tui.wait_until("the draft: is [forgotten] right")
        await tui.press_keys("y")
        assert (tui.get_message_texts()[0], tui.app.prompt.text) == (
            "my pin is [forgotten] ok",
            "is [forgotten] right",
        )

        with Chat() as other_chat:
            other_chat.forget_text("right")
        tui.app.prompt.insert("!", tui.app.prompt.document.end)
        await tui.wait_until(lambda: tui.app.prompt.text == "is [forgotten] [forgotten]!")
        await tui.press_keys("ctrl+q")
    assert (b" 48215" in read_stored_bytes(home), b"] right" in read_stored_bytes(home)) == (False, False)


async def test_the_tui_lists_possible_remaining_copies_after_forget(model):
    async with launch_tui(lambda: Chat(model=model)) as tui:
        await tui.send_prompts("my pin is 48215", "was it 48215")
        await tui.press_keys("up", "home", "X")
        await tui.wait_until("message 2")
        await tui.press_keys("y")
        await tui.wait_until("message 3, user")


def test_forget_redacts_a_title_unless_derived_from_an_earlier_message(chat):
    thread = chat.thread()
    thread.send(SECRET)
    thread.send(SECRET)
    thread.forget(3)
    assert thread.name == SECRET
    thread.send("use 4eC39HqLyjWDarjt")
    chat.store.catalog.set_columns(thread.id, title="About 4eC39HqLyjWDarjt")
    thread.forget(5)
    assert thread.name == "About [forgotten]"


@pytest.mark.parametrize("secret", ["hunter2 and walrus", "swordfish"])
@pytest.mark.parametrize(
    "build_update",
    [
        lambda text: {"data": {text: 1, "other": 2}},
        lambda text: {"data": {"seen": [{f"said: {text}": 1}]}},
        lambda text: {"settings": {"model": text, "marks": {"a": text}, text: 1}},
    ],
)
def test_forget_text_redacts_the_keys_and_settings_of_a_user_graphs_state(home, secret, build_update):
    class State(MessagesState):
        data: dict
        settings: dict

    with Chat(
        graph=user_graphs.build_single_node_graph(
            State, lambda state: build_update(state["messages"][-1].content)
        )
    ) as chat:
        (thread := chat.thread()).send(secret)
        chat.forget_text(secret)
        assert secret.encode() not in read_stored_bytes(home)
        assert {name: value for name, value in thread.state().items() if name != "messages"} == build_update(
            "[forgotten]"
        )


@pytest.mark.parametrize("text", "name id args value messages calls prompt type error a 1".split())
def test_forgetting_a_field_name_leaves_a_user_graphs_thread_and_trace_readable(text):
    with Chat(graph=user_graphs.build_approval_agent) as chat:
        (thread := chat.thread()).send(build_tool_call_prompt(("shout", {"text": "Z"})))
        thread.approve()
        nodes = [attempt.node for attempt in thread.trace()]
        chat.forget_text(text)
        assert [attempt.node for attempt in thread.trace()] == nodes
        assert thread.send("Z").reply == "re: Z"
