"""The document index files in the cache directory: their schema, paths and cleanup.

An index contains the documents' text, so the text must be erased when a document is changed or deleted.
"""

import hashlib
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from chatagent.system.directories import get_cache_directory

SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = ON;
    CREATE TABLE IF NOT EXISTS source (folder BLOB PRIMARY KEY, needs_purge INT NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, stamp TEXT, problem TEXT, first INT, last INT);
    CREATE VIRTUAL TABLE IF NOT EXISTS passages
        USING fts5(terms, path UNINDEXED, text UNINDEXED, tokenize='unicode61 remove_diacritics 2');
"""
_CONTAINS_TEXT_QUERY = "SELECT 1 FROM passages WHERE instr(path || text, ?) LIMIT 1"


def get_index_path(directory: Path) -> Path:
    """Return the path of the index file for the documents in `directory`."""
    return get_cache_directory() / "docs" / f"{hashlib.sha256(bytes(directory)).hexdigest()[:16]}-2.db"


def compute_file_fingerprint(file_stat: os.stat_result) -> str:
    """Return a string of a file's mtime, ctime and size, which changes when the file is modified."""
    return f"{file_stat.st_mtime_ns} {file_stat.st_ctime_ns} {file_stat.st_size}"


def purge_deleted_passages(db: sqlite3.Connection) -> None:
    """Erase the terms of deleted passages, which remain in older FTS5 segments and in the write-ahead log."""
    if db.execute("SELECT 1 FROM source WHERE needs_purge").fetchone():
        with db:
            db.execute("INSERT INTO passages (passages) VALUES ('optimize')")
            db.execute("UPDATE source SET needs_purge = 0")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def delete_outdated_indexes(text: str = "", *, excluded_path: Path | None = None) -> None:
    """Delete each index that contains `text`, or that has text from a changed or deleted file.

    The index at `excluded_path` is kept. A deleted index is rebuilt by the next search of its directory.
    """
    for index_path in (get_cache_directory() / "docs").glob("*.db"):
        if index_path != excluded_path and _is_index_outdated(index_path, text):
            for suffix in ("", "-wal", "-shm"):
                Path(f"{index_path}{suffix}").unlink(missing_ok=True)


def _is_index_outdated(index_path: Path, text: str) -> bool:
    """Return whether the index is out of date, is unreadable, or contains the longest line of `text`."""
    longest_line = max(text.splitlines(), key=len, default="").strip()
    try:
        with closing(sqlite3.connect(index_path)) as db:
            directory, needs_purge = db.execute("SELECT folder, needs_purge FROM source").fetchone()
            if needs_purge or (longest_line and db.execute(_CONTAINS_TEXT_QUERY, [longest_line]).fetchone()):
                return True
            files = db.execute("SELECT path, stamp FROM files")
            return any(
                compute_file_fingerprint(Path(os.fsdecode(directory), path).stat()) != fingerprint
                for path, fingerprint in files
            )
    except OSError, TypeError, sqlite3.Error:  # a file is missing, or the index records no directory
        return True
