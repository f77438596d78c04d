"""A temporary directory in which a bridge runs on a release's files.

Findings, usage and tokens hold digests of a server's settings, so those must be the same on every machine.
The recorded configuration therefore names its command without a directory, and its sockets by relative
paths. A workspace puts that command on the PATH, and is the working directory of all that it starts.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, aclosing, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import coredis
import httpx2

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import EVERYTHING, META, Client
from tests.support.real.daemon import wait_for
from tests.support.real.programs import program

HERE = Path(__file__).parent
RELEASES = sorted(HERE.glob("releases/*/"), key=lambda path: [int(part) for part in path.name.split(".")])
_READ_BY_THE_BRIDGE = ("CREDENTIALS_DIRECTORY", "STATE_DIRECTORY", "MCP_BRIDGE_TOKEN", "NOTIFY_SOCKET")
_SERVER = [sys.executable, "-I", "-S", str(HERE / "server.py")]


class Workspace(ExitStack):
    """Runs this checkout's bridge, or else the one that is installed in the directory `scripts`."""

    def __init__(self, release, scripts=None):
        super().__init__()
        self._release = release
        # pytest's own temporary paths can be too long for a Unix socket.
        self.path = Path(self.enter_context(TemporaryDirectory()))
        shutil.copytree(release / "config", self.path, dirs_exist_ok=True)
        self.python = scripts / "python" if scripts else sys.executable
        self._command = [scripts / "mcp-bridge"] if scripts else [sys.executable, "-m", "bridge"]
        (server := self.path / "recorded-server").write_text(f'#!/bin/sh\nexec {shlex.join(_SERVER)} "$@"\n')
        server.chmod(0o755)
        # `import` asks each URL whether it wants a sign-in. This proxy refuses, so nothing gets out.
        (nowhere := self.enter_context(socket.socket())).bind(("127.0.0.1", 0))
        inherited = {name: value for name, value in os.environ.items() if name not in _READ_BY_THE_BRIDGE}
        self.env = inherited | {
            "PATH": f"{self.path}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "" if scripts else str(HERE.parents[1]),
            "PYTHONDONTWRITEBYTECODE": "",
            "NO_COLOR": "1",
            "https_proxy": f"http://127.0.0.1:{nowhere.getsockname()[1]}",
            "DIRECTORY": f"unix://{self.path}/directory.sock",
        }

    def restore(self, name, seconds_later=1):
        """Put back the release's state directory, and stop the clock just after the recording `name`.

        Returns that recording.
        """
        recording = json.loads((self._release / name).read_text())
        shutil.copytree(self._release / "state", self.path / "state")
        self._command = [sys.executable, HERE / "stopped_clock.py", str(recording["now"] + seconds_later)]
        return recording

    def run(self, *args, command=None):
        """Run the bridge, or another `command`, to its end."""
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run([*(command or self._command), *args], cwd=self.path, env=self.env, **options)

    def _start(self, command, **options):
        options |= {"cwd": self.path, "env": self.env, "stdin": subprocess.DEVNULL}
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process

    def serve(self, config):
        log = Path(self.enter_context(TemporaryDirectory()), "log")
        with log.open("wb") as stderr:
            bridge = Bridge(self._start([*self._command, "serve", "--config", config], stderr=stderr), log)
        self.callback(bridge.stop)
        wait_for(lambda: bridge.events("serving") or bridge.process.poll() is not None, "the start-up line")
        assert bridge.process.poll() is None, log.read_text()
        return bridge

    def listen(self, role, socket):
        """Start `server.py` on a Unix socket."""
        assert self._start([*_SERVER, role, socket], stdout=subprocess.PIPE).stdout.readline()

    def start_directory(self):
        """Start the replicas' directory, and return a client of it, for `async with`."""
        options = [
            "--port",
            "0",
            "--unixsocket",
            "directory.sock",
            "--save",
            "",
            "--logfile",
            "directory.log",
        ]
        self._start([program("redis-server", "valkey-server"), *options])
        log = self.path / "directory.log"
        wait_for(lambda: log.exists() and "ready to accept" in log.read_text().lower(), "the directory")
        return coredis.Redis.from_url(self.env["DIRECTORY"], decode_responses=True)


class Bridge:
    """A running `mcp-bridge serve`. Its clients are the caller alice."""

    def __init__(self, process, log):
        self.process, self._log = process, log

    def events(self, name):
        lines = [json.loads(line) for line in self._log.read_text().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["event"] == name]

    @property
    def root(self):
        return "/".join(self.events("serving")[0]["url"].split("/")[:3])

    @property
    def admin(self):
        return self.events("serving the admin pages")[0]["url"]

    def get(self, url):
        return httpx2.get(url, trust_env=False, verify=False, timeout=60)

    def servers(self, route):
        """The servers of `/status` or `/report`, by name."""
        return {server["name"]: server for server in self.get(self.admin + route).json()["servers"]}

    def modern(self, server, caller="alice"):
        capabilities = EVERYTHING | {"extensions": {META + "tasks": {}}}
        return Client(f"{self.root}/servers/{server}/mcp", capabilities, _as(caller), name="new-client")

    def legacy(self, server, session=None):
        client = LegacyClient(f"{self.root}/servers/{server}/mcp", headers=_as("alice"))
        client.session = session
        return client

    @asynccontextmanager
    async def sse(self, server):
        """Hold an HTTP+SSE stream open, and yield the path that its client is to POST to."""
        client = LegacyClient(f"{self.root}/servers/{server}/sse", headers=_as("alice"))
        async with (
            client.open({}, content=b"", method="GET") as stream,
            aclosing(stream.aiter_lines()) as lines,
        ):
            while not (line := await anext(lines)).startswith("data: "):
                pass
            yield line.removeprefix("data: ")

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        status = self.process.wait(60)
        assert "Traceback" not in self._log.read_text(), self._log.read_text()
        return status


def _as(caller):
    return {"authorization": f"Bearer {caller}-test-token"}


async def call(client, tool, arguments=None, **params):
    return await client.send("tools/call", {"name": tool, "arguments": arguments or {}, **params})
