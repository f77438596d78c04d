"""`recorded_example.py JOURNAL MODULE ARGS` runs an example of the SDK as it is, and watches its HTTP.

The journal gets a line for each request, before the client hears the response: its `path`, `authorization`,
`session` and `body`, and for the token endpoint the token that was `issued`.
"""

import ipaddress
import json
import runpy
import sys
from pathlib import Path

import uvicorn

JOURNAL, MODULE = Path(sys.argv.pop(1)), sys.argv.pop(1)
startup = uvicorn.Server.startup


def recorded(app):
    async def serve(scope, receive, send):
        headers, body = {name.decode(): value.decode() for name, value in scope["headers"]}, bytearray()

        def write(**more):
            entry = {"path": scope["path"], "body": body.decode()} | more
            entry |= {"authorization": headers.get("authorization"), "session": headers.get("mcp-session-id")}
            with JOURNAL.open("a") as journal:
                journal.write(json.dumps(entry) + "\n")

        async def read():
            message = await receive()
            body.extend(message.get("body", b""))
            return message

        async def respond(message):
            if scope["path"] != "/token":
                if message["type"] == "http.response.start":
                    write()
            elif message.get("body"):
                write(issued=json.loads(message["body"]).get("access_token"))
            await send(message)

        await app(scope, read, respond)

    async def dispatch(scope, receive, send):
        await (serve if scope["type"] == "http" else app)(scope, receive, send)

    return dispatch


async def start_recorded(server, sockets=None):
    server.config.loaded_app = recorded(server.config.loaded_app)
    await startup(server, sockets)
    addresses = [each.getsockname()[0] for listener in server.servers for each in listener.sockets]
    assert all(ipaddress.ip_address(each).is_loopback for each in addresses), addresses
    print(f"listening on 127.0.0.1:{server.config.port}", flush=True)


uvicorn.Server.startup = start_recorded
runpy.run_module(MODULE, run_name="__main__")
