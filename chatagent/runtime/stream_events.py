"""Converting LangGraph's stream into chatagent's events."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk

from chatagent.checkpoint import langgraph_compat
from chatagent.errors import StorageError
from chatagent.events import Event, Listener, Notice, Progress, Running, Spent, Token
from chatagent.records import Message, PartialReply
from chatagent.text import replace_surrogates, truncate_to_line

PARTIAL_SAVE_INTERVAL_SECONDS = 1.5  # bounds the streamed text that `kill -9` can lose


class StreamRelay:
    """Sends a run's stream to `listener` as events, and buffers the text streamed since the last checkpoint.

    LangGraph discards that text if the step does not finish, so it is passed to `save_partial_replies`
    periodically. `add_cost` receives the cost of each `Spent` event. With `reports_speakers`, each `Token`
    from a model names its agent or node.
    """

    def __init__(
        self,
        run_id: str,
        listener: Listener,
        save_partial_replies: Callable[[list[PartialReply]], None],
        add_cost: Callable[[float], None],
        reports_speakers: bool,
    ) -> None:
        self._reports_speakers = reports_speakers
        self._loop: asyncio.AbstractEventLoop | None = None
        self.run_id, self._listener = run_id, listener
        self._save_partial_replies, self._add_cost = save_partial_replies, add_cost
        self._chunks: dict[tuple[str, str], list[str]] = defaultdict(list)
        self._save_timer: asyncio.TimerHandle | None = None

    @property
    def partial_replies(self) -> list[PartialReply]:
        """The text streamed since the last checkpoint, with one entry for each node and message ID."""
        return [
            PartialReply(*node_and_message_id, replace_surrogates("".join(chunks)))
            for node_and_message_id, chunks in self._chunks.items()
        ]

    def clear_chunks(self) -> None:
        """Discard the buffered text. Call it when a checkpoint has been stored."""
        self._chunks.clear()

    def report_running_tasks(self, tasks: tuple[tuple[str, ...], ...]) -> None:
        """Emit a `Running` event for `tasks` if a stream is open. Any Python thread may call this."""
        if self._loop:
            self._loop.call_soon_threadsafe(self._listener, Running(tasks, run=self.run_id))

    async def consume_stream(self, stream: AsyncIterator[Any]) -> None:
        """Emit the events for the `(namespace, mode, payload)` items of `stream`, and then close it."""
        self._loop = asyncio.get_running_loop()
        try:
            async with aclosing(stream):  # type: ignore[type-var]
                async for namespace, mode, payload in stream:
                    if mode == "messages":
                        self._handle_message(namespace, *payload)
                    else:
                        self._handle_custom_payload(namespace, payload)
        finally:
            self._loop = None
            self._cancel_save_timer()

    def _handle_custom_payload(self, namespace: tuple[str, ...], payload: Any) -> None:
        """Emit a "custom" stream item: as itself if it is an event, or else as the text of a `Progress`."""
        if isinstance(payload, Spent):
            self._add_cost(payload.cost)
        is_event = isinstance(payload, Token | Progress | Notice | Spent)
        event = payload if is_event else Progress(truncate_to_line(str(payload)))
        self._emit_event(replace(event, run=self.run_id, namespace=namespace))

    def _emit_event(self, event: Event) -> None:
        if isinstance(event, Token) and event.text:
            self._chunks[event.node, event.message].append(event.text)
            self._save_timer = self._save_timer or asyncio.get_running_loop().call_later(
                PARTIAL_SAVE_INTERVAL_SECONDS, self._on_save_timer
            )
        self._listener(event)

    def _handle_message(self, namespace: tuple[str, ...], message: Any, metadata: dict[str, Any]) -> None:
        """Emit a `Token` for a "messages" stream item, unless it is not a reply or was already streamed."""
        if not isinstance(message, AIMessage):
            return
        chunk, node = Message.from_langchain(message), metadata.get("langgraph_node", "")
        is_from_model = self._reports_speakers and "ls_model_type" in metadata
        is_last = is_from_model and getattr(message, "chunk_position", "last") == "last"
        # If a node assigns a new ID to a streamed reply, LangGraph emits the complete reply again.
        is_duplicate = not (isinstance(message, AIMessageChunk) or is_from_model) and any(
            text.endswith(chunk.content) for text in ("", *(reply.text for reply in self.partial_replies))
        )
        if (chunk.content or chunk.reasoning or is_last) and not is_duplicate:
            self._emit_event(
                Token(
                    chunk.content,
                    chunk.reasoning,
                    _format_speaker(namespace, metadata) if is_from_model else "",
                    is_last,
                    run=self.run_id,
                    namespace=namespace,
                    node=node,
                    message=chunk.id,
                )
            )

    def _on_save_timer(self) -> None:
        self._save_timer = None
        with suppress(StorageError):  # storing the step's checkpoint will raise the error
            self._save_partial_replies(self.partial_replies)

    def _cancel_save_timer(self) -> None:
        if self._save_timer:
            self._save_timer.cancel()
            self._save_timer = None


def _format_speaker(namespace: tuple[str, ...], metadata: dict[str, Any]) -> str:
    """Return the agent's name, or else the node's path. A task created by `Send` also gets its number."""
    node = metadata.get("langgraph_node", "")
    path_prefix, send_index, *_ = metadata.get("langgraph_path") or ("", 0)
    if (agent_name := metadata.get("lc_agent_name")) and node == "model":
        return str(agent_name)
    is_send_task = path_prefix == langgraph_compat.SEND_PATH_PREFIX and isinstance(send_index, int)
    node_path = " > ".join([*langgraph_compat.get_node_names(namespace), node])
    return node_path + (f" #{send_index + 1}" if is_send_task else "")
