"""The TUI's state: the open thread, the viewed checkpoint and the action queue. It does no rendering."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chatagent.api.chat import Chat
from chatagent.api.drafts import Draft
from chatagent.config.settings import Settings
from chatagent.errors import ChatError, StorageError
from chatagent.events import Progress, Saved
from chatagent.graph_profile import GraphProfile
from chatagent.history.snapshot import Snapshot
from chatagent.presentation.spans import Line
from chatagent.reducers import deep_merge
from chatagent.storage.catalog import generate_thread_id
from chatagent.tui.engine import Engine
from chatagent.tui.unsaved_text import UnsavedText

if TYPE_CHECKING:  # `dataclass` evaluates annotations, which would resolve a lazy import at start-up
    from chatagent.tui.widgets.comparison import ComparisonState


@dataclass
class ActionRequest:
    """A running or queued action. The callbacks run on the UI thread.

    Attributes:
        thread_id: The thread to act on.
        operation: Called on the engine's thread with the `Thread`, or a `History` if `runs_graph` is false.
        runs_graph: Whether `operation` needs LangGraph and the graph to be loaded.
        is_streaming: Whether the action streams a reply.
        on_success: Called with the result of `operation`.
        text: The text that the user typed. It is restored to the prompt input if the action fails before
            saving a checkpoint.
        is_send: Whether the action sends `text` as a prompt. Only such actions can queue behind a streaming
            reply.
        attachments: The files sent with `text`, and restored with it.
        is_saved: Whether the action has saved a checkpoint.
        on_saved: Called when the action saves its first checkpoint.
        on_error: Called with the error if `operation` fails.
        comparison: The state that receives the action's events, if the action compares models.
    """

    thread_id: str
    operation: Callable[[Any], Any]
    runs_graph: bool = True
    is_streaming: bool = False
    on_success: Callable[[Any], object] = lambda result: None
    text: str = ""
    is_send: bool = False
    attachments: list[Path] = field(default_factory=list)
    is_saved: bool = False
    on_saved: Callable[[], object] = lambda: None
    on_error: Callable[[ChatError], object] = lambda error: None
    comparison: ComparisonState | None = None


class Session:
    """The state that the widgets display and the commands modify.

    Attributes:
        chat: The UI thread's `Chat`. Actions use `engine.chat`.
        history: The open thread.
        snapshot: The displayed state of the open thread.
        viewed_checkpoint_id: The displayed checkpoint, or None if the head is displayed.
        action_queue: The running action, followed by the queued actions.
        running_nodes: The path of each node that is running in a user graph.
        initial_settings: The setting overrides that new threads start with.
        graph_input: Additional input values that a user graph receives with the next prompt.
        attachments: The files to send with the next prompt.
        comparison: The last model comparison, until it is closed or another action starts.
        last_compared: The models and presets of the last comparison.
        outdated_file_count: The number of workspace files that differ from their versions at the head.
        needs_file_check: Whether the poller must recompute `outdated_file_count`.
    """

    def __init__(
        self,
        open_chat: Callable[[], Chat],
        thread: str | None,
        initial_settings: dict[str, Any],
        on_finished: Callable[[], object],
        graph_input: Any = None,
    ) -> None:
        self.chat = open_chat()
        self.engine = Engine(open_chat, on_finished)
        self.graph_options = self.engine.chat.options
        self.running_nodes: tuple[tuple[str, ...], ...] = ()
        self._initial_graph_input = graph_input or {}
        self.default_model = self.chat.config.model
        self.action_queue: list[ActionRequest] = []
        self.attachments: list[Path] = []
        self.status_lines: list[Line] = []
        self.drafts: dict[str, Draft] = {}
        self.unsaved = UnsavedText(self.chat.store.catalog)
        self.error: ChatError | None = None
        self.comparison: ComparisonState | None = None
        self.last_compared: list[str] = []
        self.progress: Progress | None = None
        self._external_write_version = self.chat.store.get_data_version()
        last_thread_id = self.chat.store.catalog.get_last_used_id()
        self.initial_settings = dict(initial_settings)
        self.open_thread(self.chat.resolve_thread_id(thread, create=True) if thread else last_thread_id)
        if initial_settings:
            self.update_settings(**initial_settings)
            self.load_snapshot()

    @property
    def running_action(self) -> ActionRequest | None:
        """The running action, or None if there is none or it belongs to another thread."""
        return (
            self.action_queue[0]
            if self.action_queue and self.action_queue[0].thread_id == self.history.id
            else None
        )

    @property
    def visible_comparison(self) -> ComparisonState | None:
        """The comparison that is displayed instead of the open thread's transcript, or None."""
        comparison = self.comparison
        if comparison and comparison.entries and comparison.thread_id == self.history.id:
            return comparison if self.running_action or not self.viewed_checkpoint_id else None
        return None

    @property
    def draft(self) -> Draft:
        """The stored draft of the open thread."""
        return self.drafts[self.history.id]

    @property
    def reference(self) -> str:
        """The displayed checkpoint's reference: its ID, or "@" for the head."""
        return self.viewed_checkpoint_id or "@"

    @property
    def overrides(self) -> dict[str, Any]:
        """The settings that an action must apply on top of the thread's stored settings."""
        # Passing a model also selects its server, so the default model is not applied to a thread that
        # already has a server.
        has_no_model = self.history.settings.model is None and self.history.view.metadata.server is None
        use_default = has_no_model and self.default_model
        return ({"model": self.default_model} if use_default else {}) | self._unsaved_settings

    @property
    def effective_settings(self) -> Settings:
        """The settings, including `overrides`, for a prompt sent from the displayed checkpoint."""
        return self.history.view.get_thread_settings_at(
            self.snapshot.step if self.viewed_checkpoint_id else None
        ).load_with_overrides(self.overrides)

    @property
    def model(self) -> str | None:
        """The spec or name of the model that the next prompt goes to, or None if no model is selected."""
        return self.effective_settings.model or self.chat.injected_model_name

    @property
    def profile(self) -> GraphProfile:
        """The capabilities of the graph that this session runs, whichever graph wrote the open thread."""
        return self.chat.profile

    @property
    def needs_model(self) -> bool:
        """Whether the user must select a model before sending a prompt."""
        return self.model is None and self.profile.uses_thread_settings and not self.chat.store.is_read_only

    def list_recent_models(self) -> list[str]:
        """Return the specs of the current, recently used and default models, in that order, deduplicated."""
        specs = [self.effective_settings.model, *self.chat.recent_models(), self.default_model]
        return list(dict.fromkeys(filter(None, specs)))

    def open_thread(self, thread_id: str | None) -> None:
        """Open `thread_id` at its head. None opens a new thread, which is stored once it has content."""
        self.history = self.chat.open_history(thread_id or generate_thread_id())
        self.drafts[self.history.id] = Draft(self.chat.store.catalog, self.history.id)
        self._unsaved_settings = (
            {} if thread_id else self.history.view.thread_settings.validate_overrides(self.initial_settings)
        )
        self.graph_input: dict[str, Any] = self._initial_graph_input
        self.viewed_checkpoint_id: str | None = None
        self.outdated_file_count = 0
        self.needs_file_check = True
        self._stored_snapshot: Snapshot | None = None
        self.status_lines, self.error = [], None
        self.load_snapshot()

    def load_snapshot(self) -> Snapshot:
        """Reload and return `snapshot`, falling back to the head if the viewed checkpoint no longer exists.

        Raises:
            StorageError: The database is unreadable. `snapshot` keeps the last state that was loaded.
        """
        try:
            self._stored_snapshot = stored_snapshot = self.history.view.load_stored_snapshot(
                self.reference, **({} if self.viewed_checkpoint_id else self.overrides)
            )
            # During an action, the transcript pane renders the streaming reply itself.
            self.snapshot = (
                replace(stored_snapshot, partial_replies=[])
                if self.running_action
                else self.unsaved.add_to_snapshot(stored_snapshot)
            )
        except StorageError:
            if self._stored_snapshot:  # Keep the last loaded snapshot, and add any unsaved reply.
                self.snapshot = self.unsaved.add_to_snapshot(self._stored_snapshot)
            raise
        except ChatError:
            if self.viewed_checkpoint_id is None:
                raise
            self.viewed_checkpoint_id = None  # The viewed checkpoint was pruned.
            return self.load_snapshot()
        if self.viewed_checkpoint_id and self.viewed_checkpoint_id == self.history.head:
            self.viewed_checkpoint_id = None
        return self.snapshot

    def update_settings(self, **settings: Any) -> None:
        """Validate `settings` and store them, or hold them as overrides until the thread exists."""
        changes = self.history.view.thread_settings.validate_overrides(settings, self.effective_settings)
        self._unsaved_settings = deep_merge(self._unsaved_settings, changes)
        if self._unsaved_settings and self.history.view.exists:
            self.history.configure(**self._unsaved_settings)
            self._unsaved_settings = {}

    def clear_graph_input(self) -> None:
        """Discard `graph_input`, once an action has saved it."""
        self.graph_input = {}

    def detect_external_writes(self) -> bool:
        """Return whether another connection, such as the engine's, has written since the last call."""
        previous_version = self._external_write_version
        self._external_write_version = self.chat.store.get_data_version()
        return previous_version != self._external_write_version

    def mark_saved(self) -> None:
        """Record that the running action saved a checkpoint.

        The first call for an action runs `on_saved` and removes the sent prompt from the stored draft.
        """
        action = self.action_queue[0]
        if not action.is_saved:
            with suppress(ChatError):  # The action continues, and reports a storage failure itself.
                action.on_saved()
                if action.is_send:
                    draft = self.drafts[action.thread_id]
                    draft.save_text(draft.text.removeprefix(action.text).lstrip("\n"))
        action.is_saved = True

    def close(self) -> None:
        """Stop the engine, retry writing any unsaved replies, and close the database."""
        self.engine.close()
        # The action saved a checkpoint after the UI stopped draining events.
        if any(isinstance(event, Saved) for event in self.engine.events):
            self.mark_saved()
        self.unsaved.retry_save()
        self.chat.close()
