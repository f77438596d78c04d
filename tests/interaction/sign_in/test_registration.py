"""Which client the bridge is to an issuer, and what it asks for."""

import pytest

from tests.support.puppet.intercept import intercept
from tests.support.sign_in.steps import REDIRECT, begin, sign_in, step, token
from tests.support.waiting import advance


@pytest.mark.parametrize(
    ("listed", "chosen"),
    [
        (None, "none"),
        (["client_secret_basic", "none"], "none"),
        (["client_secret_basic", "client_secret_post"], "client_secret_post"),
        (["private_key_jwt", "client_secret_basic"], "client_secret_basic"),
    ],
)
@pytest.mark.parametrize("wants_id_in_body", [False, True])
async def test_each_way_to_authenticate_signs_in_and_refreshes(
    protect, site, listed, chosen, wants_id_in_body
):
    issuer = protect().issuer
    issuer.metadata["token_endpoint_auth_methods_supported"] = listed
    issuer.wants_id_in_body = wants_id_in_body
    await sign_in(site, "ada")
    issuer.expire()
    assert (await site.client("a", token("ada")).call()).report
    assert [form["token_endpoint_auth_method"] for form in issuer.asked("registration")] == [chosen]


async def test_an_issuer_that_registers_no_scopes_is_still_asked_for_them(protect, site):
    issuer = protect().issuer
    issuer.refuses_registered_scopes = True
    await sign_in(site, "ada")
    assert issuer.asked("authorization")[0]["scope"] == "read"


@pytest.mark.parametrize(
    ("end", "registrations"),
    [("expiry", 1), ("refused refresh", 1), ("early 401", 2), ("forgotten client", 2), ("restart", 2)],
)
async def test_a_registration_is_kept_only_while_the_issuer_seems_to_know_it(
    protect, site, end, registrations
):
    issuer = protect().issuer
    issuer.token_response = {"refresh_token": None} if end in ("expiry", "early 401") else {}
    await sign_in(site, "ada")
    assert (await site.client("a", token("ada")).call()).report
    if end == "restart":
        await site.daemon.stop()
        site.start()
    if end == "forgotten client":
        issuer.clients.clear()
    await advance(3601, at_once=True) if end == "expiry" else issuer.revoke()
    assert (await site.client("a", token("ada")).call()).why[0] == "sign_in_required"
    await sign_in(site, "ada")
    assert len(issuer.asked("registration")) == registrations
    assert (await site.client("a", token("ada")).call()).report


async def test_a_kept_registration_that_leads_nowhere_is_tried_once(protect, site):
    issuer = protect().issuer
    await sign_in(site, "ada")
    await site.client("a", token("ada")).call()
    issuer.revoke()
    await site.client("a", token("ada")).call()
    issuer.clients.clear()
    assert "1234" in (await step(site, "ada", "begin", redirect_uri=REDIRECT.replace("1234", "9")))["url"]
    await sign_in(site, "ada")


async def test_configured_scopes_replace_earlier_ones_but_not_those_that_a_tool_needs(protect, site):
    guard = protect({"sign_in_client": {"scopes": ["wrong"]}})
    guard.needs = {"write": "files:write"}
    await sign_in(site, "ada")
    await site.client("a", token("ada")).call(name="write")
    site.config["servers"]["a"]["sign_in_client"]["scopes"] = ["right"]
    await site.reload()
    for _ in range(2):
        assert (await sign_in(site, "ada"))["message"].endswith("with the scope right files:write.")


async def test_a_500_for_a_token_that_has_never_worked_suggests_a_new_sign_in(protect, site):
    guard = protect()
    await sign_in(site, "ada")
    intercept(guard.puppet, "POST", 500)
    assert "may have forgotten the sign-in" in (await site.client("a", token("ada")).call()).error["message"]


@pytest.mark.parametrize("error", ["invalid_scope", "access_denied"])
async def test_a_scope_that_is_refused_does_not_spoil_the_next_sign_in(protect, site, error):
    guard = protect()
    guard.needs = {"admin": "everything"}
    await sign_in(site, "ada")
    await site.client("a", token("ada")).call(name="admin")
    guard.issuer.response = {"code": None, "error": error}
    assert error in await step(site, "ada", "finish", response=await begin(site, "ada"))
    guard.issuer.response = {}
    await sign_in(site, "ada")
    assert [form["scope"] for form in guard.issuer.asked("authorization")] == [
        "read",
        "read everything",
        "read",
    ]
