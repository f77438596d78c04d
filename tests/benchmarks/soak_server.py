"""A legacy stdio server that writes each call's number to a file, and asks it as a question if told to.

It ignores cancels, so a call that pauses asks late. A call can also deadlock it, have it flood its output,
or ask for a large result.
"""

import json
import os
import sys
import threading

journal = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
asking, writing = {}, threading.Lock()


def write(pipe, data):
    with writing:
        pipe.buffer.write(data)
        pipe.buffer.flush()


def send(**message):
    write(sys.stdout, json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def finish(id, number, answer, padding=0):
    send(
        id=id, result={"content": [{"type": "text", "text": f"{number}:{answer}"}], "padding": "x" * padding}
    )


def ask(id, number):
    asking[number] = id
    schema = {"type": "object", "properties": {}}
    send(id=number, method="elicitation/create", params={"message": str(number), "requestedSchema": schema})


for line in sys.stdin:
    message = json.loads(line)
    id, method = message.get("id"), message.get("method")
    if method == "initialize":
        send(
            id=id,
            result={"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "soak"}},
        )
    elif method == "ping":
        send(id=id, result={})
    elif method == "tools/call":
        arguments = message["params"]["arguments"]
        os.write(journal, b"%d\n" % arguments["n"])
        if arguments["kind"] == "deadlock":
            threading.Event().wait()
        elif arguments["kind"] == "flood":
            for pipe in sys.stdout, sys.stderr:
                write(pipe, b"y\n" * 25_000)
        if arguments["pause"]:
            threading.Timer(0.05, ask, [id, arguments["n"]]).start()
        elif arguments["ask"]:
            ask(id, arguments["n"])
        else:
            finish(id, arguments["n"], "", arguments["size"])
    elif method is None:
        finish(asking.pop(id), id, message.get("result", {}).get("content", {}).get("name", "cancel"))
