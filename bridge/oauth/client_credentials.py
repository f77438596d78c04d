"""The bridge's own access token for a protected server: OAuth's client-credentials grant."""

import ssl
import time
from collections.abc import Mapping

from msgspec import structs

from bridge.core.concurrency import Backoff, SingleFlight
from bridge.core.errors import BridgeError
from bridge.core.fetch import Fetched, FetchError, fetch
from bridge.core.settings import ClientCredentials, ServerSettings
from bridge.oauth import messages
from bridge.oauth.authorization import poster
from bridge.oauth.challenge import Challenge
from bridge.oauth.discovery import Discovery, ask_without_token, discover
from bridge.oauth.errors import OAuthError
from bridge.oauth.fetcher import OAuthFetcher
from bridge.oauth.records import OAuthClient, Tokens
from bridge.oauth.registration import ClientBinding
from bridge.oauth.store import SignInStore

_UNSTATED_LIFE = 3600  # seconds


class ClientCredentialsGrant:
    """Fetches the bridge's access token for one server, and renews it shortly before it expires."""

    def __init__(
        self, settings: ServerSettings, client: ClientCredentials, tls: ssl.SSLContext, store: SignInStore
    ) -> None:
        self._settings = settings
        self._client = client
        self._tls = tls
        self._fetcher = OAuthFetcher(settings, settings.headers)
        self._url = (settings.url or "").partition("?")[0]
        self._binding = ClientBinding(store, self._url, client.client_id, client.issuer)
        self._found: Discovery | None = None
        self._tokens: Tokens | None = None
        self._renewing: SingleFlight[str] = SingleFlight()
        self._backoff = Backoff()
        self._failure = ""

    async def header(self) -> str:
        """The `Authorization` to send. Raises `BridgeError`."""
        if self._tokens and not self._tokens.is_due:
            return self._tokens.header
        try:
            return await self._renewing.share(None, self._renew)
        except BridgeError:
            if self._tokens and not self._tokens.has_expired:
                return self._tokens.header
            raise

    async def on_response(self, sent: str | None, status: int, challenge: Challenge, may_retry: bool) -> bool:
        if status == 401 and may_retry and self._tokens and sent == self._tokens.header:
            self._tokens = self._found = None  # it was revoked early, or the server has another issuer
        return status == 401 and may_retry

    async def _renew(self) -> str:
        if not self._backoff.remaining:
            try:
                tokens = await self._request()
            except OAuthError as cause:
                self._failure, self._found = str(cause), None
                self._backoff.fail()
            else:
                if tokens.expires_at is None:
                    tokens = structs.replace(tokens, renew_at=time.time() + _UNSTATED_LIFE)
                self._tokens = tokens
                self._backoff.reset()
                return tokens.header
        text = f"The bridge got no access token. {self._settings.redact(self._failure)} Check oauth."
        raise self._settings.error("upstream_auth", text, may_have_run=False)

    async def _request(self) -> Tokens:
        client = self._client
        post: messages.Post = self._post_to_token_url
        resource, scopes = self._url, client.scopes
        if client.token_url is None:
            found = await self._discover()
            post = poster(self._fetcher, found.metadata.token_endpoint)
            resource, scopes = found.resource, scopes or found.scopes
        form = {"scope": " ".join(scopes), "resource": resource} | client.params
        form |= {} if client.resource is None else {"resource": client.resource}
        return await messages.request_tokens(
            post,
            OAuthClient(client.client_id, client.client_secret, client.auth_method),
            "client_credentials",
            {key: value for key, value in form.items() if value or key in client.params},
        )

    async def _discover(self) -> Discovery:
        if self._found is None:
            found = await discover(
                self._fetcher, await ask_without_token(self._fetcher), self._binding.issuer
            )
            if found.is_guessed:
                raise OAuthError("The server has no OAuth metadata, so it needs a token_url.")
            await self._binding.admit(found.metadata.issuer)
            self._found = found
        return self._found

    async def _post_to_token_url(self, headers: Mapping[str, str], body: str) -> Fetched:
        """The operator chose this URL, so it may be anywhere."""
        sent = {"accept": "application/json", **headers}
        try:
            return await fetch("POST", self._client.token_url or "", self._tls, headers=sent, content=body)
        except FetchError as cause:
            raise OAuthError(f"oauth.token_url {cause}.") from None
