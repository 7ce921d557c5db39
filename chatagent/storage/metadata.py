"""A thread's metadata: the typed form of the JSON in `chat_threads.details`."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from chatagent.config.settings import THREAD_SETTING_NAMES

DRAFT_KEY_PREFIX = "draft"
# Settings and drafts are stored as top-level keys. Each other field has one key, listed here.
_FIELD_BY_KEY = {
    "server": "server",
    "earlier": "previous_settings",
    "trials": "trials",
    "trial": "head_trial_key",
    "cost": "cost",
    "tags": "tags",
    "branches": "branch_names",
    "left_out": "left_out",
    "pruned": "pruned_suffixes",
    "mended": "repaired_count",
    "revisions": "unsaved_edits",
    "partial": "partial_replies",
    "graph": "graph_identity",
    "reducers": "reducers",
    "reducer_sets": "reducer_sets",
    "shape": "topology",
}


class TextTransform(Protocol):
    """Returns the replacement of `text`. `kind` is its field's display label; `message_id` may be empty."""

    def __call__(self, kind: str, text: str, message_id: str = "", /) -> str: ...


@dataclass(slots=True)
class ThreadMetadata:
    """Everything that is stored with a thread outside its checkpoints.

    A field that can hold a user's text must be handled by `transform_unsent_text` or
    `transform_settings_text`, or `forget` would miss it.

    Attributes:
        settings: The values of `THREAD_SETTING_NAMES` that override the config.
        server: The provider and address that the conversation has been sent to.
        previous_settings: The earlier values of "model" and "system", newest first.
        trials: By key, the settings (and "server") of each reply from another model.
        head_trial_key: The key in `trials` that applies at the head.
        cost: The price of all model calls on all branches, in US dollars, if any is known.
        branch_names: Maps each name to a checkpoint ID on its branch.
        left_out: The record that `LeftOutVersions` reads and writes.
        pruned_suffixes: The ID suffix of the first checkpoint of each pruned branch.
        repaired_count: The number of checkpoints that re-imports wrote to repair earlier imports.
        drafts: Unsent input, by a key for each TUI process that starts with `DRAFT_KEY_PREFIX`.
        unsaved_edits: The text in an edit dialog, by message ID or setting name.
        partial_replies: By checkpoint ID, the (node, message ID, text) that had streamed after it.
        graph_identity: The graph that last wrote the thread, if that was recorded.
        reducers: Maps each channel of that graph to the name of its reducer.
        reducer_sets: Every value that `reducers` has had, by the key that checkpoints store.
        topology: The nodes and edges of a user graph, for drawing it.
        unknown: Keys that this release does not know, preserved on write.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    server: dict[str, str] | None = None
    previous_settings: dict[str, list[str]] = field(default_factory=dict)
    trials: dict[str, dict[str, Any]] = field(default_factory=dict)
    head_trial_key: str | None = None
    cost: float | None = None
    tags: list[str] = field(default_factory=list)
    branch_names: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, dict[str, bool]] = field(default_factory=dict)
    pruned_suffixes: list[str] = field(default_factory=list)
    repaired_count: int | None = None
    drafts: dict[str, str] = field(default_factory=dict)
    unsaved_edits: dict[str, str] = field(default_factory=dict)
    partial_replies: dict[str, list[list[str]]] = field(default_factory=dict)
    graph_identity: str | None = None
    reducers: dict[str, str] = field(default_factory=dict)
    reducer_sets: dict[str, dict[str, str]] = field(default_factory=dict)
    topology: dict[str, Any] | None = None
    unknown: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Build the metadata from the decoded column. A null value counts as absent."""
        metadata = cls()
        for key, value in data.items():
            if value is None:
                continue
            if key in _FIELD_BY_KEY:
                setattr(metadata, _FIELD_BY_KEY[key], value)
            elif key in THREAD_SETTING_NAMES:
                metadata.settings[key] = value
            elif key.startswith(DRAFT_KEY_PREFIX):
                metadata.drafts[key] = value
            else:
                metadata.unknown[key] = value
        return metadata

    @staticmethod
    def read_tags(stored_json: str) -> list[str]:
        """Return only the tags of the encoded column, which is faster for a list of many threads."""
        return list(json.loads(stored_json).get("tags", ()))

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which omits None values and empty collections."""
        values = {key: getattr(self, name) for key, name in _FIELD_BY_KEY.items()}
        nonempty = {key: value for key, value in values.items() if value not in ({}, [])}
        data = self.unknown | self.settings | self.drafts | nonempty
        return {key: value for key, value in data.items() if value is not None}

    def transform_unsent_text(self, transform: TextTransform) -> None:
        """Apply `transform` to the drafts, the unsaved edits and the partial replies."""
        self.drafts = {key: transform("draft", text) for key, text in self.drafts.items()}
        self.unsaved_edits = {
            key: transform("unsaved edit", text, key) for key, text in self.unsaved_edits.items()
        }
        for replies in self.partial_replies.values():
            replies[:] = [
                [node, message_id, transform("unfinished reply", text, message_id)]
                for node, message_id, text in replies
            ]

    def transform_settings_text(
        self, transform: TextTransform, transform_parameters: Callable[[Any], Any]
    ) -> None:
        """Apply `transform` to the system prompts, tags and branch names.

        `transform_parameters` is applied to each `param` table.
        """
        for settings in (self.settings, *self.trials.values()):
            if "system" in settings:
                settings["system"] = transform("system prompt", settings["system"])
            if "param" in settings:
                settings["param"] = transform_parameters(settings["param"])
        if prompts := self.previous_settings.get("system"):
            prompts[:] = [transform("earlier system prompt", text) for text in prompts]
        self.tags = list(dict.fromkeys(transform("tag", tag) for tag in self.tags))
        self.branch_names = {transform("branch name", name): tip for name, tip in self.branch_names.items()}
