"""The findings and usage counts that a release stored are all still known.

The tests of tokens cover the rest of the state directory: the secret, and the ended sessions.
"""

import trio

from tests.compatibility.workspace import call
from tests.support.real.daemon import wait_for


def _counts(server):
    """A server's usage in `/report`, with each side's counts under the side's name in place of its key."""
    usage = server["usage"]
    return usage | {"sides": {side["side"]: usage["sides"].get(side["key"]) for side in server["sides"]}}


def _within(now, then):
    """`now`, less the fields that were added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: _within(now[key], then[key]) for key in now.keys() & then.keys()}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(_within, now, then))
    return now


def test_each_servers_era_is_known_before_its_first_call(workspace):
    workspace.restore("bridge.json")
    servers = workspace.serve("bridge.toml").servers("/status")
    eras = {name: servers[name]["era"] for name in ("legacy", "modern", "remote", "different")}
    assert eras == {"legacy": "legacy", "modern": "modern", "remote": "modern", "different": None}


async def test_a_server_that_was_found_to_ask_questions_gets_a_session_for_each_call(workspace):
    workspace.restore("bridge.json")
    bridge = workspace.serve("bridge.toml")

    def has_two_sessions():
        return bridge.servers("/status")["legacy"]["sessions"] == 2

    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(call, bridge.modern("legacy"), "hang")
        await trio.to_thread.run_sync(wait_for, has_two_sessions, "a session for each call")
        nursery.cancel_scope.cancel()


async def test_the_report_gives_each_side_its_stored_counts_and_adds_to_them(workspace):
    then = workspace.restore("bridge.json")["report"]
    bridge = workspace.serve("bridge.toml")
    now = bridge.servers("/report")
    for name, server in then.items():
        assert _within(_counts(now[name]), _counts(server)) == _counts(server), name

    assert (await call(bridge.modern("rollout"), "echo")).result
    sides = _counts(bridge.servers("/report")["rollout"])["sides"]
    assert {side: counts["count"] for side, counts in sides.items()} == {"current": 1, "next": 2 + 1}


def test_each_side_has_the_key_under_which_an_older_replica_reports_it(workspace):
    def keys(servers):
        return {(name, side["side"]): side["key"] for name in servers for side in servers[name]["sides"]}

    then = workspace.restore("bridge.json")["report"]
    assert keys(workspace.serve("bridge.toml").servers("/report")) == keys(then)
