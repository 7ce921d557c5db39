"""The app's base class, which composes the panes and keeps them synchronized with the session."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.containers import Vertical
from textual.message import Message
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Static, TextArea
lazy import pyperclip

from chatagent.api.chat import Chat
from chatagent.errors import ChatError, StorageError, UsageError
from chatagent.presentation.palette import Palette
from chatagent.presentation.spans import Line, Span
from chatagent.text import escape_controls, pluralize
from chatagent.tui.commands.conditions import evaluate_conditions
from chatagent.tui.keymap import COMMANDS, COMMANDS_BY_NAME, TuiCommand, build_bindings
from chatagent.tui.layout import PaneLayout
from chatagent.tui.poller import Poller
from chatagent.tui.runner import ActionRunner
from chatagent.tui.session import Session
from chatagent.tui.themes import THEMES
from chatagent.tui.typing_guard import TypingGuard
from chatagent.tui.widgets import status_bars
from chatagent.tui.widgets.graph_pane import GraphPane
from chatagent.tui.widgets.panes import Bar, BarItem, InspectorPane, ThreadListPane, TimelinePane
from chatagent.tui.widgets.prompt import PromptInput
from chatagent.tui.widgets.tour import Tour
from chatagent.tui.widgets.transcript import TranscriptPane
lazy from chatagent.tui.widgets.comparison import ComparePane


class MainScreen(Screen[None]):
    """The chat screen, which holds the key bindings that apply in every pane."""

    BINDINGS = build_bindings("anywhere")
    AUTO_FOCUS = "PromptInput"


class AppShell(App[None]):
    """The widgets, session and drawing methods that command handlers operate on.

    `run_tui` documents the constructor's parameters. An unknown theme in the config raises `UsageError`.

    Attributes:
        compare_pane: The pane that replaces the transcript while a comparison is displayed.
        restart_target: The database and thread ID with which `run_tui` restarts the app after it exits.
        has_draft: Whether the prompt input contains text.
        is_draft_dirty: Whether the prompt input changed since the draft was last saved.
    """

    CSS_PATH = "app.tcss"
    TITLE = "chatagent"

    class ActionFinished(Message):
        """Posted from the engine's thread when an action ends, so that its outcome is applied immediately."""

    def __init__(
        self,
        open_chat: Callable[[], Chat],
        thread: str | None = None,
        settings: dict[str, Any] | None = None,
        show_tour: bool = False,
        graph_input: Any = None,
    ) -> None:
        super().__init__()
        self.session = Session(
            open_chat, thread, settings or {}, lambda: self.post_message(self.ActionFinished()), graph_input
        )
        self.runner = ActionRunner(self, self.session)
        self.tour = Tour() if show_tour else None
        for theme in THEMES:
            self.register_theme(theme)
        theme_name = self.session.chat.config.theme or THEMES[0].name
        if theme_name not in self.available_themes:
            raise UsageError(f"Unknown theme {theme_name!r}.", f"Known: {', '.join(self.available_themes)}.")
        self.theme = theme_name
        self._palettes: dict[str, Palette] = {}
        self.transcript = TranscriptPane(
            self.session.snapshot,
            lambda *arguments: self.session.history.view.get_version_number_and_count(*arguments),
        )
        self.prompt = PromptInput(status_bars.get_placeholder(self.session), self.list_palette_commands)
        self.timeline, self.thread_list, self.inspector = TimelinePane(), ThreadListPane(), InspectorPane()
        self.graph_pane = GraphPane()
        self.typing_guard = TypingGuard(self, super().on_event, partial(self.focus_pane, self.prompt))
        self.compare_pane: ComparePane | None = None
        self.restart_target: tuple[Path | str, str] | None = None
        self._header, self._footer, self._threads_title = Bar(id="header"), Bar(id="footer"), Bar()
        self._status_label, self._tour_label = Static(id="status"), Static(id="tour")
        self._mentioned_files = self.prompt.get_mentioned_files("")
        self._rendered_status: object = None
        self._rendered_title: object = [], None
        self.has_draft = self.is_draft_dirty = False

    def get_default_screen(self) -> Screen[None]:
        return MainScreen()

    def compose(self) -> ComposeResult:
        left = Vertical(self._threads_title, self.thread_list, id="left")
        titles = (Bar([BarItem([Span(title, "dim")])]) for title in ("Timeline", "Reducers"))
        graph_widgets = (
            [Bar([BarItem([Span("Graph", "dim")])]), self.graph_pane]
            if self.session.profile.is_traced
            else []
        )
        right = Vertical(
            *graph_widgets, next(titles), self.timeline, next(titles), self.inspector, id="right"
        )
        bottom_widgets = self._tour_label, self._status_label, self.prompt.suggestions.container, self.prompt
        middle = Vertical(self._header, self.transcript, *bottom_widgets, id="middle")
        self.panes = PaneLayout(left, middle, right, self.session.chat.config)
        self.panes.screen_width = self.size.width
        self._arrange_panes(None)
        yield self.panes
        yield self._footer

    def on_mount(self) -> None:
        """Restore the draft, draw the conversation and start polling. The sidebars are drawn later."""
        self.theme_changed_signal.subscribe(self, lambda _: self.draw_bars())
        self.prompt.set_text(self.session.draft.text)
        self.draw_panes(include_sidebars=False)
        self.set_interval(0.5, Poller(self, self.session).poll_changes)

    @property
    def palette(self) -> Palette:
        """The cached styles of the current theme."""
        if self.theme not in self._palettes:
            self._palettes[self.theme] = Palette(self.get_css_variables())
        return self._palettes[self.theme]

    @property
    def focus_scope(self) -> str:
        """The focused pane's scope: "input", "message", "compare", "timeline", "threads" or "graph"."""
        focused = self.screen_stack[0].focused if self.screen_stack else None
        scopes_by_pane: dict[Widget | None, str] = {
            self.transcript: "message",
            self.timeline: "timeline",
            self.thread_list: "threads",
            self.graph_pane: "graph",
        }
        is_answer = self.compare_pane and focused in self.compare_pane.answer_panes
        return "compare" if is_answer else scopes_by_pane.get(focused, "input")

    def can_run_command(self, name: str) -> bool:
        """Return whether the condition of the command `name` currently holds."""
        return COMMANDS_BY_NAME[name] in self.list_available_commands()

    def list_available_commands(self) -> list[TuiCommand]:
        """Return the commands whose conditions currently hold."""
        conditions = evaluate_conditions(
            self.session, bool(self.prompt.suggestions.items), bool(self.compare_pane)
        )
        return [command for command in COMMANDS if conditions[command.condition]]

    def list_palette_commands(self) -> list[TuiCommand]:
        """Return the available commands that the command palette and the slash command list show."""
        return [command for command in self.list_available_commands() if command.is_listed]

    def start_command(self, command: Callable[[Any], Any]) -> None:
        """Call the handler `command` with the app, and display any `ChatError`.

        An async handler runs in a Textual worker, where it can wait for a dialog.
        """

        async def await_command(coroutine: Any) -> None:
            with self.report_errors():
                await coroutine

        with self.report_errors():
            if inspect.iscoroutine(result := command(self)):
                self.run_worker(await_command(result))

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Catch a `ChatError` raised in the block, and display it in the status lines."""
        try:
            yield
        except ChatError as error:
            self.session.error = error
            self.draw_bars()

    def copy_to_clipboard(self, text: str) -> None:
        """Copy `text` to the clipboard, and confirm it in the status lines.

        Both the OSC 52 escape sequence and the system clipboard are used: the sequence works over SSH, but
        some terminals ignore it.
        """

        def copy_to_system_clipboard() -> None:
            with suppress(pyperclip.PyperclipException, OSError):
                pyperclip.copy(text)

        super().copy_to_clipboard(text)
        if not self.is_headless:
            self.run_worker(copy_to_system_clipboard, thread=True, exit_on_error=False)
        confirmation = [Span(f"Copied {pluralize(len(text), 'character')}.", "dim")]
        forget_hint = [Span(" X", "key"), Span(" forgets the text in every thread.", "dim")]
        self.show_status(
            confirmation
            + forget_hint * (self.focused is self.transcript and text == self.transcript.selected_text)
        )

    def show_status(self, *lines: Line) -> None:
        """Replace the status lines above the prompt input with `lines`."""
        self.session.status_lines = list(lines)
        self.draw_bars()

    def reload_snapshot(self, *, include_sidebars: bool = True) -> None:
        """Reload the session's snapshot from the database, and redraw the panes."""
        with self.report_errors():
            self.session.load_snapshot()
        self.draw_panes(include_sidebars=include_sidebars)

    def open_thread(self, thread_id: str | None, checkpoint_id: str | None = None) -> None:
        """Save the draft, then display `thread_id` (None for a new thread) at `checkpoint_id` or its head."""
        self.save_draft()
        session = self.session
        session.open_thread(thread_id)
        session.viewed_checkpoint_id, session.attachments = checkpoint_id, []
        with suppress(ChatError):  # Recording the use is optional: it fails on a read-only database.
            # A write would trigger the pending schema migration, and opening a thread must not.
            if not session.chat.store.db.is_migration_pending:
                session.chat.store.catalog.mark_used(session.history.id)
        self.prompt.set_text(session.unsaved.drafts.get(session.history.id, session.draft.text))
        self.transcript.is_following, self.timeline.marked_checkpoint_id = True, None
        self.timeline.reset_blocks(0)
        self.timeline.rows = []
        self.reload_snapshot()
        self.focus_pane(self.prompt)
        if not session.action_queue:
            session.engine.start_warm_up(session.history.id, session.overrides)

    def attach_mentioned_files(self, text: str) -> None:
        """Add the files of the `@path` mentions in `text` to the session's attachments.

        Raises:
            ChatError: A directory or glob matches too many files.
        """
        self.session.attachments = list(
            dict.fromkeys([*self.session.attachments, *self.prompt.consume_mentioned_files(text)])
        )

    def save_draft(self) -> None:
        """Store the prompt input's text as the thread's draft, unless the database is read-only.

        The draft includes prompts that are sent but not yet saved, so that a crash cannot lose them. If the
        write fails, the text stays in `session.unsaved`.
        """
        session = self.session
        unsaved_prompts = [
            action.text
            for action in session.action_queue
            if action.is_send and not action.is_saved and action.thread_id == session.history.id
        ]
        self.is_draft_dirty = False
        if session.chat.store.is_read_only:
            return
        with self.report_errors():
            self.redact_draft()
            text = session.unsaved.drafts[session.history.id] = "\n\n".join(
                filter(None, [*unsaved_prompts, self.prompt.text])
            )
            session.draft.save_text(text)
            del session.unsaved.drafts[session.history.id]

    def redact_draft(self) -> None:
        """Redact from the prompt input any text that `forget`, in any process, erased from the draft."""
        if (text := self.session.draft.redact_forgotten_text(self.prompt.text)) != self.prompt.text:
            self.prompt.set_text(text)

    def draw_panes(self, *, include_sidebars: bool = True) -> None:
        """Redraw the conversation, the bars, the graph and, with `include_sidebars`, the sidebars."""
        snapshot = self.runner.add_pending_prompt(self.session.snapshot)
        self._draw_comparison()
        self.transcript.streams = self.runner.visible_streams
        self.transcript.show_snapshot(snapshot, has_draft=self.has_draft and not self.session.running_action)
        self.draw_bars()
        if include_sidebars:
            self.draw_sidebars()
        else:
            self.draw_graph()

    def _draw_comparison(self) -> None:
        """Mount, replace or remove the comparison pane to match `session.visible_comparison`."""
        comparison = self.session.visible_comparison
        if comparison is not (self.compare_pane and self.compare_pane.comparison):
            if comparison or self.focus_scope == "compare":
                self.screen_stack[0].set_focus(self.prompt)
            if self.compare_pane:
                self.compare_pane.remove()
            self.compare_pane = ComparePane(comparison) if comparison else None
            self.transcript.display = not comparison
            if self.compare_pane:
                self.panes.middle.mount(self.compare_pane, after=self.transcript)
            self._arrange_panes(self.screen_stack[0].focused)

    def draw_bars(self) -> None:
        """Redraw the header, footer, status lines, tour, comparison headings and the input's border."""
        available_commands = self.list_available_commands()
        with suppress(StorageError):  # The status lines report the error; the header keeps its content.
            self._header.show_items(*status_bars.build_header(self.session))
        has_messages = bool(self.session.snapshot.messages)
        self._footer.show_items(
            *status_bars.build_footer(
                self.focus_scope, available_commands, has_messages, self.prompt.is_editing
            )
        )
        title = status_bars.build_input_title(
            self.transcript.snapshot, self.transcript.evicted_count, self.prompt.outer_size.width or 80
        )
        if (title, self.palette) != self._rendered_title:
            self._rendered_title = title, self.palette
            self.prompt.border_title = self.palette.to_text(title)
        if (placeholder := status_bars.get_placeholder(self.session)) != self.prompt.placeholder:
            self.prompt.placeholder = placeholder
        if self.compare_pane:
            self.compare_pane.draw_headings(
                None if self.session.running_action else self.session.snapshot.checkpoint
            )
        selected_position = (
            self.transcript.cursor
            if self.focus_scope == "message" and self.transcript.cursor < len(self.session.snapshot.messages)
            else None
        )
        status_content = (
            status_bars.build_status_lines(self.session, selected_position, self._mentioned_files),
            self.tour.build_lines() if self.tour else [],
            self.palette,
        )
        if status_content != self._rendered_status:  # Updating these labels triggers a layout pass.
            self._rendered_status = status_content
            for widget, lines in (
                (self._status_label, status_content[0]),
                (self._tour_label, status_content[1]),
            ):
                widget.update(Text("\n").join(map(self.palette.to_text, lines)))
                widget.display = bool(lines)

    def draw_sidebars(self) -> None:
        """Redraw the visible sidebars. The timeline loads in a worker."""
        session, filter_text = self.session, self.thread_list.filter_text
        if self.panes.left.container.display:
            catalog = session.chat.store.catalog
            self._threads_title.show_items(
                [BarItem([Span(f"Threads  {escape_controls(filter_text)}".rstrip(), "dim")])]
            )
            with self.report_errors():
                self.thread_list.show_threads(
                    catalog.count_threads(filter_text),
                    partial(catalog.list_threads, matching=filter_text),
                    session.history.id,
                )
        if self.panes.right.container.display:
            self.run_worker(self._draw_timeline, group="timeline", exclusive=True)  # type: ignore[arg-type]
        self.draw_graph()

    def draw_graph(self) -> None:
        """Redraw the graph pane, if a user graph is in use and its sidebar is visible."""
        if self.session.profile.is_traced and self.panes.right.container.display:
            with self.report_errors():
                self.graph_pane.show_graph(self.session)

    def draw_inspector(self) -> None:
        """Show the displayed checkpoint's writes and reducer results in the inspector pane."""
        snapshot = self.session.snapshot
        with suppress(ChatError):
            self.inspector.show_inspection(
                self.session.history.inspect(snapshot.step.id) if snapshot.step else None
            )

    async def _draw_timeline(self) -> None:
        session, history, by_turn = self.session, self.session.history, self.timeline.by_turn

        def load_timeline() -> tuple[Any, ...]:
            head = history.head
            return (
                history.view.list_timeline_rows(by_turn=by_turn, stop_at=head),
                head,
                history.view.get_branch_names(),
            )

        with self.report_errors():
            # Load off the UI thread: the first load of 20,000 messages takes 0.5 seconds.
            rows, head, branch_names = await asyncio.to_thread(load_timeline)
            if history is session.history:
                self.timeline.show_rows(history, rows, head, branch_names, session.snapshot.checkpoint)
                self.draw_inspector()

    def focus_pane(self, pane: Widget) -> None:
        """Focus `pane`. A hidden sidebar that contains `pane` is shown until it loses the focus."""
        self._arrange_panes(pane)
        self.draw_sidebars()
        self.screen_stack[0].set_focus(pane)

    def _arrange_panes(self, focused: Widget | None) -> bool:
        return self.panes.update_visibility(focused, maximize_middle=bool(self.compare_pane))

    def on_resize(self, event: events.Resize) -> None:
        """Show or hide the sidebars for the new screen width."""
        if self.screen_stack and self.transcript.is_mounted:
            if self.panes.screen_width != event.size.width:
                self.delay_update(0.02)  # Paint once, after the layout is complete.
            self.panes.screen_width = event.size.width
            if self._arrange_panes(self.screen_stack[0].focused):
                self.draw_sidebars()

    def on_descendant_focus(self) -> None:
        """Update the sidebars and the footer when the focus moves within the main screen."""
        if self.screen_stack and self.screen is self.screen_stack[0]:
            self._arrange_panes(self.focused)
            self.draw_bars()

    def on_app_shell_action_finished(self) -> None:
        """Apply the finished action's events without waiting for the next frame."""
        self.runner.drain_events()

    def on_text_area_changed(self, event: TextArea.Changed) -> None:
        """Mark the draft dirty, and redraw if its mentions changed or it became empty or non-empty."""
        if event.text_area is self.prompt:
            self.is_draft_dirty = True
            mentioned_files = self.prompt.get_mentioned_files(self.prompt.text)
            if mentioned_files != self._mentioned_files:
                self._mentioned_files = mentioned_files
                self.draw_bars()
            if self.has_draft != (has_text := self.prompt.document.end != (0, 0)):
                self.has_draft = has_text
                if self.session.snapshot.messages and not self.session.running_action:
                    self.draw_panes(include_sidebars=False)

    def on_suggestion_list_toggled(self) -> None:
        """Update the footer when the suggestion list opens or closes."""
        self.draw_bars()

    def on_editor_focus_above_requested(self) -> None:
        """Focus the messages when Up is pressed in the empty prompt input."""
        self.action_focus_messages()

    def action_focus_messages(self) -> None:
        """Focus the comparison's first answer, or else the transcript's last message."""
        if self.compare_pane:
            self.compare_pane.answer_panes[0].focus()
        elif messages := self.session.snapshot.messages:
            self.transcript.cursor = len(messages) - 1
            self.transcript.is_following = True
            self.screen_stack[0].set_focus(self.transcript)

    def on_virtual_list_cursor_moved(self) -> None:
        """View the checkpoint under the timeline's cursor, or update the status for the selected message."""
        if self.focused is self.timeline and self.timeline.selected_checkpoint_id:
            self.session.viewed_checkpoint_id = self.timeline.selected_checkpoint_id
            self.session.status_lines = []
            self.transcript.is_following = True
            self.reload_snapshot(include_sidebars=False)
            self.draw_inspector()
        elif self.focused is self.transcript:
            self.session.status_lines = []
            self.draw_bars()

    async def action_quit(self) -> None:
        """Save the draft and exit."""
        self.save_draft()
        self.exit()
