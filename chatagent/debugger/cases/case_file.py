"""Reading and writing a case's YAML file. docs/debugging.md describes the format.

A request mostly repeats the same node's previous request, and a channel its value in the previous turn.
Repeated list items are therefore written as back-references, such as `!earlier 1-12`, and the file grows only
by what is new.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from chatagent.debugger.cases.outcome import CaseTurn
from chatagent.errors import ChatError
from chatagent.system.file_content import read_file_text

CASE_FORMAT_VERSION = 2  # version 1 has `<id>` for every UUID, and `<time>` for every timestamp
ACTION_VALUE_TYPES: dict[str, type | tuple[type, ...]] = {
    "send": (str, dict), "run": object, "resume": bool, "continue": bool, "answer": object, "answers": dict,
    "approve": str, "reject": str, "abandon": bool, "edit": int, "remove": list, "add": list, "mark": int,
    "set": str,
}  # fmt: skip
_FLOW_STYLE_KEYS = ("usage_metadata", "response_metadata", "next", "remove")
_MAX_EXPANDED_ITEMS = 50_000_000  # the limit on the total length of all lists after expansion


@dataclass
class Case:
    """A recorded regression test: a sequence of user actions, each with its expected outcome.

    Attributes:
        graph: The graph, in the form that `--graph` accepts, or None for the built-in graph.
        thread_id: The recorded thread's ID, which a check reuses because a graph may read it.
        turns: The actions and their outcomes, with back-references expanded.
        ignored_channels: The state channels that a check does not compare.
        id_aliases: The placeholder for each generated UUID that an input repeats; see `GeneratedValues`.
        version: The format version of the file that the case was read from.
    """

    graph: str | None
    thread_id: str
    turns: list[CaseTurn]
    ignored_channels: list[str] = field(default_factory=list)
    id_aliases: dict[str, str] = field(default_factory=dict)
    version: int = CASE_FORMAT_VERSION


class _BackReference(NamedTuple):
    """A range of items in the previous list of the same name. Both bounds are 1-based and inclusive."""

    first: int
    last: int


class _FlowStyle(NamedTuple):
    """A wrapper that makes `value` be written in YAML's inline flow style."""

    value: Any


def serialize_case(case: Case) -> str:
    """Return `case` as YAML in the current format version, omitting repeated items and unchanged state."""
    header = {
        "chatagent_case": CASE_FORMAT_VERSION,
        "graph": case.graph,
        "thread": case.thread_id,
        "ignore": _FlowStyle(case.ignored_channels),
        **({"id_aliases": case.id_aliases} if case.id_aliases else {}),
    }
    previous_lists: dict[object, list[Any]] = {}
    previous_state: dict[str, Any] = {}

    def compress_list(name: object, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        previous_items, previous_lists[name] = previous_lists.get(name, []), value
        return list(_compress_repeats(value, previous_items))

    sections = [_dump_yaml(header), "turns:\n"]
    for turn in case.turns:
        compressed_turn = _map_repeatable_lists(turn, compress_list)
        if "state" in turn:  # write only the changed channels, and null for a removed channel
            changed_channels = {
                name: value
                for name, value in compressed_turn["state"].items()
                if not _is_strictly_equal(turn["state"][name], previous_state.get(name))
            }
            compressed_turn["state"] = changed_channels | dict.fromkeys(
                sorted(previous_state.keys() - turn["state"].keys())
            )
            previous_state = turn["state"]
        sections += ["\n", _dump_yaml([compressed_turn])]
    return "".join(sections)


def read_case(path: Path) -> Case:
    """Read and validate the case file at `path`.

    Raises:
        ChatError: The file is unreadable, is not a valid case, or has an unsupported format version.
    """
    try:
        document = yaml.load(read_file_text(path), _CaseLoader)
        if not isinstance(document, dict) or "chatagent_case" not in document:
            raise ChatError(
                f"{path} is not a case file: it has no `chatagent_case` key.", "Create a case with `record`."
            )
        if document["chatagent_case"] not in (1, CASE_FORMAT_VERSION):
            raise ChatError(
                f"{path} has the unsupported format version {document['chatagent_case']}.",
                "Upgrade chatagent.",
            )
        ignored_channels = document.get("ignore") or []
        turns = list(_expand_turns(document["turns"]))
        if not turns:
            raise ValueError("`turns` is empty")
        return Case(
            document["graph"],
            str(document["thread"]),
            turns,
            [ignored_channels] if isinstance(ignored_channels, str) else ignored_channels,
            {str(key): str(placeholder) for key, placeholder in (document.get("id_aliases") or {}).items()},
            document["chatagent_case"],
        )
    except (yaml.YAMLError, RecursionError) as error:
        raise ChatError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    except KeyError as error:
        raise ChatError(f"{path} is invalid: the key {error} is missing.", "Record the case again.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise ChatError(f"{path} is invalid: {error}.", "Record the case again.") from None


def get_action_name(turn: CaseTurn) -> str:
    """Return the key of `turn` that names the user's action, such as "send" or "approve"."""
    return next(name for name in turn if name in ACTION_VALUE_TYPES)


def _expand_turns(stored_turns: list[CaseTurn]) -> Iterator[CaseTurn]:
    """Yield each turn with its back-references expanded and its state complete.

    Raises:
        ValueError: A turn or a back-reference is invalid, or the expansion is too large.
    """
    previous_lists: dict[object, list[Any]] = {}
    state: dict[str, Any] = {}
    item_count = 0

    def expand_list(name: object, value: Any) -> Any:
        nonlocal item_count
        if not isinstance(value, list):
            return value
        previous_items, items = previous_lists.get(name, []), list[Any]()
        for item in value:
            if isinstance(item, _BackReference) and not 1 <= item.first <= item.last <= len(previous_items):
                raise ValueError(
                    f"!earlier {item.first}-{item.last} is out of range for a list of {len(previous_items)}"
                )
            items += (
                previous_items[item.first - 1 : item.last] if isinstance(item, _BackReference) else [item]
            )
            if item_count + len(items) > _MAX_EXPANDED_ITEMS:
                raise ValueError(f"its lists expand to more than {_MAX_EXPANDED_ITEMS:,} items")
        previous_lists[name], item_count = items, item_count + len(items)
        return items

    for turn_number, stored_turn in enumerate(stored_turns, 1):
        actions = [name for name in stored_turn if name in ACTION_VALUE_TYPES]
        if len(actions) != 1:
            raise ValueError(f"turn {turn_number} needs exactly one of {', '.join(ACTION_VALUE_TYPES)}")
        action, argument = actions[0], stored_turn[actions[0]]
        if not isinstance(argument, ACTION_VALUE_TYPES[action]):
            raise ValueError(
                f"in turn {turn_number}, `{action}` cannot be {argument!r}; text may need quotes"
            )
        turn = _map_repeatable_lists(stored_turn, expand_list)
        if "state" in turn:
            turn["state"] = state = {
                name: value for name, value in (state | turn["state"]).items() if value is not None
            }
        yield turn


def _map_repeatable_lists(turn: CaseTurn, convert: Callable[[object, Any], Any]) -> CaseTurn:
    """Return a copy of `turn` with `convert(name, value)` applied wherever back-references are allowed.

    Those values are each model call's tools and request, named `(node, key)`, and each state channel, named
    by the channel.
    """

    def convert_step(step: dict[str, Any]) -> dict[str, Any]:
        calls = [
            {
                **{key: convert((step["node"], key), call[key]) for key in ("tools", "request")},
                "reply": call["reply"],
            }
            for call in step.get("model_calls", ())
        ]
        return {**step, "node": str(step["node"])} | ({"model_calls": calls} if calls else {})

    steps = {"steps": list(map(convert_step, turn["steps"]))} if "steps" in turn else {}
    state = (
        {"state": {name: convert(name, value) for name, value in turn["state"].items()}}
        if "state" in turn
        else {}
    )
    return turn | steps | state


def _compress_repeats(items: list[Any], previous_items: list[Any]) -> Iterator[Any]:
    """Yield `items`, replacing each run that also occurs in `previous_items` with a `_BackReference`."""
    index = previous_run_end = 0
    while index < len(items):
        # A run usually starts where the previous run ended, or one item later if that item changed.
        likely_starts = (
            candidate
            for candidate in (previous_run_end, previous_run_end + 1)
            if previous_items[candidate : candidate + 1] == [items[index]]
        )
        start = next(likely_starts, None)
        if start is None and not isinstance(items[index], int | float) and items[index] in previous_items:
            start = previous_items.index(items[index])
        if start is None or not _is_strictly_equal(items[index], previous_items[start]):
            yield items[index]
            index += 1
            continue
        run_length = sum(
            takewhile(bool, map(_is_strictly_equal, items[index:], previous_items[start:], strict=False))
        )
        yield _BackReference(start + 1, start + run_length)
        index, previous_run_end = index + run_length, start + run_length


def _is_strictly_equal(first: Any, second: Any) -> bool:
    """Compare by value and by `repr`, so that the file distinguishes 1, 1.0 and True as a check does."""
    return first is second or (first == second and repr(first) == repr(second))


class _CaseDumper(yaml.CSafeDumper):
    """A YAML dumper that never writes anchors or aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


class _CaseLoader(yaml.CSafeLoader):
    """A safe YAML loader that rejects aliases."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node in self.constructed_objects:  # a few lines of aliases can expand to gigabytes
            raise ValueError("YAML aliases are not allowed")
        return super().construct_object(node, deep)


def _dump_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_CaseDumper, allow_unicode=True, sort_keys=False, width=1_000_000)


def _represent_str(dumper: _CaseDumper, text: str) -> yaml.Node:
    """Represent a multi-line string as a literal block."""
    return dumper.represent_scalar("tag:yaml.org,2002:str", str(text), "|" if "\n" in text else None)


def _represent_dict(dumper: _CaseDumper, mapping: dict[str, Any]) -> yaml.Node:
    """Represent a mapping, with the values of `_FLOW_STYLE_KEYS` inline."""
    return dumper.represent_dict(
        {key: _FlowStyle(value) if key in _FLOW_STYLE_KEYS else value for key, value in mapping.items()}
    )


def _represent_flow_style(dumper: _CaseDumper, wrapped: _FlowStyle) -> yaml.Node:
    node = dumper.represent_data(wrapped.value)
    if isinstance(node, yaml.CollectionNode):
        node.flow_style = True
    return node


def _construct_back_reference(loader: _CaseLoader, node: yaml.ScalarNode) -> _BackReference:
    if not (match := re.fullmatch(r"(\d{1,9})-(\d{1,9})", node.value)):
        raise ValueError(f"!earlier {node.value} is not a range such as 1-12")
    return _BackReference(int(match[1]), int(match[2]))


_CaseDumper.add_representer(str, _represent_str)
_CaseDumper.add_representer(dict, _represent_dict)
_CaseDumper.add_representer(_FlowStyle, _represent_flow_style)
_CaseDumper.add_representer(
    _BackReference, lambda dumper, run: dumper.represent_scalar("!earlier", f"{run.first}-{run.last}")
)
_CaseLoader.add_constructor("!earlier", _construct_back_reference)
