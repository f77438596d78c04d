"""Many callers of one server, and what one of them can do to the others."""

import itertools

import pytest
import trio

from bridge.upstream.pool import sessionless
from tests.support.clients.modern import LIST_ROOTS, ROOTS, Client, accept, elicit
from tests.support.puppet.intercept import intercept, posts
from tests.support.waiting import advance, background, eventually, gather


def callers(count):
    return {"tokens": {f"c{n}": f"t{n}" for n in range(count)}}


async def timed(call):
    began = trio.current_time()
    reply = await call
    return trio.current_time() - began, reply


# At max_sessions


async def test_callers_beyond_max_sessions_are_busy_in_time_however_many_sessions_start(site):
    site.add("a", {"max_sessions": 4, "queue_timeout": 2}, on={"initialize": [["sleep", 1]]})
    site.start(auth=callers(80))
    waits = await gather(*(timed(site.client("a", f"t{n}").call()) for n in range(80)))
    refused = [(seconds, reply.why) for seconds, reply in waits if "error" in reply.body]
    assert 60 < len(refused) <= 76
    assert {why for _, why in refused} == {("busy", "not_run")}
    # A few had a place to come, and the server's first start did not count against them.
    assert sorted(seconds for seconds, _ in refused)[-4] < 2.1
    assert max(seconds for seconds, _ in waits) < 4.5


async def test_a_pool_whose_sessions_come_and_go_is_busy_in_time_too(rig):
    flags = "--interactive", "true", "--max-sessions", 1, "--queue-timeout", 2, "--roots", "client"
    it = rig(*flags, on={"initialize": [["sleep", 1]]})
    # A session that has been given roots is closed, so each of these calls needs another.
    waits = await gather(*(timed(it.client.converse(LIST_ROOTS, answers=[ROOTS])) for _ in range(20)))
    assert max(seconds for seconds, _ in waits) < 6
    assert {reply.why for _, reply in waits if "error" in reply.body} == {("busy", "not_run")}


async def test_a_first_start_that_outlasts_queue_timeout_fails_no_caller_that_has_a_place(site):
    site.add("a", {"max_sessions": 4, "queue_timeout": 2}, on={"initialize": [["sleep", 10]]})
    site.start(auth=callers(4))
    assert all(reply.report for reply in await gather(*(site.client("a", f"t{n}").call() for n in range(4))))


# Crashes


@pytest.mark.parametrize("keys", [{}, {"sessions": "single"}], ids=["own process", "single"])
async def test_a_caller_whose_calls_crash_the_server_delays_only_itself(site, era, client_era, keys):
    site.add("a", keys, era=era)
    site.start(auth=callers(2))
    culprit = await site.connect(client_era, "a", "t0")
    crashes = [await timed(culprit.call(["exit"])) for _ in range(8)]
    assert {reply.why for _, reply in crashes} == {("server_exited", "unknown")}
    assert crashes[-1][0] > 5
    began = trio.current_time()
    assert (await (await site.connect(client_era, "a", "t1")).call()).report
    assert trio.current_time() - began < 1


async def test_one_failed_initialize_sends_no_call_back_to_an_era_that_refuses_calls(rig):
    it = rig("--era", "client", both="first", over="http", refuses_modern_calls="initialize is required")
    intercept(it, lambda request: "mcp-method" not in request.headers, 503)
    client = await it.legacy_client()
    it.http.intercept = lambda _: False
    assert (await client.call(["era"])).report["answers"] == ["legacy"]


# A cancelled call on a sticky session


@pytest.mark.parametrize("keys", [{}, {"isolate_callers": False}], ids=["anonymous", "not isolated"])
async def test_a_cancelled_calls_late_question_never_reaches_another_client(site, keys):
    puppet = site.add("a", {"sessions": "sticky", "interactive": True} | keys)
    site.start(**{"auth": callers(2)} if keys else {})
    leaver, other = (
        site.client("a", f"t{n}") if keys else site.client("a", name=f"program-{n}") for n in range(2)
    )
    async with background(leaver.call(["gate", "late"], elicit("for the one who left"))):
        await puppet.reached("late")
    async with background(other.call(["gate", "end"], elicit("mine"))) as asked:
        await advance(12)
        assert puppet.runs == 2
        puppet.open("late")
        await eventually(lambda: puppet.answers)
        puppet.open("end")
        await eventually(lambda: asked)
    assert puppet.answers[0]["code"] == -32603
    assert [question["params"]["message"] for question in asked[0].questions.values()] == ["mine"]


async def test_a_cancel_that_is_never_answered_keeps_questions_from_others_only_for_call_timeout(rig):
    it = rig("--sessions", "sticky", "--interactive", "true", "--call-timeout", 60)
    leaver, other = Client(it.daemon.url, name="one"), Client(it.daemon.url, name="other")
    async with background(leaver.call(["gate", "never"])):
        await it.reached("never")
    assert (await leaver.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
    assert (await other.call(elicit())).report["answers"][0]["code"] == -32603
    await advance(60)
    assert (await other.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
    assert len(it.pids) == 1


# A modern URL


def give_cookies(puppet):
    """Like a balancer, give a cookie of its own to each request that has none."""
    numbers = itertools.count()

    def hook(request):
        begin, cookie = (
            request.begin,
            {} if request.headers["cookie"] else {"set-cookie": f"n={next(numbers)}"},
        )
        request.begin = lambda status, headers: begin(status, headers | cookie)

    puppet.http.intercept = hook


def sent(puppet, header):
    return [request.headers[header] for request in posts(puppet, "tools/call")]


async def test_the_callers_of_a_modern_url_need_no_handshake_and_no_place(site):
    puppet = site.add("a", {"max_sessions": 2, "queue_timeout": 1}, era="modern", over="http")
    site.start(auth=callers(50))
    async with background(
        gather(*(site.client("a", f"t{n}").call(["gate", "all"]) for n in range(50)))
    ) as done:
        await puppet.reached("all", 50)
        puppet.open("all")
        await eventually(lambda: done)
    assert all(reply.report for reply in done[0])
    assert len(posts(puppet, "server/discover")) == 1


@pytest.mark.parametrize("forwards", [False, True], ids=["bridge's tokens", "forward_auth"])
async def test_each_of_them_keeps_its_own_cookie_and_credentials(site, client_era, forwards):
    puppet = site.add("a", {"max_sessions": 1, "forward_auth": forwards}, era="modern", over="http")
    give_cookies(puppet)
    site.start(**{} if forwards else {"auth": callers(4)})
    clients = [await site.connect(client_era, "a", f"t{n}") for n in range(4)]
    for client in clients * 3:
        assert (await client.call()).report
    cookies = sent(puppet, "cookie")
    assert (len(set(cookies[4:8])), cookies[4:8]) == (4, cookies[8:])
    assert all(first in (None, later) for first, later in zip(cookies[:4], cookies[4:8], strict=True))
    assert sent(puppet, "authorization") == [f"Bearer t{n}" if forwards else None for n in range(4)] * 3


async def test_no_cookie_or_token_crosses_between_callers_that_arrive_together(site):
    puppet = site.add("a", {"max_sessions": 2, "forward_auth": True}, era="modern", over="http")
    give_cookies(puppet)
    site.start()
    for _ in range(3):
        await gather(*(site.client("a", f"t{n}").call(name=f"t{n}") for n in range(20)))
    names, tokens, cookies = (sent(puppet, header) for header in ("mcp-name", "authorization", "cookie"))
    assert tokens == [f"Bearer {name}" for name in names]
    assert (len(cookies), all(cookies[20:])) == (60, True)
    pairs = {(name, cookie) for name, cookie in zip(names, cookies, strict=True) if cookie}
    assert len(pairs) == len({cookie for _, cookie in pairs}) == 20


async def offer_a_second_caller_more(site):
    """The second caller's session opens with the description that the first was given."""
    puppet = site.add("a", {"forward_auth": True}, era="modern", over="http", capabilities={"tools": {}})
    await site.start().client("a", "first").call()
    puppet.options["capabilities"] = {"tools": {"listChanged": True}, "resources": {"subscribe": True}}
    assert (await site.client("a", "second").call()).report
    assert len(posts(puppet, "server/discover")) == 1
    return puppet


async def test_a_listener_gets_what_the_server_offers_its_own_token(site):
    await offer_a_second_caller_more(site)
    wanted = {"toolsListChanged": True, "resourceSubscriptions": ["file:///x"]}
    async with site.client("a", "second").listen(**wanted) as receive:
        assert (await receive())["params"]["notifications"] == wanted


async def test_so_does_server_discover(site):
    puppet = await offer_a_second_caller_more(site)
    described = await site.client("a", "second").send("server/discover")
    assert described.result["capabilities"] == puppet.options["capabilities"]


@pytest.mark.parametrize("idle_for", [0, 3600], ids=["at once", "on a later upstream session"])
async def test_so_does_a_legacy_client(site, idle_for):
    puppet = await offer_a_second_caller_more(site)
    client = await site.legacy_client("a", "second")
    await advance(idle_for, at_once=True)
    more, puppet.options["capabilities"] = puppet.options["capabilities"], {"tools": {}}
    await site.client("a", "first").call()
    puppet.options["capabilities"] = more
    assert (await client.send("resources/subscribe", {"uri": "file:///x"})).result == {}


async def test_what_is_kept_for_them_is_bounded_and_refused_tokens_push_no_caller_out(site, monkeypatch):
    monkeypatch.setattr(sessionless, "SESSIONLESS_CALLERS", 3)
    puppet = site.add("a", {"forward_auth": True}, era="modern", over="http")
    give_cookies(puppet)
    real = site.start().client("a", "real")
    await real.call()
    intercept(puppet, lambda request: "real" not in request.headers["authorization"], 401)
    for n in range(10):
        assert (await site.client("a", f"made-up-{n}").call()).status == 401
    await site.until("a", sessions=3)
    await real.call()
    assert sent(puppet, "cookie")[-1] == "n=0"


async def test_a_new_caller_finds_that_the_url_has_gone_back_to_the_legacy_era(site, client_era):
    puppet = site.add("a", era="modern", over="http")
    site.start(auth=callers(2))
    await site.client("a", "t0").call()
    puppet.become("legacy")
    assert (await (await site.connect(client_era, "a", "t1")).call()).report["session"] == "session-1"


async def test_they_hold_no_more_streams_for_the_list_cache_than_max_sessions(site):
    hints = {"ttlMs": 60_000, "cacheScope": "private"}
    puppet = site.add("a", {"max_sessions": 2}, era="modern", over="http", hints=hints)
    site.start(auth=callers(5))
    for n in range(5):
        assert (await site.client("a", f"t{n}").send("tools/list")).result["tools"] == []
    assert len(puppet.http.listeners) == 2
