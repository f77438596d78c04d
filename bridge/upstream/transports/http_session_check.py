"""Finding out whether a legacy server has forgotten a session, when its response does not plainly say so.

The specification wants 404 for an unknown session id. Real servers also answer 401 (rmcp, and npm's mcp-proxy
with authentication), 400, 403, 410, 500 or 503. Each of those can also be about the credentials, the one
request or the whole server. A session that is dropped by mistake loses its state, so the bridge experiments:
the session is lost if the server refuses its `ping`, but not the same `ping` outside that session.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import httpx2
import trio

from bridge.core.concurrency import SingleFlight
from bridge.core.errors import BridgeError
from bridge.protocol import jsonrpc
from bridge.protocol.era_detection import error_in, is_same_refusal, refuses_legacy_session, words_of
from bridge.protocol.jsonrpc import Request
from bridge.upstream.transports.http_client import CHECK_TIMEOUT, SESSION_ID, HttpClient

_PING = Request("check", "ping")
# A server gives these instead of running a request. A 5xx may come from a gateway, after the request has run.
_BEFORE_RUNNING = (401, 403, 410)
_BAD_REQUEST = (400, 422)  # which some servers also give for a tool that has run and failed
_IN_USE = (409, 423)  # the session is there, and busy


class Loss(NamedTuple):
    """The response with which a server refuses every request of a session that it has forgotten."""

    status: int
    body: bytes

    def refused(self, request: Request, body: bytes) -> bool:
        """Whether a request that got this status, with `body`, certainly did not run.

        It must have got the same words as the `ping`. Other words may be those of a tool that ran, failed
        and took its session with it.
        """
        if self.status in _BEFORE_RUNNING:
            return is_same_refusal(request, body, self.body)
        return self.status in _BAD_REQUEST and words_of(body) == words_of(self.body)


class SessionCheck:
    """Runs the experiments for one session. Requests that fail together share one."""

    def __init__(self, client: HttpClient, headers: dict[str, str], initialize: Request) -> None:
        self._client = client
        self._headers = headers  # the session's own, which its transport keeps up to date
        self._initialize = initialize
        self._running: SingleFlight[bool] = SingleFlight()
        self._losses: dict[int, Loss] = {}
        self._posts: set[int] = set()  # the requests whose responses have not ended

    @contextmanager
    def posting(self, id: int) -> Iterator[None]:
        """Be inside from sending a request to the end of its response."""
        self._posts.add(id)
        try:
            yield
        finally:
            self._posts.remove(id)

    async def ping(self) -> tuple[int, bytes]:
        return await ping(self._client, self._headers)

    async def loss(self, status: int) -> Loss | None:
        """The proof that `status` is this server's way to say that it has forgotten the session, if it is."""
        if status not in self._losses:
            await self._running.share(status, partial(self._experiment, status))
        return self._losses.get(status)

    async def _experiment(self, status: int) -> bool:
        with suppress(BridgeError), trio.move_on_after(CHECK_TIMEOUT):
            found, body = await self.ping()
            # Whatever the status, words that would settle it under 400 settle it.
            if found == status and (refuses_legacy_session(400, body, True) or await self._is_alone(status)):
                self._losses[status] = Loss(status, body)
        return status in self._losses

    async def _is_alone(self, status: int) -> bool:
        """Whether only this session gets `status`."""
        if status in _IN_USE:
            return False
        newcomer, earlier = self._client.without_cookies(), set(self._posts)
        headers = {name: value for name, value in self._headers.items() if name != SESSION_ID}
        if status == 401:  # credentials that pass without the id are good, and no session is needed to see it
            found, _ = await newcomer.check(_PING, headers)
            if found < 500 and found not in (401, 403, 429):
                return True
        async with newcomer.post(self._initialize, {}, renews=False) as response:
            spare = response.headers.get(SESSION_ID, "")
            if not (response.is_success and spare.isascii()):
                return False
            await newcomer.skip_body(response)
        headers |= {SESSION_ID: spare} if spare else {}
        try:
            if (await ping(newcomer, headers))[0] == status:
                return False
            if earlier & self._posts and status not in _BEFORE_RUNNING:
                return False  # the session is still running a request, and may take only one at a time
            return (await self.ping())[0] == status  # or else the server has only just recovered
        finally:
            with trio.move_on_after(1, shield=True):
                await newcomer.end_session(headers)


async def ping(
    client: HttpClient, headers: dict[str, str], to: httpx2.URL | None = None
) -> tuple[int, bytes]:
    """The status and body that a `ping` gets."""
    status, body = await client.check(_PING, headers, to)
    error = error_in(body)
    # A server that says it has no `ping` has let the request in, whatever the status.
    return (200, b"") if error and error.reply.code == jsonrpc.METHOD_NOT_FOUND else (status, body)
