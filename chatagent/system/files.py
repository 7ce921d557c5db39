"""Reading and atomically replacing a user's file."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from chatagent.system.file_content import FileContent, validate_file


def read_bytes_if_exists(path: Path) -> bytes | None:
    """Return the content of `path`, or None if it does not exist. Raises `ChatError` if it is unreadable."""
    if not path.exists():
        return None
    validate_file(path)
    return FileContent.from_path(path).data


def replace_file(
    target: Path, data: bytes, before_replace: Callable[[], object] = lambda: None, mode: int | None = None
) -> None:
    """Atomically write `data` to `target`, creating its parent directories if needed.

    Args:
        target: The file to create or replace.
        data: The new content.
        before_replace: Called after `data` is written to a temporary file, just before the rename.
        mode: The permissions of a new file. An existing file keeps its permissions.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    # With a rename, a failure leaves the old file intact, and other hard links to it are not modified.
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            elif mode is not None:
                temporary_path.chmod(mode & 0o777)
            file.write(data)
        before_replace()
        temporary_path.replace(target)
    finally:
        temporary_path.unlink(missing_ok=True)
