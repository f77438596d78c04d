"""Upgrades real bridges through their control sockets, and can sabotage their successors."""

import json
import os
import signal
from contextlib import suppress

import trio

from tests.support.real.daemon import alive, run, wait_for
from tests.support.waiting import eventually

# Python runs this first. In a successor it runs the file $FAULT, and in the first process it puts the clock
# ahead by the number in the file $LATER.
_HOOKS = """
import os, time
if "MCP_BRIDGE_HANDOVER" in os.environ:
    exec(open(os.environ["FAULT"]).read())
else:
    def ahead(clock=time.perf_counter, path=os.environ["LATER"]):
        return clock() + os.path.getsize(path)
    time.perf_counter = ahead
"""


class Operator:
    """Upgrades bridges, and in the end stops the processes that took over from them."""

    def __init__(self, directory):
        self.directory = directory
        self.control = directory / "control"
        self.daemons = []

    def start(self, site, faulty=False, **keys):
        """If the bridge is `faulty`, `sabotage` and `skip` work on it."""
        env = None
        if faulty:
            (self.directory / "sitecustomize.py").write_text(_HOOKS)
            self.sabotage("")
            self.skip(0)
            env = {name: str(self.directory / name.lower()) for name in ("FAULT", "LATER")}
            env["PYTHONPATH"] = str(self.directory)
        site.start(env, **{"control_socket": str(self.control)} | keys)
        self.daemons.append(site.daemon)
        return site

    def sabotage(self, code):
        (self.directory / "fault").write_text(code)

    def skip(self, seconds):
        (self.directory / "later").write_bytes(bytes(seconds))

    async def command(self, *args, control=None):
        args = [*args, "--control-socket", control or self.control]
        return await trio.to_thread.run_sync(lambda: run(*args))

    async def upgrade(self, control=None):
        """Return the new main process's id."""
        done = await self.command("upgrade", "--json", control=control)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["pid"]

    async def reload(self, site):
        site.write()
        done = await self.command("reload")
        assert done.returncode == 0, done.stderr

    async def gone(self, *pids):
        await eventually(lambda: not any(map(alive, pids)))

    def close(self):
        pids = [event["pid"] for daemon in self.daemons for event in daemon.events("serving")]
        for pid in filter(alive, reversed(pids)):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGINT)
            wait_for(lambda pid=pid: not alive(pid), "a bridge to stop")
