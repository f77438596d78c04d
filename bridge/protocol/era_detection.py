"""What a server's replies say of its era, and of whether it still knows an upstream session."""

import re

from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Reply, Request, Response
from bridge.protocol.raw_json import encode, member, read

# This is narrow on purpose. A match sends the call again, so a tool's own "session" error must not match.
_LOST_SESSION = re.compile(
    rb"(no valid|no|invalid|unknown|missing|expired)( or \w+)? (mcp.)?session"
    rb"|session( ?.?id)? (\S+ )?(not found|is invalid|(has |is )?expired|has been terminated)"
    rb"|server not initialized",
    re.IGNORECASE,
)
_WANTS_ENVELOPE = re.compile(rb"\b_meta\b|protocol.?version", re.IGNORECASE)
_READ = 4096  # bytes of an error that are searched
_SEARCHED = 2**16  # bytes of a whole HTTP body that are searched
# The codes with which the SDKs' HTTP layers refuse a request before any handler sees it.
_TRANSPORT_CODES = (-32000, -32001, jsonrpc.INVALID_REQUEST)


def listed_versions(probe: Reply) -> list[str]:
    """The versions that a reply to `server/discover` lists. They decide the era, not the reply's shape."""
    if probe.code == jsonrpc.UNSUPPORTED_VERSION:
        return read(member(probe.body, "data"), "supported", list[str]) or []
    return read(probe.body, "supportedVersions", list[str]) or []


def named_versions(refusal: Reply) -> set[str]:
    """Every revision that an error names. Legacy servers list theirs in its message or its `data`."""
    text = bytes(refusal.body.get("message", b""))[:_READ] + bytes(refusal.body.get("data", b""))[:_READ]
    return {name.decode() for name in re.findall(rb"\d{4}-\d\d-\d\d", text)}


def error_in(body: bytes) -> Response | None:
    """The error response that is all of an HTTP body, if it is one."""
    match jsonrpc.from_server(body):
        case [Response() as response] if response.reply.failed:
            return response
    return None


def may_be_outcome(body: bytes) -> bool:
    """Whether a response that looks like a refusal has a request's id, and so may be a tool's own error."""
    error = error_in(body)
    certain = (jsonrpc.HEADER_MISMATCH, jsonrpc.UNSUPPORTED_VERSION)
    return error is not None and isinstance(error.id, int) and error.reply.code not in certain


def words_of(body: bytes) -> bytes:
    """An HTTP body without its JSON-RPC envelope, which has the request's id."""
    error = error_in(body)
    return encode(error.reply.body) if error else body


def is_same_refusal(request: Request, body: bytes, checked: bytes) -> bool:
    """Whether a request got the words that a harmless one then got, which no tool can have chosen.

    Words may differ if they name a request or have a digit, as times and trace ids do.
    """
    names = (request.method.encode(), b"ping", b"server/discover", b"check")

    def general(refusal: bytes) -> list[bytes]:
        words = re.findall(rb"[\w/.+\x80-\xff-]+", words_of(refusal)[:_READ])
        return [word for word in words if word.strip(b".") not in names and not re.search(rb"\d", word)]

    return general(body) == general(checked)


def _error_that_may_refuse(status: int, body: bytes) -> Response | None:
    """With status 200, only a short body that may be an error is worth decoding."""
    return error_in(body) if status != 200 or (len(body) < 1024 and b"error" in body) else None


def refuses_legacy_session(status: int, body: bytes, has_id: bool) -> bool:
    """Whether an HTTP response shows that a legacy request did not run because its upstream session is over.

    The server may have forgotten the session, or have been replaced by a modern server.
    """
    error = _error_that_may_refuse(status, body)
    code, body = error.reply.code if error else None, body[:_SEARCHED]
    if status == 400 and code in (jsonrpc.HEADER_MISMATCH, jsonrpc.UNSUPPORTED_VERSION):
        return True
    if status == 400 and code in (jsonrpc.INVALID_PARAMS, *_TRANSPORT_CODES) and _WANTS_ENVELOPE.search(body):
        return True
    if status != 404 and not (has_id and status in (200, 400) and _LOST_SESSION.search(body[:1024])):
        return False
    if error and isinstance(error.id, int):  # the request was read, so this may be its real outcome
        return status != 200 and code in _TRANSPORT_CODES
    return status != 200 or error is not None


def refuses_modern_request(revision: str, status: int, body: bytes) -> bool:
    """Whether an HTTP response shows that a request did not run because the server lacks `revision`."""
    error = _error_that_may_refuse(status, body)
    body = body[:_SEARCHED]
    if status == 200:
        return error is not None and error.id is None and bool(_LOST_SESSION.search(body))
    if status not in (400, 404, 405, 406):
        return False
    if error is None:
        return True
    if error.reply.code in _TRANSPORT_CODES:
        # An error with the request's id shows that the request was read, so it may be the real outcome.
        return not isinstance(error.id, int) or bool(
            _LOST_SESSION.search(body) or _WANTS_ENVELOPE.search(body)
        )
    return error.reply.code == jsonrpc.UNSUPPORTED_VERSION and revision not in listed_versions(error.reply)
