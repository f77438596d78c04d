"""One generation's health, and the checks that keep it true while nobody calls.

Theory of operation
-------------------

Calls are the best evidence, and the upstream reports how each one ends. But a load balancer sends no calls to
a server that is down, and an idle URL can die unseen. So one task makes checks:

- A URL is connected to now and then, unless a call has just had a reply. Less often it is sent a request, in
  case a gateway stands in front of it.
- A server in trouble is pinged, or a session is opened and closed, after pauses that double.
- A command is started only while its latest start has failed, and it has no open session to ping.

Only the daemon begins the checks, since only it has anyone to tell.
"""

import math
import time
from collections.abc import Callable
from typing import Literal

import trio
from msgspec import Struct

from bridge.core.concurrency import log_exceptions
from bridge.core.errors import BridgeError
from bridge.core.interface import Client
from bridge.routing.failure_streak import MEMORY, FailureStreak
from bridge.upstream.context import UpstreamContext
from bridge.upstream.pooled import PooledUpstream
from bridge.upstream.transports.base import FROM_GATEWAY

# In seconds
_INTERVAL = 10  # between checks of a server with no known trouble
_GATEWAY_INTERVAL = 30
_URL_PAUSES = (1, 15)  # the first and the longest, between checks of a server in trouble
_COMMAND_PAUSES = (2, 60)
_ASKED_COMMAND_PAUSE = 15  # the longest while the health route is being asked
_ASKER_WAITS = 1  # a longer check goes on, and a later request reports it
_RESTART_WAITS = 5  # for the check that follows a restart

_NO_CONNECTION = "The server's URL takes no connection."
_REPLACING = "The server is being replaced, and new calls wait for its old process to finish."


class Health(Struct, frozen=True):
    """Whether a generation can serve, and if not, why and since when."""

    status: Literal["ok", "idle", "failing", "down"]
    reason: str | None = None
    detail: str | None = None  # a sentence for the operator, without secrets
    since: float | None = None  # seconds since the epoch
    wants_calls: bool = True  # a load balancer should send it some

    @property
    def is_bad(self) -> bool:
        return self.status in ("failing", "down")


class HealthMonitor:
    """Judges one generation's health from the outcomes of its calls, and from checks of its own."""

    def __init__(
        self, context: UpstreamContext, upstream: PooledUpstream, is_held_up: Callable[[], bool]
    ) -> None:
        """`is_held_up` says whether the generation is waiting for an older one to finish its calls."""
        self._context = context
        self._upstream = upstream
        self._is_held_up = is_held_up
        self._is_command = context.connector.runs_server
        self._first_pause, self._longest_pause = _COMMAND_PAUSES if self._is_command else _URL_PAUSES
        self._pause = self._first_pause
        self._streak = FailureStreak()
        self._unreachable: BridgeError | None = None
        self._unusable: str | None = None  # what this machine lacks for the server
        self._trouble: Health | None = None  # as last judged
        self._checked_at = self._replied_at = -math.inf
        self._asked_gateway_at = self._failed_at = trio.current_time()
        self._life, self._rest = trio.CancelScope(), trio.CancelScope()
        self._begun, self._checked = trio.Event(), trio.Event()

    @property
    def health(self) -> Health:
        """The health as far as it is known, without contacting the server."""
        has_sessions = bool(self._upstream.stats().sessions)
        self._unusable = None if has_sessions else self._context.connector.why_unusable()
        return self.judge() or Health("ok" if has_sessions else "idle")

    def judge(self) -> Health | None:
        """The server's trouble, if it has any. A change of status is dated and logged."""
        status: Literal["failing", "down"] = "down"
        reason, detail, log, before = "", "", self._context.log, self._trouble
        if self._is_held_up():
            reason, detail = "replacing", _REPLACING
        elif cause := self._unreachable or self._upstream.start_failure:
            reason, detail = cause.reason, str(cause)
        elif self._unusable:
            reason, detail = "start_failed", self._unusable
        elif self._streak.is_the_servers and (cause := self._streak.cause):
            status, reason, detail = "failing", cause.reason, f"Its calls keep failing. {_summary(cause)}"
        else:
            self._trouble = None
            if before:
                log.info("the server is no longer " + before.status)
            return None
        detail = self._context.settings.redact(detail)
        if not before or before.status != status:
            log.warning("the server is " + status, reason=reason, why=detail)
        since = before.since if before else round(time.time(), 3)
        self._trouble = Health(
            status, reason, detail, since, status == "failing" and not self._streak.is_recent
        )
        return self._trouble

    # What the upstream reports

    def on_reply(self, client: Client, does_work: bool) -> None:
        self._replied_at, self._unreachable = trio.current_time(), None
        if not client.is_stand_in:  # the mirror reports on its own copies
            self._streak.note_reply(client, does_work)
        if self._trouble:
            self._unusable = None
            self.judge()

    def on_failure(self, client: Client, does_work: bool, cause: BridgeError) -> None:
        if cause.reason == "unreachable":
            self._unreachable = cause
        if not client.is_stand_in:
            self._streak.note_failure(client, does_work, cause)
        self._note_failure()
        if self._streak.is_new and not self._is_command:
            self._check_within(0)  # only a check that fails with the calls can later show that they will work

    def on_no_session(self) -> None:
        if self._upstream.start_failure:
            self._note_failure()

    def _note_failure(self) -> None:
        self._failed_at = trio.current_time()
        if self._begun.is_set() and (self.judge() or self._streak.needs_check):
            self._check_within(self._pause)

    # Checks

    def begin(self) -> None:
        self._begun.set()

    def stop(self) -> None:
        self._life.cancel()

    def _check_within(self, seconds: float) -> None:
        self._rest.deadline = min(self._rest.deadline, trio.current_time() + seconds)

    async def check_now(self) -> None:
        """Have a check made, unless there has just been one, and wait a moment for it."""
        pause = min(self._pause, _ASKED_COMMAND_PAUSE) if self._is_command else self._first_pause
        if trio.current_time() >= self._checked_at + pause and not self._life.cancel_called:
            self._replied_at = -math.inf
            self.begin()
            self._check_within(0)
            with trio.move_on_after(_ASKER_WAITS):
                await self._checked.wait()

    async def start_afresh(self, was_bad: bool) -> str | None:
        """After a restart, forget the failed calls and try a server that `was_bad`. Say why it is down."""
        self._streak.end()
        if was_bad and not self._is_held_up() and not self._context.connector.why_unusable():
            with trio.move_on_after(_RESTART_WAITS):
                await self._check_session()
        health = self.health
        return health.detail if health.status == "down" and health.reason != "replacing" else None

    async def run(self) -> None:
        """Make checks from `begin` until `stop`."""
        with self._life:
            await self._begun.wait()
            self._unusable = self._context.connector.why_unusable()
            while True:
                self._rest, self._checked_at = trio.CancelScope(), trio.current_time()
                with log_exceptions("a health check"):
                    await self._check()
                if self.judge() or self._streak.needs_check:
                    self._check_within(self._pause)
                    self._pause = min(2 * self._pause, self._longest_pause)
                else:
                    self._check_within(_INTERVAL)
                    self._pause = self._first_pause
                self._checked.set()
                self._checked = trio.Event()
                with self._rest:
                    await trio.sleep_forever()

    async def _check(self) -> None:
        upstream, now = self._upstream, trio.current_time()
        if self._unusable or upstream.start_failure:
            self._unusable = self._context.connector.why_unusable()
            if self._unusable:
                return
        if self._is_command:
            # If a call has only just failed to start it, there is nothing to add.
            if upstream.start_failure and now >= self._failed_at + self._first_pause:
                await self._check_session()
            return
        is_suspect = bool(self._unreachable or upstream.start_failure or self._streak.needs_check)
        if (is_suspect or now >= self._replied_at + _INTERVAL) and await self._connects():
            if not is_suspect and now >= self._asked_gateway_at + _GATEWAY_INTERVAL:
                self._asked_gateway_at = now
                is_suspect = await upstream.checks.gateway_complains()
            if is_suspect:
                await self._check_session()

    async def _connects(self) -> bool:
        began = trio.current_time()
        try:
            if await self._context.connector.is_reachable():
                return True
            cause = self._context.settings.error("unreachable", _NO_CONNECTION, may_have_run=False)
        except BridgeError as unusable:
            cause = unusable
        if self._replied_at <= began:
            self._unreachable = self._unreachable or cause
            self._streak.note_check(cause)
        return False

    async def _check_session(self) -> None:
        upstream = self._upstream
        try:
            works = await upstream.checks.works()
        except BridgeError as cause:
            self._streak.note_check(cause)
            is_behind_gateway = cause.http_status in FROM_GATEWAY and not self._streak.is_long
            is_gone = cause.reason == "unreachable" or is_behind_gateway
            self._unreachable = cause if is_gone and cause is not upstream.start_failure else None
            if cause is upstream.start_failure:
                self._failed_at = self._checked_at
            return
        self._unreachable = None
        if works:
            self._streak.note_check(None)
        elif trio.current_time() > self._failed_at + MEMORY:
            # Only a call can tell, as when another replica holds a `single` server. So let one come.
            upstream.checks.forget_start_failure()


def _summary(cause: BridgeError) -> str:
    """Why a call failed, without the server's own words, which may quote the call's arguments."""
    return f"The server answered HTTP {cause.http_status}." if cause.http_status else str(cause)
