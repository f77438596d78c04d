"""One sign-in in the user's browser, wherever the account is kept."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from urllib.parse import parse_qsl, urlsplit

import trio

from bridge.cli import terminal
from bridge.cli.sign_in.redirect import RedirectListener, is_response
from bridge.core.net import is_confidential, is_loopback_redirect
from bridge.oauth.errors import OAuthError, SignInIncomplete
from bridge.oauth.fetcher import parsed
from bridge.oauth.steps import SIGN_IN_TIMEOUT, SignInStep, StepResult, TakeStep
from bridge.protocol.framing import LineReader
from bridge.upstream.child_environment import OWN_PREFIX

# Seconds for the right response after one with a wrong `state`. A stale tab or a forgery must not beat the
# real one, and yet an issuer that mangles `state` must give an error, and not a long wait.
_AFTER_WRONG_STATE = 3
_PASTED_BYTES = 2**16
_WRONG_STATE = "The response has the wrong state: it belongs to another sign-in, or was forged."


async def sign_in(take: TakeStep, opens: bool = True, reads_paste: bool = False) -> StepResult:
    """Send the user to the issuer, and finish with what comes back. Raises `OAuthError`."""
    with ExitStack() as stack:
        listener = stack.enter_context(closing(RedirectListener()))
        url = parsed((await take(SignInStep("begin", listener.uri))).url, "The page for signing in")
        asked = dict(parse_qsl(url.query.decode()))
        redirect_uri = asked.get("redirect_uri", "")
        if not (is_loopback_redirect(redirect_uri) and is_confidential(url.scheme, url.host)):
            raise OAuthError("The page for signing in is not HTTPS, or would not come back to this machine.")
        if redirect_uri != listener.uri:
            listener = stack.enter_context(closing(RedirectListener(redirect_uri)))
        attempt = _Attempt(take, asked.get("state", ""))
        with attempt.waiting:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(listener.serve, attempt.answer)
                terminal.notice(f"To sign in, open this in a browser:\n{url}")
                if reads_paste:
                    terminal.notice(
                        "If that browser is on another machine, paste the address that it ends at:"
                    )
                    nursery.start_soon(_read_paste, attempt)
                if opens:
                    open_page(str(url))
    if isinstance(attempt.outcome, OAuthError):
        raise attempt.outcome
    return attempt.outcome


class _Attempt:
    """Takes responses from the listener and the terminal, and finishes with the first that is its own."""

    def __init__(self, take: TakeStep, state: str) -> None:
        self.waiting = trio.move_on_after(SIGN_IN_TIMEOUT)
        minutes = SIGN_IN_TIMEOUT // 60
        self.outcome: StepResult | OAuthError = SignInIncomplete(
            f"Nobody signed in within {minutes} minutes."
        )
        self._take = take
        self._state = state
        self._is_answered = False

    async def answer(self, query: str) -> str:
        if self._is_answered:
            return "This sign-in has had its response."
        if dict(parse_qsl(query)).get("state") != self._state:
            self.outcome = SignInIncomplete(_WRONG_STATE)
            self.waiting.relative_deadline = min(self.waiting.relative_deadline, _AFTER_WRONG_STATE)
            return _WRONG_STATE
        self._is_answered, self.waiting.relative_deadline = True, SIGN_IN_TIMEOUT
        try:
            self.outcome = await self._take(SignInStep("finish", response=query))
        except OAuthError as cause:
            self.outcome = cause
        self.waiting.cancel()
        if isinstance(self.outcome, OAuthError):
            return f"mcp-bridge could not sign in. {self.outcome}"
        return "mcp-bridge is signed in. You can close this page."


async def _read_paste(attempt: _Attempt) -> None:
    """Read standard input to its end. It may be a file, so it cannot be waited on."""
    lines, has_ended = LineReader(_PASTED_BYTES), False
    while not has_ended:
        chunk = b""
        with suppress(OSError):
            chunk = await trio.to_thread.run_sync(os.read, 0, _PASTED_BYTES, abandon_on_cancel=True)
        has_ended = not chunk
        for line in lines.feed(chunk or b"\n"):
            text = line.decode(errors="replace").strip().strip("'\"<>") if isinstance(line, bytes) else "?"
            query = ""
            with suppress(ValueError):
                query = urlsplit(text).query
            if is_response(query) and "code_challenge=" not in query:
                await attempt.answer(query)
            elif text:
                terminal.notice("That is not it. Paste the whole address, which has code= in it:")


def open_page(url: str) -> None:
    """Open `$BROWSER`, or the system's, from another process.

    `webbrowser` may wait for the browser, and lets it have standard input and output, which are the client's.
    Without `TERM` it starts no text browser.
    """
    env = {
        name: value
        for name, value in os.environ.items()
        if name != "TERM" and not name.startswith(OWN_PREFIX)
    }
    command, nothing = [sys.executable, "-I", "-m", "webbrowser", url], subprocess.DEVNULL
    with suppress(OSError):
        subprocess.Popen(
            command, stdin=nothing, stdout=nothing, stderr=nothing, env=env, start_new_session=True
        )
