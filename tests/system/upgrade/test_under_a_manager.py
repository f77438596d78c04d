"""Restarts and upgrades of a bridge whose socket a service manager holds. The test plays the manager."""

import os
import signal
import socket
import subprocess

import psutil
import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.real.daemon import COMMAND
from tests.support.waiting import background, eventually

# Runs a command as systemd would, with the socket on its standard input.
ACTIVATE = [
    "sh",
    "-c",
    'export LISTEN_PID=$$ LISTEN_FDS=1 WATCHDOG_PID=$$; exec "$@" 3<&0 </dev/null',
    "sh",
    *COMMAND,
]


@pytest.fixture
def held(site, serve):
    """A socket that every bridge of the site inherits."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site._serve = lambda *args, **options: serve(*args, command=ACTIVATE, stdin=listener, **options)
        yield listener


async def test_a_restart_with_an_abandoned_form_refuses_no_call(site, held, client_era):
    puppet = site.add("a", {"interactive": True})
    site.start(drain_timeout=2, state_dir="state")
    client, replies, is_over = await site.connect(client_era, "a"), [], False
    await site.client("a").call(elicit())

    async def call_again_and_again():
        while not is_over and len(replies) < 2000:
            replies.append(await client.call())
            await trio.sleep(0.01)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call_again_and_again)
        await site.drain()
        assert (await site.get("/readyz")).status_code == 503
        at_signal = len(replies)
        assert await site.exited() == 0
        assert len(replies) > at_signal
        assert site.daemon.events("drain_timeout has passed")[0]["interrupted"] == 1
        await trio.to_thread.run_sync(site.start)
        at_start = len(replies)
        await eventually(lambda: len(replies) > at_start + 1)
        is_over = True
    assert all(reply.report for reply in replies)
    assert puppet.runs == len(replies) + 1


async def test_a_call_that_is_accepted_late_gets_a_whole_drain_timeout(site, held):
    site.add("a", {"interactive": True})
    client = site.start(drain_timeout=6).client("a")
    await client.call(elicit())
    await site.drain()
    await trio.sleep(4)
    async with background(client.call(["sleep", 3])) as slow:
        asked = await client.call(elicit())
        await eventually(lambda: slow)
    assert slow[0].report
    assert (await client.answer(asked, accept())).report["answers"] == [accept()]
    assert await site.exited() == 0


async def test_once_nothing_waits_new_connections_are_left_for_the_next_process(site, held):
    puppet = site.add("a", {"interactive": True})
    client = site.start(drain_timeout=600).client("a")
    asked = await client.call(elicit())
    await site.drain()
    async with background(client.call(["gate", "end"])) as last:
        await puppet.reached("end")
        await client.answer(asked, accept())
        await trio.sleep(1)  # for it to stop accepting, of which it shows no sign
        async with background(client.call()) as queued:
            await trio.sleep(0.3)
            puppet.open("end")
            assert await site.exited() == 0
            assert (last[0].report["session"], queued) == (str(puppet.pids[1]), [])
            await trio.to_thread.run_sync(site.start)
            assert (await eventually(lambda: queued))[0].report


async def test_a_replica_with_an_inherited_socket_still_answers_503(site, held):
    site.add("a")
    (site.directory / "secret").write_text("s" * 32)
    client = site.start(secret_file="secret", fleet={"advertise": "http://127.0.0.1:1"}).client("a")
    await client.call(elicit())
    await site.drain()
    assert (await client.call()).why == ("draining", "not_run")


async def test_a_bridge_that_cannot_start_answers_those_who_wait(site, held):
    site.root = f"http://127.0.0.1:{held.getsockname()[1]}"
    site.path.write_text("broken")
    async with background(site.client("a").call()) as replies:
        await trio.lowlevel.wait_readable(held)
        command = [*ACTIVATE, "serve", "--config", site.path]
        done = await trio.run_process(command, stdin=held, stderr=subprocess.DEVNULL, check=False)
        await eventually(lambda: replies)
    assert done.returncode == 2
    assert (replies[0].status, replies[0].why) == (503, ("start_failed", "not_run"))


async def test_the_manager_is_told_of_the_successor_and_hears_only_from_that(
    site, held, operator, monkeypatch
):
    async def told():
        """The next message's sender, and the message."""
        text, [(_, _, sender)], _, _ = await manager.recvmsg(4096, socket.CMSG_SPACE(12))
        return int.from_bytes(sender[:4], "little"), dict(
            line.split("=", 1) for line in text.decode().splitlines()
        )

    site.add("a")
    monkeypatch.setenv("NOTIFY_SOCKET", str(operator.directory / "notify"))
    monkeypatch.setenv("WATCHDOG_USEC", "600000")
    with trio.socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        await manager.bind(os.environ["NOTIFY_SOCKET"])
        manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        messages = []

        async def listen():
            while True:
                messages.append(await told())

        async with background(listen()):
            await trio.to_thread.run_sync(operator.start, site)
            old, client = site.daemon.process.pid, site.client("a")
            asked = await client.call(elicit())
            new = await operator.upgrade()
            await eventually(lambda: messages.count((new, {"WATCHDOG": "1"})) >= 3)
            [handover] = [index for index, (_, state) in enumerate(messages) if "MAINPID" in state]
            assert messages[handover][1]["MAINPID"] == str(new)
            assert psutil.Process(new).ppid() != old, "systemd would not notice its end"

            # A restart goes on serving, also for the sake of a predecessor's form.
            os.kill(new, signal.SIGTERM)
            await eventually(lambda: site.daemon.events("draining"))
            assert (await client.call()).report
            assert (await client.answer(asked, accept())).report
            await operator.gone(new, old)
    assert {sender for sender, _ in messages[: handover + 1]} == {old}
    assert {sender for sender, _ in messages[handover + 1 :]} == {new}
