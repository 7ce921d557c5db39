"""Inferring a model's context size from its server's overflow errors, and caching the result."""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chatagent.system.directories import get_cache_directory

# A learned size expires, because the server may be restarted with a larger context. Learning the size again
# costs only one rejected request.
CACHE_TTL_SECONDS = 3600
_OVERFLOW_PATTERN = re.compile(
    r"context.(length|size|window)|prompt is too long|input token count|too many (input )?tokens|token limit",
    re.IGNORECASE,
)
_LIMIT_PATTERN = re.compile(
    r"context (?:length|size|window)\D{0,12}(\d+)|> (\d+) maximum|(\d+) maximum context"
    r"|(?:allowed|limit)\D{1,5}(\d+)"
)


def is_context_overflow(error_text: str) -> bool:
    """Return whether a server's `error_text` reports that the request exceeds the context size."""
    return bool(_OVERFLOW_PATTERN.search(error_text))


def infer_context_size(error_text: str, estimated_tokens: int) -> int:
    """Infer the context size, in estimated tokens, from the rejection of a request of `estimated_tokens`.

    If `error_text` states the limit and the request's actual size, `estimated_tokens` is scaled by their
    ratio, and otherwise by three quarters. The result never exceeds a stated limit.
    """
    error_text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", error_text)
    if not (match := _LIMIT_PATTERN.search(error_text)):
        return estimated_tokens * 3 // 4
    limit = int(match[match.lastindex or 0])
    actual_tokens = max(map(int, re.findall(r"(?<![\w.-])\d+\b", error_text)), default=0)
    return min(
        limit,
        estimated_tokens * limit // actual_tokens if actual_tokens > limit else estimated_tokens * 3 // 4,
    )


class LearnedContextSize:
    """A context size that was inferred from a server's responses.

    A size is tentative until the server accepts a request that fits it, because the rejection may have had
    another cause. With a `cache_key`, a confirmed size is stored in a file that other processes share.

    Attributes:
        tentative_size: The size that is being tried, or None.
    """

    def __init__(self, cache_key: str | None) -> None:
        self._cache_path = (
            cache_key
            and get_cache_directory() / "sizes" / hashlib.sha256(cache_key.encode()).hexdigest()[:16]
        )
        self._unsaved_size: int | None = None
        self.tentative_size: int | None = None

    @property
    def value(self) -> int | None:
        """The tentative size, or else the confirmed size unless it has expired, or else None."""
        if self._cache_path and not self.tentative_size:
            with suppress(OSError, ValueError):
                if time.time() - self._cache_path.stat().st_mtime < CACHE_TTL_SECONDS:
                    return int(self._cache_path.read_text())
        return self.tentative_size or self._unsaved_size

    def confirm_tentative_size(self) -> None:
        """Make any tentative size the confirmed size, kept in the cache file or, failing that, in memory."""
        if self.tentative_size:
            self._unsaved_size, self.tentative_size = self.tentative_size, None
            with suppress(OSError):
                if self._cache_path:
                    self._cache_path.parent.mkdir(parents=True, exist_ok=True)
                    self._cache_path.write_text(str(self._unsaved_size))
                    self._unsaved_size = None

    @contextmanager
    def reset_tentative_size_on_exit(self) -> Iterator[None]:
        """Discard an unconfirmed size when the `with` block, which spans all attempts at one reply, exits."""
        try:
            yield
        finally:
            self.tentative_size = None
