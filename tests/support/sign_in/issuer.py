"""An issuer that rotates refresh tokens, and the puppets that it protects, in memory or on sockets."""

import base64
import hashlib
import json
import secrets
import threading
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

ENDPOINTS = "authorization", "token", "registration", "revocation"
RESOURCE_METADATA = "/.well-known/oauth-protected-resource/mcp"


@dataclass
class Grant:
    user: str
    client: str
    resource: str
    scopes: list
    is_revoked: bool = False


class StrictIssuer:
    """Takes over an HTTP puppet's port. The user who consents is named in the browser's `user` header.

    Whatever it issues is in `issued`. A refresh token that is used twice revokes its grant.
    """

    def __init__(self, http, url=None):
        self.url = url or f"http://127.0.0.1:{http.server_port}"
        self.metadata = {f"{name}_endpoint": f"{self.url}/{name}" for name in ENDPOINTS} | {
            "issuer": self.url,
            "code_challenge_methods_supported": ["S256"],
            "authorization_response_iss_parameter_supported": True,
        }
        self.response = {}  # changes to the query with which the browser is sent back; None removes a member
        self.token_response = {}  # likewise
        self.broken = {}  # by path, what to answer instead
        self.wants_id_in_body = False
        self.redirects = {}  # by path
        self.lifetime, self.delay = 3600, 0  # of an access token, and of the response that brings it
        self.clients, self.refuses_registered_scopes = {}, False
        self.requests, self.headers, self.issued = [], [], []
        self._codes, self._access, self._refresh, self._spent = {}, {}, {}, set()
        self._runtime, self._lock = http.runtime, threading.Lock()
        http.serve = self._serve

    def asked(self, endpoint, **having):
        return [
            form for path, form in self.requests if path == f"/{endpoint}" and having.items() <= form.items()
        ]

    @property
    def refreshes(self):
        return self.asked("token", grant_type="refresh_token")

    def grant_of(self, header):
        grant, until = self._access.get((header or "").removeprefix("Bearer "), (None, 0))
        return grant if time.time() < until and not grant.is_revoked else None

    def expire(self):
        """End every access token early."""
        self._access.clear()

    def revoke(self):
        for grant in self._refresh.values():
            grant.is_revoked = True

    def leaks_in(self, *texts):
        return [secret for secret in self.issued if any(secret in text for text in texts)]

    def _new(self, kind):
        self.issued.append(f"{kind}-{secrets.token_hex(8)}")
        return self.issued[-1]

    async def _serve(self, request):
        url = urlsplit(request.path)
        form = (
            json.loads(request.body)
            if request.body[:1] == "{"
            else dict(parse_qsl(url.query or request.body))
        )
        self.requests.append((url.path, form))
        self.headers.append(dict(request.headers))
        if url.path in self.redirects:
            request.answer(307, location=self.redirects[url.path])
        elif url.path in self.broken:
            request.answer(*self.broken[url.path])
        elif url.path == "/.well-known/oauth-authorization-server":
            request.answer(200, json.dumps(_without_none(self.metadata)))
        elif url.path == "/registration" and "scope" in form and self.refuses_registered_scopes:
            request.answer(400, '{"error": "invalid_client_metadata"}')
        elif url.path == "/registration":
            secret = (
                {} if form["token_endpoint_auth_method"] == "none" else {"client_secret": self._new("secret")}
            )
            self.clients[id := f"client-{secrets.token_hex(4)}"] = form | secret
            request.answer(201, json.dumps(form | secret | {"client_id": id}))
        elif url.path == "/authorization":
            self._authorize(request, form)
        elif url.path in ("/token", "/revocation"):
            with self._lock:
                status, body = self._as_client(
                    request, form, self._token if url.path == "/token" else self._end
                )
            await self._runtime.sleep(self.delay)
            request.answer(status, json.dumps(body))
        else:
            request.answer(404)

    def _authorize(self, request, form):
        if form["redirect_uri"] not in self.clients.get(form["client_id"], {}).get("redirect_uris", ()):
            return request.answer(400, "unknown client or redirect")
        assert (form["response_type"], form["code_challenge_method"]) == ("code", "S256")
        self._codes[code := self._new("code")] = form | {"user": request.headers["user"] or "ada"}
        query = _without_none({"code": code, "state": form["state"], "iss": self.url} | self.response)
        return request.answer(302, location=f"{form['redirect_uri']}?{urlencode(query)}")

    def _as_client(self, request, form, act):
        id, secret = form.get("client_id"), form.get("client_secret")
        if basic := request.headers["authorization"]:
            if self.wants_id_in_body and not id:
                return 401, {"error": "unauthorized_client", "error_description": "Missing client_id"}
            id, secret = map(unquote, base64.b64decode(basic.removeprefix("Basic ")).decode().split(":"))
        if id not in self.clients or self.clients[id].get("client_secret") != secret:
            return 401, {"error": "invalid_client", "error_description": f"no {id} with {secret}"}
        return act(id, form)

    def _token(self, client, form):
        if form["grant_type"] == "client_credentials":
            grant = Grant(client, client, form["resource"], form.get("scope", "").split())
        elif form["grant_type"] == "refresh_token":
            grant = self._refresh.get(form["refresh_token"])
            if grant and form["refresh_token"] in self._spent:
                grant.is_revoked = True
            if "refresh_token" not in self.token_response:
                self._spent.add(form["refresh_token"])
        else:
            grant = self._redeem(form)
        if not grant or grant.is_revoked or (grant.client, grant.resource) != (client, form["resource"]):
            return 400, {"error": "invalid_grant", "error_description": f"not {form}"}
        self._access[access := self._new("access")] = grant, time.time() + self.lifetime
        self._refresh[refresh := self._new("refresh")] = grant
        body = {"access_token": access, "refresh_token": refresh, "expires_in": self.lifetime}
        return 200, _without_none(body | {"token_type": "Bearer"} | self.token_response)

    def _redeem(self, form):
        self.issued.append(form["code_verifier"])
        proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=")
        asked = self._codes.pop(form["code"], None)
        if asked and (asked["code_challenge"], asked["redirect_uri"]) == (
            proof.decode(),
            form["redirect_uri"],
        ):
            return Grant(asked["user"], asked["client_id"], asked["resource"], asked.get("scope", "").split())
        return None

    def _end(self, _, form):
        if grant := self._refresh.get(form["token"]):
            grant.is_revoked = True
        return 200, {}


class Guard:
    """Has an HTTP puppet take only an issuer's tokens. `served` has the user of each message that got in."""

    def __init__(self, http, issuer, origin=None):
        self.issuer, origin = issuer, origin or http.url.removesuffix("/mcp")
        self.url = f"{origin}/mcp"
        self.metadata = {
            "resource": self.url,
            "authorization_servers": [issuer.url],
            "scopes_supported": ["read"],
        }
        self.metadata_url = origin + RESOURCE_METADATA
        self.needs = {}  # the scope for each tool that needs one
        self.served, self.headers = [], []
        self._inner, http.serve = http.serve, self._serve

    def users_of(self, tool):
        return [user for user, message in self.served if message.get("params", {}).get("name") == tool]

    async def _serve(self, request):
        self.headers.append(dict(request.headers))
        if request.path.startswith("/.well-known/"):
            return request.answer(
                200 if request.path == RESOURCE_METADATA else 404, json.dumps(self.metadata)
            )
        header = request.headers["authorization"]
        grant, message = self.issuer.grant_of(header), json.loads(request.body or "{}")
        if grant is None or grant.resource != self.metadata["resource"]:
            challenge = f'Bearer resource_metadata="{self.metadata_url}"'
            return request.answer(
                401, json.dumps({"error": f"{header} is no good"}), www_authenticate=challenge
            )
        if (scope := self.needs.get(message.get("params", {}).get("name"))) not in (None, *grant.scopes):
            return request.answer(403, www_authenticate=f'Bearer error="insufficient_scope", scope="{scope}"')
        self.served.append((grant.user, message))
        return await self._inner(request)


def _without_none(values):
    return {key: value for key, value in values.items() if value is not None}


def add_protected(site, name="a", keys=(), issuer=None, **options):
    """Add a server with `keys` to a site, and return its guard. That has the `puppet` and the `issuer`."""
    issuer = issuer or StrictIssuer(site.puppet(over="http").http)
    puppet = site.add(name, keys, over="http", **options)
    guard = Guard(puppet.http, issuer)
    guard.puppet = puppet
    return guard
