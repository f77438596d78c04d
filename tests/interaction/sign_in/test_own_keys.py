"""`per_caller`: callers who bring their own `env` or `headers` to a server."""

import pytest

from tests.support.puppet.intercept import intercept, posts
from tests.support.sign_in.steps import TOKENS, token
from tests.support.waiting import advance, background, gather


def own_env(**keys):
    return {caller: {"env": {"KEY": key}} for caller, key in keys.items()}


async def key_and_session(site, caller, era="modern"):
    report = (await (await site.connect(era, "a", token(caller))).call(["environment"])).report
    return (report["answers"][0]["KEY"], report["answers"][0]["COMMON"]), report["session"]


@pytest.mark.parametrize("isolates", [True, False])
async def test_each_caller_runs_the_command_with_its_own_env(site, era, client_era, isolates):
    keys = {"env": {"KEY": "common", "COMMON": "yes"}, "per_caller": own_env(ada="adas", bob=7)}
    site.add("a", keys | {"isolate_callers": isolates}, era=era)
    site.start(auth=TOKENS)
    seen = await gather(*(key_and_session(site, caller, client_era) for caller in ["ada", "bob", "cy"] * 3))
    assert [env for env, _ in seen] == [("adas", "yes"), ("7", "yes"), ("common", "yes")] * 3


@pytest.mark.parametrize("isolates", [True, False])
async def test_each_caller_sends_its_own_headers_and_has_its_own_lists(site, era, isolates):
    keys = {
        "headers": {"X-Key": "common", "X-Team": "all"},
        "per_caller": {caller: {"headers": {"x-key": caller}} for caller in ("ada", "bob")},
        "isolate_callers": isolates,
    }
    puppet = site.add(
        "a", keys, over="http", era=era, prompts=[], hints={"ttlMs": 60_000, "cacheScope": "public"}
    )
    site.start(auth=TOKENS)
    for caller in ["ada", "cy", "bob"] * 2:
        await site.client("a", token(caller)).send("prompts/list")
        await site.client("a", token(caller)).call()
    for method, rounds in ("prompts/list", 1), ("tools/call", 2):
        sent = [request.headers.get_all("x-key") for request in posts(puppet, method)]
        assert sent == [["ada"], ["common"], ["bob"]] * rounds
    assert {request.headers["x-team"] for request in puppet.http.requests} == {"all"}


@pytest.mark.parametrize(("status", "reason"), [(401, "upstream_auth"), (400, "start_failed")])
async def test_a_wrong_or_missing_key_holds_back_no_other_caller(site, era, status, reason):
    keys = {"per_caller": {caller: {"headers": {"X-Key": f"key-of-{caller}"}} for caller in ("ada", "bob")}}
    puppet = site.add("a", keys | {"headers": {"X-Team": "all"}}, over="http", era=era)
    intercept(puppet, lambda request: request.headers["x-key"] != "key-of-ada", status, "not key-of-bob")
    site.start(auth=TOKENS)
    for caller in ["bob", "cy"] * 5:
        refused = await site.client("a", token(caller)).call()
        assert (refused.why, "key-of" in refused.text) == ((reason, "not_run"), False)
    assert (await site.get("/servers/a/healthz")).status_code == 200
    assert (await site.client("a", token("ada")).call()).report


@pytest.mark.parametrize("unlucky", ["bob", "cy"], ids=["a wrong key", "no key"])
async def test_a_command_that_does_not_start_for_one_caller_starts_for_another(site, unlucky):
    script = [["unless_env", "KEY", "key-of-ada", ["stderr", "bad key-of-bob\n"], ["exit"]]]
    puppet = site.add("a", {"per_caller": own_env(ada="key-of-ada", bob="key-of-bob")}, at_start=script)
    site.start(auth=TOKENS)
    for _ in range(30):
        assert (await site.client("a", token(unlucky)).call()).why == ("start_failed", "not_run")
    assert len(puppet.pids) < 15
    failed, done = await gather(*(site.client("a", token(caller)).call() for caller in (unlucky, "ada")))
    assert (failed.why[0], bool(done.report)) == ("start_failed", True)
    assert "key-of" not in site.daemon.log
    assert (await site.get("/servers/a/healthz")).status_code == 200


async def test_a_reload_of_one_callers_key_restarts_only_that_callers_server(site):
    keys = {
        "env": {"KEY": "common", "COMMON": ""},
        "sessions": "sticky",
        "per_caller": own_env(ada="1", bob="2"),
    }
    site.add("a", keys)
    site.start(auth=TOKENS)
    before = [await key_and_session(site, caller) for caller in TOKENS["tokens"]]
    site.config["servers"]["a"]["per_caller"] = own_env(ada="1", cy="3")
    assert (await site.reload())["changed"] == ["a"]
    await advance(5)
    after = [await key_and_session(site, caller) for caller in TOKENS["tokens"]]
    assert [env[0] for env, _ in after] == ["1", "common", "3"]
    assert [old[1] == new[1] for old, new in zip(before, after, strict=True)] == [True, False, False]


async def test_a_session_that_was_starting_with_a_withdrawn_key_takes_no_later_call(site):
    keys = {"env": {"COMMON": ""}, "per_caller": own_env(ada="old")}
    puppet = site.add("a", keys, at_start=[["gate", "start"]])
    site.start(auth=TOKENS)

    async def rekey():
        await puppet.reached("start")
        site.config["servers"]["a"]["per_caller"] = own_env(ada="new")
        await site.reload()
        puppet.open("start")

    await gather(key_and_session(site, "ada"), rekey())
    assert (await key_and_session(site, "ada"))[0][0] == "new"


async def test_next_gets_no_callers_key(site):
    site.add("a", {"per_caller": own_env(ada="adas"), "next": site.puppet().table | {"percent": 100}})
    done = await site.start(auth=TOKENS).client("a", token("ada")).call(["environment"])
    assert "KEY" not in done.report["answers"][0]


async def test_a_start_that_hangs_for_one_key_holds_back_no_other(site):
    script = [["unless_env", "KEY", "adas", ["gate", "never"]]]
    puppet = site.add("a", {"per_caller": own_env(ada="adas", bob="bobs")}, at_start=script)
    site.start(auth=TOKENS)
    async with background(site.client("a", token("bob")).call()) as bobs:
        await puppet.reached("never")
        assert (await site.client("a", token("ada")).call()).report
        assert (bobs, site.daemon.events("the server failed to start")) == ([], [])


async def test_a_keyed_caller_reaches_an_sse_server_behind_a_gateway_that_forbids_posts(site):
    puppet = site.add("a", {"per_caller": {"ada": {"headers": {"X-Key": "adas"}}}}, over="http", sse=True)
    intercept(puppet, lambda request: (request.command, request.path) == ("POST", "/mcp"), 403)
    assert (await site.start(auth=TOKENS).client("a", token("ada")).call()).report
