"""A route as an OAuth protected resource: its URLs, its metadata (RFC 9728), its challenges (RFC 6750)."""

from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from bridge.core.settings import Jwt
from bridge.http.exchange import HttpError

WELL_KNOWN = "/.well-known/oauth-protected-resource"


def _advertised(jwt: Jwt) -> tuple[str, ...]:
    """The scopes that a client must ask for, which some issuers spell differently in the token."""
    return jwt.scopes if jwt.advertised_scopes is None else jwt.advertised_scopes


class Resource(Struct, frozen=True):
    """The server that a request is for, as the resource that its token's audience must name."""

    # The bridge's own URLs. They never come from a request, or its sender could choose the audience.
    roots: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()  # the path prefixes of the server's routes
    path: str = ""  # as requested
    host: bytes = b""  # the request's `Host` header

    @property
    def root(self) -> str:
        """The root URL that the client used, or else the first."""
        host = self.host.decode("latin-1").lower()
        return next((root for root in self.roots if urlsplit(root).netloc.lower() == host), self.roots[0])

    def is_named_by(self, audience: str) -> bool:
        scheme, _, rest = audience.removesuffix("/").partition("://")
        host, slash, path = rest.partition("/")
        url = f"{scheme.lower()}://{host.lower()}{slash}{path}"
        # A server's own prefix names it too, which for the only server is the bridge's root.
        routes = [prefix + leaf for prefix in self.prefixes for leaf in ("/mcp", "/sse", "")]
        return any(url == root + route for root in self.roots for route in routes)

    def metadata(self, jwt: Jwt) -> dict[str, object]:
        described = {"resource": self.root + self.path, "authorization_servers": [jwt.issuer]}
        scopes = {"scopes_supported": _advertised(jwt)} if _advertised(jwt) else {}
        return {**described, **scopes, "bearer_methods_supported": ["header"]}

    def challenge(
        self, jwt: Jwt | None, error: Literal["invalid_token", "insufficient_scope"] | None, text: str
    ) -> HttpError:
        """A 401 or 403 with `WWW-Authenticate`. `text` goes into that, so it must be the bridge's own."""
        parts = {"error": error, "error_description": text} if error else {}
        if jwt and self.roots:
            parts["resource_metadata"] = self.root + WELL_KNOWN + self.path
            parts["scope"] = " ".join(_advertised(jwt))
        listed = ", ".join(f'{key}="{value}"' for key, value in parts.items() if value)
        listed = listed or 'realm="mcp-bridge"'
        status = 403 if error == "insufficient_scope" else 401
        return HttpError(status, text, [(b"www-authenticate", f"Bearer {listed}".encode())])
