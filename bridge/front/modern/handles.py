"""`sessions = "handles"`: a modern client opens sessions with a tool, and names one in each call."""

import secrets

import structlog
from msgspec import Struct, structs

from bridge.core import limits
from bridge.core.errors import BridgeError
from bridge.core.interface import Call, Caller, Origin, Outcome
from bridge.core.tokens import Node
from bridge.front.context import FrontContext
from bridge.protocol import handles, jsonrpc
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import Fields, encode, fields, member, read, without

_PURPOSE = "handle"


class _Handle(Struct, array_like=True, frozen=True):
    """Positional, so new claims go at the end, with defaults. It is short, since a model must copy it."""

    node: Node
    nonce: bytes
    origin: Origin


def _result(text: str, **members: object) -> Reply:
    return jsonrpc.result(resultType="complete", content=[{"type": "text", "text": text}], **members)


class Handles:
    def __init__(self, context: FrontContext) -> None:
        self._context = context
        self._reported: set[str] = set()

    @property
    def _names(self) -> handles.Names:
        assert self._context.settings.handles
        return self._context.settings.handles

    def _open(self, token: str, caller: Caller) -> _Handle | None:
        return self._context.sealer.open(
            self._context.settings.purpose(_PURPOSE, caller.name), token.strip(), _Handle
        )

    def owner(self, params: Fields, caller: Caller) -> Node | None:
        if not self._context.settings.handles:
            return None
        claims = self._open(read(member(params, "arguments"), self._names.argument, str) or "", caller)
        return claims.node if claims else None

    def route(self, call: Call) -> Call | Reply:
        """The call as it goes upstream, or the tool error for a bad handle."""
        if not self._context.settings.handles or call.method != "tools/call":
            return call
        names, name = self._names, read(call.params, "name", str)
        if name == names.open:
            return structs.replace(call, handle=secrets.token_bytes(6), action="open")
        arguments = member(call.params, "arguments")
        if (token := read(arguments, names.argument, str)) is None:
            return self._refusal(f"This call has no `{names.argument}` argument.")
        claims = self._open(token, call.client.caller)
        if claims is None:
            return self._refusal("This handle is not known. It must be given exactly as it was returned.")
        if claims.node != self._context.node:
            return self._refusal("This session has ended, and its state is gone.")
        return structs.replace(
            call,
            params=call.params | fields(arguments=without(arguments, names.argument)),
            handle=claims.nonce,
            origin=claims.origin,
            action="close" if name == names.close else None,
        )

    def _refusal(self, why: str) -> Reply:
        names = self._names
        advice = f"Call {names.open} to get a new handle, and pass it as `{names.argument}`."
        return _result(f"{why} The tool was not run. {advice}", isError=True)

    def explain(self, call: Call, cause: BridgeError) -> Reply | None:
        """The failure as a tool error, if it is one that the model can put right."""
        if call.action == "open" and cause.reason == "busy":
            return _result(
                f"Too many sessions are open. Use one of yours, or end one with {self._names.close}.",
                isError=True,
            )
        if call.handle and cause.reason == "expired" and not cause.may_have_run:
            return self._refusal("This session has ended, and its state is gone.")
        return None

    def finish(self, call: Call, outcome: Outcome) -> Outcome:
        reply = outcome.reply
        if call.action == "open":
            claims = _Handle(self._context.node, call.handle, outcome.origin)
            token = self._context.sealer.seal(
                self._context.settings.purpose(_PURPOSE, call.client.caller.name), claims
            )
            opened = {self._names.argument: token}
            reply = _result(encode(opened).decode(), structuredContent=opened)
        elif call.action == "close":
            reply = _result("The session has ended.")
        elif call.method == "tools/list" and self._context.settings.handles and not reply.failed:
            reply = Reply(reply.body | fields(tools=self._listed(call, reply, outcome.server.idle_timeout)))
        else:
            return outcome
        return structs.replace(outcome, reply=reply)

    def _listed(self, call: Call, page: Reply, idle_timeout: float) -> list[Fields]:
        names, settings = self._names, self._context.settings
        tools = [] if read(call.params, "cursor", str) else handles.own_tools(names, idle_timeout)
        for tool in read(page.body, "tools", list[Fields]) or []:
            if (key := handles.clash(tool, names)) is None:
                tools.append(handles.with_handle(tool, names))
                continue
            name = (read(tool, "name", str) or "")[:200]
            if name not in self._reported and len(self._reported) < limits.REPORTED_NAME_CLASHES:
                self._reported.add(name)
                advice = f"set handle_names.{key} to a name that the server does not use"
                structlog.get_logger().error(
                    "hid a tool whose name clashes", server=settings.name, tool=name, advice=advice
                )
        return tools
