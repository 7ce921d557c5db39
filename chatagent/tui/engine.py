"""Executes actions on a background thread with a separate `Chat`, so that the UI thread never blocks."""

import gc
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from chatagent.api.chat import Chat
from chatagent.api.history import History
from chatagent.debugger.graph_options import GraphOutline
from chatagent.errors import ChatError, describe_exception
from chatagent.events import Asked, Event, Saved


@dataclass(frozen=True)
class ActionOutcome:
    """The last event of an action: its return value, or the error that ended it."""

    result: Any = None
    error: ChatError | None = None


class Engine:
    """Runs one action at a time in the background, and queues its events for the UI thread.

    `on_finished` is called on the action's thread, after the `ActionOutcome` is queued.

    Attributes:
        chat: The engine's own `Chat`, with its own database connection.
        events: The events and outcomes that `ActionRunner` has not yet consumed.
        warmed_up: Set when the first warm-up ends, even if it fails.
        warm_up_error: A warm-up failure that is not yet displayed.
        outline: The nodes, channels and schemas of the user graph, once it has loaded.
        load_error: The error from the last attempt to load the user graph, if that attempt failed.
        load_count: The number of attempts to load the user graph, including failures.
    """

    def __init__(self, open_chat: Callable[[], Chat], on_finished: Callable[[], object]) -> None:
        self.chat = open_chat()
        self.events: deque[Event | ActionOutcome] = deque()
        self.warmed_up = threading.Event()
        self.warm_up_error: ChatError | None = None
        self.outline: GraphOutline | None = None
        self.load_error: ChatError | None = None
        self.load_count = 0
        self._reload_thread: threading.Thread | None = None
        self._on_finished = on_finished
        self._load_lock = threading.Lock()
        self._target: History | None = None
        self._action_thread: threading.Thread | None = None
        self._prefill_thread: threading.Thread | None = None
        self._is_cancelled = False

    def start_warm_up(self, thread_id: str, settings: dict[str, Any]) -> None:
        """Import LangGraph and load the graph, the conversation and the model on a background thread.

        Nothing is loaded for a read-only database, unless there is a user graph.
        """
        if self.chat.store.is_read_only and not self.chat.profile.is_traced:
            _tune_gc_after_startup()
            return

        def warm_up() -> None:
            try:
                with self._load_lock:
                    self._load_graph()
                    model = self.chat.open_thread(thread_id).warm_up(**settings)
                if model:
                    model.connection.load_blocking()
                    if not self._is_busy():
                        self.chat.open_thread(thread_id).start_prefill(**settings)
            except Exception as error:
                # Report an invalid graph or a missing API key early. Once an action has started, it reports
                # the error itself.
                if not self._action_thread:
                    self.warm_up_error = _to_chat_error(error)
            _tune_gc_after_startup()
            self.warmed_up.set()

        threading.Thread(target=warm_up, daemon=True).start()

    def start_prefill(self, thread_id: str, draft: str, settings: dict[str, Any]) -> bool:
        """Start prefilling the embedded model's cache with `draft`, and return whether the prefill started.

        No prefill starts before the warm-up ends, or while an action or another prefill is running.
        """

        def prefill_draft() -> None:
            with suppress(Exception):  # Prefill is only an optimization; the turn itself reports any error.
                if job := self.chat.open_thread(thread_id).start_prefill(draft, **settings):
                    job.result()

        if (
            not self.warmed_up.is_set()
            or self._is_busy()
            or (self._prefill_thread and self._prefill_thread.is_alive())
        ):
            return False
        self._prefill_thread = threading.Thread(target=prefill_draft, daemon=True)
        self._prefill_thread.start()
        return True

    def reload_graph_if_changed(self) -> None:
        """Reload the user graph on a background thread if its files changed and no action is running."""

        def reload_graph() -> None:
            with suppress(ChatError), self._load_lock:
                if not self._is_busy():
                    self._load_graph()

        if self.warmed_up.is_set() and not (self._reload_thread and self._reload_thread.is_alive()):
            self._reload_thread = threading.Thread(target=reload_graph, daemon=True)
            self._reload_thread.start()

    def call_with_load_lock[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function` under the lock that serializes imports, for a worker that imports LangGraph."""
        with self._load_lock:
            return function(*arguments)

    def start_action(self, thread_id: str, action: Callable[[Any], Any], *, runs_graph: bool) -> None:
        """Run `action` on a background thread, then append its `ActionOutcome` to `events`.

        `action` receives the `Thread` for `thread_id` if `runs_graph` is true. Otherwise it receives a
        `History`, which does not wait for LangGraph to load.
        """

        def run_action() -> None:
            try:
                if runs_graph:
                    # Two threads that import the same package can each see it partially initialized.
                    with self._load_lock:
                        self._load_graph()
                        self._open_target(thread_id, runs_graph)
                else:
                    self._open_target(thread_id, runs_graph)
                outcome = ActionOutcome(action(self._target))
            except Exception as error:
                outcome = ActionOutcome(error=_to_chat_error(error))
            self.events.append(outcome)
            self._on_finished()

        self._is_cancelled = False
        self._action_thread = threading.Thread(target=run_action, daemon=True)
        self._action_thread.start()

    def cancel_action(self, run_id: str | None = None) -> None:
        """Cancel the running action or, with `run_id`, only that run of a comparison."""
        self._is_cancelled |= run_id is None
        if self._target:
            self._target.cancel(run_id)

    def close(self) -> None:
        """Cancel the running action, allow it 15 seconds to save its partial reply, and close `chat`."""
        self.cancel_action()
        if self._action_thread:
            self._action_thread.join(timeout=15)
        self.chat.close()

    def _is_busy(self) -> bool:
        return self._action_thread is not None and self._action_thread.is_alive()

    def _load_graph(self) -> None:
        """Load the user graph if it changed. Raise `load_error` only if no earlier version loaded."""
        if not self.chat.profile.is_traced:
            return
        try:
            if self.chat.reload_graph():
                self.outline, self.load_error = self.chat.adapter.outline, None
                self.load_count += 1
        except ChatError as error:
            self.load_error = error
            self.load_count += 1
        if self.outline is None and self.load_error:
            raise self.load_error

    def _open_target(self, thread_id: str, runs_graph: bool) -> None:
        """Point `_target` at `thread_id`. A suitable open object is reused, to keep its checkpoint cache."""
        is_open = self._target is not None and self._target.id == thread_id
        if not is_open or (runs_graph and type(self._target) is History):
            open_thread = self.chat.open_thread if runs_graph else self.chat.open_history
            self._target = open_thread(thread_id, self._enqueue_event)

    def _enqueue_event(self, event: Event) -> None:
        self.events.append(event)
        if self._is_cancelled and self._target and isinstance(event, Saved | Asked):
            self._target.cancel()  # The cancellation was requested before the action started.


@cache
def _tune_gc_after_startup() -> None:
    gc.freeze()  # Imported modules are never freed, so collections can skip them.
    gc.set_threshold(5000, 2, 2)  # Collect often: every line that Textual renders is a reference cycle.


def _to_chat_error(error: Exception) -> ChatError:
    return error if isinstance(error, ChatError) else ChatError(describe_exception(error))
