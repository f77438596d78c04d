"""Sealed tokens: encrypted, authenticated, and bound to a purpose.

Format 1 is unpadded URL-safe Base64 of: the byte 1, a 3-byte label of the secret, an 18-byte salt, and
AES-256-GCM of the claims as MessagePack. Each token has a key of its own, HMAC-SHA256 of that header and
the purpose under the secret, so there is no limit to how many one secret may seal.
"""

import base64
import hmac
import secrets
from collections.abc import Sequence
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct, field

T = TypeVar("T", bound=msgspec.Struct)

_FORMAT = b"\x01"
_LABELLED = 4  # bytes of the format and the label
_HEADER = 22  # those, and the salt
_NONCE = bytes(12)  # a fixed nonce is safe, since no key is used twice


def _text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _cipher(secret: bytes, header: bytes, purpose: str) -> AESGCM:
    return AESGCM(hmac.digest(secret, header + purpose.encode(), "sha256"))


def _bytes(token: str) -> bytes:
    """Decode a token. The result is empty unless the token is in format 1, and spelt as `_text` spells it."""
    try:
        data = base64.urlsafe_b64decode(token + "==")
    except ValueError:
        return b""
    return data if _text(data) == token and data.startswith(_FORMAT) and len(data) > _HEADER else b""


class Sealer:
    """Seals and opens tokens. The first secret encrypts new tokens, and any of the secrets can decrypt."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self.use(keys)

    def use(self, keys: Sequence[bytes]) -> None:
        self._secrets = {(_FORMAT + hmac.digest(key, b"label", "sha256"))[:_LABELLED]: key for key in keys}

    @property
    def keys(self) -> list[bytes]:
        return list(self._secrets.values())

    def seal(self, purpose: str, claims: msgspec.Struct) -> str:
        label, secret = next(iter(self._secrets.items()))
        header = label + secrets.token_bytes(_HEADER - _LABELLED)
        cipher = _cipher(secret, header, purpose)
        return _text(header + cipher.encrypt(_NONCE, msgspec.msgpack.encode(claims), None))

    def open(self, purpose: str, token: str, kind: type[T]) -> T | None:
        """The token's claims, or None unless it was sealed for this purpose and is unaltered."""
        data = _bytes(token)
        if (secret := self._secrets.get(data[:_LABELLED])) is None:
            return None
        try:
            claims = _cipher(secret, data[:_HEADER], purpose).decrypt(_NONCE, data[_HEADER:], None)
            return msgspec.msgpack.decode(claims, type=kind)
        except (InvalidTag, msgspec.DecodeError):
            return None

    def why_unopened(self, token: str) -> str:
        """What is wrong with a token that did not open, to follow its name in a sentence."""
        if (data := _bytes(token)) and data[:_LABELLED] not in self._secrets:
            return (
                "was sealed with a secret that this bridge does not have. It restarted without a state_dir, "
                "or the secret was withdrawn, or its replicas disagree on secret_file."
            )
        return "was altered, or was not issued to this caller for this server."

    def digest(self, purpose: str, data: bytes) -> str:
        """A keyed hash, under the oldest secret so that adding one does not change it."""
        secret = next(reversed(self._secrets.values()))
        return _text(hmac.digest(secret, b"\0%s\0%s" % (purpose.encode(), data), "sha256")[:18])


class Node(Struct, array_like=True, frozen=True):
    """One run of one bridge process, as a token names it, so that a follow-up can find that process."""

    run: bytes = field(default_factory=lambda: secrets.token_bytes(6))
    address: str = ""  # where other replicas reach it
