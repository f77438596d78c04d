"""A feature is one middleware. This one forbids a tool."""

import pytest

from tests.support.clients.modern import accept, elicit

MIDDLEWARE = """
from bridge.core.interface import Wrapper
from bridge.protocol.jsonrpc import INVALID_PARAMS, ProtocolError
from bridge.protocol.raw_json import read


class Forbid(Wrapper):
    async def call(self, call, peer):
        if call.method == "tools/call" and read(call.params, "name", str) != "run":
            raise ProtocolError(INVALID_PARAMS, "Forbidden tool")
        return await self.inner.call(call, peer)
"""
LISTING = """
from bridge.routing.forbid import Forbid

Server.middleware = lambda server, listed=Server.middleware: [*listed(server), Forbid]
"""


@pytest.fixture(autouse=True)
def forbid(source):
    source.append("routing/forbid.py", MIDDLEWARE)
    source.append("routing/server.py", LISTING)


async def test_a_middleware_sees_every_pairings_calls_and_passes_the_rest_on(extended_rig, era, client_era):
    it = extended_rig(era=era)
    client = await it.connect(client_era)
    assert (await client.call(name="erase")).error["message"] == "Forbidden tool"
    assert it.runs == 0
    assert (await client.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
    assert [call["outcome"] for call in it.daemon.events("call") if call.get("name") == "erase"] == ["error"]


async def test_a_middleware_sees_the_calls_on_a_handle_and_not_the_tools_that_open_and_close_it(extended_rig):
    it = extended_rig("--sessions", "handles")
    handle = (await it.send("tools/call", {"name": "open_session"})).result["structuredContent"]
    assert (await it.send("tools/call", {"name": "run", "arguments": handle})).report
    assert (await it.send("tools/call", {"name": "erase", "arguments": handle})).error[
        "message"
    ] == "Forbidden tool"
    closed = await it.send("tools/call", {"name": "close_session", "arguments": handle})
    assert closed.result["content"][0]["text"] == "The session has ended."
