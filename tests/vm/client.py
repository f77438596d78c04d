"""A modern client of the probe, on the standard library alone."""

import http.client
import itertools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tests.vm.machine import PATIENCE, say

PORT = 8750
ADMIN_PORT = 8751
TOKEN = "a" * 40
REVISION = "2026-07-28"


def fetch(port, path, body=None, headers=None):
    """Return the HTTP status and the text, on a new connection."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("POST" if body else "GET", path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def status(port=ADMIN_PORT):
    return json.loads(fetch(port, "/status")[1])


def request(tool, arguments=None, server="probe", port=PORT, token=TOKEN, **more):
    """Call a tool. Return the JSON-RPC reply, with the HTTP status added as `status`."""
    meta = {"protocolVersion": REVISION, "clientCapabilities": {"elicitation": {"form": {}}}}
    meta = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    params = {"name": tool, "arguments": arguments or {}, "_meta": meta, **more}
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": REVISION,
        "Mcp-Method": "tools/call",
        "Mcp-Name": tool,
        "Authorization": f"Bearer {token}",
    }
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    code, text = fetch(port, f"/servers/{server}/mcp", body, headers)
    text = (re.findall(r"^data: ?(\{.*)", text, re.MULTILINE) or [text])[-1]
    return {**(json.loads(text) if text.startswith("{") else {}), "status": code}


def text_of(reply):
    assert "content" in reply.get("result", {}), reply
    return reply["result"]["content"][0]["text"]


def call(tool, server="probe", port=PORT, **arguments):
    return text_of(request(tool, arguments, server, port))


def park(port=PORT):
    """Open a form, and return the result that `answer` needs."""
    reply = request("ask", port=port)
    assert "requestState" in reply.get("result", {}), reply
    return reply["result"]


def answer(form, port=PORT):
    """Answer "yes", and return the reply."""
    (key,) = form["inputRequests"]
    answers = {key: {"action": "accept", "content": {"word": "yes"}}}
    return request("ask", port=port, inputResponses=answers, requestState=form["requestState"])


def outcome(port=PORT):
    """Make a call. Return "ok", the HTTP status of an error, or the name of the exception."""
    try:
        reply = request("pid", port=port)
    except (OSError, http.client.HTTPException) as error:
        return type(error).__name__
    return "ok" if "result" in reply else reply["status"]


@contextmanager
def traffic(port=PORT):
    """Start a call every second, up to `PATIENCE` of them. At the end the yielded set has their outcomes."""
    done, calls, outcomes = threading.Event(), [], set()

    def timed():
        sent = time.monotonic()
        return outcome(port), time.monotonic() - sent

    def send():
        while len(calls) < PATIENCE and not done.wait(1):
            calls.append(pool.submit(timed))

    with ThreadPoolExecutor(100) as pool:
        sender = pool.submit(send)
        try:
            time.sleep(3)
            yield outcomes
            time.sleep(3)
        finally:
            done.set()
            sender.result()
    for name, run in itertools.groupby((each.result() for each in calls), lambda result: result[0]):
        durations = [duration for _, duration in run]
        outcomes.add(name)
        say(f"{len(durations)} calls: {name}, the slowest in {max(durations):.1f} s")
