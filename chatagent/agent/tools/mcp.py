"""Tools from the configured MCP servers. Each server has one persistent session, which holds its state."""

import asyncio
import json
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool
lazy from anyio import BrokenResourceError, ClosedResourceError
lazy from mcp import McpError
lazy from mcp.types import CONNECTION_CLOSED

from chatagent.errors import ChatError, describe_exception, make_missing_extra_error
from chatagent.events import Listener, Notice, Progress
from chatagent.models.message_adaptation import sanitize_tool_name
from chatagent.system.directories import get_cache_directory

START_TIMEOUT_SECONDS = 60
CALL_TIMEOUT_SECONDS = 300


class McpServerPool:
    """The MCP servers in `server_configs`, which maps a name to its settings. They start on first use."""

    def __init__(self, server_configs: Mapping[str, Any]) -> None:
        self._servers = [_McpServer(name, settings) for name, settings in server_configs.items()]
        self._tools: dict[str, BaseTool] = {}
        self._started_names: set[str] = set()

    async def load_tools(self, listener: Listener) -> list[BaseTool]:
        """Start the servers that have not been started, and return the tools of all servers.

        A server that fails to start is reported to `listener` once, and is then skipped.
        """
        new_servers = [server for server in self._servers if server.name not in self._started_names]
        for server in new_servers:
            listener(Progress(f"Starting the MCP server {server.name}"))
            server.start()
        for server in new_servers:
            try:
                _, mcp_tools = await server.get_session()
                if server.name not in self._started_names:  # a concurrent run may have registered the tools
                    self._register_tools(server, mcp_tools)
            except ChatError as error:
                listener(Notice(error.cause))
            self._started_names.add(server.name)
        return list(self._tools.values())

    def close(self) -> None:
        """Stop every server's session."""
        for server in self._servers:
            server.stop()

    def _register_tools(self, server: _McpServer, mcp_tools: list[Any]) -> None:
        """Register each of `mcp_tools` as "SERVER_TOOL", with a checksum suffix if that name is taken."""
        # The prefix prevents a server's tool from impersonating a tool that the user has allowed. Valid names
        # are registered first, so that a sanitized name cannot displace one of them.
        for tool in sorted(mcp_tools, key=lambda tool: tool.name != sanitize_tool_name(tool.name)):
            prefixed_name = f"{server.name}_{tool.name}"
            name = sanitize_tool_name(prefixed_name)
            if name in self._tools:
                name = f"{name[:55]}_{zlib.crc32(prefixed_name.encode()):08x}"
            self._tools[name] = server.create_tool(name, tool)


class _McpServer:
    """The connection to one MCP server. A background task owns the session."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name, self._settings = name, settings
        self._session_task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Start the session task, unless it is already running."""
        if self._session_task is None or self._session_task.done():
            self._session_future: asyncio.Future[tuple[Any, list[Any]]] = (
                asyncio.get_running_loop().create_future()
            )
            self._session_task = asyncio.create_task(self._run_session(self._session_future))

    def stop(self) -> None:
        """Cancel the session task, if there is one. This is safe to call from any Python thread."""
        if task := self._session_task:
            self._session_task = None
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def get_session(self) -> tuple[Any, list[Any]]:
        """Return the session and its tools, reconnecting if it has ended. Raises `ChatError` on failure."""
        self.start()
        return await asyncio.shield(self._session_future)

    def create_tool(self, name: str, mcp_tool: Any) -> BaseTool:
        """Wrap `mcp_tool` as the LangChain tool `name`. Every MCP tool is assumed to have side effects."""

        async def call_mcp_tool(**arguments: Any) -> str:
            return await self._call_tool(mcp_tool.name, arguments)

        return StructuredTool(
            name=name,
            description=mcp_tool.description or "",
            args_schema={"properties": {}, **mcp_tool.inputSchema},  # OpenAI requires "properties"
            coroutine=call_mcp_tool,
            metadata={"effect": True, "listed_as": f"{self.name}_{mcp_tool.name}"},
        )

    async def _call_tool(self, tool_name: str, arguments: dict[str, Any], can_retry: bool = True) -> str:
        """Call the tool `tool_name`, and return its result as text.

        With `can_retry`, a call that never reached the server is retried once, in a new session.

        Raises:
            ChatError: The tool reported an error, the call timed out, or the connection was lost.
        """
        session, _ = await self.get_session()
        assert self._session_task is not None
        timeout_seconds = self._settings.get("timeout", CALL_TIMEOUT_SECONDS)
        call_task = asyncio.create_task(session.call_tool(tool_name, arguments))
        try:
            # A connection failure ends the session task but not the call, so wait for either.
            done_tasks, _ = await asyncio.wait(
                [call_task, self._session_task], timeout=timeout_seconds, return_when="FIRST_COMPLETED"
            )
            if call_task not in done_tasks:
                failure = "was lost" if done_tasks else f"gave no result in {timeout_seconds} seconds"
                raise ChatError(f"The MCP server {self.name} {failure}. The call may have had its effect.")
            result = call_task.result()
        except (McpError, ClosedResourceError, BrokenResourceError) as error:
            # A retry is safe only if the call never ran: the stream was already closed, or the server
            # returned HTTP 404, which the SDK reports as "Session terminated".
            never_ran = not isinstance(error, McpError) or error.error.message == "Session terminated"
            if never_ran or (isinstance(error, McpError) and error.error.code == CONNECTION_CLOSED):
                self.stop()
            if never_ran and can_retry:
                return await self._call_tool(tool_name, arguments, can_retry=False)
            raise
        finally:
            call_task.cancel()
        text = "\n".join(map(_format_content_block, result.content)) or _format_structured_content(result)
        if result.isError:
            raise ChatError(text)
        return text

    async def _run_session(self, session_future: asyncio.Future[tuple[Any, list[Any]]]) -> None:
        """Open a session, resolve `session_future` with it and its tools, and keep it open until cancelled.

        This runs as a separate task, because a session must be closed by the task that opened it.
        """
        try:
            async with _open_session(self._settings) as session:
                async with asyncio.timeout(START_TIMEOUT_SECONDS):
                    await session.initialize()
                    pages = [await session.list_tools()]
                    while pages[-1].nextCursor:
                        pages.append(await session.list_tools(pages[-1].nextCursor))
                session_future.set_result((session, [tool for page in pages for tool in page.tools]))
                await asyncio.Event().wait()
        except Exception as error:
            cause = make_missing_extra_error("MCP", "mcp") if isinstance(error, ImportError) else error
            if not session_future.done():
                session_future.set_exception(
                    ChatError(f"The MCP server {self.name} did not start: {describe_exception(cause)}")
                )


def _format_content_block(block: Any) -> str:
    if block.type == "text":
        return str(block.text)
    if block.type == "resource_link":
        return f"[{block.name}]({block.uri}) {block.description or ''}".strip()
    if block.type == "resource":
        return f"{block.resource.uri}\n{getattr(block.resource, 'text', '[binary data left out]')}"
    return f"[{block.type} left out]"


def _format_structured_content(result: Any) -> str:
    return json.dumps(result.structuredContent, ensure_ascii=False) if result.structuredContent else ""


@asynccontextmanager
async def _open_session(settings: Mapping[str, Any]) -> AsyncIterator[Any]:
    """Connect over streamable HTTP if `settings` has a "url", or else start the server as a subprocess."""
    # Imported here, so that the caller catches the ImportError if the `mcp` extra is not installed.
    from langchain_mcp_adapters.sessions import create_session
    from mcp import ClientSession, StdioServerParameters, stdio_client

    server_options = {key: value for key, value in settings.items() if key != "timeout"}
    if "url" in server_options:
        # Longer than the timeout in `_call_tool`, which must expire first.
        read_timeout = settings.get("timeout", CALL_TIMEOUT_SECONDS) + START_TIMEOUT_SECONDS
        connection: Any = {"transport": "streamable_http", "sse_read_timeout": read_timeout, **server_options}
        async with create_session(connection) as session:
            yield session
        return
    # `create_session` is not used here, because it would let the server's stderr print over the TUI.
    get_cache_directory().mkdir(parents=True, exist_ok=True)
    (log_path := get_cache_directory() / "mcp.log").touch(0o600)
    with log_path.open("a") as log_file:
        async with (
            stdio_client(StdioServerParameters(**server_options), log_file) as streams,
            ClientSession(*streams) as session,
        ):
            yield session
