"""A transport is one file and a row. This one exchanges lines of JSON over a Unix socket."""

import os
import subprocess

import pytest
import trio

from tests.support.clients.legacy import connect
from tests.support.clients.modern import accept, elicit
from tests.support.rig import Puppet

TRANSPORT = """
import math

import trio

from bridge.protocol import jsonrpc
from bridge.protocol.framing import LineReader
from bridge.upstream.transports.base import Transport


class LinesTransport(Transport):
    name = "lines"

    async def run(self, receiver, *, task_status):
        self._unsent, unsent = trio.open_memory_channel(math.inf)
        async with await trio.open_unix_socket("lines") as stream, trio.open_nursery() as nursery:
            nursery.start_soon(self._write, stream, unsent)
            task_status.started()
            lines = LineReader(self._settings.max_message_bytes)
            async for chunk in stream:
                for line in lines.feed(chunk):
                    receiver.receive(line)

    async def _write(self, stream, unsent):
        async for line in unsent:
            await stream.send_all(line)

    def send(self, message, about, headers):
        self._unsent.send_nowait(jsonrpc.dump(message) + b"\\n")
"""
ROWS = """TRANSPORTS = (
    TransportRow("modern", _lazy("lines:LinesTransport"), lambda server: "lines" in (server.url or "")),
    TransportRow("legacy", _lazy("lines:LinesTransport"), lambda server: "lines" in (server.url or "")),
"""


@pytest.fixture
async def puppet(source, nursery, era, tmp_path, monkeypatch):
    """Each connection to the socket `lines` gets a process of the puppet, as under inetd."""
    puppet = Puppet(tmp_path / "puppet", {"era": era})

    async def run(stream):
        os.set_blocking(stream.socket.fileno(), True)
        await trio.run_process(
            puppet.command,
            stdin=stream.socket.fileno(),
            stdout=stream.socket.fileno(),
            stderr=subprocess.DEVNULL,
            check=False,
        )

    monkeypatch.chdir(source.root)  # a socket's whole path may be too long
    with trio.socket.socket(trio.socket.AF_UNIX) as socket:
        await socket.bind("lines")
        socket.listen()
        await nursery.start(trio.serve_listeners, run, [trio.SocketListener(socket)])
        yield puppet
        nursery.cancel_scope.cancel()


async def test_a_new_transport_carries_every_pairings_questions(source, puppet, client_era):
    source.append("upstream/transports/lines.py", TRANSPORT)
    source.replace("upstream/transports/__init__.py", "TRANSPORTS = (\n", ROWS)
    client = await connect(client_era, source.serve("--url", "unix:lines:/").url)
    assert (await client.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
