"""The claims to `sticky` and `single` sessions."""

import hashlib
from typing import TYPE_CHECKING

from bridge.core.interface import Caller
from bridge.core.settings import ServerSettings
from bridge.daemon.fleet.claim import Claim
from bridge.daemon.server import Server
from bridge.upstream.offers import PoolKey
from bridge.upstream.session import Session

if TYPE_CHECKING:
    from bridge.daemon.fleet.directory import Directory

_LINGER = 10  # seconds for which a claim is kept with no session under it


def _key(server: str, caller: Caller | None) -> str:
    return f"{server}:{'single' if caller is None else hashlib.sha256(caller.name.encode()).hexdigest()[:32]}"


def claim_to(server: Server, caller: Caller | None) -> tuple[str, Claim]:
    """To a caller's `sticky` sessions or, with none, to the `single` one."""

    def sessions() -> list[Session]:
        every = (each for old in server.switch.generations for each in old.upstream.pools.sessions)
        return [each for each in every if caller is None or (each.key.caller == caller and not each.resident)]

    def give_up() -> None:
        for session in sessions():
            session.close("Another replica has taken over the session.")

    return _key(server.name, caller), Claim(_LINGER, lambda: bool(sessions()), give_up)


def may_open(directory: "Directory", settings: ServerSettings, pool: PoolKey) -> bool:
    """Requests come with a claim. This stops whatever else would open a session: a listener, a probe."""
    if settings.sessions not in ("sticky", "single") or pool.resident:
        return True
    return any(directory.holds(_key(settings.name, caller)) for caller in (None, pool.caller))
