"""A bridge run from a configuration file, in front of several puppets."""

import re
import signal

import httpx2
import tomli_w
import trio

from tests.support.client import Client
from tests.support.daemon import run, wait_for
from tests.support.legacy_client import LegacyClient
from tests.support.puppet_http import HttpPuppet
from tests.support.rig import Puppet, eventually


def bearer(token):
    return {"authorization": f"Bearer {token}"} if token else {}


async def fetch(url, method="GET", **options):
    async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
        return await http.request(method, url, **options)


class Site:
    def __init__(self, serve, directory):
        self.directory, self.path = directory, directory / "bridge.toml"
        self.config = {"listen": "127.0.0.1:0", "admin_listen": "127.0.0.1:0", "servers": {}}
        self.puppets = []
        self._serve = serve

    def puppet(self, over="stdio", **options):
        """Its `table` is the start of its configuration."""
        self.puppets.append(puppet := Puppet(self.directory / f"puppet-{len(self.puppets)}", options))
        puppet.http = HttpPuppet(puppet.home, options) if over == "http" else None
        command, *args = puppet.command
        puppet.table = {"url": puppet.http.url} if puppet.http else {"command": command, "args": args}
        return puppet

    def add(self, name, keys=(), **options):
        puppet = self.puppet(**options)
        self.config["servers"][name] = puppet.table | dict(keys)
        return puppet

    def write(self):
        self.path.write_text(tomli_w.dumps(self.config))
        return self.path

    def start(self, env=None, **keys):
        self.config |= keys
        self.daemon = self._serve("--config", self.write(), env=env, listen=None)
        self.root = re.sub("(/servers/NAME)?/mcp$", "", self.daemon.url)
        self.admin = self.daemon.events("serving the admin pages")[0]["url"]
        return self

    async def reload(self, text=None):
        """Returns the log's verdict."""

        def verdicts():
            return self.daemon.events("reloaded", "refused the new configuration")

        before = len(verdicts())
        self.path.write_text(text) if text else self.write()
        self.daemon.process.send_signal(signal.SIGHUP)
        return (await eventually(lambda: verdicts()[before:]))[0]

    def drain(self):
        self.daemon.process.terminate()
        wait_for(lambda: self.daemon.events("draining"), "the drain")

    async def exited(self):
        await eventually(lambda: self.daemon.process.poll() is not None)
        return self.daemon.process.returncode

    def url(self, name):
        return f"{self.root}/servers/{name}/mcp"

    def client(self, server, token=None, **options):
        return Client(self.url(server), headers=bearer(token), **options)

    async def legacy_client(self, server, token=None, **options):
        return await LegacyClient(self.url(server), headers=bearer(token), **options).initialize()

    async def get(self, path, **options):
        return await fetch(self.root + path, **options)

    async def run(self, *args, **env):
        """Run a command without holding up the test's other tasks."""
        return await trio.to_thread.run_sync(lambda: run(*args, env=env))

    async def metrics(self):
        """Each sample, by its name less the prefix and its labels as they are written."""
        lines = (await fetch(f"{self.admin}/metrics")).text.splitlines()
        samples = [line.rpartition(" ") for line in lines if not line.startswith("#")]
        assert all(name.startswith("mcp_bridge_") for name, _, _ in samples)
        return {name.removeprefix("mcp_bridge_"): float(value) for name, _, value in samples}

    def close(self):
        for puppet in self.puppets:
            if puppet.http:
                puppet.http.close()
