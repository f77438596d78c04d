"""JSON-RPC messages: read strictly from clients, leniently from servers, and written on one line."""

import re
from collections.abc import Callable, Container
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct

from bridge.protocol.raw_json import (
    NULL,
    UNREADABLE,
    Fields,
    as_object,
    encode,
    fields,
    members_of,
    raw,
    read,
    value_of,
)
from bridge.protocol.revisions import LAST_WITH_BATCHES, LISTS, Revision

Id = int | str
T = TypeVar("T")

_MAX_BATCH = 256
_NUMERAL = re.compile(r"(-?[0-9]{1,18})(?:\.0+)?")

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002  # legacy only
URL_ELICITATION_REQUIRED = -32042  # 2025-11-25 only
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

# These find an escaped surrogate that lacks the other half of its pair.
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))

# These find the kind and id of a message in its first and last bytes.
_SCALARS = rb'(?:\s*"(?:jsonrpc|id)"\s*:\s*(?:"[^"\\]*"|\d{1,18})\s*,)*'
_OPENING = re.compile(rb'\s*\{(%s)\s*"(result|error|method|params)"' % _SCALARS)
_ID = rb'"id"\s*:\s*("[^"\\]*"|\d{1,18})\s*'
_LEADING_ID = re.compile(_ID + b",")
_TRAILING_ID = re.compile(_ID + rb'(?:,\s*"jsonrpc"\s*:\s*"2\.0"\s*)?\}\s*\Z')


class HttpResponse(Struct, frozen=True):
    """A server's HTTP response, kept so that it can be passed on to a client."""

    status: int
    headers: tuple[tuple[bytes, bytes], ...]
    body: bytes


class Reply(Struct, frozen=True):
    """The `result` of a request or, if `failed`, its `error`."""

    body: Fields
    failed: bool = False
    challenge: HttpResponse | None = None  # a server's 401 or 403, to send in place of this where possible

    @property
    def code(self) -> int | None:
        return read(self.body, "code", int) if self.failed else None


class Request(Struct, frozen=True):
    """A message that expects a response with the same id."""

    id: Id
    method: str
    params: Fields = {}


class Notification(Struct, frozen=True):
    """A message that expects no response."""

    method: str
    params: Fields = {}


class Response(Struct, frozen=True):
    """The reply to a request. `id` is None if the request's id could not be read."""

    id: Id | None
    reply: Reply


Message = Request | Notification | Response
Body = Message | list[Raw]  # what a client sends at once: a message, or the undecoded members of a batch


def result(**members: object) -> Reply:
    return Reply(fields(**members))


def error(code: int, message: str, data: object = None) -> Reply:
    body = fields(code=code, message=message)
    return Reply(body if data is None else body | fields(data=data), failed=True)


class ProtocolError(Exception):
    """Refuses a request with a JSON-RPC error. `id` is set if the message never became a `Request`."""

    def __init__(self, code: int, message: str, data: object = None, id: Id | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.reply = error(code, message, data)
        self.id = id


def method_not_found() -> ProtocolError:
    return ProtocolError(METHOD_NOT_FOUND, "Method not found")


class _Envelope(Struct):
    """The members that a JSON-RPC message of any kind may have."""

    jsonrpc: Literal["2.0"]
    id: Id | msgspec.UnsetType | None = msgspec.UNSET
    method: str | None = None
    params: Raw = Raw()
    result: Raw = Raw()
    error: Raw = Raw()


class _ServersEnvelope(_Envelope):
    """The same from a server, whose id may be `1.0`: some JSON libraries have no integers."""

    id: Id | float | msgspec.UnsetType | None = msgspec.UNSET  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if isinstance(self.id, float):
            if not self.id.is_integer():
                raise ValueError("An id must be a string or an integer")
            self.id = int(self.id)
        if self.result and self.result != NULL:
            self.method = None  # a response that repeats its request's method


# This decodes one member more than a batch may have, and skips the rest without building them.
_Batch = msgspec.defstruct("_Batch", [(f"m{n}", Raw, Raw()) for n in range(_MAX_BATCH + 1)], array_like=True)

_decode_envelope = msgspec.json.Decoder(_Envelope | list[Raw]).decode
_decode_servers_envelope = msgspec.json.Decoder(_ServersEnvelope | list[Raw]).decode
_decode_batch = msgspec.json.Decoder(_Batch).decode
_is_array = re.compile(rb"[ \t\r\n]*+\[").match


def _decode(data: bytes, decode: Callable[[bytes], T]) -> T:
    try:
        return decode(data)
    except msgspec.DecodeError:
        if b"\0" in data or (b"\\ud" not in data and b"\\uD" not in data):
            raise
    # JavaScript can cut a string inside an emoji. Strict parsers such as msgspec refuse the half surrogate
    # pair that is left, so it is replaced. Meanwhile NUL, which JSON never contains, stands for each
    # escaped backslash.
    return decode(_HALF_PAIR.sub(rb"\\ufffd", data.replace(b"\\\\", b"\0")).replace(b"\0", b"\\\\"))


def _reply(envelope: _Envelope) -> Reply:
    if not envelope.error or envelope.error == NULL:
        return Reply(members_of(envelope.result))
    body = as_object(envelope.error)
    if body is None or (code := as_number(value_of(body.get("code")))) is None:
        return error(INTERNAL_ERROR, "The peer sent a malformed error.", envelope.error)
    body["code"] = raw(code)
    if read(body, "message", str) is None:
        body["message"] = raw("The peer gave no message.")
    return Reply(body, failed=True)


def _message(envelope: _Envelope) -> Message | None:
    id = None if envelope.id is msgspec.UNSET else envelope.id
    if envelope.method is None:
        return Response(id, _reply(envelope)) if envelope.result or envelope.error else None
    params = members_of(envelope.params)
    return Notification(envelope.method, params) if id is None else Request(id, envelope.method, params)


def from_client(data: bytes) -> Body:
    """One message, or the undecoded members of a batch."""
    try:
        data = data if data.isascii() else data.decode("utf-8-sig").encode()
        if _is_array(data):
            return [item for item in msgspec.structs.astuple(_decode(data, _decode_batch)) if item]
        envelope = _decode(data, _decode_envelope)
        assert isinstance(envelope, _Envelope)
        message = _message(envelope)
    except msgspec.ValidationError as cause:
        text, top = f"This is not a JSON-RPC message: {cause}.", as_object(data) or {}
        id: Id | None = read(top, "id", int)
        raise ProtocolError(INVALID_REQUEST, text, id=read(top, "id", str) if id is None else id) from None
    except RecursionError:
        raise ProtocolError(PARSE_ERROR, "The JSON is nested too deeply.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as cause:
        raise ProtocolError(PARSE_ERROR, f"The message is not JSON in UTF-8: {cause}.") from None
    id = None if envelope.id is msgspec.UNSET else envelope.id
    if message is None:
        raise ProtocolError(INVALID_REQUEST, "The message has no method, result or error.", id=id)
    if not isinstance(message, Response):
        if envelope.id is None:
            raise ProtocolError(INVALID_REQUEST, "A request's id must be a string or an integer, not null.")
        if not message.params and envelope.params and memoryview(envelope.params)[0] not in b"{n":
            raise ProtocolError(INVALID_PARAMS, "params must be an object.", id=id)
    return message


def unbatch(body: Body, revision: Revision) -> tuple[list[Message], list[Response]]:
    """The messages that a legacy client sent, and an error for each invalid member of a batch."""
    if not isinstance(body, list):
        return [body], []
    if not revision.batches or not 0 < len(body) <= _MAX_BATCH:
        text = f"A batch needs revision {LAST_WITH_BATCHES.name}, and 1 to {_MAX_BATCH} messages."
        raise ProtocolError(INVALID_REQUEST, text)
    messages, refusals = [], []
    for item in body:
        try:
            if isinstance(message := from_client(bytes(item)), list):
                raise ProtocolError(INVALID_REQUEST, "A batch cannot hold a batch.")
            messages.append(message)
        except ProtocolError as cause:
            refusals.append(Response(cause.id, cause.reply))
    return messages, refusals


def _decode_from_server(data: bytes) -> _Envelope | list[Raw]:
    data = data if data.isascii() else data.decode("utf-8-sig", "replace").encode()
    decoded: _Envelope | list[Raw] = _decode(data, _decode_servers_envelope)
    return decoded


def from_server(data: bytes) -> list[Message]:
    """The messages in a line or event: several for a batch, none if it is not JSON-RPC."""
    try:
        decoded = _decode_from_server(data)
        if isinstance(decoded, _Envelope):
            return [found] if (found := _message(decoded)) else []
        items = (_decode_servers_envelope(item) for item in decoded)
        return [found for item in items if isinstance(item, _Envelope) and (found := _message(item))]
    except UNREADABLE:
        return []


def fault_in(data: bytes) -> str:
    """Why `from_server` found no message in `data`. It quotes none of the payload."""
    try:
        _decode_from_server(data)
    except RecursionError:
        return "the JSON is nested too deeply"
    except msgspec.DecodeError as cause:
        return str(cause)[:200]
    return "it has no method, result or error"


def is_id(value: object) -> bool:
    """Whether `value` may be a request id or a progress token."""
    return type(value) in (int, str)


def as_number(value: object) -> int | None:
    """The integer that a peer sent or echoed as `7`, `7.0` or `"7"`, all of which the official SDKs take."""
    if isinstance(value, str):
        return int(found[1]) if (found := _NUMERAL.fullmatch(value)) else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if type(value) is int else None


def cancelled_among(ids: Container[Id], notification: Notification) -> Id | None:
    """Which of `ids` a notification cancels, if any."""
    if notification.method != "notifications/cancelled":
        return None
    return spelling_in(ids, value_of(notification.params.get("requestId")))


def spelling_in(ids: Container[Id], named: Any) -> Id | None:
    """Which of `ids` a peer has named. It may give a number as a string, or the reverse."""
    number = as_number(named)
    spellings = [named, number, None if number is None else str(number)]
    return next((id for id in spellings if is_id(id) and id in ids), None)


def dump(message: Message) -> bytes:
    """Encode a message as one line, without any character that a reader could take for a line break."""
    envelope: dict[str, object] = {"jsonrpc": "2.0"}
    if not isinstance(message, Notification) and message.id is not None:
        envelope["id"] = message.id
    if isinstance(message, Response):
        envelope["error" if message.reply.failed else "result"] = message.reply.body
    else:
        envelope["method"] = message.method
        # Some servers cannot decode a list request without `params`, though they may be empty.
        if message.params or message.method in LISTS:
            envelope["params"] = message.params
    # In valid JSON a bare CR or LF is only spacing, and Unicode's line breaks occur only inside strings.
    line = encode(envelope).replace(b"\n", b"").replace(b"\r", b"")
    if not line.isascii():
        for separator in "\u2028\u2029\x85":
            line = line.replace(separator.encode(), rb"\u%04x" % ord(separator))
    return line


def begins_as_response(head: bytes) -> bool:
    """Whether a message that is still arriving seems to be a response."""
    return (opening := _OPENING.match(head)) is not None and opening[2] in (b"result", b"error")


def identify(head: bytes, tail: bytes) -> tuple[Literal["request", "response"], Id] | None:
    """The kind and id of a message that cannot be read whole, from its two ends."""
    opening = _OPENING.match(head)
    if opening is None or b'"jsonrpc"' not in head + tail:
        return None
    found = _LEADING_ID.search(opening[1]) or _TRAILING_ID.search(tail)
    if found is None or (id := value_of(found[1])) is None:
        return None
    return "response" if begins_as_response(head) else "request", id
