"""A seeded storm of clients, faults and reloads on a group of mixed members."""

import itertools
import os
import random
from collections import Counter

import pytest
import trio
import trio.testing

from tests.support.clients.modern import accept, elicit
from tests.support.groups import having
from tests.support.memory.processes import RUNNING
from tests.support.observe import memory_in_use
from tests.support.waiting import advance

SEEDS = range(int(os.environ.get("MCP_BRIDGE_MODEL_SEEDS", 2)))
CALLERS = ["ada", "bob", "eve"]
TOOLS = ["run", "t0", "t1", "t2"]
KEYS = {"call_timeout": 20, "queue_timeout": 10, "answer_timeout": 15, "idle_timeout": 60}
MEMBERS = {
    "lp": ("legacy", "stdio", "pooled"),
    "ls": ("legacy", "stdio", "sticky"),
    "l1": ("legacy", "stdio", "single"),
    "lh": ("legacy", "stdio", "handles"),
    "lu": ("legacy", "http", "pooled"),
    "mp": ("modern", "stdio", "pooled"),
    "ms": ("modern", "stdio", "sticky"),
    "m1": ("modern", "stdio", "single"),
    "mu": ("modern", "http", "pooled"),
    "roll": ("legacy", "stdio", "pooled"),
}
LISTS = ["tools/list", "prompts/list", "resources/list", "resources/templates/list"]
PATIENCE = 150  # seconds within which every request must be answered


def all_tasks(task=None):
    task = task or trio.lowlevel.current_root_task()
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from all_tasks(child)


class Storm:
    def __init__(self, site, seed):
        self.site, self.random, self.numbers = site, random.Random(seed), itertools.count()
        self.puppets, self.targets, self.denials = [], {}, []
        self.faults, self.not_run = [], set()
        self.is_over, self.clients = False, {}
        for name, (era, over, sessions) in MEMBERS.items():
            table = self.puppet(name, era, over).table
            site.config["servers"][name] = table | KEYS | {"sessions": sessions}
        self.next = self.puppet("roll", "modern", "stdio").table
        site.config["servers"]["roll"]["next"] = self.next | {"percent": 50}
        site.group().start(auth={"tokens": {name: name for name in CALLERS}})

    def puppet(self, name, era, over):
        resources = [{"uri": uri, "name": "r"} for uri in [f"x://{name}"] + ["x://both"] * (name[1] == "p")]
        puppet = self.site.puppet(over, era=era, **having(*TOOLS, f"only-{name}", resources=resources))
        self.puppets.append((name, puppet))
        return puppet

    def trouble(self, name):
        choice, method = self.random.choice, self.random.choice([*LISTS, "resources/read"])
        troubles = [["hang"], ["sleep", choice([0.3, 2, 8, 25])]]
        troubles += [["set_script", method, step] for step in (["sleep", 1], ["sleep", 5], ["hang"])]
        troubles += [
            ["announce", "notifications/tools/list_changed"],
            ["set_script", "resources/read", elicit("read")],
        ]
        return choice(troubles + [["exit"], ["exit"], ["go_deaf"]] * (MEMBERS[name][1] == "stdio"))

    def check_question(self, client, mark, text):
        """A legacy client's own session may ask that client on any of its streams."""
        if (owner := text.split()[0]) != mark:
            is_own = client.era == "legacy" and self.clients.get(owner, client) is client
            if not (is_own and MEMBERS[self.targets.get(owner, "lp")][0] == "legacy"):
                self.faults.append(f"{mark} of a {client.era} client was asked {text}")

    async def call(self, client):
        rng, name, mark = self.random, self.random.choice(list(MEMBERS)), f"<{next(self.numbers)}>"
        self.targets[mark], self.clients[mark] = name, client
        questions = [f"{mark} {n}" for n in range(rng.choice([0, 1, 1, 2]))]
        script = [["mark", mark], *map(elicit, questions)]
        if rng.random() < 0.25:
            script.insert(rng.randint(1, len(script)), self.trouble(name))
        tool = f"only-{name}" if rng.random() < 0.15 else f"{name}__{rng.choice(TOOLS)}"
        request = client.call_request(*script, name=tool)
        arguments = request["params"]["arguments"]
        if rng.random() < 0.05:
            arguments["padding"] = "x" * 100_000
        if name == "lh":
            opened = (await client.send("tools/call", {"name": "lh__open_session"})).body
            arguments |= opened.get("result", {}).get("structuredContent", {})

        async def answer_to(question):
            self.check_question(client, mark, text := question["params"]["message"])
            await trio.sleep(rng.choice([0, 0, 0.5, 3, 20]))
            return accept(text)

        with trio.move_on_after(rng.choice([0.01, 0.3, 2]) if rng.random() < 0.2 else 1e9):
            reply = await client.complete(request, answer_to)
            if reply.body.get("result", {}).get("content") and not reply.result.get("isError"):
                for answer, text in zip(reply.report["answers"], questions, strict=True):
                    if answer.get("action") == "accept" and answer != accept(text):
                        self.faults.append(f"{text} got {answer}")
            elif (reply.body.get("error", {}).get("data") or {}).get("outcome") == "not_run":
                self.not_run |= set() if any(mark in str(each) for each in client.asked) else {mark}
            return
        if client.era == "legacy" and rng.random() < 0.7:
            await client.tell("notifications/cancelled", requestId=request["id"])

    async def list(self, client):
        with trio.move_on_after(self.random.choice([0.05, 1e9, 1e9])):
            await client.send(self.random.choice(LISTS))

    async def read(self, client):
        async def answer_to(question):
            self.check_question(client, "read", text := question["params"]["message"])
            await trio.sleep(self.random.choice([0, 2]))
            return accept(text)

        uri = f"x://{self.random.choice([*MEMBERS, 'both', 'both', 'none', 'none'])}"
        with trio.move_on_after(self.random.choice([0.5, 1e9, 1e9])):
            await client.complete(client.request("resources/read", {"uri": uri}), answer_to)

    async def listen(self, client):
        uri = f"x://{self.random.choice([*MEMBERS, 'none'])}"
        with trio.move_on_after(self.random.choice([0.1, 5, 30])):
            if client.era == "legacy":
                await client.send("resources/subscribe", {"uri": uri})
                opening = client.open(None, content=b"", method="GET")
            else:
                wanted = {"toolsListChanged": True, "resourceSubscriptions": [uri]}
                opening = client.open(client.request("subscriptions/listen", {"notifications": wanted}))
            async with opening as response:
                await response.aread()

    async def act(self, client):
        action = self.random.choice([self.call] * 5 + [self.list, self.list, self.read, self.listen])
        with trio.move_on_after(PATIENCE) as scope:
            await action(client)
        if scope.cancelled_caught:
            self.faults.append(f"a {client.era} {action.__name__} was never answered")

    async def user(self, era, caller):
        while not self.is_over:
            client = await self.site.connect(era, "team", caller)
            async with trio.open_nursery() as nursery:
                for _ in range(self.random.randint(2, 12)):
                    nursery.start_soon(self.act, client)
                    await trio.sleep(self.random.choice([0, 0.1, 1, 4]))
                if self.random.random() < 0.3:
                    nursery.cancel_scope.cancel()
            if era == "legacy" and self.random.random() < 0.8:
                await client.delete()

    async def reload(self):
        rng, name = self.random, self.random.choice(list(MEMBERS))
        servers, denied = self.site.config["servers"], None
        match rng.choice(["filter", "filter", "allow", "members", "rollout", "replace"]):
            case "filter":
                servers[name].setdefault("tools", {"deny": []})["deny"].append(
                    denied := rng.choice(TOOLS[1:])
                )
            case "allow" if name != "lp":
                servers[name]["allow"] = rng.sample(CALLERS, rng.randint(1, 3))
            case "members":
                self.site.group(*dict.fromkeys(["lp", *rng.sample(list(MEMBERS), 7)]))
            case "rollout":
                servers["roll"]["next"] = self.next | {"percent": rng.choice([0, 50, 100])}
                if rng.random() < 0.3:
                    del servers["roll"]["next"]
            case "replace" if MEMBERS[name][1] == "stdio":
                servers[name]["env"] = {"N": str(next(self.numbers))}
        assert (verdict := await self.site.reload())["event"] == "reloaded", verdict
        self.denials += [
            (each, denied, len(each.journal)) for of, each in self.puppets if denied and of == name
        ]

    def check_journals(self):
        runs = Counter()
        for name, puppet in self.puppets:
            for entry in puppet.received("tools/call"):
                params = entry.get("params", {})
                if "arguments" in params and "inputResponses" not in params:
                    runs[mark := params["arguments"]["script"][0][1]] += 1
                    assert self.targets[mark] == name
        assert max(runs.values()) == 1
        assert not self.not_run & runs.keys()
        for puppet, tool, since in self.denials:
            assert not [each for each in puppet.journal[since:] if each.get("params", {}).get("name") == tool]


@pytest.mark.parametrize("seed", SEEDS)
async def test_a_storm_breaks_no_promise_and_leaves_nothing(site, seed):
    storm = Storm(site, seed)
    await advance(1)
    before = Counter(task.name for task in all_tasks())
    async with trio.open_nursery() as nursery:
        for era, caller in itertools.product(["legacy", "modern"], CALLERS):
            nursery.start_soon(storm.user, era, caller)
        for _ in range(20):
            await advance(storm.random.uniform(0, 8))
            await storm.reload()
        storm.is_over = True
        while nursery.child_tasks:
            await advance(5)
    assert not storm.faults
    storm.check_journals()

    for _ in range(20):
        await advance(30, at_once=True)
        await advance(0.5)
    memory = await memory_in_use(site.daemon)
    await trio.testing.wait_all_tasks_blocked()  # for the tasks of that very request to end
    left = {
        "memory": memory,
        "processes": [
            name
            for name, puppet in storm.puppets
            if MEMBERS[name][2] != "single"
            for pid in puppet.pids
            if pid in RUNNING
        ],
        "tasks": Counter(task.name for task in all_tasks() if not task.name.startswith("tests.")) - before,
    }
    assert {key: each for key, each in left.items() if each} == {}
