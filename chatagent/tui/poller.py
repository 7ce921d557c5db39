"""Periodic work that no event triggers: detecting external changes, and saving and prefilling the draft."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol

from chatagent.errors import ChatError, GraphFailure, StorageError
from chatagent.presentation.spans import Line, Span
from chatagent.tui.runner import RunnerHost
from chatagent.tui.session import Session

PREFILL_STEP_CHARACTERS = 20


class PollerHost(RunnerHost, Protocol):
    """The members of `AppShell` that `Poller` uses. `AppShell` documents them."""

    has_draft: bool
    is_draft_dirty: bool

    def redact_draft(self) -> None: ...
    def run_worker(self, work: Coroutine[Any, Any, None], *, group: str, exclusive: bool) -> object: ...
    def show_status(self, *lines: Line) -> None: ...


class Poller:
    """Polls the database, the user graph's source files, the workspace and the draft for changes."""

    def __init__(self, app: PollerHost, session: Session) -> None:
        self._app, self._session = app, session
        self._seen_load_count = 0
        self._is_database_unreachable = False
        self._prefilled_length: int | None = None

    def poll_changes(self) -> None:
        """Run every periodic check once. The database and workspace checks wait for the running action."""
        app, session = self._app, self._session
        if app.is_draft_dirty:
            app.save_draft()
        with suppress(StorageError):  # `_poll_database` reports storage errors.
            self._prefill_draft()
        if session.profile.is_traced:
            self._poll_graph_files()
        if warm_up_error := session.engine.warm_up_error:
            session.error, session.engine.warm_up_error = warm_up_error, None
            app.draw_bars()
        if not session.running_action:
            with app.report_errors():
                self._poll_database()
            if session.needs_file_check and session.chat.config.workspace and session.snapshot.step:
                session.needs_file_check = False
                app.run_worker(self._count_outdated_files(), group="files", exclusive=True)

    async def _count_outdated_files(self) -> None:
        """Count the workspace files that differ from their versions at the head, for the status line."""
        history = self._session.history
        with suppress(ChatError):  # The restore command reports the error if the user runs it.
            plan = await asyncio.to_thread(history.plan_to_restore)
            if history is self._session.history:
                self._session.outdated_file_count = sum(change.is_out_of_date for change in plan.changes)
                self._app.draw_bars()

    def _poll_database(self) -> None:
        """Retry unsaved replies, and reload after an external write or a recovery from a storage error."""
        app, session = self._app, self._session
        was_unreachable, self._is_database_unreachable = self._is_database_unreachable, True
        has_changed = session.detect_external_writes()
        self._is_database_unreachable = False
        if session.unsaved.retry_save() or was_unreachable:
            session.error, has_changed, app.is_draft_dirty = None, True, True
        if has_changed:
            session.needs_file_check = True
            app.redact_draft()
            app.reload_snapshot(include_sidebars=True)

    def _poll_graph_files(self) -> None:
        """Start reloading the user graph if it changed, and display the result of a finished load."""
        session, engine = self._session, self._session.engine
        engine.reload_graph_if_changed()
        if self._seen_load_count != engine.load_count:
            was_loaded, self._seen_load_count = self._seen_load_count, engine.load_count
            if isinstance(session.error, GraphFailure):
                session.error = None
            is_reloaded = was_loaded and not engine.load_error
            lines = [[Span("Reloaded the graph.", "added")]] if is_reloaded else []
            self._app.show_status(*lines)
            self._app.draw_graph()

    def _prefill_draft(self) -> None:
        """Prefill the embedded model with the draft when its length changes by `PREFILL_STEP_CHARACTERS`."""
        session = self._session
        if (
            not self._app.has_draft
            or session.viewed_checkpoint_id
            or not session.snapshot.next_conditions.settings.is_local
        ):
            self._prefilled_length = None
            return
        length = len(draft := self._app.prompt.text)
        is_due = (
            self._prefilled_length is None or abs(length - self._prefilled_length) >= PREFILL_STEP_CHARACTERS
        )
        if is_due and session.engine.start_prefill(session.history.id, draft, session.overrides):
            self._prefilled_length = length
