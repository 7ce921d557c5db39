"""The `tools` node, which runs one tool call, after the user's approval if the call requires it.

`interrupt(value)` stops the run and passes `value` to the caller. When the caller resumes with
`Command(resume=answer)`, LangGraph runs the node again from its first line, and `interrupt` returns `answer`.
Two rules prevent a side effect from being repeated:

- The node runs one call per step, so each result is checkpointed before the next call starts.
- The interrupt and the call share a step, so no checkpoint's state holds an approval that a replay could
  reuse.
"""

import uuid
from dataclasses import asdict, replace
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, ToolMessage
from langgraph.graph import MessagesState
from langgraph.runtime import Runtime
from langgraph.types import interrupt

from chatagent.agent.nodes.event_emitter import create_event_emitter
from chatagent.agent.nodes.revisions import mark_as_new_version
from chatagent.agent.runtime_context import AgentContext
from chatagent.agent.state import ChatState
from chatagent.context.turns import find_tool_call_group, list_unanswered_call_ids
from chatagent.events import Notice
from chatagent.records import Message, ToolCall


def has_unanswered_calls(state: MessagesState) -> bool:
    """Return whether the last reply has a tool call without a result. The conditional edges route on this."""
    return bool(list_unanswered_call_ids(state["messages"]))


async def call_tool(state: ChatState, runtime: Runtime[AgentContext]) -> dict[str, Any]:
    """Run or reject one unanswered tool call of the last reply, and return the writes for its result.

    Calls that need no approval run first. When only calls that need approval remain, the node interrupts with
    `{"tool_calls_to_approve": [...]}`, and expects a resume value with these keys:

        id: The ID of the call that is decided.
        approved: True to run the call. Any other value rejects it.
        reason: Optional. The reason for a rejection, which is sent to the model.
        args: Optional. Replacement arguments, which are also written to the reply.
        shown: Optional. The call's `approval_details`. If they no longer match, the call does not run.

    A rejection or a tool's failure becomes an error result for the model to read, and not an exception.
    """
    messages, context, toolbox = state["messages"], runtime.context, runtime.context.toolbox
    reply = messages[find_tool_call_group(messages, len(messages) - 1).start]
    assert isinstance(reply, AIMessage)
    unanswered_ids = list_unanswered_call_ids(messages)
    calls = [call for call in Message.from_langchain(reply).tool_calls if call.id in unanswered_ids]
    await toolbox.load_tools(create_event_emitter())

    def build_result_writes(
        call_id: str, text: str, failed: bool, name: str | None, *edits: AnyMessage
    ) -> dict[str, Any]:
        status = "error" if failed else "success"
        result = ToolMessage(
            text, id=_derive_result_id(reply, call_id), tool_call_id=call_id, name=name, status=status
        )
        mark_as_new_version(result, state)
        return {"messages": [*edits, result], "window": [*edits, result]}

    if not calls:  # only calls with malformed arguments remain
        return build_result_writes(
            unanswered_ids[0], "Error: the arguments were not a valid JSON object.", True, None
        )

    # A call that has raised an interrupt still requires approval, even if the configuration has changed.
    auto_approved_calls = [
        call
        for call in calls
        if call.id not in context.interrupted_call_ids
        and not toolbox.requires_approval(call, messages, is_replay=context.is_replay)
    ]
    edits: list[AnyMessage] = []
    if auto_approved_calls:
        call = auto_approved_calls[0]
    else:
        # All the code above `interrupt` runs again on resume, so it must have no side effects.
        approval_requests = [asdict(toolbox.add_call_preview(call, messages)) for call in calls]
        answer = interrupt({"tool_calls_to_approve": approval_requests})
        call = next(call for call in calls if call.id == answer["id"])
        if answer["approved"] is not True:
            reason = f" Reason: {answer['reason']}" if answer.get("reason") else ""
            return build_result_writes(call.id, f"The user rejected this call.{reason}", True, call.name)
        if answer.get("args") is not None:
            call = replace(call, args=answer["args"])
            edits = [_replace_call_arguments(reply, call)]
        if not _matches_approval(
            toolbox.add_call_preview(call, messages), answer.get("shown", {}), has_edited_args=bool(edits)
        ):
            emit_event = create_event_emitter()
            emit_event(Notice(f"{call.name} was not run: its effect no longer matches the approved preview."))
            # The call still has no result, so the next step requests approval again.
            return {"messages": edits, "window": edits}
    text, failed = await toolbox.run_call(call)
    return build_result_writes(call.id, text, failed, call.name, *edits) | {"tools_used": {call.name}}


def _matches_approval(current_call: ToolCall, approved_fields: dict[str, str], has_edited_args: bool) -> bool:
    """Return whether the call still has the approved directory and file digest, or the approved preview."""
    # The user changed the path to a new file, so no content is overwritten.
    if has_edited_args and not current_call.digest:
        return approved_fields.get("folder", current_call.folder) == current_call.folder
    return approved_fields.items() <= asdict(current_call).items()


def _derive_result_id(reply: AIMessage, call_id: str) -> str:
    """Return a deterministic ID for a tool result, from the reply's ID and the call's index.

    `call_id` cannot be part of the ID, because a provider generates new call IDs at each replay.
    """
    call_index = Message.from_langchain(reply).call_ids.index(call_id)
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{reply.id}/result/{call_index}"))


def _replace_call_arguments(reply: AIMessage, call: ToolCall) -> AIMessage:
    """Return a copy of `reply` with the arguments of `call`. It has the same ID, so it is an upsert."""
    calls = [
        {**old_call, "args": call.args} if old_call["id"] == call.id else old_call
        for old_call in reply.tool_calls
    ]
    metadata = reply.response_metadata | {"edited": True}
    return reply.model_copy(update={"tool_calls": calls, "response_metadata": metadata})
