"""Bounds on what requests may hold at once, so that some room is always left for small calls."""

from bridge.core.allowance import Allowance
from bridge.core.interface import Caller
from bridge.core.settings import FrontSettings
from bridge.front.exchange import Exchange, HttpError

_LARGE_BODIES = 4  # times `max_message_bytes`
_STREAMS = 0.8  # of the connections


def _busy(server: FrontSettings, text: str) -> HttpError:
    return HttpError(503, server.error("busy", "not_run", text), [(b"retry-after", b"1")])


class Quotas:
    def __init__(self) -> None:
        self._body_bytes = 0
        self._streams = Allowance()

    def take_body(self, server: FrontSettings, exchange: Exchange, size: int) -> None:
        """For a piece of a large body, as it arrives, so that a mere Content-Length holds nothing."""
        if self._body_bytes + size > _LARGE_BODIES * server.max_message_bytes:
            self.release_body(exchange)
            raise _busy(server, "Too many large requests are in flight. Try again shortly.")
        self._body_bytes += size
        exchange.reserved += size

    def release_body(self, exchange: Exchange) -> None:
        self._body_bytes -= exchange.reserved
        exchange.reserved = 0

    def take_stream(self, server: FrontSettings, caller: Caller, connections: int) -> None:
        most = int(connections * _STREAMS)
        if self._streams.used >= most:
            raise _busy(server, f"{most} streams are open, the most that max_connections allows.")
        if not self._streams.take(caller, 1, most):
            raise _busy(server, "This caller has half of the streams that max_connections allows.")

    def release_stream(self, caller: Caller) -> None:
        self._streams.give_back(caller, 1)
