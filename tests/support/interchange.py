"""Helpers that the import and export tests share."""

import json
from pathlib import Path

from tests.support.scripted_model import get_texts


def import_content(chat, content, name="export.json"):
    """Write `content`, bytes or a JSON value, to the file `name`, import it, and return the result."""
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return chat.import_from(name)


def list_branch_texts(history):
    """Return the message texts of each branch."""
    return [get_texts(history.snapshot(branch.checkpoint)) for branch in history.branches()]


def dump_history(history):
    """Return the head and the fields and snapshot of every checkpoint, for comparing two threads."""
    return history.head, [
        (
            checkpoint.id,
            checkpoint.parent,
            checkpoint.created_at,
            checkpoint.action,
            checkpoint.next,
            history.snapshot(checkpoint.id).to_json() | {"pending": 0, "unfinished": 0},
        )
        for checkpoint in history.log(all=True)
    ]


def iter_json_paths(value, path=()):
    """Yield the path, a tuple of keys and indexes, of `value` and of every value nested in it."""
    yield path
    for key, item in (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    ):
        yield from iter_json_paths(item, (*path, key))


def format_document(text, title="List", language="markdown", kind="document"):
    """Return the Markdown that an importer is expected to produce for a canvas or an artifact."""
    return f"[{kind}: {title}]\n\n````{language}\n{text}\n````"


def build_claude_export(*messages, parents=()):
    """Return a Claude export in which each message follows the previous one, unless `parents` maps its index.

    A message is a reply's list of blocks, a prompt's fields, or a text, which is a prompt at an even index.
    """
    parents = {index: index - 1 for index in range(1, len(messages))} | dict(parents)
    entries = []
    for index, message in enumerate(messages):
        blocks = [{"type": "text", "text": message}] if isinstance(message, str) else message
        parent = f"m{parents[index]}" if index else None
        is_prompt = isinstance(message, dict) or (isinstance(message, str) and index % 2 == 0)
        sender = "human" if is_prompt else "assistant"
        fields = message if isinstance(message, dict) else {"content": blocks}
        entries.append({"uuid": f"m{index}", "parent_message_uuid": parent, "sender": sender, **fields})
    return [{"uuid": "claude", "chat_messages": entries}]


def build_tool_use(name, **arguments):
    """Return a Claude `tool_use` block that calls the tool `name`."""
    return {"type": "tool_use", "name": name, "input": arguments}


def build_artifact_update(old_text, new_text):
    """Return a Claude `tool_use` block that replaces `old_text` in the artifact whose ID is "a"."""
    return build_tool_use("artifacts", id="a", command="update", old_str=old_text, new_str=new_text)
