"""One run of one bridge. A token that refers to live state names the node that holds it."""

import secrets

from msgspec import Struct, field


class Node(Struct, array_like=True, frozen=True):
    run: bytes = field(default_factory=lambda: secrets.token_bytes(6))
    address: str = ""  # where other replicas reach it
