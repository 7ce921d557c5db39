"""The protocol for retrieval sources, with its query and result types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from chatagent.events import Listener

MAX_PASSAGES_PER_SOURCE = 3
MAX_PASSAGE_CHARACTERS = 900


@dataclass(frozen=True)
class RetrievalQuery:
    """The input of a retrieval source for one turn.

    Attributes:
        text: The text of the turn's prompt.
        thread_id: The ID of the current thread.
        window_ids: The IDs of the messages that the request already contains.
        listener: Receives progress events and notices.
        has_memory: Whether memory already recalls this thread's trimmed messages.
        allows_thread: Returns whether the model may be sent text from the thread with this ID.
    """

    text: str
    thread_id: str
    window_ids: frozenset[str]
    listener: Listener
    has_memory: bool = False
    allows_thread: Callable[[str], bool] = lambda thread_id: True


class RetrievalResult(NamedTuple):
    """One passage that a source found.

    Attributes:
        origin: The passage's location: a file path, a URL, or a reference to a message.
        text: The text that is sent to the model.
        cites: "#" and the ID of the quoted message, or "" if the text is not from a message.
    """

    origin: str
    text: str
    cites: str = ""


class RetrievalSource(Protocol):
    """A searchable source of passages.

    Attributes:
        name: The name of the source's node, and its key in `source_status`.
        timeout: The time limit for `search` in seconds, or None for no limit.
    """

    name: str
    timeout: float | None

    async def search(self, query: RetrievalQuery) -> list[RetrievalResult]:
        """Return the passages that match `query`, best first."""
