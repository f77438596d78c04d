"""What is stored of sign-ins, in format 1. A field that is added needs a default."""

import time
from typing import Literal

from msgspec import Struct

AuthMethod = Literal["none", "client_secret_basic", "client_secret_post"]


class OAuthClient(Struct, frozen=True):
    """Who the bridge is to one issuer."""

    id: str
    secret: str | None = None
    auth_method: AuthMethod = "none"
    # What the bridge has registered it with, if it did so itself and the issuer still seems to know it
    redirect_uri: str | None = None
    scopes: tuple[str, ...] | None = None  # None if the issuer named no limit


class Tokens(Struct, frozen=True):
    """An issuer's response. The times are by the wall clock, which processes share."""

    access: str
    refresh: str | None = None
    renew_at: float | None = None  # shortly before it expires. None if the issuer did not say when it does
    expires_at: float | None = None

    @property
    def header(self) -> str:
        return f"Bearer {self.access}"

    @property
    def is_due(self) -> bool:
        return self.renew_at is not None and time.time() >= self.renew_at

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and time.time() >= self.expires_at


class SignIn(Struct, frozen=True):
    """One account's tokens for one server. They go only to that server, and to the endpoints named here."""

    id: str  # random; a refresh keeps it
    issuer: str
    token_endpoint: str
    revocation_endpoint: str | None
    resource: str
    client: OAuthClient
    scopes: tuple[str, ...]  # those that were asked for
    tokens: Tokens | None = None  # None once the issuer has refused to refresh them
    wanted_scopes: tuple[str, ...] = ()  # the server has asked for these, and so every later sign-in will

    @property
    def wants_more(self) -> bool:
        return not set(self.wanted_scopes) <= set(self.scopes)

    @property
    def needs_renewal(self) -> bool:
        """Whether it has run its course, so that the next sign-in is likely to be the same user's."""
        return self.wants_more or self.tokens is None or (self.tokens.has_expired and not self.tokens.refresh)


class PendingSignIn(Struct, frozen=True):
    """A sign-in whose user is away in the browser."""

    sign_in: SignIn  # without tokens
    state: str
    verifier: str  # PKCE
    redirect_uri: str
    needs_iss: bool  # the issuer has promised to name itself in its response
    until: float


class PendingSignIns(Struct, frozen=True):
    """The sign-ins that one account has begun, the latest last."""

    begun: tuple[PendingSignIn, ...] = ()


class IssuerBinding(Struct, frozen=True):
    """The issuer to which a configured client was first shown, and so belongs."""

    issuer: str


class FailedSignIn(Struct, frozen=True):
    """How one process's sign-in ended, for the others that waited for it."""

    at: float
    why: str
    is_incomplete: bool  # as in `SignInIncomplete`
