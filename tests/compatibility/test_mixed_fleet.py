"""A replica of this version and one of a release understand each other."""

import base64
import hashlib
import hmac

import msgspec
import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from bridge.core.tokens import Sealer
from tests.compatibility import issued, surface
from tests.compatibility.workspace import call
from tests.support.clients.modern import accept

# What each recorded token was sealed for.
PURPOSES = {
    "live session": "Mcp-Session-Id",
    "deleted session": "Mcp-Session-Id",
    "stateful session": "Mcp-Session-Id",
    "session with a task": "Mcp-Session-Id",
    "session with a question": "Mcp-Session-Id",
    "parked call": "requestState",
    "round of modern": "requestState",
    "round of remote": "requestState",
    "round of rollout": "requestState",
    "hosted task": "taskId legacy alice",
    "server's task": "taskId remote alice",
    "legacy client's task": "taskId remote alice",
    "handle": "handle handles alice",
    "cursor": "mcp-bridge:",
    "HTTP+SSE session": "id",
    "question": "id",
    "hop": "hop",
}


@pytest.fixture
def recording(workspace):
    return workspace.restore("fleet.json")


@pytest.fixture
async def replica(workspace, recording):
    """A replica whose directory holds the release's entries. A stand-in is at the older replica's address."""
    async with workspace.start_directory() as directory:
        await directory.mset(recording["directory"])
    return issued.second_replica(workspace)


async def test_what_an_older_replica_holds_is_forwarded_to_it(replica, recording):
    tokens, modern = recording["tokens"], replica.modern("legacy")
    over_sse = replica.legacy("legacy")
    over_sse.url = f"{replica.root}/servers/legacy/sse?sessionId={tokens['HTTP+SSE session']}"
    # An answer goes to the replica that asked. This client session is the new replica's own.
    answering = await replica.legacy("legacy").initialize()
    replies = {
        "client session": await call(replica.legacy("legacy", tokens["live session"]), "echo"),
        "HTTP+SSE session": await call(over_sse, "echo"),
        "question": await answering.post({"jsonrpc": "2.0", "id": tokens["question"], "result": accept()}),
        "parked call": await call(
            modern, "ask", issued.QUESTION_ARGUMENTS, requestState=tokens["parked call"]
        ),
        "task": await modern.send("tasks/get", {"taskId": tokens["hosted task"]}),
        "handle": await call(replica.modern("handles"), "echo", {"handle": tokens["handle"]}),
        "claim to a single session": await call(replica.modern("single"), "echo"),
        "claim to a sticky session": await call(replica.modern("sticky"), "echo"),
    }
    assert {kind: reply.text for kind, reply in replies.items() if '"hop"' not in reply.text} == {}
    assert sorted(set(recording["metrics"]) - set(surface.forward_metrics(replica))) == []


async def test_an_older_replicas_forwarded_request_is_served_unless_it_deleted_the_session(
    replica, recording
):
    tokens = recording["tokens"]

    async def forwarded(kind):
        client = replica.legacy("legacy", tokens[kind])
        client.extra_headers["mcp-bridge-hop"] = tokens["hop"]
        return await call(client, "echo")

    served = await forwarded("live session")
    assert served.result["structuredContent"]["name"] == "echo"
    assert "mcp-bridge-hop" in served.headers  # by which the older replica knows that it reached a bridge
    assert (await forwarded("deleted session")).status == 404


def secret_of(release):
    [secret] = [line for line in (release / "state/secret").read_bytes().splitlines() if line[:1] != b"#"]
    return secret


def claims(release, purpose, token):
    """Open a token as format 1 prescribes. The bridge's own code would change along with the format."""
    secret = secret_of(release)
    data = base64.urlsafe_b64decode(token.removeprefix("mcp-bridge:") + "==")
    assert data[:4] == b"\x01" + hmac.digest(secret, b"label", "sha256")[:3]
    key = hmac.digest(secret, data[:22] + purpose.encode(), "sha256")
    return msgspec.msgpack.decode(AESGCM(key).decrypt(bytes(12), data[22:], None))


def reads_as(new, old):
    """Whether claims have the older ones' types in the same places. A release ignores any further ones."""
    if type(new) is not type(old):
        return False
    if isinstance(old, list):
        return len(new) >= len(old) and all(map(reads_as, new, old))
    if isinstance(old, dict):
        return all(key in new and reads_as(new[key], old[key]) for key in old)
    if isinstance(old, bytes):  # digests and nonces
        return len(new) == len(old)
    # Times and serial numbers differ between runs. Text and flags do not, since the scenario is the same.
    return new == old if isinstance(old, str | bool) else True


def assert_readable(release, new_tokens, old_tokens):
    for kind, token in old_tokens.items():
        new, old = (claims(release, PURPOSES[kind], each) for each in (new_tokens[kind], token))
        assert reads_as(new, old), (kind, new, old)


async def test_an_older_replica_can_read_this_versions_tokens(release, workspace):
    old = workspace.restore("bridge.json")
    assert_readable(release, (await issued.by_one_bridge(workspace))["tokens"], old["tokens"])


async def test_an_older_replica_can_read_this_versions_hop_header_and_directory(
    release, workspace, recording
):
    new, _ = await issued.by_a_replica(workspace)
    assert_readable(release, new["tokens"], recording["tokens"])

    nonce = claims(release, "Mcp-Session-Id", new["tokens"]["deleted session"])[0]
    assert f"mcp-bridge:1:ended:{nonce.hex()}" in new["directory"]
    held = [key for key in recording["directory"] if ":claim:" in key]
    assert held
    for key in held:
        run, token = new["directory"][key].split(" ")
        assert claims(release, "directory", token)[:2] == [bytes.fromhex(run), "unix:first.sock"]


async def test_a_request_state_for_a_large_call_works_in_both_directions(release, workspace):
    """Release 0.1.0 decodes all of a call to bind a `requestState` to it. This version may not."""
    old = claims(release, "requestState", workspace.restore("bridge.json")["tokens"]["round of modern"])
    client = workspace.serve("bridge.toml").modern("modern")
    many_values, long_text = {"z": [{"b": 1, "a": "é"}] * 40_000}, {"text": "é😀\n" * 50_000}

    async def assert_opens(token, arguments):
        reply = await call(client, "ask", arguments, requestState=token, inputResponses={"name": accept()})
        assert reply.result["structuredContent"]["requestState"] == "the server's state"

    for arguments in many_values, long_text:
        bound = ["modern", "alice", "tools/call", {"name": "ask", "arguments": arguments}]
        old[4] = hashlib.sha256(msgspec.json.encode(bound, order="sorted")).digest()
        await assert_opens(Sealer([secret_of(release)]).seal("requestState", old), arguments)

    token = (await call(client, "ask", many_values)).result["requestState"]
    assert claims(release, "requestState", token)[3] == "legacy"  # so an older replica forwards it unchecked
    await assert_opens(token, many_values)
