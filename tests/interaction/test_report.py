"""What the admin listener reports: who uses each server, the verdict on it, and a refused reload."""

import json
import time

from tests.support.clients.legacy import LegacyClient
from tests.support.observe import fetch
from tests.support.waiting import advance, settle

DAY = 86400


async def report(site):
    return (await fetch(f"{site.admin}/report")).json()["servers"][0]


async def test_the_clients_that_are_counted_are_bounded_and_no_call_is_lost(site):
    site.add("a", era="modern")
    await site.start().legacy_client("a")
    for number in range(250):
        await site.client("a", name=str(number)).send("tools/list")
    server = await report(site)
    assert len(server["usage"]["clients"]) <= 202
    assert sum(each["count"] for each in server["usage"]["clients"]) == 251
    assert server["verdict"]["text"].startswith("needed by at least 1 legacy client")


async def test_a_legacy_client_is_counted_behind_another_bridge_and_while_it_only_pings(site, serve):
    site.add("a", era="modern")
    idle = await site.start().legacy_client("a", name="idle")
    await (await LegacyClient(serve("--url", site.url("a")).url, name="relayed").initialize()).call()
    await advance(5)
    before = time.time()
    await idle.send("ping")
    server = await report(site)
    assert server["verdict"]["text"].startswith("needed by 2 legacy clients")
    assert (
        next(each["last"] for each in server["usage"]["clients"] if each["program"]["name"] == "idle")
        >= before
    )


async def test_a_long_stop_is_no_quiet_time_and_a_second_bridge_leaves_the_counts_alone(site):
    site.add("a", {"era": "modern"}, era="modern")
    (directory := site.directory / "state" / "servers").mkdir(parents=True)
    (directory / "a.usage").write_text(
        json.dumps({"since": time.time() - 40 * DAY, "saved": time.time() - 15 * DAY})
    )
    await site.start(state_dir="state").client("a").call()
    assert (await report(site))["verdict"]["text"].startswith("too early to tell")
    site.start()
    await settle()
    assert site.daemon.events("usage counts will not be kept")
    assert (await report(site))["usage"]["clients"] == []
