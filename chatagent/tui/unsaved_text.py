"""Holds text that could not be written to the database."""

from contextlib import suppress
from dataclasses import replace

from chatagent.errors import StorageError
from chatagent.history.snapshot import Snapshot
from chatagent.records import PartialReply
from chatagent.storage.catalog import Catalog


class UnsavedText:
    """Replies and drafts whose write failed. They stay on screen until saved, or are printed on exit.

    Attributes:
        replies: Partial replies, by thread ID and the ID of the checkpoint that they follow.
        drafts: Draft texts by thread ID.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.replies: dict[tuple[str, str | None], PartialReply] = {}
        self.drafts: dict[str, str] = {}

    @property
    def texts(self) -> list[str]:
        """The text of every unsaved reply and non-empty draft."""
        return [*(reply.text for reply in self.replies.values()), *filter(None, self.drafts.values())]

    def add_to_snapshot(self, snapshot: Snapshot) -> Snapshot:
        """Return `snapshot` with its unsaved, or else its stored, partial reply as the last message."""
        reply = self.replies.get((snapshot.thread, snapshot.checkpoint))
        return (replace(snapshot, partial_replies=[reply]) if reply else snapshot).with_partial_reply()

    def retry_save(self) -> bool:
        """Retry writing the unsaved replies. Return True if there were any and all are now saved."""
        had_replies = bool(self.replies)
        with suppress(StorageError):
            for (thread_id, checkpoint_id), reply in list(self.replies.items()):
                self._catalog.save_partial_replies(thread_id, checkpoint_id or "", [reply])
                del self.replies[thread_id, checkpoint_id]
        return had_replies and not self.replies
