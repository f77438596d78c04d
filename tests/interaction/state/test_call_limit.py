"""`max_concurrent_calls`: how many calls run at once on one session."""

import pytest

from tests.support.clients.modern import accept, elicit
from tests.support.waiting import advance, background, eventually, gather

WORK = [["mark", "begin"], ["sleep", 0.1], ["mark", "end"]]
ONE_AT_A_TIME = {"sessions": "single", "max_concurrent_calls": 1}


def most_at_once(puppet):
    running = most = 0
    for entry in puppet.journal:
        running += {"begin": 1, "end": -1}.get(entry.get("mark"), 0)
        most = max(most, running)
    return most


@pytest.mark.parametrize("limit", [1, 3])
async def test_the_calls_of_all_clients_keep_within_the_limit(site, era, over, limit):
    puppet = site.add("a", {"sessions": "single", "max_concurrent_calls": limit}, era=era, over=over)
    site.start()
    clients = [site.client("a"), site.client("a", capabilities={}), await site.legacy_client("a")]
    replies = await gather(*(client.call(*WORK) for client in clients * 4))
    assert all(reply.report for reply in replies)
    assert (puppet.runs, most_at_once(puppet)) == (12, limit)


async def test_it_holds_on_a_legacy_clients_own_session(site):
    puppet = site.add("a", {"max_concurrent_calls": 1})
    client = await site.start().legacy_client("a")
    assert all(reply.report for reply in await gather(*(client.call(*WORK) for _ in range(5))))
    assert (len(puppet.pids), most_at_once(puppet)) == (1, 1)


async def test_under_pooled_a_call_that_waits_gets_another_session(site):
    puppet = site.add("a", {"max_concurrent_calls": 1, "interactive": False})
    client = site.start().client("a")
    async with background(client.call(["gate", "never"])):
        await puppet.reached("never")
        assert (await client.call()).report["session"] == str(puppet.pids[1])


async def test_calls_go_in_order_lists_do_not_wait_and_a_long_wait_is_busy(site, era):
    puppet = site.add("a", ONE_AT_A_TIME, era=era)
    client = site.start().client("a")
    async with background(client.call(["gate", "end"], name="first")):
        await puppet.reached("end")
        late = await client.call(name="late")
        assert (late.why, "max_concurrent_calls (1)" in late.error["message"]) == (("busy", "not_run"), True)
        async with background(client.call(name="second")):
            await site.until("a", queued=1)
            async with background(site.client("a", capabilities={}).call(name="third")) as third:
                await site.until("a", queued=2)
                assert (await client.send("prompts/list")).result["prompts"]
                puppet.open("end")
                await eventually(lambda: third)
    assert [run["params"]["name"] for run in puppet.received("tools/call")] == ["first", "second", "third"]


@pytest.mark.parametrize("replies", [True, False])
async def test_a_cancelled_call_counts_until_the_server_replies_or_for_ten_seconds(site, era, replies):
    puppet = site.add("a", ONE_AT_A_TIME, era=era)
    client = site.start().client("a", capabilities={})
    async with background(client.call(["gate", "end"])):
        await puppet.reached("end")
    async with background(client.call()) as done:
        await advance(8)
        assert puppet.runs == 1
        if replies:
            puppet.open("end")
        await advance(0.1 if replies else 3)
        assert done[0].report["session"] == str(*puppet.pids)


async def test_a_waiting_call_does_not_go_on_without_the_sticky_state_that_it_was_meant_for(site):
    puppet = site.add("a", {"sessions": "sticky", "max_concurrent_calls": 1})
    client = await site.start().legacy_client("a")
    async with background(client.call(["gate", "end"], ["exit"])):
        await puppet.reached("end")
        async with background(client.call()) as replies:
            await site.until("a", queued=1)
            puppet.open("end")
            assert (await eventually(lambda: replies))[0].why == ("expired", "not_run")
    assert puppet.runs == 1


async def test_a_modern_servers_open_form_holds_up_no_call(site, client_era):
    site.add("a", ONE_AT_A_TIME, era="modern")
    client = await site.start().connect(client_era, "a")
    async with client.asked_call(elicit()) as asked:
        assert (await client.call()).report
        assert (await asked.answer(accept())).report["answers"] == [accept()]
