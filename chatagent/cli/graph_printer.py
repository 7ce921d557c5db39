"""Prints the events of a user graph's run, in which models may stream concurrently or for internal use."""

import sys
from contextlib import redirect_stdout

from chatagent.cli.output import EventPrinter, create_reply_writer, print_lines, write_text
from chatagent.events import Event, Saved, Token
from chatagent.history.view import ThreadView
from chatagent.presentation.spans import Span
from chatagent.text import escape_controls


class UserGraphPrinter(EventPrinter):
    """A listener that prints token streams to standard error and replies to standard output.

    Streams are printed one at a time, each under its speaker's name. Only the saved state shows which stream
    was a reply, so replies are printed after each checkpoint. With `quiet`, only notices and progress are
    printed.
    """

    def __init__(self, view: ThreadView, quiet: bool | None) -> None:
        super().__init__(quiet=True)
        self._view, self._suppresses_streams, self._stdout = view, quiet, sys.stdout
        # Buffered tokens by message ID. The first entry is the stream that is being printed.
        self._pending_tokens: dict[str, list[Token]] = {}
        self._streamed_texts: dict[str, str] = {}  # the text printed since the last checkpoint, by message ID

    def __call__(self, event: Event) -> None:
        if self._suppresses_streams or not isinstance(event, Token | Saved):
            return super().__call__(event)
        if isinstance(event, Saved):
            self.finish()
            return self._print_replies(event.checkpoint)
        if event.speaker:
            self._pending_tokens.setdefault(event.message, []).append(event)
            self._print_streams(flush_all=False)
        return None

    def finish(self) -> None:
        """Print all buffered streams, and clear the progress line."""
        self._print_streams(flush_all=True)
        super().finish()

    def _print_streams(self, flush_all: bool) -> None:
        """Print buffered streams in order, stopping at the first unfinished stream unless `flush_all`."""
        for message_id, tokens in list(self._pending_tokens.items()):
            has_ended = flush_all or any(token.last for token in tokens)
            if text := "".join(token.text for token in tokens):
                if message_id not in self._streamed_texts:
                    super().finish()
                    print_lines([[Span(f"[{escape_controls(tokens[0].speaker)}]", "accent")]], sys.stderr)
                self._streamed_texts[message_id] = self._streamed_texts.get(message_id, "") + text
                write_text(escape_controls(text), sys.stderr)
            tokens.clear()
            if message_id in self._streamed_texts:
                if not has_ended:
                    return
                write_text("\n", sys.stderr)
            del self._pending_tokens[message_id]

    def _print_replies(self, checkpoint_id: str) -> None:
        """Print to standard output the assistant messages that a node added in `checkpoint_id`."""
        step = next(self._view.iter_ancestry(checkpoint_id))
        before, after = self._view.load_messages(step.parent or ""), self._view.load_messages(step.id)
        # If both streams are terminals, a reply that was just streamed is visible, so it is not repeated.
        visible_texts = (
            set(self._streamed_texts.values()) if self._stdout.isatty() and sys.stderr.isatty() else ()
        )
        self._streamed_texts = {}
        for position in after.list_differing_positions(before) if step.is_node_output else ():
            message = after[position]
            is_new = after.starts_with(before) or before.find_position(message.id) is None
            if (
                message.role == "assistant"
                and message.content
                and is_new
                and message.content not in visible_texts
            ):
                with redirect_stdout(self._stdout):
                    (writer := create_reply_writer()).write_chunk(message.content)
                    writer.close()
