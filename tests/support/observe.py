"""What a bridge says of itself, in its log and on its admin listener."""

import json
from collections import Counter

import httpx2
import trio

from tests.support.waiting import eventually


def events_in(log, names):
    lines = [json.loads(line) for line in log.split("\n")[:-1] if line.startswith("{")]
    return [line for line in lines if line["event"] in names]


def check_logs(daemons):
    """Show the end of each log beside a failure. The bridge contains its own bugs, so they show only here."""
    for daemon in daemons:
        print(daemon.log[-8000:])
        if getattr(daemon, "was_sabotaged", False):
            continue
        assert "Traceback" not in daemon.log, "the bridge logged a traceback"
        assert not daemon.events("internal error"), "the bridge logged an internal error"


async def fetch(url, method="GET", **options):
    async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
        return await http.request(method, url, **options)


async def metrics(daemon):
    """Return each sample, by its name less the prefix and its labels as they are written."""
    lines = (await fetch(f"{daemon.admin}/metrics")).text.splitlines()
    samples = [line.rpartition(" ") for line in lines if not line.startswith("#")]
    assert all(name.startswith("mcp_bridge_") for name, _, _ in samples)
    return {name.removeprefix("mcp_bridge_"): float(value) for name, _, value in samples}


async def memory_in_use(daemon):
    """Return the bytes of the messages in flight, by use. What is only kept is left out."""
    samples = (await metrics(daemon)).items()
    used = {name.split('"')[1]: size for name, size in samples if size and name.startswith("memory_bytes")}
    return {use: size for use, size in used.items() if use != "kept"}


async def state_losses(daemon):
    """Return the losses of state by cause, on which the metrics and the log must agree."""
    samples = (await metrics(daemon)).items()
    counted = {name.split('"')[1]: n for name, n in samples if n and name.startswith("state_losses_total")}
    assert counted == Counter(event["cause"] for event in daemon.events("a session's state was lost"))
    return counted


async def server_status(daemon, name):
    assert daemon.admin, "this bridge needs --admin-listen"
    servers = (await fetch(f"{daemon.admin}/status")).json()["servers"]
    return {server["name"]: server for server in servers}[name]


async def until_status(daemon, name, expected):
    status = {}

    async def matches():
        status.update(await server_status(daemon, name))
        return all(status[key] == value for key, value in expected.items())

    try:
        await eventually(matches)
    except trio.TooSlowError:
        raise AssertionError(f"the bridge never reported {expected}; its last report was {status}") from None
    return status
