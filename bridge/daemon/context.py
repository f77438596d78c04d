"""What the daemon's routes share."""

from urllib.parse import unquote

from bridge.auth.resource_metadata import Resource
from bridge.core.settings import Settings
from bridge.daemon.policy import Policy
from bridge.oauth import steps
from bridge.routing.mount import Mount
from bridge.routing.registry import Registry
from bridge.telemetry.metrics import Metrics
from bridge.upgrade.predecessors import Predecessors

_LEAVES = ("mcp", "sse")  # the last part of a server's MCP routes


class DaemonContext:
    """The state of a running daemon. Its life cycle changes this, and its routes read it."""

    predecessors: Predecessors

    def __init__(self, servers: Registry, policy: Policy, metrics: Metrics) -> None:
        self.servers = servers
        self.policy = policy
        self.metrics = metrics
        self.draining = False
        self.refused_reload: str | None = None  # if the latest reload was refused, the reason
        self.refused_reload_at: float | None = None  # and when, in seconds since the epoch

    @property
    def settings(self) -> Settings:
        return self.policy.settings

    def route_of(self, path: str) -> str:
        """A request's path without the path of `public_url`, which a proxy may remove or leave."""
        if not self.policy.public_path:
            return path
        prefix, _, leaf = path.removesuffix("/").rpartition("/")
        if prefix in self.servers.by_prefix and leaf in (*_LEAVES, "healthz", steps.ROUTE):
            return path  # even if it begins like the public path, as it does under /servers
        public = unquote(self.policy.public_path)
        return path.removeprefix(public) if f"{path}/".startswith(f"{public}/") else path

    def server_at(self, path: str, leaves: tuple[str, ...] = _LEAVES) -> Mount | None:
        prefix, _, leaf = path.removesuffix("/").rpartition("/")
        return self.servers.by_prefix.get(prefix) if leaf in leaves else None

    def resource(self, server: Mount, path: str, host: bytes) -> Resource:
        return Resource(self.policy.roots, self.servers.prefixes_of(server), path.removesuffix("/"), host)
