"""Makes the bridge the client in one of the conformance suite's scenarios: `conformance_driver.py URL`.

It uses all that the server offers, through `mcp-bridge stdio --url URL`. It speaks the era that the
scenario does not, so that what the suite checks is the bridge's own work.
"""

import itertools
import json
import os
import subprocess
import sys

MODERN = "2026-07-28"
CAPABILITIES = {"elicitation": {}, "sampling": {}, "roots": {}}
INFO = {"name": "driver", "version": "1"}
SAMPLES = {"string": "text", "number": 2, "integer": 2, "boolean": True}

modern = os.environ["MCP_CONFORMANCE_PROTOCOL_VERSION"] != MODERN
context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
ids = itertools.count()


def fill(schema):
    return {
        name: field.get("default", SAMPLES.get(field.get("type")))
        for name, field in schema.get("properties", {}).items()
    }


def accept(question):
    return {"action": "accept", "content": fill(question["params"]["requestedSchema"])}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), file=bridge.stdin, flush=True)


def request(method, **params):
    if modern:
        envelope = {"protocolVersion": MODERN, "clientCapabilities": CAPABILITIES, "clientInfo": INFO}
        params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in envelope.items()}
    send(id=next(ids), method=method, params=params)
    while "method" in (message := json.loads(bridge.stdout.readline())):
        if "id" in message:
            send(id=message["id"], result=accept(message))
    if "error" in message:
        sys.exit(f"{method} failed: {message['error']}")
    result = message["result"]
    if result.get("resultType") != "input_required":
        return result
    answers = {key: accept(question) for key, question in result["inputRequests"].items()}
    return request(method, **params | {"inputResponses": answers, "requestState": result["requestState"]})


def use_everything():
    if modern:
        greeting = request("server/discover")
    else:
        greeting = request(
            "initialize", protocolVersion="2025-11-25", capabilities=CAPABILITIES, clientInfo=INFO
        )
        send(method="notifications/initialized")

    def listed(kind):
        return request(f"{kind}/list")[kind] if kind in greeting["capabilities"] else []

    calls = [{"name": tool["name"], "arguments": fill(tool["inputSchema"])} for tool in listed("tools")]
    if os.environ["MCP_CONFORMANCE_SCENARIO"] == "json-schema-ref-no-deref":
        return  # Its server lists a tool, but serves no calls.
    for call in context.get("toolCalls", calls):
        request("tools/call", **call)
    for resource in listed("resources"):
        request("resources/read", uri=resource["uri"])
    for prompt in listed("prompts"):
        request("prompts/get", name=prompt["name"])


command = [sys.executable, "-m", "bridge", "stdio", "--url", sys.argv[1]]
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as bridge:
    use_everything()
sys.exit(bridge.returncode)
