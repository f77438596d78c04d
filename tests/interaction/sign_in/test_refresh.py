"""A sign-in lasts: through expiry, an issuer's bad day, cancelled calls, and servers that misuse 401."""

import pytest

from tests.support.puppet.intercept import intercept
from tests.support.sign_in.issuer import StrictIssuer, add_protected
from tests.support.sign_in.steps import sign_in, token
from tests.support.waiting import advance, background, eventually, gather


@pytest.fixture
def signed_in(protect, site):
    async def start(keys=(), token_response=(), **options):
        guard = protect({"idle_timeout": 10**6} | dict(keys), **options)
        guard.issuer.token_response = dict(token_response)
        await sign_in(site, "ada")
        ada = site.client("a", token("ada"))
        assert (await ada.call()).report
        return guard, guard.issuer, ada

    return start


@pytest.mark.parametrize("options", [{}, {"era": "modern"}, {"sse": True}], ids=str)
@pytest.mark.parametrize("is_early", [True, False], ids=["early", "on time"])
async def test_many_calls_share_one_refresh_and_each_runs_once(signed_in, options, is_early):
    guard, issuer, ada = await signed_in(**options)
    issuer.delay = 1
    issuer.expire() if is_early else await advance(3600, at_once=True)
    assert all(each.report for each in await gather(*(ada.call() for _ in range(20))))
    assert (len(issuer.refreshes), len(guard.users_of("run"))) == (1, 21)


async def test_a_refresh_is_stored_though_its_call_is_cancelled(signed_in):
    _, issuer, ada = await signed_in(era="modern")
    issuer.delay = 20
    issuer.expire()
    async with background(ada.call()):
        await eventually(lambda: issuer.refreshes)
    await advance(30)
    assert (await ada.call()).report
    assert len(issuer.refreshes) == 1


async def test_a_refresh_token_that_is_not_rotated_is_kept(signed_in):
    _, issuer, ada = await signed_in()
    issuer.token_response = {"refresh_token": None}
    for _ in range(2):
        issuer.expire()
        assert (await ada.call()).report
    assert issuer.refreshes[0] == issuer.refreshes[1]


@pytest.mark.parametrize(
    "answer", [[503], [429], [200, "<html>"], [400, '{"error": "temporarily_unavailable"}']]
)
async def test_an_issuer_that_is_down_ends_no_sign_in(signed_in, site, answer):
    _, issuer, ada = await signed_in(era="modern")
    issuer.broken = {"/token": answer}
    await advance(3560, at_once=True)
    assert (await ada.call()).report
    await advance(60)
    failed = await gather(*(ada.call() for _ in range(10)))
    assert {each.why for each in failed} == {("upstream_auth", "not_run")}
    assert "could not be refreshed" in failed[0].error["message"]
    assert len(issuer.refreshes) == 2
    assert (await site.get("/servers/a/healthz")).status_code == 200
    issuer.broken = {}
    await advance(15)
    assert (await ada.call()).report


async def test_a_revoked_sign_in_is_given_up_at_the_first_refusal(signed_in, site):
    _, issuer, ada = await signed_in()
    issuer.revoke()
    for _ in range(3):
        assert (await ada.call()).why == ("sign_in_required", "not_run")
    assert (len(issuer.refreshes), len(site.daemon.events("a sign-in has ended"))) == (1, 1)


@pytest.mark.parametrize("expires_in", [None, "3600", 0, -1, 1e308])
async def test_a_token_without_a_refresh_token_serves_until_it_is_refused(signed_in, expires_in):
    _, issuer, ada = await signed_in(token_response={"refresh_token": None, "expires_in": expires_in})
    await advance(3590, at_once=True)
    assert (await ada.call()).report
    await advance(20)
    refused = await ada.call()
    assert (refused.why, issuer.leaks_in(refused.text)) == (("sign_in_required", "not_run"), [])


async def test_a_401_for_a_forgotten_session_costs_no_sign_in(signed_in):
    guard, _, ada = await signed_in()
    guard.puppet.http.unknown_session = (401,)
    guard.puppet.http.forget()
    assert (await ada.call()).report["session"] == "session-2"


async def test_a_server_that_refuses_every_token_causes_no_storm_of_refreshes(signed_in):
    guard, issuer, ada = await signed_in(era="modern")
    intercept(guard.puppet, "POST", 401)
    for _ in range(30):
        assert (await ada.call()).why == ("sign_in_required", "not_run")
    assert len(issuer.refreshes) == 1


async def test_a_scope_that_was_asked_for_in_vain_is_not_asked_for_again(signed_in):
    guard, _, ada = await signed_in()
    intercept(
        guard.puppet, "tools/call", 403, www_authenticate='Bearer error="insufficient_scope", scope="read"'
    )
    assert (await ada.call()).why == ("upstream_auth", "not_run")


async def test_a_wrong_client_secret_signs_nobody_out(signed_in, site):
    issuer = StrictIssuer(site.puppet(over="http").http)
    client = {"client_id": "ours", "client_secret": "first secret", "redirect_uri": "http://localhost:9/back"}
    issuer.clients["ours"] = {"client_secret": "first secret", "redirect_uris": [client["redirect_uri"]]}
    _, _, ada = await signed_in({"sign_in_client": client}, issuer=issuer)
    issuer.clients["ours"]["client_secret"] = "second secret"
    issuer.expire()
    refused = await ada.call()
    assert (refused.why[0], "invalid_client" in refused.text) == ("upstream_auth", True)
    assert "first secret" not in refused.text + site.daemon.log
    client["client_secret"] = "second secret"
    await site.reload()
    assert (await ada.call()).report
    assert issuer.asked("registration") == []


async def test_the_client_credentials_grant_finds_its_issuer_and_keeps_to_it(site):
    guard = add_protected(site, keys={"oauth": {"client_id": "bridge", "client_secret": "hush hush"}})
    guard.issuer.clients["bridge"] = {"client_secret": "hush hush"}
    client = site.start().client("a")
    assert (await client.call()).report
    assert guard.issuer.asked("token") == [
        {"grant_type": "client_credentials", "scope": "read", "resource": guard.url}
    ]
    guard.issuer = other = StrictIssuer(site.puppet(over="http").http)
    guard.metadata["authorization_servers"] = [other.url]
    assert "the bridge's client is for" in (await client.call()).error["message"]
    assert other.asked("token") == []
    other.clients["bridge"] = {"client_secret": "hush hush"}
    site.config["servers"]["a"]["oauth"]["issuer"] = other.url
    await site.reload()
    assert (await client.call()).report


@pytest.mark.parametrize(
    "answer", [[400, '{"error": "invalid_request"}'], [200, '{"error": "bad_refresh_token"}'], [401]], ids=str
)
async def test_a_refresh_that_is_refused_in_other_words_asks_for_a_sign_in_and_is_tried_again(
    signed_in, answer
):
    _, issuer, ada = await signed_in(era="modern")
    issuer.broken = {"/token": answer}
    issuer.expire()
    refused = await ada.call()
    assert (refused.why[0], "mcp-bridge login" in refused.text) == ("sign_in_required", True)
    issuer.broken = {}
    await advance(15)
    assert (await ada.call()).report
