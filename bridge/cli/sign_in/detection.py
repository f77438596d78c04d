"""Finds out whether a URL wants a sign-in. It sends no token, registers no client and opens no browser."""

from bridge.core.interface import ANONYMOUS
from bridge.core.settings import ServerSettings
from bridge.oauth.account import UserAccount
from bridge.oauth.context import SignInContext
from bridge.oauth.discovery import ask_without_token
from bridge.oauth.login import find_issuer


async def issuer_of(server: ServerSettings) -> str | None:
    """The issuer at which a server wants its users to sign in, or None if it shows no sign of that.

    Raises `OAuthError` if the server cannot be reached, or if its metadata allows no sign-in.
    """
    account = UserAccount(server, SignInContext(), ANONYMOUS)
    if (challenge := await ask_without_token(account.fetcher)) is None:
        return None
    found = await find_issuer(account, challenge)
    return None if found.is_guessed else found.metadata.issuer
