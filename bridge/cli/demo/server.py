"""The demo's server, on stdio, with one tool that asks a question.

It is run as a script, with its era as the argument, and uses only the standard library.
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
QUESTION = {
    "method": "elicitation/create",
    "params": {"message": "What is your name?", "requestedSchema": FORM},
}
NOT_FOUND = {"code": -32601, "message": "Method not found"}

LEGACY_RESULTS: dict[str, dict[str, Any]] = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "legacy-greeter", "version": "1.0"},
    },
    "ping": {},
    "tools/list": {"tools": [TOOL]},
}
CACHEABLE = {"resultType": "complete", "ttlMs": 0, "cacheScope": "public"}
MODERN_RESULTS: dict[str, dict[str, Any]] = {
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **CACHEABLE},
    "tools/list": {"tools": [TOOL], **CACHEABLE},
}


def send(**members: object) -> None:
    print(json.dumps({"jsonrpc": "2.0", **members}), flush=True)


def greet(answer: dict[str, Any]) -> dict[str, Any]:
    name = (answer.get("content") or {}).get("name")
    text = f"Hello, {name}!" if name else "I did not get your name."
    return {"content": [{"type": "text", "text": text}], "isError": not name}


def main(modern: bool) -> None:
    results = MODERN_RESULTS if modern else LEGACY_RESULTS
    calls: dict[str, object] = {}  # the id of the call that waits on each question
    for line in sys.stdin.buffer:
        message = json.loads(line)
        id, method, params = message.get("id"), message.get("method"), message.get("params", {})
        if id is None:
            continue
        if method is None:
            send(id=calls.pop(id), result=greet(message.get("result", {})))
        elif method in results:
            send(id=id, result=results[method])
        elif method != "tools/call":
            send(id=id, error=NOT_FOUND)
        elif params.get("name") != TOOL["name"]:
            send(id=id, error={"code": -32602, "message": "Unknown tool"})
        elif not modern:
            calls[f"ask-{id}"] = id
            send(id=f"ask-{id}", **QUESTION)
        elif answer := params.get("inputResponses", {}).get("name"):
            send(id=id, result={"resultType": "complete", **greet(answer)})
        else:
            send(id=id, result={"resultType": "input_required", "inputRequests": {"name": QUESTION}})


if __name__ == "__main__":
    main(modern=sys.argv[1] == "modern")
