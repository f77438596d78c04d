"""`next.mirror`: copies of reads go to next, and the report says where their results differ."""

import json

import pytest
import trio

from tests.support.clients.modern import LIST_ROOTS, ROOTS, accept, elicit
from tests.support.observe import state_losses
from tests.support.rollouts import FAILURE, answering, change_next, report_of, roll_out, text, tool
from tests.support.waiting import advance, background, gather

TOOLS = {"tools": [tool("search"), tool("get"), tool("run"), tool("close", read_only=False)]}
MODERN = {"era": "modern"}
TOKENS = {"tokens": {"ada": "ada", "bob": "bob"}}


async def mirrored(site, seconds=1):
    """For each tool, the counts and paths that are not empty."""
    await advance(seconds)
    found = (await report_of(site))["mirror"]
    for each in found.values():
        assert bool(each.pop("last_wrong")) == bool(each["different"] or each["failed"])
        assert bool(each.pop("last_same")) == bool(each["same"])
    return {name: {key: value for key, value in each.items() if value} for name, each in found.items()}


def names_called(puppet):
    return sorted(each["params"]["name"] for each in puppet.received("tools/call"))


async def test_a_wrong_answer_and_a_failure_are_named_and_the_client_sees_neither(
    site, client_era, era, over
):
    found = text("two tickets", structuredContent={"tickets": ["a private one", "b"]})
    empty = text("no tickets", structuredContent={"tickets": []})
    old, new = roll_out(
        site,
        TOOLS | answering(search=found),
        TOOLS | answering(search=empty, get=FAILURE) | {"era": era, "over": over},
        mirror=True,
    )
    client = await site.start().connect(client_era, "a")
    for name in "search", "search", "get", "run", "close":
        result = (await client.call(name=name)).result
        assert result["content"][0]["text"] == ("two tickets" if name == "search" else "ok")
    assert await mirrored(site) == {
        "search": {"different": 2, "paths": ["content.*.text", "structuredContent.tickets"]},
        "get": {"failed": 1, "failure": "tool_error"},
        "run": {"same": 1},
    }
    assert (old.runs, names_called(new)) == (5, ["get", "run", "search", "search"])
    report, metrics = await report_of(site), await site.metrics()
    assert report["comparison"]["whole"]["next"]["count"] == 0
    assert (
        "next's copies of get, search differed or failed, the last 0 seconds ago"
        in report["verdict"]["evidence"]
    )
    assert metrics['rollout_copies_total{result="different",server="a",tool="search"}'] == 2
    assert [each["tool"] for each in site.daemon.events("next gave another result than current")] == [
        "search"
    ]
    assert "private" not in json.dumps([report, metrics, site.daemon.log])


@pytest.mark.parametrize("marks", [(True, False), (False, True), (None, True), (True, None)], ids=str)
async def test_a_tool_is_copied_only_if_both_sides_mark_it_read_only(site, marks):
    lists = [{"tools": [tool("get"), *([] if mark is None else [tool("run", mark)])]} for mark in marks]
    _, new = roll_out(site, lists[0] | answering(), lists[1] | answering(), mirror=True)
    client = site.start().client("a")
    await gather(client.call(name="run"), client.call(name="get"))
    assert (await mirrored(site), names_called(new)) == ({"get": {"same": 1}}, ["get"])


async def test_a_tool_that_stops_being_read_only_is_no_longer_copied(site):
    _, new = roll_out(site, TOOLS, TOOLS, mirror=True)
    client = site.start().client("a")
    await client.call(name="get")
    await advance(1)
    await client.call(
        ["set_tools", [tool("get", False)]], ["announce", "notifications/tools/list_changed"], name="close"
    )
    await client.call(name="get")
    await advance(1)
    assert new.runs == 1


async def test_prompts_and_resources_are_copied_unless_the_operator_names_tools(site):
    _, new = roll_out(site, TOOLS, TOOLS | MODERN, mirror=True)
    client = site.start().client("a")

    async def use_everything():
        await client.send("prompts/get", {"name": "greet"})
        await client.send("resources/read", {"uri": "file:///private"})
        await gather(client.call(name="get"), client.call(name="close"))
        return {name: each["different"] for name, each in (await mirrored(site)).items()}

    assert await use_everything() == {"prompts/get greet": 1, "resources/read": 1, "get": 1}
    await change_next(site, mirror=["close"])
    assert await use_everything() == {"prompts/get greet": 1, "resources/read": 1, "get": 1, "close": 1}
    assert (names_called(new), len(new.received("resources/read"))) == (["close", "get"], 1)


async def test_ignoring_a_path_begins_the_mirrors_counts_anew_and_other_keys_do_not(site):
    def at(time):
        value = {"time": time, "zone": "UTC"}
        return TOOLS | answering(get=text(json.dumps(value), structuredContent=value))

    roll_out(site, at(1), at(2) | MODERN, mirror=True)
    client = site.start().client("a")
    await client.call(name="get")
    differs = {"get": {"different": 1, "paths": ["content.*.text.time", "structuredContent.time"]}}
    assert await mirrored(site) == differs
    await change_next(site, call_timeout=5, fallback=True)
    assert await mirrored(site) == differs
    await change_next(site, mirror_ignore=["structuredContent.time"])
    await client.call(name="get")
    assert await mirrored(site) == {"get": {"same": 1}}


async def test_two_errors_are_the_same_and_an_error_of_currents_alone_is_a_difference(site):
    refusal = {"error": {"code": -32602, "message": "No such ticket"}}
    roll_out(site, TOOLS | answering(get=refusal, run=FAILURE), TOOLS | answering(get=FAILURE), mirror=True)
    client = site.start().client("a")
    await gather(client.call(name="get"), client.call(name="run"))
    assert await mirrored(site) == {"get": {"same": 1}, "run": {"different": 1, "paths": ["isError"]}}


async def test_nothing_that_a_copy_sends_reaches_the_client(site, client_era, era):
    noisy = [["progress", 1], ["notify", "notifications/message", {"level": "error", "data": "x"}], elicit()]
    _, new = roll_out(site, TOOLS | answering(), TOOLS | answering(get=noisy) | {"era": era}, mirror=True)
    client = await site.start().connect(client_era, "a")
    for _ in range(2):
        reply = await client.converse(name="get", meta={"progressToken": 1})
        assert (reply.notes, client.asked) == ([], [])
        await advance(1)
    assert new.runs == 2
    if client_era == "legacy":
        async with client.stream() as receive:
            with trio.move_on_after(5) as wait:
                await receive()
        assert wait.cancelled_caught


async def test_a_call_that_asked_its_client_is_not_copied(site, client_era, era):
    _, new = roll_out(site, TOOLS | {"era": era}, TOOLS, mirror=True)
    client = await site.start().connect(client_era, "a")
    assert (await client.converse(elicit(), name="get", answers=[accept()])).report["answers"] == [accept()]
    assert (await mirrored(site), new.runs) == ({}, 0)


async def test_a_call_that_next_served_or_that_a_filter_withheld_is_not_copied(site):
    keys = {"tools": {"deny": ["search"]}}
    old, new = roll_out(site, TOOLS, TOOLS, keys, mirror=True, callers=["ada"])
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    await site.client("a", "ada").call(name="get")
    assert (await site.client("a", "bob").call(name="search")).error
    assert (await mirrored(site), old.runs, new.runs) == ({}, 0, 1)


async def test_a_call_through_a_group_is_copied_under_its_own_name(site, client_era):
    roll_out(site, TOOLS | answering(), TOOLS | answering() | MODERN, mirror=True)
    client = await site.group().start().connect(client_era, "team")
    await client.call(name="a__get")
    assert await mirrored(site) == {"get": {"same": 1}}


async def test_a_hung_next_delays_no_call_and_holds_only_a_few_copies(site):
    _, new = roll_out(site, TOOLS | answering(), TOOLS | answering(get=[["hang"]]) | MODERN, mirror=True)
    client = site.start().client("a")
    await client.call(name="run")
    await advance(1)
    began = trio.current_time()
    for _ in range(100):
        assert (await client.call(name="get")).result
    assert trio.current_time() == began
    assert (await mirrored(site))["get"] == {"dropped": 36}
    assert (await mirrored(site, 31))["get"] == {"dropped": 96}
    assert (await mirrored(site, 600))["get"] == {"dropped": 96, "failed": 4, "failure": "timeout"}
    assert new.runs == 5


@pytest.mark.parametrize(
    ("method", "script", "failure"),
    [
        ("tools/list", [["finish", {"error": {"code": 1, "message": ""}}]], "error"),
        ("tools/call", [["hang_up"], ["hang"]], "interrupted"),
    ],
)
async def test_a_copy_fails_if_next_cannot_list_its_tools_or_breaks_off(site, method, script, failure):
    roll_out(site, TOOLS, TOOLS | {"on": {method: script}, "over": "http"}, mirror=True)
    await site.start().client("a").call(name="get")
    await advance(2)  # for which a result may yet come on the GET stream
    assert await mirrored(site) == {"get": {"failed": 1, "failure": failure}}


async def test_a_next_that_is_down_fails_its_copies_and_harms_nothing_else(site):
    site.add("a", {"next": {"command": "no-such-command", "mirror": True}}, **TOOLS)
    client = site.start().client("a")
    assert (await client.call(name="get")).report
    assert await mirrored(site, 5) == {"get": {"failed": 1, "failure": "start_failed"}}
    assert (await site.get("/servers/a/healthz")).status_code == 200


@pytest.mark.parametrize("mode", ["pooled", "sticky", "single"])
async def test_a_hung_copy_gives_way_to_a_real_call_and_takes_none_of_its_questions(site, era, mode):
    hangs = {"on": {"tools/call": [["gate", "never"]]}, "era": era}
    _, new = roll_out(site, answering(), hangs, mirror=["get"], sessions=mode, max_sessions=1)
    await site.start(auth=TOKENS).client("a", "bob").call(name="get")
    await new.reached("never")
    await change_next(site, callers=["ada"])
    began = trio.current_time()
    reply = await site.client("a", "ada").converse(elicit(), answers=[accept()])
    assert reply.report["answers"] == [accept()]
    assert trio.current_time() - began < 5
    assert (await mirrored(site), await state_losses(site.daemon)) == ({"get": {"dropped": 1}}, {})


@pytest.mark.parametrize("mode", ["pooled", "sticky", "single"])
async def test_a_copy_never_takes_a_real_callers_session(site, mode):
    _, new = roll_out(site, answering(), mirror=["get"], callers=["ada"], sessions=mode, max_sessions=1)
    ada = site.start(auth=TOKENS).client("a", "ada")
    session = (await ada.call()).report["session"]
    await site.client("a", "bob").call(name="get")
    assert (await mirrored(site, 31), new.runs) == ({"get": {"dropped": 1}}, 1)
    assert (await ada.call()).report["session"] == session


async def test_copies_of_many_callers_take_turns_on_a_few_sessions(site):
    roll_out(site, answering(), answering(), mirror=["get"], sessions="sticky", max_sessions=2)
    site.start(auth={"tokens": {name: name for name in "abcdef"}})
    for name in "abcdef":
        await site.client("a", name).call(name="get")
    assert await mirrored(site, 10) == {"get": {"same": 6}}


async def test_copies_that_crash_next_harm_neither_its_real_calls_nor_its_health(site):
    crashes = {"on": {"tools/call": [["exit"]]}} | MODERN
    _, new = roll_out(site, answering(), crashes, {"isolate_callers": False}, mirror=["get"], callers=["ada"])
    site.start(auth=TOKENS)
    async with background(site.client("a", "ada").call(["gate", "end"])) as replies:
        await new.reached("end")
        for _ in range(4):
            await site.client("a", "bob").call(name="get")
            await advance(10)
        assert (await site.status("a"))["next_health"] == "ok"
        new.open("end")
        assert await mirrored(site) == {"get": {"failed": 4, "failure": "server_exited"}}
    assert replies[0].report


@pytest.mark.parametrize("change", ["mirror off", "only reads", "tool denied", "promoted"])
async def test_a_waiting_copy_of_a_write_is_not_sent_after_a_reload(site, change):
    _, new = roll_out(site, answering(), {"at_start": [["gate", "start"]]} | MODERN, mirror=["close"])
    await site.start().client("a").call(name="close")
    await new.reached("start")
    table = site.config["servers"]["a"]
    site.config["servers"]["a"] = {
        "mirror off": table | {"next": new.table},
        "only reads": table | {"next": new.table | {"mirror": True}},
        "tool denied": table | {"tools": {"deny": ["close"]}},
        "promoted": new.table,
    }[change]
    await site.reload()
    new.open("start")
    await advance(10)
    assert (bool(new.received("server/discover")), new.runs) == (True, 0)


async def test_the_log_warns_if_named_tools_would_run_twice_at_one_url(site):
    puppet = site.add("a", over="http")
    site.config["servers"]["a"]["next"] = puppet.table | {"mirror": ["close"]}
    await site.start().client("a").send("tools/list")
    assert site.daemon.events("both sides have one url, so the mirror runs its tools twice there")


async def test_a_call_that_may_depend_on_its_clients_roots_is_dropped(site):
    _, new = roll_out(site, server_keys={"roots": "client"}, mirror=["get"])
    client = await site.start().legacy_client("a")
    await client.converse(LIST_ROOTS, answers=[ROOTS])
    await client.call(name="get")
    await site.client("a", capabilities={}).call(name="get")
    assert ((await mirrored(site))["get"]["dropped"], new.runs) == (1, 1)


async def test_a_large_result_is_not_kept_for_comparison(site):
    _, new = roll_out(site, answering(get=[["big", 2**20 + 100, False]]), mirror=["get"])
    await site.start().client("a").call(name="get")
    assert (await mirrored(site), new.runs) == ({"get": {"dropped": 1}}, 0)


async def test_a_hung_copy_holds_up_neither_the_end_of_the_rollout_nor_a_stop(site):
    _, new = roll_out(site, answering(), answering(get=[["gate", "never"]]), mirror=["get"])
    await site.start().client("a").call(name="get")
    await new.reached("never")
    began = trio.current_time()
    await site.drain()
    assert await site.exited() == 0
    assert trio.current_time() - began < 10


@pytest.mark.parametrize(
    ("last", "copied"),
    [
        ({"result": {"tools": [tool("get")]}}, ["get", "search"]),
        ({"error": {"code": -32602, "message": "Bad cursor"}}, ["search"]),
    ],
    ids=["a page", "refused"],
)
async def test_an_empty_cursor_is_followed_to_find_the_read_only_tools(site, last, copied):
    pages = {"first": [{"result": {"tools": [tool("search")], "nextCursor": ""}}], "": [last]}
    paged = MODERN | {"on": answering()["on"] | {"tools/list": [["page", pages]]}}
    _, new = roll_out(site, TOOLS | answering(), paged, mirror=True)
    client = site.start().client("a")
    for name in "search", "get":
        await client.call(name=name)
    await advance(1)
    assert names_called(new) == copied
