"""Reconstructs ChatGPT's canvas documents from the model's calls to the `canmore` tool.

A call contains the content or the edits, and its tool result contains the document's ID and version.
"""

import time
from collections import Counter
from functools import partial
from typing import Any

from chatagent.interchange.importers import regex_subprocess
from chatagent.interchange.importers.artifacts import (
    Artifact,
    ArtifactEditor,
    ArtifactsById,
    ReplySegment,
    put_artifact,
)
from chatagent.interchange.importers.optional_fields import coerce_to_dict, filter_dicts, get_string
from chatagent.interchange.markup import format_bullet_list, format_label, join_paragraphs
from chatagent.interchange.skipped_content import SkippedKind

UPDATE_TIMEOUT_SECONDS, TOTAL_REGEX_TIMEOUT_SECONDS = 1.0, 20.0
_MATCH_ALL_PATTERNS = (".*", "(?s).*", "^.*$", r"[\s\S]*")


def _get_canvas_metadata(message: dict[str, Any]) -> dict[str, Any]:
    return coerce_to_dict(coerce_to_dict(message.get("metadata")).get("canvas"))


def is_failed_result(result: dict[str, Any]) -> bool:
    """Return whether the tool message `result` reports that its canvas call failed."""
    is_error = coerce_to_dict(result.get("content")).get("content_type") == "system_error"
    return is_error or bool(_get_canvas_metadata(result).get("is_failure"))


class CanvasTracker:
    """An interpreter for the canvas changes of one conversation, which limits their total regex time."""

    def __init__(self, skipped_counts: Counter[SkippedKind]) -> None:
        self._skipped_counts, self._editor = skipped_counts, ArtifactEditor(skipped_counts)
        self._remaining_seconds = TOTAL_REGEX_TIMEOUT_SECONDS

    def apply_tool_call(
        self, artifacts: ArtifactsById, node_id: str, arguments: str, result: dict[str, Any]
    ) -> tuple[ArtifactsById, ReplySegment]:
        """Apply a `canmore` call that creates, updates or comments on a canvas.

        Args:
            artifacts: The artifacts of the branch before the call.
            node_id: The ID of the call's node, which identifies a new canvas if `result` has no ID for it.
            arguments: The call's arguments, as JSON text.
            result: The raw tool message that answers the call, or an empty dict.

        Returns:
            The updated artifacts, and the segment to add to the reply.
        """
        fields, canvas_metadata = coerce_to_dict(arguments), _get_canvas_metadata(result)
        if comments := filter_dicts(fields.get("comments")):
            lines = (
                f"{get_string(comment, 'pattern')}: {get_string(comment, 'comment')}" for comment in comments
            )
            return artifacts, ReplySegment(
                format_bullet_list(format_label("comments on the document"), lines)
            )
        if updates := filter_dicts(fields.get("updates")):
            artifact_id = (
                get_string(canvas_metadata, "textdoc_id")
                or get_string(fields, "textdoc_id")
                or next(reversed(artifacts), "")
            )
            artifacts = self._record_version(artifacts, artifact_id, canvas_metadata.get("from_version"))
            artifacts, segment = self._apply_updates(artifacts, artifact_id, updates, canvas_metadata)
        else:
            artifact_id = get_string(canvas_metadata, "textdoc_id") or node_id
            # Truncated arguments are not valid JSON, but the user saw the partial document, so keep the text.
            artifact = _parse_artifact(fields) if "content" in fields else Artifact("", "", arguments)
            artifacts, segment = (
                put_artifact(artifacts, artifact_id, artifact),
                ReplySegment(str(artifact), artifact_id),
            )
        if artifact_id in artifacts and isinstance(version := canvas_metadata.get("version"), int):
            artifacts = put_artifact(artifacts, artifact_id, artifacts[artifact_id]._replace(version=version))
        return artifacts, segment

    def apply_user_changes(
        self, artifacts: ArtifactsById, message: dict[str, Any]
    ) -> tuple[ArtifactsById, list[ReplySegment]]:
        """Apply the canvases that the user created, opened or edited, according to the metadata of `message`.

        Returns:
            The updated artifacts, and a segment for each canvas that the user created.
        """
        canvas_metadata, segments = _get_canvas_metadata(message), []
        for fields in filter_dicts(canvas_metadata.get("user_created_textdocs")):
            artifact_id, artifact = (
                get_string(fields, "user_created_temp_textdoc_id"),
                _parse_artifact(fields),
            )
            artifacts = put_artifact(artifacts, artifact_id, artifact)
            segments.append(ReplySegment(str(artifact), artifact_id))
        artifact_id = get_string(canvas_metadata, "textdoc_id")
        if user_artifact := artifacts.get(
            get_string(canvas_metadata, "user_created_temp_textdoc_id") or "none"
        ):
            artifacts = put_artifact(artifacts, artifact_id, user_artifact)
        if canvas_metadata.get("has_user_edit"):
            artifacts = self._record_user_edit(artifacts, artifact_id or next(reversed(artifacts), ""))
        elif coerce_to_dict(message.get("author")).get("role") != "tool":
            artifacts = self._record_version(artifacts, artifact_id, canvas_metadata.get("version"))
        return artifacts, segments

    def _record_version(self, artifacts: ArtifactsById, artifact_id: str, version: Any) -> ArtifactsById:
        """Set the artifact's `version`. A version greater than the last known one implies a user edit."""
        if artifact_id not in artifacts or not isinstance(version, int):
            return artifacts
        if (known_version := artifacts[artifact_id].version) is not None and version > known_version:
            artifacts = self._record_user_edit(artifacts, artifact_id)
        return put_artifact(artifacts, artifact_id, artifacts[artifact_id]._replace(version=version))

    def _record_user_edit(self, artifacts: ArtifactsById, artifact_id: str) -> ArtifactsById:
        """Count a user edit as skipped and flag the artifact, because exports omit the edit's content."""
        self._skipped_counts[SkippedKind.USER_EDIT] += 1
        if artifact_id not in artifacts:
            return artifacts
        return put_artifact(
            artifacts, artifact_id, artifacts[artifact_id]._replace(version=None, is_missing_edits=True)
        )

    def _apply_updates(
        self,
        artifacts: ArtifactsById,
        artifact_id: str,
        updates: list[dict[str, Any]],
        canvas_metadata: dict[str, Any],
    ) -> tuple[ArtifactsById, ReplySegment]:
        """Apply the regex `updates` of one call, and return the updated artifacts and the reply segment."""
        replacements = [
            (get_string(update, "pattern"), get_string(update, "replacement"), bool(update.get("multiple")))
            for update in updates
        ]
        rewrite_indexes = [
            index for index, replacement in enumerate(replacements) if replacement[0] in _MATCH_ALL_PATTERNS
        ]
        # Most updates rewrite the entire document, which needs neither the old text nor a regex subprocess.
        if rewrite_indexes:
            original = artifacts.get(artifact_id) or _parse_artifact(canvas_metadata)
            artifact = original._replace(text=replacements[rewrite_indexes[-1]][1], is_missing_edits=False)
            artifacts = put_artifact(artifacts, artifact_id, artifact)
            if rewrite_indexes[-1] == len(replacements) - 1:
                return artifacts, ReplySegment(str(artifact), artifact_id)
        remaining = replacements[rewrite_indexes[-1] + 1 :] if rewrite_indexes else replacements
        new_text = join_paragraphs(replacement for _, replacement, _ in replacements)
        return self._editor.apply_edit(
            artifacts, artifact_id, partial(self._apply_replacements, remaining), new_text
        )

    def _apply_replacements(
        self, replacements: list[regex_subprocess.RegexReplacement], text: str
    ) -> str | None:
        """Return the edited `text`, or None if a replacement fails or the time budget is exhausted."""
        if self._remaining_seconds <= 0:
            return None
        start_time = time.monotonic()
        edited_text = regex_subprocess.apply_replacements(
            text, replacements, UPDATE_TIMEOUT_SECONDS, self._editor.remaining_characters
        )
        self._remaining_seconds -= time.monotonic() - start_time
        return edited_text


def _parse_artifact(fields: dict[str, Any]) -> Artifact:
    canvas_type = get_string(fields, "type", "textdoc_type")
    language = {"document": "markdown", "code/react": "jsx"}.get(
        canvas_type, canvas_type.removeprefix("code/")
    )
    return Artifact(get_string(fields, "name", "title"), language, get_string(fields, "content"))
