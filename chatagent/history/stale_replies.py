"""Detecting stale replies: replies whose request had a message that has since been edited or removed.

Each reply stores only the positions of the messages in its request. The changes are found by reading the
branch backward, and only as far as the reply in question.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from chatagent.history.checkpoint_history import CheckpointHistory
from chatagent.history.diff import Diff
from chatagent.records import Message, Step
from chatagent.storage.message_list import MessageList


class _Rewrite(NamedTuple):
    """The transcripts around a step in which the user replaced, removed or cherry-picked messages."""

    before: MessageList
    after: MessageList
    rewritten_ids: set[str]  # the IDs of the replaced and removed messages


class _ReplyOrigin(NamedTuple):
    """The conversation from which one reply was generated.

    Attributes:
        transcript: A transcript whose positions are as they were when the model wrote the reply.
        position: The reply's position in `transcript`.
        baseline: The message versions from when the model wrote the reply, or the user last edited it.
        rewritten_ids: The IDs of the messages that were replaced or removed after `baseline`.
        pick_destination: For a cherry-picked reply, the transcript just after the cherry-pick.
    """

    transcript: MessageList
    position: int
    baseline: MessageList
    rewritten_ids: set[str]
    pick_destination: MessageList


class StaleReplyDetector:
    """The staleness check for the replies at one checkpoint, which caches the steps that it reads.

    Args:
        history: The thread's checkpoints.
        checkpoint_id: The checkpoint whose ancestry is searched for edits, or None to skip the search.
        messages: The transcript at the checkpoint.
        window_size: The assumed request length for a reply that records no positions. None means all the
            earlier messages.
        load_detector: Returns the detector for another checkpoint ID: the source of a cherry-picked reply.
    """

    def __init__(
        self,
        history: CheckpointHistory,
        checkpoint_id: str | None,
        messages: MessageList,
        window_size: int | None,
        load_detector: Callable[[str], StaleReplyDetector],
    ) -> None:
        self._history, self._messages, self._window_size = history, messages, window_size
        self._load_detector = load_detector
        self._steps: Iterator[Step] = history.iter_ancestry(checkpoint_id)
        self._oldest_message_count = len(messages)  # at the oldest step that has been read
        self._rewrites: list[_Rewrite] = []  # newest first
        self._diff_cache: dict[int, Diff | None] = {}

    def get_request_diff(self, position: int) -> Diff | None:
        """Return the changes to the request of the reply at `position`, or None if it is not stale."""
        if position not in self._diff_cache:
            is_reply = position < len(self._messages) and self._messages[position].type == "ai"
            self._diff_cache[position] = self._compute_request_diff(position) if is_reply else None
        return self._diff_cache[position]

    def _compute_request_diff(self, position: int) -> Diff | None:
        transcript, reader = self._messages, self._messages.reader
        origin = self._find_origin(position)
        if (sent_messages := self._list_request_at_pick_source(transcript[position])) is None:
            sent_messages = self._list_request_messages(origin, origin.rewritten_ids)
        else:  # ignore messages that were intact at the cherry-pick and that only a node has since removed
            sent_messages = [
                message
                for message in sent_messages
                if message.id in origin.rewritten_ids or not origin.pick_destination.has_same_content(message)
            ]
        if not sent_messages:
            return None
        current_positions = (transcript.find_position(message.id) for message in sent_messages)
        diff = Diff(
            MessageList(reader, sent_messages),
            MessageList(reader, [transcript[index] for index in current_positions if index is not None]),
        )
        return diff if diff.entries else None

    def _list_request_at_pick_source(self, reply: Message) -> list[Message] | None:
        """Return the request messages of a cherry-picked `reply`, from its source branch.

        Returns None if `reply` was not cherry-picked, or differs from its source, or the source was pruned.
        """
        if not (reply.picked_from and self._history.reader.load_step(reply.picked_from)):
            return None
        source_detector = self._load_detector(reply.picked_from)
        if not source_detector._messages.has_same_content(reply):
            return None
        return source_detector._list_request_messages(
            source_detector._find_origin(source_detector._messages.find_position(reply.id) or 0)
        )

    def _list_request_messages(
        self, origin: _ReplyOrigin, message_ids: set[str] | None = None
    ) -> list[Message]:
        """Return the baseline versions of a reply's request messages, optionally only `message_ids`."""
        if message_ids is not None and not message_ids:
            return []
        request_ranges = origin.transcript[origin.position].request_ranges
        if request_ranges is None:
            start = max(0, origin.position - self._window_size) if self._window_size else 0
            request_ranges = [range(start, origin.position)]
        candidate_positions = (
            range(origin.position)
            if message_ids is None
            else map(origin.transcript.find_position, message_ids)
        )
        positions = sorted(
            position
            for position in candidate_positions
            if position is not None and any(position in request_range for request_range in request_ranges)
        )
        baseline_positions = (
            origin.baseline.find_position(origin.transcript[position].id)
            for position in positions
            if position < origin.position
        )
        return [origin.baseline[position] for position in baseline_positions if position is not None]

    def _find_origin(self, position: int) -> _ReplyOrigin:
        """Trace the reply at `position` backward through the rewrites, to when it was generated or picked."""
        reply_id, transcript = self._messages[position].id, self._messages
        baseline, rewritten_ids, pick_destination = None, set[str](), transcript
        for rewrite_index in count():
            rewrite = self._find_rewrite(rewrite_index, position) if reply_id else None
            if rewrite is None or rewrite.after.find_position(reply_id) is None:
                break
            pick_destination = rewrite.after
            if (earlier_position := rewrite.before.find_position(reply_id)) is None:
                break
            if reply_id in rewrite.rewritten_ids:
                if not transcript[position].metadata.get("edited"):
                    break
                # The user who edited the reply saw the conversation as it was then.
                baseline = baseline or transcript
            if baseline is None:
                rewritten_ids |= rewrite.rewritten_ids
            transcript, position = rewrite.before, earlier_position
        return _ReplyOrigin(transcript, position, baseline or transcript, rewritten_ids, pick_destination)

    def _find_rewrite(self, index: int, position: int) -> _Rewrite | None:
        """Return the rewrite at `index`, counted from the newest, or None if there is none.

        Reading stops at the first step whose transcript is too short to have a message at `position`.
        """
        while (
            len(self._rewrites) <= index
            and self._oldest_message_count > position
            and (step := next(self._steps, None))
        ):
            if step.message_count is not None:
                self._oldest_message_count = step.message_count
            if not step.may_rewrite_messages:
                continue
            before = self._history.load_messages(step.parent or "")
            after = self._history.load_messages(step.id)
            if step.action == "pick" or not after.starts_with(before):
                self._rewrites.append(
                    _Rewrite(
                        before,
                        after,
                        {before[old_position].id for old_position in before.list_differing_positions(after)},
                    )
                )
                self._oldest_message_count = len(before)
        return self._rewrites[index] if index < len(self._rewrites) else None
