"""The tools that list, read and write files, confined to the workspace directory."""

import difflib
import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from langchain_core.messages import AnyMessage, ToolMessage
from langchain_core.tools import BaseTool, tool

from chatagent.agent.tools.file_pages import MAX_RESULT_CHARACTERS, is_partial_result, read_page
from chatagent.agent.tools.private_files import PrivateFiles
from chatagent.errors import ChatError
from chatagent.system.file_content import read_file_text
from chatagent.system.files import read_bytes_if_exists, replace_file
from chatagent.text import decode_text, normalize_newlines, pluralize

_BAD_ARGUMENT_ERRORS = (ChatError, AttributeError, KeyError, OSError, RuntimeError, TypeError, ValueError)
_LINE_PATTERN = re.compile(r"([^\r\n]*)(\r\n|\r|\n)")


class FileWrite(NamedTuple):
    """A write by the `write_file` tool that is about to take effect.

    Attributes:
        root: The workspace directory.
        target: The file's resolved, absolute path.
        old_content: The file's current bytes, or None if it does not exist.
        new_content: The bytes to be written.
        new_directory_count: The number of parent directories that the write creates.
    """

    root: Path
    target: Path
    old_content: bytes | None
    new_content: bytes
    new_directory_count: int


FileWriteCallback = Callable[[FileWrite], object]


class Workspace:
    """The file tools for the directory `root`. `on_write` is called just before each write takes effect.

    The docstrings of `list_files`, `read_file` and `write_file` are the tool descriptions that the model
    reads, and changing one changes every recorded request.
    """

    def __init__(self, root: Path, on_write: FileWriteCallback = lambda file_write: None) -> None:
        self._root, self._on_write = root.resolve(), on_write

    def create_tools(self) -> list[BaseTool]:
        """Return the three file tools, with the metadata that `Toolbox` uses for approval."""
        list_tool, read_tool, write_tool = tool(self.list_files), tool(self.read_file), tool(self.write_file)
        list_tool.metadata = read_tool.metadata = {
            "is_private": self._is_private,
            "describe": self._describe_read,
        }
        write_tool.metadata = {
            "is_private": self._is_private,
            "describe": self._describe_write,
            "effect": True,
        }
        write_tool.metadata["get_warning"] = self._get_write_warning
        return [list_tool, read_tool, write_tool]

    def list_files(self, path: str = ".") -> str:
        """List a folder of the workspace. Folders end in a slash."""
        entries = sorted(self._resolve_path(path).iterdir())
        return "\n".join(entry.name + "/" * entry.is_dir() for entry in entries) or "(empty)"

    def read_file(self, path: str, offset: int = 1, limit: int | None = None, column: int = 1) -> str:
        """Read a text file or a PDF in the workspace: up to `limit` lines, from line `offset` (from 1)."""
        return read_page(read_file_text(self._resolve_path(path)), offset, limit, column)

    def write_file(self, path: str, content: str) -> str:
        """Create or replace a text file in the workspace."""
        target = self._resolve_path(path)
        if target.is_dir():
            raise ChatError(f"{path} is a folder.")
        old_content = read_bytes_if_exists(target)
        new_content = _encode_like_original(old_content or b"", content)
        new_directory_count = sum(not directory.exists() for directory in target.parents)
        replace_file(
            target,
            new_content,
            partial(
                self._on_write, FileWrite(self._root, target, old_content, new_content, new_directory_count)
            ),
        )
        return f"Wrote {len(content):,} characters to {path}."

    def _is_private(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether the "path" argument is private, either as written or after resolving symlinks."""
        try:
            target = self._resolve_path(path := arguments.get("path", "."))
        except _BAD_ARGUMENT_ERRORS:
            return False  # the call will fail
        unresolved_path = Path(os.path.normpath(self._root / path))
        private_files = PrivateFiles(self._root)
        return any(
            candidate in private_files
            for candidate in {target, unresolved_path}
            if candidate.is_relative_to(self._root)
        )

    def _get_write_warning(self, arguments: Mapping[str, Any], messages: Sequence[AnyMessage]) -> str:
        """Return a warning of how many lines a write removes, if the model read only part of the file.

        Returns "" if the model can have read the entire file at once, or if its last access was a write.
        """
        try:
            target = self._resolve_path(arguments["path"])
            text, new_lines = read_file_text(target), arguments["content"].splitlines()
        except _BAD_ARGUMENT_ERRORS:
            return ""  # the call will fail, or there is no text to replace
        tool_name, result = self._find_last_access(target, messages)
        # Check the length too, because the result of a partial read may have been removed or forgotten.
        if tool_name == "write_file" or not (len(text) > MAX_RESULT_CHARACTERS or is_partial_result(result)):
            return ""
        old_lines = text.splitlines()
        removed_count = (Counter(old_lines) - Counter(new_lines)).total()
        return (
            "The model has not read this file in one piece. "
            f"This write removes or changes {removed_count:,} of its {pluralize(len(old_lines), 'line')}."
        )

    def _find_last_access(self, target: Path, messages: Sequence[AnyMessage]) -> tuple[str, str]:
        """Return the tool name and result of the last successful read or write of `target`, or `("", "")`."""
        results: dict[str | None, ToolMessage] = {}
        for message in reversed(messages):
            if isinstance(message, ToolMessage) and message.status != "error":
                results[message.tool_call_id] = message
            for call in reversed(getattr(message, "tool_calls", ())):
                result = results.pop(call["id"], None)
                if result and call["name"] in ("read_file", "write_file"):
                    with suppress(*_BAD_ARGUMENT_ERRORS):
                        if self._resolve_path(call["args"]["path"]) == target:
                            return call["name"], result.text
        return "", ""

    def _describe_read(self, path: str = ".", **page_arguments: Any) -> dict[str, str]:
        """Return the approval preview for a read. Only a read of a private path requires approval."""
        return {
            "folder": str(self._root),
            "preview": "It is hidden or git-ignored. The model would be sent it.",
        }

    def _describe_write(self, path: str, content: str) -> dict[str, str]:
        """Return a write's approval preview: a unified diff, the workspace and the old file's digest."""
        target = self._resolve_path(path)
        name, old_content = str(target.relative_to(self._root)), read_bytes_if_exists(target)
        try:
            old_text, old_name = (
                ("", "(new file)") if old_content is None else (decode_text(old_content).text, name)
            )
        except UnicodeError:
            old_text, old_name = "", f"{name} (not text; it will be replaced)"
        diff_lines = difflib.unified_diff(
            old_text.splitlines(), content.splitlines(), old_name, name, lineterm=""
        )
        return {
            "preview": "\n".join(diff_lines) or "(no change to its lines)",
            "folder": str(self._root),
            "digest": "" if old_content is None else hashlib.sha256(old_content).hexdigest(),
        }

    def _resolve_path(self, path: str) -> Path:
        """Return the absolute path for `path`. Raises `ChatError` if it is outside the workspace."""
        target = (self._root / path).resolve()  # resolves both `..` and symlinks
        if not target.is_relative_to(self._root):
            raise ChatError(f"{path} is outside the workspace.")
        return target


def _encode_like_original(original: bytes, content: str) -> bytes:
    """Encode `content` with the encoding, byte order mark and line endings of `original`.

    An unchanged line keeps its line ending, and a new line gets the most frequent line ending.
    """
    try:
        text, encoding = decode_text(original)
    except UnicodeError:
        return content.encode()
    lines = _LINE_PATTERN.findall(text[: max(text.rfind("\n"), text.rfind("\r")) + 1])
    if lines:
        ending_by_line, default_ending = (
            dict(lines),
            Counter(ending for _, ending in lines).most_common(1)[0][0],
        )
        *complete_lines, last_line = normalize_newlines(content).split("\n")
        content = (
            "".join(line + ending_by_line.get(line, default_ending) for line in complete_lines) + last_line
        )
    byte_order_mark = original[: len(original) - len(text.encode(encoding))]
    return byte_order_mark + (content.removeprefix("\ufeff") if byte_order_mark else content).encode(encoding)
