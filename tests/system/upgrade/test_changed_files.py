"""How a change to the configuration reaches what a predecessor holds."""

import json

import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.waiting import background, eventually

TOKENS = {"tokens": {"ada": "a", "bob": "b"}}


async def pid_for(client):
    return int((await client.call()).report["session"])


async def let_time_pass(operator, seconds):
    """Put the first process's clock ahead, and give it time to act on that."""
    operator.skip(seconds)
    await trio.sleep(1)


async def test_a_rotated_secret_reaches_the_predecessor(site, operator):
    site.add("a", {"sessions": "single"})
    (path := site.directory / "secret").write_text("1" * 32)
    session = (await operator.start(site, secret_file="secret").client("a").call()).report["session"]
    await operator.upgrade()
    path.write_text("2" * 32)
    await operator.reload(site)
    assert (await (await site.legacy_client("a")).call()).report["session"] == session
    assert (await site.client("a").converse(elicit(), answers=[accept()])).report["session"] == session


@pytest.mark.parametrize("mode", ["sticky", "single"])
async def test_a_server_that_the_new_file_replaces_is_replaced_in_the_predecessor(site, operator, mode):
    old = site.add("a", {"sessions": mode})
    client = operator.start(site).client("a")
    asked = await client.call(elicit())
    new = site.add("a", {"sessions": mode})
    site.write()
    await operator.upgrade()
    async with background(client.call()) as replies:
        if mode == "sticky":
            await eventually(lambda: replies)
        assert [int((await client.answer(asked, accept())).report["session"])] == old.pids
        await eventually(lambda: replies)
    assert [int(replies[0].report["session"])] == new.pids
    assert await site.exited() == 0


async def test_a_server_that_a_reload_removes_finishes_its_calls_in_the_predecessor(site, operator):
    site.add("a"), site.add("b")
    asked = await (client := operator.start(site).client("a")).call(elicit())
    await operator.upgrade()
    del site.config["servers"]["a"]
    site.write()
    assert json.loads((await operator.command("reload", "--json")).stdout)["removed"] == ["a"]
    assert (await client.call()).why == ("draining", "not_run")
    assert (await client.answer(asked, accept())).report
    assert await site.exited() == 0


async def test_a_removed_single_server_waits_for_its_answers(site, operator):
    site.add("a", {"sessions": "single"}), site.add("b")
    asked = await (client := operator.start(site, faulty=True).client("a")).call(elicit())
    await operator.upgrade()
    del site.config["servers"]["a"]
    await operator.reload(site)
    await let_time_pass(operator, 60)
    assert (await client.answer(asked, accept())).report["answers"] == [accept()]


async def test_a_running_call_on_a_replaced_single_server_gets_call_timeout(site, operator):
    puppet = site.add("a", {"sessions": "single"})
    client = operator.start(site, faulty=True, drain_timeout=0.1).client("a")
    async with background(client.call(["gate", "end"])) as replies:
        await puppet.reached("end")
        await operator.upgrade()
        site.add("a", {"sessions": "single"})
        await operator.reload(site)
        await let_time_pass(operator, 20)
        puppet.open("end")
        assert (await eventually(lambda: replies))[0].report


@pytest.mark.parametrize(("mode", "era"), [("sticky", "modern"), ("single", "modern"), ("pooled", "legacy")])
async def test_a_rollback_moves_the_clients_that_a_predecessor_holds(site, operator, mode, era):
    current, following = site.add("a", {"sessions": mode}), site.puppet()
    site.config["servers"]["a"]["next"] = rollout = following.table | {"percent": 100}
    client = await operator.start(site).connect(era, "a")
    before = await pid_for(client)
    await operator.upgrade()
    assert await pid_for(client) == before and before in following.pids
    rollout["percent"] = 0
    await operator.reload(site)
    assert await pid_for(client) in current.pids


@pytest.mark.parametrize("change", ["replace current", "promote next", "all to a new next"])
async def test_a_predecessor_gives_a_side_only_the_calls_that_are_meant_for_it(site, operator, change):
    current, canary = site.add("a", {"sessions": "single"}), site.puppet()
    site.config["servers"]["a"]["next"] = rollout = canary.table | {"callers": ["ada"]}
    operator.start(site, auth=TOKENS)
    ada, bob = site.client("a", "a"), site.client("a", "b")
    assert [[await pid_for(ada)], [await pid_for(bob)]] == [canary.pids, current.pids]
    await operator.upgrade()
    if change == "replace current":
        wanted = site.add("a", {"sessions": "single", "next": rollout})
    elif change == "promote next":
        site.config["servers"]["a"] = (wanted := canary).table | {"sessions": "single"}
    else:
        site.config["servers"]["a"]["next"] = (wanted := site.puppet()).table | {"percent": 100}
    await operator.reload(site)
    assert [await pid_for(bob)] == wanted.pids
