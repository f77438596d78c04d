"""What a server's command inherits of the bridge's environment, and advice for when that is too little."""

import os
import re

from bridge.core.settings import INHERITED_VARIABLES, ServerSettings

OWN_PREFIX = "MCP_BRIDGE_"  # of the variables that are meant for the bridge, such as its token
_NAMED = 5  # variables at most, in one piece of advice


def environment(settings: ServerSettings, caller_name: str = "") -> dict[str, str]:
    inherited = {
        key: value for key, value in os.environ.items() if key in INHERITED_VARIABLES or key[:3] == "LC_"
    }
    return inherited | settings.env_for(caller_name)


def withheld_variables(settings: ServerSettings) -> dict[str, str]:
    """The variables that a command is not given, except those that are the bridge's own."""
    given = environment(settings)
    return {
        key: value for key, value in os.environ.items() if key not in given and not key.startswith(OWN_PREFIX)
    }


def advice_on_variables(settings: ServerSettings, stderr: str) -> str | None:
    """How to give a command that has failed the variables that it was not given. None if it has them all.

    It names those that `stderr` mentions, and never a value.
    """
    if settings.command is None or not (withheld := set(withheld_variables(settings))):
        return None
    mentioned = sorted(withheld.intersection(re.findall(r"\w{3,}", stderr)))[:_NAMED]
    name = mentioned[0] if mentioned else "NAME"
    lack = f"was not given {', '.join(mentioned)}" if mentioned else "inherits only PATH, HOME and the like"
    return f'The command {lack}. Pass a variable on with --env {name}, or env = {{ {name} = "${{{name}}}" }}.'
