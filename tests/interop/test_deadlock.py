"""A real Python SDK server answers nothing while a synchronous tool runs, be that slow or deadlocked."""

from pathlib import Path

from tests.support.clients.modern import Client
from tests.support.real import cache
from tests.support.real.daemon import alive

SERVER = Path(__file__).parent / "peers/python/blocking_server.py"


async def test_a_deadlocked_process_is_replaced_and_a_slow_one_is_not(site):
    table = {"command": str(cache.python_with("mcp", "1.30.0")), "args": [str(SERVER)], "sessions": "single"}
    site.config["servers"]["a"] = table
    client = Client(site.start().url("a"), capabilities={})

    def call(name, **arguments):
        return client.send("tools/call", {"name": name, "arguments": arguments})

    async def pid():
        return int((await call("work", seconds=0)).result["content"][0]["text"])

    async def set_timeout(seconds):
        table["call_timeout"] = seconds
        await site.reload()

    async def pid_after_timeout(name, **arguments):
        await set_timeout(0.3)
        assert (await call(name, **arguments)).why == ("timeout", "unknown")
        await set_timeout(60)
        return await pid()

    first = await pid()
    assert await pid_after_timeout("work", seconds=0.6) == first
    assert await pid_after_timeout("deadlock") != first
    assert not alive(first)
    assert len(site.daemon.events("replaced a session that had hung")) == 1
