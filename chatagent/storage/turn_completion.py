"""End a pending turn by writing a checkpoint directly, for use when the thread's graph is not loaded."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AnyMessage
from langgraph.checkpoint.base.id import uuid6

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.database import Database
from chatagent.storage.catalog import get_timestamp
from chatagent.storage.checkpoint_copy import build_checkpoint_config, create_verbatim_serde
from chatagent.storage.sqlite.saver import CompactSqliteSaver


def append_closing_checkpoint(
    db: Database, thread_id: str, tip_id: str, messages: Sequence[AnyMessage], action: str
) -> str:
    """Write a child of `tip_id` that appends `messages` and has no pending tasks, and return its ID.

    `action` is the label in the new checkpoint's metadata. The thread's head does not move.
    """
    saver = CompactSqliteSaver(db, serde=create_verbatim_serde())
    tip = saver.get_tuple(build_checkpoint_config(thread_id, tip_id))
    assert tip is not None
    tip_checkpoint, step = tip.checkpoint, tip.metadata["step"] + 1
    values = {
        channel: value
        for channel, value in tip_checkpoint["channel_values"].items()
        if not channel.startswith(langgraph_compat.PRIVATE_PREFIXES)
    }
    if isinstance(values.get("messages"), list):
        values["messages"] = [*values["messages"], *messages]
    else:  # A `DeltaChannel` is rebuilt from the writes on the ancestor checkpoints.
        values.pop("messages", None)
    saver.put_writes(tip.config, [("messages", list(messages))], action)
    version = saver.get_next_version(max(tip_checkpoint["channel_versions"].values()), None)  # type: ignore[arg-type]
    checkpoint: Any = {
        **tip_checkpoint,
        "id": str(uuid6(clock_seq=step)),
        "ts": get_timestamp(),
        "channel_values": values,
        "channel_versions": {**tip_checkpoint["channel_versions"], "messages": version},
        "updated_channels": None,
    }
    inherited_metadata = {
        key: value
        for key, value in tip.metadata.items()
        if key in ("chat_graph", langgraph_compat.DELTA_COUNTERS_KEY)
    }
    action_metadata = {"action": action, "action_id": checkpoint["id"][-8:], "chat_next": []}
    metadata: Any = {"source": "update", "step": step, "parents": {}, **inherited_metadata, **action_metadata}
    saver.put(tip.config, checkpoint, metadata, {})
    return str(checkpoint["id"])
