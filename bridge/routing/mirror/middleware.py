"""The middleware that sends a copy of each read to the next side, and compares the two results.

Theory of operation
-------------------

The real call does not wait for its copy: once current has answered, a task takes over. The copy is made for
a *stand-in*, a modern client of the same caller that has no session and can answer no question. So nothing
that next sends can reach the client. A real call that asked a question is not copied, since its result
depends on the answer.

A copy is dropped, and counted so, when too many wait, or when it could take what real calls need.
"""

import math
import time

import structlog
import trio
from msgspec import Struct

from bridge.core import limits
from bridge.core.concurrency import log_exceptions
from bridge.core.errors import BridgeError
from bridge.core.interface import SILENT, Call, CallPeer, Client, Outcome, Upstream, Wrapper
from bridge.protocol.capabilities import ROOTS, Profile
from bridge.protocol.jsonrpc import ProtocolError, Reply
from bridge.protocol.questions import Question, is_input_required
from bridge.protocol.raw_json import as_object, raw, read, size_of, without
from bridge.protocol.revisions import ASKING, NEWEST_MODERN
from bridge.protocol.tasks import is_task, with_extension
from bridge.protocol.to_modern import is_failure
from bridge.routing.generation import Generation
from bridge.routing.mirror.differences import differences
from bridge.routing.mirror.read_only import ReadOnlyTools
from bridge.routing.relaying_peer import RelayingPeer
from bridge.routing.rollout import Rollout
from bridge.routing.trial.fallback import is_movable
from bridge.telemetry.evidence import Mirrored
from bridge.telemetry.recorder import counted_as

_HEAD_START = 0.005  # seconds for the real response to be written
_NOT_NEXTS_FAULT = ("interrupted", "sign_in_required", "directory")
_DROPPED = Mirrored(dropped=1)


class _Copy(Struct, frozen=True):
    """A call that current has answered, and that may yet be sent to next."""

    call: Call
    answer: Outcome
    current: Generation
    next: Generation
    needs_marks: bool  # it is sent only if both sides mark its tool as read-only

    @property
    def tool(self) -> str | None:
        return read(self.call.params, "name", str)

    @property
    def size(self) -> int:
        return sum(map(size_of, (self.call.params, self.call.meta, self.answer.reply.body)))


class _WatchedPeer(RelayingPeer):
    """Notes whether a call has asked its client anything."""

    has_asked = False

    async def ask(self, question: Question) -> Reply:
        self.has_asked = True
        return await super().ask(question)


class Mirror(Wrapper):
    """Does what `next.mirror` says. Without that key it only passes calls on."""

    def __init__(self, inner: Upstream, rollout: Rollout, nursery: trio.Nursery) -> None:
        super().__init__(inner)
        self._rollout = rollout
        self._nursery = nursery
        self._read_only = ReadOnlyTools()
        self._running = trio.CapacityLimiter(limits.RUNNING_COPIES)
        self._waiting = self._waiting_bytes = 0

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        rollout = self._rollout
        if not (rollout.share and rollout.share.mirror and _is_chosen(call, rollout.share.mirror)):
            return await self.inner.call(call, peer)
        needs_marks = rollout.share.mirror is True and call.method == "tools/call"
        outcome = await self.inner.call(call, watched := _WatchedPeer(peer))
        is_whole = not (watched.has_asked or is_input_required(outcome.reply) or is_task(outcome.reply))
        if is_whole and rollout.next and outcome.origin.generation == rollout.current.origin.generation:
            self._enqueue(_Copy(call, outcome, rollout.current, rollout.next, needs_marks))
        return outcome

    def _enqueue(self, copy: _Copy) -> None:
        size = copy.size
        has_room = self._waiting < limits.WAITING_COPIES and size <= limits.COPY_BYTES
        if has_room and self._waiting_bytes + size <= limits.WAITING_COPY_BYTES:
            self._waiting += 1
            self._waiting_bytes += size
            self._nursery.start_soon(self._run, copy, size)
        else:
            self._count(copy, self._dropping(copy))

    async def _run(self, copy: _Copy, size: int) -> None:
        with log_exceptions("mirroring a call"):
            await trio.sleep(_HEAD_START)
            # The longer it waits, the likelier it is that the data has changed in between.
            with trio.move_on_after(copy.next.settings.queue_timeout) as wait:
                async with self._running:
                    wait.deadline = math.inf
                    result = self._dropping(copy) if self._is_unwelcome(copy) else await self._try(copy)
            self._count(copy, self._dropping(copy) if wait.cancelled_caught else result)
        self._waiting -= 1
        self._waiting_bytes -= size

    def _is_unwelcome(self, copy: _Copy) -> bool:
        """Whether the rollout has moved on, or real calls need what the copy would take."""
        rollout, side, settings = self._rollout, copy.next, copy.next.settings
        if not (self._is_still_wanted(copy) and rollout.share and rollout.share.mirror):
            return True
        stats = side.upstream.stats()
        is_narrow = settings.sessions == "single" or settings.max_concurrent_calls is not None
        if side.work.count and (stats.queued or is_narrow):
            return True
        # A session that keeps state is not taken back, so copies must leave some for the real calls to come.
        leaves_room = settings.keeps_state or side in rollout.serving
        return leaves_room and len(stats.sessions) > settings.max_sessions // 2

    def _is_still_wanted(self, copy: _Copy) -> bool:
        return self._rollout.sides == [copy.current, copy.next]

    def _dropping(self, copy: _Copy) -> Mirrored | None:
        """A call counts as dropped only if it is known to be one that is copied."""
        marks = (self._read_only.last_known(side, copy.call.client) for side in (copy.current, copy.next))
        return None if copy.needs_marks and not all(copy.tool in each for each in marks) else _DROPPED

    async def _try(self, copy: _Copy) -> Mirrored | None:
        """Send the copy, and return what became of it. None if its tool is not to be copied."""
        call, side, stand_in = copy.call, copy.next, _stand_in(copy.call.client)
        if copy.needs_marks and not await self._is_read_only_on_current(copy):
            return None
        try:
            await self._rollout.until_ready(side, stand_in)
            if copy.needs_marks and copy.tool not in await self._read_only.of(side, stand_in):
                return None
            outcome = await side.upstream.call(Call(stand_in, call.method, call.params, call.meta), SILENT)
        except BridgeError as cause:
            return _DROPPED if cause.reason in _NOT_NEXTS_FAULT else Mirrored(failed=1, failure=cause.reason)
        except ProtocolError:
            return Mirrored(failed=1, failure="error")
        if is_input_required(outcome.reply):
            side.upstream.abandon(outcome.origin)
        share = self._rollout.share
        return _compared(call.method, copy.answer, outcome, share.mirror_ignore if share else ())

    async def _is_read_only_on_current(self, copy: _Copy) -> bool:
        """This asks as the real client if it can, since the stand-in would need a session of its own."""
        client, side = copy.call.client, copy.current
        if client.client_session and client.client_session.ended:
            if side.settings.keeps_state:
                return copy.tool in self._read_only.last_known(side, client)
            client = _stand_in(client)
        try:
            return copy.tool in await self._read_only.of(side, client)
        except ProtocolError:
            return False

    def _count(self, copy: _Copy, result: Mirrored | None) -> None:
        if result is None or not self._is_still_wanted(copy):
            return
        total = self._rollout.trial.evidence.mirrored(tool := counted_as(copy.call))
        paths, is_first_failure = total.paths, result.failed and not total.failed
        total.include(result)
        if result.different or result.failed:
            total.last_wrong = time.time()
        log = structlog.get_logger().bind(server=copy.next.settings.name, tool=tool)
        if total.paths != paths:
            log.warning("next gave another result than current", paths=total.paths)
        if is_first_failure:
            log.warning("next failed a mirrored call", outcome=result.failure)


def _is_chosen(call: Call, mirror: bool | tuple[str, ...]) -> bool:
    if call.method not in ASKING or not is_movable(call):
        return False
    return isinstance(mirror, bool) or (
        call.method == "tools/call" and read(call.params, "name", str) in mirror
    )


def _stand_in(client: Client) -> Client:
    declared = without(as_object(client.capabilities) or {}, "elicitation", "sampling", ROOTS, "tasks")
    profile = Profile(extensions=client.profile.extensions)
    return Client(client.caller, profile, NEWEST_MODERN, raw(with_extension(declared, False)), client.info)


def _compared(method: str, real: Outcome, copy: Outcome, ignored: tuple[str, ...]) -> Mirrored:
    if is_input_required(copy.reply) or is_task(copy.reply):
        return Mirrored(failed=1, failure="task" if is_task(copy.reply) else "input_required")
    if is_failure(copy.reply):
        if is_failure(real.reply):
            return Mirrored(same=1)  # SDKs differ in the form and the words of an error
        return Mirrored(failed=1, failure="error" if copy.reply.failed else "tool_error")
    if is_failure(real.reply):
        paths = ["error" if real.reply.failed else "isError"]
    elif size_of(copy.reply.body) > 2 * limits.COPY_BYTES:  # too costly to take apart
        return _DROPPED
    else:
        paths = differences(method, real, copy, ignored)
    return Mirrored(different=1, paths=paths) if paths else Mirrored(same=1)
