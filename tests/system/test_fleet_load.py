"""Three replicas behind a real load balancer, under load from clients of both eras."""

import itertools
from collections import Counter
from contextlib import asynccontextmanager

import psutil
import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.real.daemon import alive
from tests.support.waiting import eventually, gather

MOST_CALLS = 5000


class Load:
    """Each call marks its number when it runs, asks it as a question, and must get it back."""

    def __init__(self, fleet):
        self.puppet = fleet.add("a", {"interactive": True, "era": "legacy"})
        self.right, self.failed = [], []
        self._fleet, self._numbers, self._limit = fleet, itertools.count(), MOST_CALLS

    async def _call(self, client, number):
        script, answer = [["mark", f"run {number}"], elicit(number)], accept(number)
        if hasattr(client, "session"):
            done = await client.converse(*script, answers=[answer])
            question = client.asked[-1] if client.asked else None
        elif "result" in (done := await client.call(*script)).body:
            [question] = done.questions.values()
            done = await client.answer(done, answer)
        if "error" in done.body:
            self.failed.append(done)
        else:
            assert (question["params"]["message"], done.report["answers"]) == (number, [answer])
            self.right.append(number)

    async def _work(self, client):
        while (number := next(self._numbers)) < self._limit:
            await self._call(client, str(number))

    @asynccontextmanager
    async def running(self, calls=None):
        """Until so many calls have been made, or else while inside."""
        self._limit = calls or MOST_CALLS
        clients = [await self._fleet.legacy_client("a") for _ in range(4)] + [self._fleet.client("a")] * 8
        async with trio.open_nursery() as nursery:
            for client in clients:
                nursery.start_soon(self._work, client)
            yield
            self._limit = calls or 0

    async def goes_on(self):
        wanted = len(self.right) + 40
        await eventually(lambda: len(self.right) >= wanted)

    @property
    def runs(self):
        return Counter(
            entry["mark"][4:] for entry in self.puppet.journal if entry.get("mark", "")[:4] == "run "
        )


async def test_1000_eliciting_calls_round_robin_are_all_right_and_none_runs_twice(fleet):
    load = Load(fleet)
    fleet.start_directory()
    fleet.start("nginx")
    async with load.running(1000):
        pass
    assert (len(load.right), load.failed) == (1000, [])
    assert load.runs == Counter(load.right)
    assert all(len(replica.events("call")) > 100 for replica in fleet.replicas)


@pytest.mark.parametrize("balancer", ["nginx", "haproxy"])
async def test_a_rolling_restart_with_a_new_secret_fails_no_call(fleet, balancer):
    load = Load(fleet)
    fleet.start_directory()
    fleet.start(balancer)
    old, new = (fleet.directory / "secret").read_text(), "n" * 32
    async with load.running():
        await load.goes_on()
        (fleet.directory / "secret").write_text(f"{old}\n{new}")
        for index in range(3):
            await fleet.at(index).reload()
        (fleet.directory / "secret").write_text(f"{new}\n{old}")
        for index in range(3):
            await fleet.restart(index)
            await load.goes_on()
    assert [reply.body for reply in load.failed] == []
    assert load.runs == Counter(load.right)


async def test_haproxy_keeps_replicas_that_are_merely_busy(fleet):
    fleet.add("a")
    fleet.start("haproxy")
    replicas = [psutil.Process(replica.process.pid) for replica in fleet.replicas]

    async def stall():
        try:
            for replica in replicas:
                replica.suspend()
            await trio.sleep(3.5)
        finally:
            for replica in replicas:
                replica.resume()

    async def call():
        await trio.sleep(3)
        return await fleet.client("a").call()

    _, reply = await gather(stall(), call())
    assert reply.report


async def test_after_kill_9_only_that_replicas_calls_fail_and_none_runs_again(fleet):
    puppet = fleet.add("a", {"interactive": True, "era": "legacy"})
    fleet.start_directory()
    fleet.start("nginx")
    modern, legacy = fleet.client("a"), [await fleet.at(index).legacy_client("a") for index in range(3)]
    parked = [await fleet.at(index).client("a").call(elicit()) for index in range(3) for _ in range(3)]
    outcomes = {}

    async def run(index):
        # Sent to the next replica, which forwards it to the session's home.
        outcomes[index] = await fleet.send_to((index + 1) % 3, legacy[index]).call(["gate", "end"])

    async with trio.open_nursery() as nursery:
        for index in 0, 1:
            nursery.start_soon(run, index)
        await puppet.reached("end", 2)
        children = [child.pid for child in psutil.Process(fleet.replicas[0].process.pid).children()]
        fleet.kill(0)
        await eventually(lambda: 0 in outcomes)
        puppet.open("end")
    assert outcomes[0].why == ("interrupted", "unknown")
    assert outcomes[1].report

    retries = [await modern.answer(asked, accept()) for asked in parked]
    assert {reply.why for reply in retries[:3]} == {("interrupted", "unknown")}
    assert all(reply.report["answers"] == [accept()] for reply in retries[3:])
    assert puppet.runs == 11
    await eventually(lambda: not any(map(alive, children)))
    legacy[0].url = modern.url
    assert len({(await legacy[0].call()).report["session"] for _ in range(4)}) == 1
