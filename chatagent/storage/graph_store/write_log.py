"""The layout of the graph store in the `store` table, and erasure of a thread's writes to it.

The namespace of each item starts with a label that identifies its graph's scope. Each `put` also adds a log
item, which records the value and the thread and checkpoint that wrote it, so that erasing the write can
restore the previous value. Items with neither label are unscoped: release 0.2.0 or another program wrote
them.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from chatagent.storage.catalog import SqlDatabase
lazy from chatagent.storage.erasure.redaction import redact_data

# Each prefix is followed by the scope: 16 hexadecimal digits of the graph identity's hash.
_ITEM_LABEL_PREFIX, _LOG_LABEL_PREFIX = "chatagent-graph-", "chatagent-writes-"
_SCOPE_LABEL_PATTERN = re.compile(rf"({_ITEM_LABEL_PREFIX}|{_LOG_LABEL_PREFIX})([0-9a-f]{{16}})(?=\.|$)")


class ScopeLabels(NamedTuple):
    """The first namespace label of one graph's items, and that of its log items."""

    items: str
    log: str


class LogKey(NamedTuple):
    """The key of a log item, which is stored as a JSON array."""

    thread_id: str
    checkpoint_id: str  # the checkpoint that the writing step ran from
    time_ns: int


class StoreWrite(NamedTuple):
    """A log item: one recorded `put`.

    Attributes:
        prefix: The `prefix` column of the log item's row: its dot-separated namespace.
        stored_key: The `key` column of that row: a `LogKey` as JSON.
        key: The key of the item that was written.
        value: The value that was written.
    """

    prefix: str
    stored_key: str
    key: str
    value: Any

    @property
    def origin(self) -> LogKey:
        """The thread, checkpoint and time of the write."""
        return LogKey(*json.loads(self.stored_key))

    @property
    def item_prefix(self) -> str:
        """The `prefix` column of the item that was written."""
        return _ITEM_LABEL_PREFIX + self.prefix.removeprefix(_LOG_LABEL_PREFIX)


def get_scope_labels(graph_identity: str) -> ScopeLabels:
    """Return the namespace labels of the graph `graph_identity`, which are derived from its hash."""
    scope = hashlib.sha256(graph_identity.encode(errors="replace")).hexdigest()[:16]
    return ScopeLabels(_ITEM_LABEL_PREFIX + scope, _LOG_LABEL_PREFIX + scope)


def is_scope_label(label: str) -> bool:
    """Return whether `label` is the item label or the log label of any graph."""
    return bool(_SCOPE_LABEL_PATTERN.fullmatch(label))


def list_store_writes(
    db: SqlDatabase, thread_id: str, checkpoint_ids: Collection[str] | None = None
) -> list[StoreWrite]:
    """Return the logged writes of `thread_id`, or only those of steps that ran from `checkpoint_ids`."""
    if not db.has_table("store_migrations"):
        return []
    key_prefix = json.dumps([thread_id]).removesuffix("]") + ","
    writes = _read_log(
        db, "prefix LIKE ? AND substr(key, 1, ?) = ?", f"{_LOG_LABEL_PREFIX}%", len(key_prefix), key_prefix
    )
    return [
        write for write in writes if checkpoint_ids is None or write.origin.checkpoint_id in checkpoint_ids
    ]


def erase_store_writes(db: SqlDatabase, writes: Collection[StoreWrite]) -> None:
    """Delete `writes` from the log. Revert each item to its newest remaining value, or delete it if none."""
    for write in writes:
        db.run_query("DELETE FROM store WHERE prefix = ? AND key = ?", write.prefix, write.stored_key)
    for prefix, item_prefix in {(write.prefix, write.item_prefix) for write in writes}:
        remaining = sorted(_read_log(db, "prefix = ?", prefix), key=lambda write: write.origin.time_ns)
        newest_values = {write.key: write.value for write in remaining}
        for key in {write.key for write in writes if write.prefix == prefix}:
            if key in newest_values:
                value = json.dumps(newest_values[key], ensure_ascii=False)
                db.run_query(
                    "UPDATE store SET value = ? WHERE prefix = ? AND key = ?", value, item_prefix, key
                )
            else:
                db.run_query("DELETE FROM store WHERE prefix = ? AND key = ?", item_prefix, key)


def redact_store_row(prefix: str, key: str, value: Any, redact: Callable[[str], str]) -> list[Any]:
    """Return a `store` row's prefix, key and value with `redact` applied.

    Scope labels, log keys and the field names of log items are unchanged.
    """
    label = match[0] if (match := _SCOPE_LABEL_PATTERN.match(prefix)) else ""
    prefix = label + redact(prefix.removeprefix(label))
    if label.startswith(_LOG_LABEL_PREFIX):
        return [prefix, key, {name: redact_data(field, redact) for name, field in value.items()}]
    return [prefix, redact(key), redact_data(value, redact)]


def _read_log(db: SqlDatabase, condition: str, *parameters: Any) -> list[StoreWrite]:
    """Return the log items in the `store` rows that match the SQL `condition`."""
    rows = db.run_query(f"SELECT prefix, key, CAST(value AS TEXT) FROM store WHERE {condition}", *parameters)
    return [StoreWrite(prefix, stored_key, **json.loads(entry)) for prefix, stored_key, entry in rows]
