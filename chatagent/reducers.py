"""Reducers for use in any graph. Each is a pure function `(current value, write) -> new value`.

    class State(TypedDict):
        window: Annotated[list[AnyMessage], last_n_messages(20)]
        recent: Annotated[list[str], last_n(5)]

No reducer mutates its arguments, because earlier checkpoints may share them.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from chatagent.core.reducers import last_n_messages as last_n_messages


def last_n[T](n: int) -> Callable[[Sequence[T], Sequence[T]], list[T]]:
    """Create a reducer that appends a list of items and then keeps the last `n`.

    Args:
        n: The maximum number of items.

    Returns:
        The reducer, whose `__name__` includes `n`.

    Raises:
        ValueError: `n` is less than 1.
    """
    if n < 1:
        raise ValueError(f"last_n needs n of at least 1, not {n}")

    def keep_last_items(current: Sequence[T], update: Sequence[T]) -> list[T]:
        return [*current, *update][-n:]

    keep_last_items.__name__ = f"last_n({n})"
    return keep_last_items


def ordered_union[Item: Hashable](seen: Sequence[Item], new: Sequence[Item]) -> list[Item]:
    """Append the items that are not yet present.

    Args:
        seen: The channel's current items.
        new: The items that are written.

    Returns:
        The distinct items of both, in order of first occurrence.
    """
    return list(dict.fromkeys([*seen, *new]))


def merge_dicts[T](old: Mapping[str, T], new: Mapping[str, T]) -> dict[str, T]:
    """Merge two dicts at the top level.

    Args:
        old: The channel's current dict.
        new: The entries that are written.

    Returns:
        A new dict with the entries of both. `new` takes precedence.
    """
    return {**old, **new}


def deep_merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two dicts recursively.

    Args:
        old: The channel's current dict.
        new: The entries that are written.

    Returns:
        A new dict with the entries of both. If both values of a key are dicts they are merged, and otherwise
        `new` takes precedence.
    """
    merged = dict(old)
    for key, value in new.items():
        are_both_dicts = isinstance(value, Mapping) and isinstance(old.get(key), Mapping)
        merged[key] = deep_merge(old[key], value) if are_both_dicts else value
    return merged


def maximum[Number: (int, float)](peak: Number, new: Number) -> Number:
    """Keep the largest number that has been written.

    Args:
        peak: The channel's current value.
        new: The number that is written.

    Returns:
        The larger of the two.
    """
    return max(peak, new)


def append_in_order[Result: Mapping[str, Any]](
    results: Sequence[Result], new: Sequence[Result]
) -> list[Result]:
    """Append results in a deterministic order, regardless of the order in which parallel nodes finish.

    Args:
        results: The channel's current results.
        new: The results that are written. Each needs a `seq` key.

    Returns:
        The results of both, sorted by `seq`.

    Raises:
        KeyError: A result has no `seq`.
    """
    return sorted([*results, *new], key=lambda result: result["seq"])
