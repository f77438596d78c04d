"""What the admin listener reports: who uses each server, the verdict on it, and a refused reload."""

import html
import json
import time

import pytest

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


@pytest.mark.parametrize(
    ("current_is_reached", "which"), [(True, "next"), (False, "the server")], ids=["next", "both sides"]
)
async def test_there_is_no_verdict_until_each_side_that_takes_calls_has_been_reached(
    site, current_is_reached, which
):
    async def verdict():
        found = (await report(site))["verdict"]
        return found["state"], found["text"]

    site.add("a", era="modern")
    site.start()
    if current_is_reached:
        assert (await site.client("a").call()).report
    site.config["servers"]["a"]["next"] = {"url": "http://127.0.0.1:1/mcp", "percent": 50}
    await site.reload()
    assert await verdict() == ("undecided", f"undecided: {which} has not been reached yet")
    site.config["servers"]["a"]["next"]["percent"] = 0
    await site.reload()
    assert (await site.client("a").call()).report
    assert (await verdict())[1].startswith("too early to tell")


async def test_the_page_says_why_a_reload_was_refused_until_one_succeeds(site):
    async def page():
        return (await fetch(site.admin)).text.partition("<script")[0]

    site.add("a")
    site.start()
    assert "reload" not in await page()
    why = (await site.reload('[servers."<b>"]\ncommand = "a"'))["why"]
    assert "<b>" in why
    assert f"The latest reload was refused: {why}</p>" in html.unescape(await page())
    assert "<b>" not in (await page()).partition("The latest reload")[2].partition("</p>")[0]
    assert (await fetch(f"{site.admin}/status")).json()["refused_reload"] == why
    await site.reload()
    assert "reload" not in await page()


async def test_a_server_of_both_eras_is_shown_so_and_needs_no_translation(site):
    site.add("a", {"era": "client"}, both="first")
    await (await site.start().legacy_client("a")).call()
    server = await report(site)
    assert (server["era"], server["both"]) == ("legacy", False)
    assert server["verdict"]["text"] == "undecided: the modern era was not tried"
    await site.client("a").call()
    server, [status] = await report(site), (await fetch(f"{site.admin}/status")).json()["servers"]
    assert (server["era"], server["both"], status["era"], status["both"]) == ("modern", True) * 2
    assert server["verdict"]["text"].startswith("too early to tell")
    assert '<span class="era both">both</span>' in (await fetch(site.admin)).text


async def test_a_fixed_legacy_era_is_not_taken_for_a_legacy_server(site):
    site.add("a", {"era": "legacy"}, both="first")
    await site.start().client("a").call()
    verdict = (await report(site))["verdict"]
    assert verdict["text"] == "needed: calls are translated, and the modern era was not tried"


async def test_the_verdict_names_the_tools_that_need_the_legacy_era(site):
    site.add("a", both="first")
    client = site.start().client("a")
    for name in ("confirm", "ask", "confirm"):
        await client.call(["needs", "legacy"], name=name)
    server = await report(site)
    assert server["verdict"]["text"] == "needed: the legacy era is still needed by ask, confirm"
    assert server["usage"]["translated"]["count"] == 1
