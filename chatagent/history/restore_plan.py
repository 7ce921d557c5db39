"""The records that describe a workspace restore: its plan and its result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from chatagent.history.file_versions import FileHistory, FileVersion


@dataclass(frozen=True)
class FileChange:
    """The planned change to one file.

    Attributes:
        path: The file's path, relative to the workspace.
        current_content: The bytes on disk, or None if the file does not exist.
        restored_content: The bytes to restore, or None to delete the file.
        confirmation_reason: The reason why this change needs its own confirmation, or "" if it needs none.
        is_out_of_date: Whether the last written version differs from the checkpoint's version. It is False if
            only the user's edits make the file differ.
        history: The file's versions.
        version: The version to restore.
    """

    path: str
    current_content: bytes | None
    restored_content: bytes | None
    confirmation_reason: str
    is_out_of_date: bool
    history: FileHistory = field(repr=False, compare=False)
    version: FileVersion = field(repr=False, compare=False)


class RestorePlan(NamedTuple):
    """The changes that `restore` would make.

    Attributes:
        workspace: The directory in which files are restored.
        changes: The files that differ from the checkpoint's versions.
        errors: Maps the path of each file that cannot be restored to the reason.
        other_workspaces: The other directories that the agent wrote in, which are not restored.
    """

    workspace: Path
    changes: list[FileChange]
    errors: dict[str, str]
    other_workspaces: list[str]


class RestoreResult(NamedTuple):
    """The outcome of a restore.

    Attributes:
        restored: The paths of the files that were written or deleted.
        skipped: Maps the path of each skipped file to the reason.
    """

    restored: list[str]
    skipped: dict[str, str]


def format_skip_warnings(reasons: dict[str, str]) -> list[str]:
    """Return one warning for each skipped file in `reasons`, which maps a path to a reason."""
    return [f"Skipped: {path}. {reason}" for path, reason in reasons.items()]
