"""One server under one set of settings. A reload that changes them makes another generation."""

import hashlib
from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

import trio
from msgspec import Struct, field, structs

from bridge.core.interface import ANONYMOUS, Call, Caller, Client, Outcome
from bridge.core.node import Node
from bridge.core.settings import ServerSettings
from bridge.core.tasks import Tally
from bridge.core.tokens import Sealer
from bridge.daemon.state import Memory, target_of
from bridge.protocol import tasks
from bridge.protocol.fields import Fields, encode, raw, read
from bridge.protocol.jsonrpc import ProtocolError
from bridge.protocol.profile import profile_of
from bridge.protocol.questions import is_input_required
from bridge.protocol.revisions import ASKING, MODERN
from bridge.upstream.chatter import Chatter
from bridge.upstream.connection import Tap
from bridge.upstream.context import Mishap, ServerContext
from bridge.upstream.process import ProcessTransport, why_unlaunchable
from bridge.upstream.reaper import Reaper
from bridge.upstream.server import ServerUpstream
from bridge.upstream.transport import Dialect, Transport

if TYPE_CHECKING:
    from bridge.upstream.http_client import HttpClient

TARGET_BYTES = 6
_MAX_OPEN_TASKS = 4096
_HEALTH_INTERVAL = 1  # seconds, however often health is asked for
_NOBODY = Client(ANONYMOUS, profile_of({}), MODERN, raw({}))


class Shared(Struct, frozen=True):
    """What all the servers of a process have in common."""

    state_dir: str | None
    sealer: Sealer
    reaper: Reaper
    tap: Tap | None = None
    node: Node = field(default_factory=Node)


class Health(Struct, frozen=True, omit_defaults=True):
    status: Literal["ok", "idle", "down"]
    reason: str | None = None


def issuer_of(settings: ServerSettings) -> bytes:
    """The same in every run: a digest of the command or URL, then one of all that it runs with."""
    whole = hashlib.sha256(encode(structs.replace(settings, allow=None))).digest()
    return target_of(settings)[:TARGET_BYTES] + whole[:TARGET_BYTES]


class Generation:
    def __init__(self, settings: ServerSettings, shared: Shared, mishaps: Counter[Mishap]) -> None:
        self.settings = settings
        self.issuer = issuer_of(settings)
        self.work = Tally()
        self.stopped = trio.Event()
        self._reaper = shared.reaper
        self._chatter = Chatter(settings)
        self._http: HttpClient | None = None
        memory = Memory(shared.state_dir, settings)
        self.context = ServerContext(
            settings, self._new_transport, self._chatter, memory, mishaps, shared.tap
        )
        self.upstream = ServerUpstream(self.context)
        # A modern server's `input_required` leaves no call running, yet its retry should find this server.
        self._retries_due = 0
        self._retries_until = 0.0
        self._open_tasks: dict[str | None, float] = {}  # likewise, each with when it is given up
        self._looked_at = float("-inf")
        self._listening = True
        self._may_start = settings.sessions != "single" or not shared.node.address  # without a claim

    @property
    def http(self) -> "HttpClient":
        # Imported here because httpx2 costs memory that a bridge for child processes need not pay.
        from bridge.upstream.http_client import HttpClient

        self._http = self._http or HttpClient(self.settings)
        return self._http

    def _new_transport(self, dialect: Dialect, caller: Caller) -> Transport:
        if self.settings.url is None:
            return ProcessTransport(self.settings, self._reaper, self._chatter)
        from bridge.upstream.sse import SseTransport
        from bridge.upstream.stateless import StatelessTransport
        from bridge.upstream.streamable import StreamableTransport

        kind = (
            SseTransport
            if dialect == "sse"
            else StatelessTransport
            if dialect == "modern"
            else StreamableTransport
        )
        return kind(self.settings, self.http.for_caller(caller))

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return after `stop`, when nothing is left of the server."""
        await self.upstream.pools.run(task_status)
        if self._http:
            await self._http.aclose()
        self.stopped.set()

    def stop(self, why: str) -> None:
        self.upstream.pools.stop(why)

    def note(self, call: Call, outcome: Outcome) -> None:
        now, self._listening = trio.current_time(), True
        if outcome.server.revision != MODERN:
            return
        if call.method == "tasks/get" or tasks.is_task(outcome.reply):
            self._note_task(outcome.reply.body, now)
        if call.resumes and call.method in ASKING and self._retries_due:
            self._retries_due -= 1
        if is_input_required(outcome.reply):
            self._retries_due = 1 + (self._retries_due if now < self._retries_until else 0)
            self._retries_until = now + self.settings.answer_timeout

    def _note_task(self, task: Fields, now: float) -> None:
        id, state = read(task, "taskId", str), tasks.state_of(task)
        self._open_tasks.pop(id, None)
        if id and state.status not in tasks.TERMINAL:
            self._open_tasks[id] = now + min(state.ttl or 0, self.settings.idle_timeout)
            if len(self._open_tasks) > _MAX_OPEN_TASKS:
                del self._open_tasks[next(iter(self._open_tasks))]

    async def finish(self) -> None:
        """Wait until no call is running, and no client is likely to come back for one."""
        while True:
            expected = max([self._retries_until if self._retries_due else 0, *self._open_tasks.values()])
            if not self.work.count and trio.current_time() >= expected:
                return
            await trio.sleep(0.1)

    @property
    def health(self) -> Health:
        """As far as is known."""
        if trouble := self.upstream.trouble:
            return Health("down", trouble.reason)
        if not self._listening:
            return Health("down", "unreachable")
        if self.upstream.pools.sessions:
            return Health("ok")
        if self.settings.command and why_unlaunchable(self.settings):
            return Health("down", "start_failed")
        return Health("idle")

    async def check_health(self) -> Health:
        """Look again. A server that is down gets no calls from a load balancer to show that it is back."""
        if trio.current_time() >= self._looked_at + _HEALTH_INTERVAL:
            self._looked_at = trio.current_time()
            with suppress(ProtocolError):
                self._listening = not self.settings.url or await self.http.is_listening()
                if self.upstream.trouble and self._listening and self._may_start:
                    with trio.move_on_after(1):  # a longer start goes on, and a later request reports it
                        await self.upstream.retry(_NOBODY)
        return self.health
