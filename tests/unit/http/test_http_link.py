"""When a link to a server's URL keeps its connection."""

import httpx2
import pytest
import trio
import trio.testing

from bridge.upstream.transports import http_link
from tests.support.waiting import advance

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


@pytest.fixture
async def server_ends(monkeypatch):
    """The server's end of each connection that has been made."""
    ends = []

    async def connect(*_):
        ours, theirs = trio.socket.socketpair()
        ends.append(theirs)
        return trio.SocketStream(ours)

    monkeypatch.setattr(http_link, "connect", connect)
    yield ends
    for end in ends:
        end.close()


async def get(link, server_ends, url, response=OK):
    async def answer():
        await trio.testing.wait_all_tasks_blocked()
        await server_ends[-1].recv(1000)
        await server_ends[-1].send(response)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer)
        return await link.handle_async_request(httpx2.Request("GET", url))


@pytest.mark.parametrize(
    ("url", "pause", "connections"),
    [("http://a.example/other", 3, 1), ("http://a.example/mcp", 5, 2), ("http://a.example:81/mcp", 0, 2)],
)
async def test_a_connection_is_used_again_only_soon_and_for_its_origin(
    server_ends, autojump_clock, url, pause, connections
):
    async with http_link.new_link(None, None, None) as link:
        for each in "http://a.example/mcp", url:
            assert await (await get(link, server_ends, each)).aread() == b"hi"
            await advance(pause)
    assert len(server_ends) == connections


async def test_closing_a_response_before_its_end_closes_its_connection(server_ends):
    async with http_link.new_link(None, None, None) as link:
        await (await get(link, server_ends, "http://a.example/mcp", OK[:-1])).aclose()
        assert server_ends[0].is_readable()
        assert await server_ends[0].recv(1) == b""
