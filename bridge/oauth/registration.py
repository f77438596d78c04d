"""Which client the bridge is to an issuer, in the order of the specification's "Client Registration"."""

from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from bridge import __version__
from bridge.core.settings import SignInClient
from bridge.oauth.discovery import Discovery, IssuerMetadata, is_same_issuer
from bridge.oauth.errors import NoSignInOffered, OAuthError, quoted
from bridge.oauth.fetcher import OAuthFetcher
from bridge.oauth.records import AuthMethod, IssuerBinding, OAuthClient
from bridge.oauth.store import SignInStore
from bridge.protocol.raw_json import as_object, read

_ADVICE = "Register a client there, and give the bridge its client_id."
_PREFERRED = ("none", "client_secret_post", "client_secret_basic")  # the Python SDK 1.x mishandles the last


class _Registered(Struct):
    client_id: Annotated[str, Meta(min_length=1)]
    client_secret: str | None = None
    token_endpoint_auth_method: AuthMethod | None = None
    scope: object = None


class ClientBinding:
    """Keeps a configured client to one issuer, or a server could have its secret sent anywhere.

    That is the configured issuer, or else the first that the server names.
    """

    def __init__(self, store: SignInStore, resource: str, client_id: str | None, issuer: str | None) -> None:
        self._store = store
        self._key = f"issuer {resource} {client_id}" if client_id else None
        self._configured = issuer

    @property
    def issuer(self) -> str | None:
        stored = self._key and self._store.read(self._key, IssuerBinding)
        return self._configured or (stored.issuer if stored else None)

    async def admit(self, issuer: str, binds: bool = True) -> None:
        """Raise unless the client may be shown to `issuer`."""
        if binds and self.issuer is None and self._key:
            async with self._store.lock(self._key):
                if self.issuer is None:
                    await self._store.write(self._key, IssuerBinding(issuer))
        if (bound := self.issuer) and not is_same_issuer(bound, issuer):
            raise OAuthError(
                f"The server names the issuer {quoted(issuer)}, but the bridge's client is for "
                f"{quoted(bound)}. If that change is right, give the new one in the issuer setting."
            )


async def client_for(
    fetcher: OAuthFetcher,
    found: Discovery,
    configured: SignInClient,
    redirect_uri: str,
    scopes: tuple[str, ...],
) -> OAuthClient:
    metadata = found.metadata
    if configured.client_id:
        method = configured.auth_method or _method_for(configured.client_secret, metadata)
        return OAuthClient(configured.client_id, configured.client_secret, method)
    if configured.metadata_url and metadata.client_id_metadata_document_supported:
        return OAuthClient(configured.metadata_url)
    if not metadata.registration_endpoint:
        document = " It also takes a metadata_url." if metadata.client_id_metadata_document_supported else ""
        raise OAuthError(
            f"The issuer {quoted(metadata.issuer)} lets no client register itself. {_ADVICE}{document}"
        )
    return await _register(fetcher, found, metadata.registration_endpoint, redirect_uri, scopes)


def _method_for(secret: str | None, metadata: IssuerMetadata) -> AuthMethod:
    if not secret:
        return "none"
    methods = metadata.token_endpoint_auth_methods_supported or ()
    only_post = "client_secret_post" in methods and "client_secret_basic" not in methods
    return "client_secret_post" if only_post else "client_secret_basic"


async def _register(
    fetcher: OAuthFetcher, found: Discovery, endpoint: str, redirect_uri: str, scopes: tuple[str, ...]
) -> OAuthClient:
    """Register the bridge (RFC 7591)."""
    supported = found.metadata.token_endpoint_auth_methods_supported or ["none"]
    request = {
        "client_name": "mcp-bridge",
        "software_version": __version__,
        "application_type": "native",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": next((each for each in _PREFERRED if each in supported), "none"),
    }
    post = partial(fetcher.request, "POST", endpoint, "The issuer's registration endpoint")
    # The SDKs' issuers give a client only the scopes that it registers. Others refuse a server's scopes here.
    response = await post(json=request | {"scope": " ".join(scopes)} if scopes else request)
    if scopes and response.status == 400 and not found.is_guessed:
        response = await post(json=request)
    with suppress(ValueError, RecursionError):
        if response.is_success:
            client = msgspec.json.decode(response.body, type=_Registered)
            secret = client.client_secret or None
            method = client.token_endpoint_auth_method or _method_for(secret, found.metadata)
            limit = tuple(client.scope.split()) if isinstance(client.scope, str) else None
            return OAuthClient(client.client_id, secret, method if secret else "none", redirect_uri, limit)
    if found.is_guessed:
        raise NoSignInOffered("The server offers no OAuth sign-in.")
    refusal = {} if response.is_success else as_object(response.body) or {}
    said = ": ".join(filter(None, (read(refusal, key, str) for key in ("error", "error_description"))))
    details = f" It said: {quoted(said)}." if said else ""
    raise OAuthError(f"The issuer did not register the bridge (HTTP {response.status}).{details} {_ADVICE}")
