"""Traces, breakpoints, state updates, subgraph replay and diagrams for user graphs."""

import uuid
from collections import Counter
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_openai import ChatOpenAI
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send, interrupt

from chatagent import Chat, ChatError
from chatagent.events import Running
from chatagent.history.trace import walk_attempts
from chatagent.presentation import graph_diagram
from chatagent.presentation.spans import to_plain_text
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from tests.support import third_party_agents, user_graphs
from tests.support.logging_graphs import LogState, build_nested_graph, create_logging_node
from tests.support.observers import read_stored_bytes
from tests.support.scripted_model import ScriptedModel, get_texts
from tests.support.user_graphs import USER_GRAPHS_FILE, answer, build_chain, build_reply_update


def get_attempts_by_path(thread, at="@"):
    return {" > ".join(nodes): attempt for nodes, attempt in walk_attempts(thread.trace(at))}


def test_a_trace_is_a_tree_with_each_tasks_input_and_writes():
    events = []
    with Chat(graph=build_nested_graph([])) as chat:
        (thread := chat.thread(listener=events.append)).send("hi", input={"note": "!"})
        thread.send("again", input={"note": "?"})
        attempts = get_attempts_by_path(thread, "@-1")
        assert list(attempts) == [
            "first", "outer", "outer > a", "outer > inner", "outer > inner > b", "outer > inner > c",
            "outer > d", "last",
        ]  # fmt: skip
        innermost = attempts["outer > inner > c"]
        assert (innermost.input["log"][-1], get_texts(innermost.input["messages"]), innermost.writes) == (
            "b!",
            ["hi"],
            [("log", ["c!"])],
        )
        assert 0 < innermost.seconds <= attempts["outer"].seconds
    assert Running((("outer",), ("outer", "inner"), ("outer", "inner", "b"))) in events


def test_trace_records_the_request_messages_and_token_usage(provider, cli):
    def call_model(state):
        model = ChatOpenAI(model="mock", streaming=True, stream_usage=True)
        return {"messages": [model.invoke([("system", "Be brief."), *state["messages"]], {"callbacks": []})]}

    with Chat(graph=build_chain(MessagesState, call_model)) as chat:
        reply = chat.thread().send("hello").messages[-1]
    ((call,),) = (node["model_calls"] for node in cli("trace", "--json"))
    assert [m["content"] for m in call["prompt"]] == [m["content"] for m in provider.requests[-1]["messages"]]
    assert (call["reply"]["id"], call["model"]) == (reply.id, "mock")
    assert call["tokens"] == {"input": reply.usage.input, "output": reply.usage.output}


def test_a_trace_shares_stored_messages_and_adds_no_version_or_search_hit(home):
    def call_model(state):
        scratch_messages = [
            m.model_copy(update={"content": f"scratch {m.content[:9]}"}) for m in state["messages"][-1:]
        ]
        ScriptedModel().invoke(scratch_messages)
        return {"messages": [ScriptedModel().invoke(state["messages"])]}

    with Chat(graph=build_chain(MessagesState, call_model)) as chat:
        thread = chat.thread()
        for text in ("the first of all", "b", "c"):
            thread.send(text)
        assert thread.view.get_version_number_and_count(thread.snapshot(), 0) == (1, 1)
        assert chat.search("scratch") == []
        count_query = "SELECT count(*) FROM chat_objects WHERE instr(data, 'the first of all')"
        assert chat.store.db.fetch_value(count_query) == 2  # The prompt and its reply.


@pytest.mark.parametrize("operation", ["forget", "forget text", "prune", "delete"])
def test_erasure_removes_text_from_the_trace(home, operation):
    """The node sends the model only a prefix of the message, which a search for the full text would miss."""

    def classify_prefix(state):
        prefix = state["messages"][-1].text[:9]
        ScriptedModel().invoke(f"Classify: {prefix}")
        return build_reply_update("ok") if prefix != "zanzibar-" else int(prefix)

    with Chat(graph=build_chain(MessagesState, classify_prefix)) as chat:
        (thread := chat.thread()).send("hello")
        with pytest.raises(ChatError):
            thread.send("zanzibar-is-the-word")
        assert (
            get_attempts_by_path(thread)["classify_prefix"].model_calls[0].prompt[0].content
            == "Classify: zanzibar-"
        )
        if operation == "prune":
            thread.undo()
        {
            "forget": lambda: thread.forget(3),
            "forget text": lambda: chat.forget_text("zanzibar-is-the-word"),
            "prune": thread.prune,
            "delete": thread.delete,
        }[operation]()
        if operation.startswith("forget"):
            assert get_attempts_by_path(thread)["classify_prefix"].error == "[forgotten]"
            assert (
                get_attempts_by_path(thread, "@-1")["classify_prefix"].model_calls[0].prompt[0].content
                == "Classify: hello"
            )
    assert b"zanzibar" not in read_stored_bytes(home)


def test_built_in_graph_stores_no_trace(thread):
    thread.send("a")
    assert thread.view.store.db.run_query("SELECT 1 FROM writes WHERE instr(channel, 'trace')") == []
    assert get_texts(get_attempts_by_path(thread)["model"].model_calls[0].prompt) == ["a"]


def test_streams_are_labelled_and_only_replies_go_to_standard_output(cli):
    stdout, stderr = vars(cli("send", "cats dogs", "--graph", f"{USER_GRAPHS_FILE}:fan_out")).values()
    assert stdout == "re: cats dogs\n"
    assert (
        "[generate_joke #1]\na joke about cats\n" in stderr
        and "[generate_joke #2]\na joke about dogs\n" in stderr
    )
    assert [(node["node"], node["input"]) for node in cli("trace", "--json")[:2]] == [
        ("generate_joke", "cats"),
        ("generate_joke", "dogs"),
    ]
    assert (
        "[forecaster]\nSo: Sun in Oslo\n"
        in cli("send", "a", "--graph", "tests.support.third_party_agents:build_swarm").err
    )


def test_node_failure_shows_the_user_source_line_and_remains_in_the_log(cli, monkeypatch):
    graph_flags = "--graph", "tests.support.user_graphs:environment_dependent"
    stderr = cli("send", "a", *graph_flags, code=1).err
    assert (
        'user_graphs.py", line' in stderr
        and 'os.environ["REPLY_TEXT"]' in stderr
        and "site-packages" not in stderr
    )
    assert "Failed in reply_from_environment:" in cli("show").out
    monkeypatch.setenv("REPLY_TEXT", "yes")
    assert cli("resume", *graph_flags).out == "yes\n"
    assert "✗ a  in reply_from_environment: KeyError: 'REPLY_TEXT'" in cli("log").out
    assert [node["error"] for node in cli("trace", "--json")] == ["KeyError: 'REPLY_TEXT'", None]


def test_resume_repeats_a_failed_conditional_edge():
    routes = {}
    graph = (
        build_chain(LogState, create_logging_node("a", []))
        .add_node(answer)
        .add_conditional_edges("a", lambda state: routes["a"])
    )
    with Chat(graph=graph) as chat:
        with pytest.raises(ChatError, match="in a"):
            (thread := chat.thread()).send("hi")
        routes["a"] = "answer"
        after = thread.resume().after
        assert (get_texts(after), after.state["log"]) == (["hi", "re: hi"], ["a"])


def test_interrupt_reports_its_node_path_and_is_answered_by_send_or_resume(cli):
    graph_flags = "--graph", f"{USER_GRAPHS_FILE}:with_nested_interrupt"
    assert "interrupt in answer > answer" in cli("send", "a", *graph_flags, code=3).err
    cli("edit", "1", "b", *graph_flags, code=3)
    assert cli("state", "--json")["interrupts"][0]["node"] == "answer > answer"
    assert "waiting for an answer" in cli("resume", *graph_flags, code=2).err
    assert cli("send", "-c", "42", *graph_flags).out == "you said 42\n"
    cli("undo")
    assert (
        cli("resume", '["x"]', *graph_flags, "--json")["values"]["messages"][-1]["content"]
        == "you said ['x']"
    )
    assert "Nothing is paused" in cli("resume", *graph_flags, code=1).err


def test_text_answer_is_validated_against_the_schema_and_reused_after_a_node_failure():
    divisor = [0]
    graph = build_chain(
        MessagesState,
        lambda state: build_reply_update(str(interrupt("How many?", response_schema=int) / divisor[0])),
    )
    with Chat(graph=graph) as chat:
        (thread := chat.thread()).send("a")
        with pytest.raises(ChatError, match="integer"):
            thread.send("six")
        with pytest.raises(ChatError, match="ZeroDivision"):
            thread.send("6")
        divisor[0] = 2
        assert (thread.snapshot().questions, thread.resume().reply) == ([], "3.0")


def test_several_interrupts_are_answered_by_id():
    with Chat(graph=user_graphs.build_two_interrupt_graph) as chat:
        first, second = (thread := chat.thread()).send("a").after.questions
        with pytest.raises(ChatError, match=first.id):
            thread.resume("x")
        assert get_texts(thread.resume({first.id: 1, second.id: 2}).after) == [
            "a",
            "you said 1",
            "you said 2",
        ]


def test_breakpoints_stepping_and_set_work_with_subgraphs():
    executed_nodes = []
    with Chat(
        graph=(graph := build_nested_graph(executed_nodes).compile()), breakpoints=["c", "first"]
    ) as chat:
        thread = chat.thread()
        assert thread.send("hi").after.stop[:2] == ("breakpoint", ["first"])
        assert (thread.resume(step=True).after.stop[:2], executed_nodes) == (("step", ["outer"]), ["first"])
        assert thread.resume().after.stop[:2] == ("breakpoint", ["outer > inner > c"])
        assert thread.set("note", "!").after.stop.where == ["outer > inner > c"]
        log = thread.resume().after.state["log"]
        assert (executed_nodes, log[-3:]) == (["first", "a", "b", "c", "d", "last"], ["c!", "d!", "last!"])
    assert graph.invoke({"messages": []})["log"][-1] == "last"  # No breakpoint remains on the subgraphs.


def test_set_bypasses_the_reducer_and_as_node_determines_the_next_nodes(cli):
    graph_flags = "--graph", f"{USER_GRAPHS_FILE}:build_parallel_graph"
    cli("send", "a", *graph_flags)
    assert cli("set", "log", '["edited"]', *graph_flags, "--json")["values"]["log"] == ["edited"]
    assert cli("set", "log", "[]", "--as-node", "__start__", *graph_flags, "--json")["next"] == ["a", "b"]
    assert cli("resume", *graph_flags, "--json")["values"]["log"] == ["a", "b"]
    assert "There are messages, profile, log" in cli("set", "lgo", "1", *graph_flags, code=2).err
    assert "no node 'x'" in cli("set", "log", "[]", "--as-node", "x", *graph_flags, code=2).err
    assert "does not match" in cli("set", "log", '"text"', *graph_flags, code=2).err


@pytest.mark.parametrize("name", ["build_approval_agent", "delta", "appending"])
def test_messages_are_set_from_the_json_that_state_prints(name):
    with Chat(graph=getattr(user_graphs, name)) as chat:
        (thread := chat.thread()).send("a")
        prompt, reply = thread.state()["messages"]
        after = thread.set(
            "messages", [prompt, reply | {"content": "edited"}, {"role": "user", "content": "b"}]
        ).after
        assert (get_texts(after), after.messages[0].id, after.next) == (
            ["a", "edited", "b"],
            prompt["id"],
            (),
        )


def test_replaying_from_inside_a_subgraph_runs_nothing_before_that_step(cli):
    executed_nodes = []
    with Chat(graph=build_nested_graph(executed_nodes)) as chat:
        original = (thread := chat.thread()).send("hi").after
        for _ in range(2):  # The second iteration replays from the first replay's copy.
            executed_nodes.clear()
            after = thread.replay(get_attempts_by_path(thread)["outer > inner > c"].checkpoint[-7:]).after
            assert (executed_nodes, after.state) == (["c", "d", "last"], original.state)
        assert (len(thread.branches()), len(get_attempts_by_path(thread, original.checkpoint))) == (3, 8)
        with pytest.raises(ChatError, match="Replay the whole turn"):
            thread.record("case.yaml")


def test_replay_inside_a_send_task_whose_subgraph_has_a_delta_channel():
    class State(MessagesState):
        log: Annotated[
            list, DeltaChannel(lambda old, writes: [*old, *(item for write in writes for item in write)])
        ]
        note: str

    executed_nodes = []
    inner = build_chain(
        State, create_logging_node("a", executed_nodes), create_logging_node("b", executed_nodes)
    ).compile()
    graph = StateGraph(LogState).add_node("worker", lambda state: {"log": inner.invoke(state)["log"]})
    graph.add_conditional_edges(START, lambda state: [Send("worker", {"note": note}) for note in "12"])
    with Chat(graph=graph) as chat:
        (thread := chat.thread()).send("hi")
        executed_nodes.clear()
        after = thread.replay(thread.trace()[1].children[1].checkpoint).after
        assert (Counter(executed_nodes), after.state["log"]) == ({"a": 1, "b": 2}, ["a1", "b1", "a2", "b2"])


def test_a_delta_channel_shows_in_the_state_the_inspector_and_a_diff(cli):
    graph_flags = "--graph", "tests.support.third_party_agents:build_deep_agent"
    cli("send", "a", *graph_flags)
    assert cli("state", "--json")["values"]["files"]["/notes.txt"]["content"] == "ask about Oslo"
    assert "files" in {channel["channel"] for channel in cli("inspect", "--json")["channels"]}
    cli("set", "files", '{"/b.txt": {"content": "edited", "encoding": "utf-8"}}', *graph_flags)
    (change,) = cli("diff", "@-1", "--json")["channels"]
    assert (change["channel"], list(change["before"]), list(change["after"])) == (
        "files",
        ["/notes.txt"],
        ["/b.txt"],
    )


def test_state_lists_the_writes_of_an_imported_delta_channel(cli):
    with SqliteSaver.from_conn_string("external.db") as saver:
        third_party_agents.build_deep_agent().copy({"checkpointer": saver}).invoke(
            {"messages": [("user", "a")]}, build_checkpoint_config("t")
        )
    cli("import", "external.db")
    (write,) = cli("state", "--json")["values"]["files"]["writes_since"]
    assert write["/notes.txt"]["content"] == "ask about Oslo"


def test_external_delta_channel_survives_a_json_export(cli):
    def concatenate_writes(old, writes):
        return [*old, *(item for write in writes for item in write)]

    class State(MessagesState):
        log: Annotated[list, DeltaChannel(concatenate_writes, snapshot_frequency=3)]

    builder = build_chain(State, lambda state: {"log": [state["messages"][-1].content]})
    with SqliteSaver.from_conn_string("external.db") as saver:
        for text in "abcde":  # Each export extends the previous one.
            builder.compile(saver).invoke({"messages": [text]}, build_checkpoint_config("t"))
            cli("export", "t.json", "--format", "json", "--db", "external.db", "--yes")
            cli("import", "t.json")
    assert cli("state", "--json")["values"]["log"] == {"snapshot": [*"abc"], "writes_since": [["d"], ["e"]]}
    with Chat(graph=builder) as chat:
        assert chat.thread("t").send("f").after.state["log"] == [*"abcdef"]


def test_diff_pairs_replies_with_random_ids_by_position():
    replies = iter(["the same", "one cat", "the same", "one dog"])
    with Chat(graph=build_chain(MessagesState, lambda state: build_reply_update(next(replies)))) as chat:
        thread = chat.thread()
        original = [thread.send(text) for text in "ab"][-1].after
        thread.replay(all=True)
        diff = thread.diff(original.checkpoint).to_json()
        assert (diff["added"], diff["removed"]) == ([], [])
        assert [(change["before"], change["after"]) for change in diff["changed"]] == [("one cat", "one dog")]


def approve_all_pending(thread, change):
    while change.after.pending:
        change = thread.approve()
    return change.after


def list_requested_prompts(start_index):
    """Return the distinct last prompts of the requests from `start_index`, except long (generated) ones."""
    last_prompts = (
        next(message.text for message in reversed(request) if message.type == "human")
        for request in third_party_agents.REQUESTS[start_index:]
    )
    return list(dict.fromkeys(text for text in last_prompts if len(text) < 10))


def test_replay_all_sends_prompts_that_summarization_removed():
    with Chat(graph=third_party_agents.build_summarizing_agent) as chat:
        thread = chat.thread()
        approve_all_pending(thread, thread.send("helo"))
        thread.edit(1, "one")
        for text in ("wrong", "two", "three", "four"):
            after = approve_all_pending(thread, thread.send(text))
            if text == "wrong":
                thread.remove(after.last_prompt_position + 1)
        assert "one" not in get_texts(after) and "summary" in after.messages[0].content
        start_index = len(third_party_agents.REQUESTS)
        assert len(thread.replay(all=True).after.queued) == 3  # The first turn pauses for approval.
        approve_all_pending(thread, thread.approve())
        assert list_requested_prompts(start_index) == ["one", "two", "three", "four"]
        start_index = len(third_party_agents.REQUESTS)
        approve_all_pending(thread, thread.replay())
        assert list_requested_prompts(start_index) == ["four"]


def test_replay_skips_node_generated_prompts_and_reuses_each_turns_input():
    def add_critique(state):
        return {"messages": [("user", f"critique {uuid.uuid4()}")], "log": [state["note"]]}

    with Chat(graph=build_chain(LogState, answer, add_critique)) as chat:
        thread = chat.thread()
        for text in "ab":
            thread.send(text, input={"note": text.upper()})
        for after in (
            thread.replay().after,
            thread.edit(1, "a", rebase=True).after,
            thread.replay(all=True).after,
        ):
            assert (get_texts(after)[::3], after.state["log"], after.unfinished) == (
                ["a", "b"],
                ["A", "B"],
                False,
            )


def test_diagram_shows_the_execution_path():
    graph = (
        build_chain(LogState, create_logging_node("plan", []))
        .add_node(create_logging_node("act", []))
        .add_node(create_logging_node("spare", []))
    )
    graph.add_conditional_edges(
        "plan", lambda state: "act" if len(state["log"]) < 2 else END, ["act", "spare", END]
    )
    with Chat(graph=graph.add_edge("act", "plan")) as chat:
        (thread := chat.thread()).send("a")
        assert thread.draw().split("\n") == [
            "       ● START",
            "       │",
            "  ╭───▶● plan ×2",
            "╭─│─┬──┤",
            "│ │ │  ● act",
            "│ ╰─│──╯",
            "│   ╰─▶○ spare",
            "│      │",
            "╰─────▶● END",
        ]


@given(st.lists(st.tuples(st.sampled_from([START, *"abcde"]), st.sampled_from([*"abcde", END])), unique=True))
def test_diagram_lines_match_the_graph_edges(edges):
    adjacency = {node: [target for source, target in edges if source == node] for node in [START, *"abcde"]}
    nodes = graph_diagram.render_diagram(
        adjacency, graph_diagram.compute_execution_path(adjacency, []), graph_diagram.NodeStatuses()
    )
    rows = [to_plain_text(line).ljust(30) for node in nodes for line in node.lines]
    node_column, drawn_edges = rows[0].index("○"), set()
    for index, node in enumerate(nodes[:-1]):
        connector_row = rows[2 * index + 1]
        drawn_edges |= {(node.name, nodes[index + 1].name)} if connector_row[node_column] in "│┤" else set()
        for lane in (column for column in range(node_column) if connector_row[column] in "╭╰├┬┴┼"):
            for direction, end_characters in ((1, "╰┴"), (-1, "╭┬")):
                row = 2 * index + 1
                while rows[row][lane] not in end_characters:
                    row += direction
                    if row % 2 == 0 and rows[row][lane] in "╭╰├":
                        drawn_edges.add((node.name, nodes[row // 2].name))
    assert drawn_edges == set(edges)
