"""`sessions = "handles"`."""

import json

from tests.support.clients.modern import accept, elicit
from tests.support.real.daemon import alive
from tests.support.waiting import background, eventually

RUN = {
    "name": "run",
    "inputSchema": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]},
}
HANDLES = {"sessions": "handles"}


async def use(client, handle, *script, name="run"):
    return await client.send("tools/call", {"name": name, "arguments": {"session": handle, "script": script}})


async def opened(client):
    result = (await client.send("tools/call", {"name": "open_session"})).result
    assert json.loads(result["content"][0]["text"]) == result["structuredContent"]
    return result["structuredContent"]["session"]


def refusal(reply):
    assert reply.result["isError"]
    text = reply.result["content"][0]["text"]
    assert "Call open_session" in text
    return text


async def test_the_tools_gain_a_required_handle_but_not_for_a_client_that_has_a_session(site, era):
    site.add("a", HANDLES, tools=[RUN], era=era)
    site.start()
    opening, closing, tool = (await site.client("a").send("tools/list")).result["tools"]
    assert (opening["name"], closing["name"]) == ("open_session", "close_session")
    assert (tool["inputSchema"]["required"], closing["inputSchema"]["required"]) == (
        ["session", "x"],
        ["session"],
    )
    assert list(tool["inputSchema"]["properties"]) == ["session", "x"]
    assert (await (await site.legacy_client("a")).send("tools/list")).result["tools"] == [RUN]


async def test_each_handle_is_a_session_of_its_own_until_it_is_closed(site, era):
    puppet = site.add("a", HANDLES, era=era)
    client = site.start().client("a")
    first, second = await opened(client), await opened(client)
    asked = await use(client, first, elicit())
    other = (await use(client, second)).report["session"]
    own = (await client.answer(asked, accept())).report["session"]
    assert own != other
    assert (await use(client, first)).report["session"] == own
    assert not any("session" in call["params"]["arguments"] for call in puppet.received("tools/call"))

    assert "isError" not in (await use(client, first, name="close_session")).result
    assert "has ended" in refusal(await use(client, first))
    await eventually(lambda: not alive(int(own)))
    assert (await use(client, second)).report["session"] == other


async def test_a_bad_handle_is_a_tool_error_and_touches_nothing(site, era):
    puppet = site.add("a", HANDLES, era=era)
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    ada, bob = site.client("a", "ada"), site.client("a", "bob")
    handle = await opened(ada)
    for client, given in (bob, handle), (ada, handle[:-1]), (ada, ""), (ada, None), (ada, 5):
        for name in "run", "close_session":
            assert refusal(await use(client, given, name=name))
    assert (puppet.runs, len(puppet.pids)) == (0, 1)
    assert (await use(ada, handle)).report


async def test_a_handle_never_leads_to_a_fresh_session_in_place_of_its_own(site, era):
    puppet = site.add("a", HANDLES | {"idle_timeout": 1}, era=era)
    client = site.start().client("a")
    assert (await use(client, crashed := await opened(client), ["exit"])).why == ("server_exited", "unknown")
    assert refusal(await use(client, crashed))
    idle = await opened(client)
    await eventually(lambda: not alive(puppet.pids[1]))
    assert refusal(await use(client, idle))
    replaced, new = await opened(client), site.add("a", HANDLES, era=era)
    await use(client, replaced, elicit())  # which keeps the old server running
    await site.reload()
    assert refusal(await use(client, replaced))
    assert (len(puppet.pids), new.pids) == (3, [])


async def test_at_max_sessions_the_model_is_told_to_close_one_and_can_still_list(site, era):
    puppet = site.add(
        "a", HANDLES | {"max_sessions": 2, "queue_timeout": 1}, at_start=[["gate", "start"]], era=era
    )
    async with background(opened(client := site.start().client("a"))):
        await puppet.reached("start")
    await eventually(lambda: site.daemon.events("call"))
    puppet.open("start")
    await eventually(lambda: not alive(puppet.pids[0]))  # nobody has its handle
    handle = await opened(client)
    assert (await client.send("tools/list")).result
    refused = (await client.send("tools/call", {"name": "open_session"})).result
    assert "close_session" in refused["content"][0]["text"]
    assert (await use(client, handle)).report


async def test_a_name_that_clashes_is_reported_and_can_be_changed(site, era):
    own = {"name": "login", "inputSchema": {"type": "object", "properties": {"session": {"type": "string"}}}}
    puppet = site.add("a", HANDLES, tools=[own, RUN | {"name": "open_session"}], era=era)
    client = site.start().client("a")
    assert len((await client.send("tools/list")).result["tools"]) == 2
    assert [event["tool"] for event in site.daemon.events("hid a tool whose name clashes")] == [
        "login",
        "open_session",
    ]

    site.config["servers"]["a"]["handle_names"] = {"open": "begin", "argument": "handle"}
    await site.reload()
    names = [tool["name"] for tool in (await client.send("tools/list")).result["tools"]]
    assert names == ["begin", "close_session", "login", "open_session"]
    handle = (await client.send("tools/call", {"name": "begin"})).result["structuredContent"]
    await client.send("tools/call", {"name": "login", "arguments": handle | {"session": "its own"}})
    assert puppet.received("tools/call")[0]["params"]["arguments"] == {"session": "its own"}
