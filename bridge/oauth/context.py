"""What the accounts of one process share."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct, field

from bridge.core.interface import Caller
from bridge.core.settings import ServerSettings
from bridge.oauth.store import SignInStore

Advice = Callable[[ServerSettings, Caller], str]


class SignInContext(Struct):
    """Where a process keeps sign-ins, and how its users make one."""

    store: SignInStore = field(default_factory=SignInStore)
    advice: Advice = lambda *_: ""  # a sentence that ends in the command with which to sign in
    # The daemon signs in ahead of any call, and for each named server. A user's own commands sign in to a
    # URL, and only when that asks them to.
    is_daemon: bool = False


def store_in(state_dir: str | Path | None) -> SignInStore:
    return SignInStore(Path(state_dir, "sign-ins").absolute() if state_dir else None)
