"""What a bridge finishes, refuses and gives up after SIGTERM."""

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import accept, elicit
from tests.support.clients.tasks import WITH_TASKS, offering, start, until
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, eventually


async def test_a_drain_refuses_new_calls_ends_streams_and_finishes_what_is_in_flight(site):
    puppet = site.add("a", {"interactive": True})
    site.start(drain_timeout=600)
    client, busy, idle = site.client("a"), await site.legacy_client("a"), await site.legacy_client("a")
    parked = await client.call(elicit(), elicit())
    async with (
        background(client.call(["gate", "running"])) as running,
        busy.stream(busy.call_request(elicit())) as legacy_call,
        client.listen(toolsListChanged=True) as listener,
        idle.stream() as idle_stream,
    ):
        question, _, _ = await legacy_call(), await listener(), await puppet.reached("running")
        await site.drain()
        assert (await listener())["result"]["resultType"] == "complete"
        assert await listener() is None
        assert await idle_stream() is None
        assert [(await site.get(path)).status_code for path in ("/readyz", "/healthz")] == [503, 200]
        newcomer = LegacyClient(site.url("a"))
        for refused in await client.call(), await busy.call(), await newcomer.post(newcomer.greeting()):
            assert (refused.status, refused.why) == (503, ("draining", "not_run"))
            assert refused.body["id"] == refused.request["id"]
        await busy.respond(question, accept())
        assert "result" in await legacy_call()
        puppet.open("running")
        assert (await eventually(lambda: running))[0].report
    done = await client.answer(await client.answer(parked, accept("1")), accept("2"))
    assert done.report["answers"] == [accept("1"), accept("2")]
    assert await site.exited() == 0
    assert puppet.runs == 3
    assert not any(map(alive, puppet.pids))


async def test_with_nothing_in_flight_it_does_not_wait(site, era, client_era):
    site.add("a", era=era)
    client = await site.start(drain_timeout=600).connect(client_era, "a")
    await client.call()
    await site.drain()
    assert await site.exited() == 0


async def test_a_call_still_parked_at_drain_timeout_is_given_up(site):
    puppet = site.add("a")
    await site.start(drain_timeout=0.3).client("a").call(elicit())
    await site.drain()
    assert await site.exited() == 0
    assert site.daemon.events("drain_timeout has passed")[0]["interrupted"] == 1
    assert not alive(puppet.pids[0])


async def test_a_second_signal_cuts_the_drain_short(site, era):
    site.add("a", era=era)
    await site.start(drain_timeout=600).client("a").call(elicit())
    await site.drain()
    site.daemon.process.terminate()
    assert await site.exited() == 0


async def test_a_drain_waits_for_the_round_that_a_modern_child_has_open(site):
    site.add("a", era="modern")
    client = site.start(drain_timeout=600).client("a")
    asked = await client.call(elicit())
    await site.drain()
    await advance(10)
    assert (await client.answer(asked, accept())).report
    assert await site.exited() == 0


async def test_a_drain_waits_for_a_childs_own_task(site, era):
    puppet = site.add("a", **offering(era))
    site.start(drain_timeout=600)
    client = site.client("a", capabilities=WITH_TASKS) if era == "modern" else await site.legacy_client("a")
    task = await start(client, ["gate", "end"], task={})
    await site.drain()
    await advance(10)
    puppet.open("end")
    await until(client, task, status="completed")
    if era == "legacy":
        assert (await client.send("tasks/result", {"taskId": task["taskId"]})).report
    assert await site.exited() == 0


async def test_a_running_call_is_answered_at_shutdown(rig, era, client_era):
    it = rig("--drain-timeout", 0.2, era=era)
    client = await it.connect(client_era)
    async with background(client.call(["gate", "never"])) as running:
        await it.reached("never")
        it.daemon.process.terminate()
        await eventually(lambda: running)
    assert running[0].why == ("interrupted", "unknown")
    assert await it.daemon.process.wait(30) == 0
