"""The authorization-code flow with PKCE, in its two halves. Between them the user is in the browser."""

import hmac
import secrets
import time
from collections.abc import Iterable
from urllib.parse import parse_qs

from msgspec import structs

from bridge.core.settings import SignInClient
from bridge.oauth import messages
from bridge.oauth.challenge import scope_union
from bridge.oauth.discovery import Discovery
from bridge.oauth.errors import OAuthError, SignInIncomplete, quoted
from bridge.oauth.fetcher import OAuthFetcher
from bridge.oauth.records import OAuthClient, PendingSignIn, SignIn
from bridge.oauth.registration import client_for
from bridge.oauth.steps import SIGN_IN_TIMEOUT

_OFFLINE = "offline_access"
# Seconds. A response that is given up on may have held the only copy of a rotated refresh token.
_TOKEN_TIMEOUT = 30


async def begin(
    fetcher: OAuthFetcher,
    found: Discovery,
    configured: SignInClient,
    redirect_uri: str,
    earlier: SignIn | None,
    keeps_client: bool,
) -> tuple[PendingSignIn, str]:
    """Return what must be kept, and the URL for the browser.

    With `keeps_client`, the `earlier` sign-in's registration and redirect are used again if they fit.
    """
    metadata = found.metadata
    if not metadata.authorization_endpoint:
        raise OAuthError("The issuer signs in no users: it has no authorization endpoint.")
    if "S256" not in (metadata.code_challenge_methods_supported or ()):
        raise OAuthError("The issuer does not offer PKCE with S256, without which MCP forbids a sign-in.")
    endpoint = await fetcher.check(metadata.authorization_endpoint, "The issuer's authorization endpoint")
    await fetcher.check(metadata.token_endpoint, "The issuer's token endpoint")
    earlier = earlier if earlier and earlier.issuer == metadata.issuer else None
    scopes = _scopes(found, configured, earlier)
    if keeps_client and earlier and (old := earlier.client).redirect_uri and _allows(old, scopes):
        client, redirect_uri = old, old.redirect_uri
    else:
        client = await client_for(fetcher, found, configured, redirect_uri, scopes)
    endpoints = metadata.token_endpoint, metadata.revocation_endpoint
    wanted = earlier.wanted_scopes if earlier else ()
    pending = PendingSignIn(
        SignIn(
            secrets.token_hex(8), metadata.issuer, *endpoints, found.resource, client, scopes, None, wanted
        ),
        state=secrets.token_urlsafe(32),
        verifier=secrets.token_urlsafe(48),
        redirect_uri=redirect_uri,
        needs_iss=bool(metadata.authorization_response_iss_parameter_supported),
        until=time.time() + SIGN_IN_TIMEOUT,
    )
    prompt = {"prompt": "consent"} if _OFFLINE in scopes else {}  # OpenID Connect Core, 11
    params = {name: value for name, value in (prompt | configured.params).items() if value}
    return pending, messages.authorization_url(str(endpoint), pending, params)


def _allows(client: OAuthClient, scopes: tuple[str, ...]) -> bool:
    return client.scopes is None or set(scopes) <= set(client.scopes)


def _scopes(found: Discovery, configured: SignInClient, earlier: SignIn | None) -> tuple[str, ...]:
    """A step-up keeps the earlier scopes, or one tool's scope would cost another tool its own."""
    had, wanted = (earlier.scopes, earlier.wanted_scopes) if earlier else ((), ())
    if configured.scopes is not None:
        return scope_union(configured.scopes, wanted)
    scopes = scope_union(had, wanted, found.scopes)
    offers_offline = scopes and _OFFLINE in (found.metadata.scopes_supported or ())
    return scope_union(scopes, [_OFFLINE]) if offers_offline else scopes


def answered_by(response: str, begun: Iterable[PendingSignIn]) -> PendingSignIn:
    """The sign-in to which the browser's query belongs."""
    states = parse_qs(response).get("state", [])
    for pending in begun if len(states) == 1 else ():
        if hmac.compare_digest(pending.state.encode(), states[0].encode(errors="replace")):
            return pending
    raise SignInIncomplete("The response has the wrong state: it belongs to no sign-in that you have begun.")


async def finish(fetcher: OAuthFetcher, pending: PendingSignIn, response: str) -> SignIn:
    sign_in, values = pending.sign_in, parse_qs(response, keep_blank_values=True)
    # This comes first, since even the error of another issuer must not be shown (RFC 9207, 2.4).
    if (pending.needs_iss or "iss" in values) and values.get("iss") != [sign_in.issuer]:
        fault = "the wrong iss" if "iss" in values else "no iss"
        raise SignInIncomplete(f"The response has {fault}, so it may not be from {quoted(sign_in.issuer)}.")
    code, *other_codes = values.get("code", [""])
    if "error" in values:
        said = ": ".join(values["error"][:1] + values.get("error_description", [])[:1])
        verdict = "was denied" if values["error"] == ["access_denied"] else "failed"
        text = f"The sign-in {verdict}: {quoted(said.replace(code, ''))}."
        if not sign_in.scopes:
            text += " It asked for no scope. If the issuer needs one, set scopes (--scope)."
        elif values["error"] == ["invalid_scope"]:
            text += f" It asked for {' '.join(sign_in.scopes)}. A logout forgets the earlier scopes."
        raise SignInIncomplete(text, values["error"][0])
    if not code or other_codes:
        raise SignInIncomplete("The response has no single code.")
    form = {
        "code": code,
        "code_verifier": pending.verifier,
        "redirect_uri": pending.redirect_uri,
        "resource": sign_in.resource,
    }
    post = poster(fetcher, sign_in.token_endpoint)
    return structs.replace(
        sign_in, tokens=await messages.request_tokens(post, sign_in.client, "authorization_code", form)
    )


def poster(fetcher: OAuthFetcher, endpoint: str, name: str = "token endpoint") -> messages.Post:
    return lambda headers, body: fetcher.request(
        "POST", endpoint, f"The issuer's {name}", headers, content=body, seconds=_TOKEN_TIMEOUT
    )
