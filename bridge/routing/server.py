"""One configured server: the fronts, which last as long as its name does, and the switch behind them."""

import trio

from bridge.core import limits
from bridge.core.interface import Caller, Client
from bridge.core.limits import Budget
from bridge.core.settings import ServerSettings
from bridge.core.state_dir import server_file
from bridge.front.context import Host
from bridge.front.endpoint import Endpoint
from bridge.front.legacy.session_ids import EndedSessions, SessionIds
from bridge.front.legacy.sse import SseEndpoint
from bridge.front.legacy.streamable_http import LegacyHttp
from bridge.front.modern.handler import ModernFront
from bridge.front.whereabouts import Whereabouts
from bridge.http.exchange import Exchange
from bridge.routing.generation import Shared
from bridge.routing.rollout import Dispatch, Switch
from bridge.telemetry.recorder import Telemetry
from bridge.telemetry.usage import Ledger

_SWEEP_INTERVAL = 10
LAST_RESPONSES = 2  # seconds for clients to read their last responses


def is_sse(exchange: Exchange) -> bool:
    return exchange.path.endswith(("/sse", "/sse/"))


def _room_for_large_requests(settings: ServerSettings) -> int:
    return limits.LARGE_REQUESTS * settings.max_message_bytes


class Server:
    # These exist once it runs.
    switch: Switch
    host: Host
    modern: ModernFront
    endpoint: Endpoint
    sse: SseEndpoint
    _legacy: LegacyHttp

    def __init__(self, settings: ServerSettings, shared: Shared, telemetry: Telemetry) -> None:
        """Raises `ConfigError`."""
        self.name = settings.name
        self._first_settings = settings
        self._shared = shared
        self._telemetry = telemetry
        self._ended = EndedSessions(server_file(shared.state_dir, settings.name, ".ended"))
        self.ledger = Ledger(
            server_file(shared.state_dir, settings.name, ".usage") if shared.keeps_usage else None
        )
        self.large_requests = Budget(_room_for_large_requests(settings), "server", shared.large_requests)
        self._life = trio.CancelScope()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve until cancelled, or until a little after `stop`."""
        with self._life:
            async with trio.open_nursery() as nursery:
                self.switch = Switch(self._shared, self.ledger, nursery)
                await self.switch.apply(self._first_settings)
                upstream = Dispatch(self.switch, self._telemetry, self._shared.sealer, nursery)
                self.host = host = Host(
                    self._first_settings.front,
                    upstream,
                    self._shared.sealer,
                    self._shared.node,
                    self.large_requests,
                    nursery,
                )
                host.note_presence = self._note_presence
                self.modern = ModernFront(host)
                self._legacy = LegacyHttp(host, SessionIds(host, self._ended))
                self.endpoint = Endpoint(host, self.modern, self._legacy)
                self.sse = SseEndpoint(host, self.ledger.count_use)
                task_status.started()
                while True:
                    await trio.sleep(_SWEEP_INTERVAL)
                    self.modern.sweep()
                    host.tasks.sweep()
                    self._legacy.sweep()
                    self.sse.sweep()
                    await self.ledger.save()

    def _note_presence(self, client: Client) -> None:
        self.ledger.note_presence(self._telemetry.program_of(bytes(client.info or b""), client.revision))

    async def serve(self, exchange: Exchange, caller: Caller) -> None:
        await (self.sse if is_sse(exchange) else self.endpoint).serve(exchange, caller)

    async def whereabouts(self, exchange: Exchange, caller: Caller) -> Whereabouts:
        return await (
            self.sse.whereabouts(exchange)
            if is_sse(exchange)
            else self.endpoint.whereabouts(exchange, caller)
        )

    async def apply(self, settings: ServerSettings) -> bool:
        """Returns whether any calls now go elsewhere."""
        self.host.settings, self.host.draining = settings.front, None
        self.large_requests.limit = _room_for_large_requests(settings)
        return await self.switch.apply(settings)

    def drain(self, why: str) -> None:
        """Take no new call, and end the streams that no call needs, so that their clients go elsewhere."""
        self.host.draining = why
        self.modern.end_streams()
        self._legacy.end_idle_streams()
        self.sse.end_idle_streams()

    async def stop(self, why: str) -> None:
        """Interrupt what is running, and wait until every child is gone."""
        self.drain(why)
        self._legacy.stop()
        self.sse.stop()
        await self.switch.stop(why)
        await self.ledger.save()
        self._life.relative_deadline = LAST_RESPONSES
