"""Completion and resolution of file mentions: `@path` references in the prompt input."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

lazy from pathspec import GitIgnoreSpec

from chatagent.agent.tools.private_files import PrivateFiles
from chatagent.text import decode_text, escape_controls

MENTION_PATTERN = re.compile(r"(?<!\S)@((?:\\ |\S)*)")
MAX_FILES = 100
_MAX_FILE_BYTES = 1_000_000  # Applies only to files matched by a directory or a glob.
_MAX_SCANNED_ENTRIES = 5000
_MAX_DIRECTORIES = 300


class MentionedFiles(NamedTuple):
    """The files that a mention resolves to.

    Attributes:
        files: The files to attach.
        skipped_count: The number of matching files that are hidden, git-ignored, too large or not text.
        exceeds_limit: Whether over `MAX_FILES` files matched, or the scan reached its entry or directory
            limit.
    """

    files: list[Path]
    skipped_count: int = 0
    exceeds_limit: bool = False


def list_completions(mention: str) -> list[str]:
    """Return the sorted path completions of `mention`, which excludes the leading `@`.

    Spaces are backslash-escaped, and a directory ends in a slash. Hidden entries are listed only once part of
    a name is typed. Names with control characters are omitted.
    """
    directory, name_prefix = os.path.split(_unescape_mention(mention))
    try:
        with os.scandir(_expand_path(directory)) as entries:
            matches = [
                entry.name + "/" * entry.is_dir()
                for entry in entries
                if entry.name.casefold().startswith(name_prefix.casefold())
                and (name_prefix or entry.name[0] != ".")
            ]
    except OSError, ValueError:
        return []
    directory_prefix = mention[: len(mention) - len(name_prefix.replace(" ", "\\ "))]
    names = sorted(
        (name for name in matches if name == escape_controls(name)),
        key=lambda name: (name != name_prefix, name.casefold()),
    )
    return [directory_prefix + name.replace(" ", "\\ ") for name in names]


def resolve_mention(mention: str) -> MentionedFiles:
    """Resolve `mention` to one file, to the text files under a `directory/`, or to the matches of a glob.

    Trailing sentence punctuation is ignored, unless it is part of an existing file's name.
    """
    path_text = _unescape_mention(mention)
    for candidate in filter(None, (path_text, path_text.rstrip(".,;:!?)"))):
        if os.path.isfile(path := _expand_path(candidate)):  # noqa: PTH113 (Path.is_file raises for a long name)
            return MentionedFiles([path])
        if candidate.endswith("/") and os.path.isdir(path):  # noqa: PTH112
            return _find_matching_files(path, "**")
    if "*" not in path_text:
        return MentionedFiles([])
    base_directory = path_text[: path_text.rfind("/", 0, path_text.index("*")) + 1]
    return _find_matching_files(
        _expand_path(base_directory), path_text[len(base_directory) :].rstrip(".,;:!?)")
    )


def _find_matching_files(base_directory: Path, pattern: str) -> MentionedFiles:
    """Search `base_directory` breadth-first for text files that match the gitignore-style `pattern`."""
    try:
        pattern_spec = GitIgnoreSpec.from_lines([f"/{pattern}"])
    except ValueError:
        return MentionedFiles([])
    root, max_depth = base_directory.resolve(), _MAX_DIRECTORIES if "**" in pattern else pattern.count("/")
    private_files = PrivateFiles(working_directory := Path.cwd())
    # A directory that the user names explicitly is searched even if it is hidden or git-ignored.
    if not root.is_relative_to(working_directory) or root in private_files:
        private_files = PrivateFiles(root, is_root_chosen=True)
    files, skipped_count, directory_count = list[Path](), 0, 0
    pending_directories, entry_count = [Path()], 0
    while pending_directories:
        for entry in _scan_directory(root / (directory := pending_directories.pop(0))):
            relative_path, is_directory = directory / entry.name, entry.is_dir(follow_symlinks=False)
            entry_count, directory_count = entry_count + 1, directory_count + is_directory
            if (
                len(files) > MAX_FILES
                or entry_count > _MAX_SCANNED_ENTRIES
                or directory_count > _MAX_DIRECTORIES
            ):
                return MentionedFiles([], exceeds_limit=True)
            if is_directory:
                if len(relative_path.parts) <= max_depth and root / relative_path not in private_files:
                    pending_directories.append(relative_path)
            elif pattern_spec.match_file(relative_path.as_posix()):
                if root / relative_path in private_files or not _is_text_file(entry):
                    skipped_count += 1
                else:
                    files.append(base_directory / relative_path)
    return (
        MentionedFiles([], exceeds_limit=True)
        if len(files) > MAX_FILES
        else MentionedFiles(files, skipped_count)
    )


def _scan_directory(directory: Path) -> Iterator[os.DirEntry[str]]:
    """Return the entries of `directory` sorted by name, or no entries if it is unreadable."""
    try:
        with os.scandir(directory) as entries:
            return iter(sorted(entries, key=lambda entry: entry.name))
    except OSError, ValueError:
        return iter(())


def _is_text_file(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a text file within the size limit. Symlinks are rejected, not followed."""
    try:
        if not entry.is_file(follow_symlinks=False) or entry.stat().st_size > _MAX_FILE_BYTES:
            return False
        decode_text(Path(entry).read_bytes())
    except OSError, UnicodeError:
        return False
    return True


def _unescape_mention(mention: str) -> str:
    return mention.replace("\\ ", " ").replace("\0", "")


def _expand_path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser raises for an unknown ~user)
