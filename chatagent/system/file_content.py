"""Reading a user's file or pipe with a size limit, and extracting its text."""

import io
import logging
from pathlib import Path
from typing import IO, NamedTuple

lazy from pypdf import PdfReader

from chatagent.errors import ChatError, describe_exception
from chatagent.text import NOT_TEXT_MESSAGE, decode_text, normalize_newlines, replace_surrogates

MAX_FILE_BYTES = 20_000_000


class FileContent(NamedTuple):
    """The bytes of a file or a pipe, with a name for display."""

    name: str
    data: bytes

    @classmethod
    def from_stream(cls, name: str, stream: IO[bytes]) -> FileContent:
        """Read `stream` to its end. Raises `ChatError` if it exceeds `MAX_FILE_BYTES`."""
        content = cls(name, stream.read(MAX_FILE_BYTES + 1))
        content.check_size(MAX_FILE_BYTES)
        return content

    @classmethod
    def from_path(cls, path: Path) -> FileContent:
        """Read a regular file or a named pipe. Raises `ChatError` if it is unreadable or too large."""
        if not path.is_fifo():
            validate_file(path)
        try:
            with path.open("rb") as file:
                return cls.from_stream(str(path), file)
        except OSError as error:
            raise ChatError(f"Cannot read {path}: {error.strerror}.") from error

    def check_size(self, max_bytes: int) -> None:
        """Raise `ChatError` if the content is larger than `max_bytes`."""
        if len(self.data) > max_bytes:
            raise ChatError(f"{self.name} is too large.", f"The limit is {max_bytes // 10**6} MB.")

    @property
    def text(self) -> str:
        """The decoded text, or the text layer of a PDF. Raises `ChatError` if there is neither."""
        if self.name.lower().endswith(".pdf") or self.data.startswith(b"%PDF-"):
            return self._extract_pdf_text()
        try:
            return normalize_newlines(decode_text(self.data).text)
        except UnicodeError:
            raise ChatError(f"{self.name} {NOT_TEXT_MESSAGE}.", "If it is text, save it as UTF-8.") from None

    def _extract_pdf_text(self) -> str:
        logging.getLogger("pypdf").setLevel(logging.ERROR)  # pypdf warns of every defect that it repairs
        try:
            text = "\n\n".join(page.extract_text() for page in PdfReader(io.BytesIO(self.data)).pages)
        except Exception as error:  # pypdf raises many exception types for a corrupt file
            raise ChatError(f"Cannot read {self.name} as a PDF ({describe_exception(error)}).") from error
        if not text.strip():
            raise ChatError(f"{self.name} has no text layer.", "If it is a scan, run OCR on it first.")
        return replace_surrogates(text).replace("\0", "")


def read_file_text(path: Path) -> str:
    """Return the text of a text file or a PDF.

    Raises:
        ChatError: The file is unreadable, too large or not text. A pipe is refused, because it could block
            indefinitely.
    """
    validate_file(path)
    return FileContent.from_path(path).text


def validate_file(path: Path) -> None:
    """Raise `ChatError` unless `path` is a regular file of at most `MAX_FILE_BYTES`."""
    if not path.is_file():
        raise ChatError(f"{path} is not a file.", "Check the path.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        hint = f"The limit is {MAX_FILE_BYTES // 10**6} MB."
        raise ChatError(f"{path} is too large: {size / 1e6:,.1f} MB.", hint)
