"""The list cache, and `header_params`."""

import httpx2
import pytest

from tests.support.waiting import advance, eventually, gather, settle

CHANGED = ["announce", "notifications/tools/list_changed"]
LONG = {"ttlMs": 60_000, "cacheScope": "private"}


def tools(*names):
    return [{"name": name, "inputSchema": {"type": "object"}} for name in names]


async def names(client):
    return [tool["name"] for tool in (await client.send("tools/list")).result["tools"]]


async def test_1000_lists_make_one_request_and_a_change_is_seen_at_once(rig, era):
    it = rig(era=era, tools=tools("a"), hints=LONG, on={"tools/list": [["sleep", 0.1]]})

    async def list_often():
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
            for _ in range(50):
                request = it.client.request("tools/list")
                reply = await http.post(it.daemon.url, json=request, headers=it.client.headers(request))
                assert (reply.json()["id"], reply.json()["result"]["tools"]) == (request["id"], tools("a"))

    await gather(*(list_often() for _ in range(20)))
    assert len(it.received("tools/list")) == 1
    await it.call(["set_tools", tools("b")], CHANGED)
    assert await names(it.client) == ["b"]


async def test_a_page_is_kept_only_for_its_ttl_and_says_how_much_is_left(rig, era):
    it = rig("--list-ttl", 30 if era == "modern" else 1, era=era, hints=LONG | {"ttlMs": 1000})
    assert (await it.send("tools/list")).result["ttlMs"] == 1000
    for left in range(900, 0, -100):
        await advance(0.1)
        assert (await it.send("tools/list")).result["ttlMs"] == pytest.approx(left, abs=1)
        assert len(it.received("tools/list")) == 1
    await advance(0.101)
    assert (await it.send("tools/list")).result["ttlMs"] == 1000
    assert len(it.received("tools/list")) == 2


async def test_a_list_is_its_callers_and_profiles_own_unless_the_server_says_public(site):
    puppets = [
        site.add("legacy"),
        site.add("private", {"sessions": "single"}, era="modern", hints=LONG),
        site.add("public", era="modern", hints=LONG | {"cacheScope": "public"}),
        site.add("stale", era="modern"),
        site.add("off", {"list_ttl": 0}),
    ]
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    for name in site.config["servers"]:
        for client in [
            site.client(name, "ada"),
            site.client(name, "bob"),
            site.client(name, "ada", capabilities={}),
        ] * 2:
            await names(client)
    assert [len(puppet.received("tools/list")) for puppet in puppets] == [3, 3, 2, 6, 6]


async def test_a_restart_or_a_reload_drops_the_cache_and_an_error_is_not_kept(site):
    failure = ["finish", {"error": {"code": -32603, "message": "Not yet"}}]
    puppet = site.add("a", on={"prompts/list": [["until_attempt", 2, failure]]})
    client = site.start().client("a")
    assert (await client.send("prompts/list")).error
    assert (await client.send("prompts/list")).result["prompts"] == [{"name": str(puppet.pids[0])}]
    await site.reload()
    await client.send("prompts/list")
    assert len(puppet.received("prompts/list")) == 3
    await client.call(["exit"])
    assert (await client.send("prompts/list")).error


async def test_a_modern_servers_page_is_dropped_when_its_changes_can_no_longer_be_heard(rig):
    it = rig(era="modern", over="http", tools=tools("a"), hints=LONG)
    await names(it.client)
    it.options["tools"] = tools("b")
    it.http.end_streams()
    await settle()
    assert await names(it.client) == ["b"]
    await eventually(lambda: len(it.received("subscriptions/listen")) == 2)


async def test_a_legacy_list_keeps_its_order_as_it_changes(rig):
    it = rig(tools=tools("c", "a", "b"))
    assert await names(it.client) == ["c", "a", "b"]
    await it.call(["set_tools", tools("new", "b", "c")], CHANGED)
    assert await names(it.client) == ["c", "b", "new"]


async def test_header_params_annotates_a_legacy_tool_and_holds_headers_to_the_body(site):
    schema = {"type": "object", "properties": {"region": {"type": "string"}, "rows": {"type": "array"}}}
    keys = {"header_params": {"run": {"region": "Region"}, "bad": {"rows": "Rows"}}}
    puppet = site.add("a", keys, tools=[{"name": name, "inputSchema": schema} for name in ("run", "bad")])
    client = site.start().client("a")
    request = client.request("tools/call", {"name": "run", "arguments": {"region": "Zürich"}})
    for header in None, "Paris":
        refused = await client.post(request, {"mcp-param-region": header})
        assert (refused.status, refused.error["code"], puppet.runs) == (400, -32020, 0)
    assert (await client.post(request, {"mcp-param-region": "=?base64?WsO8cmljaA==?="})).report

    good, bad = (tool["inputSchema"] for tool in (await client.send("tools/list")).result["tools"])
    assert (good["properties"]["region"], bad) == ({"type": "string", "x-mcp-header": "Region"}, schema)
    assert site.daemon.events("ignored header_params.bad")
