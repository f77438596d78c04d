"""A stdio server that decodes no payload: `tiny_values_server.py ERA SCRIPT`.

While the file SCRIPT exists, it is the reply to any request, with the request's id for $ID. Otherwise the
tool `ask` elicits first, and every tool returns nothing.
"""

import sys
from pathlib import Path

import msgspec

ERA, SCRIPT = sys.argv[1], Path(sys.argv[2])
INFO = {"capabilities": {"tools": {}}, "serverInfo": {"name": "tiny", "version": "1"}}
FORM = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
QUESTION = {"method": "elicitation/create", "params": FORM}


class Params(msgspec.Struct, rename="camel"):
    name: str = ""
    protocol_version: str = ""
    input_responses: msgspec.Raw = msgspec.Raw()


class Message(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None
    params: Params = msgspec.field(default_factory=Params)


def reply_to(message):
    id, params, result = message.id, message.params, {"content": []}
    if message.method is None:
        id = int(id.removeprefix("q"))
    elif message.method == "initialize":
        result = INFO | {"protocolVersion": params.protocol_version}
    elif message.method == "server/discover":
        result = INFO | {"supportedVersions": ["2026-07-28"]}
    elif SCRIPT.exists():
        return SCRIPT.read_bytes().replace(b"$ID", b"%d" % id)
    elif message.method == "tools/list":
        result = {"tools": []}
    elif params.name == "ask" and ERA == "legacy":
        return msgspec.json.encode({"jsonrpc": "2.0", "id": f"q{id}"} | QUESTION)
    elif params.name == "ask" and not params.input_responses:
        result = {"resultType": "input_required", "inputRequests": {"q": QUESTION}}
    result = {"resultType": "complete"} | result if ERA == "modern" else result
    return msgspec.json.encode({"jsonrpc": "2.0", "id": id, "result": result})


for line in sys.stdin.buffer:
    if (message := msgspec.json.decode(line, type=Message)).id is not None:
        sys.stdout.buffer.write(reply_to(message) + b"\n")
        sys.stdout.buffer.flush()
