"""What follows when a server's reply shows that a call was made in the wrong era.

If a tool failed for want of the other era, it had begun, so the call is not sent again. The need is
remembered, and the next call goes to the other era. If the server refuses every call of an era before running
it, that era is given up, and the call is sent in the other.
"""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakSet

import trio

from bridge.core.errors import BridgeError, reason_in
from bridge.core.interface import Call, Outcome
from bridge.protocol import wrong_era
from bridge.protocol.envelope import own_meta
from bridge.protocol.jsonrpc import ProtocolError, Reply
from bridge.protocol.questions import is_input_required
from bridge.protocol.raw_json import fields, member, raw
from bridge.protocol.revisions import ASKING, LISTS, Era
from bridge.protocol.wrong_era import Sign
from bridge.upstream.context import UpstreamContext
from bridge.upstream.known_eras import other_era, subject_of
from bridge.upstream.pool.era_choice import EraChoice
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import UpstreamSession

_CONFIRM_WAIT = 5  # seconds for the reply to a request that checks a refusal
_QUOTED = 300  # characters of the server's words

# Gives an open session for a client's legacy key, in the era that is asked for if the server speaks it.
OpenSession = Callable[[PoolKey, Call, Era], Awaitable[UpstreamSession]]


class EraRecovery:
    """Reads failures for signs of the wrong era, learns from them, and words the client's error."""

    def __init__(self, context: UpstreamContext, choice: EraChoice, open_session: OpenSession) -> None:
        self._context = context
        self._eras = context.eras
        self._choice = choice
        self._open_session = open_session
        self._proven: WeakSet[UpstreamSession] = WeakSet()  # those that have run a call

    async def is_refusal(self, session: UpstreamSession, lease: Lease, call: Call, reply: Reply) -> bool:
        """Whether a reply shows that the server runs nothing in this era, so that the call did not run."""
        era = session.description.era
        if call.method in ASKING and not reply.failed:
            self._proven.add(session)
        if not (reply.failed and wrong_era.sounds_refused(wrong_era.complaint_in(reply), era)):
            return False
        if not self._context.settings.finds_era:
            self._advise(other_era(era))
        return await self.refuses_all(session, lease, call, reply)

    async def refuses_all(self, session: UpstreamSession, lease: Lease, call: Call, failure: Reply) -> bool:
        """Whether a request that can run nothing fails just as a call did. Then no tool caused that."""
        has_begun = call.resumes or lease.shows_task or lease.requests > 1
        if has_begun or not self._context.settings.finds_era or call.method not in (*ASKING, *LISTS):
            return False
        if session in self._proven:
            return False
        # One list may fail with such words while the tools work.
        is_list_of_other = call.method in LISTS and call.method != "tools/list"
        method = "tools/call" if is_list_of_other and session.description.offers("tools") else call.method
        params = {}
        if key := ASKING.get(method):
            params[key] = raw(f"{'mcp-bridge:' if key == 'uri' else ''}no-such-{secrets.token_hex(8)}")
        if session.description.era == "modern":
            params |= fields(_meta=own_meta(session.description.revision))
        with trio.move_on_after(_CONFIRM_WAIT):
            try:
                again = await session.connection.request(method, params)
            except ProtocolError as cause:
                again = cause.reply
            same_words = wrong_era.complaint_in(again) == wrong_era.complaint_in(failure)
            return again.code == failure.code and same_words
        return False

    def give_up_era(self, session: UpstreamSession) -> None:
        """Act on a refusal. No call has run on such a session, so it holds nothing."""
        era = session.description.era
        self._context.log.info("the server refuses calls in an era that it offers", era=era)
        self._eras.note_refusal(era)
        session.discard()

    async def learn(self, key: PoolKey, call: Call, outcome: Outcome) -> None:
        """Note what an outcome shows that its tool needs. Raises `wrong_era` if the call failed for that."""
        if sign := self.sign_in(call, outcome):
            if advice := await self._note_need(key, call, sign):
                raise self._error(outcome, sign.needs, advice)
        elif outcome.server.era == "modern" and call.method in ASKING and not call.resumes:
            if sign := wrong_era.caught_sign_in(outcome.reply, call.params):
                await self._note_need(key, call, sign)
            elif self._choice.has_one_session(key) and is_input_required(outcome.reply):
                self._note_modern_question(call)

    def _note_modern_question(self, call: Call) -> None:
        """Where all tools share an era, remember one that asks in the modern way, to keep it working."""
        if self._context.settings.finds_era and self._eras.needed_by(call) is None:
            self._eras.note_need(call, "modern")

    def sign_in(self, call: Call, outcome: Outcome) -> Sign | None:
        """The sign, if an outcome shows that its tool needs the other era."""
        if reason_in(outcome.reply) == "wrong_era":  # the server is another bridge, and has seen to it
            return None
        complaint = "" if call.resumes or call.method not in ASKING else wrong_era.complaint_in(outcome.reply)
        return wrong_era.sign_in(complaint, outcome.server.era) if complaint else None

    async def _note_need(self, key: PoolKey, call: Call, sign: Sign) -> str | None:
        """Remember what a tool needs, and return what to tell its client. None if nothing would help."""
        needs, failed_in, choice = sign.needs, other_era(sign.needs), self._choice
        if not self._context.settings.finds_era:
            self._advise(needs)
            return None
        self._eras.reconsider(needs)
        if not self._eras.is_possible(needs):
            return None
        if choice.keeps(key, failed_in, call):
            self._advise(needs)
            advice = f'The bridge does not move a server that holds state. Set era = "{needs}" for it.'
        elif not choice.has_one_session(key) and not await self._would_work(key, call, sign):
            return None
        elif self._eras.needed_by(call) == failed_in:
            advice = "It has failed in both eras. The next call will be made in that one again."
        else:
            advice = "The bridge has noted that, and the next call will work."
        if self._eras.needed_by(call) != needs:
            self._context.log.info("a call needs the other era", subject=subject_of(call), era=needs)
            self._eras.note_need(call, needs)
        return advice

    def _error(self, outcome: Outcome, needs: Era, advice: str) -> BridgeError:
        said = wrong_era.complaint_in(outcome.reply)[:_QUOTED]
        cause = f"This call needs the {needs} era of MCP, and it had begun in the {other_era(needs)} one."
        text = f"{cause} {advice} The server said: {said}"
        error = self._context.settings.error("wrong_era", text, may_have_run=True)
        data = member(error.reply.body, "data") | fields(era=needs)
        error.reply = Reply(error.reply.body | fields(data=data), True)
        return error

    async def _would_work(self, key: PoolKey, call: Call, sign: Sign) -> bool:
        """Open a session in the era that a call needs, to see that the server can serve it there."""
        with suppress(ProtocolError), trio.move_on_after(_CONFIRM_WAIT):
            session = await self._open_session(key, call, sign.needs)
            cannot_ask = sign.needs_session and session.connection.transport.is_stateless
            return session.description.era == sign.needs and not cannot_ask
        return True  # it is slow or busy, and the next call will show more

    def _advise(self, needs: Era) -> None:
        self._context.warn_once(f"a call needs the {needs} era", f'Set era = "{needs}" for this server.')
