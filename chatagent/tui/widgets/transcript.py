"""The transcript pane, which shows the thread's messages."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from rich.text import Text
from textual import events
from textual.strip import Strip

from chatagent.history.snapshot import Snapshot
from chatagent.presentation import debugger, message_details
from chatagent.presentation.markdown import renderer
from chatagent.presentation.markdown.streaming import StreamingMarkdown
from chatagent.presentation.palette import BLANK_LINE, Palette
from chatagent.presentation.spans import Line, Span
from chatagent.presentation.tool_calls import format_tool_call, render_pending_tool_call
from chatagent.records import Message, shorten_message_id
from chatagent.text import escape_controls, pluralize, truncate_to_line
from chatagent.tui.keymap import build_bindings
from chatagent.tui.widgets.virtual_list import VirtualList

WELCOME_TEXT = """\
## A chat under version control

Send a message, then try the three things that other chats cannot do:

1. **Edit.** Press `↑` to select a message, and `e` to edit it. It keeps its ID and its position.
2. **Replay.** Press `r` on a message to replay its turn. The old reply is kept: press `↑` then `←`.
3. **Trim.** Press `-` on a message to shrink the window. A line marks where the context starts.

`Ctrl+T` shows every checkpoint, `/` every command, and `F1` every key. `@` attaches files.
"""
GRAPH_WELCOME_TEXT = """\
## Your graph, under version control

Send a message or, if the graph's state has no messages, press `Enter` to fill in its input.

- `F9` focuses the graph, where `b` sets a breakpoint, `s` runs one step and `e` edits the state.
- `F12` traces the turn: each node's input and writes, and each model call's exact request.
- Saving a source file reloads the graph. `Ctrl+R` then resumes or replays the turn.
"""
_ROLE_LABELS = {
    "user": ("you", "key"),
    "assistant": ("ai", "accent"),
    "tool": ("tool", "dim"),
    "system": ("system", "dim"),
}
_MAX_REPLY_CHARACTERS, _MAX_PROMPT_CHARACTERS = 200_000, 4000  # longer text is folded
_MAX_PROMPT_LINES = 20
_MENU_ICON = "≡"
_CONTROL_PATTERN = re.compile(
    rf"(?P<actions> {_MENU_ICON} )|(?P<previous_version> ‹\d+)/(?P<next_version>\d+› ?)"
)
_MAX_TEXT_WIDTH = 120  # longer lines are hard to read


class StreamingReply(NamedTuple):
    """A reply that is still streaming."""

    label: str  # the author of the reply in a user graph, or ""
    markdown: StreamingMarkdown


class TranscriptPane(VirtualList):
    """The transcript, with one block per message.

    One extra block at the end shows streaming replies, the reason for a pause, or the welcome text.
    """

    BINDINGS = build_bindings("message")
    highlights_cursor = False
    follows_end = True

    def __init__(self, snapshot: Snapshot, get_version: Callable[[Snapshot, int], tuple[int, int]]) -> None:
        """Show `snapshot`. `get_version(snapshot, position)` returns a message's (version number, count)."""
        super().__init__()
        self.snapshot = self._window_snapshot = snapshot
        self._get_version = get_version
        self.unfolded_ids: set[str] = set()
        self.raw_ids: set[str] = set()  # IDs of the messages that are shown as source
        self.streams: dict[str, StreamingReply] | None = None
        self.streamed_reasoning = ""

    @property
    def selected_message(self) -> Message | None:
        """The message under the cursor, or None if the transcript is empty."""
        messages = self.snapshot.messages
        return messages[min(self.cursor, len(messages) - 1)] if messages else None

    @property
    def selected_source(self) -> str:
        """The mouse selection as it appears in the message's source, before wrapping and Markdown rendering.

        If no message matches, this is the selected text as displayed.
        """
        lines = [line.strip() for line in self.selected_text.strip().split("\n")]
        source_pattern = re.compile(r"\s*".join(r"[\\*_`]*?".join(map(re.escape, line)) for line in lines))
        messages = self.snapshot.messages
        positions = self.selected_blocks or range(max(0, len(messages) - 200), len(messages))
        matches = (
            source_pattern.search(messages[position].content)
            for position in positions
            if position < len(messages)
        )
        return next((match[0] for match in matches if match), self.selected_text.strip())

    def show_snapshot(self, snapshot: Snapshot, *, has_draft: bool = False) -> None:
        """Display `snapshot`. With `has_draft`, draw the window as it will be after the draft is sent."""
        self.snapshot, self._window_snapshot = snapshot, snapshot.with_draft("…") if has_draft else snapshot
        is_stopped = (
            snapshot.pending or snapshot.partial_replies or (snapshot.next and snapshot.profile.is_traced)
        )
        self.reset_blocks(
            len(snapshot.messages) + bool(self.streams is not None or is_stopped or not snapshot.messages)
        )

    @property
    def evicted_count(self) -> int:
        """The number of messages that sending the draft would evict from the window."""
        return max(0, self._window_snapshot.trimmed_count - self.snapshot.trimmed_count)

    def refresh_streams(self, reasoning: str) -> None:
        """Redraw the streaming block after `streams` has grown. `reasoning` is the new reasoning text."""
        self.streamed_reasoning = (self.streamed_reasoning + reasoning)[-400:]
        self.invalidate_view(len(self.snapshot.messages))

    def toggle_fold(self) -> None:
        """Fold or unfold the selected message's reasoning, tool calls, tool result or long text."""
        if self.selected_message:
            self.unfolded_ids ^= {self.selected_message.id}
            self.invalidate_view(self.cursor)

    def toggle_raw(self) -> None:
        """Switch the selected message between rendered Markdown and its source."""
        if self.selected_message:
            self.raw_ids ^= {self.selected_message.id}
            self.invalidate_view(self.cursor)
            self.move_cursor(self.cursor)

    def handle_control_click(self, line_index: int, column: int) -> bool:
        """Run the command of the header's menu icon or version arrow at `column`; return False if none."""
        is_message = self.cursor < len(self.snapshot.messages)
        if not is_message or line_index != self._get_header_line_index(self.cursor):
            return False
        header = self._get_block(self.cursor)[line_index]
        character_index = len(header.crop(0, column).text)
        for match in _CONTROL_PATTERN.finditer(header.text):
            for command in match.groupdict():
                if match.start(command) <= character_index < match.end(command):
                    self.call_later(self.run_action, f"app.run_command('{command}')")
                    return True
        return False

    async def on_click(self, event: events.Click) -> None:
        """Open the message's action menu on a right click."""
        if event.button == 3 and self._get_visible_rows() and self.snapshot.messages:
            self.move_cursor(min(self._locate_pointer(event)[0], len(self.snapshot.messages) - 1))
            await self.run_action("app.run_command('actions')")

    def handle_block_click(self, was_selected: bool) -> None:
        if was_selected:
            self.toggle_fold()

    def has_cursor_marker(self, index: int, line_index: int) -> bool:
        return self._get_header_line_index(index) <= line_index < len(self._get_block(index)) - 1

    def _get_header_line_index(self, index: int) -> int:
        """Return the header's line index in block `index`: 0, unless the window rule precedes it."""
        return len(self._render_window_rule(10)) if index == self._window_snapshot.window_start else 0

    def render_cursor_line(self, index: int, line_index: int) -> Strip | None:
        """Show the selected reply's statistics in its trailing blank line, so that no line shifts."""
        if (
            self.selected_message
            and index == self.cursor < len(self.snapshot.messages)
            and line_index == len(self._get_block(index)) - 1
        ):
            return _render_reply_stats(
                message_details.format_reply_stats(self.selected_message), self.palette
            )
        return None

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        width = min(width - 1, _MAX_TEXT_WIDTH)
        rule = self._render_window_rule(width) if index == self._window_snapshot.window_start else []
        if index < len(self.snapshot.messages):
            return [*rule, *self._render_message(index, width), BLANK_LINE]
        snapshot = self.snapshot
        # For a graph without messages, show its state instead.
        shows_state = snapshot.profile.has_user_state and not snapshot.messages
        lines = list(debugger.render_state(snapshot.state)) if shows_state else []
        if self.streams is not None:
            return [
                *(self._wrap_lines(lines, width) if lines else ()),
                *self._render_streams(self.streams, width),
            ]
        if pause_lines := [
            *message_details.render_partial_output(snapshot),
            *debugger.render_stop_reason(snapshot),
            *self._build_approval_lines(),
        ]:
            lines += [[]] * bool(lines) + pause_lines
        if lines:
            return self._wrap_lines(lines, width)
        return [
            BLANK_LINE,
            *renderer.render_markdown(
                WELCOME_TEXT if snapshot.profile.uses_thread_settings else GRAPH_WELCOME_TEXT,
                width,
                self.palette,
            ),
            BLANK_LINE,
        ]

    def _render_streams(self, streams: dict[str, StreamingReply], width: int) -> list[Strip]:
        """Render each streaming reply or, before any text arrives, the latest reasoning."""
        palette, (speaker, style) = self.palette, _ROLE_LABELS["assistant"]
        if not streams:
            placeholder = truncate_to_line(self.streamed_reasoning[-(width - 2) :], width) or "…"
            return [
                palette.to_strip([Span(speaker, style)]),
                palette.to_strip([Span(placeholder, "dim")]),
                BLANK_LINE,
            ]
        return [
            line
            for label, markdown in streams.values()
            for line in (
                palette.to_strip([Span(escape_controls(label) or speaker, style)]),
                *markdown.render_lines(width, palette),
                BLANK_LINE,
            )
        ]

    def _build_approval_lines(self) -> list[Line]:
        """Return the approval request: every pending call if they are decided together, or else the first."""
        if not (calls := self.snapshot.pending_approvals):
            return []
        visible_calls = calls if self.snapshot.questions[0].requires_all_decisions else calls[:1]
        counter = f" (1 of {len(calls)})" if len(calls) > len(visible_calls) else ""
        heading = [
            Span(
                f"waiting for approval{debugger.format_interrupt_location(self.snapshot)}{counter}", "warning"
            )
        ]
        return [heading, *(line for call in visible_calls for line in render_pending_tool_call(call))]

    def _wrap_lines(self, lines: list[Line], width: int) -> list[Strip]:
        palette = self.palette
        return [
            *(strip for line in lines for strip in palette.wrap_text(palette.to_text(line), width)),
            BLANK_LINE,
        ]

    def _render_window_rule(self, width: int) -> list[Strip]:
        """Return the horizontal rule that marks the start of the window, followed by a blank line."""
        label = f" {message_details.format_window_boundary(self._window_snapshot)} ".center(width, "─")
        return [self.palette.to_strip([Span(label, "warning")]), BLANK_LINE]

    def _render_message(self, index: int, width: int) -> list[Strip]:
        message, is_in_window = self.snapshot.messages[index], index in self._window_snapshot.window
        palette = self.palette if is_in_window else self.palette.muted
        palette = palette.tinted if message.role == "user" else palette
        is_raw = message.id in self.raw_ids
        is_unfolded = is_raw or message.id in self.unfolded_ids

        def render_foldable(label: str, text: str, style: str = "dim") -> list[Strip]:
            if not is_unfolded:
                return [
                    palette.to_strip([Span(f"▸ {label}", style), Span(truncate_to_line(text, width), "dim")])
                ]
            return [
                palette.to_strip([Span(f"▾ {label}", style)]),
                *_render_plain_text(text, width, palette.muted),
            ]

        lines = [palette.to_strip(self._build_header(index, is_in_window))]
        if message.reasoning:
            lines += render_foldable("reasoning  ", message.reasoning)
        if message.role == "tool":
            is_error = message.stored_fields.get("status") == "error"
            lines += render_foldable(
                "failed  " if is_error else "result  ", message.content, "removed" if is_error else "dim"
            )
        elif is_raw:
            lines += _render_plain_text(message.content, width, palette)
        elif message.content:
            lines += _render_body(message.role, message.content, width, palette, is_unfolded)
        if note := message_details.format_truncation_note(message):
            lines.append(palette.to_strip([Span(f"… {note}", "warning")]))
        for call in message.tool_calls:
            lines += render_foldable("calls  ", format_tool_call(call), "accent")
        for note in message_details.list_message_footnotes(message):
            lines += palette.wrap_text(Text(escape_controls(note)), width, palette["dim"])
        return (
            [line.extend_cell_length(width, palette.base_style) for line in lines]
            if message.role == "user"
            else lines
        )

    def _build_header(self, index: int, is_in_window: bool) -> Line:
        """Return a message's header: speaker, menu icon, short ID, version counter, badges and model."""
        message = self.snapshot.messages[index]
        speaker, style = _ROLE_LABELS[message.role]
        if message.role == "assistant" and (agent_name := message.stored_fields.get("name")):
            speaker = truncate_to_line(str(agent_name), 40)
        header = [Span(speaker, style if is_in_window else "dim"), Span(f" {_MENU_ICON} ", "dim")]
        header.append(Span(escape_controls(shorten_message_id(message.id)), "faint"))
        version_number, version_count = self._get_version(self.snapshot, index)
        header += [Span(f"  ‹{version_number}/{version_count}›", "primary")] * (version_count > 1)
        badges = [
            *message_details.list_message_badges(self.snapshot, index),
            *["raw"] * (message.id in self.raw_ids),
        ]
        header += [Span(f"  {badge}", "warning") for badge in badges]
        return header + [Span(f"  {truncate_to_line(message.model, 40)}", "faint")] * bool(message.model)


@lru_cache(maxsize=48)  # keyed by content, because an edit keeps the message ID
def _render_body(role: str, text: str, width: int, palette: Palette, is_unfolded: bool) -> list[Strip]:
    """Render a reply as Markdown, and other text verbatim except for fences. Long text is folded."""
    is_reply = role == "assistant"
    visible_text = (
        text if is_unfolded else text[: _MAX_REPLY_CHARACTERS if is_reply else _MAX_PROMPT_CHARACTERS]
    )
    lines = (renderer.render_markdown if is_reply else renderer.render_verbatim_with_fences)(
        visible_text, width, palette
    )
    if visible_text != text or (not (is_reply or is_unfolded) and len(lines) > _MAX_PROMPT_LINES):
        size_text = f"{pluralize(text.count(chr(10)) + 1, 'line')}, {pluralize(len(text), 'character')}"
        visible_lines = lines if is_reply else lines[: _MAX_PROMPT_LINES // 2]
        return [*visible_lines, palette.to_strip([Span(f"▸ {size_text} in total: Space unfolds", "dim")])]
    return lines


@lru_cache(maxsize=16)
def _render_reply_stats(text: str, palette: Palette) -> Strip:
    return palette.to_strip([Span(text, "dim")])


@lru_cache(maxsize=48)
def _render_plain_text(text: str, width: int, palette: Palette) -> list[Strip]:
    return palette.wrap_plain_lines(escape_controls(text).split("\n"), width)
