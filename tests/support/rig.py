"""A bridge in front of a puppet, and what the puppet saw."""

import json
import sys
from pathlib import Path

from tests.support import puppet
from tests.support.clients.legacy import LegacyClient, connect
from tests.support.clients.modern import Client
from tests.support.memory.runtime import GATES
from tests.support.observe import fetch, server_status, until_status
from tests.support.waiting import eventually


class Puppet:
    """Options: `era`, `on` (a script per method), `at_start`, `revision`, `capabilities`, `tools`, `newline`,
    `prompts`, `resources`, `tasks`, `hints`, `modern_revision`, `both`, `refuses_modern_calls`;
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
        GATES.notify()


class Rig(Puppet):
    http = None

    def attach(self, daemon):
        self.daemon = daemon
        self.client = Client(daemon.url)
        self.call, self.answer, self.send = self.client.call, self.client.answer, self.client.send

    async def connect(self, era, **options):
        """Return a new client of this era, ready to call."""
        return await connect(era, self.daemon.url, **options)

    async def legacy_client(self, **options):
        return await self.connect("legacy", **options)

    async def first_reply(self, era):
        """Return the reply to a new client's first request, which is a call or a legacy `initialize`."""
        if era == "modern":
            return await Client(self.daemon.url).call()
        client = LegacyClient(self.daemon.url)
        return await client.post(client.greeting())

    async def get(self, path):
        return await fetch(self.daemon.url.removesuffix("/mcp") + path)

    async def status(self):
        return await server_status(self.daemon, "default")

    async def until(self, **expected):
        """Wait until the bridge reports this of the server, such as `queued=1`, `parked=2` or `running=0`."""
        return await until_status(self.daemon, "default", expected)
