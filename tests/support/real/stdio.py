"""`mcp-bridge stdio`, as a client that has launched it."""

import json
import subprocess
from contextlib import asynccontextmanager

import trio

from tests.support.real.daemon import COMMAND


@asynccontextmanager
async def stdio(*args):
    """Yields the process, with `send` and `receive`."""
    process = subprocess.Popen(
        [*COMMAND, "stdio", *map(str, args)], stdin=-1, stdout=-1, stderr=-1, bufsize=0
    )

    async def receive():
        return json.loads(await trio.to_thread.run_sync(process.stdout.readline, abandon_on_cancel=True))

    process.send = lambda *sent: process.stdin.write(
        "".join(json.dumps(each) + "\r\n" for each in sent).encode()
    )
    process.receive = receive
    try:
        yield process
        _, log = process.communicate(timeout=30)
        assert (process.returncode, b"Traceback" in log) == (0, False), log
    finally:
        process.kill()


def report(message):
    return json.loads(message["result"]["content"][0]["text"])
