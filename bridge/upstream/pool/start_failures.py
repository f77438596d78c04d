"""Why upstream sessions have failed to start, and the pauses before the next attempts.

A start may fail for one caller's credentials, and must then hold back only that caller. So each holder of
credentials (`ServerSettings.key_holder`) has a failure and a pause apart from the server's.
"""

from collections.abc import Iterable

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import Backoff
from bridge.core.errors import NOT_LET_IN, BridgeError
from bridge.core.settings import ServerSettings
from bridge.upstream.transports.base import FROM_GATEWAY

Holder = str | None  # None stands for the server's own credentials


def as_start_failure(settings: ServerSettings, cause: BridgeError) -> BridgeError:
    """The error for the calls that a failed handshake leaves without a session."""
    reason = cause.reason if cause.reason in NOT_LET_IN else "start_failed"
    return settings.error(reason, settings.redact(str(cause)), may_have_run=False)


class StartFailures:
    """The latest failure to start of one generation's server, and of each holder of credentials."""

    def __init__(self, settings: ServerSettings) -> None:
        self.of_server: BridgeError | None = None  # which its health shows
        self._settings = settings
        self._backoff = Backoff()
        self._own: BoundedDict[Holder, tuple[BridgeError, Backoff]] = BoundedDict(limits.KNOWN_ACCOUNTS)

    def latest(self, holder: Holder) -> tuple[BridgeError | None, Backoff]:
        """Why the latest start under these credentials failed, and the pause after it."""
        if holder is None:
            return self.of_server, self._backoff
        return self._own.get(holder) or (None, Backoff())

    def note_failure(self, holder: Holder, cause: BridgeError) -> tuple[BridgeError, float]:
        """Return the error for the calls that wait, and the pause that begins."""
        failure, (_, backoff) = as_start_failure(self._settings, cause), self.latest(holder)
        if holder is not None:
            self._own[holder] = failure, backoff
        if holder is None or cause.reason == "unreachable" or cause.http_status in FROM_GATEWAY:
            self.of_server = failure
        return failure, backoff.fail()

    def note_success(self, holder: Holder) -> None:
        if self.of_server:
            self._backoff.reset()
        self.of_server = None
        self.forget([holder])

    def forget(self, holders: Iterable[Holder]) -> None:
        for holder in holders:
            self._own.pop(holder, None)

    def forget_all(self) -> None:
        """Let the next call start a session at once, without the pause that earlier failures left."""
        self.of_server, self._backoff = None, Backoff()
        self._own.clear()
