"""Work that many may want at once, and that one does for all."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import trio

from bridge.protocol.jsonrpc import ProtocolError

T = TypeVar("T")


class _Flight(Generic[T]):
    def __init__(self) -> None:
        self.landed = trio.Event()
        self.outcome: T | ProtocolError | None = None


class Flights(Generic[T]):
    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[T]] = {}

    async def share(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """If the one who does the work is cancelled, the next in line takes it up."""
        while flight := self._flights.get(key):
            await flight.landed.wait()
            if isinstance(flight.outcome, ProtocolError):
                raise flight.outcome.with_traceback(None)
            if flight.outcome is not None:
                return flight.outcome
        flight = self._flights[key] = _Flight()
        try:
            flight.outcome = value = await work()
            return value
        except ProtocolError as cause:
            flight.outcome = cause
            raise
        finally:
            del self._flights[key]
            flight.landed.set()
