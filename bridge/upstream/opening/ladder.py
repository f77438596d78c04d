"""The ladder of attempts at opening a session: after each failure, what is tried next.

`RUNGS` is the whole policy. The first rung that offers an attempt which has not been made decides. No attempt
sends a client's request, so climbing never runs a call.
"""

import re
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct, structs

from bridge.core.errors import NOT_LET_IN, BridgeError, reason_in
from bridge.core.settings import ServerSettings
from bridge.protocol import jsonrpc
from bridge.protocol.capabilities import plainer
from bridge.protocol.era_detection import listed_versions, named_versions
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import Fields
from bridge.protocol.revisions import (
    LEGACY,
    MODERN,
    MODERN_CODES,
    NEWEST_LEGACY,
    NEWEST_MODERN,
    Era,
    Revision,
    newest_modern,
)
from bridge.upstream.known_eras import KnownEras, Refusal, era_of_dialect
from bridge.upstream.transports.base import Dialect, InitializeRefused, Rejected

_ONLY_FROM_MODERN_SERVERS = (jsonrpc.HEADER_MISMATCH, jsonrpc.MISSING_CAPABILITY)
_ENDINGS = {"server_exited": "it exited", "bad_response": "no valid reply"}
_DISLIKED_REQUEST = (400, 422, 500)  # the statuses with which servers refuse a body that they cannot parse


class Attempt(Struct, frozen=True):
    """One opening request: `server/discover` in the modern dialect, and `initialize` in the others."""

    dialect: Dialect
    revision: Revision
    capabilities: Literal["declared", "plain"] = "declared"
    new_process: bool = False  # it must not go to a process that has had an attempt in the other era
    invited: bool = False  # the server's refusal of a probe has listed this revision

    def __str__(self) -> str:
        if self.dialect == "modern":
            return "server/discover"
        plain = " with plain capabilities" if self.capabilities == "plain" else ""
        return f"initialize {self.revision.name}{plain}{' by HTTP+SSE' if self.dialect == 'sse' else ''}"


class FailedAttempt(Struct, frozen=True):
    """An attempt, and how it failed."""

    attempt: Attempt
    cause: BridgeError
    reply: Reply | None = None  # the server's, if it gave one
    reused: bool = False  # its process had had an earlier attempt
    was_sent: bool = True  # False if not even its transport started

    @property
    def how(self) -> Refusal:
        if self.reply and self.reply.code in (jsonrpc.INTERNAL_ERROR, *_ONLY_FROM_MODERN_SERVERS):
            return "mute"
        if self.reply or isinstance(self.cause, Rejected):
            return "refused"
        return "mute" if self.cause.reason in ("server_exited", "start_failed") else "trouble"

    @property
    def dislikes_offer(self) -> bool:
        """Whether the server seems to know `initialize`, and to object to what this one held."""
        if self.attempt.dialect == "modern":
            return False
        if self.reply is None:
            return self.cause.http_status in _DISLIKED_REQUEST
        return self.reply.failed and self.reply.code not in (jsonrpc.METHOD_NOT_FOUND, *MODERN_CODES)

    @property
    def is_from_bridge(self) -> bool:
        """Whether the server is another bridge, which says why it cannot reach its own server."""
        return self.reply is not None and reason_in(self.reply) in ("start_failed", *NOT_LET_IN)

    @property
    def summary(self) -> str:
        if self.reply:
            return f"error {self.reply.code}" if self.reply.failed else "no usable revision"
        if self.cause.http_status:
            return f"HTTP {self.cause.http_status}"
        return _ENDINGS.get(self.cause.reason, "no reply")


class Ladder:
    """The attempts that one handshake has made, and the choice of the next."""

    def __init__(self, settings: ServerSettings, eras: KnownEras, first: Era, runs_server: bool) -> None:
        self.settings = settings
        self.eras = eras
        self.runs_server = runs_server
        self.dialects = eras.dialects(first)
        self.failures: list[FailedAttempt] = []
        # Who the session is for, and what `initialize` would offer. The handshake sets these.
        self.client_era: Era = "modern"
        self.revision = NEWEST_LEGACY
        self.capabilities: Fields = {}

    def first_in(self, dialect: Dialect) -> Attempt:
        return Attempt(dialect, NEWEST_MODERN if dialect == "modern" else min(self.revision, self.ceiling))

    @property
    def ceiling(self) -> Revision:
        """The newest legacy revision that may be offered."""
        return LEGACY[self.settings.revision] if self.settings.revision else NEWEST_LEGACY

    def next(self) -> Attempt | None:
        if not self.failures:
            return self.first_in(self.dialects[0])
        if self._is_hopeless(last := self.failures[-1]):
            return None
        made = {failure.attempt for failure in self.failures}
        return next((each for rung in RUNGS for each in rung(self, last) if each not in made), None)

    def _is_hopeless(self, last: FailedAttempt) -> bool:
        if self._is_out_of_reach(last):
            return True
        if last.attempt.dialect != "modern":
            must_sign_in = last.cause.reply.challenge is not None
            return must_sign_in or last.is_from_bridge
        # The specification forbids falling back after a modern error. A legacy client would not have probed.
        is_modern_error = last.reply is not None and last.reply.code in _ONLY_FROM_MODERN_SERVERS
        return self.client_era == "modern" and (is_modern_error or _lists_only_unknown(last))

    def _is_out_of_reach(self, failure: FailedAttempt) -> bool:
        """Whether the command does not start, or the URL takes no connection."""
        cause = failure.cause
        return (self.runs_server and not failure.was_sent) or (
            cause.reason == "unreachable" and not cause.http_status
        )

    def failure_in(self, era: Era) -> Refusal | None:
        """How an era failed, if it did. A process that has had another attempt first proves nothing."""
        for each in reversed(self.failures):
            if era_of_dialect(each.attempt.dialect) == era and not each.reused:
                # A server may object to one client's offer, and accept the next client's.
                return "mute" if each.reply and each.dislikes_offer else each.how
        return None

    @property
    def tried(self) -> str:
        """A sentence that names each attempt, and how it ended."""
        steps = dict.fromkeys(f"{failure.attempt} ({failure.summary})" for failure in self.failures)
        return f"Tried {', then '.join(steps)}." if steps else ""

    def error(self) -> BridgeError:
        """The error for a server on which every attempt has failed."""
        failure = min(self.failures, key=self._telling)
        cause = failure.cause
        if self._is_out_of_reach(failure) or cause.reason in NOT_LET_IN:
            return cause  # its own text says what to change
        more = [] if failure.is_from_bridge else [self.tried, self._advice(failure)]
        text = " ".join(filter(None, [_sentence(str(cause)), *more]))
        kind = InitializeRefused if failure.reply and failure.dislikes_offer else BridgeError
        error = kind(cause.server, cause.reason, text, may_have_run=False)
        error.http_status = cause.http_status
        return error

    def _telling(self, failure: FailedAttempt) -> tuple[bool, ...]:
        """Orders failures by how much they say of what is wrong, the most first."""
        attempt = failure.attempt
        return (
            not (failure is self.failures[-1] and self._is_hopeless(failure)),
            not _lists_only_unknown(failure),
            failure.how != "trouble" or failure.cause.reason == "timeout",
            attempt.dialect != "legacy",
            failure.reused and failure.reply is None,
        )

    def _advice(self, failure: FailedAttempt) -> str:
        settings = self.settings
        if _lists_only_unknown(failure):
            return "No setting helps: it needs a newer bridge."
        if failure.dislikes_offer and failure.reply:
            return "If it needs a certain revision, set revision."
        if failure.how != "trouble" and failure.cause.reason != "server_exited" and not settings.finds_era:
            return f'If it is not of the {settings.era} era, set era = "auto".'
        return "Check its command, args and env." if self.runs_server else "Check its url and transport."


def _lists_only_unknown(failure: FailedAttempt) -> bool:
    versions = listed_versions(failure.reply) if failure.reply and failure.attempt.dialect == "modern" else []
    return bool(versions) and not set(versions) & {*MODERN, *LEGACY}


def _sentence(text: str) -> str:
    return text if re.search(r'[.!?]"?$', text) else text + "."


def _again_on_a_new_process(ladder: Ladder, last: FailedAttempt) -> Iterator[Attempt]:
    """Some servers exit at an unknown method, but only when the next line arrives."""
    if last.reused and last.cause.reason == "server_exited":
        yield structs.replace(last.attempt, new_process=True)


def _a_revision_that_it_named(ladder: Ladder, last: FailedAttempt) -> Iterator[Attempt]:
    if last.reply and last.attempt.dialect == "modern":
        if revision := newest_modern(listed_versions(last.reply)):
            yield structs.replace(last.attempt, revision=revision, invited=True)
    elif last.reply and last.reply.failed:
        named = named_versions(last.reply)
        for revision in LEGACY.values():
            if revision.name in named and revision <= ladder.ceiling:
                yield structs.replace(last.attempt, revision=revision)


def _plainer_capabilities(ladder: Ladder, last: FailedAttempt) -> Iterator[Attempt]:
    """A strict parser may refuse the members that a later revision added."""
    if last.dislikes_offer and plainer(ladder.capabilities, last.attempt.revision) != ladder.capabilities:
        yield structs.replace(last.attempt, capabilities="plain")


def _an_older_revision(ladder: Ladder, last: FailedAttempt) -> Iterator[Attempt]:
    """A server should answer with a revision of its own, but some refuse any that they do not know."""
    if last.dislikes_offer:
        for revision in LEGACY.values():
            if revision < last.attempt.revision:
                yield structs.replace(last.attempt, revision=revision, capabilities="plain")


def _another_dialect(ladder: Ladder, last: FailedAttempt) -> Iterator[Attempt]:
    """However the probe fails, `initialize` is tried. Trouble says nothing against a dialect that worked."""
    dialect = last.attempt.dialect
    if dialect != "modern" and last.how == "trouble" and ladder.eras.speaks(dialect):
        return
    tried = {failure.attempt.dialect for failure in ladder.failures}
    for each in ladder.dialects:
        if each not in tried and (last.how == "refused" or not ladder.eras.feigns(era_of_dialect(each))):
            yield ladder.first_in(each)


def _first_thing_on_a_new_process(ladder: Ladder, last: FailedAttempt) -> Iterator[Attempt]:
    """A process may keep to the era of the first request that it reads, even if it refused that one."""
    if last.reused and last.reply and last.attempt.dialect != ladder.dialects[0]:
        yield structs.replace(ladder.first_in(last.attempt.dialect), new_process=True)


RUNGS: tuple[Callable[[Ladder, FailedAttempt], Iterator[Attempt]], ...] = (
    _again_on_a_new_process,
    _a_revision_that_it_named,
    _plainer_capabilities,
    _an_older_revision,
    _another_dialect,
    _first_thing_on_a_new_process,
)
