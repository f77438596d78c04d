"""mcp-bridge lets an MCP client of either era use an MCP server of either era.

An *era* is modern (revision 2026-07-28: no handshake, no sessions, no server-initiated requests) or
legacy (every earlier *revision*). A *front* faces clients and an *upstream* faces a server; they meet
at `bridge.core.interface`.
"""

__version__ = "0.1.0"
