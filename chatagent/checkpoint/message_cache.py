"""A message cache that spares a saver from decoding and encoding a long transcript at every step.

User code may mutate messages in place, so by default messages are *watched*: each read returns a new copy,
and a write recognizes an unchanged message by comparing its fields with a snapshot. An unwatched message is
shared between reads, and is recognized by object identity.
"""

import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, call, is_, setitem
from typing import Any, cast

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

IMMUTABLE_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
# Snapshots are never exposed or mutated, so they all share these instances.
_EMPTY_CONTAINERS: dict[type, Any] = {dict: {}, list: []}
_EMPTY_COPIERS: dict[type, Callable[[], Any]] = {
    container_type: empty.copy for container_type, empty in _EMPTY_CONTAINERS.items()
}
# `True == 1` and `False == 0`, so a snapshot replaces these four values with objects that compare by
# identity.
_IDENTITY_MATCHERS = {
    (type(value), value): type("Exactly", (), {"__eq__": staticmethod(partial(is_, value))})()
    for value in (False, True, 0, 1)
}
_get_fields, _get_extra = attrgetter("__dict__"), attrgetter("__pydantic_extra__")
# The slots that Pydantic's own `__copy__` sets. Their descriptors bypass the model's `__setattr__`.
_set_dict, _set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[name].__set__
    for name in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


@dataclass(slots=True)
class CachedMessages:
    """The cache entry for one stored message, or for one chunk of messages.

    Attributes:
        key: The object key of the message or chunk.
        messages: If unwatched, the shared messages. If watched, the decoded originals, which are only ever
            copied; a message that was written but not read back has none.
        classes: Each message's class. This and the snapshots are empty if the messages are unwatched.
        field_snapshots: A snapshot of each message's declared fields.
        extra_snapshots: A snapshot of each message's undeclared (Pydantic "extra") fields.
    """

    key: int
    messages: list[BaseMessage]
    classes: Sequence[type] = ()
    field_snapshots: Sequence[Any] = ()
    extra_snapshots: Sequence[Any] = ()
    _copy_messages: Callable[[], list[BaseMessage]] | None = None

    def is_equal_to(self, messages: Sequence[Any]) -> bool:
        """Return whether `messages` would serialize to exactly the cached messages."""
        if not self.classes:
            return all(map(is_, messages, self.messages, strict=True))
        try:
            return (
                self.classes == list(map(type, messages))
                and self.field_snapshots == list(map(_get_fields, messages))
                and self.extra_snapshots == list(map(_get_extra, messages))
            )
        except ValueError:  # a field holds a value, such as an array, whose `==` does not return a bool
            return False

    def get_messages(self) -> list[BaseMessage]:
        """Return the messages for a reader: new copies if they are watched, otherwise the shared objects."""
        if not self.classes:
            return self.messages
        self._copy_messages = self._copy_messages or _build_messages_copier(self.messages)
        return self._copy_messages()


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector while the block copies many messages.

    The allocations would trigger collections that promote the copies, which live for only one turn, to the
    oldest generation. That would cause a full collection at most turns.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def get_lookup_key(message: Any, watch: bool) -> Hashable:
    """Return the cache key of `message`. Keys can collide, so confirm a hit with `is_equal_to`."""
    if not watch:
        return id(message)
    if not isinstance(message, BaseMessage):
        return None
    return message.id, message.content if type(message.content) is str else None


def cache_message(key: int, message: Any, *, watch: bool, is_decoded: bool) -> CachedMessages | None:
    """Return a cache entry for `message`, or None if it cannot be cached safely.

    Args:
        key: The object key under which `message` is stored.
        message: The value to cache. Only a `BaseMessage` can be cached.
        watch: Whether to detect in-place mutation by taking a snapshot.
        is_decoded: Whether `message` was just decoded. The entry then owns it, and the caller must give
            readers only the result of `get_messages`.
    """
    if not isinstance(message, BaseMessage):
        return None
    if not watch:  # Require an ID: `add_messages` would assign a missing ID by mutating the message.
        return CachedMessages(key, [message]) if message.id else None
    if message.__pydantic_private__:
        return None
    try:
        fields, extra = _take_snapshot(message.__dict__), _take_snapshot(message.__pydantic_extra__)
    except TypeError:
        return None
    return CachedMessages(key, [message] if is_decoded else [], [type(message)], [fields], [extra])


def join_cached_messages(key: int, parts: Sequence[CachedMessages]) -> CachedMessages:
    """Combine the single-message entries `parts` into an entry for the chunk stored under `key`."""
    field_names = "messages", "classes", "field_snapshots", "extra_snapshots"
    columns: Any = (list(chain.from_iterable(map(attrgetter(name), parts))) for name in field_names)
    return CachedMessages(key, *columns)


def _take_snapshot(value: Any) -> Any:
    """Deep-copy plain data. Raises `TypeError` for other types, whose `==` may miss a change."""
    value_type = type(value)
    if value_type in _EMPTY_CONTAINERS and not value:
        return _EMPTY_CONTAINERS[value_type]
    if value_type is dict:
        return {
            key: item if item is None or type(item) is str else _take_snapshot(item)
            for key, item in value.items()
        }
    if value_type is list or value_type is tuple:
        return value_type(map(_take_snapshot, value))
    if value_type is bool or value_type is int:
        return _IDENTITY_MATCHERS.get((value_type, value), value)
    if value_type in IMMUTABLE_TYPES:
        return value
    raise TypeError(value_type)


def _build_messages_copier(messages: list[BaseMessage]) -> Callable[[], list[BaseMessage]]:
    """Return a function that deep-copies `messages`. Its loops run in C, because a turn copies every message.

    The copies share `model_fields_set`, which already names every field of a decoded message.
    """
    classes, fields = list(map(type, messages)), list(map(_get_fields, messages))
    fields_sets = [message.model_fields_set for message in messages]
    extra_copiers = [_build_copier(message.__pydantic_extra__) for message in messages]
    indexes, names, field_copiers = [], [], []
    for index, message_fields in enumerate(fields):
        for name, copy_field in _build_item_copiers(message_fields.items()):
            indexes.append(index)
            names.append(name)
            field_copiers.append(copy_field)

    def copy_messages() -> list[BaseMessage]:
        copies: list[Any] = list(map(object.__new__, classes))
        new_fields = list(map(dict.copy, fields))
        assignments = chain(
            map(setitem, map(new_fields.__getitem__, indexes), names, map(call, field_copiers), strict=True),
            map(_set_dict, copies, new_fields, strict=True),
            map(_set_fields_set, copies, fields_sets, strict=True),
            map(_set_extra, copies, map(call, extra_copiers), strict=True),
            map(_set_private, copies, repeat(None), strict=False),
        )
        deque(assignments, maxlen=0)  # exhaust the iterator to perform the assignments
        return copies

    return copy_messages


def _build_item_copiers(items: Any) -> tuple[tuple[Any, Callable[[], Any]], ...]:
    """Return a `(key, copier)` pair for each mutable value among the `(key, value)` pairs `items`."""
    return tuple((key, _build_copier(item)) for key, item in items if type(item) not in IMMUTABLE_TYPES)


def _build_copier(value: Any) -> Callable[[], Any]:
    """Return a function that deep-copies the plain data `value`."""
    value_type = type(value)
    if value_type in IMMUTABLE_TYPES:
        return lambda: value
    if value_type is tuple:
        copy_items = _build_copier(list(value))
        return lambda: tuple(copy_items())
    if not value:
        return _EMPTY_COPIERS[value_type]
    if not (item_copiers := _build_item_copiers(value.items() if value_type is dict else enumerate(value))):
        return cast("Callable[[], Any]", value.copy)

    def copy_container() -> Any:
        container = value.copy()
        for key, copy_item in item_copiers:
            container[key] = copy_item()
        return container

    return copy_container
