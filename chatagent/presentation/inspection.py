"""Rendering of what each reducer did at one checkpoint."""

from collections.abc import Iterator

from chatagent.history.inspector import Inspection
from chatagent.history.value_summary import summarize_value
from chatagent.presentation.diffs import format_message_counts, render_diff_entry
from chatagent.presentation.labels import format_action_label
from chatagent.presentation.spans import Line, Span
from chatagent.records import shorten_checkpoint_id
from chatagent.text import escape_controls

_MAX_DIFF_ENTRIES = 20


def render_inspection(
    inspection: Inspection, *, include_untouched: bool = True, collapsed: bool = False
) -> Iterator[Line]:
    """Yield each channel's reducer, writes and resulting change, with message channels first.

    Args:
        inspection: The checkpoint's step and channel reports.
        include_untouched: Whether to include the channels that the step did not touch.
        collapsed: Whether to reduce the other channels to one line of names. Ignored if no message channel is
            shown.
    """
    step = inspection.step
    yield [
        Span(f"{shorten_checkpoint_id(step.id)} {format_action_label(step.action)}", "strong"),
        Span(f"  {escape_controls(inspection.writer)}", "dim"),
    ]
    channels = [channel for channel in inspection.channels if channel.is_touched or include_untouched]
    message_channels = [channel for channel in channels if channel.diff]
    other_channels = [channel for channel in channels if not channel.diff]
    collapsed = collapsed and bool(message_channels and other_channels)
    for channel in message_channels + other_channels * (not collapsed):
        yield [
            Span(escape_controls(channel.name), "strong" if channel.is_touched else "dim"),
            Span(f"  {escape_controls(channel.reducer)}", "accent"),
        ]
        if not channel.is_touched:
            yield [Span(f"  {summarize_value(channel.after)}", "dim")]
        elif diff := channel.diff:
            yield from ([Span("  write  ", "dim"), Span(summarize_value(write))] for write in channel.writes)
            for entry in diff.entries[:_MAX_DIFF_ENTRIES]:
                yield [Span("  "), *render_diff_entry(diff, entry, channel.classify_effect(entry))]
            if len(diff.entries) > _MAX_DIFF_ENTRIES:
                yield [Span(f"  and {len(diff.entries) - _MAX_DIFF_ENTRIES:,} more", "dim")]
            yield [Span(f"  {format_message_counts(diff)}", "dim")]
        else:
            values = [
                ("before", channel.before),
                *(("write", write) for write in channel.writes),
                ("after", channel.after),
            ]
            yield from (
                [
                    Span(f"  {label:<7}", "dim"),
                    Span("not set" if value is None and label == "before" else summarize_value(value)),
                ]
                for label, value in values
            )
    if collapsed:
        yield [Span(f"▸ {escape_controls(', '.join(channel.name for channel in other_channels))}", "dim")]
    if step.next:
        yield [Span(f"next: {escape_controls(', '.join(step.next))}", "dim")]
