"""Tracks artifacts: the canvases, documents and files that a chat application displays beside the messages.

An imported reply includes the full text of each artifact that it created or edited, as of that reply.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from chatagent.interchange.markup import format_code_block, format_label, join_paragraphs
from chatagent.interchange.skipped_content import SkippedKind

# The limit per conversation. Each edit repeats the entire artifact, so a small export could expand to a huge
# thread.
MAX_EDITED_CHARACTERS = 50_000_000


class Artifact(NamedTuple):
    """One version of an artifact. Its `str` is a labelled Markdown code block."""

    title: str
    language: str
    text: str
    version: int | None = None  # ChatGPT's canvas version number
    is_missing_edits: bool = False  # an edit is absent from the export, or could not be applied

    def __str__(self) -> str:
        kind = "document, with some edits missing" if self.is_missing_edits else "document"
        heading = format_label(kind, self.title) if self.title or self.is_missing_edits else ""
        return join_paragraphs([heading, format_code_block(self.text, self.language)])


# The artifacts of one branch, with the most recently used last. Branches share it, so it is never mutated.
ArtifactsById = dict[str, Artifact]


class ReplySegment(NamedTuple):
    """A part of a reply's text: either prose or a rendered artifact."""

    text: str
    artifact_id: str | None = None  # None for prose
    repeats_earlier_text: bool = False  # whether it includes text of earlier messages, as an edit does


def put_artifact(artifacts: ArtifactsById, artifact_id: str, artifact: Artifact) -> ArtifactsById:
    """Return a copy of `artifacts` with `artifact` as the most recently used entry."""
    updated = dict(artifacts)
    updated.pop(artifact_id, None)
    updated[artifact_id] = artifact
    return updated


def append_segment(segments: Iterable[ReplySegment], segment: ReplySegment) -> list[ReplySegment]:
    """Return `segments` with `segment` appended.

    An edited artifact replaces its earlier segments, so a reply with several edits shows the artifact once.
    """
    return [
        *(
            existing
            for existing in segments
            if not (segment.repeats_earlier_text and existing.artifact_id == segment.artifact_id)
        ),
        segment,
    ]


def join_segments(segments: Iterable[ReplySegment]) -> str:
    """Join the texts of `segments` as paragraphs."""
    return join_paragraphs(segment.text for segment in segments)


def build_fallback_text(segments: Sequence[ReplySegment]) -> str | None:
    """Return a reply's `ConversationNode.fallback_text`: its segments that do not repeat earlier messages.

    Returns:
        None if the reply has no artifact. "" if it has only artifacts, because a previous import may have
        skipped such a reply.
    """
    if all(segment.artifact_id is None for segment in segments):
        return None
    has_prose = any(segment.artifact_id is None and segment.text.strip() for segment in segments)
    return join_segments(segment for segment in segments if has_prose and not segment.repeats_earlier_text)


class ArtifactEditor:
    """An editor for the artifacts of one conversation, which limits their total size.

    Attributes:
        remaining_characters: The unused part of `MAX_EDITED_CHARACTERS`.
    """

    def __init__(self, skipped_counts: Counter[SkippedKind]) -> None:
        self._skipped_counts = skipped_counts
        self.remaining_characters = MAX_EDITED_CHARACTERS

    def apply_edit(
        self,
        artifacts: ArtifactsById,
        artifact_id: str,
        transform: Callable[[str], str | None],
        new_text: str,
    ) -> tuple[ArtifactsById, ReplySegment]:
        """Edit an artifact, and return the updated artifacts and the segment to add to the reply.

        The edit fails if the artifact is unknown, the size limit is reached, or `transform` returns None. A
        failed edit is counted as skipped, and its segment shows only `new_text`.

        Args:
            artifacts: The artifacts of the branch.
            artifact_id: The artifact to edit.
            transform: Maps the artifact's text to the edited text, or to None if the edit does not apply.
            new_text: The text that the edit inserts.
        """
        original = artifacts.get(artifact_id)
        edited_text = (
            transform(original.text) if original and len(original.text) < self.remaining_characters else None
        )
        if original and edited_text is not None:
            self.remaining_characters -= len(edited_text)
            edited = original._replace(text=edited_text)
            return put_artifact(artifacts, artifact_id, edited), ReplySegment(
                str(edited), artifact_id, repeats_earlier_text=True
            )
        self._skipped_counts[SkippedKind.EDIT] += 1
        if original:
            artifacts = put_artifact(artifacts, artifact_id, original._replace(is_missing_edits=True))
        heading = format_label("edit that could not be applied", original.title if original else artifact_id)
        return artifacts, ReplySegment(
            join_paragraphs([heading, format_code_block(new_text, original.language if original else "")])
        )
