"""Has a bridge issue one token of each kind, and fill its state directory and the replicas' directory."""

import time

from tests.compatibility.workspace import call

QUESTION_ARGUMENTS = {"city": "Zürich", "days": [1, 2.5]}  # a `requestState` holds a digest of these
_SINCE = "mcp-bridge:1:since"


async def _session_id(bridge, server, deleted=False):
    client = await bridge.legacy(server).initialize()
    assert (await call(client, "echo")).result
    if deleted:
        assert (await client.delete()).status == 200
    return client.session


async def _request_state(bridge, server):
    return (await call(bridge.modern(server), "ask", QUESTION_ARGUMENTS)).result["requestState"]


async def _handle(bridge):
    return (await call(bridge.modern("handles"), "begin")).result["structuredContent"]["handle"]


async def by_one_bridge(workspace):
    """Return the tokens, and the time at which they are all valid. The bridge has stopped by then."""
    workspace.listen("modern", "modern.sock")
    bridge = workspace.serve("bridge.toml")
    legacy = await bridge.legacy("remote").initialize()
    tokens = {
        "live session": await _session_id(bridge, "legacy"),
        "deleted session": await _session_id(bridge, "legacy", deleted=True),
        "stateful session": await _session_id(bridge, "sticky"),
        "session with a task": legacy.session,
        "legacy client's task": (await call(legacy, "job", task={})).result["task"]["taskId"],
        "parked call": await _request_state(bridge, "legacy"),
        "hosted task": (await call(bridge.modern("legacy"), "job")).result["taskId"],
        "server's task": (await call(bridge.modern("remote"), "job")).result["taskId"],
        "handle": await _handle(bridge),
        "cursor": (await bridge.modern("rollout").send("prompts/list")).result["nextCursor"],
    }
    for server in "modern", "remote", "rollout":
        tokens[f"round of {server}"] = await _request_state(bridge, server)
    assert (await call(bridge.modern("rollout", caller="bob"), "echo")).result  # on the current side
    async with bridge.sse("legacy"):  # which usage counts as a feature
        pass
    assert bridge.stop() == 0
    return {"now": time.time(), "tokens": tokens}


async def by_a_replica(workspace):
    """Return a replica's tokens and directory entries, and a second replica that has forwarded to it."""
    async with workspace.start_directory() as directory:
        # The directory has been in use for long, so that a first claim need not wait.
        await directory.set(_SINCE, 0)
        workspace.env["ADVERTISE"] = "unix:first.sock"
        bridge = workspace.serve("fleet.toml")
        tokens = {
            "live session": await _session_id(bridge, "legacy"),
            "deleted session": await _session_id(bridge, "legacy", deleted=True),
            "parked call": await _request_state(bridge, "legacy"),
            "hosted task": (await call(bridge.modern("legacy"), "job")).result["taskId"],
            "handle": await _handle(bridge),
        }
        async with bridge.sse("legacy") as endpoint:
            tokens["HTTP+SSE session"] = endpoint.partition("?sessionId=")[2]
        client = await bridge.legacy("legacy").initialize()
        async with client.stream(client.request("tools/call", {"name": "ask"})) as receive:
            tokens["session with a question"], tokens["question"] = client.session, (await receive())["id"]
        for server in "single", "sticky":
            assert (await call(bridge.modern(server), "echo")).result
        entries = {key: await directory.get(key) for key in sorted(await directory.keys("*"))}
        entries.pop(_SINCE, None)
        assert bridge.stop() == 0

    second = second_replica(workspace)
    tokens["hop"] = (await call(second.legacy("legacy", tokens["live session"]), "echo")).result["hop"]
    return {"now": time.time(), "tokens": tokens, "directory": entries}, second


def second_replica(workspace):
    """Start a replica, and a stand-in at the first one's address that echoes the hop header."""
    workspace.listen("replica", "first.sock")
    workspace.env["ADVERTISE"] = "unix:second.sock"
    return workspace.serve("fleet.toml")
