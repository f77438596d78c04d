"""Access tokens that are JWTs."""

import time
from typing import Any

import jwt
from msgspec import Struct

from bridge.core import limits
from bridge.core.settings import Jwt
from bridge.daemon.access.jwks import ALGORITHMS, KeySet
from bridge.daemon.access.resource import Resource

_LEEWAY = 5  # seconds of difference between clocks
_FAULTS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "The token has expired.",
    jwt.ImmatureSignatureError: "The token is not valid yet.",
    jwt.InvalidIssuerError: "The token is from another issuer.",
    jwt.MissingRequiredClaimError: "The token lacks iss, aud, exp or the claim that names the caller.",
}


class _Verified(Struct, frozen=True):
    caller: str
    expires: float
    audiences: list[str]
    scopes: frozenset[str]


class JwtChecker:
    def __init__(self, settings: Jwt) -> None:
        self._settings = settings
        self._keys = KeySet(settings)
        self._verified: dict[bytes, _Verified] = {}  # a signature takes as long to check as a call to serve
        self._verified_with = self._keys.keys

    async def check(self, token: bytes, resource: Resource) -> tuple[str, float]:
        """The caller, and when the token expires. Raises `HttpError`."""
        settings = self._settings
        await self._keys.keep_fresh()
        if self._verified_with is not self._keys.keys:
            self._verified, self._verified_with = {}, self._keys.keys
        verified = self._verified.get(token)
        if verified is None or time.time() >= verified.expires:
            try:
                verified = self._verified[token] = await self._verify(token)
            except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as cause:
                text = _FAULTS.get(type(cause), "The token is not one that the issuer signed.")
                raise resource.challenge(settings, "invalid_token", text) from None
            if len(self._verified) > limits.VERIFIED_JWTS:
                del self._verified[next(iter(self._verified))]
        is_ours = resource.is_named_by if settings.audience is None else settings.audience.__eq__
        if not any(map(is_ours, verified.audiences)):
            raise resource.challenge(settings, "invalid_token", "The token is for another audience.")
        if not verified.scopes.issuperset(settings.scopes):
            raise resource.challenge(
                settings, "insufficient_scope", "The token lacks a scope that is needed."
            )
        return verified.caller, verified.expires

    async def _verify(self, token: bytes) -> _Verified:
        header = jwt.get_unverified_header(token)
        algorithm, claim = header.get("alg"), self._settings.caller_claim
        for key in (
            await self._keys.candidates(header.get("kid"), algorithm) if algorithm in ALGORITHMS else ()
        ):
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
            scopes = " ".join(_strings(claims.get("scope", claims.get("scp")))).split()
            expires = float(claims["exp"]) + _LEEWAY
            return _Verified(claims[claim], expires, _strings(claims["aud"]), frozenset(scopes))
        raise jwt.InvalidSignatureError


def _strings(claim: Any) -> list[str]:
    return [item for item in (claim if isinstance(claim, list) else [claim]) if isinstance(item, str)]
