"""The prompts that a rebase has yet to replay."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from chatagent.errors import ChatError
from chatagent.history.snapshot import Snapshot
from chatagent.records import QueuedPrompt
from chatagent.text import pluralize


class RebaseQueue:
    """A run's queued prompts, oldest first.

    Each checkpoint of the run stores a reference to the first one. `ThreadView.list_queued_prompts` rebuilds
    the queue from that reference, so a rebase survives an interrupt, a failure or a crash.
    """

    def __init__(self, prompts: Iterable[QueuedPrompt] = ()) -> None:
        self._prompts = deque(prompts)

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[QueuedPrompt]:
        return iter(self._prompts)

    def replace_prompts(self, prompts: Iterable[QueuedPrompt]) -> None:
        """Start a new rebase of `prompts`, discarding the prompts that were queued."""
        self._prompts = deque(prompts)

    def clear(self) -> None:
        """Abandon the rebase: later checkpoints do not refer to it."""
        self._prompts.clear()

    def drain_prompts(
        self, is_paused: Callable[[], bool], report_progress: Callable[[str], None]
    ) -> Iterator[QueuedPrompt]:
        """Remove and yield each prompt in order, until the queue is empty or `is_paused` returns True.

        A prompt is removed before it is yielded, so the checkpoints of its turn refer to the next one.
        """
        while self._prompts and not is_paused():
            report_progress(f"Replaying, {pluralize(len(self), 'prompt')} remaining")
            yield self._prompts.popleft()

    def build_metadata(self) -> dict[str, Any]:
        """Return the checkpoint metadata that locates the first queued prompt, if there is one."""
        if not self._prompts:
            return {}
        checkpoint_id, position, turn_input = self._prompts[0]
        location = (
            {"chat_queue_after": turn_input.parent_checkpoint_id}
            if turn_input
            else {"chat_queue_from": position}
        )
        return {"queue": checkpoint_id, **location}

    def add_resume_hint(self, error: ChatError, get_snapshot: Callable[[], Snapshot]) -> None:
        """If `error` stopped a rebase, append the count of prompts that remain stored to its hint."""
        if self._prompts and (stored_prompts := get_snapshot().queued):
            prompt_count = pluralize(len(stored_prompts), "prompt")
            hint = f"The rebase has {prompt_count} still to replay. Replay resumes it."
            error.hint = f"{error.hint} {hint}".strip()
