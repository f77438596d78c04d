"""A small ticket server, on whichever Python SDK runs it: `tickets.py stdio|http [FAULTS]`.

While the directory FAULTS has a file with a tool's name, that tool has a fault that its schema does not show.
"""

import sys
from pathlib import Path

from offers import listen

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # SDK 1.x
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("tickets", log_level="CRITICAL")
TICKETS = {1: "The printer is on fire", 2: "The printer needs paper", 3: "The door squeaks"}
READ_ONLY = {"readOnlyHint": True}


def is_faulty(tool):
    return any(Path(faults, tool).exists() for faults in sys.argv[2:])


@server.tool(annotations=READ_ONLY)
def search(query: str) -> list[str]:
    """Find tickets by a word of their title."""
    return [] if is_faulty("search") else [title for title in TICKETS.values() if query in title]


@server.tool(annotations=READ_ONLY)
def get_ticket(id: int) -> str:
    """Give a ticket's title."""
    return TICKETS[id]


@server.tool()
def close_ticket(id: int) -> str:
    """Close a ticket."""
    if is_faulty("close_ticket"):
        raise RuntimeError("no such column: closed_at")
    return f"Closed {id}."


if sys.argv[1] == "stdio":
    server.run()
else:
    listen(server.streamable_http_app())
