"""Restoring the files that the agent wrote to their content at a checkpoint, and undoing a restore."""

import hashlib
import os
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from chatagent.errors import ChatError, StorageError, UsageError, describe_exception
from chatagent.history.file_versions import FileHistory, FileVersion, load_file_histories
from chatagent.history.restore_plan import FileChange, RestorePlan, RestoreResult
from chatagent.history.view import ThreadView
from chatagent.storage import file_records
from chatagent.storage.catalog import HeadMove
from chatagent.storage.file_records import FileRecord, StoredContent
from chatagent.system.directories import get_cache_directory
from chatagent.system.files import read_bytes_if_exists, replace_file
from chatagent.text import replace_surrogates

RESTORE_ACTION_PREFIX = "restore "  # precedes the restore's ID in `HeadMove.action`
_USER_MODIFIED_REASON = "You have changed it since the agent wrote it."
_DROPS_USER_EDIT_REASON = (
    "You changed it after that checkpoint, and the agent's version includes your change."
)
_HIDDEN_FILE_REASON = "It is hidden, and may be a program's setting or hook."


def plan_restore(view: ThreadView, checkpoint_id: str) -> RestorePlan:
    """Return the file changes that would restore the workspace to `checkpoint_id`, without making them.

    Raises:
        UsageError: The `workspace` setting is not set.
    """
    if view.config.workspace is None:
        raise UsageError("No workspace is set, so no file can be restored.", 'Pass `workspace="DIR"`.')
    workspace = view.config.workspace.resolve()
    plan = RestorePlan(workspace, [], {}, [])
    for target, history in sorted(load_file_histories(view, workspace).items()):
        if not (target.is_relative_to(workspace) and _is_written_by_agent(target, history)):
            plan.other_workspaces.extend({history.writes[-1].root} - set(plan.other_workspaces))
            continue
        path = target.relative_to(workspace).as_posix()
        try:
            if change := _plan_file_change(view, history, checkpoint_id, path, _read_file(target)):
                plan.changes.append(change)
        except StorageError:
            raise
        except (ChatError, OSError) as error:
            plan.errors[path] = _describe_failure(error)
    return plan


def apply_restore(view: ThreadView, plan: RestorePlan, overwrite: Collection[str]) -> RestoreResult:
    """Write the files of `plan`, as one step for `undo`. Call it while holding the thread's lock.

    A file that needs confirmation is skipped unless `overwrite` has its path.
    """
    result, restore_id = RestoreResult([], dict(plan.errors)), uuid.uuid4().hex[:12]

    def record_undo_entry() -> None:
        if not result.restored:
            view.catalog.record_move(view.id, HeadMove(RESTORE_ACTION_PREFIX + restore_id, view.head or ""))
            with suppress(OSError):  # without the marker, `undo` requires the `workspace` setting
                (marker_path := _get_trust_marker_path(plan.workspace)).parent.mkdir(
                    parents=True, exist_ok=True
                )
                marker_path.touch()

    for change in plan.changes:
        if change.confirmation_reason and change.path not in overwrite:
            result.skipped[change.path] = change.confirmation_reason
            continue
        history, current_content = change.history, file_records.encode_content(change.current_content)
        last_written = history.last_written_version
        before = (
            last_written.reference
            if last_written and history.has_content(last_written, current_content)
            else current_content
        )
        record = _build_file_record(
            history, plan.workspace, change.path, before, change.version.reference, restore_id
        )
        _write_file_version(
            view, record, history, change.current_content, change.restored_content, result, record_undo_entry
        )
    return result


def undo_or_redo_restore(view: ThreadView, restore_id: str, *, undo: bool) -> RestoreResult:
    """Undo or redo the restore `restore_id`, skipping each file that has changed since.

    Raises:
        UsageError: The restore's directory is not the workspace, and this user has never restored in it.
    """
    result = RestoreResult([], {})
    records = [
        record for record in file_records.load_file_records(view.reader) if record.restore == restore_id
    ]
    if not records:
        return RestoreResult([], {"its files": "Their versions have been erased."})
    workspace = Path(records[0].root)
    # A database may be untrusted, so a path stored in it does not by itself authorize writing there.
    if workspace != view.config.workspace and not _get_trust_marker_path(workspace).exists():
        raise UsageError(f"That restore was in {workspace}.", "Name that directory with `workspace=`.")
    histories = load_file_histories(view, workspace)
    for path, first_record in {record.path: record for record in reversed(records)}.items():
        history = histories.get(workspace / path)
        version_before, version_after = (
            history and history.resolve_version(FileVersion(first_record, side))
            for side in ("before", "after")
        )
        expected_version, target_version = (
            (version_after, version_before) if undo else (version_before, version_after)
        )
        contents = [
            file_records.resolve_content(view.reader, version.content)
            for version in (expected_version, target_version)
            if version
        ]
        if not (history and expected_version and target_version) or any(
            map(file_records.is_forgotten, contents)
        ):
            result.skipped[path] = "That version has been erased."
            continue
        record = _build_file_record(
            history, workspace, path, expected_version.reference, target_version.reference, restore_id
        )
        expected_content, new_content = map(file_records.content_to_bytes, contents)
        _write_file_version(view, record, history, expected_content, new_content, result)
    return result


def _plan_file_change(
    view: ThreadView, file_history: FileHistory, checkpoint_id: str, path: str, current_content: bytes | None
) -> FileChange | None:
    """Return the change that restores the file `path` to `checkpoint_id`, or None if none is needed.

    Raises:
        ChatError: The version to restore has been partly redacted.
    """
    version, last_written = file_history.get_version_at(checkpoint_id), file_history.last_written_version
    content = file_records.resolve_content(view.reader, version.content)
    is_out_of_date = last_written is None or last_written.content != version.content
    if file_records.is_forgotten(content):
        if is_out_of_date:
            raise ChatError("Part of that version was forgotten.")
        return None
    if (restored_content := file_records.content_to_bytes(content)) == current_content:
        return None
    is_unmodified = file_history.has_content(last_written, file_records.encode_content(current_content))
    confirmation_reason = (
        _USER_MODIFIED_REASON
        if not is_unmodified
        else _DROPS_USER_EDIT_REASON
        if file_history.would_discard_user_changes(checkpoint_id)
        else ""
    )
    if (
        not confirmation_reason
        and restored_content is not None
        and any(part.startswith(".") for part in path.split("/"))
    ):
        confirmation_reason = _HIDDEN_FILE_REASON
    return FileChange(
        path, current_content, restored_content, confirmation_reason, is_out_of_date, file_history, version
    )


def _is_written_by_agent(target: Path, file_history: FileHistory) -> bool:
    """Return whether the agent wrote `target`, judging by its content if the workspace may have moved."""
    if any(Path(record.root, record.path) == target for record in file_history.records):
        return True
    with suppress(ChatError, OSError):
        content = file_records.encode_content(_read_file(target))
        return content is not None and any(
            file_history.has_content(FileVersion(write, "after"), content) for write in file_history.writes
        )
    return False


def _build_file_record(
    file_history: FileHistory,
    workspace: Path,
    path: str,
    before: StoredContent,
    after: StoredContent,
    restore_id: str,
) -> FileRecord:
    return FileRecord(
        file_history.writes[-1].checkpoint,
        replace_surrogates(str(workspace)),
        path,
        before,
        after,
        restore=restore_id,
    )


def _write_file_version(
    view: ThreadView,
    record: FileRecord,
    file_history: FileHistory,
    expected_content: bytes | None,
    new_content: bytes | None,
    result: RestoreResult,
    on_begin: Callable[[], None] = lambda: None,
) -> None:
    """Replace the file of `record` with `new_content`, or delete it if that is None, and update `result`.

    The file is skipped unless it has `expected_content`. Before the file changes, `on_begin` is called and
    `record` is saved in one transaction, so the old content is always recoverable.
    """
    target = Path(record.root, record.path)

    def save_record() -> None:
        with view.catalog.db.transaction():
            on_begin()
            file_records.save_file_record(view.store, view.id, record)

    try:
        if (actual_content := _read_file(target)) == new_content:
            return
        if actual_content != expected_content:
            raise ChatError("It has been modified in the meantime.")
        if new_content is None:
            save_record()
            target.unlink()
            created_directory_count = min(file_history.writes[0].new_folders, record.path.count("/"))
            with suppress(OSError):  # the directory is not empty
                for directory in target.parents[:created_directory_count]:
                    directory.rmdir()
        else:
            mode = next((write.mode for write in reversed(file_history.writes) if write.mode), None)
            replace_file(target, new_content, save_record, mode)
    except StorageError:
        raise
    except (ChatError, OSError) as error:
        result.skipped[record.path] = _describe_failure(error)
    else:
        result.restored.append(record.path)


def _read_file(target: Path) -> bytes | None:
    """Return the content of `target`, or None if it is missing. Raise `ChatError` for a symlinked path."""
    if Path(os.path.realpath(target)) != target:
        raise ChatError("Its path now contains a symbolic link.")
    return read_bytes_if_exists(target)


def _describe_failure(error: Exception) -> str:
    return error.cause if isinstance(error, ChatError) else f"{describe_exception(error)}."


def _get_trust_marker_path(workspace: Path) -> Path:
    """Return the path of the marker file which records that this user has restored in `workspace`."""
    return get_cache_directory() / "restored" / hashlib.sha256(bytes(workspace)).hexdigest()[:32]
