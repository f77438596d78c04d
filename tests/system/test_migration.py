"""The whole path from a client's file to not needing the bridge, and the commands that guide it."""

import json
import time
import tomllib

import pytest
import trio

from tests.support.clients.modern import LIST_ROOTS, ROOTS, SAMPLE, SAMPLED, accept, elicit
from tests.support.clients.tasks import offering
from tests.support.site import Site
from tests.support.waiting import eventually

DAY = 86400


async def report(site, *more):
    done = await site.run("report", "--json", "--admin", site.admin, *more)
    return json.loads(done.stdout)["servers"][0]


async def test_a_whole_migration_fails_no_call_and_changes_the_verdict(site):
    old, new = site.puppet(prompts=[]), site.puppet(era="modern", over="http", prompts=[])
    (path := site.directory / "mcp.json").write_text(json.dumps({"mcpServers": {"a": old.table}}))
    site.config |= tomllib.loads((await site.run("import", path)).stdout)
    site.config["servers"]["a"]["interactive"] = True
    site.start()
    modern, legacy = (
        site.client("a", name="new-agent"),
        [await site.legacy_client("a", name=name) for name in ("ide", "bot")],
    )
    served, working = [], {modern, *legacy}

    async def work(client):
        for _ in range(5000):
            if client is modern:
                done = await client.answer(await client.call(elicit()), accept())
            else:
                done = await client.converse(elicit(), answers=[accept()])
            served.append((client, done.report["session"] == "modern"))
            if client not in working:
                return
            await trio.sleep(0.01)

    async def step(percent):
        """The sides that each client was served by, once the change had taken effect."""
        site.config["servers"]["a"]["next"] = new.table | {"percent": percent}
        await site.reload()
        start = len(served)
        await eventually(
            lambda: all([each for each, _ in served[start:]].count(client) >= 4 for client in working)
        )
        return {
            side
            for client in working
            for side in [side for each, side in served[start:] if each is client][1:]
        }

    async def verdict(*more):
        return (await report(site, *more))["verdict"]["text"]

    async with trio.open_nursery() as nursery:
        for client in working:
            nursery.start_soon(work, client)
        assert await step(0) == {False}
        assert await verdict() == "needed: the server is legacy"
        assert (
            "Changes that break callers:\n  none"
            in (await site.run("diff", "--config", site.path, "a")).stdout
        )
        await step(10)
        assert await verdict() == "needed: the server is legacy for 90% of calls"
        assert [await step(100), await step(0), await step(100)] == [{True}, {False}, {True}]
        assert (await verdict()).startswith("needed by 2 legacy clients, last seen ")
        working -= set(legacy)
        await trio.sleep(2.5)
        assert (await verdict("--quiet-days", 2 / DAY)).endswith("seconds: clients can connect directly")
        working.clear()
    usage = (await report(site))["usage"]
    assert [side["errors"] for side in usage["sides"].values()] == [0, 0]
    assert old.runs == sum(not on_next for _, on_next in served)


async def test_the_report_names_clients_and_the_retiring_features_that_were_really_used(site):
    site.add("a", {"roots": "client"}, **offering("legacy"))
    site.add("b", over="http", sse=True)
    client = await site.start().legacy_client("a", name="ide", revision="2025-06-18")
    await site.client("a", capabilities={}).call(SAMPLE)
    assert (await report(site))["usage"]["features"] == {}
    await client.converse(
        SAMPLE, LIST_ROOTS, ["notify", "notifications/message", {"level": "info"}], answers=[SAMPLED, ROOTS]
    )
    await client.call(name="job")
    await site.client("b").call()
    first, second = (await site.run("report", "--admin", site.admin)).stdout.split("\n\nb (")
    rows = [line.split()[:4] for line in first.splitlines()]
    assert ["ide", "1", "2025-06-18", "3"] in rows
    assert ["(unnamed)", "-", "2026-07-28", "1"] in rows
    assert [row[0] for row in rows[-4:]] == ["experimental", "logging", "roots", "sampling"]
    assert "HTTP+SSE" in second


async def test_counts_outlast_a_restart_and_add_up_across_replicas(site, serve, tmp_path):
    site.add("a", era="modern")
    await site.start(state_dir="state").client("a", name="agent").call()
    site.daemon.stop()
    await site.start().client("a", name="agent").call()
    (tmp_path / "other").mkdir()
    other = Site(serve, tmp_path / "other")
    other.config["servers"] = site.config["servers"]
    await other.start().client("a", name="agent").call()
    assert (await report(site))["verdict"]["text"].startswith("too early to tell: no translation for ")

    await other.legacy_client("a")
    merged = await report(
        site, "--admin", other.admin, "--admin", site.admin.replace("127.0.0.1", "localhost")
    )
    assert {each["program"]["name"]: each["count"] for each in merged["usage"]["clients"]} == {
        "agent": 3,
        "old-client": 1,
    }
    assert merged["verdict"]["text"].startswith("needed by 1 legacy client,")
    other.daemon.stop()
    partial = await site.run("report", "--quiet-days", 1 / DAY, "--admin", site.admin, "--admin", other.admin)
    assert (partial.returncode, "undecided: 1 replica gave no report" in partial.stdout) == (1, True)
    assert f"{other.admin} could not be reached" in partial.stderr


async def test_a_stored_file_of_format_1_gives_verdicts_in_days_and_an_unknown_one_is_left_alone(site):
    now, directory = time.time(), site.directory / "state" / "servers"
    directory.mkdir(parents=True)
    for name, days in ("quiet", 15), ("used", 3):
        site.add(name, {"era": "modern"})
        last = {"count": 9, "last": now - days * DAY}
        clients = [last | {"program": {"name": "ide", "version": "1", "revision": "2025-06-18"}}]
        clients.append(
            {"count": 1, "last": now, "program": {"name": "new", "version": "2", "revision": "2026-07-28"}}
        )
        (directory / f"{name}.usage").write_text(
            json.dumps({"version": 1, "since": now - 40 * DAY, "clients": clients, "translated": last})
        )
    site.add("future")
    (directory / "future.usage").write_text(future := '{"version": 2, "since": 0}')
    await site.start(state_dir="state").client("future").call()
    text = (await site.run("report", "--admin", site.admin)).stdout
    assert "quiet (modern): no translation for 15 days: clients can connect directly" in text
    assert "10 calls in the 40 days since" in text
    weekday = time.strftime("%A", time.localtime(now - 3 * DAY))
    assert f"used (modern): needed by 1 legacy client, last seen on {weekday}" in text
    site.daemon.stop()
    assert (directory / "future.usage").read_text() == future


async def test_status_shows_health_sessions_and_waiting_calls(site):
    site.add("a", {"interactive": True, "sessions": "sticky"})
    site.config["servers"]["b"] = {"command": "no-such-command"}
    site.start(auth={"tokens": {"ada": "ada"}}, admin_allow=["ada"])
    client = site.client("a", "ada")
    await client.call(elicit())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.call)
        refused, done = (
            await site.run("status", "--admin", site.admin),
            await site.run("status", "--admin", site.admin, MCP_BRIDGE_TOKEN="ada"),
        )
        nursery.cancel_scope.cancel()
    assert (refused.returncode, "Set $MCP_BRIDGE_TOKEN" in refused.stderr) == (1, True)
    assert done.returncode == 1
    assert [line.split()[:7] for line in done.stdout.splitlines()] == [
        ["SERVER", "HEALTH", "ERA", "SESSIONS", "RUNNING", "QUEUED", "PARKED"],
        ["a", "ok", "legacy", "1", "0", "1", "1"],
        ["b", "down", "(start_failed)", "-", "0", "0", "0"],
    ]


@pytest.mark.parametrize("command", ["status", "report"])
async def test_a_command_that_the_admin_listener_refuses_says_what_to_check(site, command):
    site.add("a")
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}}, admin_allow=["ada"])
    for address, token, status, hint in [
        (site.admin, "", 401, "Set $MCP_BRIDGE_TOKEN."),
        (site.admin, "wrong", 401, "It refused $MCP_BRIDGE_TOKEN."),
        (site.admin, "bob", 403, "Is this caller in admin_allow, and this host name in allowed_hosts?"),
        (site.root, "ada", 404, "Is that a running bridge's admin_listen?"),
    ]:
        done = await site.run(command, "--admin", address, MCP_BRIDGE_TOKEN=token)
        assert done.returncode == 1
        assert done.stderr.startswith(f"mcp-bridge: {address} ")
        assert f"HTTP {status}" in done.stderr
        assert done.stderr.endswith(f". {hint}\n")
