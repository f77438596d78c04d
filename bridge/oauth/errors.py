"""Why a sign-in or a token could not be had."""

from bridge.core.errors import one_line

_SHOWN = 200  # characters


class OAuthError(Exception):
    """A step failed. The message is whole sentences, and holds no token, code or secret."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code  # the issuer's `error`, such as `invalid_grant`


class NoSignInOffered(OAuthError):
    """The server shows no sign of OAuth. It may want a key in a header, or nothing."""


class RequestRefused(OAuthError):
    """The issuer has understood a request and refused it. It is not just down or busy."""


class SignInIncomplete(OAuthError):
    """The user's part went wrong, as with a denied consent, so another attempt may succeed."""


def quoted(text: str) -> str:
    """Another party's words, as one short line in quotation marks."""
    return f'"{one_line(text[:_SHOWN])}"'
