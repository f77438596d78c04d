"""A daemon that serves reads nothing more that pip could replace. bridge/cli/preload.py sees to that."""

import gzip
import json
import signal
import socket
import ssl
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

import brotli
import jwt
import pytest
import trustme
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa

from tests.support.clients.modern import accept, elicit
from tests.support.clients.sse import sse_client
from tests.support.observe import fetch
from tests.support.puppet import sockets
from tests.support.sign_in.issuer import add_protected
from tests.support.sign_in.steps import TOKENS, sign_in, step, token
from tests.support.waiting import eventually, gather

REFUSED = "refused the new configuration"


class Watcher:
    """A bridge that is started with `env` is not forked, and runs watcher/sitecustomize.py."""

    def __init__(self, path):
        self._path = path
        self.env = {"PYTHONPATH": str(Path(__file__).with_name("watcher")), "LATE_READS": str(path)}

    def take_imports(self):
        """The packages from which it has imported so far. `check` then looks only at what follows."""
        lines = self._path.read_text().splitlines()
        self._path.write_text("serving\n")
        return {line.split()[1].partition(".")[0] for line in lines if line.startswith("import ")}

    def check(self):
        lines = self._path.read_text().splitlines()
        assert lines == ["serving"], "import these in bridge/cli/preload.py:\n" + "\n".join(lines)


@pytest.fixture
def watcher(tmp_path):
    return Watcher(tmp_path / "late-reads")


@pytest.fixture
def nowhere():
    """An address that refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def collector():
    class Handler(sockets.Handler):
        def do_POST(self):
            self.server.has_spans = bool(self.rfile.read(int(self.headers["content-length"])))
            self.answer(200)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.has_spans = False
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def compressing(encoding, compress):
    class Handler(sockets.Handler):
        def answer(self, status, body="", **headers):
            data = compress(body.encode())
            super().answer(status, **headers, content_encoding=encoding, content_length=len(data))
            self.wfile.write(data)

    return Handler


def add_url_servers(site):
    """Add a server for each way to reach one."""
    site.add("modern-url", over="http", era="modern")
    site.add("legacy-url", over="http")
    site.add("sse", over="http", sse=True)
    for encoding, compress in ("gzip", gzip.compress), ("br", brotli.compress):
        server = site.add(encoding, over="http", era="modern", json=True).http
        server.RequestHandlerClass = compressing(encoding, compress)
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(site.directory / "ca.pem")
    secure = site.add("tls", {"ca_file": "ca.pem"}, over="http").http
    secure.get_request = lambda: (context.wrap_socket(secure.socket.accept()[0], server_side=True), None)
    site.config["servers"]["tls"]["url"] = secure.url.replace("http:", "https:")


def signed_tokens(issuer, audience):
    """Publish a key of each kind, and return a token for each way to sign."""
    rsa_key = rsa.generate_private_key(65537, 2048)
    keys = [
        ("RS256", rsa_key),
        ("PS256", rsa_key),
        ("ES384", ec.generate_private_key(ec.SECP384R1())),
        ("EdDSA", ed25519.Ed25519PrivateKey.generate()),
        ("EdDSA", ed448.Ed448PrivateKey.generate()),
    ]
    claims = {"iss": issuer.url, "aud": audience, "sub": "ada", "exp": time.time() + 600}
    public = [
        jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), as_dict=True) | {"kid": str(id)}
        for id, (name, key) in enumerate(keys)
    ]
    issuer.broken = 200, json.dumps({"keys": public})
    return [jwt.encode(claims, key, name, {"kid": str(id)}) for id, (name, key) in enumerate(keys)]


async def use(site, server):
    modern, legacy = site.client(server), await site.legacy_client(server)
    assert (await modern.call()).report
    assert (await legacy.call()).report


async def test_a_plain_daemon_that_gains_every_feature_by_reloads(site, issuer, watcher, nowhere):
    site.add("legacy")
    proxies = {"http_proxy": f"http://{nowhere}", "https_proxy": f"socks5h://{nowhere}", "no_proxy": ""}
    site.start(env=watcher.env | proxies, state_dir="state")
    client = site.client("legacy")
    assert (await client.answer(await client.call(elicit()), accept())).report
    async with sse_client(site.url("legacy")) as old_client:
        assert (await old_client.call()).report

    (site.directory / "modern.env").write_text("NAME='value'\n")
    site.add("modern", {"env_file": "modern.env"}, era="modern")
    add_url_servers(site)
    working = list(site.config["servers"])
    for scheme in "http", "https":  # through each proxy
        site.config["servers"][scheme] = {"url": f"{scheme}://bücher.invalid/mcp"}
    assert (await site.reload())["event"] == "reloaded"
    await gather(*(use(site, server) for server in working))
    for server in "http", "https":
        assert "through the proxy" in (await site.client(server).call()).error["message"]

    for path, status in ("/healthz", 200), ("/readyz", 200), ("/servers/tls/healthz", 200), ("/other", 404):
        assert (await site.get(path)).status_code == status
    for path, status in ("/", 200), ("/status", 200), ("/report", 200), ("/metrics", 200), ("/other", 404):
        assert (await fetch(site.admin + path)).status_code == status
    assert (await fetch(site.admin, "POST")).status_code == 405
    assert (await fetch(f"{site.admin}/metrics", headers={"accept": "application/openmetrics-text"})).text

    tokens = signed_tokens(issuer, site.url("modern-url"))
    site.config["auth"] = {"jwt": {"issuer": issuer.url, "jwks_url": issuer.jwks_url}}
    assert (await site.reload())["event"] == "reloaded"
    for signed in tokens:
        assert (await site.client("modern-url", signed).call()).report
        forged = f"{signed[:-10]}{'B' if signed[-10] == 'A' else 'A'}{signed[-9:]}"
        assert (await site.client("modern-url", forged).call()).status == 401
    assert (await site.get("/.well-known/oauth-protected-resource/servers/modern/mcp")).is_success

    del site.config["auth"]
    client_file = json.dumps({"mcpServers": {"legacy": site.puppets[0].table}})
    assert (await site.reload(f"{client_file} // a comment"))["event"] == "reloaded"
    assert (await site.reload("[servers"))["event"] == REFUSED
    assert "Traceback" not in site.daemon.log
    site.daemon.was_sabotaged = True
    site.path.write_text('[servers.a]\ncommand = "true"\nenv_file = "raises.env"')
    site.daemon.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "Traceback" in site.daemon.log)

    await site.drain()
    assert await site.exited() == 0
    watcher.check()


@pytest.mark.parametrize("at", ["start", "reload"])
async def test_the_oauth_library_is_loaded_whole_with_the_settings_that_need_it(site, issuer, watcher, at):
    site.add("legacy")
    if at == "reload":
        site.start(env=watcher.env, state_dir="state", auth=TOKENS)
    grant = {"token_url": f"{issuer.url}/token", "client_id": "id", "client_secret": "secret"}
    site.add("granted", {"oauth": grant}, over="http")
    guard = add_protected(site, keys={"sign_in": "caller"})
    if at == "reload":
        assert (await site.reload())["event"] == "reloaded"
        assert watcher.take_imports() == {"authlib", "cryptography", "joserfc"}
    else:
        site.start(env=watcher.env, state_dir="state", auth=TOKENS)

    await sign_in(site, "ada")
    guard.issuer.expire()
    for server in "granted", "a":
        assert (await site.client(server, token("ada")).call()).report
    assert "revoked" in (await step(site, "ada", "logout"))["message"]
    watcher.check()


async def test_a_replica_with_a_directory_and_tracing(fleet, collector, watcher):
    fleet.add("a")
    directory = fleet.start_directory()
    watched = fleet.start_one(watcher.env, tracing={"endpoint": f"http://127.0.0.1:{collector.server_port}"})
    del fleet.config["tracing"]
    fleet.write()
    fleet.launch(1)

    for owner, forwarder in (watched, fleet.at(1)), (fleet.at(1), watched):
        asked = await owner.client("a").call(elicit())
        assert (await forwarder.client("a").answer(asked, accept())).report
    assert (await (await watched.legacy_client("a")).delete()).status == 200
    directory.kill()
    await eventually(lambda: watched.daemon.events("lost the directory"))

    await watched.drain()
    assert await watched.exited() == 0
    assert collector.has_spans
    watcher.check()
