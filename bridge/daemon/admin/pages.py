"""The read-only routes of the admin listener, on Quart-Trio."""

import time
from typing import TYPE_CHECKING

import msgspec
from prometheus_client.exposition import choose_encoder
from quart import Response, render_template, request
from quart_trio import QuartTrio

from bridge import __version__
from bridge.daemon.admin import words
from bridge.daemon.admin.chart import chart_of
from bridge.daemon.admin.report import Report, combined, report_of
from bridge.daemon.admin.status import Status, status_of
from bridge.daemon.usage import merged
from bridge.protocol.revisions import MODERN

if TYPE_CHECKING:
    from bridge.daemon.routes import Routes

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def app_for(routes: "Routes") -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None, template_folder=".")
    servers = routes.servers.named

    def status() -> Status:
        each = [status_of(server) for server in servers.values()]
        return Status(__version__, routes.draining, each, routes.refused_reload)

    def report() -> Report:
        own = [report_of(server, routes.policy.settings) for server in servers.values()]
        return combined([Report([routes.servers.node.run.hex()], time.time(), own)])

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
            words=words,
            modern=MODERN,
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
        return Response(encode(routes.metrics.registry), content_type=kind)

    @app.after_request
    async def confine(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    return app
