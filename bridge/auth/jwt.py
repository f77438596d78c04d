"""Verifies JWTs with their issuer's signing keys, which are fetched when needed and again as they rotate."""

import math
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import jwt
import structlog
import trio
from msgspec import Struct

from bridge.auth.resource_metadata import Resource
from bridge.config import validate
from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import SingleFlight
from bridge.core.errors import ConfigError
from bridge.core.fetch import FetchError, fetch_json, issuer_metadata_urls, trusting
from bridge.core.settings import Jwt
from bridge.http.exchange import HttpError

# Only public-key algorithms are allowed. With HMAC, the published key would let anyone sign.
ALGORITHMS = (*(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA")
_MAX_AGE = 300  # seconds for which a withdrawn key may still be trusted, while the issuer can be reached
_MIN_INTERVAL = 2  # seconds between fetches, however many unknown keys are named
_LEEWAY = 5  # seconds of difference between clocks
_FAULTS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "The token has expired.",
    jwt.ImmatureSignatureError: "The token is not valid yet.",
    jwt.InvalidIssuerError: "The token is from another issuer.",
    jwt.MissingRequiredClaimError: "The token lacks iss, aud, exp or the claim that names the caller.",
}


class _KeySetDocument(Struct):
    """A JWK Set (RFC 7517), as the issuer publishes it."""

    keys: list[dict[str, Any]]


class _IssuerMetadata(Struct):
    """The part of an authorization server's metadata (RFC 8414) that leads to its keys."""

    issuer: str
    jwks_uri: str


class KeySet:
    """The issuer's current signing keys (its JWKS)."""

    def __init__(self, settings: Jwt) -> None:
        self.keys: list[dict[str, Any]] = []  # replaced whole, so that a change can be seen with `is`
        self._settings = settings
        self._url = settings.jwks_url
        self._tls = trusting(settings.ca_file)
        self._stale_at = math.inf
        self._tried_at = -math.inf
        self._fetching: SingleFlight[bool] = SingleFlight()

    async def keep_fresh(self) -> None:
        """Fetch the keys if they are old. One request waits for that, and the others use the old keys."""
        if trio.current_time() >= self._stale_at:
            self._stale_at = trio.current_time() + _MAX_AGE / 10
            await self._fetching.share(None, self._fetch)

    async def candidates(self, id: object, algorithm: str | None) -> list[jwt.PyJWK]:
        """The keys that may have signed a token. If none is known, the keys are fetched again."""
        if not (found := self._matching(id, algorithm)):
            fetched = await self._fetching.share(None, self._fetch)
            if not (found := self._matching(id, algorithm)) and not fetched:
                text = "The token cannot be checked, because the bridge could not fetch the issuer's keys."
                raise HttpError(503, text, [(b"retry-after", b"%d" % _MIN_INTERVAL)])
        return found

    def _matching(self, id: object, algorithm: str | None) -> list[jwt.PyJWK]:
        found = []
        for key in self.keys:
            fits = key.get("alg", algorithm) == algorithm and key.get("use", "sig") == "sig"
            if fits and id in (None, key.get("kid")):
                with suppress(jwt.PyJWTError):
                    found.append(jwt.PyJWK(key, algorithm))
        return found

    async def _fetch(self) -> bool:
        # Wait out the interval, since refusing would turn away the first tokens of a new key.
        await trio.sleep_until(self._tried_at + _MIN_INTERVAL)
        self._tried_at = trio.current_time()
        try:
            self._url = self._url or await self._discover()
            keys = (await fetch_json("GET", self._url, _KeySetDocument, self._tls)).keys
        except (FetchError, ConfigError) as cause:
            structlog.get_logger().error("could not fetch the issuer's keys", why=str(cause))
            return False
        self._stale_at = trio.current_time() + _MAX_AGE
        if keys != self.keys:
            self.keys = keys
        return True

    async def _discover(self) -> str:
        """Find the keys' URL in the issuer's metadata."""
        issuer = self._settings.issuer
        parts = urlsplit(issuer.removesuffix("/"))
        for url in issuer_metadata_urls(f"{parts.scheme}://{parts.netloc}", parts.path):
            with suppress(FetchError):
                metadata = await fetch_json("GET", url, _IssuerMetadata, self._tls)
                if metadata.issuer == issuer:
                    validate.safe_url("jwks_uri", metadata.jwks_uri)
                    return metadata.jwks_uri
        raise FetchError("found no metadata for exactly this issuer: check it, or set auth.jwt.jwks_url")


class _Verified(Struct, frozen=True):
    """What is remembered of a JWT whose signature has been checked."""

    caller: str
    expires: float
    audiences: list[str]
    scopes: frozenset[str]


class JwtChecker:
    """Checks a JWT's signature, issuer, expiry, audience and scopes, and names its caller."""

    def __init__(self, settings: Jwt) -> None:
        self._settings = settings
        self._keys = KeySet(settings)
        # Results are cached, since checking a signature takes as long as serving a call.
        self._verified: BoundedDict[bytes, _Verified] = BoundedDict(limits.VERIFIED_JWTS)
        self._verified_with = self._keys.keys

    async def check(self, token: bytes, resource: Resource) -> tuple[str, float]:
        """Return a token's caller, and when the token expires. Raises `HttpError`."""
        settings = self._settings
        await self._keys.keep_fresh()
        if self._verified_with is not self._keys.keys:
            self._verified.clear()
            self._verified_with = self._keys.keys
        verified = self._verified.get(token)
        if verified is None or time.time() >= verified.expires:
            try:
                verified = self._verified[token] = await self._verify(token)
            except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as cause:
                text = _FAULTS.get(type(cause), "The token is not one that the issuer signed.")
                raise resource.challenge(settings, "invalid_token", text) from None
        is_ours = resource.is_named_by if settings.audience is None else settings.audience.__eq__
        if not any(map(is_ours, verified.audiences)):
            raise resource.challenge(settings, "invalid_token", "The token is for another audience.")
        if not verified.scopes.issuperset(settings.scopes):
            text = "The token lacks a scope that is needed."
            raise resource.challenge(settings, "insufficient_scope", text)
        return verified.caller, verified.expires

    async def _verify(self, token: bytes) -> _Verified:
        header = jwt.get_unverified_header(token)
        algorithm, claim = header.get("alg"), self._settings.caller_claim
        keys = await self._keys.candidates(header.get("kid"), algorithm) if algorithm in ALGORITHMS else []
        for key in keys:
            try:
                claims = jwt.decode(
                    token,
                    key,
                    algorithms=[key.algorithm_name],
                    issuer=self._settings.issuer,
                    leeway=_LEEWAY,
                    options={"require": ["iss", "aud", "exp", claim], "verify_aud": False},
                )
            except jwt.InvalidSignatureError:
                continue
            if not isinstance(claims[claim], str) or not claims[claim]:
                raise jwt.MissingRequiredClaimError(claim)
            expires = float(claims["exp"]) + _LEEWAY
            return _Verified(claims[claim], expires, _strings(claims["aud"]), _granted(claims))
        raise jwt.InvalidSignatureError


def _granted(claims: dict[str, Any]) -> frozenset[str]:
    """A token's scopes and roles. Issuers give each claim as a string or as an array."""
    scopes = " ".join(_strings(claims.get("scope")) + _strings(claims.get("scp"))).split()
    # A role is never split, since its name may have spaces. It may be a SCIM object (RFC 9068, 2.2.3.1).
    roles = [role.get("value") if isinstance(role, dict) else role for role in _items(claims.get("roles"))]
    return frozenset(scopes + _strings(roles))


def _items(claim: Any) -> list[Any]:
    return claim if isinstance(claim, list) else [claim]


def _strings(claim: Any) -> list[str]:
    return [item for item in _items(claim) if isinstance(item, str)]
