"""Parses chatagent's native JSON export, in which each node is an entire checkpoint."""

from typing import Any

from chatagent.checkpoint.langgraph_compat import NODE_TRIGGER_PREFIX, START
from chatagent.errors import ChatError
from chatagent.interchange.conversation import Conversation, ConversationNode, Splice, parse_timestamp
from chatagent.interchange.native_format import FORMAT_VERSION, MESSAGE_CHANNELS
from chatagent.interchange.portable_metadata import select_portable_metadata
from chatagent.models.message_adaptation import build_langchain_message
from chatagent.storage.file_records import parse_file_record
from chatagent.storage.metadata import ThreadMetadata
from chatagent.text import validate_name


def parse_conversation(data: dict[str, Any]) -> Conversation:
    """Convert one thread object of a native export to a `Conversation`.

    Raises:
        ChatError: The format version is unsupported, or a name, setting or file record is invalid.
    """
    if data["chatagent"] != FORMAT_VERSION:
        raise ChatError(f"Unsupported export format version {data['chatagent']}.", "Upgrade chatagent.")
    messages = list(map(build_langchain_message, data["messages"]))
    nodes = []
    for entry in data["checkpoints"]:
        splices = {
            name: Splice([messages[index] for index in splice["put"]], int(splice["from"]), int(splice["to"]))
            for name, splice in entry["changes"].items()
            if name in MESSAGE_CHANNELS
        }
        # A run's raw input is not exported, so an input checkpoint is restored without its START trigger.
        triggers = [NODE_TRIGGER_PREFIX + node for node in entry["next"] if node != START]
        state: dict[str, Any] = {**entry["state"], **dict.fromkeys(triggers)}
        if "tools_used" in state:
            state["tools_used"] = set(state["tools_used"])
        if "recalled" in state:
            state["recalled"] = [
                [int(position), str(short_id), int(start), int(end)]
                for position, short_id, start, end in state["recalled"]
            ]
        metadata = {key: str(entry[key]) for key in ("source", "action", "action_id", "as_node")}
        metadata |= {"target": entry["target"]} if isinstance(entry.get("target"), int) else {}
        writes = [
            (
                write["channel"],
                [messages[index] for index in write["put"]] if "put" in write else write["value"],
            )
            for write in entry["writes"]
        ]
        created_at = parse_timestamp(entry["created_at"])
        deltas = {name: list(values) for name, values in entry.get("deltas", {}).items()}
        node = ConversationNode(
            entry["id"], entry["parent"], created_at, None, splices, state, metadata, writes, deltas
        )
        node.file_records = list(map(parse_file_record, entry.get("files", ())))
        if any(record.checkpoint not in (node.id, node.parent_id) for record in node.file_records):
            raise ChatError(f"Checkpoint {node.id} has a file version that belongs to another checkpoint.")
        nodes.append(node)
    name = validate_name(data["name"]) if data.get("name") else None
    updated_at = parse_timestamp(data.get("updated_at"))
    return Conversation(
        str(data["id"]),
        nodes,
        str(data["title"]),
        data["head"],
        updated_at,
        name,
        select_portable_metadata(ThreadMetadata.from_json(data["details"])),
    )
