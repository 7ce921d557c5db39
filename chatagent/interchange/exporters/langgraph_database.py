"""Exports threads to a stock saver's SQLite or PostgreSQL database, as a saver-to-saver copy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langgraph.checkpoint.base.id import uuid6
from langgraph.checkpoint.sqlite import SqliteSaver

from chatagent.config.validation import parse_postgres_url
from chatagent.history.view import ThreadView
from chatagent.reducers import deep_merge
from chatagent.storage.checkpoint_copy import Saver, build_checkpoint_config, copy_checkpoint
lazy from chatagent.storage.postgres.saver import open_stock_saver

_SELECT_CHECKPOINTS = (
    "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ? ORDER BY checkpoint_id"
)


def write_database(threads: Sequence[ThreadView], destination: str) -> None:
    """Copy every checkpoint of `threads` to `destination`, a SQLite path or a PostgreSQL URL.

    If a thread's head is not its latest checkpoint, or has marks that its state lacks, a fork of the head
    with those marks is added as the latest checkpoint.
    """
    with _open_destination(destination) as target:
        for thread in threads:
            head, source = thread.head, thread.store.verbatim_saver
            rows = thread.catalog.db.run_query(_SELECT_CHECKPOINTS, thread.id)
            for namespace, checkpoint_id in rows:
                config = build_checkpoint_config(thread.id, checkpoint_id, namespace)
                if checkpoint_tuple := source.get_tuple(config):
                    copy_checkpoint(checkpoint_tuple, target)
            new_marks = _get_unstored_marks(thread)
            if (new_marks or head != thread.reader.get_latest_id()) and (
                checkpoint_tuple := source.get_tuple(build_checkpoint_config(thread.id, head))
            ):
                # A stock saver resumes from the greatest checkpoint ID, so fork the head with a new ID.
                step = checkpoint_tuple.metadata.get("step", 0) + 1
                fork: Any = {**checkpoint_tuple.checkpoint, "id": str(uuid6(clock_seq=step))}
                parent_config = (
                    checkpoint_tuple.config
                    if "messages" in fork["channel_values"]
                    else checkpoint_tuple.parent_config or build_checkpoint_config(thread.id)
                )
                new_versions = {}
                if new_marks:
                    new_versions["settings"] = target.get_next_version(
                        max(fork["channel_versions"].values()), None
                    )
                    fork["channel_versions"] = fork["channel_versions"] | new_versions
                    fork["channel_values"] = deep_merge(
                        fork["channel_values"], {"settings": {"marks": new_marks}}
                    )
                target.put(
                    parent_config,
                    fork,
                    {**checkpoint_tuple.metadata, "source": "fork", "step": step},
                    new_versions,
                )


def _get_unstored_marks(thread: ThreadView) -> dict[str, str]:
    """Return the head's marks that its own state lacks, because they were changed on another branch."""
    head = thread.load_stored_snapshot()
    marks = dict.fromkeys(head.stored_marks, "") | dict(head.marks)
    return {
        message_id: mark for message_id, mark in marks.items() if head.stored_marks.get(message_id) != mark
    }


@contextmanager
def _open_destination(destination: str) -> Iterator[Saver]:
    """Yield a stock saver for the SQLite path or PostgreSQL URL `destination`."""
    if url := parse_postgres_url(destination):
        with open_stock_saver(url) as postgres_saver:
            yield postgres_saver
    else:
        with SqliteSaver.from_conn_string(destination) as sqlite_saver:
            sqlite_saver.setup()
            # The file is synced when it is closed, which is before it is renamed to the destination.
            sqlite_saver.conn.execute("PRAGMA synchronous = NORMAL")
            yield sqlite_saver
