"""The dialogs for selecting one model, or several models to compare."""

from collections.abc import Iterator
from contextlib import suppress

from textual.binding import Binding
from textual.widgets import Input

from chatagent.errors import ChatError
from chatagent.models import discovery
from chatagent.models.servers import ModelServer, ProviderTables, list_servers
from chatagent.models.specs import LOCAL_MODELS, split_spec
from chatagent.presentation.spans import Line, Span
from chatagent.records import MAX_COMPARED_MODELS
from chatagent.text import escape_controls
from chatagent.tui.screens.dialogs import Dialog, MatchList
from chatagent.tui.widgets.virtual_list import VirtualList

ADD_SERVER_CHOICE = "add a server"
PRESET_PREFIX = "preset "  # Distinguishes a preset's name from a model spec.
_NAME_WIDTH = 30


class ModelPicker(Dialog[str]):
    """A filterable list of models that returns a model spec, or `ADD_SERVER_CHOICE`.

    The list has `recent_models` (the current model first), each server's models and the embedded models. Any
    valid `provider:name` can be typed too. Cached server listings are shown until fresh ones arrive.
    """

    BINDINGS = [
        Binding("up", "step(-1)", priority=True),
        Binding("down", "step(1)", priority=True),
        Binding("pageup", "step(-10)", priority=True),
        Binding("pagedown", "step(10)", priority=True),
    ]
    key_hints = [("↑ ↓", "move", "step(1)"), ("Enter", "select", "submit")]

    def __init__(
        self,
        recent_models: list[str],
        providers: ProviderTables,
        query: str = "",
        *,
        title: str = "Choose a model",
        can_add_server: bool = True,
    ) -> None:
        self._can_add_server = can_add_server
        self._recent_models, self._servers = recent_models, list_servers(providers)
        self._listings = {
            server: discovery.get_cached_listing(server)
            for server in discovery.list_configured_servers(providers)
        }
        self._pending_servers = set(self._listings)
        self._input = Input(query, "Type to filter, or any provider:name", select_on_focus=False)
        self._input.cursor_blink = False
        self._match_list = MatchList()
        self._match_list.styles.height = 14
        self._choices: list[str] = []
        self._last_query: str | None = None
        super().__init__(title, self._input, self._match_list)

    def on_mount(self) -> None:
        """Show the cached choices, and fetch each configured server's model listing in a worker."""
        self._refresh_choices()
        for server in self._listings:
            self.run_worker(self._fetch_listing(server))

    def on_input_changed(self) -> None:
        """Filter the choices by the new query."""
        self._refresh_choices()

    def action_step(self, row_count: int) -> None:
        """Move the cursor down by `row_count` rows, or up if `row_count` is negative."""
        self._match_list.move_cursor(self._match_list.cursor + row_count)

    def on_input_submitted(self) -> None:
        """Submit the choice under the cursor when Enter is pressed."""
        self.action_submit()

    def on_virtual_list_selected(self, event: VirtualList.Selected) -> None:
        """Submit the clicked choice."""
        event.stop()
        self.action_submit()

    def action_submit(self) -> None:
        """Accept the choice under the cursor. A provider prefix is copied to the input instead."""
        self._refresh_choices()  # Enter can arrive before the input's change event is handled.
        choice = self._choices[self._match_list.cursor]
        if choice.endswith(":"):  # A provider prefix; the model name is still missing.
            self._input.value, self._input.cursor_position = choice, len(choice)
        elif choice:
            self._accept_choice(choice)

    def _accept_choice(self, choice: str) -> None:
        self.close_with_result(choice)

    def _format_choice(self, choice: str, description: Line) -> Line:
        return [Span(f"{escape_controls(choice):<{_NAME_WIDTH}} " * bool(choice)), *description]

    async def _fetch_listing(self, server: ModelServer) -> None:
        self._listings[server] = await discovery.fetch_listing(server)
        self._pending_servers.remove(server)
        self._refresh_choices()

    def _refresh_choices(self) -> None:
        """Rebuild the list from the choices that match the query."""
        query = self._input.value.strip()
        selected_choice = (
            self._choices[self._match_list.cursor]
            if query == self._last_query and self._match_list.cursor
            else None
        )
        words, rows = query.lower().split(), dict[str, Line]()
        for choice, description in self._iter_choices():
            if all(word in choice.lower() for word in words) or (
                choice.endswith(":") and query.startswith(choice)
            ):
                rows.setdefault(choice, description)
        models = [choice for choice in rows if not choice.endswith(":")]
        with suppress(ChatError):
            split_spec(query)
            rows.setdefault(query, [Span("as typed", "dim")])
            # List the query first if it is an exact match, or if no model matches.
            if query in models or not models:
                rows = {query: rows[query], **rows}
        rows = rows or {"": [Span("No matches. Enter a model as provider:name.", "dim")]}
        self._choices, self._last_query = list(rows), query
        self._match_list.show_options(
            [self._format_choice(choice, description)] for choice, description in rows.items()
        )
        # Keep the user's selection when a server's listing arrives.
        if selected_choice and selected_choice in rows:
            self._match_list.move_cursor(self._choices.index(selected_choice))

    def _iter_choices(self) -> Iterator[tuple[str, Line]]:
        """Yield each choice and its description in display order, possibly with duplicates."""
        embedded_models = dict(_iter_embedded_models())
        for spec in self._recent_models:
            yield spec, embedded_models.get(spec, [Span("recent", "dim")])
        for listing in self._listings.values():
            yield from ((spec, []) for spec in listing.specs)
        yield from embedded_models.items()
        for server in self._servers:
            yield f"{server.name}:", [self._describe_server(server)]
        if self._can_add_server:
            yield ADD_SERVER_CHOICE, [Span("such as LM Studio or OpenRouter", "dim")]

    def _describe_server(self, server: ModelServer) -> Span:
        if server in self._pending_servers:
            return Span("loading…", "dim")
        if server not in self._listings:
            return Span("not found" if server.api == "ollama" else f"{server.key_env} is not set", "dim")
        error = self._listings[server].error
        return (
            Span(escape_controls(error), "warning") if error else Span(escape_controls(server.address), "dim")
        )


class ComparePicker(ModelPicker):
    """A picker for several models or presets. If it returns a string, `marked_choices` has the selection."""

    BINDINGS = [Binding("tab", "toggle_mark", priority=True)]
    key_hints = [
        ("↑ ↓", "move", "step(1)"),
        ("Tab", "mark", "toggle_mark"),
        ("Enter", "compare", "submit"),
    ]

    def __init__(
        self,
        recent_models: list[str],
        providers: ProviderTables,
        presets: list[str],
        marked_choices: list[str],
    ) -> None:
        self.marked_choices, self._presets = list(marked_choices), [PRESET_PREFIX + name for name in presets]
        super().__init__(
            recent_models, providers, title=f"Compare 2 to {MAX_COMPARED_MODELS} models", can_add_server=False
        )

    def on_virtual_list_selected(self, event: VirtualList.Selected) -> None:
        """Toggle the clicked choice's mark instead of submitting."""
        event.stop()
        event.prevent_default()
        self.action_toggle_mark()

    def action_toggle_mark(self) -> None:
        """Mark or unmark the choice under the cursor, up to `MAX_COMPARED_MODELS`, and clear the query."""
        self._refresh_choices()
        if (choice := self._choices[self._match_list.cursor]) in self.marked_choices:
            self.marked_choices.remove(choice)
        elif choice and not choice.endswith(":") and len(self.marked_choices) < MAX_COMPARED_MODELS:
            self.marked_choices.append(choice)
        self._input.value = ""
        self._refresh_choices()

    def _accept_choice(self, choice: str) -> None:
        """Mark `choice` if a query is typed or under two are marked. Close once at least two are marked."""
        should_mark = self._input.value.strip() or len(self.marked_choices) < 2
        if should_mark and choice not in self.marked_choices:
            self.action_toggle_mark()
        if len(self.marked_choices) >= 2:
            self.close_with_result(choice)

    def _format_choice(self, choice: str, description: Line) -> Line:
        return [
            Span("● " if choice in self.marked_choices else "  ", "accent"),
            *super()._format_choice(choice, description),
        ]

    def _iter_choices(self) -> Iterator[tuple[str, Line]]:
        rows = [*((name, list[Span]()) for name in self._presets), *super()._iter_choices()]
        listed_choices = dict(rows)
        yield from ((choice, []) for choice in self.marked_choices if choice not in listed_choices)
        yield from rows


def _iter_embedded_models() -> Iterator[tuple[str, Line]]:
    """Yield the spec and description of each model that needs no server."""
    for name, model in LOCAL_MODELS.items():
        is_downloaded = model.path.exists()
        download_status = (
            Span("downloaded", "added")
            if is_downloaded
            else Span(f"{model.download_gb} GB download", "warning")
        )
        yield (
            "local" if name == "1.7b" else f"local:{name}",
            [download_status, Span(f"  SmolLM2, {model.description}", "dim")],
        )
    yield "echo", [Span("test model: echoes the prompt", "dim")]
