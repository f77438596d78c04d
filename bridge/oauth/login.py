"""Signing an account in and out. What must be remembered between the steps is in the store.

It is kept under the account's own key. So a `state` is good only for the account that began it, and a reload,
an upgrade or a restart in between does no harm.
"""

import time

import trio

from bridge.core import limits
from bridge.core.net import is_loopback_redirect
from bridge.oauth import authorization, messages
from bridge.oauth.account import UserAccount
from bridge.oauth.challenge import Challenge
from bridge.oauth.discovery import Discovery, ask_without_token, discover
from bridge.oauth.errors import OAuthError, SignInIncomplete
from bridge.oauth.fetcher import resource_of
from bridge.oauth.records import PendingSignIn, PendingSignIns, SignIn
from bridge.oauth.registration import ClientBinding
from bridge.oauth.steps import NO_SIGN_IN, SignInStep, StepResult


async def take_step(account: UserAccount, step: SignInStep) -> StepResult:
    if step.step == "begin":
        return await _begin(account, account.configured.redirect_uri or step.redirect_uri)
    return await (_finish(account, step.response) if step.step == "finish" else _log_out(account))


def _binding(account: UserAccount) -> ClientBinding:
    configured = account.configured
    return ClientBinding(
        account.store, resource_of(account.settings.url or ""), configured.client_id, configured.issuer
    )


async def find_issuer(account: UserAccount, challenge: Challenge | None) -> Discovery:
    fetcher, earlier = account.fetcher, account.sign_in
    fetcher.check_scheme(account.settings.url or "", "The server's url")
    if challenge is None:
        challenge = await ask_without_token(fetcher)
    return await discover(
        fetcher, challenge, _binding(account).issuer or (earlier.issuer if earlier else None)
    )


async def _begin(account: UserAccount, redirect_uri: str) -> StepResult:
    # Any other redirect would let a caller have a stranger sign in, and take that person's account.
    if not is_loopback_redirect(redirect_uri):
        raise OAuthError("The redirect must be to loopback, like http://127.0.0.1:PORT/callback.")
    challenge, account.challenge = account.challenge, None
    found = await find_issuer(account, challenge)
    await _binding(account).admit(found.metadata.issuer, binds=not found.is_guessed)
    pending, url = await authorization.begin(
        account.fetcher,
        found,
        account.configured,
        redirect_uri,
        account.sign_in,
        account.take_proof_of_client(),
    )
    async with account.store.lock(account.key):
        await _keep(account, [*_begun(account), pending][-limits.PENDING_SIGN_INS :])
    return StepResult(url=url)


async def _finish(account: UserAccount, response: str) -> StepResult:
    async with account.store.lock(account.key):
        pending = authorization.answered_by(response, begun := _begun(account))
        await _keep(account, [each for each in begun if each is not pending])
    try:
        sign_in = await authorization.finish(account.fetcher, pending, response)
    except SignInIncomplete as cause:
        if cause.code:
            await account.forget_wanted_scopes()
        raise
    async with account.store.lock(account.key):
        is_stored = await account.store.write(account.key, sign_in)
    account.log.info("signed in", issuer=sign_in.issuer, scopes=sign_in.scopes)
    scopes = f", with the scope {' '.join(sign_in.scopes)}" if sign_in.scopes else ""
    return StepResult(message=f"Signed in at {sign_in.issuer}{scopes}.", is_stored=is_stored)


async def _log_out(account: UserAccount) -> StepResult:
    async with account.store.lock(account.key):
        sign_in = account.store.read(account.key, SignIn)
        await _keep(account, [])
        is_stored = await account.store.write(account.key, None) or account.store.directory is None
    if not (sign_in and sign_in.tokens):
        return StepResult(message=NO_SIGN_IN, is_stored=is_stored)
    account.log.info("signed out", issuer=sign_in.issuer)
    with trio.CancelScope(shield=True):  # nobody could revoke them later
        revoked = await _revoke(account, sign_in)
    return StepResult(message=f"Signed out. {revoked}", is_stored=is_stored)


async def _revoke(account: UserAccount, sign_in: SignIn) -> str:
    """Revoke the tokens (RFC 7009), and say how that went."""
    assert sign_in.tokens
    if not sign_in.revocation_endpoint:
        return "The issuer revokes no tokens, so they last until they expire."
    post = authorization.poster(account.fetcher, sign_in.revocation_endpoint, "revocation endpoint")
    failures = []
    for kind, token in ("refresh_token", sign_in.tokens.refresh), ("access_token", sign_in.tokens.access):
        try:
            if token:
                await messages.revoke(post, account.client_of(sign_in), kind, token)
        except OAuthError as cause:
            fate = (
                "lasts until it expires."
                if cause.code == "unsupported_token_type"
                else f"was not revoked. {cause}"
            )
            failures.append(f"The {kind.replace('_', ' ')} {fate}")
    return " ".join(failures) or "The tokens are revoked."


def _begun(account: UserAccount) -> list[PendingSignIn]:
    found = account.store.read(f"pending {account.key}", PendingSignIns) or PendingSignIns()
    return [each for each in found.begun if time.time() < each.until]


async def _keep(account: UserAccount, begun: list[PendingSignIn]) -> None:
    await account.store.write(f"pending {account.key}", PendingSignIns(tuple(begun)) if begun else None)
