"""The registry of the tools that a model may call, and the rules for which calls require approval."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AnyMessage
from langchain_core.tools import BaseTool

from chatagent.agent.tools.builtin import create_builtin_tools
from chatagent.agent.tools.file_pages import MAX_RESULT_CHARACTERS
from chatagent.agent.tools.mcp import McpServerPool
from chatagent.agent.tools.workspace import FileWriteCallback, Workspace
from chatagent.config.settings import Config
from chatagent.errors import ChatError, describe_exception
from chatagent.events import Listener
from chatagent.records import Message, ToolCall
from chatagent.text import replace_surrogates, sanitize_json_value


class Toolbox:
    """The local tools and the tools of MCP servers, by name.

    These optional keys in a tool's `metadata` control approval:

        effect: True if a call has side effects. It requires approval, unless the tool's name is in
            `allowed_tool_names`.
        listed_as: The name to look up in `allowed_tool_names`, if it is not the tool's `name`.
        is_private: A function of the arguments that returns whether the call accesses a private file.
        get_warning: A function of the arguments and the transcript that returns a warning, or "".
        describe: Takes the arguments as keywords, and returns the preview fields of the `ToolCall`.
    """

    def __init__(
        self,
        tools: Sequence[BaseTool],
        allowed_tool_names: Collection[str] = (),
        mcp_configs: Mapping[str, Any] | None = None,
    ) -> None:
        self._local_tools = {tool.name: tool for tool in tools}
        self._tools = self._local_tools
        self._allowed_tool_names = allowed_tool_names
        self._mcp_servers = McpServerPool(mcp_configs or {})

    async def load_tools(self, listener: Listener) -> dict[str, BaseTool]:
        """Start any new MCP servers, and return all tools by name. Local tools take precedence."""
        self._tools = {
            tool.name: tool for tool in await self._mcp_servers.load_tools(listener)
        } | self._local_tools
        return self._tools

    async def check_tools_available(self, calls: Sequence[ToolCall], listener: Listener) -> None:
        """Raise `ChatError` if the tool of any of `calls` is not available."""
        tools = await self.load_tools(listener)
        for call in calls:
            if call.name not in tools:
                hint = "Pass the same `workspace=`, or check the MCP server. The call is still pending."
                raise ChatError(f"The tool {call.name} is not available.", hint)

    def requires_approval(self, call: ToolCall, messages: Sequence[AnyMessage], *, is_replay: bool) -> bool:
        """Return whether the user must approve `call` before it runs.

        `allowed_tool_names` does not exempt a side effect in a replay, an access to a private file, or a call
        that has a warning.
        """
        metadata = self._get_tool_metadata(call.name)
        name = metadata.get("listed_as", call.name)  # an MCP tool's name before it was sanitized
        if metadata.get("effect") and (is_replay or name not in self._allowed_tool_names):
            return True  # checked first, because the other two checks read files
        is_private = "is_private" in metadata and metadata["is_private"](call.args)
        return bool(is_private or self._get_warning(call, messages))

    def add_call_preview(self, call: ToolCall, messages: Sequence[AnyMessage]) -> ToolCall:
        """Return a copy of `call` with its warning, and a preview of what it would do if it ran now."""
        try:
            preview_fields = self._get_tool_metadata(call.name).get("describe", lambda **_: {})(**call.args)
        except Exception as error:
            preview_fields = {"preview": f"This call will fail: {describe_exception(error)}"}
        return replace(call, **sanitize_json_value(preview_fields), warning=self._get_warning(call, messages))

    async def run_call(self, call: ToolCall) -> tuple[str, bool]:
        """Run `call`, and return its result as text and whether it failed.

        An exception is returned as text for the model to read. The text is truncated to
        `MAX_RESULT_CHARACTERS`.
        """
        if call.name not in self._tools:
            return (
                f"Error: there is no tool {call.name!r}. Available: {', '.join(self._tools) or 'none'}.",
                True,
            )
        try:
            output = await self._tools[call.name].ainvoke({"type": "tool_call", **call.to_json()})
            result = Message.from_langchain(output)
            text = result.content + "".join(f"\n[{attachment} left out]" for attachment in result.attachments)
            failed = result.fields.get("status") == "error"
        except Exception as error:
            text, failed = f"Error: {describe_exception(error)}", True
        if len(text) > MAX_RESULT_CHARACTERS:
            truncation_note = f"[Cut: the first {MAX_RESULT_CHARACTERS:,} of {len(text):,} characters.]"
            text = f"{text[:MAX_RESULT_CHARACTERS]}\n{truncation_note}"
        return replace_surrogates(text) or "(no output)", failed

    def close(self) -> None:
        """Stop the MCP servers' sessions."""
        self._mcp_servers.close()

    def _get_warning(self, call: ToolCall, messages: Sequence[AnyMessage]) -> str:
        get_warning = self._get_tool_metadata(call.name).get("get_warning")
        return get_warning(call.args, messages) if get_warning else ""

    def _get_tool_metadata(self, name: str) -> dict[str, Any]:
        return (self._tools[name].metadata or {}) if name in self._tools else {}


def create_toolbox(config: Config, on_write: FileWriteCallback) -> Toolbox:
    """Return a toolbox with the built-in tools, and the workspace tools and MCP servers of `config`.

    `on_write` is called just before the `write_file` tool creates or replaces a file.
    """
    workspace_tools = Workspace(config.workspace, on_write).create_tools() if config.workspace else []
    return Toolbox([*create_builtin_tools(), *workspace_tools], config.allow, config.mcp)
