"""The least that a legacy server can be: on stdio, or with a port as its argument over Streamable HTTP.

`echo` returns its text, `big` returns so many bytes, `ask` elicits first, and `flood` writes a line again and
again for so many seconds. `modern` changes its era, `streams` has it answer a POST with an event stream,
as the official SDKs do by default, and $TOOLS pads its list to so many tools.
"""

import asyncio
import json
import os
import sys
import time

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "big", "ask")]
_ARGUMENT = {"type": "string", "description": "What this argument is for, in a sentence of a usual length."}
_SCHEMA = {"type": "object", "properties": dict.fromkeys(["owner", "path", "query"], _ARGUMENT)}
TOOLS += [
    {"name": f"tool_{number}", "description": "What this tool does. " * 10, "inputSchema": _SCHEMA}
    for number in range(len(TOOLS), int(os.environ.get("TOOLS", 0)))
]
INFO = {"capabilities": {"tools": {"listChanged": True}}, "serverInfo": {"name": "echo", "version": "1"}}
QUESTION = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
MODERN = "modern" in sys.argv
WHOLE = b"HTTP/1.1 %d \r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"
STREAM = b"HTTP/1.1 200 \r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
STREAM += b"%x\r\n%s\r\n0\r\n\r\n"


def text(value):
    return {"content": [{"type": "text", "text": value}]}


def flood(descriptor, line, seconds):
    lines, until = (line + "\n").encode() * (2**16 // (len(line) + 1) + 1), time.monotonic() + seconds
    while time.monotonic() < until:
        os.write(descriptor, lines)
    return text("flooded")


def reply_to(message):
    method, params, id = message.get("method"), message.get("params", {}), message.get("id")
    if id is None:
        return None
    if method is None:
        return {"id": int(id.removeprefix("q")), "result": text("answered")}
    if method == "tools/call" and params["name"] == "ask":
        return {"id": f"q{id}", "method": "elicitation/create", "params": QUESTION}
    if method == "tools/call" and params["name"] == "flood":
        result = flood(**params["arguments"])
    elif method == "tools/call":
        result = text(params["arguments"].get("text") or "x" * params["arguments"]["size"])
    elif method == "tools/list":
        result = {"tools": TOOLS}
    elif method == "server/discover" and MODERN:
        result = INFO | {"supportedVersions": ["2026-07-28"]}
    elif method == "initialize":
        result = INFO | {"protocolVersion": min(params["protocolVersion"], "2025-11-25")}
    elif method == "ping":
        result = {}
    else:
        return {"id": id, "error": {"code": -32601, "message": "Method not found"}}
    return {"id": id, "result": result | {"resultType": "complete"} if MODERN else result}


def answer(line):
    return json.dumps({"jsonrpc": "2.0", **reply}).encode() if (reply := reply_to(json.loads(line))) else b""


async def converse(reader, writer):
    while line := await reader.readline():
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0))
        reply = answer(body) if body else b""
        status = 200 if reply else 202 if line.startswith(b"POST") else 405
        if reply and "streams" in sys.argv:
            event = b"event: message\ndata: %s\n\n" % reply
            writer.write(STREAM % (len(event), event))
        else:
            writer.write(WHOLE % (status, len(reply), reply))


async def serve(port):
    await (await asyncio.start_server(converse, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].isdecimal():
        asyncio.run(serve(int(sys.argv[1])))
    for line in sys.stdin.buffer:
        if reply := answer(line):
            sys.stdout.buffer.write(reply + b"\n")
            sys.stdout.buffer.flush()
