"""What a predecessor keeps of one server, and when it lets go.

Theory of operation
-------------------

Ten times a second a hold makes a `Survey` of its server. From that it takes its `Holdings`, and it closes
whatever is idle and has no state. When nothing is left, it stops the server. Only once the server's processes
have ended does it say that it has no sessions, which is what a `single` server's next process waits for.

A hold can also *give up*, as at `upgrade_timeout`. Then it takes no new call, whatever state that would need.
Calls that wait for their clients get the time that is given, and running ones `drain_timeout` more.
"""

import math
from collections.abc import Callable

import trio
from msgspec import structs

from bridge.core.interface import Loss
from bridge.front.endpoint import ClassifiedRequest, RequestKind
from bridge.routing.rollout import SINGLE_HANDOVER
from bridge.routing.server import Server
from bridge.upgrade.holdings import Holdings
from bridge.upgrade.survey import EVERYTHING, Survey

TICK = 0.1  # seconds


class Hold:
    """Keeps one server going in a predecessor for as long as it has work or state."""

    def __init__(self, server: Server, on_change: Callable[[], None]) -> None:
        """This changes nothing until it runs, since the handover may yet fail."""
        self.server = server
        self.has_ended = False
        self._on_change = on_change
        self._has_given_up = False
        self._loss: Loss = "retired"
        self._why = "The bridge was upgraded."
        self._patience = trio.CancelScope()
        self.holdings = Survey(server, keeps_state=True).holdings(EVERYTHING)

    def admits(self, request: ClassifiedRequest) -> bool:
        session, server = request.session, self.server
        if session and request.kind is RequestKind.SESSION_RESUME:
            return server.legacy.has_stream(request.exchange, session)
        return self.holdings.covers(request, server.fronts.node.run)

    def give_up(self, loss: Loss, why: str, seconds: float) -> None:
        """Take no new call, and in `seconds` stop waiting for clients."""
        self._patience.deadline = min(self._patience.deadline, trio.current_time() + seconds)
        if not self._has_given_up and not self._is_stopping:
            self._has_given_up, self._loss, self._why = True, loss, why
            self.server.fronts.draining = why
            for entry in self.server.legacy.sessions.entries:
                if entry.claims.stateful and entry.session.has_upstream:
                    entry.session.lose()
            self._review()

    async def follow(self, identities: list[bytes] | None, is_single: bool) -> None:
        """Do as a reload would, given the identities that the server's sides now have in the main process."""
        rollout = self.server.rollout
        kept = [side for side in rollout.sides if side.identity in (identities or ())]
        if identities is None:  # no request can reach its calls any more
            self.give_up("reload", "The server has been removed from the bridge.", 0)
        elif not kept:
            self.give_up("reload", "The server was replaced.", SINGLE_HANDOVER if is_single else math.inf)
        elif kept != rollout.sides and not self._is_stopping:
            await rollout.apply(structs.replace(kept[0].settings, next=None))

    async def run(self, drain_timeout: float) -> None:
        for side in self.server.rollout.sides:
            side.monitor.stop()
        with self._patience:
            while self._review():  # noqa: ASYNC110 (it watches too many things to be woken by each)
                await trio.sleep(TICK)
        if self._patience.cancelled_caught:
            with trio.move_on_after(drain_timeout):
                while self._review() and self.server.activity().is_running:  # noqa: ASYNC110
                    await trio.sleep(TICK)
        self._publish(Holdings(self.holdings.has_sessions, self.holdings.is_single))
        if not self._is_stopping:
            for generation in self.server.rollout.generations:
                for session in generation.upstream.sessions:
                    session.close(self._why, self._loss)
            await self.server.interrupt(self._why)
        for generation in list(self.server.rollout.generations):
            await generation.stopped.wait()
        self.has_ended = True
        self._publish(Holdings())

    @property
    def _is_stopping(self) -> bool:
        return self.server.rollout.current.upstream.stopping

    def _publish(self, holdings: Holdings) -> None:
        if holdings != self.holdings:
            self.holdings = holdings
            self._on_change()

    def _review(self) -> bool:
        """Let go of what can go, and return whether anything is left."""
        if self._is_stopping:  # a reload had removed the server, or the whole process is stopping
            return False
        survey, store = Survey(self.server, keeps_state=not self._has_given_up), self.server.legacy.sessions
        self._publish(holdings := survey.holdings(self.holdings))
        nonces, callers = holdings.client_sessions | holdings.finishing, holdings.legacy_callers
        for entry in store.entries if callers != "all" else ():
            if not (
                entry.busy or entry.claims.nonce in nonces or entry.session.client.caller.name in callers
            ):
                store.drop(entry, self._loss)
        if self._has_given_up:
            self.server.sse.end_idle_streams()
        for session in survey.spare:
            if not session.subscriptions.in_use:  # subscribers' streams end first, or they would open another
                session.close(self._why, self._loss)
        return survey.is_needed
