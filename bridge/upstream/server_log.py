"""What a server says outside the protocol, on its way to the log."""

import re

import structlog
import trio

from bridge.core.settings import ServerSettings
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Notification
from bridge.protocol.raw_json import read

LINE_BYTES = 2000
_LINES_PER_SECOND = 20
_BURST = 200
_MENTIONS_JSONRPC = re.compile(rb"""jsonrpc\\?["']""")  # as a key in JSON, in a JSON string or in Python
_OBJECT = re.compile(rb'\{\s*"')


class ServerLog:
    """Logs one server's text, cut short and rate-limited so that it cannot drown the rest."""

    def __init__(self, settings: ServerSettings) -> None:
        self._log = structlog.get_logger().bind(server=settings.name)
        self._redact = settings.redact
        self._lines_left = float(_BURST)
        self._checked = 0.0
        self._dropped = 0
        self._advised: set[str] = set()

    @property
    def is_full(self) -> bool:
        """Whether a line would be dropped now."""
        now = trio.current_time()
        self._lines_left = min(_BURST, self._lines_left + (now - self._checked) * _LINES_PER_SECOND)
        self._checked = now
        return self._lines_left < 1

    def drop(self, lines: int) -> None:
        self._dropped += lines

    def log(self, event: str, text: bytes, **context: object) -> None:
        if self.is_full:
            self.drop(1)
            return
        self._lines_left -= 1
        if self._dropped:
            context["dropped_before"], self._dropped = self._dropped, 0
        # Cut after redacting, so that no part of a secret is left.
        shown = self._redact(text[: 4 * LINE_BYTES].decode(errors="replace"))[:LINE_BYTES]
        self._log.info(event, text=shown.rstrip(), **context)

    def log_stray(self, line: bytes) -> None:
        """Log a line of stdout that holds no message. Whatever may be a payload is left out."""
        if self.is_full:
            self.drop(1)
            return
        if not _MENTIONS_JSONRPC.search(line):
            self.log("skipped a line on stdout", line)
            return
        start = _OBJECT.search(line)
        before, rest = (line[: start.start()], line[start.start() :]) if start else (b"", line)
        if before.strip() and jsonrpc.from_server(rest):
            # It is not taken for a message, since it may be a server's debugging copy of one.
            why = "text comes before a message on its line; the server must print such text to stderr"
            self.log("skipped a line on stdout", b"" if b'"' in before else before, why=why, bytes=len(line))
        else:
            why = self._redact(f"it is not valid JSON-RPC: {jsonrpc.fault_in(line)}")
            self.log("skipped a line on stdout", b"", why=why, bytes=len(line))

    def advise_once(self, event: str, advice: str) -> None:
        if event not in self._advised:
            self._advised.add(event)
            self._log.warning(event, advice=advice)

    def log_message(self, notification: Notification) -> None:
        """Log a `notifications/message` that is for no client. Any other notification is dropped."""
        level = read(notification.params, "level", str)
        if notification.method == "notifications/message" and level is not None:
            self.log("server log", bytes(notification.params.get("data", b"")), severity=level[:20])
