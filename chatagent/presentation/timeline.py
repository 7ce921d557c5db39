"""Rendering of timeline rows. Sibling rows show the text that distinguishes them from each other."""

from chatagent.context.turns import find_turn_range, find_turn_start
from chatagent.history.diff import diff_words, to_comparable_text
from chatagent.history.summaries import summarize_state
from chatagent.history.trace import find_last_failure
from chatagent.history.tree import TimelineRow
from chatagent.history.value_summary import summarize_value
from chatagent.history.view import ThreadView
from chatagent.presentation.diffs import render_compact_word_diff
from chatagent.presentation.labels import find_divergence_index, format_action_label, shorten_model_name
from chatagent.presentation.spans import Line, Span
from chatagent.records import SHORT_CHECKPOINT_ID_LENGTH, Message, shorten_checkpoint_id
from chatagent.text import escape_controls, truncate_to_line

_EDIT_ACTIONS = ("edit", "regenerate", "rebase")
_REPLY_ACTIONS = ("reply", "replay", "compare")
_MAX_OTHER_BRANCH_TURNS = 200
_MAX_DIFF_CHARS = 4000  # counted from the first difference between the texts
_MIN_ELIDED_PREFIX_CHARS = 8  # a shorter common prefix is repeated instead of elided


def render_timeline_row(
    view: ThreadView,
    row: TimelineRow,
    head: str | None,
    branch_names: dict[str, str],
    by_turn: bool = True,
    with_model: bool = False,
) -> Line:
    """Return one timeline row: branch lanes, checkpoint ID, branch name, action, excerpt and any error.

    Args:
        view: The thread that contains `row`.
        row: A turn, or one step of a turn.
        head: The ID of the head checkpoint, which is highlighted.
        branch_names: Branch names, keyed by the checkpoint ID of their tip.
        by_turn: Whether rows are turns. If False, a step that a node wrote shows the node's name instead of
            an action and excerpt.
        with_model: Whether to append the name of the model that replied.
    """
    first_step, last_step = row.steps[0], row.steps[-1]
    line = [
        Span(row.lanes, "dim"),
        Span("● ", "accent") if last_step.id == head else Span("○ ", "dim"),
        Span(f"{shorten_checkpoint_id(last_step.id)} ", "accent" if last_step.id == head else "dim"),
    ]
    if last_step.id in branch_names:
        line.append(Span(f"({branch_names[last_step.id]}) ", "accent"))
    error_spans = []
    if failures := [stop for step in row.steps if (stop := find_last_failure(view.reader, step))]:
        line.append(Span("✗ ", "removed"))
        error_spans = [
            Span("  "),
            Span(
                truncate_to_line(f"in {', '.join(failures[-1].where)}: {failures[-1].error}", 120), "removed"
            ),
        ]
    if first_step.source == "loop" and not by_turn:
        return [*line, Span(f"  {escape_controls(first_step.node)}", "dim"), *error_spans]

    model = get_model_suffix(view, row) if with_model else ""
    return [
        *line,
        *_render_row_label(view, row),
        *_render_distinguishing_text(view, row),
        *error_spans,
        *[Span(f"  {model}", "dim")] * bool(model),
    ]


def _render_row_label(view: ThreadView, row: TimelineRow) -> Line:
    """Return the row's action or, among replies from different models, its preset or model name.

    An ordinary send or import has no label.
    """
    action = _get_row_action(row)
    if _is_labeled_by_model(view, row) and (model := get_row_model(view, row)):
        other_short_names = {
            shorten_model_name(other_model, 24)
            for sibling in row.siblings
            if (other_model := get_row_model(view, sibling)) != model
        }
        name = model if shorten_model_name(model, 24) in other_short_names else shorten_model_name(model, 24)
        preset = view.thread_settings.with_trial(row.steps[0].trial_key).trial_settings.get("preset")
        return [Span(f"{truncate_to_line(preset or name)} ", "accent")]
    if action in ("send", "import") and row.steps[-1].message_count != 0:
        return []
    return [Span(f"{format_action_label(action)} ", "dim" if action == "reply" else "strong")]


def _render_distinguishing_text(view: ThreadView, row: TimelineRow) -> Line:
    """Return an edit's word diff, or else the row's text from where it diverges from its siblings' texts."""
    if _get_row_action(row) in _EDIT_ACTIONS and (edit_diff := _render_edit_diff(view, row)):
        return edit_diff
    sibling_replies = [
        sibling
        for sibling in row.siblings
        if _get_row_action(sibling) in _REPLY_ACTIONS and _get_row_action(row) in _REPLY_ACTIONS
    ]
    text, other_texts = (
        _get_row_text(view, row),
        [_get_row_text(view, sibling) for sibling in sibling_replies or row.siblings],
    )
    if (
        sibling_replies
        and sibling_replies[0].steps[0].id < row.steps[0].id
        and text == other_texts[0]
        and _get_row_reply(view, row)
    ):
        return [Span("identical reply", "dim")]
    divergence_index = max(
        (find_divergence_index(text, other_text) for other_text in other_texts if other_text != text),
        default=0,
    )
    return [
        Span(
            "…" + truncate_to_line(text[divergence_index:])
            if divergence_index >= _MIN_ELIDED_PREFIX_CHARS
            else truncate_to_line(text)
        )
    ]


def get_row_model(view: ThreadView, row: TimelineRow) -> str:
    """Return the name of the model that replied in `row`, or "" if the row has no reply."""
    reply = _get_row_reply(view, row)
    return truncate_to_line(reply.model) if reply else ""


def get_model_suffix(view: ThreadView, row: TimelineRow) -> str:
    """Return the model name to append to `row`, or "" if it has no reply or its label names the model."""
    return "" if _is_labeled_by_model(view, row) else get_row_model(view, row)


def list_turns_on_other_branches(view: ThreadView) -> list[TimelineRow]:
    """Return the rows on other branches that end in a reply which the head's transcript lacks.

    The rows are sorted newest first, with one for each distinct reply, up to `_MAX_OTHER_BRANCH_TURNS`.
    """
    head, row_by_reply_key = view.head, dict[object, TimelineRow]()
    head_path_ids, head_messages = (
        {step.id for step in view.load_tree().get_path(head)},
        view.load_messages(head or ""),
    )
    other_rows = (row for row in view.list_timeline_rows() if row.steps[-1].id not in head_path_ids)
    for row in sorted(other_rows, key=lambda row: row.steps[-1].id, reverse=True):
        last_messages = view.load_messages(row.steps[-1].id)[-1:]
        if (
            last_messages
            and last_messages[0].type == "ai"
            and not last_messages[0].call_ids
            and not head_messages.has_same_content(last_messages[0])
        ):
            row_by_reply_key.setdefault(last_messages.get_key(0), row)
        if len(row_by_reply_key) == _MAX_OTHER_BRANCH_TURNS:
            break
    return list(row_by_reply_key.values())


def render_turn_preview(view: ThreadView, row: TimelineRow) -> list[Line]:
    """Return two lines: the prompt and the reply of the last turn at the end of `row`."""
    messages = view.load_messages(checkpoint_id := row.steps[-1].id)
    prompt, reply = messages[find_turn_start(messages, len(messages) - 1)], messages[-1]
    model = Span(f"{shorten_model_name(reply.model, 24)} " * bool(reply.model), "accent")
    return [
        [
            Span(f"{shorten_checkpoint_id(checkpoint_id)} ", "dim"),
            Span(truncate_to_line(prompt.content, 200), "strong"),
        ],
        [Span(" " * (SHORT_CHECKPOINT_ID_LENGTH + 1)), model, Span(truncate_to_line(reply.content, 200))],
    ]


def _is_labeled_by_model(view: ThreadView, row: TimelineRow) -> bool:
    """Return whether `row` is a reply with siblings, in a comparison or among replies of different models."""
    if _get_row_action(row) not in _REPLY_ACTIONS or not row.siblings:
        return False
    models = {
        get_row_model(view, candidate)
        for candidate in (row, *row.siblings)
        if _get_row_action(candidate) in _REPLY_ACTIONS
    }
    return len(models - {""}) > 1 or _get_row_action(row) == "compare"


def _get_row_action(row: TimelineRow) -> str:
    """Return the row's action, or "reply" if the row is the remainder of a turn that a fork splits."""
    return "reply" if row.steps[0].source == "loop" else row.steps[0].action


def _get_row_reply(view: ThreadView, row: TimelineRow) -> Message | None:
    """Return the row's last message, or None if no node ran in the row or that message is a prompt."""
    if not any(step.source == "loop" for step in row.steps):
        return None
    messages = view.load_messages(row.steps[-1].id)
    return messages[-1] if messages and messages[-1].type != "human" else None


def _get_row_text(view: ThreadView, row: TimelineRow) -> str:
    """Return the text that represents `row`: its edited channel, its graph input or its target message."""
    first_step, action = row.steps[0], _get_row_action(row)
    if first_step.replaced_channel:
        return summarize_state(
            {
                first_step.replaced_channel: view.load_channel_values(first_step.id).get(
                    first_step.replaced_channel
                )
            }
        )
    if first_step.has_raw_input and first_step.target is None and first_step.is_traced:
        return summarize_value(view.reader.load_graph_input(first_step.id))
    messages = view.load_messages((first_step.parent or "") if action == "remove" else row.steps[-1].id)
    position = (
        len(messages) - 1 if first_step.target is None or first_step.source == "loop" else first_step.target
    )
    if not 0 <= position < len(messages):
        return ""
    if action in (*_REPLY_ACTIONS, "pick"):
        # An earlier row already shows this prompt, so show the new reply instead.
        parent_messages = view.load_messages(first_step.parent or "")
        if (
            position < len(parent_messages)
            and parent_messages[position].id == messages[position].id
            and messages[position].type == "human"
        ):
            replies = [messages[index] for index in find_turn_range(messages, position)[1:]]
            return _get_message_text(replies[-1]) if replies else "(no reply)" * (len(row.steps) > 1)
    return _get_message_text(messages[position])


def _get_message_text(message: Message) -> str:
    return message.content or to_comparable_text(message)


def _render_edit_diff(view: ThreadView, row: TimelineRow) -> Line:
    """Return the word diff of the row's edit, or an empty line if the row changed no message's content.

    The diff starts at the first changed word, because a row is too narrow for the unchanged prefix.
    """
    first_step = row.steps[0]
    before, after = view.load_messages(first_step.parent or ""), view.load_messages(row.steps[-1].id)
    if first_step.target is None or not 0 <= first_step.target < min(len(before), len(after)):
        return []
    old_message, new_message = before[first_step.target], after[first_step.target]
    if old_message.id != new_message.id or old_message.content == new_message.content:
        return []
    start = find_divergence_index(old_message.content, new_message.content)
    segments = diff_words(
        *(text[start : start + _MAX_DIFF_CHARS] for text in (old_message.content, new_message.content))
    )
    return [*[Span("…", "dim")] * bool(start), *render_compact_word_diff(segments)]
