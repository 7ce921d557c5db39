"""`Thread`: the actions that run or edit a thread's graph, such as send, edit, replay, approve and resume.

Each action takes the thread's lock, determines what to write and from which checkpoint, and delegates the
writing to a `Run`, which calls `core`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from langchain_core.messages import AnyMessage, RemoveMessage

from chatagent.agent.user_messages import (
    create_cancelled_results,
    create_prompt,
    ensure_message_id,
    replace_message_text,
)
from chatagent.api.history import History
from chatagent.config.settings import Settings
from chatagent.context.request import Request
from chatagent.context.turns import find_tool_call_group, find_turn_start
from chatagent.errors import ChatError, UsageError
from chatagent.events import Listener, Notice, ignore_event
from chatagent.history.interrupts import Decision, get_interrupt_indexes, index_answers, select_calls
from chatagent.history.later_edits import LaterEdits
from chatagent.history.references import find_message
from chatagent.history.snapshot import Snapshot
from chatagent.history.thread_settings import ActionSettings, has_model_override
from chatagent.history.view import ThreadView
from chatagent.models.client import ModelClient
from chatagent.records import MARK_ACTIONS, Answer, Message
from chatagent.runtime import cherry_pick, compare, langsmith, replay, state_edits
from chatagent.runtime.action import Action
from chatagent.runtime.adapters.base import GraphAdapter
from chatagent.runtime.change import Change
from chatagent.runtime.run import Run
from chatagent.runtime.run_options import RunOptions
from chatagent.runtime.subgraph_replay import load_subgraph_step
from chatagent.storage.checkpoint_copy import build_checkpoint_config
from chatagent.storage.message_list import MessageList
from chatagent.system.event_loop import Job
from chatagent.system.file_content import FileContent
from chatagent.text import pluralize, replace_surrogates

NO_ANSWER = sentinel("NO_ANSWER")  # None is a valid answer to an interrupt


class Thread(History):
    """A `History` that also runs the graph. `Chat.thread` returns one.

    Each action waits for the thread's lock, blocks until it ends, sends events to `listener` meanwhile, and
    is one step for `undo`. `History` describes checkpoint and message references.

    Two parameters are common to most actions. `at` is the checkpoint from which the action starts: the head
    by default. Starting from a checkpoint that has a child creates a branch. `**settings` are fields of
    `Settings`, which apply to the action and are saved with the thread. A model or preset that is passed to
    `replay`, `regenerate` or `compare` is a trial: it applies while the head is on that reply, and is saved
    if the conversation continues from there.

    Args:
        view: The thread's reader.
        adapter: The adapter of the graph to run.
        listener: Called with each event, usually on the graph's event loop. It must not start an action.
        adopt: Allow actions even if a different graph wrote the thread.

    Raises:
        TypeError: From any action: a keyword in `**settings` is not a thread setting.
        UsageError: From any action: a setting's value is invalid.
        ChatError: From any action: a reference matches nothing or is ambiguous, or a different graph wrote
            the thread and `adopt` is not set.
        Cancelled: From any action: `cancel` was called. Text that was already streamed is kept.
        ServerChanged: From an action that runs nodes: the model resolves to a server that the user has not
            chosen for this thread.
        ModelFailure: From an action that runs nodes: a model call failed or, as `GraphFailure`, the graph's
            code raised an exception. The prompt is kept.
    """

    def __init__(
        self, view: ThreadView, adapter: GraphAdapter, listener: Listener = ignore_event, adopt: bool = False
    ) -> None:
        super().__init__(view, self.switch_with_edits, listener)
        self._adapter, self._adopt = adapter, adopt
        self._has_reported_tracing = False

    def send(
        self,
        text: str | AnyMessage,
        *,
        at: str = "@",
        attach: Sequence[Path | str | FileContent] = (),
        input: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Change:
        """Append a prompt and run its turn.

        If a user graph is paused at an interrupt that expects a value, a string is the answer to it instead.

        Args:
            text: The prompt's text, or a complete message.
            at: The checkpoint after which the prompt is appended.
            attach: Files to attach. `text` must then be a string.
            input: Input keys besides `messages`, for a user graph.
            **settings: Thread settings to apply and save.

        Returns:
            The change, with the prompt and the messages of its turn.

        Raises:
            UsageError: `text` is blank or too long, `input` is invalid, the graph has no `messages` channel,
                or `text` answers an interrupt but does not match its schema or has `attach` or `input`.
            AmbiguousAnswer: `text` answers an interrupt with a negative such as "no", which is truthy.
            ChatError: An attachment cannot be read, or the model does not accept it.
        """

        if attach and not isinstance(text, str):
            raise UsageError("`attach` needs a string `text`.", "Add the files to the message's content.")
        prompt = create_prompt(text, attach) if isinstance(text, str) else ensure_message_id(text)
        with self._open_run("send", at, settings, RunOptions(is_rerun=False)) as run:
            if (interrupt := run.start.input_interrupt) and isinstance(text, str):
                if attach or input:
                    raise UsageError("The graph is waiting for an answer, which can only be text or JSON.")
                index = get_interrupt_indexes(run.start.questions)[interrupt.id]
                with run.override_options(label="answer", is_rerun=True):
                    replay.answer_interrupts(run, {index: interrupt.parse_answer(str(prompt.text))})
            else:
                if attach:
                    self._check_attachments(run.settings, prompt)
                run.queue.clear()
                replay.send_prompts(run, [prompt], input and state_edits.validate_extra_input(run, input))
        return run.cursor.compute_change()

    def run(self, input: Any, *, at: str = "@") -> Change:
        """Run a user graph on raw input, and return the change. The state need not have `messages`.

        Args:
            input: The graph's input. JSON data is converted to the types of the input schema.
            at: The checkpoint from which to run.

        Raises:
            UsageError: `input` is None or does not match the schema, or the graph is the built-in graph.
        """
        with self._open_run("run", at, options=RunOptions(is_rerun=False)) as run:
            run.queue.clear()
            run.run_input(state_edits.validate_graph_input(run, input))
        return run.cursor.compute_change()

    def set(self, channel: str, value: Any, *, as_node: str | None = None, at: str = "@") -> Change:
        """Replace a channel's value, bypassing its reducer, and return the change. No node runs.

        Args:
            channel: The channel's name. The built-in graph accepts only "messages".
            value: The new value, in the JSON format of `state`.
            as_node: The node of a user graph to which the write is attributed, whose edges then determine the
                pending nodes. If it is None, pending tasks stay pending.
            at: The checkpoint whose state is changed.

        Raises:
            UsageError: `channel`, `value` or `as_node` is invalid for this graph.
        """
        with self._open_run("set", at) as run:
            state_edits.set_channel(run, channel, value, as_node)
        return run.cursor.compute_change()

    def resume(
        self, answer: Any = NO_ANSWER, *, step: bool = False, at: str = "@", **settings: Any
    ) -> Change:
        """Resume after a failure, a breakpoint, an interrupt or a stopped rebase, and return the change.

        Args:
            answer: The value that the pending `interrupt()` returns, which may be None. For several
                interrupts, a dict of values by interrupt ID. Omit it if there is no interrupt to answer.
            step: Pause again after one step.
            at: The checkpoint to resume.
            **settings: Thread settings to apply and save.

        Raises:
            UsageError: A required `answer` is missing, one answer is passed for several interrupts, or a tool
                call of the built-in graph needs `approve` or `reject`.
            ChatError: There is nothing to resume, or `answer` is passed and no interrupt is pending.
        """
        if answer is not NO_ANSWER:
            return self.answer_interrupts(
                index_answers(self.snapshot(at).questions, answer), step=step, at=at, **settings
            )
        options = RunOptions(is_stepping=step)
        with self._open_run("step" if step else "resume", at, settings, options, may_resume=True) as run:
            replay.resume_unfinished(run)
        return run.cursor.compute_change()

    def answer_interrupts(
        self, answers: Mapping[int, Any], *, step: bool = False, at: str = "@", **settings: Any
    ) -> Change:
        """Answer pending interrupts by index, resume the graph, and return the change.

        Args:
            answers: At least one resume value, by the interrupt's 1-based index. Unlike interrupt IDs, the
                indexes are stable across replays (see `get_interrupt_indexes`).
            step: Pause again after one step.
            at: The checkpoint to resume.
            **settings: Thread settings to apply and save.

        Raises:
            UsageError: `answers` is empty, or a tool call of the built-in graph needs `approve` or `reject`.
            ChatError: An index does not belong to a pending interrupt.
        """
        with self._open_run("answer", at, settings, RunOptions(is_stepping=step)) as run:
            if run.start.profile.interrupts_are_approvals and run.start.questions:
                raise UsageError("A tool call is waiting.", "Use `approve` or `reject`.")
            if not answers:
                raise UsageError("`answers` is empty.", "Use `resume` to continue without an answer.")
            for index in answers:
                if not 1 <= index <= len(run.start.questions):
                    pending = pluralize(len(run.start.questions), "pending interrupt")
                    raise ChatError(f"Interrupt index {index} is out of range: the graph has {pending}.")
            replay.answer_interrupts(run, answers)
        return run.cursor.compute_change()

    def edit(
        self,
        message: str | int,
        text: str,
        *,
        regenerate: bool = False,
        rebase: bool = False,
        at: str = "@",
        **settings: Any,
    ) -> Change:
        """Replace a message's text, keeping its ID, and return the change.

        By default the edit is in place: no node runs, and the later messages stay.

        Args:
            message: The message to edit.
            text: The new text.
            regenerate: Replay one turn on a new branch, and drop the turns after it. That is the turn of an
                edited prompt, or the turn that follows an edited reply, if there is one.
            rebase: Like `regenerate`, and then replay every later prompt too.
            at: The checkpoint that has the message.
            **settings: Thread settings to apply and save.

        Raises:
            UsageError: `text` is blank or too long.
            ChatError: The message is a tool result, or the prompt to replay is left out or forgotten.
        """
        action_name = "rebase" if rebase else "regenerate" if regenerate else "edit"
        with self._open_run(action_name, at, settings) as run:
            position = find_message(run.start.messages, message)
            # The copy keeps the ID, so `add_messages` replaces the original at its position.
            edited = replace_message_text(run.cursor.get_messages()[position], text)
            original = run.start.messages[position]
            if original in run.action.left_out and text != original.content:
                self.listener(Notice("Only the old text is left out. The edited message will be sent."))
            if action_name == "edit":
                run.writer.amend_messages([edited], position)
            else:
                replay.replay_from_message(run, position, edited, rebase=rebase)
        return run.cursor.compute_change()

    def replay(self, checkpoint: str | None = None, *, all: bool = False, **settings: Any) -> Change:
        """Replay the turn that follows a checkpoint, on a new branch, and return the change.

        At the tip of a branch it replays the last turn. If that turn or a rebase is unfinished, it resumes
        instead, and finished tasks do not run again.

        Args:
            checkpoint: The checkpoint, by default the head. It may be a subgraph's checkpoint from `trace`.
            all: Replay every later turn too. Without `checkpoint`, replay the entire conversation.
            **settings: Thread settings to apply. A model or preset is a trial (see `Thread`).

        Raises:
            ChatError: There is nothing to replay, or the prompt is left out or forgotten.
        """
        subgraph_location = (
            self.view.resolve_subgraph_reference(checkpoint)
            if checkpoint and self._adapter.profile.is_traced
            else None
        )
        subgraph_step = subgraph_location and load_subgraph_step(
            self._adapter.saver, self.id, *subgraph_location
        )
        start_reference = subgraph_step.root_checkpoint_id if subgraph_step else checkpoint or "@"
        with self._open_run("replay", start_reference, settings, may_resume=not all, is_replay=True) as run:
            if subgraph_step:
                replay.replay_subgraph(run, subgraph_step, rebase=all)
            elif all and checkpoint is None:
                replay.replay_conversation(run)
            elif run.start.queued:
                replay.resume_rebase(run)
            else:
                replay.replay_checkpoint(run, rebase=all)
        return run.cursor.compute_change()

    def regenerate(
        self, message: str | int = "last", *, rebase: bool = False, at: str = "@", **settings: Any
    ) -> Change:
        """Replay the turn that contains a message, on a new branch, and return the change.

        The turn runs on the earlier messages as they are at `at`, including edits made after the turn.

        Args:
            message: Any message of the turn.
            rebase: Replay every later prompt too.
            at: The checkpoint that has the message.
            **settings: Thread settings to apply. A model or preset is a trial (see `Thread`).

        Raises:
            ChatError: No prompt precedes the message or, without `rebase`, it is left out or forgotten.
        """
        with self._open_run("replay", at, settings, is_replay=True) as run:
            replay.replay_from_message(run, _find_prompt_position(run.start.messages, message), rebase=rebase)
        return run.cursor.compute_change()

    def compare(
        self,
        text: str | None = None,
        *,
        models: Sequence[str] = (),
        presets: Sequence[str] = (),
        message: str | int = "last",
        at: str = "@",
        attach: Sequence[Path | str | FileContent] = (),
        **settings: Any,
    ) -> list[Answer]:
        """Run one prompt on two to four models or presets concurrently, each on its own branch.

        The head moves to the first answer without an error, or else to the first with any content.
        `switch(answer.checkpoint, amend=True)` selects another.

        Args:
            text: A new prompt. If it is None, the turn that contains `message` is replayed.
            models: The model specs to compare.
            presets: The names of the presets to compare.
            message: Any message of the turn to replay.
            at: The checkpoint from which to start.
            attach: Files to attach to the new prompt.
            **settings: Thread settings for all candidates, except `model` and `preset`. They are part of
                each candidate's trial (see `Thread`).

        Returns:
            An answer for each of `models` and then each of `presets`. A failed one has an `error`.

        Raises:
            TypeError: `models` or `presets` is a string, or `settings` has `model` or `preset`.
            UsageError: There are not two to four candidates, `text` is blank or too long, `attach` is passed
                without `text`, or the graph is a user graph.
            ChatError: An attachment is rejected, or the prompt to replay is missing, left out or forgotten.
            ModelFailure: Every candidate failed.
        """
        if has_model_override(settings):
            raise TypeError("compare() takes `models` and `presets`, not `model` or `preset`")
        candidate_overrides = compare.build_candidate_overrides(models, presets)
        if attach and text is None:
            raise UsageError("Files can be attached only to a new message.", "Give its text.")
        prompt = None if text is None else create_prompt(text, attach)
        with self._open_run("compare", at, settings, is_replay=prompt is None) as run:
            candidates = [
                ActionSettings(
                    run.action.action_settings.thread_settings, settings | overrides, as_trial=True
                )
                for overrides in candidate_overrides
            ]
            with self._adapter.reserve_models([candidate.settings for candidate in candidates]):
                if prompt is None:
                    replay.rewind_to_prompt(run, _find_prompt_position(run.start.messages, message))
                else:
                    for candidate in candidates if attach else ():
                        self._check_attachments(candidate.settings, prompt)
                    run.queue.clear()
                    replay.append_prompt(run, prompt)
                return compare.run_comparison(run, candidates)

    def continue_reply(self, *, at: str = "@", **settings: Any) -> Change:
        """Have the model extend a truncated reply, which keeps its ID, and return the change.

        Args:
            at: A checkpoint whose last message is the truncated reply.
            **settings: Thread settings to apply and save.

        Raises:
            ChatError: The last message is not a truncated reply, the reply or its prompt is left out, the
                prompt is forgotten, or the graph is a user graph.
        """
        with self._open_run("continue", at, settings) as run:
            replay.continue_reply(run)
        return run.cursor.compute_change()

    def pick(self, message: str | int, source: str, *, at: str = "@") -> Change:
        """Cherry-pick a turn from another branch, and return the change. No node runs.

        The turn replaces this branch's version of it, or else is appended.

        Args:
            message: Any message of the turn, resolved at `source`.
            source: The checkpoint from which the turn is copied.
            at: The checkpoint to which the turn is applied.

        Raises:
            ChatError: The turn is unfinished, has a message without an ID, or is already on this branch.
        """
        with self._open_run("pick", at) as run:
            source_snapshot = self.view.load_stored_snapshot(source)
            cherry_pick.cherry_pick_turn(
                run, source_snapshot, find_message(source_snapshot.messages, message)
            )
        return run.cursor.compute_change()

    def remove(self, message: str | int, *, at: str = "@") -> Change:
        """Remove a message from the transcript, and return the change. Earlier checkpoints keep it.

        Args:
            message: The message. A tool call and its results are removed together.
            at: The checkpoint that has the message.
        """
        with self._open_run("remove", at) as run:
            position, messages = find_message(run.start.messages, message), run.cursor.get_messages()
            run.writer.amend_messages(
                [
                    RemoveMessage(str(messages[index].id))
                    for index in find_tool_call_group(messages, position)
                ],
                position,
            )
        return run.cursor.compute_change()

    def mark(self, message: str | int, mark: str, *, at: str = "@") -> Change:
        """Set whether a message is always or never sent to the model, and return the change.

        Args:
            message: The message. A tool call and its results are marked together.
            mark: "pinned" keeps it in the window, "left out" excludes this version, and "" clears the mark.
            at: The checkpoint that has the message.

        Raises:
            UsageError: `mark` is not one of those values.
            ChatError: The graph is a user graph, which has no window.
        """
        if mark not in MARK_ACTIONS:
            raise UsageError(f"{mark!r} is not a mark.", 'Use "pinned", "left out" or "".')
        with self._open_run(MARK_ACTIONS[mark], at) as run:
            if not run.start.profile.has_window:
                raise ChatError("Only the built-in graph has a window, so messages cannot be marked.")
            position, messages = find_message(run.start.messages, message), run.cursor.get_messages()
            if run.cursor.resolve_marks() != run.start.stored_marks:
                # Store the current marks first: `undo` reads the previous marks from the parent checkpoint.
                run.writer.amend_messages([], None)
            # A tool call is sent either with its results or not at all.
            for index in find_tool_call_group(messages, position):
                run.cursor.set_mark(Message.from_langchain(messages[index]), mark)
            run.writer.amend_messages([], position)
        return run.cursor.compute_change()

    def switch_with_edits(self, checkpoint: str, edits: LaterEdits) -> Snapshot:
        """Move the head to a new child of `checkpoint` that has `edits` applied, and return its snapshot.

        `step_version` calls this, with the edits and removals that the current branch has and the branch of
        `checkpoint` lacks, so that switching one message's version does not revert them.
        """
        with self._open_run("switch", checkpoint) as run:
            upserts = [
                message
                for source_id in dict.fromkeys(edits.edit_sources.values())
                for message in run.cursor.get_messages(source_id)
                if edits.edit_sources.get(str(message.id)) == source_id
            ]
            run.writer.amend_messages([*upserts, *map(RemoveMessage, edits.removed_ids)], None)
        return self.snapshot()

    def approve(self, call: str | None = None, *, args: Any = None, **settings: Any) -> Change:
        """Approve pending tool calls at the head, resume the turn, and return the change.

        Args:
            call: The ID, or a suffix of the ID, of one call. The default is all pending calls.
            args: A dict that replaces the arguments of one call. For a plain `interrupt()`, the resume value.
            **settings: Thread settings to apply and save.

        Raises:
            UsageError: `args` is not a dict, or the graph requires one decision for all its calls.
            ChatError: No call is pending, `call` or `args` does not select exactly one call, a tool is
                unavailable, or the turn's prompt is left out.
        """
        return self._decide_tool_calls("approve", call, Decision(approved=True, args=args), settings)

    def reject(self, call: str | None = None, *, reason: str = "", **settings: Any) -> Change:
        """Reject pending tool calls at the head, resume the turn, and return the change.

        Args:
            call: The ID, or a suffix of the ID, of one call. The default is all pending calls.
            reason: An explanation for the model.
            **settings: Thread settings to apply and save.

        Raises:
            UsageError: The graph requires one decision for all its calls.
            ChatError: No call is pending, `call` does not match exactly one, or the turn's prompt is left
                out.
        """
        return self._decide_tool_calls(
            "reject", call, Decision(approved=False, reason=replace_surrogates(reason)), settings
        )

    def abandon(self) -> Change:
        """End the turn by cancelling its pending tool calls, and return the change. No tool or model runs.

        Raises:
            ChatError: No call is pending.
        """
        with self._open_run("abandon") as run:
            select_calls(run.start.pending, None)
            run.writer.end_turn(create_cancelled_results(run.start.messages))
        return run.cursor.compute_change()

    def warm_up(self, **settings: Any) -> ModelClient | None:
        """Compile the graph and load the head checkpoint, so that the next action starts sooner.

        Args:
            **settings: The thread settings that the next action will use. They are not saved.

        Returns:
            The thread's model, if the caller can preload it without a download.

        Raises:
            TypeError: A keyword is not a thread setting.
            UsageError: A setting has an invalid value.
        """
        effective_settings = self.view.thread_settings.load_with_overrides(settings)
        self._adapter.get_graph(effective_settings)
        if head := self.head:
            self._adapter.saver.get_tuple(build_checkpoint_config(self.id, head))
        return self._adapter.get_model_to_preload(effective_settings)

    def start_prefill(self, draft: str = "", **settings: Any) -> Job[None] | None:
        """Start loading the next request into the embedded model's prompt cache, in the background.

        Successful actions call this last, so that the model processes the request while the user types.
        Nothing is sent to any other model, or to an embedded model that is not running.

        Args:
            draft: The text that has been typed so far for the next prompt.
            **settings: The thread settings that the next action will use. They are not saved.

        Returns:
            The background job, or None if none was started.
        """

        def build_request() -> Request:
            snapshot = self.snapshot(**settings)
            has_notes = snapshot.next_conditions.settings.memory or snapshot.recorded_settings.get("sources")
            # Retrieved notes precede the prompt in a request, so with notes the draft cannot be cached yet.
            return snapshot.with_draft(draft if draft.strip() and not has_notes else "…").request

        with langsmith.configure_tracing(False):
            return self._adapter.start_prefill(
                self.view.thread_settings.load_with_overrides(settings), build_request
            )

    def _check_attachments(self, settings: Settings, prompt: AnyMessage) -> None:
        self._controller.run_coroutine(
            self._adapter.check_prompt(settings, Message.from_langchain(prompt), self.listener)
        )

    def _decide_tool_calls(
        self, action_name: str, call_reference: str | None, decision: Decision, settings: Mapping[str, Any]
    ) -> Change:
        """Run an action that applies `decision` to the pending call `call_reference`, or to all if None."""
        with self._open_run(action_name, "@", settings) as run:
            selected_calls = select_calls(run.start.pending, call_reference, decision)
            if decision.approved:
                self._controller.run_coroutine(
                    self._adapter.check_tool_calls(run.settings, selected_calls, self.listener)
                )
            replay.decide_tool_calls(run, selected_calls, decision)
        return run.cursor.compute_change()

    @contextmanager
    def _open_run(
        self,
        action_name: str,
        at: str = "@",
        settings: Mapping[str, Any] | None = None,
        options: RunOptions | None = None,
        *,
        may_resume: bool = False,
        is_replay: bool = False,
    ) -> Iterator[Run]:
        """Hold the thread's lock, and yield the `Run` of a new action that starts at the checkpoint `at`.

        Args:
            action_name: The label for the action's checkpoints and for `undo`.
            at: The starting checkpoint.
            settings: The caller's setting overrides.
            options: The run's options.
            may_resume: The action may resume the pending step, so text that was streamed before a crash is
                not first stored as a truncated reply.
            is_replay: The action replaces a reply, so a model or preset in `settings` is only a trial.
        """
        overrides = settings or {}
        with self._lock_thread(), langsmith.configure_tracing(self.view.config.langsmith):
            if self.view.config.langsmith and not self._has_reported_tracing:
                self._has_reported_tracing = True
                self.listener(Notice(langsmith.TRACING_NOTICE))
            self._adapter.cancel_prefill()
            start = self.view.load_stored_snapshot(at)
            thread_settings = self.view.get_thread_settings_at(start.step)
            if is_replay and (action_name == "compare" or has_model_override(overrides)):
                thread_settings = thread_settings.with_trial("")
            action_settings = ActionSettings(thread_settings, overrides, as_trial=is_replay)
            action = Action(
                action_name, self.view, self._adapter, self._controller, self.listener, action_settings, start
            )
            if not self._adopt:
                action.check_graph_compatibility(start)
            run = Run(action, start, options or RunOptions(), self.view.list_queued_prompts(start.step))
            if start.partial_replies and not may_resume:
                run.recover_partial_reply()
            try:
                yield run
            except ChatError as error:
                run.queue.add_resume_hint(error, run.cursor.get_snapshot)
                raise
        self.start_prefill()


def _find_prompt_position(messages: MessageList, message: str | int) -> int:
    """Return the position of the prompt of the turn that contains `message`, or raise `ChatError`."""
    if not messages:
        raise ChatError("There is no prompt to replay yet.", "Send a message first.")
    position = find_turn_start(messages, find_message(messages, message))
    if messages[position].type != "human":
        raise ChatError("No prompt comes before that message, so there is nothing to replay.")
    return position
