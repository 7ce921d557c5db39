"""Comparison of a turn's actual outcome with its recorded outcome, to find the first difference."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from chatagent.debugger.cases.outcome import CaseTurn
from chatagent.history.channel_values import mask_uuids_and_timestamps
from chatagent.history.diff import to_comparable_text
from chatagent.records import ROLE_BY_TYPE, Message

_MISSING = sentinel("_MISSING")


class CaseDifference(NamedTuple):
    """A difference between a recorded turn and the same turn in a check.

    Attributes:
        kind: "route", "prompt", "tool result", "tool arguments", "tools", "reply", "interrupt", "error" or
            "state".
        description: One sentence that says what differs and where.
        before: The recorded value, as text.
        after: The actual value, as text.
    """

    kind: str
    description: str
    before: str
    after: str

    def to_json(self) -> dict[str, str]:
        """Return the difference as it appears in the JSON output of `check`."""
        return {"kind": self.kind, "what": self.description, "before": self.before, "after": self.after}


def find_first_difference(
    expected: CaseTurn, actual: CaseTurn, ignored_channels: Collection[str]
) -> CaseDifference | None:
    """Return the first difference of the turn `actual` from `expected`, or None if they match.

    The state channels in `ignored_channels` are not compared.
    """
    return next(_compare_turns(expected, actual, ignored_channels), None)


def _compare_turns(
    expected: CaseTurn, actual: CaseTurn, ignored_channels: Collection[str]
) -> Iterator[CaseDifference]:
    """Yield the differences in two turns' steps, then in their errors, pending nodes and state."""
    previous_node = "the start"
    step_pairs = zip_longest(expected.get("steps", ()), actual.get("steps", ()))
    for index, (expected_step, actual_step) in enumerate(step_pairs):
        if actual.get("error") and not expected.get("error") and actual_step is None:
            break
        if expected_step is None or actual_step is None or expected_step["node"] != actual_step["node"]:
            expected_next, actual_next = (
                step["node"] if step else _describe_turn_end(turn)
                for step, turn in ((expected_step, expected), (actual_step, actual))
            )
            common_route = [step["node"] for step in expected.get("steps", ())[:index]]
            routes = (", ".join([*common_route, next_node]) for next_node in (expected_next, actual_next))
            yield CaseDifference(
                "route",
                f"Different route after {previous_node}: expected {expected_next}, got {actual_next}.",
                *routes,
            )
            return
        yield from _compare_steps(expected_step, actual_step)
        previous_node = expected_step["node"]
    yield from _compare_errors("The turn", expected, actual)
    if expected.get("next") != actual.get("next"):
        expected_end, actual_end = _describe_turn_end(expected), _describe_turn_end(actual)
        description = f"Different route: the turn stopped at {actual_end}, not at {expected_end}."
        yield CaseDifference("route", description, expected_end, actual_end)
    for channel in dict.fromkeys([*expected["state"], *actual["state"]]):
        if channel not in ignored_channels:
            expected_value = expected["state"].get(channel, _MISSING)
            actual_value = actual["state"].get(channel, _MISSING)
            yield from _compare_channel_values(channel, expected_value, actual_value)


def _compare_steps(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> Iterator[CaseDifference]:
    """Yield the differences in one node's model calls, tool calls, interrupts and error."""
    node = expected["node"]
    for expected_call, actual_call in _pair_unmatched_calls(
        expected.get("model_calls", []), actual.get("model_calls", [])
    ):
        if expected_call is None or actual_call is None:
            description = (
                f"{node} makes {'fewer' if actual_call is None else 'more'} model calls than recorded."
            )
            yield CaseDifference(
                "prompt",
                description,
                *(
                    _format_value((call["request"] or [])[-1:]) if call else ""
                    for call in (expected_call, actual_call)
                ),
            )
            return
        yield from _compare_messages(
            expected_call["request"] or [],
            actual_call["request"] or [],
            f"in the request of {node}",
            "prompt",
        )
        if mismatch := _find_first_mismatch(expected_call["tools"], actual_call["tools"]):
            yield CaseDifference(
                "tools",
                f"The tool schemas in the request of {node} have changed.",
                *map(_format_value, mismatch[1:]),
            )
        if _format_reply(expected_call) != _format_reply(actual_call):
            yield CaseDifference(
                "reply",
                f"The model in {node} returned a different reply.",
                _format_reply(expected_call),
                _format_reply(actual_call),
            )
    for expected_call, actual_call in _pair_unmatched_calls(
        expected.get("tool_calls", []), actual.get("tool_calls", [])
    ):
        is_same_tool = expected_call and actual_call and expected_call["name"] == actual_call["name"]
        description = (
            f"Different tool arguments for {expected_call['name']}, in {node}."
            if is_same_tool
            else f"{node} calls different tools."
        )
        yield CaseDifference(
            "tool arguments",
            description,
            *(_format_value(call) if call else "" for call in (expected_call, actual_call)),
        )
    if expected.get("asks") != actual.get("asks"):
        yield CaseDifference(
            "interrupt",
            f"The interrupt in {node} has changed.",
            _format_value(expected.get("asks", [])),
            _format_value(actual.get("asks", [])),
        )
    yield from _compare_errors(node, expected, actual)


def _compare_errors(
    subject: str, expected: Mapping[str, Any], actual: Mapping[str, Any]
) -> Iterator[CaseDifference]:
    """Yield a difference if the `error` fields differ. `subject` names the node or the turn."""
    expected_error, actual_error = expected.get("error", ""), actual.get("error", "")
    if expected_error != actual_error:
        change = (
            "fails with a different error"
            if expected_error and actual_error
            else "fails"
            if actual_error
            else "no longer fails"
        )
        yield CaseDifference("error", f"{subject} {change}.", expected_error, actual_error)


def _compare_channel_values(channel: str, expected: Any, actual: Any) -> Iterator[CaseDifference]:
    """Yield the first difference between two values of `channel`, if any."""
    if _is_message_list(expected) and _is_message_list(actual):
        yield from _compare_messages(expected, actual, f"in the channel `{channel}`", "state")
    elif mismatch := _find_first_mismatch(expected, actual):
        path, expected_value, actual_value = mismatch
        yield CaseDifference(
            "state",
            f"Different state: `{channel}{path}` has changed.",
            _format_value(expected_value),
            _format_value(actual_value),
        )


def _compare_messages(
    expected: Sequence[Any], actual: Sequence[Any], location: str, kind: str
) -> Iterator[CaseDifference]:
    """Yield a difference for the first pair of normalized messages that differ, if any.

    `location` names the list in the description. `kind` is used unless a tool result or tool call differs.
    """
    if expected == actual:
        return
    pairs: Iterator[tuple[Any, Any]] = zip_longest(expected, actual, fillvalue={})
    message_number, (expected_message, actual_message) = next(
        (number, pair) for number, pair in enumerate(pairs, 1) if pair[0] != pair[1]
    )
    role = next(iter(expected_message or actual_message))
    if role == "tool" and role in expected_message.keys() & actual_message.keys():
        tool_suffix = f" from {expected_message['name']}" if "name" in expected_message else ""
        kind, summary = "tool result", f"Different tool result{tool_suffix}"
    elif (
        expected_message
        and actual_message
        and expected_message.get("tool_calls") != actual_message.get("tool_calls")
        and expected_message.get(role) == actual_message.get(role)
    ):
        kind, summary = "tool arguments", "Different tool arguments"
    else:
        summary = "Different prompt" if kind == "prompt" else "Different state"
    yield CaseDifference(
        kind,
        f"{summary}: message {message_number} {location}.",
        _format_value([expected_message]),
        _format_value([actual_message]),
    )


def _pair_unmatched_calls(expected: list[Any], actual: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Discard the calls that occur in both lists, and pair the rest in order, padding with None.

    Matching ignores order, because a node's calls may run concurrently.
    """

    def to_comparable(call: Mapping[str, Any]) -> object:
        return {**call, "reply": _format_reply(call)} if "reply" in call else call

    unmatched_expected, unmatched_actual = list(expected), []
    for call in actual:
        if (
            match_index := next(
                (
                    index
                    for index, candidate in enumerate(unmatched_expected)
                    if to_comparable(candidate) == to_comparable(call)
                ),
                None,
            )
        ) is None:
            unmatched_actual.append(call)
        else:
            del unmatched_expected[match_index]
    return zip_longest(unmatched_expected, unmatched_actual)


def _find_first_mismatch(expected: Any, actual: Any, path: str = "") -> tuple[str, Any, Any] | None:
    """Return the path, expected value and actual value of the first nested mismatch, or None if equal."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        children = [
            (f".{key}", expected.get(key, _MISSING), actual.get(key, _MISSING))
            for key in {**expected, **actual}
        ]
    elif isinstance(expected, list) and isinstance(actual, list):
        children = [
            (f"[{index}]", *pair)
            for index, pair in enumerate(zip_longest(expected, actual, fillvalue=_MISSING))
        ]
    else:
        # Compare types and reprs, because `True == 1` and `nan != nan`.
        return (
            None
            if expected is actual or (type(expected) is type(actual) and repr(expected) == repr(actual))
            else (path, expected, actual)
        )
    return next(
        filter(
            None,
            (
                _find_first_mismatch(expected_child, actual_child, path + suffix)
                for suffix, expected_child, actual_child in children
            ),
        ),
        None,
    )


def _describe_turn_end(turn: CaseTurn) -> str:
    return f"a pause before {', '.join(turn['next'])}" if turn.get("next") else "the end"


def _format_reply(call: Mapping[str, Any]) -> str:
    """Return a model call's reply as comparable text, with UUIDs and timestamps masked."""
    return (
        mask_uuids_and_timestamps(to_comparable_text(Message.from_fields(call["reply"])))
        if call["reply"]
        else "(the call failed)"
    )


def _is_message_list(value: Any) -> bool:
    """Return whether `value` is a list of normalized messages: dicts whose first key is a role."""
    return isinstance(value, list) and all(
        isinstance(item, dict) and next(iter(item), None) in ROLE_BY_TYPE.values() for item in value
    )


def _format_value(value: Any) -> str:
    """Return `value` as text for a word diff. A missing value or message is the empty string."""
    if value is _MISSING:
        return ""
    if isinstance(value, list) and all(item == {} for item in value):
        return ""
    if _is_message_list(value):
        parts = (f"{key}: {_format_value(item)}" for message in value for key, item in message.items())
        return "  ".join(parts)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
