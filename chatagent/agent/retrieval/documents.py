"""Retrieval from a directory of Markdown, text and PDF files, through an SQLite FTS5 index."""

import asyncio
import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from chatagent.agent.retrieval import index_cache
from chatagent.agent.retrieval.source import (
    MAX_PASSAGE_CHARACTERS,
    MAX_PASSAGES_PER_SOURCE,
    RetrievalQuery,
    RetrievalResult,
)
from chatagent.agent.tools.private_files import PrivateFiles
from chatagent.checkpoint.database import connect_sqlite
from chatagent.context.ranking import MAX_CANDIDATES, rank_matches, score_matching_rows
from chatagent.errors import ChatError
from chatagent.events import Notice, Progress
from chatagent.storage.fulltext import to_indexed_text
from chatagent.system.file_content import read_file_text
from chatagent.text import replace_surrogates

MAX_FILES = 100_000
_DOCUMENT_SUFFIXES = (".md", ".markdown", ".txt", ".text", ".rst", ".pdf")


class DocumentSource:
    """A retrieval source for the documents under `directory`, except hidden and git-ignored files."""

    name = "docs"
    timeout: float | None = None  # the initial indexing can be slow, but reports progress and is cancellable

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._index_path = index_cache.get_index_path(self._directory)
        self._has_deleted_outdated_indexes = False
        self._reported_problems: set[str] = set()
        self._index_lock = threading.Lock()  # or concurrent runs would each index every file

    async def search(self, query: RetrievalQuery) -> list[RetrievalResult]:
        """Update the index with any changed files, and return the passages that best match `query`.

        Raises:
            ChatError: The directory has more than `MAX_FILES` documents.
        """
        cancel_event = threading.Event()
        try:
            return await asyncio.to_thread(self._search_sync, query, cancel_event)
        finally:
            cancel_event.set()

    def _search_sync(self, query: RetrievalQuery, cancel_event: threading.Event) -> list[RetrievalResult]:
        if not self._has_deleted_outdated_indexes:
            self._has_deleted_outdated_indexes = True
            index_cache.delete_outdated_indexes(excluded_path=self._index_path)
        with self._index_lock, closing(connect_sqlite(self._index_path)) as db:
            db.executescript(index_cache.SCHEMA)
            with db:
                db.execute("INSERT OR IGNORE INTO source (folder) VALUES (?)", [bytes(self._directory)])
            self._refresh_index(db, query, cancel_event)
            index_cache.purge_deleted_passages(db)
            return _search_index(db, query.text)

    def _refresh_index(
        self, db: sqlite3.Connection, query: RetrievalQuery, cancel_event: threading.Event
    ) -> None:
        """Reindex the added, changed and deleted files, and report each skipped file once."""
        problems: list[str] = []
        private_files = PrivateFiles(self._directory, is_root_chosen=True)
        current_fingerprints = dict(
            islice(self._scan_directory(str(self._directory), "", private_files, problems), MAX_FILES + 1)
        )
        if len(current_fingerprints) > MAX_FILES:
            raise ChatError(
                f"{self._directory} has over {MAX_FILES:,} documents.", "Name a smaller directory."
            )
        indexed_fingerprints = dict(db.execute("SELECT path, stamp FROM files"))
        changed_paths = sorted(
            path
            for path in current_fingerprints.keys() | indexed_fingerprints.keys()
            if current_fingerprints.get(path) != indexed_fingerprints.get(path)
        )
        for indexed_count, path in enumerate(changed_paths):
            if cancel_event.is_set():
                return
            if len(changed_paths) > 20 and indexed_count % 10 == 0:
                query.listener(Progress("Indexing documents", indexed_count, len(changed_paths)))
            self._index_file(db, path, current_fingerprints.get(path))
        problems += [
            problem for (problem,) in db.execute("SELECT problem FROM files WHERE problem IS NOT NULL")
        ]
        for problem in problems:
            if problem not in self._reported_problems:
                self._reported_problems.add(problem)
                query.listener(Notice(f"Skipped: {problem}"))

    def _index_file(self, db: sqlite3.Connection, path: str, fingerprint: str | None) -> None:
        """Replace the indexed passages of `path`. A `fingerprint` of None means that the file was deleted."""
        passages, problem = [], None
        try:
            passages = (
                list(_split_into_passages(read_file_text(self._directory / path))) if fingerprint else []
            )
        except ChatError as error:
            problem = replace_surrogates(str(error))
        with db:
            for first_row_id, last_row_id in db.execute(
                "DELETE FROM files WHERE path = ? RETURNING first, last", [path]
            ).fetchall():
                db.execute("DELETE FROM passages WHERE rowid BETWEEN ? AND ?", (first_row_id, last_row_id))
                db.execute("UPDATE source SET needs_purge = 1")
            insert_sql = "INSERT INTO passages VALUES (?, ?, ?)"
            row_ids = [
                db.execute(insert_sql, (to_indexed_text(f"{path}\n{text}"), path, text)).lastrowid
                for text in passages
            ]
            if fingerprint:
                row_id_range = (row_ids[0], row_ids[-1]) if row_ids else (0, 0)
                db.execute(
                    "INSERT INTO files VALUES (?, ?, ?, ?, ?)", (path, fingerprint, problem, *row_id_range)
                )

    def _scan_directory(
        self, directory: str, path_prefix: str, private_files: PrivateFiles, problems: list[str]
    ) -> Iterator[tuple[str, str]]:
        """Yield each document's relative path and fingerprint, recursively, skipping private files.

        An unreadable directory, an invalid name or a disallowed symlink is described in `problems`.
        """
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            problems.append(f"Cannot list {replace_surrogates(directory)}: {error.strerror}.")
            return
        for entry in entries:
            path, is_directory = path_prefix + entry.name, entry.is_dir(follow_symlinks=False)
            is_candidate = is_directory or entry.name.lower().endswith(_DOCUMENT_SUFFIXES)
            if not is_candidate or private_files.is_private_entry(directory, entry.name, is_directory):
                continue
            if is_directory:
                yield from self._scan_directory(entry.path, f"{path}/", private_files, problems)
            elif path != replace_surrogates(path):
                problems.append(f"The name of {replace_surrogates(path)} is not UTF-8.")
            elif entry.is_symlink() and not (
                entry.is_file() and Path(entry).resolve().is_relative_to(self._directory)
            ):
                problems.append(f"{path} is not a link to a file in the documents directory.")
            elif entry.is_symlink() and Path(entry).resolve() in private_files:
                problems.append(f"{path} links to a hidden or git-ignored file.")
            else:
                yield path, index_cache.compute_file_fingerprint(entry.stat())


def _search_index(db: sqlite3.Connection, query_text: str) -> list[RetrievalResult]:
    """Return the passages that best match `query_text`.

    A file's passages have consecutive row IDs, so the ranking can use row IDs to find adjacent passages.
    """
    (last_row_id,) = db.execute("SELECT coalesce(max(id), 0) FROM passages_docsize").fetchone()
    scores = score_matching_rows(
        lambda sql, *values: db.execute(sql, values).fetchone()[0],
        ["passages"],
        query_text,
        range(1, last_row_id + 1),
    )
    passage_sql = "SELECT path, text FROM passages WHERE rowid = ?"
    candidates = {
        row_id: RetrievalResult(*db.execute(passage_sql, [row_id]).fetchone())
        for row_id, _ in scores.most_common(MAX_CANDIDATES)
    }
    ranking = rank_matches(
        {(result.origin, row_id): (scores[row_id], len(result.text)) for row_id, result in candidates.items()}
    )
    results = [
        candidates[row_id]
        for (path, row_id), _ in ranking
        if row_id in candidates and candidates[row_id].origin == path
    ]
    return results[:MAX_PASSAGES_PER_SOURCE]


def _split_into_passages(text: str) -> Iterator[str]:
    """Yield passages of up to about `MAX_PASSAGE_CHARACTERS`, splitting only paragraphs that are longer."""
    passage = ""
    for paragraph in re.split(r"\n\s*\n", text):
        for chunk in re.findall(
            rf"(?s).{{1,{MAX_PASSAGE_CHARACTERS}}}(?:\s|$)|.{{1,{MAX_PASSAGE_CHARACTERS}}}", paragraph
        ):
            if passage and len(passage) + len(chunk) > MAX_PASSAGE_CHARACTERS:
                yield passage.strip()
                passage = ""
            passage += chunk + "\n\n"
    if passage.strip():
        yield passage.strip()
