"""What `login` and `logout` ask of an account. They and the daemon may be of different releases."""

from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import Struct

# A caller posts each step as a JSON-RPC request, to a route beside the server's `mcp`.
ROUTE, METHOD = "sign-in", "mcp-bridge/sign-in"
NO_SIGN_IN = "There was no sign-in."
SIGN_IN_TIMEOUT = 600  # seconds that a user has in the browser


class SignInStep(Struct, frozen=True):
    """One request."""

    step: Literal["begin", "finish", "logout"]
    redirect_uri: str = ""  # for `begin`: where the command listens
    response: str = ""  # for `finish`: the query with which the browser came back
    version: Literal[1] = 1


class StepResult(Struct, frozen=True):
    """The answer to a step that has succeeded."""

    # From `begin`: for the browser. Its `redirect_uri` is the configured one, if there is one.
    url: str = ""
    message: str = ""  # from the others: for the user
    is_stored: bool = True  # False if the change will last only as long as the process that made it


TakeStep = Callable[[SignInStep], Awaitable[StepResult]]  # raises `OAuthError`
