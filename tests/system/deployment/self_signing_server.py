"""A server on the official Python SDK that is its own authorization server, at the public URL given."""

import secrets
import socket
import sys
import time
from urllib.parse import urlencode

import uvicorn
from mcp.server.auth.provider import AccessToken, AuthorizationCode
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.responses import RedirectResponse

ROOT = sys.argv[1]
clients, logins, codes, tokens = {}, {}, {}, {}


class Provider:
    async def get_client(self, client_id):
        return clients.get(client_id)

    async def register_client(self, client_info):
        clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        logins[id := secrets.token_hex()] = client, params
        return f"{ROOT}/login?id={id}"

    async def load_authorization_code(self, client, authorization_code):
        return codes.pop(authorization_code, None)

    async def exchange_authorization_code(self, client, authorization_code):
        token = secrets.token_hex()
        tokens[token] = AccessToken(
            token=token, client_id=client.client_id, scopes=[], resource=f"{ROOT}/mcp"
        )
        return OAuthToken(access_token=token)

    async def load_access_token(self, token):
        return tokens.get(token)


auth = AuthSettings(
    issuer_url=ROOT,
    resource_server_url=f"{ROOT}/mcp",
    validate_token_resource=True,
    client_registration_options=ClientRegistrationOptions(enabled=True),
)
server = MCPServer("self-signing", auth=auth, auth_server_provider=Provider())


@server.custom_route("/login", ["GET"])
async def login(request):
    """A page that no metadata names."""
    client, params = logins.pop(code := request.query_params["id"])
    asked = params.model_dump() | {"scopes": []}
    codes[code] = AuthorizationCode(
        code=code, client_id=client.client_id, expires_at=time.time() + 60, **asked
    )
    return RedirectResponse(f"{params.redirect_uri}?{urlencode({'code': code, 'state': params.state})}")


@server.tool()
def run() -> str:
    return "ran"


listener = socket.create_server(("127.0.0.1", 0))
print(f"listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="warning")).run([listener])
