"""Rendering of the request that the next model call will be sent."""

from collections import defaultdict
from collections.abc import Iterator

from chatagent.history.cached_prefix import find_cached_prefix
from chatagent.history.snapshot import Snapshot
from chatagent.history.view import ThreadView
from chatagent.presentation.spans import Line, Span
from chatagent.presentation.tool_calls import format_tool_call
from chatagent.text import escape_controls, pluralize, split_lines
lazy from chatagent.history.request_adaptations import (  # imports LangChain
    SYSTEM_PROMPT_ID,
    preview_adaptations,
)


def render_request_preview(view: ThreadView, snapshot: Snapshot, draft: str) -> Iterator[Line]:
    """Yield the next request's size, cached prefix and adaptations, followed by each of its messages.

    The request is the one that sending `draft` would make. If `draft` is empty and the turn is unfinished, it
    is the one that resuming would make.
    """
    if not snapshot.profile.has_window:
        yield [Span("This graph builds its own model requests.")]
        return
    request = snapshot.next_request(draft)
    context_size, cached_prefix = (
        snapshot.next_conditions.context_size,
        find_cached_prefix(view, snapshot, request),
    )
    size_text = (
        f"{pluralize(len(request.messages), 'message')}, about {pluralize(request.token_count, 'token')}"
    )
    yield [Span(size_text + (f" of {context_size:,}" if context_size else ""), "strong")]
    if cached_prefix:
        percentage = f"{cached_prefix.token_count / max(1, request.token_count):.0%}"
        yield [
            Span(
                f"The first {percentage} is unchanged since the last request, so it can be cached.",
                "added",
            )
        ]
    elif len(request.messages) > 1:
        yield [Span("It shares no prefix with the last request.", "dim")]
    if request.recalled_positions:
        yield [Span(f"It has {pluralize(len(request.recalled_positions), 'recalled message')}.", "secondary")]
    elif snapshot.next_conditions.settings.memory and not draft:
        yield [Span("Memory is on: what is recalled depends on your message.", "dim")]
    adaptations = preview_adaptations(view, snapshot, request)
    descriptions = defaultdict[str, list[str]](list)
    for adaptation in adaptations:
        descriptions[adaptation.message].append(adaptation.description)
    if adaptations:
        yield [
            Span(
                f"It needs {pluralize(len(adaptations), 'adaptation')} for this model, marked below.",
                "warning",
            )
        ]
    sections = [(SYSTEM_PROMPT_ID, "system", "", request.system)] if request.system else []
    for message in request.messages:
        non_text_parts = [
            *map(format_tool_call, message.tool_calls),
            *(f"[{part.get('type')}]" for part in message.media),
        ]
        text = "\n".join(filter(None, [message.full_text, *non_text_parts]))
        sections.append((message.id, message.role, snapshot.marks.get(message.id, ""), text))
    if request.notes:
        notes_section = (
            "\n",
            "recalled" if request.recalled_positions else "passages",
            "prepended to the prompt",
            request.notes.strip(),
        )
        sections.insert(request.last_prompt_index + bool(request.system), notes_section)
    first_uncached_index = len(cached_prefix.messages) + bool(cached_prefix.system) if cached_prefix else None
    for index, (message_id, role, mark, text) in enumerate(sections):
        yield []
        if index == first_uncached_index:
            yield from ([Span("───── unchanged above, new below ─────", "added")], [])
        yield [Span(role, "accent"), Span(f"  {mark}" * bool(mark), "dim")]
        for description in descriptions.get(message_id, ()):
            yield [Span(f"adapted: {escape_controls(description)}", "warning")]
        yield from ([Span(line)] for line in split_lines(text))
