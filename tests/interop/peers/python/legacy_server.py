"""A legacy-only server on the official Python SDK 1.30: `legacy_server.py stdio|http|sse`."""

import sys
from weakref import WeakKeyDictionary

from mcp import McpError, types
from mcp.server.fastmcp import FastMCP
from mcp.shared.message import ServerMessageMetadata
from offers import LISTING, TOOLS, listen

ANSWERS = {
    "elicitation/create": types.ElicitResult,
    "sampling/createMessage": types.CreateMessageResult,
    "roots/list": types.ListRootsResult,
}

# FastMCP is here for its transports. It can neither declare changes nor fail with an error of its choosing.
app = FastMCP("python-legacy", log_level="WARNING", sse_path="/mcp")
server = app._mcp_server
server.get_capabilities = lambda *_: types.ServerCapabilities(
    tools={"listChanged": True}, resources={"subscribe": True}
)
subscribed = WeakKeyDictionary()


class Peer:
    def __init__(self, context):
        self.session = context.session
        self.progress = context.report_progress
        self.check_connected = self.session.send_ping
        self.metadata = ServerMessageMetadata(related_request_id=context.request_context.request_id)

    async def ask(self, method, **params):
        if "url" in params:
            params["elicitationId"] = "visit"
        request = types.ServerRequest({"method": method, "params": params})
        answer = await self.session.send_request(request, ANSWERS[method], metadata=self.metadata)
        return answer.model_dump(mode="json")

    async def announce(self, uri):
        if subscribed.get(self.session) == uri:
            await self.session.send_resource_updated(uri)
        await self.session.send_tool_list_changed()


@server.list_tools()
async def list_tools():
    return types.ListToolsResult(**LISTING)


@server.call_tool()
async def call_tool(name, arguments):
    return types.CallToolResult(**await TOOLS[name](Peer(app.get_context()), **arguments))


@server.read_resource()
async def read_resource(uri):
    raise McpError(types.ErrorData(code=-32002, message="Resource not found", data={"uri": str(uri)}))


@server.subscribe_resource()
async def subscribe(uri):
    subscribed[server.request_context.session] = str(uri)


if sys.argv[1] == "stdio":
    app.run()
else:
    listen(app.sse_app() if sys.argv[1] == "sse" else app.streamable_http_app())
