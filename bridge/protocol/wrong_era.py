"""The replies with which a server of both eras shows that a call was made in the wrong one.

No listing says which era a tool needs, and no error code is set aside for this. So each row has the words of
one SDK, from its source. The Java, Kotlin and Swift SDKs speak only the legacy era, and so have no row.
"""

import re
from typing import NamedTuple

from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import Fields, read, size_of
from bridge.protocol.revisions import Era
from bridge.protocol.to_modern import is_failure

_LONGEST = 8192  # bytes of a reply that may be one of these. A larger one is not read


class Sign(NamedTuple):
    """A failure that an SDK reports after a tool has begun, and the era in which that tool would work."""

    sdk: str
    needs: Era
    words: str  # a regular expression
    needs_session: bool = True  # a legacy server with no sessions cannot ask either


SIGNS = (
    Sign("Python", "legacy", r"this transport context has no back-channel for server-initiated requests"),
    Sign("Python", "modern", r"^Handler returned an invalid result"),
    Sign("TypeScript, Go", "legacy", r"cannot be sent while serving a request on"),
    Sign("TypeScript", "legacy", r"cannot be signalled by throwing UrlElicitationRequiredError", False),
    Sign("TypeScript", "modern", r"returned an input-required result, but this request is served on"),
    Sign("TypeScript", "modern", r"per-request legacy serving"),
    Sign("C#", "legacy", r"(Elicitation is|Sampling is|Roots are) not supported in stateless mode"),
    Sign("C#", "modern", r"returned an incomplete result, but the server is stateless"),
    Sign("PHP", "legacy", r"This protocol revision has no server-initiated requests"),
    Sign("Ruby", "legacy", r"Server-initiated requests are not available in the modern lifecycle"),
    Sign("Ruby", "modern", r"input_required results require the"),
    Sign("Rust", "modern", r"InputRequiredResult requires negotiated protocol version"),
    Sign("FastMCP", "legacy", r"via server-initiated requests is unavailable on"),
    Sign("FastMCP", "modern", r"returned an InputRequiredResult to request client input"),
)

# A tool may catch its failure to ask, and repeat the SDK's words in a result that is not marked as an error.
_CAUGHT = [(sign, re.compile(sign.words.encode())) for sign in SIGNS if sign.needs == "legacy"]
_LONGEST_CAUGHT = 2048  # bytes. A larger result is more likely a document that quotes those words

# What a server says of a request that it will not run at all in the request's era.
_REFUSALS: dict[Era, re.Pattern[str]] = {
    "modern": re.compile(
        r"initiali[sz](e|ation)( request)? (is )?(required|first|(was |is )?not complete)|not (yet |been )*"
        r"initiali[sz]ed|before (\w+ )?initiali[sz]|(must|expected?) (\w+ ){0,2}initiali[sz]e"
        r"|(missing|no valid|no) (mcp.)?session|serves the handshake protocol era",
        re.IGNORECASE,
    ),
    "legacy": re.compile(
        r"params\._meta must be an object|missing the required _meta envelope|request _meta is missing"
    ),
}


def complaint_in(reply: Reply) -> str:
    """The words of an error, or of a tool's result that is marked as one. Empty for any other reply."""
    if not is_failure(reply) or size_of(reply.body) > _LONGEST:
        return ""
    if reply.failed:
        return read(reply.body, "message", str) or ""
    blocks = read(reply.body, "content", list[Fields])
    return " ".join(read(block, "text", str) or "" for block in blocks or ())


def sign_in(complaint: str, era: Era) -> Sign | None:
    """The row that a failure in `era` matches, if it shows that the call needs the other era."""
    return next((sign for sign in SIGNS if sign.needs != era and re.search(sign.words, complaint)), None)


def caught_sign_in(result: Reply, params: Fields) -> Sign | None:
    """The row whose words a modern server's good result repeats, unless they were in the call's `params`."""
    if len(content := result.body.get("content", b"")) <= _LONGEST_CAUGHT:
        for sign, words in _CAUGHT:
            if words.search(bytes(content)) and not words.search(bytes(params.get("arguments", b""))):
                return sign
    return None


def sounds_refused(complaint: str, era: Era) -> bool:
    """Whether an error may mean that the server runs no request of `era`. A tool could say the same."""
    return _REFUSALS[era].search(complaint) is not None
