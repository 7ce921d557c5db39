"""Tests the JSON round trip and the text transforms of `ThreadMetadata`."""

import json
from copy import deepcopy
from dataclasses import fields

from chatagent.storage.metadata import ThreadMetadata

# Every key that a released version writes to `chat_threads.details`. "secret" marks a user's text.
STORED_METADATA = {
    "model": "echo",
    "system": "secret",
    "param": {"user": "secret"},
    "server": {"provider": "openai", "address": "http://127.0.0.1:1"},
    "earlier": {"model": ["openai:mock"], "system": ["secret"]},
    "trials": {"1a": {"model": "echo", "system": "secret", "param": {"user": "secret"}}},
    "trial": "1a",
    "cost": 0.0,
    "tags": ["secret"],
    "branches": {"secret": "checkpoint-1"},
    "left_out": {"message-1": {"0123": True}},
    "pruned": ["0123"],
    "mended": 2,
    "draft 01": "secret",
    "revisions": {"message-1": "secret"},
    "partial": {"checkpoint-1": [["model", "message-2", "secret"]]},
    "graph": "",
    "reducers": {"messages": "add_messages"},
    "reducer_sets": {"2b": {"messages": "add_messages"}},
    "shape": {"nodes": ["model"]},
    "key_of_a_later_release": [1],
}


def test_stored_keys_round_trip_and_populate_every_field():
    metadata, empty = ThreadMetadata.from_json(STORED_METADATA), ThreadMetadata()
    assert metadata.to_json() == STORED_METADATA
    assert empty.to_json() == {}
    for field in fields(metadata):
        assert getattr(metadata, field.name) != getattr(empty, field.name), field.name


def test_the_transforms_cover_all_user_text():
    metadata = ThreadMetadata.from_json(deepcopy(STORED_METADATA))
    metadata.transform_unsent_text(lambda *_: "redacted")
    metadata.transform_settings_text(lambda *_: "redacted", lambda table: dict.fromkeys(table, "redacted"))
    assert metadata.to_json() == json.loads(json.dumps(STORED_METADATA).replace("secret", "redacted"))
