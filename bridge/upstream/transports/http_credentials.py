"""Where the token comes from that a caller's requests to a server carry."""

from typing import Protocol

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.interface import ANONYMOUS, Caller
from bridge.oauth.account import UserAccount
from bridge.oauth.challenge import Challenge
from bridge.upstream.transports.base import TransportContext


class TokenSource(Protocol):
    """A signed-in account, or the bridge's own grant."""

    async def header(self) -> str | None:
        """The `Authorization` to send, if there is a token. Raises `BridgeError`."""

    async def on_response(self, sent: str | None, status: int, challenge: Challenge, may_retry: bool) -> bool:
        """Learn from a response, and return whether to send its request again, with another token."""


class UserAccounts:
    """The accounts of a generation whose server has `sign_in`."""

    def __init__(self, context: TransportContext) -> None:
        self._settings = context.settings
        self._sign_ins = context.sign_ins
        self._known: BoundedDict[Caller, UserAccount] = BoundedDict(limits.KNOWN_ACCOUNTS)

    def of(self, caller: Caller) -> UserAccount:
        owner = caller if self._settings.sign_in == "caller" else ANONYMOUS
        self._known[owner] = account = self._known.get(owner) or UserAccount(
            self._settings, self._sign_ins, owner
        )
        return account

    async def aclose(self) -> None:
        self._known.clear()
