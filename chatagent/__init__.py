"""A LangGraph chat agent with version control for conversations. This module exports the public API."""

# LangGraph takes most of a second to import, so each name is imported on first use.
lazy from chatagent.agent.graph import build_graph
lazy from chatagent.agent.state import ChatState
lazy from chatagent.api.chat import Chat
lazy from chatagent.api.check import check
lazy from chatagent.api.history import History
lazy from chatagent.api.thread import Thread
lazy from chatagent.errors import Cancelled, ChatError
lazy from chatagent.reducers import last_n, last_n_messages
lazy from chatagent.storage.sqlite.saver import CompactSqliteSaver

__version__ = "0.2.0"
__all__ = [
    "Cancelled",
    "Chat",
    "ChatError",
    "ChatState",
    "CompactSqliteSaver",
    "History",
    "Thread",
    "build_graph",
    "check",
    "last_n",
    "last_n_messages",
]
