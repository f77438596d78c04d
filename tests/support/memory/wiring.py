"""Everything that the in-memory harness imports from the bridge, or replaces in it."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import trio

from bridge.cli import process
from bridge.cli.main import main
from bridge.http.acceptor import Acceptor
from bridge.http.client_connection import ClientConnection
from bridge.http.exchange import WHOLE_RESPONSE
from bridge.http.listeners import Listener, Listeners
from bridge.upstream.transports.reaper import Reaper
from tests.support.memory.current import CURRENT
from tests.support.memory.servers import serve_asgi


def prepare(argv):
    """Run the command up to its event loop. Return what that would run, or None if the command refused."""
    loops = []
    with patch.object(trio, "run", lambda function, *args: loops.append(partial(function, *args))):
        main(argv)
    return loops[0] if loops else None


def command_handler(serve):
    """What the control socket would give each connection to, for a loop that `prepare` has returned."""
    [service] = serve.args
    return service.serve_command


@contextmanager
def installed():
    replacements = [
        (process, "bind_listeners", _bind),
        (process, "collect_less_often", _do_nothing),
        (Acceptor, "serve", _serve),
        (Acceptor, "close", _close),
        (ClientConnection, "start_tls", _stay_plain),
        # The reaper is a shell that signals real process groups.
        (Reaper, "watch", _do_nothing),
        (Reaper, "release", _do_nothing),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        yield


def _do_nothing(*_):
    pass


async def _stay_plain(*_):
    """In memory, an https URL is served as any other."""


def _bind(settings):
    daemon = CURRENT.get()
    daemon.ports = [daemon.listen(address) for address in settings.listen]
    daemon.admin_ports = [daemon.listen(settings.admin_listen)] if settings.admin_listen else []
    return Listeners(
        *([Listener(port, False) for port in each] for each in (daemon.ports, daemon.admin_ports))
    )


async def _serve(_, listener, app, tls):
    assert not tls(), "a test of TLS belongs in tests/system"

    async def plain_asgi(scope, receive, send):
        async def send_in_parts(event):
            if event["type"] == WHOLE_RESPONSE:
                await send(event | {"type": "http.response.start"})
                event = event | {"type": "http.response.body"}
            await send(event)

        await app(scope, receive, send_in_parts)

    await listener.socket.serve(partial(serve_asgi, plain_asgi))


async def _close(_):
    daemon = CURRENT.get()
    for port in daemon.ports + daemon.admin_ports:
        port.close()
    for port in daemon.ports + daemon.admin_ports:
        await port.until_idle()
