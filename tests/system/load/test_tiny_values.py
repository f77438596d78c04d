"""A message of millions of tiny values takes a few times its size, not the fifty that decoding it would."""

import resource
import sys

import psutil
import pytest

from tests.benchmarks.tiny_values import ASK, CALL, SERVER, SHAPES, VALUE, filled
from tests.support.clients.modern import accept

SIZE = 10_000_000


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
async def test_under_a_memory_cap_messages_of_tiny_values_are_served_or_refused(site):
    script = site.directory / "script"
    args = [str(SERVER), "legacy", str(script)]
    site.config["servers"]["a"] = {"command": sys.executable, "args": args, "era": "legacy"}
    client = site.start().client("a")
    assert (await client.send("tools/call", CALL)).result
    bridge = psutil.Process(site.daemon.process.pid)
    bridge.rlimit(resource.RLIMIT_DATA, (bridge.memory_info().data + 15 * SIZE,) * 2)

    async def send(params, value):
        request = client.request("tools/call", params)
        return await client.post(request, content=filled(request, value))

    params, arrays = ASK | {"arguments": {"a": VALUE}}, SHAPES["arrays"](SIZE)
    asked = await send(params, arrays)
    retry = {
        "requestState": asked.result["requestState"],
        "inputResponses": dict.fromkeys(asked.questions, accept()),
    }
    assert (await send(params | retry, arrays)).result["content"] == []
    assert (await send(CALL | {"arguments": {"a": VALUE}}, SHAPES["escapes"](SIZE))).result

    script.write_bytes(b'{"jsonrpc":"2.0","id":$ID,"result":{"tools":%s}}' % arrays)
    assert (await client.send("tools/list")).why == ("too_large", "unknown")
    script.write_bytes(b'{"jsonrpc":"2.0","id":$ID,"result":%s}' % SHAPES["keys"](SIZE))
    assert (await client.send("tools/call", CALL)).why == ("too_large", "unknown")
