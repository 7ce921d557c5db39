"""The `summarize` node, which maintains a running summary of the messages trimmed from the window.

The summary has its own channel, so the transcript is never rewritten. The channel also stores a digest of the
summarized messages. If one of them is edited, the digest no longer matches, and the summary is rebuilt.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from langchain_core.messages import HumanMessage
from langgraph.runtime import Runtime

from chatagent.agent.nodes.event_emitter import create_event_emitter
from chatagent.agent.nodes.request import build_model_request
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.state import ChatState, Summary
from chatagent.errors import ModelFailure, RequestTooLong
from chatagent.events import Listener, Notice, Progress
from chatagent.models.client import ModelClient
from chatagent.models.tokens import get_input_token_budget
from chatagent.records import LEFT_OUT, Message
from chatagent.text import estimate_tokens, pluralize

_MIN_BATCH_TOKENS = 50
_SUMMARY_PROMPT = (
    "Summary so far:\n{summary}\n\nLater messages:\n{messages}\n\n"
    "Write one summary of all of the above in at most 200 words. Keep names, numbers and decisions."
)


async def update_summary(state: ChatState, runtime: Runtime[AgentContext]) -> dict[str, Any]:
    """Extend the summary with the messages trimmed since its last update, and return the writes.

    System messages and left-out messages are skipped. If no message remains, the model is not called.

    Raises:
        ModelFailure: A model call failed, or returned no text.
    """
    model, emit_event, summary = runtime.context.model, create_event_emitter(), state.get("summary")
    await model.connection.load(emit_event)
    marks, trimmed_count = state["settings"].get("marks", {}), _count_trimmed_messages(state, runtime.context)
    summary_text, summarized_count = (summary["text"], summary["covers"]) if summary else ("", 0)
    lines = [
        _format_message(record)
        for record in (
            Message.from_langchain(message) for message in state["messages"][summarized_count:trimmed_count]
        )
        if record.type != "system" and marks.get(record.id) != LEFT_OUT
    ]
    if not lines:
        return {}
    batches = _split_into_batches(lines, _get_batch_token_budget(model))
    if len(batches) > 1 or not summary:
        call_count_text = pluralize(len(batches), "model call")
        emit_event(Notice(f"Summarizing {pluralize(len(lines), 'earlier message')} takes {call_count_text}."))
    with model.learned_context_size.reset_tentative_size_on_exit():
        summary_text, token_count = await _summarize_batches(
            summary_text, batches, runtime.context, emit_event
        )
    return {
        "summary": Summary(
            text=summary_text, covers=trimmed_count, digest=_compute_digest(state, trimmed_count)
        ),
        "tokens": token_count,
    }


def _count_trimmed_messages(state: ChatState, context: AgentContext) -> int:
    """Count the messages that precede the request's most recent turns, ignoring older pinned messages.

    The count includes messages that are in `window` but exceed the token budget.
    """
    window, marks = state["window"], state["settings"].get("marks", {})
    sent_ids = {message.id for message in build_model_request(state, context).messages}
    unsent_prompt_indexes = [
        index
        for index, message in enumerate(window)
        if message.type == "human" and message.id not in sent_ids and marks.get(message.id) != LEFT_OUT
    ]
    last_unsent_index = max(unsent_prompt_indexes, default=0)
    start = next(
        (index for index in range(last_unsent_index, len(window)) if window[index].id in sent_ids),
        last_unsent_index,
    )
    return len(state["messages"]) - len(window) + start


async def _summarize_batches(
    summary_text: str, batches: list[str], context: AgentContext, listener: Listener
) -> tuple[str, int]:
    """Merge each batch into `summary_text` with a model call, and return the summary and the tokens used.

    If the server rejects a batch as too long, the remaining batches are split again with a smaller budget.
    """
    # The `max_tokens` setting limits replies, and must not truncate a summary.
    model, settings = context.model, replace(context.settings, max_tokens=None)
    token_count = batch_index = 0
    while batch_index < len(batches):
        listener(Progress("Summarizing", batch_index, len(batches)))
        prompt = _SUMMARY_PROMPT.format(summary=summary_text or "(none)", messages=batches[batch_index])
        token_budget = _get_batch_token_budget(model)
        try:
            reply = await model.generate_reply([HumanMessage(prompt)], (), settings, listener)
        except RequestTooLong:
            if not _MIN_BATCH_TOKENS <= _get_batch_token_budget(model) < token_budget:
                raise
            batches[batch_index:] = _split_into_batches(batches[batch_index:], _get_batch_token_budget(model))
            continue
        if not (summary_text := str(reply.text).strip()):
            raise ModelFailure(f"{model.spec} returned no summary text.", "Replay the turn.")
        usage, batch_index = reply.usage_metadata, batch_index + 1
        token_count += usage["total_tokens"] if usage else estimate_tokens(prompt + summary_text)
    return summary_text, token_count


def is_summary_outdated(state: Mapping[str, Any]) -> bool:
    """Return whether a summarized message has since been edited, removed or left out."""
    summary = state.get("summary")
    return summary is not None and summary["digest"] != _compute_digest(state, summary["covers"])


def _get_batch_token_budget(model: ModelClient) -> int:
    """Return the maximum tokens per batch: half of the input budget, leaving space for the summary."""
    return get_input_token_budget(min(model.context_size or 16_000, 100_000)) // 2


def _format_message(message: Message) -> str:
    """Format `message` for the summary prompt: its role, text, tool calls and attachment names."""
    calls = (f"[called {call.name} with {call.args}]" for call in message.tool_calls)
    files = (f"[attached {name}]" for name in message.attachments)
    return " ".join(filter(None, [f"{message.role}:", message.content, *calls, *files]))


def _split_into_batches(lines: list[str], token_budget: int) -> list[str]:
    """Join `lines` into texts of at most about `token_budget` tokens each, splitting long lines."""
    batches: list[list[str]] = []
    remaining_tokens = 0
    for line in lines:
        for start in range(0, len(line), token_budget // 2):
            chunk = line[start : start + token_budget // 2]
            if (chunk_tokens := estimate_tokens(chunk)) > remaining_tokens:
                batches.append([])
                remaining_tokens = token_budget
            batches[-1].append(chunk)
            remaining_tokens -= chunk_tokens
    return ["\n".join(batch) for batch in batches]


def _compute_digest(state: Mapping[str, Any], message_count: int) -> str:
    """Hash the IDs and contents of the first `message_count` messages, skipping left-out messages."""
    digest, marks = hashlib.sha256(), state["settings"].get("marks", {})
    for message in state["messages"][:message_count]:
        if marks.get(message.id) != LEFT_OUT:
            digest.update(f"{message.id}\0{message.content}\0".encode(errors="replace"))
    return digest.hexdigest()[:32]
