"""One call of a tool: its arguments, its rounds and its result."""

import argparse
from typing import NoReturn

import trio
from msgspec import Raw

from bridge.cli import terminal
from bridge.cli.client import visit
from bridge.cli.client.arguments import Pair, build
from bridge.cli.client.console import Console
from bridge.cli.client.content import result_text
from bridge.cli.client.questions import Interview
from bridge.cli.client.values import nearest
from bridge.core.errors import NOT_LET_IN, BridgeError, ConfigError
from bridge.core.interface import Call
from bridge.core.settings import MEMBER_SEPARATOR
from bridge.front.legacy.call import LegacyCall
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply
from bridge.protocol.raw_json import Fields, fields, member, raw, read, value_of, with_meta, without
from bridge.protocol.revisions import RELATED_TASK, SERVER_INFO
from bridge.protocol.tasks import TaskState
from bridge.protocol.to_modern import is_failure


async def call_tool(arguments: argparse.Namespace, given: list[Pair] | Raw, server: visit.Visit) -> int:
    name = arguments.tool
    if not server.admits(name):
        raise ConfigError(f"{arguments.config}: the server's tool filter withholds {name!r}.")
    values = await _values(name, given, server)
    # `task` makes the upstream report on a task, if the server runs the call as one.
    params = fields(name=name, arguments=values, task={})
    level = "debug" if arguments.verbose else "info"
    call = Call(visit.CLIENT, "tools/call", params, progress_token=raw(1), log_level=level)
    try:
        reply = await _PersonsCall(server, call).result()
    except BridgeError as cause:
        server.report(cause.reply)
        _advise(cause, server)
        return 1
    if reply.failed:
        server.report(reply)
        return 1
    if arguments.json:
        meta = without(member(reply.body, "_meta"), SERVER_INFO, RELATED_TASK)
        print(terminal.as_json(with_meta(without(reply.body, "resultType"), meta)), flush=True)
    else:
        print(result_text(reply.body), end="", flush=True)
    if is_failure(reply):
        server.remark("The tool reported an error.")
    return int(is_failure(reply))


async def _values(name: str, given: list[Pair] | Raw, server: visit.Visit) -> Raw:
    """The arguments to send. Raises `ConfigError` for a likely slip, unless they were given as JSON."""
    try:
        tools = {read(tool, "name", str) or "": tool for tool in await server.tools()}
    except ProtocolError as cause:
        if isinstance(cause, BridgeError) and cause.reason in (*NOT_LET_IN, "start_failed"):
            raise
        server.remark(str(cause))  # a server that cannot list its tools may still run them
        tools = {}
    if (tool := _find(name, tools)) is None and tools:
        hint = nearest(name, filter(server.admits, tools)) or " `mcp-bridge tools` shows those that it has."
        unknown = f"The server lists no tool {name!r}.{hint}"
        if not isinstance(given, Raw):
            raise ConfigError(f"{unknown} To call it regardless, give the arguments as JSON, such as '{{}}'.")
        server.remark(unknown)
    if isinstance(given, Raw):
        return given
    if tool is None and any(isinstance(pair.value, str) for pair in given):
        server.remark("The server lists no tools, so each VALUE is sent as a string. KEY:=JSON sends others.")
    return build(given, value_of(tool.get("inputSchema")) if tool else None)


def _find(name: str, tools: dict[str, Fields]) -> Fields | None:
    """A group also takes a tool's bare name, if only one of its members has that tool."""
    bare = [tool for each, tool in tools.items() if each.partition(MEMBER_SEPARATOR)[2] == name]
    return tools.get(name) or (bare[0] if len(bare) == 1 else None)


def _advise(cause: BridgeError, server: visit.Visit) -> None:
    if cause.reason == "wrong_era":
        era = read(member(cause.reply.body, "data"), "era", str)
        server.remark(f"The tool had begun, so it was not called again. --era {era} starts in that era.")
    elif cause.may_have_run:
        server.remark("The call may have run.")


def _no_task(state: TaskState) -> NoReturn:
    raise AssertionError("`show_task` begins none")


class _PersonsCall(LegacyCall):
    """Runs a call through all its rounds, as for a legacy client, with the terminal in the client's place."""

    def __init__(self, server: visit.Visit, call: Call) -> None:
        self._server, self._console = server, Console()
        self._shown_task = TaskState()
        ask = Interview(self._console, server.name).ask
        super().__init__(server.settings.front, server.upstream, call, ask, self._show, _no_task)
        self.taken_by(server.settings.front)  # so that `answer_timeout` applies

    async def result(self) -> Reply:
        """The reply as the server gave it, where `run` would translate it. Raises `ProtocolError`."""
        try:
            return (await self._run_rounds()).reply
        except trio.Cancelled:
            self._server.remark("The call is cancelled. It may have run, in whole or in part.")
            raise

    def before_sending(self) -> None:
        self._server.note_sessions()

    def show_task(self, state: TaskState) -> None:
        self._server.may_have_task = True
        if (state.status, state.message) != (self._shown_task.status, self._shown_task.message):
            self._mention(f"task: {state.status}" + (f": {state.message}" if state.message else ""))
        self._shown_task = state

    def _show(self, notification: Notification) -> None:
        params = notification.params
        if notification.method == "notifications/progress":
            numbers = [read(params, key, float) for key in ("progress", "total")]
            amount = "/".join(f"{each:.10g}" for each in numbers if each is not None)
            self._mention(f"progress: {amount} {read(params, 'message', str) or ''}".rstrip())
        elif notification.method == "notifications/message":
            text = read(params, "data", str)
            if text is None:
                text = bytes(params.get("data", b"")).decode(errors="replace")
            source = [each for key in ("level", "logger") if (each := read(params, key, str))]
            self._mention(": ".join([*source, text]))

    def _mention(self, text: str) -> None:
        self._console.mention(self._server.settings.redact(text))
