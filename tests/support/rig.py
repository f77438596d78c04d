"""A bridge in front of a puppet, and what the puppet saw."""

import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import trio

from tests.support import puppet
from tests.support.client import Client
from tests.support.legacy_client import LegacyClient


async def eventually(condition):
    with trio.fail_after(30):
        while not (value := condition()):
            await trio.sleep(0.02)
    return value


async def gather(*calls):
    """Await coroutines side by side."""
    results = [None] * len(calls)

    async def run(index, call):
        results[index] = await call

    async with trio.open_nursery() as nursery:
        for index, call in enumerate(calls):
            nursery.start_soon(run, index, call)
    return results


@asynccontextmanager
async def background(call):
    """Run a coroutine, and cancel it on the way out. Yields a list that gets its result."""
    results = []

    async def run():
        results.append(await call)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        yield results
        nursery.cancel_scope.cancel()


class Puppet:
    """Options: `era`, `on` (a script per method), `at_start`, `revision`, `capabilities`, `tools`, `newline`,
    `prompts`, `resources`, `tasks`, `hints`;
    over HTTP also `sse`, `endpoint`, `on_get`, `json`, `resumable`, `event` and `accepted`."""

    def __init__(self, home: Path, options):
        home.mkdir()
        (home / "journal").touch()
        self.home, self.options = home, options
        self.become(options.get("era", "legacy"))
        self.command = [sys.executable, "-I", "-S", *puppet.__path__, str(home), json.dumps(options)]

    def become(self, era):
        """Upgrade or roll back. On stdio, the next process is the first to show it."""
        marker = self.home / "modern"
        marker.touch() if era == "modern" else marker.unlink(missing_ok=True)

    @property
    def journal(self):
        return [json.loads(line) for line in (self.home / "journal").read_text().split("\n")[:-1]]

    def received(self, method):
        return [entry for entry in self.journal if entry.get("method") == method]

    def marks(self, name):
        return [entry for entry in self.journal if entry.get("mark") == name]

    @property
    def runs(self):
        return len(self.received("tools/call"))

    @property
    def answers(self):
        return [entry["answered"] for entry in self.journal if "answered" in entry]

    @property
    def pids(self):
        return [int(entry["session"]) for entry in self.marks("started")]

    async def reached(self, gate, count=1):
        await eventually(lambda: len(self.marks(f"at {gate}")) >= count)

    def open(self, gate):
        (self.home / gate).touch()


class Rig(Puppet):
    http = None

    def attach(self, daemon):
        self.daemon = daemon
        self.client = Client(daemon.url)
        self.call, self.answer, self.send = self.client.call, self.client.answer, self.client.send

    async def legacy_client(self, **options):
        return await LegacyClient(self.daemon.url, **options).initialize()

    async def get(self, path):
        async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
            return await http.get(self.daemon.url.removesuffix("/mcp") + path)
