"""The request metadata headers of modern Streamable HTTP, and their validation against the body."""

import base64
import functools
import re
from collections.abc import Mapping
from decimal import Decimal

from bridge.protocol.jsonrpc import HEADER_MISMATCH, Notification, ProtocolError, Request
from bridge.protocol.raw_json import Fields, fields, has_many_values, member, pick, read, scalar_of, value_of
from bridge.protocol.revisions import NAMED_BY, Revision

Headers = Mapping[bytes, bytes]  # names in lower case
# A tool's `x-mcp-header` annotations: each header's name, and the path of the argument that it repeats.
ParamHeaders = dict[str, tuple[str, ...]]

_PLAIN = re.compile(rb"[\x20-\x7e\t]*")
_ENCODED = re.compile(rb"=\?base64\?(.*)\?=")
_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]{1,6})?")
_PRIMITIVES = ("string", "integer", "boolean")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA_KEYWORDS = ("const", "default", "enum", "examples")


def is_header_name(name: object) -> bool:
    return isinstance(name, str) and _TOKEN.fullmatch(name) is not None


def decode_value(value: bytes) -> str | None:
    """The text of a header that may use the Base64 sentinel; None if it is malformed."""
    if not _PLAIN.fullmatch(value):
        return None
    encoded = _ENCODED.fullmatch(value)
    try:
        return (base64.b64decode(encoded[1], validate=True) if encoded else value).decode()
    except ValueError:
        return None


def encode_value(text: str) -> str:
    data = text.encode()
    safe = _PLAIN.fullmatch(data) and data == data.strip() and not _ENCODED.fullmatch(data)
    return text if safe else f"=?base64?{base64.b64encode(data).decode()}?="


def routing_headers(request: Request | Notification, revision: Revision) -> dict[str, str]:
    headers = {"mcp-protocol-version": revision.name, "mcp-method": request.method}
    key = NAMED_BY.get(request.method)
    if key and (name := read(request.params, key, str)) is not None:
        headers["mcp-name"] = encode_value(name)
    return headers


def param_headers(annotations: ParamHeaders, params: Fields) -> dict[str, str]:
    headers = {}
    for name, path in annotations.items():
        if (value := _argument(params, path)) is not None:
            whole = int(value) if isinstance(value, float) and value.is_integer() else value
            headers[f"mcp-param-{name}".lower()] = encode_value(_spelling(whole))
    return headers


def forwarded_params(headers: Headers) -> dict[str, str]:
    """A client's `Mcp-Param-*` headers, which an intermediary must pass on."""
    params = {name.decode(): value for name, value in headers.items() if name.startswith(b"mcp-param-")}
    for name, value in params.items():
        if not _PLAIN.fullmatch(value):
            raise _mismatch(name, "has invalid characters")
    return {name: value.decode() for name, value in params.items()}


def is_sendable(method: str) -> bool:
    """Whether a method can be named in `Mcp-Method`, which has no Base64 form."""
    return bool(method) and encode_value(method) == method


def _argument(params: Fields, path: tuple[str, ...]) -> str | float | None:
    return scalar_of(functools.reduce(pick, path, params.get("arguments")))


def _spelling(value: str | float) -> str:
    return value if isinstance(value, str) else str(value).lower().replace("inf", "1e999")


def _mismatch(header: str, problem: str) -> ProtocolError:
    return ProtocolError(HEADER_MISMATCH, f"The {header} header {problem}.")


def _required(headers: Headers, name: str) -> bytes:
    value = headers.get(name.lower().encode())
    if value is None:
        raise _mismatch(name, "is missing")
    return value


def _required_text(headers: Headers, name: str) -> str:
    text = decode_value(_required(headers, name))
    if text is None:
        raise _mismatch(name, "has invalid characters or invalid Base64")
    return text


def check_version(headers: Headers, version: str) -> None:
    if _required(headers, "MCP-Protocol-Version") != version.encode():
        raise _mismatch("MCP-Protocol-Version", "does not match the version in _meta")


def check_routing(headers: Headers, request: Request) -> None:
    method = _required(headers, "Mcp-Method")
    if method != request.method.encode() or not _PLAIN.fullmatch(method):
        raise _mismatch("Mcp-Method", "does not match the method")
    key = NAMED_BY.get(request.method)
    if key and _required_text(headers, "Mcp-Name") != read(request.params, key, str):
        raise _mismatch("Mcp-Name", f"does not match params.{key}")


def check_params(headers: Headers, annotations: ParamHeaders, params: Fields) -> None:
    for name, path in annotations.items():
        header, value = f"Mcp-Param-{name}", _argument(params, path)
        if value is None:
            if header.lower().encode() in headers:
                raise _mismatch(header, "mirrors no argument")
            continue
        text = _required_text(headers, header)
        if isinstance(value, str | bool):
            same = text == _spelling(value)
        else:
            number = float if isinstance(value, float) else Decimal
            same = bool(_NUMBER.fullmatch(text)) and number(text) == value
        if not same:
            raise _mismatch(header, "does not match its argument")


def annotated(tool: Fields, headers: Mapping[str, str]) -> Fields:
    """`tool` with `x-mcp-header` on each argument in `headers`. Raises ValueError if that is not valid."""
    schema = member(tool, "inputSchema")
    properties = member(schema, "properties")
    for argument, header in headers.items():
        if argument not in properties:
            raise ValueError(f"the tool has no argument {argument!r}")
        properties |= fields(**{argument: member(properties, argument) | fields(**{"x-mcp-header": header})})
    tool = tool | fields(inputSchema=schema | fields(properties=properties))
    param_headers_of(tool)
    return tool


def param_headers_of(tool: Fields) -> ParamHeaders:
    """A tool's `x-mcp-header` annotations. Raises ValueError if they break a rule of "Schema Extension"."""
    if b"x-mcp-header" not in bytes(tool.get("inputSchema", b"")):
        return {}
    if has_many_values(tool["inputSchema"]):
        raise ValueError("x-mcp-header is in a schema that is too large to check")
    annotations: ParamHeaders = {}
    taken: set[str] = set()
    # The path is None once the walk has left the chain of `properties`.
    unvisited: list[tuple[object, tuple[str, ...] | None]] = [(value_of(tool["inputSchema"]), ())]
    while unvisited:
        schema, path = unvisited.pop()
        if isinstance(schema, list):
            unvisited += [(item, None) for item in schema]
        if not isinstance(schema, dict):
            continue
        for keyword, value in schema.items():
            if keyword == "x-mcp-header":
                if not path:
                    raise ValueError("x-mcp-header is not on a statically reachable property")
                if not is_header_name(value):
                    raise ValueError("x-mcp-header is not a valid header name")
                if schema.get("type") not in _PRIMITIVES:
                    raise ValueError("x-mcp-header is not on a string, integer or boolean")
                if value.lower() in taken:
                    raise ValueError("x-mcp-header names one header twice")
                annotations[value] = path
                taken.add(value.lower())
            elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
                chain = path if keyword == "properties" else None
                unvisited += [(item, None if chain is None else (*chain, key)) for key, item in value.items()]
            elif keyword not in _DATA_KEYWORDS:
                unvisited.append((value, None))
    return annotations
