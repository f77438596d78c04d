"""The bridge's own access token for a protected server: OAuth's client-credentials grant."""

import ssl
from typing import Annotated
from urllib.parse import quote_plus

import trio
from msgspec import Meta, Struct

from bridge.core.concurrency import Backoff, SingleFlight
from bridge.core.errors import BridgeError
from bridge.core.fetch import FetchError, fetch_json
from bridge.core.settings import ClientCredentials, ServerSettings
from bridge.protocol.raw_json import as_object, read

_MARGIN = 60  # seconds before its expiry at which a token is replaced, or half its life if that is less


class _Token(Struct):
    access_token: Annotated[str, Meta(pattern=r"^[\x21-\x7e]+\Z")]
    expires_in: float | None = None


class ClientCredentialsGrant:
    """Fetches the bridge's access token for one server, and renews it shortly before it expires."""

    def __init__(self, settings: ServerSettings, client: ClientCredentials, tls: ssl.SSLContext) -> None:
        self._settings = settings
        self._client = client
        self._tls = tls
        self._header = ""
        self._renew_at = self._expires_at = 0.0
        self._renewing: SingleFlight[str] = SingleFlight()
        self._backoff = Backoff()
        self._failure = ""

    async def header(self) -> str:
        """The `Authorization` to send. Raises `BridgeError`."""
        if trio.current_time() < self._renew_at:
            return self._header
        try:
            return await self._renewing.share(None, self._renew)
        except BridgeError:
            if trio.current_time() < self._expires_at:
                return self._header
            raise

    def discard(self, header: str) -> None:
        if header == self._header:
            self._renew_at = self._expires_at = 0.0

    async def _renew(self) -> str:
        if not self._backoff.remaining:
            asked_at = trio.current_time()
            try:
                token = await self._request()
            except FetchError as cause:
                code = read(as_object(cause.body) or {}, "error", str)
                self._failure = f"{cause}: {code[:40]!r}" if code else str(cause)
                self._backoff.fail()
            else:
                life = token.expires_in or 3600
                self._header, self._expires_at = f"Bearer {token.access_token}", asked_at + life
                self._renew_at = self._expires_at - min(_MARGIN, life / 2)
                self._backoff.reset()
                return self._header
        text = f"The bridge got no access token: oauth.token_url {self._settings.redact(self._failure)}."
        raise self._settings.error("upstream_auth", text, may_have_run=False)

    async def _request(self) -> _Token:
        client = self._client
        resource = client.resource
        if resource is None:
            resource = client.params.get("resource", (self._settings.url or "").partition("?")[0])
        form = {"grant_type": "client_credentials", "scope": " ".join(client.scopes), "resource": resource}
        auth = None
        if client.auth_method == "client_secret_post":
            form |= {"client_id": client.client_id, "client_secret": client.client_secret}
        else:
            auth = quote_plus(client.client_id), quote_plus(client.client_secret)  # RFC 6749, 2.3.1
        data = client.params | {key: value for key, value in form.items() if value}
        return await fetch_json("POST", client.token_url, _Token, self._tls, data=data, auth=auth)
