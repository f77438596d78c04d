"""Two upgrades in a row, while clients of both eras use everything that a bridge can hold."""

import itertools
import json
import sys
from collections import Counter
from contextlib import AsyncExitStack

import httpx2
import pytest
import trio

from tests.support.clients.modern import Reply, accept, elicit
from tests.support.clients.sse import sse_client
from tests.support.clients.tasks import WITH_TASKS, offering, start, until
from tests.support.observe import fetch
from tests.support.waiting import background, eventually

TOOLS = "notifications/tools/list_changed"
TOKENS = {name: name for name in ("ada", "bob", "eve")}
# Runs a command unless another has the lock, and records it if one has.
EXCLUSIVELY = """
import fcntl, os, sys
lock = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except OSError:
    os.write(lock, b"twice")
os.set_inheritable(lock, True)
os.execv(sys.argv[2], sys.argv[2:])
"""


def keeping_connections(client, http):
    """Have a client reuse its connections, as real ones do."""

    async def post(request, headers=None, content=None, method="POST"):
        body = json.dumps(request) if content is None else content
        sent = await http.request(method, client.url, headers=client.headers(request, headers), content=body)
        return Reply(request, sent.status_code, sent.headers, sent.text)

    client.post = post
    return client


class Load:
    """Clients that call again and again. Each call leaves a mark of its own at its server."""

    def __init__(self, nursery):
        self.nursery, self.is_over = nursery, False
        self.sessions, self.marks, self.rounds = {}, [], Counter()
        self._numbers = itertools.count()

    def add(self, name, client, asks=False):
        async def run():
            for _ in range(5000):
                if self.is_over:
                    return
                self.marks.append(mark := f"call {next(self._numbers)}")
                script = [elicit()] * asks + [["mark", mark]]
                report = (await client.converse(*script, answers=[accept(mark)] * asks)).report
                assert report["answers"] == [accept(mark)] * asks
                self.sessions.setdefault(name, set()).add(report["session"])
                self.rounds[name] += 1
                await trio.sleep(0.03)

        self.rounds[name] = 0
        self.nursery.start_soon(run)

    async def goes_on(self):
        before = self.rounds.copy()
        await eventually(lambda: all(self.rounds[name] >= count + 3 for name, count in before.items()))


async def listen_for_ever(client, heard):
    """Open the stream again whenever it ends, unless its end says that it is meant to be over."""
    for _ in range(50):
        async with (
            client.listen(toolsListChanged=True) if client.era == "modern" else client.stream() as receive
        ):
            heard.append("open")
            while message := await receive():
                assert "method" in message
                heard.append(message.get("params", {}).get("n"))


@pytest.mark.first
async def test_two_upgrades_in_a_row_lose_nothing_and_run_nothing_twice(site, operator):
    keys = {"interactive": True, "idle_timeout": 600}
    puppets = {
        "pooled": site.add("pooled", keys),
        "modern": site.add("modern", keys, era="modern"),
        "url": site.add("url", keys, era="modern", over="http"),
        "old-url": site.add("old-url", keys, over="http"),
        "sticky": site.add("sticky", keys | {"sessions": "sticky"}),
        "single": site.add("single", keys | {"sessions": "single"}),
        "handles": site.add("handles", {"sessions": "handles"}),
        "tasks": site.add("tasks", **offering("legacy")),
    }
    lock, servers = site.directory / "lock", site.config["servers"]
    servers["single"] |= {
        "command": sys.executable,
        "args": ["-ISc", EXCLUSIVELY, str(lock), *puppets["single"].command],
    }
    operator.start(site, auth={"tokens": TOKENS}, state_dir="state")
    processes, forms, tasks, handles, legacy_clients = [site.daemon.process.pid], [], [], [], []
    with_tasks, with_handles = (
        site.client("tasks", "ada", capabilities=WITH_TASKS),
        site.client("handles", "ada"),
    )

    async def use(handle, name="run"):
        arguments = {"session": handle} | ({"script": []} if name == "run" else {})
        return await with_handles.send("tools/call", {"name": name, "arguments": arguments})

    async def leave_things_open():
        for name in "pooled", "modern", "url":
            forms.append((client := site.client(name, "ada"), await client.call(elicit())))
            legacy_clients.append(client := await site.legacy_client(name, "ada"))
            legacy_forms.append(await stack.enter_async_context(client.asked_call(elicit())))
        tasks.append(await start(with_tasks, ["gate", "end"]))
        opened = await with_handles.send("tools/call", {"name": "open_session", "arguments": {}})
        handle = opened.result["structuredContent"]["session"]
        handles.append((handle, (await use(handle)).report["session"]))

    async with AsyncExitStack() as stack:
        http = await stack.enter_async_context(httpx2.AsyncClient(trust_env=False, timeout=60))
        legacy_forms, heard = [], {"modern": [], "legacy": []}
        announcer = site.client("single", "eve")
        for era, notes in heard.items():
            await stack.enter_async_context(
                background(listen_for_ever(await site.connect(era, "single", "ada"), notes))
            )
        load = Load(await stack.enter_async_context(trio.open_nursery()))
        for name in "pooled", "modern", "url", "old-url", "sticky", "single":
            for era, caller in ("modern", "ada"), ("legacy", "bob"):
                client = await site.connect(era, name, caller)
                legacy_clients += [client] * (era == "legacy")
                load.add((name, era), keeping_connections(client, http), asks=name != "old-url")
        await load.goes_on()
        for number in 1, 2:
            await leave_things_open()
            processes.append(await operator.upgrade())
            await load.goes_on()
            await eventually(lambda n=number: all(notes.count("open") > n for notes in heard.values()))

            async def is_heard(n=number):
                await announcer.call(["announce", TOOLS, {"n": n}])
                return all(n in notes for notes in heard.values())

            await eventually(is_heard)

        status = (await fetch(f"{site.admin}/status")).json()
        assert status["pid"] == processes[2]
        assert [each["pid"] for each in status["predecessors"]] == processes[:2]
        assert all(each["parked"] >= 4 and each["tasks"] == 1 for each in status["predecessors"])
        assert (await site.status("tasks"))["tasks"] == 2

        for client, asked in forms:
            assert (await client.answer(asked, accept("late"))).report["answers"] == [accept("late")]
        for asked in legacy_forms:
            assert (await asked.answer(accept("late"))).report["answers"] == [accept("late")]
        puppets["tasks"].open("end")
        for task in tasks:
            await until(with_tasks, task, status="completed")
        for handle, session in handles:
            assert (await use(handle)).report["session"] == session
            assert not (await use(handle, "close_session")).result.get("isError")
        await load.goes_on()
        load.is_over = True

    # State stayed where it was, and all else moved on.
    for name in "sticky", "single":
        assert len(load.sessions[name, "modern"]) == len(load.sessions[name, "legacy"]) == 1
    assert len(load.sessions["pooled", "legacy"]) == len(load.sessions["old-url", "legacy"]) == 1
    assert len(load.sessions["pooled", "modern"]) >= 3
    ran = Counter(entry["mark"] for each in puppets.values() for entry in each.journal if "mark" in entry)
    assert {mark: ran[mark] for mark in load.marks if ran[mark] != 1} == {}
    assert puppets["tasks"].runs == 2

    # Every call was counted once, wherever it ran. A modern server runs each round as a call.
    metrics, report = await site.metrics(), (await fetch(f"{site.admin}/report")).json()
    for name in "sticky", "single", "old-url", "pooled":
        calls = {key: n for key, n in metrics.items() if key.startswith("calls_total") and f'"{name}"' in key}
        assert sum(n for key, n in calls.items() if "tools/call" in key) == puppets[name].runs
        assert all('outcome="ok"' in key for key in calls)
        [used] = [server["usage"] for server in report["servers"] if server["name"] == name]
        assert sum(client["count"] for client in used["clients"]) == sum(calls.values())

    # Once the state is given up, the predecessors go, with their children.
    for client in legacy_clients:
        vars(client).pop("post", None)  # its connections have been closed
        assert (await client.delete()).status == 200
    await operator.gone(processes[1])
    old = puppets["sticky"].pids + puppets["single"].pids
    for name in "sticky", "single":
        with_state = site.client(name, "ada")
        assert (await with_state.call(["exit"])).why == ("server_exited", "unknown")
    await operator.gone(processes[0], *old, *puppets["handles"].pids, *puppets["tasks"].pids)
    assert int((await site.client("single", "ada").call()).report["session"]) not in old
    assert lock.read_text() == ""
    assert await site.exited() == 0
    await eventually(lambda: len(site.daemon.events("a predecessor has ended")) == 2)
    assert (await site.metrics())['predecessors_total{outcome="finished"}'] == 2


async def test_an_http_sse_session_goes_on_through_two_upgrades(site, operator, era):
    site.add("a", era=era)
    operator.start(site)
    async with sse_client(site.url("a")) as client:
        session = (await client.call()).report["session"]
        second = await operator.upgrade()
        await operator.upgrade()
        await operator.gone(second)
        assert (await client.call()).report["session"] == session
    assert await site.exited() == 0
