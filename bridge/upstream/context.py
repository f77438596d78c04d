"""What all the sessions of one server share."""

from collections import Counter
from collections.abc import Callable
from typing import Literal, Protocol

import structlog
import trio
from msgspec import structs

from bridge.core.interface import Caller, Feature
from bridge.core.settings import ServerSettings
from bridge.protocol.capabilities import Identity
from bridge.protocol.questions import LIST_ROOTS, SAMPLE
from bridge.protocol.revisions import MODERN
from bridge.upstream.connection import Tap
from bridge.upstream.pool.key import Offers, PoolKey
from bridge.upstream.server_log import Chatter
from bridge.upstream.transports.base import Dialect, Transport

Mishap = Literal["restart", "start_failure", "question_undeclared", "question_unowned"]


class Ledger(Protocol):
    mishaps: Counter[Mishap]

    def count_use(self, feature: Feature) -> None: ...


class Memory(Protocol):
    """What is known of a server from earlier runs."""

    @property
    def has_asked(self) -> bool: ...

    @property
    def dialect(self) -> Dialect | None: ...

    def remember_asking(self) -> None: ...

    def remember_dialect(self, dialect: Dialect) -> None: ...


class ServerContext:
    def __init__(
        self,
        settings: ServerSettings,
        new_transport: Callable[[Dialect, Caller], Transport],
        chatter: Chatter,
        memory: Memory,
        ledger: Ledger,
        tap: Tap | None = None,
    ) -> None:
        self.settings = settings
        self.new_transport = new_transport
        self.chatter = chatter
        self.mishaps, self.count_use = ledger.mishaps, ledger.count_use
        self.tap = tap
        self.may_open: Callable[[PoolKey], bool] = lambda _: True
        self.log = structlog.get_logger().bind(server=settings.name)
        self.offers = Offers(settings)
        self.interactive = memory.has_asked if settings.interactive == "auto" else settings.interactive
        self.dialects = _possible_dialects(settings)
        # The best guess, until a session opens. Each new session tries this one first.
        self.dialect = memory.dialect if memory.dialect in self.dialects else self.dialects[0]
        self.era_changed = trio.Event()
        self.has_opened = False  # a session, so that `dialect` is more than a guess
        self.list_changes: Counter[str] = Counter()  # by capability
        self._memory = memory
        self._warned: set[str] = set()

    @property
    def modern(self) -> bool:
        return self.dialect == "modern"

    def with_settings(self, server: Identity) -> Identity:
        """Add to a server's own description what a front must know of this generation's settings."""
        settings = self.settings
        return structs.replace(
            server,
            shared=settings.sessions == "single",
            stateful=settings.keeps_state and server.revision != MODERN,
            list_ttl=settings.list_ttl,
            idle_timeout=settings.idle_timeout,
        )

    def note_dialect(self, dialect: Dialect) -> None:
        was_modern, self.dialect, self.has_opened = self.modern, dialect, True
        if self._memory.dialect != dialect and len(self.dialects) > 1:
            self.log.info("found the server's era", dialect=dialect, was=self._memory.dialect)
            self._memory.remember_dialect(dialect)
        if self.modern != was_modern:
            self.era_changed.set()
            self.era_changed = trio.Event()

    def note_answerable(self, method: str) -> None:
        """A question is about to be put to a client, or answered by the bridge."""
        if method in (SAMPLE, LIST_ROOTS):
            self.count_use("sampling" if method == SAMPLE else "roots")

    def note_question(self) -> None:
        if not self.interactive:
            self.interactive = True
            self.log.info("the server asks questions, so each askable call now leases a session")
            self._memory.remember_asking()

    def warn_once(self, event: str, advice: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self.log.warning(event, advice=advice)


def _possible_dialects(settings: ServerSettings) -> list[Dialect]:
    if settings.transport == "sse":
        return ["sse"]
    dialects: list[Dialect] = [] if settings.era == "legacy" else ["modern"]
    if settings.era != "modern":
        dialects += ["legacy", "sse"] if settings.url and settings.transport == "auto" else ["legacy"]
    return dialects
