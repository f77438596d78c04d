"""One account's sign-in to one server: the token that its requests carry, and what a refusal means.

Theory of operation
-------------------

The store is the only truth, since other processes may share the account. A refresh takes the account's lock,
reads the store again, and goes to the issuer only if nobody else has meanwhile. It then runs to its end and
is stored even if its call is cancelled, because the old refresh token may now be spent.

A 401 alone never ends a sign-in: some servers also give it for a session that they have forgotten. Only the
issuer's refusal to refresh does.
"""

from contextlib import suppress

import structlog
import trio
from msgspec import structs

from bridge.core.concurrency import Backoff
from bridge.core.errors import BridgeError, Reason
from bridge.core.interface import Caller
from bridge.core.settings import ServerSettings, SignInClient
from bridge.oauth import messages
from bridge.oauth.authorization import poster
from bridge.oauth.challenge import Challenge, lacks_scope, scope_union, scopes_in
from bridge.oauth.context import SignInContext
from bridge.oauth.discovery import is_same_issuer
from bridge.oauth.errors import OAuthError
from bridge.oauth.fetcher import OAuthFetcher, resource_of
from bridge.oauth.records import OAuthClient, SignIn, Tokens

# The issuer's ways to say that no refresh will ever work again (RFC 6749, 5.2). GitHub has a word of its own.
_FINAL = (
    *("invalid_grant", "invalid_client", "unauthorized_client", "unsupported_grant_type", "invalid_scope"),
    *("invalid_target", "invalid_token", "access_denied", "bad_refresh_token"),
)


class UserAccount:
    """Gives a server's requests one account's token, and refreshes it once for all who share it."""

    def __init__(self, settings: ServerSettings, context: SignInContext, caller: Caller) -> None:
        self.settings = settings
        self.store = context.store
        self.configured = settings.sign_in_client or SignInClient()
        self.resource = resource_of(settings.url or "")
        # Neither a server's name nor a URL has a space, so no two accounts have one key.
        owner = f" {settings.name} {settings.sign_in} {caller.name}" if context.is_daemon else ""
        self.key = f"sign-in {self.resource}{owner}"
        self.log = structlog.get_logger().bind(server=settings.name, caller=caller.name or None)
        self.challenge: Challenge | None = None  # the latest that a sign-in could meet
        self.refusal = ""  # what the bridge would have said of it, with no sign-in to offer
        self.is_refused_outright = False  # the latest refusal was of a sign-in that has never been let in
        self._accepted = ("", "")  # the latest `Authorization` that the server has let in, and its sign-in
        self._context = context
        self._caller = caller
        self._is_refreshing = False
        self._pause = Backoff()  # after a refresh that has failed, or that the server has yet to accept
        self._failure: OAuthError | None = None  # of the latest refresh

    @property
    def fetcher(self) -> OAuthFetcher:
        return OAuthFetcher(self.settings, self.settings.headers_for(self._caller.name))

    @property
    def sign_in(self) -> SignIn | None:
        found, issuer = self.store.read(self.key, SignIn), self.configured.issuer
        return found if found and (not issuer or is_same_issuer(issuer, found.issuer)) else None

    @property
    def tokens(self) -> Tokens | None:
        return sign_in.tokens if (sign_in := self.sign_in) else None

    def client_of(self, sign_in: SignIn) -> OAuthClient:
        """A sign-in's client, with today's secret if that is configured."""
        client, configured = sign_in.client, self.configured
        is_configured = client.id == configured.client_id and client.secret and configured.client_secret
        return structs.replace(client, secret=configured.client_secret) if is_configured else client

    def take_proof_of_client(self) -> bool:
        """Whether the next sign-in should keep the registration of the last. This is true only once.

        A server may bind its sessions to the client, so a new one would lose their state. But an issuer that
        has forgotten the old one leaves the user on an error page, of which the bridge never hears. So it is
        kept only if it has worked in this process, and nothing says that it has stopped early.
        """
        sign_in, (_, accepted), self._accepted = self.sign_in, self._accepted, ("", "")
        if not (sign_in and sign_in.id == accepted) or self.configured.client_id:
            return False
        is_step_up = not set(sign_in.wanted_scopes) <= set(sign_in.scopes)
        return is_step_up or sign_in.tokens is None or sign_in.tokens.has_expired

    # What requests need

    def check_signed_in(self) -> None:
        if not self._context.is_daemon or ((sign_in := self.sign_in) and sign_in.tokens):
            return
        raise self.required(self._why_no_token(sign_in))

    async def header(self) -> str | None:
        """The `Authorization` to send, if there is a token. Raises `BridgeError`."""
        tokens = self.tokens
        if tokens and tokens.refresh and tokens.is_due and (tokens.has_expired or not self._is_refreshing):
            try:
                tokens = await self._refresh(tokens)
            except BridgeError:
                if tokens and tokens.has_expired:
                    raise
        return tokens.header if tokens else None

    async def on_response(self, sent: str | None, status: int, challenge: Challenge, may_retry: bool) -> bool:
        """Learn from a response, and return whether to send its request again, with another token."""
        if status == 403 and lacks_scope(challenge):
            await self._want(scopes_in(challenge))
        if status != 401:
            if sent and status < 500 and sent != self._accepted[0] and (sign_in := self.sign_in):
                self._accepted, self._pause = (sent, sign_in.id), Backoff()
            return False
        tokens = self.tokens if may_retry else None
        if tokens and tokens.header == sent:
            tokens = await self._refresh(tokens, was_refused=True) if tokens.refresh else None
        return tokens is not None and tokens.header != sent

    def explain(
        self, refusal: BridgeError, sent: str | None, challenge: Challenge, details: str
    ) -> BridgeError:
        """The error for a 401 or 403. `details` are sentences on what the server said."""
        sign_in, is_about_token = self.sign_in, refusal.http_status == 401
        is_about_scope = not is_about_token and lacks_scope(challenge)
        if is_about_token or (is_about_scope and not sent):
            why = "The server refused the sign-in's token." if sent and self.tokens else None
            error = self.required((why or self._why_no_token(sign_in)) + (details if sent else ""))
        elif is_about_scope and sign_in and not set(scopes_in(challenge)) <= set(sign_in.scopes):
            error = self.required(f"The sign-in does not allow this.{details}")
        elif sent:  # to sign in again would ask for the same, and so could go on for ever
            error = self._error(
                "upstream_auth", f"The server refused the signed-in account (HTTP 403).{details}"
            )
            error.is_about_caller |= is_about_scope
        else:
            return refusal
        if error.reason == "sign_in_required":
            self.challenge, self.refusal = challenge, str(refusal)
            self.is_refused_outright = bool(is_about_token and sign_in and sign_in.id != self._accepted[1])
        error.http_status = refusal.http_status
        return error

    def explain_fault(self, fault: BridgeError, sent: str | None) -> BridgeError:
        """The error for a 500, which some servers give for a token that they do not know."""
        if not sent or sent == self._accepted[0]:
            return fault
        text = (
            f"{fault} It may have forgotten the sign-in. {self._context.advice(self.settings, self._caller)}"
        )
        error = self.settings.error(fault.reason, text, may_have_run=fault.may_have_run)
        error.http_status = fault.http_status
        return error

    def required(self, why: str) -> BridgeError:
        return self._error("sign_in_required", f"{why} {self._context.advice(self.settings, self._caller)}")

    def _error(self, reason: Reason, text: str) -> BridgeError:
        error = self.settings.error(reason, text.strip(), may_have_run=False)
        error.is_about_caller |= self.settings.sign_in == "caller"
        return error

    def _why_no_token(self, sign_in: SignIn | None) -> str:
        if sign_in and not sign_in.tokens:
            return "The sign-in has expired, or was revoked."
        return "The server needs a sign-in."

    # Changes to the store

    async def _refresh(self, stale: Tokens, was_refused: bool = False) -> Tokens | None:
        """The tokens that follow `stale`. They are the same if the last refresh has done no good."""
        try:
            async with self.store.lock(self.key):
                sign_in = self.sign_in
                if not (sign_in and sign_in.tokens == stale):
                    return sign_in.tokens if sign_in else None
                if self._pause.remaining and self._failure:
                    raise self._failure.with_traceback(None)
                if self._pause.remaining and was_refused:
                    return stale
                with trio.CancelScope(shield=True):
                    sign_in = await self._ask_issuer(sign_in, stale)
                    await self.store.write(self.key, sign_in)
                if was_refused:
                    self._pause.fail()
                return sign_in.tokens
        except OAuthError as cause:
            raise self._error("upstream_auth", f"The sign-in could not be refreshed. {cause}") from None

    async def _ask_issuer(self, sign_in: SignIn, stale: Tokens) -> SignIn:
        form = {"refresh_token": stale.refresh or "", "resource": sign_in.resource}
        post, client = poster(self.fetcher, sign_in.token_endpoint), self.client_of(sign_in)
        self._is_refreshing, self._failure = True, None
        try:
            tokens = await messages.request_tokens(post, client, "refresh_token", form)
        except OAuthError as cause:
            # A mistyped secret in the configuration must not sign everybody out.
            is_setting = cause.code == "invalid_client" and client.id == self.configured.client_id
            if cause.code in _FINAL and not is_setting:
                self.log.warning("a sign-in has ended", why=str(cause))
                is_known = cause.code == "invalid_grant"
                client = sign_in.client if is_known else structs.replace(sign_in.client, redirect_uri=None)
                return structs.replace(sign_in, tokens=None, client=client)
            self.log.warning(
                "could not refresh a sign-in", why=str(cause), next_attempt_after=self._pause.fail()
            )
            self._failure = cause
            raise
        finally:
            self._is_refreshing = False
        return structs.replace(
            sign_in, tokens=structs.replace(tokens, refresh=tokens.refresh or stale.refresh)
        )

    async def _want(self, scopes: tuple[str, ...]) -> None:
        """Have the next sign-in ask for these too, whichever process makes it."""
        with suppress(OAuthError):
            async with self.store.lock(self.key):
                sign_in = self.sign_in
                if sign_in and not set(scopes) <= {*sign_in.scopes, *sign_in.wanted_scopes}:
                    wanted = scope_union(sign_in.wanted_scopes, scopes)
                    await self.store.write(self.key, structs.replace(sign_in, wanted_scopes=wanted))
