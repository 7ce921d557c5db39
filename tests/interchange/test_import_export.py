"""Tests of importing and exporting ChatGPT, Claude, OpenAI, native JSON and LangGraph data."""

import json
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState

from chatagent import Chat, ChatError
from chatagent.interchange.importers import json_stream
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support import user_graphs
from tests.support.interchange import (
    dump_history,
    import_content,
    iter_json_paths,
    list_branch_texts,
)
from tests.support.paths import FIXTURES
from tests.support.scripted_model import build_tool_call_prompt, build_write_prompt, get_texts

CHATGPT_EXPORT, CLAUDE_EXPORT = (
    json.loads((FIXTURES / name).read_text("utf-8")) for name in ("chatgpt.json", "claude.json")
)
OPENAI_MESSAGES = [{"role": "user", "content": "привет 你好"}, {"role": "assistant", "content": "hi"}]


def test_chatgpt_branches_become_checkpoint_branches(chat):
    assert import_content(chat, CHATGPT_EXPORT).threads == ["conversation-1"]
    history = chat.history("Tides")
    assert list_branch_texts(history) == [
        ["Why are there tides?", "The Moon.", "[image: sediment://file_1]\nAnd this?", "A tide table."],
        ["Why are there tides?", "Mostly the Moon, partly the Sun."],
    ]
    snapshot = history.snapshot()
    assert (snapshot.messages.ids, snapshot.messages[1].reasoning) == (
        ["q1", "a1", "q2", "a3"],
        "Think of gravity.",
    )
    assert history.log()[1].created_at.startswith("2025-01-01T00:00:01")
    assert chat.threads()[0].updated_at.startswith("2025-01-01T00:01:40")
    assert [channel.reducer for channel in history.inspect().channels] == ["add_messages"]


def test_forget_resolves_a_short_imported_id_on_another_branch(chat):
    import_content(chat, CHATGPT_EXPORT)
    history = chat.history("Tides")
    history.forget("a2")
    assert list_branch_texts(history)[1] == ["Why are there tides?", "[forgotten]"]


def test_claude_branches_artifacts_and_attachments_are_imported(chat):
    import_content(chat, CLAUDE_EXPORT)
    history = chat.history("Sorting")
    assert list_branch_texts(history) == [
        ["Sort this", "Use sorted()."],
        ["Sort this", "Here:\n\n````python\nsorted(x)\n````"],
    ]
    prompt, reply = history.snapshot().messages
    assert (prompt.attachments, "3 1 2" in prompt.full_text, reply.reasoning) == (
        ["list.txt"],
        True,
        "A short one.",
    )
    assert get_texts(chat.history("Older export").snapshot()) == ["Hello", "Hi"]


def test_imported_thread_supports_replay_edit_and_send(chat):
    import_content(chat, CHATGPT_EXPORT)
    thread = chat.thread("Tides")
    assert get_texts(thread.replay().after)[-1].endswith("And this?")
    assert get_texts(thread.edit(1, "Why?", regenerate=True).after) == ["Why?", "re: Why?"]
    assert len(thread.send("more").after.messages) == 4
    assert thread.name == "Tides"


def test_reimport_adds_new_messages_and_restores_no_forgotten_message(chat, home):
    import_content(chat, CHATGPT_EXPORT)
    before = dump_history(chat.history())
    assert (import_content(chat, CHATGPT_EXPORT).unchanged, dump_history(chat.history())) == (1, before)
    chat.history().forget(1)
    extended_export = json.loads(json.dumps(CHATGPT_EXPORT))
    extended_export[0]["mapping"]["q3"] = {
        "parent": "a3",
        "message": {"author": {"role": "user"}, "content": {"parts": ["Thanks"]}},
    }
    extended_export[0]["current_node"] = "q3"
    import_content(chat, extended_export)
    assert get_texts(chat.history().snapshot())[::4] == ["[forgotten]", "Thanks"]
    assert chat.search("Why are there") == []


def test_multi_file_export_is_imported_from_a_zip_or_a_directory(chat, home):
    with zipfile.ZipFile(home / "export.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x/conversations-000.json", json.dumps(CHATGPT_EXPORT))
        archive.writestr("x/conversations-001.json", json.dumps(CLAUDE_EXPORT))
        archive.writestr("x/user.json", "{}")
        archive.writestr("__MACOSX/x/._conversations-000.json", b"\0\5")
        archive.extractall(home / "unzipped")
    result = chat.import_from(home / "export.zip")
    assert (len(result.threads), result.skipped) == (3, [])
    assert chat.import_from(home / "unzipped").unchanged == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(OPENAI_MESSAGES, ensure_ascii=False),
        json.dumps({"messages": OPENAI_MESSAGES}, indent=2).replace("\n", "\r\n"),
        "\n" + json.dumps({"messages": OPENAI_MESSAGES}) + "\r\n\r\n" + json.dumps(OPENAI_MESSAGES) + "\n",
        "\n".join(map(json.dumps, OPENAI_MESSAGES)),
        "[\n" + ",\n".join(map(json.dumps, OPENAI_MESSAGES)) + "\n]",
    ],
)
def test_openai_messages_are_imported_in_each_layout_and_encoding(chat, text, encoding):
    result = import_content(chat, text.encode(encoding))
    assert (len(result.threads), result.skipped) == (1, [])
    assert get_texts(chat.history().snapshot()) == ["привет 你好", "hi"]


def test_json_values_that_span_read_blocks_are_parsed(chat, monkeypatch):
    monkeypatch.setattr(json_stream, "_BLOCK_SIZE", 16)
    assert (
        len(import_content(chat, json.dumps(CHATGPT_EXPORT + CLAUDE_EXPORT, indent=1).encode()).threads) == 3
    )


def test_an_invalid_conversation_is_reported_and_the_rest_are_imported(chat):
    cyclic_conversation = {"title": "Cyclic", "mapping": {"a": {"parent": "b"}, "b": {"parent": "a"}}}
    result = import_content(
        chat, [cyclic_conversation, 7, *CHATGPT_EXPORT, {"messages": [{"role": "wizard"}]}]
    )
    assert result.threads == ["conversation-1"]
    assert [reason.partition(": ")[0] for reason in result.skipped] == [
        "export.json, conversation 1 (Cyclic)",
        "export.json, conversation 2",
        "export.json, conversation 4",
    ]
    jsonl_result = import_content(chat, b'{"messages": [\n' + json.dumps(OPENAI_MESSAGES).encode() + b"\n")
    assert (len(jsonl_result.threads), jsonl_result.skipped[0][:19]) == (1, "export.json, line 1")


@pytest.mark.parametrize(
    ("content", "expected_cause"),
    [
        (b"", "contains no conversations"),
        (b"name,age\nAda,36\n", "not JSON"),
        (json.dumps(CHATGPT_EXPORT).encode()[:900], "JSON is truncated"),
        (b"[" * 1_000_000, "nested"),
        (b"PK\x03\x04 truncated", "zip"),
        (json.dumps(OPENAI_MESSAGES, ensure_ascii=False).encode("gbk"), "not UTF-8"),
        (b'{"chatagent": 2}', "Upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_reports_its_cause(chat, content, expected_cause):
    with pytest.raises(ChatError, match=expected_cause):
        import_content(chat, content)
    assert chat.threads() == []


def test_oversized_conversation_is_rejected(chat, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_CONVERSATION_CHARACTERS", 10**6)
    with pytest.raises(ChatError, match="over 1,000,000 characters"):
        import_content(chat, [{"role": "user", "content": "x" * 5_000_000}])


@settings(max_examples=150)
@given(st.data())
def test_a_corrupted_export_crashes_neither_the_import_nor_later_actions(data):
    from chatagent.demo.sample import DATA_DIRECTORY

    native_export = json.loads((DATA_DIRECTORY / "sample.json").read_text("utf-8"))
    export = json.loads(
        json.dumps(
            data.draw(
                st.sampled_from(
                    [CHATGPT_EXPORT, CLAUDE_EXPORT, [{"messages": OPENAI_MESSAGES}], native_export]
                )
            )
        )
    )
    *path, last_key = data.draw(st.sampled_from(list(iter_json_paths(export))[1:]))
    parent = export
    for key in path:
        parent = parent[key]
    parent[last_key] = data.draw(
        st.sampled_from([None, -1, 0, 1e300, 10**30, "", "\ud800\0", "a1", [], [[]], {}, {"a": 1}, True])
    )
    with Chat(":memory:", model="echo") as chat:
        try:
            thread_ids = import_content(chat, export).threads
        except ChatError as error:
            assert "Nothing was imported" in error.cause
            return
        for thread in map(chat.thread, thread_ids):
            for checkpoint in thread.log(all=True):
                message_ids = [
                    message["id"] for message in thread.snapshot(checkpoint.id).to_json()["messages"]
                ]
                assert len(message_ids) == len(set(message_ids))
            assert thread.view.metadata.to_json().get("graph") or thread.send("still here").reply


@pytest.fixture
def branched_thread(thread):
    thread.send("a", window=3, system="rules")
    thread.send(build_tool_call_prompt(("clock", {})))
    thread.name_branch("clock")
    thread.edit(1, "A", regenerate=True)
    thread.mark(1, "pinned")
    thread.remove(2)
    thread.send(build_write_prompt("file"))
    thread.tag(["work"])
    return thread


def test_native_json_round_trips_every_branch_and_omits_the_model_setting(
    chat, branched_thread, model, workspace
):
    branched_thread.configure(model="openai:somewhere")
    chat.export("out.json", "json")
    with Chat("other.db", model=model, workspace=workspace) as other_chat:
        other_chat.import_from("out.json")
        imported_thread = other_chat.thread("test")
        assert dump_history(imported_thread) == dump_history(branched_thread)
        assert (
            imported_thread.tags,
            imported_thread.view.get_branch_names(),
            imported_thread.settings.model,
        ) == (
            ["work"],
            branched_thread.view.get_branch_names(),
            None,
        )
        assert imported_thread.inspect().to_json() == branched_thread.inspect().to_json()
        assert imported_thread.replay().after.pending
        assert other_chat.import_from("out.json").unchanged == 1


def test_markdown_and_openai_exports_contain_the_current_branch(cli, branched_thread):
    branched_thread.switch("clock")
    assert cli("export").out.startswith("# test\n\n## User\n\na\n\n## Assistant\n\nre: a\n")
    cli("export", "out.jsonl", "--format", "openai")
    (line,) = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [message["role"] for message in line["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    cli("import", "out.jsonl")
    assert cli("show", "--json")["messages"][4]["tool_calls"][0]["name"] == "clock"


def test_export_overwrites_only_with_confirmation(cli, branched_thread, home):
    (home / "out.md").write_text("original")
    assert "exists" in cli("export", "out.md", code=1).err
    assert (home / "out.md").read_text() == "original"
    assert "database itself" in cli("export", "chat.db", "--yes", code=1).err
    cli("export", "out.md", "--yes")
    assert (home / "out.md").read_text().startswith("# test")


def populate_saver(saver, builder):
    graph = builder.compile(saver)
    for thread_id, text in (("1", "a"), ("1", "b"), ("2", "c")):
        graph.invoke({"messages": [HumanMessage(text)]}, build_checkpoint_config(thread_id))
    fork_config = list(graph.get_state_history(build_checkpoint_config("1")))[3].config
    graph.invoke({"messages": [HumanMessage("fork")]}, fork_config)
    return graph


def list_states(graph, thread_id):
    return [
        (
            state.config["configurable"]["checkpoint_id"],
            state.values | {"messages": get_texts(state.values["messages"])},
            state.next,
        )
        for state in graph.get_state_history(build_checkpoint_config(thread_id))
    ]


@pytest.mark.parametrize("name", ["builder", "delta", "subgraph", "build_parallel_graph"])
def test_a_stock_database_round_trips_and_is_not_modified(chat, home, name):
    builder = getattr(user_graphs, name)
    builder = builder() if callable(builder) else builder
    with SqliteSaver.from_conn_string("stock.db") as stock_saver:
        expected_states = list_states(populate_saver(stock_saver, builder), "1")
    before = {path.name: path.read_bytes() for path in home.glob("stock.db*")}
    assert chat.import_from("stock.db").threads == ["1", "2"]
    assert {path.name: path.read_bytes() for path in home.glob("stock.db*")} == before
    assert list_branch_texts(chat.history("1")) == [
        ["a", "re: a", "b", "re: b"],
        ["a", "re: a", "fork", "re: fork"],
    ]
    assert chat.import_from("stock.db").unchanged == 2
    chat.export("out.db", "langgraph")
    with SqliteSaver.from_conn_string("out.db") as stock_saver:
        assert list_states(builder.compile(stock_saver), "1") == expected_states


def test_custom_state_is_imported_and_rejected_by_the_built_in_graph(chat):
    with SqliteSaver.from_conn_string("stock.db") as stock_saver:
        state = {"messages": ["a"], "profile": user_graphs.Profile(turns=5)}
        user_graphs.build_single_node_graph(user_graphs.CustomState).compile(stock_saver).invoke(
            state, build_checkpoint_config("1")
        )
    chat.import_from("stock.db")
    with pytest.raises(ChatError, match=r"other channels \(profile\)"):
        chat.thread("1").send("b")
    with Chat(graph=user_graphs.custom) as user_graph_chat:
        assert user_graph_chat.thread("1").send("b").after.state["profile"] == {"turns": 6}


def test_unrelated_threads_with_the_same_id_are_imported_separately(chat):
    for name in ("one.db", "two.db"):
        with SqliteSaver.from_conn_string(name) as stock_saver:
            populate_saver(stock_saver, user_graphs.builder)
        chat.import_from(name)
    assert len(chat.threads()) == 4
    assert chat.import_from("two.db").unchanged == 2


def test_stock_langgraph_runs_from_the_exported_head(chat, thread):
    thread.send("a")
    thread.send("b")
    thread.undo()
    chat.export("out.db", "langgraph")
    with SqliteSaver.from_conn_string("out.db") as stock_saver:
        state = user_graphs.builder.compile(stock_saver).invoke(
            {"messages": ["c"]}, build_checkpoint_config(thread.id)
        )
    assert get_texts(state["messages"]) == ["a", "re: a", "c", "re: c"]


def test_round_trip_through_postgres(chat, branched_thread, postgres, model):
    from langgraph.checkpoint.postgres import PostgresSaver

    import_content(chat, CHATGPT_EXPORT)
    chat.export(postgres, "langgraph")
    with Chat("other.db") as other_chat:
        other_chat.import_from(postgres)
        assert list_branch_texts(other_chat.history(branched_thread.id)) == list_branch_texts(branched_thread)
        assert other_chat.history(branched_thread.id).snapshot().pending == branched_thread.snapshot().pending
    with (
        PostgresSaver.from_conn_string(postgres) as saver,
        Chat(model=model, checkpointer=saver) as postgres_chat,
    ):
        assert len(postgres_chat.thread("conversation-1").send("more").after.messages) == 6


def test_a_user_graph_channel_with_a_built_in_name_is_not_misread(chat, cli):
    class Summarizing(MessagesState):
        summary: str

    with SqliteSaver.from_conn_string("stock.db") as stock_saver:
        config = {**build_checkpoint_config("1"), "metadata": {"target": "staging"}}
        user_graphs.build_single_node_graph(Summarizing).compile(stock_saver).invoke(
            {"messages": ["a"], "summary": "user graph summary"}, config
        )
    cli("import", "stock.db")
    assert "re: a" in cli("show").out
    assert cli("log").out
    assert "other channels (summary)" in cli("send", "-c", "b", code=1).err
    assert "saw 3 messages" in cli("send", "-c", "b", "--adopt").out
    assert all(cli("show", "--at", checkpoint["id"], "--json") for checkpoint in cli("log", "--json"))
