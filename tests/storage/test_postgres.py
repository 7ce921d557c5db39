"""End-to-end tests of the API, CLI and TUI on a real PostgreSQL server."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest
from langgraph.checkpoint.base import id as checkpoint_ids
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import MessagesState
from psycopg_pool import ConnectionPool

from chatagent import Chat, ChatError, check
from chatagent.errors import StorageError
from chatagent.events import Token
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support import user_graphs
from tests.support.observers import read_stored_bytes
from tests.support.paths import FIXTURES
from tests.support.processes import run_postgres
from tests.support.scripted_model import ScriptedModel, build_write_prompt, get_texts
from tests.support.tui_driver import launch_tui


def dump_all_tables(url):
    """Return the concatenated bytes of every row of every table in the database at `url`."""
    with psycopg.connect(url) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall()
        rows = [row for (table,) in tables for row in connection.execute(f"SELECT * FROM {table}")]
    return b"".join(
        value if isinstance(value, bytes) else str(value).encode() for row in rows for value in row
    )


def test_command_output_matches_sqlite(cli, postgres, home):
    def run_scenario(db):
        def run_command(*arguments):
            return cli(*arguments, "--db", db, "--json")

        outputs = [
            run_command("import", FIXTURES / name) for name in ("chatgpt.json", "claude.json", "claude.json")
        ]
        outputs += [run_command("show", "--thread", thread_id) for thread_id in outputs[0]["threads"]]
        for text in ("Café one", "two"):
            run_command("send", text, "--thread", "local")
        for command in (
            ["edit", "3", "deux", "--regenerate"],
            ["edit", "2", "noted"],
            ["pin", "1"],
            ["undo"],
        ):
            run_command(*command)
        outputs += [[hit["snippet"] for hit in run_command("search", "cafe")], run_command("tag", "x")]
        outputs += [
            [version["content"] for version in run_command("versions", "3")],
            run_command("prune", "--yes"),
        ]
        outputs += [
            sorted(
                (thread_info["name"], thread_info["message_count"], thread_info["tags"])
                for thread_info in run_command("threads")
            )
        ]
        return [
            *outputs,
            [(step["action"], step["message_count"], step["next"]) for step in run_command("log", "--all")],
        ]

    assert run_scenario(postgres) == run_scenario("chat.db")
    assert [path.name for path in home.iterdir() if "postgres" in path.name] == []


def test_checkpoints_interoperate_with_the_stock_saver(postgres):
    with Chat(postgres, graph=user_graphs.custom) as chat, PostgresSaver.from_conn_string(postgres) as saver:
        (thread := chat.thread()).send("a")
        thread.edit(1, "b")
        graph = user_graphs.builder.compile(saver)
        assert get_texts(graph.get_state(build_checkpoint_config(thread.id)).values["messages"]) == [
            "b",
            "re: a",
        ]
        graph.invoke({"messages": ["external"]}, build_checkpoint_config("other"))
        assert [(info.id, info.message_count) for info in chat.threads()] == [("other", 2), (thread.id, 2)]
        assert thread.send("c").after.state["profile"] == {"turns": 2}


@pytest.mark.parametrize("erase", ["delete", "prune", "forget", "forget text"])
def test_erasure_leaves_no_copy_in_any_row_or_in_another_client(postgres, workspace, model, erase):
    secret = "the code is zanzibar99xyzzy"
    with Chat(postgres, model=model, recall=True, workspace=workspace) as chat, Chat(postgres) as other_chat:
        (thread := chat.thread("target")).send("hello")
        first_turn_id = thread.head
        thread.send(secret)
        thread.send(build_write_prompt(secret))
        (other_thread := chat.thread("other")).send("what is the code?")
        cached_history = other_chat.history("target")
        assert secret in str(model.requests[-1]) and secret in get_texts(cached_history.snapshot())
        if erase == "prune":
            thread.switch(first_turn_id)
        {
            "delete": thread.delete,
            "prune": thread.prune,
            "forget": lambda: thread.forget(3),
            "forget text": lambda: chat.forget_text("zanzibar99xyzzy"),
        }[erase]()
        assert b"zanzibar" not in dump_all_tables(postgres)
        assert "zanzibar" not in str(cached_history.state()) and other_chat.search("zanzibar99xyzzy") == []
        assert (thread.send("more").reply, other_thread.send("more").reply) == ("re: more", "re: more")
        assert get_texts(thread.snapshot())[0] == ("more" if erase == "delete" else "hello")


def test_reimport_does_not_restore_forgotten_content(postgres):
    with Chat(postgres) as chat:
        history = chat.history(chat.import_from(FIXTURES / "claude.json").threads[0])
        text = history.snapshot().messages[0].content
        chat.forget_text(text)
        assert chat.import_from(FIXTURES / "claude.json").threads == []
        assert text.encode() not in dump_all_tables(postgres)


def test_store_trace_and_recorded_case_work_with_a_user_graph(postgres):
    options = {"graph": user_graphs.with_runtime_context, "runtime_context": {"name": "Annabel"}}
    with Chat(postgres, **options) as chat:
        (thread := chat.thread()).send("a")
        assert get_texts(thread.trace()[0].input["messages"]) == ["a"]
        thread.record("case.yaml")
        check("case.yaml", **options)
        chat.forget_text("Annabel")
    assert b"Annabel" not in dump_all_tables(postgres)


def test_an_in_place_mutation_by_a_node_is_stored(postgres):
    def mutate_first_message(state):
        state["messages"][0].additional_kwargs.setdefault("marks", []).append(len(state["messages"]))
        return user_graphs.answer(state)

    with Chat(postgres, graph=user_graphs.build_chain(MessagesState, mutate_first_message)) as chat:
        thread = chat.thread()
        first = thread.send("a").after
        for after in (thread.send("b").after, thread.send("c", at=first.checkpoint).after):
            assert after.messages[0].fields["additional_kwargs"] == {"marks": [1, 3]}


class ReversingCipher:
    def encrypt(self, plaintext):
        return "reversed", plaintext[::-1]

    def decrypt(self, ciphername, ciphertext):
        return ciphertext[::-1]


def test_search_and_forget_work_with_an_encrypting_serializer(postgres, model):
    with PostgresSaver.from_conn_string(postgres) as saver:
        saver.serde = EncryptedSerializer(ReversingCipher())
        with Chat(checkpointer=saver, model=model) as chat:
            (thread := chat.thread()).send("hello")
            thread.send("walrus")
            assert [step.message_count for step in thread.log()][-1] == 4
            assert len(chat.search("walrus")) == 2 and b"walrus" not in dump_all_tables(postgres)
            chat.forget_text("walrus")
            assert get_texts(thread.snapshot())[2:] == ["[forgotten]", "re: [forgotten]"]
            assert b"surlaw" not in dump_all_tables(postgres)


def test_a_pool_serves_more_threads_than_its_connection_count(postgres):
    with ConnectionPool(postgres, min_size=2, max_size=2) as pool:
        with Chat(checkpointer=PostgresSaver(pool), model="echo") as chat, ThreadPoolExecutor(6) as workers:
            list(workers.map(lambda index: chat.thread(f"t{index % 3}").send(f"m{index}"), range(18)))
            assert [info.message_count for info in chat.threads()] == [12] * 3
        with pool.connection() as connection:
            assert connection.execute(
                "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND database ="
                " (SELECT oid FROM pg_database WHERE datname = current_database())"
            ).fetchone() == (0,)


WRITER_SCRIPT = """
import sys
from chatagent import Chat

with Chat(sys.argv[1], model="echo") as chat:
    for turn in range(3):
        for name in ("shared", f"own {sys.argv[2]}"):
            chat.thread(name).send(f"{sys.argv[2]}.{turn}")
        chat.history("shared").tag([f"{sys.argv[2]}.{turn}"])
"""


def test_sixteen_processes_cause_no_lost_or_duplicate_messages(postgres):
    """The processes also race to create the tables."""
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT, postgres, str(writer_id)])
        for writer_id in range(16)
    ]
    assert [writer.wait() for writer in writers] == [0] * 16
    prompts = {writer_id: [f"{writer_id}.{turn}" for turn in range(3)] for writer_id in range(16)}
    expected = sorted(text for writer_prompts in prompts.values() for text in writer_prompts)
    with Chat(postgres) as chat:
        texts = get_texts((shared := chat.history("shared")).snapshot())
        assert (sorted(texts[::2]), sorted(shared.tags), len(shared.branches())) == (expected, expected, 1)
        assert [reply.rpartition(" ")[2] for reply in texts[1::2]] == texts[::2]
        assert {
            writer_id: get_texts(chat.history(f"own {writer_id}").snapshot())[::2] for writer_id in prompts
        } == prompts


def test_clock_skew_does_not_affect_order(postgres, model, monkeypatch):
    with Chat(postgres, model=model) as chat:
        (thread := chat.thread("t")).send("a")
        real_time_ns = checkpoint_ids.time.time_ns
        monkeypatch.setattr(checkpoint_ids, "_last_v6_timestamp", None)
        monkeypatch.setattr(checkpoint_ids.time, "time_ns", lambda: real_time_ns() - 10**12)
        thread.edit(1, "b", regenerate=True)
        thread.send("c")
    with Chat(postgres) as chat:
        history = chat.history("t")
        assert [branch.message_count for branch in history.branches()] == [2, 4]
        assert history.log(all=True)[-1].id == history.head
        assert [version.message.content for version in history.versions(1)] == ["a", "b"]


@pytest.fixture(scope="module")
def server():
    with run_postgres() as postgres_server:
        yield postgres_server


@pytest.mark.parametrize("connection_type", ["url", "connection", "pool"])
def test_a_server_restart_during_a_turn_is_reported_without_data_loss(server, model, connection_type):
    url = f"{server.url}/postgres"
    with ExitStack() as stack:
        saver = {
            "url": lambda: None,
            "connection": lambda: stack.enter_context(PostgresSaver.from_conn_string(url)),
            "pool": lambda: PostgresSaver(stack.enter_context(ConnectionPool(url, min_size=2))),
        }[connection_type]()
        thread = stack.enter_context(Chat(url, checkpointer=saver, model=model)).thread(connection_type)
        thread.send("a")
        restart_once_lock = threading.Lock()
        thread.listener = lambda event: (
            isinstance(event, Token) and restart_once_lock.acquire(False) and (server.stop(), server.start())
        )
        with pytest.raises(StorageError, match="connection was lost"):
            thread.send("b")
        assert (get_texts(thread.snapshot()), thread.snapshot().unfinished) == (["a", "re: a", "b"], True)
        assert get_texts(thread.replay().after) == ["a", "re: a", "b", "re: b"]
        server.stop(), server.start()
        assert thread.send("c").reply == "re: c"  # a connection lost while idle is reopened without an error


async def test_the_tui_survives_a_server_outage_and_shows_remote_turns(server):
    url, model = f"{server.url}/postgres", ScriptedModel()
    with Chat(url, model="echo") as other_chat:
        async with launch_tui(lambda: Chat(url, model=model), thread="tui") as tui:
            await tui.send_prompts("a")
            other_chat.thread("tui").send("remote")
            await tui.wait_until("): remote")
            model.next_failure = "hang"
            await tui.pilot.press("b", "enter")
            await tui.wait_until(lambda: tui.app.transcript.streams)
            server.stop()
            try:
                await tui.press_keys("escape")
                await tui.wait_until("not saved yet")
                await tui.send_prompts("typed meanwhile")
                await tui.press_keys("ctrl+t", "up", "i", "escape", "ctrl+l", "escape", "f4")
                await tui.wait_until("PostgreSQL")
                assert (tui.get_message_texts()[-1], tui.app.prompt.text) == ("re: ", "typed meanwhile")
            finally:
                server.start()
            await tui.wait_until(
                lambda: "PostgreSQL" not in tui.get_screen_text() and not tui.app.session.unsaved.texts
            )
            await tui.press_keys("escape", "enter")
            assert tui.get_message_texts()[4:] == ["b", "re: ", "typed meanwhile", "re: typed meanwhile"]


@pytest.mark.parametrize(
    "url_template",
    [
        "nobody:hunter2@{}",
        "nobody:hun%zzter2@{}",
        "nobody:x@hunter2@{}",
        "nobody@{}?password=hunter2",
        "nobody:hunter2@{}?unknown=1",
    ],
)
def test_the_password_is_never_printed_or_stored(cli, postgres, home, url_template):
    url = "postgresql://" + url_template.format(postgres.partition("@")[2])
    for command in (
        ["threads", "--db", url],
        ["import", url],
        ["export", url, "--format", "langgraph", "--all"],
    ):
        stderr = cli(*command, code=1).err
        assert "PostgreSQL" in stderr and "ter2" not in stderr
    assert "ter2" not in cli("threads", "--db", url.replace("postgresql", "mysql"), code=2).err
    assert b"ter2" not in read_stored_bytes(home)


def test_a_config_url_with_a_driver_connects_without_exposing_the_password(
    postgres, config_file, monkeypatch
):
    monkeypatch.delenv("CHATAGENT_DB")
    config_file.write_text(f'db = "{postgres.replace("ql://test@", "ql+psycopg://test:hunter2@")}"')
    with Chat(model="echo") as chat:
        chat.thread().send("walrus")
        assert "hunter2" not in repr(chat.config)
        with pytest.raises(ChatError, match="pg_dump"):
            chat.backup("copy.db")
    assert b"walrus" in dump_all_tables(postgres) and b"hunter2" not in dump_all_tables(postgres)
