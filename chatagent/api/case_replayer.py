"""Replaying the recorded actions of a case through the `Thread` API, one turn at a time."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Protocol, Self

from chatagent.api.thread import Thread
from chatagent.config.settings import Config
from chatagent.debugger.cases.approvals import is_approval
from chatagent.debugger.cases.case_file import Case, get_action_name
from chatagent.debugger.cases.generated_values import GeneratedValues
from chatagent.debugger.cases.normalization import CaseNormalizer
from chatagent.debugger.cases.outcome import OUTCOME_KEYS, CaseTurn, build_outcome, omit_channels
from chatagent.debugger.cases.playback import Playback
from chatagent.debugger.cases.recorder import NODE_RUNNING_ACTIONS
from chatagent.debugger.cases.text_mapper import TextMapper
from chatagent.debugger.context_mask import ContextMask
from chatagent.debugger.graph_options import GraphOptions
from chatagent.errors import (
    EffectNotAllowed,
    GraphFailure,
    ModelFailure,
)
from chatagent.history.channel_values import mask_uuids_and_timestamps, to_json_data
from chatagent.history.trace import RunStop, TraceEvent
from chatagent.history.turn_trace import iter_branch_events
from chatagent.runtime.adapters.base import GraphAdapter
from chatagent.runtime.schemas import parse_messages
from chatagent.storage.protocols import WritableStore

# The only thread settings that a case file may apply.
_RECORDABLE_SETTINGS = {"system", "window", "window_step", "memory", "summary"}
_MAX_BREAKPOINTS_PER_TURN = 10_000  # a changed graph may loop through its own breakpoints forever
_DECLARED_BREAKPOINT_CAUSE = "It resumes at a breakpoint that the graph declares, which may guard an effect."


class ScratchChat(Protocol):
    """The part of `Chat` that a check uses. Importing `Chat` here would be circular."""

    config: Config
    options: GraphOptions
    store: WritableStore

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    @property
    def adapter(self) -> GraphAdapter:
        """The adapter of the graph that is checked."""

    def set_context_size(self, tokens: int | None, /) -> None:
        """Set the model's context size for threads that are opened later."""

    def open_thread(self, thread_id: str, /) -> Thread:
        """Return the thread `thread_id`."""


class CaseReplayer:
    """Replays the turns of `case`, in order, on one thread of `chat`.

    `overrides` are settings that replace the recorded ones. Unless `allow_effects` is set, no tool is allowed
    to run without approval.

    Attributes:
        turns: Each replayed turn with its new outcome, from which the case file can be rewritten.
        playback: The source of the recorded model replies.
        generated_values: The placeholders for values that differ between runs, such as UUIDs.
    """

    def __init__(
        self,
        chat: ScratchChat,
        case: Case,
        normalizer: CaseNormalizer,
        overrides: Mapping[str, Any],
        allow_effects: bool,
    ) -> None:
        self._chat, self.case, self._case_normalizer, self._overrides = chat, case, normalizer, overrides
        self._allow_effects, self._allowed_tools = allow_effects, chat.config.allow
        if not allow_effects:
            chat.config = replace(chat.config, allow=())
        self.generated_values = GeneratedValues(case.thread_id, case.id_aliases)
        mask_context = ContextMask(chat.options).mask_text

        def normalize_text(text: str) -> str:
            text = mask_context(text)
            return mask_uuids_and_timestamps(text) if case.version == 1 else text

        self._context_masker = TextMapper(normalize_text)
        self.playback = Playback(
            normalizer, lambda text: self.generated_values.mask_generated(normalize_text(text))
        )
        self.turns: list[CaseTurn] = []
        self._injected_breakpoints: set[str] = set()  # added to pause where the user paused
        self._thread: Thread | None = None
        self._has_context_size_override = chat.config.context is not None

    def replay_turn(self, recorded_turn: CaseTurn) -> CaseTurn:
        """Repeat the action of `recorded_turn`, and return the new outcome in the case's format version.

        Raises:
            EffectNotAllowed: The turn may repeat an effect, and `allow_effects` is not set.
        """
        if is_approval(recorded_turn):
            self._require_effects(
                "It answers an interrupt or approves a call, which may run an effect again."
            )
        elif (
            get_action_name(recorded_turn) == "resume"
            and self._thread
            and self._is_at_declared_breakpoint(self._thread)
        ):
            self._require_effects(_DECLARED_BREAKPOINT_CAUSE)
        action = {name: value for name, value in recorded_turn.items() if name not in OUTCOME_KEYS}
        self.generated_values.register_input(action)
        self.playback.load_turn(recorded_turn)
        thread = self._configure_thread(recorded_turn.get("settings", {}))
        runs_nodes = get_action_name(recorded_turn) in NODE_RUNNING_ACTIONS
        # A turn that ended with pending nodes, but with no interrupt or error, was stopped by the user.
        was_stopped = (
            runs_nodes
            and "next" in recorded_turn
            and not (recorded_turn.get("waits") or recorded_turn.get("error"))
        )
        self._chat.options.breakpoints = (
            self._filter_existing_nodes(recorded_turn["next"]) if was_stopped else []
        )
        self._injected_breakpoints.update(self._chat.options.breakpoints)
        events = self._run_and_collect_events(thread, partial(_perform_action, thread, recorded_turn))
        for _ in range(_MAX_BREAKPOINTS_PER_TURN):
            outcome = build_outcome(thread.view, events, thread.head or "", self._case_normalizer)
            if not (runs_nodes and _should_resume(recorded_turn, outcome, thread)):
                break
            if self._is_at_declared_breakpoint(thread):
                self._require_effects(_DECLARED_BREAKPOINT_CAUSE)
            events += self._run_and_collect_events(thread, partial(_resume_or_replay, thread))
        if (
            self._allowed_tools
            and not self._chat.adapter.profile.is_traced
            and not recorded_turn.get("waits")
        ):
            for call in thread.snapshot().pending_approvals:
                self._require_effects(f"It runs {call.name}, which has an effect.")
        if "state" not in recorded_turn:
            self.turns.append(action)
            return outcome
        turn_with_placeholders = self.generated_values.replace_in_turn(action | outcome)
        self.turns.append(omit_channels(turn_with_placeholders, self.case.ignored_channels))
        return outcome if self.case.version == 1 else turn_with_placeholders

    def mask_turn(self, turn: CaseTurn) -> CaseTurn:
        """Mask the context's values, which the state can hold, and in version 1 every UUID and timestamp."""
        return dict(self._context_masker.map_strings(turn))

    def _require_effects(self, cause: str) -> None:
        """Raise `EffectNotAllowed` with `cause`, unless `allow_effects` is set."""
        if not self._allow_effects:
            raise EffectNotAllowed(
                f"The check stopped at this turn. {cause}", "To continue, pass `allow_effects=True`."
            )

    def _is_at_declared_breakpoint(self, thread: Thread) -> bool:
        """Return whether the graph's own `interrupt_before` or `interrupt_after` may have paused `thread`."""
        snapshot = thread.snapshot()
        if self._chat.adapter.original_graph is None or not snapshot.next:
            return False
        # A subgraph that a node calls may be missing from `get_subgraphs`.
        stop = snapshot.stop
        is_unexpected = (
            stop and stop.why == "breakpoint" and not self._injected_breakpoints.issuperset(stop.where)
        )
        return self._declares_breakpoints or bool(is_unexpected)

    @cached_property
    def _declares_breakpoints(self) -> bool:
        """Whether the user graph or one of its subgraphs sets `interrupt_before` or `interrupt_after`."""
        root: Any = self._chat.adapter.original_graph
        graphs = [root, *(subgraph for _, subgraph in root.get_subgraphs(recurse=True))]
        return any(graph.interrupt_before_nodes or graph.interrupt_after_nodes for graph in graphs)

    def _run_and_collect_events(self, thread: Thread, action: Callable[[], object]) -> list[TraceEvent]:
        """Call `action`, and return the trace events that it added. A `ModelFailure` becomes an event."""
        view, start_id = thread.view, thread.head
        start_steps = list(islice(view.iter_ancestry(start_id), 1))
        earlier_event_count = sum(
            len(step_events) for _, step_events in iter_branch_events(view, start_steps)
        )
        failure_events = []
        try:
            action()
        except ModelFailure as error:
            failure_events = (
                [] if self._chat.adapter.profile.is_traced else [RunStop("failed", [], error.cause)]
            )
            if (
                isinstance(error, GraphFailure)
                and thread.head == start_id
                and not view.load_stored_snapshot().next
            ):
                raise  # the graph failed before any node ran
        steps = start_steps + view.list_steps_between(start_id or "", thread.head)
        events = [event for _, step_events in iter_branch_events(view, steps) for event in step_events]
        return [*events[earlier_event_count:], *failure_events]

    def _configure_thread(self, recorded_settings: Mapping[str, Any]) -> Thread:
        """Return the case's thread, with `recorded_settings` and then the caller's overrides applied."""
        if "context" in recorded_settings and not self._has_context_size_override:
            self._chat.set_context_size(recorded_settings["context"] or None)
            self._thread = None
        self._thread = self._thread or self._chat.open_thread(self.case.thread_id)
        if recorded_settings:
            thread_settings = {
                name: recorded_settings[name] for name in recorded_settings.keys() & _RECORDABLE_SETTINGS
            }
            self._thread.configure(**thread_settings | dict(self._overrides))
        return self._thread

    def _filter_existing_nodes(self, nodes: list[str]) -> list[str]:
        """Return the `nodes` that the graph still has. A removed node is reported as a changed route."""
        outline = self._chat.adapter.outline
        return [node for node in nodes if outline is None or node in outline.nodes]


def _should_resume(expected: CaseTurn, actual: CaseTurn, thread: Thread) -> bool:
    """Return whether `thread` is paused at a breakpoint that the recorded turn `expected` ran past."""
    if "next" not in actual or actual.get("error"):
        return False
    has_fewer_steps = len(actual.get("steps", ())) < len(expected.get("steps", ()))
    is_behind = has_fewer_steps or actual["next"] != expected.get("next")
    # In the recording, every task that ran in parallel with the interrupt had finished.
    if expected.get("waits") and not expected.get("breakpoint"):
        is_behind = True
    return is_behind and ((snapshot := thread.snapshot()).unfinished or snapshot.stop is not None)


def _resume_or_replay(thread: Thread) -> object:
    """Resume the unfinished step or, if there is none, replay the last prompt."""
    return thread.resume() if thread.snapshot().unfinished else thread.replay()


def _perform_action(thread: Thread, turn: CaseTurn) -> object:
    """Call the `Thread` method that repeats the user's action in the recorded `turn`."""
    value = deepcopy(turn[action_name := get_action_name(turn)])

    def get_messages() -> list[Any]:
        return list(to_json_data(thread.snapshot().messages))

    actions: dict[str, Callable[[], object]] = {
        # Pass a message object, because a string would answer a pending interrupt.
        "send": lambda: thread.send(parse_messages([value], ())[0], input=turn.get("input")),
        "run": lambda: thread.run(value),
        "resume": partial(_resume_or_replay, thread),
        "continue": thread.continue_reply,
        "answer": lambda: thread.answer_interrupts({1: value}),
        "answers": lambda: thread.answer_interrupts({int(index): answer for index, answer in value.items()}),
        "approve": lambda: thread.approve(value, args=turn.get("args")),
        "reject": lambda: thread.reject(value, reason=turn.get("reason", "")),
        "abandon": thread.abandon,
        "edit": lambda: thread.edit(value, str(turn["text"])),
        "remove": lambda: thread.set(
            "messages", [message for index, message in enumerate(get_messages(), 1) if index not in value]
        ),
        "add": lambda: thread.set("messages", [*get_messages(), *value]),
        "mark": lambda: thread.mark(value, turn["as"]),
        "set": lambda: thread.set(value, turn["value"], as_node=turn.get("as_node")),
    }
    return actions[action_name]()
