"""Sign-ins during a rollout, where a mirror or a fallback takes a call to the other side."""

from tests.support.puppet.intercept import intercept
from tests.support.rollouts import answering, calls_and_errors, change_next, report_of, tool
from tests.support.sign_in.issuer import add_protected
from tests.support.sign_in.steps import sign_in, token
from tests.support.waiting import advance


def protected_next(site, **options):
    guard = add_protected(site, "new", **options)
    del site.config["servers"]["new"]
    return guard, {"url": guard.url, "sign_in": "caller"}


async def test_a_copy_runs_under_its_callers_sign_in_to_next_or_not_at_all(protect, site, era, client_era):
    options = answering() | {"tools": [tool("find")], "era": era}
    new, table = protected_next(site, **options)
    old = protect({"next": table | {"mirror": True, "callers": ["ada"]}}, **options)
    await sign_in(site, "ada")
    await change_next(site, callers=[])
    for caller in "ada", "bob":
        await sign_in(site, caller)
        assert (await (await site.connect(client_era, "a", token(caller))).call(name="find")).result
        await advance(1)
    assert (old.users_of("find"), new.users_of("find")) == (["ada", "bob"], ["ada"])
    counts = (await report_of(site))["mirror"]["find"]
    assert [counts[key] for key in ("same", "failed", "dropped")] == [1, 0, 1]
    assert old.issuer.leaks_in(str(new.headers)) == new.issuer.leaks_in(str(old.headers)) == []


async def test_a_call_falls_back_only_if_its_caller_has_signed_in_to_current(protect, site):
    new, table = protected_next(site)
    old = protect({"next": table | {"fallback": True}})
    await sign_in(site, "ada")
    await change_next(site, percent=100)
    for caller in "ada", "bob":
        await sign_in(site, caller)
    intercept(new.puppet, "tools/call", 429)
    assert (await site.client("a", token("ada")).call()).report
    assert (await site.client("a", token("bob")).call()).why == ("upstream_error", "not_run")
    assert old.users_of("run") == ["ada"]
    assert (await report_of(site))["comparison"]["fallbacks"]["count"] == 1
    assert await calls_and_errors(site) == {"run": (1, 0, 2, 2)}


async def test_a_new_sign_in_inherits_no_session_on_the_other_side_of_one_url(protect, site):
    guard, ada = protect(), site.client("a", token("ada"))
    site.config["servers"]["a"]["next"] = {"url": guard.url, "sign_in": "caller", "percent": 100}
    await site.reload()
    await sign_in(site, "ada")
    before = (await ada.call()).report["session"]
    await change_next(site, percent=0)
    await sign_in(site, "ada")
    await change_next(site, percent=100)
    assert (await ada.call()).report["session"] != before
