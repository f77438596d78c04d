"""What a request says of where it belongs, for a bridge that has replicas."""

from msgspec import Struct

from bridge.core.tokens import Node
from bridge.front.legacy.session_ids import SessionId
from bridge.protocol.jsonrpc import Request


class Affinity(Struct):
    owner: Node | None = None  # by a token that verifies
    only_there: bool = False  # no other replica could serve it, if its owner is gone
    session: SessionId | None = None
    requests: list[Request] = []  # that its response must answer
    follows_up: bool = False  # it starts nothing, so a draining replica still takes it
    endless: bool = False  # its response is a stream with no end of its own
