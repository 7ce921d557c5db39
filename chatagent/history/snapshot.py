"""`Snapshot`: a thread's state at one checkpoint, and the request that the model would be sent there."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from chatagent.agent.request_conditions import (
    RequestConditions,
    build_conversation_state,
    get_summarized_count,
)
from chatagent.config.settings import WindowSpec
from chatagent.context.conversation_state import RecalledSpan
from chatagent.context.request import Request, compute_input_ranges
from chatagent.context.turns import find_turn_start
from chatagent.context.window import find_visible_positions
from chatagent.events import Listener, ignore_event
from chatagent.graph_profile import GraphProfile, get_graph_profile
from chatagent.history.channel_values import to_json_data
from chatagent.history.diff import Diff
from chatagent.history.interrupts import PendingInterrupt
from chatagent.history.stale_replies import StaleReplyDetector
from chatagent.history.trace import RunStop, TaskAttempt, TraceEvent, walk_attempts
from chatagent.records import LEFT_OUT, Message, PartialReply, QueuedPrompt, Step, ToolCall, fill_missing_ids
from chatagent.storage.left_out_versions import LeftOutVersions
from chatagent.storage.message_list import MessageList
lazy from chatagent.context.memory import recall_messages


@dataclass(frozen=True)
class Snapshot:
    """An immutable view of a thread at one checkpoint.

    Messages are read on demand, so use a snapshot before its `Chat` closes. A *position* is a 0-based index
    in `messages`.

    Attributes:
        thread: The thread's ID.
        step: The checkpoint's metadata, or None if the thread has no checkpoint.
        graph: The identity of the graph that wrote the checkpoint or, if that is unknown, of the graph that
            would run from it.
        messages: The transcript.
        stored_window: The built-in graph's `window` channel, which may lag behind `messages`.
        state: The values of the other channels.
        conditions: The settings and context size that determine `window` and `request`. For a past
            checkpoint, these are the recorded ones.
        next_conditions: The settings and context size for a prompt that is sent from this checkpoint.
        next: The names of the pending nodes.
        questions: The pending interrupts.
        partial_replies: The text that nodes have streamed from this checkpoint without finishing.
        load_is_tip: Computes `is_tip`, on first access.
        left_out_versions: The thread's left-out message versions, which `marks` takes into account.
        load_queued_prompts: Computes `queued`, on first access.
        load_trace_events: Loads the trace of the pending step, on first use.
        staleness: The detector that implements `stale`.
    """

    thread: str
    step: Step | None
    graph: str
    messages: MessageList
    stored_window: MessageList
    state: Mapping[str, Any]
    conditions: RequestConditions
    next_conditions: RequestConditions
    next: tuple[str, ...]
    questions: list[PendingInterrupt]
    partial_replies: list[PartialReply]
    load_is_tip: Callable[[], bool] = field(repr=False, compare=False)
    left_out_versions: LeftOutVersions = field(repr=False, compare=False)
    load_queued_prompts: Callable[[], list[QueuedPrompt]] = field(repr=False, compare=False)
    load_trace_events: Callable[[], list[TraceEvent]] = field(repr=False, compare=False)
    stale_reply_detector: StaleReplyDetector = field(repr=False, compare=False)

    @property
    def checkpoint(self) -> str | None:
        """The checkpoint's ID, or None if the thread has no checkpoint."""
        return self.step.id if self.step else None

    @property
    def profile(self) -> GraphProfile:
        """The capabilities of `graph`."""
        return get_graph_profile(self.graph)

    @property
    def pending(self) -> list[ToolCall]:
        """The tool calls that await approval. A plain interrupt appears as a call named "interrupt"."""
        return [call for interrupt in self.questions for call in interrupt.calls]

    @property
    def pending_approvals(self) -> list[ToolCall]:
        """The calls in `pending`, without the plain interrupts, which ask for a value."""
        return [
            call for interrupt in self.questions if not interrupt.expects_value for call in interrupt.calls
        ]

    @property
    def input_interrupt(self) -> PendingInterrupt | None:
        """The first plain interrupt, which typed text would answer, or None."""
        return next((interrupt for interrupt in self.questions if interrupt.expects_value), None)

    @property
    def unfinished(self) -> bool:
        """Whether a failure, crash, cancellation or breakpoint left work that needs no answer to resume."""
        if self.next:
            return len(self.next) > len(self.questions)
        if self.step and self.step.is_traced:  # a user graph may finish without a reply
            return False
        return bool(self.messages) and self.messages[-1].type == "human"

    @property
    def values(self) -> dict[str, Any]:
        """The value of every channel, including `messages` and `window` unless they are empty."""
        message_channels = {"messages": self.messages, "window": self.stored_window}
        return {name: messages for name, messages in message_channels.items() if messages} | dict(self.state)

    @property
    def stop(self) -> RunStop | None:
        """Why a user graph's run stopped at this tip, or None if it finished or only raised interrupts."""
        last_event = self._trace_events[-1] if self._trace_events and self.is_tip else None
        return last_event if isinstance(last_event, RunStop) else None

    def get_interrupt_node_path(self, interrupt: PendingInterrupt) -> str:
        """Return the path of the node that raised `interrupt`, such as "subgraph > node".

        If the trace does not record the interrupt, the result lists the pending nodes.
        """
        attempts = walk_attempts([event for event in self._trace_events if isinstance(event, TaskAttempt)])
        paths = (
            " > ".join(node_path) for node_path, attempt in attempts if interrupt.id in attempt.interrupts
        )
        return next(paths, ", ".join(dict.fromkeys(self.next)))

    @cached_property
    def _trace_events(self) -> list[TraceEvent]:
        return self.load_trace_events()

    @cached_property
    def queued(self) -> list[QueuedPrompt]:
        """The prompts that a rebase which stopped at this tip has not yet replayed."""
        return (
            self.load_queued_prompts() if self.step and self.step.queue_checkpoint_id and self.is_tip else []
        )

    @cached_property
    def is_tip(self) -> bool:
        """Whether the checkpoint has no children. Running from any other checkpoint is a replay."""
        return self.load_is_tip()

    @property
    def recorded_settings(self) -> dict[str, Any]:
        """The built-in graph's `settings` channel, or an empty dict for a user graph."""
        return (self.state.get("settings") or {}) if self.profile.uses_thread_settings else {}

    @property
    def stored_marks(self) -> Mapping[str, str]:
        """The marks in this checkpoint's state, which may predate a change on another branch."""
        return self.recorded_settings.get("marks") or {}

    @cached_property
    def marks(self) -> Mapping[str, str]:
        """The mark, "pinned" or "left out", of each marked message, by message ID."""
        if not self.profile.has_window:
            return {}
        return self.left_out_versions.resolve_marks(self.stored_marks, self.messages.select_by_ids)

    @property
    def last_prompt_position(self) -> int | None:
        """The position of the last user message, or None if there is none."""
        position = find_turn_start(self.messages, len(self.messages) - 1)
        return position if self.messages and self.messages[position].type == "human" else None

    def stale(self, position: int) -> Diff | None:
        """Return the changes to the messages that the reply at `position` was generated from.

        Args:
            position: The reply's position. A negative value counts from the end.

        Returns:
            A diff of the messages in the reply's request that have since been edited or removed. None if
            there are no such messages, or if the message is not a reply.

        Raises:
            IndexError: There is no message at `position`.
        """
        message_count = len(self.messages)
        if not -message_count <= position < message_count:
            raise IndexError(f"Position {position} is out of range for {message_count} messages.")
        return self.stale_reply_detector.get_request_diff(position % message_count)

    def list_prompts_from(self, position: int) -> list[int]:
        """Return the positions of the user messages at or after `position`."""
        return [
            index for index in range(position, len(self.messages)) if self.messages[index].type == "human"
        ]

    def list_prompts_after(self, earlier_snapshot: Snapshot) -> list[int]:
        """Return the positions of the prompts after the last message shared with `earlier_snapshot`."""
        earlier_ids = set(fill_missing_ids(earlier_snapshot.messages.ids, self.thread))
        message_ids = fill_missing_ids(self.messages.ids, self.thread)
        return self.list_prompts_from(
            next(
                (
                    position + 1
                    for position in range(len(message_ids) - 1, -1, -1)
                    if message_ids[position] in earlier_ids
                ),
                0,
            )
        )

    def match_pending_calls(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Return the `calls` that are also pending here, with the IDs that they have in this snapshot.

        Calls are matched by name and arguments, because a fork gives interrupts new IDs.
        """
        unmatched_calls, matches = list(calls), []
        # A call whose ID is unchanged is matched first.
        pending_calls = sorted(
            self.pending, key=lambda call: all(call.id != candidate.id for candidate in calls)
        )
        for call in pending_calls:
            if match := next(
                (
                    candidate
                    for candidate in unmatched_calls
                    if (candidate.name, candidate.args) == (call.name, call.args)
                ),
                None,
            ):
                unmatched_calls.remove(match)
                matches.append(replace(match, id=call.id))
        return matches

    @property
    def window(self) -> frozenset[int]:
        """The positions of the messages in the model's context. For a user graph, all positions."""
        return self._request_and_positions[1]

    @property
    def request(self) -> Request:
        """The request that the context policy builds at this checkpoint. It is empty for a user graph."""
        return self._request_and_positions[0]

    @property
    def trimmed_count(self) -> int:
        """The number of messages before `window_start` that are not in `window`."""
        start = self.window_start or 0
        return start - sum(position < start for position in self.window)

    @cached_property
    def window_start(self) -> int | None:
        """The position of the window's first recent message, or None if no earlier message is excluded."""
        recent_positions = set(self._window_positions) if self.profile.has_window else ()
        start = min(
            (
                position
                for position in self.window
                if position in recent_positions and self.messages[position].type != "system"
            ),
            default=0,
        )
        return start if start > sum(position < start for position in self.window) else None

    @property
    def summary(self) -> str:
        """The text of the summary of the trimmed messages, or "" if there is none."""
        return str((self.state.get("summary") or {}).get("text", "")) if self.profile.has_window else ""

    def with_partial_reply(self) -> Snapshot:
        """Return a snapshot whose transcript ends with the partially streamed reply, if there is one.

        A user graph's snapshot is returned unchanged, because its streamed text need not be a reply.
        """
        if not (self.partial_replies and self.profile.streams_single_reply):
            return self
        _, message_id, text = self.partial_replies[-1]
        reply = Message.from_fields(self.build_incomplete_reply_fields(message_id, text))
        earlier_messages = (
            self.messages[:-1] if self.messages and self.messages[-1].id == message_id else self.messages
        )
        return replace(self, messages=earlier_messages.with_appended(reply), partial_replies=[])

    def build_incomplete_reply_fields(self, message_id: str, streamed_text: str) -> dict[str, Any]:
        """Return the message fields of an incomplete reply with the ID `message_id` and `streamed_text`.

        If the last message has that ID, the reply was continuing it, and `streamed_text` is appended to the
        last message's text.
        """
        model = self.recorded_settings.get("model")
        input_ranges = compute_input_ranges(self.request, self.window, get_summarized_count(self.state))
        metadata = {"cut_short": True, "model_name": model, "given": input_ranges}
        fields: dict[str, Any] = {
            "type": "ai",
            "id": message_id,
            "content": streamed_text,
            "response_metadata": metadata,
        }
        if self.messages and (last_message := self.messages[-1]).id == message_id:
            fields["content"] = last_message.content + streamed_text
            fields["response_metadata"] = {**last_message.metadata, **metadata}
            fields["usage_metadata"] = last_message.stored_fields.get("usage_metadata")
            fields["additional_kwargs"] = (
                {"reasoning_content": last_message.reasoning} if last_message.reasoning else {}
            )
        return fields

    def with_draft(self, draft: str) -> Snapshot:
        """Return a preview of the state after `draft` is sent as a prompt. Nothing is stored."""
        prompt = Message.from_fields({"type": "human", "id": "draft", "content": draft})
        snapshot = self._with_next_conditions() if self.profile.has_window else self
        state = {**snapshot.state, "results": [], "recalled": []}
        return replace(snapshot, messages=self.messages.with_appended(prompt), state=state)

    def next_request(self, draft: str = "") -> Request:
        """Return the request that the built-in graph would send next, without calling the model.

        Retrieval sources are not searched for a new prompt, so their passages are not included.

        Args:
            draft: The text of the next prompt. If it is empty, the request is the one that resumes an
                unfinished turn, or else has a placeholder prompt.

        Returns:
            The request, with its `system` text, `messages` and `notes`. It is empty for a user graph.
        """
        is_resume = self.unfinished and not draft
        preview = (
            self._with_next_conditions() if is_resume else self.with_draft(draft or "(your next message)")
        )
        if (
            (draft or is_resume)
            and self.profile.has_window
            and self.next_conditions.settings.memory
            and not preview.state.get("recalled")
        ):
            preview = replace(preview, state={**preview.state, "recalled": preview.find_recalled_spans()})
        return preview.request

    def find_recalled_spans(self, listener: Listener = ignore_event) -> list[RecalledSpan]:
        """Return excerpts of the messages outside `window` that are relevant to the last prompt.

        `listener` receives the search's progress events.
        """
        if self.last_prompt_position is None:
            return []
        prompt_text = self.messages[self.last_prompt_position].content
        token_budget = self.conditions.policy.memory_token_budget
        return recall_messages(self.messages, self.window, self.marks, prompt_text, token_budget, listener)

    @cached_property
    def _window_positions(self) -> list[int]:
        """The positions of the messages that the `window` channel has after the next `trim` step."""
        stored_limits = WindowSpec.from_settings(self.recorded_settings)
        return self.conditions.policy.select_window(self.messages, self.stored_window, stored_limits)

    @cached_property
    def _request_and_positions(self) -> tuple[Request, frozenset[int]]:
        """The request at this checkpoint, and the positions of its messages."""
        messages = self.messages
        if not self.profile.has_window:
            return Request("", []), frozenset(range(len(messages)))
        conversation = build_conversation_state(messages, messages.find_position, self._get_request_state())
        window = {position: messages[position] for position in self._window_positions}
        request = self.conditions.policy.build_request(conversation, list(window.values()))
        return request, find_visible_positions(
            conversation, window, request, include_pending_calls="tools" in self.next
        )

    def _get_request_state(self) -> dict[str, Any]:
        """Return the state with the current marks, and without a summary that they make outdated."""
        state = {**self.state, "settings": {**self.recorded_settings, "marks": self.marks}}
        if summary := state.get("summary"):
            stored_left_out_ids, current_left_out_ids = (
                {message_id for message_id, mark in marks.items() if mark == LEFT_OUT}
                for marks in (self.stored_marks, self.marks)
            )
            positions = map(self.messages.find_position, stored_left_out_ids ^ current_left_out_ids)
            if any(position is not None and position < summary["covers"] for position in positions):
                state["summary"] = None
        return state

    def _with_next_conditions(self) -> Snapshot:
        """Return this snapshot under `next_conditions`, without the summary if they disable summaries."""
        summary = self.state.get("summary") if self.next_conditions.settings.summary else None
        return replace(self, conditions=self.next_conditions, state={**self.state, "summary": summary})

    def to_state_json(self) -> dict[str, Any]:
        """Return the channel values, pending nodes, interrupts and stop reason as JSON data."""
        return {
            "thread": self.thread,
            "checkpoint": self.checkpoint,
            "next": list(self.next),
            "values": to_json_data(self.values),
            "interrupts": [
                {
                    "id": interrupt.id,
                    "node": self.get_interrupt_node_path(interrupt),
                    "value": to_json_data(interrupt.value),
                }
                for interrupt in self.questions
            ],
            "stop": self.stop and self.stop._asdict(),
        }

    def to_json(self, positions: Iterable[int] | None = None) -> dict[str, Any]:
        """Return the transcript and the pending work as JSON data.

        Args:
            positions: The positions of the messages to include. The default is all messages.
        """

        def serialize_message(position: int) -> dict[str, Any]:
            message = self.messages[position]
            stale_field = {"stale": bool(self.stale(position))} if message.type == "ai" else {}
            return message.to_json() | {"in_window": position in self.window} | stale_field

        selected_positions = range(len(self.messages)) if positions is None else positions
        return {
            "thread": self.thread,
            "checkpoint": self.checkpoint,
            "messages": list(map(serialize_message, selected_positions)),
            "pending": [call.to_json() for call in self.pending],
            "unfinished": self.unfinished,
            "next": list(self.next),
            "queued": len(self.queued),
        }
