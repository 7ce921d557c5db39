"""Confirmation text for delete, prune and forget: a list of what is erased, then the question.

The question is always the last line.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from chatagent.history.view import ThreadView
from chatagent.records import Message, Step, shorten_message_id
from chatagent.storage.catalog import Catalog
from chatagent.storage.erasure.plan import PENDING_CALL, SIGNED_REASONING, ErasurePlan, TextLocation
from chatagent.storage.file_records import load_file_records
from chatagent.storage.message_list import MessageList
from chatagent.storage.sqlite.rows import KeyFinder
from chatagent.text import pluralize, truncate_to_line

_IRREVERSIBLE_WARNING = "This cannot be undone."
_MAX_LISTED_MESSAGES = 6


def format_delete_question(view: ThreadView) -> str:
    """Return the confirmation text for deleting the entire thread."""
    checkpoint_ids = set(view.load_tree().steps)
    erased = _find_erased_messages(view, checkpoint_ids)
    branches = _describe_branches(view, checkpoint_ids)
    contents = f"with its {branches} and {pluralize(len(erased.messages), 'message')}"
    return "\n".join(
        [
            *_list_messages(erased.messages),
            *_describe_erased_files(view, checkpoint_ids),
            *_describe_store_writes(view, checkpoint_ids),
            f"Erase the thread {_quote_thread_name(view)}, {contents}? {_IRREVERSIBLE_WARNING}",
        ]
    )


def format_prune_question(view: ThreadView, checkpoint_ids: set[str]) -> str:
    """Return the confirmation text for erasing the checkpoints `checkpoint_ids` from the thread."""
    erased = _find_erased_messages(view, checkpoint_ids)
    counts = []
    if erased.messages:
        counts.append(f"{len(erased.messages):,} of its {pluralize(erased.total_count, 'message')}")
    if erased.versions:
        counts.append(f"{pluralize(len(erased.versions), 'other version')} of messages that remain")
    contents = f"with {' and '.join(counts) or 'no unique messages'}"
    target = f"{_describe_branches(view, checkpoint_ids)} of the thread {_quote_thread_name(view)}"
    question = f"Erase {target}, {contents}? {_IRREVERSIBLE_WARNING}"
    return "\n".join(
        [
            *_list_messages(erased.messages),
            *_list_messages(erased.versions, "These versions will be erased:"),
            *_describe_erased_files(view, checkpoint_ids),
            *_describe_store_writes(view, checkpoint_ids),
            question,
        ]
    )


def format_forget_message_question(view: ThreadView, message: Message, plan: ErasurePlan) -> str:
    """Return the confirmation text for redacting `message`, with the other locations in `plan`."""
    excerpt = truncate_to_line(message.content, 30)
    target = f"the {message.role} message {excerpt!r} of the thread {_quote_thread_name(view)}"
    lines = ["These will change too:", *_describe_locations(view.catalog, plan, view)] if plan.places else []
    others_suffix = f", and {pluralize(len(lines) - 1, 'other location')}" if lines else ""
    return "\n".join([*lines, f"Redact {target} in every version{others_suffix}? {_IRREVERSIBLE_WARNING}"])


def format_forget_text_question(catalog: Catalog, plan: ErasurePlan) -> str:
    """Return the confirmation text for redacting a text, listing the locations that `plan` changes."""
    threads = pluralize(len(plan.thread_ids), "thread")
    question = f"Redact the text in {threads}, in every version? {_IRREVERSIBLE_WARNING}"
    return "\n".join(["These will change:", *_describe_locations(catalog, plan), question])


class _ErasedMessages(NamedTuple):
    """The messages that erasing a set of checkpoints removes.

    Attributes:
        messages: The messages of which no version remains.
        versions: The erased versions of messages that remain in another version.
        total_count: The number of distinct messages in the thread before the erasure.
    """

    messages: MessageList
    versions: MessageList
    total_count: int


def _find_erased_messages(view: ThreadView, checkpoint_ids: set[str]) -> _ErasedMessages:
    """Return the messages and message versions that only the checkpoints `checkpoint_ids` contain."""
    finder, tree = KeyFinder(view.reader.objects), view.load_tree()
    seen_items: set[int | Message] = set()

    def collect_unseen_messages(steps: Iterable[Step]) -> MessageList:
        """Return the message versions in `steps` that no earlier call has returned."""
        items: list[int | Message] = []
        for step in steps:
            step_items = (
                sorted(finder.find_new_keys([step.messages_reference]))
                if step.messages_reference
                else view.load_messages(step.id).items
            )
            items += (new_items := [item for item in step_items if item not in seen_items])
            seen_items.update(new_items)
        return MessageList(view.reader, items)

    retained_ids = set(
        collect_unseen_messages(tree.select_steps_covering_messages(tree.steps.keys() - checkpoint_ids)).ids
    )
    erased_versions = collect_unseen_messages(tree.select_steps_covering_messages(checkpoint_ids))
    erased_index_by_id = {
        message_id or index: index
        for index, message_id in enumerate(erased_versions.ids)
        if not message_id or message_id not in retained_ids
    }
    version_indexes = [
        index
        for index, message_id in enumerate(erased_versions.ids)
        if message_id and message_id in retained_ids
    ]
    messages, versions = (
        MessageList(view.reader, [erased_versions.items[index] for index in indexes])
        for indexes in (erased_index_by_id.values(), version_indexes)
    )
    return _ErasedMessages(messages, versions, len(retained_ids) + len(erased_index_by_id))


def _describe_erased_files(view: ThreadView, checkpoint_ids: set[str]) -> list[str]:
    """Return a line that names the files whose saved versions are erased, or no line if there are none."""
    tree = view.load_tree()

    def is_record_erased(checkpoint_id: str) -> bool:
        """Return whether the checkpoint or its first child, which holds the write's result, is erased."""
        return checkpoint_id in checkpoint_ids or any(
            child.id in checkpoint_ids for child in tree.get_children(checkpoint_id)[:1]
        )

    paths = dict.fromkeys(
        record.path for record in load_file_records(view.reader) if is_record_erased(record.checkpoint)
    )
    return [
        f"Saved versions of these files will be erased: {truncate_to_line(', '.join(paths), 300)}"
    ] * bool(paths)


def _describe_store_writes(view: ThreadView, checkpoint_ids: set[str]) -> list[str]:
    """Return lines that name the store keys written at `checkpoint_ids`, or no lines if there are none."""
    keys = ", ".join(dict.fromkeys(write.key for write in view.list_store_writes(checkpoint_ids)))
    lines = [
        f"Writes to these keys of the graph's store will be erased: {truncate_to_line(keys, 300)}",
        "Another thread's newer value remains, with any text it copied; `forget --text` redacts that.",
    ]
    return lines if keys else []


def _list_messages(
    messages: Sequence[Message], heading: str = "These messages will be erased:"
) -> Iterator[str]:
    """Yield `heading` and one line per message. A long list is reduced to its first few and its last."""
    if count := len(messages):
        yield heading
    for index in (
        range(count) if count <= _MAX_LISTED_MESSAGES else [*range(_MAX_LISTED_MESSAGES - 2), -1, count - 1]
    ):
        if index < 0:
            yield f"  … {count - _MAX_LISTED_MESSAGES + 1:,} more …"
        else:
            yield f"  {messages[index].role}: {truncate_to_line(messages[index].content)}"


def _describe_branches(view: ThreadView, checkpoint_ids: set[str]) -> str:
    """Return the count and names of the branches whose tips are in `checkpoint_ids`."""
    tree = view.load_tree()
    branch_count = sum(tip.id in checkpoint_ids for tip in tree.list_tips())
    count_text = pluralize(branch_count, "branch", "branches")
    names = [repr(name) for tip, name in view.get_branch_names().items() if tip in checkpoint_ids]
    return (
        f"{count_text} ({'named' if len(names) == branch_count else 'including'} {', '.join(names)})"
        if names
        else count_text
    )


def _describe_locations(catalog: Catalog, plan: ErasurePlan, view: ThreadView | None = None) -> Iterator[str]:
    """Yield one line per location that `plan` changes, with signed reasoning counted once per thread.

    Locations in `view`, the current thread, show a message number; the others show their thread's name.
    """
    message_numbers = (
        {message_id: number for number, message_id in enumerate(view.load_stored_snapshot().messages.ids, 1)}
        if view
        else {}
    )
    signed_reasoning_counts = Counter(
        location.thread for location in plan.places if location.kind == SIGNED_REASONING
    )
    for location, excerpt in plan.places.items():
        thread_info = (
            None if view and view.id == location.thread else catalog.get_thread_info(location.thread)
        )
        thread_prefix = f"in {truncate_to_line(thread_info.name, 30)!r}, " if thread_info else ""
        if location.kind != SIGNED_REASONING:
            yield f"  {thread_prefix}{_format_location(location, message_numbers)}" + (
                f": {truncate_to_line(excerpt, 70)}" if excerpt else ""
            )
        elif count := signed_reasoning_counts.pop(location.thread, 0):
            replies = pluralize(count, "reply", "replies")
            yield f"  {thread_prefix}the provider's signed reasoning in {replies}"


def _format_location(location: TextLocation, message_numbers: dict[str, int]) -> str:
    if location.kind == PENDING_CALL:
        return "a tool call awaiting approval, which will be closed"
    if location.kind != "message":
        return f"the {location.kind}"
    number = message_numbers.get(location.message) if location.message else None
    return (
        f"message {number} ({shorten_message_id(location.message)})"
        if number
        else f"message {shorten_message_id(location.message)}"
    )


def _quote_thread_name(view: ThreadView) -> str:
    return repr(truncate_to_line(view.name))
