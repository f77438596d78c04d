"""A bare legacy client of Streamable HTTP."""

import json
from contextlib import asynccontextmanager

from tests.support.clients.modern import EVERYTHING, Client, Reply, messages


async def connect(era, url, **options):
    """Return a client of either era, ready to call."""
    return Client(url, **options) if era == "modern" else await LegacyClient(url, **options).initialize()


class LegacyClient(Client):
    era = "legacy"

    def __init__(self, url, capabilities=EVERYTHING, revision="2025-11-25", headers=None, name="old-client"):
        super().__init__(url, capabilities, headers)
        self.revision, self.session = revision, None
        self.info = {"name": name, "version": "1"}

    def request(self, method, params=None, meta=None):
        params = (params or {}) | ({"_meta": meta} if meta else {})
        return {"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params}

    def headers(self, request, changes=None):
        legacy = {
            "mcp-protocol-version": None,
            "mcp-method": None,
            "mcp-name": None,
            "mcp-session-id": self.session,
        }
        return super().headers({}, legacy | (changes or {}))

    def greeting(self):
        params = {
            "protocolVersion": self.revision,
            "capabilities": self.capabilities,
            "clientInfo": self.info,
        }
        return self.request("initialize", params)

    async def initialize(self):
        self.opening = await self.post(self.greeting())
        assert self.opening.result
        self.session = self.opening.headers["mcp-session-id"]
        assert (await self.tell("notifications/initialized")).status == 202
        return self

    async def tell(self, method, **params):
        return await self.post({"jsonrpc": "2.0", "method": method, "params": params})

    async def respond(self, question, answer):
        """An answer with a `code` is sent as an error."""
        self.asked.append(question)
        response = {"jsonrpc": "2.0", "id": question["id"], "error" if "code" in answer else "result": answer}
        assert (await self.post(response)).status == 202

    async def complete(self, request, answer_to):
        seen = []
        async with self.open(request) as response:
            if "json" in response.headers["content-type"]:
                return Reply(
                    request, response.status_code, response.headers, (await response.aread()).decode()
                )
            async with messages(response) as receive:
                while message := await receive():
                    if "method" in message and "id" in message:
                        await self.respond(message, await answer_to(message))
                    else:
                        seen.append(f"data: {json.dumps(message)}\n")
            return Reply(request, response.status_code, response.headers, "".join(seen))

    @asynccontextmanager
    async def stream(self, request=None, last_event_id=None):
        """The stream of a request, or else of a GET. Yields `receive`, with the `last_id` that it saw."""
        method, content = ("POST", None) if request else ("GET", b"")
        async with self.open(request, {"last-event-id": last_event_id}, content, method) as response:
            assert response.status_code == 200
            async with messages(response) as receive:
                yield receive

    async def delete(self):
        return await self.post({}, content=b"", method="DELETE")
