"""Estimating the prefix of the next request that the provider may have in its prompt cache."""

from dataclasses import replace

from chatagent.agent.request_conditions import RequestConditions
from chatagent.context.request import Request
from chatagent.history.snapshot import Snapshot
from chatagent.history.thread_settings import apply_recorded_settings
from chatagent.history.view import ThreadView
from chatagent.records import Step
from chatagent.storage.left_out_versions import LeftOutVersions

_MAX_ANCESTORS_SEARCHED = 200


def find_cached_prefix(view: ThreadView, snapshot: Snapshot, request: Request) -> Request | None:
    """Return the common prefix of `request` and the last request that was sent on the branch of `snapshot`.

    Returns None if there is no recent request, if it went to another model, or if no prefix is shared.
    """
    if (step := _find_last_model_step(view, snapshot.step)) is None:
        return None
    before, after = view.load_stored_snapshot(step.parent or ""), view.load_stored_snapshot(step.id)
    recorded_settings = after.recorded_settings
    if snapshot.next_conditions.settings.model not in (None, recorded_settings.get("model")):
        return None
    past_conditions = RequestConditions(
        apply_recorded_settings(view.settings, recorded_settings), recorded_settings.get("context")
    )
    state = {**before.state, "recalled": after.state.get("recalled")}  # `recalled` is written with the reply
    # Use only the checkpoint's stored marks, because the earlier request was built with them.
    return request.find_common_prefix(
        replace(
            before, conditions=past_conditions, state=state, left_out_versions=LeftOutVersions({})
        ).request
    )


def _find_last_model_step(view: ThreadView, step: Step | None) -> Step | None:
    """Return `step` or its nearest ancestor that the `model` node wrote, within the search limit."""
    for _ in range(_MAX_ANCESTORS_SEARCHED):
        if step is None or step.parent is None:
            return None
        if (step.source, step.node) == ("loop", "model"):
            return step
        step = view.reader.load_step(step.parent)
    return None
