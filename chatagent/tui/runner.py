"""Queues actions for the engine, and applies the engine's events to the UI 20 times per second."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import groupby
from typing import Protocol

from textual.timer import Timer

from chatagent.errors import ChatError, StorageError
from chatagent.events import Answered, Asked, Notice, Progress, Running, Saved, Token
from chatagent.history.snapshot import Snapshot
from chatagent.presentation.markdown.streaming import StreamingMarkdown
from chatagent.presentation.spans import Span
from chatagent.records import PartialReply
from chatagent.text import escape_controls
from chatagent.tui.engine import ActionOutcome
from chatagent.tui.session import ActionRequest, Session
from chatagent.tui.widgets.editor import Editor
from chatagent.tui.widgets.transcript import StreamingReply, TranscriptPane
lazy from chatagent.tui.widgets.comparison import ComparePane

FRAME_SECONDS = 0.05


class RunnerHost(Protocol):
    """The members of `AppShell` that `ActionRunner` uses. `AppShell` documents them."""

    @property
    def transcript(self) -> TranscriptPane: ...
    @property
    def prompt(self) -> Editor: ...
    @property
    def compare_pane(self) -> ComparePane | None: ...

    def reload_snapshot(self, *, include_sidebars: bool) -> None: ...
    def draw_bars(self) -> None: ...
    def draw_graph(self) -> None: ...
    def save_draft(self) -> None: ...
    def report_errors(self) -> AbstractContextManager[None]: ...
    def set_interval(self, interval: float, callback: Callable[[], None]) -> Timer: ...


class ActionRunner:
    """Runs the session's queued actions in order, and applies their events to the session and widgets."""

    def __init__(self, app: RunnerHost, session: Session) -> None:
        self._app, self._session = app, session
        # Keyed by message ID. The built-in graph has a single, unlabelled stream with the key "".
        self._streams: dict[str, StreamingReply] = {}
        self._timer: Timer | None = None
        self._needs_reload = False
        self._unsaved_tokens: list[Token] = []
        self._last_checkpoint_id: str | None = None  # The last checkpoint that the running action saved.

    @property
    def visible_streams(self) -> dict[str, StreamingReply] | None:
        """The streaming replies by message ID, or None if none belongs below the displayed transcript."""
        action = self._session.running_action
        return (
            self._streams
            if action
            and action.is_streaming
            and not self._session.viewed_checkpoint_id
            and (action.is_saved or action.is_send or self._streams)
            else None
        )

    def add_pending_prompt(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` plus any sent but unsaved prompt, so that it shows while LangGraph loads."""
        action = self._session.running_action
        return (
            snapshot.with_draft(action.text)
            if action and action.is_send and action.text and not action.is_saved
            else snapshot
        )

    def submit_action(self, action: ActionRequest) -> None:
        """Queue `action`, and start it if no other action is running.

        Raises:
            ChatError: A reply is streaming and `action` does not send a prompt. The action's text is restored
                to the prompt input.
        """
        session = self._session
        if session.action_queue and session.action_queue[0].is_streaming and not action.is_send:
            self._restore_input(action)
            raise ChatError("A reply is streaming.", "Wait for it to finish, or press Esc to cancel.")
        session.unsaved.retry_save()
        session.action_queue.append(action)
        session.status_lines, session.error = [], None
        if len(session.action_queue) == 1:
            self._start_next_action()
        # Defer the redraw to the next frame, so that it does not compete with the engine for the CPU.
        self._needs_reload = True

    def drain_events(self) -> None:
        """Apply all queued engine events to the session, then redraw the affected widgets once."""
        app, session = self._app, self._session
        events, tokens, bars_changed = session.engine.events, [], False
        nodes_changed, changed_entries = False, []
        while events and session.action_queue:
            event, action = events.popleft(), session.action_queue[0]
            if (
                action.comparison
                and not isinstance(event, ActionOutcome | Notice)
                and (entry := action.comparison.apply_event(event))
            ):
                changed_entries.append(entry)
                self._needs_reload |= isinstance(event, Asked | Answered)
            elif isinstance(event, Token):
                tokens.append(event)
                self._unsaved_tokens.append(event)
                if session.progress and not session.progress.is_persistent:
                    session.progress, bars_changed = None, True
            elif isinstance(event, Saved):
                tokens, self._streams, app.transcript.streamed_reasoning = [], {}, ""
                self._unsaved_tokens, self._last_checkpoint_id = [], event.checkpoint
                if not action.is_saved and session.running_action:
                    session.needs_file_check |= bool(session.viewed_checkpoint_id)
                    session.viewed_checkpoint_id = None
                    app.transcript.is_following |= action.is_streaming
                session.mark_saved()
                self._needs_reload = True
            elif isinstance(event, Running):
                session.running_nodes, nodes_changed = event.tasks, True
            elif isinstance(event, Progress):
                session.progress, bars_changed = event, True
            elif isinstance(event, Notice):
                session.status_lines = [
                    *session.status_lines[-3:],
                    [Span(escape_controls(event.text), "warning")],
                ]
                bars_changed = True
            elif isinstance(event, ActionOutcome):
                tokens = []
                self._finish_action(event)
        self._append_tokens(tokens)
        if self._needs_reload or (tokens and app.transcript.streams is not self.visible_streams):
            self._needs_reload = False
            app.reload_snapshot(include_sidebars=not session.running_action)
        elif bars_changed:
            app.draw_bars()
        if changed_entries and app.compare_pane:
            app.compare_pane.redraw_entries(changed_entries)
        if nodes_changed:
            app.draw_graph()
        if tokens:
            app.transcript.refresh_streams("".join(token.reasoning for token in tokens))

    def _append_tokens(self, tokens: list[Token]) -> None:
        """Append the text of `tokens` to each message's stream, creating streams as needed."""
        is_labelled = not self._session.profile.streams_single_reply
        for message_id, group in groupby(tokens, lambda token: token.message * is_labelled):
            message_tokens = list(group)
            if text := "".join(token.text for token in message_tokens):
                label = (message_tokens[0].speaker or message_tokens[0].node) * is_labelled
                self._streams.setdefault(
                    message_id, StreamingReply(label, StreamingMarkdown())
                ).markdown.append(text)

    def _start_next_action(self) -> None:
        action = self._session.action_queue[0]
        self._streams, self._last_checkpoint_id, self._session.comparison = {}, None, action.comparison
        self._session.engine.start_action(action.thread_id, action.operation, runs_graph=action.runs_graph)
        self._timer = self._timer or self._app.set_interval(FRAME_SECONDS, self.drain_events)

    def _finish_action(self, outcome: ActionOutcome) -> None:
        """Dequeue the finished action, call its callback, and start the next. An error clears the queue."""
        app, session = self._app, self._session
        action = session.action_queue.pop(0)
        # Evaluated before `on_success`, because an action that the callback submits to an empty queue starts
        # immediately.
        should_start_next = bool(session.action_queue) and not outcome.error
        session.progress, session.error, self._needs_reload = None, outcome.error, True
        session.running_nodes = ()
        if session.outdated_file_count or not action.is_send:
            session.outdated_file_count, session.needs_file_check = 0, True
        with suppress(StorageError):
            # Acknowledge the engine's own writes, so that the poller does not reload a second time.
            session.detect_external_writes()
        unsaved_tokens, self._unsaved_tokens = self._unsaved_tokens, []
        if isinstance(outcome.error, StorageError) and (
            text := "".join(token.text for token in unsaved_tokens)
        ):
            reply_key = action.thread_id, self._last_checkpoint_id
            # The action saved no checkpoint, so the reply follows the head.
            if reply_key[1] is None and session.history.id == action.thread_id:
                reply_key = action.thread_id, session.snapshot.checkpoint
            session.unsaved.replies[reply_key] = PartialReply(
                unsaved_tokens[-1].node, unsaved_tokens[-1].message, text
            )
        if outcome.error:
            for failed_action in reversed([action, *session.action_queue]):
                self._restore_input(failed_action)
            session.action_queue.clear()
            action.on_error(outcome.error)
        else:
            with app.report_errors():
                session.update_settings()
                action.on_success(outcome.result)
        app.save_draft()
        if session.action_queue and should_start_next:
            self._start_next_action()
        elif self._timer and not session.action_queue:
            self._timer.stop()
            self._timer = None

    def _restore_input(self, action: ActionRequest) -> None:
        """Restore an unsaved `action`'s text and attachments to the prompt input, if its thread is open."""
        app = self._app
        if action.text and not action.is_saved and action.thread_id == self._session.history.id:
            app.prompt.set_text("\n\n".join(filter(None, [action.text, app.prompt.text])))
            self._session.attachments += action.attachments
