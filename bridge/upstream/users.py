"""The clients that use an upstream session, and whether they seem to have gone. Many never say so."""

import trio

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.interface import Client, ClientSessionPeer

DESERTED_AFTER = 10.0  # seconds. With no request or stream open for so long, a legacy client has gone


def is_absent(client_session: ClientSessionPeer) -> bool:
    since = client_session.absent_since
    return since is not None and since <= trio.current_time() - DESERTED_AFTER


class Users:
    """Remembers the latest clients of an upstream session that several may share."""

    def __init__(self) -> None:
        self._legacy: BoundedDict[bytes, ClientSessionPeer] = BoundedDict(limits.KNOWN_USERS)
        self._has_modern = False  # a modern client keeps nothing open, so it cannot be seen to leave

    def note(self, client: Client, does_work: bool) -> None:
        if client.client_session:
            self._legacy[client.client_session.nonce] = client.client_session
        elif does_work:
            self._has_modern = True

    @property
    def have_gone(self) -> bool:
        return not self._has_modern and all(each.ended or is_absent(each) for each in self._legacy.values())
