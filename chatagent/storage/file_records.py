"""Records of a workspace file's content before and after a change. docs/storage.md describes the format."""

import re
import time
import uuid
from dataclasses import dataclass, field, fields
from itertools import chain, groupby, repeat
from typing import Any, Literal

from chatagent.checkpoint.trace_channels import FILE_VERSION
from chatagent.records import FORGOTTEN
from chatagent.storage.protocols import WritableStore
from chatagent.storage.reader import CheckpointReader
from chatagent.text import decode_text, normalize_newlines
lazy from chatagent.storage.checkpoint_copy import build_checkpoint_config

FileSide = Literal["before", "after"]
StoredContent = dict[str, Any] | None  # The result of `encode_content`; None if the file did not exist.
_FIELD_TYPES: dict[str, Any] = dict.fromkeys(("root", "path", "restore", "id"), str) | {
    "saved_at": float | int | None,
    "mode": int | None,
    "new_folders": int,
    "time": float | int,
}
_LINE_ENDING = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True)
class FileRecord:
    """One change to one file, by the agent or by a restore. The field names are stored as keys.

    A restore's record refers to an agent write's content as `{"record", "side"}` instead of copying it, so
    erasing that write also erases the content.

    Attributes:
        checkpoint: The ID of the checkpoint that stores the record, and from which an agent write ran.
        root: The workspace directory.
        path: The file's path, relative to `root`.
        before: The content before the change.
        after: The content after the change.
        saved_at: The Unix time at which the user saved `before`, or None if the agent wrote it.
        mode: The `st_mode` of the file that was replaced, if there was one.
        new_folders: The number of parent directories that the change created.
        restore: The ID of the restore that made the change, or "" for an agent write.
        id: The record's unique ID.
        time: The Unix time of the change.
    """

    checkpoint: str
    root: str
    path: str
    before: StoredContent
    after: StoredContent
    saved_at: float | None = None
    mode: int | None = None
    new_folders: int = 0
    restore: str = ""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    time: float = field(default_factory=time.time)

    def get_content(self, side: FileSide) -> StoredContent:
        """Return the content that `side` names: `before` or `after`."""
        return self.before if side == "before" else self.after


def save_file_record(store: WritableStore, thread_id: str, record: FileRecord) -> None:
    """Store `record` as a pending write on its checkpoint, in the `FILE_VERSION` channel."""
    record_fields = {name: value for name, value in vars(record).items() if name != "checkpoint"}
    store.saver.put_writes(
        build_checkpoint_config(thread_id, record.checkpoint),
        [(FILE_VERSION, record_fields)],
        record.id,
        FILE_VERSION,
    )


def load_file_records(reader: CheckpointReader) -> list[FileRecord]:
    """Return the thread's file records from all branches, oldest first.

    A long text remains a reference until `resolve_content` loads it. Equal texts have equal references.
    """
    field_names = {record_field.name for record_field in fields(FileRecord)} - {"checkpoint"}
    records = (
        FileRecord(
            checkpoint_id,
            **{
                name: value if name in ("before", "after") else reader.resolve_references(value)
                for name, value in record_fields.items()
                if name in field_names
            },
        )
        for checkpoint_id, record_fields in reader.load_channel_writes(FILE_VERSION)
        # Skip malformed records, which an imported database may contain.
        if isinstance(record_fields, dict) and record_fields.keys() >= field_names
    )
    return sorted(records, key=lambda record: record.time)


def parse_file_record(data: dict[str, Any]) -> FileRecord:
    """Build a record from an export's JSON. Raises an exception if `restore` could not use it."""
    record = FileRecord(**{record_field.name: data[record_field.name] for record_field in fields(FileRecord)})
    for name, expected_type in _FIELD_TYPES.items():
        if not isinstance(data[name], expected_type):
            raise ValueError(f"a file record has an invalid `{name}`: {data[name]!r}")
    for content in (record.before, record.after):
        if content is not None and "record" in content:
            if not isinstance(content["record"], str) or content["side"] not in ("before", "after"):
                raise ValueError(f"the file record for {record.path} has an invalid content reference")
        elif not is_forgotten(content):
            content_to_bytes(content)
    return record


def encode_content(data: bytes | None) -> StoredContent:
    """Convert a file's bytes to their stored form, from which `content_to_bytes` can rebuild them.

    The text is stored decoded and with normalized line endings, so that `forget` can search it.
    """
    if data is None:
        return None
    try:
        text, encoding = decode_text(data)
    except UnicodeError:
        text, encoding = data.decode("latin-1"), "latin-1"  # Lossless: one character per byte.
    return {
        "text": normalize_newlines(text),
        "encoding": encoding,
        "mark": data[: len(data) - len(text.encode(encoding))].hex(),
        "endings": [
            [line_ending, len(list(run))] for line_ending, run in groupby(_LINE_ENDING.findall(text))
        ],
        "placeholders": text.count(FORGOTTEN),
    }


def resolve_content(reader: CheckpointReader, content: StoredContent) -> StoredContent:
    """Return `content` with its references replaced by the stored text."""
    return content and dict(reader.resolve_references(content))


def is_forgotten(content: StoredContent) -> bool:
    """Return whether `forget` has redacted any of `content`, which must already be resolved."""
    return content is not None and content["text"].count(FORGOTTEN) != content["placeholders"]


def content_to_bytes(content: StoredContent) -> bytes | None:
    """Return the file's original bytes, or None for no file. `content` must be resolved and not redacted."""
    if content is None:
        return None
    line_endings = chain(
        *(repeat(line_ending, run_length) for line_ending, run_length in content["endings"]), [""]
    )
    text = "".join(map(str.__add__, content["text"].split("\n"), line_endings, strict=False))
    return bytes.fromhex(content["mark"]) + text.encode(content["encoding"])
