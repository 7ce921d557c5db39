"""Planning the erasure of an exact text from the entire database."""

import json
import re
from functools import partial
from typing import Any

from chatagent.checkpoint.database import Database
from chatagent.records import FORGOTTEN
from chatagent.storage.catalog import Catalog
from chatagent.storage.erasure.plan import ErasurePlan, ErasurePlanner, TextLocation
from chatagent.storage.erasure.redaction import redact_data
from chatagent.storage.sqlite.rows import find_rows_containing, iter_thread_rows
from chatagent.text import escape_controls, list_escaped_forms

_MIN_TRUNCATED_MATCH_LENGTH = 3
# Checkpoint metadata keys that LangGraph and chatagent own. All other keys come from a caller's config.
_RESERVED_METADATA_PREFIXES = (
    "source",
    "step",
    "parents",
    "action",
    "as_node",
    "queue",
    "target",
    "chat_",
    "counters_",
)


def plan_text_erasure(db: Database, text: str) -> ErasurePlan:
    """Return the changes that redact `text` in every thread and in the graph store, without writing any."""
    planner = _TextPlanner(db, text)
    for thread_id in sorted({row.thread_id for row in find_rows_containing(db, planner.patterns)}):
        planner.begin_thread()
        for row in iter_thread_rows(db, thread_id):
            planner.plan_row(row, may_contain_target=any(pattern in row.data for pattern in planner.patterns))
    planner.plan_citing_rows()
    planner.plan_checkpoint_metadata()
    planner.plan_graph_store()
    for thread_info in Catalog(db).list_threads():
        planner.plan_catalog_entry(thread_info.id)
    return planner.plan


def build_search_patterns(text: str) -> list[bytes]:
    """Return byte strings for prefiltering rows: a value that contains `text` contains at least one."""
    longest_line = max(text.split("\n"), key=len)
    patterns = [form.encode() for form in {longest_line, *list_escaped_forms(longest_line)}]
    patterns += [b"\xa4type\xa4text"]  # a reply's text may be split across content blocks
    if re.fullmatch(r"[-+.e\d]+", text):
        patterns.append(b"\xa4args")  # a tool argument may store the text as a number
    return patterns


class _TextPlanner(ErasurePlanner):
    """Plans the redaction of every occurrence of one text. `patterns` are its `build_search_patterns`."""

    def __init__(self, db: Database, text: str) -> None:
        super().__init__(db)
        lines = text.split("\n")
        self._single_line_text = escape_controls(" ".join(text.split()))
        # Match the text literally, with any line endings and diff prefixes; as escaped by JSON or Python; and
        # collapsed to one line, as in a thread name.
        literal_pattern = r"(?:\r\n|\r|\n)[-+ ]??".join(map(re.escape, lines))
        variant_patterns = [
            re.escape(form)
            for form in (*list_escaped_forms(text), *[self._single_line_text] * (len(lines) > 1))
        ]
        self._pattern = re.compile("|".join([re.escape(FORGOTTEN), literal_pattern, *variant_patterns]))
        self.patterns = build_search_patterns(text)

    def redact_text(self, text: str, message_id: str = "") -> str:
        """Replace each occurrence of the target text in `text` with the placeholder."""
        return self._pattern.sub(FORGOTTEN, text)

    def visit_system_prompt(self, text: str) -> str:
        """Redact a system prompt, which the base class leaves unchanged."""
        if (redacted := self.visit_text(text, "")) != text:
            self._record_location("system prompt")
        return redacted

    def plan_checkpoint_metadata(self) -> None:
        """Plan the redaction of the checkpoint metadata values that came from a caller's config."""
        condition = " OR ".join(["instr(metadata, ?)"] * len(self.patterns))
        for rowid, thread_id, metadata_json in self.db.run_query(
            f"SELECT rowid, thread_id, metadata FROM checkpoints WHERE {condition}", *self.patterns
        ):
            metadata = json.loads(metadata_json)
            redacted = {
                key: value
                if key.startswith(_RESERVED_METADATA_PREFIXES)
                else redact_data(value, self.redact_text)
                for key, value in metadata.items()
            }
            if redacted != metadata:
                self.plan.metadata_updates[rowid] = json.dumps(redacted, ensure_ascii=False).encode()
                self.plan.places.setdefault(TextLocation(thread_id, "saved state"), "")

    def plan_catalog_entry(self, thread_id: str) -> None:
        """Plan the redaction of a thread's name, title and metadata, including its settings."""
        catalog = Catalog(self.db)

        def redact_field(kind: str, text: str, message_id: str = "") -> str:
            return self.redact_entry(thread_id, kind, text, self.redact_text)

        old_columns: dict[str, Any] = {
            name: catalog.get_column(thread_id, name) for name in ("name", "title")
        }
        old_columns["details"] = catalog.get_metadata(thread_id).to_json()
        metadata = self.load_redacted_metadata(thread_id)
        metadata.transform_settings_text(
            redact_field, lambda parameters: redact_data(parameters, partial(redact_field, "parameter"))
        )
        details = metadata.to_json()
        name = old_columns["name"] and redact_field("name", old_columns["name"])
        new_columns = {
            # Thread names must be unique, so append the ID to a redacted name.
            "name": name if name == old_columns["name"] else f"{name} {thread_id}",
            "title": self.redact_entry(thread_id, "title", old_columns["title"], self._redact_title),
            "details": details,
        }
        if new_columns != old_columns:
            self.plan.catalog_updates[thread_id] = new_columns | {
                "details": json.dumps(details, ensure_ascii=False)
            }

    def _redact_title(self, title: str) -> str:
        """Redact `title`, which is a message collapsed to one line and possibly truncated.

        If the truncation cut through the target text, the remaining prefix of that text is redacted too.
        """
        title = self.redact_text(title)
        if self._single_line_text not in FORGOTTEN:
            title = title.replace(self._single_line_text, FORGOTTEN)
        title_text = title.removesuffix("…")
        starts = range(len(title_text) - _MIN_TRUNCATED_MATCH_LENGTH + 1) if title_text != title else ()
        start = next(
            (
                index
                for index in starts
                if self._single_line_text.startswith(escape_controls(title_text[index:]))
            ),
            None,
        )
        return title if start is None else f"{title_text[:start]}{FORGOTTEN}…"
