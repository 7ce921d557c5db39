"""The `model` node: it builds the request, streams the reply, and writes the reply to the state."""

from collections.abc import Sequence
from itertools import count
from typing import Any, cast

from langchain_core.messages import AIMessage, AIMessageChunk, AnyMessage, BaseMessage, SystemMessage
from langgraph.graph.message import push_message
from langgraph.runtime import Runtime

from chatagent.agent.nodes.event_emitter import create_event_emitter
from chatagent.agent.nodes.request import (
    add_recalled_spans,
    build_model_request,
    find_sent_positions,
    omit_disallowed_passages,
)
from chatagent.agent.nodes.revisions import mark_as_new_version
from chatagent.agent.request_conditions import get_summarized_count
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.state import ChatState
from chatagent.context.request import Request, compute_input_ranges
from chatagent.context.turns import find_turn_start
from chatagent.core.time_travel import derive_reply_id
from chatagent.errors import ModelFailure, RequestTooLong
from chatagent.events import Listener, Notice, Token
from chatagent.models import continuation
from chatagent.models.tokens import estimate_message_tokens
from chatagent.records import CALL_LIMIT_FINISH_REASON, Message
from chatagent.text import pluralize

MAX_MODEL_CALLS_PER_TURN = 25
_TOO_LONG_HINT = "Shorten the prompt, or choose a model with a larger context size."


def derive_next_reply_id(messages: Sequence[AnyMessage | Message]) -> str:
    """Return the ID of the reply that follows `messages`, derived from the ID of the turn's prompt.

    A replay derives the same ID, so its reply is a new version of the old reply. If the last message is an
    incomplete reply, the result is that reply's ID, so that the continuation replaces it.
    """
    if incomplete_reply := _get_continuable_reply(messages):
        return incomplete_reply.id
    turn = _get_last_turn(messages)
    candidate_ids = (derive_reply_id(turn[0].id, reply_index) for reply_index in count(_count_replies(turn)))
    # The first candidate is unused, unless the user has removed an earlier reply of this turn.
    return next(reply_id for reply_id in candidate_ids if all(message.id != reply_id for message in turn))


async def call_model(state: ChatState, runtime: Runtime[AgentContext]) -> dict[str, Any]:
    """Call the model once, and return the writes for its reply and its token usage.

    The reply goes to both `messages` and `window`, because `trim` does not run again within a turn, and the
    next model call must see the tool calls. If the last message is an incomplete reply, the model continues
    it. After `MAX_MODEL_CALLS_PER_TURN` replies in one turn, the node ends the turn without calling the
    model.

    Raises:
        ModelFailure: The model returned no complete reply, or the turn alone exceeds its context size.
    """
    state = omit_disallowed_passages(state, runtime)
    model, messages = runtime.context.model, state["messages"]
    message_id, incomplete_reply = derive_next_reply_id(messages), _get_continuable_reply(messages)
    if not incomplete_reply and _count_replies(_get_last_turn(messages)) >= MAX_MODEL_CALLS_PER_TURN:
        text = f"Stopped after {MAX_MODEL_CALLS_PER_TURN} rounds of tool calls. Send a message to go on."
        limit_reply = AIMessage(
            text, id=message_id, response_metadata={"cut_short": True, "ending": CALL_LIMIT_FINISH_REASON}
        )
        _emit_token_event(limit_reply, runtime.context, create_event_emitter(message_id))
        return {"messages": [limit_reply], "window": [limit_reply]}

    with model.learned_context_size.reset_tentative_size_on_exit():
        request, recalled, reply = await _generate_reply_within_context(state, runtime, message_id)
    usage = reply.usage_metadata
    token_count = (
        usage["total_tokens"]
        if usage
        else request.token_count + estimate_message_tokens(Message.from_langchain(reply))
    )
    # Record which positions the model read, so that a later edit of one marks this reply as stale.
    reply.response_metadata["given"] = compute_input_ranges(
        request, find_sent_positions(state, request), get_summarized_count(state)
    )
    if incomplete_reply:
        reply = continuation.merge_continuation(cast(AIMessage, messages[-1]), reply)
    reply.id = message_id
    mark_as_new_version(reply, state)
    if state["results"]:
        reply.response_metadata["sources"] = [passage["origin"] for passage in state["results"]]
    if request.recalled_positions:
        reply.response_metadata["recalled"] = [position + 1 for position in request.recalled_positions]

    writes = {"messages": [reply], "window": [reply], "tokens": token_count, "peak_context": token_count}
    if recalled:
        writes["recalled"] = recalled
    changed_settings = {
        name: value for name, value in model.learned_settings.items() if value != state["settings"].get(name)
    }
    if changed_settings:
        writes["settings"] = changed_settings
    return writes


async def _generate_reply_within_context(
    state: ChatState, runtime: Runtime[AgentContext], message_id: str
) -> tuple[Request, list[Any], AIMessage]:
    """Call the model, and retry with a shorter request for as long as the server rejects it as too long.

    Each rejection lowers the model's known context size, so the rebuilt request has fewer turns.

    Returns:
        The accepted request, the value for the `recalled` channel, and the reply.
    """
    context, model, emit_event = runtime.context, runtime.context.model, create_event_emitter(message_id)
    await model.connection.load(emit_event)
    tools = list((await context.toolbox.load_tools(emit_event)).values())

    def stream_chunk(chunk: AIMessageChunk) -> None:
        # Set the ID before streaming: LangGraph emits a reply again if its ID differs from its chunks' ID.
        chunk.id = message_id
        push_message(chunk, state_key=None)  # to the "messages" stream only, not to the state
        _emit_token_event(chunk, context, emit_event)

    # Recall once per turn, so that the request after a tool result has the same prefix.
    if not state.get("recalled"):
        state = await add_recalled_spans(state, runtime, emit_event)
    request = build_model_request(state, context)
    messages_by_id = {message.id: message for message in state["window"]}
    # A pinned message can be outside the window.
    if any(message.id not in messages_by_id for message in request.messages):
        messages_by_id = {message.id: message for message in state["messages"]} | messages_by_id
    if model.exceeds_context(request.token_count):
        cause = (
            f"This turn alone is about {request.token_count:,} tokens, "
            f"and the context size of {model.spec} is {model.context_size:,}."
        )
        raise ModelFailure(cause, _TOO_LONG_HINT)
    while True:
        request_messages: list[BaseMessage] = [SystemMessage(request.system)] if request.system else []
        request_messages += [messages_by_id[message.id] for message in request.messages]
        try:
            reply = await model.generate_reply(
                request_messages, tools, context.settings, emit_event, stream_chunk, request.notes
            )
            return request, state.get("recalled") or [], reply
        except RequestTooLong as error:
            state = await add_recalled_spans(state, runtime, emit_event)
            rejected_request, request = request, build_model_request(state, context)
            if request.token_count >= rejected_request.token_count:
                raise ModelFailure(error.cause, f"This turn alone is too long. {_TOO_LONG_HINT}") from None
            dropped_count = len(rejected_request.messages) - len(request.messages)
            omitted_content = (
                pluralize(dropped_count, "earlier message") if dropped_count > 0 else "some recalled text"
            )
            emit_event(
                Notice(
                    f"The request was too long for {model.spec}, so it is retried without {omitted_content}."
                )
            )


def _emit_token_event(message: AIMessage, context: AgentContext, listener: Listener) -> None:
    """Emit the text and reasoning of `message` as a `Token` event, if `context` enables token events."""
    record = Message.from_langchain(message)
    if context.emits_token_events and (record.content or record.reasoning):
        listener(Token(record.content, record.reasoning))


def _get_continuable_reply(messages: Sequence[AnyMessage | Message]) -> Message | None:
    """Return the last message if it is an incomplete reply that the model can continue, or else None."""
    last_message = _get_last_turn(messages)[-1]
    record = last_message if isinstance(last_message, Message) else Message.from_langchain(last_message)
    return record if record.can_continue else None


def _get_last_turn(messages: Sequence[AnyMessage | Message]) -> Sequence[AnyMessage | Message]:
    """Return the last prompt and the messages after it. Raises `ModelFailure` if `messages` is empty."""
    if not messages:
        raise ModelFailure("The `messages` channel is empty: there is no prompt to reply to.")
    return messages[find_turn_start(messages, len(messages) - 1) :]


def _count_replies(turn: Sequence[AnyMessage | Message]) -> int:
    return sum(message.type == "ai" for message in turn)
