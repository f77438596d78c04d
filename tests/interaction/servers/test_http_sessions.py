"""What keeps a session at a URL, its id and its cookies, and what happens when the server forgets it."""

import itertools
import json

import pytest

from tests.support.clients.modern import accept, elicit
from tests.support.puppet.intercept import error_body, intercept, own_error, posts
from tests.support.waiting import advance, background, eventually, gather

TOKENS = {"tokens": {"ada": "ada-token", "bob": "bob-token"}}


def is_stale(it):
    return lambda request: request.headers["mcp-session-id"] not in (None, *it.http.sessions)


def add_headers(it, headers_for, answers=lambda request: False):
    """Add `headers_for(request)` to the puppet's responses. `answers(request)` may answer in its place."""

    def hook(request):
        begin = request.begin
        request.begin = lambda status, headers: begin(status, headers | headers_for(request))
        return answers(request)

    it.http.intercept = hook


def cookies_of_calls(it):
    return [request.headers["cookie"] for request in posts(it, "tools/call")]


@pytest.mark.parametrize(
    "refusal",
    [
        (401, "Unauthorized: Session not found"),
        (401, error_body("Unauthorized: No valid session ID provided")),
        (401,),
        (403, "Forbidden"),
        (410,),
        (400, "Bad Request"),
        (422, "Unexpected message, expect initialize request"),
        (401, own_error("Who are you?", -32001)),
    ],
    ids=range(8),
)
async def test_a_session_that_is_refused_with_another_4xx_is_replaced(rig, refusal, client_era):
    it = rig("--interactive", "false", over="http")
    client = await it.connect(client_era)
    first = (await client.call()).report["session"]
    intercept(it, lambda request: request.command == "POST" and is_stale(it)(request), *refusal)
    it.http.sessions.clear()
    replies = await gather(*(client.call() for _ in range(5)))
    [second] = {reply.report["session"] for reply in replies}
    assert (it.runs, list(it.http.sessions)) == (6, [second])
    assert second != first


async def test_a_401_to_the_old_session_costs_one_new_session(rig, client_era):
    it = rig(over="http")
    client = await it.connect(client_era)
    await client.call()
    it.http.unknown_session = (401,)
    it.http.sessions.clear()
    assert (await client.call()).report["session"] == "session-2"
    assert len(posts(it, "initialize")) == 2


@pytest.mark.parametrize("status", [500, 503])
async def test_after_a_5xx_to_a_lost_session_the_call_is_not_sent_again_and_the_next_works(
    rig, status, client_era
):
    it = rig(over="http")
    client = await it.connect(client_era)
    await client.call()
    it.http.unknown_session = (status, "TypeError: transport is undefined")
    it.http.sessions.clear()
    assert (await client.call()).why == ("upstream_error", "unknown")
    assert len(posts(it, "tools/call")) == 2
    assert (await client.call()).report


@pytest.mark.parametrize("status", [400, 401, 403, 410, 422])
@pytest.mark.parametrize("spell", [str, error_body])
async def test_a_tool_that_fails_and_ends_its_session_is_not_called_again(rig, status, spell, client_era):
    it = rig(over="http")
    client = await it.connect(client_era)
    it.http.unknown_session = (status, spell("Refused"))
    intercept(it, "tools/call", status, lambda _: it.http.sessions.clear() or spell("charged, then crashed"))
    failed = await client.call()
    assert "charged" in failed.error["message"]
    assert "not_run" not in failed.text
    assert len(posts(it, "tools/call")) == 1
    intercept(it, "nothing")
    assert (await client.call()).report


async def test_nor_is_one_that_sounds_like_a_lost_session_just_before_the_server_is_replaced(rig):
    it = rig(over="http")
    await it.call()
    failure = own_error("Session not found", -32000)
    intercept(it, "tools/call", 400, lambda request: it.become("modern") or failure(request))
    assert "not_run" not in (await it.call()).text
    assert len(posts(it, "tools/call")) == 2


@pytest.mark.parametrize("status", [401, 403, 410])
@pytest.mark.parametrize(
    "words",
    [
        lambda request, count: json.dumps(
            {"error": "Refused", "at": f"10:00:{count}Z", "trace": f"a{count}"}
        ),
        lambda request, count: json.dumps({"error": "Refused", "id": request.message["id"]}),
        lambda request, count: f"Refused {request.message['method']}",
        lambda request, count: error_body(f"Refused, request {count}", id=request.message["id"]),
    ],
    ids=range(4),
)
async def test_a_refusal_may_name_its_request_or_the_time(rig, status, words):
    it, counts = rig(over="http"), itertools.count()
    await it.call()
    intercept(it, lambda r: "id" in r.message and is_stale(it)(r), status, lambda r: words(r, next(counts)))
    it.http.sessions.clear()
    assert (await it.call()).report
    assert it.runs == 2


@pytest.mark.parametrize("status", [400, 409, 423, 503])
async def test_a_session_that_takes_one_request_at_a_time_is_not_lost(rig, status):
    it = rig(over="http")
    client = await it.legacy_client()
    async with background(client.call(["gate", "first"])) as replies:
        await it.reached("first")
        intercept(it, lambda request: request.headers["mcp-session-id"] == "session-1", status, "Busy")
        assert (await client.call()).why[0] == "upstream_error"
        await advance(5)
        intercept(it, "nothing")
        it.open("first")
        await eventually(lambda: replies)
    assert [reply.report["session"] for reply in (*replies, await client.call())] == ["session-1"] * 2


@pytest.mark.parametrize("status", [400, 401, 403, 500, 503])
@pytest.mark.parametrize("refused", ["POST", "tools/call"])
async def test_trouble_that_is_not_about_the_session_keeps_it_and_repeats_no_call(
    rig, status, refused, client_era
):
    it = rig(over="http")
    client = await it.connect(client_era)
    await client.call()
    intercept(it, refused, status)
    assert (await client.call()).why[0] == ("upstream_auth" if status in (401, 403) else "upstream_error")
    assert len(posts(it, "tools/call")) == 2
    intercept(it, "nothing")
    assert (await client.call()).report["session"] == "session-1"


async def test_a_401_to_the_new_session_too_is_about_credentials(rig, client_era):
    it = rig(over="http")
    client = await it.connect(client_era)
    await client.call()
    it.http.sessions.clear()
    stale = is_stale(it)
    intercept(it, lambda request: stale(request) or request.message.get("method") == "tools/call", 401)
    assert (await client.call()).why == ("upstream_auth", "not_run")
    assert (len(posts(it, "tools/call")), it.runs) == (3, 1)


async def test_a_server_that_gives_every_session_401_wants_credentials(rig, client_era):
    it = rig(over="http")
    client = await it.connect(client_era)
    await client.call()
    intercept(it, lambda request: request.headers["mcp-session-id"], 401)
    assert (await client.call()).why == ("upstream_auth", "not_run")
    assert (len(posts(it, "tools/call")), len(posts(it, "initialize"))) == (2, 2)


async def test_a_session_that_is_only_a_cookie_is_replaced_when_the_server_forgets_it(rig):
    it, sessions, forgotten = rig("--era", "legacy", over="http"), itertools.count(1), set()

    def answers(request):
        if is_refused := request.headers["cookie"] in forgotten:
            request.answer(401)
        elif request.headers["cookie"]:
            request.headers["mcp-session-id"] = request.headers["cookie"].removeprefix("id=")
        return is_refused

    def headers_for(request):
        opens = request.message.get("method") == "initialize"
        return {"mcp-session-id": ""} | ({"set-cookie": f"id=session-{next(sessions)}"} if opens else {})

    add_headers(it, headers_for, answers)
    forgotten.add(f"id={(await it.call()).report['session']}")
    assert ((await it.call()).report["session"], it.runs) == ("session-2", 2)


async def test_the_get_stream_finds_a_restart_before_any_call_does(rig):
    it = rig(over="http")
    await it.call()
    it.http.unknown_session = (401,)
    it.http.end_streams()
    await advance(5)
    assert (await it.call()).report["session"] == "session-2"
    assert len(posts(it, "tools/call")) == 2


async def test_a_404_to_a_notification_that_the_server_does_not_know_keeps_the_session(rig):
    it = rig(over="http")
    client = await it.legacy_client()
    await client.call()
    intercept(it, "notifications/roots/list_changed", 404)
    await client.post({"jsonrpc": "2.0", "method": "notifications/roots/list_changed"})
    await advance(1)
    assert len(posts(it, "notifications/roots/list_changed")) == 1
    assert (await client.call()).report["session"] == "session-1"


async def test_a_session_id_that_comes_only_after_initialize_is_used(rig, client_era):
    it = rig(over="http", json=True)

    def headers_for(request):
        return {"mcp-session-id": "" if request.message.get("method") == "initialize" else "session-1"}

    def answers(request):
        if is_first := request.message.get("method") == "notifications/initialized":
            request.answer(202)
        return is_first

    add_headers(it, headers_for, answers)
    assert (await (await it.connect(client_era)).call()).report["session"] == "session-1"


@pytest.mark.parametrize("status", [400, 404, 405, 500])
async def test_a_refused_delete_is_no_trouble(rig, status):
    it = rig(over="http")
    intercept(it, "DELETE", status)
    await it.call()
    await it.daemon.stop()
    assert [request.command for request in it.http.requests].count("DELETE") == 1
    assert '"error"' not in it.daemon.log


# Cookies


def balance(it):
    """Refuse a request that lacks the cookie of its session's backend, as any other backend would."""
    backends, dead = itertools.count(1), set()

    def answers(request):
        cookie = request.headers["cookie"]
        has_session = request.headers["mcp-session-id"] or "?to=" in request.path
        if status := 503 if cookie in dead else 404 if has_session and not cookie else None:
            request.answer(status)
        return status

    add_headers(
        it,
        lambda request: {} if request.headers["cookie"] else {"set-cookie": f"node={next(backends)}; Path=/"},
        answers,
    )
    return dead


@pytest.mark.parametrize("options", [{}, {"sse": True}], ids=["http", "sse"])
@pytest.mark.parametrize("sessions", ["pooled", "single"])
async def test_a_balancers_cookie_goes_with_every_request_of_its_session(rig, options, sessions, client_era):
    it = rig("--sessions", sessions, over="http", **options)
    balance(it)
    client = await it.connect(client_era)
    assert (await client.converse(elicit(), answers=[accept()])).report["session"] == "session-1"
    await it.daemon.stop()
    ours = [each for each in it.http.requests if each.headers["mcp-session-id"] or "?to=" in each.path]
    [cookie] = {request.headers["cookie"] for request in ours}
    assert cookie.startswith("node=")


async def test_a_cookie_for_a_backend_that_has_gone_is_given_up(rig, era, client_era):
    it = rig(over="http", era=era)
    dead = balance(it)
    client = await it.connect(client_era)
    await client.call()
    dead.update(cookies_of_calls(it))
    assert (await client.call()).why == ("upstream_error", "unknown")
    assert (await client.call()).report
    assert it.runs == 2


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [None, None, "user=1", "user=2"]),
        ({"isolate_callers": False}, [None] * 4),
        ({"sessions": "single"}, [None] * 4),
    ],
    ids=["apart", "not isolated", "single"],
)
async def test_a_cookie_that_one_callers_call_sets_never_goes_with_anothers(
    site, keys, expected, era, client_era
):
    it, users = site.add("a", keys, over="http", era=era), itertools.count(1)

    def headers_for(request):
        return {"set-cookie": f"user={next(users)}"} if request.message.get("method") == "tools/call" else {}

    add_headers(it, headers_for)
    site.start(auth=TOKENS)
    ada, bob = [await site.connect(client_era, "a", token) for token in TOKENS["tokens"].values()]
    for client in ada, bob, ada, bob:
        assert "set-cookie" not in (await client.call()).headers
    assert cookies_of_calls(it) == expected


async def test_a_shared_sessions_cookie_can_be_prolonged_with_new_attributes(rig):
    it = rig("--sessions", "single", over="http")
    lines = {"initialize": "node=1", "tools/call": "node=1; Max-Age=0"}
    add_headers(it, lambda request: {"set-cookie": lines.get(request.message.get("method"), "other=1")})
    await it.call(), await it.call()
    assert cookies_of_calls(it) == ["node=1; other=1", "other=1"]


@pytest.mark.parametrize(
    ("line", "returned"),
    [
        ("a=1; Path=/mcp; HttpOnly; SameSite=Lax", "own=1; a=1"),
        ('a="x y"', 'own=1; a="x y"'),
        ("a=1; Path=/other", "own=1"),
        ("a=1; Domain=example.com", "own=1"),
        ("a=1; Secure", "own=1"),
        ("a=1; Max-Age=0", "own=1"),
        ("own=2", "own=1"),
        ("a=" + "x" * 20_000, "own=1"),
        ("a=caf\xe9".encode(), "own=1"),
        ("=; ;=", "own=1"),
    ],
    ids=range(10),
)
async def test_cookies_follow_the_usual_rules_and_join_the_configured_ones(rig, line, returned):
    it = rig("--header", "Cookie: own=1", over="http")
    add_headers(it, lambda _: {"set-cookie": line})
    assert (await it.call()).report
    assert cookies_of_calls(it) == [returned]
