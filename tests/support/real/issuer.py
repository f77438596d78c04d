"""An OAuth authorization server on loopback, which consents to everything."""

import base64
import hashlib
import json
import threading
import time
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.puppet import sockets


class Handler(sockets.Handler):
    def serve(self):
        issuer, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        issuer.paths.append(url.path)
        issuer.open.wait(30)
        if issuer.broken:
            self.answer(*issuer.broken)
        elif url.path == "/.well-known/oauth-authorization-server":
            endpoints = {
                f"{name}_endpoint": f"{issuer.url}/{name}"
                for name in ("authorization", "token", "registration")
            }
            supported = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            self.answer(
                200, json.dumps({"issuer": issuer.url, "jwks_uri": issuer.jwks_url} | endpoints | supported)
            )
        elif url.path == "/keys":
            public = [
                jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": id}
                for id, key in issuer.keys.items()
            ]
            self.answer(200, json.dumps({"keys": public}))
        elif url.path == "/registration":
            self.answer(201, json.dumps(json.loads(body) | {"client_id": "registered"}))
        elif url.path == "/authorization":
            issuer.consent = asked = dict(parse_qsl(url.query))
            self.answer(
                302, location=f"{asked['redirect_uri']}?{urlencode({'code': 'c', 'state': asked['state']})}"
            )
        elif url.path == "/token":
            self.grant(dict(parse_qsl(body)))
        else:
            self.answer(404)

    do_GET = do_POST = serve

    def grant(self, form):
        issuer = self.server
        issuer.grants.append(form | {"authorization": self.headers["authorization"]})
        if form["grant_type"] == "authorization_code":
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            assert proof.rstrip(b"=").decode() == issuer.consent["code_challenge"]
            token = issuer.token(form["resource"], scope=issuer.consent["scope"])
        else:
            token = f"granted-{len(issuer.grants)}"
        self.answer(
            200, json.dumps({"access_token": token, "token_type": "Bearer", "expires_in": issuer.lifetime})
        )


class Issuer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.jwks_url = f"{self.url}/keys"
        self.paths, self.grants = [], []
        self.lifetime = 3600
        self.broken = None  # what to answer instead
        self.open = threading.Event()  # while it is clear, requests hang
        self.open.set()
        self.rotate("first")
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def rotate(self, id):
        self.keys = {id: ec.generate_private_key(ec.SECP256R1())}

    def token(self, audience, **changes):
        claims = {
            "iss": self.url,
            "aud": audience,
            "sub": "ada",
            "exp": time.time() + 600,
            "scope": "mcp",
        } | changes
        [(id, key)] = self.keys.items()
        return jwt.encode({k: v for k, v in claims.items() if v is not None}, key, "ES256", {"kid": id})
