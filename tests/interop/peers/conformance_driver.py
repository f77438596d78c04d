"""Makes the bridge the client in one of the conformance suite's scenarios: `conformance_driver.py URL`.

It uses all that the server offers, through `mcp-bridge stdio --url URL`. It speaks the era that the
scenario does not, so that what the suite checks is the bridge's own work.
"""

import itertools
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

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


def client_flags():
    """What a user would have been told of the client to sign in with."""
    if "client_id" in context:
        os.environ["MCP_BRIDGE_CLIENT_SECRET"] = context["client_secret"]
        return ["--client-id", context["client_id"]]
    if os.environ["MCP_CONFORMANCE_SCENARIO"] == "auth/basic-cimd":  # it compares this, and never fetches it
        return ["--client-metadata-url", "https://conformance-test.local/client-metadata.json"]
    return []


browser = [sys.executable, "-I", "-S", str(Path(__file__).with_name("consenting_browser.py")), "%s"]
os.environ["BROWSER"] = shlex.join(browser)
command = [sys.executable, "-m", "bridge", "stdio", "--url", sys.argv[1], *client_flags()]
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as bridge:
    use_everything()
sys.exit(bridge.returncode)
