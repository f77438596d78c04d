"""Real signals to a real bridge. tests/interaction/operations/ has the details of reloading and draining."""

import trio


async def test_a_drain_waits_for_a_slow_reader(site):
    site.add("a")
    client = site.start(drain_timeout=600).client("a")
    async with client.open(client.call_request(["big", 20_000_000, False])) as response:
        await site.drain()
        await trio.sleep(3)
        assert len(await response.aread()) > 20_000_000
    assert await site.exited() == 0
