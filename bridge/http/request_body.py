"""Reading a request's body, as fast as there is memory for it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from bridge.core.memory import Account, Reservation
from bridge.protocol import framing, jsonrpc
from bridge.protocol.jsonrpc import Body, Request, Response
from bridge.protocol.raw_json import NULL

Receive = Callable[[], Awaitable[Mapping[str, Any]]]


class NoRoom(Exception):
    """A request is refused for lack of memory."""


class BodyReader:
    """Reads one body, and reserves room as it arrives, so that a mere Content-Length holds nothing.

    Answers have room apart from requests, whose room may be full of the very calls that wait for them.
    """

    def __init__(self, account: Account) -> None:
        self.reservation = account.request()  # whoever made this reader releases it
        self._account = account
        self._may_be_retry = False
        self._waited = 0.0

    async def read(self, receive: Receive, limit: int, patience: float, is_modern: bool) -> bytes | None:
        """The body, or None if it is over `limit`. Raises `NoRoom` after waiting for `patience` seconds."""
        # A modern client's answer is a whole request again, and cannot be told from a new call until its end.
        self._may_be_retry = is_modern
        body, more = bytearray(), True
        while more:
            event = await receive()
            body += event.get("body", b"")
            more = event.get("more_body", False)
            if len(body) > limit:
                return None
            if not self.reservation.try_grow_to(len(body)):
                await self._wait_for_room(len(body), bytes(body[: framing.EDGE]), patience)
        return bytes(body)

    async def _wait_for_room(self, size: int, head: bytes, patience: float) -> None:
        account, memory = self._account, self._account.memory
        if self.reservation.region is memory.requests:
            is_awaited = self._may_be_retry and memory.parked.held_by(account.holder)
            if is_awaited or jsonrpc.begins_as_response(head):
                self._move_to(account.answer())
            elif account.has_filled(memory.requests):
                raise NoRoom
        began = trio.current_time()
        with trio.move_on_after(max(patience - self._waited, 0)) as timeout:
            await self.reservation.grow_to(size)
        self._waited += trio.current_time() - began
        if timeout.cancelled_caught:
            raise NoRoom

    def _move_to(self, reservation: Reservation) -> None:
        earlier, self.reservation = self.reservation, reservation
        earlier.release()

    def settle(self, message: Body, size: int) -> None:
        """Say what the body has turned out to be. Raises `NoRoom` for a call that only seemed an answer."""
        state = message.params.get("requestState", NULL) if isinstance(message, Request) else NULL
        is_retry = self._may_be_retry and state != NULL
        if self.reservation.region is self._account.memory.answers and not (
            is_retry or isinstance(message, Response)
        ):
            self._move_to(self._account.request())
            if not self.reservation.take(size):
                raise NoRoom
        self.reservation.set(size)
