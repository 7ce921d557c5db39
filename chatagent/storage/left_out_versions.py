"""Track the message versions that are left out of requests. The record is per thread, for all branches.

A checkpoint's `settings.marks` is a copy for the graph's nodes, keyed by message ID, which each run updates.
That copy is authoritative only for a version that the thread has no entry for, as after an import of plain
checkpoints.
"""

import hashlib
import json
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any

from chatagent.records import LEFT_OUT, Message

REVISION_KEY = "revision"  # in `response_metadata`; distinguishes a regenerated message with identical text
# Returns the versions that one transcript has of the given message IDs, keyed by ID.
type VersionLookup = Callable[[Collection[str]], Mapping[str, Message]]


def compute_fingerprint(message: Message) -> str:
    """Return a digest that identifies this version among the others with its message ID."""
    calls = [(call.name, call.args) for call in message.tool_calls]
    content = [message.type, message.full_text, calls, message.metadata.get(REVISION_KEY)]
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:16]


def add_revision(response_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `response_metadata` that gives its message a fingerprint of its own."""
    return {**response_metadata, REVISION_KEY: uuid.uuid4().hex[:8]}


class LeftOutVersions:
    """An editable copy of `ThreadMetadata.left_out`. `has_changed` tells whether to save it."""

    def __init__(self, statuses: Mapping[str, Mapping[str, bool]]) -> None:
        # By message ID, then by fingerprint. False overrides the mark that older checkpoints still have.
        self.statuses: dict[str, dict[str, bool]] = {
            str(message_id): {str(fingerprint): bool(status) for fingerprint, status in versions.items()}
            for message_id, versions in statuses.items()
        }
        self.has_changed = False

    def __contains__(self, message: Message) -> bool:
        versions = self.statuses.get(message.id)
        return versions is not None and versions.get(compute_fingerprint(message), False)

    @property
    def message_ids(self) -> Collection[str]:
        """The message IDs that have a version that is, or once was, left out."""
        return self.statuses.keys()

    def set_status(self, message: Message, is_left_out: bool) -> None:
        """Record whether this version of `message` is left out."""
        if is_left_out != (message in self):
            self.statuses.setdefault(message.id, {})[compute_fingerprint(message)] = is_left_out
            self.has_changed = True

    def include_checkpoint_marks(self, marks: Mapping[str, str], get_versions: VersionLookup) -> None:
        """Add the versions that one checkpoint's `marks` leave out, unless they have an entry already."""
        for message in get_versions(
            [message_id for message_id, mark in marks.items() if mark == LEFT_OUT]
        ).values():
            if compute_fingerprint(message) not in self.statuses.get(message.id, ()):
                self.set_status(message, True)

    def resolve_marks(self, marks: Mapping[str, str], get_versions: VersionLookup) -> dict[str, str]:
        """Return a checkpoint's `marks` with "left out" on exactly the versions that are left out now."""
        self.include_checkpoint_marks(marks, get_versions)
        other_marks = {message_id: mark for message_id, mark in marks.items() if mark != LEFT_OUT}
        versions = get_versions(self.message_ids).values()
        return other_marks | {version.id: LEFT_OUT for version in versions if version in self}

    def replace_fingerprints(self, replacements: Mapping[tuple[str, str], str | None]) -> None:
        """Rename entries, given by message ID and fingerprint, after an erasure. None deletes the entry."""
        statuses: dict[str, dict[str, bool]] = {}
        for message_id, versions in self.statuses.items():
            for fingerprint, is_left_out in versions.items():
                if replacement := replacements.get((message_id, fingerprint), fingerprint):
                    renamed = statuses.setdefault(message_id, {})
                    renamed[replacement] = is_left_out or renamed.get(replacement, False)
        self.has_changed |= statuses != self.statuses
        self.statuses = statuses
