"""The read-only routes of the admin listener, on Quart-Trio."""

import os
import time
from pathlib import Path
from typing import Protocol

import msgspec
from jinja2 import DictLoader
from prometheus_client.exposition import choose_encoder
from quart import Response, render_template, request
from quart_trio import QuartTrio

from bridge import __version__
from bridge.admin import humanize
from bridge.admin.chart import chart_of
from bridge.admin.report import Report, combined, report_of
from bridge.admin.status import PredecessorStatus, ServerStatus, Status, including, status_of
from bridge.core.settings import Settings
from bridge.routing.registry import Registry
from bridge.telemetry.metrics import Metrics
from bridge.telemetry.usage import merged

# Read on import, since an upgrade replaces the file while this version still runs.
_PAGE = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class ObservedPredecessors(Protocol):
    """What the admin routes read of the processes from before an upgrade."""

    async def refresh(self) -> None: ...

    def statuses(self) -> list[PredecessorStatus]: ...

    def statuses_of(self, server: str) -> list[ServerStatus]: ...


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
    def predecessors(self) -> ObservedPredecessors: ...


def app_for(daemon: Observed) -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None, template_folder=None)
    app.jinja_loader = DictLoader({"page.html": _PAGE})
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

    def report() -> Report:
        own = [report_of(server, daemon.settings) for server in servers.values()]
        return combined([Report([daemon.servers.node.run.hex()], time.time(), own)])

    @app.before_request
    async def hear_from_predecessors() -> None:
        await daemon.predecessors.refresh()

    @app.get("/")
    async def page() -> str:
        now, used = status(), report()
        since = min((each.usage.since for each in used.servers), default=used.now)
        return await render_template(
            "page.html",
            status=now,
            servers=[
                (each, past, chart_of(past.usage, since, used.now))
                for each, past in zip(now.servers, used.servers, strict=True)
            ],
            chart=chart_of(merged(each.usage for each in used.servers), since, used.now),
            now=used.now,
            clock=time.strftime("%H:%M:%S %Z"),
            humanize=humanize,
        )

    @app.get("/status")
    async def status_as_json() -> Response:
        return Response(msgspec.json.encode(status()), content_type="application/json")

    @app.get("/report")
    async def report_as_json() -> Response:
        return Response(msgspec.json.encode(report()), content_type="application/json")

    @app.get("/metrics")
    async def metrics() -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(daemon.metrics.carried), content_type=kind)

    @app.after_request
    async def add_security_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    return app
