"""The entry point for imports. It detects a source's format from its content, never from its file name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from chatagent.errors import ChatError, StorageError, describe_exception
from chatagent.events import Listener
from chatagent.interchange.checkpoint_writer import write_conversation
from chatagent.interchange.conversation import Conversation, ImportResult
from chatagent.interchange.importers import chatgpt, claude, langgraph_database, native, openai
from chatagent.interchange.importers.json_stream import iter_json_values
from chatagent.storage.protocols import WritableStore
from chatagent.storage.search import update_search_index
from chatagent.text import truncate_to_line

_PARSERS_BY_KEY: dict[str, Callable[[Any], Conversation]] = {
    "chatagent": native.parse_conversation,
    "mapping": chatgpt.parse_conversation,
    "chat_messages": claude.parse_conversation,
    "messages": openai.parse_conversation,
}


def import_source(store: WritableStore, source: str, listener: Listener) -> ImportResult:
    """Import every conversation in `source` into `store`, and update the search index.

    A conversation that cannot be imported is added to the result's `skipped`. Of the changed threads, the
    most recently updated becomes the last used thread.

    Args:
        store: The destination store.
        source: The path of a file, directory, zip archive or SQLite database, or a PostgreSQL URL.
        listener: Receives `Progress` events.

    Raises:
        ChatError: `source` cannot be read, or has no conversation that can be imported.
        StorageError: `store` cannot be written.
    """
    store.check_not_database_file(Path(source).expanduser())
    result = ImportResult()
    if langgraph_database.is_database(source):
        langgraph_database.import_database(source, store, result, listener)
    else:
        for location, value in iter_json_values(Path(source).expanduser(), result.skipped, listener):
            try:
                conversation = _parse_conversation(value)
                with store.open_working_store([conversation.id]) as working_store:
                    outcome = write_conversation(working_store, conversation)
                result.record_thread(*outcome)
                result.record_skipped_content(conversation.skipped_counts)
            except StorageError:
                raise
            except Exception as error:  # a malformed conversation must not abort the remaining imports
                title = isinstance(value, dict) and (value.get("title") or value.get("name"))
                title_suffix = f" ({truncate_to_line(str(title))})" if title else ""
                reason = truncate_to_line(describe_exception(error), 200)
                result.skipped.append(f"{location}{title_suffix}: {reason}")
    if not result.threads and not result.unchanged:
        cause = result.skipped[0] if result.skipped else f"{source} contains no conversations."
        raise ChatError(f"Nothing was imported. {cause}")
    if result.threads:
        store.catalog.mark_used(
            max(result.threads, key=lambda thread_id: store.catalog.get_column(thread_id, "updated_at"))
        )
    update_search_index(store.db, listener)
    return result


def _parse_conversation(value: Any) -> Conversation:
    """Parse `value` with the parser that its keys select. A list is parsed as OpenAI messages."""
    value = {"messages": value} if isinstance(value, list) else value
    for key, parse in _PARSERS_BY_KEY.items():
        if isinstance(value, dict) and key in value:
            return parse(value)
    raise ChatError("The value is not a ChatGPT, Claude, OpenAI or chatagent conversation.")
