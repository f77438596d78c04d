"""A modern-only server on the official Python SDK 2.x: `modern_server.py stdio|http`."""

import sys

import anyio
from mcp import MCPError, stdio_server, types
from mcp.server import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ResourceUpdated, ToolsListChanged
from offers import LISTING, TOOLS, listen

bus = InMemorySubscriptionBus()


class Unanswered(Exception):
    pass


class Peer:
    def __init__(self, context, params):
        self.progress = context.session.report_progress
        self.params = params

    async def ask(self, method, **params):
        if self.params.request_state != method:
            questions = {"only": {"method": method, "params": params}}
            raise Unanswered(types.InputRequiredResult(input_requests=questions, request_state=method))
        return self.params.input_responses["only"].model_dump(mode="json")

    async def announce(self, uri):
        await bus.publish(ResourceUpdated(uri))
        await bus.publish(ToolsListChanged())

    async def check_connected(self):
        """A modern server has no way to, and the bridge ends no process of one for a cancel."""


async def list_tools(_context, _params):
    return types.ListToolsResult(**LISTING)


async def call_tool(context, params):
    try:
        return types.CallToolResult(**await TOOLS[params.name](Peer(context, params), **params.arguments))
    except Unanswered as unanswered:
        return unanswered.args[0]


async def list_resources(_context, _params):
    return types.ListResourcesResult(resources=[])


async def read_resource(_context, params):
    raise MCPError(-32602, "Resource not found", {"uri": params.uri})


async def refuse_legacy(context, call_next):
    """The SDK would serve both eras."""
    if context.method == "initialize":
        versions = {"supported": ["2026-07-28"], "requested": context.params["protocolVersion"]}
        raise MCPError(-32022, "Unsupported protocol version", versions)
    return await call_next(context)


server = Server(
    "python-modern",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_list_resources=list_resources,
    on_read_resource=read_resource,
    on_subscriptions_listen=ListenHandler(bus),
)
server.middleware.append(refuse_legacy)


async def serve_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if sys.argv[1] == "stdio":
    anyio.run(serve_stdio)
else:
    listen(server.streamable_http_app())
