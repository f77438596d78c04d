"""An issuer's signing keys, fetched when needed and again as they rotate."""

import math
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import jwt
import structlog
import trio
from msgspec import Struct

from bridge.core.flights import Flights
from bridge.core.settings import Jwt
from bridge.core.web import FetchError, fetch_json, trusting
from bridge.daemon.config import checks
from bridge.daemon.config.mistake import Mistake
from bridge.front.exchange import HttpError

# Public-key ones only. With HMAC, the published key would let anyone sign.
ALGORITHMS = (*(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)), "EdDSA")
_MAX_AGE = 300  # seconds for which a withdrawn key may still be trusted, while the issuer can be reached
_MIN_INTERVAL = 2  # between fetches, however many unknown keys are named


class _Document(Struct):
    keys: list[dict[str, Any]]


class _Metadata(Struct):
    issuer: str
    jwks_uri: str


class KeySet:
    def __init__(self, settings: Jwt) -> None:
        self.keys: list[dict[str, Any]] = []  # replaced, never changed
        self._settings = settings
        self._url = settings.jwks_url
        self._tls = trusting(settings.ca_file)
        self._stale_at = math.inf
        self._tried_at = -math.inf
        self._fetching: Flights[bool] = Flights()

    async def keep_fresh(self) -> None:
        """One request fetches the keys when they are old. The others go on with the old ones."""
        if trio.current_time() >= self._stale_at:
            self._stale_at = trio.current_time() + _MAX_AGE / 10
            await self._fetching.share(None, self._fetch)

    async def candidates(self, id: object, algorithm: str | None) -> list[jwt.PyJWK]:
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
        # Waiting, where refusing would turn away the first tokens of a new key.
        await trio.sleep_until(self._tried_at + _MIN_INTERVAL)
        self._tried_at = trio.current_time()
        try:
            self._url = self._url or await self._discover()
            keys = (await fetch_json("GET", self._url, _Document, self._tls)).keys
        except (FetchError, Mistake) as cause:
            structlog.get_logger().error("could not fetch the issuer's keys", why=str(cause))
            return False
        self._stale_at = trio.current_time() + _MAX_AGE
        if keys != self.keys:
            self.keys = keys
        return True

    async def _discover(self) -> str:
        """By basic/authorization/authorization-server-discovery."""
        issuer = self._settings.issuer
        parts = urlsplit(issuer.removesuffix("/"))
        origin, oauth, openid = (
            f"{parts.scheme}://{parts.netloc}",
            "oauth-authorization-server",
            "openid-configuration",
        )
        places = [f"{origin}/.well-known/{name}{parts.path}" for name in (oauth, openid)]
        for url in dict.fromkeys([*places, f"{origin}{parts.path}/.well-known/{openid}"]):
            with suppress(FetchError):
                metadata = await fetch_json("GET", url, _Metadata, self._tls)
                if metadata.issuer == issuer:
                    checks.safe_url("jwks_uri", metadata.jwks_uri)
                    return metadata.jwks_uri
        raise FetchError("found no metadata for exactly this issuer: check it, or set auth.jwt.jwks_url")
