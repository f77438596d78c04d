"""How the bridge connects to a URL: directly, or through the proxy that the environment names."""

import os
import socket
import ssl
import sys
import threading
from contextlib import suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest
import trustme

from tests.support.waiting import background, eventually

HOST = "server.invalid"  # which only the proxy can reach
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/net/tcp")


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class ProxyHandler(StreamRequestHandler):
    """Speaks SOCKS 5 or HTTP, and connects every client to the port `target` on loopback."""

    rbufsize = 0

    def handle(self):
        proxy, start = self.server, self.connection.recv(7, socket.MSG_PEEK)
        if proxy.target is None:
            return
        if start.startswith(b"\5"):
            self.connection.recv(3)
            self.wfile.write(b"\5\0")
            proxy.asked.append(self.connection.recv(300))
            self.wfile.write(b"\5\0\0\1" + bytes(6))
        elif start == b"CONNECT":
            proxy.asked.append(b"".join(iter(self.rfile.readline, b"\r\n")))
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            proxy.asked.append(self.connection.recv(300, socket.MSG_PEEK))
        with socket.create_connection(("127.0.0.1", proxy.target)) as server:
            threading.Thread(target=copy, args=[server, self.connection], daemon=True).start()
            copy(self.connection, server)


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.daemon_threads, server.target, server.asked = True, None, []
        server.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def keep_alive_timers(port):
    """For each connection to a loopback port, the seconds to its next keep-alive probe, or None."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    timers = [row[5].split(":") for row in rows if row[2:4] == [f"0100007F:{port:04X}", "01"]]
    return [int(ticks, 16) / os.sysconf("SC_CLK_TCK") if kind == "02" else None for kind, ticks in timers]


async def call_and_check_keep_alive(site, it, port):
    async with background(site.client("a").call(["gate", "end"])) as replies:
        await it.reached("end")
        await eventually(lambda: (found := keep_alive_timers(port)) and all(t and t <= 30 for t in found))
        it.open("end")
        assert (await eventually(lambda: replies))[0].report


@needs_linux
async def test_a_connection_to_a_server_has_tcp_keep_alive(site):
    it = site.add("a", over="http")
    await call_and_check_keep_alive(site.start(), it, it.http.server_port)


@needs_linux
@pytest.mark.parametrize(
    ("scheme", "variable", "prefix"),
    [("http", "HTTP_PROXY", ""), ("https", "https_proxy", "user:pw@"), ("http", "ALL_PROXY", "socks5h://")],
)
async def test_a_server_is_reached_through_a_proxy_with_keep_alive(site, proxy, scheme, variable, prefix):
    it = site.add("a", {"url": f"{scheme}://{HOST}/mcp"}, over="http")
    proxy.target = it.http.server_port
    if scheme == "https":
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(HOST).configure_cert(context)
        authority.cert_pem.write_to_path(site.directory / "ca.pem")
        site.config["servers"]["a"]["ca_file"] = "ca.pem"
        it.http.get_request = lambda: (
            context.wrap_socket(it.http.socket.accept()[0], server_side=True),
            None,
        )
    site.start(env={variable: f"{prefix}127.0.0.1:{proxy.port}"})
    await call_and_check_keep_alive(site, it, proxy.port)
    assert HOST.encode() in proxy.asked[0]
    assert (b"Basic dXNlcjpwdw==" in proxy.asked[0]) == ("@" in prefix)


async def test_a_proxy_that_does_not_speak_socks_is_named(site, proxy):
    site.config["servers"]["a"] = {"url": f"http://{HOST}/mcp"}
    site.start(env={"ALL_PROXY": f"socks5://127.0.0.1:{proxy.port}"})
    failed = await site.client("a").call()
    assert failed.why == ("unreachable", "not_run")
    assert "through the proxy in $ALL_PROXY" in failed.error["message"]


@pytest.mark.usefixtures("proxy")
async def test_an_unusable_proxy_is_named_by_check_by_the_log_and_to_the_client(site):
    site.config["servers"]["a"] = {"url": f"http://{HOST}/mcp"}
    site.start(env=(env := {"HTTP_PROXY": "ftp://user:hush@127.0.0.1"}))
    failed, checked = await site.client("a").call(), await site.run("check", "--config", site.path, **env)
    assert (failed.why, checked.returncode) == (("start_failed", "not_run"), 1)
    for text in failed.text, site.daemon.log, checked.stdout + checked.stderr:
        assert "$HTTP_PROXY must begin with" in text
        assert "hush" not in text
