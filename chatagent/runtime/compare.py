"""Running several models on one prompt concurrently, each on its own branch from the prompt's checkpoint."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any

from chatagent.errors import Cancelled, ChatError, ModelFailure, StorageError, UsageError
from chatagent.events import Answered, Asked
from chatagent.history.thread_settings import ActionSettings
from chatagent.records import MAX_COMPARED_MODELS, Answer
from chatagent.runtime.run import Run
from chatagent.runtime.run_options import RunOptions
from chatagent.system.signals import SIGNAL_POLL_SECONDS


def build_candidate_overrides(models: Sequence[str], presets: Sequence[str]) -> list[dict[str, Any]]:
    """Return the setting overrides for each candidate: first the `models`, then the `presets`.

    Raises:
        TypeError: `models` or `presets` is a string rather than a sequence of names.
        UsageError: There are fewer than 2 or more than `MAX_COMPARED_MODELS` candidates.
    """
    if isinstance(models, str) or isinstance(presets, str):
        raise TypeError("`models` and `presets` must be lists of names, not strings")
    overrides = [*({"model": spec} for spec in models), *({"preset": name} for name in presets)]
    if not 2 <= len(overrides) <= MAX_COMPARED_MODELS:
        cause = f"A comparison takes 2 to {MAX_COMPARED_MODELS} models or presets, not {len(overrides)}."
        raise UsageError(cause, "Name each with `models=` or `presets=`.")
    return overrides


def run_comparison(prompt_run: Run, candidates: Sequence[ActionSettings]) -> list[Answer]:
    """Run each of `candidates` on the prompt that `prompt_run` has written, and return their answers.

    The head moves to the first answer without an error, or else to the first that has any content.

    Raises:
        Cancelled: The entire action was cancelled.
        ModelFailure: Every candidate failed.
    """
    action, prompt_snapshot = prompt_run.action, prompt_run.cursor.get_snapshot()
    # Every model may call the same tool, so an effect requires approval, as it does in a replay.
    options = RunOptions(is_concurrent=True, is_rerun=True)
    runs = [
        Run(action.derive_trial(candidate), prompt_snapshot, options, prompt_run.queue)
        for candidate in candidates
    ]
    for run in runs:
        action.listener(Asked(_get_model_spec(run), _get_preset_name(run), run=run.id))
    answers = _run_concurrently(runs)

    usable_results = [
        (run, answer) for run, answer in zip(runs, answers, strict=True) if answer.content or not answer.error
    ]
    if usable_results:
        with action.view.catalog.db.transaction():
            action.save_settings()
            min(usable_results, key=lambda result: bool(result[1].error))[0].take_head()
    if action.controller.is_cancelled:
        raise Cancelled
    if all(answer.error for answer in answers):
        causes = " ".join(f"{answer.model}: {answer.error}" for answer in answers)
        raise ModelFailure(f"No model finished. {causes}", "Your message is saved.")
    return answers


def _run_concurrently(runs: Sequence[Run]) -> list[Answer]:
    """Run each of `runs` in its own Python thread, and return their answers. SIGINT cancels all of them."""
    with ThreadPoolExecutor(len(runs)) as pool:
        # The context variables hold the LangSmith tracing setting, and the PostgreSQL connection that has the
        # thread's lock.
        futures = [pool.submit(copy_context().run, _run_candidate, run) for run in runs]
        try:
            while wait(futures, SIGNAL_POLL_SECONDS).not_done:
                pass
        except KeyboardInterrupt:
            runs[0].action.controller.cancel()
    return [future.result() for future in futures]


def _run_candidate(run: Run) -> Answer:
    """Execute the pending turn of `run`, and report and return its `Answer`, which records any failure."""
    start_time, error = time.monotonic(), None
    try:
        run.resume_pending()
    except StorageError:
        raise
    except ChatError as failure:
        error = failure.cause
    seconds, snapshot = round(time.monotonic() - start_time, 2), run.cursor.get_snapshot()
    replies = [
        message for message in snapshot.messages[len(run.start.messages) :] if message.role == "assistant"
    ]
    costs = [cost for reply in replies if (cost := reply.metadata.get("cost")) is not None]
    content = "\n\n".join(filter(None, (reply.content for reply in replies)))
    answer = Answer(
        model=_get_model_spec(run),
        preset=_get_preset_name(run),
        checkpoint=snapshot.checkpoint or "",
        content=content,
        seconds=seconds,
        cost=sum(costs) if costs else None,
        error=error,
        cut_short=any(reply.metadata.get("cut_short") for reply in replies),
        pending=snapshot.pending,
    )
    run.action.listener(Answered(answer, run=run.id))
    return answer


def _get_model_spec(run: Run) -> str:
    return run.settings.model or run.settings.fallback_model


def _get_preset_name(run: Run) -> str | None:
    return run.action.action_settings.overrides.get("preset") or None
