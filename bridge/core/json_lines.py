"""Messages between two processes of the bridge: one JSON value a line, on a Unix socket."""

from typing import Self, TypeVar

import msgspec
import trio

T = TypeVar("T")


class Disconnected(Exception):
    """The other end has closed, or has sent something that cannot be read."""


class JsonLines:
    """Sends and receives messages on a stream, which it closes at the end of its `with` block."""

    def __init__(self, stream: trio.SocketStream, max_bytes: int = 2**30) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    async def send(self, *messages: object) -> None:
        try:
            await self._stream.send_all(b"".join(msgspec.json.encode(each) + b"\n" for each in messages))
        except trio.BrokenResourceError:
            raise Disconnected from None

    async def receive(self, kind: type[T]) -> T:
        searched = 0
        try:
            while (end := self._buffer.find(b"\n", searched)) < 0:
                searched = len(self._buffer)
                if searched > self._max_bytes or not (data := await self._stream.receive_some()):
                    raise Disconnected
                self._buffer += data
            line = bytes(self._buffer[:end])
            del self._buffer[: end + 1]
            return msgspec.json.decode(line, type=kind)
        except (trio.BrokenResourceError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise Disconnected from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.socket.close()
