"""The real bridge, joined to the model. Only this file and `sabotage.py` know the bridge's internals.

Clients reach it by HTTP requests, and it reaches servers by lines of JSON on a simulated process's pipes.
"""

from contextlib import asynccontextmanager
from unittest.mock import patch

import trio

from bridge.core import memory
from bridge.core.interface import Caller
from bridge.core.settings import RolloutSettings, ServerSettings
from bridge.core.tokens import Sealer
from bridge.http.exchange import Exchange, HttpError
from bridge.protocol import jsonrpc
from bridge.routing.process_context import ProcessContext
from bridge.routing.server import Server
from bridge.telemetry.recorder import Telemetry
from bridge.upstream.transports import TransportRow
from bridge.upstream.transports.base import Transport
from bridge.upstream.transports.reaper import Reaper


@asynccontextmanager
async def run_bridge(plan, new_process):
    """`new_process(number)` makes a process of the side that has this number."""
    pipes = _transport_to(new_process)
    table = [TransportRow(dialect, lambda: pipes, lambda _: True) for dialect in ("modern", "legacy")]
    context = ProcessContext(None, Sealer([bytes(32)]), Reaper(), transports=table)
    server = Server(_settings_of(plan), context, Telemetry())
    # The model's messages are small. This makes each take room in memory, as a large one does.
    with patch.object(memory, "SMALL_MESSAGE_BYTES", 0):
        async with trio.open_nursery() as nursery:
            await nursery.start(server.run)
            yield Bridge(server, context.memory, nursery)
            nursery.cancel_scope.cancel()


class Bridge:
    def __init__(self, server, memory, nursery):
        self._server, self._memory, self._nursery = server, memory, nursery

    async def reload(self, plan):
        await self._server.apply(_settings_of(plan))

    async def serve(self, caller, method, headers, body, send):
        """Serve one HTTP request. `send` takes ASGI events. Cancel this to disconnect."""

        async def receive():
            return {"type": "http.request", "body": body}

        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        scope = {"method": method, "path": "/mcp", "query_string": b"", "client": None, "headers": pairs}
        exchange = Exchange(scope, receive, send)
        try:
            endpoint = self._server.endpoint
            await endpoint.serve(await endpoint.classify(exchange, Caller(caller)))
        except HttpError as error:
            await exchange.refuse(error)
        finally:
            exchange.release()

    @property
    def parked_calls(self):
        return len(self._server.modern.parking.waiting)

    def holdings(self):
        """Counts of what the bridge holds for calls and clients. All are 0 when it is at rest."""
        server, stats = self._server, self._server.fronts.upstream.stats()
        return {
            "upstream sessions": len(stats.sessions),
            "client sessions": len(server.legacy.sessions.entries),
            "queued calls": stats.queued,
            "parked calls": self.parked_calls,
            "running calls": server.fronts.work.count,
            "old generations": len(server.rollout.generations) - len(server.rollout.sides),
            **{f"bytes of {name}": region.used for name, region in self._memory.regions.items()},
        }

    def count_tasks(self):
        return _count_tasks(self._nursery)


def _count_tasks(nursery):
    return sum(1 + sum(map(_count_tasks, task.child_nurseries)) for task in nursery.child_tasks)


def _settings_of(plan):
    if plan.next is None:
        return _table_of(plan.current, None)
    rollout = RolloutSettings(server=_table_of(plan.next, None), percent=plan.percent, callers=plan.callers)
    return _table_of(plan.current, rollout)


def _table_of(side, rollout):
    return ServerSettings(
        command=side.command,
        env={"SIDE": str(side.number)},
        era=side.era if side.era_is_given else "auto",
        sessions=side.sessions,
        lease=side.lease,
        interactive=side.interactive,
        max_sessions=side.max_sessions,
        start_timeout=5,
        queue_timeout=side.timeouts.queue,
        call_timeout=side.timeouts.call,
        answer_timeout=side.timeouts.answer,
        idle_timeout=side.timeouts.idle,
        next=rollout,
    )


def _transport_to(new_process):
    class Pipes(Transport):
        """Stands in for the transport of a child process."""

        name = "stdio"
        runs_server = may_stay_silent = True

        def __init__(self, context, caller):
            super().__init__(context, caller)
            self._process = new_process(int(context.settings.env["SIDE"]))

        async def run(self, receiver, *, task_status):
            if not self._process.launch():
                raise self._settings.error("start_failed", "The command failed.", may_have_run=False)
            task_status.started()
            exited = self._settings.error("server_exited", "The server exited.", may_have_run=True)
            await self._process.run(receiver.receive, lambda: receiver.close(exited))

        def send(self, message, about, headers):
            self._process.take_line(jsonrpc.dump(message))

    return Pipes
