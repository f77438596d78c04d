"""`next.max_error_percent`: the bridge takes next's share away by itself, and keeps it away."""

import json
import random

import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.rollouts import FAILURE, answering, calls_and_errors, change_next, report_of, roll_out
from tests.support.waiting import background, settle

FAIL = ["finish", FAILURE]
TOKENS = {"tokens": {"ada": "ada", "bob": "bob"}}


async def rollback(site):
    return (await report_of(site))["rollback"]


async def repeat(client, times, *script, name="run"):
    for _ in range(times):
        await client.call(*script, name=name)


async def rolled_back(site, **keys):
    """Start a bridge, and call a tool that fails on next until that is rolled back."""
    sides = roll_out(site, answering(), answering(close=FAILURE), percent=100, max_error_percent=5)
    await repeat(site.start(**keys).client("a"), 20, name="close")
    assert await rollback(site)
    return sides


async def works(site):
    return "isError" not in (await site.client("a").call(name="close")).result


@pytest.mark.parametrize(
    "fault",
    [FAILURE, {"error": {"code": -32603, "message": "Oops"}}, [["hang"]]],
    ids=["tool_error", "error", "timeout"],
)
async def test_twenty_calls_are_enough_and_nineteen_are_not(site, client_era, fault, request):
    keys = {"percent": 100, "max_error_percent": 5, "call_timeout": 0.5}
    old, _ = roll_out(site, answering(), answering(close=fault) | {"era": "modern"}, **keys)
    client = await site.start().connect(client_era, "a")
    await repeat(client, 19 - (client_era == "legacy"), name="close")  # its `initialize` is one
    assert await rollback(site) is None
    await client.call(name="close")
    found = await rollback(site)
    assert found["tool"] == "close"
    assert found["why"].endswith(f"The last ended with {request.node.callspec.id.rpartition('-')[2]}.")
    assert (await client.call(name="close")).result["content"][0]["text"] == "ok"
    assert old.runs == 1
    [event] = site.daemon.events("rolled back")
    assert (event["level"], event["tool"], event["why"]) == ("error", "close", found["why"])
    metrics, report = await site.metrics(), await report_of(site)
    assert (metrics['rollout_percent{server="a"}'], metrics['rollout_rolled_back{server="a"}']) == (0, 1)
    assert [(side["percent"], side["real_percent"]) for side in report["sides"]] == [(100, 100), (0, 0)]


async def test_one_rare_tool_is_found_among_many_calls_that_work(site):
    roll_out(site, answering(), answering(close=FAILURE), percent=100, max_error_percent=30)
    client = site.start().client("a")
    for _ in range(20):
        assert await rollback(site) is None
        await repeat(client, 4)
        await client.call(name="close")
    assert (await rollback(site))["why"].startswith(
        "20 of 20 calls of close failed on next, while current had no calls."
    )


async def test_errors_that_are_spread_over_many_tools_count_together_and_the_worst_is_named(site):
    roll_out(site, percent=100, max_error_percent=50)
    client = site.start().client("a")
    for number in range(20):
        await client.call(FAIL, name=f"tool{min(number, 17)}")
    found = await rollback(site)
    assert found["tool"] == "tool17"
    assert found["why"].startswith(
        "20 of 20 calls failed on next, while current had no calls; tool17 failed 3 of 3."
    )


@pytest.mark.parametrize(
    ("calls", "one_in", "is_rolled_back"), [(20, 7, False), (20, 5, True), (500, 20, False), (200, 10, True)]
)
async def test_the_fewer_the_calls_the_further_over_the_limit_their_errors_must_be(
    site, calls, one_in, is_rolled_back
):
    roll_out(site, percent=100, max_error_percent=5)
    client = site.start().client("a")
    for number in range(calls):
        await client.call(*[FAIL] * (number % one_in == 0))
    assert bool(await rollback(site)) == is_rolled_back


@pytest.mark.parametrize("seed", range(3))
async def test_two_equal_servers_with_a_few_errors_are_not_rolled_back(site, seed):
    roll_out(site, callers=["ada"], max_error_percent=5)
    site.start(auth=TOKENS)
    clients, draw = [site.client("a", name) for name in ("ada", "bob")], random.Random(seed)
    for _ in range(600):
        await draw.choice(clients).call(*[FAIL] * (draw.random() < 0.02), name=f"tool{draw.randrange(10)}")
    assert await rollback(site) is None


@pytest.mark.parametrize(
    ("calls", "errors", "is_rolled_back"), [(1, 1, True), (3, 1, True), (5, 2, True), (6, 6, False)]
)
async def test_a_few_errors_on_current_do_not_excuse_a_tool_that_always_fails(
    site, calls, errors, is_rolled_back
):
    roll_out(site, next_side=answering(close=FAILURE), max_error_percent=5)
    client = site.start().client("a")
    for number in range(calls):
        await client.call(*[FAIL] * (number < errors), name="close")
    await change_next(site, percent=100)
    await repeat(client, 30, name="close")
    assert bool(await rollback(site)) == is_rolled_back


async def test_asking_for_a_list_that_the_server_lacks_is_no_error(site):
    roll_out(site, percent=100, max_error_percent=5)
    client = site.start().client("a")
    for _ in range(20):
        assert (await client.send("resources/templates/list")).error["code"] == -32601
    report = await report_of(site)
    assert (report["rollback"], report["usage"]["errors"]) == (None, {})


async def test_without_the_key_nothing_is_rolled_back(site):
    roll_out(site, percent=100)
    await repeat(site.start().client("a"), 30, FAIL)
    assert await rollback(site) is None


async def test_a_tool_that_fails_as_often_on_current_is_no_cause(site):
    roll_out(site, callers=["ada"], max_error_percent=5)
    site.start(auth=TOKENS)
    ada, bob, draw = site.client("a", "ada"), site.client("a", "bob"), random.Random(1).random
    for number in range(200):
        for client in bob, *([ada] if number >= 20 else []):
            await client.call(*([FAIL] if draw() < 0.3 else []))
        await repeat(bob, 2, name="other")  # so that current's share of errors is far lower as a whole
    assert await rollback(site) is None
    await repeat(ada, 80, FAIL)
    assert "on current" in (await rollback(site))["why"]


async def test_an_outage_of_both_sides_is_not_blamed_on_next(site):
    roll_out(site, callers=["ada"], max_error_percent=5)
    site.start(auth=TOKENS)
    ada, bob = site.client("a", "ada"), site.client("a", "bob")
    await repeat(bob, 300)
    for _ in range(40):
        await repeat(bob, 2, FAIL)
        await ada.call(FAIL)
    assert await rollback(site) is None


async def test_a_long_good_run_does_not_hide_a_fault(site):
    roll_out(site, percent=100, max_error_percent=5)
    client = site.start().client("a")
    await repeat(client, 1000)
    await repeat(client, 41, FAIL)
    assert await rollback(site)


async def test_a_next_that_cannot_start_is_rolled_back_though_no_client_gets_to_a_tool(site):
    site.add("a", {"next": {"command": "no-such-command", "percent": 100, "max_error_percent": 5}})
    client = site.start().client("a")
    for _ in range(20):
        assert (await client.send("server/discover")).why == ("start_failed", "not_run")
    assert (await rollback(site))["tool"] == "server/discover"
    assert (await client.call()).report
    assert (await site.get("/servers/a/healthz")).status_code == 200


async def test_rounds_of_questions_and_quick_cancels_are_no_evidence(site, era):
    _, new = roll_out(site, next_side={"era": era}, percent=100, max_error_percent=5)
    client = site.start().client("a")
    await client.converse(elicit(), elicit(), answers=[accept(), accept()])
    async with background(client.call(["gate", "never"])):
        await new.reached("never")
    await settle()
    assert await calls_and_errors(site) == {"run": (0, 0, 1, 0)}


async def test_calls_that_clients_give_up_on_count_as_failed(site):
    roll_out(site, next_side={"era": "modern"}, percent=100, max_error_percent=5)
    client = site.start().client("a")
    with trio.move_on_after(31):
        await client.call(["hang"])
    await settle()
    assert await calls_and_errors(site) == {"run": (0, 0, 1, 1)}


async def test_a_response_that_breaks_off_counts_and_a_call_that_a_stop_interrupts_does_not(site):
    _, new = roll_out(site, next_side={"over": "http"}, percent=100)
    client = site.start(state_dir="state").client("a")
    assert (await client.call(["hang_up"], ["hang"], name="broken")).why[0] == "interrupted"
    async with background(client.call(["gate", "never"])) as replies:
        await new.reached("never")
        await site.daemon.stop()
    assert replies[0].why[0] == "interrupted"
    assert await calls_and_errors(site.start()) == {"broken": (0, 0, 1, 1)}


async def test_made_up_names_do_not_crowd_out_a_real_tool(site):
    roll_out(site, callers=["ada"], max_error_percent=60)
    site.start(auth=TOKENS)
    ada, bob = site.client("a", "ada"), site.client("a", "bob")
    for number in range(150):
        await bob.call(FAIL, name=f"made-up-{number}")
    for _ in range(20):
        await ada.call()
        await ada.call(FAIL, name="close")
    assert (await rollback(site))["tool"] == "close"
    counts = await calls_and_errors(site)
    assert len(counts) <= 101
    assert sum(each[0] for each in counts.values()) == 150


async def test_named_callers_and_listeners_go_back_too_and_a_parked_call_finishes_on_next(site):
    old, new = roll_out(site, callers=["ada"], max_error_percent=5)
    ada = site.start(auth=TOKENS).client("a", "ada")
    async with ada.listen(toolsListChanged=True) as receive:
        await receive()
        asked = await ada.call(elicit(), name="ask")
        await repeat(ada, 20, FAIL)
        assert (await receive())["method"] == "notifications/tools/list_changed"
    assert (await ada.answer(asked, accept())).report["session"] in map(str, new.pids)
    assert (await ada.call()).report["session"] in map(str, old.pids)


async def test_it_holds_through_other_changes_and_a_restart_until_next_changes(site):
    await rolled_back(site, state_dir="state")
    before, table = await rollback(site), site.config["servers"]["a"]
    await settle()
    stored = json.loads((site.directory / "state/servers/a.rollout").read_text())
    assert (stored["version"], stored["rollback"]) == (1, before)  # at once, in case of a crash

    table |= {"list_ttl": 5, "env": {"OTHER": "1"}, "interactive": True}
    await change_next(site, mirror=["search"], mirror_ignore=["content"])
    assert (await works(site), await rollback(site)) == (True, before)
    await site.daemon.stop()
    site.start()
    assert (await works(site), await rollback(site)) == (True, before)
    assert site.daemon.events("the rollout is still rolled back")

    await change_next(site, max_error_percent=6)
    assert (await works(site), await rollback(site)) == (False, None)
    assert await calls_and_errors(site) == {"close": (0, 0, 1, 1)}
    await change_next(site, max_error_percent=5)
    await site.daemon.stop()
    site.start()
    assert (await works(site), await rollback(site)) == (False, None)


async def test_a_change_of_next_while_the_bridge_is_stopped_lifts_it_and_its_end_removes_the_file(site):
    await rolled_back(site, state_dir="state")
    await site.daemon.stop()
    site.config["servers"]["a"]["next"]["env"] = {"FIXED": "1"}
    site.start()
    assert (await works(site), await rollback(site)) == (False, None)
    del site.config["servers"]["a"]["next"]
    await site.reload()
    report = await report_of(site)
    assert (report["comparison"], report["mirror"], report["rollback"]) == (None, {}, None)
    assert not (site.directory / "state/servers/a.rollout").exists()


@pytest.mark.parametrize(
    "content",
    [
        '{"version": 2, "since": 0}',
        "{",
        '{"since": 0, "whole": {"next": {"latencies": []}}}',
        pytest.param('{"a":' + "[" * 100_000, id="deep"),
    ],
)
async def test_a_file_that_cannot_be_read_is_named_and_left_alone(site, content):
    (path := site.directory / "state/servers/a.rollout").parent.mkdir(parents=True)
    path.write_text(content)
    await rolled_back(site, state_dir="state")
    await site.daemon.stop()
    assert "left an unreadable rollout file alone" in site.daemon.log
    assert path.read_text() == content
