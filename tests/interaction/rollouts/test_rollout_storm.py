"""Seeded storms of calls, crashes, hangs, reloads and rollbacks, with the mirror and the fallback on."""

import itertools
import os
import random
from collections import Counter

import pytest
import trio

from tests.interaction.groups.test_storm import all_tasks
from tests.support.clients.modern import accept, elicit
from tests.support.memory.processes import RUNNING
from tests.support.observe import memory_in_use
from tests.support.rollouts import FAILURE, tool
from tests.support.waiting import advance

CALLERS = ["ada", "bob", "cy", "di"]
TOKENS = {"tokens": {name: name for name in CALLERS}}
KEYS = {"call_timeout": 20, "queue_timeout": 10, "answer_timeout": 15, "idle_timeout": 60}


@pytest.mark.parametrize("seed", range(int(os.environ.get("MCP_BRIDGE_MODEL_SEEDS", 3))))
async def test_no_call_runs_twice_but_as_a_copy_and_all_are_answered(site, seed):
    rng, numbers, faults, not_run, over = random.Random(seed), itertools.count(), [], set(), []
    tools = {"tools": [tool("get"), tool("put", False)]}
    puppets = []
    for _ in range(2):
        era, way = rng.choice(["legacy", "modern"]), rng.choice(["stdio", "stdio", "http"])
        puppets.append(site.puppet(way, era=era, **tools))
    mode = rng.choice(["pooled"] * 4 + ["sticky", "single"])
    order = list(puppets)

    def configure():
        keys = {"percent": rng.choice([0, 50, 50, 100]), "mirror": True, "fallback": True}
        keys |= {"max_error_percent": rng.choice([0, 5, 50])}
        keys |= rng.choice([{}, {"max_sessions": 1, "max_concurrent_calls": 1, "queue_timeout": 1}])
        if order[1].http is None and rng.random() < 0.4:
            keys["env"] = {"N": str(next(numbers))}
        target = order[1].table if rng.random() < 0.8 else {"command": "no-such-command"}
        site.config["servers"]["a"] = order[0].table | KEYS | {"sessions": mode}
        if rng.random() < 0.9:
            site.config["servers"]["a"]["next"] = target | keys

    configure()
    site.group().start(auth=TOKENS, state_dir="state")
    await advance(1)
    before = Counter(task.name for task in all_tasks())
    asked = set()

    async def call(client, prefix):
        mark, name = f"<{next(numbers)}>", rng.choice(["get", "put"])
        script = [["mark", mark], *[elicit(mark)] * (rng.random() < 0.2)]
        if rng.random() < 0.3:
            troubles = [["hang"], ["sleep", rng.choice([0.3, 3, 25])], ["finish", FAILURE]]
            if not any(each.http for each in puppets):
                troubles += [["exit"], ["exit"], ["go_deaf"]]
            script.insert(rng.randint(1, len(script)), rng.choice(troubles))
        request = client.call_request(*script, name=prefix + name)

        async def answer_to(question):
            asked.add(text := question["params"]["message"])
            if text != mark and client.era == "modern":
                faults.append(f"{mark} was asked {text}")
            await trio.sleep(rng.choice([0, 0.5, 3]))
            return accept(text)

        with trio.move_on_after(150) as patience, trio.move_on_after(2 if rng.random() < 0.1 else 1e9):
            reply = await client.complete(request, answer_to)
            data = (reply.body or {}).get("error", {}).get("data") or {}
            if data.get("outcome") == "not_run" and mark not in asked:
                not_run.add(mark)
        if patience.cancelled_caught:
            faults.append(f"{mark} was never answered")

    async def user(era, caller):
        for _ in range(200):
            if over:
                return
            where = rng.choice(["a", "team"])
            try:
                client = await site.connect(era, where, caller)
            except AssertionError:
                await trio.sleep(2)
                continue

            async def respond(question, result, client=client):
                reply = await client.post({"jsonrpc": "2.0", "id": question["id"], "result": result})
                if reply.status != 202:  # a move under sticky ends the client's session
                    assert (mode, reply.status) == ("sticky", 404)

            client.respond = respond
            async with trio.open_nursery() as nursery:
                for _ in range(rng.randint(2, 10)):
                    nursery.start_soon(call, client, "a__" * (where == "team"))
                    await trio.sleep(rng.choice([0, 0.1, 1, 2]))
            if era == "legacy":
                await client.delete()

    async with trio.open_nursery() as nursery:
        for era, caller in itertools.product(["legacy", "modern"], CALLERS):
            nursery.start_soon(user, era, caller)
        for _ in range(10):
            await advance(rng.uniform(0, 25))
            if rng.random() < 0.25:
                order.reverse()
            configure()
            assert (await site.reload())["event"] == "reloaded"
        over.append(1)
        while nursery.child_tasks:
            await advance(5)
    assert not faults
    runs = {}
    for index, puppet in enumerate(puppets):
        for entry in puppet.received("tools/call"):
            params = entry.get("params", {})
            if "arguments" in params and "inputResponses" not in params:
                runs.setdefault((params["arguments"]["script"][0][1], params["name"]), []).append(index)
    for (mark, name), where in runs.items():
        assert len(where) == 1 or (name == "get" and sorted(where) == [0, 1]), (mark, name, where)
        assert mark not in not_run, mark
    for _ in range(20):
        await advance(30, at_once=True)
        await advance(0.5)
    assert not await memory_in_use(site.daemon)
    assert not [name for name in Counter(task.name for task in all_tasks()) - before if "irror" in name]
    if mode != "single":
        assert not [pid for each in puppets if not each.http for pid in each.pids if pid in RUNNING]
