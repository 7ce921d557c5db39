"""The conditions that enable commands. `TuiCommand.condition` names one of them."""

from chatagent.tui.session import Session


def evaluate_conditions(session: Session, is_suggesting: bool, is_comparing: bool) -> dict[str, object]:
    """Map each condition name to a value that is truthy if the condition currently holds.

    `is_suggesting` and `is_comparing` are whether the suggestion list and the comparison pane are visible.
    """
    snapshot, is_read_only = session.snapshot, session.chat.store.is_read_only
    return {
        "": True,
        "suggestions": is_suggesting,
        "busy": session.action_queue,
        "pending": snapshot.questions
        and not (session.action_queue or session.viewed_checkpoint_id or is_comparing),
        "messages": snapshot.messages,
        "checkpoints": snapshot.step,
        "truncated reply": snapshot.profile.streams_single_reply
        and snapshot.messages
        and snapshot.messages[-1].can_continue,
        "read-only": is_read_only and snapshot.step,
        "graph": session.profile.is_traced,
        "traced checkpoint": snapshot.step and snapshot.profile.is_traced,
        "thread settings": session.profile.uses_thread_settings and not is_read_only,
        "windowed messages": snapshot.messages and snapshot.profile.has_window,
        "comparison": is_comparing,
        "running comparison": is_comparing and session.running_action,
        "workspace": session.chat.config.workspace and session.profile.uses_thread_settings and snapshot.step,
        "summary": snapshot.summary,
        "attachments": session.attachments,
    }
