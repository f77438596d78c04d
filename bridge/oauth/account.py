"""One account's sign-in to one server: the token that its requests carry, and what a refusal means.

The store is the only truth, since other processes may share the account. A 401 alone never ends a sign-in:
some servers also give it for a session that they have forgotten. Only the issuer's refusal to refresh does.
"""

from contextlib import suppress

import structlog
from msgspec import structs

from bridge.core.errors import BridgeError, Reason
from bridge.core.interface import Caller
from bridge.core.settings import ServerSettings, SignInClient
from bridge.oauth.challenge import Challenge, lacks_scope, scope_union, scopes_in
from bridge.oauth.context import SignInContext
from bridge.oauth.discovery import is_same_issuer
from bridge.oauth.errors import OAuthError, RequestRefused
from bridge.oauth.fetcher import OAuthFetcher, parsed, resource_of
from bridge.oauth.records import OAuthClient, SignIn, Tokens
from bridge.oauth.refresh import Refresher


def _canonical(url: str) -> str:
    """One spelling of a server's URL. The query counts, since it may name a tenant or a project."""
    try:
        return f"{resource_of(url)}?{parsed(url, '').query.decode()}"
    except OAuthError:
        return ""  # no request can be made to it either


class UserAccount:
    """Gives a server's requests one account's token, and refreshes it once for all who share it."""

    def __init__(self, settings: ServerSettings, context: SignInContext, caller: Caller) -> None:
        self.settings = settings
        self.store = context.store
        self.configured = settings.sign_in_client or SignInClient()
        self.is_in_daemon = context.is_daemon
        # Neither a server's name nor this URL has a space, so no two accounts have one key.
        owner = f" {settings.name} {settings.sign_in} {caller.name}" if context.is_daemon else ""
        self.key = f"sign-in {_canonical(settings.url or '')}{owner}"
        self.log = structlog.get_logger().bind(server=settings.name, caller=caller.name or None)
        self.challenge: Challenge | None = None  # the latest that a sign-in could meet
        self.refusal = ""  # what the bridge would have said of it, with no sign-in to offer
        self._accepted = ("", "")  # the latest `Authorization` that the server has let in, and its sign-in
        self._context = context
        self._caller = caller
        self._refresher = Refresher(self)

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
        return sign_in.needs_renewal

    # What requests need

    def check_signed_in(self) -> None:
        if not self.is_in_daemon or ((sign_in := self.sign_in) and sign_in.tokens):
            return
        raise self.required(self._why_no_token(sign_in))

    async def header(self) -> str | None:
        """The `Authorization` to send, if there is a token. Raises `BridgeError`."""
        tokens = self.tokens
        if (
            tokens
            and tokens.refresh
            and tokens.is_due
            and (tokens.has_expired or not self._refresher.is_running)
        ):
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
                self._accepted = sent, sign_in.id
                self._refresher.note_accepted()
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
            why = "The server refused the sign-in's token." if sent and sign_in and sign_in.tokens else None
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
        error.http_status = refusal.http_status
        return error

    def explain_fault(self, fault: BridgeError, sent: str | None) -> BridgeError:
        """The error for a 500, which some servers give for a token that they do not know."""
        if not sent or sent == self._accepted[0]:
            return fault
        advice = self._context.advice(self.settings, self._caller)
        text = f"{fault} It may have forgotten the sign-in ({advice})."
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
        try:
            return await self._refresher.refresh(stale, was_refused)
        except OAuthError as cause:
            text = f"The sign-in could not be refreshed. {cause}"
            is_refused = isinstance(cause, RequestRefused)
            raise (self.required(text) if is_refused else self._error("upstream_auth", text)) from None

    async def forget_wanted_scopes(self) -> None:
        """The issuer or the user has refused them, and they must not spoil every later sign-in."""
        async with self.store.lock(self.key):
            if (sign_in := self.sign_in) and sign_in.wants_more:
                granted = tuple(scope for scope in sign_in.wanted_scopes if scope in sign_in.scopes)
                await self.store.write(self.key, structs.replace(sign_in, wanted_scopes=granted))

    async def _want(self, scopes: tuple[str, ...]) -> None:
        """Have the next sign-in ask for these too, whichever process makes it."""
        with suppress(OAuthError):
            async with self.store.lock(self.key):
                sign_in = self.sign_in
                if sign_in and not set(scopes) <= {*sign_in.scopes, *sign_in.wanted_scopes}:
                    wanted = scope_union(sign_in.wanted_scopes, scopes)
                    await self.store.write(self.key, structs.replace(sign_in, wanted_scopes=wanted))
