"""When the verdict may say that clients can connect directly, and whom it names when it may not."""

import json
import time

import pytest

from tests.support.clients.legacy import LegacyClient
from tests.support.puppet.intercept import intercept
from tests.support.rollouts import FAILURE, answering, change_next, report_of, roll_out, text, tool
from tests.support.waiting import advance, background

DIRECT = "no translation for 40 days: clients can connect directly"
MODERN = {"era": "modern"}
TOKENS = {"tokens": {name: name for name in ("ada", "bob", "cy")}}


def start_long_ago(site, **keys):
    (directory := site.directory / "state" / "servers").mkdir(parents=True)
    (directory / "a.usage").write_text(json.dumps({"since": time.time() - 40.5 * 86400}))
    return site.start(state_dir="state", **keys)


async def verdict(site):
    return (await report_of(site))["verdict"]["text"]


async def call_as_legacy(site, name, caller=None, version="2"):
    """The modern test client has version 2."""
    client = LegacyClient(site.url("a"), headers=site.client("a", caller).extra_headers, name=name)
    client.info["version"] = version
    await advance(1)
    await (await client.initialize()).call()
    await client.delete()
    await advance(1)


async def test_a_server_that_is_down_gets_no_all_clear(site):
    puppet = site.add("a", era="modern", over="http")
    await start_long_ago(site).client("a").call()
    assert await verdict(site) == DIRECT
    puppet.http.close()
    await advance(15)
    assert await verdict(site) == "undecided: the server is down (unreachable)"


async def test_nor_does_one_that_is_failing(site):
    site.add("a", era="modern")
    client = start_long_ago(site).client("a")
    for _ in range(3):
        await client.call(["exit"])
    assert await verdict(site) == "undecided: the server is failing (server_exited)"
    await client.call()
    assert await verdict(site) == DIRECT


async def test_nor_does_a_next_that_current_covers_for(site):
    _, new = roll_out(site, {"era": "modern"}, {"era": "modern", "over": "http"}, percent=100, fallback=True)
    await start_long_ago(site).client("a").call()
    new.http.close()
    await advance(15)
    assert await verdict(site) == "undecided: next is down (unreachable)"


async def test_nor_does_one_whose_tool_keeps_failing(site):
    roll_out(site, next_side=answering(close=FAILURE) | {"era": "modern"}, percent=100)
    client = start_long_ago(site).client("a")
    for _ in range(5):
        assert await verdict(site) in (DIRECT, "undecided: next has not been reached yet")
        await client.call(name="close")
        await client.call(name="search")
    assert await verdict(site) == "undecided: calls keep failing for close"
    await client.call(["mark", "it works now"], name="close")
    assert await verdict(site) == DIRECT


async def test_nor_does_one_whose_calls_mostly_fail_or_hang_until_their_clients_give_up(site):
    site.add("a", era="modern")
    client = start_long_ago(site).client("a")
    for number in range(30):
        await client.call(*[["finish", FAILURE]] * (number % 10 != 9), name="close")
    for _ in range(5):
        async with background(client.call(["hang"], name="search")):
            await advance(60)
    await advance(1)
    assert await verdict(site) == "undecided: calls keep failing for close, search"


async def test_nor_does_a_next_whose_refusals_fall_back(site):
    _, new = roll_out(site, MODERN, MODERN | {"over": "http"}, percent=100, fallback=True)
    client = start_long_ago(site).client("a")
    await client.call()
    intercept(new, lambda request: request.message.get("params", {}).get("name") == "close", 403, "")
    assert (await client.call(name="close")).report
    assert (await client.call()).report
    assert (await verdict(site)).startswith("undecided: calls have fallen back to current, the last ")


async def test_nor_does_a_rollback(site):
    roll_out(site, MODERN, answering(close=FAILURE) | MODERN, percent=100, max_error_percent=5)
    client = start_long_ago(site).client("a")
    for _ in range(25):
        await client.call(name="close")
    assert await verdict(site) == "undecided: next was rolled back, for errors of close"


@pytest.mark.parametrize("is_mended", [False, True])
async def test_nor_does_a_next_whose_latest_copy_was_wrong(site, is_mended):
    roll_out(site, answering(get=text("two")) | MODERN, answering(get=text("")) | MODERN, mirror=["get"])
    client = start_long_ago(site).client("a")
    for script in [[], *[[["finish", text("the same")]]] * is_mended]:
        await client.call(*script, name="get")
        await advance(1)
    await change_next(site, percent=100)
    assert await verdict(site) == (
        DIRECT if is_mended else "undecided: next's latest copy of get differed or failed"
    )


async def test_the_clients_and_callers_in_the_way_are_named_most_recent_first(site):
    site.add("a", era="modern")
    start_long_ago(site, auth=TOKENS)
    for name, caller in [("ide", "ada"), ("ide", "ada"), ("bot", "cy"), ("ide", "bob")]:
        await call_as_legacy(site, name, caller)
    found = (await report_of(site))["verdict"]
    assert found["text"].startswith("needed by 2 legacy clients, last seen ")
    assert found["text"].endswith(" ago: ide 2 (bob, ada), bot 2 (cy)")
    assert [(each["client"], each["caller"]) for each in found["in_the_way"]] == [
        ("ide", "bob"),
        ("bot", "cy"),
        ("ide", "ada"),
    ]


@pytest.mark.parametrize("was_modern_before", [False, True])
async def test_a_client_that_fell_back_once_does_not_hold_it_up_but_one_that_does_so_again_does(
    site, was_modern_before
):
    site.add("a", era="modern")
    modern = start_long_ago(site).client("a", name="ide")
    if was_modern_before:
        await modern.call()
    await call_as_legacy(site, "ide")
    await modern.send("server/discover")  # which it would send before falling back again, too
    assert (await verdict(site)).startswith("needed by 1 legacy client")
    await modern.call()
    await site.daemon.stop()
    found = (await report_of(site.start()))["verdict"]
    assert found["text"] == DIRECT
    assert "modern since one fallback to legacy, so not counted: ide 2" in found["evidence"]

    await call_as_legacy(site, "ide")
    await site.client("a", name="ide").call()
    assert (await verdict(site)).startswith("needed by 1 legacy client")


@pytest.mark.parametrize(
    ("legacy", "modern", "is_the_same"),
    [
        (("ide", "ada", "1"), ("ide", "ada"), True),
        (("ide", "ada", "2"), ("ide", "bob"), False),
        (("ide", "ada", "2"), ("bot", "ada"), False),
        (("ide", None, "1"), ("ide", None), False),
        (("", "ada", ""), (None, "ada"), False),
    ],
    ids=["upgraded", "another caller", "another client", "anonymous and older", "unnamed"],
)
async def test_only_the_same_clients_modern_calls_excuse_it(site, legacy, modern, is_the_same):
    site.add("a", era="modern")
    start_long_ago(site, auth=TOKENS | {"anonymous": True})
    await call_as_legacy(site, *legacy)
    await site.client("a", modern[1], name=modern[0]).call()
    assert (await verdict(site) == DIRECT) == is_the_same


@pytest.mark.parametrize("where", ["a", "team"])
async def test_another_bridges_probe_is_no_modern_client_and_no_translation(site, serve, where):
    site.add("a", {"era": "legacy"}, tools=[tool("run")])
    shim = serve("--url", site.group().start().url(where))
    await (await LegacyClient(shim.url, name="desktop").initialize()).call()
    usage = (await report_of(site))["usage"]
    assert [each["program"]["name"] for each in usage["clients"]] == ["desktop"]
    assert (usage["translated"]["count"], sum(modern for _, modern in usage["hours"].values())) == (0, 0)


async def test_callers_are_bounded_and_no_call_is_lost(site):
    site.add("a", {"isolate_callers": False}, era="modern")
    site.start(auth={"tokens": {f"user{n}": f"token{n}" for n in range(130)}})
    for number in range(130):
        await site.client("a", f"token{number}").send("tools/list")
    [client] = (await report_of(site))["usage"]["clients"]
    assert len(client["callers"]) <= 100
    assert sum(each["count"] for each in client["callers"].values()) == 130
