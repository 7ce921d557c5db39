"""Atomic writes of output files, such as exports, backups and cases, that never replace the open database."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from chatagent.errors import ChatError
from chatagent.storage.protocols import ReadableStore


def write_text_atomically(store: ReadableStore, path: Path, text: str, overwrite: bool) -> None:
    """Write `text` to `path` as UTF-8, with its line endings unchanged. See `replace_atomically`."""
    with replace_atomically(store, path, overwrite) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


@contextmanager
def replace_atomically(store: ReadableStore, path: Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty temporary file with mode 0600, and rename it to `path` if the block raises nothing.

    Raises:
        ChatError: `path` is the database of `store`, exists while `overwrite` is false, or cannot be written.
    """
    store.check_not_database_file(path)
    if path.exists() and not overwrite:
        raise ChatError(f"{path} exists.", "Choose another path, or pass `overwrite=True` to replace it.")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as directory:
            (temporary_path := Path(directory, "draft")).touch(0o600)
            yield temporary_path
            for suffix in ("-wal", "-shm"):  # SQLite would apply the replaced database's WAL to the new file
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            temporary_path.replace(path)
    except OSError as error:
        raise ChatError(f"Cannot write {path}: {error.strerror}.") from error
