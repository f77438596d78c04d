"""The bridge's own HTTP client, against a server that writes its responses byte for byte."""

import json
import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

from tests.support.waiting import eventually

SIZED = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
RESULT = {"resultType": "complete", "supportedVersions": ["2026-07-28"], "capabilities": {}, "content": []}


class Handler(StreamRequestHandler):
    def handle(self):
        server = self.server
        if not self.rfile.peek(1):
            return  # the health check only connects
        try:
            server.connections += 1
            self.converse(server)
        finally:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_WR)
            server.closed += 1

    def converse(self, server):
        while head := b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n")).lower():
            length = int(head.partition(b"content-length:")[2].split()[0])
            if length > 10**6:
                self.wfile.write(b"HTTP/1.1 413 \r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                return
            request = json.loads(self.rfile.read(length))
            body = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": RESULT}).encode()
            is_call = request["method"] == "tools/call"
            server.calls += is_call
            self.wfile.write(server.respond(body) if is_call else SIZED % (len(body), body))
            if is_call and server.hangs_up:
                return


class Server(ThreadingTCPServer):
    daemon_threads, hangs_up = True, False
    connections = closed = calls = 0

    def respond(self, body):
        return SIZED % (len(body), body)


@pytest.fixture
def server(site):
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_address[1]}/mcp"
        site.config["servers"]["a"] = {"url": url, "era": "modern"}
        server.client = site.start().client("a")
        yield server
        server.shutdown()


async def test_calls_share_a_connection_whatever_the_form_of_their_responses(server):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
    for server.respond in [
        lambda body: b"HTTP/1.1 100 Continue\r\n\r\n" + SIZED % (len(body), body),
        lambda body: SIZED.replace(b"\r", b"") % (len(body), body),
        lambda body: head + b"Content-Length: %d\r\n" % len(body) * 2 + b"\r\n" + body,
        lambda body: head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(body), body),
    ]:
        assert (await server.client.call()).result["content"] == []
    assert (server.calls, server.connections) == (4, 1)


async def test_a_connection_that_the_server_has_closed_in_silence_is_not_used_again(server):
    server.hangs_up = True
    for count in 1, 2, 3:
        assert (await server.client.call()).result["content"] == []
        await eventually(lambda count=count: server.closed == count)
    assert server.calls == 3


async def test_a_second_response_to_one_call_never_answers_the_next(server):
    stray = SIZED % (2, b"{}")
    server.respond = lambda body: SIZED % (len(body), body) + stray
    for _ in range(2):
        assert (await server.client.call()).result["content"] == []
    assert server.connections == 2


@pytest.mark.parametrize("cut", [-1, 20, 0])
async def test_a_response_that_is_cut_short_fails_its_call_once(server, cut):
    server.respond, server.hangs_up = lambda body: (SIZED % (len(body), body))[:cut], True
    assert (await server.client.call()).why == ("interrupted", "unknown")
    assert server.calls == 1


async def test_a_refusal_is_read_though_the_server_stopped_reading_the_request(server):
    failed = await server.client.call(["x" * 20_000_000])
    assert (failed.why, "HTTP 413" in failed.error["message"]) == (("upstream_error", "not_run"), True)
