"""The peer in every recording: `server.py ROLE [SOCKET]`, on stdio or else on a Unix socket.

The role is `legacy` or `modern` for a server of that era, or `replica` for a stand-in that answers whatever
another replica forwards. The recordings depend on these answers, so add to them and change none.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer

INFO = {"name": "recorded-server", "version": "1"}
QUESTION = {
    "method": "elicitation/create",
    "params": {"message": "Name?", "requestedSchema": {"type": "object", "properties": {}}},
}
TASK = {
    "taskId": "the server's task",
    "status": "working",
    "createdAt": "2026-01-01T00:00:00Z",
    "lastUpdatedAt": "2026-01-01T00:00:00Z",
}


def tools(*names):
    return [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "ask", "hang", *names)]


def echo(params):
    """A result that shows what reached the server."""
    return {"result": {"content": [], "structuredContent": params}}


def legacy(method, params):
    match method, params.get("name"):
        case "initialize", _:
            capabilities = {"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}}
            result = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": INFO}
        case "tools/list", _:
            job = {"name": "job", "inputSchema": {"type": "object"}, "execution": {"taskSupport": "required"}}
            result = {"tools": [*tools("only-legacy"), job]}
        case "tools/call", "ask":
            return {"id": "question", **QUESTION}
        case ("tools/call", "hang") | ("tasks/result", _):
            return None
        case "tools/call", "job":
            result = {"task": TASK | {"ttl": 600_000}}
        case "tools/call", _:
            return echo(params)
        case "tasks/get" | "tasks/cancel", _:
            result = TASK | {"ttl": 600_000}
        case _:
            return {"error": {"code": -32601, "message": "Method not found"}}
    return {"result": result}


def modern(method, params):
    match method, params.get("name"):
        case "server/discover", _:
            capabilities = {"tools": {}, "prompts": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
            result = {"supportedVersions": ["2026-07-28"], "capabilities": capabilities}
        case "tools/list", _:
            result = {"tools": tools("job", "only-modern")}
        case "prompts/list", _ if "cursor" in params:
            result = {"prompts": [{"name": f"after {params['cursor']}"}]}
        case "prompts/list", _:
            result = {"prompts": [], "nextCursor": "the server's cursor"}
        case "tools/call", "ask" if "requestState" not in params:
            result = {"resultType": "input_required", "inputRequests": {"name": QUESTION}}
            result["requestState"] = "the server's state"
        case "tools/call", "job":
            result = TASK | {"resultType": "task", "ttlMs": 600_000}
        case "tools/call", _:
            result = echo(params)["result"]
        case "tasks/get" | "tasks/cancel", _:
            result = TASK | {"ttlMs": 600_000, "statusMessage": f"polled for {params['taskId']}"}
        case _:
            return {"error": {"code": -32601, "message": "Method not found"}}
    return {"result": {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"} | result}


def answer(role, message):
    if "id" not in message or "method" not in message:
        return None
    reply = {"legacy": legacy, "modern": modern}[role](message["method"], message.get("params", {}))
    return reply and {"jsonrpc": "2.0", "id": message["id"], **reply}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.server.role == "replica":
            result = {"hop": self.headers["mcp-bridge-hop"]}
            reply = {"jsonrpc": "2.0", "id": message.get("id"), "result": result}
        else:
            reply = answer(self.server.role, message)
        body = json.dumps(reply).encode() if reply else b""
        self.send_response(200 if reply else 202)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        if self.server.role == "replica":
            self.send_header("mcp-bridge-hop", "1")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def main(role, socket=None):
    if socket:
        with ThreadingUnixStreamServer(socket, Handler) as server:
            server.role = role
            print("listening", flush=True)
            server.serve_forever()
    for line in sys.stdin:
        if reply := answer(role, json.loads(line)):
            print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
