"""The ways to reach a server, and the table that chooses among them.

base.py                `Transport` and `Receiver`: what a transport and its connection need of each other
inflow.py              back-pressure on what a server sends, and the slowing of floods
stdio.py               a child process
reaper.py              kills the children if the bridge dies
modern_http.py         Streamable HTTP of the modern era
legacy_http.py         Streamable HTTP of the legacy era
sse.py                 HTTP+SSE
http_base.py           what those three share
http_client.py         HTTP exchanges, and the idle connections for them
http_link.py           one connection: direct, or through a proxy
http_redirects.py      which redirects are followed
http_cookies.py        one upstream session's cookies
http_refusal.py        the error for an HTTP response that holds no reply
http_session_check.py  whether a legacy server has forgotten a session
tcp_keep_alive.py      notices a connection that is dropped in silence
http_credentials.py    the token that each caller's requests carry

To add a transport, subclass `base.Transport` in a file of its own, and give it a row in `TRANSPORTS`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name
from typing import NamedTuple

from bridge.core.interface import Caller
from bridge.core.settings import ServerSettings
from bridge.upstream.transports.base import Dialect, Transport, TransportContext


class TransportRow(NamedTuple):
    """One way to speak one dialect, and the servers that it can reach."""

    dialect: Dialect
    load: Callable[[], type[Transport]]
    applies: Callable[[ServerSettings], bool]


def _lazy(name: str) -> Callable[[], type[Transport]]:
    """Import a transport only if it is used: httpx2 costs memory that a bridge for commands need not pay."""
    return partial(resolve_name, f"{__name__}.{name}")


def _by_command(server: ServerSettings) -> bool:
    return server.command is not None


def _by_url(transport: str) -> Callable[[ServerSettings], bool]:
    return lambda server: server.url is not None and server.transport in ("auto", transport)


# In the order in which a server that has never been reached is tried. The first row for a dialect wins.
TRANSPORTS = (
    TransportRow("modern", _lazy("stdio:StdioTransport"), _by_command),
    TransportRow("legacy", _lazy("stdio:StdioTransport"), _by_command),
    TransportRow("modern", _lazy("modern_http:ModernHttpTransport"), _by_url("http")),
    TransportRow("legacy", _lazy("legacy_http:LegacyHttpTransport"), _by_url("http")),
    TransportRow("sse", _lazy("sse:SseTransport"), _by_url("sse")),
)


def transports_for(
    server: ServerSettings, table: Sequence[TransportRow] = TRANSPORTS
) -> dict[Dialect, type[Transport]]:
    """Each dialect that the server's settings allow, with the transport that speaks it."""
    chosen: dict[Dialect, type[Transport]] = {}
    for row in table:
        era = "modern" if row.dialect == "modern" else "legacy"
        if row.dialect not in chosen and (server.finds_era or server.era == era) and row.applies(server):
            chosen[row.dialect] = row.load()
    return chosen


class Connector:
    """Makes the transports of one generation, and says what is true of them all."""

    def __init__(self, context: TransportContext, table: Sequence[TransportRow]) -> None:
        self.context = context
        self._transports = transports_for(context.settings, table)
        self._first = next(iter(self._transports.values()))
        self.dialects = list(self._transports)
        self.runs_server = self._first.runs_server

    def new_transport(self, dialect: Dialect, caller: Caller) -> Transport:
        return self._transports[dialect](self.context, caller)

    def name_of(self, dialect: Dialect) -> str:
        return self._transports[dialect].name

    def why_unusable(self) -> str | None:
        return self._first.why_unusable(self.context.settings)

    async def is_reachable(self) -> bool:
        return await self._first.is_reachable(self.context)

    async def aclose(self) -> None:
        await self.context.aclose()
