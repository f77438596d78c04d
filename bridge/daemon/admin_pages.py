"""The read-only routes of the admin listener, on Quart-Trio."""

from typing import TYPE_CHECKING

from prometheus_client.exposition import choose_encoder
from quart import Response, request
from quart_trio import QuartTrio

if TYPE_CHECKING:
    from bridge.daemon.routes import Routes


def app_for(routes: "Routes") -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None)

    @app.get("/metrics")
    async def metrics() -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(routes.metrics.registry), content_type=kind)

    return app
