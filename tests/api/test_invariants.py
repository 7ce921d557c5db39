"""Stateful tests that compare random operations on real databases with a reference list of (role, text)."""

import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
lazy from langgraph.checkpoint.postgres import PostgresSaver

from chatagent import Cancelled, Chat, ChatError
from chatagent.context.turns import find_turn_range
from chatagent.events import Token
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from chatagent.system.file_content import FileContent
from tests.support.paths import FIXTURES
from tests.support.provider_rules import get_messages, get_text
from tests.support.provider_server import MODEL_SPECS
from tests.support.scripted_model import ScriptedModel, build_tool_call_prompt, build_write_prompt

INDEXES = st.integers(0, 1000)
CALCULATOR_PROMPT = build_tool_call_prompt(
    ("calculator", {"expression": "1+1"}), ("calculator", {"expression": "2+2"})
)
NO_SHRINKING = settings(phases=[Phase.generate], report_multiple_bugs=False)  # shrinking takes many minutes
PRESETS = {"one": {}, "other": {}}


def build_expected_turn(prompt):
    """Return the (role, text) pairs that the scripted model and the tools produce for `prompt`."""
    if prompt == CALCULATOR_PROMPT:
        return [
            ("user", CALCULATOR_PROMPT),
            ("assistant", ""),
            ("tool", "2"),
            ("tool", "4"),
            ("assistant", "re: 4"),
        ]
    return [("user", prompt), ("assistant", f"re: {prompt}")]


def list_roles_and_contents(messages):
    return [(message.role, message.content) for message in messages]


def compute_expected_window(messages, window_size):
    if len(messages) <= window_size:
        return messages
    prompt_positions = [position for position, message in enumerate(messages) if message.type == "human"]
    return (
        messages[
            next(
                (position for position in prompt_positions if len(messages) - position <= window_size),
                prompt_positions[-1],
            ) :
        ]
        if prompt_positions
        else None
    )


class ThreadStateMachine(RuleBasedStateMachine):
    """Applies random operations to a thread and checks the invariants in docs/architecture.md.

    Attributes:
        expected: The reference transcript, as (role, text) pairs.
        messages_by_checkpoint: The (ID, text) pairs of each checkpoint when it was first read.
        url: The PostgreSQL URL, or None to use SQLite.
    """

    def __init__(self, url=None):
        super().__init__()
        self.stack, self.url, self.model = ExitStack(), url, ScriptedModel()
        self.directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.chat, self.window_size, self.text_count = None, 4, 0
        self.expected, self.messages_by_checkpoint, self.redo_stack, self.undo_stack = [], {}, [], []
        self.reopen_chat()
        self.thread.configure(window=self.window_size)

    def teardown(self):
        self.chat.close()
        self.stack.close()

    def generate_text(self):
        self.text_count += 1
        return f"text {self.text_count}"

    def list_prompt_positions(self):
        return [position for position, (role, _) in enumerate(self.expected) if role == "user"]

    def push_expected(self, expected):
        self.undo_stack.append(self.expected)
        self.expected, self.redo_stack = expected, []

    @rule()
    def reopen_chat(self):
        saver = None
        if self.url:
            saver = self.stack.enter_context(PostgresSaver.from_conn_string(self.url))
            saver.setup()
        if self.chat:
            self.chat.close()
        model = self.model if isinstance(self.model, ScriptedModel) else None
        self.chat = Chat(
            self.directory / "chat.db",
            model=model,
            workspace=self.directory,
            checkpointer=saver,
            presets=PRESETS,
        )
        self.thread = self.chat.thread(self.directory.name)

    @rule(tools=st.booleans())
    def send(self, tools):
        prompt = CALCULATOR_PROMPT if tools else self.generate_text()
        preview = self.thread.snapshot().next_request(prompt)
        request_index = len(self.model.requests)
        self.thread.send(prompt)
        self.push_expected(self.expected + build_expected_turn(prompt))
        self.assert_request_matches_preview(self.model.requests[request_index], preview)

    def assert_request_matches_preview(self, request, preview):
        """Invariant 5: the request that the model receives equals the preview."""
        *earlier_texts, prompt = (message.content for message in preview.messages)
        assert [message.text for message in request] == [*earlier_texts, preview.notes + prompt]
        assert request[0].type == "human" or request[0].id == self.thread.snapshot().messages[0].id
        assert len(request) <= self.window_size

    @rule(fault=st.sampled_from(["fail", "break", "hang"]))
    def send_with_fault(self, fault):
        """Invariant 8: the prompt and any partial reply survive a failure or a cancellation."""
        prompt = self.generate_text()
        self.inject_fault(fault)
        self.thread.listener = lambda event: (
            fault == "hang" and isinstance(event, Token) and event.text and self.thread.cancel()
        )
        with pytest.raises(Cancelled if fault == "hang" else ChatError):
            self.thread.send(prompt)
        self.thread.listener = lambda event: None
        self.push_expected(self.expected + [("user", prompt)] + [("assistant", "re: ")] * (fault != "fail"))

    def inject_fault(self, fault):
        self.model.next_failure = fault

    @precondition(
        lambda self: (
            (last := self.thread.snapshot().messages[-1:])
            and last[0].can_continue
            and self.list_prompt_positions()
        )
    )
    @rule()
    def continue_reply(self):
        change = self.thread.continue_reply()
        assert change.after.messages.ids == change.before.messages.ids
        assert change.reply.startswith(self.expected[-1][1]) and not change.messages[0].can_continue
        self.push_expected([*self.expected[:-1], ("assistant", change.reply)])

    @rule(decision=st.sampled_from(["approve", "reject", "abandon"]))
    def decide_pending_call(self, decision):
        file_name = self.generate_text()
        assert self.thread.send(build_write_prompt(file_name)).after.pending
        self.push_expected([*self.expected, ("user", build_write_prompt(file_name)), ("assistant", "")])
        result, *reply = list_roles_and_contents(getattr(self.thread, decision)().messages)
        assert (self.directory / file_name).exists() == (decision == "approve")
        self.push_expected([*self.expected, result, *reply])
        # Replace the prompt with plain text, so that later replays of it need no approval.
        position = self.list_prompt_positions()[-1]
        self.thread.edit(position + 1, file_name)
        self.push_expected([*self.expected[:position], ("user", file_name), *self.expected[position + 1 :]])

    @precondition(lambda self: self.list_prompt_positions())
    @rule(choice=INDEXES)
    def edit_in_place(self, choice):
        """Invariant 3: an in-place edit preserves the message IDs and does not call the model."""
        editable_positions = [index for index, (role, _) in enumerate(self.expected) if role != "tool"]
        position, text, request_count = (
            editable_positions[choice % len(editable_positions)],
            self.generate_text(),
            len(self.model.requests),
        )
        change = self.thread.edit(position + 1, text)
        assert change.after.messages.ids == change.before.messages.ids
        assert len(self.model.requests) == request_count
        assert change.after.next == change.before.next
        self.push_expected(
            [*self.expected[:position], (self.expected[position][0], text), *self.expected[position + 1 :]]
        )

    @precondition(lambda self: self.list_prompt_positions())
    @rule(choice=INDEXES, rebase=st.booleans())
    def edit_and_replay(self, choice, rebase):
        position, text = (
            self.list_prompt_positions()[choice % len(self.list_prompt_positions())],
            self.generate_text(),
        )
        later_prompts = [
            self.expected[index][1] for index in self.list_prompt_positions() if index > position and rebase
        ]
        if self.thread.snapshot().queued or any("write_file" in prompt for prompt in later_prompts):
            return
        change = self.thread.edit(position + 1, text, regenerate=True, rebase=rebase)
        self.push_expected(
            self.expected[:position]
            + [message for prompt in (text, *later_prompts) for message in build_expected_turn(prompt)]
        )
        prompt_ids = [
            [message.id for message in snapshot.messages if message.role == "user"]
            for snapshot in (change.before, change.after)
        ]
        assert prompt_ids[1] == prompt_ids[0][: len(prompt_ids[1])]

    @precondition(
        lambda self: (
            self.list_prompt_positions()
            and "write_file" not in self.expected[self.list_prompt_positions()[-1]][1]
        )
    )
    @rule()
    def replay_last_turn(self):
        """Invariant 4: replaying a turn produces the same message IDs."""
        first, second = self.thread.regenerate(), self.thread.regenerate()
        assert second.after.messages.ids == first.after.messages.ids
        position = self.list_prompt_positions()[-1]
        self.push_expected(self.expected[:position] + build_expected_turn(self.expected[position][1]))
        self.push_expected(self.expected)

    @precondition(lambda self: any(messages for messages in self.messages_by_checkpoint.values()))
    @rule(choice=INDEXES)
    def replay_any_checkpoint(self, choice):
        checkpoint = list(self.messages_by_checkpoint)[choice % len(self.messages_by_checkpoint)]
        snapshot = self.thread.snapshot(checkpoint)
        if snapshot.last_prompt_position is None:
            return
        head = self.thread.head
        change = self.thread.replay(checkpoint)
        after = list_roles_and_contents(change.after.messages)
        assert (
            after[: snapshot.last_prompt_position + 1]
            == list_roles_and_contents(snapshot.messages)[: snapshot.last_prompt_position + 1]
        )
        assert change.after.checkpoint not in (head, checkpoint)
        assert change.after.pending or after[-1][0] == "assistant"
        self.push_expected(after)
        if change.after.pending:
            self.push_expected(list_roles_and_contents(self.thread.abandon().after.messages))

    @precondition(lambda self: self.messages_by_checkpoint)
    @rule(choice=INDEXES)
    def switch_checkpoint(self, choice):
        checkpoint = list(self.messages_by_checkpoint)[choice % len(self.messages_by_checkpoint)]
        snapshot = self.thread.snapshot(checkpoint)
        if checkpoint != self.thread.head and "tools" not in snapshot.next:
            self.thread.switch(checkpoint)
            self.push_expected(list_roles_and_contents(snapshot.messages))

    @precondition(lambda self: self.expected)
    @rule(choice=INDEXES)
    def remove_message(self, choice):
        removable_positions = [
            index
            for index, message in enumerate(self.thread.snapshot().messages)
            if message.role != "tool" and not message.call_ids
        ]
        if removable_positions:
            position = removable_positions[choice % len(removable_positions)]
            self.thread.remove(position + 1)
            self.push_expected(self.expected[:position] + self.expected[position + 1 :])

    @precondition(
        lambda self: (
            self.list_prompt_positions()
            and "write_file" not in self.expected[self.list_prompt_positions()[-1]][1]
        )
    )
    @rule(is_new_prompt=st.booleans(), choice=INDEXES)
    def compare_candidates(self, is_new_prompt, choice):
        before = self.expected if is_new_prompt else self.expected[: self.list_prompt_positions()[-1]]
        prompt = self.generate_text() if is_new_prompt else self.expected[self.list_prompt_positions()[-1]][1]
        answers = self.thread.compare(prompt if is_new_prompt else None, **self.choose_candidates(choice))
        snapshots = [self.thread.snapshot(answer.checkpoint) for answer in answers]
        assert [list_roles_and_contents(snapshot.messages) for snapshot in snapshots] == [
            before + build_expected_turn(prompt)
        ] * len(snapshots)
        assert len({tuple(snapshot.messages.ids) for snapshot in snapshots}) == 1
        self.thread.switch(answers[choice % len(answers)].checkpoint, amend=True)
        self.push_expected(before + build_expected_turn(prompt))

    def choose_candidates(self, choice):
        return {"presets": list(PRESETS)}

    @precondition(lambda self: any(self.messages_by_checkpoint.values()))
    @rule(choice=INDEXES, position=INDEXES)
    def cherry_pick_turn(self, choice, position):
        source_checkpoints = [
            checkpoint for checkpoint, messages in self.messages_by_checkpoint.items() if messages
        ]
        source, request_count = (
            self.thread.snapshot(source_checkpoints[choice % len(source_checkpoints)]),
            len(self.model.requests),
        )
        turn_messages = [
            source.messages[index]
            for index in find_turn_range(source.messages, position % len(source.messages))
        ]
        try:
            change = self.thread.pick(position % len(source.messages) + 1, source.checkpoint)
        except ChatError as error:
            assert re.search("already|not finished", error.cause)
            return
        after, start = change.after.messages, change.after.messages.find_position(turn_messages[0].id)
        assert list_roles_and_contents(after[start : start + len(turn_messages)]) == list_roles_and_contents(
            turn_messages
        )
        assert {message.tool_call_id for message in after if message.role == "tool"} == {
            call_id for message in after for call_id in message.call_ids
        }
        assert {message.id for message in change.before.messages if message.role == "user"} <= set(after.ids)
        assert len(self.model.requests) == request_count
        self.push_expected(list_roles_and_contents(after))

    @precondition(lambda self: self.messages_by_checkpoint)
    @rule(choice=INDEXES)
    def restore_and_undo(self, choice):
        checkpoint, before = (
            list(self.messages_by_checkpoint)[choice % len(self.messages_by_checkpoint)],
            self.list_file_names(),
        )
        restored, skipped = self.thread.restore(checkpoint)
        tool_output = " ".join(
            message.content for message in self.thread.snapshot(checkpoint).messages if message.role == "tool"
        )
        assert not skipped and self.list_file_names() >= set(
            re.findall(r"characters to (text \d+)\.", tool_output)
        )
        assert self.thread.plan_to_restore(checkpoint).changes == []
        if restored:
            assert (self.thread.undo(), self.list_file_names()) == ("restore", before)

    def list_file_names(self):
        return {path.name for path in self.directory.glob("text *")}

    @precondition(lambda self: self.undo_stack)
    @rule(redo=st.booleans())
    def undo_action(self, redo):
        self.thread.undo()
        assert list_roles_and_contents(self.thread.snapshot().messages) == self.undo_stack[-1]
        if redo or "tools" in self.thread.snapshot().next:
            self.thread.redo()
        else:
            self.expected = self.undo_stack.pop()

    @rule(window_size=st.integers(1, 9), window_step=st.sampled_from([1, 1, 2, 4, 20]), memory=st.booleans())
    def resize_window(self, window_size, window_step, memory):
        self.thread.configure(window=window_size, window_step=window_step, memory=memory)
        self.window_size = window_size

    @invariant()
    def transcript_is_complete(self):
        """Invariants 2 and 6: the transcript equals the reference list, and its message IDs are unique."""
        snapshot = self.thread.snapshot()
        assert list_roles_and_contents(snapshot.messages) == self.expected
        assert len(set(snapshot.messages.ids)) == len(self.expected)

    @invariant()
    def reply_is_stale_iff_its_request_changed(self):
        snapshot = self.thread.snapshot()
        messages_by_id = {message.id: message for message in snapshot.messages}
        steps = [step for step in self.thread.log() if (step.source, step.node) == ("loop", "model")]
        writes_by_reply_id = {
            (last := self.thread.view.load_messages(step.id)[-1]).id: (step, last) for step in steps
        }
        for position, reply in enumerate(snapshot.messages):
            step, original_reply = writes_by_reply_id.get(reply.id, (None, None))
            if reply == original_reply and step.action != "continue" and not reply.metadata.get("recalled"):
                request_messages = [
                    message
                    for message in self.thread.snapshot(step.parent).request.messages
                    if message.id != reply.id
                ]
                has_changed = any(
                    message.id not in messages_by_id
                    or not message.has_same_content(messages_by_id[message.id])
                    for message in request_messages
                )
                assert bool(snapshot.stale(position)) == has_changed

    @invariant()
    def history_is_append_only(self):
        """Invariant 1: `get_state` always returns the same messages, and `ThreadView` agrees with it."""
        graph = self.chat.adapter.get_graph(self.thread.settings).copy(
            {"checkpointer": self.chat.adapter.saver}
        )
        steps = self.thread.log(all=True)
        assert set(self.messages_by_checkpoint) <= {step.id for step in steps}
        for step in steps[::7] + [step for step in steps if step.id not in self.messages_by_checkpoint]:
            state = graph.get_state(build_checkpoint_config(self.thread.id, step.id))
            messages = state.values["messages"]
            ids_and_texts = [(message.id, message.text) for message in messages]
            assert self.messages_by_checkpoint.setdefault(step.id, ids_and_texts) == ids_and_texts
            assert [
                (message.id, message.content) for message in self.thread.view.load_messages(step.id)
            ] == ids_and_texts
            assert (step.next, step.message_count) == (state.next, len(messages))
            if (
                step.node in ("trim", "model")
                and step.source == "loop"
                and not state.values["settings"].get("window_step")
                and (window := compute_expected_window(messages, state.values["settings"]["window"]))
            ):
                assert state.values["window"] == window or step.action != "send"


class ProviderStateMachine(ThreadStateMachine):
    """Invariant 11: runs the same rules over HTTP, on a mock server that enforces each provider's rules."""

    def __init__(self, provider, first_model):
        self.provider = provider
        super().__init__()
        self.model = provider
        self.change_model(first_model)
        self.send(tools=True)

    def assert_request_matches_preview(self, request, preview):
        texts = map(re.escape, (message.content.strip() for message in preview.messages))
        assert re.search(".*".join(texts), "".join(map(get_text, get_messages(request))), re.DOTALL)

    def inject_fault(self, fault):
        self.provider.script = [400 if fault == "fail" else fault]

    def choose_candidates(self, choice):
        return {"models": (MODEL_SPECS * 2)[choice % len(MODEL_SPECS) :][:3]}

    @rule(spec=st.sampled_from(MODEL_SPECS))
    def change_model(self, spec):
        self.thread.configure(model=spec)

    @rule(
        spec=st.sampled_from(MODEL_SPECS),
        system=st.sampled_from(["", "rules", "other rules"]),
        tools=st.booleans(),
    )
    def send_to_another_model(self, spec, system, tools):
        self.thread.configure(model=spec, system=system, temperature=0.5)
        self.send(tools)

    @precondition(lambda self: not re.search("deepseek|text", self.thread.settings.model))
    @rule()
    def send_image(self):
        prompt = self.generate_text()
        self.thread.send(prompt, attach=[FileContent("photo.png", b"\x89PNG")])
        self.push_expected(self.expected + build_expected_turn(prompt))

    @rule(file_name=st.sampled_from(["claude.json", "chatgpt.json", "awkward.jsonl"]), choice=INDEXES)
    def import_and_send(self, file_name, choice):
        self.chat.import_from(FIXTURES / file_name)
        imported_thread_ids = [info.id for info in self.chat.threads() if info.id != self.thread.id]
        thread = self.chat.thread(sorted(imported_thread_ids)[choice % len(imported_thread_ids)])
        assert thread.send("go on", model=self.thread.settings.model).reply == "re: go on"

    @invariant()
    def no_request_is_rejected(self):
        assert self.provider.validation_errors == []


@pytest.mark.parametrize("first_model", MODEL_SPECS)
def test_invariants_hold_on_every_provider(provider, first_model):
    # Consecutive prompts are merged into one message. The mock server replies to the last of them.
    provider.transform_prompt = lambda text: text.rpartition("\n\n")[2].removesuffix("\n[image left out]")
    hypothesis_settings = settings(NO_SHRINKING, max_examples=8, stateful_step_count=20)
    run_state_machine_as_test(
        lambda: ProviderStateMachine(provider, first_model), settings=hypothesis_settings
    )
    assert len({request["model"] for request in provider.requests}) > 1


def test_invariants_hold_on_sqlite():
    run_state_machine_as_test(
        ThreadStateMachine, settings=settings(NO_SHRINKING, max_examples=30, stateful_step_count=20)
    )


def test_invariants_hold_on_postgres(postgres):
    hypothesis_settings = settings(NO_SHRINKING, max_examples=8, stateful_step_count=14)
    run_state_machine_as_test(lambda: ThreadStateMachine(postgres), settings=hypothesis_settings)
