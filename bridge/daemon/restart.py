"""How a lone bridge stops when a service manager holds its sockets, so that a restart refuses no call.

There is no other bridge to send calls to, so it goes on serving for as long as it must be reachable anyway:
while the calls from before the signal finish, and while a call waits for its client to come back. Then it
stops accepting, and new connections wait in the socket's queue for the next process.

Each call gets `drain_timeout`, from the signal or from when it began. To bound the whole, it accepts for at
most twice that, and then gives its last calls theirs.
"""

import time
from collections.abc import Awaitable, Callable

import trio

from bridge.routing.activity import Activity

LONGEST = 3  # times `drain_timeout`
_TICK = 0.05  # seconds
_QUIET = 0.5  # seconds for a connection that is open already to bring a last request


async def serve_out(
    drain_timeout: float, activity: Callable[[], Awaitable[Activity]], set_accepting: Callable[[bool], None]
) -> None:
    """Return when the bridge is to stop."""
    began = needed_at = time.monotonic()

    def has_time(since: float | None) -> bool:
        return since is not None and time.monotonic() < max(began, since) + drain_timeout

    while (now := time.monotonic()) < began + LONGEST * drain_timeout:
        current = await activity()
        has_old_work = current.oldest is not None and current.oldest <= began and has_time(began)
        accepts = (has_old_work or has_time(current.newest_wait)) and now < began + (
            LONGEST - 1
        ) * drain_timeout
        set_accepting(accepts)
        if accepts or (current.is_running and has_time(current.newest)):
            needed_at = now
        elif now >= needed_at + _QUIET:
            return
        await trio.sleep(_TICK)
    set_accepting(False)
