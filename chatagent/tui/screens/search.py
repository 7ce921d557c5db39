"""The dialog for incremental full-text search across all threads."""

import asyncio

from textual.binding import Binding
from textual.widgets import Input

from chatagent.api.chat import Chat
from chatagent.errors import ChatError
from chatagent.presentation.errors import format_error
from chatagent.presentation.search_hits import render_search_hit
from chatagent.presentation.spans import Span
from chatagent.records import SearchHit
from chatagent.text import escape_controls
from chatagent.tui.screens.dialogs import Dialog, MatchList
from chatagent.tui.widgets.virtual_list import VirtualList


class SearchDialog(Dialog[SearchHit]):
    """Searches as the user types, and returns the selected hit."""

    BINDINGS = [Binding("up", "step(-1)", priority=True), Binding("down", "step(1)", priority=True)]
    key_hints = [("↑ ↓", "move", "step(1)"), ("Enter", "go to the message", "submit")]

    def __init__(self, chat: Chat) -> None:
        self._chat, self._results = chat, MatchList()
        self._input = Input(placeholder="Search terms; all branches are searched")
        self._hits: list[SearchHit] = []
        self._search_lock = asyncio.Lock()
        self._last_query: str | None = None
        super().__init__("Search", self._input, self._results, large=True)

    def on_mount(self) -> None:
        """Run an empty search, which updates the search index while the user types."""
        self.run_worker(self._run_search())

    def on_input_changed(self) -> None:
        """Search for the new query in a worker."""
        self.run_worker(self._run_search())

    async def _run_search(self) -> None:
        """Search for the input's text and show the hits, unless the query is unchanged."""
        async with self._search_lock:
            if (query := self._input.value) == self._last_query:
                return
            try:
                self._hits = await asyncio.to_thread(self._chat.search, query)
                empty_message = "No message contains all of the search terms." if query.strip() else ""
            except ChatError as error:
                self._hits, empty_message = [], escape_controls(format_error(error))
            self._last_query = query
            options = [render_search_hit(hit, query) for hit in self._hits]
            self._results.show_options(options or [[[Span(empty_message, "dim")]]] * bool(empty_message))

    def action_step(self, direction: int) -> None:
        """Move the cursor to the next (`direction` 1) or previous (-1) hit."""
        self._results.action_step(direction)

    async def on_input_submitted(self) -> None:
        """Submit the selected hit when Enter is pressed."""
        await self.action_submit()

    async def on_virtual_list_selected(self, event: VirtualList.Selected) -> None:
        """Submit the clicked hit."""
        event.stop()
        await self.action_submit()

    async def action_submit(self) -> None:
        """Finish the search for the current query, then close with the selected hit if there is one."""
        await self._run_search()
        if self._hits:
            self.close_with_result(self._hits[self._results.cursor])
