"""What all the upstream sessions of one generation share, and what has been learned of their server."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Protocol

import structlog
import trio
from msgspec import structs

from bridge.core.interface import Client, Failure, Feature
from bridge.core.settings import ServerSettings
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.questions import LIST_ROOTS, SAMPLE
from bridge.protocol.raw_json import canonical
from bridge.protocol.revisions import Era
from bridge.upstream.connection import Tap
from bridge.upstream.findings import LearnedFacts
from bridge.upstream.pool.key import Offers, PoolKey
from bridge.upstream.transports import Connector
from bridge.upstream.transports.base import Dialect


class UsageCounter(Protocol):
    """Where an upstream counts a server's failures, and its use of features that are being retired."""

    failure_counts: Counter[Failure]

    def count_use(self, feature: Feature) -> None: ...


class UpstreamContext:
    """What the pools and upstream sessions of one generation share.

    That is its settings, its transports and its log, and what is known so far of the server: its dialect, and
    whether it is interactive.
    """

    def __init__(
        self,
        settings: ServerSettings,
        connector: Connector,
        facts: LearnedFacts,
        usage_store: UsageCounter,
        tap: Tap | None = None,
    ) -> None:
        self.settings = settings
        self.connector = connector
        self.server_log = connector.context.server_log
        self.failure_counts, self.count_use = usage_store.failure_counts, usage_store.count_use
        self.tap = tap
        self.may_open: Callable[[PoolKey], bool] = lambda _: True
        self.log = structlog.get_logger().bind(server=settings.name)
        self.offers = Offers(settings)
        self.interactive = facts.has_asked if settings.interactive == "auto" else settings.interactive
        self.dialects = connector.dialects
        # This is a guess until a session opens. Each new session tries this dialect first.
        self.dialect = facts.dialect if facts.dialect in self.dialects else self.dialects[0]
        self.era_changed = trio.Event()
        self.has_opened = False  # whether a session has ever opened, so that `dialect` is more than a guess
        self.list_changes: Counter[str] = Counter()  # by capability
        self._facts = facts
        self._warned: set[str] = set()

    @property
    def modern(self) -> bool:
        return self.dialect == "modern"

    @property
    def era(self) -> Era | None:
        """The server's era, or None while that is only a guess."""
        settled = "modern" not in self.dialects or len(self.dialects) == 1
        known = settled or self.has_opened or self._facts.dialect
        return ("modern" if self.modern else "legacy") if known else None

    def way_to(self, client: Client) -> tuple[Era | None, bool]:
        """The era in which the server is spoken to for `client`, and whether that is by HTTP+SSE."""
        return self.era, self.dialect == "sse"

    def pool_key(self, legacy_key: PoolKey) -> PoolKey:
        """Which pool serves a call, as far as the server's era is known."""
        return legacy_key.as_modern() if self.modern else legacy_key

    def is_outdated(self, key: PoolKey) -> bool:
        """Whether a pool is for an era that the server no longer speaks."""
        return key.modern != self.modern

    def is_dedicated(self, client: Client) -> bool:
        """Whether `client` has an upstream session to itself, as far as the server's era is known."""
        return not self.modern and self.offers.has_own_session(client)

    def list_audiences(self, client: Client) -> tuple[Hashable, Hashable]:
        """Two keys for the clients that get the same list as `client`: if it is private, and if public."""
        if not self.modern:
            return self.offers.legacy_key(client), None
        capabilities = canonical(self.offers.declared_to_modern(client))
        return (capabilities, client.caller), capabilities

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

    def note_dialect(self, dialect: Dialect) -> None:
        was_modern, self.dialect, self.has_opened = self.modern, dialect, True
        if self._facts.dialect != dialect and len(self.dialects) > 1:
            self.log.info("found the server's era", dialect=dialect, was=self._facts.dialect)
            self._facts.remember_dialect(dialect)
        if self.modern != was_modern:
            self.era_changed.set()
            self.era_changed = trio.Event()

    def note_answerable(self, method: str) -> None:
        """Count a question that is about to be put to a client, or answered by the bridge."""
        if method in (SAMPLE, LIST_ROOTS):
            self.count_use("sampling" if method == SAMPLE else "roots")

    def note_question(self) -> None:
        if not self.interactive:
            self.interactive = True
            self.log.info("the server asks questions, so each askable call now leases a session")
            self._facts.remember_asking()

    def warn_once(self, event: str, advice: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self.log.warning(event, advice=advice)
