"""The messages to an issuer's endpoints, and its answers.

Authlib writes the messages. It is imported only when one is needed, or by `load_library`.
"""

import importlib
import math
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from bridge.core.fetch import Fetched
from bridge.oauth.errors import OAuthError, RequestRefused
from bridge.oauth.records import OAuthClient, PendingSignIn, Tokens
from bridge.protocol.raw_json import as_object, read

Post = Callable[[Mapping[str, str], str], Awaitable[Fetched]]  # sends headers and a body to one endpoint

_PASSING = ("temporarily_unavailable", "server_error", "slow_down")
_MARGIN = 60  # seconds before its expiry at which a token is replaced, or half its life if that is less


class _TokenResponse(Struct):
    access_token: Annotated[str, Meta(pattern=r"^[\x21-\x7e]+\Z", max_length=2**15)]
    refresh_token: str | None = None
    expires_in: float | None = None


def load_library() -> None:
    for name in "auth", "rfc6749.parameters", "rfc7009", "rfc7636":
        importlib.import_module(f"authlib.oauth2.{name}")


def authorization_url(endpoint: str, pending: PendingSignIn, params: Mapping[str, str]) -> str:
    from authlib.common.urls import add_params_to_uri
    from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
    from authlib.oauth2.rfc7636 import create_s256_code_challenge

    sign_in = pending.sign_in
    url = prepare_grant_uri(
        endpoint,
        sign_in.client.id,
        "code",
        pending.redirect_uri,
        list(sign_in.scopes),
        pending.state,
        code_challenge=create_s256_code_challenge(pending.verifier),
        code_challenge_method="S256",
        resource=sign_in.resource,
    )
    return add_params_to_uri(url, list(params.items()))


async def request_tokens(post: Post, client: OAuthClient, grant: str, form: Mapping[str, str]) -> Tokens:
    from authlib.common.urls import url_encode
    from authlib.oauth2.rfc6749.parameters import prepare_token_request

    asked_at, rest = time.time(), url_encode([pair for pair in form.items() if pair[0] != "code"])
    response = await _post_as(client, post, prepare_token_request(grant, rest, code=form.get("code")))
    try:
        found = msgspec.json.decode(response.body, type=_TokenResponse, strict=False)
    except (ValueError, RecursionError):
        found = None
    if found is None or not response.is_success:
        raise _refusal("token endpoint", response, client.secret, *form.values())
    if not 0 < (life := found.expires_in or 0) < math.inf:
        return Tokens(found.access_token, found.refresh_token or None)
    ends = asked_at + life
    return Tokens(found.access_token, found.refresh_token or None, ends - min(_MARGIN, life / 2), ends)


async def revoke(post: Post, client: OAuthClient, kind: str, token: str) -> None:
    from authlib.oauth2.rfc7009 import prepare_revoke_token_request

    response = await _post_as(client, post, prepare_revoke_token_request(token, kind)[0])
    if not response.is_success:
        raise _refusal("revocation endpoint", response, client.secret, token)


async def _post_as(client: OAuthClient, post: Post, body: str) -> Fetched:
    from authlib.common.urls import add_params_to_qs
    from authlib.oauth2.auth import ClientAuth

    form = {"Content-Type": "application/x-www-form-urlencoded"}
    _, headers, body = ClientAuth(client.id, client.secret, client.auth_method).prepare(
        "POST", "", form, body
    )
    response = await post(headers, body)
    if "Authorization" in headers and response.status == 401 and b"unauthorized_client" in response.body:
        # An issuer on the Python SDK 1.x wants the id in the body too, which some others refuse.
        return await post(headers, add_params_to_qs(body, [("client_id", client.id)]))
    return response


def _refusal(endpoint: str, response: Fetched, *sent: str | None) -> OAuthError:
    """Only the issuer's error code is repeated. Its description may quote a token or the secret."""
    code = read(as_object(response.body) or {}, "error", str) or ""
    if not re.fullmatch(r"[a-z_]{1,40}", code) or any(each and each in code for each in sent):
        code = ""
    said = f": {code}" if code else ", with no token" if response.is_success else ""
    is_refusal = response.status in (400, 401, 403) or (response.is_success and code)
    kind = RequestRefused if is_refusal and code not in _PASSING else OAuthError
    return kind(f"The issuer's {endpoint} answered HTTP {response.status}{said}.", code)
