"""Tells a client that the upstream session which ran its last call has ended, and taken its state with it."""

import functools
import hashlib

from msgspec import structs

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.errors import BridgeError
from bridge.core.interface import (
    Call,
    Caller,
    CallPeer,
    Client,
    HeldState,
    Loss,
    Outcome,
    Upstream,
    Wrapper,
    tells_of_loss,
)
from bridge.protocol.capabilities import Profile
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.questions import is_input_required
from bridge.protocol.raw_json import encode, fields, member, with_meta
from bridge.protocol.revisions import is_logged

_META_KEY = "mcp-bridge/stateLost"
_CACHED_BYTES = 1024  # of what a client says of itself


class LatestStates(BoundedDict[bytes, HeldState]):
    """Where each client's latest call may have left state, by a digest that is the same in every process."""

    def __init__(self) -> None:
        super().__init__(limits.LIVE_CLIENT_SESSIONS)

    @property
    def losses(self) -> dict[bytes, Loss]:
        """Those that their clients have not been told of."""
        return {key: state.loss for key, state in self.items() if state.loss}

    def add_losses(self, losses: dict[bytes, Loss]) -> None:
        for key, loss in losses.items():
            self[key] = HeldState(loss)


class LossNotices(Wrapper):
    """Marks a client's first result after a loss of state.

    It fails no call, since most servers keep nothing that matters. A legacy client whose mode promises to
    keep its state is stopped before it gets here, by a 404 or an error.
    """

    def __init__(self, inner: Upstream, latest: LatestStates) -> None:
        super().__init__(inner)
        self._latest = latest

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        try:
            outcome = await self.inner.call(call, peer)
        except BridgeError as cause:
            if tells_of_loss(cause.reply):
                self._latest.pop(_key(call.client), None)
            raise
        if outcome.state is None or call.client.handle:  # a handle whose session has ended is refused
            return outcome
        earlier = self._latest.get(key := _key(call.client))
        if earlier and earlier.loss and earlier is not outcome.state:
            if outcome.reply.failed or is_input_required(outcome.reply):
                return outcome  # the notice waits for a result that the client is sure to see
            self._latest[key] = outcome.state
            return _with_notice(call, peer, outcome, earlier.loss)
        self._latest[key] = outcome.state
        return outcome


def _key(client: Client) -> bytes:
    """Tells clients apart. A modern one has no id, so this goes by what it says of itself."""
    if client.client_session:
        return client.client_session.nonce
    info = bytes(client.info or b"")
    is_small = len(info) + len(client.profile.extensions) <= _CACHED_BYTES
    may_keep = is_small and client.caller.authorization is None  # a token should not outlive its calls
    return (_known_digest if may_keep else _digest)(client.caller, client.profile, info)


def _digest(caller: Caller, profile: Profile, info: bytes) -> bytes:
    traits = sorted(profile.abilities), profile.extensions, profile.roots, profile.tasks
    return hashlib.sha256(encode([caller, traits, info])).digest()[:16]


_known_digest = functools.lru_cache(maxsize=256)(_digest)


def _with_notice(call: Call, peer: CallPeer, outcome: Outcome, loss: Loss) -> Outcome:
    """Name the cause in the result's `_meta`, and in a log message if the client may be sent one."""
    if outcome.server.offers("logging") and is_logged("warning", call.log_level or "debug"):
        text = f"The server's earlier session has ended ({loss}), and what calls had left in it is gone."
        peer.notify(
            Notification("notifications/message", fields(level="warning", logger="mcp-bridge", data=text))
        )
    body = outcome.reply.body
    meta = member(body, "_meta") | fields(**{_META_KEY: loss})
    return structs.replace(outcome, reply=Reply(with_meta(body, meta)))
