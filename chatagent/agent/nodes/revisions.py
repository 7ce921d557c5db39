"""Distinguishing a replayed message from an earlier version of it that the user has left out."""

from langchain_core.messages import BaseMessage

from chatagent.agent.state import ChatState
from chatagent.storage.left_out_versions import add_revision


def mark_as_new_version(message: BaseMessage, state: ChatState) -> None:
    """Give `message` a unique revision if an earlier version of it was left out.

    A replayed message reuses its ID. With identical text too, it would inherit the old version's mark.
    Such an ID has the empty string as its entry in the state's `marks`.
    """
    if state["settings"].get("marks", {}).get(message.id) == "":
        message.response_metadata = add_revision(message.response_metadata)
