"""Exports the current branch of each thread as human-readable Markdown."""

from collections.abc import Iterator, Sequence

from chatagent.history.view import ThreadView
from chatagent.interchange.markup import format_code_block
from chatagent.presentation.message_details import list_message_footnotes
from chatagent.presentation.tool_calls import format_tool_call
from chatagent.records import LEFT_OUT, Message


def serialize_threads(threads: Sequence[ThreadView]) -> Iterator[str]:
    """Yield Markdown in chunks: a heading per thread, then a section per message of its current branch."""
    for thread in threads:
        yield f"# {thread.name}\n\n"
        snapshot = thread.load_snapshot()
        for message in snapshot.messages:
            mark = f" ({LEFT_OUT})" if snapshot.marks.get(message.id) == LEFT_OUT else ""
            notes = [
                *(f"calls {format_tool_call(call)}" for call in message.tool_calls),
                *list_message_footnotes(message),
            ]
            heading = f"## {message.role.capitalize()}{mark}"
            parts = [heading, message.content, *(f"> {note}" for note in notes), _fence_attachments(message)]
            yield "\n\n".join(filter(None, parts)) + "\n\n"


def _fence_attachments(message: Message) -> str:
    """Return the attached text in a code fence that is longer than any run of backticks in it."""
    if not (text := message.full_text.removeprefix(message.content).strip("\n")):
        return ""
    return format_code_block(text, min_fence_length=3)
