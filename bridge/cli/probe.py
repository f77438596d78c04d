"""Starting or reaching a server just to see what it offers. No tool is called."""

from collections.abc import Awaitable, Callable, Iterable, Mapping

import trio
from msgspec import Struct, structs

from bridge.cli.sign_in.own import own_sign_ins, with_own_sign_in
from bridge.cli.terminal import progress
from bridge.core.errors import BridgeError
from bridge.core.interface import ANONYMOUS, SILENT, Call, Client, Upstream
from bridge.core.settings import ServerSettings
from bridge.core.state_dir import load_secrets
from bridge.core.tokens import Sealer
from bridge.oauth.errors import OAuthError
from bridge.protocol.capabilities import ServerDescription, profile_of
from bridge.protocol.envelope import BRIDGE_INFO
from bridge.protocol.jsonrpc import METHOD_NOT_FOUND, ProtocolError
from bridge.protocol.raw_json import Fields, as_object, fields, raw, read
from bridge.protocol.revisions import LISTS, NEWEST_MODERN
from bridge.routing.generation import Generation
from bridge.routing.process_context import ProcessContext
from bridge.routing.registry import why_unusable
from bridge.telemetry import logs
from bridge.telemetry.usage_store import UsageStore
from bridge.upstream.transports.reaper import Reaper

_MAX_PAGES = 1000
# Servers list more tools for a client that can do more.
_CAPABILITIES = raw({"elicitation": {"form": {}, "url": {}}, "sampling": {}})
_CLIENT = Client(
    ANONYMOUS, profile_of(as_object(_CAPABILITIES) or {}), NEWEST_MODERN, _CAPABILITIES, BRIDGE_INFO
)
_OTHER_ERA_WAIT = 5  # seconds, on top of a start
_AT_ONCE = 4  # servers that are probed at once; more would slow each other's starts
_REMINDER = 5  # seconds between reports of the servers that are still starting


class ProbeResult(Struct):
    """What was learned of one server, or why nothing was."""

    description: ServerDescription | None = None
    transport: str | None = None
    both: bool = False  # it speaks both eras
    start_seconds: float | None = None
    lists: dict[str, list[Fields]] = {}  # by method
    failure: str | None = None
    wants_token: bool = False  # it answered, but only a client's own token would get further
    wants_sign_in: bool = False  # it answered, and only a user's sign-in would get further
    is_signed_in: bool = False  # it was shown the user's own sign-in
    needs_own_key: bool = False  # it worked only with a caller's own `env` or `headers`
    stderr: str = ""


Probe = Callable[[ServerSettings, ProcessContext, Iterable[str]], Awaitable[ProbeResult]]


async def probe(settings: ServerSettings, process: ProcessContext, methods: Iterable[str]) -> ProbeResult:
    found = ProbeResult(failure=why_unusable(settings))
    if found.failure:
        return found
    generation, is_refused = Generation(settings, process, UsageStore(None)), False
    account = generation.accounts and generation.accounts.of(ANONYMOUS)
    found.is_signed_in = bool(account and account.tokens)
    async with trio.open_nursery() as nursery:
        await nursery.start(generation.run)
        try:
            await _inspect(generation, found, methods)
        except ProtocolError as cause:
            found.wants_token = cause.reply.challenge is not None
            found.failure = None if found.wants_token else settings.redact(str(cause))
            is_refused = isinstance(cause, BridgeError) and cause.reason in (
                "upstream_auth",
                "sign_in_required",
            )
            if account and account.refusal:  # its advice to sign in is right only if the server offers that
                found.failure = account.refusal
            found.stderr = generation.upstream.stderr_tail
        generation.stop("The probe is over.")
    if is_refused and with_own_sign_in(settings).sign_in:
        await _look_for_sign_in(settings, found)
    return found


async def _look_for_sign_in(settings: ServerSettings, found: ProbeResult) -> None:
    """Tell a server that wants a sign-in from one that wants a key, and from one whose metadata is wrong."""
    from bridge.cli.sign_in.detection import issuer_of  # it needs an HTTP client

    try:
        issuer = await issuer_of(settings)
    except OAuthError as cause:
        found.failure = settings.redact(f"It wants credentials, and a sign-in would fail. {cause}")
    else:
        found.wants_sign_in = issuer is not None
        if issuer:
            found.failure = settings.redact(f"It wants a sign-in, at {issuer}.")


async def probe_both_eras(
    settings: ServerSettings, process: ProcessContext, methods: Iterable[str]
) -> ProbeResult:
    """As `probe`, and then open a legacy session with a server that has proved modern."""
    found = await probe(settings, process, methods)
    if found.description and found.description.era == "modern" and settings.finds_era and not found.both:
        wait = min(settings.start_timeout, _OTHER_ERA_WAIT + 2 * (found.start_seconds or 0))
        as_legacy = structs.replace(settings, era="legacy", start_timeout=wait)
        found.both = (await probe(as_legacy, process, ())).description is not None
    return found


async def _inspect(generation: Generation, found: ProbeResult, methods: Iterable[str]) -> None:
    began, settings = trio.current_time(), generation.settings
    found.description = await generation.upstream.describe(_CLIENT)
    found.start_seconds = round(trio.current_time() - began, 2)
    found.both = generation.both
    found.transport = generation.connector.name_of(generation.context.eras.dialects(found.description.era)[0])
    for method in methods:
        with trio.move_on_after(settings.start_timeout) as timeout:
            offered = found.description.offers(method.partition("/")[0])
            pages = await read_pages(generation.upstream, settings, _CLIENT, method) if offered else []
            found.lists[method] = entries_in(pages, method)
        if timeout.cancelled_caught:
            raise not_listed_in_time(settings, method)


async def read_pages(
    upstream: Upstream, settings: ServerSettings, client: Client, method: str
) -> list[Fields]:
    """Every page of a list. There are none if the server lacks the method. Raises `ProtocolError`."""
    pages: list[Fields] = []
    params: Fields = {}
    for _ in range(_MAX_PAGES):
        page = (await upstream.call(Call(client, method, params), SILENT)).reply
        if page.code == METHOD_NOT_FOUND:
            return pages
        if page.failed:
            said = settings.redact(read(page.body, "message", str) or "")
            text = f"The server refused {method}: {said[:200]}"
            raise settings.error("upstream_error", text, may_have_run=False)
        pages.append(page.body)
        if (cursor := read(page.body, "nextCursor", str)) is None:
            return pages
        params = fields(cursor=cursor)
    raise settings.error("bad_response", f"{method} went on for over {_MAX_PAGES} pages.", may_have_run=True)


def entries_in(pages: list[Fields], method: str) -> list[Fields]:
    return [entry for page in pages for entry in read(page, LISTS[method], list[Fields]) or []]


def not_listed_in_time(settings: ServerSettings, method: str) -> BridgeError:
    text = f"The server did not answer {method} within start_timeout."
    return settings.error("timeout", text, may_have_run=True)


def probe_all(
    servers: Mapping[str, ServerSettings], methods: Iterable[str], how: Probe = probe
) -> dict[str, ProbeResult]:
    """Probe several servers, a few at a time, and report the progress on stderr."""
    logs.configure("critical")
    # It has no state directory, so that it neither uses nor changes what a running daemon has learned.
    # A server with `sign_in` is shown the user's own, from `login --url`, if there is one.
    process = ProcessContext(None, Sealer(load_secrets(None, None)), Reaper(), sign_ins=own_sign_ins(None))
    found: dict[str, ProbeResult] = {}
    starting: list[str] = []

    async def one(name: str, turns: trio.CapacityLimiter) -> None:
        async with turns:
            progress(f"{name}: {'starting' if servers[name].command else 'connecting'}")
            starting.append(name)
            found[name] = await how(servers[name], process, methods)
            starting.remove(name)
            progress(f"{name}: {'failed' if found[name].failure else 'ok'} ({len(found)} of {len(servers)})")

    async def remind() -> None:
        while True:
            await trio.sleep(_REMINDER)
            progress(f"waiting for {', '.join(starting)}")

    async def every() -> None:
        turns = trio.CapacityLimiter(_AT_ONCE)
        async with trio.open_nursery() as outer:
            outer.start_soon(remind)
            async with trio.open_nursery() as nursery:
                for name in servers:
                    nursery.start_soon(one, name, turns)
            outer.cancel_scope.cancel()

    try:
        trio.run(every)
    finally:
        process.reaper.close()
    return {name: found[name] for name in servers}
