"""HTTP exchanges with one server's URL."""

import copy
import functools
import re
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress

import httpx2
import socksio
import trio

from bridge import __version__
from bridge.core import limits
from bridge.core.errors import BridgeError
from bridge.core.fetch import trusting
from bridge.core.interface import ANONYMOUS
from bridge.core.memory import Account, Reservation
from bridge.core.net import split_socket
from bridge.core.proxies import UnusableProxy, proxy_for
from bridge.oauth.account import UserAccount
from bridge.oauth.client_credentials import ClientCredentialsGrant
from bridge.protocol import jsonrpc
from bridge.protocol.framing import Accumulator, Event, EventReader
from bridge.protocol.jsonrpc import HttpResponse, Message, Request
from bridge.upstream.transports.base import TransportContext
from bridge.upstream.transports.http_cookies import SessionCookies
from bridge.upstream.transports.http_credentials import TokenSource, UserAccounts
from bridge.upstream.transports.http_link import connect, new_link
from bridge.upstream.transports.http_redirects import is_respelling, next_step
from bridge.upstream.transports.http_refusal import (
    ABOUT_CREDENTIALS,
    challenge_of,
    details_of,
    media_type,
    refusal,
    relayed,
    shown,
)
from bridge.upstream.transports.inflow import Inflow, Pace, pieces

SESSION_ID = "mcp-session-id"
CHECK_TIMEOUT = 10  # seconds for the requests that find out what a refusal means
STREAM = {"accept": "text/event-stream", "cache-control": "no-store"}

_POST = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
# Without `Accept-Encoding` a server may choose any encoding, and one that compresses may hold events back.
_DEFAULT_HEADERS = {"user-agent": f"mcp-bridge/{__version__}", "accept": "*/*", "accept-encoding": "identity"}
_MAX_REDIRECTS = 20
_LINES_PER_SECOND = 15_000  # for each upstream session. An event has about three
_SKIP_WAIT = 0.25  # seconds for the end of an unwanted body, which lets its connection be used again
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, socksio.SOCKSError)


OnWaited = Callable[[float], None]  # is told of the seconds for which a response is left unread


def _ignore(_: float) -> None:
    pass


def _cost_of(chunk: bytes) -> int:
    """A tiny chunk counts as a line, since one read of the socket may hold thousands."""
    return int(len(chunk) < 1024)


def _take_each(events: list[Event], take: Callable[[Event], None]) -> None:
    """A function of its own, so that no variable keeps the last event while its stream is silent."""
    for event in events:
        take(event)


def _host_of(url: httpx2.URL) -> str:
    """A URL's `Host` header, which has no IPv6 zone (RFC 6874, 4)."""
    host = url.netloc.decode()
    return re.sub(r"%[^]]*]", "]", host) if host.startswith("[") else host


def is_event_stream(response: httpx2.Response) -> bool:
    has_content = response.is_success and response.status_code != 204
    return has_content and media_type(response) == "text/event-stream"


class _Upload(httpx2.AsyncByteStream):
    """An encoded message, which is let go as soon as it has been sent. Its call may run for long after."""

    def __init__(self, message: Message | None, room: Reservation) -> None:
        self._unsent = [jsonrpc.dump(message)] if message else []
        self.size = len(self._unsent[0]) if message else 0
        self._room = room.set(self.size)

    def __aiter__(self) -> "_Upload":
        return self

    async def __anext__(self) -> bytes:
        if self._unsent:
            return self._unsent.pop()
        self._room.set(0)
        raise StopAsyncIteration


class HttpClient:
    """Makes HTTP requests to one server, for all the upstream sessions of a generation.

    It keeps idle connections on a stack. httpx2's own pool scans all of its connections for every request,
    which is slow beside thousands of open streams.

    Each upstream session works with a copy, which has the same connections and cookies of its own.
    """

    def __init__(self, context: TransportContext) -> None:
        self._settings = settings = context.settings
        assert settings.url
        self._account = Account(context.memory, settings.name, ANONYMOUS)
        self._masked = context.taps.tokens
        self._pace = Pace(_LINES_PER_SECOND)
        self._socket, address = split_socket(settings.url)
        try:
            self.url = url = httpx2.URL(address)
        except httpx2.InvalidURL:
            text = "The server's url is not a valid URL."
            raise settings.error("start_failed", text, may_have_run=False) from None
        self.configured_url = url  # `url` may change, with a redirect
        self.takes_posts = False  # whether the URL has answered a POST as a Streamable HTTP server would
        self.shared = self  # in a session's copy, the original
        self.cookies = SessionCookies(keeps_new=False)  # the original serves all callers
        self._headers = _DEFAULT_HEADERS | settings.headers_for(ANONYMOUS.name)
        self._idle: list[httpx2.AsyncBaseTransport] = []
        try:
            self._proxy = proxy_for(address)
        except UnusableProxy as cause:
            raise settings.error("start_failed", str(cause), may_have_run=False) from None
        self._tls = functools.cache(functools.partial(trusting, settings.ca_file))
        try:
            # Loading the system's certificates takes a fifth of a launch, so a plain URL leaves it for later.
            if url.scheme == "https" or settings.ca_file or settings.oauth or self._proxy:
                self._tls()
        except OSError as cause:
            text = f"Could not load ca_file or $SSL_CERT_FILE: {cause.strerror}."
            raise settings.error("start_failed", text, may_have_run=False) from None
        self._tokens: TokenSource | None = None
        if settings.oauth:
            store = context.sign_ins.store
            self._tokens = ClientCredentialsGrant(settings, settings.oauth, self._tls(), store)
        self._accounts = context.shared(UserAccounts) if settings.sign_in else None

    def for_session(self, account: Account) -> "HttpClient":
        """A copy for one upstream session, with its caller's own credentials if it has any."""
        client, caller = self.without_cookies(), account.caller
        client._account, client._pace = account, Pace(_LINES_PER_SECOND)
        if caller.name in self._settings.per_caller:
            client._headers = _DEFAULT_HEADERS | self._settings.headers_for(caller.name)
        if caller.authorization is not None:
            client._headers = client._headers | {"authorization": caller.authorization}
        if self._accounts:
            client._tokens = self._accounts.of(caller)
        return client

    def refusal(self, response: httpx2.Response, body: bytes = b"") -> BridgeError:
        """The error for a response that holds no reply."""
        settings = self._settings
        error = refusal(settings, response, body)
        if response.status_code == 500 and isinstance(self._tokens, UserAccount):
            return self._tokens.explain_fault(error, response.request.headers.get("authorization"))
        if response.status_code not in ABOUT_CREDENTIALS:
            return error
        if isinstance(self._tokens, UserAccount):
            sent, details = (
                response.request.headers.get("authorization"),
                details_of(settings, response, body),
            )
            error = self._tokens.explain(error, sent, challenge_of(response), details)
        # Where callers bring their own keys, one with a wrong key or with none says nothing of the server.
        error.is_about_caller |= settings.key_holder(self._account.caller.name) is not None
        return error

    def without_cookies(self) -> "HttpClient":
        """A copy that the server has yet to give a cookie."""
        client = copy.copy(self)
        client.cookies = SessionCookies()
        return client

    async def is_listening(self) -> bool:
        """Whether a connection can be made, as far as that can be told without a request."""
        if self._proxy:
            return True
        with suppress(OSError), trio.move_on_after(2):
            async with await connect(self.url, self._socket):
                return True
        return False

    @asynccontextmanager
    async def exchange(
        self,
        method: str,
        headers: dict[str, str],
        message: Message | None = None,
        to: httpx2.URL | None = None,
        renews: bool = True,
    ) -> AsyncIterator[httpx2.Response]:
        """Send a request, and yield its response unread. Failures are raised as `BridgeError`.

        With `renews`, a 401 to a token that the bridge can renew gets one more try, with a new token.
        """
        link = self._idle.pop() if self._idle else new_link(self._tls, self._proxy, self._socket)
        response = None
        url = first_url = to or self.url
        room = self._account.request()
        has_run = False  # a 303 has shown that the POST ran, so nothing that follows is a refusal of it
        try:
            for redirects_left in range(_MAX_REDIRECTS, -1, -1):
                request = await self._request(method, url, headers, _Upload(message, room))
                response = await link.handle_async_request(request)
                response.request = request
                self.cookies.take_from(response)
                if not redirects_left:
                    break
                if self._tokens and await self._tokens.on_response(
                    request.headers.get("authorization"), response.status_code, challenge_of(response), renews
                ):
                    renews = False  # the token had expired or was revoked, and nothing was run
                elif step := next_step(response):
                    if step[0] != method:
                        has_run, message = True, None
                    method, url = step
                else:
                    break
                await response.aclose()
            assert response
            if has_run and not response.is_success:
                raise self.refusal(response).as_maybe_run()
            moved = to is None and url is not first_url and method == "POST"
            if moved and not response.has_redirect_location and is_respelling(first_url, url):
                self.url = self.shared.url = url
            yield response
        except BridgeError as cause:
            if has_run and not cause.may_have_run:
                raise cause.as_maybe_run() from None
            raise
        except _NO_CONNECTION as cause:
            way = f" through the proxy in ${self._proxy.variable}" if self._proxy else ""
            why = str(cause).removesuffix(".") or "timed out"
            text = f"Could not connect to {shown(self._settings, url)}{way}: {why}."
            raise self._settings.error("unreachable", text, may_have_run=has_run) from None
        except (httpx2.RequestError, httpx2.InvalidURL, ssl.SSLError) as cause:
            text = f"The connection to the server broke ({type(cause).__name__})."
            raise self._settings.error("interrupted", text, may_have_run=True) from None
        finally:
            room.release()
            if response is not None and not response.is_closed:
                with trio.move_on_after(1, shield=True):
                    await response.aclose()
            if len(self._idle) < limits.IDLE_SERVER_CONNECTIONS:
                self._idle.append(link)
            else:
                with trio.move_on_after(1, shield=True):
                    await link.aclose()

    async def _request(
        self, method: str, url: httpx2.URL, headers: dict[str, str], body: _Upload
    ) -> httpx2.Request:
        sent = {"host": _host_of(url), **self._headers, **headers}
        if body.size:
            sent["content-length"] = str(body.size)
        else:
            sent.pop("content-type", None)
        if self._tokens and (authorization := await self._tokens.header()):
            sent["authorization"] = authorization
        if "authorization" in sent:
            self._note_token(sent["authorization"])
        request = httpx2.Request(method, url, headers=sent, stream=body)
        self.cookies.add_to(request)
        return request

    def _note_token(self, authorization: str) -> None:
        """Have taps mask a token, and the refresh token that came with it."""
        token = authorization.rpartition(" ")[2][: limits.MASKED_TOKEN_LENGTH]
        account = None if token in self._masked else self._tokens
        if isinstance(account, UserAccount) and (tokens := account.tokens) and tokens.refresh:
            self._masked[tokens.refresh] = None
        self._masked[token] = None

    def post(
        self, message: Message, headers: dict[str, str], to: httpx2.URL | None = None, renews: bool = True
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        return self.exchange("POST", _POST | headers, message, to, renews)

    async def check(
        self, request: Request, headers: dict[str, str], to: httpx2.URL | None = None
    ) -> tuple[int, bytes]:
        """The status and body that a harmless request gets. A stream is no refusal, so it is not read."""
        async with self.post(request, headers, to, renews=False) as response:
            return response.status_code, b"" if is_event_stream(response) else await self.read_body(response)

    async def end_session(self, headers: dict[str, str]) -> None:
        """Tell a legacy server that the session in `headers` is over. It may refuse, in any way."""
        if SESSION_ID not in headers:
            return
        client = self
        if isinstance(account := self._tokens, UserAccount) and not account.is_in_daemon:
            # A client that is done with `stdio` may kill it at any moment, which a refresh might not survive.
            client = copy.copy(self)
            client._tokens = None
            headers = headers | ({"authorization": tokens.header} if (tokens := account.tokens) else {})
        with suppress(BridgeError):
            async with client.exchange("DELETE", headers) as response:
                await self.skip_body(response)

    async def fetch(self, path: str) -> HttpResponse:
        """A document at the server's origin."""
        to = self.url.copy_with(path=path, query=None)
        async with self.exchange("GET", {"accept": "application/json"}, to=to) as response:
            return relayed(response, await self.read_body(response))

    async def read_body(self, response: httpx2.Response, on_waited: OnWaited = _ignore) -> bytes:
        body = Accumulator(self._settings.max_message_bytes)
        with Inflow(self._account, self._pace, on_waited) as inflow:
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    body.add(chunk)
                    if body.size > self._settings.max_message_bytes:
                        break
                    await inflow.wait(_cost_of(chunk), body.held)
        data = body.take()
        if not isinstance(data, bytes):
            raise self._settings.too_large()
        return data

    async def skip_body(self, response: httpx2.Response) -> None:
        """Get past a body that does not matter, even if it is endless or broken."""
        with suppress(httpx2.RequestError), trio.move_on_after(_SKIP_WAIT):
            async with aclosing(response.aiter_raw()) as chunks:
                async for chunk in chunks:
                    await self._pace.take(_cost_of(chunk))

    async def read_events(
        self,
        response: httpx2.Response,
        reader: EventReader,
        take: Callable[[Event], None],
        on_waited: OnWaited,
    ) -> None:
        with Inflow(self._account, self._pace, on_waited) as inflow:
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    reader.limit = self._settings.max_message_bytes  # a reload may have changed it
                    for piece, lines in pieces(chunk):
                        _take_each(reader.feed(piece), take)
                        await inflow.wait(lines or _cost_of(piece), reader.held)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()
