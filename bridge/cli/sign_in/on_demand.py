"""The middleware that signs the user in when a server asks for it, and then sends the request again.

Theory of operation
-------------------

It sits above the pools, so the time that the user takes counts against no timeout of a call or of a start.
Only a request that the server refused before running it is sent again.

A client may launch many copies at once. The one that gets a lock opens the browser, and the others wait. All
of them watch the store, so a `login` in a terminal serves as well. The sign-in runs in a task of its own,
since the user may still be typing when the request that caused it is cancelled.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

import trio

from bridge.cli.sign_in import browser
from bridge.core.concurrency import Backoff, log_exceptions
from bridge.core.errors import BridgeError
from bridge.core.interface import (
    SILENT,
    Call,
    CallPeer,
    Client,
    Outcome,
    Sink,
    Subscription,
    Upstream,
    Wrapper,
)
from bridge.oauth.account import UserAccount
from bridge.oauth.errors import NoSignInOffered, OAuthError, SignInIncomplete
from bridge.oauth.login import find_issuer, take_step
from bridge.oauth.records import FailedSignIn
from bridge.oauth.steps import SIGN_IN_TIMEOUT
from bridge.oauth.store import POLL
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.notifications import Filter

T = TypeVar("T")

_MAX_SIGN_INS = 3  # for one request, of which all but the first add scopes or follow a new issuer
_PAUSES = (10, 600)  # seconds, the first and the longest, before the browser opens again after a failure


class SignInOnDemand(Wrapper):
    """Turns `sign_in_required` into a sign-in in the browser."""

    def __init__(self, inner: Upstream, account: UserAccount, nursery: trio.Nursery) -> None:
        super().__init__(inner)
        self._account = account
        self._nursery = nursery
        self._running: trio.Event | None = None  # is set when the sign-in ends
        self._failure: BridgeError | None = None
        self._pause = Backoff(*_PAUSES)

    async def describe(self, client: Client, peer: CallPeer = SILENT) -> ServerDescription:
        return await self._signed_in(partial(self.inner.describe, client, peer))

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        return await self._signed_in(partial(self.inner.call, call, peer))

    async def open_handle(self, call: Call, peer: CallPeer) -> Outcome:
        return await self._signed_in(partial(self.inner.open_handle, call, peer))

    @asynccontextmanager
    async def listen(self, client: Client, wanted: Filter, sink: Sink) -> AsyncIterator[Subscription]:
        async with AsyncExitStack() as stack:
            yield await self._signed_in(
                lambda: stack.enter_async_context(self.inner.listen(client, wanted, sink))
            )

    async def _signed_in(self, send: Callable[[], Awaitable[T]]) -> T:
        account, began, sign_ins = self._account, time.time(), 0
        while True:
            used = _latest(account)
            try:
                result = await send()
            except BridgeError as cause:
                if cause.reason != "sign_in_required" or cause.may_have_run:
                    raise
                refusal = str(cause)
            else:
                if sign_ins:
                    self._pause.reset()
                return result
            if _latest(account) not in (None, used) and sign_ins < _MAX_SIGN_INS:
                sign_ins += 1
                continue  # someone has signed in since it was sent
            if not self._pause.remaining:
                self._failure = None
                if sign_ins == _MAX_SIGN_INS or (sign_ins and not await _would_differ(account)):
                    text = f"The server goes on refusing, though you have signed in. {refusal}"
                    self._fail(account.settings.error("upstream_auth", text, may_have_run=False))
            if not self._failure:
                if self._running is None:
                    self._running = trio.Event()
                    self._nursery.start_soon(self._sign_in, account, used, began, self._running)
                await self._running.wait()
            if self._failure:
                raise self._failure.as_not_run()
            sign_ins += 1

    def _fail(self, cause: BridgeError) -> None:
        if not self._failure:  # several requests may find out together
            self._failure = cause
            self._pause.fail()

    async def _sign_in(
        self, account: UserAccount, stale: str | None, began: float, ended: trio.Event
    ) -> None:
        failure: BridgeError | None = account.settings.internal_error()
        with log_exceptions("a sign-in"):
            failed = await _until_signed_in(account, stale, began)
            failure = _error_for(account, failed) if failed else None
        if failure:
            account.log.warning("a sign-in failed", why=str(failure))
            self._fail(failure)
        self._running = None
        ended.set()


def _latest(account: UserAccount) -> str | None:
    """What tells the account's present sign-in from every other."""
    return sign_in.id if (sign_in := account.sign_in) and sign_in.tokens else None


async def _would_differ(account: UserAccount) -> bool:
    """Whether another sign-in would ask for more than the one just made, or ask another issuer."""
    if (sign_in := account.sign_in) is None or sign_in.wants_more:
        return True
    try:
        return (await find_issuer(account, account.challenge)).metadata.issuer != sign_in.issuer
    except OAuthError:
        return False


def _error_for(account: UserAccount, failed: FailedSignIn) -> BridgeError:
    why = account.settings.redact(failed.why)
    if failed.is_incomplete:
        return account.required(why)
    return account.settings.error("upstream_auth", why, may_have_run=False)


async def _until_signed_in(account: UserAccount, stale: str | None, began: float) -> FailedSignIn | None:
    """Wait for a sign-in other than `stale`, be it this process's or another's."""
    store, key, failed = account.store, f"browser {account.key}", None

    def is_done() -> bool:
        return _latest(account) not in (None, stale)

    async def watch() -> None:
        while not is_done():  # noqa: ASYNC110 (another process may make it)
            await trio.sleep(4 * POLL)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        try:
            async with store.lock(key, SIGN_IN_TIMEOUT + 60):
                failed = store.read(key, FailedSignIn)
                if not is_done() and not (failed and began <= failed.at <= time.time()):
                    failed = await _in_browser(account)
                    await store.write(key, failed)
        except OAuthError as cause:
            failed = FailedSignIn(time.time(), str(cause), is_incomplete=True)
        nursery.cancel_scope.cancel()
    return None if is_done() else failed


async def _in_browser(account: UserAccount) -> FailedSignIn | None:
    try:
        await browser.sign_in(partial(take_step, account))
    except NoSignInOffered:
        return FailedSignIn(time.time(), account.refusal, is_incomplete=False)
    except SignInIncomplete as cause:
        return FailedSignIn(time.time(), str(cause), is_incomplete=True)
    except OAuthError as cause:
        return FailedSignIn(
            time.time(),
            f"The server wants credentials, and the bridge could not sign in. {cause}",
            is_incomplete=False,
        )
    return None
