"""The per-request metadata of a modern request (basic/index, "Per-request protocol fields")."""

from msgspec import Raw, Struct

from bridge import __version__
from bridge.protocol import headers as header_rules
from bridge.protocol.jsonrpc import (
    INVALID_PARAMS,
    UNSUPPORTED_VERSION,
    Notification,
    ProtocolError,
    Request,
    is_id,
)
from bridge.protocol.raw_json import Fields, as_object, fields, member, raw, read, scalar_of, without
from bridge.protocol.revisions import (
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    LOG_LEVEL,
    LOG_LEVELS,
    MODERN,
    NAMED_BY,
    NEWEST_MODERN,
    PROTOCOL_VERSION,
    REQUEST_META,
    Revision,
)

BRIDGE_INFO = raw({"name": "mcp-bridge", "version": __version__})


class Envelope(Struct, frozen=True):
    """What a modern request says of its client, in place of a handshake."""

    revision: Revision
    capabilities: Raw
    info: Raw | None
    log_level: str | None
    progress_token: Raw | None
    meta: Fields  # the other keys of `_meta`, such as the trace context


def _invalid(message: str) -> ProtocolError:
    return ProtocolError(INVALID_PARAMS, message)


def _unsupported(version: str) -> ProtocolError:
    return ProtocolError(
        UNSUPPORTED_VERSION,
        f"This protocol version is not supported. Use {' or '.join(MODERN)}.",
        {"supported": list(MODERN), "requested": version},
    )


def own_meta(revision: Revision) -> Fields:
    """The `_meta` of a modern request that the bridge makes for no client in particular."""
    return fields(**{PROTOCOL_VERSION: revision.name, CLIENT_CAPABILITIES: {}, CLIENT_INFO: BRIDGE_INFO})


def revision_of(message: Request | Notification) -> Revision:
    """The modern revision that a message names, or else the newest."""
    return MODERN.get(read(member(message.params, "_meta"), PROTOCOL_VERSION, str) or "", NEWEST_MODERN)


def is_modern(message: Request | Notification) -> bool:
    return PROTOCOL_VERSION in member(message.params, "_meta")


def open_envelope(request: Request, headers: header_rules.Headers | None) -> Envelope:
    """Validate a modern request, and its HTTP headers if it came with any."""
    meta = member(request.params, "_meta")
    version = read(meta, PROTOCOL_VERSION, str)
    if version is None:
        raise _invalid(f"params._meta needs {PROTOCOL_VERSION}, unless the request is in a legacy session.")
    if headers is not None:
        header_rules.check_version(headers, version)
    if version not in MODERN:
        raise _unsupported(version)
    if as_object(meta.get(CLIENT_CAPABILITIES)) is None:
        raise _invalid(f"params._meta needs {CLIENT_CAPABILITIES}, an object.")
    if CLIENT_INFO in meta and as_object(meta[CLIENT_INFO]) is None:
        raise _invalid(f"{CLIENT_INFO} must be an object.")
    log_level = read(meta, LOG_LEVEL, str)
    if LOG_LEVEL in meta and log_level not in LOG_LEVELS:
        raise _invalid(f"{LOG_LEVEL} must be one of {', '.join(LOG_LEVELS)}.")
    if "progressToken" in meta and not is_id(scalar_of(meta["progressToken"])):
        raise _invalid("progressToken must be a string or an integer.")
    if (key := NAMED_BY.get(request.method)) and read(request.params, key, str) is None:
        raise _invalid(f"{request.method} needs params.{key}, a string.")
    if headers is not None:
        header_rules.check_routing(headers, request)
    return Envelope(
        MODERN[version],
        meta[CLIENT_CAPABILITIES],
        meta.get(CLIENT_INFO),
        log_level,
        meta.get("progressToken"),
        without(meta, *REQUEST_META, "progressToken"),
    )
