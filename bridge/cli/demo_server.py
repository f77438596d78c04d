"""The demo's legacy server: revision 2025-06-18 on stdio, with one tool that asks a question.

It is run as a script, and uses only the standard library.
"""

import json
import sys
from typing import Any

TOOL = {
    "name": "greet",
    "description": "Asks for your name, then greets you.",
    "inputSchema": {"type": "object"},
}
FORM = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
RESULTS: dict[str, dict[str, Any]] = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "legacy-greeter", "version": "1.0"},
    },
    "ping": {},
    "tools/list": {"tools": [TOOL]},
}


def send(**members: object) -> None:
    print(json.dumps({"jsonrpc": "2.0", **members}), flush=True)


def greeting(answer: dict[str, Any]) -> dict[str, Any]:
    name = (answer.get("result", {}).get("content") or {}).get("name")
    text = f"Hello, {name}!" if name else "I did not get your name."
    return {"content": [{"type": "text", "text": text}], "isError": not name}


def main() -> None:
    calls: dict[str, object] = {}  # the id of the call that waits on each question
    for line in sys.stdin.buffer:
        message = json.loads(line)
        id, method = message.get("id"), message.get("method")
        if method is None:
            send(id=calls.pop(id), result=greeting(message))
        elif method in RESULTS:
            send(id=id, result=RESULTS[method])
        elif method == "tools/call" and message["params"]["name"] == TOOL["name"]:
            calls[f"ask-{id}"] = id
            question = {"message": "What is your name?", "requestedSchema": FORM}
            send(id=f"ask-{id}", method="elicitation/create", params=question)
        elif method == "tools/call":
            send(id=id, error={"code": -32602, "message": "Unknown tool"})
        elif id is not None:
            send(id=id, error={"code": -32601, "message": "Method not found"})


if __name__ == "__main__":
    main()
