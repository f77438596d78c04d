"""The middleware that sends a copy of each read to the next side, and compares the two results.

Theory of operation
-------------------

The real call does not wait for its copy: once current has answered, a task takes over. The copy is made for
a *stand-in*, a modern client of the same caller that has no session and can answer no question. So nothing
that next sends can reach the client. A real call that asked a question is not copied, since its result
depends on the answer.

A stand-in's upstream sessions are its own, and are closed when a real call needs their place. So a copy that
hangs, asks or crashes harms no real call on next. A copy is *dropped* if that happens, or if too many wait.
"""

import math
import time
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from msgspec import Struct

from bridge.core import limits
from bridge.core.concurrency import log_exceptions
from bridge.core.errors import BridgeError
from bridge.core.interface import SILENT, Call, CallPeer, Client, Outcome, RelayingPeer, Upstream, Wrapper
from bridge.protocol.capabilities import ROOTS, Profile
from bridge.protocol.jsonrpc import ProtocolError
from bridge.protocol.questions import is_input_required
from bridge.protocol.raw_json import as_object, raw, read, size_of, without
from bridge.protocol.revisions import ASKING, NEWEST_MODERN
from bridge.protocol.tasks import is_task, with_extension
from bridge.protocol.to_modern import is_failure
from bridge.routing.generation import Generation
from bridge.routing.mirror.differences import differences
from bridge.routing.mirror.read_only import ReadOnlyTools
from bridge.routing.rollout import Rollout
from bridge.routing.tool_filter import LiveFilters
from bridge.routing.trial.fallback import is_movable
from bridge.telemetry.evidence import Mirrored
from bridge.telemetry.recorder import counted_as
from bridge.telemetry.usage_store import UsageStore

_HEAD_START = 0.005  # seconds for the real response to be written
_NOT_NEXTS_FAULT = ("interrupted", "busy", "sign_in_required", "directory")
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


class _CopysPeer(RelayingPeer):
    """Answers nothing, and stops a copy that is no longer wanted when it has got its session."""

    def __init__(self, check: Callable[[], None]) -> None:
        super().__init__(SILENT)
        self._check = check

    def before_sending(self) -> None:
        self._check()


class Mirror(Wrapper):
    """Does what `next.mirror` says. Without that key it only passes calls on."""

    def __init__(
        self,
        inner: Upstream,
        rollout: Rollout,
        filters: LiveFilters,
        usage_store: UsageStore,
        nursery: trio.Nursery,
    ) -> None:
        super().__init__(inner)
        self._rollout = rollout
        self._filters = filters
        self._usage_store = usage_store
        self._nursery = nursery
        self._read_only = ReadOnlyTools()
        self._running = trio.CapacityLimiter(limits.RUNNING_COPIES)
        self._waiting = self._waiting_bytes = 0

    def call(self, call: Call, peer: CallPeer) -> Awaitable[Outcome]:
        share = self._rollout.share
        if not (share and _is_chosen(call, share.mirror)):
            return self.inner.call(call, peer)
        return self._call_and_copy(
            call, peer, needs_marks=share.mirror is True and call.method == "tools/call"
        )

    async def _call_and_copy(self, call: Call, peer: CallPeer, needs_marks: bool) -> Outcome:
        rollout = self._rollout
        outcome = await self.inner.call(call, watched := RelayingPeer(peer))
        is_whole = not (watched.has_asked or is_input_required(outcome.reply) or is_task(outcome.reply))
        if is_whole and rollout.next and outcome.origin.generation == rollout.current.origin.generation:
            self._enqueue(_Copy(call, outcome, rollout.current, rollout.next, needs_marks))
        return outcome

    def _enqueue(self, copy: _Copy) -> None:
        size = copy.size
        has_room = self._waiting < limits.WAITING_COPIES and size <= limits.COPY_BYTES
        if has_room and self._waiting_bytes + size <= limits.WAITING_COPY_BYTES and self._can_be_made(copy):
            self._waiting += 1
            self._waiting_bytes += size
            self._nursery.start_soon(self._run, copy, size)
        else:
            self._drop(copy)

    def _can_be_made(self, copy: _Copy) -> bool:
        """A `single` side has no session to spare once it has real calls, and a stand-in has no roots."""
        if copy.next.settings.sessions == "single" and copy.next in self._rollout.serving:
            return False
        gives_roots = ROOTS in copy.call.client.profile.abilities & copy.current.context.offers.allowed
        return not (gives_roots and "roots" in self._usage_store.usage.features)

    async def _run(self, copy: _Copy, size: int) -> None:
        with log_exceptions("mirroring a call"):
            await trio.sleep(_HEAD_START)
            # The longer it waits, the likelier it is that the data has changed in between.
            with trio.move_on_after(copy.next.settings.queue_timeout) as wait:
                async with self._running:
                    wait.deadline = math.inf
                    if self._is_wanted(copy) and (result := await self._try(copy)):
                        self._count(copy, result)
            if wait.cancelled_caught:
                self._drop(copy)
        self._waiting -= 1
        self._waiting_bytes -= size

    def _is_wanted(self, copy: _Copy) -> bool:
        """Whether the copy would still be made, whatever a reload has changed since the call."""
        share, call = self._rollout.share, copy.call
        has_same_sides = self._rollout.sides == [copy.current, copy.next]
        if not (share and has_same_sides and _is_chosen(call, share.mirror)):
            return False
        if call.method != "tools/call":
            return True
        return (copy.needs_marks or share.mirror is not True) and not self._filters.withholds(call)

    def _check_is_wanted(self, copy: _Copy) -> None:
        if not self._is_wanted(copy):
            raise copy.next.settings.error("interrupted", "The mirror was changed.", may_have_run=False)

    def _drop(self, copy: _Copy) -> None:
        """A call counts as dropped only if it is known to be one that is copied."""
        marks = (self._read_only.last_known(side, copy.call.client) for side in (copy.current, copy.next))
        if not copy.needs_marks or all(copy.tool in each for each in marks):
            self._count(copy, _DROPPED)

    async def _try(self, copy: _Copy) -> Mirrored | None:
        """Send the copy, and return what became of it. None if its tool is not to be copied."""
        call, side, stand_in = copy.call, copy.next, _stand_in(copy.call.client)
        if copy.needs_marks and not await self._is_read_only_on_current(copy):
            return None
        try:
            await self._rollout.until_ready(side, stand_in)
            if copy.needs_marks and copy.tool not in await self._read_only.of(side, stand_in):
                return None
            peer = _CopysPeer(partial(self._check_is_wanted, copy))
            outcome = await side.upstream.call(Call(stand_in, call.method, call.params, call.meta), peer)
        except BridgeError as cause:
            is_excused = cause.reason in _NOT_NEXTS_FAULT and not cause.broke_off
            return _DROPPED if is_excused else Mirrored(failed=1, failure=cause.reason)
        except ProtocolError:
            return Mirrored(failed=1, failure="error")
        if is_input_required(outcome.reply):
            side.upstream.abandon(outcome.origin)
        share = self._rollout.share
        return await _compared(call.method, copy.answer, outcome, share.mirror_ignore if share else ())

    async def _is_read_only_on_current(self, copy: _Copy) -> bool:
        """This asks as the real client if it can, since the stand-in would need a session of its own."""
        client, side = copy.call.client, copy.current
        if client.client_session and client.client_session.ended and side.settings.sessions != "single":
            client = _stand_in(client)
        try:
            return copy.tool in await self._read_only.of(side, client)
        except ProtocolError:
            return False

    def _count(self, copy: _Copy, result: Mirrored) -> None:
        if not self._is_wanted(copy):
            return
        total = self._rollout.trial.evidence.mirrored(tool := counted_as(copy.call))
        paths, is_first_failure = total.paths, result.failed and not total.failed
        total.include(result)
        if result.different or result.failed:
            total.last_wrong = time.time()
        elif result.same:
            total.last_same = time.time()
        log = copy.next.context.log
        if total.paths != paths:
            log.warning("next gave another result than current", tool=tool, paths=total.paths)
        if is_first_failure:
            log.warning("next failed a mirrored call", tool=tool, outcome=result.failure)


def _is_chosen(call: Call, mirror: bool | tuple[str, ...]) -> bool:
    if not mirror or call.method not in ASKING or not is_movable(call):
        return False
    if isinstance(mirror, bool):
        return True
    return call.method == "tools/call" and read(call.params, "name", str) in mirror


def _stand_in(client: Client) -> Client:
    declared = without(as_object(client.capabilities) or {}, "elicitation", "sampling", ROOTS)
    profile = Profile(extensions=client.profile.extensions)
    capabilities = raw(with_extension(declared, False))
    return Client(client.caller, profile, NEWEST_MODERN, capabilities, client.info, is_stand_in=True)


async def _compared(method: str, real: Outcome, copy: Outcome, ignored: tuple[str, ...]) -> Mirrored:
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
        paths = await differences(method, real, copy, ignored)
    return Mirrored(different=1, paths=paths) if paths else Mirrored(same=1)
