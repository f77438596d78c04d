"""Finds a server's issuer (RFC 9728), and that issuer's endpoints (RFC 8414, OpenID Connect Discovery)."""

from collections.abc import Sequence
from typing import TypeVar

import httpx2
import msgspec
from msgspec import Struct

from bridge.core.fetch import issuer_metadata_urls
from bridge.oauth.challenge import Challenge, challenge_in, scope_union, scopes_in
from bridge.oauth.errors import NoSignInOffered, OAuthError, quoted
from bridge.oauth.fetcher import OAuthFetcher, origin_of, parsed, resource_of
from bridge.protocol.revisions import NEWEST_LEGACY

T = TypeVar("T")

_VERSION = {"mcp-protocol-version": NEWEST_LEGACY.name}
_HARMLESS = {"jsonrpc": "2.0", "id": "sign-in", "method": "tools/list"}


class _ResourceMetadata(Struct):
    resource: str
    authorization_servers: list[str] | None = None
    scopes_supported: list[str] | None = None


class IssuerMetadata(Struct):
    """What an issuer says of itself."""

    issuer: str
    token_endpoint: str
    authorization_endpoint: str | None = None
    registration_endpoint: str | None = None
    revocation_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None


class Discovery(Struct, frozen=True):
    """All that is needed to ask for a token for one server."""

    resource: str
    metadata: IssuerMetadata
    scopes: tuple[str, ...]  # as the specification's "Scope Selection Strategy" chooses them
    is_guessed: bool = False  # there is no metadata, and these are the default endpoints of 2025-03-26


async def ask_without_token(fetcher: OAuthFetcher) -> Challenge | None:
    """The server's challenge, or None if it does not answer a request for its tools with 401."""
    url, accept = str(fetcher.server), {"accept": "application/json, text/event-stream"}
    response = await fetcher.request("POST", url, "The server", accept, json=_HARMLESS, limit=0)
    if response.status in (404, 405):  # it may speak HTTP+SSE
        response = await fetcher.request("GET", url, "The server", accept, limit=0)
    return challenge_in(response.headers) if response.status == 401 else None


async def discover(
    fetcher: OAuthFetcher, challenge: Challenge | None, wanted_issuer: str | None
) -> Discovery:
    """Follow a server's metadata to its issuer, which is `wanted_issuer` if the server lists that."""
    server, scopes = fetcher.server, scopes_in(challenge or {})
    if described := await _resource_metadata(fetcher, challenge or {}):
        if not _covers(described.resource, server):
            raise OAuthError(f"The server's metadata is for another resource, {quoted(described.resource)}.")
        if not (issuers := described.authorization_servers):
            raise OAuthError("The server's metadata names no issuer.")
        issuer = next((each for each in issuers if is_same_issuer(each, wanted_issuer)), issuers[0])
        if (metadata := await _issuer_metadata(fetcher, issuer)) is None:
            raise OAuthError(f"The server's issuer, {quoted(issuer)}, publishes no metadata.")
        return Discovery(
            described.resource, metadata, scopes or scope_union(described.scopes_supported or ())
        )
    # A server of 2025-03-26 is its own issuer, at the root of its origin, and need not have metadata.
    root, resource = origin_of(server), resource_of(str(server))
    if metadata := await _issuer_metadata(fetcher, f"{root}/"):
        return Discovery(resource, metadata, scopes or scope_union(metadata.scopes_supported or ()))
    if challenge and "resource_metadata" in challenge:
        raise OAuthError("The metadata that the server's 401 names is missing, or is not as RFC 9728 has it.")
    if challenge is None:
        raise NoSignInOffered("The server asks for no sign-in, and has no OAuth metadata. Check its URL.")
    metadata = IssuerMetadata(root, f"{root}/token", f"{root}/authorize", f"{root}/register")
    metadata.code_challenge_methods_supported = ["S256"]
    return Discovery(resource, metadata, scopes, is_guessed=True)


def is_same_issuer(one: str, other: str | None) -> bool:
    """A last slash is no part of the URL of an issuer's metadata (RFC 8414, 3.1). Not for checking `iss`."""
    return other is not None and one.removesuffix("/") == other.removesuffix("/")


def _covers(resource: str, server: httpx2.URL) -> bool:
    """Whether `resource` is the server's URL, or a path above it."""
    named = parsed(resource, "The resource in the server's metadata")
    return origin_of(named) == origin_of(server) and f"{server.path}/".startswith(
        f"{named.path.rstrip('/')}/"
    )


def _path_of(url: httpx2.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")


async def _resource_metadata(fetcher: OAuthFetcher, challenge: Challenge) -> _ResourceMetadata | None:
    root = f"{origin_of(fetcher.server)}/.well-known/oauth-protected-resource"
    places = [challenge.get("resource_metadata"), root + _path_of(fetcher.server), root]
    return await _first(fetcher, places, _ResourceMetadata, "The server's metadata")


async def _issuer_metadata(fetcher: OAuthFetcher, issuer: str) -> IssuerMetadata | None:
    url = await fetcher.check(issuer, "The server's issuer")
    places = issuer_metadata_urls(origin_of(url), _path_of(url))
    found = await _first(fetcher, places, IssuerMetadata, "The issuer's metadata")
    if found and not is_same_issuer(found.issuer, issuer):
        raise OAuthError(
            f"The metadata of the issuer {quoted(issuer)} names another, {quoted(found.issuer)}."
        )
    return found


async def _first(fetcher: OAuthFetcher, places: Sequence[str | None], kind: type[T], what: str) -> T | None:
    """The first of these documents that exists. Many hosts answer any path with a page, which is none."""
    trouble = None
    for url in dict.fromkeys(filter(None, places)):
        response = await fetcher.request("GET", url, what, _VERSION)
        if response.status == 429 or (response.status >= 500 and response.status != 501):
            trouble = OAuthError(f"{what}, {fetcher.shown(parsed(url, what))}, gave HTTP {response.status}.")
        elif response.status == 200:
            try:
                return msgspec.json.decode(response.body.decode("utf-8-sig"), type=kind, strict=False)
            except (ValueError, RecursionError):
                continue
    if trouble:  # it may exist, so do not go on as if it did not
        raise trouble
    return None
