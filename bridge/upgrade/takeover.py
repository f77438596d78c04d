"""The new process's side of the handover."""

import os
import socket
from contextlib import suppress

import msgspec
from msgspec import Struct

from bridge import __version__
from bridge.core.errors import ConfigError
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.http.listeners import Listener, Listeners
from bridge.upgrade.formats import VARIABLE, VERSION, Commit, HandedSocket, HandoverOffer, Progress
from bridge.upgrade.link import stream_of


class _Versioned(Struct):
    """The one field that every version of an offer has."""

    version: int


def inherited_socket(descriptor: int) -> socket.socket:
    sock = socket.socket(fileno=descriptor)
    sock.set_inheritable(False)
    return sock


class Takeover:
    """Talks to the process that started this one as its successor."""

    offer: HandoverOffer
    _lines: JsonLines

    def __init__(self, descriptor: int) -> None:
        self._socket = inherited_socket(descriptor)

    @classmethod
    def if_offered(cls) -> "Takeover | None":
        descriptor = os.environ.pop(VARIABLE, None)
        return cls(int(descriptor)) if descriptor else None

    def begin(self, detach: bool) -> None:
        """Read the offer. Raises `ConfigError`.

        To `detach` is to go on in a new process whose parent is the service manager. Before version 255,
        systemd notices the end of a service's main process only if that is its own child.
        """
        with self._socket.makefile("rb") as file:
            line = file.readline()
        if not line:
            raise ConfigError("The process that started this one has gone.")
        if (version := msgspec.json.decode(line, type=_Versioned).version) != VERSION:
            raise ConfigError(
                f"Release {__version__} cannot take over in format {version}. Restart the bridge."
            )
        self.offer = msgspec.json.decode(line, type=HandoverOffer)
        if detach:
            parent_gone, parent_alive = os.pipe()
            if child := os.fork():
                self._tell(Progress(child, __version__))
                os._exit(0)
            os.close(parent_alive)
            os.read(parent_gone, 1)  # so that the parent's message comes first
            os.close(parent_gone)
        else:
            self._tell(Progress(os.getpid(), __version__))

    def refuse(self, why: str) -> None:
        self._tell(Progress(os.getpid(), __version__, why))

    def _tell(self, progress: Progress) -> None:
        with suppress(OSError):
            self._socket.sendall(msgspec.json.encode(progress) + b"\n")

    def listeners(self) -> Listeners:
        def listener(handed: HandedSocket) -> Listener:
            return Listener(inherited_socket(handed.descriptor), handed.inherited)

        offer = self.offer
        control = listener(offer.control) if offer.control else None
        return Listeners(list(map(listener, offer.main)), list(map(listener, offer.admin)), control)

    async def commit(self) -> Commit:
        """Say that this process is ready, and wait to be told to take over. Raises `Disconnected`."""
        self._lines = JsonLines(stream_of(self._socket))
        await self._lines.send(Progress(os.getpid(), __version__))
        return await self._lines.receive(Commit)

    async def confirm(self, need_restart: list[str]) -> None:
        """Say that this process is now the main one."""
        with suppress(Disconnected):
            await self._lines.send(Progress(os.getpid(), __version__, need_restart=need_restart))

    async def wait_until_released(self) -> None:
        """Return when the old process has done its part, which includes telling systemd."""
        with self._lines, suppress(Disconnected):
            await self._lines.receive(object)
