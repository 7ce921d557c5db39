"""Choosing the prompts that a run executes and their starting checkpoint: send, replay, rebase and resume.

A prompt is "withheld" if it is marked "left out" or has been forgotten. A withheld prompt is never sent: a
rebase skips it, and any other replay raises `ChatError`.
"""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from langchain_core.messages import AnyMessage

from chatagent.agent.user_messages import compute_message_writes, create_cancelled_results
from chatagent.context.turns import find_tool_call_group, find_turn_start
from chatagent.errors import ChatError, UsageError
from chatagent.events import Notice, Progress
from chatagent.history.interrupts import Decision, get_interrupt_indexes
from chatagent.history.snapshot import Snapshot
from chatagent.history.summaries import format_model_call_estimate
from chatagent.history.user_input import collect_ids_removed_by_nodes, find_last_user_input
from chatagent.records import FORGOTTEN, LEFT_OUT, Message, QueuedPrompt, ToolCall, TurnInput
from chatagent.runtime.run import Run
from chatagent.runtime.subgraph_replay import SubgraphStep
from chatagent.storage.left_out_versions import add_revision

_SKIPPED_PROMPT_NOTICE = "A prompt that is left out or forgotten was not replayed."


def send_prompts(
    run: Run, prompts: Sequence[AnyMessage], extra_input: Mapping[str, Any] | None = None
) -> None:
    """Append `prompts` and execute their turn. `extra_input` has input keys besides `messages`."""
    run.run_turn(*_build_prompt_writes(run, prompts), extra_input)


def append_prompt(run: Run, prompt: AnyMessage) -> None:
    """Append `prompt` to the transcript, and leave its turn pending."""
    run.write_prompt(*_build_prompt_writes(run, [prompt]))


def rewind_to_prompt(run: Run, position: int) -> None:
    """Rewind to the checkpoint that added the prompt at `position`, and leave its turn pending."""
    before_rewind, messages, view = run.cursor.get_snapshot(), run.cursor.get_messages(), run.action.view
    messages = messages[: find_tool_call_group(messages, position).stop]
    origin_checkpoint_id = view.find_checkpoint_that_added(before_rewind, position)
    _check_not_withheld(run, Message.from_langchain(messages[position]))
    # The new branch omits the old one's later prompts, so abandon its rebase.
    if view.list_prompts_since(origin_checkpoint_id, before_rewind, position + 1):
        run.queue.clear()
    run.write_prompt(_rewind_with_edits(run, origin_checkpoint_id, messages, position), position)


def replay_from_message(
    run: Run, position: int, edited: AnyMessage | None = None, *, rebase: bool = False
) -> None:
    """Fork at the checkpoint that added the message at `position`, and replay from that message.

    Later edits to earlier messages are kept. A prompt or a tool result gets a new reply. After any other
    message, the next prompt is replayed, if there is one.

    Args:
        run: The run, at the branch that contains the message.
        position: The message's position in the run's current transcript.
        edited: The message's replacement, if it is being edited.
        rebase: Also replay all later prompts.
    """
    before_rewind, messages = run.cursor.get_snapshot(), run.cursor.get_messages()
    transcript = messages[: find_tool_call_group(messages, position).stop]
    transcript[position] = edited or transcript[position]
    needs_reply = transcript[-1].type in ("human", "tool")
    view = run.action.view
    origin_checkpoint_id = view.find_checkpoint_that_added(before_rewind, position)
    later_prompts = view.list_prompts_since(origin_checkpoint_id, before_rewind, position + 1)
    prompt = Message.from_langchain(transcript[find_turn_start(transcript, position)])
    is_skipped = needs_reply and rebase and edited is None and _is_withheld(run, prompt)
    if is_skipped:  # the later prompts are still replayed
        transcript, needs_reply = (
            [*messages[:position], *_copy_turn_as_left_out(run, messages, position)],
            False,
        )
    elif needs_reply:
        _check_not_withheld(run, prompt)
    if rebase:
        run.queue.replace_prompts(later_prompts + before_rewind.queued)
        _report_turn_count(run, needs_reply + len(run.queue))
    elif later_prompts:  # the new branch omits them, so abandon any rebase in progress
        run.queue.clear()

    writes = _rewind_with_edits(run, origin_checkpoint_id, transcript, position)
    if needs_reply:
        run.run_turn(writes, position)
    elif is_skipped:
        run.writer.end_turn(writes)
    else:
        run.writer.amend_messages(writes, position)
        # The message is a reply, so the next prompt is the first thing to replay.
        if later_prompts and not rebase and not run.cursor.get_snapshot().next:
            _replay_prompt(run, later_prompts[0])
        elif not (later_prompts or run.queue):
            run.action.listener(Notice("No prompt follows that message, so no model was called.", run=run.id))
    if rebase:
        _replay_queue(run)


def replay_checkpoint(run: Run, *, rebase: bool) -> None:
    """Replay what followed the run's checkpoint: the pending step, the next prompt, or else the last turn.

    With `rebase`, all later prompts of the branch are replayed too.

    Raises:
        ChatError: There is nothing to replay.
    """
    start, view = run.start, run.action.view
    tip = view.load_snapshot(view.find_tip(start.checkpoint or "") or "@")
    later_prompts = (
        view.list_prompts_since(start.checkpoint or "", tip) if tip.checkpoint != start.checkpoint else []
    )
    is_mid_turn = bool(start.next) or start.unfinished
    run.action.left_out.include_checkpoint_marks(tip.stored_marks, tip.messages.select_by_ids)
    last_prompt = None if is_mid_turn or later_prompts else _find_last_prompt(run)
    if not (is_mid_turn or later_prompts or last_prompt):
        raise ChatError("There is nothing to replay yet.", "Send a message first.")
    if (
        later_prompts
        and later_prompts[0].turn_input
        and later_prompts[0].turn_input.input_checkpoint_id == start.checkpoint
    ):
        if not any(
            _is_withheld(run, Message.from_langchain(message))
            for message in _load_input_messages(run, later_prompts[0].turn_input)
        ):
            later_prompts = later_prompts[1:]  # resuming the pending step already sends this prompt
        else:
            is_mid_turn = False
            run.cursor.rewind_to((start.step and start.step.parent) or start.checkpoint or "@")
    run.queue.replace_prompts(later_prompts + tip.queued if rebase else [])
    if rebase:
        _report_turn_count(run, max(1, is_mid_turn + len(run.queue)))

    if is_mid_turn:
        _resume_unless_withheld(run)
    elif later_prompts and not rebase:
        _replay_prompt(run, later_prompts[0])
    elif last_prompt:
        _replay_last_turn(run, last_prompt)
    _replay_queue(run)


def replay_subgraph(run: Run, subgraph_step: SubgraphStep, *, rebase: bool) -> None:
    """Replay from a checkpoint inside a subgraph and, with `rebase`, replay the later prompts too."""
    view = run.action.view
    tip = view.load_snapshot(view.find_tip(subgraph_step.root_checkpoint_id))
    run.queue.replace_prompts(
        view.list_prompts_since(subgraph_step.root_checkpoint_id, tip) if rebase else []
    )
    run.replay_subgraph(subgraph_step)
    _replay_queue(run)


def replay_conversation(run: Run) -> None:
    """Replay every prompt of the branch, starting with the first."""
    start = run.start
    if start.profile.preserves_prompts and start.last_prompt_position is not None:
        return replay_from_message(run, start.list_prompts_from(0)[0], rebase=True)
    if start.profile.preserves_prompts or not (prompts := run.action.view.list_prompts_since("", start)):
        return replay_checkpoint(run, rebase=True)
    first_input = prompts[0].turn_input
    # A thread that another program wrote has no checkpoint before its first input.
    if first_input is None or not first_input.parent_checkpoint_id:
        return replay_from_message(run, start.list_prompts_from(0)[0], rebase=True)
    run.queue.replace_prompts(prompts + start.queued)
    _report_turn_count(run, len(run.queue))
    run.cursor.rewind_to(first_input.parent_checkpoint_id)
    return _replay_queue(run)


def continue_reply(run: Run) -> None:
    """Have the model extend the last message, which must be a truncated reply.

    Raises:
        ChatError: The graph cannot continue replies, the last message is not a truncated reply, or the reply
            or its prompt is withheld.
    """
    start = run.start
    if not start.profile.streams_single_reply:
        raise ChatError("Only the built-in graph can continue a reply.", "Use replay to resume this graph.")
    if not (start.messages and start.messages[-1].can_continue and start.last_prompt_position is not None):
        raise ChatError("The last message is not a truncated reply.", "Send a message, or replay.")
    if start.messages[-1] in run.action.left_out:
        raise ChatError("That reply is left out, so it is never sent.", "Clear its mark first.")
    _check_not_withheld(run, start.messages[start.last_prompt_position])
    run.run_turn([], len(start.messages) - 1)  # the model node detects that the last reply is truncated


def resume_rebase(run: Run) -> None:
    """Finish the unfinished turn, or replay it if its reply is truncated, then replay the queued prompts."""
    start = run.start
    if start.next or start.unfinished:
        _resume_unless_withheld(run)
    elif start.last_prompt_position is not None and start.messages[-1].metadata.get("cut_short"):
        replay_from_message(run, start.last_prompt_position)
    _replay_queue(run)


def resume_unfinished(run: Run) -> None:
    """Resume after a failure, a breakpoint or a stopped rebase, without answering an interrupt.

    Raises:
        UsageError: Only an answer to an interrupt can resume the graph.
        ChatError: There is nothing to resume.
    """
    start = run.start
    if start.questions and not start.unfinished:
        hint = (
            "Use `approve` or `reject`."
            if start.profile.interrupts_are_approvals
            else "Give the answer as JSON, or `send` it as text."
        )
        raise UsageError("The graph is waiting for an answer.", hint)
    if not (start.unfinished or start.queued):
        raise ChatError(
            "Nothing is paused or unfinished at this checkpoint.", "`replay` runs the last turn again."
        )
    resume_rebase(run)


def answer_interrupts(run: Run, answers: Mapping[int, Any]) -> None:
    """Resume the pending interrupts with `answers`, then replay the queued prompts.

    `answers` is keyed by the 1-based indexes of `get_interrupt_indexes`.
    """
    if not run.cursor.can_resume:
        run.resume_pending()  # replay to raise the interrupts again, as `decide_tool_calls` does
    indexes = get_interrupt_indexes(run.cursor.get_snapshot().questions)
    if answers_by_id := {
        interrupt_id: answers[index] for interrupt_id, index in indexes.items() if index in answers
    }:
        run.resume_pending(answers_by_id)
    with run.override_options(label="replay"):
        _replay_queue(run)


def decide_tool_calls(run: Run, calls: list[ToolCall], decision: Decision) -> None:
    """Apply the approval or rejection `decision` to the pending `calls`, then replay the queued prompts."""
    _check_last_prompt_not_left_out(run)
    # The decision continues the paused turn, which is a replay only if it began as one.
    with run.override_options(is_rerun=bool(run.start.step and run.start.step.is_replay)):
        if not run.cursor.can_resume:
            # A checkpoint that is resumed again reuses its first answer. Replay it, so that it raises new
            # interrupts.
            run.resume_pending()
            calls = run.cursor.get_snapshot().match_pending_calls(calls)
        while calls:
            answers, calls = decision.build_resume_values(run.cursor.get_snapshot().questions, calls)
            run.resume_pending(answers)
        with run.override_options(label="replay"):
            _replay_queue(run)


def _build_prompt_writes(run: Run, prompts: Sequence[AnyMessage]) -> tuple[list[AnyMessage], int]:
    """Return the writes that close any open tool calls and append `prompts`, and the last one's position."""
    messages = run.cursor.get_snapshot().messages
    writes: list[AnyMessage] = [*create_cancelled_results(messages), *prompts]
    return writes, len(messages) + len(writes) - 1


def _rewind_with_edits(
    run: Run, checkpoint_id: str, transcript: list[AnyMessage], position: int
) -> list[AnyMessage]:
    """Rewind `run` to `checkpoint_id`, and return the writes that turn its messages into `transcript`.

    The writes include the in-place edits made after that checkpoint. `position` is the replayed message's.
    """
    before_rewind = run.cursor.get_snapshot()
    run.cursor.rewind_to(checkpoint_id)
    if not before_rewind.profile.preserves_prompts:
        transcript = _restore_dropped_messages(run, before_rewind, transcript, position)
    return compute_message_writes(run.cursor.get_messages(), transcript)


def _replay_queue(run: Run) -> None:
    """Replay the queued prompts, until none remains or the graph pauses or fails.

    Each checkpoint refers to the remaining prompts, so a later action can resume the rebase.
    """

    def report_progress(text: str) -> None:
        run.action.listener(Progress(text, is_persistent=True, run=run.id))

    for prompt in run.queue.drain_prompts(lambda: bool(run.cursor.get_snapshot().next), report_progress):
        _replay_prompt(run, prompt)


def _replay_prompt(run: Run, prompt: QueuedPrompt) -> None:
    """Send `prompt` again with its original message ID, so that its reply gets the same ID too."""
    if prompt.turn_input:
        return _replay_input(run, prompt.turn_input)
    messages = run.cursor.get_messages(prompt.checkpoint)
    if not _is_withheld(run, Message.from_langchain(messages[prompt.position])):
        return send_prompts(run, [messages[prompt.position]])
    return run.writer.amend_messages(_copy_turn_as_left_out(run, messages, prompt.position), None)


def _replay_input(run: Run, turn_input: TurnInput) -> None:
    """Run a user graph on the original input of a turn, with any later edits to its prompts applied."""
    input_checkpoint_id = turn_input.input_checkpoint_id
    graph_input = run.cursor.load_input(input_checkpoint_id) if input_checkpoint_id else {}
    prompts = _load_input_messages(run, turn_input)
    if any(_is_withheld(run, Message.from_langchain(prompt)) for prompt in prompts):
        run.action.listener(Notice(_SKIPPED_PROMPT_NOTICE, run=run.id))
    elif prompts and isinstance(graph_input, dict):
        send_prompts(run, prompts, graph_input)
    else:
        run.run_input(graph_input)


def _load_input_messages(run: Run, turn_input: TurnInput) -> list[AnyMessage]:
    """Return the messages that `turn_input` added, each in its last edited version."""
    return [
        message
        for message_id, checkpoint_id in turn_input.checkpoint_by_message_id.items()
        for message in run.cursor.get_messages(checkpoint_id)
        if message.id == message_id
    ]


def _find_last_prompt(run: Run) -> QueuedPrompt | None:
    """Return the last prompt or graph input that the user sent before `run.start`, if there is one."""
    start = run.start
    if start.profile.preserves_prompts:
        return (
            None
            if start.last_prompt_position is None
            else QueuedPrompt(start.checkpoint or "", start.last_prompt_position)
        )
    turn_input = find_last_user_input(run.action.view.reader, run.action.view.iter_ancestry(start.checkpoint))
    return turn_input and QueuedPrompt(start.checkpoint or "", turn_input=turn_input)


def _replay_last_turn(run: Run, prompt: QueuedPrompt) -> None:
    """Replay from the message of `prompt` if the transcript still has it, or else from its graph input."""
    if prompt.turn_input is None:
        return replay_from_message(run, prompt.position)
    # If the input had no message, the default matches no ID.
    last_message_id = next(reversed(prompt.turn_input.checkpoint_by_message_id), "\n")
    if (position := run.start.messages.find_position(last_message_id)) is not None:
        return replay_from_message(run, position)
    run.cursor.rewind_to(prompt.turn_input.parent_checkpoint_id)
    return _replay_input(run, prompt.turn_input)


def _restore_dropped_messages(
    run: Run, before_rewind: Snapshot, transcript: list[AnyMessage], position: int
) -> list[AnyMessage]:
    """Return `transcript` with the messages before `position` that later nodes removed put back.

    `run` has been rewound from `before_rewind`. The user's edits in between apply to the new branch, but
    trimming and summarizing by nodes do not.
    """
    view, rewound_messages = run.action.view, run.cursor.get_messages()
    dropped_ids = collect_ids_removed_by_nodes(
        view.reader,
        view.list_steps_between(run.cursor.get_snapshot().checkpoint or "", before_rewind.checkpoint),
    )
    if not dropped_ids or position >= len(transcript):
        return transcript
    messages_by_id = {message.id: message for message in transcript}
    earlier_messages = takewhile(lambda message: message.id != transcript[position].id, rewound_messages)
    return [
        *(
            messages_by_id.get(message.id, message)
            for message in earlier_messages
            if message.id in messages_by_id or message.id in dropped_ids
        ),
        *transcript[position:],
    ]


def _resume_unless_withheld(run: Run) -> None:
    snapshot = run.cursor.get_snapshot()
    _check_last_prompt_not_left_out(run)
    if snapshot.messages and snapshot.messages[-1].type == "human":
        _check_not_withheld(run, snapshot.messages[-1])
    run.resume_pending()


def _is_withheld(run: Run, prompt: Message) -> bool:
    return prompt in run.action.left_out or prompt.content == FORGOTTEN


def _check_not_withheld(run: Run, prompt: Message) -> None:
    if prompt.content == FORGOTTEN:
        raise ChatError("That prompt was forgotten, so it cannot be replayed.", "Edit it, or remove it.")
    if _is_withheld(run, prompt):
        raise ChatError("That prompt is left out, so it is never sent.", "Clear its mark, or remove it.")


def _check_last_prompt_not_left_out(run: Run) -> None:
    snapshot = run.cursor.get_snapshot()
    if (
        snapshot.last_prompt_position is not None
        and snapshot.messages[snapshot.last_prompt_position] in run.action.left_out
    ):
        _check_not_withheld(run, snapshot.messages[snapshot.last_prompt_position])


def _copy_turn_as_left_out(run: Run, messages: list[AnyMessage], prompt_position: int) -> list[AnyMessage]:
    """Return the turn of the withheld prompt at `prompt_position`, and mark all its messages "left out".

    The result is empty if the graph does not support marks. A notice reports the skipped prompt.
    """
    run.action.listener(Notice(_SKIPPED_PROMPT_NOTICE, run=run.id))
    if not run.cursor.get_snapshot().profile.has_window:
        return []
    turn = [
        messages[prompt_position],
        *takewhile(lambda message: message.type != "human", messages[prompt_position + 1 :]),
    ]
    for index, message in enumerate(turn):
        if Message.from_langchain(message) not in run.action.left_out:
            # Create a new version, so that the mark does not apply to the original on the old branch.
            turn[index] = message.model_copy(
                update={"response_metadata": add_revision(message.response_metadata)}
            )
            run.cursor.set_mark(Message.from_langchain(turn[index]), LEFT_OUT)
    return turn


def _report_turn_count(run: Run, turn_count: int) -> None:
    if turn_count:
        run.action.listener(Notice(format_model_call_estimate(turn_count), run=run.id))
