"""The bridge's own HTTP/1.1 client connection: to a server's URL, or to another replica.

It exists for speed. httpx2 and the libraries beneath it switch tasks seven times in a request, and cost more
than all the rest of a call.
"""

import math
import ssl
from collections.abc import Sequence

import trio

from bridge.core import net
from bridge.http.header_lines import Header, header_lines, says_close
from bridge.http.response_reader import ResponseHead, ResponseReader

_SLICE = 2**18  # bytes of a large request that are copied and written at a time


class BadRequest(Exception):
    """A header has a character that HTTP does not allow. Nothing has been sent."""


class ClientConnection:
    """Carries one request at a time. A wait for its response may be cancelled, and then begun again.

    A connection that fails raises `trio.BrokenResourceError`, and a response that does raises `BadResponse`.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        self.socket = stream.socket
        self.was_answered = False  # the other end has sent something
        self.write_timeout = math.inf  # seconds for each slice of a request, before `trio.TooSlowError`
        self._stream: trio.abc.Stream = stream
        self._response = ResponseReader()
        self._unsent = 0  # bytes of the request
        self._is_last = False  # the request has said so, which its response need not repeat (RFC 9112, 9.6)
        self._read_at = 0.0

    async def start_tls(self, context: ssl.SSLContext, host: str | None) -> None:
        name = host and host.removesuffix(".")  # a name in TLS has no last dot (RFC 6066, 3)
        self._stream = trio.SSLStream(self._stream, context, server_hostname=name, https_compatible=True)
        try:
            await self._stream.do_handshake()
        except BaseException:
            self.close()
            raise

    async def send(
        self, method: str, target: bytes, headers: Sequence[Header], body: bytes, holds_body: bool = False
    ) -> None:
        """Send a request, whose headers give its length. With `holds_body`, `send_body` sends the body."""
        if (lines := header_lines(headers)) is None:
            raise BadRequest
        await trio.lowlevel.checkpoint_if_cancelled()
        first = b"" if holds_body else body[:_SLICE]
        start = b"%s %s HTTP/1.1\r\n%s\r\n%s" % (method.encode(), target, lines, first)
        self._response, self._unsent = ResponseReader(), len(start) + len(body) - len(first)
        self._is_last = says_close(headers)
        await self._write(start)
        if self._unsent and not holds_body:
            await self.send_body(body)

    async def send_body(self, body: bytes) -> None:
        """Send what is left of the request's body."""
        for start in range(len(body) - self._unsent, len(body), _SLICE):
            await trio.lowlevel.checkpoint()  # or a fast server would get it all in one turn
            await self._write(body[start : start + _SLICE])

    async def _write(self, data: bytes) -> None:
        is_plain = isinstance(self._stream, trio.SocketStream)
        if rest := net.write_at_once(self.socket.fileno(), data) if is_plain else data:
            with trio.fail_after(self.write_timeout):
                await self._stream.send_all(rest)
        self._unsent -= len(data)

    async def receive_head(self) -> ResponseHead:
        """The response's next head. After one with a status under 200, there is another."""
        while (head := self._response.next_head()) is None:
            await self._read()
        return head

    async def receive_piece(self) -> bytes:
        """The next piece of the response's body, which is empty at its end."""
        while (piece := self._response.next_piece()) is None:
            await self._read()
        return piece

    async def _read(self) -> None:
        if isinstance(self._stream, trio.SocketStream):
            try:
                data = await net.read(self.socket.fileno())
            except OSError as cause:
                raise trio.BrokenResourceError from cause
        else:
            data = bytes(await self._stream.receive_some(net.READ_BYTES))
        self._response.feed(data)
        self._read_at = trio.current_time()
        self.was_answered |= bool(data)

    @property
    def is_reusable(self) -> bool:
        """Whether the last exchange has ended in such a way that another may follow."""
        return self._response.allows_reuse and not (self._unsent or self._is_last)

    def is_fresh(self, seconds: float) -> bool:
        """Whether the last response came within `seconds`, and nothing has come since, not even a close."""
        if isinstance(tls := self._stream, trio.SSLStream) and tls._incoming.pending:
            return False  # Trio has read records beyond the response, and has no public way to say so
        return trio.current_time() < self._read_at + seconds and not self.socket.is_readable()

    def close(self) -> None:
        self.socket.close()
