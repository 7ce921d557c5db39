"""Text that the user has typed but not yet sent or saved. It is stored in the thread's metadata."""

import re
import uuid

from chatagent.records import FORGOTTEN
from chatagent.storage.catalog import Catalog
from chatagent.storage.metadata import DRAFT_KEY_PREFIX, ThreadMetadata
from chatagent.text import replace_surrogates


class Draft:
    """The unsent prompt of one TUI session.

    Each instance saves under its own key, so concurrent sessions do not overwrite each other's drafts. A new
    instance loads all of the thread's stored drafts as one text, and its first save replaces them.
    """

    def __init__(self, catalog: Catalog, thread_id: str) -> None:
        self._catalog, self._thread_id = catalog, thread_id
        self._key = f"{DRAFT_KEY_PREFIX} {uuid.uuid4().hex[:8]}"
        self._owned_drafts = catalog.get_metadata(thread_id).drafts

    @property
    def text(self) -> str:
        """The draft as it was last loaded or saved. Several drafts are joined by blank lines."""
        return "\n\n".join(dict.fromkeys(self._owned_drafts.values()))

    def redact_forgotten_text(self, text: str) -> str:
        """Apply to `text` the redactions made in the stored draft since it was last loaded or saved.

        Otherwise, saving the input box would store a secret again after another process had erased it.
        """
        stored_drafts = self._catalog.get_metadata(self._thread_id).drafts if self._owned_drafts else {}
        for key, old_text in self._owned_drafts.items():
            if (new_text := stored_drafts.get(key, old_text)) != old_text and FORGOTTEN in new_text:
                match = re.fullmatch(
                    "(.+?)".join(map(re.escape, new_text.split(FORGOTTEN))), old_text, re.DOTALL
                )
                for forgotten_text in match.groups() if match else ():
                    text = text.replace(forgotten_text, FORGOTTEN)
                self._owned_drafts[key] = new_text
        return text

    def save_text(self, text: str) -> None:
        """Store `text` as the draft, replacing the drafts that this instance owns. Blank text deletes them.

        A thread with no checkpoints, name or other metadata is stored only while it has a draft.
        """
        catalog, thread_id = self._catalog, self._thread_id
        text = replace_surrogates(text) if text.strip() else ""
        if text == self.text and self._owned_drafts.items() <= catalog.get_metadata(thread_id).drafts.items():
            return
        with catalog.db.transaction():
            text = self.redact_forgotten_text(text)
            with catalog.edit_metadata(thread_id) as metadata:
                for key, _ in self._owned_drafts.items() & metadata.drafts.items():
                    del metadata.drafts[key]
                metadata.drafts.pop(self._key, None)
                if text:
                    metadata.drafts[self._key] = text
            if not catalog.has_checkpoints(thread_id):
                if metadata != ThreadMetadata() or catalog.get_column(thread_id, "name"):
                    catalog.set_columns(thread_id, title="(draft)")
                    catalog.mark_used(thread_id)
                else:
                    catalog.delete_thread(thread_id)
        self._owned_drafts = {self._key: text} if text else {}


class UnsavedEdit:
    """A dialog's unsaved change to `original_text`. `key` identifies the edited item, such as a message."""

    def __init__(self, catalog: Catalog, thread_id: str, key: str, original_text: str) -> None:
        self._catalog, self._thread_id, self._key, self.original_text = catalog, thread_id, key, original_text

    @property
    def text(self) -> str:
        """The dialog's initial text: the stored change, or else `original_text`."""
        return self._load_text() or self.original_text

    def save_text(self, text: str) -> None:
        """Store `text`, or delete the stored change if `text` is blank or equals `original_text`."""
        new_text = (
            replace_surrogates(text) if text != self.original_text and text.strip() and self._key else ""
        )
        if new_text != self._load_text():
            with self._catalog.edit_metadata(self._thread_id) as metadata:
                if new_text:
                    metadata.unsaved_edits[self._key] = new_text
                else:
                    metadata.unsaved_edits.pop(self._key, None)

    def discard_text(self) -> None:
        """Delete the stored change."""
        self.save_text("")

    def _load_text(self) -> str:
        return self._catalog.get_metadata(self._thread_id).unsaved_edits.get(self._key, "")
