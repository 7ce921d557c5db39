"""Forgetting a message or a text: planning the erasure, executing it, and reporting possible leftovers."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from chatagent.agent.retrieval import index_cache
from chatagent.agent.user_messages import create_cancelled_results
from chatagent.errors import ChatError, UsageError
from chatagent.events import ignore_event
from chatagent.history.channel_values import list_strings
from chatagent.history.forget_residue import ResidueMatch, find_residue_matches, find_unusual_words
from chatagent.history.view import ThreadView
from chatagent.runtime.cancellation import ActionController
from chatagent.storage.erasure import deletion
from chatagent.storage.erasure.message_plan import plan_message_erasure
from chatagent.storage.erasure.plan import PENDING_CALL, ErasurePlan, TextLocation
from chatagent.storage.erasure.text_plan import build_search_patterns, plan_text_erasure
from chatagent.storage.graph_store.write_log import StoreWrite, list_store_writes
from chatagent.storage.protocols import WorkingStore, WritableStore
from chatagent.storage.reader import CheckpointReader
from chatagent.storage.turn_completion import append_closing_checkpoint
from chatagent.system import editor
from chatagent.text import normalize_newlines, truncate_to_line, validate_message_text


class ForgetResult(NamedTuple):
    """The result of forgetting a message.

    Attributes:
        changed: The locations that were redacted, besides the message itself.
        leftovers: The remaining texts that share unusual words with the message.
    """

    changed: list[TextLocation]
    leftovers: list[ResidueMatch]


def plan_forget_message(view: ThreadView, message_id: str) -> ErasurePlan:
    """Return the plan for erasing the message `message_id` from the thread of `view`."""
    with view.store.open_working_store([view.id], erase_patterns=()) as working_store:
        return _build_plan(working_store, partial(_build_message_plan, working_store, view.id, message_id))


def plan_forget_text(store: WritableStore, text: str) -> ErasurePlan:
    """Return the plan for erasing `text` from every thread. Raise `UsageError` if it is blank or too long."""
    text = _validate_text(text)
    with store.open_working_store([], erase_patterns=build_search_patterns(text)) as working_store:
        return _build_plan(working_store, partial(plan_text_erasure, working_store.db, text))


def forget_message(view: ThreadView, message_id: str, confirmed_plan: ErasurePlan | None) -> ForgetResult:
    """Erase the message `message_id` from the thread of `view`. Call it while holding the thread's lock.

    Raises:
        ChatError: The erasure would change a location that `confirmed_plan`, if it is passed, lacks.
    """
    with view.store.open_working_store([view.id], erase_patterns=()) as working_store:
        with working_store.erasure_transaction():
            plan = _build_plan(
                working_store, partial(_build_message_plan, working_store, view.id, message_id)
            )
            _execute_plan(plan, confirmed_plan, working_store)
        leftovers = find_residue_matches(
            ThreadView(working_store, view.id, view.config), plan.forgotten_texts
        )
    clear_caches()
    return ForgetResult(list(plan.places), leftovers)


def forget_text(store: WritableStore, text: str, confirmed_plan: ErasurePlan | None) -> list[TextLocation]:
    """Erase `text` from every thread while holding the affected threads' locks, and return its locations.

    Raises:
        UsageError: `text` is blank or too long.
        ChatError: The erasure would change a location that `confirmed_plan` lacks. Without that plan, one is
            built before the locks are taken.
    """
    confirmed_plan, normalized_text = confirmed_plan or plan_forget_text(store, text), _validate_text(text)
    with ExitStack() as locks:  # a running turn would write the text back
        for thread_id in sorted(confirmed_plan.thread_ids):
            locks.enter_context(ActionController(store.catalog.db, thread_id).lock_thread(ignore_event))
        with (
            store.open_working_store(
                [], erase_patterns=build_search_patterns(normalized_text)
            ) as working_store,
            working_store.erasure_transaction(),
        ):
            plan = _build_plan(working_store, partial(plan_text_erasure, working_store.db, normalized_text))
            _execute_plan(plan, confirmed_plan, working_store)
    clear_caches(text)
    return list(plan.places)


def clear_caches(text: str = "") -> None:
    """Delete the copies outside the database: orphaned editor files, and outdated document indexes.

    `text` is the forgotten text, if there is one. An index that contains it is deleted too.
    """
    editor.delete_orphaned_editor_files()
    index_cache.delete_outdated_indexes(text)


def _build_message_plan(store: WorkingStore, thread_id: str, message_id: str) -> ErasurePlan:
    """Plan the erasure of a message, and of later graph store writes that share an unusual word with it.

    A node may have stored any part of the message, such as a PIN, that is too short to be redacted as a
    quotation.
    """
    plan, reader = plan_message_erasure(store.db, thread_id, message_id), store.get_reader(thread_id)
    unusual_words = find_unusual_words(plan.forgotten_texts)
    redacted_rows = {
        key: (prefix, json.loads(value)) for prefix, key, value in plan.store_item_updates.values()
    }
    for write in list_store_writes(store.db, thread_id):
        if write.stored_key in redacted_rows:
            prefix, entry = redacted_rows[write.stored_key]
            write = StoreWrite(prefix, write.stored_key, **entry)
        shares_words = not unusual_words.isdisjoint(
            find_unusual_words(list_strings([write.key, write.value]))
        )
        if shares_words and reader.load_messages_at(write.origin.checkpoint_id).has_id(message_id):
            plan.store_writes.append(write)
            description = f"graph's write to the store key {truncate_to_line(write.key, 40)!r}"
            plan.places[TextLocation("", description)] = ""
    return plan


def _validate_text(text: str) -> str:
    if not text.strip():
        raise UsageError("The text to forget is empty.")
    return normalize_newlines(validate_message_text(text))


def _build_plan(store: WorkingStore, build_base_plan: Callable[[], ErasurePlan]) -> ErasurePlan:
    """Call `build_base_plan` in a read transaction, and add a location for each pending call to cancel.

    Only an interrupt at a tip is still pending, so the plan's other interrupted checkpoints are dropped.
    """
    with store.db.transaction(write=False):
        plan = build_base_plan()
        plan.interrupted_checkpoints = {
            (thread_id, checkpoint_id)
            for thread_id, checkpoint_id in plan.interrupted_checkpoints
            if CheckpointReader(store.db, thread_id).is_tip(checkpoint_id)
        }
    plan.places |= {
        TextLocation(thread_id, PENDING_CALL): "" for thread_id, _ in sorted(plan.interrupted_checkpoints)
    }
    return plan


def _execute_plan(plan: ErasurePlan, confirmed_plan: ErasurePlan | None, store: WorkingStore) -> None:
    """Apply `plan` unless it exceeds `confirmed_plan`, and cancel the pending tool calls that it affects."""
    if confirmed_plan is not None and not plan.places.keys() <= confirmed_plan.places.keys():
        raise ChatError(
            "The text has appeared in more locations since the erasure was planned, so nothing was erased.",
            "Forget it again.",
        )
    deletion.apply_erasure_plan(store.db, store.compact_saver.serde, plan)
    for thread_id, tip in plan.interrupted_checkpoints:
        reader = store.get_reader(thread_id)
        messages = reader.load_messages_at(tip)
        head = store.catalog.get_column(thread_id, "head") or reader.get_latest_id()
        cancelled_results = create_cancelled_results(
            messages, "Cancelled: the user had part of this call forgotten."
        )
        closing_checkpoint_id = append_closing_checkpoint(
            store.db, thread_id, tip, cancelled_results, "forget"
        )
        if head == tip:
            store.catalog.move_head(thread_id, closing_checkpoint_id, len(messages) + len(cancelled_results))
