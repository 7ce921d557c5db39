"""Helpers with which nodes build the model's request. `chatagent.context.policy` decides its contents."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from typing import Any

from langchain_core.messages import AnyMessage
from langgraph.runtime import Runtime

from chatagent.agent.request_conditions import RequestConditions, build_conversation_state
from chatagent.agent.retrieval.recall import get_source_thread_id
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.state import ChatState
from chatagent.context.request import Request
from chatagent.core.reducers import count_leading_system_messages
from chatagent.events import Listener
from chatagent.records import Message


def build_model_request(state: ChatState, context: AgentContext) -> Request:
    """Apply the context policy to `state`, and return the request.

    The token budget applies only if the model's context size is known, so load the model first.
    """
    messages = state["messages"]

    def find_position(message_id: str) -> int | None:
        return next((position for position, message in enumerate(messages) if message.id == message_id), None)

    conversation = build_conversation_state(_LazyMessageRecords(messages), find_position, state)
    return _get_conditions(context).policy.build_request(
        conversation, list(_LazyMessageRecords(state["window"]))
    )


def find_sent_positions(state: ChatState, request: Request) -> list[int]:
    """Return the transcript positions of the request's messages and of the leading system messages.

    The search runs backward, because only pinned messages can be far from the end of the transcript.
    """
    messages, sent_ids = state["messages"], {message.id for message in request.messages}
    positions = (position for position in reversed(range(len(messages))) if messages[position].id in sent_ids)
    return [*islice(positions, len(sent_ids)), *range(count_leading_system_messages(messages))]


def omit_disallowed_passages(state: ChatState, runtime: Runtime[AgentContext]) -> ChatState:
    """Return `state` without the passages from threads whose text this run's model may not be sent.

    A replay or a resume can use a different model from the one that the passages were recalled for.
    """
    allowed_ids = (None, runtime.execution_info and runtime.execution_info.thread_id)
    passages = [
        passage
        for passage in state["results"]
        if (thread_id := get_source_thread_id(passage)) in allowed_ids
        or runtime.context.allows_thread(str(thread_id))
    ]
    return {**state, "results": passages}


async def add_recalled_spans(
    state: ChatState, runtime: Runtime[AgentContext], listener: Listener
) -> ChatState:
    """Return `state` with `recalled` set to the trimmed messages that are relevant to the last prompt.

    `state` is returned unchanged if memory is disabled or unavailable. The `model` node calls this function,
    because a separate node would add a checkpoint to every turn.
    """
    context, execution = runtime.context, runtime.execution_info
    if not (context.settings.memory and context.recall_messages and execution and execution.thread_id):
        return state
    spans = await asyncio.to_thread(
        context.recall_messages,
        execution.thread_id,
        execution.checkpoint_id,
        _get_conditions(context),
        listener,
    )
    return {**state, "recalled": list(map(list, spans))}


def _get_conditions(context: AgentContext) -> RequestConditions:
    return RequestConditions(context.settings, context.model.context_size)


class _LazyMessageRecords(Sequence[Message]):
    """A view of LangChain messages as `Message` records, converted on access because few are read."""

    def __init__(self, messages: Sequence[AnyMessage]) -> None:
        self._messages = messages

    def __len__(self) -> int:
        return len(self._messages)

    def __getitem__(self, position: Any) -> Any:
        return Message.from_langchain(self._messages[position])
