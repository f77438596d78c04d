"""A bare legacy client of HTTP+SSE."""

import json
from contextlib import asynccontextmanager
from urllib.parse import urljoin

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import Reply, messages


class SseClient(LegacyClient):
    """`post` waits for the next reply on the stream. Its `url` is the endpoint that the stream named."""

    receive = None

    async def submit(self, request):
        """Send a request, and leave its reply on the stream."""
        accepted = await super().post(request)
        assert accepted.status == 202
        return accepted

    async def post(self, request):
        accepted, notes = await self.submit(request), []
        while "id" not in (message := await self.receive()):
            notes.append(message)
        return Reply(request, 200, accepted.headers, json.dumps(message), notes)


@asynccontextmanager
async def sse_client(url):
    """Yield an initialized client of the server whose Streamable HTTP endpoint is `url`."""
    client = SseClient(url.removesuffix("mcp") + "sse", revision="2024-11-05")
    async with client.open({}, content=b"", method="GET") as response:
        lines = response.aiter_lines()
        assert await anext(lines) == "event: endpoint"
        client.url = urljoin(url, (await anext(lines)).removeprefix("data: "))
        response.aiter_lines = lambda: lines
        async with messages(response) as client.receive:
            assert (await client.post(client.greeting())).result
            yield client
