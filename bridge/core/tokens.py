"""Sealed tokens: encrypted, authenticated, and bound to a purpose.

Format 1 is unpadded URL-safe Base64 of: the byte 1, a 24-byte salt, and AES-256-GCM of the claims as
MessagePack. Each token has a key of its own, HMAC-SHA256 of the salt and purpose under the secret, so
there is no limit to how many one secret may seal.
"""

import base64
import hmac
import secrets
from collections.abc import Sequence
from typing import TypeVar

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

T = TypeVar("T", bound=msgspec.Struct)

_FORMAT = b"\x01"
_HEADER = 25
_NONCE = bytes(12)


def _text(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _cipher(secret: bytes, header: bytes, purpose: str) -> AESGCM:
    return AESGCM(hmac.digest(secret, header + purpose.encode(), "sha256"))


class Sealer:
    """The first secret seals, and all of them open."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._secrets = keys

    def seal(self, purpose: str, claims: msgspec.Struct) -> str:
        header = _FORMAT + secrets.token_bytes(_HEADER - 1)
        cipher = _cipher(self._secrets[0], header, purpose)
        return _text(header + cipher.encrypt(_NONCE, msgspec.msgpack.encode(claims), None))

    def open(self, purpose: str, token: str, kind: type[T]) -> T | None:
        """The claims, or None unless `token` is exactly as this purpose sealed it."""
        try:
            data = base64.urlsafe_b64decode(token + "==")
        except ValueError:
            return None
        if _text(data) != token or not data.startswith(_FORMAT):
            return None
        for secret in self._secrets:
            try:
                claims = _cipher(secret, data[:_HEADER], purpose).decrypt(_NONCE, data[_HEADER:], None)
                return msgspec.msgpack.decode(claims, type=kind)
            except (InvalidTag, msgspec.DecodeError):
                continue
        return None
