"""The calls of legacy clients that wait for an answer. A modern client's are known to its front."""

import trio
from msgspec import Struct

from bridge.core.interface import Call, Origin


class WaitingCall(Struct, frozen=True):
    """A call whose question is with its client."""

    call: Call
    since: float


class WaitingCalls:
    """One server's, by what they wait in."""

    def __init__(self) -> None:
        # A legacy server has asked, and is still running the call. The key is the call's peer.
        self.in_call: dict[object, WaitingCall] = {}
        # A modern server has ended a round, and nothing runs until the retry. The key is the round's origin.
        self.between_rounds: dict[Origin, WaitingCall] = {}

    def __len__(self) -> int:
        return len(self.in_call) + len(self.between_rounds)

    def note_question(self, peer: object, call: Call) -> None:
        self.in_call[peer] = WaitingCall(call, trio.current_time())

    def note_round(self, origin: Origin, call: Call) -> None:
        self.between_rounds[origin] = WaitingCall(call, trio.current_time())
