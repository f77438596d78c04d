"""HTTP/1.1 itself, on bare sockets: each test is a way in which stock hypercorn fails."""

import json
import socket
from urllib.parse import urlsplit

import psutil
import pytest
import trio

from tests.support.observe import fetch
from tests.support.waiting import background, eventually, gather

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"


async def connect(it):
    return await trio.open_tcp_stream("127.0.0.1", urlsplit(it.daemon.url).port)


def wire(it, request, **changes):
    body = json.dumps(request).encode()
    headers = it.client.headers(request, {"host": "localhost", "content-length": len(body)} | changes)
    return (
        b"POST /mcp HTTP/1.1\r\n"
        + "".join(f"{k}: {v}\r\n" for k, v in headers.items()).encode()
        + b"\r\n"
        + body
    )


async def read_until(stream, text, count=1):
    data = b""
    while data.count(text) < count and (chunk := await stream.receive_some()):
        data += chunk
    return data


def descriptors(it):
    return psutil.Process(it.daemon.process.pid).num_fds()


async def descriptors_at_rest(it):
    """Count once the bridge has answered a request.

    It logs "serving" just before it duplicates its listening socket, so an earlier count may be one short.
    """
    async with await connect(it) as stream:
        await stream.send_all(b"GET /nothing HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"connection: close" not in (await read_until(stream, b"}")).lower()
        return descriptors(it) - 1  # for this connection


async def test_no_request_ends_the_process_and_none_is_upgraded(rig):
    it = rig()
    websocket = (
        b"Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a\r\n"
    )
    for request, status in [
        (
            HEALTH + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: \xff!\r\n\r\n",
            b"200",
        ),
        (HEALTH + websocket + b"Sec-WebSocket-Protocol: \xff\r\n\r\n", b"200"),
        (wire(it, it.client.call_request(), upgrade="h2c", connection="Upgrade"), b"200"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\4\1\5\0\0\0\1\4\2/\xff", b"4"),
        (b"GET /\xff HTTP/1.1\r\nHost: localhost\r\n\r\n", b"400"),
        (b"GET /%ff%00/healthz HTTP/1.1\r\nHost: \xff\r\n\r\n", b"404"),
        (b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n", b"404"),
        (b"\x16\3\1 not HTTP\r\n\r\n", b"400"),
        (HEALTH + b"Big: " + b"x" * 200_000, b"431"),
        (wire(it, {}, **{"content-length": None, "transfer-encoding": "chunked"}) + b"\r\n", b"400"),
    ]:
        async with await connect(it) as stream:
            await stream.send_all(request)
            assert (await read_until(stream, b"\r\n")).startswith(b"HTTP/1.1 " + status), request[:80]
    assert (await it.call()).report


async def test_a_target_in_absolute_form_is_served_and_its_host_counts_instead_of_the_header(site):
    site.add("a")
    client = site.start(allowed_hosts=["mcp.example"]).client("a")

    async def post(target, host):
        request = client.call_request()
        options = {"json": request, "headers": client.headers(request, {"host": host})}
        return (await fetch(client.url, "POST", extensions={"target": target}, **options)).status_code

    assert await post(b"http://mcp.example/mcp", "other.example") == 200
    assert await post(b"HTTPS://MCP.example:8443/servers/a/mcp/?a=b", "mcp.example") == 200
    assert await post(b"http://other.example/mcp", "mcp.example") == 403
    assert await post(b"http://other.example@mcp.example/mcp", "mcp.example") == 403
    assert await post(b"http:///mcp", "mcp.example") == 403
    assert await post(b"http://mcp.example?/mcp", "mcp.example") == 404
    assert (await site.get("/", extensions={"target": b"http://mcp.example/readyz"})).status_code == 200


async def test_a_reader_that_stalls_does_not_hold_up_shutdown(rig):
    it = rig("--drain-timeout", 1)
    async with await connect(it) as stream:
        await stream.send_all(wire(it, it.client.call_request(["big", 30_000_000, False])))
        assert (await stream.receive_some(15)) == b"HTTP/1.1 200 \r\n"
        assert (await it.call()).report
        it.daemon.process.terminate()
        assert it.daemon.process.wait(20) == 0


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, b"413"),
        ({"origin": "null"}, b"403"),
        ({"content-length": None, "transfer-encoding": "chunked"}, b"413"),
    ],
)
async def test_a_large_body_is_refused_unread_and_its_socket_freed(rig, changes, status):
    it = rig("--max-message-bytes", 100_000)
    before, size = await descriptors_at_rest(it), 8_000_000
    async with await connect(it) as stream:
        head = wire(it, {}, **{"content-length": size} | changes)[:-2]
        await stream.send_all(
            head + (b"%x\r\n" % size if "transfer-encoding" in changes else b"") + b"x" * size
        )
        response = await read_until(stream, b"never")
        assert response.startswith(b"HTTP/1.1 " + status)
        assert b"connection: close" in response.lower()
        await eventually(lambda: descriptors(it) == before)


async def test_a_closed_connection_frees_its_descriptor_at_once(rig):
    it = rig()
    before = await descriptors_at_rest(it)
    for _ in range(30):
        async with await connect(it) as stream:
            await stream.send_all(HEALTH + b"\r\n")
            await read_until(stream, b"ok")
    await eventually(lambda: descriptors(it) == before)


@pytest.mark.parametrize("after", [b"\r\n", HEALTH + b"\r\n"])
async def test_bytes_after_a_request_do_not_hide_a_disconnect(rig, after):
    it = rig()
    async with await connect(it) as stream:
        await stream.send_all(wire(it, it.client.call_request(["gate", "never"])) + after)
        await it.reached("never")
    await eventually(lambda: it.received("notifications/cancelled"))


async def test_one_connection_serves_pipelined_requests_in_order_despite_stray_line_ends(rig):
    it = rig()
    requests = [wire(it, it.client.call_request(["sleep", pause])) for pause in (0.1, 0, 0)]
    async with await connect(it) as stream:
        await stream.send_all(requests[0] + b"\r\n" + requests[1])
        data = await read_until(stream, b"serverInfo", 2)
        await stream.send_all(b"\r\n" + requests[2])
        data += await read_until(stream, b"serverInfo")
    assert 0 < data.index(b'"id":1,') < data.index(b'"id":2,') < data.index(b'"id":3,')


async def test_bytes_after_the_last_request_of_a_connection_do_not_cost_its_response(rig):
    it = rig()
    request = wire(it, it.client.call_request(["sleep", 0.1]), connection="close")
    for data in request, request.replace(b"HTTP/1.1", b"HTTP/1.0"):
        async with await connect(it) as stream:
            await stream.send_all(data + b"\r\n")
            assert (await read_until(stream, b"never")).startswith(b"HTTP/1.1 200")


async def test_a_client_that_expects_100_continue_gets_it(rig):
    it = rig()
    head, _, body = wire(it, it.client.call_request(), expect="100-continue").partition(b"\r\n\r\n")
    async with await connect(it) as stream:
        await stream.send_all(head + b"\r\n\r\n")
        assert (await read_until(stream, b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        await stream.send_all(body)
        assert (await read_until(stream, b"serverInfo")).startswith(b"HTTP/1.1 200")


async def drip(it):
    """Send a body that never stalls and never ends, until there is a response."""
    async with await connect(it) as stream:
        await stream.send_all(wire(it, {}, **{"content-length": 1000})[:-2])
        for _ in range(10):
            with trio.move_on_after(7):
                return await stream.receive_some()
            await stream.send_all(b" ")
    return b""


@pytest.mark.first
async def test_slow_starts_slow_tools_and_silent_streams_work_with_the_defaults(rig):
    """One test for all that takes over a minute, so that the waits overlap."""
    slow_start = rig(on={"initialize": [["sleep", 40]]})
    silent = rig(over="http")
    async with silent.client.listen(toolsListChanged=True) as receive, await connect(silent) as stalled:
        await receive()
        await stalled.send_all(wire(silent, silent.client.call_request())[:-5])
        async with background(gather(read_until(stalled, b"never"), drip(silent))) as dropped:
            started, slow = await gather(slow_start.call(), silent.call(["sleep", 70]))
        assert [response[:12] for response in dropped[0]] == [b"HTTP/1.1 408"] * 2
        assert started.report
        assert slow.report
        assert slow.text.count(": keep-alive") >= 3
        await silent.call(["announce", "notifications/tools/list_changed"])
        assert (await receive())["method"] == "notifications/tools/list_changed"
    assert sum(request.command == "GET" for request in silent.http.requests) == 1


async def test_an_inherited_socket_gets_a_long_backlog_and_stays_from_children(rig, serve):
    it = rig()
    with socket.create_server(("127.0.0.1", 0), backlog=1) as inherited:
        number, port = inherited.fileno(), inherited.getsockname()[1]
        it.attach(serve(*it.target, listen=f"fd://{number}", pass_fds=[number]))
    child = psutil.Process(int((await it.call()).report["session"]))
    assert child.net_connections() == []
    bridge = psutil.Process(it.daemon.process.pid)
    bridge.suspend()
    try:
        for _ in range(120):  # the kernel alone must hold these
            socket.create_connection(("127.0.0.1", port), timeout=10).close()
    finally:
        bridge.resume()


@pytest.mark.parametrize("pause", [0, 0.001, 0.1])
async def test_a_body_may_come_apart_from_its_head_on_a_connection_of_mixed_responses(rig, pause):
    it = rig()
    async with await connect(it) as stream:
        for step in ["sleep", 0], ["progress", 1], ["sleep", 0]:
            request = it.client.call_request(step)
            request["params"]["_meta"]["progressToken"] = 7
            data = wire(it, request)
            for piece in data[:-30], data[-30:-10], data[-10:]:
                await stream.send_all(piece)
                await trio.sleep(pause)
            streams = step[0] == "progress"
            response = await read_until(stream, b"\r\n0\r\n\r\n" if streams else b"serverInfo")
            assert response.startswith(b"HTTP/1.1 200")
            assert b'"id":%d,"result"' % request["id"] in response
            assert (b"notifications/progress" in response) == streams


async def test_a_request_that_arrives_while_another_runs_is_answered_after_it(rig):
    it = rig()
    async with await connect(it) as stream:
        await stream.send_all(wire(it, it.client.call_request(["gate", "first"])))
        await it.reached("first")
        await stream.send_all(wire(it, it.client.call_request()))
        it.open("first")
        data = await read_until(stream, b"serverInfo", 2)
    assert 0 < data.index(b'"id":1,') < data.index(b'"id":2,')
    assert len(it.received("tools/call")) == 2


async def test_a_post_to_a_health_route_is_refused_and_leaves_its_connection_usable(rig):
    async with await connect(rig()) as stream:
        await stream.send_all(b"POST /healthz HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}")
        assert (await read_until(stream, b"</p>")).startswith(b"HTTP/1.1 405")
        await stream.send_all(HEALTH + b"\r\n")
        assert b"HTTP/1.1 200" in await read_until(stream, b"}")
