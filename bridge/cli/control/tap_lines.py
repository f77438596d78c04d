"""The lines that `tap` prints, for a person or as JSON. The daemon has masked the messages already."""

import json
import re
from datetime import datetime
from itertools import accumulate
from typing import Literal

import msgspec
from msgspec import Raw, Struct, field

from bridge.cli import terminal
from bridge.core.cache import BoundedDict
from bridge.core.taps import SeenMessage
from bridge.protocol.jsonrpc import Id
from bridge.protocol.raw_json import NULL, UNREADABLE, as_object, encode, read

_OPEN_REQUESTS = 16_384  # whose methods are kept, to name their responses by
_DEEPEST = 200  # levels of a message that is shown as JSON. Python's readers give up near 1,000
_LEAST_PAYLOAD = 60  # characters that are shown however narrow the terminal is
_NOT_PRINTABLE_ASCII = re.compile("[^ -~]")
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')
# These read the start of a message that has been cut short.
_ID = re.compile(r'"id"\s*:\s*("[^"\\]*"|-?\d{1,18})')
_METHOD = re.compile(r'"method"\s*:\s*"([^"\\]*)"')
_BODY = re.compile(r'"(params|result|error)"\s*:\s*')

Kind = Literal["request", "notification", "result", "error", "unreadable"]


class TapRecord(Struct, kw_only=True):
    """One message, as `--json` gives it."""

    time: float
    sender: str = field(name="from")  # "client", "bridge" or "server"
    to: str
    server: str
    side: str | None
    caller: str | None
    client: str | None
    pid: int | None
    session: str | None
    kind: Kind
    method: str | None  # for a response, that of its request, if the tap saw that
    id: Id | None
    status: int | None
    bytes: int
    truncated: bool
    message: Raw | None  # None if it is truncated, or not JSON
    text: str | None  # in that case, what there is of it

    def as_json(self) -> str:
        line = msgspec.json.format(encode(self), indent=-1).decode()
        return _NOT_PRINTABLE_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], line)

    def as_text(self, width: int) -> str:
        arrow = "->" if self.sender == "client" or self.to == "server" else "<-"
        if "client" in (self.sender, self.to):
            route, who = f"client {arrow} bridge", [self.server, self.caller, self.client]
        else:
            process = f"pid {self.pid}" if self.pid else f"session {self.session}"
            route, who = f"bridge {arrow} server", [self.server, self.side, self.caller, process]
        what = [
            self.method,
            None if self.id is None else f"#{self.id}",
            None if self.kind in ("request", "notification") else self.kind,
            self.status and f"HTTP {self.status}",
        ]
        columns = [" ".join(_shortened(str(each), 60) for each in part if each) for part in (who, what)]
        clock = datetime.fromtimestamp(self.time).astimezone().strftime("%H:%M:%S.%f")[:-3]
        start = f"{clock}  {route}  {columns[0]:<28}  {columns[1]}  "
        payload, room = self._payload(), max(width - len(start), _LEAST_PAYLOAD)
        if self.truncated or len(payload) > room:
            size = f"... ({self.bytes:,} bytes)"
            return start + terminal.plain(payload[:room])[: room - len(size)] + size
        return (start + terminal.plain(payload)).rstrip()

    def _payload(self) -> str:
        """Its params, result or error. `_meta` comes last, since it is long and much the same every time."""
        if self.message is None or self.kind == "unreadable":
            text = self.text or bytes(self.message or b"").decode()
            return text[found.end() :] if self.truncated and (found := _BODY.search(text)) else text
        members = as_object(self.message) or {}
        body = members.get("params") or members.get("error") or members.get("result") or Raw()
        if (inner := as_object(body)) and "_meta" in inner:
            inner["_meta"] = inner.pop("_meta")
            body = Raw(encode(inner))
        text = msgspec.json.format(body, indent=-1).decode() if body else ""
        return text.replace("io.modelcontextprotocol/", ".../")


def _shortened(text: str, most: int) -> str:
    return terminal.plain(text if len(text) <= most else text[: most - 3] + "...")


class TapLines:
    """Makes records of tapped messages, and names each response by the method of its request."""

    def __init__(self) -> None:
        self._methods: BoundedDict[object, str | None] = BoundedDict(_OPEN_REQUESTS)

    def records(self, seen: SeenMessage) -> list[TapRecord]:
        """One record, or one for each member of a batch."""
        try:
            found = msgspec.json.decode(seen.text, type=Raw)
            batch = msgspec.json.decode(found, type=list[Raw]) if seen.text.lstrip()[0] == "[" else []
        except UNREADABLE:
            return [self._record(seen, None)]
        if _is_too_deep(seen.text):
            return [self._record(seen, None)]
        return [self._record(seen, each) for each in batch or [found]]

    def _record(self, seen: SeenMessage, message: Raw | None) -> TapRecord:
        kind, method, id = _identify(message) if message else _identify_start(seen.text, seen.id)
        wire = seen.wire
        channel = wire.party, wire.server, wire.pid, wire.session, wire.request, id
        if kind == "request":
            self._methods[channel, seen.is_sent] = method and method[:128]
        elif kind in ("result", "error"):
            method = self._methods.pop((channel, not seen.is_sent), None)
        return TapRecord(
            time=round(seen.time, 6),
            sender="bridge" if seen.is_sent else wire.party,
            to=wire.party if seen.is_sent else "bridge",
            server=wire.server,
            side=wire.side,
            caller=wire.caller or None,
            client=wire.client,
            pid=wire.pid,
            session=wire.session,
            kind=kind,
            method=method,
            id=id,
            status=seen.status,
            bytes=seen.size,
            truncated=seen.is_cut,
            message=message,
            text=None if message else seen.text,
        )


def _is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= _DEEPEST:
        return False
    steps = ((each in "[{") - (each in "]}") for each in _STRING_OR_BRACKET.findall(text))
    return max(accumulate(steps)) > _DEEPEST


def _identify(message: Raw) -> tuple[Kind, str | None, Id | None]:
    members = as_object(message) or {}
    id: Id | None = read(members, "id", int)
    id = read(members, "id", str) if id is None else id
    body = next((key for key in ("error", "result") if members.get(key, NULL) != NULL), "")
    return _kind(body, method := read(members, "method", str), id), method, id


def _identify_start(text: str, id: Id | None) -> tuple[Kind, str | None, Id | None]:
    body = _BODY.search(text)
    envelope = text[: body.start()] if body else text
    method = found[1] if (found := _METHOD.search(envelope)) else None
    if found := _ID.search(envelope):
        id = found[1][1:-1] if found[1][0] == '"' else int(found[1])
    return _kind(body[1] if body else "", method, id), method, id


def _kind(body: str, method: str | None, id: Id | None) -> Kind:
    if body in ("result", "error"):
        return "error" if body == "error" else "result"
    if method is None:
        return "unreadable"
    return "notification" if id is None else "request"
