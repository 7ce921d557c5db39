"""Rendering of tool calls, inline and for approval."""

import json
from collections.abc import Iterator

from chatagent.presentation.diffs import render_unified_diff_line
from chatagent.presentation.spans import Line, Span
from chatagent.records import ToolCall
from chatagent.text import escape_controls


def format_tool_call(call: ToolCall) -> str:
    """Return `call` as `name({...})`, with its arguments as JSON."""
    return f"{call.name}({json.dumps(call.args, ensure_ascii=False, default=str)})"


def render_pending_tool_call(call: ToolCall) -> Iterator[Line]:
    """Yield the lines that the user reviews before approving `call`.

    They show its name, ID and directory, its arguments and preview, and any warning. A preview that is a
    unified diff replaces the arguments.
    """
    yield [Span(escape_controls(call.name), "strong"), Span(f"  {escape_controls(call.id)}", "dim")]
    if call.folder:
        yield [Span(f"in {escape_controls(call.folder)}", "dim")]
    is_diff = call.preview.startswith("--- ")
    arguments = "" if is_diff else json.dumps(call.args, indent=2, ensure_ascii=False, default=str)
    for text in escape_controls("\n".join(filter(None, [arguments, call.preview]))).split("\n"):
        yield render_unified_diff_line(text) if is_diff else [Span(text)]
    if call.warning:  # last, so that it stays visible below a long diff
        yield [Span(call.warning, "warning")]
