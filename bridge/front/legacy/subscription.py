"""A client session's subscription to changes: of every list, and of the resources that its client named."""

import trio

from bridge.core.concurrency import log_exceptions
from bridge.core.interface import Client, Sink, Upstream
from bridge.protocol.notifications import Filter


class _Run:
    """One `Upstream.listen`, for one set of resources. `tried` is set when its first attempt is over."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.tried = trio.Event()
        self.honoured: Filter | None = None


class ChangeSubscription:
    """Holds one `Upstream.listen` open for a client session, and replaces it when `uris` changes."""

    def __init__(self, upstream: Upstream, sink: Sink, nursery: trio.Nursery) -> None:
        self.uris: set[str] = set()
        self._upstream = upstream
        self._sink = sink
        self._nursery = nursery
        self._run: _Run | None = None

    @property
    def running(self) -> bool:
        return self._run is not None

    async def renew(self, client: Client) -> Filter | None:
        """Listen for `uris` as they now are. Returns what the server honours; None if it cannot say yet."""
        old, self._run = self._run, (run := _Run())
        self._nursery.start_soon(self._listen, client, Filter(True, True, True, tuple(self.uris)), run, old)
        await run.tried.wait()
        return run.honoured

    def stop(self) -> None:
        if self._run:
            self._run.scope.cancel()
            self._run = None

    async def _listen(self, client: Client, wanted: Filter, run: _Run, old: _Run | None) -> None:
        def tried() -> None:
            run.tried.set()
            if old:
                old.scope.cancel()  # only now, so that no change falls between the two

        with log_exceptions("listening for a legacy client"), run.scope:
            async with self._upstream.listen(client, wanted, self._sink) as subscription:
                run.honoured = subscription.honoured
                tried()
                await trio.sleep_forever()
        tried()
