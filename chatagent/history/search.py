"""Full-text search over the messages of all threads, and the list of earlier prompts for input history."""

from collections.abc import Callable, Iterable
from functools import cache

from chatagent.events import Listener
from chatagent.history.view import ThreadView
from chatagent.records import FORGOTTEN, SearchHit
from chatagent.storage.fulltext import extract_search_excerpt
from chatagent.storage.protocols import ReadableStore
from chatagent.text import truncate_to_line

_MAX_PROMPTS = 2000


def search_messages(
    store: ReadableStore, get_view: Callable[[str], ThreadView], query: str, limit: int, listener: Listener
) -> list[SearchHit]:
    """Return up to `limit` messages that match `query`, from any branch of any thread.

    Each hit names a checkpoint that has the message, preferably the head. `get_view` returns the view for a
    thread ID, and `listener` receives the progress of indexing.
    """
    if limit < 1:
        return []
    views: dict[str, tuple[ThreadView, str, str, set[object]]] = {}
    hits: dict[tuple[str, str, str], SearchHit] = {}
    get_path = cache(lambda view, checkpoint_id: view.load_tree().get_path(checkpoint_id))
    for thread_id, key in store.search_messages(query, listener):
        if thread_id not in views:
            view = get_view(thread_id)
            head = view.head or ""
            views[thread_id] = view, view.name, head, set(view.load_messages(head).items)
        view, thread_name, head, head_keys = views[thread_id]
        message = view.reader.load_messages([key])[key]
        identity = thread_id, message.id, message.full_text
        if identity in hits and key not in head_keys:  # a replay stored the same text again
            continue
        if checkpoint_id := head if key in head_keys else view.find_checkpoint_with_message(key):
            snippet = truncate_to_line(extract_search_excerpt(message.full_text, query, 120), 124)
            created_at = view.find_step_that_wrote(key, get_path(view, checkpoint_id)).created_at
            hits[identity] = SearchHit(
                thread_id, thread_name, checkpoint_id, message.id, snippet, message.role, created_at
            )
        if len(hits) >= limit:
            break
    return list(hits.values())


def list_earlier_prompts(views: Iterable[ThreadView]) -> list[str]:
    """Return the distinct recent prompts at the heads of `views`, newest first within each thread."""
    prompts: dict[str, None] = {}
    for view in views:
        messages = view.load_messages(view.head or "")
        for position in reversed(range(max(0, len(messages) - _MAX_PROMPTS), len(messages))):
            message = messages[position]
            if message.role == "user" and message.content.strip() not in ("", FORGOTTEN):
                prompts.setdefault(message.content)
        if len(prompts) >= _MAX_PROMPTS:
            break
    return list(prompts)
