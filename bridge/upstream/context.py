"""What all the sessions of one server share."""

from collections.abc import Callable

import structlog

from bridge.core.settings import ServerSettings
from bridge.protocol.profile import FORM, ROOTS, SAMPLING, SAMPLING_CONTEXT, SAMPLING_TOOLS, URL
from bridge.upstream.chatter import Chatter
from bridge.upstream.connection import Tap
from bridge.upstream.transport import Transport


class ServerContext:
    def __init__(
        self,
        settings: ServerSettings,
        new_transport: Callable[[], Transport],
        chatter: Chatter,
        *,
        has_asked: bool = False,
        remember_asking: Callable[[], None] = lambda: None,
        tap: Tap | None = None,
    ) -> None:
        self.settings = settings
        self.new_transport = new_transport
        self.chatter = chatter
        self.tap = tap
        self.log = structlog.get_logger().bind(server=settings.name)
        self.interactive = settings.interactive is True or (settings.interactive == "auto" and has_asked)
        self.relayed = _relayed_abilities(settings)
        self._remember_asking = remember_asking
        self._warned: set[str] = set()

    def note_question(self) -> None:
        if not self.interactive:
            self.interactive = True
            self.log.info("the server asks questions, so each askable call now leases a session")
            self._remember_asking()

    def warn_once(self, event: str, advice: str) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self.log.warning(event, advice=advice)


def _relayed_abilities(settings: ServerSettings) -> frozenset[str]:
    """The kinds of question that these settings let through to a client."""
    if settings.interactive is False:
        return frozenset()
    if settings.sessions == "single":
        return frozenset({FORM, URL, SAMPLING})
    abilities = frozenset({FORM, URL, SAMPLING, SAMPLING_TOOLS, SAMPLING_CONTEXT})
    return abilities | {ROOTS} if settings.roots == "client" else abilities
