"""An HTTP/1.1 connection to another replica, on h11. A general client adds too much to a hop."""

import ssl
from collections.abc import Iterable
from urllib.parse import urlsplit

import h11
import trio

from bridge.daemon.httpd import REUSE_WITHIN

FAILURES = (OSError, trio.BrokenResourceError, trio.TooSlowError, h11.ProtocolError)
_CONNECT_TIMEOUT = 1
_WRITE_TIMEOUT = 30


class Link:
    def __init__(self, plain: trio.SocketStream, stream: trio.abc.Stream) -> None:
        self._socket = plain.socket
        self._stream = stream
        self._parser = h11.Connection(h11.CLIENT)
        self._idle_since = 0.0

    @classmethod
    async def open(cls, address: str, tls: ssl.SSLContext) -> "Link":
        url = urlsplit(address)
        with trio.fail_after(_CONNECT_TIMEOUT):
            if url.scheme == "unix":
                plain = await trio.open_unix_socket(address.removeprefix("unix:"))
            else:
                plain = await trio.open_tcp_stream(
                    url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
                )
            if url.scheme != "https":
                return cls(plain, plain)
            secure = trio.SSLStream(plain, tls, server_hostname=url.hostname, https_compatible=True)
            try:
                await secure.do_handshake()
            except BaseException:
                plain.socket.close()
                raise
            return cls(plain, secure)

    async def send(
        self, method: str, target: bytes, headers: Iterable[tuple[bytes, bytes]], body: bytes
    ) -> None:
        request = h11.Request(
            method=method, target=target, headers=[*headers, (b"content-length", b"%d" % len(body))]
        )
        events = request, h11.Data(body), h11.EndOfMessage()
        with trio.fail_after(_WRITE_TIMEOUT):
            await self._stream.send_all(b"".join(self._parser.send(event) or b"" for event in events))

    async def receive(self, patience: float) -> h11.Event:
        while isinstance(event := self._parser.next_event(), type):
            with trio.fail_after(patience):
                self._parser.receive_data(bytes(await self._stream.receive_some()))
        return event

    def rest(self) -> bool:
        """Returns whether it can be used again."""
        if self._parser.our_state is not h11.DONE or self._parser.their_state is not h11.DONE:
            return False
        self._parser.start_next_cycle()
        self._idle_since = trio.current_time()
        return True

    @property
    def is_fresh(self) -> bool:
        """A replica that stops never closes a connection this young, so no request is lost on one."""
        return trio.current_time() < self._idle_since + REUSE_WITHIN and not self._socket.is_readable()

    def close(self) -> None:
        self._socket.close()
