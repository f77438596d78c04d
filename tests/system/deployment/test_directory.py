"""The fleet's directory on a real Redis: over TLS, and through a failover."""

import signal
import socket

import pytest
import trustme

from tests.support.real.daemon import run
from tests.support.real.programs import free_port
from tests.support.waiting import eventually

LOST, FOUND = "lost the directory", "found the directory again"


def tell(port, command):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(command.encode() + b"\r\n")
        return connection.recv(4096).decode()


@pytest.mark.parametrize(
    ("host", "trusted_by", "query", "refusal"),
    [
        ("127.0.0.1", "ca_file", "", None),
        ("127.0.0.1", "system", "", None),
        ("127.0.0.1", "system beside ca_file", "", None),
        ("127.0.0.1", None, "ssl_ca_certs={ca}", None),
        ("127.0.0.1", "ca_file", "ssl_certfile={own}&ssl_keyfile={own}", None),
        ("127.0.0.1", None, "", "self-signed"),
        ("other.example", "ca_file", "", "mismatch"),
        ("other.example", "system", "", "mismatch"),
        ("other.example", None, "ssl_ca_certs={ca}", "mismatch"),
        ("other.example", "ca_file", "ssl_check_hostname=false", None),
        ("other.example", None, "ssl_cert_reqs=none", None),
    ],
)
async def test_the_password_goes_only_to_a_trusted_certificate_for_that_host(
    fleet, host, trusted_by, query, refusal
):
    ca, other, own = (str(fleet.directory / name) for name in ("ca.pem", "other.pem", "own.pem"))
    (authority := trustme.CA()).cert_pem.write_to_path(ca)
    trustme.CA().cert_pem.write_to_path(other)
    authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(own)
    port, plain_port = free_port(), free_port()
    options = f"--port {plain_port} --tls-port {port} --user bridge on >hush ~* +@all".split()
    options += ["--tls-cert-file", own, "--tls-key-file", own, "--tls-ca-cert-file", ca]
    fleet.run_redis(port, *options, "--tls-auth-clients", "yes" if "certfile" in query else "no")
    ca_file = {"ca_file": ca, "system beside ca_file": other}.get(trusted_by)
    fleet.config["fleet"] |= {"ca_file": ca_file} if ca_file else {}
    fleet.config["fleet"]["directory"] = (
        f"rediss://bridge:hush@127.0.0.1:{port}?{query.format(ca=ca, own=own)}"
    )
    fleet.add("a")
    replica = fleet.start_one({"SSL_CERT_FILE": ca if "system" in str(trusted_by) else other})
    if refusal:
        [lost] = await eventually(lambda: replica.daemon.events(LOST))
        assert refusal in lost["why"]
        assert "cmdstat_hello" not in tell(plain_port, "INFO commandstats")
    else:
        await eventually(lambda: tell(plain_port, "EXISTS mcp-bridge:1:since") == ":1\r\n")
        assert "user=bridge" in tell(plain_port, "CLIENT LIST")
    assert "hush" not in replica.daemon.log


@pytest.mark.parametrize(
    ("query", "advice"), [("ssl_certfile=missing.pem", "cannot load"), ("connect_timeout=soon", "an option")]
)
def test_an_option_that_cannot_be_used_is_a_named_mistake(fleet, query, advice):
    fleet.add("a")
    fleet.config["fleet"]["directory"] = f"rediss://127.0.0.1:{free_port()}?{query}"
    done = run("serve", "--config", fleet.write(), env={"PORT": str(fleet.ports[0])})
    assert done.returncode == 2
    assert f"fleet.directory: {advice}" in done.stderr


@pytest.mark.first
@pytest.mark.parametrize("old_node", ["demoted", "silent", "dead"])
async def test_after_a_failover_behind_one_address_the_new_node_is_used_and_no_state_is_lost(fleet, old_node):
    old, new, address = free_port(), free_port(), fleet.directory / "address"

    def lead_to(port):
        """A link to a Unix socket stands in for a DNS name or a virtual IP address."""
        (link := fleet.directory / "link").symlink_to(f"{port}.sock")
        link.replace(address)

    process, _ = (fleet.run_redis(n, "--port", str(n), "--unixsocket", f"{n}.sock") for n in (old, new))
    lead_to(old)
    fleet.config["fleet"]["directory"] = f"unix://{address}"
    puppet = fleet.add("a", {"sessions": "single"})
    replica = fleet.start_one()
    session = (await replica.client("a").call()).report["session"]

    if old_node == "demoted":
        assert tell(old, f"REPLICAOF 127.0.0.1 {new}") == "+OK\r\n"
    else:
        process.send_signal(signal.SIGSTOP if old_node == "silent" else signal.SIGKILL)
    await eventually(lambda: replica.daemon.events(LOST))
    lead_to(new)
    await eventually(lambda: replica.daemon.events(FOUND))
    assert tell(new, "EXISTS mcp-bridge:1:claim:a:single") == ":1\r\n"
    assert (await replica.client("a").call()).report["session"] == session
    assert len(puppet.pids) == 1
