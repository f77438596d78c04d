"""The challenge with which a server asks for a token (RFC 6750, 3)."""

import re
from collections.abc import Iterable, Mapping

Challenge = Mapping[str, str]  # its parameters, such as `error`, `scope` and `resource_metadata`

# A name is tried only from its start, or one long word would hold up the event loop for a tenth of a second.
_PARAMETER = re.compile(r'(?<![\w-])([\w-]++)\s*+=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,"]+))')
_SCOPE = re.compile(r"[\x21\x23-\x5b\x5d-\x7e]{1,500}")  # RFC 6749, 3.3
_READ = 4096  # characters of a header
_MAX_SCOPES = 200


def challenge_in(headers: Mapping[str, str]) -> Challenge:
    found = _PARAMETER.findall(headers.get("www-authenticate", "")[:_READ])
    return {name.lower(): re.sub(r"\\(.)", r"\1", quoted) or bare for name, quoted, bare in found}


def lacks_scope(challenge: Challenge) -> bool:
    return challenge.get("error") == "insufficient_scope"


def scopes_in(challenge: Challenge) -> tuple[str, ...]:
    return scope_union(challenge.get("scope", "").split())


def scope_union(*lists: Iterable[str]) -> tuple[str, ...]:
    """The well-formed scopes of all the lists, each once, in their order."""
    return tuple(dict.fromkeys(filter(_SCOPE.fullmatch, (s for each in lists for s in each))))[:_MAX_SCOPES]
