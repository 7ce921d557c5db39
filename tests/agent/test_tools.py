"""Tests of the built-in tools, tool call approval, the tool loop and MCP tools."""

import sys
import threading

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.tools import tool

from chatagent import Cancelled, Chat, ChatError, build_graph
from chatagent.agent.nodes.model import MAX_MODEL_CALLS_PER_TURN, derive_next_reply_id
from chatagent.agent.tools.builtin import calculator
from chatagent.events import Notice
from chatagent.presentation.timeline import render_timeline_row
from tests.support.paths import MCP_SERVER
from tests.support.processes import find_free_port, run_server
from tests.support.scripted_model import ScriptedModel, build_tool_call_prompt, build_write_prompt, get_texts


def get_tool_results(change):
    return [message.content for message in change.after.messages if message.role == "tool"]


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize(
    ("expression", "expected"), [("2 + 3*4", "14"), ("2^10", "1024"), ("round(sqrt(2), 2)", "1.41")]
)
def test_calculator_evaluates_expression(expression, expected):
    assert calculator(expression) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "__import__('os')",
        "(1).real",
        "'a' * 9",
        "1/0",
        "(" * 400 + "1" + ")" * 400,
        "-" * 999 + "1",
        "1+" * 600,
    ],
)
def test_calculator_error_is_returned_to_model(thread, expression):
    change = thread.send(build_tool_call_prompt(("calculator", {"expression": expression})))
    assert get_tool_results(change)[0].startswith("Error: ")
    assert change.reply.startswith("re: Error: ")


def test_every_tool_call_gets_result_even_if_malformed_or_unknown(thread):
    truncated_arguments = '{"path": "a", "content": "half of'
    change = thread.send(
        build_tool_call_prompt(
            ("write_file", truncated_arguments),
            ("nothing", {}),
            ("calculator", {"expression": 2**70}),
            ("clock", {}),
        )
    )
    assert sorted(text[:24] for text in get_tool_results(change) if "Error" in text) == [
        "Error: the arguments wer",
        "Error: there is no tool ",
    ]
    assert str(2**70) in get_tool_results(change)
    assert change.after.state["tools_used"]


def test_files_are_confined_to_the_workspace(thread, workspace, home):
    (home / "outside.txt").write_text("private")
    (workspace / "link").symlink_to(home)
    (workspace / "inside.txt").write_text("x" * 50_000)
    paths = ["../outside.txt", str(home / "outside.txt"), "link/outside.txt"]
    read_calls = [*(("read_file", {"path": path}) for path in paths), ("list_files", {"path": "link"})]
    assert all(
        "outside the workspace" in text
        for text in get_tool_results(thread.send(build_tool_call_prompt(*read_calls)))
    )
    thread.send(build_write_prompt(*paths))
    thread.approve()
    assert (home / "outside.txt").read_text() == "private"
    first_page, listing = get_tool_results(
        thread.send(build_tool_call_prompt(("read_file", {"path": "inside.txt"}), ("list_files", {})))
    )[-2:]
    assert (len(first_page) < 21_000, "Continue with offset=1, column=19801" in first_page, listing) == (
        True,
        True,
        "inside.txt\nlink/",
    )


def test_pending_write_and_diff_persist_across_restart(thread, workspace, model):
    (workspace / "a").write_text("old text")
    thread.send(build_write_prompt("a"))
    with Chat(model=model) as chat_without_workspace, pytest.raises(ChatError, match="is not available"):
        chat_without_workspace.thread("test").approve()
    with Chat(model=model, workspace=workspace) as reopened_chat:
        (call,) = reopened_chat.history("test").snapshot().pending
        assert call.preview.endswith("-old text\n+text of a")
        assert (workspace / "a").read_text() == "old text"
        reopened_chat.thread("test").approve()
    assert (workspace / "a").read_text() == "text of a"


@pytest.mark.parametrize("initial_content", [None, "old"])
@pytest.mark.parametrize("undo_rejection", [False, True])
def test_approval_is_requested_again_if_file_changed_since_preview(
    thread, workspace, initial_content, undo_rejection
):
    if initial_content:
        (workspace / "b").write_text(initial_content)
    thread.send(build_write_prompt("a", "b"))
    if undo_rejection:
        thread.reject()
        thread.undo()
    (workspace / "b").write_text("my work")
    (call,) = thread.approve().after.pending
    assert ((workspace / "b").read_text(), call.preview.endswith("-my work\n+text of b")) == ("my work", True)
    assert thread.approve().after.pending == []
    assert [(workspace / name).read_text() for name in "ab"] == ["text of a", "text of b"]


def test_approval_is_requested_again_if_workspace_changed_since_preview(thread, model, home):
    (other_workspace := home / "other").mkdir()
    thread.send(build_write_prompt("a"))
    with Chat(model=model, workspace=other_workspace) as chat:
        (call,) = chat.thread("test").approve().after.pending
    assert (call.folder, list_file_names(other_workspace)) == (str(other_workspace), [])


def test_edited_arguments_require_new_approval_to_overwrite_file(thread, workspace):
    (workspace / "mine").write_text("my work")
    thread.send(build_write_prompt("a"))
    (call,) = thread.approve(args={"path": "mine", "content": "new"}).after.pending
    assert ((workspace / "mine").read_text(), call.preview.endswith("-my work\n+new")) == ("my work", True)


@pytest.mark.parametrize(
    ("initial_bytes", "expected_bytes"),
    [
        (b"a\r\nb\r\n", "a\r\né\r\nb\r\n".encode()),
        (b"\xef\xbb\xbfa\nb", "\ufeffa\né\nb\n".encode()),
        (b"a\r\nx\r\nb\n", "a\r\né\r\nb\n".encode()),
        ("\ufeffa\r\n".encode("utf-16-be"), "\ufeffa\r\né\r\nb\r\n".encode("utf-16-be")),
        (b"", "a\né\nb\n".encode()),
    ],
)
def test_write_preserves_line_endings_and_byte_order_mark(thread, workspace, initial_bytes, expected_bytes):
    (workspace / "f").write_bytes(initial_bytes)
    thread.send(build_tool_call_prompt(("write_file", {"path": "f", "content": "a\né\nb\n"})))
    thread.approve()
    assert (workspace / "f").read_bytes() == expected_bytes


def test_each_decision_applies_only_to_specified_call(thread, workspace):
    call_a, call_b, call_c = thread.send(build_write_prompt("a", "b", "c")).after.pending
    assert thread.reject(call_b.id, reason="not that one").after.pending == [call_a, call_c]
    change = thread.approve(call_c.id, args={"path": "d", "content": "mine"})
    assert [entry.kind for entry in change.diff.entries] == ["changed", "added"]
    assert "not that one" in get_tool_results(thread.approve())[0]
    assert list_file_names(workspace) == ["a", "d"]


@pytest.mark.parametrize(
    ("first_decision", "second_decision"), [("approve", "reject"), ("reject", "approve")]
)
def test_decision_after_undo_replaces_earlier_decision(thread, workspace, first_decision, second_decision):
    thread.send(build_write_prompt("a"))
    getattr(thread, first_decision)()
    (workspace / "a").unlink(missing_ok=True)
    thread.undo()
    assert len(get_tool_results(getattr(thread, second_decision)())) == 1
    assert list_file_names(workspace) == ["a"] * (second_decision == "approve")


@pytest.mark.parametrize("allow", [(), ("write_file",)])
def test_replay_never_repeats_side_effect_without_approval(model, workspace, allow):
    with Chat(model=model, workspace=workspace, allow=allow) as chat:
        thread = chat.thread()
        thread.send("hello")
        assert bool(thread.send(build_write_prompt("a")).after.pending) != bool(allow)
        if not allow:
            thread.approve()
        (workspace / "a").unlink()
        for step in thread.log():
            thread.replay(step.id, all=True)
            assert list_file_names(workspace) == []


def test_rebase_pauses_for_approval_and_then_resumes(thread):
    thread.send("a")
    thread.send(build_write_prompt("x"))
    thread.reject()
    thread.send("z")
    assert thread.edit(1, "A", rebase=True).after.pending
    assert get_texts(thread.approve().after)[-2:] == ["z", "re: z"]
    assert [
        span.text for span in render_timeline_row(thread.view, thread.view.list_timeline_rows()[-1], None, {})
    ][-2:] == [
        "replay ",
        "z",
    ]


def test_rejection_applies_even_if_tool_was_allowed_later(thread, model, workspace):
    thread.send(build_write_prompt("a"))
    with Chat(model=model, workspace=workspace, allow=["write_file"]) as chat:
        assert "rejected" in get_tool_results(chat.thread("test").reject())[0]
    assert list_file_names(workspace) == []


def test_edit_preserves_pending_call_when_tool_is_unavailable(thread, model):
    pending_calls = thread.send(build_write_prompt("a")).after.pending
    with Chat(model=model) as chat:
        assert [call.id for call in chat.thread("test").edit(1, "changed").after.pending] == [
            pending_calls[0].id
        ]


def test_new_prompt_closes_pending_tool_calls(thread, workspace):
    thread.send(build_write_prompt("a", "b"))
    change = thread.send("never mind")
    assert [message.role for message in change.messages] == ["tool", "tool", "user", "assistant"]
    assert (change.after.pending, list_file_names(workspace)) == ([], [])


def test_remove_and_pin_apply_to_tool_call_and_results_together(thread, model):
    thread.send(build_tool_call_prompt(("clock", {}), ("clock", {})))
    thread.mark(3, "pinned")
    thread.send("next", window=1)
    assert [message.type for message in model.requests[-1]] == ["human", "ai", "tool", "tool", "ai", "human"]
    assert [message.role for message in thread.remove(3).after.messages] == ["user", "assistant"] * 2


def test_cancel_saves_finished_results_and_closes_unfinished_calls(model):
    started, release = threading.Event(), threading.Event()

    @tool
    def wait_for_release() -> str:
        """Block until the test sets `release`."""
        started.set()
        release.wait(30)
        return "late"

    with Chat(model=model) as chat:
        thread = chat.thread()
        chat.adapter.build_context(thread.settings).toolbox._local_tools["wait_for_release"] = (
            wait_for_release
        )
        threading.Thread(target=lambda: started.wait(30) and thread.cancel()).start()
        with pytest.raises(Cancelled):
            thread.send(
                build_tool_call_prompt(("calculator", {"expression": "1+1"}), ("wait_for_release", {}))
            )
        release.set()
        assert [text[:9] for text in get_texts(thread.snapshot())[2:]] == ["2", "Cancelled"]
        assert not thread.snapshot().unfinished


def test_tool_loop_stops_at_max_model_calls_per_turn():
    class AlwaysCallsToolModel(ScriptedModel):
        def _generate_chunks(self, messages):
            yield AIMessageChunk(
                content="", tool_call_chunks=[{"name": "calculator", "args": "{}", "id": None, "index": 0}]
            )

    messages = build_graph(AlwaysCallsToolModel(), tools=[tool(calculator)]).invoke({"messages": ["go"]})[
        "messages"
    ]
    assert sum(message.type == "tool" for message in messages) == MAX_MODEL_CALLS_PER_TURN
    assert messages[-1].text.startswith("Stopped after")


def test_mcp_tools_require_approval_and_share_one_session(model, config_file, capfd):
    script_path = MCP_SERVER
    config_file.write_text(
        f"[mcp.notes]\ncommand = '{sys.executable}'\nargs = ['{script_path}']\n"
        "[mcp.broken]\ncommand = 'no-such-program'\n"
    )
    events = []
    with Chat(model=model) as chat:
        thread = chat.thread(listener=events.append)
        change = thread.send(
            build_tool_call_prompt(*(("notes_remember", {"note": note}) for note in ("a", "b", "")))
        )
        assert len(change.after.pending) == 3
        first, second, failed = get_tool_results(thread.approve())
    assert (first, second, "the note is empty" in failed) == ("a", "a, b", True)
    assert [event.text[:35] for event in events if isinstance(event, Notice)] == [
        "The MCP server broken did not start"
    ]
    assert "server log line" not in capfd.readouterr().err


def test_derived_reply_id_is_unique_within_turn():
    turn = [HumanMessage("q", id="q")]
    for _ in range(2):
        turn.append(AIMessage("a", id=derive_next_reply_id(turn)))
    assert derive_next_reply_id(turn[:2]) == turn[2].id
    assert derive_next_reply_id([turn[0], turn[2]]) != turn[2].id


def call_tool(thread, tool_name, **arguments):
    """Have the model call `tool_name` with `arguments`, and return the content of the tool result."""
    return thread.send(build_tool_call_prompt((tool_name, arguments))).messages[2].content


def test_mcp_http_client_reconnects_after_server_restart(model):
    port = find_free_port()
    command = [sys.executable, MCP_SERVER, str(port)]
    mcp = {"notes": {"url": f"http://127.0.0.1:{port}/mcp"}}
    with Chat(model=model, mcp=mcp, allow=["notes_remember"]) as chat:
        thread = chat.thread()
        for note in "ab":
            with run_server(command, port):
                assert call_tool(thread, "notes_remember", note=note) == note
        assert "The MCP server notes" in call_tool(thread, "notes_remember", note="nobody is there")
        with run_server(command, port):
            assert call_tool(thread, "notes_remember", note="c") == "c"


def test_mcp_client_handles_dotted_names_resource_links_timeouts_and_crashes(provider):
    server_config = {
        "command": sys.executable,
        "args": [str(MCP_SERVER)],
        "timeout": 1,
    }
    with Chat(
        mcp={"my": server_config}, allow=["my_notes.links", "my_hang", "my_crash", "my_remember"]
    ) as chat:
        thread = chat.thread()
        assert call_tool(thread, "my_notes_links") == "one\ntwo\n[first](notes://1)"
        assert "no result in 1 seconds" in call_tool(thread, "my_hang")
        assert call_tool(thread, "my_crash").startswith("Error")
        assert call_tool(thread, "my_remember", note="back") == "back"
    assert provider.validation_errors == []
