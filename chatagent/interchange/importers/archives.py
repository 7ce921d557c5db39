"""Finds the files that may contain conversations in a directory, a zip archive, or nested archives."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from chatagent.errors import ChatError

MAX_SOURCE_BYTES = 20_000_000_000
MAX_ZIP_DEPTH = 3
MAX_INNER_ZIPS = 100  # each holds a file descriptor until the import ends
# Nested archives are extracted to disk, within a budget that stops zip bombs. A legitimate archive is already
# compressed, so it barely grows when it is extracted from another.
MAX_EXPANSION_RATIO, MIN_EXTRACTION_BUDGET_BYTES = 50, 100_000_000
READ_ERRORS = (ChatError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


class SourceFile(NamedTuple):
    """A file on disk or a member of an archive. `size` is its uncompressed size in bytes."""

    name: str
    size: int
    open: Callable[[], Any]  # returns a binary file object

    @property
    def is_zip(self) -> bool:
        """Whether the name has the `.zip` extension."""
        return self.name.lower().endswith(".zip")


@contextmanager
def open_source_files(path: Path, skipped: list[str]) -> Iterator[list[SourceFile]]:
    """Yield the candidate conversation files at `path`, keeping their archives open for the block.

    Args:
        path: A file, a directory or a zip archive.
        skipped: Receives an error message for each nested archive that cannot be read.

    Raises:
        ChatError: `path` does not exist, is a corrupt archive, or its files exceed `MAX_SOURCE_BYTES`.
    """
    with ExitStack() as exit_stack:
        files = _select_conversation_files(list(_SourceFileFinder(exit_stack, skipped).find_files(path)))
        if (total_bytes := sum(file.size for file in files)) > MAX_SOURCE_BYTES:
            raise ChatError(
                f"{path} unpacks to {total_bytes / 1e9:,.0f} GB.",
                f"The limit is {MAX_SOURCE_BYTES // 10**9} GB.",
            )
        yield files


class _SourceFileFinder:
    """A recursive search of one source, which limits the depth, count and size of nested archives."""

    def __init__(self, exit_stack: ExitStack, skipped: list[str]) -> None:
        self._exit_stack, self._skipped = exit_stack, skipped
        self._remaining_bytes, self._remaining_zip_count = MIN_EXTRACTION_BUDGET_BYTES, MAX_INNER_ZIPS

    def find_files(self, path: Path) -> Iterator[SourceFile]:
        """Yield the JSON and JSON Lines files in the directory or archive `path`, or else `path` itself."""
        if path.is_dir():
            paths = sorted([*path.rglob("*.json*"), *path.rglob("*.zip")])
            files = [
                _wrap_path(file_path, str(file_path.relative_to(path)))
                for file_path in paths
                if file_path.is_file()
            ]
            self._set_extraction_budget(sum(file.size for file in files))
            yield from self._expand_zips(files, depth=0)
        elif not path.is_file():
            raise ChatError(f"There is no file or directory {path}.")
        elif zipfile.is_zipfile(path):
            self._set_extraction_budget(path.stat().st_size)
            try:
                members = self._list_members(path, "")
            except zipfile.BadZipFile as error:
                raise ChatError(f"{path} is a corrupt zip archive: {error}.", "Download it again.") from error
            yield from self._expand_zips(members, depth=1)
        else:
            yield _wrap_path(path, path.name)

    def _set_extraction_budget(self, source_bytes: int) -> None:
        self._remaining_bytes = min(
            MAX_SOURCE_BYTES, max(MIN_EXTRACTION_BUDGET_BYTES, MAX_EXPANSION_RATIO * source_bytes)
        )

    def _expand_zips(self, files: list[SourceFile], depth: int) -> Iterator[SourceFile]:
        """Yield `files`, replacing each archive with its members. `depth` counts the enclosing archives."""
        yield from (file for file in files if not file.is_zip)
        for file in _select_conversation_files([file for file in files if file.is_zip]):
            try:
                members = self._list_members(self._open_seekable(file, depth), f"{file.name}/")
            except READ_ERRORS as error:
                self._skipped.append(f"{file.name}: {error}")
            else:
                yield from self._expand_zips(members, depth + 1)

    def _list_members(self, source: Any, prefix: str) -> list[SourceFile]:
        """Open the archive `source`, and return its JSON and zip members, named with `prefix`."""
        archive = self._exit_stack.enter_context(zipfile.ZipFile(source))
        return [
            SourceFile(prefix + member.filename, member.file_size, partial(archive.open, member))
            for member in archive.infolist()
            if member.filename.lower().endswith((".json", ".jsonl", ".zip"))
        ]

    def _open_seekable(self, file: SourceFile, depth: int) -> Any:
        """Open the archive `file`, first extracting it to a temporary file if it is inside another archive.

        A zip is read from its end, and each backward seek in a compressed member would decompress it again.
        """
        if depth >= MAX_ZIP_DEPTH:
            raise ChatError(
                f"the limit is {MAX_ZIP_DEPTH} levels of nested zips.", "Extract the outer archive first."
            )
        if not self._remaining_zip_count:
            raise ChatError(f"the limit is {MAX_INNER_ZIPS} nested zips.", "Import this archive separately.")
        self._remaining_zip_count -= 1
        if not depth:
            return self._exit_stack.enter_context(file.open())
        if file.size > self._remaining_bytes:
            raise ChatError(f"it unpacks to {file.size / 1e6:,.0f} MB, over the limit for a nested zip.")
        self._remaining_bytes -= file.size
        temporary_file = self._exit_stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with file.open() as member_file:
            shutil.copyfileobj(member_file, temporary_file)
        return temporary_file


def _wrap_path(path: Path, name: str) -> SourceFile:
    return SourceFile(name, path.stat().st_size, partial(path.open, "rb"))


def _select_conversation_files(files: list[SourceFile]) -> list[SourceFile]:
    """Return the files whose names start with "conversations", or all of `files` if there are none.

    The other files of a ChatGPT or Claude export describe the account.
    """
    # Ignore the AppleDouble metadata files that macOS adds.
    visible = [file for file in files if not Path(file.name).name.startswith("._")]
    return [file for file in visible if Path(file.name).name.lower().startswith("conversations")] or visible
