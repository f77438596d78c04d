"""HTTP exchanges with one server's URL."""

import copy
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress

import httpx2
import trio

from bridge import __version__
from bridge.core import limits, net
from bridge.core.errors import BridgeError
from bridge.core.fetch import proxy_for, trusting
from bridge.core.interface import Caller
from bridge.core.limits import Budget, OverBudget
from bridge.core.settings import ServerSettings
from bridge.protocol.framing import Accumulator, Event, EventReader
from bridge.protocol.jsonrpc import HttpResponse
from bridge.upstream.transports.base import Rejected
from bridge.upstream.transports.oauth import ClientCredentialsGrant

_MAX_REDIRECTS = 5
_RELAYED = (b"www-authenticate", b"content-type", b"cache-control", b"retry-after")
# A POST on a connection that the server is just closing cannot be repeated. Most close after 5 s.
_LIMITS = httpx2.Limits(max_connections=1, keepalive_expiry=4)
_TIMEOUTS = {"timeout": {"connect": 15.0}}  # and none for reading: a stream may be silent for hours


def same_origin(one: httpx2.URL, other: httpx2.URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def is_event_stream(response: httpx2.Response) -> bool:
    kind: str = response.headers.get("content-type", "")
    return response.status_code == 200 and kind.lower().startswith("text/event-stream")


def _relayed(response: httpx2.Response, body: bytes) -> HttpResponse:
    headers = ((name.lower(), value) for name, value in response.headers.raw)
    return HttpResponse(response.status_code, tuple(h for h in headers if h[0] in _RELAYED), body)


class HttpClient:
    """Makes HTTP requests to one server, for all the upstream sessions of a generation.

    It keeps idle connections on a stack. httpx2's pool scans all of its connections for every request, which
    is slow beside thousands of open streams, so each connection has a pool to itself.
    """

    def __init__(self, settings: ServerSettings) -> None:
        assert settings.url
        self._settings = settings
        self._socket = None
        address = settings.url
        if address.startswith("unix:"):
            self._socket, _, path = address.removeprefix("unix:").partition(":")
            address = f"http://localhost{path}"
        try:
            self.url = url = httpx2.URL(address)
        except httpx2.InvalidURL:
            text = "The server's url is not a valid URL."
            raise settings.error("start_failed", text, may_have_run=False) from None
        self._headers = {"user-agent": f"mcp-bridge/{__version__}"}
        self._headers |= {name.lower(): value for name, value in settings.headers.items()}
        self._idle: list[httpx2.AsyncHTTPTransport] = []
        self._places = Budget(net.descriptor_limit() // 4, "server")  # clients' sockets need the rest
        try:
            self._tls = trusting(settings.ca_file)
        except OSError as cause:
            text = f"Could not load ca_file or $SSL_CERT_FILE: {cause.strerror}."
            raise settings.error("start_failed", text, may_have_run=False) from None
        self._proxy = proxy_for(url)
        self._grant = settings.oauth and ClientCredentialsGrant(settings, settings.oauth, self._tls)

    def for_caller(self, caller: Caller) -> "HttpClient":
        """The same connections, with the caller's own credentials if it has any to pass on."""
        if caller.authorization is None:
            return self
        client = copy.copy(self)
        client._headers = self._headers | {"authorization": caller.authorization}
        return client

    def take_place(self, caller: Caller) -> None:
        """Count a running request, each of which needs a descriptor. Raises `BridgeError` at the limit."""
        try:
            self._places.take(caller, 1)
        except OverBudget:
            text = "Too many requests to this server are running for the bridge's descriptor limit."
            raise self._settings.error("busy", text, may_have_run=False) from None

    def leave_place(self, caller: Caller) -> None:
        self._places.give_back(caller, 1)

    def shown(self, url: httpx2.URL) -> str:
        """A URL without the parts that may hold credentials."""
        return self._settings.redact(str(url.copy_with(userinfo=b"", query=None, fragment=None)))

    async def is_listening(self) -> bool:
        """Whether a connection can be made, as far as that can be told without a request."""
        if self._proxy:
            return True
        port = self.url.port or (443 if self.url.scheme == "https" else 80)
        with suppress(OSError), trio.move_on_after(2):
            if self._socket:
                stream = await trio.open_unix_socket(self._socket)
            else:
                stream = await trio.open_tcp_stream(self.url.host, port)
            async with stream:
                return True
        return False

    @asynccontextmanager
    async def exchange(
        self, method: str, headers: dict[str, str], body: bytes | None = None, to: httpx2.URL | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Send a request, and yield its response unread. Failures are raised as `BridgeError`."""
        link = self._idle.pop() if self._idle else self._new_link()
        response = None
        try:
            url, grant, renewed = to or self.url, self._grant, False
            for _ in range(_MAX_REDIRECTS):
                sent = self._headers | headers
                if grant:
                    sent["authorization"] = await grant.header()
                request = httpx2.Request(method, url, headers=sent, content=body, extensions=_TIMEOUTS)
                response = await link.handle_async_request(request)
                if grant and response.status_code == 401 and not renewed:
                    renewed = True
                    grant.discard(sent["authorization"])  # revoked early; the request was not run
                elif response.has_redirect_location:
                    url = self._follow(url, response)
                else:
                    break
                await response.aclose()
            assert response
            if to is None and not response.has_redirect_location:
                self.url = url
            yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as cause:
            text = f"Could not connect to {self.shown(self.url)}: {str(cause) or 'timed out'}."
            raise self._settings.error("unreachable", text, may_have_run=False) from None
        except (httpx2.RequestError, httpx2.InvalidURL, ssl.SSLError) as cause:
            text = f"The connection to the server broke ({type(cause).__name__})."
            raise self._settings.error("interrupted", text, may_have_run=True) from None
        finally:
            with trio.move_on_after(1, shield=True):
                if response is not None:
                    await response.aclose()
                if len(self._idle) < limits.IDLE_SERVER_CONNECTIONS:
                    self._idle.append(link)
                else:
                    await link.aclose()

    def _new_link(self) -> httpx2.AsyncHTTPTransport:
        return httpx2.AsyncHTTPTransport(
            verify=self._tls, limits=_LIMITS, proxy=self._proxy, uds=self._socket
        )

    def _follow(self, url: httpx2.URL, response: httpx2.Response) -> httpx2.URL:
        target = url.join(response.headers["location"])
        if same_origin(target, url) and response.status_code in (307, 308):
            return target
        # Following it would hand the server's credentials to someone else, or lose the body.
        text = f"The server redirects to {self.shown(target)}. If that is right, make it the server's url."
        raise self._settings.error("unreachable", text, may_have_run=False)

    def refusal(self, response: httpx2.Response, body: bytes = b"") -> BridgeError:
        """The error for a response that holds no reply."""
        status = response.status_code
        if status in (401, 403) and self._settings.forward_auth:
            text = f"The server refused the client's credentials (HTTP {status})."
            name, challenge = self._settings.name, _relayed(response, body)
            return BridgeError(name, "upstream_auth", text, may_have_run=False, challenge=challenge)
        if status in (401, 403):
            key = "oauth" if self._grant else "headers"
            text = f"The server refused the bridge's credentials (HTTP {status}). Check its {key} setting."
            if not (self._grant or self._settings.headers):
                text = f"The server wants credentials (HTTP {status}). Set its headers or oauth."
            return self._settings.error("upstream_auth", text, may_have_run=False)
        if response.is_success:
            text = f"The server answered HTTP {status} without a reply to the request."
            return Rejected(self._settings.name, "bad_response", text, may_have_run=True)
        text = f"The server answered HTTP {status}."
        if status in (404, 405):
            text += " Check the path of its url, which is often /mcp."
        if status < 500 and status not in (408, 429):
            return Rejected(self._settings.name, "upstream_error", text, may_have_run=False)
        return self._settings.error("upstream_error", text, may_have_run=status >= 500)

    async def fetch(self, path: str) -> HttpResponse:
        """A document at the server's origin."""
        to = self.url.copy_with(path=path, query=None)
        async with self.exchange("GET", {"accept": "application/json"}, to=to) as response:
            return _relayed(response, await self.read_body(response))

    async def read_body(self, response: httpx2.Response) -> bytes:
        body = Accumulator(self._settings.max_message_bytes)
        async with aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                body.add(chunk)
                if body.size > self._settings.max_message_bytes:
                    break
        data = body.take()
        if not isinstance(data, bytes):
            raise self._settings.too_large()
        return data

    async def read_events(
        self, response: httpx2.Response, reader: EventReader, take: Callable[[Event], None]
    ) -> None:
        async with aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                for event in reader.feed(chunk):
                    take(event)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()
