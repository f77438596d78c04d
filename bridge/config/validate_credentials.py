"""Checks of the keys that say who the bridge, or each of its callers, is to a server."""

from urllib.parse import urlsplit

from bridge.config import validate
from bridge.core.errors import ConfigError
from bridge.core.net import is_loopback_redirect
from bridge.core.settings import ClientCredentials, ServerSettings, SignInClient

_AUTHORIZATION_PARAMS = (
    *("response_type", "client_id", "redirect_uri", "scope", "state", "resource"),
    *("code_challenge", "code_challenge_method"),
)


def sets_authorization(server: ServerSettings) -> list[str]:
    """The keys that give a server's requests an `Authorization`."""
    ways = {"oauth": server.oauth, "forward_auth": server.forward_auth, "sign_in": server.sign_in}
    given = [key for key, value in ways.items() if value]
    if "authorization" in server.headers_for(""):
        return [*given, "headers.Authorization"]
    has_own = any("authorization" in server.headers_for(name) for name in server.per_caller)
    return [*given, "an Authorization in per_caller"] if has_own else given


def check_credentials(server: ServerSettings) -> None:
    if len(given := sets_authorization(server)) > 1:
        raise ConfigError(f"this and {given[1]} both set Authorization. Keep one.", key=given[0])
    if server.oauth:
        _check_grant(server.oauth)
    if server.sign_in or (server.oauth and server.oauth.token_url is None):
        if (server.url or "").startswith("unix:"):
            raise ConfigError("OAuth metadata is found only from an https:// or loopback URL.", key="url")
        validate.safe_url("url", server.url or "")
    if server.sign_in_client:
        if not server.sign_in:
            raise ConfigError(
                'this is for a server with sign_in = "shared" or "caller".', key="sign_in_client"
            )
        try:
            _check_client(server.sign_in_client)
        except ConfigError as error:
            raise error.under("sign_in_client") from None
    if server.forward_auth and (server.sessions == "single" or not server.isolate_callers):
        text = 'callers cannot share sessions. Remove "single" or isolate_callers.'
        raise ConfigError(text, key="forward_auth")
    if server.forward_auth and server.allow is not None:
        raise ConfigError("with forward_auth the server decides who may call. Remove this.", key="allow")
    if server.sessions == "single" and any(map(server.has_own_credentials, ["", *server.per_caller])):
        text = 'a caller with its own credentials shares no session. Remove sessions = "single".'
        raise ConfigError(text, key="sign_in" if server.sign_in == "caller" else "per_caller")


def _check_grant(grant: ClientCredentials) -> None:
    if grant.token_url is not None:
        validate.safe_url("oauth.token_url", grant.token_url)
    if grant.issuer is not None:
        validate.safe_url("oauth.issuer", grant.issuer)
        if grant.token_url is not None:
            raise ConfigError("this is for finding the token_url. Keep one of the two.", key="oauth.issuer")
    validate.scopes("oauth.scopes", grant.scopes)
    own = {"grant_type", "client_id", "client_secret"} | ({"scope"} if grant.scopes else set())
    own |= {"resource"} if grant.resource is not None else set()
    if taken := sorted(own & grant.params.keys()):
        raise ConfigError(
            "the bridge sets this parameter itself. Remove it.", key=("oauth", "params", taken[0])
        )


def _check_client(client: SignInClient) -> None:
    if (client.client_secret or client.auth_method) and not client.client_id:
        raise ConfigError("add this key, to go with the secret.", key="client_id")
    if client.auth_method and not client.client_secret:
        raise ConfigError(
            "this says how a client_secret is sent. Add one, or remove this.", key="auth_method"
        )
    if client.issuer is not None:
        validate.safe_url("issuer", client.issuer)
    if client.metadata_url is not None:
        validate.url("metadata_url", client.metadata_url)
        parts = urlsplit(client.metadata_url)
        if parts.scheme != "https" or not parts.path.strip("/") or parts.fragment:
            raise ConfigError(
                "give an HTTPS URL with a path, like https://example.com/client.json.", "metadata_url"
            )
    if client.redirect_uri is not None and not is_loopback_redirect(client.redirect_uri):
        text = "give a loopback URL with a port, like http://127.0.0.1:8976/callback."
        raise ConfigError(text, key="redirect_uri")
    validate.scopes("scopes", client.scopes or ())
    if taken := [name for name in _AUTHORIZATION_PARAMS if name in client.params]:
        raise ConfigError("the bridge sets this parameter itself. Remove it.", key=("params", taken[0]))
