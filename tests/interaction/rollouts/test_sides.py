"""Each side of a rollout runs with its own settings."""

import pytest

from tests.support.clients.tasks import offering
from tests.support.waiting import advance


def roll_out(site, current, following, **options):
    """`ada` is on `next`, and `bob` on the current side."""
    old, new = site.add("a", current, **options), site.puppet(**options)
    site.config["servers"]["a"]["next"] = new.table | following | {"callers": ["ada"]}
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    return old, new


@pytest.mark.parametrize("method", ["tools/list", "server/discover"])
@pytest.mark.parametrize(("current", "following"), [(30, 0), (0, 45)])
async def test_a_list_advertises_the_ttl_of_its_own_side(site, method, current, following):
    roll_out(site, {"list_ttl": current}, {"list_ttl": following})
    for caller, seconds in ("ada", following), ("bob", current):
        assert (await site.client("a", caller).send(method)).result["ttlMs"] == seconds * 1000


@pytest.mark.parametrize(("sticky", "pooled"), [("ada", "bob"), ("bob", "ada")], ids=["next", "current"])
async def test_a_legacy_client_learns_of_lost_state_only_on_the_sticky_side(site, sticky, pooled):
    modes = {sticky: {"sessions": "sticky"}, pooled: {"sessions": "pooled"}}
    roll_out(site, modes["bob"], modes["ada"])
    for caller, status in (sticky, 404), (pooled, 200):
        client = await site.legacy_client("a", caller)
        assert (await client.call(["exit"])).why == ("server_exited", "unknown")
        assert (await client.call()).status == status


async def test_a_legacy_client_that_was_moved_to_a_sticky_side_learns_of_lost_state(site):
    roll_out(site, {}, {"sessions": "sticky"})
    client = await site.legacy_client("a", "bob")
    site.config["servers"]["a"]["next"]["percent"] = 100
    await site.reload()
    assert (await client.call(["exit"])).why == ("server_exited", "unknown")
    assert (await client.call()).status == 404


async def test_a_sticky_nexts_session_id_ends_with_the_bridge(site):
    site.config["state_dir"] = "state"
    roll_out(site, {}, {"sessions": "sticky"})
    clients = [await site.legacy_client("a", caller) for caller in ("ada", "bob")]
    await site.daemon.stop()
    site.start()
    for client, status in zip(clients, (404, 200), strict=True):
        client.url = site.url("a")
        assert (await client.call()).status == status


@pytest.mark.parametrize(("patient", "hasty"), [("ada", "bob"), ("bob", "ada")], ids=["next", "current"])
async def test_a_client_session_is_idle_by_the_timeout_of_its_own_side(site, patient, hasty):
    keys = {patient: {"idle_timeout": 600}, hasty: {"idle_timeout": 60}}
    roll_out(site, keys["bob"] | {"sessions": "sticky"}, keys["ada"])
    clients = {caller: await site.legacy_client("a", caller) for caller in (patient, hasty)}
    for client in clients.values():
        # A subscription keeps the upstream session open, so only the front can end it.
        assert (await client.send("resources/subscribe", {"uri": "file:///a"})).result == {}
    session = (await clients[patient].call()).report["session"]
    await advance(120)
    assert (await clients[patient].call()).report["session"] == session
    assert (await clients[hasty].call()).status == 404


async def test_a_legacy_client_is_offered_hosted_tasks_only_on_the_single_side(site):
    options = offering("legacy")
    own = options["capabilities"]["tasks"] | {"x-own": {}}
    options["capabilities"] = options["capabilities"] | {"tasks": own}
    roll_out(site, {}, {"sessions": "single"}, **options)
    for caller, sees_the_servers_own in ("ada", False), ("bob", True):
        offered = (await site.legacy_client("a", caller)).opening.result["capabilities"]["tasks"]
        assert ("x-own" in offered) == sees_the_servers_own


async def test_the_tool_that_opens_a_handle_names_the_idle_timeout_of_its_own_side(site):
    roll_out(site, {"sessions": "handles", "idle_timeout": 600}, {"idle_timeout": 45})
    for caller, timeout in ("ada", "45 seconds"), ("bob", "10 minutes"):
        [opening, *_] = (await site.client("a", caller).send("tools/list")).result["tools"]
        assert f"ends after {timeout} " in opening["description"]


async def test_a_reload_that_raises_idle_timeout_applies_to_open_client_sessions(site):
    site.add("a", {"idle_timeout": 30}, era="modern")
    client = await site.start().legacy_client("a")
    assert (await client.send("resources/subscribe", {"uri": "a://b"})).result == {}
    site.config["servers"]["a"]["idle_timeout"] = 900
    await site.reload()
    await advance(120)
    async with client.stream() as receive:
        updated, last = "notifications/resources/updated", "notifications/prompts/list_changed"
        await site.client("a").call(
            ["announce", updated, {"uri": "a://b"}], ["announce", last, {"last": True}]
        )
        heard = [await receive()]
        while "last" not in heard[-1].get("params", {}):
            heard.append(await receive())
    assert updated in [message["method"] for message in heard]
