"""`sessions = "handles"`: a modern client opens upstream sessions with a tool, and names one in each call."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import structlog
from msgspec import Struct, structs

from bridge.core import limits
from bridge.core.errors import BridgeError
from bridge.core.interface import Call, Caller, CallPeer, Origin, Outcome, Run
from bridge.core.tokens import Node
from bridge.front.context import FrontContext
from bridge.protocol import handles, jsonrpc, to_modern
from bridge.protocol.handles import Names
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import Fields, TooManyValues, encode, fields, member, read, without

_PURPOSE = "handle"
_GONE = "This session has ended, and its state is gone."


class _Handle(Struct, array_like=True, frozen=True):
    """The claims of a handle. They are few, since a model must copy the token.

    They are encoded by position, so new ones go at the end, with defaults.
    """

    node: Node
    nonce: bytes
    origin: Origin


def _result(text: str, **members: object) -> Reply:
    return jsonrpc.result(resultType="complete", content=[{"type": "text", "text": text}], **members)


def _with_result(outcome: Outcome, text: str, **members: object) -> Outcome:
    reply = to_modern.with_server_info(_result(text, **members), outcome.server.info)
    return structs.replace(outcome, reply=reply)


def _refusal(names: Names, why: str) -> Reply:
    """A tool error that tells the model how to get a handle that works."""
    advice = f"Call {names.open} to get a new handle, and pass it as `{names.argument}`."
    return _result(f"{why} The tool was not run. {advice}", isError=True)


def _with_handle(call: Call, nonce: bytes) -> Call:
    return structs.replace(call, client=structs.replace(call.client, handle=nonce))


class Plan(NamedTuple):
    """How one call is to run. `run` gives a bare `Reply` for a failure that the model can put right."""

    call: Call  # as it goes upstream
    run: Callable[[Call, CallPeer], Awaitable[Outcome | Reply]]


class Handles:
    """Adds the two tools that open and close a handle, and finds the handle in each other tool call."""

    def __init__(self, context: FrontContext) -> None:
        self._context = context
        self._upstream = context.upstream
        self._reported: set[str] = set()

    def _purpose(self, caller: Caller) -> str:
        return self._context.settings.purpose(_PURPOSE, caller.name)

    def _unseal(self, token: str, caller: Caller) -> _Handle | None:
        return self._context.sealer.open(self._purpose(caller), token.strip(), _Handle)

    def owner(self, params: Fields, caller: Caller) -> Node | None:
        """The replica that issued the handle in a tool call's arguments, if there is a valid one."""
        if (names := self._context.settings.handles) is None:
            return None
        try:
            token = read(member(params, "arguments"), names.argument, str)
        except TooManyValues:
            return None  # any replica can refuse the call
        claims = self._unseal(token or "", caller)
        return claims.node if claims else None

    def plan(self, call: Call) -> Plan | Reply:
        """Decide how to run any call of a modern client. Returns a tool error if its handle is bad."""
        names = self._context.settings.handles
        if names and call.method == "tools/list":
            return Plan(call, partial(self._list, names))
        if names is None or call.method != "tools/call":
            return Plan(call, self._upstream.call)
        name = read(call.params, "name", str)
        if name == names.open:
            return Plan(_with_handle(call, secrets.token_bytes(6)), partial(self._open, names))
        try:
            arguments = member(call.params, "arguments")
        except TooManyValues:
            raise TooManyValues(may_have_run=call.resumes) from None
        if (token := read(arguments, names.argument, str)) is None:
            return _refusal(names, f"This call has no `{names.argument}` argument.")
        claims = self._unseal(token, call.client.caller)
        if claims is None:
            return _refusal(names, "This handle is not known. It must be given exactly as it was returned.")
        if claims.node != self._context.node:
            return _refusal(names, _GONE)
        params = call.params | fields(arguments=without(arguments, names.argument))
        call = structs.replace(_with_handle(call, claims.nonce), params=params, origin=claims.origin)
        run = self._close if name == names.close else self._upstream.call
        return Plan(call, partial(self._unless_gone, names, run))

    async def _open(self, names: Names, call: Call, peer: CallPeer) -> Outcome | Reply:
        try:
            outcome = await self._upstream.open_handle(call, peer)
        except BridgeError as cause:
            if cause.reason != "busy":
                raise
            text = f"Too many sessions are open. Use one of yours, or end one with {names.close}."
            return _result(text, isError=True)
        claims = _Handle(self._context.node, call.client.handle, outcome.origin)
        opened = {names.argument: self._context.sealer.seal(self._purpose(call.client.caller), claims)}
        return _with_result(outcome, encode(opened).decode(), structuredContent=opened)

    async def _close(self, call: Call, peer: CallPeer) -> Outcome:
        outcome = await self._upstream.close_handle(call, peer)
        return _with_result(outcome, "The session has ended.")

    async def _unless_gone(self, names: Names, run: Run, call: Call, peer: CallPeer) -> Outcome | Reply:
        try:
            return await run(call, peer)
        except BridgeError as cause:
            if cause.reason != "expired" or cause.may_have_run:
                raise
            return _refusal(names, _GONE)

    async def _list(self, names: Names, call: Call, peer: CallPeer) -> Outcome:
        """List the server's tools, each with the handle argument, after the two that the bridge adds."""
        outcome = await self._upstream.call(call, peer)
        if (page := outcome.reply).failed:
            return outcome
        first_page = not read(call.params, "cursor", str)
        tools = handles.own_tools(names, outcome.server.idle_timeout) if first_page else []
        for tool in read(page.body, "tools", list[Fields]) or []:
            if (key := handles.clash(tool, names)) is None:
                tools.append(handles.with_handle(tool, names))
                continue
            name = (read(tool, "name", str) or "")[:200]
            if name not in self._reported and len(self._reported) < limits.REPORTED_NAME_CLASHES:
                self._reported.add(name)
                advice = f"set handle_names.{key} to a name that the server does not use"
                structlog.get_logger().error(
                    "hid a tool whose name clashes",
                    server=self._context.settings.name,
                    tool=name,
                    advice=advice,
                )
        return structs.replace(outcome, reply=Reply(page.body | fields(tools=tools)))
