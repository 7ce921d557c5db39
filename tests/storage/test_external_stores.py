"""Tests read-only access to another program's database: a stock SQLite file, or PostgreSQL."""

import sqlite3
import subprocess
import sys
import uuid
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psycopg
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from chatagent import Chat
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from chatagent.storage.external.reader import StockReader
from tests.support import third_party_agents, user_graphs
from tests.support.scripted_model import get_texts
from tests.support.tui_driver import launch_tui
from tests.support.user_graphs import USER_GRAPHS_FILE


@pytest.fixture(params=["sqlite", "postgres"])
def external_app(request, home):
    """Yield another program that uses a stock saver. Its `db` is the path or URL for reading its database."""
    with ExitStack() as stack:
        if request.param == "sqlite":
            db = str(home / "external.db")
            saver = stack.enter_context(SqliteSaver.from_conn_string(db))
            saver.setup()
            saver.conn.execute("PRAGMA busy_timeout = 0")  # fail immediately if a reader holds a lock
        else:
            url, role = request.getfixturevalue("postgres"), f"reader_{uuid.uuid4().hex}"
            saver = stack.enter_context(PostgresSaver.from_conn_string(url))
            saver.setup()
            saver.conn.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'open-sesame'")
            saver.conn.execute(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
            db = url.replace("test@", f"{role}:open-sesame@")
        graph = user_graphs.builder.compile(saver)

        def send(text, thread="t"):
            return graph.invoke({"messages": [HumanMessage(text)]}, build_checkpoint_config(thread))[
                "messages"
            ]

        yield SimpleNamespace(db=db, saver=saver, graph=graph, send=send, close=stack.close)


def test_command_output_matches_that_of_an_imported_copy(external_app, cli):
    external_app.send("one")
    first_turn = external_app.graph.get_state(build_checkpoint_config("t")).config
    prompt = external_app.send("Café au lait в Москве")[2]
    external_app.graph.update_state(
        build_checkpoint_config("t"), {"messages": [prompt.model_copy(update={"content": "tea"})]}, "answer"
    )
    external_app.graph.invoke({"messages": [HumanMessage("a branch")]}, first_turn)
    external_app.graph.update_state(
        first_turn, {"messages": [AIMessage("a forked note", id="note")]}, "answer"
    )
    for name in ("delta", "with_nested_interrupt", "fan_out", "subgraph"):
        getattr(user_graphs, name).compile(external_app.saver).invoke(
            {"messages": [HumanMessage("x y")]}, build_checkpoint_config(name)
        )
    third_party_agents.build_deep_agent().copy({"checkpointer": external_app.saver}).invoke(
        {"messages": [("user", "a")]}, build_checkpoint_config("deep")
    )
    cli("import", external_app.db)

    def assert_same_output(*command):
        external_output = cli(*command, "--db", external_app.db, "--json")
        assert external_output == cli(*command, "--json")
        return external_output

    for thread in ("t", "delta", "with_nested_interrupt", "fan_out", "subgraph", "deep"):
        for command in ("show", "state", "branches"):
            assert_same_output(command, "--thread", thread)
        for step in assert_same_output("log", "--all", "--thread", thread):
            assert_same_output("diff", step["id"], "--thread", thread)
            assert_same_output("inspect", step["id"], "--thread", thread) if step[
                "action"
            ] == "send" else None
    edited_checkpoint_id = cli("branches", "--thread", "t", "--json")[0]["checkpoint"]
    assert len(assert_same_output("versions", "3", "--at", edited_checkpoint_id, "--thread", "t")) == 2
    for query, count in [("cafe МОСК", 2), ("forked", 1), ("TEA", 1), ("lait tea", 0), ("%", 0)]:
        hits = cli("search", query, "--db", external_app.db, "--json")
        assert len(hits) == count
        assert {hit["message"] for hit in hits} == {hit["message"] for hit in cli("search", query, "--json")}
    assert [thread_info["id"] for thread_info in cli("threads", "--db", external_app.db, "--json")][::5] == [
        "deep",
        "t",
    ]


@pytest.mark.parametrize(
    "command",
    ["send a", "send a -c", "edit 1 b", "replay", "undo", "switch @-1", "rename x", "tag x",
     "settings --window 2",
     "branches --name x", "delete --yes", "forget 1 --yes", "forget --text re --yes", "import chat.jsonl"],
)  # fmt: skip
def test_no_operation_modifies_an_external_store(external_app, cli, home, command):
    external_app.send("a"), external_app.send("b")
    (home / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "hi"}]}')
    assert "`copy`" in cli(*command.split(), "--db", external_app.db, code=1).err


@pytest.mark.parametrize("external_app", ["sqlite"], indirect=True)
def test_the_file_is_unmodified_whether_or_not_its_writer_runs(external_app, cli, home):
    external_app.send("a")
    with Chat(external_app.db) as chat:
        history = chat.history("t")
        assert len(history.log()) == 3
        assert external_app.saver.conn.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] == 0
        external_app.close()
        with closing(sqlite3.connect(external_app.db)) as connection:
            connection.execute("ALTER TABLE writes DROP COLUMN task_path")
        before = {path: path.read_bytes() for path in home.glob("external*")}
        for command in (["show"], ["inspect"], ["search", "re"], ["export", "--format", "json"]):
            assert "re: a" in cli(*command, "--db", external_app.db).out
        assert {path: path.read_bytes() for path in home.glob("external*")} == before and len(before) == 1
        with SqliteSaver.from_conn_string(external_app.db) as reopened_saver:
            user_graphs.builder.compile(reopened_saver).invoke(
                {"messages": ["b"]}, build_checkpoint_config("t")
            )
            assert get_texts(history.snapshot())[-1] == "re: b"


def test_a_copy_can_be_edited_and_receives_new_checkpoints(external_app, cli):
    external_app.send("a"), external_app.send("other", "u")
    assert "as the thread t" in cli("copy", "--db", external_app.db, "--thread", "t").out
    assert cli("edit", "1", "b", "--regenerate", "--graph", f"{USER_GRAPHS_FILE}:builder").out == "re: b\n"
    assert get_texts(external_app.send("c")) == ["a", "re: a", "c", "re: c"]
    cli("copy", "--db", external_app.db, "--thread", "t")
    assert (
        [thread_info["id"] for thread_info in cli("threads", "--json")],
        len(cli("branches", "--json")),
    ) == (["t"], 2)


async def test_the_tui_shows_external_writes_and_copies_with_one_key(external_app):
    external_app.send("a")
    async with launch_tui(lambda: Chat(external_app.db, read_only_if_external=True), size=(180, 40)) as tui:
        external_app.send("b")
        await tui.wait_until("re: b")
        external_app.send("new thread", "another")
        await tui.wait_until("another")
        external_app.saver.delete_thread("t")
        external_app.send("recreated")
        await tui.wait_until(
            lambda: (
                tui.get_message_texts() == ["recreated", "re: recreated"] and len(tui.app.timeline.rows) == 1
            )
        )
        await tui.send_prompts("my prompt")
        assert "open read-only" in tui.get_screen_text() and "sesame" not in tui.get_screen_text()
        await tui.pilot.press("ctrl+s")
        await tui.wait_until(lambda: tui.app.restart_target)
    async with launch_tui(lambda: Chat(tui.app.restart_target[0])) as restarted_tui:
        assert (restarted_tui.get_message_texts(), restarted_tui.app.prompt.text) == (
            ["recreated", "re: recreated"],
            "my prompt",
        )


async def test_opening_the_tui_decodes_only_displayed_checkpoints(external_app, monkeypatch):
    for number in range(30):
        external_app.send("a", f"other {number}")
    for number in range(60):
        external_app.send(f"prompt {number}")
    decode_calls, original_decode = [], StockReader._decode_channel_value

    def record_decode(self, encoding, data, channel, checkpoint_id):
        decode_calls.append((self.thread_id, data.count(b"langchain_core.messages")))
        return original_decode(self, encoding, data, channel, checkpoint_id)

    monkeypatch.setattr(StockReader, "_decode_channel_value", record_decode)
    async with launch_tui(lambda: Chat(external_app.db), size=(180, 24)) as tui:
        await tui.wait_until("other 29")
    assert {thread for thread, _ in decode_calls} == {"t"}
    assert 0 < sum(count > 2 for _, count in decode_calls) < 60  # of 180 checkpoints


def test_reading_does_not_import_langgraph(external_app):
    external_app.send("a")
    program = (
        "import sys; from chatagent.cli import run; run(sys.argv[1:]); print('langgraph' in sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program, "log", "--db", external_app.db], text=True
    )
    assert output.endswith("a\nFalse\n")


def test_reading_with_a_writable_role_creates_no_table(postgres, cli):
    with PostgresSaver.from_conn_string(postgres) as saver:
        saver.setup()
        user_graphs.builder.compile(saver).invoke({"messages": ["a"]}, build_checkpoint_config("t"))
    assert "re: a" in cli("show", "--db", postgres).out
    with psycopg.connect(postgres) as connection:
        assert connection.execute("SELECT to_regclass('chat_threads')").fetchone() == (None,)
    assert (
        cli("send", "b", "--thread", "t", "--db", postgres, "--graph", f"{USER_GRAPHS_FILE}:builder").out
        == "re: b\n"
    )
