"""The pause before another process is started for a client whose last one exited without serving a call."""

from bridge.core.cache import BoundedDict
from bridge.core.concurrency import Backoff
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.queue import Pool, Waiter
from bridge.upstream.session import UpstreamSession

CRASHING_CLIENTS = 1024  # that one generation remembers


class Crashes:
    """Backs off for one client of one pool. The server did start, so that client may be at fault."""

    def __init__(self) -> None:
        self._pauses: BoundedDict[tuple[PoolKey, int | None], Backoff] = BoundedDict(CRASHING_CLIENTS)

    def next_to_start_for(self, pool: Pool) -> Waiter | None:
        """The oldest waiting call whose client is not pausing."""
        for waiter in pool.waiting:
            pause = self._pauses.get((pool.key, waiter.lease.client))
            if pause is None or not pause.remaining:
                return waiter
        return None

    def note_end(self, session: UpstreamSession, opened_for: int | None) -> None:
        """A session has closed. `opened_for` is the `client` of the lease for which it was started."""
        key, cause = (session.key, opened_for), session.connection.closed
        if session.has_served:
            self._pauses.pop(key, None)
        elif cause and cause.reason == "server_exited":
            self._pauses[key] = pause = self._pauses.get(key) or Backoff()
            pause.fail()
