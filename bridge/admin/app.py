"""The read-only routes of the admin listener, on Quart-Trio."""

import os
import time
from typing import Protocol

import msgspec
from prometheus_client.exposition import choose_encoder
from quart import Response, request
from quart_trio import QuartTrio

from bridge import __version__
from bridge.admin.page.addresses import addresses_of
from bridge.admin.page.render import CONTENT_POLICY, render_page
from bridge.admin.report import Report, combined, report_of
from bridge.admin.sessions import SessionSource, server_sessions
from bridge.admin.status import PredecessorStatus, ServerStatus, Status, including, status_of
from bridge.core.settings import Settings
from bridge.routing.registry import Registry
from bridge.telemetry.metrics import Metrics

_HEADERS = {
    "content-security-policy": CONTENT_POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class ObservedPredecessors(SessionSource, Protocol):
    """What the admin routes read of the processes from before an upgrade."""

    async def refresh(self) -> None: ...

    def statuses(self) -> list[PredecessorStatus]: ...

    def statuses_of(self, server: str) -> list[ServerStatus]: ...


class ObservedPolicy(Protocol):
    """What the admin routes read of the daemon's policy for requests."""

    @property
    def callers_url(self) -> str: ...


class Observed(Protocol):
    """What the admin routes read of the running daemon."""

    servers: Registry
    metrics: Metrics
    draining: bool
    refused_reload: str | None
    refused_reload_at: float | None

    @property
    def settings(self) -> Settings: ...

    @property
    def policy(self) -> ObservedPolicy: ...

    @property
    def predecessors(self) -> ObservedPredecessors: ...


def app_for(daemon: Observed) -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None, template_folder=None)
    servers = daemon.servers.named

    def status() -> Status:
        predecessors = daemon.predecessors
        each = [
            including(status_of(server), predecessors.statuses_of(name)) for name, server in servers.items()
        ]
        return Status(
            __version__,
            daemon.draining,
            each,
            daemon.refused_reload,
            os.getpid(),
            predecessors.statuses(),
            daemon.refused_reload_at,
        )

    def own_report() -> Report:
        own = [report_of(server, daemon.settings) for server in servers.values()]
        return Report([daemon.servers.node.run.hex()], time.time(), own)

    @app.before_request
    async def hear_from_predecessors() -> None:
        await daemon.predecessors.refresh()

    @app.get("/")
    async def page() -> str:
        addresses = addresses_of(daemon.servers, daemon.policy.callers_url)
        return await render_page(status(), own_report(), addresses)

    @app.get("/status")
    async def status_as_json() -> Response:
        return Response(msgspec.json.encode(status()), content_type="application/json")

    @app.get("/sessions")
    async def sessions_as_json() -> Response:
        found = await server_sessions(daemon.servers, request.args.get("server", ""), daemon.predecessors)
        return Response(msgspec.json.encode(found), content_type="application/json")

    @app.get("/report")
    async def report_as_json() -> Response:
        return Response(msgspec.json.encode(combined([own_report()])), content_type="application/json")

    @app.get("/metrics")
    async def metrics() -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(daemon.metrics.carried), content_type=kind)

    @app.after_request
    async def add_security_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    return app
