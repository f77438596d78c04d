"""What a predecessor keeps of one server or group, and when it lets go.

Theory of operation
-------------------

Ten times a second a hold makes a `Survey` of its server. From that it takes its `Holdings`, and it closes
whatever is idle and has no state. When nothing is left, it stops the server. Only once the server's processes
have ended does it say that it has no sessions, which is what a `single` server's next process waits for.

A hold can also *give up*, as at `upgrade_timeout`. Then it takes no new call, whatever state that would need.
Calls that wait for their clients get some time, and running ones some more.

A group holds only its legacy clients' sessions. While it does, each member with which such a client would
have an upstream session of its own stays too, since no other process could give it that.
"""

import math
from collections.abc import Callable
from typing import Generic, TypeVar

import trio
from msgspec import structs

from bridge.core.interface import Loss
from bridge.core.settings import RolloutSettings
from bridge.front.endpoint import ClassifiedRequest, RequestKind
from bridge.protocol.jsonrpc import Notification
from bridge.routing.generation import Generation
from bridge.routing.group.group import Group
from bridge.routing.mount import Mount
from bridge.routing.rollout import SINGLE_HANDOVER
from bridge.routing.server import Server
from bridge.upgrade.formats import ServerNotice
from bridge.upgrade.holdings import Holdings
from bridge.upgrade.survey import EVERYTHING, Survey

TICK = 0.1  # seconds

M = TypeVar("M", bound=Mount)


class Hold(Generic[M]):
    """Keeps a server or a group going in a predecessor for as long as it has work or state."""

    def __init__(self, server: M, on_change: Callable[[], None]) -> None:
        """This changes nothing until it runs, since the handover may yet fail."""
        self.server = server
        self.has_ended = self.has_given_up = False
        self._on_change = on_change
        self._loss: Loss = "retired"
        self._why = "The bridge was upgraded."
        # The deadlines for calls that wait for their clients, and for those that run
        self._waits_until = self._runs_until = math.inf
        self.holdings = Survey(server, keeps_state=True).holdings(EVERYTHING)

    def admits(self, request: ClassifiedRequest) -> bool:
        session, server = request.session, self.server
        if session and request.kind is RequestKind.SESSION_RESUME:
            return server.legacy.has_stream(request.exchange, session)
        return not self._is_for_others_too(request) and self.holdings.covers(request, server.fronts.node.run)

    def note_declined(self, request: ClassifiedRequest) -> None:
        """Do this process's part of a request that it does not admit: a DELETE cancels the calls here."""
        store, session = self.server.legacy.sessions, request.session
        is_delete = request.kind is RequestKind.SESSION_DELETE and self._is_for_others_too(request)
        if session and is_delete and (entry := store.find(session)):
            store.drop(entry, None)

    def _is_for_others_too(self, request: ClassifiedRequest) -> bool:
        """Whether a request must go on to the other processes in which its client session may have calls.

        That is a cancel of a call that is not here, and a DELETE, which in the end the main process answers.
        """
        session, body = request.session, request.body
        if not session or session.nonce not in self.holdings.finishing or self.holdings.has_caller(request):
            return False
        is_cancel = isinstance(body, Notification) and body.method == "notifications/cancelled"
        return request.kind is RequestKind.SESSION_DELETE or (is_cancel and not request.affinity.owner)

    def give_up(self, loss: Loss, why: str, waiting: float, running: float) -> None:
        """Take no new call. Wait for clients for `waiting` seconds, and for the server `running` more."""
        self._waits_until = min(self._waits_until, trio.current_time() + waiting)
        self._runs_until = min(self._runs_until, trio.current_time() + waiting + running)
        if not self.has_given_up and not self._is_stopping:
            self.has_given_up, self._loss, self._why = True, loss, why
            self.server.fronts.draining = why
            store = self.server.legacy.sessions
            for entry in store.entries:
                if entry.claims.stateful and entry.session.has_upstream:
                    entry.session.lose()
                elif entry.has_settings:
                    store.moving[entry.claims.nonce] = entry.settings
            self._review()

    async def run(self) -> None:
        for side in self.server.sides:
            side.monitor.stop()
        while self._review() and self._has_time:  # noqa: ASYNC110 (too many things could wake it)
            await trio.sleep(TICK)
        self._publish(Holdings(self.holdings.has_sessions, self.holdings.is_single))
        if not self._is_stopping:
            for generation in self.server.generations:
                for session in generation.upstream.sessions:
                    session.close(self._why, self._loss)
            await self.server.interrupt(self._why)
        for generation in list(self.server.generations):
            await generation.stopped.wait()
        self.has_ended = True
        self._publish(Holdings())

    @property
    def _has_time(self) -> bool:
        now = trio.current_time()
        return now < self._waits_until or (now < self._runs_until and self.server.activity().is_running)

    @property
    def _is_stopping(self) -> bool:
        return self.server.interrupted.is_set()

    def _publish(self, holdings: Holdings) -> None:
        if holdings != self.holdings:
            self.holdings = holdings
            self._on_change()

    def _review(self) -> bool:
        """Let go of what can go, and return whether anything is left."""
        if self._is_stopping:  # a reload had removed the server, or the whole process is stopping
            return False
        survey, store = Survey(self.server, keeps_state=not self.has_given_up), self.server.legacy.sessions
        self._publish(holdings := survey.holdings(self.holdings))
        nonces, callers = holdings.client_sessions | holdings.finishing, holdings.legacy_callers
        for entry in store.entries if callers != "all" else ():
            if not (
                entry.busy or entry.claims.nonce in nonces or entry.session.client.caller.name in callers
            ):
                store.drop(entry, self._loss)
        if self.has_given_up:
            self.server.sse.end_idle_streams()
        for session in survey.spare:
            if not session.subscriptions.in_use:  # subscribers' streams end first, or they would open another
                session.close(self._why, self._loss)
        return survey.is_needed or self._is_wanted

    @property
    def _is_wanted(self) -> bool:
        """Whether it must stay for another's sake."""
        return False


class ServerHold(Hold[Server]):
    """The hold on a server, which follows the main process's settings as far as it can."""

    def __init__(self, server: Server, on_change: Callable[[], None]) -> None:
        super().__init__(server, on_change)
        self.groups: list[GroupHold] = []  # those that it is a member of

    @property
    def _is_wanted(self) -> bool:
        server = self.server
        if server.waiting_calls.between_rounds:  # a group's legacy client is answering this server
            return True
        is_irreplaceable = not server.legacy_clients_share or "handles" in server.modes
        return is_irreplaceable and not self.has_given_up and not all(each.has_ended for each in self.groups)

    async def follow(self, notice: ServerNotice | None) -> None:
        """Come as near to what a reload would do as is possible without starting a generation."""
        rollout = self.server.rollout
        if notice:
            self.server.fronts.settings = structs.replace(self.server.fronts.settings, allow=notice.allow)
            self.server.filters.change(notice.filters)
        call_timeout = max(side.settings.call_timeout for side in rollout.sides)
        if notice is None:  # no request can reach its calls any more
            self.give_up("reload", "The server has been removed from the bridge.", 0, call_timeout)
        elif not (sides := _sides_to_keep(rollout.sides, notice)):
            waiting = SINGLE_HANDOVER if notice.is_single else math.inf
            self.give_up("reload", "The server was replaced.", waiting, call_timeout)
        elif not self._is_stopping:
            share = None
            if len(sides) == 2:
                # It sends no copies, and leaves it to the main process to roll back.
                following = structs.replace(sides[1].settings, next=None)
                share = RolloutSettings(
                    percent=notice.percent,
                    callers=notice.callers,
                    fallback=notice.fallback,
                    server=following,
                    digest=notice.next_digest,
                )
            if (sides, share) != (rollout.sides, rollout.share):
                await rollout.apply(structs.replace(sides[0].settings, next=share))


class GroupHold(Hold[Group]):
    """The hold on a group."""

    def __init__(self, group: Group, members: list[ServerHold], on_change: Callable[[], None]) -> None:
        super().__init__(group, on_change)
        self._members = members
        for member in members:
            member.groups.append(self)

    def follow(self, member_names: list[str] | None) -> None:
        """Drop the members that the main process has dropped. Those that it has added cannot be started."""
        kept = [each for each in self._members if each.server.name in (member_names or ())]
        self.server.apply([each.server for each in kept])
        # A client's own state in such a member cannot be moved, so its session must begin again over there.
        is_replaced = any(each.has_given_up and each.server.keeps_state for each in kept)
        if is_replaced or not kept:
            timeouts = (side.settings.call_timeout for each in self._members for side in each.server.sides)
            self.give_up("reload", "The group was changed.", math.inf if member_names else 0, max(timeouts))


def _sides_to_keep(own: list[Generation], notice: ServerNotice) -> list[Generation]:
    """A predecessor's generations that the main process has too, the current one first.

    A next side is not kept without its current one, or it would get every call, unless it is meant to.
    """
    spare = list(own)

    def take(identity: bytes) -> Generation | None:
        if found := next((each for each in spare if each.identity == identity), None):
            spare.remove(found)
        return found

    sides = list(map(take, notice.identities))
    leading = sides[-1:] if notice.percent == 100 else sides[:1]
    return [each for each in sides if each] if all(leading) else []
