"""Reporting progress from a node, through LangGraph's "custom" stream mode."""

from dataclasses import replace

from langgraph.config import get_config, get_stream_writer

from chatagent.events import Listener


def create_event_emitter(message_id: str = "") -> Listener:
    """Return a listener that writes events to the custom stream. Call this inside a running node.

    The custom stream does not identify an item's source, so the listener adds the node's name and
    `message_id` to each event.
    """
    write_to_stream, node = get_stream_writer(), get_config()["metadata"]["langgraph_node"]
    return lambda event: write_to_stream(replace(event, node=node, message=message_id))
