"""Opening an upstream session: making each attempt that the ladder offers, until one succeeds.

The era that the caller wants is tried first, and the other if that fails. So a server that has been upgraded
or rolled back is found again by the next session that opens.

A probe that gets no reply in time is not withdrawn, since the server may only be slow to start. If its reply
comes while `initialize` is being tried, it counts.
"""

from collections.abc import Callable
from contextlib import suppress

import trio
from msgspec import Struct, structs

from bridge.core.errors import BridgeError, Reason
from bridge.core.interface import Client
from bridge.protocol.capabilities import (
    ServerDescription,
    from_discover,
    from_initialize,
    offer,
    plainer,
    profile_of,
)
from bridge.protocol.envelope import BRIDGE_INFO, own_meta
from bridge.protocol.era_detection import listed_versions
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.raw_json import Fields, as_object, fields, raw, read
from bridge.protocol.revisions import DRAFTS, LEGACY, NEWEST_LEGACY, Era, newest_modern
from bridge.upstream.connection import Connection, PendingRequest
from bridge.upstream.context import UpstreamContext
from bridge.upstream.known_eras import other_era
from bridge.upstream.legacy.session import DedicatedSession, SharedSession
from bridge.upstream.modern.session import ModernSession
from bridge.upstream.opening.ladder import Attempt, FailedAttempt, Ladder
from bridge.upstream.opening.link import Link
from bridge.upstream.opening.probe_noise import ProbeNoise
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.session import Observer, Opened, UpstreamSession

# In seconds
_PROBE_WAIT = 5  # for `server/discover`, which some legacy servers never answer
_OUT_OF_ORDER = 0.5  # for a late probe's reply, once `initialize` has been answered
_SPARE_AFTER = 20  # of silence from a process that has read both requests


class _Success(Struct, frozen=True):
    """An attempt that the server has accepted."""

    attempt: Attempt
    link: Link
    description: ServerDescription
    lists_legacy: bool = False  # a modern server says that it speaks a legacy revision too


class _SilentProbe(Struct, frozen=True):
    """A `server/discover` that had no reply in time, and may yet get one."""

    attempt: Attempt
    link: Link
    pending: PendingRequest
    sent_at: float


class Handshake:
    """Connects to a server, finds a dialect that it speaks, and builds the right kind of upstream session."""

    _nursery: trio.Nursery

    def __init__(
        self,
        context: UpstreamContext,
        key: PoolKey,
        client: Client,
        era: Era,
        borrowed: ServerDescription | None = None,
    ) -> None:
        """Prepare to open a session for `client`, in `era` if possible. `key` is its legacy pool's.

        With the `borrowed` description of a modern server, no request is made.
        """
        self.borrowed = borrowed
        self._context = context
        self._ladder = Ladder(context.settings, context.eras, era, context.connector.runs_server)
        self._noise = ProbeNoise(context.server_log)
        self._links: list[Link] = []  # those that have not been dropped, the latest last
        self._attempt: Attempt | None = None  # the latest
        self._silent: _SilentProbe | None = None
        self._aborted: BridgeError | None = None
        self._prefers_legacy = False  # it was handed to a client that would have caused no probe
        self._serve(key, client)

    def _serve(self, key: PoolKey, client: Client) -> None:
        self.key, self.client, ladder = key, client, self._ladder
        self.client_session = client.client_session if key.client_session else None
        self._info = client.info if self.client_session and client.info else BRIDGE_INFO
        ladder.client_era = client.era
        ladder.revision = client.revision if self.client_session else NEWEST_LEGACY
        ladder.capabilities = self._capabilities(key, client)

    def _capabilities(self, key: PoolKey, client: Client) -> Fields:
        if key.client_session:
            return self._context.offers.declared(client)
        return as_object(raw(offer(key.profile))) or {}

    def hand_to(self, key: PoolKey, client: Client) -> bool:
        """Open the session for another client in place of the first. False if it is too late for that."""
        if self._aborted or any(link.was_asked for link in self._links):
            return False
        if self._attempt and self._attempt.dialect != "modern":  # the first client's offer is on its way
            offered, wanted = self._ladder.capabilities, self._capabilities(key, client)
            if profile_of(offered) != profile_of(wanted) or self._attempt.revision > client.revision:
                return False
        self._serve(key, client)
        for link in self._links:
            link.serve(key.profile, self.client_session)
        self._prefers_legacy = self._context.eras.usual(client.era) == "legacy"
        return True

    def abort(self, why: str) -> None:
        """Make `run` fail, whether or not it has begun."""
        self._aborted = self._context.settings.error("interrupted", why, may_have_run=True)
        for link in self._links:
            link.connection.close(self._aborted)

    @property
    def is_aborted(self) -> bool:
        return self._aborted is not None

    @property
    def connection(self) -> Connection | None:
        """That of the latest attempt, which in the end is the session's."""
        return self._links[-1].connection if self._links else None

    def stderr_tail(self) -> str:
        return self.connection.transport.stderr_tail() if self.connection else ""

    async def run(
        self, nursery: trio.Nursery, pool_for: Callable[[PoolKey], Observer], is_open: Callable[[Era], bool]
    ) -> UpstreamSession:
        """Open the session, whose transport then runs in `nursery`. Raises `BridgeError`."""
        self._nursery, context, success = nursery, self._context, None
        if self.borrowed:
            return await self._open_unasked(self.borrowed, pool_for)
        try:
            with trio.move_on_after(context.settings.start_timeout):
                success = await self._climb()
        finally:
            self._report_probe(success)
        if success is None:
            raise self._timed_out()
        link, description = success.link, context.with_settings(success.description)
        for other in [each for each in self._links if each is not link]:
            self._drop(other)
        if link.connection.closed:
            raise link.connection.closed
        failure = self._ladder.failure_in(other_era(description.era))
        if failure and is_open(other_era(description.era)):
            failure = "in use"  # the server may only be full
        context.eras.note_opened(success.attempt.dialect, description, failure, success.lists_legacy)
        key = self.key.in_era(description.era)
        opened = Opened(
            context, key, link.connection, context.with_settings(description), pool_for(key), nursery
        )
        if description.era == "modern":
            return ModernSession(opened)
        if self.client_session:
            return DedicatedSession(opened, link.questions, self.client_session)
        return SharedSession(opened, link.questions)

    async def _open_unasked(
        self, server: ServerDescription, pool_for: Callable[[PoolKey], Observer]
    ) -> UpstreamSession:
        connection = (await self._new_link(Attempt("modern", server.revision))).connection
        if connection.closed:
            raise connection.closed
        context, key = self._context, self.key.in_era("modern")
        server = context.with_settings(server)
        return ModernSession(Opened(context, key, connection, server, pool_for(key), self._nursery, True))

    def _report_probe(self, success: _Success | None) -> None:
        """Log one line for a refused probe, in place of what the server may have written about it."""
        for link in self._links:
            link.connection.transport.stderr_filter = None
        probes = [failure for failure in self._ladder.failures if failure.attempt.dialect == "modern"]
        era = success and success.description.era
        left_out = self._noise.release(was_refused=bool(probes) and era != "modern")
        if left_out or (probes and era == "legacy"):
            reply, status = probes[-1].reply, probes[-1].cause.http_status
            details = {"code": reply and reply.code, "status": status, "stderr_lines_left_out": left_out}
            self._context.log.info("the server refused the probe", **{k: v for k, v in details.items() if v})

    def _timed_out(self) -> BridgeError:
        settings, attempt = self._context.settings, self._attempt
        text = f"The server did not start within start_timeout ({settings.start_timeout:g} s)."
        cause = self._failure(text)
        advice = "If it is slow to start, raise start_timeout."
        if attempt and all(failure.attempt != attempt for failure in self._ladder.failures):
            self._ladder.failures.append(FailedAttempt(attempt, cause))
            if self._silent and self._context.connector.runs_server:
                advice += ' If server/discover makes it hang, set era = "legacy".'
        return self._failure(f"{text} {self._ladder.tried} {advice}")

    # The attempts

    async def _climb(self) -> _Success:
        ladder = self._ladder
        while (attempt := ladder.next()) or self._silent:
            result = await (self._try_with_spare(attempt) if attempt else self._late_result())
            if self._aborted:
                raise self._aborted
            if isinstance(result, _Success):
                result = await self._in_preferred_era(result)
            if isinstance(result, _Success):
                return result
            ladder.failures.append(result)
            if self._noise.has_crashed and not self._context.eras.speaks("modern"):
                # This is stored at once, since a client may not wait for a second slow start.
                self._context.eras.note_refusal("modern")
            if self._silent and isinstance(self._silent.pending.outcome, Reply):
                if isinstance(late := await self._late_result(), _Success):
                    return late
                if late.reply and listed_versions(late.reply):
                    ladder.failures.append(late)
        raise ladder.error()

    async def _in_preferred_era(self, success: _Success) -> _Success | FailedAttempt:
        """After a probe that the present client has no use for, send `initialize`, as that client has."""
        if self._prefers_legacy and self._attempt and self._attempt.dialect == "modern":
            with trio.move_on_after(_PROBE_WAIT):
                result = await self._try(self._ladder.first_in("legacy"))
                if isinstance(result, _Success) or success.link.connection.closed:
                    return result
        return success

    async def _try_with_spare(self, attempt: Attempt) -> _Success | FailedAttempt:
        """Make an attempt. If the probe seems to have hung the process, make it on a second one as well.

        The first is not stopped, since it may be a launcher that reads its input while the server starts.
        """
        probe, settings = self._silent, self._context.settings
        results: list[_Success | FailedAttempt] = []
        if not probe or settings.sessions == "single" or settings.max_sessions == 1:
            return await self._try(attempt)

        async def try_spare() -> None:
            await trio.sleep_until(probe.sent_at + min(_SPARE_AFTER, settings.start_timeout * 2 / 3))
            connection = probe.link.connection
            if not (connection.closed or probe.pending.outcome) and connection.transport.has_read_all():
                result = await self._try(structs.replace(attempt, new_process=True), beside=True)
                if isinstance(result, _Success):
                    results.append(result)
                    nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(try_spare)
            results.append(await self._try(attempt))
            nursery.cancel_scope.cancel()
        return results[0]

    async def _try(self, attempt: Attempt, beside: bool = False) -> _Success | FailedAttempt:
        try:
            link = await (self._new_link(attempt) if beside else self._connect(attempt))
        except BridgeError as cause:
            return FailedAttempt(attempt, cause, was_sent=False)
        self._attempt, reused = attempt, link.attempts > 0
        link.attempts += 1
        try:
            if attempt.dialect == "modern":
                return self._judge_probe(attempt, link, await self._probe(attempt, link), reused)
            return await self._initialize(attempt, link, reused)
        except BridgeError as cause:
            return FailedAttempt(attempt, link.connection.closed or cause, reused=reused)

    async def _first_reply(self, connection: Connection, pending: PendingRequest) -> Reply:
        # A stray error may be the late reply to a probe.
        is_ambiguous = self._silent and self._silent.link.connection is connection
        connection.takes_stray_errors = None if is_ambiguous else pending.id
        try:
            return await pending.reply()
        finally:
            connection.takes_stray_errors = None

    async def _probe(self, attempt: Attempt, link: Link) -> Reply:
        connection, settings, eras = link.connection, self._context.settings, self._context.eras
        connection.transport.stderr_filter = self._noise.admits
        sent_at = trio.current_time()
        pending = connection.start("server/discover", fields(_meta=own_meta(attempt.revision)))
        # Once `initialize` has been refused, or if it may not be sent, there is nothing else to try.
        may_give_up = len(self._ladder.dialects) > 1 and not self._ladder.failures
        wait = min(_PROBE_WAIT + 2 * eras.slowest_probe, settings.start_timeout / 2)
        with trio.move_on_after(wait if may_give_up else settings.start_timeout):
            if not (reply := await self._first_reply(connection, pending)).failed:
                eras.note_probe_time(trio.current_time() - sent_at)
            return reply
        self._silent = _SilentProbe(attempt, link, pending, sent_at)
        reason: Reason = "start_failed" if connection.transport.may_stay_silent else "timeout"
        raise settings.error(reason, "The server did not answer server/discover.", may_have_run=False)

    def _judge_probe(
        self, attempt: Attempt, link: Link, reply: Reply, reused: bool = False
    ) -> _Success | FailedAttempt:
        versions, settings = listed_versions(reply), self._context.settings
        if not reply.failed and (revision := newest_modern(versions)):
            description = from_discover(revision, reply.body, settings.name)
            return _Success(attempt, link, description, bool(LEGACY.keys() & set(versions)))
        if versions and not LEGACY.keys() & set(versions) and not newest_modern(versions):
            text = f"The server speaks only {', '.join(versions)[:200]}, which the bridge does not."
        else:
            text = (
                f"The server refused server/discover: {self._said(reply) or 'it lists no modern revision.'}"
            )
        return FailedAttempt(attempt, self._failure(text), reply, reused)

    async def _late_result(self) -> _Success | FailedAttempt:
        """Wait for the reply to the probe that was silent."""
        probe = self._silent
        assert probe
        try:
            reply = await probe.pending.reply()
        except BridgeError as cause:
            self._silent = None
            return FailedAttempt(probe.attempt, cause)
        self._silent = None
        if isinstance(result := self._judge_probe(probe.attempt, probe.link, reply), _Success):
            self._context.eras.note_late_probe(trio.current_time() - probe.sent_at)
        return result

    async def _initialize(self, attempt: Attempt, link: Link, reused: bool) -> _Success | FailedAttempt:
        settings, connection, offered = self._context.settings, link.connection, self._ladder.capabilities
        if attempt.capabilities == "plain":
            offered = plainer(offered, attempt.revision)
        params = fields(protocolVersion=attempt.revision.name, capabilities=offered, clientInfo=self._info)
        pending = connection.start("initialize", params)
        with self._noise.until_crash() as wait:
            reply = await self._first_reply(connection, pending)
        if wait.cancelled_caught:
            text = "The server crashed at server/discover."
            connection.close(cause := settings.error("server_exited", text, may_have_run=False))
            raise cause
        name = read(reply.body, "protocolVersion", str) or ""
        if reply.failed or (revision := LEGACY.get(DRAFTS.get(name, name))) is None:
            text = f"The server answered initialize with revision {name[:40]!r}."
            text = f"The server refused initialize: {self._said(reply)}" if reply.failed else text
            return FailedAttempt(attempt, self._failure(text), reply, reused)
        if self._silent and not self._prefers_legacy and (modern := await self._modern_after_all(link)):
            return modern
        await connection.begin(name, Notification("notifications/initialized"))
        if connection.closed:
            raise connection.closed
        return _Success(attempt, link, from_initialize(revision, reply.body, settings.name))

    async def _modern_after_all(self, initialized: Link) -> _Success | None:
        """The late probe's success, if the server has accepted that as well as `initialize`."""
        late = None
        with trio.move_on_after(_OUT_OF_ORDER):
            late = await self._late_result()
        if not isinstance(late, _Success):
            return None
        if late.link is not initialized:
            return late
        # One process has had both requests. Some SDKs then keep to the first one's era, and some to the last.
        with suppress(BridgeError), trio.move_on_after(_PROBE_WAIT):
            params = fields(_meta=own_meta(late.description.revision))
            if not (await initialized.connection.request("server/discover", params)).failed:
                return late
        return None

    def _failure(self, text: str) -> BridgeError:
        return self._context.settings.error("start_failed", text, may_have_run=False)

    def _said(self, reply: Reply) -> str:
        return self._context.settings.redact(read(reply.body, "message", str) or "")[:200]

    # Connections

    async def _connect(self, attempt: Attempt) -> Link:
        for link in list(self._links):
            connection = link.connection
            if connection.transport.runs_server and not (connection.closed or attempt.new_process):
                return link  # one process can have several attempts, and another may take long to start
            if connection.transport.runs_server or not (self._silent and self._silent.link is link):
                self._drop(link)
                await link.ended.wait()
        return await self._new_link(attempt)

    async def _new_link(self, attempt: Attempt) -> Link:
        if self._aborted:
            raise self._aborted
        transport = self._context.connector.new_transport(attempt.dialect, self.key.caller)
        self._links.append(link := Link(self._context, transport, self._nursery))
        link.serve(self.key.profile, self.client_session)
        await self._nursery.start(link.run)
        return link

    def _drop(self, link: Link) -> None:
        link.drop()
        self._links.remove(link)
        self._noise.forget_crash()
        if self._silent and self._silent.link is link:
            self._silent = None
