"""The built-in graph's state: the `messages` and `window` channels of `chatagent.core`, plus its own.

Each field of a state class is a channel. If its type is `Annotated[type, reducer]`, a write sets it to
`reducer(value, write)`. Without a reducer, a write replaces the value, and LangGraph rejects two writes in
one step. A channel that parallel nodes write therefore needs a reducer.
"""

import operator
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from langchain_core.messages import AnyMessage
from langgraph.graph import MessagesState

from chatagent.config.settings import SHORT_WINDOW
from chatagent.core.state import create_windowed_state
from chatagent.reducers import append_in_order, deep_merge, maximum, merge_dicts, ordered_union


class Summary(TypedDict):
    """The running summary of the messages that have been trimmed from the window."""

    text: str
    covers: int  # the number of summarized messages, from the start of the transcript
    digest: str  # a hash of the summarized messages, to detect a later edit


class Passage(TypedDict):
    """A text that a retrieval source returned for the current turn."""

    seq: list[int]  # the sort key: [rank of the source, rank within the source]
    source: str  # the source's name
    origin: str  # a file path, a URL, or a reference to a message
    text: str
    cites: str  # "#" and the ID of the quoted message, or "" if the text is not from a message


class AgentChannels(MessagesState):
    """Every channel except `window`, whose reducer depends on the settings. `messages` is inherited."""

    # These have no reducer, so a write replaces the value.
    summary: Summary | None
    recalled: list[list[Any]]  # the excerpts of trimmed messages for this turn: each `RecalledSpan` as a list

    # The turn's settings and, under "marks", which messages are pinned or left out. `deep_merge` merges
    # nested dicts, so a write can change one mark without repeating the others.
    settings: Annotated[dict[str, Any], deep_merge]
    tags: Annotated[list[str], ordered_union]  # the thread's tags, without duplicates
    tokens: Annotated[int, operator.add]  # a running total: each node writes only its own usage
    peak_context: Annotated[int, maximum]  # the largest token count of a request plus its reply
    tools_used: Annotated[set[str], operator.or_]  # the union of the names of the tools that ran

    # The retrieval nodes write these in the same step, and `trim` resets them at each turn. `append_in_order`
    # sorts by `seq`, so the value does not depend on the order of the writes.
    results: Annotated[list[Passage], append_in_order]
    source_status: Annotated[dict[str, str], merge_dicts]  # maps a source's name to its outcome


@lru_cache(maxsize=16)
def create_chat_state(window_size: int, window_step: int = 1) -> Any:
    """Return the state class whose `window` has the reducer `last_n_messages(window_size, window_step)`.

    A reducer is part of its channel's annotation, so each window size needs its own class.
    """

    class ChatState(create_windowed_state(window_size, window_step), AgentChannels):  # type: ignore[misc]
        """The built-in graph's state: the transcript, the window and the channels of `AgentChannels`."""

    return ChatState


if TYPE_CHECKING:  # a type checker cannot analyze a class that a function returns

    class ChatState(AgentChannels):
        """The built-in graph's state: the transcript, the window and the channels of `AgentChannels`."""

        window: list[AnyMessage]
else:
    ChatState = create_chat_state(SHORT_WINDOW)
