"""The routes beside MCP, on Quart-Trio."""

from collections.abc import Callable, Mapping

from quart_trio import QuartTrio

from bridge.daemon.server import Server

Answer = tuple[dict[str, str], int]


def health_app(servers: Mapping[str, Server], is_ready: Callable[[], bool]) -> QuartTrio:
    app = QuartTrio(__name__, static_folder=None)

    @app.get("/healthz")
    async def alive() -> Answer:
        return {"status": "ok"}, 200

    @app.get("/readyz")
    async def ready() -> Answer:
        return ({"status": "ok"}, 200) if is_ready() else ({"status": "stopping"}, 503)

    @app.get("/servers/<name>/healthz")
    async def server_health(name: str) -> Answer:
        if name not in servers:
            return {"status": "unknown"}, 404
        trouble = servers[name].upstream.trouble
        return ({"status": "down", "reason": trouble.reason}, 503) if trouble else ({"status": "ok"}, 200)

    return app
