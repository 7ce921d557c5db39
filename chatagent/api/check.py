"""Checking a recorded case without an open `Chat`, as tests and the `check` command do."""

from pathlib import Path
from typing import Any

from chatagent.api.case_runner import check_case
from chatagent.api.chat import Chat
from chatagent.debugger.cases.check_result import CheckResult
from chatagent.errors import CaseMismatch
from chatagent.presentation.case_difference import render_check_result
from chatagent.presentation.spans import to_plain_text


def check(path: Path | str, graph: Any = None, **options: Any) -> None:
    """Replay a recorded case in an in-memory database, and raise `CaseMismatch` if a turn differs.

    Unless `live` is set, every LangChain model in the process returns the recorded replies during the call.

    Args:
        path: A case file that `History.record` wrote.
        graph: The graph to run, as for `Chat`. The default is the graph on which the case was recorded, if
            that is the built-in graph or is listed in ./langgraph.json.
        **options: The keywords below, and those of `Chat`. A thread setting overrides the recorded one.

    Keyword Args:
        live: Call the real models.
        update: Rewrite the file with the new outcome instead of raising `CaseMismatch`. A passing file in an
            older format is rewritten too.
        allow_effects: Repeat the recorded steps that may have an effect, such as approved tool calls.
        ignore: The channels to omit from the comparison.

    Raises:
        CaseMismatch: A turn differs. This is an `AssertionError` that describes the first difference.
        EffectNotAllowed: The case would repeat an effect, and `allow_effects` is not set.
        UsageError: `graph` is required and missing.
        ChatError: The file is invalid, a recorded action cannot be repeated, or `update` needs a reply that
            only `live` can provide.
    """
    __tracebackhide__ = True  # pytest omits this frame, and so shows the test's line
    if not (result := run_case(path, graph, **options)).passed:
        raise CaseMismatch("\n".join(map(to_plain_text, render_check_result(result))))


def run_case(path: Path | str, graph: Any = None, **options: Any) -> CheckResult:
    """Check a case like `check`, but return the result instead of raising `CaseMismatch`."""
    return check_case(Chat, path, graph, **options)
