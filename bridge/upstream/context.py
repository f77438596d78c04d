"""What all the upstream sessions of one generation share, and what has been learned of their server."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Protocol

import structlog
from msgspec import structs

from bridge.core.interface import Client, Failure, Feature
from bridge.core.settings import ServerSettings
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.questions import LIST_ROOTS, SAMPLE
from bridge.protocol.raw_json import canonical
from bridge.protocol.revisions import Era
from bridge.upstream.findings import FindingsFile
from bridge.upstream.known_eras import KnownEras
from bridge.upstream.pool.key import Offers, PoolKey
from bridge.upstream.transports import Connector


class UsageCounter(Protocol):
    """Where an upstream counts a server's failures, and its use of features that are being retired."""

    failure_counts: Counter[Failure]

    def count_use(self, feature: Feature) -> None: ...


class UpstreamContext:
    """What the pools and upstream sessions of one generation share.

    That is its settings, its transports and its log, and what is known so far of the server: its eras, and
    whether it is interactive.
    """

    def __init__(
        self,
        settings: ServerSettings,
        connector: Connector,
        file: FindingsFile,
        usage_store: UsageCounter,
        side: Callable[[], str],
    ) -> None:
        self.settings = settings
        self.connector = connector
        self.server_log = connector.context.server_log
        self.failure_counts, self.count_use = usage_store.failure_counts, usage_store.count_use
        self.side = side  # of the rollout, which a reload may change
        self.may_open: Callable[[PoolKey], bool] = lambda _: True
        self.log = structlog.get_logger().bind(server=settings.name)
        self.offers = Offers(settings)
        self.interactive = (
            file.findings.interactive if settings.interactive == "auto" else settings.interactive
        )
        self.takes_turns = settings.lease == "turn"  # until the server shows that its calls cannot
        self.eras = KnownEras(settings, connector.dialects, file)
        self.sessionless_server: ServerDescription | None = None  # a modern URL, at its latest handshake
        self.list_watchers = 0  # how many modern sessions listen for changes, for the list cache
        self.list_changes: Counter[str] = Counter()  # by capability
        self._file = file
        self._warned: set[str] = set()

    def way_to(self, client: Client) -> tuple[Era | None, bool]:
        """The era in which the server is spoken to for `client`, and whether that is by HTTP+SSE."""
        era = self.eras.reached_in(client.era)
        return era, era == "legacy" and self.eras.is_over_sse

    def list_audiences(self, client: Client, era: Era) -> tuple[Hashable, Hashable]:
        """Two keys for the clients that get the same list as `client`: if it is private, and if public."""
        if era == "legacy":
            return self.offers.legacy_key(client), None
        capabilities = canonical(self.offers.declared_to_modern(client))
        private = capabilities, client.caller
        return private, private if self.settings.has_own_credentials(client.caller.name) else capabilities

    def with_settings(self, server: ServerDescription) -> ServerDescription:
        """Add to a server's own description what a front must know of this generation's settings."""
        settings = self.settings
        return structs.replace(
            server,
            shared=settings.sessions == "single",
            stateful=settings.keeps_state and server.era == "legacy",
            list_ttl=settings.list_ttl,
            idle_timeout=settings.idle_timeout,
        )

    def note_answerable(self, method: str) -> None:
        """Count a question that is about to be put to a client, or answered by the bridge."""
        if method in (SAMPLE, LIST_ROOTS):
            self.count_use("sampling" if method == SAMPLE else "roots")

    def note_question(self) -> None:
        if not self.interactive:
            self.interactive = True
            self.log.info("the server asks questions, so each askable call now leases a session")
            self._file.findings.interactive = True
            self._file.save()

    def stop_taking_turns(self) -> None:
        self.takes_turns = False
        self.warn_once(
            'the server asked while no call was running, so it is back on lease = "call"',
            'A waiting or cancelled call must ask nothing more. Remove lease = "turn" for this server.',
        )

    def warn_once(self, event: str, advice: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self.log.warning(event, advice=advice)
