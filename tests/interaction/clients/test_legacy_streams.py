"""A legacy client's event streams: what goes on which, and what happens when one breaks."""

from contextlib import AsyncExitStack

import httpx2

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import SAMPLE, SAMPLED, accept, elicit, messages
from tests.support.waiting import background, eventually, settle

TOOLS = "notifications/tools/list_changed"


async def test_a_cancel_reaches_the_server_but_a_disconnect_does_not(rig, era, over):
    it = rig(era=era, over=over)
    client = await it.legacy_client()

    def cancels():
        return it.received("notifications/cancelled") + it.marks("disconnected")

    request = client.call_request(["gate", "never"])
    async with background(client.post(request)):
        await it.reached("never")
    await client.send("vendor/echo")
    await settle()
    assert cancels() == []
    await client.tell("notifications/cancelled", requestId=request["id"])
    assert len(await eventually(cancels)) == 1


async def test_a_broken_stream_is_resumed_with_only_its_own_events(rig, era):
    it = rig(era=era)
    client = await it.legacy_client()
    request = client.call_request(
        ["progress", 1], ["gate", "go"], ["progress", 2], meta={"progressToken": "t"}
    )
    async with client.stream(request) as receive:
        assert (await receive())["params"] == {"progressToken": "t", "progress": 1}
    last = receive.last_id
    it.open("go")
    await client.call(["progress", 9], meta={"progressToken": "other"})
    for _ in range(2):  # and again, as if the first resumption had broken too
        async with client.stream(last_event_id=last) as receive:
            assert (await receive())["params"]["progress"] == 2
            assert (await receive())["id"] == request["id"]
            assert await receive() is None
    stranger = await it.legacy_client()
    async with stranger.stream(last_event_id=last) as receive:
        assert (await receive())["error"]["data"]["reason"] == "interrupted"


async def test_only_clients_that_know_them_get_priming_events(rig, era):
    it = rig(era=era)
    for revision, primed in [("2025-11-25", True), ("2025-06-18", False)]:
        done = await (await it.legacy_client(revision=revision)).call(
            ["progress", 1], meta={"progressToken": 1}
        )
        assert ("data: \n" in done.text) == primed


async def test_a_second_get_replaces_the_first_and_a_gap_loses_nothing(rig, era):
    client = await rig(era=era).legacy_client()
    async with client.stream() as first, client.stream() as second:
        assert await first() is None
        await client.call(["announce", TOOLS, {"n": 1}])
        assert (await second())["params"] == {"n": 1}
    await client.call(["announce", TOOLS, {"n": 2}])
    async with client.stream(last_event_id=second.last_id) as third:
        assert (await third())["params"] == {"n": 2}


async def test_a_client_that_takes_only_json_is_asked_on_its_get_stream(rig, era):
    client = await rig(era=era).legacy_client()
    async with client.stream() as receive:
        async with background(
            client.post(client.call_request(SAMPLE), {"accept": "application/json"})
        ) as done:
            await client.respond(await receive(), SAMPLED)
            await eventually(lambda: done)
    assert done[0].report["answers"] == [SAMPLED]


async def test_a_legacy_client_gets_no_question_on_the_stream_of_another_of_its_calls(rig, era):
    it = rig(era=era)
    client = await it.legacy_client()
    gone = client.call_request(["gate", "late"], elicit("late"))
    async with background(client.post(gone)):
        await it.reached("late")
        if era == "legacy":  # the server goes on regardless; for a modern one, the client just disconnects
            await client.tell("notifications/cancelled", requestId=gone["id"])
            await eventually(lambda: it.received("notifications/cancelled"))
    async with AsyncExitStack() as stack:
        receive = await stack.enter_async_context(client.stream()) if era == "legacy" else None
        bystander = await stack.enter_async_context(background(client.call(["gate", "bystander"])))
        await it.reached("bystander")
        it.open("late")
        await settle()
        receive = receive or await stack.enter_async_context(client.stream())
        assert (await receive())["params"]["message"] == "late"
        it.open("bystander")
        await eventually(lambda: bystander)
    assert bystander[0].notes == []


async def test_a_get_stream_that_is_never_read_loses_notifications_at_a_bound_and_holds_up_no_call(rig, era):
    client = await rig(era=era).legacy_client()
    async with client.stream() as receive:
        assert (await client.call(["repeat", 800, ["announce", TOOLS, {"pad": "x" * 50_000}]])).report
        await client.delete()
        count = 0
        while await receive():
            count += 1
    assert 0 < count < 800


async def test_a_legacy_client_gets_its_ids_back_in_a_form_that_it_accepts(rig, era):
    it = rig(era=era)
    client = await it.legacy_client()
    for id, accepted, expected in [
        (0, None, "application/json"),
        ("1", "*/*", "application/json"),
        ("a-1", "text/event-stream", "text/event-stream"),
    ]:
        headers = {"accept": accepted, "content-type": "application/json; charset=utf-8"}
        done = await client.post(client.call_request() | {"id": id}, headers)
        assert (done.body["id"], done.headers["content-type"], done.report["answers"]) == (id, expected, [])
    assert all(run["id"] in range(1, 10) for run in it.received("tools/call"))


async def test_an_sse_session_lasts_as_long_as_its_stream(rig, era):
    it = rig(era=era)
    base, client = it.daemon.url.removesuffix("/mcp"), LegacyClient("", revision="2024-11-05")
    async with httpx2.AsyncClient(base_url=base, trust_env=False, timeout=30) as http:
        assert (await http.post("/sse", json=client.greeting())).status_code == 405
        async with http.stream("GET", "/servers/default/sse") as response:
            lines = response.aiter_lines()
            assert await anext(lines) == "event: endpoint"
            endpoint = (await anext(lines)).removeprefix("data: ")
            response.aiter_lines = lambda: lines
            async with messages(response) as receive:
                for request in (client.greeting(), client.call_request(elicit(), ["gate", "never"])):
                    assert (await http.post(endpoint, json=request)).status_code == 202
                assert (await receive())["result"]["protocolVersion"] == "2024-11-05"
                await http.post(
                    endpoint, json={"jsonrpc": "2.0", "id": (await receive())["id"], "result": accept()}
                )
                await it.reached("never")
        await eventually(lambda: it.received("notifications/cancelled"))
        assert (await http.post(endpoint, json=client.request("ping"))).status_code == 404
