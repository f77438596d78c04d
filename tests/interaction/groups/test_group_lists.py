"""A group's merged lists and description, and members that are down or slow."""

import pytest
import trio

from tests.support.clients.modern import LIST_ROOTS, ROOTS
from tests.support.groups import TOKENS, TOOLS_CHANGED, changes, having, left_out, names, tool
from tests.support.puppet import CAPABILITIES
from tests.support.waiting import advance, background, gather

APPS = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}


def paged(count, size, name="t"):
    pages = {}
    for number in range(count):
        page = {"tools": [tool(f"{name}{number * size + index}") for index in range(size)]}
        page |= {"nextCursor": str(number + 1)} if number + 1 < count else {}
        pages[str(number) if number else "first"] = [{"result": page}]
    return {"tools/list": [["page", pages]]}


async def timed_list(client):
    began = trio.current_time()
    result = (await client.send("tools/list")).result
    return [each["name"] for each in result["tools"]], left_out(result), trio.current_time() - began


async def test_the_description_has_every_members_instructions_and_extensions(site, client_era):
    site.add("old", capabilities=CAPABILITIES | {"extensions": APPS})
    site.add("new", era="modern")
    client = await site.group().start().connect(client_era, "team")
    result = (client.opening if client_era == "legacy" else await client.send("server/discover")).result
    assert result["instructions"].endswith("of old\n\nPull the strings.\n\n# Instructions of new\n\nPull.")
    assert result["capabilities"]["extensions"] == APPS
    assert "team" in str(result.get("serverInfo") or result["_meta"])


async def test_a_members_pages_come_as_one(site, client_era):
    site.add("a", on=paged(3, 2))
    site.add("b", era="modern", **having("run"))
    client = await site.group().start().connect(client_era, "team")
    result = (await client.send("tools/list")).result
    assert [each["name"] for each in result["tools"]] == [*(f"a__t{n}" for n in range(6)), "b__run"]
    assert "nextCursor" not in result


async def test_a_list_too_long_for_one_page_is_paged_and_its_cursor_is_one_callers(
    site, client_era, monkeypatch
):
    monkeypatch.setattr("bridge.core.limits.BATCH_ENTRIES", 4)
    monkeypatch.setattr("bridge.core.limits.MERGED_PAGE_BYTES", 400)
    for name, count in ("a", 5), ("b", 1), ("c", 3):
        site.add(name, on=paged(count, 2))
    site.group().start(auth=TOKENS)
    alice, bob = [await site.connect(client_era, "team", token) for token in TOKENS["tokens"].values()]
    pages = [(await alice.send("tools/list")).result]
    while "nextCursor" in pages[-1]:
        pages.append((await alice.send("tools/list", {"cursor": pages[-1]["nextCursor"]})).result)
    listed = [each["name"] for page in pages for each in page["tools"]]
    assert sorted(listed) == [
        f"{name}__t{n}" for name, count in (("a", 10), ("b", 2), ("c", 6)) for n in range(count)
    ]
    assert len(pages) > 3
    cursor = {"cursor": pages[0]["nextCursor"]}
    assert (await bob.send("tools/list", cursor)).error["code"] == -32602
    assert (await alice.send("prompts/list", cursor)).error["code"] == -32602


async def test_a_member_whose_pages_go_in_a_circle_is_listed_once(site, client_era):
    site.add("a")
    client = await site.group().start().connect(client_era, "team")
    result = (await client.send("prompts/list")).result
    assert (len(result["prompts"]), "nextCursor" in result) == (1, False)


async def test_a_member_is_not_asked_for_what_it_does_not_offer(site, era, client_era):
    puppet = site.add("a", era=era, **having("run", capabilities={}))
    client = await site.group().start().connect(client_era, "team")
    assert await names(client) == ["a__run"]
    for method, key in ("prompts/list", "prompts"), ("resources/templates/list", "resourceTemplates"):
        result = (await client.send(method)).result
        assert (result[key], left_out(result), puppet.received(method)) == ([], {}, [])


async def test_one_members_malformed_tool_does_not_spoil_the_list(site, client_era):
    site.add("a", tools=[tool("good"), tool("bad", description=7), {"inputSchema": {}}])
    client = await site.group().start().connect(client_era, "team")
    assert await names(client) == ["a__good"]
    event = "left a tool out of a group's list, since strict clients would refuse all for it"
    assert [each["tool"] for each in site.daemon.events(event)] == ["bad", "#3"]


async def test_each_members_tools_are_translated_from_its_own_era(site):
    site.add("new", era="modern", tools=[tool("count", outputSchema={"type": "integer"})])
    site.add("old", tools=[tool("run", _meta={"ui": {"resourceUri": "ui://old/page"}})])
    client = await site.group().start().legacy_client("team")
    result = (await client.send("tools/list")).result
    assert list(result) == ["tools"]
    assert result["tools"][0]["outputSchema"]["properties"] == {"result": {"type": "integer"}}
    assert result["tools"][1]["_meta"] == {"ui": {"resourceUri": "ui://old/page"}}


async def test_a_list_may_be_cached_for_as_long_as_its_shortest_lived_part(site):
    site.add("old", {"list_ttl": 30}, **having("run"))
    site.add("new", era="modern", hints={"ttlMs": 5000, "cacheScope": "public"})
    result = (await site.group().start().client("team").send("tools/list")).result
    assert (result["ttlMs"], result["cacheScope"]) == (5000, "private")
    assert result["_meta"]["io.modelcontextprotocol/serverInfo"]["name"] == "team"


async def test_a_first_list_waits_for_a_member_that_is_starting(site, client_era):
    site.add("quick", **having("run"))
    site.add("slow", {"era": "legacy"}, at_start=[["sleep", 18]], **having("run"))
    client = await site.group().start().connect(client_era, "team")
    assert (await timed_list(client))[:2] == (["quick__run", "slow__run"], {})


async def test_a_member_that_starts_too_slowly_is_left_out_until_it_is_there(site, client_era):
    site.add("quick", **having("run"))
    slow = site.add("slow", {"era": "legacy"}, at_start=[["gate", "start"]], **having("run"))
    began = trio.current_time()
    client = await site.group().start().connect(client_era, "team")
    assert trio.current_time() - began < 5
    listed, absent, _ = await timed_list(client)
    seconds = trio.current_time() - began
    assert (listed, absent, round(seconds)) == (["quick__run"], {"slow": "timeout"}, 20)
    assert (await timed_list(client))[2] < 1
    if client_era == "modern":
        assert (await client.send("tools/list")).result["ttlMs"] == 0
    async with changes(client) as receive:
        slow.open("start")
        assert (await receive())["method"] == TOOLS_CHANGED
    assert (await timed_list(client))[:2] == (["quick__run", "slow__run"], {})


@pytest.mark.parametrize("over", ["stdio", "http"])
async def test_a_member_that_is_down_is_left_out_and_announced_when_it_is_back(site, client_era, over):
    site.add("good", **having("run"))
    broken = site.add("broken", over=over, **having("run"))
    site.config["servers"]["broken"] |= {"era": "legacy"}
    if over == "stdio":
        site.config["servers"]["broken"]["cwd"] = str(home := site.directory / "not-yet")
    else:
        broken.http.intercept = lambda request: request.answer(502, "down") or True
    client = await site.group().start().connect(client_era, "team")
    listed, absent, seconds = await timed_list(client)
    assert (listed, list(absent), seconds < 1) == (["good__run"], ["broken"], True)
    async with changes(client) as receive:
        await advance(40)
        home.mkdir() if over == "stdio" else setattr(broken.http, "intercept", lambda request: False)
        assert (await receive())["method"] == TOOLS_CHANGED
    assert (await timed_list(client))[:2] == (["good__run", "broken__run"], {})
    assert len(site.daemon.events("left a member out of a group's list")) == 1


async def test_a_member_that_never_starts_locks_out_no_impatient_client_for_long(site, client_era):
    site.add("good", **having("run"))
    site.add("mute", {"era": "legacy"}, at_start=[["gate", "never"]])
    site.group().start()
    served = []
    for _ in range(20):
        with trio.move_on_after(5) as patience:
            assert await names(await site.connect(client_era, "team")) == ["good__run"]
        served.append(not patience.cancelled_caught)
        await advance(4)
    assert served[:1] + served[2:] == [False] + [True] * 18


async def test_no_list_waits_for_the_next_start_of_a_member_that_keeps_exiting(site, client_era):
    site.add("good", **having("run"))
    site.add("broken", at_start=[["exit"]])
    client = await site.group().start().connect(client_era, "team")
    await timed_list(client)
    for _ in range(40):
        listed, absent, seconds = await timed_list(client)
        assert (listed, absent, seconds < 0.3) == (["good__run"], {"broken": "start_failed"}, True)
        await advance(0.5)


async def test_a_member_that_hangs_stalls_only_one_list_and_is_asked_only_once(site, era, client_era):
    site.add("good", **having("run"))
    hung = site.add("hung", era=era, on={"tools/list": [["hang"]]})
    client = await site.group().start().connect(client_era, "team")
    results = [await timed_list(client) for _ in range(3)]
    assert [each[:2] for each in results] == [(["good__run"], {"hung": "timeout"})] * 3
    assert results[0][2] < 5
    assert results[1][2] < 0.1
    assert len(hung.received("tools/list")) == 1


async def test_a_member_whose_every_list_is_slow_is_listed_and_announced_once(site, client_era):
    site.add("slow", {"list_ttl": 0}, on={"tools/list": [["sleep", 6]]}, **having("run"))
    client = await site.group().start().connect(client_era, "team")
    async with changes(client) as receive:
        assert (await timed_list(client))[1] == {"slow": "timeout"}
        assert (await receive())["method"] == TOOLS_CHANGED
        listed, absent, seconds = await timed_list(client)
        assert (listed, absent, seconds < 1) == (["slow__run"], {}, True)
        with trio.move_on_after(20):
            raise AssertionError(await receive())
    site.config["servers"]["slow"]["tools"] = {"deny": ["run"]}
    await site.reload()
    assert (await timed_list(client))[0] == []


async def test_a_members_own_change_is_passed_on(site, era, client_era):
    site.add("a", {"sessions": "sticky"}, era=era, **having("run"))
    site.add("b", **having("run"))
    client = await site.group().start().connect(client_era, "team")
    await names(client)
    async with changes(client) as receive:
        await client.call(["set_tools", [tool("new")]], ["announce", TOOLS_CHANGED], name="a__run")
        assert (await receive())["method"] == TOOLS_CHANGED
    assert await names(client) == ["a__new", "b__run"]


async def test_health(site):
    site.add("good")
    site.add("broken", at_start=[["exit"]])
    site.group("good", name="well").group("broken", name="ill").group().start()
    await names(site.client("team"))
    answers = [await site.get(f"/groups/{name}/healthz") for name in ("well", "team", "ill", "none")]
    assert [(each.status_code, each.json()["status"]) for each in answers] == [
        (200, "ok"),
        (200, "partial"),
        (503, "down"),
        (404, "unknown"),
    ]


async def test_a_member_with_slow_pages_can_be_listed_to_its_end(site, client_era):
    on = paged(5, 1)
    on["tools/list"].insert(0, ["sleep", 1.6])
    site.add("a", {"list_ttl": 0}, on=on)
    client = await site.group().start().connect(client_era, "team")
    for _ in range(5):
        pages = [(await client.send("tools/list")).result]
        while "nextCursor" in pages[-1]:
            pages.append((await client.send("tools/list", {"cursor": pages[-1]["nextCursor"]})).result)
        await advance(20)
    assert [each["name"] for page in pages for each in page["tools"]] == [f"a__t{n}" for n in range(5)]


async def test_each_client_hears_that_a_member_is_back(site):
    site.add("slow", {"list_ttl": 0}, on={"tools/list": [["sleep", 6]]}, **having("run"))
    site.group().start()
    one, two = [await site.connect("legacy", "team") for _ in range(2)]
    await timed_list(one)
    await advance(10)
    assert (await timed_list(one))[0] == ["slow__run"]  # its stand-in
    async with changes(two) as receive:
        assert (await timed_list(two))[1] == {"slow": "timeout"}
        with trio.fail_after(25):
            assert (await receive())["method"] == TOOLS_CHANGED


async def test_one_clients_broken_session_causes_no_storm(site):
    site.add("a", {"list_ttl": 0}, **having("run"))
    site.group().start()
    well, ill = [await site.connect("legacy", "team") for _ in range(2)]
    await ill.call(
        ["set_script", "tools/list", ["finish", {"error": {"code": -32603, "message": "no"}}]], name="a__run"
    )
    heard = []

    async def behave(client):
        async with changes(client) as receive:
            await trio.sleep(1)
            await names(client)
            for _ in range(200):
                heard.append(await receive())
                await names(client)

    with trio.move_on_after(25):
        await gather(behave(well), behave(ill))
    assert len(heard) < 5, len(heard)


async def test_one_callers_waiting_lists_do_not_hold_up_anothers(site):
    site.add("good", **having("run"))
    site.add("slow", {"era": "legacy", "allow": ["alice"]}, at_start=[["gate", "start"]], **having("run"))
    site.group().start(auth=TOKENS)
    alice, bob = site.client("team", "alice-token"), site.client("team", "bob-token")
    async with background(gather(*(alice.send("tools/list") for _ in range(64)))):
        await advance(1)
        seconds = (await timed_list(bob))[2]
    assert seconds < 1


async def test_a_member_may_ask_for_roots_while_it_lists(site, over):
    a = site.add("a", {"roots": "client"}, over=over, on={"tools/list": [LIST_ROOTS]}, **having("run"))
    client = await site.group().start().connect("legacy", "team")
    assert (await client.converse_on(client.request("tools/list"), [ROOTS])).result["tools"]
    assert a.answers == [ROOTS]


async def test_a_client_that_says_much_of_itself_hears_that_a_member_is_back(site):
    site.add("a", **having("run"))
    site.add("b", **having("run", on={"tools/list": [["sleep", 5]]}))
    client = site.group().start().client("team", name="x" * 5000)
    async with changes(client) as receive:
        assert left_out((await client.send("tools/list")).result) == {"b": "timeout"}
        with trio.fail_after(20):
            assert (await receive())["method"] == TOOLS_CHANGED


async def test_a_member_that_lost_one_list_request_comes_back(site, era, client_era):
    pages = {"first": [None, {"result": {"tools": [tool("run")], "resultType": "complete"}}]}
    site.add("a", {"sessions": "single"}, era=era, **having(on={"tools/list": [["page", pages]]}))
    client = await site.group().start().connect(client_era, "team")
    assert await names(client) == []
    await advance(31)
    assert await names(client) == ["a__run"]


async def test_a_list_waits_for_the_current_side_that_covers_for_a_members_next(site, client_era):
    broken = site.puppet(at_start=[["exit"]]).table | {"percent": 100, "fallback": True}
    site.add("a", {"next": broken}, at_start=[["sleep", 3]], **having("run"))
    site.add("b", **having("run"))
    client = await site.group().start().connect(client_era, "team")
    assert await names(client) == ["a__run", "b__run"]
