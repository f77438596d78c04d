"""The demo's two calls: for each, the client that makes it and the words that explain it."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import httpx2

from bridge.cli.demo.story import Narration
from bridge.protocol.framing import EventReader
from bridge.protocol.revisions import CLIENT_CAPABILITIES, NEWEST_MODERN, PROTOCOL_VERSION

_ANSWER = {"action": "accept", "content": {"name": "world"}}


class Act(NamedTuple):
    """One of the demo's calls."""

    client: Callable[[httpx2.AsyncClient, str], Awaitable[None]]  # makes the call, at a bridge's URL
    title: str  # with blanks for the revisions that the two sides turn out to speak
    narration: Narration


async def _modern_client(http: httpx2.AsyncClient, url: str) -> None:
    async def call(id: int, **retry: object) -> dict[str, Any]:
        meta = {PROTOCOL_VERSION: NEWEST_MODERN.name, CLIENT_CAPABILITIES: {"elicitation": {}}}
        params = {"name": "greet", **retry, "_meta": meta}
        request = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
        headers = {
            "Accept": "application/json",
            "MCP-Protocol-Version": NEWEST_MODERN.name,
            "Mcp-Method": "tools/call",
            "Mcp-Name": "greet",
        }
        return dict((await http.post(url, json=request, headers=headers)).json().get("result", {}))

    if "inputRequests" in (asked := await call(1)):
        answers = dict.fromkeys(asked["inputRequests"], _ANSWER)
        await call(2, inputResponses=answers, requestState=asked["requestState"])


async def _legacy_client(http: httpx2.AsyncClient, url: str) -> None:
    def request(**message: object) -> httpx2.Request:
        return http.build_request("POST", url, json={"jsonrpc": "2.0", **message})

    client = {"name": "demo", "version": "1.0"}
    params = {"protocolVersion": "2025-06-18", "capabilities": {"elicitation": {}}, "clientInfo": client}
    response = await http.send(request(id=1, method="initialize", params=params))
    http.headers["Mcp-Session-Id"] = response.headers.get("Mcp-Session-Id", "")
    await http.send(request(method="notifications/initialized"))

    response = await http.send(request(id=2, method="tools/call", params={"name": "greet"}), stream=True)
    reader = EventReader(2**20)
    async for chunk in response.aiter_bytes():
        for event in reader.feed(chunk):
            assert isinstance(event.data, bytes)
            if "method" in (message := json.loads(event.data)):
                await http.send(request(id=message["id"], result=_ANSWER))


TO_LEGACY = Act(
    _modern_client,
    "1. A modern client ({client}) calls a tool of a legacy server ({server})",
    {
        ("client", "call"): "A modern client just calls. The server expects a handshake first, so the bridge "
        "shakes hands.",
        ("server", "question"): "The tool has a question, but a modern client takes no requests. So the "
        "bridge returns the question as a result, input_required, and keeps the tool waiting.",
        ("client", "retry"): "The client calls again, with the answer. The requestState leads the bridge to "
        "the waiting tool, which gets only the answer and carries on. It has run just once.",
    },
)
TO_MODERN = Act(
    _legacy_client,
    "2. The reverse: a legacy client ({client}) calls a tool of a modern server ({server})",
    {
        ("client", "setup"): "This client wants a handshake and this server has none, so the bridge answers "
        "for the server.",
        ("server", "input_required"): "A legacy client has never heard of input_required, so the bridge asks "
        "it with a request.",
        ("client", "answer"): "The bridge turns the answer into the retry that the server expects. The "
        "client sees one call.",
    },
)
