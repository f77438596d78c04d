"""HTTP exchanges with one server's URL."""

import ssl
import urllib.request
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

import httpx2
import trio

from bridge import __version__
from bridge.core.addresses import is_loopback
from bridge.core.errors import BridgeError
from bridge.core.settings import ServerSettings
from bridge.protocol.framing import Accumulator, Event, EventReader
from bridge.upstream.transport import Rejected

_MAX_IDLE = 32
_MAX_REDIRECTS = 5
# A POST on a connection that the server is just closing cannot be repeated. Most close after 5 s.
_LIMITS = httpx2.Limits(max_connections=1, keepalive_expiry=4)
_TIMEOUTS = {"timeout": {"connect": 15.0}}  # and none for reading: a stream may be silent for hours


def shown(url: httpx2.URL) -> str:
    """A URL without the parts that may hold credentials."""
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))


def same_origin(one: httpx2.URL, other: httpx2.URL) -> bool:
    return (one.scheme, one.host, one.port) == (other.scheme, other.host, other.port)


def is_event_stream(response: httpx2.Response) -> bool:
    kind: str = response.headers.get("content-type", "")
    return response.status_code == 200 and kind.lower().startswith("text/event-stream")


class HttpClient:
    """Keeps idle connections on a stack. httpx2's pool scans all of its connections for every request,
    which is slow beside thousands of open streams, so each connection has a pool to itself."""

    def __init__(self, settings: ServerSettings) -> None:
        assert settings.url
        self._settings = settings
        self._socket = None
        if settings.url.startswith("unix:"):
            self._socket, _, path = settings.url.removeprefix("unix:").partition(":")
            self.url = httpx2.URL(f"http://localhost{path}")
        else:
            self.url = httpx2.URL(settings.url)
        url = self.url
        self._headers = {"user-agent": f"mcp-bridge/{__version__}"}
        self._headers |= {name.lower(): value for name, value in settings.headers.items()}
        self._idle: list[httpx2.AsyncHTTPTransport] = []
        self._tls = (
            ssl.create_default_context(cafile=settings.ca_file)
            if settings.ca_file
            else httpx2.create_ssl_context()
        )
        direct = is_loopback(url.host) or urllib.request.proxy_bypass(url.host)
        self._proxy = None if direct else urllib.request.getproxies().get(url.scheme)

    @asynccontextmanager
    async def exchange(
        self, method: str, headers: dict[str, str], body: bytes | None = None, to: httpx2.URL | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Send a request, and yield its response unread. Failures are raised as `BridgeError`."""
        link = self._idle.pop() if self._idle else self._new_link()
        response = None
        try:
            url = to or self.url
            for _ in range(_MAX_REDIRECTS):
                request = httpx2.Request(
                    method, url, headers=self._headers | headers, content=body, extensions=_TIMEOUTS
                )
                response = await link.handle_async_request(request)
                if not response.has_redirect_location:
                    break
                await response.aclose()
                url = self._follow(url, response)
            assert response
            if to is None and not response.has_redirect_location:
                self.url = url
            yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as cause:
            text = f"Could not connect to {shown(self.url)}: {str(cause) or 'timed out'}."
            raise self._settings.error("unreachable", "not_run", text) from None
        except (httpx2.RequestError, httpx2.InvalidURL, ssl.SSLError) as cause:
            text = f"The connection to the server broke ({type(cause).__name__})."
            raise self._settings.error("interrupted", "unknown", text) from None
        finally:
            with trio.move_on_after(1, shield=True):
                if response is not None:
                    await response.aclose()
                if len(self._idle) < _MAX_IDLE:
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
        text = f"The server redirects to {shown(target)}. If that is right, make it the server's url."
        raise self._settings.error("unreachable", "not_run", text)

    def refusal(self, response: httpx2.Response) -> BridgeError:
        """The error for a response that holds no reply."""
        status = response.status_code
        if status in (401, 403):
            text = f"The server refused the bridge's credentials (HTTP {status}). Check its headers setting."
            return self._settings.error("upstream_auth", "not_run", text)
        if response.is_success:
            text = f"The server answered HTTP {status} without a reply to the request."
            return Rejected(self._settings.name, "bad_response", "unknown", text)
        text = f"The server answered HTTP {status}."
        if status < 500 and status not in (408, 429):
            return Rejected(self._settings.name, "upstream_error", "not_run", text)
        return self._settings.error("upstream_error", "not_run" if status < 500 else "unknown", text)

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
