"""Logs go to stderr: readable on a terminal, and one JSON object a line anywhere else."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

import msgspec
import structlog
from structlog.typing import EventDict, Processor

from bridge.telemetry.log_writer import STDERR

LEVELS = ("debug", "info", "warning", "error")
_encode = msgspec.json.Encoder(enc_hook=repr).encode
_PRIORITIES = {"debug": 7, "info": 6, "warning": 4, "error": 3, "critical": 2}  # sd-daemon(3)


class _Libraries(logging.Handler):
    """Brings what libraries log into the same format."""

    def emit(self, record: logging.LogRecord) -> None:
        structlog.get_logger().warning("a library reports", library=record.name, text=record.getMessage())


def _as_json(logger: object, level: str, event: EventDict) -> str:
    """Add the time, and encode. Structlog's processors for that take three times as long."""
    event["timestamp"] = datetime.now(UTC)
    if "exc_info" in event:
        event = structlog.processors.format_exc_info(logger, level, event)
    try:
        line = msgspec.json.format(_encode(event), indent=0).decode("ascii")
    except UnicodeError:
        # All but ASCII is escaped, so that a server's text can neither end the line nor drive a terminal.
        line = json.dumps(msgspec.to_builtins(event, enc_hook=repr))
    return line.replace("\x7f", "\\u007f")


def _for_journal(logger: object, method: str, event: EventDict) -> str:
    return f"<{_PRIORITIES[event['level']]}>{_as_json(logger, method, event)}"


def _is_journal(descriptor: int) -> bool:
    status = os.fstat(descriptor)
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


def with_priority(line: str, level: str, descriptor: int) -> str:
    """Mark a line that is not a log event with its level, if it is bound for the journal."""
    return f"<{_PRIORITIES[level]}>{line}" if _is_journal(descriptor) else line


def configure(level: str = "info") -> None:
    STDERR.attach()
    processors: list[Processor] = [structlog.processors.add_log_level]
    if sys.stderr.isatty():
        processors += [
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            # Values are shown by repr, so that a server's text cannot drive the terminal. Tracebacks
            # are plain, since the rich ones print local variables, and so arguments and secrets.
            structlog.dev.ConsoleRenderer(
                colors=not os.environ.get("NO_COLOR"),
                repr_native_str=True,
                sort_keys=False,
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ]
    else:
        processors.append(_for_journal if _is_journal(2) else _as_json)
    structlog.configure(
        processors,
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=lambda *_: STDERR,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)
    logging.captureWarnings(True)  # or they would be written straight to a stderr that may be full
