"""One command's visit to a server: start or reach it, let the command act, and leave nothing running."""

import argparse
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

import trio
from msgspec import structs

from bridge.cli import terminal
from bridge.cli.client.own_server import findings_dir, signing_in
from bridge.cli.client.target import server_from
from bridge.cli.probe import entries_in, not_listed_in_time, read_pages
from bridge.cli.sign_in.own import own_sign_ins
from bridge.core.errors import ConfigError, reason_in, was_not_run
from bridge.core.interface import ANONYMOUS, Call, CallPeer, Client, Outcome, Wrapper
from bridge.core.settings import ServerSettings
from bridge.core.state_dir import load_secrets
from bridge.core.tokens import Sealer
from bridge.protocol.capabilities import FORM, ROOTS, SAMPLING, URL, capabilities_for, profile_of
from bridge.protocol.envelope import BRIDGE_INFO
from bridge.protocol.jsonrpc import ProtocolError, Reply
from bridge.protocol.raw_json import Fields, as_object, member, raw, read
from bridge.protocol.revisions import NEWEST_MODERN
from bridge.routing.generation import Generation
from bridge.routing.process_context import ProcessContext
from bridge.routing.registry import why_unusable
from bridge.telemetry import logs
from bridge.telemetry.usage_store import UsageStore
from bridge.upstream.session import UpstreamSession
from bridge.upstream.transports.reaper import Reaper

_CAPABILITIES = raw(capabilities_for([FORM, URL, SAMPLING, ROOTS]))
# Like a legacy client, this one waits for its result, so the upstream follows a task for it. Yet it knows the
# newest revision, so a running bridge does not count it among the clients that hold up a migration.
CLIENT = Client(
    ANONYMOUS,
    profile_of(as_object(_CAPABILITIES) or {}),
    structs.replace(NEWEST_MODERN, era="legacy"),
    _CAPABILITIES,
    BRIDGE_INFO,
)
_LAST_REQUEST = 0.5  # seconds for a `tasks/cancel` to reach a URL, since closing would drop it
_SLOW_START = 3  # seconds


class _ListDeadline(Wrapper):
    """Bounds the wait for a page of the list. It sits beneath a sign-in, whose time must not count."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation.upstream)
        self._settings = generation.settings

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        if call.method != "tools/list":
            return await self.inner.call(call, peer)
        with trio.move_on_after(self._settings.start_timeout):
            return await self.inner.call(call, peer)
        raise not_listed_in_time(self._settings, call.method)


class Visit:
    """What a command has of its server."""

    def __init__(self, generation: Generation, nursery: trio.Nursery, wants_json: bool) -> None:
        self.settings = generation.settings
        self.upstream = signing_in(_ListDeadline(generation), generation, nursery)
        self.name = self.revision = ""  # as the server gives them when it opens
        self.may_have_task = False
        self._generation = generation
        self._wants_json = wants_json
        self._sessions: list[UpstreamSession] = []

    async def open(self) -> None:
        """Raises `ProtocolError`."""
        if why := why_unusable(self.settings):
            raise self.settings.error("start_failed", why, may_have_run=False)
        server = await self.upstream.describe(CLIENT)
        info = as_object(server.info) or {}
        self.name = f"{read(info, 'name', str)} {read(info, 'version', str)}"[:200].strip()
        self.revision = server.revision.name
        self.note_sessions()

    def note_sessions(self) -> None:
        """Keep hold of the open sessions, so that the stderr of one that exits can still be shown."""
        self._sessions = self._generation.upstream.sessions

    async def tools(self) -> list[Fields]:
        """The definitions of all the server's tools, withheld or not. Raises `ProtocolError`."""
        pages = await read_pages(self.upstream, self.settings, CLIENT, "tools/list")
        for page in pages:
            for absent in read(member(page, "_meta"), "mcp-bridge/leftOut", list[Fields]) or []:
                name, why = (read(absent, key, str) for key in ("server", "message"))
                self.remark(f"The group's list leaves out {name}: {why}")
        return entries_in(pages, "tools/list")

    def admits(self, tool: str) -> bool:
        return self.settings.filters.admits(ANONYMOUS.name, tool)

    def remark(self, text: str) -> None:
        terminal.remark(self.settings.redact(text))

    def report(self, error: Reply) -> None:
        """Show a JSON-RPC error, be it the server's or the bridge's."""
        if self._wants_json:
            print(self.settings.redact(terminal.as_json({"error": error.body})), flush=True)
        text, stderr = read(error.body, "message", str) or "", ""
        data, reason = member(error.body, "data"), reason_in(error)
        if reason is None or "outcome" not in data:
            text = f"The server answered with error {error.code}: {text}"
            if "data" in error.body:
                text += f"\n{terminal.as_json(error.body['data'])}"
        elif not self._sessions or was_not_run(error):
            stderr = self._generation.upstream.stderr_tail
        else:
            stderr = self._sessions[-1].connection.transport.stderr_tail()
        lines = [terminal.prose(f"mcp-bridge: {self.settings.redact(text)}"), *terminal.tail(stderr)]
        terminal.progress("\n".join(lines))


Act = Callable[[Visit], Awaitable[int]]


def run(arguments: argparse.Namespace, act: Act) -> int:
    """Have `act` use the server that the flags name, and return the exit status. Raises `ConfigError`."""
    settings = server_from(arguments)
    logs.configure("info" if arguments.verbose else "critical")
    # It has no state directory, so that it neither uses nor changes what a daemon has learned.
    process = ProcessContext(
        None,
        Sealer(load_secrets(None, None)),
        Reaper(),
        sign_ins=own_sign_ins(arguments.state_dir),
        findings_dir=findings_dir(settings),
    )
    try:
        ending = trio.run(_visit, settings, process, act, arguments.json)
    finally:
        process.reaper.close()
    if isinstance(ending, ConfigError):
        raise ending
    return ending


async def _visit(
    settings: ServerSettings, process: ProcessContext, act: Act, wants_json: bool
) -> int | ConfigError:
    ending: int | ConfigError = 1
    generation, acting = Generation(settings, process, UsageStore(None)), trio.CancelScope()

    async def stop_at_signal(signals: AsyncIterator[int]) -> None:
        nonlocal ending
        async for number in signals:
            ending = 128 + number
            acting.cancel()  # which cancels a call at the server

    async def remind(visit: Visit) -> None:
        await trio.sleep(_SLOW_START)
        if settings.command and sys.stderr.isatty() and not (visit.revision or generation.upstream.stopping):
            visit.remark("Waiting for the server to start.")

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(generation.run)
            nursery.start_soon(stop_at_signal, signals)
            visit = Visit(generation, nursery, wants_json)
            nursery.start_soon(remind, visit)
            with acting:
                try:
                    await visit.open()
                    ending = await act(visit)
                except ProtocolError as cause:
                    visit.report(cause.reply)
                except ConfigError as error:
                    ending = error
            if ending != 0 and settings.url and visit.may_have_task:
                await trio.sleep(_LAST_REQUEST)
            generation.stop("The command is over.")
            await generation.stopped.wait()
            nursery.cancel_scope.cancel()
    return ending
