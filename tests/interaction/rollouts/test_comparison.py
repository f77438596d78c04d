"""What the report and the metrics say of a rollout's two sides."""

import pytest

from tests.support.rollouts import FAILURE, answering, calls_and_errors, change_next, report_of, roll_out
from tests.support.waiting import advance, background

CALLERS = [f"user{number}" for number in range(12)]


async def test_each_tool_is_compared_since_the_rollout_began_and_other_keys_reset_nothing(site):
    site.add("a", **answering())
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}}, state_dir="state")
    await site.client("a", "bob").call(name="search")
    table, new = site.config["servers"]["a"], site.puppet(**answering(close=FAILURE))
    table["next"] = new.table | {"callers": ["ada"], "env": {"API_KEY": "the-first-secret"}}
    await site.reload()
    for caller, name in [("ada", "search"), ("ada", "close"), *[("bob", "search")] * 3, ("bob", "close")]:
        await site.client("a", caller).call(name=name)
    expected = {"close": (1, 0, 1, 1), "search": (3, 0, 1, 0)}
    assert list((await calls_and_errors(site)).items()) == list(expected.items())

    table |= {"call_timeout": 5, "allow": ["ada", "bob"]}
    await site.reload()
    report = await report_of(site)
    assert [report["usage"]["sides"][side["key"]]["count"] for side in report["sides"]] == [5, 2]
    table["interactive"] = True
    await change_next(site, percent=1, env={"API_KEY": "the-second-secret"})
    await site.daemon.stop()
    site.start()
    assert await calls_and_errors(site) == expected
    metrics = await site.metrics()
    assert metrics['rollout_errors_total{server="a",side="next",tool="close"}'] == 1
    assert metrics['rollout_calls_total{server="a",side="current",tool="search"}'] == 3

    await change_next(site, env={"VERSION": "2"})
    assert await calls_and_errors(site) == {}


async def test_the_real_share_and_each_sides_callers_are_given(site):
    _, new = roll_out(site, server_keys={"isolate_callers": False}, percent=50)
    site.start(auth={"tokens": {name: name for name in CALLERS}})
    sessions = {}
    for name in CALLERS:
        sessions[name] = (await site.client("a", name).call()).report["session"]
        await advance(1)
    on_next = [name for name in reversed(CALLERS) if int(sessions[name]) in new.pids]
    for _ in range(8):  # one busy caller is enough to make the share another than the one that was set
        await site.client("a", on_next[0]).call()
    current, next_side = (await report_of(site))["sides"]
    assert next_side["seen_callers"] == on_next
    assert set(current["seen_callers"]) == set(CALLERS) - set(on_next)
    assert (next_side["percent"], next_side["real_percent"]) == (50, 5 * (len(on_next) + 8))
    assert (await site.metrics())['rollout_real_percent{server="a"}'] == next_side["real_percent"]

    await change_next(site, percent=100)
    await site.client("a", CALLERS[0]).call()
    current, next_side = (await report_of(site))["sides"]
    assert (current["seen_callers"], len(next_side["seen_callers"]), next_side["real_percent"]) == (
        [],
        12,
        100,
    )


async def test_tools_are_bounded_no_call_is_lost_and_an_odd_name_is_no_label(site):
    roll_out(site, percent=100)
    client = await site.start().legacy_client("a")
    for name in ['"}\n\x1b<b>', *map(str, range(130))]:
        await client.call(name=name)
    counts = await calls_and_errors(site)
    assert (len(counts), sum(each[2] for each in counts.values())) == (101, 132)
    series = {name: n for name, n in (await site.metrics()).items() if name.startswith("rollout_calls_total")}
    assert (len(series), sum(series.values())) == (200, 132)
    assert not any("<b>" in name for name in series)


@pytest.mark.parametrize(("name", "calls"), [("IMAGE", 0), ("API_TOKEN", 1)])
async def test_a_value_from_a_variable_makes_another_server_unless_it_is_a_secret(site, name, calls):
    roll_out(site, percent=100, env={name: "${VALUE}"})
    await site.start(env={"VALUE": "tickets:2.0.0"}, state_dir="state").client("a").call()
    await site.daemon.stop()
    site.start(env={"VALUE": "tickets:2.0.1"})
    assert (await report_of(site))["comparison"]["whole"]["next"]["count"] == calls


async def test_a_call_that_ends_on_a_replaced_next_is_not_held_against_the_new_one(site):
    _, new = roll_out(site, percent=100)
    client = site.start().client("a")
    async with background(client.call(["gate", "end"], ["finish", FAILURE])) as replies:
        await new.reached("end")
        await change_next(site, env={"VERSION": "2"})
        new.open("end")
        await advance(1)
    assert replies[0].result["isError"]
    assert await calls_and_errors(site) == {}
