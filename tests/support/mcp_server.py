"""A stateful MCP server. It uses HTTP on loopback if its argument is a port, and stdio otherwise."""

import os
import sys

import anyio
from mcp.server.fastmcp import FastMCP
from mcp.types import ResourceLink, TextContent

server, notes = FastMCP("notes"), []


@server.tool()
def remember(note: str) -> str:
    """Store `note`, and return all stored notes."""
    print("server log line", file=sys.stderr)
    if not note:
        raise ValueError("the note is empty")
    notes.append(note)
    return ", ".join(notes)


@server.tool(name="notes.links")
def list_links():
    """Return two text blocks and a resource link."""
    link = ResourceLink(type="resource_link", name="first", uri="notes://1")
    return [TextContent(type="text", text="one"), TextContent(type="text", text="two"), link]


@server.tool()
async def hang() -> str:
    """Never return."""
    await anyio.sleep_forever()


@server.tool()
def crash() -> str:
    """Exit the server process with status 1."""
    os._exit(1)


if port := sys.argv[1:]:
    server.settings.port = int(port[0])
server.run("streamable-http" if port else "stdio")
