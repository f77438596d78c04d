"""Where the messages on both sides of the bridge are shown to whoever watches them."""

import time
from collections.abc import Callable
from typing import Literal

from msgspec import Raw, Struct, structs

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.protocol import jsonrpc
from bridge.protocol.framing import EDGE
from bridge.protocol.jsonrpc import Message, Reply, Response
from bridge.protocol.raw_json import Fields, size_of


class Wire(Struct, frozen=True, omit_defaults=True):
    """Where a message passed: between the bridge and one client, or one upstream session."""

    party: Literal["client", "server"]  # who is at the other end
    server: str  # or a group, as groups/NAME
    caller: str = ""
    client: str | None = None  # the name that it gives itself
    side: str | None = None
    pid: int | None = None
    session: str | None = None  # names a client session or an upstream session, and gives no access to it
    request: int = 0  # tells apart the HTTP requests in flight of clients that have no session


class SeenMessage(Struct, frozen=True):
    """A message as it passed."""

    time: float
    wire: Wire
    is_sent: bool  # by the bridge
    text: str
    size: int  # in bytes
    is_cut: bool  # `text` is only its start
    status: int | None = None  # of an HTTP response to a client, if that is an error
    id: int | None = None  # of one that is cut, since some SDKs put the id last


class Taps(list[Callable[[SeenMessage], None]]):
    """The functions that are shown every message, unmasked. They run on its path, and so must be quick.

    It is a list so that `if taps:`, which each message pays for, costs next to nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        # The latest tokens for servers at URLs, which are in no settings. A tap that begins later needs them
        # too, since a server may quote one in its reply.
        self.tokens: BoundedDict[str, None] = BoundedDict(limits.MASKED_TOKENS)

    def show(self, wire: Wire, is_sent: bool, data: bytes, size: int = 0, status: int | None = None) -> None:
        """Give `size` if `data` is only the start of the message."""
        head, size = data[: limits.TAPPED_MESSAGE_BYTES], size or len(data)
        text, is_cut = head.decode(errors="replace"), len(head) < size
        found = jsonrpc.identify(head[:EDGE], data[-EDGE:]) if is_cut else None
        id = found[1] if found and isinstance(found[1], int) else None  # a string might need masking
        seen = SeenMessage(time.time(), wire, is_sent, text, size, is_cut, status, id)
        for tap in self:
            tap(seen)

    def show_sent(self, wire: Wire, message: Message) -> None:
        """Show a message that has not been encoded yet, and encode no more of it than is kept."""
        body = message.reply.body if isinstance(message, Response) else message.params
        if size_of(body) <= limits.TAPPED_MESSAGE_BYTES:
            self.show(wire, True, jsonrpc.dump(message))
            return
        start = _start_of(body)
        if isinstance(message, Response):
            message = Response(message.id, Reply(start, failed=message.reply.failed))
        else:
            message = structs.replace(message, params=start)
        line = jsonrpc.dump(message)
        self.show(wire, True, line.removesuffix(b"}}"), len(line) + size_of(body) - size_of(start))


def _start_of(body: Fields) -> Fields:
    """The first members of a large body. The last is cut short, and so is not valid JSON."""
    start, room = {}, limits.TAPPED_MESSAGE_BYTES
    for key, value in body.items():
        start[key] = Raw(bytes(memoryview(value)[:room]))
        if (room := room - len(value)) <= 0:
            break
    return start
