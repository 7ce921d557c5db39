"""The versions of the workspace files that the agent wrote in a thread, and which applies at a checkpoint.

Each `FileRecord` has a file's content before and after either a write by the agent or a restore.
"""

import time
from collections import defaultdict
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple

from chatagent.history.view import ThreadView
from chatagent.records import FORGOTTEN
from chatagent.storage import file_records
from chatagent.storage.file_records import FileRecord, FileSide, StoredContent
from chatagent.text import replace_surrogates
lazy from chatagent.agent.tools.workspace import FileWrite


class FileVersion(NamedTuple):
    """One version of a file: the "before" or "after" side of a record."""

    record: FileRecord
    side: FileSide

    @property
    def content(self) -> StoredContent:
        """The version's stored content, or None if the file did not exist."""
        return self.record.get_content(self.side)

    @property
    def reference(self) -> StoredContent:
        """A reference to this version, which a restore's record stores instead of a copy of the content."""
        return {"record": self.record.id, "side": self.side}


class BranchWriteIndex:
    """An index of the agent's file writes by their location in the checkpoint tree.

    Attributes:
        view: The thread's view.
        list_writes_before: Returns the writes on the path to a checkpoint ID, oldest first. It is memoized.
        get_descendants: Returns a checkpoint ID and the IDs of its descendants. It is memoized.
    """

    def __init__(self, view: ThreadView, records: list[FileRecord]) -> None:
        self.view, self._writes_by_checkpoint = view, defaultdict[str, list[FileRecord]](list)
        for record in records:
            if not record.restore:
                self._writes_by_checkpoint[record.checkpoint].append(record)
        self.list_writes_before, self.get_descendants = (
            cache(self._collect_writes_before),
            cache(self._collect_descendants),
        )

    def _collect_writes_before(self, checkpoint_id: str) -> list[FileRecord]:
        tree, writes = self.view.load_tree(), list[FileRecord]()
        for step in tree.get_path(checkpoint_id):
            if (
                step.parent
                and step.parent in self._writes_by_checkpoint
                and tree.get_children(step.parent)[0].id == step.id
            ):
                # Only the first child results from the step that made the writes.
                writes += self._writes_by_checkpoint[step.parent]
            if step.action == "pick":
                writes += self._list_picked_writes(step.id, step.parent or "")
        return writes

    def _collect_descendants(self, checkpoint_id: str) -> set[str]:
        return self.view.load_tree().collect_descendants(checkpoint_id)

    def _list_picked_writes(self, checkpoint_id: str, parent_id: str) -> list[FileRecord]:
        """Return the source branch's writes whose tool results were cherry-picked into `checkpoint_id`."""
        tree, messages = self.view.load_tree(), self.view.load_messages(checkpoint_id)
        source_by_message_id = {
            messages[position].id: messages[position].picked_from
            for position in messages.list_differing_positions(self.view.load_messages(parent_id))
        }
        source_id = next(filter(None, source_by_message_id.values()), "")

        def is_picked(write: FileRecord) -> bool:
            results = self.view.load_messages(tree.get_children(write.checkpoint)[0].id)[-1:]
            return any(result.id in source_by_message_id for result in results)

        is_older = source_id in tree.steps and source_id not in self.get_descendants(checkpoint_id)
        return list(filter(is_picked, self.list_writes_before(source_id))) if is_older else []


class FileHistory:
    """The versions of one file in a thread.

    Attributes:
        records: The file's writes and restores, oldest first.
        writes: The records of the agent's writes. The methods require at least one.
    """

    def __init__(self, write_index: BranchWriteIndex, records: list[FileRecord]) -> None:
        self._write_index, self.records = write_index, records
        self._records_by_id = {record.id: record for record in records}
        self.writes = [record for record in records if not record.restore]

    def get_version_at(self, checkpoint_id: str) -> FileVersion:
        """Return the version of the file that corresponds to `checkpoint_id`.

        A version that the user saved between two writes applies from the time at which it was saved.
        """
        view, earlier_writes = self._write_index.view, self._list_writes_before(checkpoint_id)
        descendant_ids = self._write_index.get_descendants(checkpoint_id)
        next_write = next((write for write in self.writes if write.checkpoint in descendant_ids), None)
        if next_write and next_write.saved_at is not None:
            checkpoint_time = datetime.fromisoformat(
                view.load_tree().steps[checkpoint_id].created_at
            ).timestamp()
            if not earlier_writes or checkpoint_id == view.head or next_write.saved_at <= checkpoint_time:
                return FileVersion(next_write, "before")
        return (
            FileVersion(earlier_writes[-1], "after")
            if earlier_writes
            else FileVersion(self.writes[0], "before")
        )

    @property
    def last_written_version(self) -> FileVersion | None:
        """The version that the last write or restore put on disk.

        It is None if that version was erased, or if it is a user's version that `undo` brought back.
        """
        version = self.resolve_version(FileVersion(self.records[-1], "after"))
        return None if version is None or version.record.restore else version

    def resolve_version(self, version: FileVersion) -> FileVersion | None:
        """Dereference `version` if it is a reference. Returns None if its target has been erased."""
        if not version.content or "record" not in version.content:
            return version
        record = self._records_by_id.get(version.content["record"])
        return FileVersion(record, version.content["side"]) if record else None

    def has_content(self, version: FileVersion | None, content: StoredContent) -> bool:
        """Return whether `version` exists and its content equals `content`."""
        return (
            version is not None
            and file_records.resolve_content(self._write_index.view.reader, version.content) == content
        )

    def would_discard_user_changes(self, checkpoint_id: str) -> bool:
        """Return whether the last written version builds on user changes that `checkpoint_id` lacks."""
        checkpoint_contents = [
            self.get_version_at(checkpoint_id).content,
            *(write.before for write in self._list_writes_before(checkpoint_id)),
        ]
        user_change_write_ids = {
            write.id
            for write in self.writes
            if write.saved_at is not None and write.before and write.before not in checkpoint_contents
        }
        if not (user_change_write_ids and (last_version := self.last_written_version)):
            return False
        return any(
            write.id in user_change_write_ids
            for write in (*self._list_writes_before(last_version.record.checkpoint), last_version.record)
        )

    def _list_writes_before(self, checkpoint_id: str) -> list[FileRecord]:
        return [
            write
            for write in self._write_index.list_writes_before(checkpoint_id)
            if write.id in self._records_by_id
        ]


def load_file_histories(view: ThreadView, workspace: Path) -> dict[Path, FileHistory]:
    """Map the current absolute path of each file that the agent wrote to its history.

    If a record's workspace no longer exists, it is assumed to have moved to `workspace`.
    """
    records, exists = file_records.load_file_records(view.reader), cache(Path.exists)
    records_by_path: dict[Path, list[FileRecord]] = defaultdict(list)
    for record in records:
        if FORGOTTEN not in record.path:
            records_by_path[(root if exists(root := Path(record.root)) else workspace) / record.path].append(
                record
            )
    write_index = BranchWriteIndex(view, records)
    histories = {
        target: FileHistory(write_index, path_records) for target, path_records in records_by_path.items()
    }
    return {target: history for target, history in histories.items() if history.writes}


def record_file_write(view: ThreadView, checkpoint_id: str, file_write: FileWrite) -> None:
    """Store a record of `file_write` on `checkpoint_id`. Call this before the file is replaced.

    If the file on disk was last written from another branch, the record's `before` is this branch's version
    instead, so that each branch can be pruned independently.
    """
    root, target = file_write.root, file_write.target
    before = file_records.encode_content(file_write.old_content)
    file_stat = None if file_write.old_content is None else target.stat()
    saved_at: float | None = file_stat.st_mtime if file_stat else time.time()
    history = load_file_histories(view, root).get(target)
    if history and history.has_content(history.last_written_version, before):
        branch_version = history.get_version_at(checkpoint_id)
        before = file_records.resolve_content(view.reader, branch_version.content)
        saved_at = branch_version.record.saved_at if branch_version.side == "before" else None
    record = FileRecord(
        checkpoint_id,
        replace_surrogates(str(root)),
        replace_surrogates(target.relative_to(root).as_posix()),
        before,
        file_records.encode_content(file_write.new_content),
        saved_at,
        mode=file_stat and file_stat.st_mode,
        new_folders=file_write.new_directory_count,
    )
    file_records.save_file_record(view.store, view.id, record)
