"""Replacement of generated UUIDs and timestamps, which vary between runs, with stable placeholders.

A generated UUID becomes `<id:N>`, numbered in order of first appearance, so that a check detects code that
uses the wrong UUID. A generated timestamp becomes `<time>`. Values that come from a case's inputs are
compared literally.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from chatagent.debugger.cases.outcome import OUTCOME_KEYS, CaseTurn
from chatagent.debugger.cases.text_mapper import TextMapper
from chatagent.history.channel_values import (
    UUID_OR_TIMESTAMP_PATTERN,
    list_strings,
    mask_uuids_and_timestamps,
)

_NUMBERED_ID_PATTERN = re.compile(r"<id:[^<>]+>")


class GeneratedValues:
    """Assigns placeholders to the UUIDs and timestamps that one run of a case generates.

    A recorded reply or action can repeat a UUID that the recorded run generated. `aliases` maps each such
    UUID to its placeholder, so that it compares equal to the corresponding UUID of a later run.
    """

    def __init__(self, thread_id: str, aliases: Mapping[str, str] | None = None) -> None:
        self.aliases = dict(aliases or {})
        self._placeholders = dict(self.aliases)  # by normalized UUID
        self._literals: set[str] = set()
        self._counts_by_prefix = Counter[str]()
        self._prefix = ""
        self._replacer = TextMapper(lambda text: UUID_OR_TIMESTAMP_PATTERN.sub(self._replace_match, text))
        self.register_input(thread_id)

    def register_input(self, value: Any) -> None:
        """Register the UUIDs and timestamps in an action or a model reply, which a check replays unchanged.

        A UUID that already has a placeholder becomes an alias. Any other value is compared literally.
        """
        for match in UUID_OR_TIMESTAMP_PATTERN.finditer(" ".join(list_strings(value, include_keys=True))):
            if placeholder := self._placeholders.get(key := _normalize_match(match)):
                self.aliases[key] = placeholder
            else:
                self._literals.add(key)

    def replace_in_turn(self, turn: CaseTurn) -> CaseTurn:
        """Return `turn` with placeholders in its outcome. Call it once for each turn, in order."""
        self.register_input({name: value for name, value in turn.items() if name not in OUTCOME_KEYS})
        replaced = dict(turn)
        if "steps" in turn:
            replaced["steps"] = list(map(self._replace_in_step, turn["steps"]))
        if "error" in turn:
            replaced["error"] = self._replacer.map_strings(turn["error"])
        if "state" in turn:
            replaced["state"] = {
                name: self._replace_in_channel(name, value) for name, value in turn["state"].items()
            }
        return replaced

    def mask_generated(self, text: str) -> str:
        """Return `text` with generated values, numbered or not, replaced by `<id>` and `<time>`."""
        return UUID_OR_TIMESTAMP_PATTERN.sub(
            lambda match: (
                match[0] if _normalize_match(match) in self._literals else mask_uuids_and_timestamps(match[0])
            ),
            _NUMBERED_ID_PATTERN.sub("<id>", text),
        )

    def _replace_in_step(self, step: dict[str, Any]) -> dict[str, Any]:
        replaced = dict(step)
        for name, value in step.items():
            if name not in ("model_calls", "tool_calls"):
                replaced[name] = self._replacer.map_strings(value)
                continue
            # A node's calls may start in any order, so number them in an order determined by their content.
            calls: list[Any] = list(value)
            order = range(len(calls))
            for index in (
                sorted(order, key=lambda call_index: self._get_sort_key(calls[call_index]))
                if calls[1:]
                else order
            ):
                calls[index] = self._replace_in_call(calls[index])
            replaced[name] = calls
        return replaced

    def _get_sort_key(self, call: Mapping[str, Any]) -> tuple[int, str]:
        request = call.get("request") or []
        return len(request), self.mask_generated(str(request[-1:] or call))

    def _replace_in_call(self, call: dict[str, Any]) -> dict[str, Any]:
        replaced = {
            name: value if name == "reply" else self._replacer.map_strings(value)
            for name, value in call.items()
        }
        self.register_input(call.get("reply"))
        return replaced

    def _replace_in_channel(self, channel: str, value: Any) -> Any:
        """Replace the generated values in `channel`'s value, numbering new UUIDs as `<id:CHANNEL.N>`.

        Each channel has its own counter, so that ignoring one channel does not renumber the others.
        """
        self._prefix = f"{channel}."
        replaced, self._prefix = self._replacer.map_strings(value), ""
        return replaced

    def _replace_match(self, match: re.Match[str]) -> str:
        """Return the placeholder for a matched UUID or timestamp, or the match itself if it is an input."""
        if (key := _normalize_match(match)) in self._literals:
            return match[0]
        if match["time"]:
            return "<time>"
        if key not in self._placeholders:
            self._counts_by_prefix[self._prefix] += 1
            self._placeholders[key] = f"<id:{self._prefix}{self._counts_by_prefix[self._prefix]}>"
        return self._placeholders[key]


def _normalize_match(match: re.Match[str]) -> str:
    """Return the matched timestamp, or the matched UUID without hyphens."""
    return match[0].replace("-", "") if match["id"] else match[0]
