"""A reply, and the exception that carries one. Other packages take them from `jsonrpc`."""

import msgspec
from msgspec import Raw, Struct

Id = int | str

INTERNAL_ERROR = -32603


class HttpResponse(Struct, frozen=True):
    """A server's HTTP response, kept so that it can be passed on to a client."""

    status: int
    headers: tuple[tuple[bytes, bytes], ...]
    body: bytes


class Reply(Struct, frozen=True):
    """The `result` of a request or, if `failed`, its `error`."""

    body: dict[str, Raw]
    failed: bool = False
    challenge: HttpResponse | None = None  # a server's 401 or 403, to send in place of this where possible

    @property
    def code(self) -> int | None:
        try:
            return msgspec.json.decode(self.body.get("code", b""), type=int) if self.failed else None
        except msgspec.DecodeError:
            return None


def error(code: int, message: str, data: object = None) -> Reply:
    body = {"code": code, "message": message} | ({} if data is None else {"data": data})
    return Reply({key: Raw(msgspec.json.encode(value)) for key, value in body.items()}, failed=True)


class ProtocolError(Exception):
    """Refuses a request with a JSON-RPC error. `id` is set if the message never became a `Request`."""

    def __init__(self, code: int, message: str, data: object = None, id: Id | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.reply = error(code, message, data)
        self.id = id
