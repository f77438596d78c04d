"""Refreshing a sign-in, once for all the tasks and processes that share it.

A refresh takes the account's lock, reads the store again, and goes to the issuer only if nobody else has
meanwhile. It then runs to its end and is stored even if its call is cancelled, because the old refresh token
may now be spent.
"""

from typing import Protocol

import trio
from msgspec import structs
from structlog.typing import FilteringBoundLogger

from bridge.core.concurrency import Backoff
from bridge.core.settings import SignInClient
from bridge.oauth import messages
from bridge.oauth.authorization import poster
from bridge.oauth.errors import OAuthError, RequestRefused
from bridge.oauth.fetcher import OAuthFetcher
from bridge.oauth.records import OAuthClient, SignIn, Tokens
from bridge.oauth.store import SignInStore

# The issuer's ways to say that no refresh will ever work again (RFC 6749, 5.2). With other words it might.
_FINAL = (
    *("invalid_grant", "invalid_client", "unauthorized_client", "unsupported_grant_type"),
    *("invalid_scope", "invalid_target"),
)


class _Account(Protocol):
    key: str
    store: SignInStore
    configured: SignInClient
    is_in_daemon: bool
    log: FilteringBoundLogger

    @property
    def fetcher(self) -> OAuthFetcher: ...

    @property
    def sign_in(self) -> SignIn | None: ...

    def client_of(self, sign_in: SignIn) -> OAuthClient: ...


class Refresher:
    """Refreshes one account's tokens, with pauses while that does no good."""

    def __init__(self, account: _Account) -> None:
        self.is_running = False
        self._account = account
        self._pause = Backoff()  # after a refresh that has failed, or that the server has yet to accept
        self._failure: OAuthError | None = None  # of the latest refresh

    def note_accepted(self) -> None:
        self._pause = Backoff()

    async def refresh(self, stale: Tokens, was_refused: bool) -> Tokens | None:
        """The tokens that follow `stale`, which are the same during a pause. Raises `OAuthError`."""
        account, store = self._account, self._account.store
        async with store.lock(account.key):
            sign_in = account.sign_in
            if not (sign_in and sign_in.tokens == stale):
                return sign_in.tokens if sign_in else None
            if self._pause.remaining and self._failure:
                raise self._failure.with_traceback(None)
            if self._pause.remaining and was_refused:
                return stale
            # A daemon can hold new tokens until the disk has room. Any other process may soon take them away.
            is_shared_by_file = not (account.is_in_daemon or store.is_only_in_memory(account.key))
            if is_shared_by_file and not await store.write(account.key, sign_in):
                raise OAuthError(f"New tokens could not be stored in {store.directory}.")
            with trio.CancelScope(shield=True):
                sign_in = await self._ask_issuer(sign_in, stale)
                await store.write(account.key, sign_in)
            if was_refused:
                self._pause.fail()
        return sign_in.tokens

    async def _ask_issuer(self, sign_in: SignIn, stale: Tokens) -> SignIn:
        account = self._account
        form = {"refresh_token": stale.refresh or "", "resource": sign_in.resource}
        post, client = poster(account.fetcher, sign_in.token_endpoint), account.client_of(sign_in)
        self.is_running, self._failure = True, None
        try:
            tokens = await messages.request_tokens(post, client, "refresh_token", form)
        except OAuthError as cause:
            if cause.code == "invalid_client" and client.id == account.configured.client_id:
                # A mistyped secret must not sign everybody out, and no new sign-in would cure it.
                self._failure = OAuthError(f"{cause} Check client_id and client_secret.")
            elif isinstance(cause, RequestRefused) and cause.code in _FINAL:
                account.log.warning("a sign-in has ended", why=str(cause))
                is_known = cause.code == "invalid_grant"
                client = sign_in.client if is_known else structs.replace(sign_in.client, redirect_uri=None)
                return structs.replace(sign_in, tokens=None, client=client)
            self._failure = self._failure or cause
            pause = self._pause.fail()
            account.log.warning("could not refresh a sign-in", why=str(cause), next_attempt_after=pause)
            raise self._failure from None
        finally:
            self.is_running = False
        tokens = structs.replace(tokens, refresh=tokens.refresh or stale.refresh)
        return structs.replace(sign_in, tokens=tokens)
