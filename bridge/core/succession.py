"""What the servers of a process must know of the upgrades before and after it."""

from typing import Literal

import trio
from msgspec import Raw

# The main process has the listeners. During a handover, the roles of both processes are undecided.
Role = Literal["main", "undecided", "predecessor"]


class Succession:
    """One process's place in a line of upgrades."""

    def __init__(self, role: Role = "main", findings: dict[str, Raw] | None = None) -> None:
        self.role = role
        self.findings = findings or {}  # what the predecessor had learned of servers, by `FindingsFile.key`
        # The runs of the processes that this one has followed. The ids that they issued to client sessions
        # stay good here, unless they have been revoked.
        self.ancestors: list[bytes] = []
        self._changed = trio.Event()

    @property
    def is_main(self) -> bool:
        """If so, it is this process that writes the files of usage and of ended sessions."""
        return self.role == "main"

    def become(self, role: Role) -> None:
        self.role = role
        self._changed.set()
        self._changed = trio.Event()

    async def decided(self) -> None:
        while self.role == "undecided":
            await self._changed.wait()
