"""Serves `mcp-bridge restart`: replaces one server's upstream sessions, here and in the predecessors."""

from contextlib import suppress

import structlog
import trio
from msgspec import structs

from bridge.core.json_lines import Disconnected
from bridge.daemon.context import DaemonContext
from bridge.daemon.control import Command, CommandVerdict, Restarted, acceptance, refusal, send_command
from bridge.routing.generation import Generation
from bridge.upgrade.hold import TICK
from bridge.upgrade.link import Topic
from bridge.upgrade.predecessors import Predecessor
from bridge.upstream.pooled import LONGEST_RESTART


async def restart_server(daemon: DaemonContext, name: str) -> CommandVerdict:
    if (server := daemon.servers.named.get(name)) is None:
        return refusal(daemon.servers.why_unknown(name))
    log, done, troubles = structlog.get_logger().bind(server=name), Restarted(), []

    def add(sessions: int, interrupted: int) -> None:
        done.sessions += sessions
        done.interrupted += interrupted

    async def restart(generation: Generation) -> None:
        was_bad = generation.monitor.health.is_bad
        add(*await generation.upstream.restart())
        if generation in server.sides and (cause := await generation.monitor.start_afresh(was_bad)):
            which = f"Its {generation.side} side" if len(server.sides) > 1 else "It"
            troubles.append(f"{which} still fails to start. {cause}")

    async def ask(predecessor: Predecessor) -> None:
        verdict = None
        with trio.move_on_after(LONGEST_RESTART + 1), suppress(OSError, Disconnected):
            stream = await predecessor.link.connect(Topic.COMMAND)
            verdict = await send_command(Command("restart", server=name), stream)
        if verdict and verdict.restarted:
            add(verdict.restarted.sessions, verdict.restarted.interrupted)
            await trio.sleep(2 * TICK)  # for it to let go of the server, so that the next call is served here
        elif not predecessor.has_exited and predecessor.holdings(name).has_sessions:
            troubles.append(
                f"A predecessor (pid {predecessor.record.pid}, {predecessor.record.release}) did not end its "
                "sessions. To end it, lower upgrade_timeout and reload."
            )

    log.info("restarting the server")
    await daemon.predecessors.refresh()
    async with trio.open_nursery() as nursery:
        for generation in server.generations:
            nursery.start_soon(restart, generation)
        for predecessor in daemon.predecessors.living.values():
            if predecessor.holdings(name).has_sessions:
                nursery.start_soon(ask, predecessor)
    await daemon.predecessors.refresh()
    why = " ".join(troubles) or None
    details = structs.asdict(done) | ({"why": why} if why else {})
    (log.warning if why or done.interrupted else log.info)("restarted the server", **details)
    return structs.replace(refusal(why) if why else acceptance(), restarted=done)
