"""Health is true with no traffic, and says why and since when.

The admin listener only reports, so these tests read it to see what is known with nobody asking.
"""

import time
from contextlib import AsyncExitStack

import pytest

from tests.support.clients.modern import accept, elicit
from tests.support.observe import fetch
from tests.support.puppet.intercept import intercept
from tests.support.puppet.sessions import Session
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, gather

TOKENS = {"tokens": {name: name for name in ("ada", "bob", "cy", "di")}}


async def known(site):
    status = await site.status("a")
    return status["health"], status["reason"]


async def route(site):
    response = await site.get("/servers/a/healthz")
    return response.status_code, response.json()


async def is_up(site):
    return (await site.metrics())['server_up{server="a",side="current"}']


def mend(puppet):
    puppet.http.intercept = lambda request: False


def is_call(request):
    return request.message.get("method") == "tools/call"


@pytest.mark.parametrize("was_called", [True, False])
async def test_a_url_goes_down_and_recovers_with_nobody_asking(site, http_puppet, era, was_called):
    puppet = site.add("a", over="http", era=era)
    client = site.start().client("a")
    await (client.call() if was_called else advance(1))
    puppet.http.close()
    died = time.time()
    await advance(120)
    status = await site.status("a")
    assert (status["health"], status["reason"], await is_up(site)) == ("down", "unreachable", 0)
    assert "connect" in status["detail"]
    assert died <= status["since"] <= died + 20
    assert await route(site) == (503, {"status": "down", "reason": "unreachable"})

    puppet.http = http_puppet(puppet.home, {}, puppet.http.server_port)
    await advance(16)
    status = await site.status("a")
    assert (status["reason"], status["detail"], status["since"], await is_up(site)) == (None, None, None, 1)
    changes = site.daemon.events("the server is down", "the server is no longer down")
    assert [event["level"] for event in changes] == ["warning", "info"]
    assert puppet.runs == was_called


async def test_so_does_a_server_behind_a_gateway_that_still_takes_connections(site, era):
    puppet = site.add("a", over="http", era=era)
    site.start()
    await advance(100)
    assert (await known(site), puppet.journal) == (("idle", None), [])
    intercept(puppet, lambda _: True, 502, "Bad Gateway")
    await advance(41)
    assert (await known(site))[0] == "down"
    mend(puppet)
    await advance(16)
    assert await known(site) == ("idle", None)


async def test_an_idle_command_is_never_started(site):
    puppet = site.add("a")
    site.start()
    for _ in range(3):
        await advance(300)
        assert await route(site) == (200, {"status": "idle"})
    assert puppet.pids == []


async def test_a_command_that_did_not_start_is_tried_quietly_until_it_is_repaired(site):
    puppet = site.add("a", {"era": "legacy"}, on={"initialize": [["stderr", "no database\n"]]})
    puppet.become("modern")  # which refuses `initialize`
    assert (await site.start().client("a").call()).why == ("start_failed", "not_run")
    since = (await site.status("a"))["since"]
    await advance(600)
    status = await site.status("a")
    assert (status["health"], status["reason"], status["since"]) == ("down", "start_failed", since)
    assert 5 < len(puppet.pids) < 20
    assert len(site.daemon.events("stderr")) == 1

    puppet.become("legacy")
    await advance(61)
    assert await known(site) == ("idle", None)
    starts = len(puppet.pids)
    await advance(600)
    assert (len(puppet.pids), any(map(alive, puppet.pids)), puppet.runs) == (starts, False, 0)


@pytest.fixture
def runs_once(site, monkeypatch):
    """A pooled command that exits if its first process is still running."""
    puppet, serve = site.add("a", {"interactive": True, "era": "legacy", "idle_timeout": 100}), Session.serve

    async def serve_if_alone(session, request):
        if session.runtime.pid != puppet.pids[0] and alive(puppet.pids[0]):
            session.runtime.exit(3)
        else:
            await serve(session, request)

    monkeypatch.setattr(Session, "serve", serve_if_alone)
    return puppet


async def test_a_command_that_cannot_run_twice_is_up_while_its_one_process_serves(site, runs_once):
    client = site.start().client("a")
    assert all(reply.report for reply in await gather(client.call(["sleep", 3]), client.call(["sleep", 3])))
    starts = len(runs_once.pids)
    assert starts > 1
    for _ in range(20):
        assert await route(site) == (200, {"status": "ok"})
        await advance(30)
        assert (await client.call()).report
    await advance(101)
    assert (await known(site), len(runs_once.pids)) == (("idle", None), starts)


async def test_a_check_pings_that_process_and_starts_none_beside_it(site, runs_once):
    site.start(auth=TOKENS)
    await site.client("a", "ada").call()
    assert (await site.client("a", "bob").call()).why == ("start_failed", "not_run")
    assert await known(site) == ("down", "start_failed")
    await advance(10)
    assert (await known(site), len(runs_once.pids)) == (("ok", None), 2)


async def test_a_server_that_a_check_found_repaired_takes_a_call_without_a_pause(site, http_puppet):
    puppet = site.add("a", {"queue_timeout": 3}, over="http")
    puppet.http.close()
    client = site.start().client("a")
    for _ in range(8):  # the pause between calls' attempts grows to its longest
        await advance(31)
        assert (await client.call()).why == ("unreachable", "not_run")
    puppet.http = http_puppet(puppet.home, {}, puppet.http.server_port)
    await advance(1)
    assert await route(site) == (200, {"status": "idle"})
    began = time.time()
    assert (await client.call()).report
    assert time.time() - began < 1  # of the mock clock


async def test_a_check_gives_way_to_a_call_so_that_a_single_server_never_runs_twice(site):
    puppet = site.add("a", {"era": "legacy", "sessions": "single"}, on={"initialize": [["gate", "go"]]})
    puppet.become("modern")
    puppet.open("go")
    client = site.start().client("a")
    await client.call()
    (puppet.home / "go").unlink()
    puppet.become("legacy")
    await puppet.reached("go", 2)
    async with background(client.call()) as replies:
        await puppet.reached("go", 3)
        assert list(map(alive, puppet.pids)) == [False, False, True]
        puppet.open("go")
        await advance(1)
    assert replies[0].report["session"] == str(puppet.pids[2])


@pytest.mark.parametrize(("status", "reason"), [(500, "upstream_error"), (401, "upstream_auth")])
async def test_a_url_that_refuses_everything_is_failing_until_a_check_succeeds(site, era, status, reason):
    puppet = site.add("a", over="http", era=era)
    client = site.start().client("a")
    await client.call()
    intercept(puppet, "POST", status, "a private word")
    for _ in range(3):
        assert await known(site) == ("ok", None)
        assert (await client.call()).why[0] == reason
    await advance(400)
    assert (await known(site), await is_up(site)) == (("failing", reason), 0)
    assert (await site.status("a"))["detail"].endswith(f"The server answered HTTP {status}.")
    assert await route(site) == (503, {"status": "failing", "reason": reason})
    mend(puppet)
    await advance(16)
    assert (await known(site), puppet.runs) == (("ok", None), 1)


@pytest.mark.parametrize(("step", "reason"), [("exit", "server_exited"), ("hang", "timeout")])
async def test_a_command_whose_calls_keep_failing_is_failing_until_one_works(site, era, step, reason):
    site.add("a", {"call_timeout": 5}, era=era)
    client = site.start().client("a")
    for _ in range(3):
        assert (await client.call([step])).why[0] == reason
    assert (await client.send("prompts/list")).result  # which proves nothing about tools
    assert await route(site) == (503, {"status": "failing", "reason": reason})
    assert (await client.call()).report
    assert await route(site) == (200, {"status": "ok"})


async def test_where_only_a_call_can_tell_a_balancer_is_soon_asked_for_one(site):
    puppet = site.add("a", over="http")
    client = site.start().client("a")
    intercept(puppet, is_call, 500)
    for _ in range(3):
        await client.call()
    assert (await route(site))[0] == 503
    await advance(31)
    assert await route(site) == (200, {"status": "failing", "reason": "upstream_error"})
    await advance(270)
    assert (await known(site))[1] is None


async def test_errors_that_the_server_gives_are_no_failures(site, era):
    site.add("a", era=era)
    client = site.start().client("a")
    for _ in range(4):
        await client.call(["finish", {"error": {"code": -32603, "message": "No"}}])
    assert await known(site) == ("ok", None)


async def test_one_crash_is_one_failure_however_many_calls_it_ends(site):
    site.add("a", {"interactive": False})
    client = site.start().client("a")
    replies = await gather(*(client.call(["meet", 4], ["exit"]) for _ in range(4)))
    assert {reply.why[0] for reply in replies} == {"server_exited"}
    assert await known(site) == ("idle", None)


async def test_one_callers_crashes_do_not_condemn_a_server_that_serves_others(site):
    site.add("a")
    site.start(auth=TOKENS)
    await site.client("a", "di").call()
    for _ in range(4):
        await site.client("a", "ada").call(["exit"])
    assert await known(site) == ("ok", None)
    for name in "bob", "cy":
        await site.client("a", name).call(["exit"])
    assert await known(site) == ("failing", "server_exited")


@pytest.mark.parametrize(
    ("share", "counts"), [({"percent": 0}, False), ({"percent": 10}, True), ({"callers": ["ada"]}, True)]
)
async def test_a_next_that_is_down_counts_if_it_takes_calls(site, share, counts):
    new = site.puppet(over="http")
    site.add("a", {"next": new.table | share})
    site.start(auth=TOKENS)
    new.http.close()
    await advance(11)
    status = await site.status("a")
    assert (status["health"], status["next_health"], status["next_reason"]) == ("idle", "down", "unreachable")
    down = (503, {"status": "down", "reason": "unreachable"})
    assert await route(site) == (down if counts else (200, {"status": "idle"}))
    assert f"seconds: {status['next_detail']}".replace("'", "&#39;") in (await fetch(site.admin)).text


async def test_a_server_that_a_reload_adds_is_checked_and_one_that_it_removes_is_not(site):
    removed = site.add("b", over="http")
    site.start()
    site.add("a", over="http").http.close()
    await advance(1)
    del site.config["servers"]["b"]
    await site.reload()
    await advance(100)
    assert (await known(site), removed.http.requests) == (("down", "unreachable"), [])


async def test_an_open_form_holds_up_a_changed_single_server_only_briefly(site, era, client_era):
    old = site.add("a", {"sessions": "single"}, era=era)
    client = await site.start().connect(client_era, "a")
    async with client.asked_call(elicit()) as asked:
        new = site.add("a", {"sessions": "single"}, era=era)
        await site.reload()
        async with background(site.client("a").call()) as replies:
            await advance(14)
            assert await route(site) == (503, {"status": "down", "reason": "replacing"})
            assert "old process" in (await site.status("a"))["detail"]
            assert new.pids == []
            await advance(2)
        assert replies[0].report["session"] == str(*new.pids)
        assert (await asked.answer(accept())).why == ("interrupted", "unknown")
    assert (await route(site), alive(*old.pids), new.runs) == ((200, {"status": "ok"}), False, 1)


async def test_a_call_that_is_running_on_a_changed_single_server_may_finish(site, era):
    old = site.add("a", {"sessions": "single"}, era=era)
    async with background(site.start().client("a").call(["sleep", 100])) as replies:
        await site.until("a", running=1, sessions=1)
        site.add("a", {"sessions": "single"})
        await site.reload()
        await advance(90)
        assert await known(site) == ("down", "replacing")
        await advance(11)
    assert replies[0].report["session"] == str(*old.pids)
    assert await known(site) == ("idle", None)


async def test_a_failed_calls_line_has_its_error_code(site, era, client_era):
    site.add("a", era=era)
    client = await site.start().connect(client_era, "a")
    await client.call()
    await client.call(["finish", {"error": {"code": -31000, "message": "a private word"}}])
    crashed = await client.call(["exit"])
    lines = [(line["outcome"], line.get("code")) for line in site.daemon.events("call")[-3:]]
    assert lines == [("ok", None), ("error", -31000), ("server_exited", crashed.error["code"])]
    assert "private" not in site.daemon.log


@pytest.mark.parametrize("ending", ["answer", "cancel", "answer_timeout"])
async def test_a_legacy_clients_waiting_call_counts_as_parked(site, era, over, ending):
    site.add("a", {"answer_timeout": 100}, era=era, over=over)
    client = await site.start().legacy_client("a")

    async def counts():
        status = await site.status("a")
        return (await site.metrics())['parked_calls{server="a"}'], status["parked"], status["running"]

    async with client.stream(request := client.call_request(elicit())) as receive:
        question = await receive()
        await advance(5)
        assert await counts() == (1, 1, 0)
        [parked] = (await site.status("a"))["parked_calls"]
        assert (parked["name"], parked["seconds"]) == ("run", 5)
        if ending == "answer":
            await client.respond(question, accept())
        elif ending == "cancel":
            await client.tell("notifications/cancelled", requestId=request["id"])
        await advance(100 if ending == "answer_timeout" else 1)
        assert await counts() == (0, 0, 0)


async def test_each_waiting_call_counts_until_its_client_session_ends(site, era, over):
    site.add("a", era=era, over=over)
    clients = [await site.start().legacy_client("a"), await site.legacy_client("a")]
    async with AsyncExitStack() as stack:
        for client in clients:
            receive = await stack.enter_async_context(client.stream(client.call_request(elicit())))
            await receive()
        if era == "modern":  # a question that its client cannot be asked holds no call
            await (await site.legacy_client("a", capabilities={})).call(elicit())
        for left, client in zip([2, 1], clients, strict=True):
            await site.until("a", parked=left, running=0)
            await client.delete()
        await site.until("a", parked=0, running=0)
