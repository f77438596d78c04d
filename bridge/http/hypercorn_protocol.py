"""Hypercorn's HTTP/1.1 protocol, adapted to `HttpConnection`. It overrides some of hypercorn's internals."""

import functools
import re
import time
from collections.abc import Awaitable, Callable
from email.utils import formatdate
from typing import Any, cast

import h11
from hypercorn.config import Config
from hypercorn.events import Event
from hypercorn.protocol import events as stream_events
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.trio.worker_context import WorkerContext

Address = tuple[str, int]

_MAX_HEAD = 2**16  # bytes
_ABSOLUTE_FORM = re.compile(rb"https?://([^/?#]*)/?(.*)", re.IGNORECASE).fullmatch


class _Config(Config):
    """Hypercorn's settings, with no `Server` header, no error log and a cached `Date`."""

    include_server_header = False
    errorlog = None

    def response_headers(self, protocol: str) -> list[tuple[bytes, bytes]]:
        return [(b"date", http_date(int(time.time())))]


@functools.lru_cache(maxsize=1)
def http_date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()


_CONFIG, _CONTEXT = _Config(), WorkerContext(None)


class _Parser(h11.Connection):
    """An h11 parser that ignores bytes after a connection's last request."""

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        """Pause instead of raising, since an error would take the place of the last response."""
        return h11.PAUSED if self.their_state is h11.MUST_CLOSE else super().next_event()


class HypercornProtocol(H11Protocol):
    """Hypercorn's HTTP/1.1 protocol, without upgrades."""

    connection: h11.Connection
    task_group: Any  # the `HttpConnection`

    def __init__(
        self,
        owner: Any,
        tls: bool,
        remote: Address | None,
        local: Address | None,
        on_event: Callable[[Event], Awaitable[None]],
    ) -> None:
        """`owner` stands in for hypercorn's application wrapper and its task group."""
        super().__init__(owner, _CONFIG, _CONTEXT, owner, cast(Any, {}), tls, remote, local, on_event)
        self.start_afresh()

    @property
    def is_between_requests(self) -> bool:
        return self.connection.their_state is h11.IDLE and not self.connection.trailing_data[0]

    async def feed(self, data: bytes) -> None:
        self.connection.receive_data(data)
        self.skip_blank_lines()
        await self._handle_events()

    async def _check_protocol(self, event: h11.Request) -> None:
        """Never upgrade: an offer of h2c is served as HTTP/1.1."""

    async def _create_stream(self, request: h11.Request) -> None:
        """Treat every request as plain HTTP, even one that asks for a WebSocket."""
        shared = self.app, self.config, self.context, self.task_group, self.ssl, self.client, self.server
        self.stream = HTTPStream(*shared, self.stream_send, 1)
        # This equals `list(request.headers)`, which takes ten times as long.
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        version, method = request.http_version.decode(), request.method.decode().upper()
        target = request.target
        if absolute := _ABSOLUTE_FORM(target):  # its host takes the place of the header's (RFC 9112, 3.2.2)
            headers = [(b"host", absolute[1]), *(pair for pair in headers if pair[0] != b"host")]
            target = b"/" + absolute[2]
        await self.stream.handle(
            stream_events.Request(1, headers, version, method, target, self.connection_state)
        )

    async def stream_send(self, event: stream_events.Event) -> None:
        if type(event) is stream_events.Response and (
            self.connection.their_state is h11.SEND_BODY or self.task_group.acceptor.closing
        ):
            event.headers.append((b"connection", b"close"))
        await super().stream_send(event)

    async def _maybe_recycle(self) -> None:
        await self.task_group.flush()  # first, so that pipelined requests feel back-pressure
        await super()._maybe_recycle()
        self.skip_blank_lines()

    def skip_blank_lines(self) -> None:
        """Some clients send a CRLF after a body, which h11 would refuse (RFC 9112, 2.2)."""
        if self.connection.their_state is h11.IDLE and self.connection.trailing_data[0][:1] in (b"\r", b"\n"):
            self.start_afresh()

    def start_afresh(self) -> None:
        rest = self.connection.trailing_data[0].lstrip(b"\r\n")
        self.connection = _Parser(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)
        if rest:
            self.connection.receive_data(rest)
