"""Legacy clients' sessions, which may be in several processes at once after an upgrade."""

from tests.support.clients.modern import accept, elicit
from tests.support.puppet import CAPABILITIES
from tests.support.waiting import background, eventually


async def test_a_sticky_session_id_with_no_state_yet_outlives_its_process(site, operator):
    site.add("a", {"sessions": "sticky"})
    operator.start(site)
    first, second = await site.legacy_client("a"), await site.legacy_client("a")
    await first.delete()
    await operator.upgrade()
    assert await site.exited() == 0
    assert (await second.call()).report


async def test_a_legacy_client_cancels_and_resumes_what_it_began_before(site, operator, era):
    puppet = site.add("a", era=era)
    client = await operator.start(site).legacy_client("a")
    request, cancelled = (
        client.call_request(elicit(), ["gate", "end"]),
        client.call_request(["gate", "never"]),
    )
    async with client.stream(request) as receive:
        await client.respond(await receive(), accept())
    async with background(client.post(cancelled)) as replies:
        await puppet.reached("never")
        await operator.upgrade()
        await client.tell("notifications/cancelled", requestId=cancelled["id"])
        assert (await eventually(lambda: replies))[0].why == ("interrupted", "unknown")
    puppet.open("end")
    async with client.stream(last_event_id=receive.last_id) as resumed:
        assert (await resumed())["id"] == request["id"]


async def test_a_cancel_and_a_delete_reach_the_calls_in_every_process(site, operator):
    puppet = site.add("a", era="modern")
    client = await operator.start(site).legacy_client("a")
    first, second, third = (client.call_request(["gate", name]) for name in "123")
    async with background(client.post(first)) as oldest:
        await puppet.reached("1")
        await operator.upgrade()
        async with background(client.post(second)) as middle:
            await puppet.reached("2")
            await operator.upgrade()
            async with background(client.post(third)) as newest:
                await puppet.reached("3")
                await client.tell("notifications/cancelled", requestId=second["id"])
                await eventually(lambda: middle)
                assert oldest == newest == []
                assert (await client.delete()).status == 200
                await eventually(lambda: oldest and newest)
    assert [replies[0].why for replies in (oldest, middle, newest)] == [("interrupted", "unknown")] * 3
    assert (await client.call()).status == 404


async def test_a_session_that_shares_a_held_server_stays_deleted(site, operator):
    puppet = site.add("a", {"sessions": "single"})
    client = await operator.start(site).legacy_client("a")
    async with background(client.call(["gate", "never"])) as replies:
        await puppet.reached("never")
        await operator.upgrade()
        assert (await client.delete()).status == 200
        await eventually(lambda: replies)
    assert (await client.call()).status == 404


async def test_a_question_that_needs_the_get_stream_arrives(site, operator):
    puppet = site.add("a", era="modern")
    client = await operator.start(site).legacy_client("a")
    request = client.call_request(["gate", "go"], elicit())
    async with background(client.post(request, {"accept": "application/json"})) as replies:
        await puppet.reached("go")
        await operator.upgrade()
        async with client.stream() as receive:
            puppet.open("go")
            await client.respond(await receive(), accept())
        assert (await eventually(lambda: replies))[0].report["answers"] == [accept()]
    assert await site.exited() == 0


async def test_subscriptions_outlive_a_predecessor_whose_server_was_replaced(site, operator):
    capabilities = CAPABILITIES | {"resources": {"subscribe": True}}
    site.add("a", capabilities=capabilities)
    client = await operator.start(site).legacy_client("a")
    assert (await client.send("resources/subscribe", {"uri": "x://y"})).result == {}
    new = site.add("a", capabilities=capabilities)
    site.write()
    await operator.upgrade()
    assert await site.exited() == 0
    await operator.upgrade()  # while its client is still away
    assert (await client.call()).report
    [request] = await eventually(lambda: new.received("resources/subscribe"))
    assert request["params"]["uri"] == "x://y"
