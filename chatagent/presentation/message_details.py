"""Annotations of a transcript: message status, usage, footnotes and unfinished work."""

from collections.abc import Iterator

from chatagent.history.diff import to_comparable_text
from chatagent.history.snapshot import Snapshot
from chatagent.presentation.labels import format_cost
from chatagent.presentation.spans import Line, Span
from chatagent.records import CALL_LIMIT_FINISH_REASON, Answer, Message, shorten_checkpoint_id
from chatagent.text import escape_controls, pluralize, truncate_to_line
lazy from chatagent.presentation.diffs import render_compact_word_diff

_MAX_STALE_CAUSES = 3
# Keyed by the normalized finish reason that is stored in a reply's metadata.
_TRUNCATION_NOTES = {
    "length": "truncated at max_tokens",
    "context full": "truncated at the context limit",
    "declined": "refused or filtered",
    "stopped": "stopped by the provider",
    "only thought": "empty except for reasoning",
    CALL_LIMIT_FINISH_REASON: "stopped at the tool call limit",
}


def format_window_boundary(snapshot: Snapshot) -> str:
    """Return the label for the start of the window, such as "12 earlier messages not sent"."""
    status = "summarized" if snapshot.summary else "not sent"
    return f"{pluralize(snapshot.trimmed_count, 'earlier message')} {status}"


def list_message_badges(snapshot: Snapshot, position: int) -> list[str]:
    """Return the status labels of the message at `position`, such as "edited", "pinned" or "stale"."""
    message, is_recalled = snapshot.messages[position], position in snapshot.request.recalled_positions
    badges = [
        "edited" if message.metadata.get("edited") else "",
        snapshot.marks.get(message.id),
        truncate_to_line(f"picked from {shorten_checkpoint_id(message.picked_from)}")
        if message.picked_from
        else "",
        "stale" if snapshot.stale(position) else "",
    ]
    return list(filter(None, [*badges, "recalled" * is_recalled]))


def render_stale_causes(snapshot: Snapshot, position: int) -> list[Line]:
    """Return a line for each edit or removal that made the reply at `position` stale, up to a limit.

    The list is empty if the reply is not stale.
    """
    if not (diff := snapshot.stale(position)):
        return []
    lines: list[Line] = []
    for entry in diff.entries[:_MAX_STALE_CAUSES]:
        old_message, new_message = diff.get_messages(entry)
        if new_message:
            message_number = (snapshot.messages.find_position(new_message.id) or 0) + 1
            lines.append(
                [
                    Span(f"message {message_number:,} has changed: ", "warning"),
                    *render_compact_word_diff(diff.diff_entry_words(entry)),
                ]
            )
        elif old_message:
            lines.append(
                [
                    Span("removed: ", "warning"),
                    Span(truncate_to_line(to_comparable_text(old_message)), "dim"),
                ]
            )
    omitted_count = len(diff.entries) - _MAX_STALE_CAUSES
    return lines + [[Span(f"and {omitted_count:,} more", "warning")]] * (omitted_count > 0)


def format_truncation_note(message: Message) -> str:
    """Return why the reply `message` is incomplete, or "" if it is complete.

    The note completes the sentence "The reply was ...", as in "truncated at max_tokens".
    """
    if not message.metadata.get("cut_short"):
        return ""
    if not (finish_reason := message.metadata.get("ending")):
        return "truncated"
    return _TRUNCATION_NOTES.get(str(finish_reason)) or truncate_to_line(f"truncated: {finish_reason}")


def format_reply_stats(message: Message) -> str:
    """Return the reply's token counts, duration and cost, omitting any that were not recorded."""
    stats = []
    if usage := message.usage:
        cached = f" ({usage.cached:,} cached)" * bool(usage.cached)
        stats += [f"{usage.input:,} in{cached}", f"{usage.output:,} out"]
    if isinstance(seconds := message.metadata.get("seconds"), int | float):
        stats.append(f"{seconds:.1f} s")
    if usage and isinstance(usage.cost, int | float):
        stats.append(format_cost(usage.cost))
    return " · ".join(stats)


def render_answer_stats(answer: Answer) -> Line:
    """Return a compared answer's duration and cost as one span, then its truncation, tool calls or error."""
    stats = [f"{answer.seconds:.1f} s", *([] if answer.cost is None else [format_cost(answer.cost)])]
    line = [Span(" · ".join(stats), "dim")]
    if answer.cut_short and not answer.error:
        line.append(Span("  truncated", "warning"))
    if answer.pending:
        line.append(
            Span(
                f"  needs approval for {truncate_to_line(', '.join(call.name for call in answer.pending))}",
                "warning",
            )
        )
    return [*line, Span(f"  {truncate_to_line(answer.error, 300)}", "removed")] if answer.error else line


def list_message_footnotes(message: Message) -> list[str]:
    """Return one line each for the message's attachments, its cited sources and its recalled messages."""
    footnotes = [
        f"[{number}] {origin}" for number, origin in enumerate(message.metadata.get("sources") or (), 1)
    ]
    if isinstance(recalled := message.metadata.get("recalled"), list):
        footnotes.append(
            f"recalled {pluralize(len(recalled), 'earlier message')}: {', '.join(map(str, recalled))}"
        )
    return [
        truncate_to_line(text, 300)
        for text in (*(f"attached: {name}" for name in message.attachments), *footnotes)
    ]


def render_partial_output(snapshot: Snapshot) -> Iterator[Line]:
    """Yield the text that each node streamed before its step was stopped, which no channel contains."""
    for node, _, text in snapshot.partial_replies:
        yield [Span(f"{escape_controls(node)}: partial output before it was stopped", "accent")]
        yield [Span(text)]


def describe_pending_work(snapshot: Snapshot) -> str:
    """Return what the `replay` command would finish from `snapshot`, or "" if nothing is pending.

    The result is a verb phrase, such as "resumes this unfinished turn".
    """
    pending_work = []
    if snapshot.unfinished:
        # The built-in graph's node names mean nothing to the user.
        shows_nodes = snapshot.next and snapshot.profile.is_traced
        pending_work.append(
            "this unfinished turn"
            + (f", at {', '.join(dict.fromkeys(snapshot.next))}" if shows_nodes else "")
        )
    if snapshot.queued and not snapshot.questions:
        pending_work.append(f"the rebase, with {pluralize(len(snapshot.queued), 'prompt')} still to replay")
    if not pending_work:
        return ""
    return escape_controls(f"{'resumes' if snapshot.is_tip else 'replays'} {', and '.join(pending_work)}")
