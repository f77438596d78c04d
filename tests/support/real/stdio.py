"""`mcp-bridge stdio`, as a client that has launched it."""

import json
import os
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import trio

from tests.support.observe import events_in
from tests.support.real.daemon import COMMAND


def launch_command(*args):
    """The command for an SDK's client to launch. Such a client filters the environment that it passes on."""
    return ["env", f"XDG_STATE_HOME={os.environ['XDG_STATE_HOME']}", *COMMAND, "stdio", *map(str, args)]


@asynccontextmanager
async def stdio(*args, **popen):
    """Yield the process, with `send`, `receive` and the `events` of its log. Afterwards it has its `log`."""
    log = NamedTemporaryFile()  # noqa: SIM115
    process = subprocess.Popen(
        [*COMMAND, "stdio", *map(str, args)], stdin=-1, stdout=-1, stderr=log, bufsize=0, **popen
    )

    async def receive():
        return json.loads(await trio.to_thread.run_sync(process.stdout.readline, abandon_on_cancel=True))

    process.send = lambda *sent: process.stdin.write(
        "".join(json.dumps(each) + "\r\n" for each in sent).encode()
    )
    process.receive = receive
    process.events = lambda *names: events_in(Path(log.name).read_text(), names)
    try:
        yield process
        process.communicate(timeout=30)
        process.log = text = Path(log.name).read_text()
        assert (process.returncode, "Traceback" in text) == (0, False), text
    finally:
        process.kill()
        log.close()


def report(message):
    return json.loads(message["result"]["content"][0]["text"])
