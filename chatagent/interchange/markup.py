"""Markdown formatting for the artifacts, citations and placeholders in imported messages.

The output is stored, and a re-import compares it with the stored text, so the formats must not change.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import quote

_HOST_PATTERN = re.compile(r"//(?:www\.)?([^/?#]+)")


class CitedSource(NamedTuple):
    """A cited web page or file. Its `str` is a Markdown link, or the title if there is no URL."""

    title: str
    url: str = ""  # empty for a file

    def __str__(self) -> str:
        title = " ".join(self.title.split())
        if not self.url:
            return title
        host = _HOST_PATTERN.search(self.url)
        label = re.sub(r"[\[\]\\]", r"\\\g<0>", title or (host[1] if host else self.url))
        target = re.sub(r"[\s()<>]", lambda match: quote(match[0]), self.url)
        return f"[{label}]({target})"


def format_citation(sources: Iterable[CitedSource]) -> str:
    """Format an inline citation: the distinct `sources`, separated by commas, in parentheses."""
    return f"({', '.join(map(str, deduplicate_sources(sources)))})"


def format_bullet_list(heading: str, items: Iterable[object]) -> str:
    """Format `items` as a Markdown list under the optional `heading`. Return "" if there are no items."""
    lines = "\n".join(f"- {item}" for item in items)
    return lines and f"{heading}\n\n{lines}".lstrip()


def deduplicate_sources(sources: Iterable[CitedSource]) -> list[CitedSource]:
    """Return the first source for each URL, or for each title if it has no URL. Drop empty sources."""
    sources_by_key: dict[str, CitedSource] = {}
    for source in sources:
        sources_by_key.setdefault(source.url or source.title, source)
    return [source for key, source in sources_by_key.items() if key]


def format_code_block(text: str, language: str = "", min_fence_length: int = 4) -> str:
    """Wrap `text` in a code fence that is longer than any run of backticks in `text`."""
    fence = "`" * max([min_fence_length, *(len(run) + 1 for run in re.findall("`{3,}", text))])
    info_string = re.sub(r"[`\s]", "", language)
    return f"{fence}{info_string}\n{text}\n{fence}"


def format_label(kind: str, name: object = "") -> str:
    """Format a one-line label or placeholder: `[kind: name]`, or `[kind]` if `name` is empty."""
    name = " ".join(str(name or "").splitlines())
    return f"[{kind}: {name}]" if name else f"[{kind}]"


def join_paragraphs(texts: Iterable[str]) -> str:
    """Join the non-empty `texts` with blank lines."""
    return "\n\n".join(filter(None, texts))
