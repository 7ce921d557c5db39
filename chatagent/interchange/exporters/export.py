"""Writes exports and backups. A destination file is created atomically, so it is never incomplete."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from chatagent.config.validation import parse_postgres_url
from chatagent.errors import ChatError, StorageError, UsageError
from chatagent.history.view import ThreadView
from chatagent.storage.output_file import replace_atomically
from chatagent.storage.protocols import ReadableStore
from chatagent.storage.sqlite.verification import find_corruption
from chatagent.text import escape_controls, escape_json_controls, truncate_to_line
lazy from chatagent.interchange.exporters import langgraph_database, markdown, native, openai

# The lambdas defer each import: some exporters load LangChain, which takes longer than most exports.
_TEXT_EXPORTERS: dict[str, Callable[[Sequence[ThreadView]], Iterator[str]]] = {
    "markdown": lambda threads: markdown.serialize_threads(threads),
    "json": lambda threads: native.serialize_threads(threads),
    "openai": lambda threads: openai.serialize_threads(threads),
}


def export_threads(
    store: ReadableStore,
    threads: Sequence[ThreadView],
    destination: Path | str | None,
    format: str,
    overwrite: bool,
) -> None:
    """Write `threads` to `destination` in `format`.

    Args:
        store: The store of the threads. Its database file is rejected as a destination.
        threads: The threads to export.
        destination: A file path, a PostgreSQL URL for the "langgraph" format, or None or "-" for standard
            output.
        format: "markdown", "json", "openai" or "langgraph".
        overwrite: Whether to replace an existing file.

    Raises:
        UsageError: `format` is unknown, or is "langgraph" with standard output as the destination.
        ChatError: The file exists and `overwrite` is false, or the file cannot be written.
    """
    if format not in (*_TEXT_EXPORTERS, "langgraph"):
        raise UsageError(
            f"Unknown export format {format!r}.", f"Use {', '.join(_TEXT_EXPORTERS)} or langgraph."
        )
    destination = None if destination == "-" else destination
    if format == "langgraph":
        return _export_database(store, threads, destination, overwrite)
    chunks = _TEXT_EXPORTERS[format](threads)
    if destination is None:
        escape = escape_controls if format == "markdown" else escape_json_controls
        sys.stdout.writelines(map(escape, chunks) if sys.stdout.isatty() else chunks)
        return None
    with (
        replace_atomically(store, Path(destination).expanduser(), overwrite) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        return file.writelines(chunks)


def _export_database(
    store: ReadableStore, threads: Sequence[ThreadView], destination: Path | str | None, overwrite: bool
) -> None:
    if destination is None:
        raise UsageError(
            "A database cannot be written to standard output.", "Pass a file path or a PostgreSQL URL."
        )
    if parse_postgres_url(str(destination)) is not None:
        return langgraph_database.write_database(threads, str(destination))
    with replace_atomically(store, Path(destination).expanduser(), overwrite) as temporary_path:
        return langgraph_database.write_database(threads, str(temporary_path))


def back_up_database(store: ReadableStore, destination: Path | str, overwrite: bool) -> None:
    """Copy the database to the file `destination`, verifying the copy before it replaces an existing file.

    Raises:
        StorageError: The copy fails the integrity check.
        ChatError: `destination` cannot be written, or it exists and either `overwrite` is false or the
            database has no threads.
    """
    path = Path(destination).expanduser()
    with replace_atomically(store, path, overwrite) as temporary_path:
        store.backup_to(temporary_path)
        if corruption := find_corruption(temporary_path):
            reason = truncate_to_line(corruption, 200)
            raise StorageError(
                f"{store.db.path} is damaged, so {path} was not written: {reason}.",
                "Restore an earlier backup, or try the sqlite3 shell's `.recover`.",
            )
        if path.exists() and not store.catalog.count_threads():
            raise ChatError(f"{store.db.path} has no threads, so {path} was not replaced.", "Check `db=`.")
