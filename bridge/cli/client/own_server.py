"""A server that one user has to themselves, as under `stdio`, `tools` and `call`."""

import hashlib
from pathlib import Path
from typing import Literal

import trio
from msgspec import structs

from bridge.cli.sign_in.own import state_home, with_own_sign_in
from bridge.config.validate_server import with_variables
from bridge.core.interface import ANONYMOUS, Upstream
from bridge.core.settings import ServerSettings
from bridge.routing.generation import Generation
from bridge.upstream.child_environment import withheld_variables


def as_users_own(server: ServerSettings, spoken_for: set[str]) -> ServerSettings:
    """A server as the user could have launched or reached it, with no bridge and no other caller."""
    if server.command:  # the client chose the bridge's environment for its servers
        variables = withheld_variables(server).items()
        server = with_variables(server, {name: value for name, value in variables if value not in spoken_for})
    following = server.next and structs.replace(
        server.next, server=as_users_own(server.next.server, spoken_for)
    )
    sign_in: Literal["shared"] | None = "shared" if server.sign_in else None
    return with_own_sign_in(structs.replace(server, allow=None, next=following, sign_in=sign_in))


def findings_dir(server: ServerSettings) -> str | None:
    """A place under the user's state directory.

    Each of these commands starts afresh, so without this it would forget what it learned of the server.
    """
    if (home := state_home()) is None or server.command is None:
        return str(home) if home else None
    # One command, such as `python server.py` or `npm start`, is another server in each project.
    try:
        project = Path(server.cwd or "").resolve()
    except OSError:  # the working directory has been deleted
        return None
    return str(home / "projects" / hashlib.sha256(bytes(project)).hexdigest()[:16])


def signing_in(inner: Upstream, generation: Generation, nursery: trio.Nursery) -> Upstream:
    """`inner`, made to open the browser if the generation's server wants a sign-in."""
    if generation.accounts is None:
        return inner
    from bridge.cli.sign_in.on_demand import SignInOnDemand  # it needs an HTTP client

    return SignInOnDemand(inner, generation.accounts.of(ANONYMOUS), nursery)
